"""The schedules for packed block-quantised weights.

    round the data, a few rows to a task
    for each task, in parallel:                  a block of rows, by one panel of each stream
        for each step of 32 terms:               the codes of a later step are prefetched
            for each few vectors of columns:
                unpack their codes and scales into registers
                for each row:
                    dots = levels * codes        the micro-kernel's, in integers
                    sums += dots * both scales
        output = epilogue(sums)

Here the weights stay in registers and the sums pass through the L1 cache, which is the reverse of the driver in
`templates/product.py`. The sums must leave the integers after each step anyway, and this way a step is unpacked once
for all the rows, of which there may be any number. For a single row the sums stay in registers too.
"""

import math

from tilewright.backends.cpu.blocks.micro_kernels import block_kernels_for
from tilewright.backends.cpu.blocks.panels import PANEL, STEP, STREAMS, WORD, Layout, Panels
from tilewright.backends.cpu.blocks.product import BlockProduct
from tilewright.backends.cpu.templates.rows import fold_lanes
from tilewright.backends.cpu.templates.tiles import TASKS_PER_THREAD, has_many_threads
from tilewright.backends.nests import unroll_and_vectorize
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Template, Variant, Workload
from tilewright.ir.dtype import DType
from tilewright.ir.index import Index, as_index, volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor, stages
from tilewright.ir.tree import Loop
from tilewright.schedule import Schedule
from tilewright.target.micro_kernel import MicroKernel

_FEW_ROWS = 4
_ROUNDED_TOGETHER = 16
"""The scales of so many rows fill a cache line, so threads that round them share no line."""
_STEPS_ROUNDED_TOGETHER = 4
_OPEN_ROWS = 128
"""The least number of rows to plan for when it is open."""


class BlockDense(Template, op="block_dense", target="cpu", name="panels"):
    """Each step of the weights is unpacked into registers once, and a block of rows runs past it."""

    packs_weights = False

    def stages_input(self, work: Workload) -> bool:
        return True

    def knobs(self, work: Workload) -> Knobs:
        rows = _rows(work).hi
        defaults = (_for_one_row if rows <= 1 else _for_few_rows if rows <= _FEW_ROWS else _for_many_rows)(work)
        return {
            "instruction": Choice(*_micro_kernels(work), default=defaults["instruction"]),
            "rows": Choice(1, 4, 16, 32, 64, 128, default=defaults["rows"]),
            "rows_unrolled": Choice(1, 2, 4, default=defaults["rows_unrolled"]),
            "vectors": Choice(1, 2, default=defaults["vectors"]),
            "prefetch_bytes": Choice(0, 512, 1024, 2048, 4096, default=defaults["prefetch_bytes"]),
        }

    def variants(self, work: Workload, config: Config) -> list[Variant]:
        rows = _rows(work)
        if not rows.terms:
            return []
        return [Variant(rows, 1, _for_one_row(work)), Variant(rows, _FEW_ROWS, _for_few_rows(work))]

    def compute(self, work: Workload, config: Config) -> Stages:
        given = work.call.definition.arguments(work.inputs)
        weights = Panels(given["packed"], given["layout"])
        product = BlockProduct(given["x"], weights, given["row_multiple"], given["depth_axes"])
        return product.stages(given["columns"], given["gate"], given["operands"])

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        _BlockSchedule(s, work, config).apply()


def _rows(work: Workload) -> Index:
    return as_index(volume(work.inputs[0].shape[: -work.attrs["depth_axes"]]))


def _layout(work: Workload) -> Layout:
    return Layout._make(work.attrs["layout"])


def _micro_kernels(work: Workload) -> dict[str, MicroKernel]:
    layout = _layout(work)
    kernels = block_kernels_for(work.target, layout.value_bits, layout.group)
    return {name: kernel for name, kernel in kernels.items() if layout.dtype in kernel.weights}


def _for_one_row(work: Workload) -> Config:
    """One row is bound by memory, so an instruction for several rows would only add work."""
    kernel = min(_micro_kernels(work).values(), key=lambda kernel: kernel.rows)
    return {"instruction": kernel.name, "rows": 1, "rows_unrolled": 1, "vectors": 1, "prefetch_bytes": 1024}


def _for_few_rows(work: Workload) -> Config:
    """A few rows are still bound by memory, and take so little time that the weights must be asked for earlier."""
    return {**_for_many_rows(work), "rows": _FEW_ROWS, "rows_unrolled": 1, "prefetch_bytes": 2048}


def _for_many_rows(work: Workload) -> Config:
    """A step of one vector takes eight registers, and the sums of a block of rows must stay in the L1 cache.

    Each row's sums are a chain of dependent instructions, so two rows are taken at once.
    """
    kernel = next(iter(_micro_kernels(work).values()))
    return {
        "instruction": kernel.name,
        "rows": _rows_in_a_task(work),
        "rows_unrolled": 2 // kernel.rows or 1,
        "vectors": 2 if work.target.vector_registers >= 32 else 1,
        "prefetch_bytes": 1024,
    }


def _rows_in_a_task(work: Workload) -> int:
    """Each task unpacks its weights anew, so it takes fewer rows only if many threads would be short of tasks."""
    if not has_many_threads(work.target):
        return 64
    rows = _rows(work)
    planned = max(typical(rows, 1), _OPEN_ROWS) if rows.terms else rows.const
    blocks = TASKS_PER_THREAD * work.target.threads / _layout(work).panels
    return next((each for each in (64, 32) if math.ceil(planned / each) >= blocks), 16)


class _BlockSchedule:
    """Applies one config to the kernel of a `block_dense`."""

    def __init__(self, s: Schedule, work: Workload, config: Config) -> None:
        self.s = s
        self.work = work
        self.config = config
        self.stages = work.stages
        self.layout = _layout(work)
        self.kernel = _micro_kernels(work)[config["instruction"]]
        assert self.kernel.instruction is not None
        self.instruction = self.kernel.instruction
        self.lanes = self.instruction.loops[-1]
        self.block_rows = max(config["rows"], self.kernel.rows)
        self.is_single_row = config["rows"] == 1

    def apply(self) -> None:
        self._inline_all_but_products()
        task = self._tile_output()
        step, columns, rows = self._tile_sums(task)
        self._schedule_dots(rows)
        self._unpack_weights(columns)
        self._round_data()
        if self.config["prefetch_bytes"]:
            distance = -(-self.config["prefetch_bytes"] // (self.layout.bits * PANEL * WORD))
            for packed in self.work.call.definition.arguments(self.work.inputs)["packed"]:
                self.s.prefetch(packed, step, distance)

    def _inline_all_but_products(self) -> None:
        """The gate joins the epilogue. Whatever makes the data is computed as it is rounded, and is never stored."""
        s = self.s
        gate = stages([self.stages.result], [self.stages.sums, *self.work.inputs])
        staged = stages([self.work.inputs[0]], s.tree.inputs)
        for block in reversed(s.blocks):
            if block is not s.output and block.tensors[0].source in (*gate, *staged):
                s.compute_inline(block)

    def _tile_output(self) -> Loop:
        """Cut the output into tasks, and return the loop over those."""
        s = self.s
        *rows, column = s.loops(s.output)
        row_block, row = s.split(s.fuse(*rows), [None, self.block_rows])
        stream, panel, vector, lane = s.split(column, [None, self.layout.panels, PANEL // self.lanes, self.lanes])
        blocks = [row_block, stream, panel] if self._shares_streams() else [row_block, panel]
        s.reorder(*blocks, *(loop for loop in (row, stream, vector, lane) if loop not in blocks))
        task = s.fuse(*blocks)
        s.parallel(task)
        s.vectorize(s.fuse(vector, lane))
        return task

    def _shares_streams(self) -> bool:
        """Whether each stream of a single row gets tasks of its own, for threads that would otherwise have none."""
        target = self.work.target
        return self.is_single_row and has_many_threads(target) and STREAMS * self.layout.panels <= target.threads

    def _tile_sums(self, task: Loop) -> tuple[Loop, Loop, Loop]:
        """Returns the loops over the steps, over the columns that are in registers together, and over the rows."""
        s = self.s
        row, stream, panel, column, step, part = s.compute_at(self.stages.sums, task)
        rows, row = s.split(row, [None, self.kernel.rows * self.config["rows_unrolled"]])
        vectors = self.config["vectors"]
        in_panel = min(vectors, PANEL // self.lanes)
        streams, stream = s.split(stream, [None, min(vectors // in_panel, STREAMS)])
        columns, vector, lane = s.split(column, [None, in_panel, self.lanes])
        s.reorder(panel, step, streams, columns, rows, part, row, stream, vector, lane)
        unroll_and_vectorize(s, part, row, stream, vector, lane)
        if self.is_single_row:
            s.unroll(streams)
            s.unroll(columns)
        return step, columns, rows

    def _schedule_dots(self, rows: Loop) -> None:
        s = self.s
        group, row, stream, panel, column, k = s.compute_at(self.stages.dots, rows)
        run, k = s.split(k, [None, self.kernel.depth])
        vector, *own = s.split(column, [None, self.lanes])
        if len(self.instruction.loops) == 3:
            row, own_row = s.split(row, [None, self.kernel.rows])
            own.insert(0, own_row)
        outer = (panel, run, group, row, stream, vector)
        s.reorder(*outer, k, *own)
        for loop in outer:
            s.unroll(loop)
        s.tensorize(k, self.instruction)

    def _unpack_weights(self, columns: Loop) -> None:
        s = self.s
        weights = self.stages.weights
        *outer, column, byte = s.compute_at(weights.result, columns)
        vector, lane = s.split(column, [None, self.lanes])
        unroll_and_vectorize(s, *outer, vector, s.fuse(lane, byte))
        for table in filter(None, (weights.scales, weights.zero_points, weights.minima)):
            *outer, column = s.compute_at(table, columns)
            unroll_and_vectorize(s, *outer, *s.split(column, [None, self.lanes]))

    def _round_data(self) -> None:
        data = self.stages.data
        self._share_rows(data.result)
        self.s.vectorize(self.s.loops(data.result)[-1])
        for stage in filter(None, (data.steps, data.offsets, data.totals)):
            (folded,) = (block for block in self.s.tree.producers(self.s.block(stage)) if block.reducer is not None)
            self.s.compute_at(folded, self._share_rows(stage))
            lanes = min(self.work.target.lanes(DType.INT32), STEP // 2)
            fold_lanes(self.s, folded, lanes, 1)

    def _share_rows(self, stage: Tensor) -> Loop:
        """Give each task a few rows of a stage of the rounding. Returns the loop over those rows."""
        s = self.s
        step, row, *_ = s.loops(stage)
        if self.is_single_row:
            s.reorder(row, step)
            return step
        task, row = s.split(row, [None, _ROUNDED_TOGETHER])
        s.reorder(task, step, row)
        if has_many_threads(self.work.target) and self.block_rows >= _ROUNDED_TOGETHER:
            task = s.fuse(task, s.split(step, [None, _STEPS_ROUNDED_TOGETHER])[0])
        s.parallel(task)
        return row


class BlockRows(Template, op="block_rows", target="cpu", name="panels"):
    """Each word of a row is unpacked as one short vector."""

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        *rows, _, word, byte = s.loops(s.output)
        unroll_and_vectorize(s, word, byte)
        if volume(loop.extent for loop in rows) != 1:
            s.parallel(s.fuse(*rows))
