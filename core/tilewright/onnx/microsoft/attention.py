"""ONNX Runtime's Attention, MultiHeadAttention and DecoderMaskedMultiHeadAttention, which share one definition."""

from dataclasses import dataclass

import numpy as np

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.index import Size, as_index
from tilewright.ir.tensor import Tensor
from tilewright.onnx.microsoft.heads import (
    as_int32,
    blend,
    by_token,
    merge_heads,
    numbers,
    scaled_scores,
    swap_heads_and_tokens,
)
from tilewright.onnx.microsoft.operands import (
    plus_bias,
    positive_attribute,
    read_size,
    refuse_attributes,
    refuse_inputs,
    widened,
    with_rank,
)
from tilewright.onnx.node import Node, converts
from tilewright.ops.attention_masks import bias_of_grouped_heads, bias_of_padding, mask_outside_span
from tilewright.ops.elementwise import converted
from tilewright.ops.kv_cache import append_to_cache, rows_from_beams


@dataclass(frozen=True)
class _History:
    """The keys or the values of a node, once the new ones have joined those of its past."""

    attended: Tensor
    present: Tensor
    """What the node gives as its cache. A shared buffer is longer than what is attended to."""
    past_length: Size


def _attend(
    node: Node, q: Tensor, keys: _History, values: _History, mask: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return attention's output with its heads merged, and the scores that the softmax is given."""
    scores = scaled_scores(q, keys.attended, node.attribute("scale", float, 0.0))
    batch, _, queries, total = scores.shape
    padding_score = node.attribute("mask_filter_value", float, -10000.0)
    if bias is not None:
        scores = ops.add(scores, widened(bias_of_grouped_heads(bias, scores.shape, 1)))
    if mask is not None:
        scores = ops.add(scores, bias_of_padding(mask, batch, queries, total, padding_score, scores.dtype))
    if node.attribute("unidirectional", int, 0) == 1:
        # The last query sees every key, even where there are more new keys than queries.
        counts = ops.add(numbers(queries), 1)
        is_last = ops.equal(counts, as_int32(queries))
        ends = ops.where(is_last, as_int32(total), ops.add(counts, as_int32(keys.past_length)))
        lowest = float(np.finfo(scores.dtype.numpy).min)
        scores = mask_outside_span(scores, numbers(total), 0, ops.expand_dims(ends, 1), lowest)
    return merge_heads(blend(ops.softmax(scores), values.attended)), scores


def _grown(past: Tensor | None, new: Tensor) -> _History:
    """Append to a cache that is exactly as long as its contents."""
    if past is None:
        return _History(new, new, 0)
    # The sizes of `new` come first, so that the scores have the queries' batch, whatever the file calls the past's.
    past = ops.reshape(with_rank(past, "past", 4), [*new.shape[:2], past.shape[2], new.shape[3]])
    whole = ops.concat([past, converted(new, past.dtype)], 2)
    return _History(whole, whole, past.shape[2])


def _written(buffer: Tensor, new: Tensor, past_length: Size, beam_sources: Tensor | None) -> _History:
    """Write into a buffer of a fixed capacity, of which the first `past_length` rows are in use."""
    capacity = with_rank(buffer, "past", 4).shape[2]
    total = past_length + new.shape[2]
    kept = ops.broadcast_to(as_int32(past_length), new.shape[:1])
    present = append_to_cache(buffer, converted(new, buffer.dtype), kept, capacity, clears_rest=False)
    if beam_sources is None:
        attended = ops.split(present, [total, capacity - total], 2)[0]
    else:
        attended = rows_from_beams(present, with_rank(beam_sources, "cache_indirection", 3), past_length, total)
    return _History(attended, present, past_length)


def _split_heads(x: Tensor, batch: Size, heads: int) -> Tensor:
    return swap_heads_and_tokens(by_token(x, batch, heads))


@converts("com.microsoft.Attention")
def _attention(node: Node) -> tuple[Tensor | None, ...]:
    x = with_rank(node[0], "input", 3)
    weights = ops.transpose(with_rank(node[1], "weights", 2))
    refuse_inputs(node, past_sequence_length=6)
    projected = ops.dense(x, weights, node.optional(2), out_dtype=x.dtype.widened)
    results = attend_to_projections(node, projected, node.optional(3), node.optional(4), node.optional(5))
    return tuple(None if result is None else converted(result, x.dtype) for result in results)


def attend_to_projections(
    node: Node, projected: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The output and the present state of Attention, given its queries, keys and values side by side.

    `projected` is (batch, length, their widths together). The present state is None unless the node names it.
    """
    refuse_attributes(node, do_rotary=0, past_present_share_buffer=0)
    node.ignore("rotary_embedding_dim")
    heads = positive_attribute(node, "num_heads")
    batch = projected.shape[0]
    widths: list[Size] = [*node.attribute("qkv_hidden_sizes", list[int], [])]
    widths = widths or [as_index(projected.shape[2]) // 3] * 3
    if len(widths) != 3:
        raise Error(f"its qkv_hidden_sizes must hold three sizes, not {widths}")
    q, k, v = (_split_heads(part, batch, heads) for part in ops.split(projected, widths, 2))
    past_keys = None
    past_values = None
    if past is not None:
        past_keys, past_values = (ops.squeeze(half, 0) for half in ops.split(with_rank(past, "past", 5), [1, 1]))
    keys = _grown(past_keys, k)
    values = _grown(past_values, v)
    output, _ = _attend(node, q, keys, values, mask, bias)
    if not node.has_output(1):
        return output, None
    return output, ops.concat([ops.expand_dims(history.present, 0) for history in (keys, values)])


def _unpacked(node: Node, heads: int) -> list[Tensor]:
    """The queries, the keys and the values of a multi-head attention, however its first three inputs pack them."""
    query = with_rank(node[0], "query", 3, 5)
    key = node.optional(1)

    def parts_of(packed: Tensor, count: int) -> list[Tensor]:
        batch, length, _, _, size = packed.shape
        return [ops.reshape(part, [batch, length, heads * size]) for part in ops.split(packed, [1] * count, 3)]

    if query.ndim == 5:
        return parts_of(query, 3)
    if key is None:
        return list(ops.split(query, [as_index(query.shape[2]) // 3] * 3, 2))
    if with_rank(key, "key", 3, 4, 5).ndim == 5:
        return [query, *parts_of(key, 2)]
    return [query, key, with_rank(node[2], "value", key.ndim)]


def _biased_heads(node: Node, bias: Tensor | None) -> list[Tensor]:
    """The queries, the keys and the values as heads. Keys and values that come as heads already have their bias."""
    heads = positive_attribute(node, "num_heads")
    parts = _unpacked(node, heads)
    batch = parts[0].shape[0]
    widths = [x.shape[2] if x.ndim == 3 else heads * x.shape[3] for x in parts]
    biases = [None] * 3 if bias is None else ops.split(with_rank(bias, "bias", 1), widths)

    def as_heads(x: Tensor, own_bias: Tensor | None) -> Tensor:
        if x.ndim == 4:
            return ops.reshape(x, [batch, heads, *x.shape[2:]])
        return _split_heads(x if own_bias is None else plus_bias(x, own_bias), batch, heads)

    return [*map(as_heads, parts, biases)]


def _histories(node: Node, k: Tensor, v: Tensor, first_input: int, beam_sources: Tensor | None) -> list[_History]:
    """From `first_input` on, the node may have past keys, past values, and the number of their rows that are in use."""
    if node.optional(first_input) is None and node.optional(first_input + 1) is None:
        return [_grown(None, k), _grown(None, v)]
    pairs = [(node[first_input], k), (node[first_input + 1], v)]
    if node.optional(first_input + 2) is None:
        if beam_sources is not None:
            raise Error("its cache_indirection needs a past_sequence_length")
        return [_grown(past, new) for past, new in pairs]
    past_length = read_size(node, "past_sequence_length", first_input + 2)
    return [_written(past, new, past_length, beam_sources) for past, new in pairs]


@converts("com.microsoft.MultiHeadAttention")
def _multi_head_attention(node: Node) -> tuple[Tensor, ...]:
    q, k, v = _biased_heads(node, node.optional(3))
    keys, values = _histories(node, k, v, 6, node.optional(9))
    output, scores = _attend(node, q, keys, values, node.optional(4), node.optional(5))
    return tuple(converted(x, node[0].dtype) for x in (output, keys.present, values.present, scores))


@converts("com.microsoft.DecoderMaskedMultiHeadAttention")
def _decoder_attention(node: Node) -> tuple[Tensor, ...]:
    node.ignore("output_qk", "past_present_share_buffer")  # Its outputs and inputs say the same.
    q, k, v = _biased_heads(node, node.optional(10))
    keys, values = _histories(node, k, v, 5, node.optional(9))
    output, scores = _attend(node, q, keys, values, node.optional(3), node.optional(4))
    return tuple(converted(x, node[0].dtype) for x in (output, keys.present, values.present, scores))
