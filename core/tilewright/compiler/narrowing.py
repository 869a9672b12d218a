"""Turns a packed weight that is made from narrow numbers into what is stored: its values, and tables for its blocks.

`graph/encoded.py` finds the scale and the zero point of each element, as expressions. Here they are tabulated, once for
each block of the packed layout within which they provably stay the same.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright.compiler.steps import Packed, argument_for
from tilewright.graph.encoded import element_at, trace, without_widening
from tilewright.ir import expr
from tilewright.ir.compute import compute
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Binary, Index, Var, as_index, ceil_div, factors_of, minimum, volume
from tilewright.ir.rewrite import OperationRewriter, Rewriter
from tilewright.ir.tensor import Tensor
from tilewright.lower.encoding import BitPacking, BlockEncoding, BlockTable

_SMALL_TABLE_FROM = 256
"""A table whose blocks have this many elements costs little memory, so it is stored in the type that decoding needs."""
_MOST_PACKED_BITS = 6
"""Values of 7 bits would take three loads each, to save an eighth of their memory."""
_MOST_UNFILLED = 1 / 16
"""The share of a weight's bits that may go unused, because an axis ends in the middle of a byte."""


class Narrowed(NamedTuple):
    """A packed weight as narrow values, and a packed table for each of `encoding.tables`."""

    values: Packed
    encoding: BlockEncoding
    tables: tuple[Packed, ...]


class _Table(NamedTuple):
    form: BlockTable
    entries: Tensor


def narrowed(packed: Packed) -> Narrowed | None:
    """Return the narrow form of a weight, or None if it has none that is smaller than the weight itself."""
    actual = dict(packed.constants)
    whole = packed.recipe
    traced = trace(whole, actual)
    if traced is None or traced.parts.bits >= 8 * whole.dtype.bytes:
        return None
    parts = traced.parts
    zero_points = scales = minima = None
    if parts.zero_point is not None:
        is_float = parts.scale is not None or parts.zero_point.dtype.is_float
        zero_points = _table("zero_points", parts.zero_point, traced.axes, DType.FLOAT32 if is_float else DType.INT32)
    if parts.scale is not None:
        scales = _table("scales", parts.scale, traced.axes, DType.FLOAT32)
    if parts.minimum is not None:
        minima = _table("minima", parts.minimum, traced.axes, DType.FLOAT32)
    if zero_points is not None and not _packed(zero_points.entries, actual).value().any():
        zero_points = None
    tables = tuple(_packed(table.entries, actual) for table in (zero_points, scales, minima) if table is not None)
    codes = parts.value.args[0]
    packing = _bit_packing(codes, parts.bits)
    values = _packed(codes if packing is None else _in_bytes(codes, packing), actual)
    if sum(map(_bytes, (values, *tables))) >= _bytes(packed):
        return None
    if scales is not None and not np.isfinite(_packed(scales.entries, actual).value()).all():
        return None  # Padding would not decode to zero.
    encoding = BlockEncoding(
        zero_points=zero_points and zero_points.form,
        scales=scales and scales.form,
        minima=minima and minima.form,
        rounding=parts.rounding,
        packing=packing,
        codebook=parts.codebook,
    )
    return Narrowed(values, encoding, tables)


def _bit_packing(values: Tensor, bits: int) -> BitPacking | None:
    """Choose the axis along which values share bytes, if they have few enough bits.

    Vectors run along the last axis, so it is the innermost of the others that fills nearly all of its bytes.
    """
    if bits > _MOST_PACKED_BITS:
        return None
    packing = BitPacking(values.dtype, bits, values.ndim - 1)
    *outer, _ = (as_index(size).const for size in values.shape)
    filled = [axis for axis, size in enumerate(outer) if -size % packing.group <= size * _MOST_UNFILLED]
    return replace(packing, axis=max(filled, default=packing.axis))


def _in_bytes(values: Tensor, packing: BitPacking) -> Tensor:
    """Pack values into the bytes that `packing` reads them from. The bytes of a group have an axis of their own."""
    axis = packing.axis
    length = as_index(values.shape[axis])

    def element(*at: Index) -> Expr:
        group, byte = at[axis : axis + 2]
        fields: list[list[Expr]] = [[] for _ in range(packing.group_bytes)]
        for place in range(packing.group):
            value = values[*at[:axis], minimum(group * packing.group + place, length - 1), *at[axis + 2 :]]
            for width, low_bit, first_byte in packing.planes:
                field = expr.make("bitcast", DType.UINT8, value) & ((1 << width) - 1) << low_bit
                which, first_bit = divmod(place * width, 8)
                fields[first_byte + which].append(_shifted_left(field, first_bit - low_bit))
        return expr.pick(byte, [functools.reduce(operator.or_, each) for each in fields])

    shape = [*values.shape[:axis], ceil_div(length, packing.group), packing.group_bytes, *values.shape[axis + 1 :]]
    return compute(shape, element, name=values.name, in_bounds=True)


def _shifted_left(bits: Expr, count: int) -> Expr:
    """NumPy multiplies bytes several times as fast as it shifts them."""
    if count < 0:
        return expr.bitwise("shr", bits, -count)
    return bits * (1 << count) if count else bits


def _table(name: str, entry: Expr, axes: Sequence[Var], wide: DType) -> _Table:
    """Tabulate a scale, a zero point or a minimum, once for each block within which it cannot change."""
    block = tuple(_block_extent(entry, axis) for axis in axes)
    entry = entry.astype(wide) if math.prod(block) >= _SMALL_TABLE_FROM else without_widening(entry)
    table = BlockTable(name, entry.dtype, block)

    def element(*places: Index) -> Expr:
        return element_at(axes, entry, [place * extent for place, extent in zip(places, block, strict=True)])

    return _Table(table, compute(table.shape([axis.extent for axis in axes]), element, name=name, in_bounds=True))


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
        split = Rewriter({axis: outer.index * extent + inner.index}).expr(entry)
        if inner not in OperationRewriter(functools.partial(_tested_by_blocks, extent)).expr(split).uses:
            return extent
    return 1


def _tested_by_blocks(extent: int, node: Expr) -> Expr:
    """An index is negative exactly when its quotient is, which shows if a test changes only from block to block."""
    return expr.below_zero(node.args[0] // extent) if node.op == "below_zero" else node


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
