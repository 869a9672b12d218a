"""Tests a whole vector once, where its lanes would otherwise each choose what to read.

A choice among many tensors, as in a concatenation, becomes branches. A vector then reads only those that it touches:

    y[i + lane] = where(i + lane < 9, A, B)    ->    if i < 9: y[i + lane] = A if i + lane < 9
                                                     if i + 7 >= 9: y[i + lane] = B if i + lane >= 9

A read that is clamped, mirrored or wrapped, as in a pad, is a gather only where it does not run straight:

    y[i + lane] = x[min(i + lane, 99)]         ->    if min(i + 7, 99) - min(i, 99) >= 7:
                                                         y[i + lane] = x[min(i, 99) + lane]
                                                     else: y[i + lane] = x[min(i + lane, 99)]
"""

import math
from dataclasses import replace

from tilewright.ir import expr
from tilewright.ir.expr import Expr
from tilewright.ir.guards import Guard, always_holds, at_least, negated, never_holds
from tilewright.ir.index import Atom, Binary, Index, as_index, is_checked
from tilewright.ir.kernel import Body, If, Lane, Statement, Store, for_all_lanes, with_bodies
from tilewright.ir.rewrite import OperationRewriter, Rewriter

_MOST_CHOICES = 4
"""Up to so many masked reads cost less than the branches that would avoid them."""
_LEAST_LANES = 8
"""A shorter vector is gathered cheaply enough."""
_MOST_DEPTH = 12
"""A store with a deeper expression is not worth a second copy, since its arithmetic outweighs a gather."""


def branch_on_vectors(body: Body) -> Body:
    """Put the tests around each store that gains by them. Loops must be unrolled already."""
    result: list[Statement] = []
    for statement in body:
        if not isinstance(statement, Store):
            result.append(with_bodies(statement, branch_on_vectors))
        elif statement.lane is None or not _is_plain(statement):
            result.append(statement)
        else:
            result += _by_choice(statement, statement.lane)
    return tuple(result)


def _is_plain(store: Store) -> bool:
    """Whether it writes one vector, to a buffer that it does not read."""
    is_single = len(store.targets) == 1 and store.intrinsic is None and not store.exits
    return is_single and store.targets[0].args[0] not in store.values[0].uses


def _by_choice(store: Store, lane: Lane) -> Body:
    (value,) = store.values
    if _choices(value, lane) <= _MOST_CHOICES:
        return _straight_if_possible(store, lane)
    guard: Guard = for_all_lanes(value.args[0].args[0])
    then, otherwise = (replace(store, values=(side,)) for side in value.args[1:])
    if lane not in guard.uses:
        return (If(guard, _by_choice(then, lane), _by_choice(otherwise, lane)),)
    sides = [(then, guard, _at_lane(guard, lane, 0)), (otherwise, negated(guard), negated(_at_last_lane(guard, lane)))]
    result: list[Statement] = []
    for side, own_lanes, has_lanes in sides:
        if not never_holds(has_lanes):
            body = _by_choice(replace(side, guards=(*side.guards, own_lanes)), lane)
            result += body if always_holds(has_lanes) else [If(has_lanes, body)]
    return tuple(result)


def _choices(value: Expr, lane: Lane) -> int:
    """Among how many vectors from memory an expression chooses, by the position along the vector's own axis."""
    if value.op == "select" and value.args[0].op == "below_zero":
        guard = value.args[0].args[0]
        if guard.coefficient(lane) in (0, 1) and not is_checked(guard):
            return _choices(value.args[1], lane) + _choices(value.args[2], lane)
    return lane in value.uses


def _straight_if_possible(store: Store, lane: Lane) -> Body:
    (value,) = store.values
    if lane.hi + 1 < _LEAST_LANES or value.depth > _MOST_DEPTH:
        return (store,)
    bent = {load.args[1] for load in expr.loads([value]) if _may_run_straight(load, lane)}
    if len(bent) != 1:
        return (store,)
    (offset,) = bent
    first = _at_lane(offset, lane, 0)
    # No step from a lane to the next is over 1. So if the steps add up to their number, each of them is 1.
    is_straight = at_least(_at_last_lane(offset, lane) - first, int(lane.hi))
    if never_holds(is_straight):
        return (store,)

    def straightened(node: Expr) -> Expr:
        is_bent = node.op == "load" and node.args[1] is offset
        return expr.make("load", node.dtype, node.args[0], first + lane.index) if is_bent else node

    return (If(is_straight, (replace(store, values=(OperationRewriter(straightened).expr(value),)),), (store,)),)


def _may_run_straight(load: Expr, lane: Lane) -> bool:
    """Whether a load's offset is not linear in the lane, and moves on by at most 1 from each lane to the next."""
    offset = load.args[1]
    return offset.coefficient(lane) is None and not is_checked(offset) and _steps(offset, lane)[1] == 1


def _steps(index: Index, lane: Lane) -> tuple[float, float]:
    """The least and the most that an index can grow by, from one lane to the next."""
    ranges = [
        sorted(coef * step for step in _atom_steps(atom, lane)) for atom, coef in index.terms if lane in atom.uses
    ]
    return sum(low for low, _ in ranges), sum(high for _, high in ranges)


def _atom_steps(atom: Atom, lane: Lane) -> tuple[float, float]:
    if atom is lane:
        return 1, 1
    if isinstance(atom, Binary) and atom.op in ("min", "max"):
        lows, highs = zip(_steps(atom.a, lane), _steps(atom.b, lane), strict=True)
        return min(lows), max(highs)
    wraps = isinstance(atom, Binary) and atom.op == "mod" and lane not in atom.b.uses and atom.b.hi > lane.hi
    if isinstance(atom, Binary) and wraps and _steps(atom.a, lane) == (1, 1):
        return -math.inf, 1
    return -math.inf, math.inf


def _at_lane(index: Index, lane: Lane, number: int) -> Index:
    return Rewriter({lane: as_index(number)}).index(index)


def _at_last_lane(index: Index, lane: Lane) -> Index:
    return _at_lane(index, lane, int(lane.hi))
