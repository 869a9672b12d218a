"""A matrix product through shared memory.

    for each block:                      a tile of rows by columns
        for each step of the depth:
            the threads load that part of both operands together, k outermost
            each thread adds to its own few rows and columns, in registers
        output = epilogue(registers)

A product with too few tiles to fill the device is also cut along its depth, and a second kernel adds the slices.
"""

import functools
import itertools
import math
from typing import ClassVar, NamedTuple

from tilewright.backends.contraction import Contraction, ProductTemplate, Side
from tilewright.backends.gpu.target import GPUTarget
from tilewright.backends.gpu.templates.threads import (
    as_gpu,
    busy_threads,
    fill_together,
    is_contiguous,
    most_threads,
    staged,
)
from tilewright.backends.nests import inline, unroll_and_vectorize
from tilewright.backends.sizes import covering_power
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Workload
from tilewright.ir import reduction
from tilewright.ir.compute import compute
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Block, Loop
from tilewright.schedule import Schedule

_VECTOR = 4
"""A thread's rows and columns come in runs of at most this many, and further runs are virtual threads."""


class Tiled(ProductTemplate, target="gpu", name="direct"):
    """Tiles of both operands in shared memory, and a tile of sums in each thread's registers."""

    run: ClassVar[int] = 1
    """How many elements of the depth lie together in shared memory."""
    instruction: ClassVar[Intrinsic | None] = None
    """A dot product that takes a whole run at once, such as `DOT4`. With None, the sums are vector arithmetic."""

    def knobs(self, work: Workload) -> Knobs:
        p = self.product(work)
        sizes = _Sizes(
            groups=typical(p.groups, 4),
            rows=typical(p.left.size),
            columns=typical(p.right.size),
            depth=math.ceil(typical(p.depth) / self.run),
            words=max(p.dtype.bytes // 4, 1),
        )
        target = as_gpu(work.target)
        best, slices = _cheapest(sizes, target)
        return {
            "row_threads": Choice(1, 2, 4, 8, 16, 32, default=best.row_threads),
            "column_threads": Choice(1, 2, 4, 8, 16, 32, default=best.column_threads),
            "rows": Choice(1, 2, 4, 8, default=best.rows),
            "columns": Choice(1, 2, 4, 8, default=best.columns),
            "step": Choice(4, 8, 16, 32, default=best.step),
            "unroll": Choice(1, 2, 4, default=2),
            "double_buffer": Choice(False, True, default=_gains_from_double_buffer(best, slices, sizes, target)),
            "slices": Choice(1, 2, 4, 8, default=slices),
        }

    def tile(self, config: Config) -> tuple[int, int, int]:
        """A block's rows, its columns, and its step along the depth."""
        rows = config["row_threads"] * config["rows"]
        columns = config["column_threads"] * config["columns"]
        return rows, columns, config["step"] * self.run

    def compute(self, work: Workload, config: Config) -> Stages:
        """The contraction's stages, and `slices`: the partial sums if the depth is cut, and otherwise None."""
        p = self._sliced(work, config)
        if config["slices"] == 1:
            return p.tiled(*self.tile(config), self.run).extended(slices=None)
        partial = p.tiled(*self.tile(config), self.run, "product.slices")
        k = reduction.reduce_axis(config["slices"])
        dtype = self.product(work).dtype

        def total(*at: Index) -> Expr:
            return reduction.sum(partial.result[k, *at], over=k).astype(dtype)

        return partial.extended(compute(p.shape[1:], total, name="product"), slices=partial.result)

    def _sliced(self, work: Workload, config: Config) -> Contraction:
        p = self.product(work)
        return p if config["slices"] == 1 else p.sliced(config["slices"], self.tile(config)[2])

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        p = self._sliced(work, config)
        stages = work.stages
        inline(s, stages.image)
        groups, row, column = p.loops(s, s.output if stages.slices is None else s.block(stages.slices))
        step, threads = self.multiply(s, p, stages.sums, groups, row, column, config)
        self._share(s, stages.left, p.left, stages.sums, step, threads, config)
        self._share(s, stages.right, p.right, stages.sums, step, threads, config)

    def multiply(
        self, s: Schedule, p: Contraction, sums: Tensor, groups: list[Loop], row: Loop, column: Loop, config: Config
    ) -> tuple[Loop, dict[str, int]]:
        """Schedule the sums. Returns the loop over the steps, and the block's threads, slowest first."""

        def parts(loop: Loop, threads: int, own: int) -> list[Loop]:
            """Split a loop into blocks, virtual threads, threads and vector lanes."""
            return s.split(loop, [None, math.ceil(own / _VECTOR), threads, min(own, _VECTOR)])

        rows = parts(row, config["row_threads"], config["rows"])
        columns = parts(column, config["column_threads"], config["columns"])
        # Neighbouring threads write neighbouring elements. Where channels are in blocks, those are the next pixel's.
        threads = [columns[2], rows[2]] if len(p.right.axes) > 1 and min(p.right.axes) > 0 else [rows[2], columns[2]]
        s.reorder(rows[0], columns[0], rows[1], columns[1], *threads, rows[3], columns[3])
        s.bind(s.fuse(*groups, rows[0], columns[0]), "block.x")
        s.bind(rows[1], "vthread")
        s.bind(columns[1], "vthread")
        s.bind(threads[0], "thread.y")
        s.bind(threads[1], "thread.x")
        unroll_and_vectorize(s, rows[3], columns[3])

        group, row, column, k = s.compute_at(sums, threads[1])
        step, rolled, unrolled, run = s.split(k, [None, config["step"] // config["unroll"], config["unroll"], self.run])
        s.unroll(unrolled)
        s.reorder(group, step, rolled, unrolled, row, column, run)
        if self.instruction is None:
            unroll_and_vectorize(s, row, column)
        else:
            s.unroll(row)
            s.unroll(column)
            s.tensorize(run, self.instruction)
        return step, {"thread.y": threads[0].var.extent.const, "thread.x": threads[1].var.extent.const}

    def _share(
        self,
        s: Schedule,
        operand: Tensor,
        side: Side,
        sums: Tensor,
        step: Loop,
        threads: dict[str, int],
        config: Config,
    ) -> None:
        """Have the threads load an operand's tile, along whichever axis lies contiguous in memory."""
        if side.is_constant:
            block = s.cache_read(sums, operand, "shared", step)
            loops = s.loops(block)[-3:]
            lanes = math.gcd(loops[-1].var.extent.const, _VECTOR * self.run)
            along_depth = False
        else:
            block = staged(s, operand, sums)
            along_depth = is_contiguous(block, block.axes[2], _VECTOR)
            along_side = is_contiguous(block, block.axes[1], _VECTOR)
            s.set_scope(block, "shared")
            group, position, k = s.compute_at(block, step)
            loops = [group, position, k] if along_depth else [group, k, position]
            lanes = math.gcd(loops[-1].var.extent.const, _VECTOR) if along_depth or along_side else 1
        self.lay_out(s, block, side, along_depth)
        fill_together(s, loops, threads, lanes)
        if config["double_buffer"]:
            s.double_buffer(block)

    def lay_out(self, s: Schedule, tile: Block, side: Side, along_depth: bool) -> None:
        """Put k outermost, so that a thread's rows are one vector. A packed operand is like that already."""
        if not side.is_constant:
            inner = [(2, self.run)] if self.run > 1 else []
            s.transform_layout(tile, [0, 2, 1, *inner], gap=_VECTOR if along_depth and not inner else 0)


class _Sizes(NamedTuple):
    """The typical sizes of a product. The depth is counted in runs, and one sum takes so many 32-bit `words`."""

    groups: int
    rows: int
    columns: int
    depth: int
    words: int


class _BlockTiling(NamedTuple):
    """A block's threads, the rows and columns of each thread's sums, and the step along the depth."""

    row_threads: int
    column_threads: int
    rows: int
    columns: int
    step: int

    @property
    def threads(self) -> int:
        return self.row_threads * self.column_threads

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and columns of the whole block."""
        return self.row_threads * self.rows, self.column_threads * self.columns

    @property
    def fetched(self) -> int:
        """How many elements each thread loads from global memory in one step."""
        return math.ceil(sum(self.tile) * self.step / self.threads)

    def shared_bytes(self, sizes: _Sizes) -> int:
        return 4 * sizes.words * self.step * (sum(self.tile) + 2 * _VECTOR)

    def steps(self, sizes: _Sizes, slices: int) -> int:
        return math.ceil(sizes.depth / (slices * self.step))


_SMALLEST = _BlockTiling(1, 1, 1, 1, 4)


@functools.cache
def _cheapest(sizes: _Sizes, target: GPUTarget) -> tuple[_BlockTiling, int]:
    """The tiling that fits the device and the number of slices which together cost least."""
    longest = min(max(covering_power(sizes.depth), 4), 16)
    threads = (1, 2, 4, 8, 16)
    own = (1, 2, 4, 8)
    tilings = itertools.starmap(
        _BlockTiling, itertools.product(threads, threads, own, own, (longest, min(longest, 8), 4))
    )
    fitting = [tiling for tiling in tilings if tiling == _SMALLEST or _fits(tiling, sizes, target)]
    return min(itertools.product(fitting, (1, 2, 4, 8)), key=lambda choice: _cost(choice[0], choice[1], sizes, target))


def _fits(tiling: _BlockTiling, sizes: _Sizes, target: GPUTarget) -> bool:
    """Whether a tiling is within the device's registers, shared memory and threads."""
    values = tiling.rows * tiling.columns + 2 * (tiling.rows + tiling.columns) + tiling.fetched
    return (
        sizes.words * values + 20 <= target.registers
        and tiling.shared_bytes(sizes) <= target.shared_bytes
        and tiling.threads <= most_threads(target)
        and max(tiling.row_threads, tiling.column_threads) <= min(target.max_extents[:2])
    )


def _cost(tiling: _BlockTiling, slices: int, sizes: _Sizes, target: GPUTarget) -> float:
    """A rough count of instructions, in which a thread that the device has room for and leaves idle counts as busy."""
    sums = tiling.rows * tiling.columns
    # Each step costs its products, its reads of shared and of global memory, and its barriers.
    per_step = tiling.step * (sums + tiling.rows + tiling.columns) + 20 * tiling.fetched + 24
    stores = 8 * sums / min(tiling.columns, 4)
    rows, columns = tiling.tile
    blocks = sizes.groups * slices * math.ceil(sizes.rows / rows) * math.ceil(sizes.columns / columns)
    threads = occupied_threads(blocks, math.ceil(tiling.threads / target.simd_width) * target.simd_width, target)
    adding = cost_of_adding_slices(slices, sizes.groups * sizes.rows * sizes.columns, target)
    return threads * (tiling.steps(sizes, slices) * per_step + stores) + adding


def occupied_threads(blocks: int, threads_per_block: int, target: GPUTarget) -> int:
    """The threads that a launch pays for: whole rounds of blocks, and never fewer than fill the device."""
    rounds = math.ceil(blocks / target.compute_units)
    return max(rounds * target.compute_units * threads_per_block, busy_threads(target))


def cost_of_adding_slices(slices: int, results: int, target: GPUTarget) -> int:
    """The instructions of the second kernel, which adds the slices of the depth, and an allowance for its launch."""
    return 0 if slices == 1 else 40 * slices * results + 1500 * busy_threads(target)


def _gains_from_double_buffer(tiling: _BlockTiling, slices: int, sizes: _Sizes, target: GPUTarget) -> bool:
    """Whether there are enough steps to overlap, and room for a second copy of the tiles."""
    return tiling.steps(sizes, slices) > 2 and 2 * tiling.shared_bytes(sizes) <= target.shared_bytes
