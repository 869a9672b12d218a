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

from tilewright.ir.guards import Guard, always_holds, less_than
from tilewright.ir.index import Index, Var
from tilewright.ir.interval import interval, is_negative
from tilewright.ir.kernel import (
    Body,
    For,
    If,
    Lane,
    Leaf,
    Let,
    Statement,
    Store,
    map_stores,
    shortened,
    stores,
    with_bodies,
)
from tilewright.ir.tree import LoopKind

_MAX_NESTED_TESTS = 2
"""Each test doubles the code under it, so only so many nest; further guards stay on their stores."""
_MAX_EDGE_VERSIONS = 7
"""A tile with a symbolic number of rows gets a body for each remainder, if there are at most this many."""
_ALWAYS = less_than(0, 1)


def place_tails(body: Body) -> Body:
    """Move the guards of a kernel's stores outward, as far as they will go."""
    return _place_in_body(body, frozenset(), 0)


def _place_in_body(body: Body, known: frozenset[Guard], tests: int) -> Body:
    """Place the tails in a body. The `known` guards hold already, and `tests` tile tests enclose it."""
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, For):
            statement = _place_in_loop(statement, known, tests)
        else:
            nested = tests + (isinstance(statement, If) and bool(statement.otherwise))
            statement = with_bodies(statement, functools.partial(_place_in_body, known=known, tests=nested))
        result.append(statement)
    return tuple(result)


def _place_in_loop(loop: For, known: frozenset[Guard], tests: int) -> For:
    if loop.kind is not LoopKind.UNROLLED:
        for guard in _shared_guards(loop):
            loop = _enforce(loop, guard)
            known |= {guard}
        body = loop.body
        room = _MAX_NESTED_TESTS - tests
        for tile in _partial_tiles(loop, known):
            if tile.values is not None and not tile.values:
                body = tile.as_full_tile(body)
            elif room > 0:
                body = _branch(body, tile)
                room -= 1
        loop = replace(loop, body=body)
    return replace(loop, body=_place_in_body(loop.body, known, tests))


def _inner_stores(body: Body, inner: dict[Var, bool]) -> Iterator[tuple[Store, dict[Var, bool]]]:
    """Each store, with the variables between `body` and it, and whether each is unrolled or a lane."""
    for statement in body:
        if isinstance(statement, Store):
            yield statement, {**inner, statement.lane: True} if statement.lane else inner
        elif isinstance(statement, For):
            yield from _inner_stores(statement.body, {**inner, statement.var: statement.kind.is_expanded})
        elif isinstance(statement, Let):
            yield from _inner_stores(statement.body, {**inner, statement.var: False})
        elif not isinstance(statement, Leaf):
            yield from _inner_stores(statement.body, inner)
            if isinstance(statement, If):
                yield from _inner_stores(statement.otherwise, inner)


def _shared_guards(loop: For) -> list[Guard]:
    """The guards on the loop's variable that every store in the loop needs."""
    shared: list[Guard] | None = None
    for store, inner in _inner_stores(loop.body, {}):
        ranges = (interval(guard, inner.keys()) for guard in store.guards)
        loosest = [found.first for found in ranges if found is not None and loop.var in found.first.uses]
        shared = loosest if shared is None else [guard for guard in shared if guard in loosest]
    return list(dict.fromkeys(shared or ()))


def _in_lowest_terms(guard: Guard) -> Guard:
    """Divide a guard by its common factor, so that `8*i < 20` becomes `i < 3`."""
    return guard // guard.stride if guard.terms else guard


def _enforce(loop: For, guard: Guard) -> For:
    """Take a guard off the stores of a loop, and instead shorten the loop or test the guard once in each iteration."""
    lowest = _in_lowest_terms(guard)
    body = _replace_guards(loop.body, lambda other: _ALWAYS if _in_lowest_terms(other) is lowest else None)
    loop = replace(loop, body=body)
    if is_negative(guard):
        return loop
    return shortened(loop, guard) or replace(loop, body=(If(guard, body),))


@dataclass
class _PartialTile:
    """The guards that cut through one register tile.

    Each has the form `outer + within < 0`, where `within` runs over the tile and is at most `high`.
    """

    outer: Index
    high: int
    values: range | None
    """What `outer` can be in a tile that is cut through; None if the tile may lie wholly outside."""
    guards: set[Guard] = field(default_factory=set)

    def guarded_stores(self, statement: Statement) -> list[bool]:
        """For each store in the statement, whether it has one of these guards."""
        return [not self.guards.isdisjoint(store.guards) for store in stores([statement])]

    def as_full_tile(self, body: Body) -> Body:
        """The body for a tile that lies wholly inside, which needs none of these guards."""
        return _replace_guards(body, lambda guard: _ALWAYS if guard in self.guards else None)

    def at(self, body: Body, value: int) -> Body:
        """The body for a tile at which `outer` has this value, so that the guards are constants once it is unrolled."""
        return _replace_guards(body, lambda guard: guard - self.outer + value if guard in self.guards else None)

    def as_edge_tile(self, body: Body) -> Body:
        """The body for a tile that is cut.

        With a symbolic size, a loop over unrolled rows gets a version for each count.
        """
        if self.values is not None and len(self.values) == 1:
            return self.at(body, self.values[0])
        by_lane = any(isinstance(used, Lane) for guard in self.guards for used in guard.uses)
        if self.values is None or len(self.values) > _MAX_EDGE_VERSIONS or by_lane:
            return body
        result: list[Statement] = []
        for statement in body:
            if isinstance(statement, For) and statement.kind is LoopKind.SERIAL and all(self.guarded_stores(statement)):
                versions = self.at((statement,), self.values[-1])
                for value in self.values[-2::-1]:
                    versions = (If(less_than(self.outer, value + 1), self.at((statement,), value), versions),)
                result += versions
            else:
                result.append(with_bodies(statement, self.as_edge_tile))
        return tuple(result)


def _partial_tiles(loop: For, known: frozenset[Guard]) -> list[_PartialTile]:
    """Group the guards on this loop's variable whose inner loops are all unrolled or are lanes."""
    found: dict[tuple[Index, int, int], _PartialTile] = {}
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
            first_is_inside = less_than(outer + low, 0)
            is_known = _in_lowest_terms(first_is_inside) in map(_in_lowest_terms, known)
            entered = is_known or is_negative(first_is_inside)
            tile = found.setdefault((outer, low, high), _PartialTile(outer, high, values if entered else None))
            tile.guards.add(guard)
    return list(found.values())


def _replace_guards(body: Body, change: Callable[[Guard], Guard | None]) -> Body:
    """Replace each guard for which `change` gives another, and drop those that then always hold."""

    def changed(store: Store) -> Store:
        guards = (guard if (new := change(guard)) is None else new for guard in store.guards)
        return replace(store, guards=tuple(guard for guard in guards if not always_holds(guard)))

    return map_stores(body, changed)


def _branch(body: Body, tile: _PartialTile) -> Body:
    """Put a test for a full tile around the smallest part of `body` that holds every guarded store."""
    hits = [position for position, child in enumerate(body) if any(tile.guarded_stores(child))]
    if not hits:
        return body
    first = hits[0]
    end = hits[-1] + 1
    if len(hits) == 1 and not all(tile.guarded_stores(body[first])):
        inner = with_bodies(body[first], lambda part: _branch(part, tile))
    else:
        is_full = less_than(tile.outer + tile.high, 0)
        inner = If(is_full, tile.as_full_tile(body[first:end]), tile.as_edge_tile(body[first:end]))
    return (*body[:first], inner, *body[end:])
