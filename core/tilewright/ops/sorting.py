"""Sorting. Equal values keep their order, and NaN is the largest.

A heap finds the first K of N in N log K steps. If K is a large share of N, a radix sort orders all of them instead.
"""

from typing import NamedTuple

from tilewright.ir import expr, index, reduction
from tilewright.ir.compute import compute, require
from tilewright.ir.division import unravel
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index, volume
from tilewright.ir.serial import Steps
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import normalise_axis, operator, require_same_dtype, require_tensors
from tilewright.ops.elementwise import cast, subtract
from tilewright.ops.heaps import Heap, by_key, sort_key
from tilewright.ops.indexing import take, take_along_axis
from tilewright.ops.movement import reshape
from tilewright.ops.radix_sort import Key, RadixSort
from tilewright.ops.scans import cumsum
from tilewright.ops.scatters import scatter_along_axis
from tilewright.ops.sized import arange, argwhere

_LEAST_FOR_RADIX = 64
"""For fewer results than this, a heap costs less than the counting of a radix sort."""
_LEAST_SHARE_FOR_RADIX = 32
"""So it does if they are less than one part in so many of the axis."""


@operator()
def argsort(x: Tensor, axis: int = -1, *, descending: bool = False, count: Size | None = None) -> Tensor:
    """The int64 indices that put an axis in order; with `count`, only the first so many."""
    along = normalise_axis("argsort", axis, x.ndim)
    s = Steps("argsort", in_bounds=True)
    length = x.shape[along]
    kept = as_index(length if count is None else count)
    check = require((kept >= 0) & (kept <= length), f"argsort: it cannot take {kept} of an axis of {length}")
    keys = compute(x.shape, lambda *at: _rising_key(x[at], descending), name="argsort.keys")
    rows = [*x.shape[:along], *x.shape[along + 1 :]]
    slots = s.array(compute([*rows[:along], kept, *rows[along:]], lambda *at: at[along], name="positions"), "heap")
    margin = index.minimum(kept - _LEAST_FOR_RADIX, kept * _LEAST_SHARE_FOR_RADIX - length)
    by_radix = index.minimum(index.maximum(margin + 1, 0), 1)
    radix_sort = RadixSort(s, rows, length, by_radix) if by_radix.hi else None
    with s.loops(rows) as row, s.when(kept > 0):

        def key(position: Expr | Index) -> Expr:
            return keys[*row[:along], position, *row[along:]]

        precedes = by_key(key)
        heap = Heap(s, slots, row, along, lambda a, b: precedes(b, a))
        if radix_sort is not None:
            with s.when(by_radix > 0):
                in_order = radix_sort(row, key)
                with s.loop(kept) as i:
                    heap[i] = in_order(i)
        if not by_radix.lo:
            with s.when(by_radix < 1):
                heap.build(kept)
                _keep_the_first(s, heap, kept, length, key)
                _take_apart(s, heap, kept)
    return s.result(slots, checks=[check])


def _rising_key(value: Expr, descending: bool) -> Expr:
    key = sort_key(value)
    return (
        expr.bitwise("xor", key, expr.const(-1 if key.dtype.is_signed else key.dtype.highest, key.dtype))
        if descending
        else key
    )


def _keep_the_first(s: Steps, heap: Heap, kept: Index, length: Size, key: Key) -> None:
    """Offer each later position to a heap of `kept` positions, whose root is the last of them in the order."""
    last = s.scalar(key(heap[0]), "last")
    with s.loop(index.maximum(length - kept, 0)) as i, s.when(key(kept + i) < last.value):
        heap.sink(kept + i, kept)
        last.value = key(heap[0])


def _take_apart(s: Steps, heap: Heap, count: Index) -> None:
    """Move each root in turn to the end of the heap, which leaves the slots in the opposite of the heap's order."""
    with s.loop(index.maximum(count - 1, 0)) as i:
        moved = s.scalar(heap[count - 1 - i], "moved")
        heap[count - 1 - i] = heap[0]
        heap.sink(moved.value, count - 1 - i)


def sort(x: Tensor, axis: int = -1, *, descending: bool = False) -> Tensor:
    """The values of an axis, in order."""
    return take_along_axis(x, argsort(x, axis, descending=descending), axis)


def top_k(x: Tensor, k: Size, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest (or smallest) values of an axis, the most extreme first, and their int64 indices."""
    indices = argsort(x, axis, descending=largest, count=k)
    return take_along_axis(x, indices, axis), indices


@operator()
def find(x: Tensor, among: Tensor) -> Tensor:
    """For each element of `x`, the first position of a sorted vector that has its value, or else the vector's length.

    It is a binary search. A NaN finds a NaN, and the two zeros are equal.
    """
    require_same_dtype("find", x, among)
    (length,) = among.shape
    keys = compute([length], lambda i: sort_key(among[i]), name="find.keys")
    s = Steps("find")
    found = s.filled(x.shape, 0)
    with s.loops(x.shape) as at:
        wanted = s.scalar(sort_key(x[at]), "wanted").value
        below = s.scalar(0, "below")
        bits = int(min(as_index(length).hi, 2**62)).bit_length()
        with s.loop(bits, "bit") as bit:
            step = expr.const(1, DType.INT64) << (bits - 1 - bit).astype(DType.INT64)
            more = s.scalar(expr.extreme("min", below.value + step, length - 1), "more").value
            below.value = expr.where(keys[expr.extreme("max", more - 1, 0)] < wanted, more, below.value)
        found[at] = expr.where(expr.equal(keys[below.value], wanted), below.value, length)
    return s.result(found)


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
    order = argsort(reshape(keys, [length])) if width == 1 else _sorted_rows(keys)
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

    slots = s.array(compute([length], lambda i: i, name="positions"), "heap")
    with s.when(as_index(length) > 0):
        heap = Heap(s, slots, (), 0, lambda a, b: precedes(b, a))
        heap.build(length)
        _take_apart(s, heap, as_index(length))
    return s.result(slots)
