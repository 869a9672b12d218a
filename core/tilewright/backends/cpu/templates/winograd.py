"""3x3 convolution by Winograd's F(m x m, 3 x 3), with its transforms fused into the products of a block of tiles.

measure each cell of the image, in parallel
for each task, in parallel:                 a block of tiles by a block of panels
    transform the block's tiles             or, where tasks would repeat that, all the tiles beforehand
    for each panel of filters:
        for each of the (m + 2)**2 places in a tile:
            products = tiles @ weights      in register tiles, while the next place's weights are prefetched
        for each tile:
            convolve it directly if its cells differ too much in size, which is rare
            transform its products back, and apply the epilogue
"""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from tilewright.backends.cpu.templates.product import Product, pack_panels, register_tile
from tilewright.backends.cpu.templates.tiles import lanes_for
from tilewright.backends.nests import expand, is_packed
from tilewright.backends.sizes import even_tile
from tilewright.backends.winograd import WinogradTiles, require_winograd, winograd_tile_sizes
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Template, Workload
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor, constant
from tilewright.ir.tree import Block, Loop
from tilewright.ops.convolution import Convolution
from tilewright.ops.winograd import matrices
from tilewright.schedule import Schedule

_OPEN_SIDE = 28
"""The size of map to plan for when it is symbolic."""


class Winograd(Template, op="conv2d", target="cpu", name="winograd"):
    """Takes 2.25 or 4 times fewer multiplications, and weights that are 1.8 or 4 times as large."""

    product: ClassVar[type[Product]] = Product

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
        t = min((_Tiling(work, tile) for tile in winograd_tile_sizes(work)), key=lambda tiling: tiling.cost)
        product, level2, threads = self._product(work, t.tile), work.target.cache_bytes[1], work.target.threads
        knobs = {name: knob for name, knob in product.knobs().items() if name not in ("slice", "prefetch_rows")}
        rows, width = knobs["rows"].default, knobs["vectors"].default * product.lanes
        tiles, panels, size = math.ceil(t.count / rows), math.ceil(t.filters / width), product.dtype.bytes
        stays = t.places * t.channels * t.filters * size <= level2 // 2
        # Weights that stay in level 2 leave little room. The others are fetched by each block, which should be large.
        room = level2 // (4 if stays else 1) // (t.places * (t.channels + width) * size * rows)
        row_tiles = even_tile(tiles, max(room, 1 if stays else math.ceil(t.fetch / rows)))
        is_fused = math.ceil(tiles / row_tiles) >= 2 * threads or panels == 1
        row_tiles = even_tile(tiles, max(min(row_tiles, tiles * (1 if is_fused else panels) // (2 * threads)), 1))
        return knobs | {
            "tile": Choice(*winograd_tile_sizes(work), default=t.tile),
            "fused": Choice(False, True, default=is_fused),
            "row_tiles": Choice(1, 2, 4, 8, 16, default=row_tiles),
            "panels": Choice(1, 2, 4, 16, default=panels if is_fused else 1),
            "prefetch": Choice("none", "weights", default="none" if stays else "weights"),
        }

    def compute(self, work: Workload, config: Config) -> Tensor:
        c, product = Convolution(work.inputs, work.attrs), self._product(work, config["tile"])
        tiles, width = WinogradTiles(c, config["tile"]), product.panel(config)
        count, side, transformed = tiles.count, tiles.side, tiles.data()
        packed, k = _packed_weights(c, config["tile"], width), reduction.reduce_axis(c.group_channels, "k")
        shape = [count, side * side, c.group_channels]
        data = product.data(config, shape, lambda n, place, k: transformed[n, place // side, place % side, k])

        def accumulate(number: Index, place: Index, column: Index) -> Expr:
            weight = packed[column // width, place, k, column % width]
            return reduction.sum(data(number, place, k) * weight, over=k)

        def by_place(n: Index, i: Index, j: Index, o: Index) -> Expr:
            return acc[n, i * side + j, o]

        columns = packed.shape[0] * width
        acc = compute([count, side * side, columns], accumulate, name="winograd.acc", in_bounds=True)
        return tiles.result(compute([count, side, side, columns], by_place, name="winograd.products", in_bounds=True))

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        product, tile = self._product(work, config["tile"]), config["tile"]
        for block in s.blocks:
            if block.name in ("winograd.tiles", "winograd.result") or (block.name == "conv.pad" and _is_light(block)):
                s.compute_inline(block)
        image, height, width, filter_ = s.loops(s.output)
        (down, i), (across, j) = s.split(height, [None, tile]), s.split(width, [None, tile])
        s.reorder(across, i)
        row_block, number = s.split(s.fuse(image, down, across), [None, config["row_tiles"] * config["rows"]])
        column_block, panel, vector, lane = s.split(filter_, [None, config["panels"], config["vectors"], product.lanes])
        s.reorder(row_block, column_block, panel, number, vector, i, j, lane)
        task = s.fuse(row_block, column_block)
        s.parallel(task)
        expand(s, i, j, lane)
        _, i, j, lane = s.compute_at("winograd.result.half", vector)
        s.reorder(j, i)
        expand(s, j, i, lane)
        lanes = lanes_for(product.depth, product.dtype, work.target)
        _schedule_direct_sums(s, number, product.lanes)
        # Tasks that share their tiles would each find the same ranges, and a fixed number of such tiles is small.
        if config["fused"] or not isinstance(s.loops("winograd.range")[0].extent, int):
            s.compute_at("winograd.range", task)
        s.unroll(s.loops("winograd.range")[-1])
        _schedule_cells(s, lanes)

        number, i, j, column = s.compute_at("winograd.products", panel)
        row_tile, row = s.split(number, [None, config["rows"]])
        vector, lane = s.split(column, [None, product.lanes])
        s.reorder(i, j, row_tile, row, vector, lane)
        place = s.fuse(i, j)
        expand(s, row, vector, lane)
        step = product.schedule_depth(s, config, register_tile(s, "winograd.acc", row_tile, product.lanes))
        if config["prefetch"] == "weights" and is_packed(s, "winograd.packed"):
            s.prefetch("winograd.packed", place, spread=step, level=2)

        number, i, j, channel = s.compute_at("winograd.data", task) if config["fused"] else s.loops("winograd.data")
        vector, lane = s.split(channel, [None, lanes])
        s.reorder(vector, i, j)
        expand(s, i, j, lane)
        if not config["fused"]:
            s.parallel(number)
        _, i, j, lane = s.compute_at("winograd.data.half", vector)
        s.reorder(j, i)
        expand(s, j, i, lane)
        for name in ("winograd.data", "winograd.products"):  # So that a tile's places fall in different cache sets.
            s.transform_layout(name, range(4), gap=work.target.cache_line // product.dtype.bytes)

    def _product(self, work: Workload, tile: int) -> Product:
        c = Convolution(work.inputs, work.attrs)
        rows, channels = WinogradTiles(c, tile).count, c.group_channels
        return self.product(rows, c.filters, channels, channels, 1, c.dtype, work.target)


def _schedule_direct_sums(s: Schedule, tile: Loop, lanes: int) -> None:
    """Compute an unsafe tile's direct sums at `tile`, the output's loop over tiles.

    They are summed in registers and copied out, in a loop of their own, so a safe tile's transform keeps its registers.
    """
    *_, i, j, filter_ = s.loops(s.cache_read(s.output, "winograd.direct", at=tile))
    vector, lane = s.split(filter_, [None, lanes])
    s.reorder(vector, i, j)
    expand(s, i, j, lane)
    number, i, j, lane, *depth = s.compute_at("winograd.direct", vector)
    s.reorder(number, *depth, i, j, lane)
    expand(s, i, j, lane)
    s.compute_at("winograd.unsafe", tile)


def _schedule_cells(s: Schedule, lanes: int) -> None:
    """A cell's channels are folded to a vector, and that to four lanes. Those of a run of cells are folded at once."""
    image, row, _, channel = s.loops("winograd.cells")
    s.parallel(s.fuse(image, row))
    vectors = s.rfactor(s.split(channel, [None, lanes])[1])
    quads = s.rfactor(s.split(s.loops("winograd.cells")[-1], [None, min(lanes, 4)])[1])
    *_, column, part = s.loops("winograd.cells")
    run, cell = s.split(column, [None, min(lanes, 8)])
    s.reorder(part, cell)
    expand(s, part, cell)
    *_, cell, lane, step = s.compute_at(quads, run, clamp=True)
    s.reorder(step, lane)
    expand(s, step, lane)
    *_, lane, step = s.compute_at(vectors, cell)
    s.reorder(step, lane)
    s.vectorize(lane)


def _packed_weights(c: Convolution, tile: int, width: int) -> Tensor:
    """As (panel, place, channel, filter in the panel). They are packed first, while they are small."""
    taps = pack_panels(
        "winograd.taps", 1, [3, 3, c.group_channels], c.filters, width, lambda _, at, o: c.weight(o, at[:2], at[2])
    )
    table = constant(np.kron(*[matrices(tile)[1]] * 2).reshape(-1, 3, 3), c.dtype, "winograd.matrix")
    i, j = c.taps()
    return compute(
        [taps.shape[1], table.shape[0], c.group_channels, width],
        lambda panel, place, k, o: reduction.sum(table[place, i, j] * taps[0, panel, i, j, k, o], over=[i, j]),
        name="winograd.packed",
        in_bounds=True,
    )


def _is_light(block: Block) -> bool:
    """Whether the padded input, with all that makes it, is cheaper to compute for each tile than to store."""
    operations = [node.op for node in expr.walk(block.values)]
    return operations.count("load") <= 5 and {"exp", "log", "tanh", "erf", "pow", "sqrt"}.isdisjoint(operations)


class _Tiling:
    """The sizes to plan for with one size of tile, and its cost."""

    def __init__(self, work: Workload, tile: int) -> None:
        c = Convolution(work.inputs, work.attrs)
        self.tile, self.places = tile, (tile + 2) ** 2
        self.fetch = max(2 * work.target.lanes(c.dtype), 16) * (15 + work.target.threads) / 16
        """Fetching weights, through a memory that the threads share, takes as long as multiplying so many rows."""
        self.channels, self.filters = typical(c.group_channels), typical(c.filters)
        # A map that is a fraction of an open size lies deep in a network, whose input is larger.
        sides = [
            max(typical(a.outputs, _OPEN_SIDE), min(typical(a.outputs, 8 * _OPEN_SIDE), _OPEN_SIDE)) for a in c.axes
        ]
        self.count = typical(c.batch, 1) * math.prod(math.ceil(side / tile) for side in sides)
        pixels = typical(c.batch, 1) * math.prod(sides)
        transforms = self.count * 20 * (1 / self.channels + 1 / self.filters)
        products, direct = math.hypot(self.count, self.fetch), 9 * math.hypot(pixels, self.fetch)
        self.cost = self.places * (products + transforms) / direct
        """Relative to direct convolution. Products and the fetching of weights overlap in part."""
