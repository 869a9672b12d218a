"""Convolutions in a row, with what is done to each element between them, as one operator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.ir.compute import compute
from tilewright.ir.expr import Expr
from tilewright.ir.tensor import Shape, Tensor, placeholder
from tilewright.ops.definition import operator


@dataclass(frozen=True)
class Step:
    """A call with no tensors. An operand is a place among the chain's inputs and then its results, or one number."""

    text: str
    function: Callable[..., Tensor]
    operands: tuple[int | tuple[Expr, Shape], ...]
    op: str = field(compare=False)
    attrs: Mapping[str, Any] = field(compare=False)
    result: Tensor = field(compare=False)
    """A placeholder like it."""

    @staticmethod
    def of(node: Tensor, operands: Sequence[int | tuple[Expr, Shape]]) -> "Step":
        call, result = node.call, placeholder(node.shape, node.dtype)
        assert call is not None
        attrs = ", ".join(f"{key}={value!r}" for key, value in call.attrs.items())
        return Step(f"{call.op}({attrs})", call.function, tuple(operands), call.op, call.attrs, result)

    def inputs(self, values: Sequence[Tensor]) -> list[Tensor]:
        return [values[x] if isinstance(x, int) else _filled(*x) for x in self.operands]

    def apply(self, values: Sequence[Tensor]) -> Tensor:
        return self.function(*self.inputs(values), **self.attrs)

    def __repr__(self) -> str:
        return self.op


def _filled(number: Expr, shape: Shape) -> Tensor:
    return compute(shape, lambda *_: number, name="literal")


@operator()
def conv_chain(inputs: Sequence[Tensor], steps: Sequence[Step]) -> Tensor:
    """The first and the last step are convolutions with channels last. Every input but the first is a constant."""
    values = list(inputs)
    for step in steps:
        values.append(step.apply(values))
    return compute(values[-1].shape, lambda *at: values[-1][at], name="conv_chain", in_bounds=True)
