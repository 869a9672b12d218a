"""Reads ONNX models into graphs."""

from tilewright.onnx import arithmetic, layers, quantised, shapes
from tilewright.onnx.importer import import_model
from tilewright.onnx.node import CONVERTERS

__all__ = ["CONVERTERS", "arithmetic", "import_model", "layers", "quantised", "shapes"]
