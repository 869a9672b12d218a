"""An instruction that adds up products, described so that a schedule's loops can be matched to it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.index import ZERO, Index

Fragment = Callable[[Index, Index], Sequence[tuple[Index, Index]]]
"""Given a lane and an element's place in an operand: for each operand, that element's row (or column) and its k."""

_known: weakref.WeakValueDictionary[str, Intrinsic] = weakref.WeakValueDictionary()


def _along_k(lane: Index, element: Index) -> list[tuple[Index, Index]]:
    """The layout of a plain dot product, whose one operand runs along k."""
    return [(ZERO, element)]


@dataclass(frozen=True, eq=False, repr=False)
class Intrinsic:
    """`sums[row, column] += left[row, k] * right[column, k]`, with the factors widened first. By default, one sum."""

    name: str
    dtypes: tuple[DType, DType, DType]
    """The dtypes of the left factor, the right factor and the sums."""
    loops: tuple[int, ...]
    """The extents of the loops that it stands for: k, then those over one thread's sums."""
    width: int
    """The number of elements in each operand."""
    lanes: int = 1
    """How many lanes of a subgroup run it together."""
    sums: Callable[..., tuple[Index, Index]] = lambda lane: (ZERO, ZERO)
    """Gives the row and the column of a sum, from the lane and the variables of the loops over the sums."""
    left: Fragment = _along_k
    right: Fragment = _along_k
    left_width: int | None = None
    """The number of elements in the left operand, if that is fewer than `width`."""

    def __post_init__(self) -> None:
        _known[self.name] = self

    def __repr__(self) -> str:
        return f"intrinsic '{self.name}'"


def intrinsic_named(name: str) -> Intrinsic:
    if name not in _known:
        raise Error(f"there is no intrinsic '{name}'; import the plugin that defines it")
    return _known[name]


DOT4 = Intrinsic("dot4", (DType.INT8, DType.INT8, DType.INT32), loops=(4,), width=4)
"""The dot product of four int8 values."""
