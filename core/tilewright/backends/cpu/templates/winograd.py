"""3x3 convolution by Winograd's F(m x m, 3 x 3), with its transforms fused into the products of a block of tiles.

measure each cell of the image, in parallel
for each task, in parallel:                 a block of tiles by a block of panels
    transform the block's tiles             or, where tasks would repeat that, all the tiles beforehand
    for each panel of filters:
        for each of the (m + 2)**2 places in a tile:
            products = tiles @ filters      in register tiles, while the next place's weights are prefetched
        for each tile:
            convolve it directly if its cells differ too much in size, which is rare
            transform its products back, and apply the epilogue

`winograd_filters.py` says when the filters are transformed.
"""

import math
from collections.abc import Mapping
from typing import ClassVar

from tilewright.backends.cpu.templates.blocking import FETCH_OVERHEAD
from tilewright.backends.cpu.templates.product import TiledProduct
from tilewright.backends.cpu.templates.tiles import balanced_tile, has_many_threads, lanes_for
from tilewright.backends.cpu.templates.winograd_filters import schedule_filters, transformed_filters
from tilewright.backends.nests import inline, is_packed, unroll_and_vectorize
from tilewright.backends.sizes import even_tile
from tilewright.backends.winograd import WinogradTiles, require_winograd, winograd_tile_sizes
from tilewright.dispatch.knobs import Choice, Config, Count, Knobs
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Template, Workload
from tilewright.graph.encoded import narrow_dtype
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Block, Loop
from tilewright.ops.convolution import Convolution
from tilewright.schedule import Schedule

_OPEN_SIDE = 28
"""The size of map to plan for when it is symbolic."""
_FEW_TILES = 64
"""One task can take so many tiles, so it is the only one to transform its panel of filters."""
_ROWS_PER_TRANSFORM = 12
"""Transforming filters at run time takes about as long as multiplying them by so many tiles."""


class Winograd(Template, op="conv2d", target="cpu", name="winograd"):
    """Takes 2.25 or 4 times fewer multiplications, and weights that are 1.8 or 4 times as large."""

    product: ClassVar[type[TiledProduct]] = TiledProduct

    def check(self, work: Workload) -> None:
        require_winograd(work)

    def estimate(self, work: Workload) -> float:
        """Weights that arrive at run time would be transformed at every call, however small the image."""
        return min(_Tiling(work, tile).cost for tile in winograd_tile_sizes(work)) + (not work.constant[1])

    def layouts(self, work: Workload) -> Mapping[str, str]:
        return dict.fromkeys(("layout", "out_layout"), f"N{Convolution(work.inputs, work.attrs).spatial}C")

    def stages_input(self, work: Workload) -> bool:
        return True

    def knobs(self, work: Workload) -> Knobs:
        tiling = min((_Tiling(work, tile) for tile in winograd_tile_sizes(work)), key=lambda tiling: tiling.cost)
        product = self._product(work, tiling.tile)
        knobs = {name: knob for name, knob in product.knobs().items() if name not in ("slice", "prefetch_rows")}
        if tiling.filters_when == "task":
            knobs |= _narrow_tile(product, tiling.count, knobs)
        rows = knobs["rows"].default
        width = knobs["vectors"].default * product.lanes
        tiles = math.ceil(tiling.count / rows)
        panels = math.ceil(tiling.filters / width)
        wanted_tasks = 2 * work.target.threads
        row_tiles = even_tile(tiles, tiling.most_row_tiles(rows, width))
        is_fused = math.ceil(tiles / row_tiles) >= wanted_tasks or panels == 1
        column_blocks = 1 if is_fused else panels
        most = max(min(row_tiles, tiles * column_blocks // wanted_tasks), 1)
        row_tiles = balanced_tile(tiles, most, work.target, copies=column_blocks, overhead=FETCH_OVERHEAD)
        return knobs | {
            "tile": Choice(*winograd_tile_sizes(work), default=tiling.tile),
            "filters": Choice("compile", "run", "task", default=tiling.filters_when),
            "fused": Choice(False, True, default=is_fused),
            "row_tiles": Count(1, 2, 4, 8, 16, default=row_tiles),
            "panels": Count(1, 2, 4, 16, default=panels if is_fused else 1),
            "prefetch": Choice("none", "weights", default="none" if tiling.weights_fit_l2 else "weights"),
        }

    def compute(self, work: Workload, config: Config) -> Stages:
        c = Convolution(work.inputs, work.attrs)
        product = self._product(work, config["tile"])
        tiles = WinogradTiles(c, config["tile"])
        side = tiles.side
        width = product.panel(config)
        transformed = tiles.data()
        filters = transformed_filters(c, config["tile"], width, config.get("filters", "compile"))
        k = reduction.reduce_axis(c.group_channels, "k")

        def transformed_data(number: Index, place: Index, channel: Index) -> Expr:
            return transformed[number, place // side, place % side, channel]

        data, patch = product.by_lane(config, [tiles.count, side * side, c.group_channels], transformed_data)

        def accumulate(number: Index, place: Index, column: Index) -> Expr:
            weight = filters.result[column // width, place // side, place % side, k, column % width]
            return reduction.sum(data(number, place, k) * weight, over=k)

        def by_place(number: Index, i: Index, j: Index, column: Index) -> Expr:
            return sums[number, i * side + j, column]

        columns = filters.result.shape[0] * width
        sums = compute([tiles.count, side * side, columns], accumulate, name="winograd.acc", in_bounds=True)
        products = compute([tiles.count, side, side, columns], by_place, name="winograd.products", in_bounds=True)
        return tiles.result(products).extended(filters=filters, patch=patch, sums=sums)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        stages = work.stages
        tile = config["tile"]
        product = self._product(work, tile)
        if stages.image is not None and _is_light(s.block(stages.image)):
            inline(s, stages.image)
        inline(s, stages.tiles, stages.squares)
        image, height, width, filter_ = s.loops(s.output)
        down, i = s.split(height, [None, tile])
        across, j = s.split(width, [None, tile])
        s.reorder(across, i)
        row_block, number = s.split(s.fuse(image, down, across), [None, config["row_tiles"] * config["rows"]])
        column_block, panel, vector, lane = s.split(filter_, [None, config["panels"], config["vectors"], product.lanes])
        s.reorder(row_block, column_block, panel, number, vector, i, j, lane)
        task = s.fuse(row_block, column_block)
        s.parallel(task)
        unroll_and_vectorize(s, i, j, lane)
        _schedule_half_transform(s, stages.result_half, vector)
        lanes = lanes_for(product.depth, product.dtype, work.target)
        _schedule_direct_sums(s, stages, number, product.lanes)
        # Tasks that share their tiles would each find the same ranges. That costs less than many threads' waiting.
        if config["fused"] or has_many_threads(work.target) or not isinstance(s.loops(stages.ranges)[0].extent, int):
            s.compute_at(stages.ranges, task)
        s.unroll(s.loops(stages.ranges)[-1])
        _schedule_cells(s, stages.cells, lanes)

        number, i, j, column = s.compute_at(stages.products, panel)
        row_tile, row = s.split(number, [None, config["rows"]])
        vector, lane = s.split(column, [None, product.lanes])
        s.reorder(i, j, row_tile, row, vector, lane)
        when = config.get("filters", "compile")
        place = j if when == "task" else s.fuse(i, j)
        unroll_and_vectorize(s, row, vector, lane)
        step = product.sum_in_registers(s, config, stages.sums, row_tile, stages.patch)
        if when != "compile":
            schedule_filters(s, stages.filters, product.lanes, i if when == "task" else None)
        if config["prefetch"] == "weights" and when == "task" and is_packed(s, stages.filters.taps):
            s.prefetch(stages.filters.taps, task if config["panels"] == 1 else panel, spread=step, level=2)
        elif config["prefetch"] == "weights" and is_packed(s, stages.filters.result):
            s.prefetch(stages.filters.result, place, spread=step, level=2)

        number, i, j, channel = s.compute_at(stages.data, task) if config["fused"] else s.loops(stages.data)
        vector, lane = s.split(channel, [None, lanes])
        s.reorder(vector, i, j)
        unroll_and_vectorize(s, i, j, lane)
        if not config["fused"]:
            s.parallel(number)
        _schedule_half_transform(s, stages.data_half, vector)
        for stage in (stages.data, stages.products):  # So that a tile's places fall in different cache sets.
            s.transform_layout(stage, range(4), gap=work.target.cache_line // product.dtype.bytes)

    def _product(self, work: Workload, tile: int) -> TiledProduct:
        c = Convolution(work.inputs, work.attrs)
        rows = WinogradTiles(c, tile).count
        channels = c.group_channels
        return self.product(rows, c.filters, channels, channels, 1, c.dtype, work.target)


def _narrow_tile(product: TiledProduct, count: int, knobs: Knobs) -> Knobs:
    """Choose a register tile of at most two vectors, so that a panel's transformed filters stay in the L2 cache."""
    vectors = min(knobs["vectors"].default, 2)
    limit = product.target.vector_registers
    most_rows = max((rows for rows in knobs["rows"].values if product.registers(rows, vectors) <= limit), default=1)
    return {
        "rows": Choice(*knobs["rows"].values, default=even_tile(count, most_rows)),
        "vectors": Choice(*knobs["vectors"].values, default=vectors),
    }


def _schedule_half_transform(s: Schedule, half: Tensor, vector: Loop) -> None:
    """Transform a tile along its first axis in registers, for one vector of channels."""
    _, i, j, lane = s.compute_at(half, vector)
    s.reorder(j, i)
    unroll_and_vectorize(s, j, i, lane)


def _schedule_direct_sums(s: Schedule, stages: Stages, tile: Loop, lanes: int) -> None:
    """Compute an unsafe tile's direct sums at `tile`, the output's loop over tiles.

    They are summed in registers and copied out, in a loop of their own, so a safe tile's transform keeps its registers.
    """
    *_, i, j, filter_ = s.loops(s.cache_read(s.output, stages.direct, at=tile))
    vector, lane = s.split(filter_, [None, lanes])
    s.reorder(vector, i, j)
    unroll_and_vectorize(s, i, j, lane)
    number, i, j, lane, *depth = s.compute_at(stages.direct, vector)
    s.reorder(number, *depth, i, j, lane)
    unroll_and_vectorize(s, i, j, lane)
    s.compute_at(stages.unsafe, tile)


def _schedule_cells(s: Schedule, cells: Tensor, lanes: int) -> None:
    """A cell's channels are folded to a vector, and that to four lanes. Those of a run of cells are folded at once."""
    image, row, _, channel = s.loops(cells)
    s.parallel(s.fuse(image, row))
    vectors = s.rfactor(s.split(channel, [None, lanes])[1])
    quads = s.rfactor(s.split(s.loops(cells)[-1], [None, min(lanes, 4)])[1])
    *_, column, part = s.loops(cells)
    run, cell = s.split(column, [None, min(lanes, 8)])
    s.reorder(part, cell)
    unroll_and_vectorize(s, part, cell)
    *_, cell, lane, step = s.compute_at(quads, run, clamp=True)
    s.reorder(step, lane)
    unroll_and_vectorize(s, step, lane)
    *_, lane, step = s.compute_at(vectors, cell)
    s.reorder(step, lane)
    s.vectorize(lane)


def _is_light(block: Block) -> bool:
    """Whether the padded input, with all that makes it, is cheaper to compute for each tile than to store."""
    operations = [node.op for node in expr.walk(block.values)]
    return operations.count("load") <= 5 and {"exp", "log", "tanh", "erf", "pow", "sqrt"}.isdisjoint(operations)


class _Tiling:
    """The sizes to plan for with one size of tile, and its cost."""

    def __init__(self, work: Workload, tile: int) -> None:
        c = Convolution(work.inputs, work.attrs)
        self.tile = tile
        self.places = (tile + 2) ** 2
        self._element_bytes = c.dtype.bytes
        self._l2_bytes = work.target.cache_bytes[1]
        self.fetch = max(2 * work.target.lanes(c.dtype), 16) * (15 + work.target.threads) / 16
        """Fetching weights, through a memory that the threads share, takes as long as multiplying so many rows."""
        self.channels = typical(c.group_channels)
        self.filters = typical(c.filters)
        # A map that is a fraction of an open size lies deep in a network, whose input is larger.
        sides = [
            max(typical(a.outputs, _OPEN_SIDE), min(typical(a.outputs, 8 * _OPEN_SIDE), _OPEN_SIDE)) for a in c.axes
        ]
        self.count = typical(c.batch, 1) * math.prod(math.ceil(side / tile) for side in sides)
        pixels = typical(c.batch, 1) * math.prod(sides)
        transforms = self.count * 20 * (1 / self.channels + 1 / self.filters)
        narrow = narrow_dtype(work.call.inputs[1]) if work.constant[1] else None
        self.filters_when = "compile" if narrow is None else "task" if self.count <= _FEW_TILES else "run"
        """When the filters are transformed. Narrow ones wait for the run, so that they are stored as they came."""
        products = math.hypot(self.count, self.fetch) if narrow is None else self.count + _ROWS_PER_TRANSFORM
        direct = 9 * math.hypot(pixels, self.fetch * (narrow or c.dtype).bytes / c.dtype.bytes)
        self.cost = self.places * (products + transforms) / direct
        """Relative to direct convolution. Products and the fetching of weights overlap in part."""

    @property
    def weights_fit_l2(self) -> bool:
        return self.places * self.channels * self.filters * self._element_bytes <= self._l2_bytes // 2

    def most_row_tiles(self, rows: int, width: int) -> int:
        """How many register tiles of this size a task may have, with their data and products in the L2 cache.

        Weights that stay there leave little room. The others are fetched by each task, which should then be large.
        """
        if self.filters_when == "task":
            return math.ceil(self.count / rows)
        tile_bytes = self.places * (self.channels + width) * self._element_bytes * rows
        if self.weights_fit_l2:
            return max(self._l2_bytes // 4 // tile_bytes, 1)
        return max(self._l2_bytes // tile_bytes, math.ceil(self.fetch / rows))
