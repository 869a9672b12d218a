"""Operators on a tensor that has room to grow along one axis, as a key-value cache that lives between runs has.

Such a buffer may be *tiled*: its (..., positions, width) then lie as (..., tiles, width, `TILE` positions), so that a
product with the keys finds neighbouring positions in the lanes of one vector.
"""

from collections.abc import Sequence

from tilewright.ir import expr
from tilewright.ir.compute import compute, require, require_shape
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Site, Size, as_index, as_size, checked, vouched
from tilewright.ir.serial import Steps
from tilewright.ir.state_layout import TILE
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import operator


@operator()
def write_at(buffer: Tensor, new: Tensor, axis: int, start: Size, *, is_tiled: bool = False) -> Tensor:
    """`buffer` with `new` in place of the positions from `start` on. Done in place, it writes only those."""
    length = new.shape[axis]
    room = untiled_shape(buffer.shape) if is_tiled else buffer.shape
    checks = require_shape(new.shape, _with_size(room, axis, length), "the new part of a state")
    checks.append(require(as_index(start) + length <= room[axis], "a state has no room for its new part"))
    steps = Steps("write_at", in_bounds=True)
    result = steps.array(buffer)
    with steps.loops(new.shape) as at:
        result[_place([*at[:axis], at[axis] + start, *at[axis + 1 :]], is_tiled)] = new[at]
    return steps.result(result, checks=checks)


@operator()
def write_after(
    buffer: Tensor, new: Tensor, kept: Tensor, length: Size, next_length: Size, *, is_tiled: bool = False
) -> Tensor:
    """Write `new` into a (batch, heads, positions, width) buffer, after the first `kept[entry]` of each entry.

    No entry may keep more than `length`. Nothing is written from `next_length` on.
    """
    batch, heads, added, width = new.shape
    room = untiled_shape(buffer.shape) if is_tiled else buffer.shape
    checks = require_shape(new.shape, _with_size(room, 2, added), "the new part of a state")
    checks += require_shape(kept.shape, [batch], "the lengths of the cache")
    checks.append(require(as_index(next_length) <= room[2], "a state has no room for its new part"))
    site = Site("the cache is shorter than the lengths that are given for it")
    steps = Steps("write_after", in_bounds=True)
    result = steps.array(buffer)
    with steps.loops([batch, heads]) as (entry, head):
        start = steps.scalar(checked(kept[entry].astype(DType.INT64), as_index(length) + 1, site).astype(DType.INT64))
        first = vouched(start.value, as_index(length) + 1)
        with steps.loop(added, until=lambda row: first + row >= next_length) as row, steps.loop(width) as column:
            result[_place([entry, head, first + row, column], is_tiled)] = new[entry, head, row, column]
    return steps.result(result, checks=checks)


@operator()
def first_positions(buffer: Tensor, axis: int, length: Size, *, is_tiled: bool = False) -> Tensor:
    """The part of `buffer` that is in use. Its readers take it in as they do any move, so nothing is copied."""
    room = untiled_shape(buffer.shape) if is_tiled else buffer.shape
    check = require(as_index(length) <= room[axis], "a state is longer than its capacity")

    def element(*at: Index) -> Expr:
        return buffer[_place(at, is_tiled)]

    return compute(_with_size(room, axis, length), element, name="first_positions", checks=[check], in_bounds=True)


@operator()
def in_tiles(x: Tensor, tiles: Size) -> Tensor:
    """A tiled buffer that starts with the positions of `x`, and ends with zeros."""
    *leading, positions, width = x.shape

    def element(*at: Index) -> Expr:
        position = at[-3] * TILE + at[-1]
        return expr.where(position < positions, x[*at[:-3], position, at[-2]], 0)

    return compute([*leading, tiles, width, TILE], element, name="in_tiles", in_bounds=True)


def untiled_shape(shape: Sequence[Size]) -> list[Size]:
    """The shape of the tensor that a tiled buffer has room for."""
    return [*shape[:-3], as_size(shape[-3] * TILE), shape[-2]]


def _place(at: Sequence[Index], is_tiled: bool) -> tuple[Index, ...]:
    """Where an element lies in a buffer."""
    return (*at[:-2], at[-2] // TILE, at[-1], at[-2] % TILE) if is_tiled else tuple(at)


def _with_size(shape: Sequence[Size], axis: int, size: Size) -> list[Size]:
    return [*shape[:axis], size, *shape[axis + 1 :]]
