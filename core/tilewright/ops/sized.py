"""Operators that turn sizes into values, or values into sizes."""

import math
from collections.abc import Sequence

import numpy as np

from tilewright.errors import Error
from tilewright.ir import expr, index, reduction
from tilewright.ir.compute import compute, require_sizes
from tilewright.ir.division import unravel
from tilewright.ir.dtype import DType, DTypeLike, as_dtype
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index, ceil_div, volume
from tilewright.ir.tensor import Tensor, size_from
from tilewright.ops.definition import operator, require_tensors

Bound = Tensor | Index | float
_FAN = 32
_LEVELS = 3


@operator()
def sizes(values: Sequence[Size]) -> Tensor:
    """An int64 vector of these sizes."""
    return compute([len(values)], lambda i: expr.pick(i, values), name="sizes", checks=require_sizes(values, "shape"))


def shape_of(x: Tensor) -> Tensor:
    """The shape of `x`, as an int64 vector. `x` itself is not computed for it."""
    require_tensors("shape_of", x=x)
    return sizes(x.shape)


def arange(start: Bound, stop: Bound | None = None, step: Bound = 1, dtype: DTypeLike | None = None) -> Tensor:
    """`start, start + step, ...`, short of `stop`. Each may be a number, a symbolic size or a tensor of one element.

    With a tensor among them, the length is found at run time.
    """
    bounds: list[Bound] = [0, start, step] if stop is None else [start, stop, step]
    tensors = [bound for bound in bounds if isinstance(bound, Tensor)]
    if any(volume(tensor.shape) != 1 for tensor in tensors):
        raise Error(f"arange: a bound must have one element, got {', '.join(str(list(t.shape)) for t in tensors)}")
    if any(tensor.dtype is DType.UINT64 for tensor in tensors):
        raise Error("arange: a bound must fit int64, so it cannot be uint64; cast it first")
    is_float = any(isinstance(b, float | np.floating) or (isinstance(b, Tensor) and b.dtype.is_float) for b in bounds)
    natural = tensors[0].dtype if tensors and tensors[0].dtype.is_float == is_float else None
    result = as_dtype(dtype or natural or (DType.FLOAT32 if is_float else DType.INT64))
    exact = DType.FLOAT64 if is_float else DType.INT64
    first, last, stride = (
        bound[[0] * bound.ndim].astype(exact) if isinstance(bound, Tensor) else expr.as_expr(bound, exact)
        for bound in bounds
    )
    message = "arange: the step is 0, or a bound is not finite"
    is_fixed = not (first.uses or last.uses or stride.uses)
    if is_fixed and not (stride.args[0] and all(math.isfinite(bound.args[0]) for bound in (first, last, stride))):
        raise Error(message)
    length: Size
    if is_float and is_fixed:
        length = math.ceil(min(max((last.args[0] - first.args[0]) / stride.args[0], 0), 2**62))
    elif not is_float and not tensors and isinstance(step, int) and step:
        span = (as_index(last.args[0]) - first.args[0]) * (1 if step > 0 else -1)
        length = index.maximum(ceil_div(span, abs(step)), 0)
    else:
        length = size_from(compute([], lambda: _length(first, last, stride), name="arange"), message)
    if not tensors:
        return _progression(first, stride, length, result)
    return _evenly_spaced(first, stride, length, result)


@operator("arange")
def _progression(first: Expr, stride: Expr, length: Size, dtype: DType) -> Tensor:
    """A range that reads no tensor. As an operator, it is one node for all the layers that ask for it."""
    return _evenly_spaced(first, stride, length, dtype)


def _evenly_spaced(first: Expr, stride: Expr, length: Size, dtype: DType) -> Tensor:
    def element(i: Index) -> Expr:
        return (first + stride * i).astype(dtype)

    return compute([length], element, name="arange")


def _length(first: Expr, last: Expr, step: Expr) -> Expr:
    """The number of elements in a range, or -1 if the step is 0 or a bound is not finite."""
    if step.dtype.is_float:
        steps = expr.function("ceil", (last - first) / step)
        valid = abs(steps) < math.inf
        count = steps.astype(DType.INT64)
    else:
        rising = step > 0
        gap = expr.where(rising, last - first, first - last).astype(DType.UINT64)  # Exact, even past int64.
        steps = expr.extreme("min", (gap - 1) / abs(step).astype(DType.UINT64), 2**62).astype(DType.INT64) + 1
        valid = ~expr.equal(step, 0)
        count = expr.where(expr.where(rising, first < last, last < first), steps, 0)
    return expr.where(valid, expr.extreme("max", count, 0), -1)


def argwhere(x: Tensor) -> Tensor:
    """The int64 indices of the elements that are not zero, a row each, in row-major order."""
    require_tensors("argwhere", x=x)
    return _places(x, size_from(_count(x)))


@operator("count_nonzero")
def _count(x: Tensor) -> Tensor:
    k = reduction.reduce_axis(volume(x.shape))
    return compute([], lambda: reduction.sum(flag_at(x, k), over=k), name="count_nonzero", in_bounds=True)


def flag_at(x: Tensor, position: Index) -> Expr:
    """An int64 that is 1 if the element at this position in row-major order is not zero, and otherwise 0."""
    return x[unravel(position, x.shape)].astype(DType.BOOL).astype(DType.INT64)


@operator("argwhere")
def _places(x: Tensor, found: Size) -> Tensor:
    """Count the `found` elements in a tree of running totals, and then walk down that tree to each."""
    counts = compute([volume(x.shape)], lambda i: flag_at(x, i), name="argwhere.flags", in_bounds=True)
    levels = [_running_totals(counts, _FAN)]
    for level in range(1, _LEVELS + 1):
        counts = _last_column(levels[-1])
        levels.append(_running_totals(counts, _FAN if level < _LEVELS else index.maximum(counts.shape[0], 1)))

    group, rank = compute([found], lambda row: (expr.const(0, DType.INT64), row), name="argwhere.start")
    for totals in reversed(levels):
        group, rank = _descend(totals, group, rank)

    def coordinate(row: Index, axis: Index) -> Expr:
        strides = [volume(x.shape[n + 1 :]) for n in range(x.ndim)]
        steps = group[row] / expr.pick(axis, strides)
        size = expr.pick(axis, x.shape)
        return steps - steps / size * size

    return compute([found, x.ndim], coordinate, name="argwhere")


def _running_totals(counts: Tensor, width: Size) -> Tensor:
    """Cut `counts` into rows, and sum along each."""
    k = reduction.reduce_axis(width)
    (length,) = counts.shape

    def element(row: Index, column: Index) -> Expr:
        at = row * width + k
        return reduction.sum(expr.where((k <= column) & (at < length), counts[at], 0), over=k)

    return compute([ceil_div(length, width), width], element, name="argwhere.totals", in_bounds=True)


def _last_column(totals: Tensor) -> Tensor:
    rows, width = totals.shape
    return compute([rows], lambda row: totals[row, width - 1], name="argwhere.counts", in_bounds=True)


def _descend(totals: Tensor, group: Tensor, rank: Tensor) -> tuple[Tensor, Tensor]:
    """Find which member of its group holds each result, and the result's rank within that member."""
    width = totals.shape[1]
    k = reduction.reduce_axis(width)

    def passed(row: Index) -> tuple[Expr, ...]:
        total = totals[group[row], k]
        before = total <= rank[row]
        terms = [before.astype(DType.INT64), expr.where(before, total, 0)]
        return reduction.reduce(
            terms, over=k, identity=[0, 0], combine=lambda a, b: [a[0] + b[0], expr.extreme("max", a[1], b[1])]
        )

    members, skipped = compute(group.shape, passed, name="argwhere.search", in_bounds=True)
    return (
        compute(group.shape, lambda row: group[row] * width + members[row], name="argwhere.group"),
        compute(group.shape, lambda row: rank[row] - skipped[row], name="argwhere.rank"),
    )
