"""The converter for rotary position embeddings."""

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.index import as_index
from tilewright.ir.tensor import Tensor
from tilewright.onnx.node import Node, converts


@converts("RotaryEmbedding")
def _rotary_embedding(node: Node) -> Tensor:
    """The input is (batch, heads, length, head size), or else (batch, length, heads * head size)."""
    x = node[0]
    positions = node.optional(3)
    heads = node.attribute("num_heads", int, 0)
    if x.ndim != 4 and (x.ndim != 3 or heads < 1):
        raise Error(f"its input must have four axes, or three and a num_heads, but it is {x}")
    if x.ndim == 4:
        tokens = ops.transpose(x, [0, 2, 1, 3])
    else:
        tokens = ops.reshape(x, [*x.shape[:2], heads, as_index(x.shape[2]) // heads])
    pairs = as_index(node.attribute("rotary_embedding_dim", int, 0) or tokens.shape[3]) // 2

    def angles(cache: Tensor) -> Tensor:
        rows = cache if positions is None else ops.take(cache, positions)
        return ops.broadcast_to(ops.slice(rows, [0], [pairs], axis=[-1]), [1, tokens.shape[1], pairs])

    rotated = ops.rotary(
        tokens, angles(node[1]), angles(node[2]), interleaved=node.attribute("interleaved", bool, False)
    )
    return ops.transpose(rotated, [0, 2, 1, 3]) if x.ndim == 4 else ops.reshape(rotated, x.shape)
