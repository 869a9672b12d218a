"""Keeps a local buffer in registers, if every access is to a fixed element or vector and none overlap.

    acc[lane8] = ...; acc[lane8 + 8] = ...

These are then two variables, which a code generator tells apart by the constant in the offset.
"""

import itertools

from tilewright.ir import expr
from tilewright.ir.index import Index
from tilewright.ir.kernel import Allocate, Body, Buffer, Lane, statements, stores


def promote_registers(body: Body) -> None:
    allocated = (b for statement in statements(body) if isinstance(statement, Allocate) for b in statement.buffers)
    offsets: dict[Buffer, set[Index]] = {buffer: set() for buffer in allocated if buffer.scope == "local"}
    parts = (part for store in stores(body) for part in (*store.targets, *store.values))
    for load in expr.loads(part for part in parts if not part.uses.isdisjoint(offsets)):
        if load.args[0] in offsets:
            offsets[load.args[0]].add(load.args[1])
    for store in stores(body):
        for target in store.targets:
            if store.lane and store.lane not in target.uses:  # A masked vector with one live lane.
                offsets.pop(target.args[0], None)
    for buffer, used in offsets.items():
        ordered = sorted(used, key=lambda offset: offset.const)
        if all(map(_is_fixed, ordered)) and all(a.hi < b.lo for a, b in itertools.pairwise(ordered)):
            buffer.scope = "register"


def _is_fixed(offset: Index) -> bool:
    return len(offset.terms) <= 1 and all(isinstance(atom, Lane) and coef == 1 for atom, coef in offset.terms)
