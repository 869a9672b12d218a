"""ONNX Runtime's mixtures of experts. Each token goes through the two layers of the few experts that score best."""

from collections.abc import Callable

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, as_index, volume
from tilewright.ir.tensor import Tensor
from tilewright.onnx.microsoft.activations import silu
from tilewright.onnx.microsoft.heads import as_int32
from tilewright.onnx.microsoft.operands import refuse_attributes, refuse_inputs, widened, with_rank
from tilewright.onnx.node import Node, converts
from tilewright.ops.blocks import unpack_bits
from tilewright.ops.elementwise import converted
from tilewright.ops.experts import dense_by_expert, packed_dense_by_expert, sort_into_tiles

_Product = Callable[[int, Tensor, Tensor], Tensor]
"""Takes the number of a layer, its input in tiles and each tile's expert, and gives its sums before any bias."""

_NARROW_TYPES = {2: DType.UINT2, 4: DType.UINT4}
_PLAIN_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": ops.relu,
    "gelu": lambda x: ops.gelu(x, approximate=True),
    "silu": silu,
    "identity": lambda x: x,
}


@converts("com.microsoft.MoE")
def _mixture(node: Node) -> Tensor:
    refuse_inputs(node, fc3_experts_weights=6, fc3_experts_bias=7)

    def product(layer: int, x: Tensor, experts: Tensor) -> Tensor:
        return dense_by_expert(x, with_rank(node[2 + 2 * layer], "weights", 3), experts)

    shares, experts = _best(node, ops.softmax(_router_scores(node)))
    if node.attribute("normalize_routing_weights", bool, False):
        shares = _normalised(shares)
    return _mixed(node, experts, shares, product, [node.optional(3), node.optional(5)])


@converts("com.microsoft.QMoE")
def _quantised_mixture(node: Node) -> Tensor:
    refuse_inputs(node, fc3_experts_weights=8, fc3_scales=9, fc3_experts_bias=10, fc3_zero_points=13)
    node.choice("quant_type", "int")
    node.choice("weights_prepacked", -1, 0)
    # The shapes of the scales give the size of a block, and we never round the activations to integers.
    node.ignore("block_size", "accuracy_level", "fc3_expert_weight_bits")
    default_bits = node.attribute("expert_weight_bits", int, 4)

    def product(layer: int, x: Tensor, experts: Tensor) -> Tensor:
        bits = node.attribute(f"fc{layer + 1}_expert_weight_bits", int, default_bits)
        if bits not in (2, 4, 8):
            raise Error(f"its weights must have 2, 4 or 8 bits, not {bits}")
        packed = with_rank(node[2 + 3 * layer], "weights", 3)
        scales = with_rank(node[3 + 3 * layer], "scales", 2, 3)
        zeros = node.optional(11 + layer)
        if zeros is not None:
            zeros = _unpacked(zeros, bits, scales.shape[-1])
        if scales.ndim == 2:
            scales = ops.expand_dims(scales, 2)
            zeros = None if zeros is None else ops.expand_dims(zeros, 2)
        return packed_dense_by_expert(x, packed, scales, zeros, experts, bits)

    scores, experts = _best(node, _router_scores(node))
    normalises = node.attribute("normalize_routing_weights", bool, False)
    if (weights := node.optional(14)) is None:
        shares = ops.softmax(scores)  # These add up to 1, whatever the attribute says.
    else:
        shares = ops.take_along_axis(widened(with_rank(weights, "router_weights", 2)), experts, 1)
        shares = _normalised(shares) if normalises else shares
    return _mixed(node, experts, shares, product, [node.optional(4), node.optional(7)])


def _unpacked(packed: Tensor, bits: int, count: Size) -> Tensor:
    """The first `count` numbers along the last axis, which has several of them in each byte."""
    numbers = packed if bits == 8 else ops.cast(unpack_bits(packed, _NARROW_TYPES[bits]), DType.UINT8)
    return ops.slice(numbers, [0], [count], axis=-1)


def _router_scores(node: Node) -> Tensor:
    """A row for each token, with a score for each expert."""
    tokens = volume(with_rank(node[0], "input", 2, 3).shape[:-1])
    return widened(ops.reshape(node[1], [tokens, with_rank(node[2], "weights", 3).shape[0]]))


def _best(node: Node, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's highest scores, and the experts that have them. Of two equal scores, the later expert's wins."""
    count = node.attribute("k", int, 1)
    if count < 1:
        raise Error(f"its k must be positive, not {count}")
    best, from_end = ops.top_k(ops.flip(scores, 1), count)
    return best, ops.subtract(ops.subtract(ops.slice(ops.shape_of(scores), [1], [2]), 1), from_end)


def _normalised(shares: Tensor) -> Tensor:
    total = ops.sum(shares, 1, keepdims=True)
    return ops.where(ops.equal(total, 0), 0, ops.divide(shares, total))


def _mixed(node: Node, experts: Tensor, shares: Tensor, product: _Product, biases: list[Tensor | None]) -> Tensor:
    """The sum of what the chosen experts make of each token, weighted by their shares."""
    refuse_attributes(node, use_sparse_mixer=0, swiglu_limit_after_activation=0)
    x = node[0]

    tokens, choices = experts.shape
    tiles = sort_into_tiles(ops.reshape(experts, [tokens * choices]), node[2].shape[0])

    def layer(number: int, rows: Tensor) -> Tensor:
        sums = product(number, rows, tiles.experts)
        if (bias := biases[number]) is None:
            return sums
        return ops.add(sums, widened(ops.take(with_rank(bias, "bias", 2), ops.expand_dims(tiles.experts, 1))))

    inputs = ops.take(widened(ops.reshape(x, [tokens, x.shape[-1]])), ops.divide(tiles.rows, as_int32(choices)))
    outputs = layer(1, _activated(node, layer(0, inputs)))
    by_place = ops.reshape(outputs, [volume(outputs.shape[:2]), x.shape[-1]])
    results = ops.take(by_place, ops.reshape(tiles.places, experts.shape))
    return converted(ops.reshape(ops.sum(ops.multiply(results, ops.expand_dims(shares, 2)), 1), x.shape), x.dtype)


def _activated(node: Node, x: Tensor) -> Tensor:
    kind = node.choice("activation_type", *_PLAIN_ACTIVATIONS, "swiglu")
    fusion = node.attribute("swiglu_fusion", int, 0)
    alpha = node.attribute("activation_alpha", float, 1.0)
    beta = node.attribute("activation_beta", float, 0.0)
    limit = node.attribute("swiglu_limit", float, None)
    if kind != "swiglu":
        return _PLAIN_ACTIVATIONS[kind](x)
    if fusion != 1:
        raise Error("its swiglu_fusion must be 1, as for ONNX Runtime's CPU provider; export the model for a CPU")
    pairs = as_index(x.shape[2]) // 2
    gate, linear = (ops.slice(x, [first], [2 * pairs], [2], axis=2) for first in (0, 1))
    if limit is not None:
        gate = ops.minimum(gate, limit)
        linear = ops.clip(linear, -limit, limit)
    return ops.multiply(silu(gate, alpha), ops.add(linear, beta))
