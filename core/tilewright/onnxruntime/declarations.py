"""What an ONNX file says about itself: its inputs, its outputs and its metadata.

A cached start must not import the onnx package, so the few fields that are needed are read from the file's bytes.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.ir.index import Size
from tilewright.onnxruntime import element_types
from tilewright.onnxruntime.messages import Graph, Message, Model, Tensor, Type, ValueInfo
from tilewright.runtime.plan import TensorInfo

Axis = int | str | None
"""A size, the name of an open one, or None for an open one that has no name."""
_NO_VERSION = 2**63 - 1
_FIRST_IR_WITH_OVERRIDES = 4
"""Before this version every initializer had to be listed as an input, and that did not make it overridable."""


class NodeArg(NamedTuple):
    name: str
    type: str
    shape: list[Axis]


@dataclass
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = _NO_VERSION
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class Declared(NamedTuple):
    """An input or an output, as the file has it."""

    name: str
    type: str
    """As ONNX Runtime names it, or empty if the file does not say."""
    shape: tuple[Axis, ...] | None = None
    denotations: tuple[str, ...] = ()
    """What each axis is for, as in "DATA_BATCH"."""


@dataclass(frozen=True)
class Declarations:
    inputs: Sequence[Declared] = ()
    """Those that have no initializer, and so must be fed."""
    outputs: Sequence[Declared] = ()
    overridable_initializers: Sequence[Declared] = ()
    metadata: ModelMetadata = field(default_factory=ModelMetadata)


def read_declarations(model: Message) -> Declarations:
    """It raises `ValueError` if the file is not an ONNX model."""
    graph = model.child(Model.GRAPH)
    initializers = {tensor.text(Tensor.NAME) for tensor in graph.children(Graph.INITIALIZER)}
    inputs = [*map(_declared, graph.children(Graph.INPUT))]
    outputs = [*map(_declared, graph.children(Graph.OUTPUT))]
    if not outputs:
        raise ValueError("no graph with outputs")
    can_override = (model.integer(Model.IR_VERSION) or 0) >= _FIRST_IR_WITH_OVERRIDES
    version = model.integer(Model.MODEL_VERSION)
    metadata = ModelMetadata(
        producer_name=model.text(Model.PRODUCER_NAME),
        graph_name=graph.text(Graph.NAME),
        domain=model.text(Model.DOMAIN),
        description=model.text(Model.DOC_STRING),
        graph_description=graph.text(Graph.DOC_STRING),
        version=_NO_VERSION if version is None else version,
        custom_metadata_map=model.entries(Model.METADATA_PROPS),
    )
    return Declarations(
        inputs=[each for each in inputs if each.name not in initializers],
        outputs=outputs,
        overridable_initializers=[each for each in inputs if can_override and each.name in initializers],
        metadata=metadata,
    )


def _declared(info: Message) -> Declared:
    kind = info.child(ValueInfo.TYPE)
    declared = Declared(info.text(ValueInfo.NAME), _type_name(kind))
    if kind.has(Type.OPTIONAL):
        kind = kind.child(Type.OPTIONAL).child(Type.ELEMENT)
    tensor = kind.child(Type.TENSOR)
    if not tensor.has(Type.SHAPE):
        return declared
    axes = [*tensor.child(Type.SHAPE).children(Type.DIM)]
    denotations = tuple(axis.text(Type.DENOTATION) for axis in axes)
    return declared._replace(shape=tuple(map(_axis, axes)), denotations=denotations)


def _axis(axis: Message) -> Axis:
    size = axis.integer(Type.DIM_VALUE)
    return size if size is not None and size >= 0 else axis.text(Type.DIM_PARAM) or None


def _type_name(kind: Message) -> str:
    for number, container in ((Type.SEQUENCE, "seq"), (Type.OPTIONAL, "optional")):
        if kind.has(number):
            return f"{container}({_type_name(kind.child(number).child(Type.ELEMENT))})"
    code = kind.child(Type.TENSOR).integer(Type.ELEMENT)
    return f"tensor({element_types.name_of(code)})" if code else ""


def as_shown(declared: Iterable[Declared], compiled: Iterable[TensorInfo], input_axes: set[str]) -> list[NodeArg]:
    """Describe a compiled model's inputs or outputs as ONNX Runtime would.

    That is as the file declares them, with what inference adds: a size that turns out to be fixed, and a type, a rank
    or an axis's name that the file leaves out. `input_axes` has the names of the inputs' axes.
    """
    in_file = {each.name: each for each in declared}
    shown = []
    for info in compiled:
        if (known := in_file.get(info.name)) is None:
            shape: list[Axis] = [size if isinstance(size, int) else str(size) for size in info.shape]
            shown.append(NodeArg(info.name, element_types.tensor_type(info.dtype.numpy), shape))
        else:
            kind = known.type or element_types.tensor_type(info.dtype.numpy)
            shown.append(NodeArg(info.name, kind, _merged_shape(known, info.shape, input_axes)))
    return shown


def _merged_shape(declared: Declared, inferred: Sequence[Size], input_axes: set[str]) -> list[Axis]:
    is_rank_inferred = "seq(" not in declared.type and [*map(str, inferred)] != ["..."]
    shape = (None,) * len(inferred) if declared.shape is None and is_rank_inferred else declared.shape or ()
    if len(shape) != len(inferred):
        return [*shape]

    def merged(axis: Axis, size: Size) -> Axis:
        if isinstance(size, int):
            return size if not isinstance(axis, int) or axis == size else None
        return str(size) if axis is None and str(size) in input_axes else axis

    return [*map(merged, shape, inferred)]
