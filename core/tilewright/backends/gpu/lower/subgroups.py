"""Spreads a tile in the "subgroup" scope over the lanes' registers. With L lanes, lane e % L holds element e.

    tile[i*16 + lane] = x[...]          tile[i] = x[...]
    acc += tile[k]                ->    acc += shuffle(tile[k // 16], k % 16)

Every lane must take part in a shuffle, so none is left under a guard that depends on the thread.
"""

from collections.abc import Mapping
from dataclasses import replace

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.expr import Expr
from tilewright.ir.index import ONE, ZERO, Index, Var, as_index, ceil_div, maximum, minimum
from tilewright.ir.kernel import Allocate, Body, Buffer, Statement, Store, allocated, with_bodies
from tilewright.ir.rewrite import LoadRule, OperationRewriter, Rewriter
from tilewright.ir.tree import THREAD_AXES


def spread_over_lanes(body: Body, axes: Mapping[str, Var]) -> Body:
    tiles = [buffer for buffer in allocated(body) if buffer.scope == "subgroup"]
    if tiles and "lane" not in axes:
        raise Error(f"'{tiles[0].name}' is in the subgroup scope, but no loop of its nest is bound to 'lane'")
    return _Spreader(tiles, axes).body(body) if tiles else body


class _Spreader:
    def __init__(self, tiles: list[Buffer], axes: Mapping[str, Var]) -> None:
        self.lane = axes["lane"]
        self.lanes = axes["lane"].extent.const
        self.threads = {var for axis, var in axes.items() if axis in THREAD_AXES}
        self.shares = {b: Buffer(b.name, b.dtype, as_index(ceil_div(b.size, self.lanes)), "local") for b in tiles}
        self.reads = Rewriter(loads={tile: self._reader(tile) for tile in tiles})

    def _reader(self, tile: Buffer) -> LoadRule:
        def read(at: tuple[Index, ...]) -> Expr:
            share = self.shares[tile]
            register = at[0] // self.lanes
            owner = at[0] % self.lanes
            value = expr.load(share, [minimum(maximum(register, 0), share.size - 1)])
            if owner is self.lane.index:
                return value
            if not all(isinstance(used, Var) and used is not self.lane for used in register.uses):
                raise Error(f"the lanes read different registers of '{tile.name}' at once; make it shared instead")
            return expr.make("shuffle", tile.dtype, value, expr.from_index(owner))

        return read

    def body(self, body: Body) -> Body:
        return tuple(map(self._statement, body))

    def _statement(self, statement: Statement) -> Statement:
        if isinstance(statement, Allocate):
            return Allocate(tuple(self.shares.get(b, b) for b in statement.buffers), self.body(statement.body))
        if not isinstance(statement, Store):
            return with_bodies(statement, self.body)
        targets = tuple(map(self.reads.expr, statement.targets))
        for old, new in zip(statement.targets, targets, strict=True):
            if new.op != "load":
                raise Error(f"lane n must write the elements n, n + {self.lanes} and so on of '{old.args[0].name}'")
        store = replace(statement, targets=targets, values=tuple(map(self.reads.expr, statement.values)))
        uniform = tuple(guard for guard in store.guards if self.threads.isdisjoint(guard.uses))
        return store if uniform == store.guards else _shuffles_first(store, uniform)


def _shuffles_first(store: Store, guards: tuple[Index, ...]) -> Statement:
    """Move the shuffles of a store into stores of their own before it, under only the guards that all lanes share."""
    steps: list[Store] = []

    def kept(node: Expr) -> Expr:
        if node.op != "shuffle":
            return node
        lane = store.lane if store.lane in node.uses else None
        register = Buffer("shuffled", node.dtype, lane.extent if lane else ONE, "local")
        target = expr.load(register, [lane.index if lane else ZERO])
        steps.append(Store((target,), (node,), tuple(g for g in guards if store.lane not in g.uses), lane))
        return target

    store = replace(store, values=tuple(map(OperationRewriter(kept).expr, store.values)))
    return Allocate(tuple(step.targets[0].args[0] for step in steps), (*steps, store)) if steps else store
