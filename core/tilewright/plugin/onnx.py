"""For the import of operators from ONNX files."""

from tilewright.onnx.extensions import converter
from tilewright.onnx.node import Node

__all__ = ["Node", "converter"]
