"""ONNX's protobuf classes, without the rest of the onnx package, whose import can take as long as a whole compile."""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

__all__ = [
    "AttributeProto", "FunctionProto", "GraphProto", "ModelProto", "NodeProto", "SparseTensorProto", "TensorProto",
    "TypeProto", "ValueInfoProto",
]  # fmt: skip

if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        SparseTensorProto,
        TensorProto,
        TypeProto,
        ValueInfoProto,
    )
else:
    _package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    if _package and _package.origin and (_path := Path(_package.origin).with_name("onnx_ml_pb2.py")).is_file():
        _spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", _path)
        _module = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(_module)
    else:
        import onnx as _module
    globals().update({name: getattr(_module, name) for name in __all__})
