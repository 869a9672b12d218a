"""Converters for reductions. Those of several steps work on 16-bit floats in float32, and round once."""

import functools
import math
from collections.abc import Callable

from tilewright import ops
from tilewright.ir.dtype import DType
from tilewright.ir.tensor import Tensor
from tilewright.onnx.lists import read_integers
from tilewright.onnx.node import Node, converts
from tilewright.ops.elementwise import converted

_Reduce = Callable[[Callable[..., Tensor], Tensor], Tensor]
"""Applies a reduction along the node's axes."""

_PLAIN = {
    "ReduceSum": ops.sum, "ReduceProd": ops.prod, "ReduceMean": ops.mean, "ReduceMax": ops.max, "ReduceMin": ops.min,
}  # fmt: skip


def _log_sum_exp(x: Tensor, reduce: _Reduce) -> Tensor:
    largest = reduce(ops.max, x)
    shift = ops.where(ops.less(ops.abs(largest), math.inf), largest, 0)
    return ops.add(ops.log(reduce(ops.sum, ops.exp(ops.subtract(x, shift)))), shift)


_COMPOSED: dict[str, Callable[[Tensor, _Reduce], Tensor]] = {
    "ReduceL1": lambda x, reduce: reduce(ops.sum, ops.abs(x)),
    "ReduceSumSquare": lambda x, reduce: reduce(ops.sum, ops.multiply(x, x)),
    "ReduceL2": lambda x, reduce: ops.sqrt(reduce(ops.sum, ops.multiply(x, x))),
    "ReduceLogSum": lambda x, reduce: ops.log(reduce(ops.sum, x)),
    "ReduceLogSumExp": _log_sum_exp,
}


@converts(*_PLAIN, *_COMPOSED)
def _reduction(node: Node) -> Tensor:
    x = node[0]
    axes = read_integers(node, "axes", 1, since=13 if node.op_type == "ReduceSum" else 18)
    keepdims = node.attribute("keepdims", bool, True)
    is_idle = (node.attribute("noop_with_empty_axes", bool, False) or not x.ndim) and not axes

    def reduce(fold: Callable[..., Tensor], data: Tensor, keepdims: bool) -> Tensor:
        return data if is_idle else fold(data, axes or None, keepdims=keepdims)

    if node.op_type in _PLAIN:
        return reduce(_PLAIN[node.op_type], x, keepdims)
    is_exact = x.dtype.is_float or node.op_type in ("ReduceL1", "ReduceSumSquare")
    wide = converted(x, x.dtype.widened if is_exact else DType.FLOAT64)
    result = _COMPOSED[node.op_type](wide, functools.partial(reduce, keepdims=True))
    return converted(result if keepdims or is_idle else ops.squeeze(result, axes or range(x.ndim)), x.dtype)


@converts("ArgMax", "ArgMin")
def _arg_extreme(node: Node) -> Tensor:
    return (ops.argmax if node.op_type == "ArgMax" else ops.argmin)(
        node[0],
        node.attribute("axis", int, 0),
        keepdims=node.attribute("keepdims", bool, True),
        last=node.attribute("select_last_index", bool, False),
    )
