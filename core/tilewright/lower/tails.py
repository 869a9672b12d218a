"""Moves tail guards off the stores, so that the common case pays nothing for them.

    for i in range(3):                      for i in range(3):
        for k in range(9):                      if i*4 + 3 < 10:
            for j in unrolled(4):      ->           for k ...: for j ...: store
                store if i*4 + j < 10           else:
                                                    for k ...: for j ...: store if j < 2

A guard that a whole loop shares shortens the loop. One that cuts through a register tile is tested once per tile,
outside the reduction, and picks a full body or an edge body. In the edge body of a static shape it is a constant.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tilewright.ir.index import Index, Var, as_index, ceil_div, minimum
from tilewright.ir.interval import interval, is_negative
from tilewright.ir.kernel import Body, For, If, Prefetch, Statement, Store, map_stores, stores, with_bodies
from tilewright.ir.tree import LoopKind

_MOST_TESTS = 2
"""Each test doubles the code under it, so only so many nest; further guards stay on their stores."""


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
            statement = with_bodies(statement, lambda inner, nested=nested: _body(inner, known, nested))  # type: ignore[misc]
        result.append(statement)
    return tuple(result)


def _loop(loop: For, known: frozenset[Index], tests: int) -> For:
    if loop.kind is not LoopKind.UNROLLED:
        for guard in _shared_guards(loop):
            loop = _enforce(loop, guard)
            known |= {guard}
        body, room = loop.body, _MOST_TESTS - tests
        for full, edges in _tile_guards(loop, known).items():
            if room > 0 and full is not None:
                body, room = _branch(body, full, edges), room - 1
            elif full is None:
                body = _replace_guards(body, edges.get)
        loop = replace(loop, body=body)
    return replace(loop, body=_body(loop.body, known, tests))


def _inner_stores(body: Body, inner: dict[Var, bool]) -> Iterator[tuple[Store, dict[Var, bool]]]:
    """Each store, with the variables between `body` and it, and whether each is unrolled or a lane."""
    for statement in body:
        if isinstance(statement, Store):
            yield statement, {**inner, statement.lane: True} if statement.lane else inner
        elif isinstance(statement, For):
            yield from _inner_stores(statement.body, {**inner, statement.var: statement.kind.is_expanded})
        elif not isinstance(statement, Prefetch):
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


def _enforce(loop: For, guard: Index) -> For:
    body = _replace_guards(loop.body, lambda other: as_index(-1) if other is guard else None)
    if is_negative(guard):
        return replace(loop, body=body)
    step = guard.coefficient(loop.var)
    if step is None or step <= 0 or loop.kind is LoopKind.BOUND:
        return replace(loop, body=(If(guard, body),))
    return replace(loop, extent=minimum(loop.extent, ceil_div(loop.var.index * step - guard, step)), body=body)


def _tile_guards(loop: For, known: frozenset[Index]) -> dict[Index | None, dict[Index, Index]]:
    """Guards whose inner loops are all expanded, by the test for "all of the tile passes", with their edge forms.

    The test is None for guards that cut through no tile: they are replaced without a branch.
    """
    found: dict[Index | None, dict[Index, Index]] = {}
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
            if entered and not values:
                found.setdefault(None, {})[guard] = as_index(-1)
            elif entered and len(values) == 1:
                found.setdefault(outer + high, {})[guard] = within + values[0]
            else:
                found.setdefault(outer + high, {})[guard] = guard
    return found


def _replace_guards(body: Body, change: Callable[[Index], Index | None]) -> Body:
    def changed(store: Store) -> Store:
        guards = (guard if (new := change(guard)) is None else new for guard in store.guards)
        return replace(store, guards=tuple(guard for guard in guards if guard.hi >= 0))

    return map_stores(body, changed)


def _branch(body: Body, full: Index, edges: dict[Index, Index]) -> Body:
    """Test `full` around the least of `body` that holds every guarded store."""
    guarded = [[any(guard in edges for guard in store.guards) for store in stores([child])] for child in body]
    hits = [position for position, flags in enumerate(guarded) if any(flags)]
    if not hits:
        return body
    first, end = hits[0], hits[-1] + 1
    if len(hits) == 1 and not all(guarded[first]):
        inner = with_bodies(body[first], lambda part: _branch(part, full, edges))
    else:
        passing = _replace_guards(body[first:end], lambda guard: as_index(-1) if guard in edges else None)
        inner = If(full, passing, _replace_guards(body[first:end], edges.get))
    return (*body[:first], inner, *body[end:])
