"""Instructions for one store: its expressions, their loads, and the guards that keep those loads in range.

A load whose guard is false must not touch its address. If the guard varies by lane, the load is masked. Otherwise
its pointer is swapped for one to a block of zeros, as far out in the loop nest as the guard allows: padding then
costs nothing in the inner loop, and needs neither a copy of the data nor a second version of the code.
"""

import functools
from typing import NamedTuple

from tilewright.codegen.llvm import arithmetic
from tilewright.codegen.llvm.builder import Builder, Value, i64, literal, memory_type, register_type, vector_type
from tilewright.codegen.llvm.indices import Indices
from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import ZERO, Checked, Index, Site
from tilewright.ir.interval import is_negative
from tilewright.ir.kernel import Buffer, Store
from tilewright.runtime.abi import ZEROS_REACH, Context


class Frame(NamedTuple):
    """What the stores of one function have in common. The builder knows each buffer's address, by the buffer."""

    code: Builder
    context: Value
    read_only: frozenset[Buffer]
    sites: tuple[Site, ...]


class _Guard(NamedTuple):
    value: Value
    on_indices: bool
    """Only these keep loads in range. The others matter only to what a checked index reports."""


Guards = tuple[_Guard, ...]


def emit_store(frame: Frame, store: Store, masks: list[Index]) -> None:
    """Emit a store under its guards that vary by lane. The caller has branched on the others."""
    emitter = _StoreEmitter(frame, store)
    guards = tuple(_Guard(emitter.indices.is_negative(mask), True) for mask in masks)
    values = [emitter.value(value, guards) for value in store.values]
    for target, value in zip(store.targets, values, strict=True):
        emitter.write(target, value, guards)


class _StoreEmitter:
    def __init__(self, frame: Frame, store: Store) -> None:
        self.frame, self.code, self.indices = frame, frame.code, Indices(frame.code)
        self.lane, self.lanes = store.lane, store.lane.extent.const if store.lane else 0
        self.done: dict[tuple[object, Guards], Value] = {}

    def value(self, node: Expr, guards: Guards) -> Value:
        found = self.done.get((node, guards))
        if found is None:
            found = self.done[node, guards] = self._value(node, guards)
        return found

    def _value(self, node: Expr, guards: Guards) -> Value:
        op, args = node.op, node.args
        if op == "load":
            return self.read(args[0], args[1], guards)
        if op == "const":
            return literal(register_type(node.dtype), args[0])
        if op in ("index", "below_zero"):
            evaluate = self.indices.value if op == "index" else self.indices.is_negative
            return evaluate(args[0], functools.partial(self._checked, guards=guards))
        if op == "select":
            return self._select(*args, guards=guards)
        if op == "add" and node.dtype.is_float:
            for addend, product in (args, args[::-1]):
                if product.op == "mul":
                    return self.code.intrinsic("fmuladd", *[self.value(arg, guards) for arg in (*product.args, addend)])
        return arithmetic.apply(self.code, node, *[self.value(arg, guards) for arg in args])

    def _select(self, condition: Expr, then: Expr, otherwise: Expr, *, guards: Guards) -> Value:
        holds = self._guards(condition, guards)
        if then.op == "load" and otherwise is expr.const(0, then.dtype) and all(guard.on_indices for guard in holds):
            buffer, offset = then.args
            if buffer.scope != "register" and (self.lane in offset.uses or self.lane not in condition.uses):
                return self.read(buffer, offset, guards + holds, zero_if_guarded=True)
        a = self.value(then, guards + holds)
        b = self.value(otherwise, guards if otherwise.op == "const" else guards + self._guards(~condition, guards))
        return self.code.select(self.value(condition, guards), a, b)

    def _guards(self, condition: Expr, guards: Guards) -> Guards:
        return tuple(_Guard(self.value(part, guards), _is_on_indices(part)) for part in expr.conjuncts(condition))

    def _all(self, conditions: list[Value]) -> Value | None:
        ordered = sorted(conditions, key=lambda condition: (condition.lanes, condition.depth))
        return functools.reduce(functools.partial(self.code.binary, "and"), ordered) if ordered else None

    def _checked(self, atom: Checked, guards: Guards) -> Value:
        if (atom, guards) not in self.done:
            code, value = self.code, self.value(atom.value, guards)
            outside = code.binary("icmp uge", value, self.indices.value(atom.extent))
            failed = self._all([outside, *(guard.value for guard in guards)])
            assert failed is not None
            status = code.offset(self.frame.context, "i64", i64(Context.STATUS))
            nowhere = code.known.get("nowhere") or code.remember("nowhere", code.alloca("i64", 8))
            report = code.select(code.any_lane(failed), status, nowhere)
            code.line(f"store atomic i64 {self.frame.sites.index(atom.site) + 1}, {report} monotonic, align 8")
            self.done[atom, guards] = code.select(outside, i64(0), value)
        return self.done[atom, guards]

    def read(self, buffer: Buffer, offset: Index, guards: Guards, *, zero_if_guarded: bool = False) -> Value:
        code, scalar = self.code, memory_type(buffer.dtype)
        lanes = self.lanes if self.lane in offset.uses else 0
        type_, align = vector_type(scalar, lanes), Value("i32", str(buffer.dtype.bytes))
        conditions = [guard.value for guard in guards if guard.on_indices]
        if buffer.scope == "register" or (conditions and not zero_if_guarded and _is_inside(buffer, offset)):
            conditions = []
        emit = code.shared if buffer in self.frame.read_only else code.here
        like = Value(scalar, "zeroinitializer", lanes)
        if buffer.scope == "register":
            value = code.here(scalar, lanes, f"load {type_}, {code.known[buffer]}")
        elif lanes and not self._is_contiguous(offset):
            pointers = self._address(buffer, offset, guards)
            mask = code.splat(self._all(conditions) or Value("i1", "1"), lanes)
            name = f"llvm.masked.gather.{like.suffix}.{pointers.suffix}"
            value = emit(scalar, lanes, code.call_text(type_, name, pointers, align, mask, like))
        else:
            mask_or_none = self._all([condition for condition in conditions if lanes and condition.lanes])
            valid = self._all([code.any_lane(condition) for condition in conditions if not (lanes and condition.lanes)])
            pointer = self._address(buffer, self._first_lane(offset), guards, valid)
            if mask_or_none is None:
                value = emit(scalar, lanes, f"load {type_}, {pointer}, align {align.ref}")
            else:
                name = f"llvm.masked.load.{like.suffix}.p0"
                value = emit(scalar, lanes, code.call_text(type_, name, pointer, align, mask_or_none, like))
        return code.binary("icmp ne", value, Value("i8", "0")) if buffer.dtype is DType.BOOL else value

    def write(self, target: Expr, value: Value, guards: Guards) -> None:
        code, (buffer, offset) = self.code, target.args
        align, mask = Value("i32", str(buffer.dtype.bytes)), self._all([guard.value for guard in guards])
        if buffer.scope == "register" and mask is not None:
            value = code.select(mask, value, self.read(buffer, offset, ()))
        if buffer.dtype is DType.BOOL:
            value = code.convert("zext", value, "i8")
        value = code.splat(value, self.lanes)
        if buffer.scope == "register":
            code.line(f"store {value}, {code.known[buffer]}")
        elif self.lanes and not self._is_contiguous(offset):
            pointers = code.splat(self._address(buffer, offset, guards), self.lanes)
            name = f"llvm.masked.scatter.{value.suffix}.{pointers.suffix}"
            code.line(
                code.call_text("void", name, value, pointers, align, code.splat(mask or Value("i1", "1"), self.lanes))
            )
        elif mask is None:
            code.line(f"store {value}, {self._address(buffer, self._first_lane(offset), guards)}, align {align.ref}")
        else:
            pointer = self._address(buffer, self._first_lane(offset), guards)
            code.line(code.call_text("void", f"llvm.masked.store.{value.suffix}.p0", value, pointer, align, mask))

    def _is_contiguous(self, offset: Index) -> bool:
        return self.lane is not None and offset.coefficient(self.lane) == 1

    def _first_lane(self, offset: Index) -> Index:
        return offset - self.lane.index if self.lane is not None and self.lane in offset.uses else offset

    def _address(self, buffer: Buffer, offset: Index, guards: Guards, valid: Value | None = None) -> Value:
        """The address of an element; or, where `valid` is false, some address among the zeros."""
        code, element = self.code, memory_type(buffer.dtype)
        terms = self.indices.terms(offset, functools.partial(self._checked, guards=guards))
        terms.append((i64(offset.const), ZERO + offset.const))
        pointer = code.known[buffer]
        if valid is not None:
            reach = ZEROS_REACH // buffer.dtype.bytes - self.lanes
            inner = [term for term in terms[:-1] if term[0].depth > valid.depth]
            for late in ([*inner, terms[-1]], inner, []):  # The terms to add after the swap: as many as stay in reach.
                total = sum((index for _, index in late), ZERO)
                if -reach <= total.lo and total.hi <= reach:
                    break
            for value, _ in (term for term in terms if term not in late):
                pointer = code.offset(pointer, element, value)
            pointer, terms = code.select(valid, pointer, code.slot(self.frame.context, Context.ZEROS, "ptr")), late
        for value, _ in terms:
            pointer = code.offset(pointer, element, value)
        return pointer


def _is_on_indices(condition: Expr) -> bool:
    if condition.op in ("and", "or", "not"):
        return all(map(_is_on_indices, condition.args))
    return condition.op in ("below_zero", "const")


def _is_inside(buffer: Buffer, offset: Index) -> bool:
    return offset.lo >= 0 and is_negative(offset - buffer.size)
