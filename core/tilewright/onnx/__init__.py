"""Reads ONNX models into graphs."""

from tilewright.onnx import arithmetic, images, layers, ordered, quantised, recurrent, shapes
from tilewright.onnx.importer import import_model
from tilewright.onnx.node import CONVERTERS

__all__ = [
    "CONVERTERS",
    "arithmetic",
    "images",
    "import_model",
    "layers",
    "ordered",
    "quantised",
    "recurrent",
    "shapes",
]
