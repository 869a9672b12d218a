"""Operators that rescale values by statistics."""

from tilewright.errors import Error
from tilewright.ir.tensor import Tensor
from tilewright.ops import reductions
from tilewright.ops.definition import normalise_axes, operator
from tilewright.ops.elementwise import add, divide, exp, multiply, sqrt, subtract
from tilewright.ops.movement import reshape


@operator()
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along an axis, computed so that it cannot overflow."""
    weights = exp(subtract(x, reductions.max(x, axis, keepdims=True)))
    return divide(weights, reductions.sum(weights, axis, keepdims=True))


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
    for vector in (scale, bias, mean, variance):
        if vector.ndim != 1:
            raise Error(f"batch_norm: the statistics must be vectors of {x.shape[along]}, got {list(vector.shape)}")
    factor = divide(scale, sqrt(add(variance, epsilon)))
    shape = [x.shape[along], *[1] * (x.ndim - along - 1)]
    return reshape(factor, shape), reshape(subtract(bias, multiply(mean, factor)), shape)
