"""The rule for convolution in NCHW4c. It goes by the structure of the loops, whatever the block is called."""

import itertools
import math

import tilewright as tw
from tilewright.plugin import gpu
from tilewright.plugin.ir import loads, typical, walk
from tilewright.plugin.templates import Knobs

_LANES = 4


class Conv2d(tw.Rule, target="adreno", name="conv2d"):
    """Each thread sums a few pixels by a few texels of filters, and takes in four channels for each texel of data."""

    def check(self, s: tw.Schedule, block: tw.Block, target: tw.Target) -> None:
        _data(block)

    def estimate(self, s: tw.Schedule, block: tw.Block, target: tw.Target) -> float:
        return 0.2

    def knobs(self, s: tw.Schedule, block: tw.Block, target: tw.Target) -> Knobs:
        images, *sizes = (typical(size, 32) for size in block.tensors[0].shape[:4])

        def count(*tile: int) -> int:
            """The number of threads that a tile of this shape needs."""
            return images * math.prod(math.ceil(size / each) for size, each in zip(sizes, tile, strict=True))

        def cost(chunks: int, rows: int, columns: int) -> float:
            """Weigh a thread's multiply-adds, loads and spills, times the threads.

            Too few threads leave the GPU idle.
            """
            pixels = rows * columns
            filters = chunks * _LANES
            spills = max(pixels * (filters + _LANES) + filters + 8 - gpu.as_gpu(target).registers, 0)
            each = pixels * filters + 4 * (pixels + filters) + 8 * spills
            return max(count(chunks, rows, columns), gpu.busy_threads(target) // 4) * each

        best = min(itertools.product((1, 2), (1, 2, 4), (1, 2, 4, 7)), key=lambda tile: cost(*tile))
        return {
            "chunks": tw.Choice(1, 2, 4, default=best[0]),
            "rows": tw.Choice(1, 2, 4, default=best[1]),
            "columns": tw.Choice(1, 2, 4, default=best[2]),
            "threads": gpu.threads_knob(target, count(*best)),
        }

    def schedule(self, s: tw.Schedule, block: tw.Block, target: tw.Target, config: tw.Config) -> None:
        data = _data(block)
        # The reduction axis that runs through a texel of the data goes innermost.
        through = next((n for n, axis in enumerate(block.reduce_axes) if axis in data.args[-1].uses), -1)
        for producer in s.producers(block):
            is_free = all(
                node.op in ("load", "const", "select") or node.dtype == "bool" for node in walk(producer.values)
            )
            if is_free and producer.reducer is None and s.consumers(producer) == [block]:
                s.compute_inline(producer)

        tile = [1, config["chunks"], config["rows"], config["columns"], 1]
        thread = gpu.thread_tiles(s, s.loops(gpu.finisher(s, block)), tile, _LANES, config["threads"])
        depth = gpu.in_registers(s, block, thread, _LANES, clamp=True)
        depth.append(depth.pop(through))
        s.reorder(*depth)
        if data.args[0].shape[-1] == _LANES and isinstance(depth[-1].extent, int) and depth[-1].extent > _LANES:
            depth += s.split(depth.pop(), [None, _LANES])
        gpu.unroll_short(s, depth, 7)


def _data(block: tw.Block) -> tw.Expr:
    """The load of the data, if the block is a convolution whose result is (image, chunk, row, column, 4)."""
    if block.reducer is None or not block.reducer.is_sum or not block.tensors[0].dtype.is_float:
        raise tw.Decline("it is not a sum of floats")
    if len(block.axes) != 5 or block.tensors[0].shape[-1] != _LANES or not 3 <= len(block.reduce_axes) <= 4:
        raise tw.Decline("it does not have the five axes of NCHW4c, reduced over channels and a window")
    if 0 in block.tensors[0].shape:
        raise tw.Decline("it is empty")
    image, chunk, row, column, lane = block.axes
    product = block.values[0]
    factors = [loads([factor]) for factor in product.args] if product.op == "mul" else []
    for data, weights in itertools.permutations(factors, 2):
        is_pair = len(data) == len(weights) == 1 and len(data[0].args) > 1
        if is_pair and data[0].uses.isdisjoint([chunk, lane]) and weights[0].uses.isdisjoint([image, row, column]):
            return data[0]
    raise tw.Decline("it does not multiply data that all filters share by weights that all pixels share")
