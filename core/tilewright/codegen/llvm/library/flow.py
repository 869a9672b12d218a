"""An export's `run` for a Plan with branches or loops: what `runtime/flow.py` does, as native code.

Each named tensor has a record in the run's frame: a tensor of the C interface, then the block of memory that it shares
with other records, and the address of the number of those. A caller's input has neither.
"""

import collections
import functools
import itertools
from collections.abc import Iterable, Sequence

from tilewright.codegen.llvm.builder import Module, Value, i64
from tilewright.codegen.llvm.library.run import BYTES, DATA, INPUTS, NULL, PARAMETERS, RANK, SHAPE, Run
from tilewright.codegen.llvm.library.support import Messages
from tilewright.ir.index import as_index
from tilewright.ir.tensor import Shape
from tilewright.runtime.plan import DISPUTED_STOP, SIZE_INPUT, Block, Branch, Loop, Plan, TensorInfo

_MOST_AXES = 32
"""Well over a file's 16, for the tensors that converters make."""
_BLOCK, _USERS, _WORDS = range(SHAPE + _MOST_AXES, SHAPE + _MOST_AXES + 3)
_FRAME, _NO = Value("ptr", "%frame"), Value("i1", "0")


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
        self._clear(frame := code.alloca(f"[{records * _WORDS} x i64]", 8), records)
        result = code.here("i32", 0, f"call i32 @flow({PARAMETERS}, ptr %arena, {frame})")
        with code.loop(i64(0), i64(records), may_be_empty=False) as number:
            self._release(code.offset(frame, f"[{_WORDS} x i64]", number))
        code.line(f"ret {result}")
        code.finish(f"i32 @steps({PARAMETERS}, ptr %arena)")

    def emit_release(self) -> None:
        code, record = self.code, Value("ptr", "%record")
        block, users = (self.load("ptr", self._at(record, word)) for word in (_BLOCK, _USERS))

        def drop() -> None:
            self._count(users, -1)
            is_last = code.binary("icmp eq", self.load("i64", users), i64(0))
            code.branch(is_last, lambda: code.line(code.call_text("void", "free", block)))

        code.branch(code.binary("icmp ne", users, NULL), drop)
        self._clear(record, 1)
        code.line("ret void")
        code.finish(f"internal void @release({record})")

    def emit_main(self) -> None:
        code, signature, main = self.code, self.signature, self.plan.main
        assert main is not None
        self.read_inputs(code.alloca(f"[{len(signature.inputs)} x i64]", 8))
        for number, info in enumerate(main.inputs):
            self._copy(self._record(info.name), self.field(INPUTS, number, DATA), i64(8 * (SHAPE + len(info.shape))))
            self._note_sizes(info)
        results = self._block(main)
        for number, (dim, _) in enumerate(signature.counted):
            self.read_count(number, self._dims[dim])
        for number, (info, result) in enumerate(zip(signature.outputs, results, strict=True)):
            self._copy(self.find_room(number, info), self.load("ptr", result), self.bytes(info, "NO_MEMORY"))
        code.line("ret i32 0")
        code.finish(f"internal i32 @flow({PARAMETERS}, ptr %arena, {_FRAME})")

    def _at(self, record: Value, word: int) -> Value:
        return self.code.offset(record, "i64", i64(word))

    def _record(self, key: object) -> Value:
        return self._at(_FRAME, self.records[key] * _WORDS)

    def _copy(self, to: Value, source: Value, size: Value) -> None:
        self.code.line(self.code.call_text("void", "llvm.memmove.p0.p0.i64", to, source, size, _NO))

    def _clear(self, records: Value, count: int) -> None:
        size = i64(8 * _WORDS * count)
        self.code.line(self.code.call_text("void", "llvm.memset.p0.i64", records, Value("i8", "0"), size, _NO))

    def _count(self, users: Value, change: int) -> None:
        self.code.pack([self.code.binary("add", self.load("i64", users), i64(change))], users)

    def _release(self, record: Value) -> None:
        self.code.line(f"call void @release({record})")

    def _own(self, record: Value, block: Value, users: Value) -> None:
        self.code.pack([block, users], self._at(record, _BLOCK))
        self.code.pack([i64(1)], users)

    def _note_sizes(self, info: TensorInfo) -> None:
        for axis, dim in info.open_axes:
            self.code.pack([self.load("i64", self._at(self._record(info.name), SHAPE + axis))], self._dims[dim])

    def _bind(self, infos: Sequence[TensorInfo], sources: Iterable[Value]) -> None:
        """All are read before any is written, since a turn may swap two."""
        code, held = self.code, []
        for source in sources:
            held.append(code.alloca(f"[{_WORDS} x i64]", 8))
            self._copy(held[-1], source, i64(8 * _WORDS))
            users = self.load("ptr", self._at(source, _USERS))
            code.branch(code.binary("icmp ne", users, NULL), functools.partial(self._count, users, 1))
        for info, source in zip(infos, held, strict=True):
            self._move(info, source)

    def _move(self, info: TensorInfo, source: Value) -> None:
        self._release(self._record(info.name))
        self._copy(self._record(info.name), source, i64(8 * _WORDS))
        self._note_sizes(info)

    def _read(self, record: Value, scalar: str) -> Value:
        return self.load(scalar, self.load("ptr", record))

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
        inputs, outputs, counts = (code.alloca(f"[{length} x i64]", 8) for length in lengths)
        for n, info in enumerate(signature.inputs):
            if info.name.startswith(SIZE_INPUT):
                size = self.load("i64", self._dims[info.open_axes[0][1]])
                code.pack([NULL, i64(0), i64(2), size, i64(0)], self._at(inputs, n * _WORDS))
            else:
                self._copy(self._at(inputs, n * _WORDS), self._record(info.name), i64(8 * _WORDS))
        self._clear(outputs, len(signature.outputs))
        model, arena = Value("ptr", "%model"), Value("ptr", "%arena")
        status = self.call("i32", f"part{number}.steps", model, inputs, outputs, counts, arena)
        for n, info in enumerate(signature.outputs):
            made = self._at(outputs, n * _WORDS)
            data, size = self.load("ptr", made), self.load("i64", self._at(made, BYTES))
            users = code.offset(data, "i8", code.binary("and", code.binary("add", size, i64(7)), i64(-8)))
            code.branch(code.binary("icmp ne", data, NULL), functools.partial(self._own, made, data, users))
            self._move(info, made)
        self.pass_on(status)
        for n, (dim, _) in enumerate(signature.counted):
            code.pack([self.load("i64", self._at(counts, n))], self._dims[dim])

    def _loop(self, loop: Loop) -> None:
        code, (number, *carried) = self.code, loop.body.inputs
        going, turn = code.alloca("i64", 8), self._dims[loop.turn.atom]
        code.pack([Value("i1", "1") if loop.condition is None else self._is_true(self._record(loop.condition))], going)
        count = i64(2**63 - 1) if loop.count is None else self._read(self._record(loop.count), "i64")
        self._bind(carried, map(self._record, loop.initial))
        for info in loop.stacks:
            self._release(self._record(info.name))
        with code.loop(i64(0), count, may_be_empty=True) as position:
            if loop.is_strict:
                self.fail_if("eq", self.load("i1", going), _NO, f"{loop.label}: {DISPUTED_STOP}")
            code.break_unless(self.load("i1", going))
            code.pack([position], turn)
            self._set_number(number, position)
            results = self._block(loop.body)
            if loop.may_stop:
                code.pack([self._is_true(results.pop(0))], going)
            for info, row in zip(loop.stacks, results[len(carried) :], strict=True):
                self._append(loop.label, info, row, position)
            self._bind(carried, results[: len(carried)])
        for info, shape in zip(loop.stacks, loop.empty_shapes, strict=True):
            is_empty = code.binary("icmp eq", self.load("i64", self._at(self._record(info.name), SHAPE)), i64(0))
            code.branch(is_empty, functools.partial(self._set_shape, self._record(info.name), shape))
            self._note_sizes(info)

    def _set_number(self, info: TensorInfo, position: Value) -> None:
        """In memory of its own, since the body may carry it into a later turn."""
        self._release(record := self._record(info.name))
        self.fail_if("eq", data := self.call("ptr", "tw_allocate", i64(8)), NULL, "NO_MEMORY")
        self.code.pack([position], data)
        self.code.pack([data, i64(8)], record)
        self._own(record, data, self._at(data, 1))

    def _set_shape(self, record: Value, shape: Shape) -> None:
        for dim in dict.fromkeys(dim for size in shape for dim in as_index(size).uses if dim not in self.code.known):
            self.code.remember(dim, self.load("i64", self._dims[dim]))
        self.code.pack([i64(len(shape)), *map(self.size, shape)], self._at(record, RANK))

    def _append(self, label: str, info: TensorInfo, row: Value, position: Value) -> None:
        """A stack is an arena that doubles, with the number of its users in its header."""
        code, stack, size = self.code, self._record(info.name), i64(info.dtype.bytes)
        shape = [self.load("i64", self._at(row, SHAPE + axis)) for axis in range(len(info.shape) - 1)]
        is_first = code.binary("icmp eq", position, i64(0))
        for axis, length in enumerate(shape, start=1):
            was = code.select(is_first, length, self.load("i64", self._at(stack, SHAPE + axis)))
            self.fail_if("ne", was, length, f"{label}: a scan output must keep one shape")
            size = code.binary("mul", size, length)
        total = code.binary("add", kept := self.load("i64", self._at(stack, BYTES)), size)
        room = code.binary("lshr", i64(-1), self.call("i64", "llvm.ctlz.i64", code.binary("or", total, i64(1)), _NO))
        self.fail_if("eq", data := self.call("ptr", "tw_grow", self._at(stack, _BLOCK), room, kept), NULL, "NO_MEMORY")
        self._own(stack, block := self.load("ptr", self._at(stack, _BLOCK)), self._at(block, 1))
        self._copy(code.offset(data, "i8", kept), self.load("ptr", row), size)
        code.pack([data, total, i64(len(info.shape)), code.binary("add", position, i64(1)), *shape], stack)
