"""Recognises a constant that is quantised in blocks along its last axis, and takes it apart.

    concat(dequantise_blocks(a, s), dequantise_blocks(b, t))  ->  sources a and b, and scales = concat(s, t)

`graph/encoded.py` finds the narrow values of any weight, for a kernel that decodes them to floats. A kernel that
multiplies the codes themselves must know more: that each row is made of whole blocks, and where its codes' bits lie.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright import ops
from tilewright.graph.fold import recipe_of
from tilewright.graph.graph import call_of, formal_input, is_node, made_by, reapply, stages_of
from tilewright.ir import expr
from tilewright.ir.compute import compute
from tilewright.ir.division import ravel
from tilewright.ir.dtype import DType
from tilewright.ir.index import as_index, ceil_div, volume
from tilewright.ir.tensor import Tensor
from tilewright.ops.blocks import code_bits
from tilewright.ops.gguf import FORMATS, Plane

_ROW_MOVES = ("transpose", "slice", "split", "take", "flip", "copy")
_RESHAPES = ("reshape", "expand_dims", "squeeze")
_FLOAT4_HALVES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Twice the number that each pattern of a float4_e2m1fn stands for."""
_MOST_MOVES = 32
_BLOCK = 32


class Table(NamedTuple):
    """A number for each run of `block` elements along the last axis."""

    entries: Tensor
    block: int


class StoredCodes(NamedTuple):
    """How the codes of a row lie in the bytes that they came in, as blocks of a multiple of 32."""

    row_bytes: int
    block_bytes: int
    block_elements: int
    planes: tuple[Plane, ...]
    bits: int
    is_signed: bool

    @property
    def sign_bit(self) -> int:
        """The bit that makes a code negative, or 0 if none does."""
        return 1 << self.bits - 1 if self.is_signed else 0


@dataclass(frozen=True)
class BlockWeights:
    """Elements that are `(code - zero) * scale + minimum`."""

    sources: tuple[Tensor, ...]
    """The bytes that hold the codes, a row after another."""
    stored: StoredCodes
    rows: Tensor
    """Which of all the sources' rows each row is. It has the weights' shape, but for a last axis of 1."""
    depth: int
    scales: tuple[Table, ...]
    """The scale is the product of these. There are two if the scales are themselves quantised in blocks."""
    zero: int = 0
    zero_points: tuple[Table, ...] = ()
    """If there is one, it is subtracted as well as `zero`."""
    minima: tuple[Table, ...] = ()
    """The minimum is the product of these, or 0 if there are none."""
    codebook: tuple[int, ...] = ()
    """If given, each code is a position in this list of int8 values, and stands for the value there."""
    has_moved: bool = False
    """Whether the rows may be other than those of one source, in order."""

    @property
    def roles(self) -> tuple[tuple[Table, ...], ...]:
        return self.scales, self.zero_points, self.minima

    @property
    def tables(self) -> list[Table]:
        return [table for role in self.roles for table in role]

    @property
    def source_rows(self) -> int:
        return sum(as_index(volume(source.shape)).const for source in self.sources) // self.stored.row_bytes

    @property
    def kind(self) -> Hashable:
        """Weights of the same kind can be joined into one matrix, and take no more memory there."""
        tables = tuple(tuple((table.block, table.entries.dtype) for table in role) for role in self.roles)
        return self.stored, self.zero, self.codebook, tables

    def with_parts(self, rows: Tensor, entries: Sequence[Tensor]) -> BlockWeights:
        """Return weights of the same kind with other rows, and with other entries for each of `tables`."""
        given = iter(entries)
        scales, zero_points, minima = (tuple(Table(next(given), table.block) for table in role) for role in self.roles)
        return replace(self, rows=rows, scales=scales, zero_points=zero_points, minima=minima)

    def moved(self, move: Callable[[Tensor], Tensor]) -> BlockWeights:
        """Apply a function that moves whole rows."""
        return replace(self.with_parts(move(self.rows), [move(table.entries) for table in self.tables]), has_moved=True)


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
    firsts = itertools.accumulate((part.source_rows for part in known), initial=0)
    rows = ops.concat([ops.add(part.rows, first) for part, first in zip(known, firsts, strict=False)], axis)
    sources = tuple(source for part in known for source in part.sources)
    return replace(known[0].with_parts(rows, entries), sources=sources, has_moved=True)


def _unfolded(tensor: Tensor) -> Tensor:
    while (recipe := recipe_of(tensor)) is not None:
        tensor = recipe
    return tensor


def _from_definition(node: Tensor) -> BlockWeights | None:
    call = call_of(node)
    given = call.definition.arguments(call.inputs)
    codes = given["x"]
    block = given["block"]
    zero = given["zero"]
    codebook = _FLOAT4_HALVES if codes.dtype is DType.FLOAT4_E2M1FN else given["codebook"]
    are_integers = (codes.dtype.widened.is_integer or codebook) and all(n in range(-128, 128) for n in codebook)
    if not are_integers or codes.dtype.bytes > 1 or (codebook and zero is not None):
        return None
    if given["axis"] % node.ndim != node.ndim - 1 or not all(isinstance(size, int) and size for size in node.shape):
        return None

    scales = _factors(given["scale"], codes, block)
    if codes.dtype is DType.FLOAT4_E2M1FN:
        halves = ops.multiply(ops.cast(scales[0].entries, DType.FLOAT32), 0.5)
        scales = (Table(halves, scales[0].block), *scales[1:])
    source, stored = _stored_codes(codes, given["bits"] or codes.dtype.bits)
    weights = BlockWeights((source,), stored, _numbered_rows(node), codes.shape[-1], scales)
    weights = replace(weights, codebook=tuple(map(int, codebook)))
    if given["minimum"] is not None:
        weights = replace(weights, minima=_factors(given["minimum"], codes, block))
    if isinstance(zero, Tensor):
        zero = ops.cast(zero, zero.dtype.widened if zero.dtype.widened.is_float else _byte_for(zero.dtype))
        return replace(weights, zero_points=(_table(zero, codes, block),))
    return replace(weights, zero=zero or 0)


def _stored_codes(codes: Tensor, bits: int) -> tuple[Tensor, StoredCodes]:
    """Find the bytes that codes were unpacked from. Failing that, give each code a byte."""
    is_signed = codes.dtype.widened.is_integer and codes.dtype.lowest < 0
    width = as_index(codes.shape[-1]).const
    node = _unfolded(codes)
    while reshaping := made_by(node, *_RESHAPES):
        node = _unfolded(reshaping.inputs[0])
    if (call := made_by(node, "gguf_codes")) and width % (form := FORMATS[call.attrs["name"]]).elements == 0:
        bits = min(bits, sum(plane.width for plane in form.planes))
        row_bytes = width // form.elements * form.bytes
        return call.inputs[0], StoredCodes(row_bytes, form.bytes, form.elements, tuple(form.planes), bits, is_signed)
    call = made_by(node, "unpack_bits")
    if call and not call.attrs["high_first"] and width % _BLOCK == 0:
        source = call.inputs[0]
        plane = Plane(0, bits, 1)
    else:
        source = codes if codes.dtype is DType.UINT8 else code_bits(codes, bits)
        plane = Plane(0, 8, 1)
        if missing := -width % _BLOCK:
            source = ops.pad(source, [*[(0, 0)] * (codes.ndim - 1), (0, missing)])
            width += missing
    return source, StoredCodes(width * plane.width // 8, _BLOCK * plane.width // 8, _BLOCK, (plane,), bits, is_signed)


def _numbered_rows(tensor: Tensor) -> Tensor:
    """Number a tensor's rows in order."""
    shape = (*tensor.shape[:-1], 1)
    return compute(shape, lambda *at: ravel(at, shape), name="rows")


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
    """Rows that have not moved may be cut or joined, but only between blocks."""
    leading = result.shape[:-1]
    depth = as_index(result.shape[-1]).const
    if depth == source.depth:
        reshaped = source.moved(lambda part: ops.reshape(part, [*leading, part.shape[-1]]))
        return replace(reshaped, has_moved=source.has_moved)
    stored = source.stored
    blocks = (stored.block_elements, *(table.block for table in source.tables))
    if source.has_moved or any(math.gcd(source.depth, depth) % block for block in blocks):
        return None
    entries = [ops.reshape(table.entries, [*leading, depth // table.block]) for table in source.tables]
    stored = stored._replace(row_bytes=depth // stored.block_elements * stored.block_bytes)
    return replace(source.with_parts(_numbered_rows(result), entries), stored=stored, depth=depth)


def _keeps_rows_whole(node: Tensor) -> bool:
    """Whether each row of a move's result is one row of its first input, in the same order."""
    source = call_of(node).inputs[0]
    stage, *others = stages_of(node)
    if others or not node.ndim or node.shape[-1] != source.shape[-1]:
        return False
    column = stage.axes[-1]
    reads = [load.args[1:] for load in expr.loads(stage.values) if load.args[0] is formal_input(node, source)]
    return all(at[-1] is column.index and not any(column in place.uses for place in at[:-1]) for at in reads)
