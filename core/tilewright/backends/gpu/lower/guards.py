"""Turns guards into branches, each around as much as it can be.

    for k in range(9):                if i < n:
        a += ... if i < n       ->        for k in range(9): a += ...
    y[i] = a if i < n                     y[i] = a

A barrier or a shuffle has no such guard, so no branch comes to hold one. Guards that differ by lane stay as masks.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir.guards import Guard, always_holds
from tilewright.ir.index import Binary, is_size
from tilewright.ir.interval import is_negative
from tilewright.ir.kernel import Allocate, Body, For, If, Statement, Store, for_all_lanes, shortened

GuardedStatement = tuple[list[Guard], Statement]
_MAX_UNSHORTENED = 16
"""A longer loop is cut short by a guard. A shorter one keeps its constant extent, so that it can be unrolled."""


def hoist_guards(body: Body) -> Body:
    return _branches([*map(_lifted, body)])


def _lifted(statement: Statement) -> GuardedStatement:
    """The guards that every store in a statement has, and the statement without them."""
    if isinstance(statement, Store):
        guards = list(dict.fromkeys(guard for guard in map(for_all_lanes, statement.guards) if not always_holds(guard)))
        guards = [guard for guard in guards if not any(_implies(other, guard) for other in guards)]
        masks = tuple(guard for guard in guards if statement.lane in guard.uses)
        return [guard for guard in guards if guard not in masks], replace(statement, guards=masks)
    if not isinstance(statement, For | Allocate):
        return [], statement
    parts = [*map(_lifted, statement.body)]
    var = statement.var if isinstance(statement, For) else None
    first = parts[0][0] if parts else []
    common = [guard for guard in first if var not in guard.uses and all(guard in own for own, _ in parts)]
    parts = _without(parts, common)
    if isinstance(statement, For) and statement.extent.hi > _MAX_UNSHORTENED:
        for guard in (guard for guard in first if all(guard in own for own, _ in parts)):
            if shorter := shortened(statement, guard):
                statement = shorter
                parts = _without(parts, [guard])
    return common, replace(statement, body=_branches(parts))


def _implies(known: Guard, guard: Guard) -> bool:
    """Whether a bound on a fused loop implies a guard on its outermost part, as `i < 12` implies `i

    4 * 2 < 5`.
    """
    for atom, coef in guard.terms:
        if isinstance(atom, Binary) and atom.op == "div" and coef > 0 and atom.b.lo > 0 and known is not guard:
            limit = atom.a - known
            if is_size(limit) and is_negative(guard + ((limit - 1) // atom.b - atom.index) * coef):
                return True
    return False


def _without(parts: Sequence[GuardedStatement], known: Sequence[Guard]) -> list[GuardedStatement]:
    return [([guard for guard in own if guard not in known], statement) for own, statement in parts]


def _branches(parts: Sequence[GuardedStatement]) -> Body:
    """Put each run of statements that share a guard under one branch, taking the longest run first."""
    result: list[Statement] = []
    start = 0
    while start < len(parts):
        runs: Counter[Guard] = Counter()
        for guard in parts[start][0]:
            while start + runs[guard] < len(parts) and guard in parts[start + runs[guard]][0]:
                runs[guard] += 1
        if runs:
            guard, length = runs.most_common(1)[0]
            result.append(If(guard, _branches(_without(parts[start : start + length], [guard]))))
        else:
            length = 1
            result.append(parts[start][1])
        start += length
    return tuple(result)
