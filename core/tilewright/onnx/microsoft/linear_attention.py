"""ONNX Runtime's operators for the layers that carry a state of fixed size: linear attention, and its convolution."""

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.index import Size, as_index, volume
from tilewright.ir.tensor import Tensor, constant
from tilewright.onnx.layers import with_bias
from tilewright.onnx.microsoft.activations import silu
from tilewright.onnx.microsoft.heads import by_token, scale_by_head_size
from tilewright.onnx.microsoft.operands import (
    plus_bias,
    positive_attribute,
    refuse_attributes,
    widened,
    with_rank,
)
from tilewright.onnx.node import Node, converts
from tilewright.ops.elementwise import converted
from tilewright.ops.linear_attention import delta_rule

_L2_EPSILON = 1e-12
"""GatedDeltaNet adds this to a sum of squares before it takes the root."""


@converts("com.microsoft.CausalConvWithState")
def _causal_convolution(node: Node) -> tuple[Tensor, Tensor]:
    refuse_attributes(
        node,
        ndim=1,
        state_window=0,
        state_update_capacity=0,
        state_channels_last=-1,
        state_length=0,
        input_channel_offset=0,
        input_channels=0,
    )
    x = node[0]
    w = with_rank(node[1], "weight", 3)
    channels = w.shape[0]
    dilation = node.attribute("dilation", int, 1)
    is_channels_last = node.attribute("channels_last", bool, False)
    if x.ndim < 3:
        raise Error(f"its input must have a batch, channels and a length, not the shape {list(x.shape)}")

    def channels_first(steps: Tensor) -> Tensor:
        if is_channels_last:
            return ops.transpose(ops.reshape(steps, [x.shape[0], steps.shape[1], channels]), [0, 2, 1])
        return ops.reshape(steps, [x.shape[0], channels, steps.shape[-1]])

    def as_given(steps: Tensor) -> Tensor:
        if is_channels_last:
            return ops.reshape(ops.transpose(steps, [0, 2, 1]), [x.shape[0], steps.shape[2], *x.shape[2:]])
        return steps

    new = channels_first(x)
    carried = (w.shape[2] - 1) * dilation
    if (past := node.optional(3)) is None:
        whole = ops.pad(new, [(0, 0), (0, 0), (carried, 0)])
    else:
        whole = ops.concat([ops.reshape(channels_first(past), [*new.shape[:2], carried]), new], 2)
    sums = ops.conv(whole, w, groups=channels, dilation=dilation, out_dtype=x.dtype.widened)
    result = with_bias(sums, node.optional(2))
    if node.choice("activation", "none", "silu", "swish") != "none":
        result = silu(result)
    return as_given(converted(result, x.dtype)), as_given(ops.split(whole, [new.shape[2], carried], 2)[1])


@converts("com.microsoft.LinearAttentionGate")
def _gates(node: Node) -> tuple[Tensor, Tensor | None]:
    decay = ops.multiply(ops.softplus(plus_bias(node[0], node[1])), widened(node[2]))
    rate = node.optional(3)
    return converted(decay, node[0].dtype), None if rate is None else ops.sigmoid(rate)


def _for_each_head(x: Tensor, heads: Size) -> Tensor:
    """Repeat each of the heads of (batch, length, fewer heads, size), until there are this many."""
    batch, length, own, size = x.shape
    repeated = ops.broadcast_to(ops.expand_dims(x, 3), [batch, length, own, as_index(heads) // own, size])
    return x if own == heads else ops.reshape(repeated, [batch, length, heads, size])


def _update_rule(node: Node) -> tuple[bool, bool]:
    """Whether the state decays, and whether an update takes off what the state holds for its key already."""
    rule = node.choice("update_rule", "gated_delta", "linear", "gated", "delta")
    return "gated" in rule, "delta" in rule


def _scan(
    node: Node, q: Tensor, k: Tensor, v: Tensor, state: Tensor | None, decay: Tensor | None, rate: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The outputs and the last state. All but the state and the rate are (batch, length, heads, size)."""
    node.ignore("chunk_size")  # It is a hint for speed.
    batch, length, heads, width = v.shape
    query_heads, depth = q.shape[2:]
    if not isinstance(heads, int) or not isinstance(query_heads, int):
        raise Error(f"its numbers of heads must be constant, not {query_heads} and {heads}; fix them with shapes=")
    q = scale_by_head_size(widened(q), node.attribute("scale", float, 0.0), depth)
    q = _for_each_head(q, max(query_heads, heads))
    queries = ops.reshape(q, [batch, length, heads, max(query_heads // max(heads, 1), 1), depth])
    if state is None:
        state = ops.broadcast_to(constant(0, q.dtype), [batch, heads, depth, width])
    retention = None if decay is None else ops.exp(widened(decay))
    rate = None if rate is None else ops.broadcast_to(widened(rate), [batch, length, heads])
    outputs, last = delta_rule(queries, _for_each_head(widened(k), heads), widened(v), widened(state), retention, rate)
    return ops.reshape(outputs, [*q.shape[:3], width]), last


@converts("com.microsoft.LinearAttention")
def _linear_attention(node: Node) -> tuple[Tensor, Tensor]:
    refuse_attributes(node, state_window=0)
    query, key, value = (with_rank(node[n], name, 3) for n, name in enumerate(["query", "key", "value"]))
    batch, length, _ = query.shape
    heads = positive_attribute(node, "kv_num_heads")
    q = by_token(query, batch, positive_attribute(node, "q_num_heads"))
    k = ops.reshape(key, [batch, length, as_index(key.shape[2]) // q.shape[3], q.shape[3]])
    v = ops.reshape(value, [batch, length, heads, as_index(value.shape[2]) // heads])
    decays, corrects = _update_rule(node)
    decay = by_token(with_rank(node[4], "decay", 3), batch, heads) if decays else None
    state = node.optional(3)
    outputs, last = _scan(node, q, k, v, state, decay, with_rank(node[5], "beta", 3) if corrects else None)
    merged = ops.reshape(converted(outputs, query.dtype), [batch, length, volume(outputs.shape[2:])])
    return merged, converted(last, (state or query).dtype)


@converts("com.microsoft.GatedDeltaNet")
def _gated_delta_net(node: Node) -> tuple[Tensor, Tensor]:
    """Its state is (batch, heads, value size, key size), and its batch and its length may be one axis of tokens."""
    if node.optional(3) is not None or node.attribute("state_update_capacity", int, 0):
        raise Error("cu_seqlens and state_update_capacity are not supported; export the model for padded batches")
    token_axes, (q, k, v) = _delta_net_inputs(node)
    if node.attribute("qk_l2_norm", bool, False):
        q, k = (ops.divide(x, ops.sqrt(ops.add(_sum_of_squares(x), _L2_EPSILON))) for x in (q, k))
    decays, corrects = _update_rule(node)
    decay = _delta_net_decay(node, v) if decays else None
    node.ignore("gate_activation", "gate_lower_bound")
    rate = widened(ops.reshape(node[5], v.shape[:3])) if corrects else None
    if node.choice("beta_activation", "none", "sigmoid") == "sigmoid" and rate is not None:
        rate = ops.sigmoid(rate)
    state = node.optional(6)
    outputs, last = _scan(node, q, k, v, None if state is None else ops.transpose(state, [0, 1, 3, 2]), decay, rate)
    result = ops.reshape(converted(outputs, node[0].dtype), [*token_axes, *outputs.shape[2:]])
    return result, ops.transpose(last, [0, 1, 3, 2])


def _sum_of_squares(x: Tensor) -> Tensor:
    return ops.sum(ops.multiply(x, x), -1, keepdims=True)


def _delta_net_inputs(node: Node) -> tuple[tuple[Size, ...], list[Tensor]]:
    """The axes that count the tokens, and the queries, keys and values as (batch, length, heads, size)."""
    if node.optional(1) is None:
        packed = with_rank(node[0], "packed query", 2, 3)
        _, heads, width, depth = with_rank(node[6], "initial_state", 4).shape
        query_heads = as_index(packed.shape[-1] - heads * width) // (2 * depth)
        shapes = [(query_heads, depth), (query_heads, depth), (heads, width)]
        pieces = ops.split(packed, [*map(volume, shapes)], -1)
        parts = [ops.reshape(x, [*packed.shape[:-1], *shape]) for x, shape in zip(pieces, shapes, strict=True)]
    else:
        parts = [with_rank(node[n], name, 3, 4) for n, name in enumerate(["query", "key", "value"])]
    token_axes = parts[0].shape[:-2]
    batch_and_length = token_axes
    if len(token_axes) == 1:
        batch = with_rank(node[6], "initial_state", 4).shape[0]
        batch_and_length = (batch, as_index(token_axes[0]) // batch)
    return token_axes, [widened(ops.reshape(x, [*batch_and_length, *x.shape[-2:]])) for x in parts]


def _delta_net_decay(node: Node, v: Tensor) -> Tensor:
    """The logarithm of the decay, as (batch, length, heads, key size or 1)."""
    heads = v.shape[2]
    raw = widened(ops.reshape(node[4], [*v.shape[:3], -1]))
    kind = node.choice("gate_activation", "none", "softplus", "qwen", "sigmoid", "kda")
    if kind == "none":
        return raw
    if (bias := node.optional(8)) is not None:
        raw = ops.add(raw, ops.reshape(bias, [heads, -1]))
    steepness = ops.exp(ops.reshape(node[7], [heads, 1]))
    if kind in ("softplus", "qwen"):
        return ops.multiply(ops.softplus(raw), ops.negative(steepness))
    return ops.multiply(ops.sigmoid(ops.multiply(raw, steepness)), node.attribute("gate_lower_bound", float, -5.0))
