"""The values that an index takes while some loops run, in terms of the variables of the other loops."""

from __future__ import annotations

import math
from collections.abc import Iterable, Set
from dataclasses import dataclass

from tilewright.ir.index import (
    VOUCHED,
    ZERO,
    Atom,
    Binary,
    Checked,
    Dim,
    Index,
    IndexLike,
    ProductAtom,
    Var,
    as_index,
    is_size,
    linear,
    maximum,
    minimum,
    tight_bounds,
)


@dataclass(frozen=True)
class Interval:
    """`first` to `first + span`, inclusive. The span uses no loop variable, so it can size a buffer."""

    first: Index
    span: Index

    @property
    def last(self) -> Index:
        return self.first + self.span


def interval(index: Index, running: Set[object]) -> Interval | None:
    """An interval that holds every value of `index` as the `running` variables vary, or None if none is found."""
    starts = []
    spans = []
    for atom, coef in index.terms:
        part = _atom_interval(atom, running)
        if part is None:
            return None
        starts.append((part.first if coef > 0 else part.last, coef))
        spans.append((part.span, abs(coef)))
    return Interval(_weighted_sum(starts, index.const), _weighted_sum(spans, 0))


def _weighted_sum(parts: Iterable[tuple[Index, int]], const: int) -> Index:
    """Add up multiples of indices at once, which makes none of the partial sums."""
    terms = []
    for part, factor in parts:
        const += part.const * factor
        for atom, coef in part.terms:
            terms.append((atom, coef * factor))
    return linear(terms, const)


def covering(indices: Iterable[Index], running: Set[object], size: IndexLike) -> Interval:
    """One interval that holds several reads of an axis. It is the whole axis where nothing tighter is known."""
    whole = Interval(ZERO, as_index(size) - 1)
    hull: Interval | None = None
    for index in indices:
        part = interval(index, running)
        if part is None:
            return whole
        if hull is not None:
            shift = part.first - hull.first
            if shift.terms:
                return whole
            first = minimum(hull.first, part.first)
            part = Interval(first, maximum(hull.last - first, part.last - first))
        hull = part
    if hull is None:
        return whole
    keeps_constant = not hull.span.terms and whole.span.terms  # A tile of constant size can be unrolled.
    return whole if not keeps_constant and tight_bounds(hull.span - whole.span)[0] >= 0 else hull


def is_negative(index: Index) -> bool:
    """Whether the index is provably below zero for every value of its variables."""
    if index.hi < 0 or not math.isinf(index.hi):
        return index.hi < 0
    found = interval(index, {used for used in index.uses if not isinstance(used, Dim)})
    return found is not None and tight_bounds(found.last)[1] < 0


def _atom_interval(atom: Atom, running: Set[object]) -> Interval | None:
    if isinstance(atom, Checked):
        is_steady = atom.site is VOUCHED and running.isdisjoint(atom.uses)
        return Interval(atom.index, ZERO) if is_steady else Interval(ZERO, atom.extent - 1)
    if all(isinstance(used, Var | Dim) and used not in running for used in atom.uses):
        return Interval(atom.index, ZERO)
    if isinstance(atom, Var):
        return Interval(ZERO, atom.extent - 1)
    if isinstance(atom, ProductAtom):
        return _product_interval(atom, running)
    assert isinstance(atom, Binary)
    a, b = interval(atom.a, running), interval(atom.b, running)
    if atom.op in ("min", "max"):
        if a is None or b is None:
            return None
        pick = minimum if atom.op == "min" else maximum
        return Interval(pick(a.first, b.first), maximum(a.span, b.span))
    if not is_size(atom.b):
        return None
    if a is None:
        return Interval(ZERO, atom.b - 1) if atom.op == "mod" else None
    # How far past a multiple of the divisor the interval can start.
    if atom.b.terms:
        offset = ZERO if a.first % atom.b is ZERO else atom.b - 1
    else:
        step = math.gcd(a.first.stride, atom.b.const)
        offset = as_index(atom.b.const - step + a.first.const % step)
    crossings = (offset + a.span) // atom.b
    if atom.op == "div":
        return Interval(a.first // atom.b, crossings)
    return Interval(a.first % atom.b, a.span) if crossings is ZERO else Interval(ZERO, atom.b - 1)


def _product_interval(atom: ProductAtom, running: Set[object]) -> Interval | None:
    moving = [factor for factor in atom.factors if not is_size(factor.index)]
    found = _atom_interval(moving[0], running) if len(moving) == 1 else None
    for factor in atom.factors:
        if found is not None and factor is not moving[0]:
            found = Interval(found.first * factor.index, found.span * factor.index) if factor.lo >= 0 else None
    return found
