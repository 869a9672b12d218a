"""Converts one of ONNX Runtime's nodes, or a part of it, by the converter of a standard operator."""

import copy
from collections.abc import Sequence

from tilewright.ir.tensor import Tensor
from tilewright.onnx.node import CONVERTERS, Node

_OPSET = 19
"""The opset in which the standard operators have the inputs and attributes that their twins have."""


def as_standard(node: Node, op_type: str, inputs: Sequence[Tensor | None] | None = None) -> Tensor:
    """The first result of a standard operator, given the node's attributes and these inputs, or else the node's own."""
    twin = copy.copy(node)  # The two share their unread attributes.
    twin.op_type = op_type
    twin.opset = _OPSET
    twin.operands = node.operands if inputs is None else inputs
    made = CONVERTERS[op_type](twin)
    result = made[0] if isinstance(made, tuple) else made
    assert isinstance(result, Tensor)
    return result
