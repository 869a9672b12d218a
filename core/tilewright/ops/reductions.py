"""Reductions over chosen axes. `axis` is one axis, several, or None for all; `keepdims` leaves them with size 1."""

from collections.abc import Callable, Sequence

from tilewright.ir import reduction
from tilewright.ir.compute import compute, require
from tilewright.ir.division import ravel
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, as_index, volume
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import Axes, normalise_axes, operator


def reduced_axes(op: str, x: Tensor, axis: Axes | None) -> list[int]:
    return sorted(range(x.ndim) if axis is None else normalise_axes(op, axis, x.ndim))


def _reduce(
    op: str,
    x: Tensor,
    axis: Axes | None,
    keepdims: bool,
    fold: Callable[[Expr, Sequence[Index]], Expr],
    *,
    needs_elements: bool = False,
) -> Tensor:
    over = {n: reduction.reduce_axis(x.shape[n], f"k{n}") for n in reduced_axes(op, x, axis)}
    kept = [n for n in range(x.ndim) if keepdims or n not in over]
    checks = [require(as_index(x.shape[n]) > 0, f"{op}: axis {n} is empty") for n in over if needs_elements]

    def element(*at: Index) -> Expr:
        positions = {**dict(zip(kept, at, strict=True)), **over}
        return fold(x[[positions[n] for n in range(x.ndim)]], list(over.values()))

    return compute([1 if n in over else x.shape[n] for n in kept], element, name=op, checks=checks, in_bounds=True)


@operator()
def sum(x: Tensor, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """The sum, in the dtype of `x`."""
    return _reduce("sum", x, axis, keepdims, lambda value, over: reduction.sum(value, over=over))


@operator()
def prod(x: Tensor, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """The product, in the dtype of `x`."""
    return _reduce("prod", x, axis, keepdims, lambda value, over: reduction.prod(value, over=over))


@operator()
def mean(x: Tensor, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """The mean. That of integers is summed in int64, and rounds toward zero."""
    count = as_index(volume(x.shape[n] for n in reduced_axes("mean", x, axis)))
    wide = x.dtype if x.dtype.is_float else "int64"

    def fold(value: Expr, over: Sequence[Index]) -> Expr:
        return (reduction.sum(value.astype(wide), over=over) / count).astype(x.dtype)

    return _reduce("mean", x, axis, keepdims, fold)


@operator()
def max(x: Tensor, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """The largest element: NaN if any is, and the dtype's lowest value if there are none."""
    return _reduce("max", x, axis, keepdims, lambda value, over: reduction.max(value, over=over))


@operator()
def min(x: Tensor, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element: NaN if any is, and the dtype's highest value if there are none."""
    return _reduce("min", x, axis, keepdims, lambda value, over: reduction.min(value, over=over))


def _arg_extreme(kind: str, x: Tensor, axis: Axes | None, keepdims: bool, last: bool) -> Tensor:
    sizes = [x.shape[n] for n in reduced_axes(f"arg{kind}", x, axis)]

    def fold(value: Expr, over: Sequence[Index]) -> Expr:
        return reduction.arg_extreme(kind, value, ravel(over, sizes), over=over, last=last)

    return _reduce(f"arg{kind}", x, axis, keepdims, fold, needs_elements=True)


@operator()
def argmax(x: Tensor, axis: Axes | None = None, *, keepdims: bool = False, last: bool = False) -> Tensor:
    """The int64 position of the first (or `last`) largest element, row-major over the axes. A NaN is the largest."""
    return _arg_extreme("max", x, axis, keepdims, last)


@operator()
def argmin(x: Tensor, axis: Axes | None = None, *, keepdims: bool = False, last: bool = False) -> Tensor:
    """The int64 position of the first (or `last`) smallest element, row-major over the axes. A NaN is the smallest."""
    return _arg_extreme("min", x, axis, keepdims, last)
