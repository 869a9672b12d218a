"""The right operand of a product, packed into panels of columns in the order in which a register tile reads it."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from tilewright.backends.nests import unroll_and_vectorize
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute
from tilewright.ir.expr import Expr
from tilewright.ir.index import ONE, ZERO, Index, Size, ceil_div
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Loop
from tilewright.schedule import Schedule
from tilewright.schedule.base import BlockRef

ReadWeight = Callable[[Index, Sequence[Index], Index], Expr]
"""Gives an element of the right operand, by its group, its place along each axis of the depth, and its column."""
_Axis = TypeVar("_Axis")


def pack_panels(
    name: str, groups: Size, depth: Sequence[Size], columns: Size, width: int, element: ReadWeight
) -> Tensor:
    """Pack the right operand as (group, panel, *depth, column in panel), the last panel padded with zeros."""

    def pack(group: Index, panel: Index, *rest: Index) -> Expr:
        column = panel * width + rest[-1]
        return expr.where(column < columns, element(group, rest[:-1], column), 0)

    return compute([groups, ceil_div(columns, width), *depth, width], pack, name=name, in_bounds=True)


def panel_element(packed: Tensor, group: Index, at: Sequence[Index], column: Index) -> Expr:
    """Read what `pack_panels` made."""
    width = packed.shape[-1]
    return packed[group, column // width, *at, column % width]


def pack_operands(
    name: str,
    groups: Size,
    depth: Sequence[Size],
    columns: Size,
    width: int,
    element: ReadWeight,
    instruction: Intrinsic,
) -> tuple[Tensor, ReadWeight]:
    """Pack the right operand so that each of an instruction's operands is one load, and say how to read it.

    The axes are (group, panel, *window, step, operand in panel, and the operand's own two). Zeros pad the last panel
    and the last step. The reader takes the depth as (*window, step, k in step).
    """
    *window, channels = depth
    step_depth = instruction.loops[0]
    operand_columns = instruction.loops[-1]

    def pack(group: Index, panel: Index, *at: Index) -> Expr:
        *taps, step, operand = at[:-2]
        place, k = in_operand_order(instruction, at[-2], at[-1])
        column = panel * width + operand * operand_columns + place
        channel = step * step_depth + k
        return expr.where((column < columns) & (channel < channels), element(group, [*taps, channel], column), 0)

    steps = [*window, ceil_div(channels, step_depth)]
    operands = [width // operand_columns, *in_operand_order(instruction, operand_columns, step_depth)]
    packed = compute([groups, ceil_div(columns, width), *steps, *operands], pack, name=name, in_bounds=True)

    def read(group: Index, at: Sequence[Index], column: Index) -> Expr:
        within = in_operand_order(instruction, column % operand_columns, at[-1])
        return packed[group, column // width, *at[:-1], column % width // operand_columns, *within]

    return packed, read


def is_depth_innermost(instruction: Intrinsic) -> bool:
    """Whether neighbouring elements of an instruction's operand are neighbours along the depth."""
    [(_, k)] = instruction.right(ZERO, ONE)
    return k is ONE


def in_operand_order(instruction: Intrinsic, place: _Axis, k: _Axis) -> tuple[_Axis, _Axis]:
    """Put an operand's two axes in the order of memory. Given that order, it gives them back as (place, k)."""
    return (place, k) if is_depth_innermost(instruction) else (k, place)


def panel_sums(
    name: str, rows: Size, left: Callable[[Index, Index], Expr], packed: Tensor, over: Sequence[Index]
) -> Tensor:
    """Sum `left(row, group)` times what `pack_panels` made, as (row, group, column) in whole panels."""
    groups, panels, *_, width = packed.shape

    def accumulate(row: Index, group: Index, column: Index) -> Expr:
        return reduction.sum(left(row, group) * panel_element(packed, group, over, column), over=over)

    return compute([rows, groups, panels * width], accumulate, name=name, in_bounds=True)


def register_tile(s: Schedule, block: BlockRef, at: Loop, lanes: int) -> list[Loop]:
    """Sum a (row, group, column) block's tile in registers, and return the loops of its reduction."""
    row, group, column, *depth = s.compute_at(block, at)
    vector, lane = s.split(column, [None, lanes])
    s.reorder(group, *depth, row, vector, lane)
    unroll_and_vectorize(s, row, vector, lane)
    return depth
