"""An export's `NAME_run`. It puts the caller's tensors in a frame, calls the compiled Plan, and gives it memory.

The code is the same for every model. It reads what it needs to know of the inputs and the outputs from tables.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence

import numpy as np

from tilewright.backends.cpu.llvm.builder import FALSE, NULL, Module, Value, i32, i64
from tilewright.backends.cpu.llvm.library.calling import CFunction, StandalonePlan, misfit_message
from tilewright.backends.cpu.llvm.library.support import Messages, most_bytes
from tilewright.ir.index import as_index
from tilewright.runtime import abi
from tilewright.runtime.abi import BufferRecord, Context, RunOutcome
from tilewright.runtime.failures import Failures
from tilewright.runtime.plan import SIZE_LIMIT, TensorInfo, input_buffer
from tilewright.target import Target

_MODEL = Value("ptr", "%model")
_INPUTS = Value("ptr", "%inputs")
_OUTPUTS = Value("ptr", "%outputs")
_COUNTS = Value("ptr", "%counts")
_SEED = Value("i64", "%seed")
_RUN_NUMBER = Value("i64", "%run")
_ARGUMENTS = (_MODEL, _INPUTS, _OUTPUTS, _COUNTS)
_FRAME = Value("ptr", "%frame")
_ARENA = Value("ptr", "%arena")


class _ModelField(enum.IntEnum):
    WEIGHTS = 0
    THREADS = 1
    RUNS = 2
    """How many runs a model with random operators has started."""


class _TensorField(enum.IntEnum):
    """The slots of a tensor of the C interface."""

    DATA = 0
    BYTES = 1
    RANK = 2
    SHAPE = 3


class _Column(enum.IntEnum):
    """The slots of a row in the table of inputs or outputs."""

    RANK = 0
    ELEMENT_BYTES = 1
    WRONG_SHAPE = 2
    """This and the next two are the codes of failures."""
    TOO_FEW_BYTES = 3
    BAD_DATA = 4
    AXES = 5
    """For each axis, its slot in the frame; or, if its size is fixed, the complement of that size."""


def emit_run(standalone: StandalonePlan, name: str, messages: Messages, seed: int | None, target: Target) -> str:
    module = Module()
    _RunFunction(module, messages, standalone).emit_serve()
    _RunFunction(module, messages, standalone).emit_run(name)
    if standalone.plan.signature.is_random:
        _emit_next_run(CFunction(module, messages), name, seed, target)
    return str(module)


def _emit_next_run(function: CFunction, name: str, seed: int | None, target: Target) -> None:
    """Emit `NAME_run` for a model with random operators. It does in C what `RandomStream` does in Python."""
    code = function.code
    function.fail_if("eq", _MODEL, NULL, "BAD_ARGUMENT")
    slot = code.pack([i64(seed or 0)])
    if seed is None:
        length = i64(8) if most_bytes(target) > 2**32 else i32(8)
        no_entropy = i32(function.messages.add("the system gives no random seed; export the model with a seed"))
        function.fail_if("ne", code.call("i32", "getentropy", slot, length), i32(0), no_entropy)
    number = code.here("i64", 0, f"atomicrmw add {code.at(_MODEL, _ModelField.RUNS)}, i64 1 monotonic, align 8")
    arguments = _listed([*_ARGUMENTS, code.load("i64", slot), number])
    result = code.here("i32", 0, f"call i32 @{name}_run_seeded({arguments})")
    code.finish(f"i32 @{name}_run({_listed(_ARGUMENTS)})", result)


def _listed(values: Sequence[Value]) -> str:
    return ", ".join(map(str, values))


class _RunFunction(CFunction):
    def __init__(self, module: Module, messages: Messages, standalone: StandalonePlan) -> None:
        super().__init__(module, messages)
        self._standalone = standalone
        self._layout = standalone.layout
        self._signature = standalone.plan.signature
        self._most_axes = abi.tensor_rank(self._signature)

    def emit_run(self, name: str) -> None:
        """Each run has its own frame and memory, so that runs may overlap."""
        code = self.code
        signature = self._signature
        for pointer, is_used in ((_MODEL, True), (_INPUTS, signature.given_inputs), (_OUTPUTS, signature.outputs)):
            if is_used:
                self.fail_if("eq", pointer, NULL, "BAD_ARGUMENT")
        frame = self.new_frame(self._layout, code.slot(_MODEL, _ModelField.THREADS, "i64"))
        code.store(code.slot(_MODEL, _ModelField.WEIGHTS, "ptr"), code.at(frame, self._layout.weights))
        header = f"i32 @{name}_run({_listed(_ARGUMENTS)})"
        if signature.is_random:
            header = f"i32 @{name}_run_seeded({_listed([*_ARGUMENTS, _SEED, _RUN_NUMBER])})"
            seed_record = self._layout.records[input_buffer(len(signature.given_inputs))]
            code.store(code.pack([_SEED, _RUN_NUMBER]), code.at(frame, seed_record))
        arena = code.pack([NULL])
        result = code.here("i32", 0, f"call i32 @serve({_INPUTS}, {_OUTPUTS}, {frame}, {arena})")
        code.perform("tw_give", code.load("ptr", arena))

        first_own = self._layout.arena + len(BufferRecord)
        with code.loop(
            i64(0), i64((self._layout.first_size - first_own) // len(BufferRecord)), may_be_empty=True
        ) as number:
            code.perform("free", code.load("ptr", self._record(frame, first_own, number)))
        code.branch(code.binary("icmp ne", result, i32(0)), functools.partial(self._free_outputs, frame))
        if signature.counted:
            first = code.at(frame, self._layout.dims[signature.counted[0][0]])
            arguments = _COUNTS, first, i64(8 * len(signature.counted)), FALSE
            copy = functools.partial(code.perform, "llvm.memcpy.p0.p0.i64", *arguments)
            code.branch(code.binary("icmp ne", _COUNTS, NULL), copy)
        code.finish(header, result)

    def _free_outputs(self, frame: Value) -> None:
        """Free the outputs that this run allocated, which `_place_output` marks by a capacity."""
        code = self.code
        with code.loop(i64(0), i64(len(self._signature.outputs)), may_be_empty=True) as position:
            record = self._record(frame, self._layout.first_output, position)

            def free() -> None:
                tensor = self._tensor(_OUTPUTS, position)
                code.perform("free", code.load("ptr", tensor))
                code.store(NULL, tensor)

            code.branch(code.binary("icmp ne", self._field(record, BufferRecord.CAPACITY), i64(0)), free)

    def emit_serve(self) -> None:
        """Emit the part of a run that can fail. What it allocates stays in the frame, for `emit_run` to free."""
        code = self.code
        self._take_inputs()
        self.pass_on(code.call("i32", "tw_threads", self._field(_FRAME, Context.THREADS)))
        failure_codes = self._table([self._failure_codes()])
        with code.loop(i64(0), i64(2**63 - 1), may_be_empty=False):
            outcome = code.call("i64", abi.ENTRY, _FRAME)
            code.break_unless(code.binary("icmp ne", outcome, i64(RunOutcome.DONE)))

            def fail(outcome: Value = outcome) -> None:
                code.leave(self._code_at(code.offset(failure_codes, "i64", outcome), -1))

            code.branch(code.binary("icmp sgt", outcome, i64(0)), fail)
            self._give_memory()
        code.finish(f"internal i32 @serve({_INPUTS}, {_OUTPUTS}, {_FRAME}, {_ARENA})", i32(0))

    def _failure_codes(self) -> list[int]:
        failures = Failures(self._standalone.plan).all
        return [self.messages.named["NO_MEMORY"] if x.is_too_large else self.messages.add(x.text()) for x in failures]

    def _take_inputs(self) -> None:
        code = self.code
        rows = [
            self._row(
                "input", info, [~as_index(n).const if x is None else x for x, n in zip(slots, info.shape, strict=True)]
            )
            for info, slots in zip(self._signature.given_inputs, self._standalone.input_slots, strict=True)
        ]
        table = self._table(rows)
        with code.loop(i64(0), i64(len(rows)), may_be_empty=True) as position:
            row = self._row_at(table, position)
            tensor = self._tensor(_INPUTS, position)
            rank = self._field(row, _Column.RANK)
            wrong_shape = self._code_at(row, _Column.WRONG_SHAPE)
            self.fail_if("ne", self._field(tensor, _TensorField.RANK), rank, wrong_shape)
            size = code.pack([self._field(row, _Column.ELEMENT_BYTES)])
            with code.loop(i64(0), rank, may_be_empty=True) as axis:
                actual = self._field(code.offset(tensor, "i64", axis), _TensorField.SHAPE)
                slot = self._field(code.offset(row, "i64", axis), _Column.AXES)
                self.fail_if("uge", actual, i64(SIZE_LIMIT), wrong_shape)
                code.branch(
                    code.binary("icmp slt", slot, i64(0)),
                    lambda: self.fail_if("ne", actual, code.binary("xor", slot, i64(-1)), wrong_shape),
                    lambda: code.store(actual, code.offset(_FRAME, "i64", slot)),
                )
                code.store(self.product(code.load("i64", size), actual), size)
            needed = code.load("i64", size)
            self.fail_if("uge", needed, i64(SIZE_LIMIT), "NO_MEMORY")
            code.store(
                self._checked_data(tensor, row, needed), self._record(_FRAME, self._layout.first_input, position)
            )

    def _checked_data(self, tensor: Value, row: Value, needed: Value) -> Value:
        code = self.code
        data = code.load("ptr", tensor)
        self.fail_if("slt", self._field(tensor, _TensorField.BYTES), needed, self._code_at(row, _Column.TOO_FEW_BYTES))
        low_bits = code.binary("sub", self._field(row, _Column.ELEMENT_BYTES), i64(1))
        stray = code.binary("and", code.convert("ptrtoint", data, "i64"), low_bits)
        is_bad = code.binary("or", code.binary("icmp eq", data, NULL), code.binary("icmp ne", stray, i64(0)))
        self.fail_if("ne", code.select(is_bad, needed, i64(0)), i64(0), self._code_at(row, _Column.BAD_DATA))
        return data

    def _give_memory(self) -> None:
        code = self.code
        slot = self._field(_FRAME, Context.WANTED_RECORD)
        record = code.offset(_FRAME, "i64", slot)
        size = self._field(_FRAME, Context.WANTED_BYTES)
        kept = self._field(_FRAME, Context.KEPT_BYTES)
        arena_slot = i64(self._layout.arena)

        def grow_arena() -> None:
            data = code.call("ptr", "tw_reserve", _ARENA, size, kept)
            self.fail_if("eq", data, NULL, "NO_MEMORY")
            code.pack([data, size], record)

        def grow_buffer() -> None:
            data = code.call("ptr", "tw_allocate", size)
            self.fail_if("eq", data, NULL, "NO_MEMORY")
            old = code.load("ptr", record)
            code.perform("llvm.memcpy.p0.p0.i64", data, old, kept, FALSE)
            code.perform("free", old)
            code.pack([data, size], record)

        code.branch(
            code.binary("icmp ult", slot, arena_slot),
            lambda: self._place_output(slot, record, size),
            lambda: code.branch(code.binary("icmp eq", slot, arena_slot), grow_arena, grow_buffer),
        )

    def _place_output(self, slot: Value, record: Value, size: Value) -> None:
        """The shape is filled in first, so that a caller whose buffer is too small can see what it takes."""
        code = self.code
        outputs = zip(self._signature.outputs, self._standalone.output_slots, strict=True)
        table = self._table([self._row("output", info, slots) for info, slots in outputs])
        position = code.binary("udiv", code.binary("sub", slot, i64(self._layout.first_output)), i64(len(BufferRecord)))
        row = self._row_at(table, position)
        tensor = self._tensor(_OUTPUTS, position)
        self.fail_if("uge", size, i64(SIZE_LIMIT), "NO_MEMORY")
        rank = self._field(row, _Column.RANK)
        code.store(rank, code.at(tensor, _TensorField.RANK))
        with code.loop(i64(0), rank, may_be_empty=True) as axis:
            length = code.offset(_FRAME, "i64", self._field(code.offset(row, "i64", axis), _Column.AXES))
            code.store(code.load("i64", length), code.at(code.offset(tensor, "i64", axis), _TensorField.SHAPE))

        def allocate() -> None:
            data = code.call("ptr", "tw_allocate", size)
            self.fail_if("eq", data, NULL, "NO_MEMORY")
            code.pack([data, size], tensor)
            code.store(i64(1), code.at(record, BufferRecord.CAPACITY))

        code.branch(code.binary("icmp eq", code.load("ptr", tensor), NULL), allocate)
        code.store(self._checked_data(tensor, row, size), record)

    def _row(self, side: str, info: TensorInfo, axes: Sequence[int]) -> list[int]:
        what = f"{side} '{info.name}'"
        codes = [
            self.messages.add(misfit_message(info)) if side == "input" else 0,
            self.messages.add(f"{what} has too few bytes for {info.dtype}{list(info.shape)}"),
            self.messages.add(f"the data of {what} is null or misaligned"),
        ]
        return [len(axes), info.dtype.bytes, *codes, *axes, *[0] * (self._most_axes - len(axes))]

    def _table(self, rows: Sequence[Sequence[int]]) -> Value:
        return self.code.module.bytes_constant(np.array(rows, "<i8").tobytes(), 8)

    def _row_at(self, table: Value, position: Value) -> Value:
        return self.code.offset(table, f"[{_Column.AXES + self._most_axes} x i64]", position)

    def _tensor(self, tensors: Value, position: Value) -> Value:
        return self.code.offset(tensors, f"[{_TensorField.SHAPE + self._most_axes} x i64]", position)

    def _record(self, frame: Value, first: int, number: Value) -> Value:
        return self.code.offset(self.code.at(frame, first), f"[{len(BufferRecord)} x i64]", number)

    def _field(self, array: Value, slot: int) -> Value:
        return self.code.load("i64", self.code.at(array, slot))

    def _code_at(self, array: Value, slot: int) -> Value:
        return self.code.convert("trunc", self._field(array, slot), "i32")
