"""Reads ONNX models into graphs."""

from tilewright.onnx import (
    arithmetic,
    control,
    images,
    indexing,
    layers,
    norms,
    ordered,
    quantised,
    recurrent,
    reductions,
    shapes,
    signals,
)
from tilewright.onnx.importer import import_model
from tilewright.onnx.node import CONVERTERS

__all__ = [
    "CONVERTERS", "arithmetic", "control", "images", "import_model", "indexing", "layers", "norms", "ordered",
    "quantised", "recurrent", "reductions", "shapes", "signals",
]  # fmt: skip
