"""Finds the sums whose terms all depend on one condition on data, so that it can be tested once, ahead of their loops.

    for k in range(9):                                      for once in range(1):
        y[i] += where(wanted[i], a[i, k], 0)       ->           break unless wanted[i]
                                                                for k in range(9): y[i] += a[i, k]

A sum that is seldom wanted then costs next to nothing.
"""

from typing import NamedTuple

from tilewright.ir.expr import Expr, const
from tilewright.ir.guards import Guard
from tilewright.ir.index import ZERO, is_checked
from tilewright.ir.interval import interval
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import VIRTUAL, Block, LoopKind, blocks_in, loops_around, loops_in


class Skip(NamedTuple):
    """A test that lets a sum leave out its reduction loops."""

    condition: Expr
    """Whether the sum is wanted, in terms of the variables of the loops around it."""
    guards: tuple[Guard, ...]
    """The condition may be read only where all of these hold."""
    term: Expr
    """What the block adds up where the condition holds, in terms of its own axes."""


def skip_for(block: Block) -> Skip | None:
    """The test that lets a block leave out its reduction loops, or None if there is no such test."""
    value = block.values[0]
    if block.reducer is None or not block.reducer.is_sum or value.op != "select" or not block.reduction_loops:
        return None
    top = block.reduction_loops[0]
    if value.args[2] is not const(0, value.dtype) or blocks_in([top]) != [block]:
        return None
    inner = loops_in([top])
    shares_work = any(loop.kind in (LoopKind.BOUND, LoopKind.PARALLEL) or loop.intrinsic for loop in inner)
    is_interleaved = any(loop.kind is LoopKind.VECTOR or loop.thread == VIRTUAL for loop in loops_around(top))
    single_iterations = Rewriter({loop.var: ZERO for loop in inner if loop.extent == 1})
    condition = single_iterations.expr(block.bind_expr(value.args[0]))
    running = {loop.var for loop in inner}
    is_on_data = any(isinstance(used, Tensor) for used in condition.uses) and not is_checked(condition)
    if shares_work or is_interleaved or not is_on_data or not running.isdisjoint(condition.uses):
        return None
    ranges = [interval(guard, running) for guard in block.conditions]
    loosest = tuple(found.first for found in ranges if found is not None)
    return Skip(condition, loosest, value.args[1]) if len(loosest) == len(ranges) else None
