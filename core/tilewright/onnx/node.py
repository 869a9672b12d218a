"""One ONNX node as its converter sees it, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from tilewright import ops
from tilewright.errors import Error
from tilewright.evaluate import evaluate
from tilewright.evaluate.symbolic import MOST_ELEMENTS, DependsOnData, sizes_in
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, as_index, volume
from tilewright.ir.tensor import Array, Tensor, size_from, stages
from tilewright.onnx.protos import AttributeProto, GraphProto, NodeProto, TensorProto
from tilewright.ops.elementwise import converted
from tilewright.runtime.undecided import MOST_VALUES, Undecided

if TYPE_CHECKING:
    from tilewright.onnx.scope import Scope

T = TypeVar("T")
Converter = Callable[["Node"], Tensor | tuple[Tensor, ...]]

CONVERTERS: dict[str, Converter] = {}

_KINDS = {
    int: (AttributeProto.INT, "i"),
    float: (AttributeProto.FLOAT, "f"),
    str: (AttributeProto.STRING, "s"),
    list[int]: (AttributeProto.INTS, "ints"),
    list[float]: (AttributeProto.FLOATS, "floats"),
    list[str]: (AttributeProto.STRINGS, "strings"),
    TensorProto: (AttributeProto.TENSOR, "t"),
    GraphProto: (AttributeProto.GRAPH, "g"),
}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


def name_of(node: NodeProto, position: int) -> str:
    return f"node '{node.name}'" if node.name else f"node {position}"


class Node:
    def __init__(
        self,
        proto: NodeProto,
        inputs: Sequence[Tensor | None],
        attributes: Mapping[str, AttributeProto],
        scope: Scope,
        label: str,
    ) -> None:
        self.op_type, self.inputs, self.scope, self.label = proto.op_type, inputs, scope, label
        self.opset, self.weights = scope.opsets.get("", 0), scope.shared.weights
        self.output_name, self.output_count = proto.output[0], len(proto.output)
        self.has_more_outputs = any(proto.output[1:])
        self.unread = dict(attributes)
        """An attribute that no converter reads might have changed the result, so it is an error."""

    def __getitem__(self, position: int) -> Tensor:
        if (tensor := self.optional(position)) is None:
            raise Error(f"its input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def all_inputs(self) -> list[Tensor]:
        return [self[position] for position in range(max(len(self.inputs), 1))]

    def is_constant(self, position: int) -> bool:
        tensor = self[position]
        if not self.scope.shared.is_fixed.get(tensor, tensor.source is not None):
            return False
        return not any(stage.dims for stage in stages([tensor]))

    def values(self, position: int) -> Array:
        """A small input that must be known while compiling."""
        if not self.is_constant(position):
            self._specialise(position)
            raise Error(
                f"its input {position} must be constant, but it depends on data, or on sizes that shapes= would fix"
            )
        self._require_list(position)
        return evaluate([self[position]])[0]

    def _require_list(self, position: int) -> None:
        if isinstance(count := volume(self[position].shape), int) and count > MOST_ELEMENTS:
            raise Error(f"its input {position} should be a short list, but has the shape {list(self[position].shape)}")

    def _specialise(self, position: int) -> None:
        """Ask for the values of the model's inputs that this input follows from, if they are all small."""
        tensor = self[position]
        leaves = {x for x in (tensor, *(x for stage in stages([tensor]) for x in stage.inputs)) if x.source is None}
        names = [name for name, x in self.scope.shared.inputs.items() if x in leaves and _is_small(x)]
        if names and len(names) == len(leaves):
            raise Undecided(
                f"the values of input '{names[0]}' decide a rank, axes or a shape here, so only tw.compile can take "
                f"the model, at its first run; make that input a constant of the model",
                names,
            )

    def sizes(self, name: str, position: int, since: int, *, of_floats: bool = False) -> list[Size] | None:
        """A list that was the attribute `name` until opset `since` made it an input. Shape arithmetic folds into it."""
        if self.opset < since:
            return self.attribute(name, list[int], None)  # type: ignore[return-value]
        if self.optional(position) is None:
            return None
        if not self[position].dtype.is_integer and not of_floats:
            raise Error(f"its input {position} must hold integers, not {self[position].dtype}")
        self._require_list(position)
        tensor = converted(self[position], DType.INT64) if of_floats else self[position]
        try:
            return sizes_in(tensor)
        except DependsOnData:
            self._specialise(position)
        return list(self._counted(tensor, name))

    def _counted(self, tensor: Tensor, name: str) -> list[Size]:
        """Sizes that each run reads from a tensor, but for those parts of it that fold."""
        known, count = self.scope.shared.counted, volume(tensor.shape)
        if not isinstance(count, int):
            raise Error(f"the length of its '{name}' must be constant, not {count}; fix it with shapes= (or --shape)")
        if tensor not in known:
            try:
                known[tensor] = sizes_in(tensor)
            except DependsOnData:
                call = tensor.call
                if call is not None and call.op == "concat" and tensor.ndim == 1:
                    known[tensor] = [size for part in call.inputs for size in self._counted(part, name)]
                else:
                    flat = ops.reshape(converted(tensor, DType.INT64), [count])
                    message = f"a value of '{name}' for '{self.output_name}' comes from data, so it cannot be negative"
                    parts = (ops.reshape(ops.slice(flat, [n], [n + 1]), []) for n in range(count))
                    known[tensor] = [size_from(part, message) for part in parts]
        return known[tensor]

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
        if attribute.type != code:
            raise Error(f"its attribute '{name}' must be of type {AttributeProto.AttributeType.Name(code).lower()}")
        value = getattr(attribute, field)
        if field == "strings":
            return [each.decode(errors="replace") for each in value]
        return value.decode(errors="replace") if kind is str else list(value) if field in ("ints", "floats") else value

    def choice(self, name: str, *options: T) -> T:
        """An attribute that must be one of these, and is the first by default."""
        value = self.attribute(name, type(options[0]), options[0])
        if value not in options:
            raise Error(f"its {name} must be one of {', '.join(map(str, options))}, not '{value}'")
        return value

    def ignore(self, *names: str) -> None:
        """These attributes cannot change the result."""
        for name in names:
            self.unread.pop(name, None)


def _is_small(x: Tensor) -> bool:
    """A vector of open length may be."""
    count = as_index(volume(x.shape))
    return count.hi <= MOST_VALUES or (x.ndim == 1 and bool(count.terms))
