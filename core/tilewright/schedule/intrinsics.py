"""The primitive that hands loops to one instruction."""

import itertools

from tilewright.ir import expr
from tilewright.ir.expr import Expr
from tilewright.ir.index import ZERO, Index, Var, as_index
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.kernel import Store, lane
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tree import Block, Loop, LoopKind, descendants, loops_around, loops_in
from tilewright.schedule.base import ScheduleError, primitive
from tilewright.schedule.loops import LoopPrimitives


class IntrinsicPrimitives(LoopPrimitives):
    @primitive
    def tensorize(self, loop: Loop, intrinsic: Intrinsic) -> None:
        """Run a reduction loop and the loops inside it as one instruction. On a target without it they are unrolled."""
        self._require_live("tensorize", loop)
        if not isinstance(intrinsic, Intrinsic):
            raise ScheduleError("tensorize", loop, f"expected an intrinsic, got {intrinsic!r}")
        self._require_plain("tensorize", *loops_in([loop]))
        instruction(loop, intrinsic)
        for inner in loops_in([loop]):
            inner.kind = LoopKind.UNROLLED
        loop.intrinsic = intrinsic


def instruction(loop: Loop, intrinsic: Intrinsic) -> Store:
    """The loops as one store on tensors. Of the block's axes that they move, the last is the intrinsic's columns."""

    def refusal(reason: str) -> ScheduleError:
        return ScheduleError("tensorize", loop, f"{intrinsic!r} {reason}")

    *nodes, block = descendants([loop])
    loops = loops_in([loop])
    if not isinstance(block, Block) or nodes != loops or tuple(inner.extent for inner in loops) != intrinsic.loops:
        raise refusal(f"stands for one block in loops of {list(intrinsic.loops)}")
    if [inner.is_reduction for inner in loops] != [inner is loop for inner in loops]:
        raise refusal("needs its reduction loop first, and then the loops over its sums")
    factors = _factors(block, intrinsic)
    if factors is None:
        raise refusal("adds products of {} and {} in {}".format(*intrinsic.dtypes))
    lanes = [outer for outer in loops_around(loop) if outer.thread == "lane" and intrinsic.lanes > 1]
    if intrinsic.lanes > 1 and [outer.extent for outer in lanes] != [intrinsic.lanes]:
        raise refusal(f"must be inside a loop of {intrinsic.lanes} that is bound to 'lane'")
    own = {inner.var for inner in (*loops, *lanes)}
    guards = tuple(_for_whole_tile(guard, own) for guard in block.conditions)
    if any(not own.isdisjoint(guard.uses) for guard in guards):
        raise refusal("cannot run a tail; pad its operands to whole tiles")

    thread = lanes[0].var.index if lanes else ZERO
    row, column = intrinsic.sums(thread, *(inner.var.index for inner in loops[1:]))
    at = {axis: block.bind(axis.index) for axis in (*block.axes, *block.reduce_axes)}
    depth = next((axis for axis in block.reduce_axes if loop.var in at[axis].uses), None)
    moved = [axis for axis in block.axes if not own.isdisjoint(at[axis].uses)]
    columns = moved.pop() if moved and column is not ZERO else None
    rows = moved.pop() if moved and row is not ZERO else None
    offsets = {rows: row, columns: column, depth: loop.var.index}
    origin = {axis: index - offsets.get(axis, ZERO) for axis, index in at.items()}
    crossed = (row is not ZERO and rows in factors[1].uses) or (column is not ZERO and columns in factors[0].uses)
    is_unmatched = (rows is None and row is not ZERO) or (columns is None and column is not ZERO)
    if crossed or is_unmatched or any(not own.isdisjoint(index.uses) for index in origin.values()):
        raise refusal("lays out its sums in another way than these loops do")

    def operand(factor: Expr, axis: Var | None, position: Index, k: Index) -> Expr:
        moves = {axis: position, depth: k}
        return Rewriter({each: index + moves.get(each, ZERO) for each, index in origin.items()}).expr(factor)

    element = lane(intrinsic.width)
    left_element = lane(intrinsic.left_width or intrinsic.width)
    operands = [operand(factors[0], rows, *place) for place in intrinsic.left(thread, left_element.index)]
    operands += [operand(factors[1], columns, *place) for place in intrinsic.right(thread, element.index)]
    total = expr.load(block.tensors[0], block.written)
    points = itertools.product(*(map(as_index, range(extent)) for extent in intrinsic.loops[1:]))
    sums = (Rewriter(dict(zip((inner.var for inner in loops[1:]), point, strict=True))).expr(total) for point in points)
    return Store(tuple(sums), tuple(operands), guards, element, intrinsic)


def _for_whole_tile(guard: Index, own: set[Var]) -> Index:
    """Drop the instruction's own loops from a guard that they never change: `4*i + j < 12` is `4*i < 12` for j < 4."""
    outer, within = guard.partition(own)
    if within.terms and outer.terms and within.lo >= 0 and outer.const % outer.stride + within.hi < outer.stride:
        return outer
    return guard


def _factors(block: Block, intrinsic: Intrinsic) -> list[Expr] | None:
    product = block.values[0]
    if block.reducer is None or not block.reducer.is_sum or product.op != "mul":
        return None
    factors = [factor.args[0] if factor.op == "cast" else factor for factor in product.args]
    return factors if tuple(part.dtype for part in (*factors, product)) == intrinsic.dtypes else None
