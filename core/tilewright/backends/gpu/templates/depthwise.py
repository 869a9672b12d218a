"""Depthwise convolution through shared memory, for GPUs on which that is quicker than the cache."""

import itertools
import math

from tilewright.backends.gpu.templates import threads
from tilewright.backends.gpu.templates.stencil import Stencil
from tilewright.backends.nests import unroll_and_vectorize
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Decline, Workload
from tilewright.ir.rewrite import typical
from tilewright.ops.convolution import Convolution
from tilewright.schedule import Schedule

_AXES = ("thread.z", "thread.y", "thread.x")
_SIDES = ("row", "column", "channel")


class SharedDepthwise(Stencil, op="depthwise_conv2d"):
    """A block loads its patch of the input and its filters together, and each thread sums a strip of one row."""

    def check(self, work: Workload) -> None:
        super().check(work)
        c = Convolution(work.inputs, work.attrs)
        if not all(isinstance(axis.window, int) for axis in c.axes):
            raise Decline("the window must be static")
        if _shared_bytes(c, 4, 4, 4) > threads.as_gpu(work.target).shared_bytes // 4:
            raise Decline("its window spans too much for a patch to fit shared memory")

    def knobs(self, work: Workload) -> Knobs:
        c = Convolution(work.inputs, work.attrs)
        target = threads.as_gpu(work.target)
        lanes = threads.whole_vectors(c.filters)[-1]

        def cost(rows: int, columns: int, channels: int, strip: int) -> float:
            """Weighs the loading of a block's patch against its sums. A block that does not fit costs far more."""
            tile = (rows, columns * strip, channels * lanes)
            count = rows * columns * channels
            sizes = (*(axis.outputs for axis in c.axes), c.filters)
            blocks = math.prod(math.ceil(typical(size) / each) for size, each in zip(sizes, tile, strict=True))
            shared = _shared_bytes(c, *tile)
            taps = typical(c.axes[0].window) * typical(c.axes[1].window)
            fits = count <= threads.most_threads(target) and shared <= target.shared_bytes // 4
            each = 2 * shared * (1 + 1 / channels) + max(count, 2 * target.simd_width) * taps * lanes * (2 * strip + 2)
            return max(blocks, target.compute_units) * each * (1 if fits else 1e6)

        best = min(itertools.product((1, 2, 4, 7, 8), (1, 2, 4, 7), (1, 2, 4, 8), (1, 2, 4)), key=lambda t: cost(*t))
        return {
            **{f"{side}_threads": Choice(1, 2, 4, 8, default=count) for side, count in zip(_SIDES, best, strict=False)},
            "strip": Choice(1, 2, 4, default=best[3]),
            "lanes": Choice(1, 2, 4, default=lanes),
        }

    def _extents(self, c: Convolution, config: Config) -> tuple[list[int], int]:
        tile = [config["row_threads"], config["column_threads"] * config["strip"]]
        return tile, config["channel_threads"] * config["lanes"]

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        counts = [config[f"{side}_threads"] for side in _SIDES]
        own = (1, config["strip"], config["lanes"])
        image, *loops = s.loops(s.output)
        parts = [s.split(loop, [None, count, size]) for loop, count, size in zip(loops, counts, own, strict=True)]
        blocks, bound, inner = zip(*parts, strict=True)
        s.reorder(*blocks, *bound, *inner)
        s.bind(s.fuse(image, *blocks), "block.x")
        for loop, axis in zip(bound, _AXES, strict=True):
            s.bind(loop, axis)
        unroll_and_vectorize(s, *inner)
        threads.unroll_short(s, threads.in_registers(s, work.stages.sums, bound[-1], config["lanes"]), 9)

        for operand in (work.stages.image, work.stages.packed):
            copy = threads.staged(s, operand, work.stages.sums)
            s.set_scope(copy, "shared")
            tile = s.compute_at(copy, bound[-1])
            lanes = config["lanes"] if tile[-1].var.extent.const % config["lanes"] == 0 else 1
            threads.fill_together(s, tile, dict(zip(_AXES, counts, strict=True)), lanes)


def _shared_bytes(c: Convolution, rows: int, columns: int, channels: int) -> int:
    """The shared memory that the patch and the filters take for a tile of outputs."""
    height, width = (
        (count - 1) * axis.stride + (typical(axis.window) - 1) * axis.dilation + 1
        for axis, count in zip(c.axes, (rows, columns), strict=True)
    )
    return (height * width + typical(c.axes[0].window) * typical(c.axes[1].window)) * channels * c.dtype.bytes
