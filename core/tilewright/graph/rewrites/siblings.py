"""Merges matrix products that share their data into one, as the queries, keys and values of an attention do.

    add(dense(x, wq), bq), dense(x, wk), add(dense(x, wv), bv)  ->  split(add(dense(x, w), b))

The one product reads its data once, and has more columns to share among threads. The weights and the biases are joined
while compiling. The split copies nothing, since the kernels after it read their parts in place.
"""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from tilewright import ops
from tilewright.dispatch.rewrites import Const, Match, Op, Value, keeps_elements, rewrite
from tilewright.graph.block_weights import block_weights
from tilewright.graph.graph import call_of, is_constant, is_node, joined_labels, made_by
from tilewright.graph.matching import Operand, operands_of
from tilewright.ir.tensor import Call, Tensor, constant
from tilewright.ops.definition import same_attributes

_NEUTRAL = {"multiply": 1.0, "divide": 1.0, "add": -0.0}
"""For steps that only some of the products have: the operand that leaves every float as it is."""
_LONGEST_EPILOGUE = 12
_MOST_SIBLINGS = 16
"""The reader of each part needs a kernel of its own for its offset, where readers of whole tensors would share one."""


@rewrite("merge_products", Op("dense", Value("x"), Const()))
def merge_products(match: Match) -> dict[Tensor, Tensor] | None:
    """One match merges all the siblings, at every use of their weights, so that no weight is stored twice.

    The other matches must find that out quickly, since there may be hundreds.
    """
    is_first_use = match.readers(call_of(match.result).inputs[1])[0] is match.result
    siblings = _siblings(match.result, match)
    if not is_first_use or not _may_merge(match.result, match) or next(siblings, None) is not match.result:
        return None
    weights = [call_of(product).inputs[1] for product in (match.result, *siblings)]
    if not 2 <= len(weights) <= _MOST_SIBLINGS:
        return None
    replacements: dict[Tensor, Tensor] = {}
    for products in _joint_uses(weights, match):
        ends = [_end_of_epilogue(product, match) for product in products]
        merged = _Merger(products).merged(ends)
        if merged is None:
            return None
        parts = ops.split(merged, [product.shape[-1] for product in products], -1)
        replacements.update(zip(ends, parts, strict=True))
    return replacements


def _siblings(product: Tensor, match: Match) -> Iterator[Tensor]:
    """The products that could be merged with this one, which is among them: they have its data and its dtypes."""
    call = call_of(product)
    x, weights = call.inputs
    for reader in filter(None, match.readers(x)):
        sibling = made_by(reader, "dense")
        if sibling is None or sibling.inputs[0] is not x or sibling.attrs != call.attrs:
            continue
        own = sibling.inputs[1]
        is_alike = own.dtype is weights.dtype and own.shape[1] == weights.shape[1]
        if is_alike and _may_merge(reader, match) and _block_kind(own) == _block_kind(weights):
            yield reader


def _block_kind(weights: Tensor) -> Hashable:
    """Block-quantised weights of different kinds would have to be widened to be joined."""
    found = block_weights(weights)
    return found and found.kind


def _may_merge(product: Tensor, match: Match) -> bool:
    weights = call_of(product).inputs[1]
    has_columns = is_constant(weights) and weights.shape[0] not in (0, 1)
    return has_columns and _is_read_in_place(_end_of_epilogue(product, match), match)


def _end_of_epilogue(product: Tensor, match: Match) -> Tensor:
    """Follows the elementwise nodes after a product for as long as each is the only reader of the one before."""
    end = product
    for _ in range(_LONGEST_EPILOGUE):
        reader, *others = match.readers(end)
        if reader is None or others or not keeps_elements(reader, end):
            break
        end = reader
    return end


def _is_read_in_place(result: Tensor, match: Match) -> bool:
    """Whether no reader would lose by finding `result` inside a wider tensor.

    An elementwise one would no longer be the product's epilogue, and most templates would need a copy.
    """
    for reader in filter(None, match.readers(result)):
        template = match.template_for(reader)
        if call_of(reader).elementwise or (template is not None and not template.reads_moved):
            return False
    return True


def _joint_uses(weights: list[Tensor], match: Match) -> list[list[Tensor]]:
    """For each tensor that these weights multiply, its product with each. Empty unless they have no other use."""
    uses: dict[Tensor, list[Tensor]] = {}
    for own in weights:
        for reader in match.readers(own):
            call = None if reader is None else made_by(reader, "dense")
            if reader is None or call is None or not _may_merge(reader, match):
                return []
            uses.setdefault(call.inputs[0], []).append(reader)
    for products in uses.values():
        calls = [*map(call_of, products)]
        if [call.inputs[1] for call in calls] != weights or any(call.attrs != calls[0].attrs for call in calls):
            return []
    return [*uses.values()]


class _Merger:
    """Builds, for a value from each product's epilogue, the tensor that has them all side by side."""

    def __init__(self, products: Sequence[Tensor]) -> None:
        self._products = list(products)
        self._widths = [product.shape[-1] for product in products]

    def merged(self, parts: Sequence[Tensor], depth: int = 0) -> Tensor | None:
        """None if the parts are not made in the same way."""
        first = parts[0]
        if list(parts) == self._products:
            return self._product()
        if all(part is first for part in parts) and first.shape[-1:] in ((), (1,)):
            return first
        if any(part.shape[:-1] != first.shape[:-1] or part.dtype is not first.dtype for part in parts):
            return None
        if all(map(is_constant, parts)):
            return self._joined(parts)
        if depth > 2 * _LONGEST_EPILOGUE:
            return None
        calls = [call_of(part) for part in parts if is_node(part) and call_of(part).elementwise]
        if len(calls) < len(parts) or not all(_is_same_step(call, calls[0]) for call in calls):
            return self._merged_with_neutral(parts, depth)
        inputs = []
        for column in zip(*map(_inputs_in_order, parts), strict=True):
            if (operand := self.merged(column, depth + 1)) is None:
                return None
            inputs.append(operand)
        result = calls[0].apply(inputs)
        call_of(result).label = joined_labels(calls)
        return result

    def _product(self) -> Tensor:
        calls = [*map(call_of, self._products)]
        result = calls[0].apply([calls[0].inputs[0], ops.concat([call.inputs[1] for call in calls], 0)])
        call_of(result).label = joined_labels(calls)
        return result

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        rows = zip(parts, self._widths, strict=True)
        return ops.concat([ops.broadcast_to(part, [width]) for part, width in rows], -1)

    def _merged_with_neutral(self, parts: Sequence[Tensor], depth: int) -> Tensor | None:
        """Where only some parts end in a scale or a bias, the others get one that changes nothing."""
        dtype = parts[0].dtype
        for op, neutral in _NEUTRAL.items():
            steps = [_last_step(part, op) for part in parts]
            if not dtype.is_float or not any(steps):
                continue
            inner = self.merged([step[0] if step else part for step, part in zip(steps, parts, strict=True)], depth + 1)
            given = [step[1] if step else neutral for step in steps]
            operands = [x if isinstance(x, Tensor) else constant(np.array(x).astype(dtype.numpy)) for x in given]
            if inner is None or any(x.ndim > 1 for x in operands):
                return None
            result: Tensor = getattr(ops, op)(inner, self._joined(operands))
            call_of(result).label = joined_labels(
                call_of(part) for step, part in zip(steps, parts, strict=True) if step
            )
            return result
        return None


def _is_same_step(call: Call, other: Call) -> bool:
    """Whether both calls work out one result in the same way from their operands."""
    is_same_operator = call.definition.operator is other.definition.operator and len(call.outputs) == 1
    return (
        is_same_operator
        and call.definition.slots == other.definition.slots
        and same_attributes(call.attrs, other.attrs)
    )


def _inputs_in_order(node: Tensor) -> list[Tensor]:
    """A commutative operator's constant comes last."""
    call = call_of(node)
    return sorted(call.inputs, key=is_constant) if call.definition.operator.is_commutative else list(call.inputs)


def _last_step(node: Tensor, op: str) -> tuple[Tensor, Operand] | None:
    """If `node` is this operator on a tensor and on a constant or a number: those two."""
    call = made_by(node, op)
    if call is None:
        return None
    first, second = operands_of(call)
    orders = [(first, second), (second, first)] if call.definition.operator.is_commutative else [(first, second)]
    for x, known in orders:
        is_known = is_constant(known) if isinstance(known, Tensor) else isinstance(known, int | float)
        if isinstance(x, Tensor) and x.shape == node.shape and is_known:
            return x, known
    return None
