"""What Winograd's F(m x m, 3 x 3) is on any machine: all but the products between its two transforms."""

import functools
from typing import TypeVar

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
    """The larger tile magnifies the rounding of weights too much for halves."""
    return (2,) if work.target.precision == "float16" else (2, 4)


class WinogradTiles:
    """A convolution's outputs, as `count` squares of `tile` by `tile`. Each is made from a square of `side` by `side`.

    Transformed tensors have the axes (number, i, j, channel); or (i, j, number, channel), with `places_first`.
    """

    def __init__(self, c: Convolution, tile: int, *, places_first: bool = False) -> None:
        self._c, self._tile, self._places_first = c, tile, places_first
        self._grid = [c.batch, *(ceil_div(axis.outputs, tile) for axis in c.axes)]
        self.count, self.side = volume(self._grid), tile + 2

    def data(self) -> Tensor:
        """The stages `conv.pad`, `winograd.tiles`, `winograd.data.half` and `winograd.data`."""
        c, tile, names = self._widened, self._tile, self._ordered("number", "i", "j", "channel")

        def gather(*indices: Index) -> Expr:
            at = dict(zip(names, indices, strict=True))
            image, row, column = unravel(at["number"], self._grid)
            return c.data(image, [row * tile, column * tile], [at["i"], at["j"]], at["channel"])

        shape = self._ordered(self.count, self.side, self.side, c.group_channels)
        patches = compute(shape, gather, name="winograd.tiles", axes=names, in_bounds=True)
        return transformed_data(patches, tile, names.index("i"))

    def result(self, products: Tensor) -> Tensor:
        """The stages `winograd.result.half` and `winograd.result`, those of `WinogradGuard`, and the result."""
        c, tile = self._widened, self._tile
        guard = WinogradGuard(c, tile, self._grid)
        squares = transformed_result(products, tile, 0 if self._places_first else 1)

        def scatter(*at: Index) -> Expr:
            image, (row, column), filter_ = c.roles(at)
            number = ravel([image, row // tile, column // tile], self._grid)
            transformed = squares[self._ordered(number, row % tile, column % tile, filter_)]
            return guard.output(image, row, column, filter_, transformed)

        return compute(c.shape, scatter, name="winograd", axes=c.out_layout.lower(), in_bounds=True)

    @functools.cached_property
    def _widened(self) -> Convolution:
        """The convolution, with its data padded to whole tiles."""
        self._c.widen([count * self._tile for count in self._grid[1:]], self._c.filters)
        return self._c

    def _ordered(self, number: _Axis, i: _Axis, j: _Axis, channel: _Axis) -> list[_Axis]:
        return [i, j, number, channel] if self._places_first else [number, i, j, channel]
