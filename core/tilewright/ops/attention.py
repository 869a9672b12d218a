"""Scaled dot-product attention."""

from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import operator, require_same_dtype
from tilewright.ops.elementwise import add, converted, multiply, not_equal, where
from tilewright.ops.linear import batch_matmul
from tilewright.ops.normalisation import softmax


@operator(exact=["mask"])
def attention(
    q: Tensor,
    k_transposed: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float = 1.0,
    zero_nans: bool = False,
) -> Tensor:
    """`softmax(q @ k_transposed * scale + mask) @ v`, for the shapes (..., I, D), (..., D, J) and (..., J, E).

    The mask broadcasts. With `zero_nans`, weights that are NaN count as 0. Those of a row that is all masked out are.
    """
    return attention_in_parts(q, k_transposed, v, mask, scale=scale, zero_nans=zero_nans)


def attention_in_parts(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, scale: float, zero_nans: bool
) -> Tensor:
    """16-bit floats are worked on in float32."""
    require_same_dtype("attention", q, k, v, *([] if mask is None else [mask]))
    wide = q.dtype.widened
    scores = multiply(batch_matmul(q, k, transpose_b=False, out_dtype=wide), scale)
    weights = softmax(scores if mask is None else add(scores, converted(mask, wide)))
    if zero_nans:
        weights = where(not_equal(weights, weights), 0, weights)
    return converted(batch_matmul(weights, converted(v, wide), transpose_b=False), q.dtype)
