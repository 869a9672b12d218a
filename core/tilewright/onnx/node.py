"""One ONNX node as its converter sees it, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar, overload

from tilewright.errors import Error
from tilewright.evaluate.origins import MOST_ELEMENTS, Origin, constant_value, origin_of
from tilewright.ir.index import volume
from tilewright.ir.tensor import Array, Tensor
from tilewright.onnx.functions import domain_of
from tilewright.onnx.protos import AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto
from tilewright.onnx.questions import decide_values
from tilewright.onnx.shared import Shared
from tilewright.onnx.values import Container, Value

T = TypeVar("T")
Converter = Callable[["Node"], Value | tuple[Value | None, ...]]
"""A converter gives its node's outputs, with None for an optional one that it does not compute."""

CONVERTERS: dict[str, Converter] = {}

_KINDS: dict[Any, tuple[int, str, Callable[[Any], Any]]] = {
    int: (AttributeProto.INT, "i", int),
    bool: (AttributeProto.INT, "i", bool),
    float: (AttributeProto.FLOAT, "f", float),
    str: (AttributeProto.STRING, "s", lambda text: text.decode(errors="replace")),
    list[int]: (AttributeProto.INTS, "ints", list),
    list[float]: (AttributeProto.FLOATS, "floats", list),
    list[str]: (AttributeProto.STRINGS, "strings", lambda texts: [text.decode(errors="replace") for text in texts]),
    TensorProto: (AttributeProto.TENSOR, "t", lambda proto: proto),
    SparseTensorProto: (AttributeProto.SPARSE_TENSOR, "sparse_tensor", lambda proto: proto),
    GraphProto: (AttributeProto.GRAPH, "g", lambda proto: proto),
}
"""The type of each kind of attribute, the field that holds its value, and what makes that a value of the kind."""


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    """Register the decorated function as the converter of these ONNX operators.

    An operator outside the default domain is named with its domain in front, as in "com.microsoft.Gelu".
    """

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


class NodeScope(Protocol):
    """What a converter may ask of the graph or function that its node is in. `scope.Scope` provides it."""

    shared: Shared
    opsets: Mapping[str, int]

    def find(self, name: str) -> Value | None:
        """The value with this name, here or in an outer scope."""

    def subgraph(self, graph: GraphProto, inputs: Sequence[Value]) -> list[Value]:
        """Convert a graph that is an attribute of the node, and return its outputs."""

    def admit(self, results: Sequence[Tensor], label: str) -> None:
        """Label the tensors that a converter has made, and check them against the importer's limits."""


class Node:
    """One ONNX node, as a converter reads it. `node[n]` is its n-th input.

    Reading an attribute takes it out of `unread`, and any that is left there at the end is an error. `inputs`,
    `operands`, `scope` and `label` are for the built-in converters alone.
    """

    def __init__(
        self,
        proto: NodeProto,
        operands: Sequence[Value | None],
        unread: dict[str, AttributeProto],
        scope: NodeScope,
        label: str,
    ) -> None:
        self.op_type = proto.op_type
        self.opset = scope.opsets.get(domain_of(proto), 0)
        self.output_name = proto.output[0]
        self.output_count = len(proto.output)
        self.has_more_outputs = any(proto.output[1:])
        self.operands = operands
        self.scope = scope
        self.label = label
        self._unread = unread
        self._outputs = proto.output

    def __getitem__(self, position: int) -> Tensor:
        if (tensor := self.optional(position)) is None:
            raise Error(f"its input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        """The input at this position, or None if the node omits it."""
        value = self.operands[position] if position < len(self.operands) else None
        if isinstance(value, Container):
            raise Error(f"its input {position} must be a tensor, not {value.kind}")
        return value

    @property
    def inputs(self) -> list[Tensor | None]:
        """Every input as a tensor, with None for one that is omitted."""
        return [*map(self.optional, range(len(self.operands)))]

    def operand(self, position: int) -> Value:
        """The input at this position, which may be a sequence or an optional."""
        value = self.operands[position] if position < len(self.operands) else None
        return self[position] if value is None else value

    def has_output(self, position: int) -> bool:
        """Whether the node gives a name to the output at this position."""
        return position < len(self._outputs) and bool(self._outputs[position])

    def all_inputs(self) -> list[Tensor]:
        """Every input. There must be at least one, and none may be omitted."""
        return [self[position] for position in range(max(len(self.operands), 1))]

    def is_constant(self, position: int) -> bool:
        """Whether the values of an input are known while compiling."""
        tensor = self[position]
        if not self.scope.shared.is_fixed.get(tensor, tensor.source is not None):
            return False
        return origin_of(tensor) is Origin.CONSTANTS

    def values(self, position: int) -> Array:
        """The values of a small input. Unless they are constant, the model is compiled for each that they take."""
        require_list(self[position], position)
        if self.is_constant(position):
            return constant_value(self[position])
        return decide_values(self.scope.shared, self[position], f"its input {position}")

    @overload
    def attribute(self, name: str, kind: type[T]) -> T: ...
    @overload
    def attribute(self, name: str, kind: type[T], default: None) -> T | None: ...
    @overload
    def attribute(self, name: str, kind: type[T], default: T) -> T: ...

    def attribute(self, name: str, kind: Any, default: Any = ...) -> Any:
        """Read an attribute, which must be of this kind. Each can be read once, and one with no default is required."""
        if name not in self._unread:
            if default is ...:
                raise Error(f"its attribute '{name}' is missing")
            return default
        attribute = self._unread.pop(name)
        (code, field, convert) = _KINDS[kind]
        if attribute.type != code:
            raise Error(f"its attribute '{name}' must be of type {AttributeProto.AttributeType.Name(code).lower()}")
        return convert(getattr(attribute, field))

    def choice(self, name: str, *options: T) -> T:
        """Read an attribute that must be one of the options. The first option is its default."""
        value = self.attribute(name, type(options[0]), options[0])
        if value not in options:
            raise Error(f"its {name} must be one of {', '.join(map(str, options))}, not '{value}'")
        return value

    def ignore(self, *names: str) -> None:
        """Mark attributes as read, because they cannot change the result."""
        for name in names:
            self._unread.pop(name, None)


def require_list(tensor: Tensor, position: int) -> None:
    """Refuse an input that is too large to be a list of sizes or axes."""
    if isinstance(count := volume(tensor.shape), int) and count > MOST_ELEMENTS:
        raise Error(f"its input {position} should be a short list, but has the shape {list(tensor.shape)}")
