"""Sorting, by a heap: the first K of N take N log K steps. Equal values keep their order, and NaN is the largest."""

from collections.abc import Callable
from typing import NamedTuple

from tilewright.ir import expr, index, reduction
from tilewright.ir.compute import compute, require
from tilewright.ir.division import unravel
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index, volume
from tilewright.ir.serial import Steps, Variable
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import normalise_axis, operator, require_tensors
from tilewright.ops.elementwise import cast, subtract
from tilewright.ops.heaps import Heap, Order, by_key, sort_key
from tilewright.ops.indexing import take, take_along_axis
from tilewright.ops.movement import reshape
from tilewright.ops.scans import cumsum
from tilewright.ops.scatters import scatter_along_axis
from tilewright.ops.sized import arange, argwhere


@operator()
def argsort(x: Tensor, axis: int = -1, *, descending: bool = False, count: Size | None = None) -> Tensor:
    """The int64 indices that put an axis in order; with `count`, only the first so many."""
    along = normalise_axis("argsort", axis, x.ndim)
    s = Steps("argsort", in_bounds=True)
    length = x.shape[along]
    kept = as_index(length if count is None else count)
    check = require((kept >= 0) & (kept <= length), f"argsort: it cannot take {kept} of an axis of {length}")
    keys = compute(x.shape, lambda *at: sort_key(x[at]), name="argsort.keys")

    def order(row: tuple[Index, ...]) -> Order:
        return by_key(lambda position: keys[*row[:along], position, *row[along:]], descending)

    return s.result(_first(s, [*x.shape[:along], kept, *x.shape[along + 1 :]], along, length, order), checks=[check])


def sort(x: Tensor, axis: int = -1, *, descending: bool = False) -> Tensor:
    """The values of an axis, in order."""
    return take_along_axis(x, argsort(x, axis, descending=descending), axis)


def top_k(x: Tensor, k: Size, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest (or smallest) values of an axis, the most extreme first, and their int64 indices."""
    indices = argsort(x, axis, descending=largest, count=k)
    return take_along_axis(x, indices, axis), indices


def _first(
    s: Steps, shape: list[Size], axis: int, length: Size, order: Callable[[tuple[Index, ...]], Order]
) -> Variable:
    """Sort `length` positions, and keep as many of the first as `shape` has room for.

    The kept positions are in a heap whose root is the last of them in the order.
    """
    slots = s.array(compute(shape, lambda *at: at[axis], name="positions"), "heap")
    kept = as_index(shape[axis])
    with s.loops(shape[:axis] + shape[axis + 1 :]) as row, s.when(kept > 0):
        precedes = order(row)
        heap = Heap(s, slots, row, axis, lambda a, b: precedes(b, a))
        heap.build(kept)
        with s.loop(index.maximum(length - kept, 0)) as i, s.when(precedes(expr.as_expr(kept + i), heap[0])):
            heap.sink(kept + i, kept)
        with s.loop(index.maximum(kept - 1, 0)) as i:
            moved = s.scalar(heap[kept - 1 - i], "moved")
            heap[kept - 1 - i] = heap[0]
            heap.sink(moved.value, kept - 1 - i)
    return slots


class Unique(NamedTuple):
    values: Tensor
    indices: Tensor
    """Where each value first occurs."""
    inverse: Tensor
    """For each element, which of the values it is."""
    counts: Tensor


def unique(x: Tensor, axis: int | None = None, *, by_value: bool = True) -> Unique:
    """The distinct elements, or slices along an axis: in rising order `by_value`, or else as they first occur."""
    require_tensors("unique", x=x)
    if axis is None:
        x = reshape(x, [volume(x.shape)])
        axis = 0
    along = normalise_axis("unique", axis, x.ndim)
    keys = _slice_keys(x, along)
    (length, width) = keys.shape
    order = _sorted_rows(keys)
    k = reduction.reduce_axis(width)

    def starts_a_run(i: Index) -> Expr:
        differs = ~expr.equal(keys[order[i], k], keys[order[index.maximum(i - 1, 0)], k])
        return reduction.max(differs | (i < 1), over=k)

    is_start = compute([length], starts_a_run, name="unique.starts", in_bounds=True)
    found = argwhere(is_start)
    starts = reshape(found, [count := found.shape[0]])
    ends = compute([count], lambda i: expr.where(i + 1 < count, starts[i + 1], length), name="unique.ends")
    indices = take(order, starts)
    counts = subtract(ends, starts)
    runs = subtract(cumsum(cast(is_start, DType.INT64)), 1)
    if not by_value:
        moves = argsort(indices)
        indices = take(indices, moves)
        counts = take(counts, moves)
        runs = take(scatter_along_axis(moves, moves, arange(count)), runs)
    return Unique(take(x, indices, along), indices, scatter_along_axis(runs, order, runs), counts)


def _slice_keys(x: Tensor, axis: int) -> Tensor:
    """The sort keys of `x`, with a row for each slice along the axis, and at least one column."""
    others = [*x.shape[:axis], *x.shape[axis + 1 :]]

    def key(row: Index, column: Index) -> Expr:
        at = unravel(column, others)
        return expr.where(column < volume(others), sort_key(x[*at[:axis], row, *at[axis:]]), 0)

    return compute([x.shape[axis], index.maximum(volume(others), 1)], key, name="unique.keys", in_bounds=True)


@operator("sort_rows")
def _sorted_rows(keys: Tensor) -> Tensor:
    (length, width) = keys.shape
    s = Steps("sort_rows", in_bounds=True)

    def precedes(a: Expr, b: Expr) -> Expr:
        column = s.scalar(0, "column")
        with s.loop(width - 1, until=lambda i: ~expr.equal(keys[a, i], keys[b, i])):
            column.value += 1
        return by_key(lambda row: keys[row, column.value])(a, b)

    return s.result(_first(s, [length], 0, length, lambda row: precedes))
