"""ONNX Runtime's rotary position embeddings."""

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.index import Size, as_index
from tilewright.ir.tensor import Tensor, constant
from tilewright.onnx.microsoft.heads import by_token, swap_heads_and_tokens
from tilewright.onnx.microsoft.operands import widened, with_rank
from tilewright.onnx.node import Node, converts


def rows_at(cache: Tensor, positions: Tensor) -> Tensor:
    """The row of a table of cosines or sines for each position."""
    return widened(ops.take(with_rank(cache, "cos_cache and sin_cache", 2), positions))


def _rotated_input(node: Node, cosines: Tensor, sines: Tensor) -> Tensor:
    """Rotate the node's input, which is (batch, heads, length, head size) or has its heads merged."""
    node.ignore("is_packed_batching")  # It only lifts a check of the length against the tables.
    x = node[0]
    heads = node.attribute("num_heads", int, 0)
    interleaved = node.attribute("interleaved", bool, False)
    pairs = cosines.shape[-1]
    if rotated_size := node.attribute("rotary_embedding_dim", int, 0):
        cosines, sines = (ops.split(t, [rotated_size // 2, pairs - rotated_size // 2], -1)[0] for t in (cosines, sines))
    if x.ndim == 4:
        return swap_heads_and_tokens(ops.rotary(swap_heads_and_tokens(x), cosines, sines, interleaved=interleaved))
    if rotated_size and heads < 1:
        raise Error("with a rotary_embedding_dim, it needs num_heads")
    if rotated_size:
        tokens = by_token(x, x.shape[0], heads)
    else:
        tokens = ops.reshape(x, [*x.shape[:2], as_index(x.shape[2]) // (2 * pairs), 2 * pairs])
    return ops.reshape(ops.rotary(tokens, cosines, sines, interleaved=interleaved), x.shape)


def _batch_and_length(node: Node) -> tuple[Size, Size]:
    x = with_rank(node[0], "input", 3, 4)
    return x.shape[0], x.shape[-2]


@converts("com.microsoft.RotaryEmbedding")
def _rotary_embedding(node: Node) -> Tensor:
    node.ignore("scale")  # ONNX Runtime does not apply it.
    batch, length = _batch_and_length(node)
    ids = with_rank(node[1], "position_ids", 0, 1, 2)
    if ids.ndim == 2:
        positions = ops.reshape(ids, [batch, length])
    else:
        positions = ops.add(ops.reshape(ids, [1, 1]), ops.arange(length, dtype=ids.dtype))
    return _rotated_input(node, rows_at(node[2], positions), rows_at(node[3], positions))


@converts("com.microsoft.MRotaryEmbedding")
def _multimodal_rotary_embedding(node: Node) -> Tensor:
    """Each token has three positions, for time, height and width, and each pair of features follows one of them."""
    positions = ops.reshape(with_rank(node[1], "position_ids", 3), [3, *_batch_and_length(node)])
    streams = _streams_of_pairs(node)
    scale = node.attribute("scale", float, 1.0)

    def mixed(cache: Tensor) -> Tensor:
        used = ops.slice(rows_at(cache, positions), [0], [len(streams)], axis=-1)
        chosen = ops.broadcast_to(constant(streams, "int64"), [1, *positions.shape[1:], len(streams)])
        return ops.multiply(ops.squeeze(ops.take_along_axis(used, chosen), 0), scale)

    return _rotated_input(node, mixed(node[2]), mixed(node[3]))


def _streams_of_pairs(node: Node) -> list[int]:
    """For each pair of features, which of the three positions it follows."""
    sections = node.attribute("mrope_section", list[int])
    pairs = with_rank(node[2], "cos_cache", 2).shape[1]
    if len(sections) != 3 or min(sections) < 0 or not isinstance(pairs, int) or sum(sections) > pairs:
        raise Error(f"its mrope_section must hold three sizes that share out {pairs} pairs, not {sections}")
    if node.choice("mrope_layout", 0, 1) == 0:
        return [stream for stream, size in enumerate(sections) for _ in range(size)]
    return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(sum(sections))]
