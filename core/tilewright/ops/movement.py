"""Operators that move elements without changing them."""

from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.ir import expr, index
from tilewright.ir.compute import compute, require, require_equal
from tilewright.ir.division import ravel, unravel
from tilewright.ir.expr import Expr
from tilewright.ir.index import ZERO, Index, Size, abbreviated, as_index, volume
from tilewright.ir.operator import Role
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import (
    Axes,
    normalise_axes,
    normalise_axis,
    operator,
    require_same_dtype,
    require_tensors,
)


@operator(role=Role.RESHAPES)
def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """The same elements, in row-major order, under another shape. One size may be -1: whatever is left."""
    message = f"reshape: {list(x.shape)} does not have the same number of elements as {list(shape)}"
    known = volume(size for size in shape if size != -1)
    if list(shape).count(-1) > 1 or (-1 in shape and known == 0):
        raise Error(f"reshape: the size for -1 in {list(shape)} is ambiguous")
    sizes = [_remaining(x.shape, shape) if size == -1 else size for size in shape]
    check = require_equal(volume(sizes), volume(x.shape), message)
    return compute(
        sizes, lambda *at: x[unravel(ravel(at, sizes), x.shape)], name="reshape", checks=[check], in_bounds=True
    )


def _remaining(old: Sequence[Size], new: Sequence[Size]) -> Size:
    """The size for the -1 in `new`. Symbolic sizes that both shapes have cancel before any are multiplied out."""
    numerator = list(old)
    denominator = []
    for size in new:
        if isinstance(size, Index) and size in numerator:
            numerator.remove(size)
        elif size != -1:
            denominator.append(size)
    return abbreviated(as_index(volume(numerator)) // volume(denominator))


def reshape_like(x: Tensor, like: Tensor) -> Tensor:
    """`x` in the shape of `like`, which must have as many elements."""
    require_tensors("reshape_like", like=like)
    return reshape(x, like.shape)


def batch_flatten(x: Tensor) -> Tensor:
    """Keep the first axis, and merge all the others."""
    require_tensors("batch_flatten", x=x)
    return reshape(x, [volume(x.shape[:1]), volume(x.shape[1:])])


@operator(role=Role.TRANSPOSES)
def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Axis `n` of the result is axis `axes[n]` of `x`. By default the order is reversed."""
    order = transposed_order(axes, x.ndim)
    if len(order) != x.ndim:
        raise Error(f"transpose: {axes} must list all {x.ndim} axes")
    shape = [x.shape[axis] for axis in order]
    return compute(shape, lambda *at: x[[at[order.index(n)] for n in range(x.ndim)]], name="transpose", in_bounds=True)


def transposed_order(axes: Sequence[int] | None, rank: int) -> Sequence[int]:
    return range(rank)[::-1] if axes is None else normalise_axes("transpose", axes, rank)


@operator(role=Role.RESHAPES)
def expand_dims(x: Tensor, axis: Axes) -> Tensor:
    """Insert axes of size 1, at these positions of the result."""
    rank = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    added, sizes = normalise_axes("expand_dims", axis, rank), iter(x.shape)
    shape = [1 if n in added else next(sizes) for n in range(rank)]
    return compute(
        shape, lambda *at: x[[i for n, i in enumerate(at) if n not in added]], name="expand_dims", in_bounds=True
    )


@operator(role=Role.RESHAPES)
def squeeze(x: Tensor, axis: Axes | None = None) -> Tensor:
    """Remove axes of size 1: these, or else all of them."""
    if axis is None and not all(isinstance(size, int) for size in x.shape):
        raise Error(f"squeeze: {list(x.shape)} has open sizes, so the rank would depend on the run; name the axes")
    units = [n for n, size in enumerate(x.shape) if size == 1]
    gone = units if axis is None else normalise_axes("squeeze", axis, x.ndim)
    checks = [require_equal(x.shape[n], 1, f"squeeze: axis {n} of {list(x.shape)} is not of size 1") for n in gone]

    def element(*at: Index) -> Expr:
        rest = iter(at)
        return x[[ZERO if n in gone else next(rest) for n in range(x.ndim)]]

    shape = [size for n, size in enumerate(x.shape) if n not in gone]
    return compute(shape, element, name="squeeze", checks=checks, in_bounds=True)


@operator(role=Role.ALONG)
def concat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors along an axis. Their other sizes must agree."""
    if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise Error("concat: it needs a list of one or more tensors")
    require_same_dtype("concat", *tensors)
    first, along = tensors[0], normalise_axis("concat", axis, tensors[0].ndim)
    checks = []
    starts = [ZERO]
    for tensor in tensors:
        message = f"concat: the shapes {list(first.shape)}, {list(tensor.shape)} may differ only on axis {along}"
        checks.append(require(tensor.ndim == first.ndim, message))
        checks += [require_equal(tensor.shape[n], size, message) for n, size in enumerate(first.shape) if n != along]
        starts.append(as_index(abbreviated(starts[-1] + tensor.shape[along])))

    def element(at: Sequence[Index], begin: int, end: int) -> Expr:
        if end - begin == 1:
            return tensors[begin][[*at[:along], at[along] - starts[begin], *at[along + 1 :]]]
        middle = (begin + end) // 2
        return expr.where(at[along] < starts[middle], element(at, begin, middle), element(at, middle, end))

    shape = [*first.shape[:along], starts[-1], *first.shape[along + 1 :]]
    return compute(shape, lambda *at: element(at, 0, len(tensors)), name="concat", checks=checks, in_bounds=True)


@operator(role=Role.PER_AXIS, neutral={"repeats": 1})
def tile(x: Tensor, repeats: Sequence[Size]) -> Tensor:
    """Copies of `x` side by side, as many along each axis as `repeats` says."""
    if len(repeats) != x.ndim:
        raise Error(f"tile: it needs a number of repeats for each of {x.ndim} axes, got {list(repeats)}")

    def element(*at: Index) -> Expr:
        axes = zip(at, x.shape, repeats, strict=True)
        return x[[i if count == 1 or size == 0 else i % size for i, size, count in axes]]

    shape = [abbreviated(size * count) for size, count in zip(x.shape, repeats, strict=True)]
    return compute(shape, element, name="tile", in_bounds=True)


@operator(role=Role.PER_AXIS, neutral={"widths": (0, 0)})
def pad(x: Tensor, widths: Sequence[tuple[Size, Size]], value: float = 0, *, mode: str = "constant") -> Tensor:
    """Add `(before, after)` cells to each axis. A negative width crops first.

    They hold `value`, or else cells of `x` by NumPy's `mode` "edge", "reflect" or "wrap".
    """
    if len(widths) != x.ndim or not all(isinstance(pair, Sequence) and len(pair) == 2 for pair in widths):
        raise Error(f"pad: it needs a (before, after) pair for each of {x.ndim} axes, got {widths}")
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise Error(f"pad: the mode must be constant, edge, reflect or wrap, not '{mode}'")
    return padded(x, widths, value, "pad") if mode == "constant" else _extended(x, widths, mode)


def _extended(x: Tensor, widths: Sequence[tuple[Size, Size]], mode: str) -> Tensor:
    shape = list(x.shape)
    spans = {}
    fits = {}
    for n, (before, after) in enumerate(widths):
        if (before, after) != (0, 0):
            first = index.maximum(-before, 0)
            kept = x.shape[n] - first - index.maximum(-after, 0)
            least = index.maximum(index.maximum(before, after), 0) if mode == "reflect" else ZERO
            fits[f"pad: axis {n} of {list(x.shape)} is too short for {mode} {widths[n]}"] = kept > least
            shape[n], spans[n] = abbreviated(x.shape[n] + before + after), (first, kept, before + first)
    is_empty = expr.all_of(as_index(size) >= 0 for size in shape) & ~expr.all_of(as_index(size) > 0 for size in shape)
    checks = [require(condition | is_empty, message) for message, condition in fits.items()]

    def source(at: Index, first: Index, kept: Index, added: Index) -> Index:
        at -= added
        if mode == "reflect":
            at = index.minimum(index.maximum(at, -at), 2 * (kept - 1) - at)
        return first + (at % kept if mode == "wrap" else index.minimum(index.maximum(at, 0), kept - 1))

    def element(*at: Index) -> Expr:
        return x[[source(position, *spans[n]) if n in spans else position for n, position in enumerate(at)]]

    return compute(shape, element, name="pad", checks=checks, in_bounds=True)


def padded(x: Tensor, widths: Sequence[tuple[Size, Size]], value: float, name: str) -> Tensor:
    """`pad` as a stage of another operator."""
    shape = [abbreviated(size + before + after) for size, (before, after) in zip(x.shape, widths, strict=True)]
    checks = [require(size >= 0, f"pad: {list(widths)} crops more than {list(x.shape)} has") for size in shape]

    def element(*at: Index) -> Expr:
        source = [position - before for position, (before, _) in zip(at, widths, strict=True)]
        edges = zip(source, x.shape, widths, strict=True)
        inside = expr.all_of((at >= 0) & (expr.TRUE if after == 0 else at < size) for at, size, (_, after) in edges)
        return expr.where(inside, x[source], value)

    return compute(shape, element, name=name, checks=checks, in_bounds=True)
