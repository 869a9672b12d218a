"""3x3 convolution of 8-bit integers by Winograd's F(4 x 4, 3 x 3), with exact sums.

    for each task, in parallel:                 a block of tiles by a block of panels
        transform the block's tiles             or, where tasks would repeat that, all the tiles beforehand
        for each panel of filters:
            for each row of the 6 x 6 places in a tile:
                transform the panel's filters   so that they are stored as the bytes that they came as
                products = tiles @ filters      for each place, in register tiles
            for each tile:
                transform its products back, and apply the epilogue

The points of interpolation are 0, 1, -1, 2, -1/2 and infinity, and each transform is scaled to whole numbers. Data then
grows at most 196 times and filters 225 times, so both fit int16. The products wrap round in int32, and transform back
to 900 times the sums, modulo 2**32. The odd factor, 225, has an inverse there, and the factor of 4 costs two bits.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright import ops
from tilewright.backends.contraction import or_zero
from tilewright.backends.cpu.micro_kernels import micro_kernels_for
from tilewright.backends.cpu.templates.product import TiledProduct
from tilewright.backends.cpu.templates.tiles import balanced_tile, lanes_for
from tilewright.backends.cpu.templates.winograd_filters import AtRunTime
from tilewright.backends.nests import inline, is_packed, unroll_and_vectorize
from tilewright.backends.sizes import even_tile, round_up
from tilewright.dispatch.knobs import Choice, Config, Count, Knobs
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute
from tilewright.ir.division import ravel, unravel
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index, ceil_div, volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Compute, Tensor, constant
from tilewright.ir.tree import Loop
from tilewright.ops.convolution import Convolution
from tilewright.ops.quantisation import BYTES
from tilewright.schedule import Schedule
from tilewright.target.micro_kernel import MicroKernel

_TILE = 4
_SIDE = 6
_PAIR = 2
"""How many channels one step of the products takes."""
_INVERSE_OF_225 = pow(225, -1, 2**32) - 2**32 * (pow(225, -1, 2**32) >= 2**31)
_MOST_CHANNELS = 2**29 // (9 * 255 * 128)
"""With more, a sum might not fit the 30 bits that are left."""
_OPEN_SIDE = 28
"""The size of map to plan for when it is symbolic."""
_MOST_TILES = 64
"""The most tiles in a task. It transforms its filters once for all of them."""
_FILTER_COST = 2.5
"""Transforming filters takes as long as multiplying them by so many tiles would in float32."""
_TILE_COST = 6
"""Transforming a tile, either way, takes as long as multiplying it by so many channels would in float32."""


def _data_transform(d: Sequence[Expr]) -> list[Expr]:
    odd = d[3] - d[1]
    even = d[4] - d[2]
    return [
        (d[0] - d[2] + even) * 2 - odd * 3,
        (even + odd) * 2 - (d[2] + d[3]) * 3,
        (even - odd) * 2 + (d[2] - d[3]) * 3,
        even * 2 + odd,
        even - odd * 2,
        (d[5] - d[3] - odd) * 2 - even * 3,
    ]


_FILTER_MATRIX = np.array([[15, 0, 0], [-5, -5, -5], [5, -5, 5], [1, 2, 4], [-4, 2, -1], [0, 0, 15]], np.int16)


def _filter_transform(g: Sequence[Expr]) -> list[Expr]:
    """Multiply by `_FILTER_MATRIX`."""
    ends = g[0] + g[2]
    middle = g[1] * 2
    return [
        g[0] * 15,
        (ends + g[1]) * -5,
        (ends - g[1]) * 5,
        g[0] + middle + g[2] * 4,
        middle - g[0] * 4 - g[2],
        g[2] * 15,
    ]


def _result_transform(m: Sequence[Expr]) -> list[Expr]:
    even = m[1] + m[2]
    odd = m[1] - m[2]
    return [
        m[0] + even + m[3] + m[4] * 8,
        odd + m[3] * 2 - m[4] * 4,
        even + m[3] * 4 + m[4] * 2,
        odd + m[3] * 8 - m[4] + m[5],
    ]


class Int8Winograd(Template, op="conv2d", target="cpu", name="int8_winograd"):
    """Takes four times fewer multiplications than `int8`, on operands of 16 bits. Its sums are just as exact."""

    multiplies_bytes = True

    def check(self, work: Workload) -> None:
        c = Convolution(work.inputs, work.attrs)
        if not work.target.allows_winograd:
            raise Decline("it is turned off")
        if c.x.dtype not in BYTES or c.w.dtype is not DType.INT8 or c.dtype is not DType.INT32:
            raise Decline("it takes only int8 or uint8 data, int8 weights and an int32 result")
        if any((axis.window, axis.stride, axis.dilation) != (3, 1, 1) for axis in c.axes):
            raise Decline("it takes only a 3x3 window at stride 1, with no dilation")
        if 0 in (*c.shape, *c.x.shape) or work.constant != (False, True):
            raise Decline("it takes only constant weights, and data that is neither constant nor empty")
        if as_index(c.group_channels).hi > _MOST_CHANNELS:
            raise Decline(f"with over {_MOST_CHANNELS} channels, its sums might not be exact")
        if _micro_kernel(work) is None:
            raise Decline("the processor has no instruction for pairs of int16")

    def estimate(self, work: Workload) -> float:
        c = Convolution(work.inputs, work.attrs)
        tiles = _planned_count(c, _TILE)
        products = _product(work).kernel.cost + _FILTER_COST / min(tiles, _MOST_TILES)
        transforms = _TILE_COST * (1 / typical(c.group_channels) + 1 / typical(c.filters))
        return _SIDE**2 * tiles * (products + transforms) / (9 * _planned_count(c, 1))

    def workload(self, draw: Any) -> Tensor:
        """A layer for the conformance kit, which seldom draws one that suits."""
        channels = draw.size(1, 6, 19, 70)
        shape = [draw.pick(1, 2), channels, draw.size(3, 6, 13), draw.size(3, 5, 18)]
        x = draw.data(shape, "uint8", [0, 2, 3], partial(draw.rng.integers, 0, 256))
        w = draw.constant([draw.size(1, 8, 37), channels, 3, 3], "int8", partial(draw.rng.integers, -128, 128))
        return ops.conv(x, w, padding=draw.pick(0, 1, 2, [2, 0, 0, 1]), out_dtype="int32")

    def layouts(self, work: Workload) -> Mapping[str, str]:
        return dict.fromkeys(("layout", "out_layout"), f"N{Convolution(work.inputs, work.attrs).spatial}C")

    def knobs(self, work: Workload) -> Knobs:
        """A panel has at most two vectors, so that its transformed filters stay near the L1 cache."""
        c = Convolution(work.inputs, work.attrs)
        product = _product(work)
        count = _planned_count(c, _TILE)
        vectors = min(math.ceil(typical(c.filters) / product.lanes), 2)
        row_choices = range(1, 9)
        most_rows = max(n for n in row_choices if product.registers(n, vectors) <= work.target.vector_registers)
        rows = even_tile(count, most_rows)
        tiles = math.ceil(count / rows)
        row_tiles = even_tile(tiles, _MOST_TILES // rows)
        panels = math.ceil(typical(c.filters) / (vectors * product.lanes))
        is_fused = math.ceil(tiles / row_tiles) >= 2 * work.target.threads or panels == 1
        overhead = _FILTER_COST / product.kernel.cost / rows
        row_tiles = balanced_tile(tiles, row_tiles, work.target, copies=1 if is_fused else panels, overhead=overhead)
        return {
            "rows": Choice(*row_choices, default=rows),
            "vectors": Choice(1, 2, default=vectors),
            "row_tiles": Count(1, 2, 4, 8, 16, default=row_tiles),
            "fused": Choice(False, True, default=is_fused),
        }

    def compute(self, work: Workload, config: Config) -> Stages:
        c = Convolution(work.inputs, work.attrs)
        grid = _grid(c)
        c.widen([count * _TILE for count in grid[1:]], c.filters)
        width = _product(work).panel(config)
        data = _transformed_data(c, grid)
        filters = _transformed_filters(c, width)
        step = reduction.reduce_axis(ceil_div(c.group_channels, _PAIR), "k")
        within = reduction.reduce_axis(_PAIR, "j")

        def accumulate(number: Index, place: Index, column: Index) -> Expr:
            i, j = unravel(place, [_SIDE, _SIDE])
            value = data.result[number, i, j, step * _PAIR + within]
            weight = filters.result[column // width, i, j, step, column % width * _PAIR + within]
            return reduction.sum(value.astype(c.dtype) * weight.astype(c.dtype), over=[step, within])

        def by_place(number: Index, i: Index, j: Index, column: Index) -> Expr:
            return sums[number, i * _SIDE + j, column]

        def scatter(*at: Index) -> Expr:
            image, (row, column), filter_ = c.roles(at)
            number = ravel([image, row // _TILE, column // _TILE], grid)
            return squares[number, row % _TILE, column % _TILE, filter_] * _INVERSE_OF_225 >> 2

        count = volume(grid)
        columns = round_up(c.filters, width)
        sums = compute([count, _SIDE**2, columns], accumulate, name="winograd.acc", in_bounds=True)
        products = compute([count, _SIDE, _SIDE, columns], by_place, name="winograd.products", in_bounds=True)
        half = _transformed(products, 1, _result_transform, _TILE, "winograd.result.half")
        squares = _transformed(half, 2, _result_transform, _TILE, "winograd.result")
        result = compute(c.shape, scatter, name="winograd", axes=c.out_layout.lower(), in_bounds=True)
        return Stages(result, data=data, filters=filters, sums=sums, products=products, half=half, squares=squares)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        stages = work.stages
        product = _product(work)
        inline(s, stages.data.image, stages.data.tiles, stages.squares)
        image, height, width, filter_ = s.loops(s.output)
        down, i = s.split(height, [None, _TILE])
        across, j = s.split(width, [None, _TILE])
        s.reorder(across, i)
        block, number = s.split(s.fuse(image, down, across), [None, config["row_tiles"] * config["rows"]])
        panel, vector, lane = s.split(filter_, [None, config["vectors"], product.lanes])
        s.reorder(block, panel, number, vector, i, j, lane)
        if not config["fused"]:
            block = panel = s.fuse(block, panel)
        s.parallel(block)
        s.vectorize(lane)
        s.unroll(i)
        s.unroll(j)
        _schedule_half(s, stages.half, vector)

        number, i, j, column = s.compute_at(stages.products, panel)
        row_tile, row = s.split(number, [None, config["rows"]])
        vector, lane = s.split(column, [None, product.lanes])
        s.reorder(i, j, row_tile, row, vector, lane)
        unroll_and_vectorize(s, row, vector, lane)
        step = product.sum_in_registers(s, config, stages.sums, row_tile, None)
        _schedule_filters(s, stages.filters, i, _PAIR * product.lanes)
        if is_packed(s, stages.filters.taps):
            s.prefetch(stages.filters.taps, panel, spread=step, level=2)

        data = stages.data.result
        number, i, j, channel = s.compute_at(data, block) if config["fused"] else s.loops(data)
        vector, lane = s.split(channel, [None, lanes_for(channel.extent, data.dtype, work.target)])
        s.reorder(vector, i, j)
        unroll_and_vectorize(s, i, j, lane)
        if not config["fused"]:
            s.parallel(number)
        _schedule_half(s, stages.data.half, vector)
        for stage in (data, stages.products):  # So that a tile's places fall in different cache sets.
            s.transform_layout(stage, range(4), gap=work.target.cache_line // stage.dtype.bytes)


def _micro_kernel(work: Workload) -> MicroKernel | None:
    """The cheapest one that multiplies a pair of int16 of one row by a vector of such pairs."""
    kernels = micro_kernels_for(work.target, DType.INT8, DType.INT8, DType.INT32, with_instructions=True).values()
    wanted = ((DType.INT16, DType.INT16), _PAIR, 1)
    return next((kernel for kernel in kernels if (kernel.factors, kernel.depth, kernel.rows) == wanted), None)


def _product(work: Workload) -> TiledProduct:
    """The product at one place of all the tiles."""
    c = Convolution(work.inputs, work.attrs)
    sizes = (volume(_grid(c)), c.filters, c.group_channels, c.group_channels, 1)
    return TiledProduct(*sizes, c.dtype, work.target, micro_kernel=_micro_kernel(work))


def _grid(c: Convolution) -> list[Size]:
    """How many images there are, and how many tiles down and across each."""
    return [c.batch, *(ceil_div(axis.outputs, _TILE) for axis in c.axes)]


def _planned_count(c: Convolution, tile: int) -> int:
    """How many squares of this size cover the result, with a guess for each open size."""
    sides = (axis.outputs if isinstance(axis.outputs, int) else _OPEN_SIDE for axis in c.axes)
    return max(typical(c.batch, 1), 1) * math.prod(math.ceil(side / tile) for side in sides)


def _transformed(x: Tensor, axis: int, transform: Callable[[list[Expr]], list[Expr]], size: int, name: str) -> Tensor:
    """Transform one axis to `size` elements. Once that axis is unrolled, they share their common terms."""

    def element(*at: Index) -> Expr:
        line = [x[*at[:axis], n, *at[axis + 1 :]] for n in range(typical(x.shape[axis]))]
        return expr.pick(at[axis], transform(line))

    return compute([*x.shape[:axis], size, *x.shape[axis + 1 :]], element, name=name, in_bounds=True)


def _transformed_data(c: Convolution, grid: Sequence[Size]) -> Stages:
    """The tiles of the input, as (number, i, j, channel). A channel of zeros fills the last pair, if need be."""

    def gather(number: Index, i: Index, j: Index, channel: Index) -> Expr:
        image, row, column = unravel(number, grid)
        at = {"N": image, "C": channel, c.spatial[0]: row * _TILE + i, c.spatial[1]: column * _TILE + j}
        return expr.where(channel < c.group_channels, c.padded()[c.source.split(at)], 0).astype(DType.INT16)

    shape = [volume(grid), _SIDE, _SIDE, round_up(c.group_channels, _PAIR)]
    tiles = compute(shape, gather, name="winograd.tiles", in_bounds=True)
    half = _transformed(tiles, 1, _data_transform, _SIDE, "winograd.data.half")
    data = _transformed(half, 2, _data_transform, _SIDE, "winograd.data")
    return Stages(data, image=c.padding_stage(), tiles=tiles, half=half)


def _transformed_filters(c: Convolution, width: int) -> Stages:
    """The filters, as (panel, i, j, step, element), where the elements are a pair of channels for each filter."""

    def pack(panel: Index, step: Index, a: Index, b: Index, element: Index) -> Expr:
        filter_ = panel * width + element // _PAIR
        channel = step * _PAIR + element % _PAIR
        is_inside = (filter_ < c.filters) & (channel < c.group_channels)
        return or_zero(is_inside, c.weight(filter_, [a, b], channel))

    def along_i(panel: Index, i: Index, b: Index, step: Index, element: Index) -> Expr:
        terms = [matrix[i, a] * taps[panel, step, a, b, element].astype(DType.INT16) for a in range(3)]
        return terms[0] + terms[1] + terms[2]

    panels = ceil_div(c.filters, width)
    steps = ceil_div(c.group_channels, _PAIR)
    matrix = constant(_FILTER_MATRIX, DType.INT16, "winograd.matrix")
    taps = compute([panels, steps, 3, 3, width * _PAIR], pack, name="winograd.taps", in_bounds=True)
    stage = compute([panels, _SIDE, 3, steps, width * _PAIR], along_i, in_bounds=True).source
    assert isinstance(stage, Compute)
    (half,) = AtRunTime(stage.axes, stage.values).named("winograd.filters.half")
    return Stages(_transformed(half, 2, _filter_transform, _SIDE, "winograd.filters"), taps=taps, half=half)


def _schedule_half(s: Schedule, half: Tensor, vector: Loop) -> None:
    """Transform a tile along its first axis in registers, for one vector of channels."""
    _, i, j, lane = s.compute_at(half, vector)
    s.reorder(j, i)
    unroll_and_vectorize(s, j, i, lane)


def _schedule_filters(s: Schedule, filters: Stages, row_of_places: Loop, lanes: int) -> None:
    """Transform a panel's filters for one row of places."""
    panel, i, j, step, element = s.compute_at(filters.result, row_of_places)
    vector, lane = s.split(element, [None, lanes])
    s.reorder(panel, i, step, vector, j, lane)
    unroll_and_vectorize(s, j, lane)
    *_, b, _, element = s.compute_at(filters.half, vector)
    unroll_and_vectorize(s, b, element)
    s.transform_layout(filters.result, [0, 1, 3, 2, 4])  # The stores of one step lie together.
