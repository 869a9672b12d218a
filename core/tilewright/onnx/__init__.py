"""Reads ONNX models into graphs. Importing each module below registers its converters."""

from tilewright.onnx import (  # noqa: F401
    arithmetic,
    branches,
    casts,
    classical,
    constants,
    images,
    indexing,
    integer_products,
    layers,
    legacy,
    loops,
    norms,
    optionals,
    ordered,
    quantised,
    random,
    recurrent,
    reductions,
    reshaping,
    resizing,
    rotary,
    sequences,
    shapes,
    signals,
)
from tilewright.onnx.importer import import_model
from tilewright.onnx.node import CONVERTERS

__all__ = ["CONVERTERS", "import_model"]
