"""Overlaps the fetch of the next tile with the work on this one.

                                 tile[0] = x[0]; barrier
    for k in range(n):           for k in range(n):
        tile[k % 2] = x[k]   ->      ahead = x[k + 1] if k + 1 < n
        use(tile[k % 2])             use(tile[k % 2])
                                     tile[(k + 1) % 2] = ahead if k + 1 < n; barrier

The values wait in registers, so that nothing stalls on them until the work is done.
"""

from collections.abc import Set
from dataclasses import replace

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.guards import less_than
from tilewright.ir.index import ONE, ZERO, Index
from tilewright.ir.kernel import (
    Allocate,
    Barrier,
    Body,
    Buffer,
    For,
    Statement,
    Store,
    map_stores,
    rewrite,
    uses,
    written,
)
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tree import LoopKind


def fetch_ahead(loop: For, doubled: Set[Buffer]) -> Body:
    """Rewrite a loop so that each iteration fetches the `doubled` tiles of the next one."""
    (tiles,) = loop.body
    assert isinstance(tiles, Allocate)
    fetch = tuple(statement for statement in tiles.body if not doubled.isdisjoint(written([statement])))
    work = tuple(statement for statement in tiles.body if statement not in fetch)
    read = uses(map_stores(fetch, lambda store: replace(store, targets=())))
    if needed := [buffer.name for buffer in (*written(work), *doubled) if buffer in read]:
        raise Error(f"a double buffered tile reads '{needed[0]}', which is computed in the same loop; inline that")

    def at(position: Index) -> Body:
        moved = rewrite(fetch, Rewriter({loop.var: position}))
        in_range = less_than(position, loop.extent)
        return map_stores(moved, lambda store: replace(store, guards=(in_range, *store.guards)))

    registers: list[Buffer] = []
    loads, stores = _in_two_steps(at(loop.var.index + 1), doubled, registers, ZERO, ONE)
    body = (Allocate(tuple(registers), (*loads, *work, *stores)), Barrier())
    return (Allocate(tiles.buffers, (*at(ZERO), Barrier(), replace(loop, body=body))),)


def _in_two_steps(
    body: Body, doubled: Set[Buffer], registers: list[Buffer], position: Index, count: Index
) -> tuple[Body, Body]:
    """Split a fetch into statements that fill registers, and statements that copy those to the tiles.

    The new registers are added to `registers`. The body is iteration `position` of `count` enclosing iterations.
    """
    loads: list[Statement] = []
    stores: list[Statement] = []
    for statement in body:
        if doubled.isdisjoint(written([statement])):
            loads.append(statement)
        elif isinstance(statement, Store):
            width, lane = (statement.lane.extent, statement.lane.index) if statement.lane else (ONE, ZERO)
            added = [Buffer("ahead", target.dtype, count * width, "local") for target in statement.targets]
            slots = tuple(expr.load(buffer, [position * width + lane]) for buffer in added)
            registers += added
            loads.append(replace(statement, targets=slots))
            stores.append(replace(statement, values=slots))
        elif isinstance(statement, For):
            inner = position * statement.extent + statement.var.index, count * statement.extent
            first, second = _in_two_steps(statement.body, doubled, registers, *inner)
            loads.append(replace(statement, kind=LoopKind.UNROLLED, body=first))
            stores.append(replace(statement, kind=LoopKind.UNROLLED, body=second))
        else:
            assert isinstance(statement, Allocate)
            first, second = _in_two_steps(statement.body, doubled, registers, position, count)
            loads.append(replace(statement, body=first))
            stores += second
    return tuple(loads), tuple(stores)
