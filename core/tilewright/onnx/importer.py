"""From the bytes of an ONNX model to a graph."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from tilewright.dispatch.front_end import Source
from tilewright.errors import Error
from tilewright.graph.divide import Divided, divide
from tilewright.graph.graph import Graph, infos_of
from tilewright.ir.index import Size, dim
from tilewright.ir.tensor import Tensor, as_shape, constant, placeholder
from tilewright.onnx.foreign import identify
from tilewright.onnx.functions import domain_of, opsets_in
from tilewright.onnx.limits import MOST_AXES
from tilewright.onnx.protos import ModelProto, ValueInfoProto
from tilewright.onnx.scope import Scope
from tilewright.onnx.shared import Shared
from tilewright.onnx.survey import survey
from tilewright.onnx.tensors import StoredTensors, dtype_of, external_locations
from tilewright.onnx.wire import without_weights
from tilewright.runtime.options import Values
from tilewright.runtime.plan import Signature, TensorInfo
from tilewright.runtime.undecided import Undecided

_ANY_RANK = (dim("..."),)


def import_model(
    source: Source,
    origin: str,
    external: Callable[[set[str]], Mapping[str, Source | str]] | None,
    shapes: Mapping[str, Sequence[Size]],
    values: Values = (),
) -> tuple[Graph | Divided, set[str]]:
    """Convert a model. Return its graph, and the locations of all the external files that it names.

    `origin` is what errors call the model. `external` opens the external files, or says for each why it cannot. The
    graph's constants read from those files and from `source` whenever their values are needed. An input that is listed
    in `values` is compiled as a constant with those values.
    """
    try:
        model, spans = _parse(source, origin)
        locations = external_locations(model)
        weights = StoredTensors(source, origin, {} if external is None else external(locations))
        return _convert(model, spans, weights, shapes, values), locations
    except Error as problem:
        problem.args = (f"{origin}: {str(problem).removeprefix(f'{origin}: ')}",)
        raise problem from None


def _parse(source: Source, origin: str) -> tuple[ModelProto, list[range | None]]:
    """The model without its weights' data, and where in the file the data of each initializer lies."""
    if not source.size:
        raise Error("it is empty; expected an ONNX model")
    try:
        data, spans = without_weights(source)
        model: ModelProto = ModelProto.FromString(data)
    except (ValueError, DecodeError):
        damaged = "it is not an ONNX model, or it is truncated or damaged; export or download it again"
        raise Error(identify(source, origin) or damaged) from None
    if any(isinstance(info.name, bytes) for info in (*model.graph.input, *model.graph.output)):
        raise Error("it is damaged: the name of an input or an output is not valid text")
    if not model.graph.output:
        raise Error(
            identify(source, origin) or "it is not an ONNX model, or it is truncated: it has no graph with outputs"
        )
    if not model.opset_import:
        raise Error("it names no ONNX opset, so it may be truncated; export or download it again")
    return model, spans


def _convert(
    model: ModelProto,
    spans: list[range | None],
    weights: StoredTensors,
    shapes: Mapping[str, Sequence[Size]],
    values: Values,
) -> Graph | Divided:
    graph = model.graph
    functions = {(domain_of(each), each.name, each.overload): each for each in model.functions}
    survey(graph, functions)
    stored = {proto.name: (proto, span) for proto, span in zip(graph.initializer, spans, strict=True)}
    inputs = _inputs([info for info in graph.input if info.name not in stored], shapes)
    scope = Scope(Shared(weights, functions, inputs), opsets_in(model.opset_import), dict(inputs), stored)
    for name, shape, data in values:
        scope.tensors[name] = constant(np.frombuffer(data, inputs[name].dtype.numpy).reshape(shape), name=name)
    try:
        if rankless := [name for name, x in inputs.items() if x.shape == _ANY_RANK and name not in shapes]:
            raise Undecided(f"input '{rankless[0]}' has no shape; give it one with shapes= (or --shape)", (), rankless)
        scope.convert(graph)
    except Undecided as need:
        need.declared = Signature(infos_of(inputs), tuple(map(_declared, graph.output)))
        raise
    outputs = {info.name: scope.output(info.name) for info in graph.output}
    inputs = inputs | scope.shared.draws.inputs
    return divide(inputs, outputs) if scope.shared.controls else Graph(inputs, outputs)


def _declared(info: ValueInfoProto) -> TensorInfo:
    """An output's dtype and shape as the file declares them."""
    dtype: Any = None
    with contextlib.suppress(Error):
        dtype = dtype_of(info.type.tensor_type.elem_type, info.name)
    shape = _declared_shape(info)
    return TensorInfo(info.name, dtype, _ANY_RANK if shape is None else tuple(shape))


def _inputs(infos: Sequence[ValueInfoProto], shapes: Mapping[str, Sequence[Size]]) -> dict[str, Tensor]:
    """A placeholder for each input, with the sizes that the caller has fixed through `shapes`."""
    declared = {info.name: _declared_shape(info) for info in infos}
    fixed: dict[Size, Size] = {}
    for name, sizes in shapes.items():
        if name not in declared:
            raise Error(f"shapes: the model has no input '{name}'; its inputs are {', '.join(declared)}")
        shape = as_shape(sizes, f"input '{name}'")
        if (known := declared[name]) is None:
            declared[name] = list(shape)
        elif len(known) != len(shape) or any(
            (old if isinstance(old, int) else fixed.setdefault(old, new)) != new
            for old, new in zip(known, shape, strict=True)
        ):
            known = [fixed.get(size, size) for size in known]
            raise Error(f"shapes: input '{name}' has the shape {known}, which {list(shape)} does not fit")
    inputs = {}
    for info in infos:
        if not info.type.HasField("tensor_type"):
            raise Error(f"input '{info.name}' is not a tensor")
        if (known := declared[info.name]) is None:
            known = list(_ANY_RANK)
        if len(known) > MOST_AXES:
            raise Error(f"input '{info.name}' has {len(known)} axes, and the most is {MOST_AXES}")
        dtype = dtype_of(info.type.tensor_type.elem_type, f"input '{info.name}'")
        inputs[info.name] = placeholder([fixed.get(size, size) for size in known], dtype, info.name)
    return inputs


def _declared_shape(info: ValueInfoProto) -> list[Size] | None:
    """The shape that the file gives, or None if it gives no rank. An open axis without a name gets its own."""
    if not info.type.tensor_type.HasField("shape"):
        return None
    return [
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else dim(f"{info.name}.{axis}" if size.dim_param in ("", "?", "-1", "None") else str(size.dim_param))
        for axis, size in enumerate(info.type.tensor_type.shape.dim)
    ]
