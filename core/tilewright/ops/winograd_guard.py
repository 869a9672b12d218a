"""Keeps Winograd's method from spreading one cell over its tile.

The transforms mix all of a tile's cells into all of its outputs. What a large cell adds to the wrong ones cancels only
to within its own rounding, and a NaN or an infinity does not cancel at all. So each run measures the cells, and a tile
whose cells differ too much in size is convolved directly.
"""

from collections.abc import Sequence

from tilewright.ir import expr, index, reduction
from tilewright.ir.compute import compute
from tilewright.ir.division import ravel, unravel
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index, ceil_div, volume
from tilewright.ir.tensor import Tensor
from tilewright.ops.convolution import Convolution

_WIDEST_RANGE = 32
"""How many times as large as a tile's smallest cell its largest may be. It must be a power of two."""
_LARGEST_CELL = 1e20
_LEAST_GAIN = 1e-12
"""With the largest cell, this leaves the transforms room below overflow, however small a channel's weights are."""
_PANEL = 16
"""So many filters lie side by side in the weights of the direct sums."""


class WinogradGuard:
    """The stages that measure the input, `cells` and `ranges`, and those that redo some tiles, `unsafe` and `direct`.

    `grid` has the numbers of images, and of tiles down and across. `c.data` must serve all those tiles whole.
    """

    def __init__(self, c: Convolution, tile: int, grid: Sequence[Size]) -> None:
        self._c = c
        self._tile = tile
        self._grid = grid
        self._bits = DType.INT64 if c.dtype is DType.FLOAT64 else DType.INT32
        self.cells = self._cells()
        self.ranges = self._ranges(self.cells)
        self.unsafe = self._unsafe_tiles(*self.ranges)
        self.direct = self._direct_sums()

    def output(self, image: Index, row: Index, column: Index, filter_: Index, transformed: Expr) -> Expr:
        """An element of the convolution, given what the transforms make of it."""
        number = ravel([image, row // self._tile, column // self._tile], self._grid)
        direct = self.direct[number, row % self._tile, column % self._tile, filter_]
        return expr.where(self.unsafe[number], direct, transformed)

    def _cells(self) -> Tensor:
        """Each cell's size: the most that one of its channels can add to an output. Padding repeats the image's edge.

        Sizes are held as their bits, which are in the same order as the floats, with NaN last.
        """
        c = self._c
        taps = c.taps()
        filter_ = reduction.reduce_axis(c.filters, "o")

        def largest_weight(k: Index) -> Expr:
            return reduction.max(
                expr.extreme("max", abs(c.weight(filter_, taps, k)), _LEAST_GAIN), over=[filter_, *taps]
            )

        gain = compute([c.group_channels], largest_weight, name="winograd.gain", in_bounds=True)
        channel = reduction.reduce_axis(c.group_channels, "k")

        def size(image: Index, row: Index, column: Index) -> Expr:
            inside = [
                index.maximum(index.minimum(at, as_index(axis.before) + axis.size - 1), axis.before)
                for at, axis in zip((row, column), c.axes, strict=True)
            ]
            weighted = c.data(image, inside, [index.ZERO] * 2, channel) * gain[channel]
            return reduction.max(self._bits_of(abs(weighted)), over=channel)

        sides = [count * self._tile + 2 for count in self._grid[1:]]
        return compute([c.batch, *sides], size, name="winograd.cells", in_bounds=True)

    def _ranges(self, cells: Tensor) -> tuple[Tensor, ...]:
        """The sizes of each tile's smallest and largest cells."""
        i, j = (reduction.reduce_axis(self._tile + 2, name) for name in "ij")

        def widest(a: tuple[Expr, ...], b: tuple[Expr, ...]) -> list[Expr]:
            return [expr.extreme("min", a[0], b[0]), expr.extreme("max", a[1], b[1])]

        def ends(number: Index) -> tuple[Expr, ...]:
            image, row, column = unravel(number, self._grid)
            cell = cells[image, row * self._tile + i, column * self._tile + j]
            return reduction.reduce([cell, cell], over=[i, j], identity=[self._bits.highest, 0], combine=widest)

        return compute([volume(self._grid)], ends, name="winograd.range", in_bounds=True)

    def _unsafe_tiles(self, smallest: Tensor, largest: Tensor) -> Tensor:
        """Whether each tile's cells span too wide a range, or one of them is too large. One comparison tests both.

        A float's bits grow by the same step each time that it doubles, so a ratio of sizes is a difference of bits.
        """
        allowed = self._bits_of(_WIDEST_RANGE) - self._bits_of(1)

        def is_unsafe(number: Index) -> Expr:
            floor = expr.extreme("min", smallest[number], self._bits_of(_LARGEST_CELL) - allowed)
            return largest[number] - floor > allowed

        return compute(largest.shape, is_unsafe, name="winograd.unsafe")

    def _direct_sums(self) -> Tensor:
        """As (tile, row, column, filter), and 0 for a safe tile, whose loops lowering then skips."""
        c = self._c
        tile = self._tile
        taps = c.taps()
        channel = reduction.reduce_axis(c.group_channels, "k")

        def element(number: Index, i: Index, j: Index, o: Index) -> Expr:
            image, row, column = unravel(number, self._grid)
            data = c.data(image, [row * tile + i, column * tile + j], taps, channel)
            term = data * weights[o // _PANEL, *taps, channel, o % _PANEL]
            return reduction.sum(expr.where(self.unsafe[number], term, 0), over=[*taps, channel])

        def weight(panel: Index, i: Index, j: Index, k: Index, o: Index) -> Expr:
            filter_ = panel * _PANEL + o
            return expr.where(filter_ < c.filters, c.weight(filter_, [i, j], k), 0)

        shape = [ceil_div(c.filters, _PANEL), 3, 3, c.group_channels, _PANEL]
        weights = compute(shape, weight, name="winograd.panels", in_bounds=True)
        return compute([volume(self._grid), tile, tile, c.filters], element, name="winograd.direct", in_bounds=True)

    def _bits_of(self, value: Expr | float) -> Expr:
        return expr.make("bitcast", self._bits, expr.as_expr(value, self._c.dtype))
