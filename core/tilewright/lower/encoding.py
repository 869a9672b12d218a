"""An encoded tensor is stored as narrow values, with a scale and a zero point for each block of them.

    element[i, j] = (values[i, j] - zero_points[i // 1, j // 32]) * scales[i // 1, j // 32]

A block has an extent along each axis, so one form covers a scale for the whole tensor, for each channel, and for each
run of 32 terms. The values, the scales and the zero points are separate arguments of a kernel, which decodes each
element as it loads it. Values of up to 6 bits share bytes. They may be positions in a codebook, and a block may have a
minimum that is added last. Another format joins by adding a field here and its step to `decode`, and by having
`graph/encoded.py` recognise it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ir import expr
from tilewright.ir.division import ravel
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, ceil_div
from tilewright.lower import storage_types


class BitPlane(NamedTuple):
    """The `width` bits of each value from `low_bit` up. They lie in a group's bytes from `first_byte` on."""

    width: int
    low_bit: int
    first_byte: int


@dataclass(frozen=True)
class BitPacking:
    """Values of `dtype`, of which only the low `bits` bits matter, share bytes with their neighbours along `axis`.

    A value is cut into planes of 4, 2 and 1 bits, so that none crosses a byte. Eight values of 5 bits thus take four
    bytes for their low bits and one for their top bits. Within a byte, the first value has the lowest bits. With an
    axis other than the last, a vector of values along the last axis takes one load of bytes and one shift a plane.
    """

    dtype: DType
    bits: int
    axis: int

    @property
    def group(self) -> int:
        """The fewest values that fill whole bytes."""
        return 8 // math.gcd(self.bits, 8)

    @property
    def group_bytes(self) -> int:
        return self.group * self.bits // 8

    @property
    def planes(self) -> list[BitPlane]:
        planes = []
        low_bit = 0
        for width in (4, 2, 1):
            if self.bits & width:
                planes.append(BitPlane(width, low_bit, low_bit * self.group // 8))
                low_bit += width
        return planes

    def shape(self, whole: Sequence[Size]) -> list[Size]:
        """Return the shape of the bytes that hold a tensor of shape `whole`."""
        axis = self.axis
        return [*whole[:axis], ceil_div(whole[axis], self.group) * self.group_bytes, *whole[axis + 1 :]]

    def value_at(self, indices: Sequence[Index], byte_at: Callable[[Sequence[Index]], Expr]) -> Expr:
        """Return the value at `indices`, as an int32 or a float32. `byte_at` reads the tensor of bytes."""
        position = indices[self.axis]
        fields = []
        for width, low_bit, first_byte in self.planes:
            per_byte = 8 // width
            along = position // self.group * self.group_bytes + first_byte + position % self.group // per_byte
            byte = byte_at([*indices[: self.axis], along, *indices[self.axis + 1 :]])
            first_bit = (position % per_byte * width).astype(DType.INT32)
            if width == self.dtype.bits:
                return storage_types.decode(byte, self.dtype, first_bit)
            field = expr.bitwise("shr", byte.astype(DType.INT32), first_bit) & (1 << width) - 1
            fields.append(expr.bitwise("shl", field, low_bit) if low_bit else field)
        code: Expr = functools.reduce(operator.or_, fields)
        return storage_types.decode(code, self.dtype) if self.dtype.is_storage_only else code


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
    minima: BlockTable | None = None
    rounding: DType | None = None
    """The 16-bit float type that the scaled value is rounded to, where the model says so."""
    packing: BitPacking | None = None
    codebook: tuple[float, ...] = ()
    """If given, each stored value is a position in this list of float32 numbers, and stands for the number there."""

    @property
    def tables(self) -> list[BlockTable]:
        """The tables, in the order in which they are passed to a kernel."""
        return [table for table in (self.zero_points, self.scales, self.minima) if table is not None]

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
        if self.minima is not None:
            value = value + entry(self.minima).astype(DType.FLOAT32)
        if self.rounding is not None:
            value = value.astype(self.rounding)
        return value.astype(dtype)
