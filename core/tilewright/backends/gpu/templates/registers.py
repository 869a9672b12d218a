"""A matrix product with no shared memory, for GPUs whose caches serve as well."""

import itertools
import math

from tilewright.backends.contraction import Contraction, ProductTemplate
from tilewright.backends.gpu.templates.threads import (
    as_gpu,
    busy_threads,
    in_registers,
    staged,
    thread_tiles,
    threads_knob,
)
from tilewright.backends.gpu.templates.vector import estimate_for_any_rows
from tilewright.backends.nests import inline
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Workload
from tilewright.ir.rewrite import typical
from tilewright.ir.tree import Block
from tilewright.schedule import Schedule
from tilewright.target import Target

_QUAD = 4


class RegisterTiles(ProductTemplate):
    """Each thread sums a few rows by a few vectors of columns, and loads its rows four elements at a time.

    Its static methods do the same for a product inside a larger template.
    """

    def estimate(self, work: Workload) -> float:
        return estimate_for_any_rows(work)

    def knobs(self, work: Workload) -> Knobs:
        return self.knobs_for(self.product(work), work.target)

    def compute(self, work: Workload, config: Config) -> Stages:
        return self.compute_for(self.product(work), config)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        self.schedule_for(s, self.product(work), work.stages, s.output, config)

    @staticmethod
    def knobs_for(p: Contraction, target: Target) -> Knobs:
        tiles = itertools.product((1, 2, 4, 8), (1, 2))
        rows, vectors = min(tiles, key=lambda tile: _tile_cost(p, tile[0], tile[1], target))
        return {
            "rows": Choice(1, 2, 4, 8, default=rows),
            "vectors": Choice(1, 2, 4, default=vectors),
            "step": Choice(4, 8, default=_QUAD),
            "threads": threads_knob(target, _thread_count(p, rows, vectors)),
        }

    @staticmethod
    def compute_for(p: Contraction, config: Config, name: str = "product") -> Stages:
        return p.tiled(config["rows"], _QUAD * config["vectors"], config["step"], name=name)

    @staticmethod
    def schedule_for(s: Schedule, p: Contraction, stages: Stages, result: Block, config: Config) -> None:
        """Schedule the `stages` that `compute_for` returned. `result` is the block that stores the product."""
        inline(s, stages.image)
        groups, row, column = p.loops(s, result)
        tile = [1] * len(groups) + [config["rows"], config["vectors"]]
        thread = thread_tiles(s, [*groups, row, column], tile, _QUAD, config["threads"])
        (k,) = in_registers(s, stages.sums, thread, _QUAD)
        step, k = s.split(k, [None, config["step"]])
        s.unroll(k)
        for operand, side in ((stages.left, p.left), (stages.right, p.right)):
            if not side.is_constant:
                in_registers(s, staged(s, operand, stages.sums), step, _QUAD)


def _thread_count(p: Contraction, rows: int, vectors: int) -> int:
    across = math.ceil(typical(p.right.size) / (_QUAD * vectors))
    return typical(p.groups, 4) * math.ceil(typical(p.left.size) / rows) * across


def _tile_cost(p: Contraction, rows: int, vectors: int, target: Target) -> float:
    """Weighs each thread's products, loads and spilled registers against the threads that a large tile leaves idle."""
    columns = _QUAD * vectors
    spills = max(rows * (columns + _QUAD) + columns + 8 - as_gpu(target).registers, 0)
    each = rows * columns + 4 * (rows + columns) + 8 * spills
    return max(_thread_count(p, rows, vectors), busy_threads(target) // 4) * each
