"""Converters for the operators that compute nothing: `Constant` and `Identity`."""

from typing import Any

from tilewright.ir.tensor import Tensor, constant
from tilewright.onnx.node import Node, converts
from tilewright.onnx.protos import SparseTensorProto, TensorProto
from tilewright.onnx.sparse import dense_constant
from tilewright.onnx.values import Value

_LITERALS: dict[str, tuple[Any, str]] = {
    "value_float": (float, "float32"),
    "value_floats": (list[float], "float32"),
    "value_int": (int, "int64"),
    "value_ints": (list[int], "int64"),
}


@converts("Constant")
def _constant(node: Node) -> Tensor:
    for name, (kind, dtype) in _LITERALS.items():
        if (value := node.attribute(name, kind, None)) is not None:
            return constant(value, dtype, node.output_name)
    if (sparse := node.attribute("sparse_value", SparseTensorProto, None)) is not None:
        return dense_constant(node.scope.shared, sparse, node.output_name)
    return node.scope.shared.weights.constant(node.attribute("value", TensorProto), node.output_name)


@converts("Identity")
def _identity(node: Node) -> Value:
    return node.operand(0)
