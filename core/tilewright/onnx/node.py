"""One ONNX node as its converter sees it, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

from tilewright.errors import Error
from tilewright.evaluate import evaluate
from tilewright.evaluate.symbolic import DependsOnData, sizes_in
from tilewright.ir.index import Size
from tilewright.ir.tensor import Array, Tensor, stages
from tilewright.onnx.protos import AttributeProto, NodeProto, TensorProto
from tilewright.onnx.tensors import Weights

T = TypeVar("T")
Converter = Callable[["Node"], Tensor | tuple[Tensor, ...]]

CONVERTERS: dict[str, Converter] = {}

_KINDS = {
    int: (AttributeProto.INT, "i"),
    float: (AttributeProto.FLOAT, "f"),
    str: (AttributeProto.STRING, "s"),
    list[int]: (AttributeProto.INTS, "ints"),
    list[float]: (AttributeProto.FLOATS, "floats"),
    TensorProto: (AttributeProto.TENSOR, "t"),
}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


class Node:
    def __init__(self, proto: NodeProto, inputs: Sequence[Tensor | None], opset: int, weights: Weights) -> None:
        self.op_type, self.inputs, self.opset, self.weights = proto.op_type, inputs, opset, weights
        self.output_name, self.output_count = proto.output[0], len(proto.output)
        self.unread = {attribute.name: attribute for attribute in proto.attribute}
        """An attribute that no converter reads might have changed the result, so it is an error."""

    def __getitem__(self, position: int) -> Tensor:
        if (tensor := self.optional(position)) is None:
            raise Error(f"its input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def all_inputs(self) -> list[Tensor]:
        return [self[position] for position in range(max(len(self.inputs), 1))]

    def values(self, position: int) -> Array:
        """An input that must be known while compiling."""
        tensor = self[position]
        leaves = [source for stage in stages([tensor]) for source in stage.inputs]
        if any(leaf.source is None for leaf in (tensor, *leaves)) or any(stage.dims for stage in stages([tensor])):
            raise Error(f"its input {position} must be constant, but it depends on the model's inputs")
        return evaluate([tensor])[0]

    def sizes(self, name: str, position: int, since: int) -> list[Size] | None:
        """A list that was the attribute `name` until opset `since` made it an input. Shape arithmetic folds into it."""
        if self.opset < since:
            return self.attribute(name, list[int], None)  # type: ignore[return-value]
        if self.optional(position) is None:
            return None
        if not self[position].dtype.is_integer:
            raise Error(f"its input {position} must hold integers, not {self[position].dtype}")
        try:
            return sizes_in(self[position])
        except DependsOnData as reason:
            raise Error(f"its '{name}' must follow from constants and shapes, but {reason}") from None

    def integers(self, name: str, position: int, since: int) -> list[int] | None:
        """Like `sizes`, for a list that decides a rank or an axis."""
        values = self.sizes(name, position, since)
        if values is not None and not all(isinstance(value, int) for value in values):
            raise Error(f"its '{name}' must be constant, not {values}; fix the open sizes with shapes= (or --shape)")
        return values  # type: ignore[return-value]

    @overload
    def attribute(self, name: str, kind: type[T]) -> T: ...
    @overload
    def attribute(self, name: str, kind: type[T], default: None) -> T | None: ...
    @overload
    def attribute(self, name: str, kind: type[T], default: T) -> T: ...

    def attribute(self, name: str, kind: Any, default: Any = ...) -> Any:
        """Each attribute can be read once."""
        if name not in self.unread:
            if default is ...:
                raise Error(f"its attribute '{name}' is missing")
            return default
        attribute, (code, field) = self.unread.pop(name), _KINDS[kind]
        if attribute.type != code or attribute.ref_attr_name:
            raise Error(f"its attribute '{name}' must be of type {AttributeProto.AttributeType.Name(code).lower()}")
        value = getattr(attribute, field)
        return value.decode(errors="replace") if kind is str else list(value) if field in ("ints", "floats") else value

    def ignore(self, *names: str) -> None:
        """These attributes cannot change the result."""
        for name in names:
            self.unread.pop(name, None)
