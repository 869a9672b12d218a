"""Walks an ONNX model's nodes, and has each converted to operators."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from tilewright.errors import Error
from tilewright.graph.graph import Graph
from tilewright.ir.index import Size, dim
from tilewright.ir.tensor import Tensor, as_shape, placeholder
from tilewright.onnx.node import CONVERTERS, Node
from tilewright.onnx.protos import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto
from tilewright.onnx.tensors import Weights, dtype_of
from tilewright.onnx.wire import Source, without_weights

OLDEST_OPSET, NEWEST_OPSET = 7, 29
_LFS_POINTER = b"version https://git-lfs"
_STANDARD_DOMAINS = ("", "ai.onnx")


def import_model(
    source: Source, origin: str, folder: Path | None, shapes: Mapping[str, Sequence[Size]]
) -> tuple[Graph, set[str]]:
    """The graph, and the external files that it reads. `origin` is what errors call the model.

    The graph's constants read from `source` whenever their values are needed.
    """
    try:
        model, spans = _parse(source)
        weights = Weights(source, origin, folder)
        stored = {proto.name: (proto, span) for proto, span in zip(model.graph.initializer, spans, strict=True)}
        return _convert(model.graph, stored, _opset(model), weights, shapes), weights.files
    except Error as problem:
        raise Error(f"{origin}: {str(problem).removeprefix(f'{origin}: ')}") from None


def _parse(source: Source) -> tuple[ModelProto, list[range | None]]:
    if not source.size:
        raise Error("it is empty; expected an ONNX model")
    if source.read(0, len(_LFS_POINTER)) == _LFS_POINTER:
        raise Error("it is a Git LFS pointer, not an ONNX model; fetch the model with 'git lfs pull'")
    try:
        data, spans = without_weights(source)
        model: ModelProto = ModelProto.FromString(data)
    except (ValueError, DecodeError):
        raise Error("it is not an ONNX model, or it is truncated or damaged; export or download it again") from None
    if any(isinstance(info.name, bytes) for info in (*model.graph.input, *model.graph.output)):
        raise Error("it is damaged: the name of an input or an output is not valid text")
    if not model.graph.output:
        raise Error("it is not an ONNX model, or it is truncated: it has no graph with outputs")
    return model, spans


def _opset(model: ModelProto) -> int:
    missing: dict[str, list[str]] = {}
    for position, node in enumerate(model.graph.node):
        if node.domain not in _STANDARD_DOMAINS or node.op_type not in CONVERTERS:
            op = node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
            missing.setdefault(op, []).append(_name(node, position))
    if missing:
        uses = (f"{op} ({at[0]}{f' and {len(at) - 1} more' if at[1:] else ''})" for op, at in missing.items())
        raise Error(
            f"unsupported operators: {', '.join(sorted(uses))}. The supported ones are {', '.join(sorted(CONVERTERS))}"
        )
    versions = [entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS]
    if not versions:
        raise Error("it names no ONNX opset, so it may be truncated; export or download it again")
    if not OLDEST_OPSET <= versions[0] <= NEWEST_OPSET:
        raise Error(f"it uses opset {versions[0]}, and opsets {OLDEST_OPSET} to {NEWEST_OPSET} are supported")
    return int(versions[0])


def _name(node: NodeProto, position: int) -> str:
    return f"node '{node.name}'" if node.name else f"node {position}"


def _convert(
    graph: GraphProto,
    stored: Mapping[str, tuple[TensorProto, range | None]],
    opset: int,
    weights: Weights,
    shapes: Mapping[str, Sequence[Size]],
) -> Graph:
    inputs = _inputs([info for info in graph.input if info.name not in stored], shapes)
    tensors = dict(inputs)
    withheld: dict[str, str] = {}

    def find(name: str) -> Tensor:
        if name not in tensors and name in stored:
            tensors[name] = weights.constant(stored[name][0], name, stored[name][1])
        if name not in tensors:
            raise Error(withheld.get(name) or f"'{name}' is not an input, a weight or the result of an earlier node")
        return tensors[name]

    for position, proto in enumerate(graph.node):
        label = f"{_name(proto, position)} ({proto.op_type})"
        try:
            if not proto.output or any(name in tensors or name in stored for name in proto.output if name):
                raise Error("its output needs a name that nothing else has")
            node = Node(proto, [find(name) if name else None for name in proto.input], opset, weights)
            results = made if isinstance(made := CONVERTERS[proto.op_type](node), tuple) else (made,)
            tensors.update(zip(proto.output, results, strict=False))
            if node.unread:
                raise Error(f"its attribute '{next(iter(node.unread))}' is not supported")
        except Error as problem:
            raise Error(f"{label}: {problem}") from None
        withheld |= dict.fromkeys(proto.output[1:], f"only the first output of {label} is supported")
        for result in results:
            _label(result, label)
    return Graph(inputs, {info.name: find(info.name) for info in graph.output})


def _label(result: Tensor, label: str) -> None:
    pending = [result]
    while pending:
        if (call := pending.pop().call) is not None and not call.label:
            call.label = label
            pending += call.inputs


def _inputs(infos: Sequence[ValueInfoProto], shapes: Mapping[str, Sequence[Size]]) -> dict[str, Tensor]:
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
            raise Error(f"input '{info.name}' has no shape; give it one with shapes= (or --shape)")
        dtype = dtype_of(info.type.tensor_type.elem_type, f"input '{info.name}'")
        inputs[info.name] = placeholder([fixed.get(size, size) for size in known], dtype, info.name)
    return inputs


def _declared_shape(info: ValueInfoProto) -> list[Size] | None:
    if not info.type.tensor_type.HasField("shape"):
        return None
    return [
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else dim(f"{info.name}.{axis}" if size.dim_param in ("", "?", "-1", "None") else size.dim_param)
        for axis, size in enumerate(info.type.tensor_type.shape.dim)
    ]
