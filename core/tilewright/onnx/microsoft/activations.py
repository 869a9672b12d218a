"""ONNX Runtime's activation functions."""

from tilewright import ops
from tilewright.ir.tensor import Tensor
from tilewright.onnx.node import Node, converts


@converts("com.microsoft.Gelu")
def _gelu(node: Node) -> Tensor:
    return ops.gelu(node[0])
