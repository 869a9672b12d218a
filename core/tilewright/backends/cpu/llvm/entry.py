"""Compiles a Plan to the function `tw_run`, whose contract is in `runtime/abi.py`.

The statements are cut into blocks. Each block is a short function, since LLVM's time grows faster than a function's
length. A block that finishes names the next one in the frame, and `tw_run` calls that. A block that needs memory
returns at once, and is run again from its start, so it changes nothing but named sizes before it asks.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import assert_never

from tilewright.backends.cpu.llvm.builder import FALSE, NULL, TRUE, Builder, Module, Value, i64, memory_type
from tilewright.backends.cpu.llvm.indices import Indices
from tilewright.backends.cpu.llvm.plan_support import CONTINUE, emit_dispatcher, emit_support
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import INT64_LIMIT, ZERO, Atom, Binary, Dim, Index, Named, ProductAtom, definitions
from tilewright.ir.tensor import Check
from tilewright.runtime import abi
from tilewright.runtime.abi import BufferRecord, Context, FrameLayout, RunOutcome
from tilewright.runtime.failures import TOO_LARGE, Failures
from tilewright.runtime.plan import (
    ARENA,
    SIZE_LIMIT,
    WEIGHTS,
    Append,
    Branch,
    Launch,
    Phase,
    Place,
    Plan,
    ReadSize,
    Reserve,
    RunPart,
    SetSizes,
    Statements,
    Swap,
    While,
)
from tilewright.target import Target
from tilewright.target.extensions import family

_BLOCK_LENGTH = 32
"""The most statements, launches and named sizes in a block."""
_FRAME = Value("ptr", "%frame")


def emit_plan(plan: Plan, target: Target, entry: str = abi.ENTRY, symbols: Mapping[str, str] | None = None) -> str:
    """Return a module that defines `entry`. `symbols` gives the kernels other names than those in the Plan.

    An export's weights are one block, and it cannot be profiled. Otherwise the weights' record points to a table with
    the address of each of the Plan's `weight_offsets`.
    """
    emitter = _PlanEmitter(plan, target.is_export, symbols or {})
    emitter.emit()
    module = emitter.module
    module.functions.append(emit_dispatcher(entry, emitter.layout.arena, emitter.layout.first_size))
    module.functions += emit_support(emitter.called, is_32_bit=family(target.triple) == "arm")
    return str(module)


class _PlanEmitter:
    def __init__(self, plan: Plan, is_export: bool, symbols: Mapping[str, str]) -> None:
        self.module = Module()
        self.layout = FrameLayout(plan)
        self.called: set[str] = set()
        """The names of the support functions that the blocks call."""
        self._plan = plan
        self._is_export = is_export
        self._symbols = symbols
        self._failures = Failures(plan)
        self._weight_slots = {offset: slot for slot, offset in enumerate(plan.weight_offsets())}
        self._time_slots = {launch: 1 + 2 * number for number, launch in enumerate(plan.launches)}
        self._slots = dict(self.layout.dims)
        self._defined: dict[Named, None] = {}
        """The named sizes whose slots are up to date here, in the order in which they were worked out."""
        self._block_numbers = itertools.count()
        self._start_block(self._new_block())

    def emit(self) -> None:
        self._statements(self._plan.body)
        self._end_block(i64(RunOutcome.DONE))

    # Blocks

    def _new_block(self) -> Value:
        return Value("ptr", f"@block{next(self._block_numbers)}")

    def _start_block(self, block: Value) -> None:
        self._block = block
        self._code = Builder(self.module)
        self._length = 0
        self._has_effects = False
        self._may_have_overflowed = False
        self._arguments: dict[tuple[str, int], Value] = {}

    def _end_block(self, outcome: Value) -> None:
        self._code.finish(f"internal i64 {self._block.ref}({_FRAME})", outcome)

    def _go_to(self, block: Value, outcome: Value | None = None) -> None:
        self._code.store(block, self._at(Context.RESUME))
        self._end_block(outcome or i64(CONTINUE))

    def _split(self) -> None:
        self._fail_on_overflow()
        following = self._new_block()
        self._go_to(following)
        self._start_block(following)

    def _lengthen(self) -> None:
        """Count one more item in the block, which is first ended if it is full."""
        if self._length >= _BLOCK_LENGTH:
            self._split()
        self._length += 1

    def _prepare(self, uses: Iterable[object], *, may_ask: bool = False) -> None:
        """Get ready for an item that uses these sizes, and that may return to ask for memory."""
        for size in definitions(uses, self._defined):
            self._lengthen()
            slot = self._slots.setdefault(size, self.layout.first_size + len(self._slots))
            self._code.store(self._size(size.definition), self._at(slot))
            self._defined[size] = None
        if may_ask and self._has_effects:
            self._split()
        self._lengthen()

    def _return_if(self, condition: Value, outcome: Value) -> None:
        self._code.branch(condition, functools.partial(self._code.leave, outcome))

    def _call(self, result: str, function: str, *arguments: Value) -> Value:
        """Call one of the support functions."""
        self.called.add(function)
        text = f"call {result} @{function}({', '.join(map(str, (_FRAME, *arguments)))})"
        if result == "void":
            self._code.line(text)
            return NULL
        return self._code.here(result, 0, text)

    def _at(self, slot: int) -> Value:
        return self._code.at(_FRAME, slot)

    def _data(self, buffer: str) -> Value:
        return self._code.load("ptr", self._at(self.layout.records[buffer] + BufferRecord.DATA))

    # Sizes

    def _load(self, dim: Dim) -> Value:
        return self._code.known.get(dim) or self._code.remember(dim, self._code.load("i64", self._at(self._slots[dim])))

    def _assign(self, dim: Dim, value: Value) -> None:
        self._code.store(value, self._at(self._slots[dim]))
        self._code.known.clear()  # Whatever was worked out from the old value is stale.
        self._has_effects = True

    def _size(self, size: Index) -> Value:
        """Work out a size by arithmetic that notes any overflow in the frame."""
        if known := self._code.known.get(size):
            return known
        terms = [
            self._atom(atom) if factor == 1 else self._checked("mul", self._atom(atom), self._number(factor))
            for atom, factor in size.terms
        ]
        if size.const or not terms:
            terms.append(self._number(size.const))
        return self._code.remember(size, functools.reduce(functools.partial(self._checked, "add"), terms))

    def _number(self, number: int) -> Value:
        if -INT64_LIMIT <= number < INT64_LIMIT:
            return i64(number)
        return self._checked("add", i64(INT64_LIMIT - 1), i64(1))

    def _checked(self, op: str, a: Value, b: Value) -> Value:
        self._may_have_overflowed = True
        return self._call("i64", f"checked_{op}", a, b)

    def _atom(self, atom: Atom) -> Value:
        code = self._code
        if isinstance(atom, Dim):
            return self._load(atom)
        if isinstance(atom, ProductAtom):
            return functools.reduce(functools.partial(self._checked, "mul"), map(self._atom, atom.factors))
        assert isinstance(atom, Binary)
        a = self._size(atom.a)
        b = self._size(atom.b)
        if atom.op in ("min", "max"):
            return code.intrinsic(f"s{atom.op}", a, b)
        divisor = code.intrinsic("smax", b, i64(1)) if atom.b.terms else i64(max(atom.b.const, 1))
        sign = code.binary("ashr", a, i64(63))  # For a negative a, floor(a / b) is ~(~a / b).
        quotient = code.binary("xor", code.binary("udiv", code.binary("xor", a, sign), divisor), sign)
        return quotient if atom.op == "div" else code.binary("sub", a, code.binary("mul", quotient, divisor))

    def _holds(self, condition: Expr) -> Value:
        if condition.op == "below_zero":
            return self._code.binary("icmp slt", self._size(condition.args[0]), i64(0))
        if condition.op == "const":
            return TRUE if condition.args[0] else FALSE
        parts = [*map(self._holds, condition.args)]
        return (
            self._code.binary("xor", parts[0], TRUE) if condition.op == "not" else self._code.fold(condition.op, parts)
        )

    def _fail_on_overflow(self) -> None:
        """This must come between working sizes out and acting on them."""
        if self._may_have_overflowed:
            overflowed = self._code.load("i64", self._at(Context.OVERFLOWED))
            self._return_if(self._code.binary("icmp ne", overflowed, i64(0)), i64(TOO_LARGE))
            self._may_have_overflowed = False

    def _decide(self, condition: Expr) -> Value:
        self._prepare(condition.uses)
        holds = self._holds(condition)
        self._fail_on_overflow()
        return holds

    # Statements

    def _statements(self, statements: Statements) -> None:
        """Emit statements that may be skipped or repeated, so the named sizes that they work out are then forgotten."""
        outer = len(self._defined)
        for statement in statements:
            match statement:
                case Check():
                    holds = self._decide(statement.condition)
                    self._return_if(self._code.binary("xor", holds, TRUE), i64(self._failures.first[statement]))
                case Reserve():
                    self._reserve(statement)
                case Phase():
                    self._phase(statement)
                case ReadSize():
                    self._read_size(statement)
                case SetSizes():
                    self._set_sizes(statement)
                case Append():
                    self._append(statement)
                case Swap():
                    self._swap(statement)
                case Branch():
                    self._branch(statement)
                case While():
                    self._while(statement)
                case RunPart():
                    raise AssertionError("the compiler replaces each part by its statements")
                case _:
                    assert_never(statement)
        while len(self._defined) > outer:
            self._defined.popitem()

    def _require_room(self, buffer: str, size: Value, kept: Value) -> None:
        self._fail_on_overflow()
        has_room = self._call("i1", "has_room", i64(self.layout.records[buffer]), size, kept)
        self._return_if(self._code.binary("xor", has_room, TRUE), i64(RunOutcome.NEEDS_MEMORY))

    def _reserve(self, statement: Reserve) -> None:
        self._prepare(statement.bytes.uses, may_ask=True)
        code = self._code
        size = self._size(statement.bytes)
        if statement.buffer not in self._plan.output_buffers:
            self._require_room(statement.buffer, size, i64(0))
            return

        def ask() -> None:
            code.pack([i64(self.layout.records[statement.buffer]), size, i64(0)], self._at(Context.WANTED_RECORD))
            code.leave(i64(RunOutcome.NEEDS_MEMORY))

        self._fail_on_overflow()
        code.branch(code.binary("icmp eq", self._data(statement.buffer), NULL), ask)

    def _phase(self, phase: Phase) -> None:
        if not phase.steps:
            return
        self._prepare(phase.arena_bytes.uses | phase.worker_bytes.uses | phase.kept_bytes.uses, may_ask=True)
        code = self._code
        shared = total = self._size(phase.arena_bytes)
        each = self._size(phase.worker_bytes)
        if phase.worker_bytes is not ZERO:
            threads = code.load("i64", self._at(Context.THREADS))
            total = self._checked("add", shared, self._checked("mul", each, threads))
        self._require_room(ARENA, total, self._size(phase.kept_bytes))
        code.pack([code.offset(self._data(ARENA), "i8", shared), each], self._at(Context.WORKER_MEMORY))
        self._note_time(0)
        for launch in phase.steps:
            self._launch(launch)

    def _note_time(self, slot: int) -> None:
        if not self._is_export:
            self._call("void", "note_time", i64(slot))

    def _launch(self, launch: Launch) -> None:
        """Its offsets need no checked arithmetic, as they lie inside the arena."""
        sizes = [*launch.dims, launch.workspace, *(place.offset for place in launch.arguments)]
        uses = {used for size in sizes for used in size.uses if isinstance(used, Dim)}
        self._prepare(uses)
        self._fail_on_overflow()
        code = self._code
        for dim in sorted(uses, key=lambda dim: dim.name):
            self._load(dim)
        arguments = code.pack([*map(self._address, launch.arguments)], self._array("arguments", len(launch.arguments)))
        dims = code.pack([*map(Indices(code).value, launch.dims)], self._array("dims", len(launch.dims)))
        workspace = self._address(Place(ARENA, launch.workspace))
        code.perform(self._symbols.get(launch.kernel, launch.kernel), arguments, dims, workspace, _FRAME)
        self._has_effects = True
        self._note_time(self._time_slots[launch])
        if launch.sites:
            site = code.load("i64", self._at(Context.STATUS))
            failure = code.binary("add", site, i64(self._failures.first[launch] - 1))
            self._return_if(code.binary("icmp ne", site, i64(0)), failure)

    def _array(self, purpose: str, length: int) -> Value:
        """Return an array on the stack, which the block's launches share."""
        if (purpose, length) not in self._arguments:
            self._arguments[purpose, length] = self._code.slots(length)
        return self._arguments[purpose, length]

    def _address(self, place: Place) -> Value:
        code = self._code
        start = code.known.get((BufferRecord.DATA, place.buffer))
        start = start or code.remember((BufferRecord.DATA, place.buffer), self._data(place.buffer))
        if place.buffer == WEIGHTS and not self._is_export:
            return code.slot(start, self._weight_slots[place.offset.const], "ptr")
        return code.offset(start, "i8", Indices(code).value(place.offset))

    def _read_size(self, statement: ReadSize) -> None:
        self._prepare(())
        code = self._code
        value = code.load(memory_type(statement.dtype), self._data(statement.buffer))
        if statement.dtype is DType.BOOL:
            value = code.convert("zext", value, "i64")
        if statement.message is None:
            self._assign(statement.dim, code.intrinsic("smax", value, i64(0)))
            return
        self._assign(statement.dim, value)
        failure = self._failures.first[statement]
        self._return_if(code.binary("icmp slt", value, i64(0)), i64(failure))
        self._return_if(code.binary("icmp sge", value, i64(SIZE_LIMIT)), i64(failure + 1))

    def _set_sizes(self, statement: SetSizes) -> None:
        self._prepare(used for value in statement.values for used in value.uses)
        values = [*map(self._size, statement.values)]
        self._fail_on_overflow()
        for dim, value in zip(statement.dims, values, strict=True):
            self._assign(dim, value)

    def _append(self, statement: Append) -> None:
        self._prepare(statement.offset.uses | statement.bytes.uses, may_ask=True)
        offset = self._size(statement.offset)
        size = self._size(statement.bytes)
        if statement.buffer not in self._plan.output_buffers:
            self._require_room(statement.buffer, self._checked("add", offset, size), offset)
        self._fail_on_overflow()
        end = self._code.offset(self._data(statement.buffer), "i8", offset)
        self._call("void", "copy_bytes", end, self._data(statement.source), size)
        self._has_effects = True

    def _swap(self, statement: Swap) -> None:
        self._prepare(())
        code = self._code
        first, second = self.layout.records[statement.first], self.layout.records[statement.second]
        for field in BufferRecord:
            one = code.load("i64", self._at(first + field))
            code.store(code.load("i64", self._at(second + field)), self._at(first + field))
            code.store(one, self._at(second + field))
        code.known.clear()  # The buffers' addresses are stale.
        self._has_effects = True

    def _branch(self, statement: Branch) -> None:
        then = self._new_block()
        otherwise = self._new_block()
        join = self._new_block()
        holds = self._decide(statement.condition)
        self._go_to(self._code.select(holds, then, otherwise))
        for block, statements in ((then, statement.then), (otherwise, statement.otherwise)):
            self._start_block(block)
            self._statements(statements)
            self._go_to(join)
        self._start_block(join)

    def _while(self, loop: While) -> None:
        test = self._new_block()
        body = self._new_block()
        after = self._new_block()
        self._assign(loop.iteration, i64(0))
        self._go_to(test)
        self._start_block(test)
        holds = self._decide(loop.condition)
        self._go_to(self._code.select(holds, body, after))
        self._start_block(body)
        self._statements(loop.body)
        self._assign(loop.iteration, self._code.binary("add", self._load(loop.iteration), i64(1)))
        self._go_to(test, self._call("i64", "pause_or_continue"))
        self._start_block(after)
