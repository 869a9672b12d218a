"""Recognises a constant that is quantised in blocks along its last axis, and takes it apart.

    concat(dequantise_blocks(a, s), dequantise_blocks(b, t))  ->  codes = concat(a, b), and scales = concat(s, t)

`graph/encoded.py` finds the narrow values of any weight, for a kernel that decodes them to floats. A kernel that
multiplies the codes themselves must know more: that each row is made of whole blocks, and how many bits a code has.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright import ops
from tilewright.graph.encoded import trace
from tilewright.graph.fold import recipe_of
from tilewright.graph.graph import call_of, formal_input, is_node, reapply, stages_of
from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.index import as_index, ceil_div
from tilewright.ir.tensor import Tensor
from tilewright.ops.blocks import code_bits

_ROW_MOVES = ("transpose", "slice", "split", "take", "flip", "copy")
_RESHAPES = ("reshape", "expand_dims", "squeeze")
_FLOAT4_HALVES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Twice the number that each pattern of a float4_e2m1fn stands for."""
_MOST_MOVES = 32


class Table(NamedTuple):
    """A number for each run of `block` elements along the last axis."""

    entries: Tensor
    block: int


@dataclass(frozen=True)
class BlockWeights:
    """Elements that are `(code - zero) * scale + minimum`."""

    codes: Tensor
    """They are uint8, with a value in the low `bits` bits."""
    bits: int
    scales: tuple[Table, ...]
    """The scale is the product of these. There are two if the scales are themselves quantised in blocks."""
    zero: int = 0
    zero_points: tuple[Table, ...] = ()
    """If there is one, it is subtracted as well as `zero`."""
    minima: tuple[Table, ...] = ()
    """The minimum is the product of these, or 0 if there are none."""
    codebook: tuple[int, ...] = ()
    """If given, each code is a position in this list of int8 values, and stands for the value there."""

    @property
    def tables(self) -> tuple[Table, ...]:
        return (*self.scales, *self.zero_points, *self.minima)

    @property
    def kind(self) -> Hashable:
        """Weights of the same kind can be joined into one matrix, and take no more memory there."""
        roles = (self.scales, self.zero_points, self.minima)
        tables = tuple(tuple((table.block, table.entries.dtype) for table in role) for role in roles)
        return self.bits, self.zero, self.codebook, tables

    def with_parts(self, codes: Tensor, entries: Sequence[Tensor]) -> BlockWeights:
        """Return weights of the same kind with other codes, and with other entries for each of `tables`."""
        given = iter(entries)
        scales, zero_points, minima = (
            tuple(Table(next(given), table.block) for table in role)
            for role in (self.scales, self.zero_points, self.minima)
        )
        return replace(self, codes=codes, scales=scales, zero_points=zero_points, minima=minima)

    def moved(self, move: Callable[[Tensor], Tensor]) -> BlockWeights:
        """Apply a function that moves whole rows to the codes, and to each table."""
        return self.with_parts(move(self.codes), [move(table.entries) for table in self.tables])


def block_weights(constant: Tensor, moves: int = 0) -> BlockWeights | None:
    """Take a float32 constant apart, if `dequantise_blocks` made it from integers and at most its rows have moved."""
    node = _unfolded(constant)
    if not is_node(node) or node.dtype is not DType.FLOAT32 or moves > _MOST_MOVES:
        return None
    call = call_of(node)
    if call.op == "dequantise_blocks":
        return _from_definition(node)
    if call.op == "concat" and call.attrs["axis"] % node.ndim < node.ndim - 1:
        return joined([block_weights(part, moves + 1) for part in call.inputs], call.attrs["axis"])
    if call.op in _RESHAPES and node.ndim:
        source = block_weights(call.inputs[0], moves + 1)
        return source and _reshaped(source, node)
    if call.op in _ROW_MOVES and _keeps_rows_whole(node):
        source = block_weights(call.inputs[0], moves + 1)
        return source and source.moved(lambda part: reapply(node, [part, *call.inputs[1:]]))
    return None


def joined(parts: Sequence[BlockWeights | None], axis: int = 0) -> BlockWeights | None:
    """Concatenate weights along another axis than the last, if all are of one kind."""
    known = [part for part in parts if part is not None]
    if len(known) < len(parts) or len({part.kind for part in known}) != 1:
        return None
    tables = zip(*(part.tables for part in known), strict=True)
    entries = [ops.concat([table.entries for table in same], axis) for same in tables]
    return known[0].with_parts(ops.concat([part.codes for part in known], axis), entries)


def _unfolded(tensor: Tensor) -> Tensor:
    while (recipe := recipe_of(tensor)) is not None:
        tensor = recipe
    return tensor


def _from_definition(node: Tensor) -> BlockWeights | None:
    call = call_of(node)
    given = call.definition.arguments(call.inputs)
    codes = given["x"]
    block = given["block"]
    if given["axis"] % node.ndim != node.ndim - 1:
        return None
    weights = _from_codes(codes, given["codebook"], _factors(given["scale"], codes, block))
    zero = given["zero"]
    if weights is None or (weights.codebook and zero is not None):
        return None
    if given["minimum"] is not None:
        weights = replace(weights, minima=_factors(given["minimum"], codes, block))
    if isinstance(zero, Tensor):
        zero = ops.cast(zero, zero.dtype.widened if zero.dtype.widened.is_float else _byte_for(zero.dtype))
        return replace(weights, zero_points=(_table(zero, codes, block),))
    return replace(weights, zero=weights.zero + (zero or 0))


def _from_codes(codes: Tensor, codebook: Sequence[float], scales: tuple[Table, ...]) -> BlockWeights | None:
    """Make the codes unsigned. A signed one gets a zero point, and a float of 4 bits a codebook."""
    dtype = codes.dtype
    if dtype is DType.FLOAT4_E2M1FN:
        first, *others = scales
        halves = first._replace(entries=ops.multiply(ops.cast(first.entries, DType.FLOAT32), 0.5))
        return BlockWeights(code_bits(codes), 4, (halves, *others), codebook=_FLOAT4_HALVES)
    if not dtype.widened.is_integer or dtype.bits > 8 or not all(n in range(-128, 128) for n in codebook):
        return None
    if dtype.lowest < 0:
        return BlockWeights(code_bits(codes), dtype.bits, scales, zero=-int(dtype.lowest))
    traced = trace(codes) if dtype is DType.UINT8 else None
    bits = dtype.bits if traced is None else traced.parts.bits
    return BlockWeights(code_bits(codes), bits, scales, codebook=tuple(map(int, codebook)))


def _byte_for(dtype: DType) -> DType:
    return DType.INT8 if dtype.lowest < 0 else DType.UINT8


def _factors(table: Tensor, codes: Tensor, block: int) -> tuple[Table, ...]:
    """A table of bytes times the scales of larger blocks stays as those two factors."""
    node = _unfolded(table)
    if is_node(node) and call_of(node).op == "dequantise_blocks":
        call = call_of(node)
        given = call.definition.arguments(call.inputs)
        is_product = given["zero"] is None and given["minimum"] is None and not given["codebook"]
        is_along_rows = given["axis"] % node.ndim == node.ndim - 1
        if is_product and is_along_rows and given["x"].dtype in (DType.INT8, DType.UINT8):
            return _table(given["scale"], codes, block * given["block"]), _table(given["x"], codes, block)
    return (_table(table, codes, block),)


def _table(entries: Tensor, codes: Tensor, block: int) -> Table:
    """Write out the entries that rows share."""
    shape = (*codes.shape[:-1], ceil_div(codes.shape[-1], block))
    return Table(entries if entries.shape == shape else ops.broadcast_to(entries, shape), block)


def _reshaped(source: BlockWeights, result: Tensor) -> BlockWeights | None:
    """Rows may be cut or joined, but only between blocks."""
    old, new = (as_index(tensor.shape[-1]).const for tensor in (source.codes, result))
    if old != new and any(math.gcd(old, new) % table.block for table in source.tables):
        return None
    rows = result.shape[:-1]
    entries = [ops.reshape(table.entries, [*rows, ceil_div(new, table.block)]) for table in source.tables]
    return source.with_parts(ops.reshape(source.codes, result.shape), entries)


def _keeps_rows_whole(node: Tensor) -> bool:
    """Whether each row of a move's result is one row of its first input, in the same order."""
    source = call_of(node).inputs[0]
    stage, *others = stages_of(node)
    if others or not node.ndim or node.shape[-1] != source.shape[-1]:
        return False
    column = stage.axes[-1]
    reads = [load.args[1:] for load in expr.loads(stage.values) if load.args[0] is formal_input(node, source)]
    return all(at[-1] is column.index and not any(column in place.uses for place in at[:-1]) for at in reads)
