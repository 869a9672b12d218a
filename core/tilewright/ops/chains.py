"""Convolutions in a row, with what is done to each element between them, as one operator."""

from collections.abc import Sequence

from tilewright.ir.tensor import Tensor
from tilewright.ops.composite import Operation, replay
from tilewright.ops.definition import operator


@operator(composite=True)
def conv_chain(inputs: Sequence[Tensor], steps: Sequence[Operation]) -> Tensor:
    """The first and the last step are convolutions with channels last. Every input but the first is a constant."""
    return replay(steps, inputs)
