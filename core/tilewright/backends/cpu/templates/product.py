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
The driver's knobs are in `product_knobs.py`, its computes in `product_stages.py`, and its schedule here.
"""

from tilewright.backends.cpu.llvm.integer_idioms import packs_bytes
from tilewright.backends.cpu.templates import panels
from tilewright.backends.cpu.templates.copies import vectorize_copy
from tilewright.backends.cpu.templates.product_stages import ProductStages
from tilewright.backends.cpu.templates.tiles import lanes_for, parallel_knob, vectorize_by
from tilewright.backends.nests import has_block, is_packed, unroll_and_vectorize
from tilewright.backends.sizes import round_up
from tilewright.backends.workloads import FEW_CHANNELS
from tilewright.dispatch.knobs import Config
from tilewright.dispatch.stages import Stages
from tilewright.ir import expr
from tilewright.ir.index import volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Block, Loop, blocks_in
from tilewright.ops.quantisation import BYTES
from tilewright.schedule import Schedule
from tilewright.schedule.base import BlockRef

SHORT_RUN = 8
"""A reduction's innermost loop is unrolled if it is shorter than this."""
_LONG_DEPTH = 128
"""Beside a sum of so many terms, it costs nothing to pass the sums through memory on their way to the epilogue."""


class TiledProduct(ProductStages):
    """The whole driver, for one product: its knobs, its stages and their schedule."""

    def schedule(self, s: Schedule, config: Config, sums: Stages, *, stages_rows: bool = False) -> None:
        """Schedule what `sums` returned, and an output whose last axis is the columns."""
        tile_rows = typical(round_up(config["rows"], self.kernel.rows))
        is_unrolled = not config["slice"] and self._unrolls_epilogue()
        task, panel, tile = self._tile_output(s, config, tile_rows, is_unrolled)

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
            _convert_pixel_by_pixel(s, sums.converted)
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

    def _tile_output(self, s: Schedule, config: Config, tile_rows: int, is_unrolled: bool) -> tuple[Loop, Loop, Loop]:
        """Cut the output into register tiles. Returns the loops over the tasks, a task's panels and its row tiles."""
        *rows, column = s.loops(s.output)
        groups: list[Loop] = []
        if self.batch_axes:
            groups = rows[: self.batch_axes]
            rows = rows[self.batch_axes :]
        elif self.groups != 1:
            *groups, column = s.split(column, [None, typical(self.columns)])
        row_block, tile, row = s.split(s.fuse(*rows), [None, config["row_tiles"], tile_rows])
        column_block, panel, vector, lane = s.split(column, [None, config["panels"], config["vectors"], self.lanes])
        blocks = [*groups, row_block, column_block] if self.batch_axes else [row_block, *groups, column_block]
        s.reorder(*blocks, panel, tile, row, vector, lane)
        task = s.fuse(*blocks)
        s.parallel(task)
        if is_unrolled:
            unroll_and_vectorize(s, row, vector, lane)
        elif _rounds_to_16_bits(s.output):  # Each rounding waits for the last, so several vectors must be in flight.
            s.vectorize(s.fuse(vector, lane))
        elif self._packs_pairs(s.output, config):
            unroll_and_vectorize(s, *s.split(s.fuse(vector, lane), [None, 2 * self.lanes]))
        else:
            unroll_and_vectorize(s, vector, lane)
        return task, panel, tile

    def _packs_pairs(self, output: Block, config: Config) -> bool:
        """Whether the epilogue narrows two vectors to bytes at once. It needs whole pairs, as bytes have no masks."""
        has_whole_pairs = config["vectors"] % 2 == 0 and self.columns % (2 * self.lanes) == 0
        return has_whole_pairs and output.tensors[0].dtype in BYTES and packs_bytes(self.target)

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


def _convert_pixel_by_pixel(s: Schedule, image: Tensor) -> None:
    """Schedule the conversion of an image that has too few channels for a vector."""
    *pixels, _, channel = s.loops(image)
    s.parallel(s.fuse(*pixels[:-1]))
    s.unroll(channel)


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
