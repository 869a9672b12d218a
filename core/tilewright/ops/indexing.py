"""Operators that pick elements by position: at a regular step, or by indices from data."""

import itertools
from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.ir import expr, index
from tilewright.ir.compute import compute, require, require_equal
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import ZERO, Index, Site, Size, abbreviated, as_index, ceil_div, checked, volume
from tilewright.ir.operator import Role
from tilewright.ir.tensor import Check, Tensor
from tilewright.ops.definition import Axes, normalise_axes, normalise_axis, operator, require_indices, require_tensors

_FAR = 2**31 - 1
"""Exporters write this or more for "to the end"."""
_LONGEST = 2**56
"""No axis is longer, so a step or a bound is cut to this before it can overflow."""


@operator(role=Role.ALONG)
def slice(
    x: Tensor,
    start: Sequence[Size | None],
    stop: Sequence[Size | None],
    step: Sequence[Size] | None = None,
    axis: Axes | None = None,
) -> Tensor:
    """`x[start:stop:step]` by Python's rules, on the leading axes by default. Bounds and steps may be symbolic."""
    axes = normalise_axes("slice", range(len(start)) if axis is None else axis, x.ndim)
    steps = [1] * len(axes) if step is None else step
    if not len(start) == len(stop) == len(steps) == len(axes) or not all(isinstance(s, Size) and s != 0 for s in steps):
        raise Error(f"slice: each axis needs a start, a stop and a step other than 0, got {start}, {stop} and {step}")
    shape = list(x.shape)
    checks = list[Check]()
    walks = {}
    for n, first, last, stride in zip(axes, start, stop, steps, strict=True):
        size = as_index(x.shape[n])
        walk = _fixed_walk if isinstance(stride, int) else _open_walk
        begin, stride, length = walk(size, first, last, stride, checks)
        shape[n] = size if length is size else abbreviated(index.maximum(length, 0))
        walks[n] = begin, stride

    def element(*at: Index) -> Expr:
        return x[[walks[n][0] + position * walks[n][1] if n in walks else position for n, position in enumerate(at)]]

    return compute(shape, element, name="slice", checks=checks, in_bounds=True)


def _fixed_walk(
    size: Index, first: Size | None, last: Size | None, stride: Size, checks: list[Check]
) -> tuple[Index, Size, Index]:
    """Return the first position, the step and the length of a slice. The length is negative if the bounds cross."""
    sign = 1 if as_index(stride).const > 0 else -1
    pace = min(abs(as_index(stride).const), _LONGEST)
    low, high = (ZERO, size) if sign > 0 else (as_index(-1), size - 1)
    begin, end = (low, high) if sign > 0 else (high, low)
    begin = begin if first is None else _bound(first, size, low, high, checks)
    end = end if last is None else _bound(last, size, low, high, checks)
    return begin, pace * sign, as_index(ceil_div((end - begin) * sign, pace))


def _open_walk(
    size: Index, first: Size | None, last: Size | None, stride: Size, checks: list[Check]
) -> tuple[Index, Size, Index]:
    """Do as `_fixed_walk` does, for a step whose value, and perhaps whose sign, only a run can tell."""
    stride = as_index(stride)
    checks.append(require(~expr.equal(stride, 0), f"slice: the step {stride} is 0"))
    is_backward = _is_negative(stride)
    low = -is_backward
    high = size - is_backward
    begin = is_backward * high if first is None else _bound(first, size, low, high, checks)
    end = high - is_backward * size if last is None else _bound(last, size, low, high, checks)
    span = as_index(abbreviated((end - begin) * (1 - 2 * is_backward)))
    pace = index.maximum(stride, -stride)
    return as_index(abbreviated(begin)), stride, (span - 1) // pace + 1


def _is_negative(size: Index) -> Index:
    """Return 1 if the size is negative, and 0 if not."""
    return index.minimum(index.maximum(-size, 0), 1)


def _bound(bound: Size, size: Index, low: Index, high: Index, checks: list[Check]) -> Index:
    """Turn a bound of a slice into a position from `low` to `high`. A negative bound counts from the end."""
    if isinstance(bound, int) and abs(bound) >= _FAR and size.terms:
        checks.append(require(size < min(abs(bound), 2**52), f"slice: the axis is longer than the bound {bound}"))
        return high if bound > 0 else low
    if isinstance(bound, int) and bound < 0:  # In this form, the length of `x[-k:]` comes out as `min(size, k)`.
        return size - index.minimum(size - low, min(-bound, _LONGEST))
    bound = as_index(bound)
    if bound is size:
        return high
    if size.terms and bound is -size:  # If the size is 0, the bound does not count from the end, but the axis is empty.
        return ZERO if high is size else index.minimum(high, 0)
    return index.minimum(index.maximum(bound + _is_negative(bound) * size, low), high)


@operator(role=Role.ALONG)
def split(x: Tensor, sizes: Sequence[Size], axis: int = 0) -> tuple[Tensor, ...]:
    """Cut an axis into parts of these sizes, which must add up to its own."""
    if isinstance(sizes, Size):
        raise Error(f"split: it takes the size of each part, not their number, got {sizes}")
    along = normalise_axis("split", axis, x.ndim)
    *starts, total = itertools.accumulate(sizes, initial=0)
    fits = expr.all_of([expr.equal(total, x.shape[along]), *(as_index(size) >= 0 for size in dict.fromkeys(sizes))])
    check = require(fits, f"split: axis {along} of {list(x.shape)} cannot be cut into parts of {list(sizes)}")

    def part(start: Size, size: Size) -> Tensor:
        def element(*at: Index) -> Expr:
            return x[*at[:along], at[along] + start, *at[along + 1 :]]

        shape = [*x.shape[:along], size, *x.shape[along + 1 :]]
        return compute(shape, element, name="split", checks=[check], in_bounds=True)

    return tuple(map(part, starts, sizes))


@operator(role=Role.ALONG)
def flip(x: Tensor, axis: Axes | None = None) -> Tensor:
    """Reverse some axes, or all of them."""
    axes = range(x.ndim) if axis is None else normalise_axes("flip", axis, x.ndim)

    def element(*at: Index) -> Expr:
        return x[[x.shape[n] - 1 - position if n in axes else position for n, position in enumerate(at)]]

    return compute(x.shape, element, name="flip", in_bounds=True)


@operator()
def dilate(x: Tensor, strides: Sequence[int], value: float = 0) -> Tensor:
    """Put `stride - 1` cells of `value` between neighbours, along each axis."""
    if len(strides) != x.ndim or not all(isinstance(stride, int) and stride > 0 for stride in strides):
        raise Error(f"dilate: it needs a positive stride for each of {x.ndim} axes, got {strides}")
    shape = [index.maximum((size - 1) * stride + 1, 0) for size, stride in zip(x.shape, strides, strict=True)]

    def element(*at: Index) -> Expr:
        on_grid = expr.all_of(position % stride < 1 for position, stride in zip(at, strides, strict=True))
        return expr.where(on_grid, x[[position // stride for position, stride in zip(at, strides, strict=True)]], value)

    return compute(shape, element, name="dilate", in_bounds=True)


def take(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """Pick the slices of `x` at `indices` along an axis. The shape of `indices` takes the place of that axis.

    A negative index counts from the end. An index that is out of range fails the run.
    """
    return _take(x, indices, *_axis_and_message("take", x, indices, axis))


def take_along_axis(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """For each element of `indices`, pick the element of `x` at the same position, but at that index along `axis`."""
    return _take_along_axis(x, indices, *_axis_and_message("take_along_axis", x, indices, axis))


def _axis_and_message(op: str, x: Tensor, indices: Tensor, axis: int) -> tuple[int, str]:
    require_tensors(op, x=x, indices=indices)
    along = normalise_axis(op, axis, x.ndim)
    require_indices(op, indices)
    place = f"axis {along} of '{x.name}', whose size is {x.shape[along]}"
    return along, f"an index in '{indices.name}' is out of range for {place}"


def checked_position(value: Expr, size: Size, message: str) -> Index:
    """An index from data that counts from the end if it is negative, and that a run checks."""
    position = value.astype(DType.INT64)
    if value.dtype.is_signed:
        position = expr.where(position < 0, position + size, position)
    return checked(position, as_index(size), Site(message))


def require_elements(size: Size, shape: Sequence[Size], message: str) -> Check:
    """Check that an axis of this size has an element to pick, unless the result's shape is empty."""
    return require((as_index(size) > 0) | (as_index(volume(shape)) < 1), message)


def require_fit(op: str, x: Tensor, indices: Tensor, axis: int, message: str) -> list[Check]:
    """Check that `indices` fits inside `x` on every axis but one, and that there is something to pick on that one."""
    misfit = f"{op}: indices of shape {list(indices.shape)} do not fit inside {list(x.shape)}"
    checks = [require(indices.ndim == x.ndim, misfit), require_elements(x.shape[axis], indices.shape, message)]
    return checks + [require(as_index(indices.shape[n]) <= x.shape[n], misfit) for n in range(x.ndim) if n != axis]


@operator("take")
def _take(x: Tensor, indices: Tensor, axis: int, message: str) -> Tensor:
    shape = [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
    after = axis + indices.ndim

    def element(*at: Index) -> Expr:
        return x[*at[:axis], checked_position(indices[at[axis:after]], x.shape[axis], message), *at[after:]]

    check = require_elements(x.shape[axis], shape, message)
    return compute(shape, element, name="take", checks=[check], in_bounds=True)


@operator("take_along_axis")
def _take_along_axis(x: Tensor, indices: Tensor, axis: int, message: str) -> Tensor:
    checks = require_fit("take_along_axis", x, indices, axis, message)

    def element(*at: Index) -> Expr:
        return x[*at[:axis], checked_position(indices[at], x.shape[axis], message), *at[axis + 1 :]]

    return compute(indices.shape, element, name="take", checks=checks, in_bounds=True)


@operator()
def take_nd(x: Tensor, indices: Tensor, *, batch_axes: int = 0) -> Tensor:
    """The slices of `x` at the tuples along the last axis of `indices`. Both start with `batch_axes` shared axes."""
    depth = indices.shape[-1] if indices.ndim else 0
    misfit = f"take_nd: {indices} cannot index {list(x.shape)} after {batch_axes} shared axes"
    if not (isinstance(depth, int) and indices.dtype.is_integer and 0 <= batch_axes < indices.ndim):
        raise Error(misfit)
    end = batch_axes + depth
    lead = indices.ndim - 1
    shape = [*indices.shape[:-1], *x.shape[end:]]
    message = f"take_nd: an index is out of range for {list(x.shape)}"
    checks = [require(end <= x.ndim, misfit), *(require_equal(x.shape[n], shape[n], misfit) for n in range(batch_axes))]
    checks += [require_elements(size, shape, message) for size in x.shape[batch_axes:end]]

    def element(*at: Index) -> Expr:
        picked = [checked_position(indices[*at[:lead], n], x.shape[batch_axes + n], message) for n in range(depth)]
        return x[*at[:batch_axes], *picked, *at[lead:]]

    return compute(shape, element, name="take", checks=checks, in_bounds=True)
