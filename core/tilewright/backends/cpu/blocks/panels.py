"""How block-quantised weights lie in memory on a CPU: one packed copy, for every number of rows and for lookups.

A *panel* is 16 of the product's columns, each of which is a row of the weights. A *word* is four bytes that belong to
one column, so a vector of words has a column in each lane of 32 bits, and no sum ever crosses lanes.

    codes[stream, panel, step, word, column, byte]        a step is 32 terms, and takes as many words as a code has bits
    table[stream, panel, block, column]                   for each table of scales, zero points or minima

The panels are dealt into two *streams*, the first half and the second. A task reads one panel of each, since two
distant runs of memory arrive faster than one.

Codes are cut into planes of 8, 4, 2 and 1 bits. A plane of `width` bits takes `width` words of a step, and the terms
from `4 * j` on have word `j % width` of those, from bit `j // width * width` up. So one shift and one mask of a
vector give four terms of each column, as a dot-product instruction wants them.
"""

from __future__ import annotations

import functools
import operator as python_operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilewright import ops
from tilewright.graph.block_weights import BlockWeights, Table
from tilewright.graph.fold import folded, value_of
from tilewright.ir import expr
from tilewright.ir.compute import compute
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, as_index
from tilewright.ir.tensor import Tensor
from tilewright.ops.blocks import ROUNDING_BLOCK
from tilewright.ops.definition import operator
from tilewright.ops.elementwise import converted
from tilewright.ops.quantisation import flip_sign

STEP = ROUNDING_BLOCK
PANEL = 16
STREAMS = 2
WORD = 4
WORDS_IN_STEP = STEP // WORD


class Layout(NamedTuple):
    """All that a kernel must know of packed weights, besides the tensors. It is an attribute of their operators."""

    depth: int
    panels: int
    """How many each stream has."""
    bits: int
    dtype: DType
    """The type of byte that codes are unpacked to."""
    zero: int
    codebook: tuple[int, ...]
    blocks: tuple[tuple[int, ...], ...]
    """The length of a block in each table of the scales, of the zero points and of the minima."""

    @property
    def steps(self) -> int:
        return -(-self.depth // STEP)

    @property
    def group(self) -> int:
        """How many terms in a row share all their scales, and so are summed as integers."""
        return STEP // 2 if any(block % STEP for role in self.blocks for block in role) else STEP

    @property
    def value_bits(self) -> int:
        """How many bits an unpacked code has."""
        return 8 if self.codebook else self.bits


class Place(NamedTuple):
    """Where a column of the product lies."""

    stream: Index
    panel: Index
    column: Index


class Panels:
    """Reads packed weights. `tensors` has the codes, and then the tables."""

    def __init__(self, tensors: Sequence[Tensor], layout: Sequence[object]) -> None:
        self.tensors = tuple(tensors)
        self.layout = Layout._make(layout)
        entries = iter(tensors[1:])
        self.scales, self.zero_points, self.minima = (
            [Table(next(entries), block) for block in role] for role in self.layout.blocks
        )

    def place(self, column: Index) -> Place:
        panel = column // PANEL
        return Place(panel // self.layout.panels, panel % self.layout.panels, column % PANEL)

    def code(self, place: Place, word: Index, byte: Index) -> Expr:
        """The unpacked code of the term `word * 4 + byte`."""
        layout = self.layout
        first = (place.panel * layout.steps + word // WORDS_IN_STEP) * layout.bits
        within = word % WORDS_IN_STEP
        fields = []
        for width, low_bit in _planes(layout.bits):
            row = first + low_bit + within % width
            stored = self.tensors[0][place.stream, (row * PANEL + place.column) * WORD + byte]
            # A choice among fixed shifts folds once the words are unrolled. Few processors shift bytes by a variable.
            choices = [_field(stored, width, first_bit, low_bit) for first_bit in range(0, 8, width)]
            fields.append(expr.pick(within // width, choices))
        code: Expr = functools.reduce(python_operator.or_, fields)
        return expr.look_up(code, layout.codebook, layout.dtype) if layout.codebook else code.astype(layout.dtype)

    def entry(self, tables: Sequence[Table], place: Place, term: Index) -> Expr:
        """The product of the tables' entries for one term of a column, as a float32."""
        factors = []
        for entries, block in tables:
            row = place.panel * _entries_in_row(self.layout.depth, block) + term // block
            factors.append(entries[place.stream, row * PANEL + place.column].astype(DType.FLOAT32))
        return expr.rounded(functools.reduce(python_operator.mul, factors))

    def element(self, column: Index, word: Index, byte: Index) -> Expr:
        """The weight that a code stands for."""
        place = self.place(column)
        term = word * WORD
        value = (self.code(place, word, byte).astype(DType.INT32) - self.layout.zero).astype(DType.FLOAT32)
        if self.zero_points:
            value -= self.entry(self.zero_points, place, term)
        value *= self.entry(self.scales, place, term)
        return expr.rounded(value) + self.entry(self.minima, place, term) if self.minima else value


def can_pack(weights: BlockWeights) -> bool:
    """Whether these are a matrix with elements, whose blocks are whole halves of steps."""
    shape = weights.codes.shape
    is_matrix = len(shape) == 2 and all(isinstance(size, int) and size > 0 for size in shape)
    return is_matrix and all(table.block % (STEP // 2) == 0 for table in weights.tables)


def padded_to(weights: BlockWeights, multiple: int) -> BlockWeights:
    """Add columns with a scale of zero, up to a multiple of this many."""
    missing = -as_index(weights.codes.shape[0]).const % multiple
    return weights.moved(lambda part: ops.pad(_arithmetic(part), [(0, missing), (0, 0)])) if missing else weights


def pack(weights: BlockWeights, dtype: DType) -> Panels:
    """Pack weights for an instruction that takes bytes of this type. Nothing large is evaluated yet."""
    weights = padded_to(weights, STREAMS * PANEL)
    columns, depth = (as_index(size).const for size in weights.codes.shape)
    codes = weights.codes
    zero = weights.zero
    codebook = weights.codebook
    if codebook and not dtype.is_signed:
        codebook = tuple(value + 128 for value in codebook)
        zero += 128
    elif weights.bits == 8 and dtype.is_signed:
        codes = ops.cast(flip_sign(codes), DType.UINT8)
        zero -= 128
    roles = (weights.scales, weights.zero_points, weights.minima)
    blocks = tuple(tuple(table.block for table in role) for role in roles)
    layout = Layout(depth, columns // (STREAMS * PANEL), weights.bits, dtype, zero, codebook, blocks)

    tensors = [_interleaved(_words(codes, layout))]
    for entries, block in weights.tables:
        entries = _widened_to(_narrowest(entries), _entries_in_row(depth, block))
        tensors.append(_interleaved(ops.expand_dims(entries, -1)))
    return Panels([folded(tensor) for tensor in tensors], layout)


def _planes(bits: int) -> Iterator[tuple[int, int]]:
    """The width of each plane, and its lowest bit in a code. That is also the first of its words in a step."""
    low_bit = 0
    for width in (8, 4, 2, 1):
        if bits & width:
            yield width, low_bit
            low_bit += width


def _field(byte: Expr, width: int, source: int, destination: int) -> Expr:
    """Move `width` bits of a byte from one place to another, and clear the rest."""
    if width == 8:
        return byte
    moved = byte >> source - destination if source >= destination else byte << destination - source
    return moved & (1 << width) - 1 << destination


def _entries_in_row(depth: int, block: int) -> int:
    return -(-(depth + -depth % STEP) // block)


def _words(codes: Tensor, layout: Layout) -> Tensor:
    """Pack each column's codes, as (column, word, byte)."""
    columns = codes.shape[0]
    steps = ops.reshape(_widened_to(codes, layout.steps * STEP), [columns, layout.steps, STEP])
    planes = [
        steps if width == 8 else _plane(steps, width, low_bit, layout.bits) for width, low_bit in _planes(layout.bits)
    ]
    return ops.reshape(planes[0] if len(planes) == 1 else ops.concat(planes, -1), [columns, -1, WORD])


@operator("bit_plane")
def _plane(steps: Tensor, width: int, low_bit: int, bits: int) -> Tensor:
    """Gather some bits of each step's codes into bytes. NumPy multiplies bytes far faster than it shifts them."""
    size = width * WORD

    def element(column: Index, step: Index, byte: Index) -> Expr:
        codes = [steps[column, step, first + byte] for first in range(0, STEP, size)]
        fields = codes if width == bits else [_field(code, width, low_bit, 0) for code in codes]
        return functools.reduce(lambda high, low: high * (1 << width) | low, reversed(fields))

    return compute([*steps.shape[:2], size], element, name="plane", in_bounds=True)


def _interleaved(parts: Tensor) -> Tensor:
    """Turn (column, position, element) into (stream, all the rest), with a panel's columns side by side."""
    _, positions, elements = parts.shape
    by_panel = ops.reshape(parts, [-1, PANEL, positions, elements])
    return ops.reshape(ops.transpose(by_panel, [0, 2, 1, 3]), [STREAMS, -1])


def _widened_to(matrix: Tensor, width: int) -> Tensor:
    """Terms past the depth meet data that is zero, so they may be anything finite."""
    missing = width - as_index(matrix.shape[1]).const
    return ops.pad(_arithmetic(matrix), [(0, 0), (0, missing)]) if missing else matrix


def _arithmetic(table: Tensor) -> Tensor:
    return converted(table, DType.FLOAT32) if table.dtype.is_storage_only else table


def _narrowest(entries: Tensor) -> Tensor:
    """Store float32 entries in 16 bits if that changes none, as when the model was quantised from 16-bit floats."""
    entries = _arithmetic(entries)
    if entries.dtype is not DType.FLOAT32:
        return entries
    values = value_of(entries)
    if not (values.view(np.uint32) & 0xFFFF).any():
        return ops.cast(entries, DType.BFLOAT16)
    with np.errstate(over="ignore"):
        return ops.cast(entries, DType.FLOAT16) if (values.astype(np.float16) == values).all() else entries
