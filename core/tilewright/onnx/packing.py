"""Packs the values that a branch gives into plain tensors, and unpacks them again."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from tilewright.ir.tensor import Tensor
from tilewright.onnx.values import Value


class PackedBranches(NamedTuple):
    """The results of two branches as tensors that correspond one to one. A tensor is its own packed form."""

    otherwise: list[Tensor]
    then: list[Tensor]
    unpack: Callable[[Sequence[Tensor]], list[Value]]
    """Makes the values of the `If` from one tensor for each pair."""


def pack_branches(otherwise: Sequence[Value], then: Sequence[Value], is_settled: Callable[..., bool]) -> PackedBranches:
    return PackedBranches(cast(list[Tensor], otherwise), cast(list[Tensor], then), list)
