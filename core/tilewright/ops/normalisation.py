"""Operators that rescale values by statistics, and losses. 16-bit floats are worked on in float32."""

import math

from tilewright.errors import Error
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute, require, require_equal
from tilewright.ir.expr import Expr
from tilewright.ir.index import as_index, volume
from tilewright.ir.tensor import Tensor
from tilewright.ops import reductions
from tilewright.ops.definition import normalise_axes, operator, require_same_dtype
from tilewright.ops.elementwise import add, as_vector, converted, divide, exp, log, multiply, sqrt, subtract


def _wide(op: str, x: Tensor) -> Tensor:
    if not x.dtype.is_float:
        raise Error(f"{op}: the data must be float, got {x.dtype}; cast it first")
    return converted(x, x.dtype.widened)


def largest(value: Expr, over: reduction.Axes) -> Expr:
    """A maximum that skips NaN, which is quicker. In a softmax, a NaN reaches the sum anyway."""

    def combine(a: tuple[Expr, ...], b: tuple[Expr, ...]) -> list[Expr]:
        return [expr.where(b[0] > a[0], b[0], a[0])]

    return reduction.reduce([value], over=over, identity=[-math.inf], combine=combine, name="largest")[0]


@operator()
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along an axis, computed so that it cannot overflow."""
    wide = _wide("softmax", x)
    weights = exp(subtract(wide, reductions.reduce_axes("softmax", wide, axis, True, False, largest)))
    return converted(multiply(weights, divide(1, reductions.sum(weights, axis, keepdims=True))), x.dtype)


@operator()
def layer_norm(
    x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, with the statistics over `axis` and all after it."""
    wide, axes = _wide("layer_norm", x), list(range(normalise_axes("layer_norm", axis, x.ndim)[0], x.ndim))
    distance = subtract(wide, reductions.mean(wide, axes, keepdims=True))
    variance = reductions.mean(multiply(distance, distance), axes, keepdims=True)
    result = multiply(distance, divide(1, sqrt(add(variance, epsilon))))
    if scale is not None:
        result = multiply(result, converted(scale, wide.dtype))
    return converted(result if bias is None else add(result, converted(bias, wide.dtype)), x.dtype)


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
    message = f"{op}: the shapes {list(x.shape)} and {list(y.shape)} must be equal"
    checks = [
        require(x.ndim == y.ndim, message),
        *(require_equal(a, b, message) for a, b in zip(x.shape, y.shape, strict=True)),
    ]
    total = reductions.sum(
        compute(x.shape, lambda *at: logs[at] * y[at].astype(logs.dtype), name=op, checks=checks, in_bounds=True)
    )
    return compute([], lambda: (-total[()] / as_index(volume(x.shape[:1]))).astype(x.dtype), name=op)


@operator()
def batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float = 1e-5, axis: int = 1
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, where the statistics are vectors along `axis`."""
    factor, shift = batch_norm_terms(x, scale, bias, mean, variance, epsilon=epsilon, axis=axis)
    return add(multiply(x, factor), shift)


def batch_norm_terms(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float, axis: int
) -> tuple[Tensor, Tensor]:
    """The factor and the shift that `batch_norm` amounts to, shaped to broadcast against `x`."""
    (along,) = normalise_axes("batch_norm", axis, x.ndim)
    scale, bias, mean, variance = (
        as_vector(_wide("batch_norm", vector), x.shape[along], x.ndim - along)
        for vector in (scale, bias, mean, variance)
    )
    factor = divide(scale, sqrt(add(variance, epsilon)))
    return converted(factor, x.dtype), converted(subtract(bias, multiply(mean, factor)), x.dtype)
