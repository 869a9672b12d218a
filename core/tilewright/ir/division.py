"""Floor division and remainder of indices, simplified by bounds and divisibility.

    (4*i + j) // 4  ->  i          when 0 <= j < 4
    (p // 7)*7 + p % 7  ->  p      by `recombine`

Both operations reduce their operands by the same steps, so a quotient and its remainder always match up.
"""

import math
from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.ir.index import (
    ONE,
    ZERO,
    Atom,
    Binary,
    Index,
    IndexLike,
    Var,
    as_index,
    binary,
    factors_of,
    linear,
    product,
)

_MOST_MERGED_DIVISOR = 2**40
"""Divisions in a row become one only up to this divisor, so that a long chain's constants still fit 64 bits."""


def floordiv(x: Index, divisor: Index) -> Index:
    quotient, rest = _take_multiples(x, divisor)
    if rest is ZERO:
        return quotient
    if divisor.terms:
        return quotient if _is_below(rest, divisor) else quotient + binary("div", rest, divisor)
    d = divisor.const
    if _within_one_period(rest, d):
        return quotient + int(rest.lo // d)
    if coarse := _coarsen(rest, d):
        step, high, _ = coarse
        return quotient + high // (d // step)
    if len(rest.terms) == 1 and rest.terms[0][1] == 1 and (inner := _by_constant(rest.terms[0][0])):
        if inner.op == "div" and inner.b.const * d <= _MOST_MERGED_DIVISOR:
            return quotient + (inner.a + rest.const * inner.b.const) // (inner.b.const * d)
        if inner.op == "mod" and not rest.const and inner.b.const % d == 0:
            return quotient + inner.a // d % (inner.b.const // d)
    return quotient + binary("div", rest, divisor)


def mod(x: Index, divisor: Index) -> Index:
    _, rest = _take_multiples(x, divisor)
    if rest is ZERO:
        return rest
    if divisor.terms:
        return rest if _is_below(rest, divisor) else binary("mod", rest, divisor)
    d = divisor.const
    if _within_one_period(rest, d):
        return rest - int(rest.lo // d) * d
    if coarse := _coarsen(rest, d):
        step, high, low = coarse
        return high % (d // step) * step + low
    if rest.atom and (inner := _by_constant(rest.atom)) and inner.op == "mod" and inner.b.const % d == 0:
        return inner.a % d
    return binary("mod", rest, divisor)


def recombine(x: Index) -> Index:
    """Rejoin each remainder with its quotient, wherever both are there in proportion."""
    for atom, coef in x.terms:
        if isinstance(atom, Var):
            continue
        for factor in factors_of(atom):
            if isinstance(factor, Binary) and factor.op == "mod":
                # A term alone; or else all that have this remainder, since (n - 1)*(n + 1) has no term in n.
                alike = [term for term in x.terms if factor in factors_of(term[0])]
                for terms in ([(atom, coef)], alike)[: len(alike)]:
                    scale = sum((_without(factor, *term) for term in terms), ZERO)
                    joined = x + scale * (factor.a - factor.a // factor.b * factor.b - factor.index)
                    removed = sum(_divisions(each.index) for each, _ in terms)
                    if _divisions(joined) < _divisions(x) - removed + _divisions(scale * factor.a):
                        return recombine(joined)
    return x


def ravel(indices: Sequence[IndexLike], shape: Sequence[IndexLike]) -> Index:
    """The row-major offset of an element."""
    terms: list[tuple[Atom, int]] = []
    const = 0
    stride: IndexLike = 1
    for index, size in zip(reversed(indices), reversed(shape), strict=True):
        part = as_index(index) * stride
        terms += part.terms
        const, stride = const + part.const, stride * size
    return recombine(linear(terms, const))


def unravel(offset: Index, shape: Sequence[IndexLike]) -> tuple[Index, ...]:
    """The indices of the element at a row-major offset."""
    if not shape:
        return ()
    leading = next((axis for axis, size in enumerate(shape) if as_index(size) is not ONE), len(shape) - 1)
    indices = []
    for size in map(as_index, reversed(shape[leading + 1 :])):
        size = ONE if size is ZERO else size  # An empty tensor has no element to find.
        indices.append(offset % size)
        offset //= size
    return (*[ZERO] * leading, offset, *reversed(indices))


def _divisions(x: Index) -> int:
    count = 0
    for atom, _ in x.terms:
        for factor in factors_of(atom):
            if isinstance(factor, Binary) and factor.op in ("div", "mod"):
                count += 1 + _divisions(factor.a)
    return count


def _by_constant(atom: Atom) -> Binary | None:
    return atom if isinstance(atom, Binary) and atom.op in ("div", "mod") and not atom.b.terms else None


def _monomial(factors: Sequence[Atom], coef: int) -> Index:
    return product(factors).index * coef if factors else as_index(coef)


def _without(factor: Atom, atom: Atom, coef: int) -> Index:
    others = list(factors_of(atom))
    others.remove(factor)
    return _monomial(others, coef)


def _within_one_period(x: Index, d: int) -> bool:
    return not math.isinf(x.lo) and not math.isinf(x.hi) and x.lo // d == x.hi // d


def _take_multiples(x: Index, divisor: Index) -> tuple[Index, Index]:
    """Write x as `quotient * divisor + rest`, moving every term that is plainly a multiple into the quotient."""
    if not divisor.terms:
        d = divisor.const
        if d <= 0:
            raise Error(f"an index can be divided only by a positive number, not by {d}")
        quotient = linear(((atom, coef // d) for atom, coef in x.terms if coef % d == 0), x.const // d)
        return quotient, linear((term for term in x.terms if term[1] % d), x.const % d)
    lead, lead_coef = max(divisor.terms, key=lambda term: len(factors_of(term[0])))
    quotient = ZERO
    for atom, coef in x.terms:
        others = list(factors_of(atom))
        if coef % lead_coef == 0 and all(others.count(f) >= factors_of(lead).count(f) for f in factors_of(lead)):
            for factor in factors_of(lead):
                others.remove(factor)
            quotient += _monomial(others, coef // lead_coef)
    rest = x - quotient * divisor
    return (quotient, rest) if len(rest.terms) < len(x.terms) else (ZERO, x)


def _coarsen(x: Index, d: int) -> tuple[int, Index, Index] | None:
    """Write x as `step * high + low`, where step divides d and `0 <= low < step`."""
    for step in sorted({math.gcd(coef, d) for _, coef in x.terms} - {1}, reverse=True):
        high, low = _take_multiples(x, as_index(step))
        if _within_one_period(low, step):
            carry = int(low.lo // step)
            return step, high + carry, low - carry * step
    return None


def _is_below(x: Index, size: Index) -> bool:
    """Whether `0 <= x < size` follows from the extents of x's variables."""
    if x.lo < 0:
        return False
    top = as_index(x.const)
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
        top += term
    return (top - size).hi < 0
