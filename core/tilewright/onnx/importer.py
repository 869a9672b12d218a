"""From the bytes of an ONNX model to a graph."""

import contextlib
from collections.abc import Callable, Mapping

from google.protobuf.message import DecodeError

from tilewright.dispatch.front_end import ReadOptions, Source
from tilewright.errors import Error
from tilewright.graph.divide import Divided, divide
from tilewright.graph.graph import Graph, infos_of
from tilewright.ir.index import dim
from tilewright.ir.tensor import Tensor
from tilewright.onnx.declarations import declared, placeholders
from tilewright.onnx.foreign import identify
from tilewright.onnx.functions import domain_of, opsets_in
from tilewright.onnx.interface import input_values, output_tensors, tensor_infos
from tilewright.onnx.protos import ModelProto
from tilewright.onnx.scope import Scope
from tilewright.onnx.shared import Shared
from tilewright.onnx.survey import survey
from tilewright.onnx.tensors import StoredTensors, external_locations
from tilewright.onnx.unread import unread_inputs
from tilewright.onnx.wire import without_weights
from tilewright.runtime.plan import Provisos, Signature, has_shared_names
from tilewright.runtime.undecided import ANY_RANK, Undecided

_FIRST_IR_WITH_DEFAULTS = 4
"""Older files had to list every initializer as an input, so there that does not mean that it can be fed."""


def import_model(
    source: Source,
    origin: str,
    external: Callable[[set[str]], Mapping[str, Source | str]] | None,
    options: ReadOptions,
) -> tuple[Graph | Divided, set[str]]:
    """Convert a model. Return its graph, and the locations of all the external files that it names.

    `origin` is what errors call the model. `external` opens the external files, or says for each why it cannot. The
    graph's constants read from those files and from `source` whenever their values are needed.
    """
    try:
        model, spans = _parse(source, origin)
        locations = external_locations(model)
        weights = StoredTensors(source, origin, {} if external is None else external(locations))
        return _convert(model, spans, weights, options), locations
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
    model: ModelProto, spans: list[range | None], weights: StoredTensors, options: ReadOptions
) -> Graph | Divided:
    graph = model.graph
    functions = {(domain_of(each), each.name, each.overload): each for each in model.functions}
    survey(graph, functions)
    stored = {proto.name: (proto, span) for proto, span in zip(graph.initializer, spans, strict=True)}
    may_be_fed = model.ir_version >= _FIRST_IR_WITH_DEFAULTS
    with_defaults = [info for info in graph.input if info.name in stored and may_be_fed]
    fed = [info for info in with_defaults if info.name in options.shapes]
    optional = tuple(declared(info) for info in with_defaults if info.name not in options.shapes)
    initialized = stored.keys() | {sparse.values.name for sparse in graph.sparse_initializer}
    taken = [*(info for info in graph.input if info.name not in initialized), *fed]
    infos = tensor_infos(taken, are_inputs=True)

    def converted(inputs: dict[str, Tensor]) -> Graph | Divided:
        if rankless := [name for name, x in inputs.items() if x.shape == ANY_RANK]:
            raise Undecided(f"input '{rankless[0]}' has no shape; give it one with shapes= (or --shape)")
        shared = Shared(weights, functions, inputs, options)
        scope = Scope(shared, opsets_in(model.opset_import), input_values(taken, inputs), stored)
        scope.convert(graph)
        outputs = {name: x for info in graph.output for name, x in output_tensors(info, scope.output(info.name))}
        inputs = inputs | shared.draws.inputs
        result = divide(inputs, outputs) if shared.controls else Graph(inputs, outputs)
        if not options.has_variants:
            return result
        return result.with_provisos(Provisos(optional, tuple(shared.assumed), unread_inputs(graph, [*inputs])))

    inputs = placeholders(infos, options.shapes)
    try:
        return converted(inputs)
    except Error as problem:
        need = problem if isinstance(problem, Undecided) else None
        if need is None and options.has_variants and options.run is None and has_shared_names(infos_of(inputs)):
            # The model may be wrong only because axes of different sizes have one name.
            apart = {
                name: [size if isinstance(size, int) else dim(f"{name}.{axis}") for axis, size in enumerate(x.shape)]
                for name, x in inputs.items()
            }
            with contextlib.suppress(Error):
                with contextlib.suppress(Undecided):
                    converted(placeholders(infos, apart))
                need = Undecided(str(problem))
        if need is None:
            raise
        declared_outputs = tuple(map(declared, tensor_infos(graph.output, are_inputs=False)))
        need.declared = Signature(infos_of(inputs), declared_outputs, provisos=Provisos(optional))
        raise need from None
