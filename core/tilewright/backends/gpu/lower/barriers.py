"""Puts a barrier wherever one thread could otherwise read what another has yet to write, or overwrite what it reads.

    for k in range(n):            for k in range(n):
        tile[t] = ...       ->        barrier; tile[t] = ...
        acc += tile[j]                barrier; acc += tile[j]

Guards are still on the stores, so every thread of a block reaches every barrier.
"""

from collections.abc import Set
from dataclasses import replace
from typing import NamedTuple

from tilewright.ir import expr
from tilewright.ir.kernel import Allocate, Barrier, Body, Buffer, For, Statement, Store, stores, written


class _Use(NamedTuple):
    buffer: Buffer
    writer: Store | None
    """The store that writes the buffer, or None for a read."""


MemoryUses = frozenset[_Use]


def place_barriers(body: Body, doubled: Set[Buffer]) -> Body:
    """Add the barriers that a body needs. The `doubled` tiles are left out, since they have theirs already."""
    watched = {buffer for buffer in written(body) if buffer.scope != "local"} - doubled
    return _Placer(watched).body(body, frozenset())[0]


class _Placer:
    def __init__(self, watched: Set[Buffer]) -> None:
        self.watched = watched

    def body(self, body: Body, pending: MemoryUses) -> tuple[Body, MemoryUses]:
        """Add barriers to a body.

        `pending` holds the uses since the last barrier, and is returned as the body leaves it.
        """
        result: list[Statement] = []
        for statement in body:
            if isinstance(statement, Barrier):
                pending = _after(statement, pending)
            elif isinstance(statement, Allocate):
                inner, pending = self.body(statement.body, pending)
                statement = replace(statement, body=inner)
            elif isinstance(statement, For) and _clashes(uses := self._uses(statement), uses):
                inner, left = self.body(statement.body, entry := pending)
                inner, left = self.body(inner, pending | left)  # Again, as a later iteration finds things.
                statement, pending = replace(statement, body=inner), left if statement.extent.lo > 0 else left | pending
                if any(store.exits for store in stores(inner)):  # It may end before any of its barriers.
                    pending |= uses | entry
            else:
                uses = self._uses(statement)
                if clashes := _clashes(pending, uses):
                    result.append(barrier := Barrier(any(buffer.scope != "shared" for buffer in clashes)))
                    pending = _after(barrier, pending)
                pending |= uses
            result.append(statement)
        return tuple(result), pending

    def _uses(self, statement: Statement) -> MemoryUses:
        """The watched buffers that a statement reads and writes.

        A store that adds into its own target counts only as a write, since no other thread has that element.
        """
        found: set[_Use] = set()
        for store in stores([statement]):
            found.update(_Use(target.args[0], store) for target in store.targets)
            values = (value for value in (*store.values, *store.targets) if not self.watched.isdisjoint(value.uses))
            found.update(_Use(load.args[0], None) for load in expr.loads(values) if load not in store.targets)
        return frozenset(use for use in found if use.buffer in self.watched)


def _clashes(earlier: MemoryUses, later: MemoryUses) -> set[Buffer]:
    """The buffers that need a barrier between two sets of uses. Two reads, or two writes by one store, need none."""
    return {a.buffer for a in earlier for b in later if a.buffer is b.buffer and a.writer is not b.writer}


def _after(barrier: Barrier, pending: MemoryUses) -> MemoryUses:
    """The uses that are still pending after a barrier."""
    return frozenset(use for use in pending if use.buffer.scope != "shared" and not barrier.is_global)
