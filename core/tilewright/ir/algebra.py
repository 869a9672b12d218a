"""`Index` and `Expr`, the two kinds of symbolic value, and all that their Python operators need.

They share a module because each can hold the other. An `Expr` loads an element at an `Index`, comparing two indices
gives an `Expr`, and an index that comes from data holds the `Expr` that it was read from. The rest of the compiler
imports these names from `ir.index` and `ir.expr`, which add the functions that are built on them.

Both kinds are interned. Values with the same structure are one object, so `is` compares them.

The parts below are, in order: atoms, indices, the division of indices, expressions, and the text of both kinds.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import operator
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import Error
from tilewright.ir.dtype import DType, DTypeLike, as_dtype
from tilewright.ir.interning import InternTable

Uses: TypeAlias = frozenset[object]
"""All that a value depends on: variables, symbolic sizes, the memory that it loads, and the sites of its checks."""

INT64_LIMIT = 2**63

_MAX_BINARY_COMPLEXITY = 16
"""A quotient, a remainder, a minimum or a maximum of sizes gets a name if it has more atoms than this."""
_MAX_PRODUCT_COMPLEXITY = 512
"""Two sizes are named before they are multiplied, if their product would have more atoms than this."""
_MAX_MERGED_DIVISOR = 2**40
"""Divisions in a row become one only up to this divisor, so that a long chain's constants still fit 64 bits."""

_NO_USES: Uses = frozenset()
_serials = itertools.count()
_atoms: InternTable[Atom] = InternTable()
_indices: InternTable[Index] = InternTable()
_expressions: InternTable[Expr] = InternTable()


# Atoms are the terms of an index.


class Atom:
    """A term of an index that addition cannot see into.

    `lo` and `hi` are its inclusive bounds, which are infinite where they are unknown. `complexity` is the number of
    atoms that it takes to write this one out in full. `serial` rises with each new atom, and orders an index's terms.
    """

    __slots__ = ("__weakref__", "complexity", "hi", "lo", "serial", "uses")

    def __init__(self, lo: float, hi: float, uses: Uses, complexity: int = 1) -> None:
        self.serial = next(_serials)
        self.lo, self.hi = lo, hi
        self.uses = uses
        self.complexity = complexity

    @property
    def index(self) -> Index:
        """The index that consists of this atom alone."""
        return from_sorted_terms(((self, 1),), 0)


class Var(Atom):
    """An axis or a loop variable. It runs from 0 to `extent - 1`."""

    __slots__ = ("extent", "name")

    def __init__(self, name: str, extent: IndexLike) -> None:
        self.name = name
        self.extent = as_index(extent)
        super().__init__(0, max(self.extent.hi - 1, 0), frozenset((self,)))

    def __repr__(self) -> str:
        return self.name


class Dim(Atom):
    """A size that is known only at run time."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name
        super().__init__(0, math.inf, frozenset((self,)))


class Named(Dim):
    """A complex size under a short name. A kernel takes it as an argument, and a run works it out once.

    Its `uses` hold only itself. Unlike the size of an input's axis, it may be negative.
    """

    __slots__ = ("definition", "guesses", "newest")

    def __init__(self, name: str, definition: Index) -> None:
        super().__init__(name)
        self.definition = definition
        self.lo = min(definition.lo, INT64_LIMIT) if definition.lo > -INT64_LIMIT else -math.inf
        self.hi = max(definition.hi, -INT64_LIMIT) if definition.hi < INT64_LIMIT else math.inf
        dims = (used for used in definition.uses if isinstance(used, Dim))
        self.newest: int = max(dim.newest if isinstance(dim, Named) else dim.serial for dim in dims)
        """The highest serial number among the sizes that a run must be given to work this one out."""
        self.guesses: dict[int, int] = {}
        """A cache for `typical`. It maps a guess to this size's value if every open size were that guess."""


class ProductAtom(Atom):
    """Two or more atoms multiplied."""

    __slots__ = ("factors",)

    def __init__(self, factors: tuple[Atom, ...]) -> None:
        self.factors = factors
        lo: float = 1
        hi: float = 1
        for factor in factors:
            corners = [a * b if a and b else 0 for a in (lo, hi) for b in (factor.lo, factor.hi)]
            lo, hi = min(corners), max(corners)
        uses: Uses = frozenset().union(*(factor.uses for factor in factors))
        super().__init__(lo, hi, uses, sum(factor.complexity for factor in factors))


class Binary(Atom):
    """`a // b`, `a % b`, `min(a, b)` or `max(a, b)`. A divisor below 1 counts as 1, so that no division can trap."""

    __slots__ = ("a", "b", "op")

    def __init__(self, op: str, a: Index, b: Index) -> None:
        self.op = op
        self.a, self.b = a, b
        super().__init__(*_binary_bounds(op, a, b), a.uses | b.uses, 1 + a.complexity + b.complexity)


def _binary_bounds(op: str, a: Index, b: Index) -> tuple[float, float]:
    if op == "min":
        return min(a.lo, b.lo), min(a.hi, b.hi)
    if op == "max":
        return max(a.lo, b.lo), max(a.hi, b.hi)
    smallest_divisor = max(b.lo, 1)
    largest_divisor = max(b.hi, 1)
    if op == "mod":
        return 0, min(a.hi, largest_divisor - 1) if a.lo >= 0 else largest_divisor - 1
    corners = [x if math.isinf(x) else x // d for x in (a.lo, a.hi) for d in (smallest_divisor, largest_divisor)]
    return min(corners), max(corners)


class Site:
    """A place that can fail at run time, with the message that the user then sees."""

    def __init__(self, message: str) -> None:
        self.message = message
        self.serial = next(_serials)


class Checked(Atom):
    """An index from data: `value` clamped to `[0, extent)`. A value outside reports `site` in the run's status word."""

    __slots__ = ("extent", "site", "value")

    def __init__(self, value: Expr, extent: Index, site: Site) -> None:
        self.value = value
        self.extent = extent
        self.site = site
        super().__init__(0, max(extent.hi - 1, 0), value.uses | extent.uses | {site})


# An index is a sum of atoms, each with a coefficient, and a constant.

Terms: TypeAlias = tuple[tuple[Atom, int], ...]


class Index:
    """An integer expression. `+ - * // %` simplify as they build; `< <= > >=` give a boolean `Expr`."""

    __slots__ = ("__weakref__", "const", "hi", "lo", "terms", "uses")
    __array_ufunc__ = None

    def __init__(self, terms: Terms, const: int) -> None:
        self.terms = terms
        self.const = const
        lo: float = const
        hi: float = const
        uses = _NO_USES
        for atom, coef in terms:
            if coef > 0:
                lo += coef * atom.lo
                hi += coef * atom.hi
            else:
                lo += coef * atom.hi
                hi += coef * atom.lo
            uses = uses | atom.uses if uses else atom.uses
        self.lo = lo
        self.hi = hi
        self.uses = uses

    @property
    def atom(self) -> Atom | None:
        """The one atom that this index consists of, or None if there is more to it."""
        if len(self.terms) == 1 and not self.const and self.terms[0][1] == 1:
            return self.terms[0][0]
        return None

    @property
    def complexity(self) -> int:
        """The number of atoms that it takes to write this index out in full."""
        return sum([atom.complexity for atom, _ in self.terms])

    @property
    def stride(self) -> int:
        """The greatest common divisor of the coefficients, so the value moves by multiples of it; 0 for a constant."""
        return math.gcd(*(coef for _, coef in self.terms))

    def coefficient(self, var: Atom) -> int | None:
        """How far the value moves when `var` grows by one, or None if that is not a constant."""
        found = 0
        for atom, coef in self.terms:
            if atom is var:
                found = coef
            elif var in atom.uses:
                return None
        return found

    def partition(self, inner: Iterable[object]) -> tuple[Index, Index]:
        """Split into the terms that use none of `inner` (with the constant), and the terms that do."""
        inner = inner if isinstance(inner, set | frozenset | dict) else frozenset(inner)
        free = tuple(term for term in self.terms if term[0].uses.isdisjoint(inner))
        bound = tuple(term for term in self.terms if not term[0].uses.isdisjoint(inner))
        return from_sorted_terms(free, self.const), from_sorted_terms(bound, 0)

    def astype(self, dtype: DTypeLike) -> Expr:
        return from_index(self).astype(dtype)

    def __add__(self, other: IndexLike) -> Index:
        if type(other) is int:
            return from_sorted_terms(self.terms, self.const + other) if other else self
        if isinstance(other, Index):
            if self.terms and other.terms:
                return linear(self.terms + other.terms, self.const + other.const)
            return from_sorted_terms(self.terms or other.terms, self.const + other.const)
        if not hasattr(other, "__index__"):
            return NotImplemented
        return from_sorted_terms(self.terms, self.const + operator.index(other))

    __radd__ = __add__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: IndexLike) -> Index:
        if isinstance(other, Index):
            if not other.terms:
                return from_sorted_terms(self.terms, self.const - other.const)
            return linear([*self.terms, *[(atom, -coef) for atom, coef in other.terms]], self.const - other.const)
        return self + -operator.index(other) if hasattr(other, "__index__") else NotImplemented

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __mul__(self, other: IndexLike) -> Index:
        if type(other) is int and other:
            if other == 1:
                return self
            return from_sorted_terms(tuple([(atom, coef * other) for atom, coef in self.terms]), self.const * other)
        if not isinstance(other, Index) and not hasattr(other, "__index__"):
            return NotImplemented
        other = as_index(other)
        if not self.terms:
            self, other = other, self
        if other is ONE:
            return self
        if other.terms and is_size(self) and is_size(other):
            complexity = self.complexity * (len(other.terms) + 1) + other.complexity * (len(self.terms) + 1)
            if complexity > _MAX_PRODUCT_COMPLEXITY:
                self = with_named_terms(self)
                other = with_named_terms(other)
        scale = other.const
        scaled = tuple([(atom, coef * scale) for atom, coef in self.terms]) if scale else ()
        if not other.terms:
            return from_sorted_terms(scaled, self.const * scale)
        crossed = [(product((*factors_of(a), *factors_of(b))), i * j) for a, i in self.terms for b, j in other.terms]
        return linear((*scaled, *crossed, *((b, j * self.const) for b, j in other.terms)), self.const * scale)

    __rmul__ = __mul__

    def __floordiv__(self, other: IndexLike) -> Index:
        return _floordiv(self, as_index(other))

    def __rfloordiv__(self, other: int) -> Index:
        return as_index(other) // self

    def __mod__(self, other: IndexLike) -> Index:
        return _mod(self, as_index(other))

    def __rmod__(self, other: int) -> Index:
        return as_index(other) % self

    def __lt__(self, other: IndexLike | Expr) -> Expr:
        return from_index(self) < other

    def __le__(self, other: IndexLike | Expr) -> Expr:
        return from_index(self) <= other

    def __gt__(self, other: IndexLike | Expr) -> Expr:
        return from_index(self) > other

    def __ge__(self, other: IndexLike | Expr) -> Expr:
        return from_index(self) >= other

    def __bool__(self) -> bool:
        raise Error(f"'{self}' has no truth value while compiling; use tw.where to choose at run time")

    def __repr__(self) -> str:
        return _format_index(self)


IndexLike: TypeAlias = Index | int


def from_sorted_terms(terms: Terms, const: int) -> Index:
    """The index with these terms, which must be sorted and distinct already, as any selection from one index's are."""
    if not terms:
        return _constant_index(const)
    # Keys hold serial numbers, not atoms, so that a stale entry keeps no tensor alive.
    numbers = [const]
    for atom, coef in terms:
        numbers += atom.serial, coef
    key = tuple(numbers)
    if (reference := _indices.reference(key)) is not None and (found := reference()) is not None:
        return found
    return _indices.add(key, Index(terms, const))


@functools.lru_cache(maxsize=4096)
def _constant_index(value: int) -> Index:
    return _indices.add(value, Index((), value))


def linear(terms: Iterable[tuple[Atom, int]], const: int = 0) -> Index:
    """The sum of `coef * atom` over `terms`, plus `const`. The terms may come in any order, and may repeat."""
    merged: dict[int, tuple[Atom, int]] = {}
    for term in terms:
        serial = term[0].serial
        earlier = merged.get(serial)
        merged[serial] = term if earlier is None else (term[0], earlier[1] + term[1])
    kept = []
    for serial in sorted(merged):
        if (term := merged[serial])[1]:
            kept.append(term)
    return from_sorted_terms(tuple(kept), const)


def as_index(value: IndexLike) -> Index:
    if isinstance(value, Index):
        return value
    try:
        return _constant_index(operator.index(value))
    except TypeError:
        raise Error(f"expected an integer or an index expression, got {value!r}") from None


ZERO = as_index(0)
ONE = as_index(1)


def dim(name: str) -> Index:
    """A symbolic size. Sizes with the same name are equal."""
    if not isinstance(name, str) or not name:
        raise Error(f"a symbolic size needs a name, got {name!r}")
    return (_atoms.get(name) or _atoms.add(name, Dim(name))).index


def intern_dim(new: Dim) -> Index:
    """Register a size of a special kind, so that `dim(new.name)` gives this very object."""
    return _atoms.add(new.name, new).index


def is_size(index: Index) -> bool:
    """Whether the index depends on nothing but symbolic sizes."""
    return all(isinstance(used, Dim) for used in index.uses)


def named(definition: Index, name: str = "") -> Index:
    """The one `Named` size with this definition. By default its name is a checksum of the definition's text."""
    key = ("named", id(definition))
    found = _atoms.get(key)
    if found is None:
        name = name or f"size_{zlib.crc32(ascii(definition).encode()):08x}"
        found = _atoms.add(key, Named(name, definition))
    return found.index


def with_named_terms(size: Index) -> Index:
    """The size with one name in place of its terms.

    The constant and the common factor stay outside the name, so that it still shows what the size is divisible by.
    """
    if size.complexity == 1:
        return size
    stride = size.stride
    terms = tuple((atom, coef // stride) for atom, coef in size.terms)
    return named(from_sorted_terms(terms, 0)) * stride + size.const


def factors_of(atom: Atom) -> tuple[Atom, ...]:
    """The factors of a product. Any other atom is its own one factor."""
    return atom.factors if isinstance(atom, ProductAtom) else (atom,)


def product(factors: Iterable[Atom]) -> Atom:
    """The atom that is the product of one or more others."""
    atoms = tuple(sorted(factors, key=lambda atom: atom.serial))
    key = tuple(atom.serial for atom in atoms)
    return atoms[0] if len(key) == 1 else _atoms.get(key) or _atoms.add(key, ProductAtom(atoms))


def monomial(factors: Sequence[Atom], coef: int) -> Index:
    """The product of a coefficient and any number of atoms."""
    return product(factors).index * coef if factors else as_index(coef)


def binary(op: str, a: Index, b: Index) -> Index:
    """The atom `op(a, b)`, with no simplification. If that is a complex size, the result is a name for it."""
    result = plain_binary(op, a, b)
    is_complex = result.terms[0][0].complexity > _MAX_BINARY_COMPLEXITY
    return named(result) if is_complex and is_size(result) else result


def plain_binary(op: str, a: Index, b: Index) -> Index:
    """The atom `op(a, b)`, which is neither simplified nor named."""
    key = (op, id(a), id(b))
    return (_atoms.get(key) or _atoms.add(key, Binary(op, a, b))).index


def checked(value: Expr, extent: Index, site: Site) -> Index:
    """An index from data, which a run checks to lie in `[0, extent)`."""
    key = ("checked", id(value), id(extent), id(site))
    return (_atoms.get(key) or _atoms.add(key, Checked(value, extent, site))).index


# Floor division and remainder are simplified by bounds and divisibility: (4*i + j) // 4 is i when 0 <= j < 4.
# Both reduce their operands by the same steps, so a quotient and its remainder always match up.


def _floordiv(x: Index, divisor: Index) -> Index:
    quotient, rest = _take_multiples(x, divisor)
    if rest is ZERO:
        return quotient
    if divisor.terms:
        return quotient if _is_below(rest, divisor) else quotient + binary("div", rest, divisor)
    d = divisor.const
    if _has_constant_quotient(rest, d):
        return quotient + int(rest.lo // d)
    if split := _split_at_common_step(rest, d):
        step, high, _ = split
        return quotient + high // (d // step)
    if len(rest.terms) == 1 and rest.terms[0][1] == 1 and (inner := _as_constant_division(rest.terms[0][0])):
        if inner.op == "div" and inner.b.const * d <= _MAX_MERGED_DIVISOR:
            return quotient + (inner.a + rest.const * inner.b.const) // (inner.b.const * d)
        if inner.op == "mod" and not rest.const and inner.b.const % d == 0:
            return quotient + inner.a // d % (inner.b.const // d)
    return quotient + binary("div", rest, divisor)


def _mod(x: Index, divisor: Index) -> Index:
    _, rest = _take_multiples(x, divisor)
    if rest is ZERO:
        return rest
    if divisor.terms:
        return rest if _is_below(rest, divisor) else binary("mod", rest, divisor)
    d = divisor.const
    if _has_constant_quotient(rest, d):
        return rest - int(rest.lo // d) * d
    if split := _split_at_common_step(rest, d):
        step, high, low = split
        return high % (d // step) * step + low
    if rest.atom and (inner := _as_constant_division(rest.atom)) and inner.op == "mod" and inner.b.const % d == 0:
        return inner.a % d
    return binary("mod", rest, divisor)


def _as_constant_division(atom: Atom) -> Binary | None:
    """The atom, if it is a quotient or a remainder with a constant divisor."""
    return atom if isinstance(atom, Binary) and atom.op in ("div", "mod") and not atom.b.terms else None


def _has_constant_quotient(x: Index, d: int) -> bool:
    """Whether `x // d` is the same for every value between x's bounds."""
    return not math.isinf(x.lo) and not math.isinf(x.hi) and x.lo // d == x.hi // d


def _take_multiples(x: Index, divisor: Index) -> tuple[Index, Index]:
    """Write x as `quotient * divisor + rest`, moving every term that is plainly a multiple into the quotient."""
    if not divisor.terms:
        d = divisor.const
        if d <= 0:
            raise Error(f"an index can be divided only by a positive number, not by {d}")
        multiples = tuple([(atom, coef // d) for atom, coef in x.terms if coef % d == 0])
        left = tuple([term for term in x.terms if term[1] % d]) if multiples else x.terms
        return from_sorted_terms(multiples, x.const // d), from_sorted_terms(left, x.const % d)
    leading, leading_coef = max(divisor.terms, key=lambda term: len(factors_of(term[0])))
    needed = factors_of(leading)
    quotient = ZERO
    for atom, coef in x.terms:
        others = list(factors_of(atom))
        if coef % leading_coef == 0 and all(others.count(factor) >= needed.count(factor) for factor in needed):
            for factor in needed:
                others.remove(factor)
            quotient += monomial(others, coef // leading_coef)
    rest = x - quotient * divisor
    return (quotient, rest) if len(rest.terms) < len(x.terms) else (ZERO, x)


def _split_at_common_step(x: Index, d: int) -> tuple[int, Index, Index] | None:
    """Write x as `step * high + low`, where step divides d and `0 <= low < step`."""
    for step in sorted({math.gcd(coef, d) for _, coef in x.terms} - {1}, reverse=True):
        high, low = _take_multiples(x, as_index(step))
        if _has_constant_quotient(low, step):
            carry = int(low.lo // step)
            return step, high + carry, low - carry * step
    return None


def _is_below(x: Index, size: Index) -> bool:
    """Whether `0 <= x < size` follows from the extents of x's variables."""
    if x.lo < 0:
        return False
    largest = as_index(x.const)
    for atom, coef in x.terms:
        if coef < 0:
            return False
        term = as_index(coef)
        for factor in factors_of(atom):
            if factor.lo < 0:
                return False
            if isinstance(factor, Var):
                term *= factor.extent - 1
            elif isinstance(factor, Binary) and factor.op == "mod":
                term *= factor.b - 1
            else:
                term *= factor.index
        largest += term
    return (largest - size).hi < 0


# An expression is the value of one element of a tensor.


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
    A cast to a storage-only integer keeps the low bits of the cast to int32. One to a storage-only float rounds as
    ml_dtypes does.
    """

    __slots__ = ("__weakref__", "args", "depth", "dtype", "op", "uses")
    __array_ufunc__ = None

    def __init__(self, op: str, dtype: DType, args: tuple[Any, ...]) -> None:
        self.op = op
        self.dtype = dtype
        self.args = args
        uses = _NO_USES
        depth = 0
        for arg in () if op == "const" else args:
            if isinstance(arg, Expr) and arg.depth > depth:
                depth = arg.depth
            more = frozenset((arg,)) if isinstance(arg, Memory) else arg.uses
            if not more <= uses:  # Expressions share their sets where they can, which leaves less to collect.
                uses = more if uses <= more else uses | more
        self.uses = uses
        self.depth: int = 1 + depth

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
        return make("neg", _require_numeric("-", self).dtype, self)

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

    def __lshift__(self, count: Operand) -> Expr:
        return _shift("shl", self, count)

    def __rshift__(self, count: Operand) -> Expr:
        return _shift("shr", self, count)

    def __invert__(self) -> Expr:
        if self.dtype.is_float:
            raise Error(f"'~' needs a bool or an integer, but '{self}' is {self.dtype}")
        return make("not", self.dtype, self)

    def __bool__(self) -> bool:
        raise Error(f"'{self}' has no truth value while compiling; use tw.where, '&' and '|'")

    def __repr__(self) -> str:
        return _format_expr(self)


Operand: TypeAlias = Expr | Index | int | float | bool


def make(op: str, dtype: DType, *args: Any) -> Expr:
    """The expression `op(*args)`, with conditions that are already decided folded away. No type is checked."""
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
    if (reference := _expressions.reference(key)) is not None and (found := reference()) is not None:
        return found
    return _expressions.add(key, Expr(op, dtype, args))


def const(value: float, dtype: DTypeLike) -> Expr:
    """A literal of the given type."""
    dtype = as_dtype(dtype)
    if dtype.widened is not dtype and dtype.widened.is_float:
        with np.errstate(over="ignore"):
            value = float(np.array(float(value)).astype(dtype.numpy))
    elif dtype.is_float:
        value = ctypes.c_float(value).value if dtype is DType.FLOAT32 else float(value)
    elif not (math.isfinite(value) and value == int(value) and dtype.lowest <= value <= dtype.highest):
        raise Error(f"{value!r} is not a value of {dtype}; convert the other operand with .astype first")
    else:
        value = bool(value) if dtype is DType.BOOL else int(value)
    key = (dtype, repr(value))
    found = _expressions.get(key)
    return _expressions.add(key, Expr("const", dtype, (value,))) if found is None else found


TRUE = const(True, DType.BOOL)
FALSE = const(False, DType.BOOL)


def from_index(index: Index) -> Expr:
    """The value of an index, as an int64 expression."""
    return make("index", DType.INT64, index)


def below_zero(index: Index) -> Expr:
    """The condition `index < 0`. Every comparison of two indices is kept in this form."""
    return make("below_zero", DType.BOOL, index)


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


def unify(op: str, a: Operand, b: Operand) -> tuple[Expr, Expr]:
    """The two operands of `op` as expressions of one dtype. A plain number takes the dtype of the other operand."""
    dtype = next((value.dtype for value in (a, b) if isinstance(value, Expr)), None)
    if dtype is None and (isinstance(a, float) or isinstance(b, float)):
        dtype = DType.FLOAT32
    a, b = as_expr(a, dtype), as_expr(b, dtype)
    if a.dtype is not b.dtype:
        raise Error(f"{op} needs operands of one dtype, got {a.dtype} and {b.dtype}; convert one with .astype")
    return a, b


def _require_numeric(op: str, value: Expr) -> Expr:
    if value.dtype is DType.BOOL:
        raise Error(f"{op} needs numbers, but '{value}' is bool; convert it with .astype")
    if value.dtype.is_storage_only:
        raise Error(f"{op} cannot take {value.dtype}, which is only for storage; cast it to {value.dtype.widened}")
    return value


def arithmetic(op: str, a: Operand, b: Operand) -> Expr:
    a, b = unify(op, a, b)
    return make(op, _require_numeric(op, a).dtype, a, b)


def bitwise(op: str, a: Operand, b: Operand) -> Expr:
    a, b = unify(op, a, b)
    if a.dtype.is_float or a.dtype.is_storage_only:
        raise Error(f"{op} needs bools or integers, got {a.dtype}")
    return make(op, a.dtype, a, b)


def _shift(op: str, value: Expr, count: Operand) -> Expr:
    """Shift an integer. A count that is not a number is taken modulo the integer's width."""
    if not value.dtype.is_integer or value.dtype.is_storage_only:
        raise Error(f"a shift needs an integer, but '{value}' is {value.dtype}; convert it with .astype")
    width = value.dtype.bits
    if not isinstance(count, int):
        return bitwise(op, value, as_expr(count, value.dtype) & width - 1)
    if not 0 <= count < width:
        raise Error(f"a shift of {value.dtype} must be by 0 to {width - 1} bits, not {count}")
    return bitwise(op, value, count) if count else value


def _as_exact_index(value: Expr) -> Index | None:
    """The expression as an index, if it is one, or is an int64 constant that an index's bounds hold exactly."""
    if value.op == "index" or (value.op == "const" and value.dtype is DType.INT64 and abs(value.args[0]) < 2**53):
        return as_index(value.args[0])
    return None


def compare(op: str, a: Operand, b: Operand) -> Expr:
    a, b = unify(op, a, b)
    left, right = _as_exact_index(a), _as_exact_index(b)
    if left is None or right is None:
        return make(op, DType.BOOL, a, b)
    if op == "eq":
        return below_zero(left - right - 1) & below_zero(right - left - 1)
    return below_zero(left - right - (op == "le"))


# The text of indices and expressions reads like Python, but is only for people.

_INFIX = {
    "lt": ("<", 1), "le": ("<=", 1), "eq": ("==", 1), "or": ("|", 2), "xor": ("^", 3), "and": ("&", 4),
    "shl": ("<<", 5), "shr": (">>", 5), "add": ("+", 6), "sub": ("-", 6), "mul": ("*", 7), "div": ("/", 7),
}  # fmt: skip
"""The symbol and the precedence of each infix operation."""
_UNARY_PRECEDENCE = 8


def _format_index(index: Index) -> str:
    alone = index.atom is not None
    terms = sorted((coef < 0, -abs(coef), _format_atom(atom, alone)) for atom, coef in index.terms)
    parts = [(negative, name if scale == -1 else f"{name}*{-scale}") for negative, scale, name in terms]
    if index.const or not parts:
        parts.append((index.const < 0, str(abs(index.const))))
    return format_sum(parts)


def format_sum(parts: Iterable[tuple[bool, str]]) -> str:
    """Join terms with plus and minus signs. Each part says whether it is subtracted, and gives its text."""
    text = "".join(f" {'-' if negative else '+'} {part}" for negative, part in parts)
    return text[3:] if text[1] == "+" else f"-{text[3:]}"


def _format_atom(atom: Atom, alone: bool = False) -> str:
    if isinstance(atom, Var | Dim):
        return atom.name
    if isinstance(atom, ProductAtom):
        return "*".join(sorted(map(_format_atom, atom.factors)))
    if isinstance(atom, Checked):
        return f"checked({atom.value}, {atom.extent})"
    assert isinstance(atom, Binary)
    if atom.op in ("min", "max"):
        return f"{atom.op}({atom.a}, {atom.b})"
    text = f"{_format_operand(atom.a)} {'//' if atom.op == 'div' else '%'} {_format_operand(atom.b)}"
    return text if alone else f"({text})"


def _format_operand(index: Index) -> str:
    return str(index) if not index.terms or isinstance(index.atom, Var | Dim) else f"({index})"


def format_guard(index: Index) -> str:
    """The text of the condition `index < 0`, with the negative terms moved to the right-hand side."""
    left = linear(term for term in index.terms if term[1] > 0)
    right = left - index
    return f"{left} < {right}" if left.terms else f"{right - right.const} >= {1 - right.const}"


def _format_expr(node: Expr, context: int = 0) -> str:
    """`context` is the precedence of the operation around this one, and decides whether it needs parentheses."""
    op, args = node.op, node.args
    if op in _INFIX:
        symbol, precedence = _INFIX[op]
        text = f"{_format_expr(args[0], precedence)} {symbol} {_format_expr(args[1], precedence + 1)}"
    elif op == "below_zero":
        text = format_guard(args[0])
        precedence = 1
    elif op == "index":
        return _format_operand(args[0]) if context else str(args[0])
    elif op == "const":
        return str(np.array(args[0], node.dtype.numpy))
    elif op == "load":
        return f"{args[0].name}[{_format_list(args[1:]) or '()'}]"
    elif op in ("neg", "not"):
        return f"{'-' if op == 'neg' else '~'}{_format_expr(args[0], _UNARY_PRECEDENCE)}"
    else:
        return f"{ {'cast': node.dtype, 'select': 'where'}.get(op, op) }({_format_list(args)})"
    return f"({text})" if precedence < context else text


def _format_list(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
