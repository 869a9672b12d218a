"""Scaled dot-product attention."""

from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import operator
from tilewright.ops.elementwise import add, multiply
from tilewright.ops.linear import batch_matmul
from tilewright.ops.normalisation import softmax


@operator(exact=["mask"])
def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, scale: float = 1.0) -> Tensor:
    """`softmax(q @ k * scale + mask) @ v`, for q (..., I, D), k (..., D, J) and v (..., J, E). The mask broadcasts."""
    return attention_in_parts(q, k, v, mask, scale=scale)


def attention_in_parts(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, scale: float) -> Tensor:
    scores = multiply(batch_matmul(q, k, transpose_b=False), scale)
    return batch_matmul(softmax(scores if mask is None else add(scores, mask)), v, transpose_b=False)
