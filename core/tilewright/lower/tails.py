"""Moves tail guards off the stores, so that the common case pays nothing for them.

    for i in range(3):                      for i in range(3):
        for k in range(9):                      if i*4 + 3 < 10:
            for j in unrolled(4):      ->           for k ...: for j ...: store
                store if i*4 + j < 10           else:
                                                    for k ...: for j ...: store if j < 2

A guard that a whole loop shares shortens the loop. One that cuts through a register tile is tested once per tile,
outside the reduction, and picks a full body or an edge body. In the edge body of a static shape it is a constant.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from tilewright.ir.index import Index, Var, as_index
from tilewright.ir.interval import interval, is_negative
from tilewright.ir.kernel import Body, For, If, Lane, Leaf, Statement, Store, map_stores, shortened, stores, with_bodies
from tilewright.ir.tree import LoopKind

_MOST_TESTS = 2
"""Each test doubles the code under it, so only so many nest; further guards stay on their stores."""
_MOST_VERSIONS = 7


def place_tails(body: Body) -> Body:
    return _body(body, frozenset(), 0)


def _body(body: Body, known: frozenset[Index], tests: int) -> Body:
    """`known` holds the guards that enclosing code has made sure of."""
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, For):
            statement = _loop(statement, known, tests)
        else:
            nested = tests + (isinstance(statement, If) and bool(statement.otherwise))
            statement = with_bodies(statement, functools.partial(_body, known=known, tests=nested))
        result.append(statement)
    return tuple(result)


def _loop(loop: For, known: frozenset[Index], tests: int) -> For:
    if loop.kind is not LoopKind.UNROLLED:
        for guard in _shared_guards(loop):
            loop = _enforce(loop, guard)
            known |= {guard}
        body, room = loop.body, _MOST_TESTS - tests
        for cut in _cuts(loop, known):
            if cut.values is not None and not cut.values:
                body = cut.passing(body)
            elif room > 0:
                body, room = _branch(body, cut), room - 1
        loop = replace(loop, body=body)
    return replace(loop, body=_body(loop.body, known, tests))


def _inner_stores(body: Body, inner: dict[Var, bool]) -> Iterator[tuple[Store, dict[Var, bool]]]:
    """Each store, with the variables between `body` and it, and whether each is unrolled or a lane."""
    for statement in body:
        if isinstance(statement, Store):
            yield statement, {**inner, statement.lane: True} if statement.lane else inner
        elif isinstance(statement, For):
            yield from _inner_stores(statement.body, {**inner, statement.var: statement.kind.is_expanded})
        elif not isinstance(statement, Leaf):
            yield from _inner_stores(statement.body, inner)
            if isinstance(statement, If):
                yield from _inner_stores(statement.otherwise, inner)


def _shared_guards(loop: For) -> list[Index]:
    """The conditions on the loop's variable without which no store in it runs."""
    shared: list[Index] | None = None
    for store, inner in _inner_stores(loop.body, {}):
        ranges = (interval(guard, inner.keys()) for guard in store.guards)
        loosest = [found.first for found in ranges if found is not None and loop.var in found.first.uses]
        shared = loosest if shared is None else [guard for guard in shared if guard in loosest]
    return list(dict.fromkeys(shared or ()))


def _in_lowest_terms(guard: Index) -> Index:
    """`8*i < 20` is `i < 3`."""
    return guard // guard.stride if guard.terms else guard


def _enforce(loop: For, guard: Index) -> For:
    lowest = _in_lowest_terms(guard)
    body = _replace_guards(loop.body, lambda other: as_index(-1) if _in_lowest_terms(other) is lowest else None)
    loop = replace(loop, body=body)
    if is_negative(guard):
        return loop
    return shortened(loop, guard) or replace(loop, body=(If(guard, body),))


@dataclass
class _Cut:
    """Guards of the form `outer + within`, where `within` runs over a register tile and is at most `high`."""

    outer: Index
    high: int
    values: range | None
    """What `outer` can be in a tile that is cut through; None if the tile may lie wholly outside."""
    guards: set[Index] = field(default_factory=set)

    def touches(self, statement: Statement) -> list[bool]:
        return [not self.guards.isdisjoint(store.guards) for store in stores([statement])]

    def passing(self, body: Body) -> Body:
        return _replace_guards(body, lambda guard: as_index(-1) if guard in self.guards else None)

    def at(self, body: Body, value: int) -> Body:
        return _replace_guards(body, lambda guard: guard - self.outer + value if guard in self.guards else None)

    def edge(self, body: Body) -> Body:
        """With a symbolic size, a loop over unrolled rows gets a version for each number of rows."""
        if self.values is not None and len(self.values) == 1:
            return self.at(body, self.values[0])
        by_lane = any(isinstance(used, Lane) for guard in self.guards for used in guard.uses)
        if self.values is None or len(self.values) > _MOST_VERSIONS or by_lane:
            return body
        result: list[Statement] = []
        for statement in body:
            if isinstance(statement, For) and statement.kind is LoopKind.SERIAL and all(self.touches(statement)):
                versions = self.at((statement,), self.values[-1])
                for value in self.values[-2::-1]:
                    versions = (If(self.outer - value - 1, self.at((statement,), value), versions),)
                result += versions
            else:
                result.append(with_bodies(statement, self.edge))
        return tuple(result)


def _cuts(loop: For, known: frozenset[Index]) -> list[_Cut]:
    """The guards on this loop's variable whose inner loops are all unrolled or lanes."""
    found: dict[tuple[Index, int, int], _Cut] = {}
    for store, inner in _inner_stores(loop.body, {}):
        for guard in store.guards:
            outer, within = guard.partition(inner)
            moving = [var for var in inner if var in guard.uses]
            if loop.var not in outer.uses or not moving or not all(inner[var] for var in moving):
                continue
            if not all(atom in inner for atom, _ in within.terms):
                continue
            low, high = int(within.lo), int(within.hi)
            # On an edge, outer + low < 0 <= outer + high; and outer moves in steps, which may leave one value or none.
            values = range(-high + (outer.const + high) % outer.stride, -low, outer.stride)
            entered = outer + low in known or is_negative(outer + low)
            found.setdefault((outer, low, high), _Cut(outer, high, values if entered else None)).guards.add(guard)
    return list(found.values())


def _replace_guards(body: Body, change: Callable[[Index], Index | None]) -> Body:
    def changed(store: Store) -> Store:
        guards = (guard if (new := change(guard)) is None else new for guard in store.guards)
        return replace(store, guards=tuple(guard for guard in guards if guard.hi >= 0))

    return map_stores(body, changed)


def _branch(body: Body, cut: _Cut) -> Body:
    """Test for a full tile around the least of `body` that holds every guarded store."""
    hits = [position for position, child in enumerate(body) if any(cut.touches(child))]
    if not hits:
        return body
    first, end = hits[0], hits[-1] + 1
    if len(hits) == 1 and not all(cut.touches(body[first])):
        inner = with_bodies(body[first], lambda part: _branch(part, cut))
    else:
        inner = If(cut.outer + cut.high, cut.passing(body[first:end]), cut.edge(body[first:end]))
    return (*body[:first], inner, *body[end:])
