"""The matrix product under convolution and dense: register tiles of rows by a panel of packed weights.

    for each task, in parallel:              a block of row tiles by a block of panels
        for each panel:
            for each slice of the depth:     its weights stay in level 1, while the next slice's are prefetched
                for each row tile:
                    for each k:              `vectors` loads of weights, `rows` broadcasts of data
                        registers += data * weights
                    acc += registers
            output = epilogue(acc)

A panel that is not much larger than level 1 has no slices, and its epilogue works straight from the registers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.backends.cpu.templates.copies import vectorize_copy
from tilewright.backends.cpu.templates.tiles import TASKS_PER_THREAD, lanes_for, vectorize_by
from tilewright.backends.nests import expand, has_block, is_packed
from tilewright.backends.sizes import even_tile
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, ceil_div, volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Block, Loop, blocks_in
from tilewright.schedule import Schedule
from tilewright.target import Target

SHORT_RUN = 8
"""A reduction's innermost loop is unrolled if it is shorter than this."""
MOST_ROWS = 8
"""Each row of a tile needs a pointer in a general register."""
_OPEN_ROWS = 132
"""The least to plan for when the number of rows is symbolic."""


@dataclass(frozen=True)
class Product:
    """`groups` products of (rows, depth) by (depth, columns). `run` is the extent of the depth's innermost loop."""

    rows: Size
    columns: Size
    depth: Size
    run: Size
    groups: Size
    dtype: DType
    target: Target
    batch_axes: int | None = None
    """If given, the groups are this many leading axes of the output, and each task packs its own panel."""

    @property
    def lanes(self) -> int:
        return lanes_for(self.columns, self.dtype, self.target)

    @property
    def _rows(self) -> int:
        return max(self.rows, 1) if isinstance(self.rows, int) else max(typical(self.rows, 1), _OPEN_ROWS)

    def panel(self, config: Config) -> int:
        """How many columns a register tile spans."""
        return int(config["vectors"] * self.lanes)

    def spans_columns(self, config: Config) -> bool:
        """Whether one task has all the columns of its rows."""
        return bool(config["panels"] * self.panel(config) >= typical(self.columns))

    def packed_width(self, config: Config) -> int:
        """Where weights are used once, each vector has a run of its own: several streams come faster than one."""
        return self.lanes if config["prefetch"] == "streams" else self.panel(config)

    def knobs(self) -> Knobs:
        rows, vectors = self._register_tile()
        level1, level2 = self.target.cache_bytes
        tiles, panels = math.ceil(self._rows / rows), math.ceil(typical(self.columns) / (vectors * self.lanes))
        step_bytes = vectors * self.lanes * self.dtype.bytes
        panel_bytes = typical(self.depth) * step_bytes
        groups, wanted_tasks = typical(self.groups, 1), TASKS_PER_THREAD * self.target.threads

        can_slice = typical(self.run) >= 32 and tiles > 1
        slice_ = even_tile(self.run, max(level1 * 2 // 3 // step_bytes, 1))
        # Weights that stay in level 2 let each row tile cross all the panels, so data and results pass by only once.
        resident = panels * panel_bytes <= level2 // 4 and tiles * groups >= wanted_tasks
        resident = resident and not (can_slice and panel_bytes > 1.5 * level1)
        sliced = can_slice and not resident and panel_bytes > level1
        # Otherwise a task's data must stay in level 2 from panel to panel, and a sliced task's sums in level 1.
        most_tiles = level2 // 2 // (rows * typical(self.run) * self.dtype.bytes)
        most_tiles = min(max(most_tiles, 8), level1 // 2 // (rows * step_bytes) if sliced else 36)
        # Rows are cut for the sake of more tasks, unless whole panels go round evenly: each is then fetched only once.
        if panels * groups % self.target.threads or tiles > most_tiles:
            most_tiles = min(most_tiles, tiles * panels * groups // wanted_tasks)
        result_bytes = self._rows * typical(self.columns) * groups * self.dtype.bytes
        if not resident:
            row_tiles, prefetch = even_tile(tiles, max(most_tiles, 1)), "weights" if tiles > 1 else "streams"
        elif panels > 1 and panels * panel_bytes > level1:  # A panel serves a few tiles from level 1.
            row_tiles, prefetch = even_tile(tiles, min(tiles * groups // wanted_tasks, 4)), "weights"
        else:
            row_tiles, prefetch = 1, "none"
        if resident and result_bytes > self.target.threads * level2 // 2 and groups == 1:
            prefetch = "result"
        if self.batch_axes is not None:  # The more rows a task has, the less often a panel is packed.
            resident, prefetch = False, "none"
            row_tiles = row_tiles if sliced or groups * panels < wanted_tasks else 128
        return {
            "rows": Choice(*range(1, MOST_ROWS + 1), default=rows),
            "vectors": Choice(1, 2, 3, 4, 6, default=vectors),
            "row_tiles": Choice(1, 2, 4, 8, 16, 32, default=row_tiles),
            "panels": Choice(1, 2, 4, 16, default=panels if resident else 1),
            "slice": Choice(0, 32, 64, 128, default=slice_ if sliced else 0),
            "prefetch": Choice("none", "weights", "streams", "result", default=prefetch),
            "prefetch_rows": Choice(False, True, default=resident),
        }

    def _register_tile(self) -> tuple[int, int]:
        tiles = [(rows, vectors) for vectors in range(1, 9) for rows in range(1, MOST_ROWS + 1)]
        fitting = [tile for tile in tiles if self.registers(*tile) <= self.target.vector_registers]
        return min(fitting, key=lambda tile: self._cycles(*tile))

    def registers(self, rows: int, vectors: int) -> int:
        """A tile needs one per sum and one for the data; and one per vector of weights, if rows share them."""
        return rows * vectors + 1 + (vectors if rows > 1 else 1)

    def step_cycles(self, rows: int, vectors: int) -> float:
        """Of one tile's step along the depth."""
        return broadcast_cycles(rows, vectors)

    def _cycles(self, rows: int, vectors: int) -> float:
        full, rest = divmod(self.rows, rows) if isinstance(self.rows, int) else (self._rows / rows, 0)
        each = full * self.step_cycles(rows, vectors) + (self.step_cycles(rest, vectors) if rest else 0)
        panels = math.ceil(typical(self.columns) / (vectors * self.lanes))
        busy = min(math.ceil(self._rows / rows) * panels * typical(self.groups, 1), self.target.threads)
        return panels * each / busy

    def data(self, config: Config, shape: Sequence[Size], element: Callable[..., Expr]) -> Callable[..., Expr]:
        """How the sums read their left operand, whose axes are the rows first and the depth last."""
        return element

    def schedule_depth(self, s: Schedule, config: Config, depth: list[Loop]) -> Loop:
        """Finish the loops of a register tile's reduction. Returns the innermost that remains a loop."""
        if len(depth) > 1 and isinstance(depth[-1].extent, int) and depth[-1].extent < SHORT_RUN:
            s.unroll(depth[-1])
            return depth[-2]
        return depth[-1]

    def schedule(self, s: Schedule, config: Config, acc: str, packed: str, staged: str = "") -> None:
        """The output's last axis is the columns. `acc` has the axes (row, group, column).

        If there is a block named `staged`, it holds the left operand, and each task computes its own rows of that.
        """
        *rows, column = s.loops(s.output)
        groups: list[Loop] = []
        if self.batch_axes:
            groups, rows = rows[: self.batch_axes], rows[self.batch_axes :]
        elif self.groups != 1:
            *groups, column = s.split(column, [None, typical(self.columns)])
        row_block, tile, row = s.split(s.fuse(*rows), [None, config["row_tiles"], config["rows"]])
        column_block, panel, vector, lane = s.split(column, [None, config["panels"], config["vectors"], self.lanes])
        blocks = [*groups, row_block, column_block] if self.batch_axes else [row_block, *groups, column_block]
        s.reorder(*blocks, panel, tile, row, vector, lane)
        task = s.fuse(*blocks)
        s.parallel(task)
        # An epilogue that reads from memory gains nothing by unrolled rows, and would take longer to compile.
        expand(s, *([] if config["slice"] else [row]), vector, lane)

        next_weights = task if config["panels"] == 1 else panel
        registers: Block | str = acc
        if config["slice"]:
            *taps, run = s.compute_at(acc, panel)[3:]
            registers = s.rfactor(s.fuse(*taps, s.split(run, [None, config["slice"]])[0]))
            row, group, column, next_weights = s.loops(acc)[-4:]
            tile, row = s.split(row, [None, config["rows"]])
            vector, lane = s.split(column, [None, self.lanes])
            s.reorder(group, next_weights, tile, row, vector, lane)
            expand(s, row, vector, lane)

        step = self.schedule_depth(s, config, register_tile(s, registers, tile, self.lanes))
        if has_block(s, staged):
            vectorize_by(s, s.compute_at(staged, task)[-1], lanes_for(self.run, self.dtype, self.target))
        if self.batch_axes is not None and not is_packed(s, packed):
            vectorize_copy(s, s.block(packed), s.compute_at(packed, panel), self.lanes)
        if config["prefetch"] == "result":
            s.prefetch(s.output.tensors[0], task, spread=step, level=2)
        elif config["prefetch"] == "weights" and is_packed(s, packed):
            s.prefetch(packed, next_weights, spread=step, level=2)
        for tensor in self._streamed(s, config) if config["prefetch_rows"] else ():
            if any(block.reads(tensor) for block in blocks_in([task])):
                s.prefetch(tensor, task, spread=step, level=2)
        if config["prefetch"] == "weights":
            _prefetch_result(s, task, tile)

    def _streamed(self, s: Schedule, config: Config) -> list[Tensor]:
        """The inputs that are too large for level 2, and of which a task reads whole rows."""
        widths = [self.depth] if self.depth == self.run else []
        if self.spans_columns(config):
            widths.append(self.columns)
        least = self.target.threads * self.target.cache_bytes[1] * 3 // 4
        return [
            x
            for x in s.tree.inputs
            if self.groups == 1 and x.ndim > 1 and volume(x.shape[:-1]) == self.rows and x.shape[-1] in widths
            if self._rows * typical(x.shape[-1]) * x.dtype.bytes > least
        ]


def broadcast_cycles(rows: int, vectors: int) -> float:
    """Of a step that broadcasts each row's data, on a core that starts two multiply-adds and two loads a cycle."""
    latency, loads = 4, rows + vectors
    # Fewer loads leave slack for cache misses, the weights' most of all.
    return max(rows * vectors / 2, loads / 2, latency) + 0.15 * (rows + 2 * vectors)


def _prefetch_result(s: Schedule, task: Loop, spread: Loop) -> None:
    """The next task's tile of the result and of any residual. Hardware cannot foresee it, as it spans many rows."""
    result = s.output.tensors[0]
    for tensor in (result, *(x for x in s.output.inputs if x in s.tree.inputs and x.shape == result.shape)):
        s.prefetch(tensor, task, spread=spread, level=2)


def pack_panels(
    name: str,
    groups: Size,
    depth: Sequence[Size],
    columns: Size,
    width: int,
    element: Callable[[Index, Sequence[Index], Index], Expr],
) -> Tensor:
    """The right operand as (group, panel, *depth, column in panel), the last panel padded with zeros."""

    def pack(group: Index, panel: Index, *rest: Index) -> Expr:
        column = panel * width + rest[-1]
        return expr.where(column < columns, element(group, rest[:-1], column), 0)

    return compute([groups, ceil_div(columns, width), *depth, width], pack, name=name, in_bounds=True)


def panel_sums(
    name: str, rows: Size, left: Callable[[Index, Index], Expr], packed: Tensor, over: Sequence[Index]
) -> Tensor:
    """The sums of `left(row, group)` times what `pack_panels` made, as (row, group, column) in whole panels."""
    groups, panels, *_, width = packed.shape

    def accumulate(row: Index, group: Index, column: Index) -> Expr:
        return reduction.sum(left(row, group) * packed[group, column // width, *over, column % width], over=over)

    return compute([rows, groups, panels * width], accumulate, name=name, in_bounds=True)


def register_tile(s: Schedule, block: Block | str, at: Loop, lanes: int) -> list[Loop]:
    """Sum a (row, group, column) block's tile in registers. Returns the loops of its reduction."""
    row, group, column, *depth = s.compute_at(block, at)
    vector, lane = s.split(column, [None, lanes])
    s.reorder(group, *depth, row, vector, lane)
    expand(s, row, vector, lane)
    return depth
