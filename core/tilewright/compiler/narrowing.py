"""Turns a packed weight that is made from narrow numbers into what is stored: its values, and tables for its blocks.

`graph/encoded.py` finds the scale and the zero point of each element, as expressions. Here they are tabulated, once for
each block of the packed layout within which they provably stay the same.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.compiler.steps import Packed, argument_for
from tilewright.graph.encoded import element_at, trace, without_widening
from tilewright.ir import expr
from tilewright.ir.compute import compute
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Binary, Index, Var, as_index, factors_of, minimum, volume
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tensor import Tensor
from tilewright.lower.encoding import BitPacking, BlockEncoding, BlockTable

_SMALL_TABLE_FROM = 256
"""A table whose blocks have this many elements costs little memory, so it is stored in the type that decoding needs."""
_MOST_UNFILLED = 1 / 16
"""The share of a weight's bits that may go unused, because an axis ends in the middle of a byte."""


class Narrowed(NamedTuple):
    """A packed weight as narrow values, and a packed table for each of `encoding.tables`."""

    values: Packed
    encoding: BlockEncoding
    tables: tuple[Packed, ...]


def narrowed(packed: Packed) -> Narrowed | None:
    """Return the narrow form of a weight, or None if it has none that is smaller than the weight itself."""
    actual = dict(packed.constants)
    whole = packed.recipe
    traced = trace(whole, actual)
    if traced is None or traced.parts.value.dtype.bits >= 8 * whole.dtype.bytes:
        return None
    parts = traced.parts
    zero_points = scales = None
    if parts.zero_point is not None:
        is_float = parts.scale is not None or parts.zero_point.dtype.is_float
        zero_points = _table("zero_points", parts.zero_point, traced.axes, DType.FLOAT32 if is_float else DType.INT32)
    if parts.scale is not None:
        scales = _table("scales", parts.scale, traced.axes, DType.FLOAT32)
    if zero_points is not None and not _packed(zero_points[1], actual).value().any():
        zero_points = None
    tables = tuple(_packed(table[1], actual) for table in (zero_points, scales) if table is not None)
    packing = _bit_packing(parts.value.args[0])
    values = _packed(parts.value.args[0] if packing is None else _in_bytes(parts.value.args[0], packing), actual)
    if sum(map(_bytes, (values, *tables))) >= _bytes(packed):
        return None
    if scales is not None and not np.isfinite(tables[-1].value()).all():  # Padding would not decode to zero.
        return None
    encoding = BlockEncoding(
        zero_points and zero_points[0], scales and scales[0], parts.rounding, packing, parts.codebook
    )
    return Narrowed(values, encoding, tables)


def _bit_packing(values: Tensor) -> BitPacking | None:
    """Choose the axis along which values of 2 or 4 bits share bytes.

    Vectors run along the last axis, so it is the innermost of the others that fills nearly all of its bytes.
    """
    per_byte = 8 // values.dtype.bits
    if per_byte < 2:
        return None
    *outer, _ = (as_index(size).const for size in values.shape)
    filled = [axis for axis, size in enumerate(outer) if -size % per_byte <= size * _MOST_UNFILLED]
    return BitPacking(values.dtype, max(filled, default=values.ndim - 1))


def _in_bytes(values: Tensor, packing: BitPacking) -> Tensor:
    """Pack values into the bytes that `packing` reads them from."""
    axis = packing.axis
    bits = packing.dtype.bits

    def field(at: Sequence[Index], place: int) -> Expr:
        position = minimum(at[axis] * packing.per_byte + place, as_index(values.shape[axis]) - 1)
        byte = expr.make("bitcast", DType.UINT8, values[*at[:axis], position, *at[axis + 1 :]])
        return expr.bitwise("shl", byte & (1 << bits) - 1, place * bits)

    def element(*at: Index) -> Expr:
        return functools.reduce(operator.or_, (field(at, place) for place in range(packing.per_byte)))

    return compute(packing.shape(values.shape), element, name=values.name, in_bounds=True)


def _table(name: str, entry: Expr, axes: Sequence[Var], wide: DType) -> tuple[BlockTable, Tensor]:
    """Tabulate a scale or a zero point, once for each block within which it cannot change."""
    block = tuple(_block_extent(entry, axis) for axis in axes)
    entry = entry.astype(wide) if math.prod(block) >= _SMALL_TABLE_FROM else without_widening(entry)
    table = BlockTable(name, entry.dtype, block)

    def element(*places: Index) -> Expr:
        return element_at(axes, entry, [place * extent for place, extent in zip(places, block, strict=True)])

    return table, compute(table.shape([axis.extent for axis in axes]), element, name=name, in_bounds=True)


def _block_extent(entry: Expr, axis: Var) -> int:
    """Return the length of the longest aligned runs of an axis along which an expression provably stays the same."""
    length = max(axis.extent.const, 1)
    if axis not in entry.uses:
        return length
    indices = (arg for node in expr.walk([entry]) for arg in node.args if isinstance(arg, Index))
    divisors = {divisor for index in indices for divisor in _divisors_in(index)}
    candidates = {n for divisor in divisors for n in range(2, min(divisor, length) + 1) if divisor % n == 0}
    for extent in sorted(candidates, reverse=True):
        outer = Var("block", -(-length // extent))
        inner = Var("within", extent)
        if inner not in Rewriter({axis: outer.index * extent + inner.index}).expr(entry).uses:
            return extent
    return 1


def _divisors_in(index: Index) -> Iterator[int]:
    for atom, _ in index.terms:
        for factor in factors_of(atom):
            if isinstance(factor, Binary):
                yield from _divisors_in(factor.a)
                yield from _divisors_in(factor.b)
                if factor.op == "div":
                    yield factor.b.const


def _packed(recipe: Tensor, actual: Mapping[Tensor, Tensor]) -> Packed:
    argument = argument_for(recipe, actual)
    return argument if isinstance(argument, Packed) else Packed(argument)


def _bytes(packed: Packed) -> int:
    return as_index(volume(packed.recipe.shape)).const * packed.recipe.dtype.bytes
