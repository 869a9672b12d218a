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
from typing import ClassVar

from tilewright.backends.contraction import Product, ProductTemplate, Side
from tilewright.backends.gpu.target import GPUTarget
from tilewright.backends.gpu.templates.threads import (
    as_gpu,
    busy_threads,
    fill_together,
    is_contiguous,
    most_threads,
    staged,
)
from tilewright.backends.nests import expand, inline
from tilewright.backends.sizes import covering_power
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Workload
from tilewright.ir import reduction
from tilewright.ir.compute import compute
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

    def knobs(self, work: Workload) -> Knobs:
        p, target = self.product(work), as_gpu(work.target)
        depth = math.ceil(typical(p.depth) / self.run)
        sizes = typical(p.groups, 4), typical(p.left.size), typical(p.right.size), depth
        best = _cheapest(*sizes, max(p.dtype.bytes // 4, 1), target)
        return {
            "row_threads": Choice(1, 2, 4, 8, 16, 32, default=best["row_threads"]),
            "column_threads": Choice(1, 2, 4, 8, 16, 32, default=best["column_threads"]),
            "rows": Choice(1, 2, 4, 8, default=best["rows"]),
            "columns": Choice(1, 2, 4, 8, default=best["columns"]),
            "step": Choice(4, 8, 16, 32, default=best["step"]),
            "unroll": Choice(1, 2, 4, default=2),
            "double_buffer": Choice(False, True, default=bool(best["double_buffer"])),
            "slices": Choice(1, 2, 4, 8, default=best["slices"]),
        }

    def tile(self, config: Config) -> tuple[int, int, int]:
        """A block's rows, its columns, and its step along the depth."""
        rows, columns = (config[f"{side}_threads"] * config[f"{side}s"] for side in ("row", "column"))
        return rows, columns, config["step"] * self.run

    def compute(self, work: Workload, config: Config) -> Tensor:
        p = self._sliced(work, config)
        if config["slices"] == 1:
            return p.stages(*self.tile(config), self.run)
        parts, k = p.stages(*self.tile(config), self.run, "product.slices"), reduction.reduce_axis(config["slices"])
        dtype = self.product(work).dtype
        return compute(p.shape[1:], lambda *at: reduction.sum(parts[k, *at], over=k).astype(dtype), name="product")

    def _sliced(self, work: Workload, config: Config) -> Product:
        p = self.product(work)
        return p if config["slices"] == 1 else p.sliced(config["slices"], self.tile(config)[2])

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        p = self._sliced(work, config)
        inline(s, "conv.pad", "conv.samples")
        groups, row, column = p.loops(s, s.output if config["slices"] == 1 else s.block("product.slices"))
        step, threads = self.multiply(s, p, groups, row, column, config)
        for name, side in (("product.left", p.left), ("product.right", p.right)):
            self._share(s, name, side, step, threads, config)

    def multiply(
        self, s: Schedule, p: Product, groups: list[Loop], row: Loop, column: Loop, config: Config
    ) -> tuple[Loop, dict[str, int]]:
        """Schedule the sums. Returns the loop over the steps, and the block's threads, slowest first."""

        def parts(loop: Loop, threads: int, own: int) -> list[Loop]:
            """Blocks, virtual threads, threads and lanes."""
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
        expand(s, rows[3], columns[3])

        group, row, column, k = s.compute_at("product.acc", threads[1])
        step, *inner = s.split(k, [None, config["step"] // config["unroll"], config["unroll"], self.run])
        s.unroll(inner[1])
        s.reorder(group, step, *inner[:2], row, column, inner[2])
        self._innermost(s, row, column, inner[2])
        return step, {"thread.y": threads[0].var.extent.const, "thread.x": threads[1].var.extent.const}

    def _innermost(self, s: Schedule, row: Loop, column: Loop, run: Loop) -> None:
        expand(s, row, column)

    def _share(self, s: Schedule, name: str, side: Side, step: Loop, threads: dict[str, int], config: Config) -> None:
        """Have the threads load an operand's tile, along whichever axis lies contiguous in memory."""
        if side.is_constant:
            block = s.cache_read("product.acc", name, "shared", step)
            loops = s.loops(block)[-3:]
            lanes, along_depth = math.gcd(loops[-1].var.extent.const, _VECTOR * self.run), False
        else:
            block = staged(s, name, "product.acc")
            along_depth, along_side = (is_contiguous(block, block.axes[n], _VECTOR) for n in (2, 1))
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


@functools.cache
def _cheapest(groups: int, rows: int, columns: int, depth: int, words: int, target: GPUTarget) -> dict[str, int]:
    """The config that a rough count of instructions, and of the threads that it keeps busy, likes best."""
    step = min(max(covering_power(depth), 4), 16)
    costs: list[tuple[float, dict[str, int]]] = []
    shapes = itertools.product((1, 2, 4, 8, 16), (1, 2, 4, 8, 16), (1, 2, 4, 8), (1, 2, 4, 8), (step, min(step, 8), 4))
    for row_threads, column_threads, own_rows, own_columns, step in shapes:
        threads, tile = row_threads * column_threads, (row_threads * own_rows, column_threads * own_columns)
        fetched = math.ceil(sum(tile) * step / threads)
        registers = words * (own_rows * own_columns + 2 * (own_rows + own_columns) + fetched) + 20
        shared = 4 * words * step * (sum(tile) + 2 * _VECTOR)
        is_least = (threads, own_rows * own_columns, step) == (1, 1, 4)
        fits = registers <= target.registers and shared <= target.shared_bytes and threads <= most_threads(target)
        if not is_least and not (fits and max(row_threads, column_threads) <= min(target.max_extents[:2])):
            continue
        # Each step costs its products, its reads of shared and of global memory, and its barriers.
        per_thread = step * (own_rows * own_columns + own_rows + own_columns) + 20 * fetched + 24
        issued = math.ceil(threads / target.simd_width) * target.simd_width
        for slices in (1, 2, 4, 8):
            steps = math.ceil(depth / (slices * step))
            blocks = groups * slices * math.ceil(rows / tile[0]) * math.ceil(columns / tile[1])
            rounds = math.ceil(blocks / target.compute_units)
            running = max(rounds * target.compute_units * issued, busy_threads(target))
            adding = 0 if slices == 1 else 40 * slices * groups * rows * columns + 1500 * busy_threads(target)
            config = {
                "row_threads": row_threads,
                "column_threads": column_threads,
                "rows": own_rows,
                "columns": own_columns,
                "step": step,
                "double_buffer": steps > 2 and 2 * shared <= target.shared_bytes,
                "slices": slices,
            }
            stores = 8 * own_rows * own_columns / min(own_columns, 4)
            costs.append((running * (steps * per_thread + stores) + adding, config))
    return min(costs, key=lambda cost: cost[0])[1]
