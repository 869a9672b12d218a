"""A decoder's attention: groups of query heads share a head of keys, and each query sees one span of the keys.

queries and the result   (batch, tokens, heads, width), as the products around attention have them
keys and values          (batch, key heads, positions, width), as a cache has them
"""

import math

from tilewright.errors import Error
from tilewright.ir import expr, index
from tilewright.ir.compute import compute, require, require_shape
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index, as_size
from tilewright.ir.tensor import Check, Tensor
from tilewright.ops.broadcast import broadcast_positions
from tilewright.ops.definition import operator, require_floats, require_tensors
from tilewright.ops.elementwise import converted
from tilewright.ops.linear import batch_matmul
from tilewright.ops.movement import reshape, transpose
from tilewright.ops.normalisation import softmax


def grouped_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Attention of (batch, tokens, heads, width) queries over (batch, key heads, positions, width) keys and values.

    The result is (batch, tokens, heads, the values' width), in the dtype of the queries. The keys and the values may
    be of a narrower float. The tokens are the last of the positions. With `causal`, each sees none after its own; with
    a `window`, it sees none but that many, its own included. The scores are multiplied by `scale`, which is by default
    one over the square root of the width, and then become `softcap * tanh(score / softcap)`.
    """
    require_tensors("grouped_attention", q=q, k=k, v=v)
    _require_ranks(q, k, v)
    if window is not None and (not causal or not isinstance(window, int) or window < 1):
        raise Error(f"grouped_attention: a window must be a positive whole number, and needs causal; got {window!r}")
    if softcap is not None and not softcap > 0:
        raise Error(f"grouped_attention: softcap must be positive or None, got {softcap!r}")
    if scale is None:
        if not isinstance(q.shape[3], int):
            raise Error("grouped_attention: the width of the heads is open, so give a scale")
        scale = max(q.shape[3], 1) ** -0.5
    spans = spans_of_last_tokens(q.shape[1], k.shape[2], causal=causal, window=window)
    return span_attention(q, k, v, spans, scale=float(scale), softcap=float(softcap or 0))


@operator()
def spans_of_last_tokens(tokens: Size, positions: Size, *, causal: bool, window: int | None) -> Tensor:
    """The spans of `span_attention`, for queries that are the last of the positions."""

    def element(_: Index, token: Index, side: Index) -> Expr:
        end = token + 1 + positions - tokens if causal else as_index(positions)
        first = index.maximum(end - window, 0) if window else as_index(0)
        return expr.where(side < 1, first.astype(DType.INT32), end.astype(DType.INT32))

    message = "grouped_attention: causal attention needs a key for each query"
    checks = [require(as_index(tokens) <= positions, message)] if causal else []
    return compute([1, tokens, 2], element, name="spans", checks=checks)


@operator(composite=True, exact=["bias"])
def span_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float,
    softcap: float = 0.0,
) -> Tensor:
    """Attention in which a token sees the keys from `spans[entry, token, 0]` up to `spans[entry, token, 1]`."""
    checks = _checks(q, k, v)
    batch, tokens, heads, width = q.shape
    _, key_heads, _, value_width = v.shape
    group = as_size(as_index(heads) // key_heads)
    wide = q.dtype.widened
    by_group = transpose(reshape(converted(q, wide), [batch, tokens, key_heads, group * width]), [0, 2, 1, 3])
    products = batch_matmul(reshape(by_group, [batch, key_heads, tokens * group, width]), converted(k, wide))
    weights = softmax(_scores(products, spans, group, scale, softcap, checks))
    blended = batch_matmul(weights, converted(v, wide), transpose_b=False)
    by_token = transpose(reshape(blended, [batch, key_heads, tokens, group * value_width]), [0, 2, 1, 3])
    return converted(reshape(by_token, [batch, tokens, heads, value_width]), q.dtype)


@operator()
def _scores(products: Tensor, spans: Tensor, group: Size, scale: float, softcap: float, checks: list[Check]) -> Tensor:
    def element(entry: Index, head: Index, row: Index, key: Index) -> Expr:
        score = products[entry, head, row, key] * scale
        if softcap:
            score = expr.function("tanh", score * (1 / softcap)) * softcap
        at = *broadcast_positions(spans.shape[:1], products.shape[:1], [entry]), row // group
        number = key.astype(DType.INT32)
        return expr.where((number >= spans[*at, 0]) & (number < spans[*at, 1]), score, -math.inf)

    return compute(products.shape, element, name="scores", checks=checks, in_bounds=True)


def _require_ranks(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in (("queries", q), ("keys", k), ("values", v)):
        require_floats("grouped_attention", x)
        if x.ndim != 4:
            raise Error(f"grouped_attention: the {name} must have 4 axes, got {list(x.shape)}")


def _checks(q: Tensor, k: Tensor, v: Tensor) -> list[Check]:
    batch, _, heads, width = q.shape
    _, key_heads, positions, _ = k.shape
    checks = require_shape(k.shape, [batch, key_heads, positions, width], "grouped_attention: the keys")
    checks += require_shape(v.shape, [batch, key_heads, positions, v.shape[3]], "grouped_attention: the values")
    message = f"grouped_attention: {heads} heads of queries cannot share {key_heads} heads of keys equally"
    return [*checks, require(expr.equal(as_index(heads) // key_heads * key_heads, heads), message)]
