"""Gathers operators into the composite that they spell out, where a template wants it."""

import math
from collections.abc import Callable

from tilewright import ops
from tilewright.evaluate import evaluate
from tilewright.graph.graph import Graph, call_of, is_constant, is_node, reapply
from tilewright.ir.index import volume
from tilewright.ir.tensor import Call, Tensor
from tilewright.ops.attention import attention_in_parts


def gather_attention(graph: Graph, is_wanted: Callable[[Call], bool]) -> Graph:
    """`softmax(q @ k * scale + mask) @ v` becomes `attention`; the scale and the mask may be missing.

    An `attention` that no template wants falls apart again, so that its products find their own.
    """
    readers, new = graph.readers(), dict[Tensor, Tensor]()

    def inner(tensor: Tensor, *names: str) -> Call | None:
        """The call that made a tensor, if it is one of these operators and nothing else reads it."""
        is_private = is_node(tensor) and len(readers[tensor]) == 1 and call_of(tensor).op in names
        return call_of(tensor) if is_private else None

    def match(product: Call) -> Tensor | None:
        softmax = inner(product.inputs[0], "softmax")
        if softmax is None or product.attrs["transpose_a"] or product.inputs[0] is product.inputs[1]:
            return None
        scores, mask, scale = softmax.inputs[0], None, 1.0
        shape = scores.shape
        if (add := inner(scores, "add")) and len(set(add.inputs)) == 2:
            in_order = inner(add.inputs[0], "batch_matmul", "multiply", "divide")
            scores, mask = add.inputs if in_order else add.inputs[::-1]
        if (scaling := inner(scores, "multiply", "divide")) and (factor := _factor(scaling)):
            scores, scale = scaling.inputs[0], factor
        first = inner(scores, "batch_matmul")
        if first is None or first.attrs["transpose_a"] or scores.shape != shape:
            return None
        operands = (*first.inputs, product.inputs[1])
        if softmax.attrs["axis"] not in (-1, len(shape) - 1) or any(x.dtype is not scores.dtype for x in operands):
            return None
        q, k, v = (new.get(x, x) for x in operands)
        k, v = _oriented(k, first), _oriented(v, product)
        result = ops.attention(q, k, v, None if mask is None else new.get(mask, mask), scale=scale)
        parts = (first, scaling, add, softmax, product)
        call_of(result).label = ", ".join(dict.fromkeys(part.label for part in parts if part and part.label))
        return result

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor:
        call = call_of(node)
        result = match(call) if call.op == "batch_matmul" and node.dtype is call.inputs[0].dtype else None
        if call.op == "attention" and not is_wanted(call):
            result = attention_in_parts(*inputs, scale=call.attrs["scale"])
        elif result is None or not is_wanted(call_of(result)):
            result = reapply(node, inputs)
        new[node] = result
        return result

    return graph.rewritten(rule)


def _factor(call: Call) -> float | None:
    """The number by which a call scales its first input, if it is an ordinary one."""
    number = call.attrs.get("b")
    if len(call.inputs) == 2 and is_constant(call.inputs[1]) and volume(call.inputs[1].shape) == 1:
        number = evaluate([call.inputs[1]])[0].item()
    if not isinstance(number, int | float) or not 1e-18 < math.fabs(number) < 1e18:
        return None
    return float(number if call.op == "multiply" else 1 / number)


def _oriented(right: Tensor, product: Call) -> Tensor:
    """A product's right operand as (..., K, J)."""
    swapped = [*range(right.ndim - 2), right.ndim - 1, right.ndim - 2]
    return ops.transpose(right, swapped) if product.attrs["transpose_b"] else right
