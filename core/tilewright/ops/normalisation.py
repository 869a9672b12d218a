"""Operators that rescale values by statistics, and losses. 16-bit floats are worked on in float32."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.ir import expr, index, reduction
from tilewright.ir.compute import compute, require_shape
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index, volume
from tilewright.ir.operator import Role
from tilewright.ir.tensor import Tensor
from tilewright.ops import reductions
from tilewright.ops.definition import normalise_axis, operator, require_floats, require_same_dtype
from tilewright.ops.elementwise import add, as_vector, converted, divide, exp, log, multiply, sqrt, subtract
from tilewright.ops.windows import arrange, default_layout, group_share, sizes_by_letter, spatial_letters


def _wide(op: str, x: Tensor) -> Tensor:
    require_floats(op, x)
    return converted(x, x.dtype.widened)


def largest(value: Expr, over: reduction.ReduceAxes) -> Expr:
    """A maximum that skips NaN, which is quicker. In a softmax, a NaN reaches the sum anyway."""

    def combine(a: tuple[Expr, ...], b: tuple[Expr, ...]) -> list[Expr]:
        return [expr.where(b[0] > a[0], b[0], a[0])]

    return reduction.reduce([value], over=over, identity=[-math.inf], combine=combine, name="largest")[0]


def _less_largest(op: str, x: Tensor, axis: int) -> Tensor:
    wide = _wide(op, x)
    return subtract(wide, reductions.reduce_axes(op, wide, axis, True, False, largest))


@operator(role=Role.ALONG)
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along an axis, computed so that it cannot overflow."""
    weights = exp(_less_largest("softmax", x, axis))
    return converted(multiply(weights, divide(1, reductions.sum(weights, axis, keepdims=True))), x.dtype)


@operator()
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    shifted = _less_largest("log_softmax", x, axis)
    return converted(subtract(shifted, log(reductions.sum(exp(shifted), axis, keepdims=True))), x.dtype)


@operator()
def layer_norm(
    x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, with the statistics over `axis` and all after it."""
    wide = _wide("layer_norm", x)
    axes = range(normalise_axis("layer_norm", axis, x.ndim), x.ndim)
    distance = subtract(wide, reductions.mean(wide, axes, keepdims=True))
    variance = reductions.mean(multiply(distance, distance), axes, keepdims=True)
    result = multiply(distance, divide(1, sqrt(add(variance, epsilon))))
    if scale is not None:
        result = multiply(result, converted(scale, wide.dtype))
    return converted(result if bias is None else add(result, converted(bias, wide.dtype)), x.dtype)


class Grouping:
    """The checked sizes of one `group_norm`, and its reads by role. Templates build their computes on this."""

    def __init__(self, x: Tensor, attrs: Mapping[str, Any]) -> None:
        self.x = x
        self.groups = attrs["groups"]
        self.epsilon = attrs["epsilon"]
        self.layout = attrs["layout"] or default_layout("group_norm", x)
        self.spatial = spatial_letters(self.layout)
        sizes = sizes_by_letter("group_norm", x, self.layout, "NC" + self.spatial)
        require_floats("group_norm", x)
        self.batch, self.channels, self.sides = sizes["N"], sizes["C"], arrange(self.spatial, sizes)
        self.share, self.check = group_share("group_norm", "channels", self.channels, self.groups)

    def data(self, image: Index, channel: Index, cells: Sequence[Index]) -> Expr:
        at = arrange(self.layout, dict(zip("NC" + self.spatial, (image, channel, *cells), strict=True)))
        return self.x[at].astype(self.x.dtype.widened)

    def group_of(self, channel: Index) -> Index:
        return channel // index.maximum(self.share, 1)

    def factor(self, variance: Expr) -> Expr:
        return 1 / expr.function("sqrt", variance + self.epsilon)

    def result(self, mean: Callable[[Index, Index], Expr], factor: Callable[[Index, Index], Expr]) -> Tensor:
        """The normalised tensor, given the mean and the factor for each image and channel."""

        def element(*at: Index) -> Expr:
            n, c, *cells = arrange("NC" + self.spatial, dict(zip(self.layout, at, strict=True)))
            return ((self.data(n, c, cells) - mean(n, c)) * factor(n, c)).astype(self.x.dtype)

        return compute(self.x.shape, element, name="group_norm", checks=[self.check], in_bounds=True)


@operator(exact=["x"])
def group_norm(x: Tensor, groups: Size, *, epsilon: float = 1e-5, layout: str | None = None) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon)`, with the statistics of each image over a group of adjacent channels.

    With a group for each channel it is instance norm. `layout` is as for `conv`.
    """
    g = Grouping(x, locals())

    def average(name: str, term: Callable[[Expr, Index, Index], Expr]) -> Tensor:
        member, *cells = over = [reduction.reduce_axis(size) for size in (g.share, *g.sides)]

        def element(n: Index, group: Index) -> Expr:
            total = reduction.sum(term(g.data(n, group * g.share + member, cells), n, group), over=over)
            return total / as_index(volume([g.share, *g.sides]))

        return compute([g.batch, g.groups], element, name=name, in_bounds=True)

    mean = average("group_norm.mean", lambda value, *_: value)
    variance = average("group_norm.variance", lambda value, *at: (value - mean[at]) * (value - mean[at]))
    factor = compute(mean.shape, lambda *at: g.factor(variance[at]), name="group_norm.factor")
    return g.result(lambda n, c: mean[n, g.group_of(c)], lambda n, c: factor[n, g.group_of(c)])


@operator()
def cross_entropy(x: Tensor, y: Tensor) -> Tensor:
    """The scalar `-sum(log(x) * y) / batch`, for probabilities `x`. The batch is the first axis."""
    return _mean_loss("cross_entropy", log(_wide("cross_entropy", x)), x, y)


@operator()
def cross_entropy_with_logits(x: Tensor, y: Tensor) -> Tensor:
    """The scalar `-sum(x * y) / batch`, for log-probabilities `x`. It applies no softmax."""
    return _mean_loss("cross_entropy_with_logits", _wide("cross_entropy_with_logits", x), x, y)


def _mean_loss(op: str, logs: Tensor, x: Tensor, y: Tensor) -> Tensor:
    require_same_dtype(op, x, y)
    checks = require_shape(y.shape, x.shape, f"{op}: y")
    terms = compute(x.shape, lambda *at: logs[at] * y[at].astype(logs.dtype), name=op, checks=checks, in_bounds=True)
    total = reductions.sum(terms)
    return compute([], lambda: (-total[()] / as_index(volume(x.shape[:1]))).astype(x.dtype), name=op)


@operator(composite=True)
def batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float = 1e-5, axis: int = 1
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, where the statistics are vectors along `axis`."""
    return BatchNormTerms(x, scale, bias, mean, variance, epsilon=epsilon, axis=axis).applied_to(x)


class BatchNormTerms:
    """The vectors of one `batch_norm`, in the type that it works in, and shaped to broadcast against `x`."""

    def __init__(self, x: Tensor, *vectors: Tensor, epsilon: float, axis: int) -> None:
        along = normalise_axis("batch_norm", axis, x.ndim)
        for operand in (x, *vectors):
            require_floats("batch_norm", operand)
        widest = max((operand.dtype.widened for operand in (x, *vectors)), key=lambda dtype: dtype.bytes)
        scale, self.bias, self.mean, variance = (
            as_vector(converted(vector, widest), x.shape[along], x.ndim - along) for vector in vectors
        )
        self.deviation = sqrt(add(variance, epsilon))
        self.factor = divide(scale, self.deviation)

    def applied_to(self, x: Tensor) -> Tensor:
        """The mean is taken off first, since `x * factor - mean * factor` cancels where it is large."""
        distance = subtract(converted(x, self.mean.dtype), self.mean)
        return converted(add(multiply(distance, self.factor), self.bias), x.dtype)
