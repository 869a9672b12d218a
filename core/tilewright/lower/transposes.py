"""Turns the gathers of a loop that transposes a square into whole vectors, which are transposed in registers.

    for i in range(8):                          rows[lane] = x[lane]; rows[8 + lane] = x[n + lane]; ...
        y[i*m + lane] = f(x[lane*n + i])   ->   columns[lane] = rows[lane*8]; columns[8 + lane] = rows[lane*8 + 1]; ...
                                                for i in range(8): y[i*m + lane] = f(columns[i*8 + lane])

A code generator reads a column of a small square by shuffling its rows. A square that a tail cuts keeps its gathers.
"""

from dataclasses import replace

from tilewright.ir import expr
from tilewright.ir.expr import Expr
from tilewright.ir.guards import always_holds, at_least, never_holds
from tilewright.ir.index import Index, Var, as_index, is_checked
from tilewright.ir.kernel import Allocate, Body, Buffer, For, If, Lane, Statement, Store, with_bodies
from tilewright.ir.rewrite import OperationRewriter, Rewriter
from tilewright.ir.tree import LoopKind

SIDES = (8, 16)
"""The sides of the squares that are worth transposing."""


def transpose_squares(body: Body) -> Body:
    """Rewrite each such loop. Tails must be placed, and loops unrolled, already."""
    return tuple(map(_in_statement, body))


def _in_statement(statement: Statement) -> Statement:
    if isinstance(statement, For) and statement.kind is LoopKind.SERIAL and len(statement.body) == 1:
        (store,) = statement.body
        if isinstance(store, Store) and store.lane is not None:
            return _in_loop(statement, store, store.lane)
    return with_bodies(statement, transpose_squares)


def _in_loop(loop: For, store: Store, lane: Lane) -> Statement:
    side = lane.extent.const
    is_whole = at_least(loop.extent, side)
    if side not in SIDES or loop.var.extent is not lane.extent or never_holds(is_whole):
        return loop
    nodes = list(expr.walk(store.values))
    if store.guards or store.intrinsic or store.exits or any(node.op == "below_zero" for node in nodes):
        return loop
    written = {target.args[0] for target in store.targets}
    gathers = [node for node in nodes if node.op == "load" and _runs_down_columns(node, loop.var, lane)]
    if len(gathers) != 1 or gathers[0].args[0] in written:
        return loop
    (gather,) = gathers
    rows, columns = (Buffer(name, gather.dtype, as_index(side * side), "local") for name in ("rows", "columns"))

    def row(buffer: Buffer, number: Index | int) -> Expr:
        return expr.make("load", gather.dtype, buffer, lane.index + number * side)

    def from_columns(node: Expr) -> Expr:
        return row(columns, loop.var.index) if node is gather else node

    steps: list[Statement] = []
    for n in range(side):
        source = Rewriter({lane: as_index(n), loop.var: lane.index}).expr(gather)
        steps.append(Store((row(rows, n),), (source,), lane=lane))
    for n in range(side):
        column = expr.make("load", gather.dtype, rows, lane.index * side + n)
        steps.append(Store((row(columns, n),), (column,), lane=lane))
    rest = replace(store, values=tuple(map(OperationRewriter(from_columns).expr, store.values)))
    square = Allocate((rows, columns), (*steps, replace(loop, extent=lane.extent, body=(rest,))))
    return square if always_holds(is_whole) else If(is_whole, (square,), (loop,))


def _runs_down_columns(load: Expr, var: Var, lane: Lane) -> bool:
    """Whether the lanes of a load from memory lie apart, while each moves on by one element with the variable."""
    buffer, offset = load.args
    is_apart = offset.coefficient(lane) not in (0, 1)
    return buffer.scope != "local" and is_apart and offset.coefficient(var) == 1 and not is_checked(offset)
