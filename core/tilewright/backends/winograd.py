"""What Winograd's F(m x m, 3 x 3) is on any machine: all but the products between its two transforms."""

import functools
from typing import TypeVar

from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Decline, Workload
from tilewright.ir.compute import compute
from tilewright.ir.division import ravel, unravel
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, ceil_div, volume
from tilewright.ir.tensor import Tensor
from tilewright.ops.convolution import Convolution
from tilewright.ops.winograd import transformed_data, transformed_result
from tilewright.ops.winograd_guard import WinogradGuard

_Axis = TypeVar("_Axis")


def require_winograd(work: Workload) -> None:
    c = Convolution(work.inputs, work.attrs)
    if not work.target.allows_winograd:
        raise Decline("it is turned off")
    if any((axis.window, axis.stride, axis.dilation) != (3, 1, 1) for axis in c.axes):
        raise Decline("it takes only a 3x3 window at stride 1, with no dilation")
    if not c.dtype.is_float or 0 in (*c.shape, c.group_channels) or work.constant[0]:
        raise Decline("it takes only floats, and data that is neither constant nor empty")


def winograd_tile_sizes(work: Workload) -> tuple[int, ...]:
    """The larger tile magnifies the rounding of weights too much for float16."""
    return (2,) if work.target.precision == "float16" else (2, 4)


class WinogradTiles:
    """A convolution's outputs, as `count` squares of `tile` by `tile`. Each is made from a square of `side` by `side`.

    Transformed tensors have the axes (number, i, j, channel); or (i, j, number, channel), with `places_first`.
    """

    def __init__(self, c: Convolution, tile: int, *, places_first: bool = False) -> None:
        self._c = c
        self._tile = tile
        self._places_first = places_first
        self._grid = [c.batch, *(ceil_div(axis.outputs, tile) for axis in c.axes)]
        self.count = volume(self._grid)
        self.side = tile + 2

    def data(self) -> Tensor:
        """The transformed tiles of the input."""
        return self._data_stages.result

    def result(self, products: Tensor | Stages) -> Stages:
        """Transform the products of `data()` and the weights back. Returns the result and all of the method's stages.

        image                the padded input, or None
        tiles                the input, cut into tiles
        data_half, data      the tiles, transformed along one axis and along both
        products             the argument, be it a tensor or a record
        result_half, squares the products, transformed back along one axis and along both
        cells, ranges        the size of each cell of the input, and the smallest and largest in each tile
        unsafe, direct       whether a tile's cells differ too much in size, and the direct sums for such tiles
        """
        c = self._widened
        tile = self._tile
        guard = WinogradGuard(c, tile, self._grid)
        sums = products.result if isinstance(products, Stages) else products
        half, squares = transformed_result(sums, tile, 0 if self._places_first else 1)

        def scatter(*at: Index) -> Expr:
            image, (row, column), filter_ = c.roles(at)
            number = ravel([image, row // tile, column // tile], self._grid)
            transformed = squares[self._ordered(number, row % tile, column % tile, filter_)]
            return guard.output(image, row, column, filter_, transformed)

        return self._data_stages.extended(
            compute(c.shape, scatter, name="winograd", axes=c.out_layout.lower(), in_bounds=True),
            data=self.data(),
            products=products,
            result_half=half,
            squares=squares,
            cells=guard.cells,
            ranges=guard.ranges[0],
            unsafe=guard.unsafe,
            direct=guard.direct,
        )

    @functools.cached_property
    def _data_stages(self) -> Stages:
        c = self._widened
        names = self._ordered("number", "i", "j", "channel")

        def gather(*indices: Index) -> Expr:
            at = dict(zip(names, indices, strict=True))
            image, row, column = unravel(at["number"], self._grid)
            return c.data(image, [row * self._tile, column * self._tile], [at["i"], at["j"]], at["channel"])

        shape = self._ordered(self.count, self.side, self.side, c.group_channels)
        tiles = compute(shape, gather, name="winograd.tiles", axes=names, in_bounds=True)
        half, data = transformed_data(tiles, self._tile, names.index("i"))
        return Stages(data, image=c.padding_stage(), tiles=tiles, data_half=half)

    @functools.cached_property
    def _widened(self) -> Convolution:
        """The convolution, with its data padded to whole tiles."""
        self._c.widen([count * self._tile for count in self._grid[1:]], self._c.filters)
        return self._c

    def _ordered(self, number: _Axis, i: _Axis, j: _Axis, channel: _Axis) -> list[_Axis]:
        return [i, j, number, channel] if self._places_first else [number, i, j, channel]
