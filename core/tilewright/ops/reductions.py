"""Reductions over chosen axes. `axis` is one axis, several, or None for all; `exclude` chooses the others instead.

`keepdims` leaves the reduced axes there, with size 1.
"""

from collections.abc import Callable, Sequence

from tilewright.ir import reduction
from tilewright.ir.compute import compute, require
from tilewright.ir.division import ravel
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, as_index, volume
from tilewright.ir.operator import Role
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import Axes, normalise_axes, operator, require_floats
from tilewright.ops.elementwise import converted, multiply, subtract


def reduced_axes(op: str, x: Tensor, axis: Axes | None, exclude: bool) -> list[int]:
    """The axes that a reduction runs over, in order."""
    listed = None if axis is None else normalise_axes(op, axis, x.ndim)
    return [n for n in range(x.ndim) if listed is None or (n in listed) != exclude]


def reduce_axes(
    op: str,
    x: Tensor,
    axis: Axes | None,
    keepdims: bool,
    exclude: bool,
    fold: Callable[[Expr, Sequence[Index]], Expr],
    *,
    needs_elements: bool = False,
) -> Tensor:
    """Reduce some axes of `x` by `fold`, which is given an element and the reduction's axes."""
    over = {n: reduction.reduce_axis(x.shape[n], f"k{n}") for n in reduced_axes(op, x, axis, exclude)}
    kept = [n for n in range(x.ndim) if keepdims or n not in over]
    checks = [require(as_index(x.shape[n]) > 0, f"{op}: axis {n} is empty") for n in over if needs_elements]

    def element(*at: Index) -> Expr:
        positions = {**dict(zip(kept, at, strict=True)), **over}
        return fold(x[[positions[n] for n in range(x.ndim)]], list(over.values()))

    return compute([1 if n in over else x.shape[n] for n in kept], element, name=op, checks=checks, in_bounds=True)


@operator(role=Role.REDUCES)
def sum(x: Tensor, axis: Axes | None = None, *, keepdims: bool = False, exclude: bool = False) -> Tensor:
    """The sum, in the dtype of `x`."""
    return reduce_axes("sum", x, axis, keepdims, exclude, lambda value, over: reduction.sum(value, over=over))


@operator(role=Role.REDUCES)
def prod(x: Tensor, axis: Axes | None = None, *, keepdims: bool = False, exclude: bool = False) -> Tensor:
    """The product, in the dtype of `x`."""
    return reduce_axes("prod", x, axis, keepdims, exclude, lambda value, over: reduction.prod(value, over=over))


@operator(role=Role.REDUCES)
def mean(x: Tensor, axis: Axes | None = None, *, keepdims: bool = False, exclude: bool = False) -> Tensor:
    """The mean. That of integers is summed in int64, and rounds toward zero."""
    count = as_index(volume(x.shape[n] for n in reduced_axes("mean", x, axis, exclude)))
    wide = x.dtype.widened if x.dtype.is_float else "int64"

    def fold(value: Expr, over: Sequence[Index]) -> Expr:
        return (reduction.sum(value.astype(wide), over=over) / count).astype(x.dtype)

    return reduce_axes("mean", x, axis, keepdims, exclude, fold)


@operator(role=Role.REDUCES)
def max(x: Tensor, axis: Axes | None = None, *, keepdims: bool = False, exclude: bool = False) -> Tensor:
    """The largest element: NaN if any is, and the dtype's lowest value if there are none."""
    return reduce_axes("max", x, axis, keepdims, exclude, lambda value, over: reduction.max(value, over=over))


@operator(role=Role.REDUCES)
def min(x: Tensor, axis: Axes | None = None, *, keepdims: bool = False, exclude: bool = False) -> Tensor:
    """The smallest element: NaN if any is, and the dtype's highest value if there are none."""
    return reduce_axes("min", x, axis, keepdims, exclude, lambda value, over: reduction.min(value, over=over))


@operator(role=Role.REDUCES)
def variance(x: Tensor, axis: Axes | None = None, *, keepdims: bool = False, exclude: bool = False) -> Tensor:
    """The mean square distance from the mean. It takes two passes, so a large mean costs no accuracy."""
    require_floats("variance", x)
    wide = converted(x, x.dtype.widened)
    distance = subtract(wide, mean(wide, axis, keepdims=True, exclude=exclude))
    return converted(mean(multiply(distance, distance), axis, keepdims=keepdims, exclude=exclude), x.dtype)


@operator(role=Role.REDUCES)
def all(x: Tensor, axis: Axes | None = None, *, keepdims: bool = False, exclude: bool = False) -> Tensor:
    """Whether every element is true, or not zero."""
    return reduce_axes("all", x, axis, keepdims, exclude, lambda v, over: reduction.min(v.astype("bool"), over=over))


@operator(role=Role.REDUCES)
def any(x: Tensor, axis: Axes | None = None, *, keepdims: bool = False, exclude: bool = False) -> Tensor:
    """Whether some element is true, or not zero."""
    return reduce_axes("any", x, axis, keepdims, exclude, lambda v, over: reduction.max(v.astype("bool"), over=over))


def _arg_extreme(kind: str, x: Tensor, axis: Axes | None, keepdims: bool, exclude: bool, last: bool) -> Tensor:
    sizes = [x.shape[n] for n in reduced_axes(f"arg{kind}", x, axis, exclude)]

    def fold(value: Expr, over: Sequence[Index]) -> Expr:
        return reduction.arg_extreme(kind, value, ravel(over, sizes), over=over, last=last)

    return reduce_axes(f"arg{kind}", x, axis, keepdims, exclude, fold, needs_elements=True)


@operator(role=Role.REDUCES_IN_ORDER)
def argmax(
    x: Tensor, axis: Axes | None = None, *, keepdims: bool = False, exclude: bool = False, last: bool = False
) -> Tensor:
    """The int64 position of the first (or `last`) largest element, row-major over the axes. A NaN is the largest."""
    return _arg_extreme("max", x, axis, keepdims, exclude, last)


@operator(role=Role.REDUCES_IN_ORDER)
def argmin(
    x: Tensor, axis: Axes | None = None, *, keepdims: bool = False, exclude: bool = False, last: bool = False
) -> Tensor:
    """The int64 position of the first (or `last`) smallest element, row-major over the axes. A NaN is the smallest."""
    return _arg_extreme("min", x, axis, keepdims, exclude, last)
