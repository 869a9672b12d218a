"""An encoded tensor is stored as narrow values, with a scale and a zero point for each block of them.

    element[i, j] = (values[i, j] - zero_points[i // 1, j // 32]) * scales[i // 1, j // 32]

A block has an extent along each axis, so one form covers a scale for the whole tensor, for each channel, and for each
run of 32 terms. The values, the scales and the zero points are separate arguments of a kernel, which decodes each
element as it loads it. Values of 2 or 4 bits share bytes, and may be positions in a codebook. Another format joins by
adding a field here and its step to `decode`, and by having `graph/encoded.py` recognise it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.ir import expr
from tilewright.ir.division import ravel
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, ceil_div
from tilewright.lower import storage_types


@dataclass(frozen=True)
class BitPacking:
    """Values of `dtype` that are neighbours along `axis` share a byte, with the first in its lowest bits.

    With an axis other than the last, a vector of values along the last axis is one load of bytes and one shift.
    """

    dtype: DType
    axis: int

    @property
    def per_byte(self) -> int:
        return 8 // self.dtype.bits

    def shape(self, whole: Sequence[Size]) -> list[Size]:
        """Return the shape of the bytes that hold a tensor of shape `whole`."""
        return [ceil_div(size, self.per_byte) if axis == self.axis else size for axis, size in enumerate(whole)]

    def byte_at(self, indices: Sequence[Index]) -> list[Index]:
        """Return the indices of the byte that holds the value at `indices`."""
        return [index // self.per_byte if axis == self.axis else index for axis, index in enumerate(indices)]

    def value_in(self, byte: Expr, indices: Sequence[Index]) -> Expr:
        """Return the value at `indices`, as `dtype.widened`, given the byte that holds it."""
        first_bit = indices[self.axis] % self.per_byte * self.dtype.bits
        return storage_types.decode(byte, self.dtype, first_bit.astype(DType.INT32))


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
    packing: BitPacking | None = None
    codebook: tuple[float, ...] = ()
    """If given, each stored value is a position in this list of float32 numbers, and stands for the number there."""

    @property
    def tables(self) -> list[BlockTable]:
        """The tables, in the order in which they are passed to a kernel."""
        return [table for table in (self.zero_points, self.scales) if table is not None]

    def decode(self, value: Expr, entry: Callable[[BlockTable], Expr], dtype: DType) -> Expr:
        """Return the element of type `dtype` that a value stands for. `entry` reads its block's entry in a table."""
        if self.codebook:
            value = expr.look_up(value, self.codebook)
        if self.zero_points is not None:
            zero_point = entry(self.zero_points)
            is_float = value.dtype.widened.is_float or zero_point.dtype.widened.is_float
            exact = DType.FLOAT32 if is_float else DType.INT32
            value = value.astype(exact) - zero_point.astype(exact)
        if self.scales is not None:
            value = expr.rounded(value.astype(DType.FLOAT32) * entry(self.scales).astype(DType.FLOAT32))
        if self.rounding is not None:
            value = value.astype(self.rounding)
        return value.astype(dtype)
