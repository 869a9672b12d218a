"""Integer expressions for indices and sizes, in one interned normal form.

An `Index` is `const + c1*a1 + c2*a2 + ...` over opaque atoms: loop variables, symbolic sizes, products,
floor divisions, remainders, minima, maxima and checked values. Equal forms are one object, so `is` compares them.
Each caches its numeric bounds. The simplifying `//` and `%` are in `division`, and `comparing` orders sizes.

A size that grows complex is replaced by a `Named` one. So however deep a model is, each of its sizes is a small
expression that can be walked as a tree, and only `definitions` follows a name to the names before it.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import zlib
from collections.abc import Container, Iterable
from typing import TYPE_CHECKING, TypeAlias

from tilewright.errors import Error
from tilewright.ir.interning import InternTable

if TYPE_CHECKING:
    from tilewright.ir.dtype import DTypeLike
    from tilewright.ir.expr import Expr

Uses: TypeAlias = frozenset[object]
"""All that an expression depends on: variables, symbolic sizes, the memory it loads and its check sites."""

_MOST_BINARY_WEIGHT = 16
"""A quotient, a remainder, a minimum or a maximum of sizes gets a name if it has more atoms than this."""
_MOST_SUM_WEIGHT = 40
"""The same for any other size that an operator gives an axis. A name hides terms that might have cancelled."""
_MOST_PRODUCT_WEIGHT = 512
"""Two sizes are named before they are multiplied, if their product would have more atoms than this."""
INT64_LIMIT = 2**63

_serials = itertools.count()
_atoms: InternTable[Atom] = InternTable()
_indices: InternTable[Index] = InternTable()


class Atom:
    """A term that addition cannot see into. `lo` and `hi` are inclusive bounds, infinite where unknown.

    `weight` is the number of atoms that it takes to write this one out in full.
    """

    __slots__ = ("__weakref__", "hi", "lo", "serial", "uses", "weight")

    def __init__(self, lo: float, hi: float, uses: Uses, weight: int = 1) -> None:
        self.serial = next(_serials)
        self.lo, self.hi, self.uses = lo, hi, uses
        self.weight = weight

    @property
    def index(self) -> Index:
        return ordered(((self, 1),), 0)


class Var(Atom):
    """An axis or a loop variable. It runs from 0 to `extent - 1`."""

    __slots__ = ("extent", "name")

    def __init__(self, name: str, extent: IndexLike) -> None:
        self.name, self.extent = name, as_index(extent)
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
        """The highest serial number among the sizes that a run must be given for it."""
        self.guesses: dict[int, int] = {}
        """Its value if every open size were the key, as far as `typical` has asked."""


class Product(Atom):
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
        super().__init__(lo, hi, uses, sum(factor.weight for factor in factors))


class Binary(Atom):
    """`a // b`, `a % b`, `min(a, b)` or `max(a, b)`. A divisor below 1 counts as 1, so that none can trap."""

    __slots__ = ("a", "b", "op")

    def __init__(self, op: str, a: Index, b: Index) -> None:
        self.op, self.a, self.b = op, a, b
        super().__init__(*_binary_bounds(op, a, b), a.uses | b.uses, 1 + a.weight + b.weight)


class Site:
    """A place that can fail at run time, with the message that the user then sees."""

    def __init__(self, message: str) -> None:
        self.message, self.serial = message, next(_serials)


class Checked(Atom):
    """`value` clamped to `[0, extent)`. A value outside reports `site` in the run's status word."""

    __slots__ = ("extent", "site", "value")

    def __init__(self, value: Expr, extent: Index, site: Site) -> None:
        self.value, self.extent, self.site = value, extent, site
        super().__init__(0, max(extent.hi - 1, 0), value.uses | extent.uses | {site})


Terms: TypeAlias = tuple[tuple[Atom, int], ...]


class Index:
    """An integer expression. `+ - * // %` simplify as they build; `< <= > >=` give a boolean `Expr`."""

    __slots__ = ("__weakref__", "const", "hi", "lo", "terms", "uses")
    __array_ufunc__ = None

    def __init__(self, terms: Terms, const: int) -> None:
        self.terms, self.const = terms, const
        lo: float = const
        hi: float = const
        uses: Uses = frozenset()
        for atom, coef in terms:
            lo += coef * (atom.lo if coef > 0 else atom.hi)
            hi += coef * (atom.hi if coef > 0 else atom.lo)
            uses = uses | atom.uses if uses else atom.uses
        self.lo, self.hi, self.uses = lo, hi, uses

    @property
    def atom(self) -> Atom | None:
        """The atom that this index is, if it is nothing more."""
        if len(self.terms) == 1 and not self.const and self.terms[0][1] == 1:
            return self.terms[0][0]
        return None

    @property
    def weight(self) -> int:
        """The number of atoms that it takes to write it out in full."""
        return sum([atom.weight for atom, _ in self.terms])

    @property
    def stride(self) -> int:
        """The largest step by which the value moves; 0 for a constant."""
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
        return ordered(free, self.const), ordered(bound, 0)

    def astype(self, dtype: DTypeLike) -> Expr:
        return expr.from_index(self).astype(dtype)

    def __add__(self, other: IndexLike) -> Index:
        if isinstance(other, Index):
            if self.terms and other.terms:
                return linear(self.terms + other.terms, self.const + other.const)
            return ordered(self.terms or other.terms, self.const + other.const)
        if not hasattr(other, "__index__"):
            return NotImplemented
        return ordered(self.terms, self.const + operator.index(other))

    __radd__ = __add__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: IndexLike) -> Index:
        if isinstance(other, Index):
            if not other.terms:
                return ordered(self.terms, self.const - other.const)
            return linear((*self.terms, *((atom, -coef) for atom, coef in other.terms)), self.const - other.const)
        return self + -operator.index(other) if hasattr(other, "__index__") else NotImplemented

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __mul__(self, other: IndexLike) -> Index:
        if not isinstance(other, Index) and not hasattr(other, "__index__"):
            return NotImplemented
        other = as_index(other)
        if not self.terms:
            self, other = other, self
        if other is ONE:
            return self
        if other.terms and is_size(self) and is_size(other):
            expanded = self.weight * (len(other.terms) + 1) + other.weight * (len(self.terms) + 1)
            if expanded > _MOST_PRODUCT_WEIGHT:
                self, other = _with_named_terms(self), _with_named_terms(other)
        scale = other.const
        scaled = tuple((atom, coef * scale) for atom, coef in self.terms) if scale else ()
        if not other.terms:
            return ordered(scaled, self.const * scale)
        crossed = [(product((*factors_of(a), *factors_of(b))), i * j) for a, i in self.terms for b, j in other.terms]
        return linear((*scaled, *crossed, *((b, j * self.const) for b, j in other.terms)), self.const * scale)

    __rmul__ = __mul__

    def __floordiv__(self, other: IndexLike) -> Index:
        return division.floordiv(self, as_index(other))

    def __rfloordiv__(self, other: int) -> Index:
        return as_index(other) // self

    def __mod__(self, other: IndexLike) -> Index:
        return division.mod(self, as_index(other))

    def __rmod__(self, other: int) -> Index:
        return as_index(other) % self

    def __lt__(self, other: IndexLike | Expr) -> Expr:
        return expr.from_index(self) < other

    def __le__(self, other: IndexLike | Expr) -> Expr:
        return expr.from_index(self) <= other

    def __gt__(self, other: IndexLike | Expr) -> Expr:
        return expr.from_index(self) > other

    def __ge__(self, other: IndexLike | Expr) -> Expr:
        return expr.from_index(self) >= other

    def __bool__(self) -> bool:
        raise Error(f"'{self}' has no truth value while compiling; use tw.where to choose at run time")

    def __repr__(self) -> str:
        from tilewright.ir.printer import format_index

        return format_index(self)


IndexLike: TypeAlias = Index | int
Size: TypeAlias = Index | int
"""An extent: a plain `int` whenever it is static."""


def ordered(terms: Terms, const: int) -> Index:
    """The sum of terms that are in normal form already, as any selection from one index's are."""
    if not terms:
        return _constant(const)
    # Keys hold serial numbers, not atoms, so that a stale entry keeps no tensor alive.
    key = (const, *[(atom.serial, coef) for atom, coef in terms])
    found = _indices.get(key)
    return _indices.add(key, Index(terms, const)) if found is None else found


@functools.lru_cache(maxsize=4096)
def _constant(value: int) -> Index:
    return _indices.add(value, Index((), value))


def linear(terms: Iterable[tuple[Atom, int]], const: int = 0) -> Index:
    """The sum of `coef * atom` over `terms`, plus `const`."""
    merged: dict[int, tuple[Atom, int]] = {}
    for term in terms:
        earlier = merged.get(serial := term[0].serial)
        merged[serial] = term if earlier is None else (term[0], earlier[1] + term[1])
    return ordered(tuple([term for _, term in sorted(merged.items()) if term[1]]), const)


def as_index(value: IndexLike) -> Index:
    if isinstance(value, Index):
        return value
    try:
        return _constant(operator.index(value))
    except TypeError:
        raise Error(f"expected an integer or an index expression, got {value!r}") from None


def as_size(value: IndexLike) -> Size:
    if type(value) is int:
        return value
    index = as_index(value)
    return index if index.terms else index.const


ZERO, ONE = as_index(0), as_index(1)


def dim(name: str) -> Index:
    """A symbolic size. Sizes with the same name are equal."""
    if not isinstance(name, str) or not name:
        raise Error(f"a symbolic size needs a name, got {name!r}")
    return (_atoms.get(name) or _atoms.add(name, Dim(name))).index


def intern_dim(new: Dim) -> Index:
    """Make `dim(new.name)` this very size."""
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


def abbreviated(size: IndexLike) -> Size:
    """The size, with a name in place of its terms if they are many. Operators that add sizes end with this."""
    index = as_index(size)
    return as_size(_with_named_terms(index) if index.weight > _MOST_SUM_WEIGHT else index)


def _with_named_terms(size: Index) -> Index:
    """The constant and the common factor stay outside the name, so that divisibility still shows."""
    if size.weight == 1:
        return size
    stride = size.stride
    terms = tuple((atom, coef // stride) for atom, coef in size.terms)
    return named(ordered(terms, 0)) * stride + size.const


def definitions(uses: Iterable[object], known: Container[object] = ()) -> list[Named]:
    """The named sizes that `uses` need, short of the `known` ones. Each comes after those in its own definition."""
    found: set[Named] = set()
    pending = list(uses)
    while pending:
        item = pending.pop()
        if isinstance(item, Named) and item not in found and item not in known:
            found.add(item)
            pending += item.definition.uses
    return sorted(found, key=lambda size: size.serial)


def given_dims(uses: Iterable[object]) -> set[Dim]:
    """The sizes that a run must take from its inputs or its data, to work out all those among `uses`."""
    reached = set(uses)
    reached.update(*(size.definition.uses for size in definitions(reached)))
    return {item for item in reached if isinstance(item, Dim) and not isinstance(item, Named)}


def binary_of(atom: Atom | None) -> Binary | None:
    """The quotient, remainder, minimum or maximum that the atom is, or that it is the name of."""
    if isinstance(atom, Named):
        atom = atom.definition.atom
    return atom if isinstance(atom, Binary) else None


def factors_of(atom: Atom) -> tuple[Atom, ...]:
    return atom.factors if isinstance(atom, Product) else (atom,)


def product(factors: Iterable[Atom]) -> Atom:
    atoms = tuple(sorted(factors, key=lambda atom: atom.serial))
    key = tuple(atom.serial for atom in atoms)
    return atoms[0] if len(key) == 1 else _atoms.get(key) or _atoms.add(key, Product(atoms))


def binary(op: str, a: Index, b: Index) -> Index:
    """The atom `op(a, b)` with no simplification; or its name, if it is a complex size."""
    result = plain_binary(op, a, b)
    return named(result) if result.terms[0][0].weight > _MOST_BINARY_WEIGHT and is_size(result) else result


def plain_binary(op: str, a: Index, b: Index) -> Index:
    """The atom `op(a, b)` as it stands."""
    key = (op, id(a), id(b))
    return (_atoms.get(key) or _atoms.add(key, Binary(op, a, b))).index


def checked(value: Expr, extent: Index, site: Site) -> Index:
    key = ("checked", id(value), id(extent), id(site))
    return (_atoms.get(key) or _atoms.add(key, Checked(value, extent, site))).index


def is_checked(part: Atom | Index | Expr) -> bool:
    """Whether it holds an index that is checked at run time."""
    return Site in map(type, part.uses)


def _binary_bounds(op: str, a: Index, b: Index) -> tuple[float, float]:
    if op == "min":
        return min(a.lo, b.lo), min(a.hi, b.hi)
    if op == "max":
        return max(a.lo, b.lo), max(a.hi, b.hi)
    least, most = max(b.lo, 1), max(b.hi, 1)
    if op == "mod":
        return 0, min(a.hi, most - 1) if a.lo >= 0 else most - 1
    corners = [x if math.isinf(x) else x // d for x in (a.lo, a.hi) for d in (least, most)]
    return min(corners), max(corners)


def tight_bounds(x: Index) -> tuple[float, float]:
    """Bounds that also see that `n // 4 * 4` stays close to `n`."""
    lo, hi = x.lo, x.hi
    if math.isinf(lo) and math.isinf(hi):
        for atom, coef in x.terms:
            inner = binary_of(atom)
            if inner and inner.op == "div" and not inner.b.terms and coef % inner.b.const == 0:
                x += (inner.a - inner.a % inner.b) * (coef // inner.b.const) - atom.index * coef
    return max(lo, x.lo), min(hi, x.hi)


def _extreme(op: str, a: IndexLike, b: IndexLike) -> Index:
    a, b = as_index(a), as_index(b)
    gap = a - b
    lo, hi = tight_bounds(gap)
    if hi <= 0 or lo >= 0:
        return a if (hi <= 0) == (op == "min") else b
    for this, other in ((a, b), (b, a)):
        if (inner := binary_of(this.atom)) and inner.op == op and (other is inner.a or other is inner.b):
            return this
    if is_size(a) and is_size(b) and (simpler := comparing.simpler_extreme(op, a, b)) is not None:
        return simpler
    return binary(op, a, b) if gap.terms[0][1] > 0 else binary(op, b, a)


def minimum(a: IndexLike, b: IndexLike) -> Index:
    return _extreme("min", a, b)


def maximum(a: IndexLike, b: IndexLike) -> Index:
    return _extreme("max", a, b)


def ceil_div(a: IndexLike, b: IndexLike) -> Size:
    return as_size((as_index(a) + b - 1) // b)


def volume(sizes: Iterable[IndexLike]) -> Size:
    """The product of `sizes`."""
    total: Size = 1
    for size in sizes:
        total = total * size
    return as_size(total)


# Index's operators call these modules, which are built on all of the above.
from tilewright.ir import comparing, division, expr  # noqa: E402
