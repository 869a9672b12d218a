"""Operators that store to a copy of a tensor, at indices from data.

A negative index counts from the end, and one out of range fails the run. Updates to one element apply in row-major
order, so with no `reduction` the last wins. "add", "mul", "min", "max" and "mean" take in the old element too, and a
mean of integers is rounded down.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.compute import require_shape
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index
from tilewright.ir.serial import Steps, Variable
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import normalise_axis, operator, require_indices, require_same_dtype
from tilewright.ops.elementwise import converted
from tilewright.ops.indexing import checked_position, require_elements, require_fit

_Update: TypeAlias = tuple[Sequence[Index], Expr]
"""A place, and the value for it."""
_EachUpdate: TypeAlias = Callable[[], contextlib.AbstractContextManager[_Update]]

_REDUCTIONS: dict[str | None, Callable[[Expr, Expr], Expr]] = {
    None: lambda old, new: new,
    "add": lambda old, new: old | new if old.dtype is DType.BOOL else old + new,
    "mul": lambda old, new: old & new if old.dtype is DType.BOOL else old * new,
    "min": functools.partial(expr.extreme, "min"),
    "max": functools.partial(expr.extreme, "max"),
}


@operator()
def scatter_along_axis(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, *, reduction: str | None = None
) -> Tensor:
    """A copy of `x` with `updates` stored at `indices` along an axis. It is the inverse of `take_along_axis`."""
    op = "scatter_along_axis"
    _require_kinds(op, x, indices, updates, reduction)
    along = normalise_axis(op, axis, x.ndim)
    s = Steps(op, in_bounds=True)
    message = _out_of_range(op, x, along)
    checks = require_shape(updates.shape, indices.shape, f"{op}: the updates")
    checks += require_fit(op, x, indices, along, message)

    @contextlib.contextmanager
    def each_update() -> Iterator[_Update]:
        with s.loops(indices.shape[:along] + indices.shape[along + 1 :]) as row, s.loop(indices.shape[along]) as i:
            at = (*row[:along], i, *row[along:])
            yield (*row[:along], checked_position(indices[at], x.shape[along], message), *row[along:]), updates[at]

    return converted(s.result(_updated(s, x, each_update, reduction), checks=checks), x.dtype)


@operator()
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str | None = None) -> Tensor:
    """Each row of `indices` (..., K) picks a slice of `x` by its first K axes, and `updates` has one for each row."""
    return scattered_slices(x, indices, updates, reduction, is_slice_innermost=False)


def scattered_slices(
    x: Tensor, indices: Tensor, updates: Tensor, reduction: str | None, *, is_slice_innermost: bool
) -> Tensor:
    """The steps of `scatter_nd`. The loops over a slice's elements go inside or outside those over the updates."""
    op = "scatter_nd"
    _require_kinds(op, x, indices, updates, reduction)
    if not indices.ndim or not isinstance(depth := indices.shape[-1], int) or depth > x.ndim:
        raise Error(f"{op}: the last axis of indices {list(indices.shape)} must be a constant of at most {x.ndim}")
    messages = [_out_of_range(op, x, axis) for axis in range(depth)]
    s = Steps(op, in_bounds=True)
    checks = require_shape(updates.shape, (*indices.shape[:-1], *x.shape[depth:]), f"{op}: the updates")
    checks += [require_elements(x.shape[axis], indices.shape, message) for axis, message in enumerate(messages)]

    @contextlib.contextmanager
    def each_update() -> Iterator[_Update]:
        outside, inside = ((), x.shape[depth:]) if is_slice_innermost else (x.shape[depth:], ())
        with s.loops(outside) as before, s.loops(indices.shape[:-1]) as row, s.loops(inside) as after:
            within = before + after
            place = [checked_position(indices[*row, n], x.shape[n], message) for n, message in enumerate(messages)]
            yield (*place, *within), updates[*row, *within]

    return converted(s.result(_updated(s, x, each_update, reduction), checks=checks), x.dtype)


def _updated(s: Steps, x: Tensor, each_update: _EachUpdate, reduction: str | None) -> Variable:
    """A copy of `x` with every update applied. Sums and products of 16-bit floats are kept in float32."""
    result = s.array(converted(x, x.dtype.widened) if reduction in ("add", "mul") else x)
    if reduction == "mean":
        _average(s, result, each_update)
    else:
        with each_update() as (place, value):
            result[place] = _REDUCTIONS[reduction](result[place], value.astype(result.dtype))
    return result


def _average(s: Steps, result: Variable, each_update: _EachUpdate) -> None:
    """Replace each updated element by the mean of itself and its updates.

    Each term is divided before it is added, so that no sum overflows. Integers add up their remainders separately.
    """
    is_float = result.dtype.is_float
    widest_integer = DType.INT64 if result.dtype.is_signed else DType.UINT64
    wide = result.dtype.widened if is_float else widest_integer
    counts = s.filled(result.shape, 1, "counts")
    totals = s.filled(result.shape, expr.const(0, wide), "totals")
    rests = None if is_float else s.filled(result.shape, expr.const(0, wide), "rests")

    def add(place: Sequence[Index], value: Expr) -> None:
        value = value.astype(wide)
        count = counts[place].astype(wide)
        totals[place] += value / count
        if rests is not None:
            rests[place] += value - value / count * count

    with each_update() as (place, value):
        counts[place] += 1
    with each_update() as (place, value):
        add(place, value)
    with s.loops(result.shape) as at, s.when(counts[at] > 1):
        add(at, result[at])
        if rests is not None:
            count = counts[at].astype(wide)
            totals[at] += expr.where(rests[at] < 0, rests[at] - count + 1, rests[at]) / count
        result[at] = totals[at].astype(result.dtype)


def _require_kinds(op: str, x: Tensor, indices: Tensor, updates: Tensor, reduction: str | None) -> None:
    require_same_dtype(op, x, updates)
    require_indices(op, indices)
    if reduction not in _REDUCTIONS and (reduction != "mean" or x.dtype is DType.BOOL):
        raise Error(f"{op}: the reduction must be None, add, mul, min, max or, of numbers, mean; not '{reduction}'")


def _out_of_range(op: str, x: Tensor, axis: int) -> str:
    return f"{op}: an index is out of range for axis {axis}, whose size is {x.shape[axis]}"
