"""A few calls, cut loose from their tensors, so that an operator can hold them as an attribute."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.ir.compute import compute
from tilewright.ir.expr import Expr
from tilewright.ir.tensor import Definition, Shape, Tensor, postorder

Literal = tuple[Expr, Shape]
"""A tensor of this shape that holds one number throughout."""


@dataclass(frozen=True)
class Operation:
    """One call of a subgraph. Two are equal if they would compute the same, so like layers can share a kernel."""

    definition: Definition
    operands: tuple[int | Literal, ...]
    """An integer counts through the subgraph's inputs, and then through the results of its operations."""

    @property
    def op(self) -> str:
        return self.definition.operator.name

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self.definition.attrs

    @property
    def result(self) -> Tensor:
        """A tensor with the shape and the dtype of its result."""
        return self.definition.outputs[0]

    def inputs(self, values: Sequence[Tensor]) -> list[Tensor]:
        """Its operands, given the subgraph's inputs and the results so far."""
        return [values[x] if isinstance(x, int) else _filled(*x) for x in self.operands]

    def apply(self, values: Sequence[Tensor]) -> Tensor:
        return self.definition.applied(self.inputs(values))[0]

    def __repr__(self) -> str:
        return self.op


def _filled(number: Expr, shape: Shape) -> Tensor:
    return compute(shape, lambda *_: number, name="literal")


def record(result: Tensor, inputs: Sequence[Tensor], literals: Mapping[Tensor, Literal] = {}) -> list[Operation]:
    """The calls that lead from `inputs` and `literals` to `result`, in order. Each must have a single result."""
    operands: dict[Tensor, int | Literal] = dict(literals)
    for position, x in enumerate(inputs):
        operands.setdefault(x, position)
    operations: list[Operation] = []
    for node in postorder([result], lambda x: () if x in operands or x.call is None else x.call.inputs):
        if node not in operands:
            assert node.call is not None, f"{node} is neither an input nor made from them"
            operations.append(Operation(node.call.definition, tuple(operands[x] for x in node.call.inputs)))
            operands[node] = len(inputs) + len(operations) - 1
    return operations


def replay(operations: Sequence[Operation], inputs: Sequence[Tensor]) -> Tensor:
    """The result of recorded calls on other inputs."""
    values = list(inputs)
    for operation in operations:
        values.append(operation.apply(values))
    return values[-1]
