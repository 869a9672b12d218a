"""ONNX Runtime's norms, with the residual sums and the embeddings that it fuses into them."""

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.index import as_index
from tilewright.ir.tensor import Tensor, constant
from tilewright.onnx.microsoft.activations import silu
from tilewright.onnx.microsoft.operands import plus_bias, widened, with_rank
from tilewright.onnx.node import Node, converts
from tilewright.onnx.tensors import dtype_of
from tilewright.ops.definition import normalise_axis
from tilewright.ops.elementwise import converted

_FUSED_EPSILON = 1e-12
"""The default epsilon of the norms that have a sum fused in."""


def _inverse_rms(x: Tensor, epsilon: float, axis: int = -1) -> Tensor:
    """One over the root mean square of `x`, along `axis` and all the axes after it."""
    axes = range(normalise_axis("the norm", axis, x.ndim), x.ndim)
    return ops.divide(1, ops.sqrt(ops.add(ops.mean(ops.multiply(x, x), axes, keepdims=True), epsilon)))


def _scaled(x: Tensor, scale: Tensor) -> Tensor:
    return ops.multiply(x, converted(scale, x.dtype))


@converts("SimplifiedLayerNormalization")
def _rms_norm(node: Node) -> tuple[Tensor, Tensor]:
    stash = dtype_of(node.attribute("stash_type", int, 1), "its statistics")  # We never work in less than float32.
    x = widened(node[0])
    factor = _inverse_rms(x, node.attribute("epsilon", float, 1e-5), node.attribute("axis", int, -1))
    return converted(_scaled(ops.multiply(x, factor), node[1]), node[1].dtype), converted(factor, stash)


@converts("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_norm(node: Node) -> tuple[Tensor | None, ...]:
    dtype = node[0].dtype
    is_centred = node.op_type == "SkipLayerNormalization"
    epsilon = node.attribute("epsilon", float, _FUSED_EPSILON)
    total = ops.add(plus_bias(node[0], node.optional(4 if is_centred else 3)), widened(node[1]))
    if is_centred:
        result = ops.layer_norm(total, node[2], node.optional(3), epsilon=epsilon)
    else:
        result = _scaled(ops.multiply(total, _inverse_rms(total, epsilon)), node[2])
    statistics: list[Tensor | None] = [None, None]
    if node.has_output(1) or node.has_output(2):
        zeros = ops.broadcast_to(constant(0, total.dtype), [*total.shape[:-1], 1])
        mean = ops.mean(total, -1, keepdims=True) if is_centred else zeros
        factor = _inverse_rms(ops.subtract(total, mean), epsilon)
        statistics = [converted(mean, DType.FLOAT32), converted(factor, DType.FLOAT32)]
    return converted(result, dtype), *statistics, converted(total, dtype)


@converts("com.microsoft.EmbedLayerNormalization")
def _embed_norm(node: Node) -> tuple[Tensor, ...]:
    return embed_and_normalise(node, node[2], node[3], node.optional(4), node[5], node[6], node.optional(8))


def embed_and_normalise(
    node: Node,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    position_ids: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The three outputs of EmbedLayerNormalization for these tables.

    The node gives its epsilon, the word ids and the segment ids as its first two inputs, and the mask as its eighth.
    """
    node.ignore("mask_index_type")  # It serves only shape inference.
    ids = with_rank(node[0], "input_ids", 2)
    batch, length = ids.shape
    segment_ids = node.optional(1)
    if (segments is None) != (segment_ids is None):
        raise Error("it needs both segment_ids and segment_embedding, or neither")

    def rows(table: Tensor, numbers: Tensor) -> Tensor:
        return widened(ops.take(with_rank(table, "embedding", 2), numbers))

    total = ops.add(rows(words, ids), rows(positions, ops.arange(length) if position_ids is None else position_ids))
    if segments is not None and segment_ids is not None:
        total = ops.add(total, rows(segments, ops.reshape(segment_ids, ids.shape)))
    result = ops.layer_norm(total, gamma, beta, epsilon=node.attribute("epsilon", float, _FUSED_EPSILON))
    if (mask := node.optional(7)) is None:
        lengths = ops.broadcast_to(constant(0, DType.INT32), [batch])
    else:
        lengths = ops.sum(ops.cast(ops.equal(ops.reshape(mask, ids.shape), 1), DType.INT32), 1)
    return converted(result, words.dtype), lengths, converted(total, words.dtype)


@converts("com.microsoft.GatedRMSNorm")
def _gated_rms_norm(node: Node) -> Tensor:
    x = node[0]
    (width,) = with_rank(node[1], "scale", 1).shape
    groups = ops.reshape(widened(x), [*x.shape[:-1], as_index(x.shape[-1]) // width, width])
    normalised = _scaled(ops.multiply(groups, _inverse_rms(groups, node.attribute("epsilon", float, 1e-5))), node[1])
    activation = ops.sigmoid if node.choice("activation", "silu", "swish", "sigmoid") == "sigmoid" else silu
    gated = ops.multiply(normalised, activation(ops.reshape(widened(node[2]), groups.shape)))
    return converted(ops.reshape(gated, x.shape), x.dtype)


@converts("com.microsoft.BranchwiseRMSNorm")
def _branchwise_rms_norm(node: Node) -> Tensor:
    x = node[0]
    branches = widened(x)
    if count := node.attribute("num_branches", int, 0):
        branches = ops.reshape(branches, [*x.shape[:-1], count, as_index(x.shape[-1]) // count])
    result = ops.multiply(branches, _inverse_rms(branches, node.attribute("epsilon", float, 1e-5)))
    if (scale := node.optional(1)) is not None:
        result = _scaled(result, ops.reshape(scale, [-1, branches.shape[-1]]))
    return converted(ops.reshape(result, x.shape), x.dtype)
