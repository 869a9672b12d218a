"""Writes one LLVM function as text.

Each value knows the depth of the loop that defines it. A pure instruction goes in the outermost loop that has its
operands, and is written only once. That is all the hoisting and sharing that kernels get, and LLVM need redo neither.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.ir.dtype import DType
from tilewright.target import Target
from tilewright.target.extensions import family

_KEEP_VMLA = ("-slowfpvmlx", "-vmlx-hazards", "-expand-fp-mlx")
"""On 32-bit ARM, these stop LLVM from splitting multiply-adds to avoid a stall that independent sums never meet."""


class Value(NamedTuple):
    """An LLVM value, either a scalar or a vector."""

    scalar: str
    """The type of one lane."""
    ref: str
    """The value's name or its literal, as LLVM's text spells it."""
    lanes: int = 0
    """The number of lanes, or 0 for a scalar."""
    depth: int = 0
    """How many loops and branches enclose the instruction that defines it."""

    @property
    def type(self) -> str:
        return vector_type(self.scalar, self.lanes)

    @property
    def suffix(self) -> str:
        """The type, as an overloaded intrinsic's name spells it."""
        scalar = {"float": "f32", "double": "f64", "ptr": "p0"}.get(self.scalar, self.scalar)
        return f"v{self.lanes}{scalar}" if self.lanes else scalar

    def __str__(self) -> str:
        scalar, ref, lanes, _ = self
        return f"<{lanes} x {scalar}> {ref}" if lanes else f"{scalar} {ref}"


def vector_type(scalar: str, lanes: int) -> str:
    return f"<{lanes} x {scalar}>" if lanes else scalar


def register_type(dtype: DType) -> str:
    """The LLVM type of one element while it is computed on. A bool is one bit there, and one byte in memory."""
    return "i1" if dtype is DType.BOOL else memory_type(dtype)


@functools.cache
def memory_type(dtype: DType) -> str:
    """The LLVM type of one stored element. 16-bit floats are stored as integers with the same bits."""
    return {DType.FLOAT32: "float", DType.FLOAT64: "double"}.get(dtype) or f"i{dtype.bytes * 8}"


def literal(scalar: str, number: float) -> Value:
    if scalar in ("float", "double"):
        return Value(scalar, "0x" + struct.pack(">d", number).hex())
    return Value(scalar, str(int(number)))


def i64(number: int) -> Value:
    return Value("i64", str(number))


def i32(number: int) -> Value:
    return Value("i32", str(number))


def vector_literal(scalar: str, numbers: Sequence[int]) -> Value:
    return Value(scalar, f"<{', '.join(f'{scalar} {int(number)}' for number in numbers)}>", len(numbers))


TRUE = Value("i1", "1")
FALSE = Value("i1", "0")
NULL = Value("ptr", "null")


def _branch_weights(taken: int) -> str:
    """Metadata that says a branch is taken this many times for each time that it is not."""
    return f', !prof !{{!"branch_weights", i32 {taken}, i32 1}}'


@dataclass
class Module:
    """The text of one LLVM module, which builders add functions to."""

    declarations: dict[str, None] = field(default_factory=dict)
    functions: list[str] = field(default_factory=list)
    target: Target | None = None
    """The processor whose extensions the functions may use."""

    @property
    def is_32_bit(self) -> bool:
        return self.target is not None and family(self.target.triple) == "arm"

    @functools.cached_property
    def is_x86(self) -> bool:
        return self.target is not None and family(self.target.triple) == "x86_64"

    def string_constant(self, text: str) -> Value:
        return self.bytes_constant(text.replace("\0", "?").encode(errors="backslashreplace") + b"\0")

    def bytes_constant(self, data: bytes, align: int = 1) -> Value:
        name = f"@text{len(self.functions)}"
        escaped = "".join(f"\\{byte:02X}" for byte in data)
        self.functions.append(f'{name} = private constant [{len(data)} x i8] c"{escaped}", align {align}')
        return Value("ptr", name)

    def __str__(self) -> str:
        attributes = {"min-legal-vector-width": "512"}
        if self.target is not None:
            features = [f"+{name}" for name in self.target.features]
            attributes["target-features"] = ",".join([*features, *(_KEEP_VMLA if self.is_32_bit else ())])
            # 32-bit ARM has no tuning apart from the processor.
            attributes["target-cpu" if self.is_32_bit else "tune-cpu"] = self.target.model
        listed = " ".join(f'"{name}"="{value}"' for name, value in attributes.items())
        footer = f"attributes #0 = {{ nounwind {listed} }}\n!0 = !{{}}\n"
        return "\n".join([*self.declarations, *self.functions, footer])


@dataclass
class _Region:
    """The instructions of one loop body or one side of a branch, while it is being written."""

    floor: int
    """The depth of the innermost branch. Nothing is hoisted out of a branch, as the other side would pay for it."""
    is_in_outer_loop: bool = False
    """Whether the innermost loop around it has other loops inside."""
    lines: list[str] = field(default_factory=list)
    remembered: list[Hashable] = field(default_factory=list)


class Builder:
    """Writes the instructions of one function.

    `here`, `shared` and `pure` each write an instruction from its text. They differ in whether it may be reused, and in
    whether it may be hoisted.
    """

    def __init__(self, module: Module) -> None:
        self.module = module
        self.known: dict[Hashable, Value] = {}
        """Values that are available here, by whatever key they were remembered under."""
        self._numbers = itertools.count()
        self._allocas: list[str] = []
        self._scopes = [_Region(0)]
        self._loops: list[int] = []

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def finish(self, header: str, result: Value | None = None) -> None:
        """End the function by returning `result`, and add it to the module. `header` is its signature."""
        self.line(f"ret {result or 'void'}")
        body = "\n  ".join([*self._allocas, *self._scopes[0].lines])
        self.module.functions.append(f"define {header} #0 {{\nentry:\n  {body}\n}}")

    def remember(self, key: Hashable, value: Value) -> Value:
        """Keep a value in `known` under `key`, until the loop or branch that defines it ends."""
        self.known[key] = value
        self._scopes[value.depth].remembered.append(key)
        return value

    def line(self, text: str) -> None:
        """Write an instruction that has no result."""
        self._scopes[-1].lines.append(text)

    def leave(self, result: Value) -> None:
        """Return from the middle of the function."""
        self._scopes[-1].lines += [f"ret {result}", f"unreached{next(self._numbers)}:"]

    def here(self, scalar: str, lanes: int, text: str) -> Value:
        """Write an instruction that must run at this very point."""
        return self._write(scalar, lanes, text, len(self._scopes) - 1)

    def shared(self, scalar: str, lanes: int, text: str) -> Value:
        """Write an instruction that may not be hoisted, but whose result can be reused, such as a load of an input."""
        return self.known.get(text) or self.remember(text, self.here(scalar, lanes, text))

    def pure(self, scalar: str, lanes: int, text: str, *operands: Value) -> Value:
        """Write an instruction in the outermost loop that has its operands, unless the same one is there already."""
        if value := self.known.get(text):
            return value
        depth = self._scopes[-1].floor
        for operand in operands:
            if operand.depth > depth:
                depth = operand.depth
        return self.remember(text, self._write(scalar, lanes, text, depth))

    def _write(self, scalar: str, lanes: int, text: str, depth: int) -> Value:
        ref = f"%v{next(self._numbers)}"
        self._scopes[depth].lines.append(f"{ref} = {text}")
        return Value(scalar, ref, lanes, depth)

    def alloca(self, type_: str, align: int = 64) -> Value:
        ref = f"%v{next(self._numbers)}"
        self._allocas.append(f"{ref} = alloca {type_}, align {align}")
        return Value("ptr", ref)

    def splat(self, value: Value, lanes: int) -> Value:
        """Broadcast a scalar to a vector of this many lanes."""
        if value.lanes == lanes:
            return value
        if not value.ref.startswith("%"):
            return Value(value.scalar, f"splat ({value})", lanes)
        type_ = vector_type(value.scalar, lanes)
        first = self.pure(value.scalar, lanes, f"insertelement {type_} poison, {value}, i32 0", value)
        text = f"shufflevector {first}, {type_} poison, <{lanes} x i32> zeroinitializer"
        return self.pure(value.scalar, lanes, text, first)

    def shuffle(self, value: Value, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes from one or two vectors. The lanes of `other` are numbered after those of `value`."""
        other = other or Value(value.scalar, "poison", value.lanes)
        order = vector_literal("i32", lanes)
        return self.pure(value.scalar, len(lanes), f"shufflevector {value}, {other}, {order}", value, other)

    def reinterpret(self, value: Value, scalar: str, lanes: int) -> Value:
        return self.pure(scalar, lanes, f"bitcast {value} to {vector_type(scalar, lanes)}", value)

    def widen(self, *values: Value) -> list[Value]:
        """Make all the values vectors if any is."""
        lanes = max([value.lanes for value in values])
        return [self.splat(value, lanes) for value in values] if lanes else list(values)

    def binary(self, op: str, a: Value, b: Value) -> Value:
        if a.lanes != b.lanes:
            a, b = self.widen(a, b)
        return self.pure("i1" if "cmp" in op else a.scalar, a.lanes, f"{op} {a}, {b.ref}", a, b)

    def fold(self, op: str, values: Iterable[Value]) -> Value:
        """Combine the values from left to right with a binary instruction."""
        return functools.reduce(functools.partial(self.binary, op), values)

    def convert(self, op: str, value: Value, scalar: str) -> Value:
        return self.pure(scalar, value.lanes, f"{op} {value} to {vector_type(scalar, value.lanes)}", value)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        a, b = self.widen(a, b, condition)[:2]
        hint = "" if a.lanes else ", !unpredictable !0"
        return self.pure(a.scalar, a.lanes, f"select {condition}, {a}, {b}{hint}", condition, a, b)

    def call_text(self, result: str, name: str, *arguments: Value) -> str:
        """Declare a function of another module, and return the text of a call to it."""
        self.module.declarations[f"declare {result} @{name}({', '.join([a.type for a in arguments])})"] = None
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def call(self, result: str, name: str, *arguments: Value) -> Value:
        """Call a function of another module, and return its result."""
        return self.here(result, 0, self.call_text(result, name, *arguments))

    def perform(self, name: str, *arguments: Value, result: str = "void") -> None:
        """Call a function of another module, and ignore any result."""
        self.line(self.call_text(result, name, *arguments))

    def load(self, scalar: str, address: Value, lanes: int = 0) -> Value:
        return self.here(scalar, lanes, f"load {vector_type(scalar, lanes)}, {address}")

    def store(self, value: Value, address: Value) -> None:
        self.line(f"store {value}, {address}")

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """Call a pure LLVM intrinsic whose operands and result all have one type."""
        first, *rest = self.widen(*arguments)
        text = self.call_text(first.type, f"llvm.{name}.{first.suffix}", first, *rest)
        return self.pure(first.scalar, first.lanes, text, first, *rest)

    def any_lane(self, mask: Value) -> Value:
        """Whether any lane of a mask is true."""
        if not mask.lanes:
            return mask
        return self.pure("i1", 0, self.call_text("i1", f"llvm.vector.reduce.or.{mask.suffix}", mask), mask)

    def offset(self, pointer: Value, element: str, count: Value) -> Value:
        """The address that lies `count` elements past `pointer`."""
        if count.ref == "0":
            return pointer
        text = f"getelementptr {element}, {pointer}, {count}"
        return self.pure("ptr", pointer.lanes or count.lanes, text, pointer, count)

    def opaque_if_outer(self, pointer: Value) -> Value:
        """The same address, which LLVM cannot see into if an outer loop works it out.

        LLVM reduces the strength of innermost loops alone, but it would spend much of its time on these as well. On
        x86 the code is as fast without that. ARM's addressing depends on it more, so there the address stays as it is.
        """
        if not self._scopes[pointer.depth].is_in_outer_loop or pointer.lanes or not self.module.is_x86:
            return pointer
        return self.pure("ptr", 0, f"freeze {pointer}", pointer)

    def slots(self, count: int) -> Value:
        """Allocate an array of 8-byte slots on the stack."""
        return self.alloca(f"[{count} x i64]", 8)

    def at(self, array: Value, position: int) -> Value:
        """The address of one of an array's slots."""
        return self.offset(array, "i64", i64(position))

    def slot(self, array: Value, position: int, scalar: str) -> Value:
        """Read from an array of slots that does not change while this function runs."""
        address = self.at(array, position)
        return self.pure(scalar, 0, f"load {scalar}, {address}", address)

    def pack(self, values: list[Value], array: Value | None = None) -> Value:
        """Write the values to an array of slots, which is a new one by default, and return the array."""
        array = array or self.slots(len(values))
        for position, value in enumerate(values):
            self.store(value, self.at(array, position))
        return array

    @contextlib.contextmanager
    def _nested(self, before: list[str], after: list[str], scope: _Region) -> Iterator[None]:
        self._scopes.append(scope)
        yield
        self._scopes.pop()
        for key in scope.remembered:
            self.known.pop(key, None)
        self._scopes[-1].lines += [*before, *scope.lines, *after]

    @contextlib.contextmanager
    def loop(
        self,
        begin: Value,
        end: Value,
        *,
        may_be_empty: bool,
        is_narrow: bool = False,
        trips: int = 32,
        is_outer: bool = False,
    ) -> Iterator[Value]:
        """Open a loop from `begin` to `end`, and give its counter.

        A narrow loop counts in 32 bits, which `end` must fit. `trips` is an estimate of the number of iterations, which
        tells LLVM which loops need registers most. An outer loop is one that has others inside.
        """
        n = next(self._numbers)
        type_ = "i32" if is_narrow else "i64"
        enter = f"br label %pre{n}"
        if may_be_empty:
            enter = f"br {self.binary('icmp slt', begin, end)}, label %pre{n}, label %done{n}{_branch_weights(100)}"
        if is_narrow:
            begin, end = (self.convert("trunc", bound, type_) for bound in (begin, end))
        before = [enter, f"pre{n}:", f"br label %loop{n}", f"loop{n}:"]
        before.append(f"%i{n} = phi {type_} [{begin.ref}, %pre{n}], [%next{n}, %latch{n}]")
        after = [f"br label %latch{n}", f"latch{n}:", f"%next{n} = add nuw nsw {type_} %i{n}, 1"]
        after.append(f"%more{n} = icmp ne {type_} %next{n}, {end.ref}")
        after.append(f"br i1 %more{n}, label %loop{n}, label %done{n}{_branch_weights(min(max(trips - 1, 1), 1000))}")
        with self._nested(before, [*after, f"done{n}:"], _Region(self._scopes[-1].floor, is_outer)):
            position = Value(type_, f"%i{n}", 0, self.depth)
            self._loops.append(n)
            yield self.convert("zext", position, "i64") if is_narrow else position
            self._loops.pop()

    def break_unless(self, condition: Value) -> None:
        """Leave the innermost loop if the condition is false."""
        n = next(self._numbers)
        self._scopes[-1].lines += [f"br {condition}, label %stay{n}, label %done{self._loops[-1]}", f"stay{n}:"]

    def branch(self, condition: Value, then: Callable[[], None], otherwise: Callable[[], None] = lambda: None) -> None:
        """Write an if-else. `then` and `otherwise` are called to write its two sides."""
        n = next(self._numbers)
        join = f"br label %join{n}"
        with self._nested([f"br {condition}, label %then{n}, label %else{n}", f"then{n}:"], [join], self._side()):
            then()
        with self._nested([f"else{n}:"], [join, f"join{n}:"], self._side()):
            otherwise()

    def _side(self) -> _Region:
        return _Region(self.depth + 1, self._scopes[-1].is_in_outer_loop)
