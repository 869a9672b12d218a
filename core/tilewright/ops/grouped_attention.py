"""A decoder's attention: groups of query heads share a head of keys, and each query sees one span of the keys.

queries and the result   (batch, tokens, heads, width), as the products around attention have them
keys and values          (batch, key heads, positions, width), as a cache has them
"""

import math
from collections.abc import Sequence

import numpy as np

from tilewright.errors import Error
from tilewright.ir import expr, index, reduction
from tilewright.ir.compute import compute, require, require_shape
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index, as_size
from tilewright.ir.tensor import Tensor
from tilewright.ops.broadcast import broadcast_positions
from tilewright.ops.definition import operator, require_floats, require_tensors
from tilewright.ops.elementwise import converted
from tilewright.ops.linear import batch_matmul
from tilewright.ops.movement import reshape, transpose
from tilewright.ops.normalisation import largest
from tilewright.ops.state import first_positions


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


def negligible_bias(dtype: DType) -> float:
    """A bias that is this low or lower is how a model masks a key out. No score could make up for it."""
    return float(np.finfo(np.float16).min) if dtype is DType.FLOAT16 else -1e30


@operator()
def spans_of_bias(bias: Tensor, tokens: Size) -> Tensor:
    """The shortest spans that hold every key that a bias does not mask out. A token with no such key sees them all."""
    entries, heads, rows, positions = bias.shape
    head = reduction.reduce_axis(heads, "head")
    key = reduction.reduce_axis(positions, "key")
    count = as_index(positions).astype(DType.INT32)

    def nearest(entry: Index, row: Index, side: Index) -> Expr:
        """How far the first key that counts lies from one end of the row."""
        number = key.astype(DType.INT32)
        distance = expr.where(side < 1, number, count - 1 - number)
        is_negligible = bias[entry, head, row, key].astype(bias.dtype.widened) <= negligible_bias(bias.dtype)
        return reduction.min(expr.where(is_negligible, count, distance), over=[head, key])

    distances = compute([entries, rows, 2], nearest, name="spans.distances", in_bounds=True)

    def element(entry: Index, token: Index, side: Index) -> Expr:
        distance = distances[entry, *broadcast_positions([rows], [tokens], [token]), side]
        skipped = expr.where(distance < count, distance, 0)
        return expr.where(side < 1, skipped, count - skipped)

    return compute([entries, tokens, 2], element, name="spans", in_bounds=True)


@operator(composite=True, exact=["bias", "sinks"])
def span_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    scale: float,
    softcap: float = 0.0,
) -> Tensor:
    """Attention in which a token sees the keys from `spans[entry, token, 0]` up to `spans[entry, token, 1]`.

    The spans are int32, and may have one entry for the whole batch. `bias` broadcasts to (batch, heads, tokens,
    positions), and is added after the softcap. `sinks` has a score for each head, which takes weight as a key's would
    but has no value. A token that sees no key gives zeros.
    """
    batch, tokens, heads, _ = q.shape
    _, key_heads, _, value_width = v.shape
    group = as_size(as_index(heads) // key_heads)
    scores = grouped_scores(q, k, spans, bias, scale=scale, softcap=softcap)
    weights = softmax_with_sinks(scores, sinks, group, v.shape)
    blended = batch_matmul(weights, converted(v, weights.dtype), transpose_b=False)
    by_token = transpose(reshape(blended, [batch, key_heads, tokens, group * value_width]), [0, 2, 1, 3])
    return converted(reshape(by_token, [batch, tokens, heads, value_width]), q.dtype)


@operator(composite=True, exact=["bias", "sinks"])
def tiled_attention(
    q: Tensor,
    key_tiles: Tensor,
    values: Tensor,
    spans: Tensor,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    positions: Size,
    scale: float,
    softcap: float,
) -> Tensor:
    """`span_attention` over the first positions of two buffers, as `ops/state.py` describes them.

    That of the keys is tiled, and has room for a whole number of `CHUNK`s of positions.
    """
    k = first_positions(key_tiles, 2, positions, is_tiled=True)
    v = first_positions(values, 2, positions)
    return span_attention(q, k, v, spans, bias, sinks, scale=scale, softcap=softcap)


def grouped_scores(
    q: Tensor, k: Tensor, spans: Tensor, bias: Tensor | None, *, scale: float, softcap: float, fill: float = -math.inf
) -> Tensor:
    """The scores of `span_attention` as (batch, key heads, tokens * group, positions), with `fill` outside spans."""
    batch, tokens, heads, width = q.shape
    key_heads = k.shape[1]
    group = as_size(as_index(heads) // key_heads)
    wide = q.dtype.widened
    by_group = transpose(_in_groups(converted(q, wide), k.shape), [0, 2, 1, 3])
    products = batch_matmul(reshape(by_group, [batch, key_heads, tokens * group, width]), converted(k, wide))
    return _masked_scores(products, spans, bias, group, scale, softcap, fill)


def capped(score: Expr, softcap: float) -> Expr:
    """A score after its softcap, for which 0 means none."""
    return expr.function("tanh", score * (1 / softcap)) * softcap if softcap else score


def finite_top(top: Expr) -> Expr:
    """What to subtract from a row's scores, given their largest. That is minus infinity if the row sees no key."""
    return expr.where(top > -math.inf, top, 0)


def broadcast_element(x: Tensor, shape: Sequence[Size], at: Sequence[Index]) -> Expr:
    """The element at a position in `shape`, to which `x` broadcasts."""
    return x[broadcast_positions(x.shape, shape, at)]


@operator()
def _in_groups(q: Tensor, k_shape: Sequence[Size]) -> Tensor:
    """The queries as (batch, tokens, key heads, the features of a whole group), if they suit the keys."""
    batch, tokens, heads, width = q.shape
    _, key_heads, positions, _ = k_shape
    group = as_index(heads) // key_heads
    checks = require_shape(k_shape, [batch, key_heads, positions, width], "attention's keys")
    message = f"attention's {heads} heads of queries cannot share {key_heads} heads of keys equally"
    checks.append(require(expr.equal(group * key_heads, heads), message))

    def element(entry: Index, token: Index, head: Index, feature: Index) -> Expr:
        return q[entry, token, head * group + feature // width, feature % width]

    shape = [batch, tokens, key_heads, group * width]
    return compute(shape, element, name="groups", checks=checks, in_bounds=True)


@operator()
def _masked_scores(
    products: Tensor, spans: Tensor, bias: Tensor | None, group: Size, scale: float, softcap: float, fill: float
) -> Tensor:
    """The scores of (batch, key heads, tokens * group, positions) products."""
    batch, key_heads, _, positions = products.shape
    tokens = spans.shape[1]

    def element(entry: Index, head: Index, row: Index, key: Index) -> Expr:
        token = row // group
        score = capped(products[entry, head, row, key] * scale, softcap)
        if bias is not None:
            at = [entry, head * group + row % group, token, key]
            score += broadcast_element(bias, [batch, key_heads * group, tokens, positions], at).astype(score.dtype)
        first, end = (broadcast_element(spans, [batch, tokens, 2], [entry, token, as_index(n)]) for n in (0, 1))
        number = key.astype(DType.INT32)
        return expr.where((number >= first) & (number < end), score, fill)

    return compute(products.shape, element, name="scores", in_bounds=True)


@operator()
def softmax_with_sinks(scores: Tensor, sinks: Tensor | None, group: Size, v_shape: Sequence[Size]) -> Tensor:
    """The weights for `grouped_scores`, with which to blend values of this shape."""
    *rows, positions = scores.shape
    checks = require_shape(v_shape, [*rows[:2], positions, v_shape[3]], "attention's values")
    checks += [] if sinks is None else require_shape(sinks.shape, [rows[1] * group], "attention's sinks")
    key = reduction.reduce_axis(positions, "key")

    def sink(at: Sequence[Index]) -> Expr:
        if sinks is None:
            return expr.const(-math.inf, scores.dtype)
        return sinks[at[1] * group + at[2] % group].astype(scores.dtype)

    def relative(score: Expr, at: Sequence[Index]) -> Expr:
        return expr.function("exp", score - finite_top(expr.extreme("max", top[*at[:3], 0], sink(at))))

    def weight(*at: Index) -> Expr:
        # The sum is under 1 only if nothing has any weight.
        return exponentials[at] / expr.extreme("max", total[*at[:3], 0] + relative(sink(at), at), 1)

    top = compute([*rows, 1], lambda *at: largest(scores[*at[:3], key], key), name="top")
    exponentials = compute(scores.shape, lambda *at: relative(scores[at], at), name="exponentials", in_bounds=True)
    total = compute([*rows, 1], lambda *at: reduction.sum(exponentials[*at[:3], key], over=key), name="total")
    return compute(scores.shape, weight, name="weights", checks=checks, in_bounds=True)


def _require_ranks(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in (("queries", q), ("keys", k), ("values", v)):
        require_floats("grouped_attention", x)
        if x.ndim != 4:
            raise Error(f"grouped_attention: the {name} must have 4 axes, got {list(x.shape)}")
