"""Splits a local buffer into registers, if every access is to a fixed element or vector and none overlap.

acc: float32[16] in local               acc.0, acc.8: float32[8] in register
acc[lane8 + 8] = acc[lane8 + 8] + x  ->  acc.8[lane8] = acc.8[lane8] + x
"""

from dataclasses import replace

from tilewright.ir import expr
from tilewright.ir.index import Index, as_index
from tilewright.ir.kernel import Allocate, Body, Buffer, Lane, Statement, rewrite, statements, stores, with_bodies
from tilewright.ir.rewrite import LoadRule, Rewriter


def promote_registers(body: Body) -> Body:
    local = [b for s in statements(body) if isinstance(s, Allocate) for b in s.buffers if b.scope == "local"]
    if not local:
        return body
    offsets: dict[Buffer, set[Index]] = {buffer: set() for buffer in local}
    parts = [part for store in stores(body) for part in (*store.targets, *store.values)]
    for load in expr.loads(parts):
        if load.args[0] in offsets:
            offsets[load.args[0]].add(load.args[1])
    for store in stores(body):
        for target in store.targets:
            if store.lane and store.lane not in target.uses:  # A masked vector that has one live lane.
                offsets.pop(target.args[0], None)
    registers = {buffer: found for buffer, used in offsets.items() if (found := _registers(buffer, used))}
    rewriter = Rewriter(loads={buffer: _register_rule(found) for buffer, found in registers.items()})
    return _reallocate(rewrite(body, rewriter), registers)


def _registers(buffer: Buffer, offsets: set[Index]) -> dict[Index, Buffer] | None:
    found, free = {}, None
    for offset in sorted(offsets, key=lambda offset: offset.const):
        across = offset - offset.const
        if (across.terms and not isinstance(across.atom, Lane)) or (free is not None and offset.const < free):
            return None
        free = int(offset.hi) + 1
        found[offset] = Buffer(f"{buffer.name}.{offset.const}", buffer.dtype, as_index(free - offset.const), "register")
    return found


def _register_rule(registers: dict[Index, Buffer]) -> LoadRule:
    return lambda at: expr.load(registers[at[0]], [at[0] - at[0].const])


def _reallocate(body: Body, registers: dict[Buffer, dict[Index, Buffer]]) -> Body:
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, Allocate):
            split = (registers[b].values() if b in registers else [b] for b in statement.buffers)
            statement = replace(statement, buffers=tuple(buffer for buffers in split for buffer in buffers))
        result.append(with_bodies(statement, lambda inner: _reallocate(inner, registers)))
    return tuple(result)
