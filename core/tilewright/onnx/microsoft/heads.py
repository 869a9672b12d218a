"""The steps that ONNX Runtime's attention operators share. Heads have the shape (batch, heads, length, head size).

The converters spell attention as two products around a softmax, with only elementwise steps between them. That is the
pattern which the graph's rewrite gathers into one fused kernel.
"""

from tilewright import ops
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, as_index
from tilewright.ir.tensor import Tensor
from tilewright.onnx.microsoft.operands import widened
from tilewright.ops.sized import sizes


def by_token(x: Tensor, batch: Size, heads: int) -> Tensor:
    """Turn (batch, length, heads * head size) into (batch, length, heads, head size)."""
    return ops.reshape(x, [batch, x.shape[1], heads, as_index(x.shape[2]) // heads])


def swap_heads_and_tokens(x: Tensor) -> Tensor:
    return ops.transpose(x, [0, 2, 1, 3])


def merge_heads(x: Tensor) -> Tensor:
    """Turn heads into (batch, length, heads * head size)."""
    batch, heads, length, size = x.shape
    return ops.reshape(swap_heads_and_tokens(x), [batch, length, heads * size])


def numbers(count: Size) -> Tensor:
    """The int32 vector from 0 to `count - 1`."""
    return ops.arange(count, dtype=DType.INT32)


def as_int32(size: Size) -> Tensor:
    """A size as an int32 tensor of one element."""
    return ops.cast(sizes([size]), DType.INT32)


def scale_by_head_size(x: Tensor, scale: float, head_size: Size) -> Tensor:
    """Multiply by `scale`, for which 0 stands for one over the square root of the head size."""
    if scale:
        return ops.multiply(x, scale)
    if isinstance(head_size, int):
        return ops.multiply(x, max(head_size, 1) ** -0.5)
    return ops.multiply(x, ops.divide(1, ops.sqrt(ops.cast(sizes([head_size]), x.dtype))))


def scaled_scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """The product of each query and each key, scaled. It is float32 for 16-bit floats."""
    return scale_by_head_size(ops.batch_matmul(widened(q), widened(k)), scale, q.shape[-1])


def blend(weights: Tensor, v: Tensor) -> Tensor:
    """The sum of the values for each query, with these weights."""
    return ops.batch_matmul(weights, widened(v), transpose_b=False)
