"""The model graph, and its passes: fold, layout, fuse and plan memory."""

from tilewright.graph.graph import Graph

__all__ = ["Graph"]
