"""Gathers operators into the composite that they spell out, where a template wants it."""

import math
from collections.abc import Callable

from tilewright import ops
from tilewright.graph.fold import number_in
from tilewright.graph.graph import Graph, call_of, joined_labels, made_by, reapply
from tilewright.ir.tensor import Call, Tensor
from tilewright.ops.attention import attention_in_parts
from tilewright.ops.elementwise import converted


def gather_attention(graph: Graph, is_wanted: Callable[[Call], bool]) -> Graph:
    """`softmax(q @ k * scale + mask) @ v` becomes `attention`; the scale and the mask may be missing.

    Exporters also set to zero the weights that are NaN, or those of whole rows. Where they scale `q` and `k`
    themselves, that stays before the product, which it may be keeping in range. One of 16-bit floats works in float32.
    An `attention` that no template wants falls apart again, so that its products find their own.
    """
    readers, new = graph.readers(), dict[Tensor, Tensor]()

    def inner(tensor: Tensor, *names: str) -> Call | None:
        """The call that made a tensor, if it is one of these operators and nothing else reads it."""
        return made_by(tensor, *names) if len(readers[tensor]) == 1 else None

    def unscaled(tensor: Tensor) -> tuple[Tensor, float]:
        scaling = inner(tensor, "multiply", "divide")
        if scaling and (factor := _factor(scaling)) and scaling.inputs[0].shape == tensor.shape:
            return scaling.inputs[0], factor
        return tensor, 1.0

    def unrounded(tensor: Tensor) -> Tensor:
        """A product of 16-bit floats is float32 sums, and then a cast."""
        rounding = inner(tensor, "cast") if tensor.dtype.widened is not tensor.dtype else None
        return rounding.inputs[0] if rounding else tensor

    def operand(tensor: Tensor) -> Tensor:
        """`q`, `k` or `v`, widened. That and any scaling go ahead of the moves, and so join the producer's kernel."""
        source, _ = unscaled(tensor)
        scaling = None if source is tensor else call_of(tensor)
        if scaling and any(factor.ndim > 1 for factor in scaling.inputs[1:]):
            source, scaling = tensor, None
        if scaling is None and tensor.dtype.widened is tensor.dtype:
            return new.get(tensor, tensor)
        moves = []
        while move := inner(source, "reshape", "transpose"):
            moves.append(move)
            source = move.inputs[0]
        result = new.get(source, source)
        if scaling:
            result = scaling.apply([result, *scaling.inputs[1:]])
        result = converted(result, result.dtype.widened)
        for move in reversed(moves):
            result = move.apply([result])
        return result

    def softmax_behind(tensor: Tensor) -> tuple[Call | None, bool, Tensor | None]:
        """Also whether its NaNs become 0 on the way, and the condition on which whole rows do."""
        choice = inner(tensor, "where")
        if choice is None or len(choice.inputs) != 3 or number_in(choice.inputs[1]) != 0:
            return inner(tensor, "softmax"), False, None
        condition, _, weights = choice.inputs
        if weights.shape != tensor.shape:
            return None, False, None
        test = inner(condition, "not_equal")
        if test is not None and test.inputs == (weights, weights) and len(readers[weights]) == 2:
            return made_by(weights, "softmax"), True, None
        return inner(weights, "softmax") if condition.shape[-1:] == (1,) else None, False, condition

    def match(product: Call) -> Tensor | None:
        softmax, zero_nans, dropped = softmax_behind(product.inputs[0])
        if softmax is None or product.attrs["transpose_a"] or product.inputs[0] is product.inputs[1]:
            return None
        scores, mask = softmax.inputs[0], None
        shape = scores.shape
        if (add := inner(scores, "add")) and len(set(add.inputs)) == 2:
            in_order = inner(unrounded(add.inputs[0]), "batch_matmul", "multiply", "divide")
            scores, mask = add.inputs if in_order else add.inputs[::-1]
        scaling, (scores, scale) = inner(scores, "multiply", "divide"), unscaled(scores)
        first = inner(unrounded(scores), "batch_matmul")
        if first is None or first.attrs["transpose_a"] or scores.shape != shape:
            return None
        operands = (*first.inputs, product.inputs[1])
        if softmax.attrs["axis"] not in (-1, len(shape) - 1) or any(x.dtype is not scores.dtype for x in operands):
            return None
        q, k, v = map(operand, operands)
        k, v = _oriented(k, first), _oriented(v, product)
        mask = mask and converted(new.get(mask, mask), q.dtype)
        result = ops.attention(q, k, v, mask, scale=scale, zero_nans=zero_nans)
        call_of(result).label = joined_labels(
            [first, scaling, add, softmax, inner(product.inputs[0], "where"), product]
        )
        if not is_wanted(call_of(result)):
            return None
        return result if dropped is None else ops.where(new.get(dropped, dropped), 0, result)

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor:
        call = call_of(node)
        result = match(call) if call.op == "batch_matmul" and node.dtype is call.inputs[0].dtype.widened else None
        if call.op == "attention" and not is_wanted(call):
            result = attention_in_parts(*inputs, **call.attrs)
        new[node] = result = result or reapply(node, inputs)
        return result

    return graph.rewritten(rule)


def _factor(call: Call) -> float | None:
    """The number by which a call scales its first input, if it is an ordinary one."""
    number = number_in(call.inputs[1]) if len(call.inputs) == 2 else call.attrs.get("b")
    if not isinstance(number, int | float) or not 1e-9 < math.fabs(number) < 1e9:
        return None
    return float(number if call.op == "multiply" else 1 / number)


def _oriented(right: Tensor, product: Call) -> Tensor:
    """A product's right operand as (..., K, J)."""
    swapped = [*range(right.ndim - 2), right.ndim - 1, right.ndim - 2]
    return ops.transpose(right, swapped) if product.attrs["transpose_b"] else right
