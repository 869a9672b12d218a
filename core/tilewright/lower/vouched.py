"""Reads each vouched index from data once, ahead of the loops that use it.

                                                    n = lengths[i]
    for k in range(9):                      ->      for k in range(9):
        y[i] += a[i, k] if k < lengths[i]               y[i] += a[i, k] if k < n

Its guards are then like any others, so the placing of tails can make them end their loops.
"""

from collections.abc import Iterable, Iterator

from tilewright.ir import expr
from tilewright.ir.expr import Expr
from tilewright.ir.index import VOUCHED, ZERO, Atom, Binary, Checked, Index, ProductAtom, Var
from tilewright.ir.kernel import (
    Allocate,
    Body,
    For,
    Let,
    Prefetch,
    Statement,
    Store,
    rewrite,
    statements,
    uses,
    with_bodies,
    written,
)
from tilewright.ir.rewrite import Rewriter


def hoist_vouched(body: Body) -> Body:
    """Put a `Let` around the outermost statement in which a vouched index does not change."""
    return _in_body(body, frozenset()) if VOUCHED in uses(body) else body


def _in_body(body: Body, defined: frozenset[object]) -> Body:
    return tuple(_hoisted(statement, defined) for statement in body)


def _hoisted(statement: Statement, defined: frozenset[object]) -> Statement:
    """`defined` has the variables of the loops around the statement."""
    changing = written([statement])
    for atom in _vouched_in(statement):
        is_known = all(used in defined for used in atom.uses if isinstance(used, Var))
        if is_known and changing.isdisjoint(atom.uses) and not isinstance(statement, Allocate):
            var = Var("vouched", atom.extent)
            # Naming the site has the rewriter look into every index that holds the atom.
            inner = rewrite((statement,), Rewriter({atom: var.index, VOUCHED: ZERO}))
            return Let(var, atom.value, _in_body(inner, defined | {var}))
    inside = defined | {statement.var} if isinstance(statement, For) else defined
    return with_bodies(statement, lambda body: _in_body(body, inside))


def _vouched_in(statement: Statement) -> Iterator[Checked]:
    for part in statements([statement]):
        if isinstance(part, Store):
            yield from _vouched_among((*part.guards, *part.targets, *part.values))
        elif isinstance(part, Prefetch):
            yield from _vouched_among([part.offset])


def _vouched_among(parts: Iterable[Expr | Index | Atom]) -> Iterator[Checked]:
    for part in parts:
        if VOUCHED not in part.uses:
            continue
        if isinstance(part, Expr):
            yield from _vouched_among(arg for node in expr.walk([part]) for arg in node.args if isinstance(arg, Index))
        elif isinstance(part, Index):
            yield from _vouched_among(atom for atom, _ in part.terms)
        elif isinstance(part, Binary):
            yield from _vouched_among([part.a, part.b])
        elif isinstance(part, ProductAtom):
            yield from _vouched_among(part.factors)
        elif isinstance(part, Checked) and part.site is VOUCHED:
            yield part
