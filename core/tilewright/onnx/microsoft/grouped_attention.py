"""ONNX Runtime's GroupQueryAttention and SparseAttention, in which a group of query heads shares each head of keys.

Each entry of the batch has its own number of tokens. Those come from data, so they decide masks and not shapes.
"""

import math
from dataclasses import dataclass

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir import index
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, as_index, as_size
from tilewright.ir.tensor import Tensor, constant
from tilewright.onnx.microsoft.cache_formats import cache_formats
from tilewright.onnx.microsoft.heads import (
    as_int32,
    blend,
    by_token,
    numbers,
    scale_by_head_size,
    scaled_scores,
    swap_heads_and_tokens,
)
from tilewright.onnx.microsoft.operands import positive_attribute, read_size, refuse_inputs, with_rank
from tilewright.onnx.microsoft.rotary import rows_at
from tilewright.onnx.node import Node, converts
from tilewright.ops.attention_masks import bias_of_grouped_heads, blocks_of_sparse_rows, mask_outside_span
from tilewright.ops.elementwise import converted
from tilewright.ops.grouped_attention import grouped_scores, softmax_with_sinks, span_attention
from tilewright.ops.kv_cache import append_to_cache, checked_lengths


@dataclass(frozen=True)
class _Step:
    """Where one call's tokens lie in their sequences. Each tensor is int32, with the shape (batch, 1)."""

    length: Size
    """The number of queries in each entry, padding included."""
    total: Size
    """No entry has more tokens than this once the step is done."""
    before: Tensor
    """The number of tokens before the first query."""
    after: Tensor
    """The number of tokens once the step is done."""

    @property
    def positions(self) -> Tensor:
        """The position of each query, as (batch, length)."""
        return ops.add(self.before, numbers(self.length))


@dataclass(frozen=True)
class _Cache:
    """The keys or the values of a node, once the new ones have joined those of its past."""

    attended: Tensor
    present: Tensor
    evicted: Tensor | None = None
    """For a sliding cache, how many tokens of each entry come before the first row of `attended`."""


@converts("com.microsoft.GroupQueryAttention")
def _group_query_attention(node: Node) -> tuple[Tensor | None, ...]:
    refuse_inputs(node, q_norm_weight=14, k_norm_weight=15)
    node.ignore("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")
    window = node.attribute("local_window_size", int, -1)
    q, k, v = _tokens(node)
    batch, length, heads, _ = q.shape
    key_heads, _ = _groups_of(q, k)
    step = _step_of(node, batch, length)
    q, k = _rotated(node, _rotary_positions(node, step), q, k, tables_at=7)

    slides = node.attribute("sliding_window_cache", bool, False)
    key_format, value_format = cache_formats(node, key_heads)
    new = [key_format.encode(swap_heads_and_tokens(k)), value_format.encode(swap_heads_and_tokens(v))]
    if slides:
        keys, values = (_slid(node[3 + n], x, step, window) for n, x in enumerate(new))
    else:
        keys, values = (_appended(node.optional(3 + n), x, step) for n, x in enumerate(new))

    k = key_format.decode(keys.attended)
    v = value_format.decode(values.attended)
    blended, scores = _attend(node, step, q, k, v, evicted=keys.evicted, window=window)
    return ops.reshape(blended, [batch, length, heads * blended.shape[3]]), keys.present, values.present, scores


@converts("com.microsoft.SparseAttention")
def _sparse_attention(node: Node) -> tuple[Tensor, ...]:
    """Every score is computed, and those outside the blocks of a head's layout are then masked."""
    q, k, v = _tokens(node)
    batch, length, heads, _ = q.shape
    key_heads, group = _groups_of(q, k)
    total = read_size(node, "total_sequence_length", 7)
    counts = ops.reshape(converted(node[8], DType.INT32), [batch, 1])
    after = checked_lengths(counts, total, "a value of key_total_sequence_lengths is over total_sequence_length")
    step = _Step(length, total, ops.relu(ops.subtract(after, as_int32(length))), after)
    q, k = _rotated(node, step.positions, q, k, tables_at=9)
    keys, values = (_written(node[3 + n], swap_heads_and_tokens(x), step) for n, x in enumerate([k, v]))
    scores = scaled_scores(_in_groups(q, key_heads), keys.attended, node.attribute("scale", float, 0.0))

    layouts = blocks_of_sparse_rows(with_rank(node[5], "row indices", 2), with_rank(node[6], "column indices", 2))
    side = positive_attribute(node, "sparse_block_size")
    layout_of_head = ops.reshape(ops.remainder(numbers(heads), as_int32(layouts.shape[0])), [key_heads, 1, group])
    row_of_query = ops.expand_dims(ops.divide(step.positions, side), [1, 3])
    rows = ops.add(ops.multiply(layout_of_head, as_int32(layouts.shape[1])), row_of_query)
    kept_blocks = ops.take(ops.reshape(layouts, [-1, layouts.shape[2]]), ops.reshape(rows, scores.shape[:3]))
    scores = ops.where(ops.take(kept_blocks, ops.divide(numbers(total), side), 3), scores, -math.inf)
    ends = ops.broadcast_to(ops.expand_dims(_ends_of_spans(node, step, None), 2), [batch, length, group])
    masked = mask_outside_span(scores, numbers(total), 0, ops.reshape(ends, [batch, 1, length * group, 1]), -math.inf)
    return _as_output(blend(ops.softmax(masked), values.attended), q), keys.present, values.present


def _groups_of(q: Tensor, k: Tensor) -> tuple[int, int]:
    """The number of heads of keys, and the number of heads of queries for each."""
    heads = as_index(q.shape[2]).const
    key_heads = as_index(k.shape[2]).const
    if heads % key_heads:
        raise Error(f"its num_heads, {heads}, must be a multiple of its kv_num_heads, {key_heads}")
    return key_heads, heads // key_heads


def _in_groups(q: Tensor, key_heads: int) -> Tensor:
    """Turn (batch, length, heads, head size) into one matrix for each head of keys."""
    batch, length, heads, size = q.shape
    group = heads // key_heads
    grouped = swap_heads_and_tokens(ops.reshape(q, [batch, length, key_heads, group * size]))
    return ops.reshape(grouped, [batch, key_heads, length * group, size])


def _as_output(blended: Tensor, q: Tensor) -> Tensor:
    """Undo `_in_groups(q)`, and merge the heads."""
    batch, length, heads, size = q.shape
    key_heads = blended.shape[1]
    by_head = ops.reshape(converted(blended, q.dtype), [batch, key_heads, length, heads // key_heads * size])
    return ops.reshape(swap_heads_and_tokens(by_head), [batch, length, heads * size])


def _tokens(node: Node) -> list[Tensor]:
    """The queries, the new keys and the new values, each as (batch, length, heads, head size)."""
    heads = positive_attribute(node, "num_heads")
    key_heads = positive_attribute(node, "kv_num_heads")
    query = with_rank(node[0], "query", 3)
    batch, length, width = query.shape
    if node.optional(1) is None:
        size = as_index(width) // (heads + 2 * key_heads)
        parts = ops.split(query, [heads * size, key_heads * size, key_heads * size], 2)
        return [by_token(x, batch, count) for x, count in zip(parts, (heads, key_heads, key_heads), strict=True)]
    q = by_token(query, batch, heads)
    # A layer that reads another layer's cache has no new keys. Any other has as many as it has queries.
    added = with_rank(node[1], "key", 3).shape[1]
    added = length if added == length else as_size(length * index.minimum(added, 1))
    return [q, *(ops.reshape(node[n], [batch, added, key_heads, q.shape[3]]) for n in (1, 2))]


def _step_of(node: Node, batch: Size, length: Size) -> _Step:
    total = read_size(node, "total_sequence_length", 6)
    last = ops.reshape(converted(node[5], DType.INT32), [batch, 1])
    after = ops.add(
        checked_lengths(last, total - 1, "a value of seqlens_k is negative, or not under total_sequence_length"), 1
    )
    if (counts := node.optional(16)) is not None:
        counts = ops.reshape(converted(counts, DType.INT32), [batch, 1])
        valid = checked_lengths(counts, length, "a value of query_seqlens is over the length of the query")
        return _Step(length, total, ops.subtract(after, valid), after)
    # An entry with fewer tokens than queries is a prompt that is padded at its end.
    return _Step(length, total, ops.relu(ops.subtract(after, as_int32(length))), after)


def _rotary_positions(node: Node, step: _Step) -> Tensor:
    """The position that GroupQueryAttention rotates each token for, as (batch or 1, length)."""
    has_counts = node.optional(16) is not None
    if (given := node.optional(9)) is None:
        # With counts, padding may lie past the end of the tables.
        return ops.minimum(step.positions, ops.subtract(step.after, 1)) if has_counts else step.positions
    given = _first_rows(with_rank(converted(given, DType.INT32), "position_ids", 2), step.length, 1)
    if has_counts:
        return given
    # A prompt counts up from the first position of the first entry.
    from_first = ops.add(ops.slice(given, [0, 0], [1, 1]), numbers(step.length))
    is_prompt = ops.equal(as_int32(step.length), as_int32(step.total))
    return ops.reshape(ops.where(is_prompt, from_first, given), step.positions.shape)


def _rotated(node: Node, positions: Tensor, q: Tensor, k: Tensor, *, tables_at: int) -> tuple[Tensor, Tensor]:
    """The queries and the keys, with their rotary embedding if the node has one. Its tables are two of its inputs."""
    interleaved = node.attribute("rotary_interleaved", int, 0) == 1
    if node.attribute("do_rotary", int, 0) != 1:
        return q, k
    tables = [rows_at(node[n], positions) for n in (tables_at, tables_at + 1)]

    def rotated(x: Tensor) -> Tensor:
        cosines, sines = (_first_rows(table, x.shape[1], 1) for table in tables)
        return ops.rotary(x, cosines, sines, interleaved=interleaved)

    return rotated(q), rotated(k)


def _first_rows(x: Tensor, count: Size, axis: int) -> Tensor:
    """The first `count` places along an axis, which must have that many."""
    return x if x.shape[axis] == count else ops.split(x, [count, x.shape[axis] - count], axis)[0]


def _kept_tokens(step: _Step, new: Tensor) -> Tensor:
    """How many tokens of each entry are in the past. If there are no new keys, all of them are."""
    return ops.where(ops.equal(as_int32(new.shape[2]), 0), step.after, step.before)


def _appended(past: Tensor | None, new: Tensor, step: _Step) -> _Cache:
    """The past grows to the total length, unless it is a buffer that is that long already."""
    if past is None:
        whole = ops.reshape(new, [*new.shape[:2], step.total, new.shape[3]])
        return _Cache(whole, whole)
    rows = as_size(index.maximum(with_rank(past, "past", 4).shape[2], step.total))
    present = append_to_cache(past, new, ops.squeeze(_kept_tokens(step, new), 1), rows, clears_rest=True)
    return _Cache(present, present)


def _written(buffer: Tensor, new: Tensor, step: _Step) -> _Cache:
    """The new rows go into a buffer that keeps its capacity, and all its other rows."""
    capacity = with_rank(buffer, "past", 4).shape[2]
    present = append_to_cache(buffer, new, ops.squeeze(step.before, 1), capacity, clears_rest=False)
    return _Cache(_first_rows(present, step.total, 2), present)


def _slid(past: Tensor, new: Tensor, step: _Step, window: int) -> _Cache:
    """The cache keeps its capacity. Whenever it overflows, it drops all but the last `window - 1` of its tokens."""
    if window < 1:
        raise Error("its sliding_window_cache needs a positive local_window_size")
    capacity = with_rank(past, "past", 4).shape[2]
    slack = as_int32(capacity - window)
    eviction = ops.add(checked_lengths(slack, capacity, "a sliding cache is shorter than local_window_size"), 1)

    def evicted_after(tokens: Tensor) -> Tensor:
        excess = ops.relu(ops.subtract(tokens, as_int32(capacity)))
        return ops.multiply(ops.divide(ops.add(excess, slack), eviction), eviction)

    kept = _kept_tokens(step, new)
    evicted = evicted_after(kept)
    rows = capacity + new.shape[2]
    staged = append_to_cache(past, new, ops.squeeze(ops.subtract(kept, evicted), 1), rows, clears_rest=True)
    sources = ops.add(ops.subtract(evicted_after(step.after), evicted), numbers(capacity))
    sources = ops.expand_dims(ops.minimum(sources, as_int32(rows - 1)), [1, 3])
    present = ops.take_along_axis(staged, ops.broadcast_to(sources, [*new.shape[:2], capacity, new.shape[3]]), 2)
    return _Cache(staged, present, evicted)


def _ends_of_spans(node: Node, step: _Step, evicted: Tensor | None) -> Tensor:
    """For each query, the key after the last one that it sees, as (batch, length)."""
    ends = ops.broadcast_to(step.after, [step.after.shape[0], step.length])
    if node.choice("causal", 1, 0):
        ends = ops.minimum(ops.add(step.positions, 1), ends)
    return ends if evicted is None else ops.subtract(ends, evicted)


def _spans(node: Node, step: _Step, evicted: Tensor | None, window: int) -> Tensor:
    if window != -1 and not node.choice("causal", 1, 0):
        raise Error("its local_window_size must be -1, because it is not causal")
    ends = ops.expand_dims(_ends_of_spans(node, step, evicted), 2)
    widest = int(DType.INT32.highest)
    return ops.concat([ops.subtract(ends, widest if window < 0 else min(window, widest)), ends], 2)


def _bias(bias: Tensor, step: _Step, q: Tensor, columns: Size, evicted: Tensor | None) -> Tensor:
    """The node's attention bias, with a column for each row of the cache."""
    batch, _, heads, _ = q.shape
    arranged = bias_of_grouped_heads(bias, [batch, heads, step.length, step.total], 1)
    if evicted is not None:
        keys = ops.minimum(ops.add(evicted, numbers(columns)), as_int32(step.total - 1))
        leading = [batch, *arranged.shape[1:3]]
        chosen = ops.broadcast_to(ops.expand_dims(keys, [1, 2]), [*leading, columns])
        return ops.take_along_axis(ops.broadcast_to(arranged, [*leading, step.total]), chosen, 3)
    return arranged if columns == step.total else ops.pad(arranged, [(0, 0)] * 3 + [(0, columns - step.total)])


def _sinks(node: Node, heads: Size) -> Tensor | None:
    """For each head, the score of a further key that only takes up weight, if there is one."""
    is_smooth = node.attribute("smooth_softmax", int, -1) == 1
    if (sinks := node.optional(11)) is None:
        return ops.broadcast_to(constant(0, DType.FLOAT32), [heads]) if is_smooth else None
    return ops.reshape(sinks, [heads])


def _attend(
    node: Node, step: _Step, q: Tensor, k: Tensor, v: Tensor, *, evicted: Tensor | None, window: int
) -> tuple[Tensor, Tensor | None]:
    """Return the blend of the values, and the scores or the weights if the node asks for either."""
    batch, length, heads, size = q.shape
    scale = node.attribute("scale", float, 0.0)
    if not scale and not isinstance(size, int):
        q = scale_by_head_size(q, scale, size)
        scale = 1.0
    scale = scale or max(as_index(size).const, 1) ** -0.5
    softcap = max(node.attribute("softcap", float, 0.0), 0.0)
    spans = _spans(node, step, evicted, window)
    bias = None if (given := node.optional(10)) is None else _bias(given, step, q, k.shape[2], evicted)
    sinks = _sinks(node, heads)
    blended = span_attention(q, k, v, spans, bias, sinks, scale=scale, softcap=softcap)
    shown = node.choice("qk_output", 0, 1, 2)
    if not shown or not node.has_output(3):
        return blended, None
    if evicted is not None:
        raise Error("its qk_output cannot be given with a sliding_window_cache")
    _, key_heads, rows, _ = k.shape
    group = heads // key_heads
    scores = grouped_scores(q, k, spans, bias, scale=scale, softcap=softcap, fill=0 if shown == 1 else -math.inf)
    scores = scores if shown == 1 else softmax_with_sinks(scores, sinks, group, v.shape)
    by_member = ops.reshape(converted(scores, q.dtype), [batch, key_heads, length, group, rows])
    by_head = ops.reshape(ops.transpose(by_member, [0, 1, 3, 2, 4]), [batch, heads, length, rows])
    return blended, _first_rows(by_head, step.total, 3)
