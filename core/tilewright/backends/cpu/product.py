"""The matrix product under convolution and dense: register tiles of rows by a panel of packed weights.

for each task, in parallel:            a block of row tiles by a block of panels
    for each panel:                    its weights stay in cache, while the next panel's are prefetched
        for each row tile:
            for each k:                `vectors` loads of weights, `rows` broadcasts of data
                acc[rows, vectors] += data * weights
            output = epilogue(acc)
"""

import math
from dataclasses import dataclass

from tilewright.backends.cpu.tiles import lanes_for, typical
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size
from tilewright.ir.tree import Block, Loop
from tilewright.schedule import Schedule
from tilewright.target import Target


@dataclass(frozen=True)
class Product:
    """`groups` products of (rows, depth) by (depth, columns)."""

    rows: Size
    columns: Size
    depth: Size
    groups: int
    dtype: DType
    target: Target

    @property
    def lanes(self) -> int:
        return lanes_for(self.columns, self.dtype, self.target)

    def panel(self, config: Config) -> int:
        """How many columns a register tile spans."""
        return int(config["vectors"] * self.lanes)

    def knobs(self) -> Knobs:
        rows, vectors = self._register_tile()
        row_tiles, panels = self._task(rows, vectors)
        return {
            "rows": Choice(1, 2, 3, 4, 5, 6, 7, 8, 12, 14, default=rows),
            "vectors": Choice(1, 2, 3, 4, 6, default=vectors),
            "row_tiles": Choice(1, 2, 4, 8, 16, 64, default=row_tiles),
            "panels": Choice(1, 2, 4, 16, default=panels),
            "unroll": Choice(1, 2, 4, default=1),
            "prefetch": Choice(False, True, default=panels == 1),
        }

    def _register_tile(self) -> tuple[int, int]:
        registers = self.target.vector_registers
        options = [
            (r, v)
            for v in range(1, 9)
            for r in range(1, 9)
            if r * v + min(r, v) + 1 <= registers and (r == 1 or r * v + v + 1 <= registers)
        ]
        return min(options, key=lambda tile: self._cycles(*tile))

    def _cycles(self, rows: int, vectors: int) -> float:
        def step(r: int) -> float:
            return max(r * vectors / 2, (r + vectors) / 2, 4) + 0.15 * (r + 2 * vectors) if r else 0

        full, rest = divmod(typical(self.rows), rows)
        return math.ceil(typical(self.columns) / (vectors * self.lanes)) * (full * step(rows) + step(rest))

    def _task(self, rows: int, vectors: int) -> tuple[int, int]:
        tiles, panels = math.ceil(typical(self.rows) / rows), math.ceil(typical(self.columns) / (vectors * self.lanes))
        level2 = self.target.cache_bytes[1]
        weights = typical(self.depth) * typical(self.columns) * self.dtype.bytes
        if weights <= level2 // 4:
            return 1, panels
        return tiles, 1

    def schedule(self, s: Schedule, config: Config, acc: str, packed: str, row: Loop, column: Loop) -> list[Loop]:
        """`row` and `column` are the output's only loops. Returns the task loop and the accumulator's reduction loops."""
        tasks = []
        if self.groups > 1:
            group, column = s.split(column, [None, max(typical(self.columns), 1)])
            tasks.append(group)
        row_block, tile, row = s.split(row, [None, config["row_tiles"], config["rows"]])
        column_block, panel, vector, lane = s.split(column, [None, config["panels"], config["vectors"], self.lanes])
        s.reorder(row_block, *tasks, column_block, panel, tile, row, vector, lane)
        task = s.fuse(row_block, *tasks, column_block)
        s.parallel(task)
        _expand(s, row, vector, lane)

        row, group, column, *reducing = s.compute_at(acc, tile)
        vector, lane = s.split(column, [None, self.lanes])
        step, unrolled = s.split(reducing[-1], [None, config["unroll"]])
        s.reorder(group, *reducing[:-1], step, unrolled, row, vector, lane)
        s.unroll(unrolled)
        _expand(s, row, vector, lane)
        if config["prefetch"]:
            s.prefetch(packed, task if config["panels"] == 1 else panel, spread=step, level=2)
        return [task, *reducing[:-1], step]


def _expand(s: Schedule, row: Loop, vector: Loop, lane: Loop) -> None:
    s.unroll(row)
    s.unroll(vector)
    s.vectorize(lane)
