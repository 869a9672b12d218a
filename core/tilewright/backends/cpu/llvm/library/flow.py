"""An export's `run` for a Plan with branches or loops: what `runtime/flow.py` does, as native code.

Each named tensor has a record in the run's frame: a tensor of the C interface, then the block of memory that it shares
with other records, and the address of the number of those. A caller's input has neither.
"""

import collections
import functools
import itertools
from collections.abc import Iterable, Sequence

from tilewright.backends.cpu.llvm.builder import FALSE, NULL, TRUE, Module, Value, i32, i64
from tilewright.backends.cpu.llvm.library.run import BYTES, DATA, INPUTS, PARAMETERS, RANK, SHAPE, Run
from tilewright.backends.cpu.llvm.library.support import Messages
from tilewright.ir.index import as_index, given_dims
from tilewright.ir.tensor import Shape
from tilewright.runtime.plan import DISPUTED_STOP, SIZE_INPUT, Block, Branch, Loop, Plan, TensorInfo

_MOST_AXES = 32
"""Well over a file's 16, for the tensors that converters make."""
_BLOCK, _USERS, _WORDS = range(SHAPE + _MOST_AXES, SHAPE + _MOST_AXES + 3)
_FRAME = Value("ptr", "%frame")


def emit_flow(plan: Plan, name: str, messages: Messages) -> list[str]:
    """The code of part `n` must have `part<n>.` before its names."""
    module, parts = Module(), Module()
    for number, part in enumerate(plan.parts):
        Run(parts, part, messages, _WORDS).emit_steps(f"part{number}.")
    flow = _Flow(module, plan, messages)
    flow.emit_main()
    _Flow(module, plan, messages).emit_frame(len(flow.records))
    _Flow(module, plan, messages).emit_release()
    Run(module, plan, messages).emit_wrapper(name)
    return [str(module), str(parts)]


class _Flow(Run):
    def __init__(self, module: Module, plan: Plan, messages: Messages) -> None:
        super().__init__(module, plan, messages)
        self.records: dict[object, int] = collections.defaultdict(itertools.count().__next__)
        self._dims: dict[object, Value] = collections.defaultdict(lambda: self.code.alloca("i64", 8))

    def emit_frame(self, records: int) -> None:
        code = self.code
        self._clear(frame := code.slots(records * _WORDS), records)
        result = code.here("i32", 0, f"call i32 @flow({PARAMETERS}, ptr %arena, {frame})")
        with code.loop(i64(0), i64(records), may_be_empty=False) as number:
            self._release(code.offset(frame, f"[{_WORDS} x i64]", number))
        code.finish(f"i32 @steps({PARAMETERS}, ptr %arena)", result)

    def emit_release(self) -> None:
        code, record = self.code, Value("ptr", "%record")
        block, users = (code.load("ptr", code.at(record, word)) for word in (_BLOCK, _USERS))

        def drop() -> None:
            self._count(users, -1)
            is_last = code.binary("icmp eq", code.load("i64", users), i64(0))
            code.branch(is_last, lambda: code.perform("free", block))

        code.branch(code.binary("icmp ne", users, NULL), drop)
        self._clear(record, 1)
        code.finish(f"internal void @release({record})")

    def emit_main(self) -> None:
        code, signature, main = self.code, self.signature, self.plan.main
        assert main is not None
        self.read_inputs(code.slots(len(signature.inputs)))
        for number, info in enumerate(main.inputs):
            self._copy(self._record(info.name), self.field(INPUTS, number, DATA), i64(8 * (SHAPE + len(info.shape))))
            self._note_sizes(info)
        results = self._block(main)
        for number, (dim, _) in enumerate(signature.counted):
            self.read_count(number, self._dims[dim])
        for number, (info, result) in enumerate(zip(signature.outputs, results, strict=True)):
            self._copy(self.find_room(number, info), code.load("ptr", result), self.bytes(info, "NO_MEMORY"))
        code.finish(f"internal i32 @flow({PARAMETERS}, ptr %arena, {_FRAME})", i32(0))

    def _record(self, key: object) -> Value:
        return self.code.at(_FRAME, self.records[key] * _WORDS)

    def _copy(self, to: Value, source: Value, size: Value) -> None:
        self.code.perform("llvm.memmove.p0.p0.i64", to, source, size, FALSE)

    def _clear(self, records: Value, count: int) -> None:
        size = i64(8 * _WORDS * count)
        self.code.perform("llvm.memset.p0.i64", records, Value("i8", "0"), size, FALSE)

    def _count(self, users: Value, change: int) -> None:
        self.code.store(self.code.binary("add", self.code.load("i64", users), i64(change)), users)

    def _release(self, record: Value) -> None:
        self.code.line(f"call void @release({record})")

    def _own(self, record: Value, block: Value, users: Value) -> None:
        self.code.pack([block, users], self.code.at(record, _BLOCK))
        self.code.store(i64(1), users)

    def _note_sizes(self, info: TensorInfo) -> None:
        for axis, dim in info.open_axes:
            size = self.code.load("i64", self.code.at(self._record(info.name), SHAPE + axis))
            self.code.store(size, self._dims[dim])

    def _bind(self, infos: Sequence[TensorInfo], sources: Iterable[Value]) -> None:
        """All are read before any is written, since a turn may swap two."""
        code, held = self.code, []
        for source in sources:
            held.append(code.slots(_WORDS))
            self._copy(held[-1], source, i64(8 * _WORDS))
            users = code.load("ptr", code.at(source, _USERS))
            code.branch(code.binary("icmp ne", users, NULL), functools.partial(self._count, users, 1))
        for info, source in zip(infos, held, strict=True):
            self._move(info, source)

    def _move(self, info: TensorInfo, source: Value) -> None:
        self._release(self._record(info.name))
        self._copy(self._record(info.name), source, i64(8 * _WORDS))
        self._note_sizes(info)

    def _read(self, record: Value, scalar: str) -> Value:
        return self.code.load(scalar, self.code.load("ptr", record))

    def _is_true(self, record: Value) -> Value:
        return self.code.binary("icmp ne", self._read(record, "i8"), Value("i8", "0"))

    def _block(self, block: Block) -> list[Value]:
        for step in block.steps:
            if isinstance(step, int):
                self._part(step)
            elif isinstance(step, Branch):
                self._branch(step)
            else:
                self._loop(step)
        return [*map(self._record, block.outputs)]

    def _branch(self, step: Branch) -> None:
        self.code.branch(
            self._is_true(self._record(step.condition)),
            lambda: self._bind(step.outputs, self._block(step.then)),
            lambda: self._bind(step.outputs, self._block(step.otherwise)),
        )

    def _part(self, number: int) -> None:
        """It allocates its outputs, each with room to spare at its end for the number of users."""
        code, signature = self.code, self.plan.parts[number].signature
        lengths = len(signature.inputs) * _WORDS, len(signature.outputs) * _WORDS, len(signature.counted)
        inputs, outputs, counts = (code.slots(length) for length in lengths)
        for n, info in enumerate(signature.inputs):
            if info.name.startswith(SIZE_INPUT):
                size = code.load("i64", self._dims[info.open_axes[0][1]])
                code.pack([NULL, i64(0), i64(2), size, i64(0)], code.at(inputs, n * _WORDS))
            else:
                self._copy(code.at(inputs, n * _WORDS), self._record(info.name), i64(8 * _WORDS))
        self._clear(outputs, len(signature.outputs))
        model, arena = Value("ptr", "%model"), Value("ptr", "%arena")
        status = code.call("i32", f"part{number}.steps", model, inputs, outputs, counts, arena)
        for n, info in enumerate(signature.outputs):
            made = code.at(outputs, n * _WORDS)
            data, size = code.load("ptr", made), code.load("i64", code.at(made, BYTES))
            users = code.offset(data, "i8", code.binary("and", code.binary("add", size, i64(7)), i64(-8)))
            code.branch(code.binary("icmp ne", data, NULL), functools.partial(self._own, made, data, users))
            self._move(info, made)
        self.pass_on(status)
        for n, (dim, _) in enumerate(signature.counted):
            code.store(code.load("i64", code.at(counts, n)), self._dims[dim])

    def _loop(self, loop: Loop) -> None:
        code, (number, *carried) = self.code, loop.body.inputs
        going, turn = code.alloca("i64", 8), self._dims[loop.turn.atom]
        code.store(TRUE if loop.condition is None else self._is_true(self._record(loop.condition)), going)
        count = i64(2**63 - 1) if loop.count is None else self._read(self._record(loop.count), "i64")
        self._bind(carried, map(self._record, loop.initial))
        for info in loop.stacks:
            self._release(self._record(info.name))
        with code.loop(i64(0), count, may_be_empty=True) as position:
            if loop.is_strict:
                self.fail_if("eq", code.load("i1", going), FALSE, f"{loop.label}: {DISPUTED_STOP}")
            code.break_unless(code.load("i1", going))
            code.store(position, turn)
            self._set_number(number, position)
            results = self._block(loop.body)
            if loop.may_stop:
                code.store(self._is_true(results.pop(0)), going)
            for info, row in zip(loop.stacks, results[len(carried) :], strict=True):
                self._append(loop.label, info, row, position)
            self._bind(carried, results[: len(carried)])
        for info, shape in zip(loop.stacks, loop.empty_shapes, strict=True):
            is_empty = code.binary("icmp eq", code.load("i64", code.at(self._record(info.name), SHAPE)), i64(0))
            code.branch(is_empty, functools.partial(self._set_shape, self._record(info.name), shape))
            self._note_sizes(info)

    def _set_number(self, info: TensorInfo, position: Value) -> None:
        """In memory of its own, since the body may carry it into a later turn."""
        self._release(record := self._record(info.name))
        self.fail_if("eq", data := self.code.call("ptr", "tw_allocate", i64(8)), NULL, "NO_MEMORY")
        self.code.store(position, data)
        self.code.pack([data, i64(8)], record)
        self._own(record, data, self.code.at(data, 1))

    def _set_shape(self, record: Value, shape: Shape) -> None:
        dims = given_dims(used for size in shape for used in as_index(size).uses)
        for dim in sorted(dims - self.code.known.keys(), key=lambda dim: dim.name):
            self.code.remember(dim, self.code.load("i64", self._dims[dim]))
        self.code.pack([i64(len(shape)), *map(self.size, shape)], self.code.at(record, RANK))

    def _append(self, label: str, info: TensorInfo, row: Value, position: Value) -> None:
        """A stack is an arena that doubles, with the number of its users in its header."""
        code, stack, size = self.code, self._record(info.name), i64(info.dtype.bytes)
        shape = [code.load("i64", code.at(row, SHAPE + axis)) for axis in range(len(info.shape) - 1)]
        is_first = code.binary("icmp eq", position, i64(0))
        for axis, length in enumerate(shape, start=1):
            was = code.select(is_first, length, code.load("i64", code.at(stack, SHAPE + axis)))
            self.fail_if("ne", was, length, f"{label}: a scan output must keep one shape")
            size = code.binary("mul", size, length)
        kept = code.load("i64", code.at(stack, BYTES))
        total = code.binary("add", kept, size)
        room = code.binary("lshr", i64(-1), code.call("i64", "llvm.ctlz.i64", code.binary("or", total, i64(1)), FALSE))
        data = code.call("ptr", "tw_grow", code.at(stack, _BLOCK), room, kept)
        self.fail_if("eq", data, NULL, "NO_MEMORY")
        self._own(stack, block := code.load("ptr", code.at(stack, _BLOCK)), code.at(block, 1))
        self._copy(code.offset(data, "i8", kept), code.load("ptr", row), size)
        code.pack([data, total, i64(len(info.shape)), code.binary("add", position, i64(1)), *shape], stack)
