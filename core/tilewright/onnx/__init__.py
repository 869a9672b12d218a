"""Reads ONNX models into graphs."""

from tilewright.onnx import (
    arithmetic,
    branches,
    casts,
    images,
    indexing,
    integer_products,
    layers,
    loops,
    norms,
    ordered,
    quantised,
    random,
    recurrent,
    reductions,
    resizing,
    shapes,
    signals,
)
from tilewright.onnx.importer import import_model
from tilewright.onnx.node import CONVERTERS

__all__ = [
    "CONVERTERS", "arithmetic", "branches", "casts", "images", "import_model", "indexing", "integer_products", "layers",
    "loops", "norms", "ordered", "quantised", "random", "recurrent", "reductions", "resizing", "shapes", "signals",
]  # fmt: skip
