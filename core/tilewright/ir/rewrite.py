"""Substitution in indices and expressions. The result is simplified again as it is rebuilt."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tilewright.errors import Error
from tilewright.ir import division
from tilewright.ir.expr import Expr, Memory, load, make
from tilewright.ir.index import (
    INT64_LIMIT,
    ONE,
    Atom,
    Binary,
    Checked,
    Dim,
    Index,
    Named,
    ProductAtom,
    Size,
    Uses,
    Var,
    as_index,
    checked,
    definitions,
    from_sorted_terms,
    is_checked,
    linear,
    maximum,
    minimum,
)

LoadRule = Callable[[tuple[Index, ...]], Expr]

_BINARY: dict[str, Callable[[Index, Index], Index]] = {
    "div": operator.floordiv,
    "mod": operator.mod,
    "min": minimum,
    "max": maximum,
}


class Rewriter:
    """Replaces variables by indices.

    It also replaces each load from a memory in `loads` by what that memory's rule returns for the load's indices.
    """

    def __init__(self, variables: Mapping[Any, Index] = {}, loads: Mapping[Any, LoadRule] = {}) -> None:
        self._loads = loads
        self._is_unaffected: Callable[[Uses], bool] = frozenset((*variables, *loads)).isdisjoint
        self._done: dict[object, Any] = dict(variables)

    def index(self, index: Index) -> Index:
        is_unaffected = self._is_unaffected
        if is_unaffected(index.uses):
            return index
        result: Index | None = self._done.get(index)
        if result is None:
            terms: list[tuple[Atom, int]] = []
            const = index.const
            is_sorted = True
            for term in index.terms:
                atom, coef = term
                if is_unaffected(atom.uses):
                    terms.append(term)
                else:
                    part = self._atom(atom)
                    const += coef * part.const
                    for inner, scale in part.terms:
                        terms.append((inner, coef * scale))
                        is_sorted = False
            # Unrolling only drops terms, and then those that remain are in order as they are.
            result = from_sorted_terms(tuple(terms), const) if is_sorted else division.recombine(linear(terms, const))
            self._done[index] = result
        return result

    def expr(self, expr: Expr) -> Expr:
        if self._is_unaffected(expr.uses):
            return expr
        result: Expr | None = self._done.get(expr)
        if result is None:
            if expr.op == "load":
                memory = expr.args[0]
                indices = tuple(map(self.index, expr.args[1:]))
                rule = self._loads.get(memory)
                result = make("load", expr.dtype, memory, *indices) if rule is None else rule(indices)
            elif expr.op == "select" and (condition := self.expr(expr.args[0])).op == "const":
                result = self.expr(expr.args[1 if condition.args[0] else 2])
            else:
                args = [self.index(arg) if isinstance(arg, Index) else self.expr(arg) for arg in expr.args]
                result = make(expr.op, expr.dtype, *args)
            self._done[expr] = result
        return result

    def _atom(self, atom: Atom) -> Index:
        result: Index | None = self._done.get(atom)
        if result is None:
            if isinstance(atom, Binary):
                a, b = self.index(atom.a), self.index(atom.b)
                result = _BINARY[atom.op](a, ONE if atom.op in ("div", "mod") and b.hi < 1 else b)
            elif isinstance(atom, ProductAtom):
                result = ONE
                for factor in atom.factors:
                    result *= self.index(factor.index)
            else:
                assert isinstance(atom, Checked)
                result = checked(self.expr(atom.value), self.index(atom.extent), atom.site)
            self._done[atom] = result
        return result


class OperationRewriter(Rewriter):
    """Applies a rule to every operation, after it has been applied to the operation's arguments."""

    def __init__(self, rule: Callable[[Expr], Expr]) -> None:
        super().__init__()
        self._rule = rule
        self._is_unaffected = lambda uses: False

    def index(self, index: Index) -> Index:
        return super().index(index) if is_checked(index) else index

    def expr(self, expr: Expr) -> Expr:
        if expr.op != "const" and expr not in self._done:
            rebuilt = super().expr(expr)  # It may have folded to an argument, which has had the rule already.
            self._done[expr] = self._rule(rebuilt) if rebuilt.op == expr.op else rebuilt
        return self._done.get(expr, expr)  # type: ignore[no-any-return]

    def _atom(self, atom: Atom) -> Index:
        return super()._atom(atom) if is_checked(atom) else atom.index


class SizeRewriter(Rewriter):
    """Replaces symbolic sizes by their values, and with them every named size that follows from those."""

    def __init__(self, values: Mapping[Dim, int]) -> None:
        super().__init__({dim: as_index(value) for dim, value in values.items()})
        uses_none_of_them = self._is_unaffected
        self._is_unaffected = lambda uses: uses_none_of_them(uses) and Named not in map(type, uses)

    def _atom(self, atom: Atom) -> Index:
        if isinstance(atom, Named) and atom not in self._done:
            for size in definitions([atom], self._done):
                value = self.index(size.definition)
                if not value.terms and not -INT64_LIMIT <= value.const < INT64_LIMIT:
                    raise Error(f"these sizes are too large for any machine: {size.definition} would be {value}")
                self._done[size] = size.index if value.terms else value
        return super()._atom(atom)


def fresh_variables(variables: Iterable[Var]) -> dict[Var, Var]:
    """A new variable like each of these. They are made in the same order, which decides how sums are written."""
    return {old: type(old)(old.name, old.extent) for old in sorted(variables, key=lambda var: var.serial)}


def renaming(variables: Mapping[Var, Var], memories: Mapping[Any, Memory]) -> Rewriter:
    """A rewriter that puts other variables, and other memories, in place of these."""
    indices = {old: new.index for old, new in variables.items()}
    return Rewriter(indices, {old: functools.partial(load, new) for old, new in memories.items()})


def redirect(memories: Mapping[Any, Memory]) -> Rewriter:
    """A rewriter that makes each load from a key of `memories` read the same element of that key's value."""
    return renaming({}, memories)


def typical(size: Size, guess: int = 128) -> int:
    """Estimate a size, by taking `guess` for each symbolic size in it. The result is at least 1.

    Use it only for choices that are correct at any size, such as a tile's shape.

    An unbounded size that comes to 1 or less is a small share of a long input, as a count of frames is of the samples.
    It is estimated from the square of the guess.
    """
    if isinstance(size, int):
        return max(size, 1)
    if not size.terms:
        return max(size.const, 1)
    estimate = _estimated(size, guess)
    return max(_estimated(size, guess**2) if estimate <= 1 and math.isinf(size.hi) else estimate, 1)


def _estimated(size: Index, guess: int) -> int:
    pending = [used for used in size.uses if isinstance(used, Named)]
    while pending:
        last = pending[-1]
        unknown = [used for used in last.definition.uses if isinstance(used, Named) and guess not in used.guesses]
        if unknown:
            pending += unknown
        elif guess not in pending.pop().guesses:
            last.guesses[guess] = max(min(_guessed(last.definition, guess), INT64_LIMIT), -INT64_LIMIT)
    return _guessed(size, guess)


def _guessed(size: Index, guess: int) -> int:
    """Evaluate a size with `guess` for each symbolic size. The named sizes in it must have their guesses already."""
    values = {used: as_index(used.guesses[guess] if isinstance(used, Named) else guess) for used in size.uses}
    return Rewriter(values).index(size).const
