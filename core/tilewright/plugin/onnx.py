"""For the import of operators from ONNX files."""

from tilewright.compiler.reading import read_onnx
from tilewright.onnx.extensions import converter
from tilewright.onnx.node import Node

__all__ = ["Node", "converter", "read_onnx"]
