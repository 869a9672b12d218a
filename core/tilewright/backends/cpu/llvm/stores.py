"""Instructions for one store: its expressions, their loads, and the guards that keep those loads in range.

A load whose guard is false must not touch its address. If the guard varies by lane, the load is masked. Otherwise
its pointer is swapped for one to a block of zeros, as far out in the loop nest as the guard allows: padding then
costs nothing in the inner loop, and needs neither a copy of the data nor a second version of the code.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.backends.cpu.llvm import arithmetic
from tilewright.backends.cpu.llvm.builder import (
    NULL,
    TRUE,
    Builder,
    Value,
    i32,
    i64,
    memory_type,
    vector_type,
)
from tilewright.backends.cpu.llvm.byte_tables import emit_byte_table
from tilewright.backends.cpu.llvm.indices import Indices
from tilewright.backends.cpu.llvm.integer_idioms import emit_dot_of_words, emit_saturated
from tilewright.backends.cpu.llvm.intrinsic import VectorIntrinsic
from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.guards import Guard
from tilewright.ir.index import ONE, ZERO, Checked, Index, Site, as_index, is_checked
from tilewright.ir.kernel import Buffer, Store, is_inside, lane
from tilewright.ir.rewrite import Rewriter
from tilewright.runtime.abi import ZEROS_REACH, Context


class FunctionState(NamedTuple):
    """What the stores of one function have in common. The builder knows each buffer's address, by the buffer."""

    code: Builder
    context: Value
    read_only: frozenset[Buffer]
    sites: list[Site]


class _Condition(NamedTuple):
    """One of the conditions under which an expression is evaluated."""

    value: Value
    on_indices: bool
    """Whether it tests only indices. Only such conditions keep loads in range; others just silence range checks."""


_Conditions = tuple[_Condition, ...]


def emit_store(frame: FunctionState, store: Store, masks: list[Guard]) -> None:
    """Emit a store under its guards that vary by lane. The caller has branched on the others."""
    emitter = _StoreEmitter(frame, store, masks)
    guards = tuple(_Condition(emitter.indices.is_negative(mask), True) for mask in masks)
    if isinstance(intrinsic := store.intrinsic, VectorIntrinsic):
        narrow = _StoreEmitter(frame, replace(store, lane=lane(intrinsic.left_width or intrinsic.width)), masks)
        lefts = len(intrinsic.left(ZERO, ZERO))
        operands = [(narrow if n < lefts else emitter).value(value, guards) for n, value in enumerate(store.values)]
        emitter.accumulate(intrinsic, store.targets, operands)
        return
    emitter.leading_masks = [guard.value for guard in guards] if emitter.leading_lanes else []
    emit = functools.partial(emitter.value, guards=guards)
    values = [emit_saturated(frame.code, value, emitter.lanes, emit) or emit(value) for value in store.values]
    for target, value in zip(store.targets, values, strict=True):
        emitter.write(target, value, guards)
    if store.exits:
        frame.code.break_unless(values[0])


def emit_scalar(frame: FunctionState, value: Expr) -> Value:
    """Emit an expression that stands outside any store."""
    return _StoreEmitter(frame, Store((), (value,)), []).value(value, ())


class _StoreEmitter:
    """Emits the expressions of one store, and the loads in them."""

    def __init__(self, frame: FunctionState, store: Store, masks: list[Guard]) -> None:
        self.frame = frame
        self.code = frame.code
        self.indices = Indices(frame.code)
        self.lane = store.lane
        self.lanes = store.lane.extent.const if store.lane else 0
        is_prefix = masks and all(mask.terms == ((store.lane, 1),) for mask in masks)
        self.leading_lanes = min(-mask.const for mask in masks) if is_prefix else 0
        """How many lanes the masks leave on, if those are a fixed number of leading lanes. Otherwise it is 0."""
        self.leading_masks: list[Value] = []
        self.needs_guards: dict[Expr, bool] = {}
        self.done: dict[tuple[object, _Conditions], Value] = {}

    def value(self, node: Expr, guards: _Conditions) -> Value:
        """Emit an expression. One that is used under several conditions is emitted only once, wherever that is safe."""
        if guards and not self._needs_guards(node):
            guards = ()
        for count in range(len(guards), -1, -1):
            if (found := self.done.get((node, guards[:count]))) is not None:
                return found
        found = self.done[node, guards] = self._value(node, guards)
        return found

    def _needs_guards(self, node: Expr) -> bool:
        """Whether an expression has a range check, or a load that is not provably in range."""
        if node not in self.needs_guards:
            if node.op == "load" and node.args[0].scope != "register" and not is_inside(*node.args):
                self.needs_guards[node] = True
            elif node.op in ("const", "load", "index", "below_zero"):
                self.needs_guards[node] = is_checked(node)
            else:
                self.needs_guards[node] = any(map(self._needs_guards, node.args))
        return self.needs_guards[node]

    def _value(self, node: Expr, guards: _Conditions) -> Value:
        op, args = node.op, node.args
        if op == "load":
            return self.read(args[0], args[1], guards)
        if op == "const":
            return arithmetic.constant(node)
        if op in ("index", "below_zero"):
            evaluate = self.indices.value if op == "index" else self.indices.is_negative
            return evaluate(args[0], functools.partial(self._checked, guards=guards))
        if op == "select":
            shuffled = emit_byte_table(self.code, node, self.lanes, functools.partial(self.value, guards=guards))
            return shuffled or self._select(*args, guards=guards)
        if op == "add" and node.dtype is DType.INT32:
            if dot := emit_dot_of_words(self.code, node, self.lanes, functools.partial(self.value, guards=guards)):
                return dot
        elif op == "add" and node.dtype.is_float:
            for addend, product in (args, args[::-1]):
                if product.op == "mul":
                    return self.code.intrinsic("fmuladd", *[self.value(arg, guards) for arg in (*product.args, addend)])
        return arithmetic.apply(self.code, node, *[self.value(arg, guards) for arg in args])

    def _select(self, condition: Expr, then: Expr, otherwise: Expr, *, guards: _Conditions) -> Value:
        """Emit a `where`. One that chooses between a load and zero becomes a guarded load, with no select."""
        holds = self._guards(condition, guards)
        if then.op == "load" and _is_zero(otherwise) and all(guard.on_indices for guard in holds):
            buffer, offset = then.args
            if buffer.scope != "register" and (self.lane in offset.uses or self.lane not in condition.uses):
                return self.read(buffer, offset, guards + holds, zero_if_guarded=True)
        fails = self._guards(~condition, guards) if self._needs_guards(otherwise) else ()
        a = self.value(then, guards + _relevant(holds, then))
        b = self.value(otherwise, guards + _relevant(fails, otherwise))
        return self.code.select(self.value(condition, guards), a, b)

    def _guards(self, condition: Expr, guards: _Conditions) -> _Conditions:
        """Emit each part of a condition that is joined by `and`."""
        return tuple(_Condition(self.value(part, guards), _is_on_indices(part)) for part in expr.conjuncts(condition))

    def _all_of(self, conditions: list[Value]) -> Value | None:
        """Join conditions by `and`, in an order that lets the outer ones be hoisted.

        It gives None if there are none.
        """
        ordered = sorted(conditions, key=lambda condition: (condition.lanes, condition.depth))
        return self.code.fold("and", ordered) if ordered else None

    def _checked(self, atom: Checked, guards: _Conditions) -> Value:
        """Emit a range check. A failure writes the check's number to the status word, and the index becomes 0."""
        if (atom, guards) not in self.done:
            code = self.code
            value = self.value(atom.value, guards)
            outside = code.binary("icmp uge", value, self.indices.value(atom.extent))
            failed = self._all_of([outside, *(guard.value for guard in guards)])
            assert failed is not None
            status = code.at(self.frame.context, Context.STATUS)
            nowhere = code.known.get("nowhere") or code.remember("nowhere", code.alloca("i64", 8))
            report = code.select(code.any_lane(failed), status, nowhere)
            code.line(f"store atomic i64 {self.frame.sites.index(atom.site) + 1}, {report} monotonic, align 8")
            self.done[atom, guards] = code.select(outside, i64(0), value)
        return self.done[atom, guards]

    def read(self, buffer: Buffer, offset: Index, guards: _Conditions, *, zero_if_guarded: bool = False) -> Value:
        """Emit a load. With `zero_if_guarded`, it must give zero wherever a guard fails."""
        code = self.code
        scalar = memory_type(buffer.dtype)
        lanes = self.lanes if self.lane in offset.uses else 0
        if buffer.scope == "register":
            value = code.load(scalar, self._register(buffer, offset), lanes)
        elif buffer.scope == "local" and self._is_column(buffer, offset):
            value = self._read_column(buffer, offset)
            if zero_if_guarded and (holds := self._all_of([guard.value for guard in guards if guard.on_indices])):
                value = code.select(holds, value, Value(scalar, "zeroinitializer", lanes))
        elif any(guard.on_indices for guard in guards) and (zero_if_guarded or not is_inside(buffer, offset)):
            value = self._load(buffer, offset, lanes, guards, [guard.value for guard in guards if guard.on_indices])
        elif (found := code.known.get((buffer, offset))) is not None:
            value = found
        else:
            value = self._load(buffer, offset, lanes, guards, [])
            if buffer in self.frame.read_only and not is_checked(offset):
                code.remember((buffer, offset), value)
        return code.binary("icmp ne", value, Value("i8", "0")) if buffer.dtype is DType.BOOL else value

    def _load(self, buffer: Buffer, offset: Index, lanes: int, guards: _Conditions, conditions: list[Value]) -> Value:
        """Load from memory by the cheapest means that the offset allows: one vector, a shuffle, scalars or a gather."""
        code = self.code
        align = i32(buffer.dtype.bytes)
        zeros = Value(memory_type(buffer.dtype), "zeroinitializer", lanes)
        if lanes and not self._is_contiguous(offset):
            others = [condition for condition in conditions if condition not in self.leading_masks]
            if not any(condition.lanes for condition in others) and (window := self._containing_vector(offset)):
                first, width, picks = window
                pointer = self._pointer(buffer, first, guards, self._all_of(others))
                text = f"load {vector_type(zeros.scalar, width)}, {pointer}, align {align.ref}"
                load = code.shared if buffer in self.frame.read_only else code.here
                return code.shuffle(load(zeros.scalar, width, text), picks)
            if not conditions and (places := self._scalar_addresses(buffer, offset)):
                for n, at in enumerate(places):
                    part = code.load(zeros.scalar, at)
                    zeros = code.here(zeros.scalar, lanes, f"insertelement {zeros}, {part}, i32 {n}")
                return zeros
            pointers = self._pointers(buffer, offset, guards)
            mask = self._all_of(conditions) or TRUE
            name = f"llvm.masked.gather.{zeros.suffix}.{pointers.suffix}"
            text = code.call_text(zeros.type, name, pointers, align, code.splat(mask, lanes), zeros)
        else:
            valid = self._all_of(
                [code.any_lane(condition) for condition in conditions if not (lanes and condition.lanes)]
            )
            pointer = self._pointer(buffer, offset, guards, valid)
            text = f"load {zeros.type}, {pointer}, align {align.ref}"
            if buffer in self.frame.read_only and buffer.size is ONE and offset is ZERO and valid is None:
                return code.pure(zeros.scalar, lanes, text, pointer)  # A passed number hoists like a literal.
            if by_lane := self._all_of([condition for condition in conditions if lanes and condition.lanes]):
                whole = text
                text = code.call_text(zeros.type, f"llvm.masked.load.{zeros.suffix}.p0", pointer, align, by_lane, zeros)
                if self._masks_by_branches(buffer.dtype) and any(x not in self.leading_masks for x in conditions):
                    return self._whole_or_masked(zeros, by_lane, whole, text)
        return (code.shared if buffer in self.frame.read_only else code.here)(zeros.scalar, lanes, text)

    def _masks_by_branches(self, dtype: DType) -> bool:
        """Whether a masked load takes a branch for each lane. AVX2 masks only elements of 32 bits or more."""
        target = self.code.module.target
        return dtype.bytes < 4 and target is not None and "avx512bw" not in target.features

    def _whole_or_masked(self, like: Value, mask: Value, whole: str, masked: str) -> Value:
        """Emit the plain load `whole` for when every lane is on, as most are, and else the load `masked`."""
        code = self.code
        slot = code.alloca(like.type)

        def load(text: str) -> None:
            code.store(code.here(like.scalar, like.lanes, text), slot)

        is_partial = code.any_lane(code.binary("xor", mask, TRUE))
        code.branch(is_partial, functools.partial(load, masked), functools.partial(load, whole))
        return code.load(like.scalar, slot, like.lanes)

    def write(self, target: Expr, value: Value, guards: _Conditions) -> None:
        """Emit the store of a value to the element that `target` loads."""
        code = self.code
        (buffer, offset) = target.args
        align = i32(buffer.dtype.bytes)
        mask = self._all_of([guard.value for guard in guards])
        if buffer.scope == "register" and mask is not None:
            value = code.select(mask, value, self.read(buffer, offset, ()))
        if buffer.dtype is DType.BOOL:
            value = code.convert("zext", value, "i8")
        value = code.splat(value, self.lanes)
        if buffer.scope == "register":
            code.store(value, self._register(buffer, offset))
        elif self.lanes and not self._is_contiguous(offset):
            if mask is None and (places := self._scalar_addresses(buffer, offset)):
                for n, at in enumerate(places):
                    code.store(code.pure(value.scalar, 0, f"extractelement {value}, i32 {n}", value), at)
                return
            pointers = self._pointers(buffer, offset, guards)
            name = f"llvm.masked.scatter.{value.suffix}.{pointers.suffix}"
            code.perform(name, value, pointers, align, code.splat(mask or TRUE, self.lanes))
        elif mask is None or self.leading_lanes:
            if mask is not None:  # Masked stores are slow on many processors, and a shorter vector needs none.
                value = code.shuffle(value, range(self.leading_lanes))
            code.line(f"store {value}, {self._pointer(buffer, offset, guards)}, align {align.ref}")
        else:
            if not buffer.dtype.is_float:
                # LLVM 22 turns a truncating store with one lane known to be on into a store of the untruncated
                # element. So the mask takes a term that LLVM cannot know to be true.
                mask = code.binary("and", mask, code.binary("icmp ne", self.frame.context, NULL))
            pointer = self._pointer(buffer, offset, guards)
            code.perform(f"llvm.masked.store.{value.suffix}.p0", value, pointer, align, mask)

    def accumulate(self, intrinsic: VectorIntrinsic, targets: Sequence[Expr], operands: Sequence[Value]) -> None:
        """Emit an intrinsic: load its vectors of sums, add the products to them, and store them again."""
        code = self.code
        lanes = intrinsic.sums_per_vector
        places = []
        for start in range(0, len(targets), lanes):
            buffer, first = targets[start].args
            if any(target.args[1] is not first + n for n, target in enumerate(targets[start : start + lanes])):
                raise Error(f"{intrinsic!r} needs each {lanes} of its sums side by side; change the layout of {buffer}")
            places.append(self.indices.address(buffer, first.terms, first.const))
        scalar = memory_type(targets[0].dtype)
        align = targets[0].dtype.bytes
        sums = [code.here(scalar, lanes, f"load {vector_type(scalar, lanes)}, {at}, align {align}") for at in places]
        for total, at in zip(intrinsic.emit(code, sums, *operands), places, strict=True):
            code.line(f"store {total}, {at}, align {align}")

    def _is_column(self, buffer: Buffer, offset: Index) -> bool:
        """Whether the lanes run down a square tile, whose side is a power of two."""
        is_square = self.lanes > 1 and not self.lanes & (self.lanes - 1) and buffer.size is as_index(self.lanes**2)
        return is_square and offset.terms == ((self.lane, self.lanes),) and 0 <= offset.const < self.lanes

    def _read_column(self, buffer: Buffer, offset: Index) -> Value:
        """Read one column of a square tile by shuffling its rows.

        Each round keeps the even or the odd lanes of pairs of rows. LLVM shares the rounds between columns.
        """
        code = self.code
        scalar = memory_type(buffer.dtype)
        lanes = self.lanes
        places = (self.indices.address(buffer, (), n * lanes) for n in range(lanes))
        rows = [code.load(scalar, at, lanes) for at in places]
        for bit in range(lanes.bit_length() - 1):
            kept = range(offset.const >> bit & 1, 2 * lanes, 2)
            rows = [code.shuffle(a, kept, b) for a, b in zip(rows[::2], rows[1::2], strict=True)]
        return rows[0]

    def _scalar_addresses(self, buffer: Buffer, offset: Index) -> list[Value]:
        """The address of each lane, if scalar accesses beat a gather or a scatter. Otherwise the list is empty."""
        if is_checked(offset) or (self.lanes > 4 and buffer.scope != "local"):
            return []
        offsets = (Rewriter({self.lane: as_index(n)}).index(offset) for n in range(self.lanes))
        return [self.indices.address(buffer, each.terms, each.const) for each in offsets]

    def _containing_vector(self, offset: Index) -> tuple[Index, int, list[int]] | None:
        """Find one vector of memory that holds the elements of all lanes, and that starts and ends with one of them.

        The result is its offset, its length and each lane's position in it, or None if there is no such vector.
        """
        rest, moving = offset.partition({self.lane})
        if not all(set(atom.index.uses) == {self.lane} for atom, _ in moving.terms):
            return None
        last = (self.leading_lanes or self.lanes) - 1
        places = [Rewriter({self.lane: as_index(min(n, last))}).index(moving).const for n in range(self.lanes)]
        low = min(places)
        width = max(places) - min(places) + 1
        is_vector = 1 < width <= self.lanes and not width & (width - 1)
        is_vector |= 8 <= self.lanes < width <= 4 * self.lanes  # A few vectors and their shuffles beat a gather.
        return (rest + low, width, [place - low for place in places]) if is_vector else None

    def _register(self, buffer: Buffer, offset: Index) -> Value:
        """The stack slot of one variable of a register buffer. LLVM turns the slot into a register."""
        key = ("register", buffer, offset.const)
        type_ = vector_type(memory_type(buffer.dtype), self.lanes if offset.terms else 0)
        return self.code.known.get(key) or self.code.remember(key, self.code.alloca(type_))

    def _is_contiguous(self, offset: Index) -> bool:
        return self.lane is not None and offset.coefficient(self.lane) == 1

    def _pointers(self, buffer: Buffer, offset: Index, guards: _Conditions) -> Value:
        """A vector with the address of each lane."""
        check = functools.partial(self._checked, guards=guards)
        return self.code.splat(self.indices.address(buffer, offset.terms, offset.const, check), self.lanes)

    def _pointer(self, buffer: Buffer, offset: Index, guards: _Conditions, valid: Value | None = None) -> Value:
        """The address of the first lane. Where `valid` is false, it is an address in the block of zeros instead."""
        code = self.code
        check = functools.partial(self._checked, guards=guards)
        terms = tuple([term for term in offset.terms if term[0] is not self.lane])
        if valid is None:
            return self.indices.address(buffer, terms, offset.const, check)
        # Swap the pointer as early as can be: add afterwards whatever is sure to stay within the zeros.
        inner = tuple([term for term in terms if self.indices.atom(term[0], check).depth > valid.depth])
        room: float = ZEROS_REACH // buffer.dtype.bytes - self.lanes
        reach = sum(abs(coef) * max(atom.hi, -atom.lo) for atom, coef in inner)
        late = inner if reach <= room else ()
        if late:
            room -= reach
        late_const = offset.const if abs(offset.const) <= room else 0
        early = tuple([term for term in terms if term not in late])
        pointer = self.indices.address(buffer, early, offset.const - late_const, check)
        pointer = code.select(valid, pointer, code.slot(self.frame.context, Context.ZEROS, "ptr"))
        return self.indices.advance(pointer, buffer, late, late_const, check)


def _relevant(guards: _Conditions, node: Expr) -> _Conditions:
    """The conditions that matter to an expression. Conditions on data matter only if it has a range check."""
    return guards if is_checked(node) else tuple(g for g in guards if g.on_indices)


def _is_on_indices(condition: Expr) -> bool:
    if condition.op in ("and", "or", "not"):
        return all(map(_is_on_indices, condition.args))
    return condition.op in ("below_zero", "const")


def _is_zero(value: Expr) -> bool:
    """Whether the value is the constant +0, whose bits are all zero."""
    return value.op == "const" and value.args[0] == 0 and math.copysign(1, value.args[0]) > 0
