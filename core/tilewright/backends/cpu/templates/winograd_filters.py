"""The transformed filters of Winograd's method on a CPU, which are up to four times as many numbers as the filters.

They may be made at any of three times:

    "compile"    They are stored in float32, which takes up to 16 times the memory of int8 filters.
    "run"        The filters are stored, as narrow as they came, and each run transforms them all into the arena.
    "task"       Each task transforms a panel's filters for one row of places, just before it multiplies by them.
                 They then never leave the L2 cache, which suits large filters on a small image.
"""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from tilewright.backends.cpu.templates.panels import pack_panels
from tilewright.backends.nests import unroll_and_vectorize
from tilewright.dispatch.stages import Stages
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, ceil_div, minimum
from tilewright.ir.tensor import Compute, Tensor, constant
from tilewright.ir.tree import Loop
from tilewright.ops.convolution import Convolution
from tilewright.ops.winograd import matrices
from tilewright.schedule import Schedule

_STORED_WIDTH = 16
"""The direct sums of unsafe tiles read their filters in panels of this width, so the two share one stored weight."""


class AtRunTime(Compute):
    """A stage that is left for the kernel to compute, although it reads only constants."""

    @property
    def is_foldable(self) -> bool:
        return False


def transformed_filters(c: Convolution, tile: int, width: int, when: str) -> Stages:
    """Transform the filters, to (panel, i, j, channel, filter in the panel).

    The stage `half` has them transformed along i alone. It is None if they are transformed while compiling.
    """
    matrix = matrices(tile)[1]
    if when == "compile":
        return Stages(_transformed_at_once(c, matrix, width), taps=None, half=None)
    taps = _packed_taps(c, _STORED_WIDTH)
    table = constant(matrix, c.dtype, "winograd.matrix")

    def along_i(panel: Index, i: Index, b: Index, channel: Index, place: Index) -> Expr:
        column = panel * width + place
        stored_panel = minimum(column // _STORED_WIDTH, taps.shape[1] - 1)
        terms = [table[i, a] * taps[0, stored_panel, a, b, channel, column % _STORED_WIDTH] for a in range(3)]
        return terms[0] + terms[1] + terms[2]

    def along_j(panel: Index, i: Index, j: Index, channel: Index, place: Index) -> Expr:
        values = [half[panel, i, b, channel, place] for b in range(3)]
        return expr.pick(j, [_weighted_sum(values, row) for row in matrix.tolist()])

    panels = ceil_div(c.filters, width)
    side = len(matrix)
    stage = compute([panels, side, 3, c.group_channels, width], along_i, in_bounds=True).source
    assert isinstance(stage, Compute)
    (half,) = AtRunTime(stage.axes, stage.values).named("winograd.filters.half")
    shape = [panels, side, side, c.group_channels, width]
    return Stages(compute(shape, along_j, name="winograd.filters", in_bounds=True), taps=taps, half=half)


def _weighted_sum(values: Sequence[Expr], factors: Sequence[float]) -> Expr:
    """The middle term comes last. The rows for opposite points differ only in its sign, so they share the rest."""
    terms = [values[n] if factors[n] == 1 else values[n] * factors[n] for n in (0, 2, 1) if factors[n]]
    return functools.reduce(operator.add, terms)


def schedule_filters(s: Schedule, filters: Stages, lanes: int, row_of_places: Loop | None) -> None:
    """Transform the filters inside a task's loop over rows of places, or with None all of them beforehand."""
    if row_of_places is None:
        panel, i, j, channel, place = s.loops(filters.result)
    else:
        panel, i, j, channel, place = s.compute_at(filters.result, row_of_places)
    vector, lane = s.split(place, [None, lanes])
    s.reorder(panel, i, channel, vector, j, lane)
    unroll_and_vectorize(s, j, lane)
    *_, b, _, place = s.compute_at(filters.half, vector)
    unroll_and_vectorize(s, b, place)
    if row_of_places is None:
        s.parallel(s.fuse(panel, i))
    else:  # The stores of one channel then lie together, and not in the same set of the L1 cache.
        s.transform_layout(filters.result, [0, 1, 3, 2, 4])


def _packed_taps(c: Convolution, width: int) -> Tensor:
    depth = [3, 3, c.group_channels]
    return pack_panels("winograd.taps", 1, depth, c.filters, width, lambda _, at, o: c.weight(o, at[:2], at[2]))


def _transformed_at_once(c: Convolution, matrix: np.ndarray, width: int) -> Tensor:
    """The filters are packed first, while they are small, and each result is rounded only once."""
    taps = _packed_taps(c, width)
    side = len(matrix)
    table = constant(np.kron(matrix, matrix).reshape(side, side, 3, 3), c.dtype, "winograd.matrix")
    a, b = c.taps()
    return compute(
        [taps.shape[1], side, side, c.group_channels, width],
        lambda panel, i, j, k, o: reduction.sum(table[i, j, a, b] * taps[0, panel, a, b, k, o], over=[a, b]),
        name="winograd.packed",
        in_bounds=True,
    )
