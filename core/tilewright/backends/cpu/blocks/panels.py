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

from tilewright.graph.block_weights import Table
from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index
from tilewright.ir.tensor import Tensor
from tilewright.ops.blocks import ROUNDING_BLOCK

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

    def entries_in_row(self, block: int) -> int:
        """How many entries a column has in a table with blocks of this length."""
        return -(-self.steps * STEP // block)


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
        for width, low_bit in planes_of(layout.bits):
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
            row = place.panel * self.layout.entries_in_row(block) + term // block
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


def planes_of(bits: int) -> Iterator[tuple[int, int]]:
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
