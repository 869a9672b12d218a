"""T5's bias on attention's scores. ONNX Runtime's optimiser writes it, although only its GPU providers run it."""

import math

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.tensor import Tensor
from tilewright.onnx.microsoft.operands import read_size, with_rank
from tilewright.onnx.node import Node, converts


@converts("com.microsoft.RelativePositionBias")
def _relative_position_bias(node: Node) -> Tensor:
    """The bias, (1, heads, queries, keys), is each head's number for the bucket of a key's offset from the query."""
    buckets, heads = with_rank(node[0], "bias_table", 2).shape
    table = ops.reshape(node[0], [heads, buckets])  # Whatever its shape says, its elements lie in this order.
    is_bidirectional = node.attribute("is_bidirectional", bool, False)
    farthest = node.attribute("max_distance", int)
    each_way = buckets // 2 if is_bidirectional else buckets
    if not isinstance(each_way, int) or not 1 <= each_way // 2 < farthest:
        raise Error(f"a table of {buckets} buckets does not suit a max_distance of {farthest}")
    queries = ops.arange(read_size(node, "query_length", 1))
    offsets = ops.subtract(ops.arange(read_size(node, "key_length", 2)), ops.expand_dims(queries, 1))
    distances = ops.abs(offsets) if is_bidirectional else ops.relu(ops.negative(offsets))
    chosen = ops.take(_buckets_by_distance(each_way, farthest), ops.minimum(distances, farthest))
    if is_bidirectional:
        chosen = ops.where(ops.greater(offsets, 0), ops.add(chosen, each_way), chosen)
    return ops.expand_dims(ops.take(table, chosen, 1), 0)


def _buckets_by_distance(buckets: int, farthest: int) -> Tensor:
    """The bucket of each distance up to `farthest`. Half hold one distance each, and the rest grow exponentially."""
    exact = buckets // 2
    distances = ops.arange(farthest + 1)
    ratios = ops.divide(ops.cast(ops.maximum(distances, exact), DType.FLOAT32), exact)
    steps = ops.multiply(ops.divide(ops.log(ratios), math.log(farthest / exact)), buckets - exact)
    shared = ops.minimum(ops.add(ops.cast(steps, DType.INT64), exact), buckets - 1)
    return ops.where(ops.less(distances, exact), distances, shared)
