"""Integer expressions for indices and sizes, in one interned normal form.

An `Index` is `const + c1*a1 + c2*a2 + ...` over opaque atoms: loop variables, symbolic sizes, products,
floor divisions, remainders, minima, maxima and checked values. Equal forms are one object, so `is` compares them.
Each caches its numeric bounds. The classes and their operators are defined in `ir.algebra`. This module adds the
functions that are built on those, such as `minimum` and `maximum`.

A size that grows complex is replaced by a `Named` one. So however deep a model is, each of its sizes is a small
expression that can be walked as a tree, and only `definitions` follows a name to the names before it.
"""

import math
from collections.abc import Container, Iterable
from typing import TypeAlias

from tilewright.ir.algebra import (
    INT64_LIMIT,
    ONE,
    ZERO,
    Atom,
    Binary,
    Checked,
    Dim,
    Expr,
    Index,
    IndexLike,
    Named,
    ProductAtom,
    Site,
    Terms,
    Uses,
    Var,
    as_index,
    binary,
    checked,
    dim,
    factors_of,
    from_sorted_terms,
    intern_dim,
    is_size,
    linear,
    monomial,
    named,
    plain_binary,
    product,
    with_named_terms,
)

__all__ = [
    "INT64_LIMIT", "ONE", "VOUCHED", "ZERO", "Atom", "Binary", "Checked", "Dim", "Index", "IndexLike", "Named",
    "ProductAtom", "Site", "Size", "Terms", "Uses", "Var", "abbreviated", "as_index", "as_size", "binary", "binary_of",
    "ceil_div", "checked", "definitions", "dim", "factors_of", "from_sorted_terms", "given_dims", "intern_dim",
    "is_checked", "is_nonnegative", "is_size", "linear", "maximum", "minimum", "monomial", "named", "plain_binary",
    "product", "tight_bounds", "volume", "vouched",
]  # fmt: skip

Size: TypeAlias = Index | int
"""The extent of an axis or a loop. It is a plain `int` whenever it is static."""

VOUCHED = Site("an index from data is out of the range that its compute vouched for")
"""The site of every index that `vouched` makes."""

_MAX_SUM_COMPLEXITY = 40
"""The size of an axis gets a name if it has more atoms than this. A name hides terms that might have cancelled."""
_PROOF_DEPTH = 4
"""How many minima, maxima and quotients one proof may look into, so that its cost does not grow with the model."""


def as_size(value: IndexLike) -> Size:
    """The value as a plain `int` if it is static, and as an `Index` otherwise."""
    if type(value) is int:
        return value
    index = as_index(value)
    return index if index.terms else index.const


def ceil_div(a: IndexLike, b: IndexLike) -> Size:
    """The quotient `a / b`, rounded up."""
    return as_size((as_index(a) + b - 1) // b)


def volume(sizes: Iterable[IndexLike]) -> Size:
    """The product of `sizes`."""
    total: Size = 1
    for size in sizes:
        total = total * size
    return as_size(total)


def abbreviated(size: IndexLike) -> Size:
    """The size, with a name in place of its terms if they are many. Operators that add sizes end with this."""
    index = as_index(size)
    return as_size(with_named_terms(index) if index.complexity > _MAX_SUM_COMPLEXITY else index)


def definitions(uses: Iterable[object], known: Container[object] = ()) -> list[Named]:
    """The named sizes that `uses` need, except the `known` ones. Each comes after those in its own definition."""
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


def is_checked(part: Atom | Index | Expr) -> bool:
    """Whether an atom, an index or an expression holds an index that is checked at run time."""
    return Site in map(type, part.uses)


def vouched(value: Expr, extent: IndexLike) -> Index:
    """An index from data that a template knows to lie in `[0, extent)`, wherever the variables in it are in range.

    It is read once, ahead of the loops that use it, so it costs nothing inside them and may even end them early.
    """
    return checked(value.astype("int64"), as_index(extent), VOUCHED)


def tight_bounds(x: Index) -> tuple[float, float]:
    """The bounds of x. Unlike `x.lo` and `x.hi`, these take into account that `n // 4 * 4` stays close to `n`."""
    lo, hi = x.lo, x.hi
    if math.isinf(lo) and math.isinf(hi):
        for atom, coef in x.terms:
            inner = binary_of(atom)
            if inner and inner.op == "div" and not inner.b.terms and coef % inner.b.const == 0:
                x += (inner.a - inner.a % inner.b) * (coef // inner.b.const) - atom.index * coef
    return max(lo, x.lo), min(hi, x.hi)


def is_nonnegative(x: Index, depth: int = _PROOF_DEPTH) -> bool:
    """Whether `x >= 0` can be proven. The newest minimum, maximum or quotient is replaced by what bounds it."""
    if x.lo >= 0:
        return True
    if x.hi < 0 or depth == 0:
        return False
    for atom, coef in reversed(x.terms):
        inner = binary_of(atom)
        if inner is None:
            continue
        rest = x - atom.index * coef
        if inner.op in ("min", "max"):
            cases = (is_nonnegative(rest + operand * coef, depth - 1) for operand in (inner.a, inner.b))
            is_largest_case = (inner.op == "max") == (coef > 0)
            return any(cases) if is_largest_case else all(cases)
        if inner.op == "div" and not inner.b.terms:
            # `divisor * (a // divisor)` lies from `a - slack` to `a`, and `x >= 0` if `divisor * x >= -slack`.
            divisor = inner.b.const
            slack = divisor - 1
            worst = inner.a - slack if coef > 0 else inner.a
            return is_nonnegative(rest * divisor + worst * coef + slack, depth - 1)
    return False


def minimum(a: IndexLike, b: IndexLike) -> Index:
    return _extreme("min", a, b)


def maximum(a: IndexLike, b: IndexLike) -> Index:
    return _extreme("max", a, b)


def _extreme(op: str, a: IndexLike, b: IndexLike) -> Index:
    """The minimum or the maximum of two indices, as `op` says, simplified where their order is known."""
    a, b = as_index(a), as_index(b)
    gap = a - b
    lo, hi = tight_bounds(gap)
    if hi <= 0 or lo >= 0:
        return a if (hi <= 0) == (op == "min") else b
    for this, other in ((a, b), (b, a)):
        if (inner := binary_of(this.atom)) and inner.op == op and (other is inner.a or other is inner.b):
            return this
    if is_size(a) and is_size(b) and (simpler := _simpler_extreme(op, a, b)) is not None:
        return simpler
    return binary(op, a, b) if gap.terms[0][1] > 0 else binary(op, b, a)


def _simpler_extreme(op: str, a: Index, b: Index) -> Index | None:
    """The minimum or the maximum of two sizes, if one of them, or a part of one, can never be the result.

    So `min(n, n // 2)` is `n // 2`, and `max(max(n - 1, 0) - 1, 0)` is `max(n - 2, 0)`.
    """

    def loses(size: Index, to: Index) -> bool:
        return is_nonnegative(size - to if op == "min" else to - size)

    extreme = minimum if op == "min" else maximum
    for this, other in ((a, b), (b, a)):
        if (cases := _cases(op, this)) is not None:
            for dropped, kept in (cases, cases[::-1]):
                if loses(dropped, other):
                    return extreme(kept, other)
    if loses(a, b):
        return b
    return a if loses(b, a) else None


def _cases(op: str, x: Index) -> tuple[Index, Index] | None:
    """Two sizes whose `op` is x, as `n - min(n, 1)` is the maximum of 0 and `n - 1`."""
    extremes = [(atom, coef) for atom, coef in x.terms if isinstance(atom, Binary) and atom.op in ("min", "max")]
    if len(extremes) != 1:
        return None
    atom, coef = extremes[0]
    if (atom.op == op) != (coef > 0):
        return None
    rest = x - atom.index * coef
    return rest + atom.a * coef, rest + atom.b * coef
