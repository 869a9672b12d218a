"""Scalar expressions: what one element of a tensor is. Interned like indices, so `is` compares them."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import Error
from tilewright.ir import index as indexing
from tilewright.ir.dtype import DType, DTypeLike, as_dtype
from tilewright.ir.index import Binary, Checked, Index, Uses
from tilewright.ir.interning import InternTable

_table: InternTable[Expr] = InternTable()


class Memory:
    """Anything that an expression can load from."""

    name: str
    dtype: DType


class Expr:
    """An operation on `args`.

    | op                                     | args                                                   |
    | -------------------------------------- | ------------------------------------------------------ |
    | const                                  | a Python number                                        |
    | index, below_zero                      | an `Index`: its value, or whether it is negative       |
    | load                                   | a `Memory`, then an `Index` per axis                   |
    | cast, bitcast, neg, abs, not           | an `Expr`                                              |
    | sqrt, floor, ceil, round               | a float `Expr`; `round` sends ties to even             |
    | exp, log, tanh, erf                    | a float `Expr`                                         |
    | pow                                    | a float32 and a constant; or two float64, the first >= 0 |
    | add, sub, mul, div, min, max           | two of one dtype; `min` and `max` keep a NaN           |
    | lt, le, eq, and, or, xor, shl, shr     | two of one dtype                                       |
    | select                                 | a condition and two values; only the one chosen is read |
    | shuffle                                | a value, and the lane of the subgroup to take it from  |

    Integers wrap. Their division rounds toward zero, and gives 0 for a zero divisor. A float cast to an integer is
    truncated and saturated, and NaN becomes 0. An operation on 16-bit floats is done in float32 and then rounded.
    An `add` of a `mul` may round just once, as a multiply-add, unless a cast to their own dtype stands between them.
    """

    __slots__ = ("__weakref__", "args", "depth", "dtype", "op", "uses")
    __array_ufunc__ = None

    def __init__(self, op: str, dtype: DType, args: tuple[Any, ...]) -> None:
        self.op, self.dtype, self.args = op, dtype, args
        uses: Uses = frozenset()
        if op != "const":
            for arg in args:
                uses |= {arg} if isinstance(arg, Memory) else arg.uses
        self.uses = uses
        self.depth: int = 1 + max([arg.depth for arg in args if isinstance(arg, Expr)], default=0)

    def astype(self, dtype: DTypeLike) -> Expr:
        dtype = as_dtype(dtype)
        return self if dtype is self.dtype else make("cast", dtype, self)

    def __add__(self, other: Operand) -> Expr:
        return arithmetic("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return arithmetic("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return arithmetic("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return arithmetic("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return arithmetic("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return arithmetic("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return arithmetic("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return arithmetic("div", other, self)

    def __neg__(self) -> Expr:
        return make("neg", _numeric("-", self).dtype, self)

    def __abs__(self) -> Expr:
        return make("abs", self.dtype, self) if self.dtype.is_signed else self

    def __lt__(self, other: Operand) -> Expr:
        return compare("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return compare("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return compare("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return compare("le", other, self)

    def __and__(self, other: Operand) -> Expr:
        return bitwise("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return bitwise("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return bitwise("xor", self, other)

    def __invert__(self) -> Expr:
        if self.dtype.is_float:
            raise Error(f"'~' needs a bool or an integer, but '{self}' is {self.dtype}")
        return make("not", self.dtype, self)

    def __bool__(self) -> bool:
        raise Error(f"'{self}' has no truth value while compiling; use tw.where, '&' and '|'")

    def __repr__(self) -> str:
        from tilewright.ir.printer import format_expr

        return format_expr(self)


Operand: TypeAlias = Expr | Index | int | float | bool


def make(op: str, dtype: DType, *args: Any) -> Expr:
    """The expression `op(*args)`, with conditions that are already decided folded away. Checks no types."""
    if op == "below_zero" and (args[0].hi < 0 or args[0].lo >= 0):
        return TRUE if args[0].hi < 0 else FALSE
    if op == "index" and not args[0].terms:
        return const(args[0].const, dtype)
    if op == "select" and args[0].op == "const":
        return args[1] if args[0] is TRUE else args[2]  # type: ignore[no-any-return]
    if dtype is DType.BOOL:
        if op == "not" and args[0].op == "const":
            return FALSE if args[0] is TRUE else TRUE
        if op == "not" and args[0].op == "below_zero":
            return make("below_zero", dtype, -args[0].args[0] - 1)
        if op in ("and", "or"):
            neutral = TRUE if op == "and" else FALSE
            for this, other in (args, args[::-1]):
                if this.op == "const":
                    return other if this is neutral else this  # type: ignore[no-any-return]
    # Keys hold ids, not objects, so that a stale entry keeps no tensor alive.
    key = (op, dtype, *map(id, args))
    found = _table.get(key)
    return _table.add(key, Expr(op, dtype, args)) if found is None else found


def const(value: float, dtype: DTypeLike) -> Expr:
    """A literal of the given type."""
    dtype = as_dtype(dtype)
    if dtype.widened is not dtype:
        with np.errstate(over="ignore"):
            value = float(np.array(float(value)).astype(dtype.numpy))
    elif dtype.is_float:
        value = ctypes.c_float(value).value if dtype is DType.FLOAT32 else float(value)
    elif not (math.isfinite(value) and value == int(value) and dtype.lowest <= value <= dtype.highest):
        raise Error(f"{value!r} is not a value of {dtype}; convert the other operand with .astype first")
    else:
        value = bool(value) if dtype is DType.BOOL else int(value)
    key = (dtype, repr(value))
    found = _table.get(key)
    return _table.add(key, Expr("const", dtype, (value,))) if found is None else found


TRUE, FALSE = const(True, DType.BOOL), const(False, DType.BOOL)


def from_index(index: Index) -> Expr:
    return make("index", DType.INT64, index)


def below_zero(index: Index) -> Expr:
    return make("below_zero", DType.BOOL, index)


def load(memory: Memory, indices: Iterable[Index]) -> Expr:
    return make("load", memory.dtype, memory, *indices)


def as_expr(value: Operand, dtype: DType | None = None) -> Expr:
    """Give a number or an index the type `dtype`. Without one, a float is float32 and an integer int64."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, Index):
        return from_index(value).astype(dtype or DType.INT64)
    if isinstance(value, np.generic):
        return const(value.item(), dtype or value.dtype)
    if isinstance(value, bool | int | float):
        default = DType.BOOL if isinstance(value, bool) else DType.INT64 if isinstance(value, int) else DType.FLOAT32
        return const(value, dtype or default)
    hint = "; index a tensor to get an element" if isinstance(value, Memory) else ""
    raise Error(f"expected a number or an expression, got {value!r}{hint}")


def _unify(op: str, a: Operand, b: Operand) -> tuple[Expr, Expr]:
    dtype = next((value.dtype for value in (a, b) if isinstance(value, Expr)), None)
    if dtype is None and (isinstance(a, float) or isinstance(b, float)):
        dtype = DType.FLOAT32
    a, b = as_expr(a, dtype), as_expr(b, dtype)
    if a.dtype is not b.dtype:
        raise Error(f"{op} needs operands of one dtype, got {a.dtype} and {b.dtype}; convert one with .astype")
    return a, b


def _numeric(op: str, value: Expr) -> Expr:
    if value.dtype is DType.BOOL:
        raise Error(f"{op} needs numbers, but '{value}' is bool; convert it with .astype")
    return value


def arithmetic(op: str, a: Operand, b: Operand) -> Expr:
    a, b = _unify(op, a, b)
    return make(op, _numeric(op, a).dtype, a, b)


def bitwise(op: str, a: Operand, b: Operand) -> Expr:
    a, b = _unify(op, a, b)
    if a.dtype.is_float:
        raise Error(f"{op} needs bools or integers, got {a.dtype}")
    return make(op, a.dtype, a, b)


def _index_of(value: Expr) -> Index | None:
    if value.op == "index" or (value.op == "const" and value.dtype is DType.INT64 and abs(value.args[0]) < 2**53):
        return indexing.as_index(value.args[0])
    return None


def compare(op: str, a: Operand, b: Operand) -> Expr:
    a, b = _unify(op, a, b)
    left, right = _index_of(a), _index_of(b)
    if left is None or right is None:
        return make(op, DType.BOOL, a, b)
    if op == "eq":
        return below_zero(left - right - 1) & below_zero(right - left - 1)
    return below_zero(left - right - (op == "le"))


def equal(a: Operand, b: Operand) -> Expr:
    """Whether two values are equal at run time. (`==` asks whether they are the same expression.)"""
    return compare("eq", a, b)


def where(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    """`then` if the condition holds, else `otherwise`. A condition on indices may guard a read that is out of range."""
    if not isinstance(condition, Expr) or condition.dtype is not DType.BOOL:
        raise Error(f"where needs a boolean expression, got {condition!r}; for equality use tw.equal, not '=='")
    then, otherwise = _unify("where", then, otherwise)
    return make("select", then.dtype, condition, then, otherwise)


def pick(position: Index, values: Sequence[Operand]) -> Expr:
    """The value at a position in a list."""
    result = as_expr(values[-1] if values else 0)
    for n in reversed(range(len(values) - 1)):
        result = where(position <= n, values[n], result)
    return result


def all_of(conditions: Iterable[Expr]) -> Expr:
    result = TRUE
    for condition in conditions:
        result &= condition
    return result


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    """The conditions that all hold when this one does."""
    if condition.op == "and":
        return (*conjuncts(condition.args[0]), *conjuncts(condition.args[1]))
    if condition.op == "not" and condition.args[0].op == "or":
        return tuple(part for side in condition.args[0].args for part in conjuncts(~side))
    return () if condition is TRUE else (condition,)


def extreme(op: str, a: Operand, b: Operand) -> Expr:
    """`min` or `max`."""
    a, b = _unify(op, a, b)
    return make({"min": "and", "max": "or"}[op] if a.dtype is DType.BOOL else op, a.dtype, a, b)


def function(op: str, x: Operand) -> Expr:
    """A function of one float, such as `sqrt`."""
    x = as_expr(x)
    if not x.dtype.is_float:
        raise Error(f"{op} needs a float, got {x.dtype}; convert it with .astype")
    return make(op, x.dtype, x)


def rounded(x: Expr) -> Expr:
    """The same value, in a form that does not merge into a multiply-add with whatever is later added to it."""
    return _rounded(x, {}) if x.dtype in (DType.FLOAT32, DType.FLOAT64) else x


def _rounded(x: Expr, done: dict[Expr, Expr]) -> Expr:
    """A compiler may fold a negation or a choice away, so the products behind those are rounded too."""
    if x.op == "mul":
        return make("cast", x.dtype, x)
    if x.op not in ("neg", "select"):
        return x
    if x not in done:
        done[x] = make(x.op, x.dtype, *(_rounded(arg, done) if arg.dtype is x.dtype else arg for arg in x.args))
    return done[x]


def whole_power(x: Expr, exponent: int) -> Expr:
    """By squaring and multiplying."""
    result = x if exponent else const(1, x.dtype)
    for bit in f"{abs(exponent):b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return 1 / result if exponent < 0 else result


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Each distinct expression under `roots`, those inside checked indices included, parents first."""
    seen: set[Expr] = set()
    pending = list(roots)[::-1]
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            if node.op not in ("const", "load", "index", "below_zero"):
                pending += node.args[::-1]
            elif indexing.is_checked(node):
                pending += [value for arg in node.args if isinstance(arg, Index) for value in _checked_values(arg)]


def _checked_values(index: Index) -> Iterator[Expr]:
    for atom, _ in index.terms:
        for factor in indexing.factors_of(atom):
            if isinstance(factor, Checked):
                yield factor.value
            elif isinstance(factor, Binary):
                yield from _checked_values(factor.a)
                yield from _checked_values(factor.b)


def loads(roots: Iterable[Expr]) -> list[Expr]:
    return [node for node in walk(roots) if node.op == "load"]
