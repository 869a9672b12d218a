"""Converters for the fused layers of a transformer, after ONNX Runtime's quantiser has made their weights 8-bit."""

from tilewright.ir.tensor import Tensor
from tilewright.onnx.microsoft.attention import attend_to_projections
from tilewright.onnx.microsoft.integer_products import real_product
from tilewright.onnx.microsoft.norms import embed_and_normalise
from tilewright.onnx.microsoft.operands import with_rank
from tilewright.onnx.microsoft.qlinear import real_values
from tilewright.onnx.node import Node, converts
from tilewright.ops.elementwise import converted


@converts("com.microsoft.QAttention")
def _attention(node: Node) -> tuple[Tensor | None, ...]:
    x = with_rank(node[0], "input", 3), node[3], node.optional(6)
    weights = with_rank(node[1], "weight", 2), node[4], node.optional(7)
    results = attend_to_projections(node, real_product(x, weights, node[2]), node.optional(5), node.optional(8))
    return tuple(None if result is None else converted(result, node[2].dtype) for result in results)


@converts("com.microsoft.QEmbedLayerNormalization")
def _embed_norm(node: Node) -> tuple[Tensor, ...]:
    def real(position: int) -> Tensor:
        """One of the five weights. Their scales start at input 8, and their zero points at input 13."""
        return real_values(node[position], node[position + 6], node[position + 11])

    segments = None if node.optional(4) is None else real(4)
    result, lengths, _ = embed_and_normalise(node, real(2), real(3), segments, real(5), real(6))
    return result, lengths
