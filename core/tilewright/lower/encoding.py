"""An encoded tensor is stored as narrow values, with a scale and a zero point for each block of them.

    element[i, j] = (values[i, j] - zero_points[i // 1, j // 32]) * scales[i // 1, j // 32]

A block has an extent along each axis, so one form covers a scale for the whole tensor, for each channel, and for each
run of 32 terms. The values, the scales and the zero points are separate arguments of a kernel, which decodes each
element as it loads it. Another format joins by adding a field here and its step to `decode`, and by having
`graph/encoded.py` recognise it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.ir import expr
from tilewright.ir.division import ravel
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, ceil_div


@dataclass(frozen=True)
class BlockTable:
    """A table with one entry for each block of a tensor. `block` has the block's extent along each axis."""

    name: str
    dtype: DType
    block: tuple[int, ...]

    def shape(self, whole: Sequence[Size]) -> list[Size]:
        return [ceil_div(size, extent) for size, extent in zip(whole, self.block, strict=True)]

    def offset(self, indices: Sequence[Index], whole: Sequence[Size]) -> Index:
        """Return where the entry lies for the element at `indices` of a tensor of shape `whole`."""
        shape = self.shape(whole)
        places = zip(indices, self.block, shape, strict=True)
        return ravel([0 if count == 1 else index // extent for index, extent, count in places], shape)


@dataclass(frozen=True)
class BlockEncoding:
    """What a kernel does to a stored value, besides converting it, to get the element that it stands for."""

    zero_points: BlockTable | None = None
    scales: BlockTable | None = None
    rounding: DType | None = None
    """The 16-bit float type that the scaled value is rounded to, where the model says so."""

    @property
    def tables(self) -> list[BlockTable]:
        """The tables, in the order in which they are passed to a kernel."""
        return [table for table in (self.zero_points, self.scales) if table is not None]

    def decode(self, value: Expr, entry: Callable[[BlockTable], Expr], dtype: DType) -> Expr:
        """Return the element of type `dtype` that a value stands for. `entry` reads its block's entry in a table."""
        if self.zero_points is not None:
            zero_point = entry(self.zero_points)
            exact = DType.FLOAT32 if zero_point.dtype.is_float else DType.INT32
            value = value.astype(exact) - zero_point.astype(exact)
        if self.scales is not None:
            value = expr.rounded(value.astype(DType.FLOAT32) * entry(self.scales).astype(DType.FLOAT32))
        if self.rounding is not None:
            value = value.astype(self.rounding)
        return value.astype(dtype)
