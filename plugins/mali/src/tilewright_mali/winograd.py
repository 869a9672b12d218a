"""3x3 convolution by Winograd's F(m x m, 3 x 3), in five kernels.

cells       the size of each cell of the image
ranges      the smallest and the largest in each tile
data        a thread takes a tile of the input, a vector of channels deep, through both transforms
products    (m + 2)**2 matrix products over the channels
the result  a thread transforms a tile of products back, and applies the epilogue; if the tile's cells differ too
            much in size, it convolves the tile directly
"""

from collections.abc import Mapping

import tilewright as tw
from tilewright.plugin import gpu
from tilewright.plugin.ir import typical, volume
from tilewright.plugin.templates import (
    Convolution,
    Knobs,
    WinogradTiles,
    channels_last,
    inline,
    require_winograd,
    winograd_tile_sizes,
)


class Winograd(tw.Template, op="conv2d", target="mali", name="winograd"):
    """Takes 2.25 or 4 times fewer multiplications, for transforms that cost little once there are many channels."""

    def check(self, work: tw.Workload) -> None:
        require_winograd(work)

    def estimate(self, work: tw.Workload) -> float:
        return min(_cost(work, tile) for tile in winograd_tile_sizes(work))

    def layouts(self, work: tw.Workload) -> Mapping[str, str]:
        return channels_last(work)

    def knobs(self, work: tw.Workload) -> Knobs:
        tile = min(winograd_tile_sizes(work), key=lambda tile: _cost(work, tile))
        # A transform holds a tile twice over, and should stay in registers.
        lanes = max(n for n in (1, 2, 4) if n == 1 or n * (tile + 2) ** 2 <= gpu.as_gpu(work.target).registers)
        return {
            "tile": tw.Choice(2, 4, default=tile),
            "transform_lanes": tw.Choice(1, 2, 4, default=lanes),
            **gpu.RegisterTiles.knobs_for(_product(work, _tiles(work, tile)), work.target),
        }

    def compute(self, work: tw.Workload, config: tw.Config) -> tw.Stages:
        tiles = _tiles(work, config["tile"])
        return tiles.result(gpu.RegisterTiles.compute_for(_product(work, tiles), config, "winograd.product"))

    def schedule(self, s: tw.Schedule, work: tw.Workload, config: tw.Config) -> None:
        stages = work.stages
        tile = config["tile"]
        lanes = config["transform_lanes"]
        inline(s, stages.image, stages.squares)
        thread = gpu.thread_tiles(s, s.loops(s.output), [1, tile, tile, 1], lanes, config["threads"])
        gpu.in_registers(s, stages.direct, thread, lanes)
        gpu.in_registers(s, stages.result_half, thread, lanes)
        s.compute_at(stages.unsafe, thread)

        product = _product(work, _tiles(work, tile))
        gpu.RegisterTiles.schedule_for(s, product, stages.products, s.block(stages.products.result), config)

        s.compute_inline(stages.tiles)
        thread = gpu.thread_tiles(s, s.loops(stages.data), [tile + 2, tile + 2, 1, 1], lanes, config["threads"])
        gpu.in_registers(s, stages.data_half, thread, lanes)

        for measure in stages.ranges, stages.cells:
            kept = [loop for loop in s.loops(measure) if not loop.is_reduction]
            gpu.thread_tiles(s, kept, [1] * len(kept), 1, config["threads"])


def _cost(work: tw.Workload, tile: int) -> float:
    """The multiplications, the transforms and the reading of larger weights, relative to a direct convolution."""
    c = Convolution(work.inputs, work.attrs)
    tiles = typical(_tiles(work, tile).count)
    channels = typical(c.group_channels)
    filters = typical(c.filters)
    each = (tiles + (6 if work.constant[1] else 60)) * channels * filters + 24 * tiles * (channels + filters)
    return float((tile + 2) ** 2 * each / (9 * typical(volume(c.shape)) * channels))


def _tiles(work: tw.Workload, tile: int) -> WinogradTiles:
    return WinogradTiles(Convolution(work.inputs, work.attrs), tile, places_first=True)


def _product(work: tw.Workload, tiles: WinogradTiles) -> gpu.Contraction:
    c = Convolution(work.inputs, work.attrs)
    side = tiles.side
    data = tiles.data()
    taps = tw.compute([3, 3, c.group_channels, c.filters], lambda i, j, k, o: c.weight(o, [i, j], k), in_bounds=True)
    weights = tw.ops.winograd_weights(taps, side - 2)
    left = gpu.Side([2], tiles.count, lambda group, position, k: data[group // side, group % side, position, k])
    right = gpu.Side([3], c.filters, lambda group, o, k: weights[group // side, group % side, o, k], work.constant[1])
    shape = [side, side, tiles.count, c.filters]
    return gpu.Contraction(shape, c.dtype, left, right, c.group_channels, side * side, [0, 1])
