"""Turns a model's sequences and optionals, among its inputs and outputs, into tensors. See `runtime/containers.py`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from tilewright import ops
from tilewright.ir.tensor import Tensor
from tilewright.onnx.classical import ClassScores
from tilewright.onnx.optionals import OptionalValue, presence_of
from tilewright.onnx.protos import TensorProto, TypeProto, ValueInfoProto
from tilewright.onnx.segments import Ragged, as_ragged, common_shape
from tilewright.onnx.tensor_sequence import TensorSequence
from tilewright.onnx.values import Value
from tilewright.ops.ragged import SIZES
from tilewright.runtime.containers import Part


def tensor_infos(infos: Iterable[ValueInfoProto], *, are_inputs: bool) -> list[ValueInfoProto]:
    """Declare the tensors that stand for these inputs or outputs."""
    return [part for info in infos for part in _parts(info.name, info.type, are_inputs)]


def _parts(name: str, kind: TypeProto, is_input: bool) -> list[ValueInfoProto]:
    if kind.HasField("optional_type"):
        content = _parts(name, kind.optional_type.elem_type, is_input)
        return [_info(Part.PRESENT.of(name), TensorProto.BOOL, []), *content]
    element = kind.sequence_type.elem_type
    if element.HasField("map_type") and not is_input:
        labels = _info(Part.LABELS.of(name), TensorProto.INT64, [None])
        return [labels, _info(Part.SCORES.of(name), TensorProto.FLOAT, [None, None])]
    if not element.HasField("tensor_type"):
        return [ValueInfoProto(name=name, type=kind)]
    # ONNX Runtime checks no element's shape, so files are careless: many write no axes where they mean any.
    rank = len(element.tensor_type.shape.dim)
    values = _info(Part.VALUES.of(name), element.tensor_type.elem_type, [None])
    table = _info(Part.TABLE.of(name), TensorProto.INT64, [None, SIZES + rank if rank else None])
    if is_input and not rank:
        return [values, table, _info(Part.RANK.of(name), TensorProto.BOOL, None)]
    return [values, table]


def _info(name: str, code: int, shape: Sequence[int | None] | None) -> ValueInfoProto:
    info = ValueInfoProto(name=name)
    info.type.tensor_type.elem_type = code
    if shape is not None:
        info.type.tensor_type.shape.SetInParent()
    for size in shape or ():
        info.type.tensor_type.shape.dim.add(dim_value=size)
    return info


def input_values(infos: Iterable[ValueInfoProto], tensors: Mapping[str, Tensor]) -> dict[str, Value | None]:
    """The value of each input, made from the placeholders for its `tensor_infos`."""
    return {info.name: _input_value(info.name, info.type, tensors) for info in infos}


def _input_value(name: str, kind: TypeProto, tensors: Mapping[str, Tensor]) -> Value:
    if kind.HasField("optional_type"):
        return OptionalValue(tensors[Part.PRESENT.of(name)], _input_value(name, kind.optional_type.elem_type, tensors))
    if not kind.HasField("sequence_type"):
        return tensors[name]
    values = tensors[Part.VALUES.of(name)]
    table = tensors[Part.TABLE.of(name)]
    rank = len(kind.sequence_type.elem_type.tensor_type.shape.dim) or tensors[Part.RANK.of(name)].ndim
    table = ops.reshape(table, [table.shape[0], SIZES + rank])
    return TensorSequence(values.dtype, (Ragged(values, table, (None,) * rank),))


def output_tensors(info: ValueInfoProto, value: Value) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that stand for an output, with their names."""
    name = info.name
    if isinstance(value, OptionalValue) or info.type.HasField("optional_type"):
        yield Part.PRESENT.of(name), presence_of(value)
    content = value.content if isinstance(value, OptionalValue) else value
    if isinstance(content, TensorSequence):
        whole = as_ragged(content.segments, common_shape(content.segments), content.dtype)
        yield Part.VALUES.of(name), whole.values
        yield Part.TABLE.of(name), whole.table
    elif isinstance(content, ClassScores):
        yield Part.LABELS.of(name), content.labels
        yield Part.SCORES.of(name), content.scores
    elif isinstance(content, Tensor):
        yield name, content
