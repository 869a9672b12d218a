"""The one driver for matrix products on a CPU: register tiles of rows by a panel of packed weights.

    convert the data, if the micro-kernel wants it in another form; whole, or a task's rows at a time
    for each task, in parallel:              a block of row tiles by a block of panels
        for each panel:
            for each slice of the depth:     its weights stay in the L1 cache, while the next slice's are prefetched
                for each row tile:
                    for each step:           the micro-kernel's
                        registers += data * weights
                    sums += registers
            output = epilogue(sums)

A panel that is not much larger than the L1 cache has no slices, and its epilogue works straight from the registers.
A `Contraction` says what is multiplied, a `MicroKernel` how a step is taken, and `Blocking` gives the default sizes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.backends.contraction import Contraction
from tilewright.backends.cpu.micro_kernels import micro_kernels_for
from tilewright.backends.cpu.templates import panels
from tilewright.backends.cpu.templates.blocking import Blocking
from tilewright.backends.cpu.templates.copies import vectorize_copy
from tilewright.backends.cpu.templates.tiles import lanes_for, parallel_knob, vectorize_by
from tilewright.backends.nests import has_block, is_packed, unroll_and_vectorize
from tilewright.backends.sizes import round_up
from tilewright.backends.workloads import FEW_CHANNELS
from tilewright.dispatch.knobs import Choice, Config, Count, Knobs
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Variant
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index, ceil_div, minimum, volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Block, Loop, blocks_in
from tilewright.schedule import Schedule
from tilewright.schedule.base import BlockRef
from tilewright.target import Target
from tilewright.target.micro_kernel import Encoding, MicroKernel, RegisterTile

SHORT_RUN = 8
"""A reduction's innermost loop is unrolled if it is shorter than this."""
_MOST_ROWS = 8
"""Each row of a tile needs a pointer in a general register."""
_MOST_VECTORS = 8
_MANY_ROWS = 132
"""The least number of rows that the default knobs are planned for when it is open. Variants serve small numbers."""
_FEW_ROWS = (1, 8, 16)
"""The most rows that each variant is for. Past two register tiles, the defaults do as well as a variant would."""
_LONG_DEPTH = 128
"""Beside a sum of so many terms, it costs nothing to pass the sums through memory on their way to the epilogue."""

ReadData = Callable[..., Expr]
"""Gives an element of the left operand, by its row, its group and its place along each axis of the depth."""


@dataclass(frozen=True)
class TiledProduct:
    """`groups` products of (rows, depth) by (depth, columns). `run` is the extent of the depth's innermost axis."""

    rows: Size
    columns: Size
    depth: Size
    run: Size
    groups: Size
    dtype: DType
    """The type of the sums."""
    target: Target
    batch_axes: int | None = None
    """If given, the groups are this many leading axes of the output, and each task packs its own panel."""
    micro_kernel: MicroKernel | None = None
    """By default, the target's best vector multiply-add."""
    data_encoding: Encoding | None = None
    """How the data is converted before the sums read it. With None, they read it where it lies."""
    weight_encoding: Encoding | None = None
    """How the weights are packed. By default, in the type of the sums."""
    narrow_weights: DType | None = None
    """The type that the packed weights have in memory, if each load of them must be widened."""

    @functools.cached_property
    def kernel(self) -> MicroKernel:
        """The micro-kernel in use."""
        if self.micro_kernel is not None:
            return self.micro_kernel
        kernels = micro_kernels_for(self.target, self.dtype, self.dtype, self.dtype, with_instructions=False)
        return next(iter(kernels.values()))

    @property
    def lanes(self) -> int:
        """How many columns a vector of sums spans."""
        if self.kernel.instruction is None:
            return lanes_for(self.columns, self.dtype, self.target)
        columns = self.kernel.instruction.loops[-1]
        return max(columns, min(self.kernel.rows * columns, self.target.lanes(self.dtype)))

    def panel(self, config: Config) -> int:
        """How many columns a register tile spans."""
        return int(config["vectors"] * self.lanes)

    def spans_columns(self, config: Config) -> bool:
        """Whether one task has all the columns of its rows."""
        return bool(config["panels"] * self.panel(config) >= typical(self.columns))

    # Choosing the knobs

    def knobs(self) -> Knobs:
        """The register tile that takes least time, and the blocking that suits it."""
        rows, vectors = self._best_tile(range(1, _MOST_VECTORS + 1))
        defaults = self._blocked(rows, vectors)
        row_choices = range(self.kernel.rows, _MOST_ROWS + 2 * self.kernel.rows - 1, self.kernel.rows)
        knobs = {
            "rows": Choice(*row_choices, default=rows),
            "vectors": Choice(1, 2, 3, 4, 6, default=vectors),
            "row_tiles": Count(1, 2, 4, 8, 16, 32, default=defaults["row_tiles"]),
            "panels": Count(1, 2, 4, 16, default=defaults["panels"]),
            "slice": Choice(0, 32, 64, 128, default=defaults["slice"]),
            "prefetch": Choice("none", "weights", "streams", "result", default=defaults["prefetch"]),
            "prefetch_rows": Choice(False, True, default=defaults["prefetch_rows"]),
        }
        if self.narrow_weights:
            knobs["widen"] = Choice("load", "panel", "whole", default=defaults["widen"])
        if self.kernel.lane_steps > 1:
            knobs["step"] = Choice(1, 2, 4, default=self._lane_steps)
        return knobs

    def variants(self, config: Config) -> list[Variant]:
        """Where the number of rows is open, tile the same panels again for small numbers of them."""
        if isinstance(self.rows, int) or self.batch_axes is not None:
            return []
        whole_panels = range(config["vectors"], _MOST_VECTORS + 1, config["vectors"])
        variants = []
        for most in _FEW_ROWS:
            if typical(self.rows, 1) <= most < as_index(self.rows).hi:
                planned = replace(self, rows=most)
                rows, vectors = planned._best_tile(whole_panels)
                knobs = {"rows": rows, "vectors": vectors, **planned._blocked(rows, vectors)}
                variants.append(Variant(self.rows, most, knobs))
        return variants

    def registers(self, rows: int, vectors: int) -> int:
        """How many vector registers a tile needs."""
        return self.kernel.registers(RegisterTile(rows, vectors, self._lane_steps))

    def step_cycles(self, rows: int, vectors: int) -> float:
        """How long a tile's step along the depth takes."""
        return self.kernel.cycles(RegisterTile(rows, vectors, self._lane_steps))

    @property
    def _lane_steps(self) -> int:
        return self.kernel.lane_steps if typical(self.run) >= 2 * self.kernel.lane_steps else 1

    @property
    def _planned_rows(self) -> int:
        return max(self.rows, 1) if isinstance(self.rows, int) else max(typical(self.rows, 1), _MANY_ROWS)

    def _best_tile(self, vector_counts: Sequence[int]) -> tuple[int, int]:
        """The rows and the vectors of the quickest tile that fits the registers."""
        row_counts = range(self.kernel.rows, max(_MOST_ROWS, self.kernel.rows) + 1, self.kernel.rows)
        tiles = [(rows, vectors) for vectors in vector_counts for rows in row_counts]
        fitting = [tile for tile in tiles if self.registers(*tile) <= self.target.vector_registers]
        if isinstance(self.rows, int):
            return min(fitting or tiles[:1], key=lambda tile: self._cycles(*tile))
        few = replace(self, rows=_FEW_ROWS[1])

        def cycles_for_many_and_few(tile: tuple[int, int]) -> tuple[float, float]:
            """The variants must share the panels, so a tie goes to the width that suits them."""
            return round(self._cycles(*tile), 6), few._cycles(*few._best_tile([tile[1]]))

        return min(fitting or tiles[:1], key=cycles_for_many_and_few)

    def _cycles(self, rows: int, vectors: int) -> float:
        """The time for one step of the whole product, with the tiles shared among the threads."""
        full, rest = divmod(self.rows, rows) if isinstance(self.rows, int) else (self._planned_rows / rows, 0)
        per_panel = full * self.step_cycles(rows, vectors)
        if rest:
            per_panel += self.step_cycles(typical(round_up(rest, self.kernel.rows)), vectors)
        panel_count = math.ceil(typical(self.columns) / (vectors * self.lanes))
        tiles = math.ceil(self._planned_rows / rows) * panel_count * typical(self.groups, 1)
        return panel_count * per_panel / min(tiles, self.target.threads)

    def _blocked(self, rows: int, vectors: int) -> Config:
        """The defaults of the knobs that cut the product around a register tile."""
        blocking = self._blocking(rows, vectors, self.kernel.factors[1])
        widening = {}
        if self.narrow_weights:
            widening["widen"] = blocking.widening(is_cheap=self._widens_by_one_instruction())
            if widening["widen"] == "load":
                blocking = self._blocking(rows, vectors, self.narrow_weights)
        return {
            "row_tiles": blocking.task_tiles(),
            "panels": blocking.task_panels(),
            "slice": round_up(blocking.slice_steps(), self._lane_steps),
            "prefetch": blocking.prefetch(),
            "prefetch_rows": blocking.is_resident() and not self._packs_rows,
            **widening,
        }

    def _widens_by_one_instruction(self) -> bool:
        if self.narrow_weights is DType.FLOAT16:
            return self.target.converts_float16
        return self.kernel.factors[1].is_integer

    def _blocking(self, rows: int, vectors: int, weights: DType) -> Blocking:
        """Count the product in steps and bytes, given the type of the weights that the inner loop loads."""
        width = vectors * self.lanes
        groups = typical(self.groups, 1)
        run_steps = math.ceil(typical(self.run) / self.kernel.depth)
        return Blocking(
            target=self.target,
            groups=groups,
            tiles=math.ceil(self._planned_rows / rows),
            panels=math.ceil(typical(self.columns) / width),
            steps=math.ceil(typical(self.depth) * run_steps / typical(self.run)),
            run_steps=run_steps,
            weight_bytes=width * self.kernel.depth * weights.bytes,
            data_bytes=rows * self.kernel.depth * self.kernel.factors[0].bytes,
            sum_bytes=rows * width * self.dtype.bytes,
            result_bytes=self._planned_rows * typical(self.columns) * groups * self.dtype.bytes,
            packs_panels=self.batch_axes is not None,
            packs_rows=self._packs_rows,
        )

    # The stages

    def sums(self, c: Contraction, config: Config, name: str, *, stages_rows: bool = False) -> Stages:
        """Compute the sums as (row, group, column), in whole panels. With `stages_rows`, each task copies its rows.

        The stages are `packed`, the weights; `converted`, the data's image in the micro-kernel's form; `rows`, the
        same as a row for each window; `patch`, the data of a few steps in registers; and `excess`, what an offset in
        the data adds to the sums. All but the first may be None.
        """
        *window, channels = c.depth_shape
        taps = [reduction.reduce_axis(size, "tap") for size in window]
        step = reduction.reduce_axis(ceil_div(channels, self.kernel.depth), "k")
        within = [reduction.reduce_axis(self.kernel.depth, "j")] if self.kernel.instruction else []
        over = [*taps, step, *within]
        channel = step * self.kernel.depth + sum(within)

        packed, read_packed = self._packed(c, config, f"{name}.packed")
        shape = [round_up(self.rows, self.kernel.rows), c.groups, *window, round_up(channels, self.kernel.depth)]
        converted = rows = None
        read: ReadData
        if stages_rows or self._packs_rows or (self.data_encoding and c.windows is None):
            rows = self._gathered_rows(c, shape, f"{name}.rows")
            read = functools.partial(self._decoded, rows)
        elif self.data_encoding:
            converted, read = self._converted_image(c, f"{name}.converted")
        else:
            read = functools.partial(self._read_in_place, c)
        read, patch = self.by_lane(config, shape, read)

        def accumulate(row: Index, group: Index, column: Index) -> Expr:
            data = read(row, group, *taps, channel)
            weight = self._weight_encoding.decode(read_packed(group, over, column), self.kernel.factors[1])
            return reduction.sum(data.astype(self.dtype) * weight.astype(self.dtype), over=over)

        columns = round_up(self.columns, self._packed_width(config))
        sums = compute([shape[0], c.groups, columns], accumulate, name=f"{name}.acc", in_bounds=True)
        excess = self._excess(c, f"{name}.excess") if self._data_encoding.offset else None
        return Stages(sums, packed=packed, converted=converted, rows=rows, patch=patch, excess=excess)

    def result(self, c: Contraction, sums: Stages, name: str, axes: str | None = None) -> Stages:
        """Lay the sums out as the contraction's result, less what the offset of the data has added to them."""

        def element(*at: Index) -> Expr:
            group, row, column = c.locate(at)
            total = sums.result[row, group, column]
            return total if sums.excess is None else total - sums.excess[group, column]

        return Stages(compute(c.shape, element, name=name, axes=axes, in_bounds=True), sums=sums, image=c.image())

    def data(self, config: Config, shape: Sequence[Size], element: ReadData) -> ReadData:
        """A subclass may have the sums read their left operand through a stage of its own, of this shape."""
        return element

    def by_lane(self, config: Config, shape: Sequence[Size], element: ReadData) -> tuple[ReadData, Tensor | None]:
        """How the sums read their left operand; and, if they multiply by lane, the stage with a few steps of it."""
        read = self.data(config, shape, element)
        if read is not element or config.get("step", 1) == 1:
            return read, None
        patch = compute(shape, element, name="product.patch", in_bounds=True)
        return lambda *at: patch[at], patch

    @property
    def _packs_rows(self) -> bool:
        """An instruction that covers several rows loads them together, so they must be packed."""
        return self.kernel.rows > 1

    @property
    def _data_encoding(self) -> Encoding:
        return self.data_encoding or Encoding(self.kernel.factors[0])

    @property
    def _weight_encoding(self) -> Encoding:
        return self.weight_encoding or Encoding(self.dtype)

    def _packed_width(self, config: Config) -> int:
        """Where weights are used once, each vector has a run of its own: several streams come faster than one."""
        return self.lanes if config["prefetch"] == "streams" else self.panel(config)

    def _packed(self, c: Contraction, config: Config, name: str) -> tuple[Tensor, panels.ReadWeight]:
        def weight(group: Index, at: Sequence[Index], column: Index) -> Expr:
            return self._weight_encoding.encode(c.right.element(group, column, at))

        sizes = (c.groups, c.depth_shape, self.columns, self._packed_width(config))
        if self.kernel.instruction is not None:
            return panels.pack_operands(name, *sizes, weight, self.kernel.instruction)
        packed = panels.pack_panels(name, *sizes, weight)
        return packed, functools.partial(panels.panel_element, packed)

    def _excess(self, c: Contraction, name: str) -> Tensor:
        """What the offset of the data adds to the sums of each group and column."""
        over = [reduction.reduce_axis(size, "k") for size in c.depth_shape]

        def element(group: Index, column: Index) -> Expr:
            weight = c.right.element(group, column, over).astype(self.dtype)
            return reduction.sum(weight * self._data_encoding.offset, over=over)

        return compute([c.groups, self.columns], element, name=name, in_bounds=True)

    def _read_in_place(self, c: Contraction, row: Index, group: Index, *at: Index) -> Expr:
        return c.left.element(group, row, at)

    def _decoded(self, stage: Tensor, *at: Index) -> Expr:
        return self._data_encoding.decode(stage[at], self.kernel.factors[0])

    def _encoded(self, value: Expr, channel: Index) -> Expr:
        """Zeros fill the last step, if the channels do not."""
        if self.kernel.depth > 1:
            value = expr.where(channel < self.run, value, 0)
        return self._data_encoding.encode(value)

    def _gathered_rows(self, c: Contraction, shape: Sequence[Size], name: str) -> Tensor:
        """Rows past the last repeat it, and their sums are dropped."""

        def element(row: Index, group: Index, *at: Index) -> Expr:
            row = minimum(row, as_index(self.rows) - 1) if self._packs_rows else row
            return self._encoded(c.left.element(group, row, at), at[-1])

        return compute(shape, element, name=name, in_bounds=True)

    def _converted_image(self, c: Contraction, name: str) -> tuple[Tensor, ReadData]:
        """Convert each pixel once, however many windows hold it. The axes are (*pixel, group, channel)."""
        assert c.windows is not None
        windows = c.windows

        def element(*at: Index) -> Expr:
            *pixel, group, channel = at
            return self._encoded(windows.element(group, pixel, channel), channel)

        shape = [*windows.pixels, c.groups, round_up(self.run, self.kernel.depth)]
        image = compute(shape, element, name=name, in_bounds=True)
        return image, lambda row, group, *at: self._decoded(image, *windows.pixel(row, at[:-1]), group, at[-1])

    # The schedule

    def schedule(self, s: Schedule, config: Config, sums: Stages, *, stages_rows: bool = False) -> None:
        """Schedule what `sums` returned, and an output whose last axis is the columns."""
        tile_rows = typical(round_up(config["rows"], self.kernel.rows))
        *rows, column = s.loops(s.output)
        groups: list[Loop] = []
        if self.batch_axes:
            groups, rows = rows[: self.batch_axes], rows[self.batch_axes :]
        elif self.groups != 1:
            *groups, column = s.split(column, [None, typical(self.columns)])
        row_block, tile, row = s.split(s.fuse(*rows), [None, config["row_tiles"], tile_rows])
        column_block, panel, vector, lane = s.split(column, [None, config["panels"], config["vectors"], self.lanes])
        blocks = [*groups, row_block, column_block] if self.batch_axes else [row_block, *groups, column_block]
        s.reorder(*blocks, panel, tile, row, vector, lane)
        task = s.fuse(*blocks)
        s.parallel(task)
        is_unrolled = not config["slice"] and self._unrolls_epilogue()
        if is_unrolled:
            unroll_and_vectorize(s, row, vector, lane)
        elif _rounds_to_16_bits(s.output):  # Each rounding waits for the last, so several vectors must be in flight.
            s.vectorize(s.fuse(vector, lane))
        else:
            unroll_and_vectorize(s, vector, lane)

        registers: BlockRef = sums.result
        next_weights = task if config["panels"] == 1 else panel
        if config["slice"]:
            registers, next_weights, tile = self._slice_depth(s, config, sums.result, panel, tile_rows)
        elif not is_unrolled:
            self._spill_sums(s, sums.result, tile)
        step = self.sum_in_registers(s, config, registers, tile, sums.patch)

        widening = config.get("widen") if is_packed(s, sums.packed) else None
        if widening == "panel":
            self._widen_weights(s, registers, sums.packed, next_weights if config["slice"] else panel)
        elif widening == "whole":
            self._widen_weights(s, registers, sums.packed, None)
        if has_block(s, sums.rows) and (stages_rows or self._packs_rows or self.spans_columns(config)):
            self._schedule_rows(s, sums.rows, task, tile_rows)
        if has_block(s, sums.converted) and isinstance(self.run, int) and self.run < FEW_CHANNELS:
            *pixels, _, channel = s.loops(sums.converted)
            s.parallel(s.fuse(*pixels[:-1]))
            s.unroll(channel)
        if self.batch_axes is not None and has_block(s, sums.packed):
            self._schedule_packing(s, sums.packed, panel)

        if config["prefetch"] == "result":
            s.prefetch(s.output.tensors[0], task, spread=step, level=2)
        elif config["prefetch"] == "weights" and is_packed(s, sums.packed) and widening != "whole":
            s.prefetch(sums.packed, next_weights, spread=step, level=2)
        for tensor in self._streamed(s, config) if config["prefetch_rows"] else ():
            if any(block.reads(tensor) for block in blocks_in([task])):
                s.prefetch(tensor, task, spread=step, level=2)
        if config["prefetch"] == "weights":
            _prefetch_result(s, task, tile)

    def sum_in_registers(self, s: Schedule, config: Config, sums: BlockRef, tile: Loop, patch: Tensor | None) -> Loop:
        """Have the micro-kernel compute a (row, group, column) block at `tile`. Returns the loop over its steps."""
        instruction = self.kernel.instruction
        if instruction is None:
            return self.schedule_steps(s, config, panels.register_tile(s, sums, tile, self.lanes), patch)
        row, group, column, *depth, k = s.compute_at(sums, tile)
        column, *own = s.split(column, [None, instruction.loops[-1]])
        if len(instruction.loops) == 3:
            row, own_row = s.split(row, [None, self.kernel.rows])
            own.insert(0, own_row)
        s.reorder(group, *depth, row, column, k, *own)
        s.unroll(row)
        s.unroll(column)
        s.tensorize(k, instruction)
        if instruction.loops[-1] < self.lanes:  # Each vector of sums is a small block of rows by columns.
            axes = range(len(s.block(sums).axes))
            s.transform_layout(sums, [*axes, (0, self.kernel.rows), (2, instruction.loops[-1])])
        return self.schedule_depth(s, config, depth)

    def schedule_steps(self, s: Schedule, config: Config, depth: list[Loop], patch: Tensor | None) -> Loop:
        """Finish the reduction of a tile that is summed by multiply-adds, given the stage that `by_lane` returned."""
        if not has_block(s, patch):
            return self.schedule_depth(s, config, depth)
        assert patch is not None
        steps, lane = s.split(depth[-1], [None, config["step"]])
        s.unroll(lane)
        unroll_and_vectorize(s, *s.compute_at(patch, steps))
        return steps

    def schedule_depth(self, s: Schedule, config: Config, depth: list[Loop]) -> Loop:
        """Finish the loops of a register tile's reduction. Returns the innermost that remains a loop."""
        if len(depth) > 1 and isinstance(depth[-1].extent, int) and depth[-1].extent < SHORT_RUN:
            s.unroll(depth[-1])
            return depth[-2]
        return depth[-1]

    def _unrolls_epilogue(self) -> bool:
        """Whether the epilogue reads the registers, which takes a copy of its code for each row.

        That would be long to compile for the epilogues of quantised products, and for each variant of an open size.
        """
        return self.kernel.instruction is None and (isinstance(self.rows, int) or typical(self.depth) < _LONG_DEPTH)

    def _spill_sums(self, s: Schedule, sums: Tensor, tile: Loop) -> None:
        """Copy a tile's registers to memory, from which a loop over its rows can read them."""
        row, _, column = s.loops(s.cache_read(s.output, sums, at=tile))[-3:]
        # The sums are computed for all that these loops span, so the splits round a lone row or column up to a step's.
        unroll_and_vectorize(s, *s.split(row, [None, self.kernel.rows]), *s.split(column, [None, self.lanes]))

    def _slice_depth(
        self, s: Schedule, config: Config, sums: Tensor, panel: Loop, tile_rows: int
    ) -> tuple[BlockRef, Loop, Loop]:
        """Sum a panel a slice at a time. Returns the block for one slice, and the loops over slices and row tiles."""
        depth = s.compute_at(sums, panel)[3:]
        *taps, run = depth[:-1] if self.kernel.instruction else depth
        partial = s.rfactor(s.fuse(*taps, s.split(run, [None, config["slice"]])[0]))
        row, group, column, slices = s.loops(sums)[-4:]
        tile, row = s.split(row, [None, tile_rows])
        vector, lane = s.split(column, [None, self.lanes])
        s.reorder(group, slices, tile, row, vector, lane)
        unroll_and_vectorize(s, row, vector, lane)
        return partial, slices, tile

    def _schedule_packing(self, s: Schedule, packed: Tensor, panel: Loop) -> None:
        """Have each task pack its own panels."""
        loops = s.compute_at(packed, panel)
        if self.kernel.instruction is None:
            vectorize_copy(s, s.block(packed), loops, self.lanes)
        else:
            unroll_and_vectorize(s, *loops[-2:])

    def _widen_weights(self, s: Schedule, sums: BlockRef, packed: Tensor, at: Loop | None) -> None:
        """Widen the weights into a copy: a panel or a slice in each iteration of `at`, or else all of them first."""
        loops = s.loops(s.cache_read(sums, packed, "arena", at, dtype=self.kernel.factors[1]))
        if at is None and parallel_knob(loops).default:
            s.parallel(s.fuse(*loops[:3]))
        if self.kernel.instruction is None:
            unroll_and_vectorize(s, *s.split(loops[-1], [None, self.lanes]))
        else:
            unroll_and_vectorize(s, loops[-3], s.fuse(*loops[-2:]))

    def _schedule_rows(self, s: Schedule, rows: Tensor, task: Loop, tile_rows: int) -> None:
        """Have each task convert its own rows. If they are packed, a tile's operands for one step lie together."""
        row, *middle, channel = s.compute_at(rows, task)
        if not self._packs_rows:
            vectorize_by(s, channel, lanes_for(self.run, rows.dtype, self.target))
            return
        assert self.kernel.instruction is not None
        together = tile_rows if panels.is_depth_innermost(self.kernel.instruction) else self.kernel.rows
        tile, row = s.split(row, [None, together])
        step, k = s.split(channel, [None, self.kernel.depth])
        s.reorder(tile, *middle, step, row, k)
        unroll_and_vectorize(s, row, k)
        within = panels.in_operand_order(self.kernel.instruction, (0, together), (rows.ndim - 1, self.kernel.depth))
        s.transform_layout(rows, [*range(rows.ndim), *within])

    def _streamed(self, s: Schedule, config: Config) -> list[Tensor]:
        """The inputs that are too large for the L2 cache, and of which a task reads whole rows."""
        widths = [self.depth] if self.depth == self.run else []
        if self.spans_columns(config):
            widths.append(self.columns)
        least = self.target.threads * self.target.cache_bytes[1] * 3 // 4
        return [
            x
            for x in s.tree.inputs
            if self.groups == 1 and x.ndim > 1 and volume(x.shape[:-1]) == self.rows and x.shape[-1] in widths
            if self._planned_rows * typical(x.shape[-1]) * x.dtype.bytes > least
        ]


def _rounds_to_16_bits(block: Block) -> bool:
    """Whether a block does arithmetic in float16 or bfloat16."""
    return any(
        node.op not in ("load", "cast") and node.dtype.widened is not node.dtype for node in expr.walk(block.values)
    )


def _prefetch_result(s: Schedule, task: Loop, spread: Loop) -> None:
    """Fetch the next task's tile of the result and of any residual. Hardware cannot foresee it: it spans many rows."""
    result = s.output.tensors[0]
    for tensor in (result, *(x for x in s.output.inputs if x in s.tree.inputs and x.shape == result.shape)):
        s.prefetch(tensor, task, spread=spread, level=2)
