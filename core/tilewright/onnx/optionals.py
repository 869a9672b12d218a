"""Optional values and their converters. One that is known to be present is held as its content itself."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.errors import Error
from tilewright.ir.tensor import Tensor, constant
from tilewright.onnx.node import Node, converts
from tilewright.onnx.tensor_sequence import TensorSequence
from tilewright.onnx.values import Container, Value, tensors_in
from tilewright.ops.ragged import only_if, size_if


@dataclass(frozen=True, eq=False)
class OptionalValue(Container):
    """A tensor or a sequence that may be absent."""

    is_present: Tensor
    content: Value | None
    """It is None if the value is always absent. In a run in which the value is absent, it holds nothing of meaning."""
    kind = "an optional"

    @property
    def tensors(self) -> Sequence[Tensor]:
        return tensors_in([self.is_present, self.content])


def presence_of(value: Value | None) -> Tensor:
    """Whether a value is present, as a 0-d tensor."""
    return value.is_present if isinstance(value, OptionalValue) else constant(value is not None)


def content_of(value: Value, what: str) -> Value:
    """The content of a value that may be optional. A run that needs it fails if it is absent."""
    if not isinstance(value, OptionalValue):
        return value
    message = f"{what} has no value"
    content = value.content
    if isinstance(content, Tensor):
        return only_if(value.is_present, content, message)
    if not isinstance(content, TensorSequence):
        raise Error(message)
    if content.elements is not None:
        return TensorSequence.of(content.dtype, (only_if(value.is_present, x, message) for x in content.elements))
    return TensorSequence(
        content.dtype, (content.whole.between(0, size_if(value.is_present, content.length, message)),)
    )


@converts("Optional")
def _optional(node: Node) -> Value:
    node.ignore("type")  # An absent value takes its type from the values that it meets in a branch or a loop.
    return next(filter(None, node.operands), OptionalValue(constant(False), None))


@converts("OptionalHasElement")
def _has_element(node: Node) -> Tensor:
    return presence_of(next(iter(node.operands), None))


@converts("OptionalGetElement")
def _get_element(node: Node) -> Value:
    return content_of(node.operand(0), f"the optional input of {node.label}")
