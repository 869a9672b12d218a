"""The operators that read packed block-quantised weights: a product, and a lookup of rows.

    steps[step, row]      the scale of 32 terms of the data        levels[step, row, k]   those terms, as int8
    offsets, totals       the sum of a group's levels, which takes zero points out of the sums and puts minima in
    dots[group, row, ...] = sum(levels * codes), in integers
    sums[row, ...]        = sum((dots * scales + totals * minima) * steps), in floats

A group is the 32 or 16 terms that share all their scales. The rounded data has its steps outermost, because the
schedule runs all the rows past one step of the weights.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.backends.cpu.blocks.panels import PANEL, STEP, STREAMS, WORD, WORDS_IN_STEP, Panels, Place
from tilewright.backends.sizes import round_up
from tilewright.dispatch.stages import Stages
from tilewright.graph.block_weights import Table
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute, require_equal
from tilewright.ir.division import ravel, unravel
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import ONE, ZERO, Index, Size, as_index, minimum, volume
from tilewright.ir.tensor import Tensor
from tilewright.ops.blocks import largest_magnitude, level_of, level_size
from tilewright.ops.composite import Operation, replay
from tilewright.ops.definition import operator
from tilewright.ops.indexing import checked_position


@operator("block_dense", exact=["packed"])
def block_dense(
    x: Tensor,
    packed: Sequence[Tensor],
    operands: Sequence[Tensor] = (),
    *,
    layout: Sequence[Any],
    columns: int,
    row_multiple: int,
    depth_axes: int = 1,
    gate: Sequence[Operation] = (),
) -> Tensor:
    """`dense(round_to_int8(x), w)` for packed weights, with the rounded data padded to a multiple of some rows.

    The depth runs over the last `depth_axes` axes of `x`.
    With a `gate`, each stream is a product of its own, and the result is those operations on the two and `operands`.
    """
    return BlockProduct(x, Panels(packed, layout), row_multiple, depth_axes).stages(columns, gate, operands).result


@operator("block_rows", exact=["packed"])
def block_rows(indices: Tensor, packed: Sequence[Tensor], *, layout: Sequence[Any], rows: int, message: str) -> Tensor:
    """`take(w, indices)` for packed weights of so many rows. Each row comes as (step, word, byte)."""
    weights = Panels(packed, layout)

    def element(*at: Index) -> Expr:
        *which, step, word, byte = at
        return weights.element(checked_position(indices[which], rows, message), step * WORDS_IN_STEP + word, byte)

    return compute([*indices.shape, weights.layout.steps, WORDS_IN_STEP, WORD], element, name="rows", in_bounds=True)


class BlockProduct:
    """Builds the stages of one `block_dense`."""

    def __init__(self, x: Tensor, weights: Panels, row_multiple: int, depth_axes: int) -> None:
        self.x = x
        self.leading = x.shape[:-depth_axes]
        self.depth_shape = x.shape[-depth_axes:]
        self.weights = weights
        self.layout = weights.layout
        self.rows = round_up(volume(self.leading), row_multiple)
        self.groups = self.layout.steps * STEP // self.layout.group

    def stages(self, columns: int, gate: Sequence[Operation], operands: Sequence[Tensor]) -> Stages:
        """The result is the sums in the operator's shape, or the gate's operations on them."""
        data = self._rounded_data()
        weights = self._unpacked_weights()
        dots = self._dots(data.result, weights.result)
        sums = self._sums(dots, data, weights)
        if gate:
            first = self._laid_out(sums, columns, lambda column: Place(ZERO, column // PANEL, column % PANEL))
            second = self._laid_out(sums, columns, lambda column: Place(ONE, column // PANEL, column % PANEL))
            result = replay(gate, [first, second, *operands])
        else:
            result = self._laid_out(sums, columns, self.weights.place)
        return Stages(result, data=data, weights=weights, dots=dots, sums=sums)

    def _data(self, row: Index, term: Index) -> Expr:
        """Rows past the last repeat it, and terms past the depth are zero."""
        if self.rows is not volume(self.leading):
            row = minimum(row, as_index(volume(self.leading)) - 1)
        element = self.x[*unravel(row, self.leading), *unravel(term, self.depth_shape)]
        return expr.where(term < self.layout.depth, element.astype(DType.FLOAT32), 0)

    def _rounded_data(self) -> Stages:
        layout = self.layout
        k = reduction.reduce_axis(STEP, "k")
        misfit = f"dense: x {list(self.x.shape)} and its weights must share K, which is {layout.depth}"
        steps = compute(
            [layout.steps, self.rows],
            lambda step, row: level_size(largest_magnitude(self._data(row, step * STEP + k), k)),
            name="steps",
            checks=[require_equal(volume(self.depth_shape), layout.depth, misfit)],
            in_bounds=True,
        )
        levels = compute(
            [layout.steps, self.rows, STEP],
            lambda step, row, k: level_of(self._data(row, step * STEP + k), steps[step, row]),
            name="levels",
            in_bounds=True,
        )
        offsets = totals = None
        if layout.zero:
            offsets = self._for_each_group("offsets", levels, lambda total: total * -layout.zero)
        if self.weights.zero_points or self.weights.minima:
            totals = self._for_each_group("totals", levels, lambda total: total.astype(DType.FLOAT32))
        return Stages(levels, steps=steps, offsets=offsets, totals=totals)

    def _level(self, levels: Tensor, group: Index, row: Index, k: Index) -> Expr:
        groups_in_step = STEP // self.layout.group
        return levels[group // groups_in_step, row, group % groups_in_step * self.layout.group + k].astype(DType.INT32)

    def _for_each_group(self, name: str, levels: Tensor, finish: Callable[[Expr], Expr]) -> Tensor:
        """A function of the sum of each group's levels."""
        k = reduction.reduce_axis(self.layout.group, "k")

        def element(group: Index, row: Index) -> Expr:
            return finish(reduction.sum(self._level(levels, group, row, k), over=k))

        return compute([self.groups, self.rows], element, name=name, in_bounds=True)

    def _unpacked_weights(self) -> Stages:
        """The codes as bytes and the tables as floats. The schedule keeps one step of them in registers."""
        layout = self.layout

        def code(word: Index, stream: Index, panel: Index, column: Index, byte: Index) -> Expr:
            return self.weights.code(Place(stream, panel, column), word, byte)

        def widened(name: str, tables: Sequence[Table]) -> Tensor | None:
            def entry(group: Index, stream: Index, panel: Index, column: Index) -> Expr:
                return self.weights.entry(tables, Place(stream, panel, column), group * layout.group)

            return compute([self.groups, *places], entry, name=name, in_bounds=True) if tables else None

        places = [STREAMS, layout.panels, PANEL]
        return Stages(
            compute([layout.steps * WORDS_IN_STEP, *places, WORD], code, name="codes", in_bounds=True),
            scales=widened("scales", self.weights.scales),
            zero_points=widened("zero_points", self.weights.zero_points),
            minima=widened("minima", self.weights.minima),
        )

    @property
    def _sums_shape(self) -> list[Size]:
        return [self.rows, STREAMS, self.layout.panels, PANEL]

    def _dots(self, levels: Tensor, codes: Tensor) -> Tensor:
        k = reduction.reduce_axis(self.layout.group, "k")

        def element(group: Index, row: Index, stream: Index, panel: Index, column: Index) -> Expr:
            term = group * self.layout.group + k
            code = codes[term // WORD, stream, panel, column, term % WORD]
            return reduction.sum(self._level(levels, group, row, k) * code.astype(DType.INT32), over=k)

        return compute([self.groups, *self._sums_shape], element, name="dots", in_bounds=True)

    def _sums(self, dots: Tensor, data: Stages, weights: Stages) -> Tensor:
        step = reduction.reduce_axis(self.layout.steps, "step")
        part = reduction.reduce_axis(STEP // self.layout.group, "part")
        group = step * (STEP // self.layout.group) + part

        def element(row: Index, stream: Index, panel: Index, column: Index) -> Expr:
            at = (group, stream, panel, column)
            dot = dots[group, row, stream, panel, column]
            if data.offsets is not None:
                dot += data.offsets[group, row]
            value = dot.astype(DType.FLOAT32)
            if weights.zero_points is not None:
                value += -weights.zero_points[at] * data.totals[group, row]
            value *= weights.scales[at]
            if weights.minima is not None:
                value = expr.rounded(value) + weights.minima[at] * data.totals[group, row]
            return reduction.sum(value * data.steps[step, row], over=[step, part])

        return compute(self._sums_shape, element, name="sums", in_bounds=True)

    def _laid_out(self, sums: Tensor, columns: int, place: Callable[[Index], Place]) -> Tensor:
        def element(*at: Index) -> Expr:
            return sums[ravel(at[:-1], self.leading), *place(at[-1])]

        return compute([*self.leading, columns], element, name="dense", in_bounds=True)
