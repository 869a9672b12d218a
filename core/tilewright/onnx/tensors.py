"""ONNX's element types and stored tensors."""

import math
from collections.abc import Mapping

import numpy as np

from tilewright.dispatch.front_end import Source
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.tensor import Array, Constant, Tensor
from tilewright.onnx.limits import MOST_AXES
from tilewright.onnx.protos import GraphProto, ModelProto, TensorProto

_DTYPES = {
    TensorProto.DataType.Value({"float32": "FLOAT", "float64": "DOUBLE"}.get(dtype, dtype.upper())): dtype
    for dtype in DType
}
_FIELDS = {
    DType.FLOAT32: ("float_data", "float32"),
    DType.FLOAT64: ("double_data", "float64"),
    DType.INT64: ("int64_data", "int64"),
    DType.UINT32: ("uint64_data", "uint64"),
    DType.UINT64: ("uint64_data", "uint64"),
}


def dtype_of(code: int, what: str) -> DType:
    """The dtype for one of ONNX's type codes. `what` names the tensor in an error."""
    if code not in _DTYPES:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise Error(f"{what} has the unsupported type {name}; the supported ones are {', '.join(DType)}")
    return _DTYPES[code]


def code_of(dtype: DType) -> int:
    """ONNX's type code for a dtype."""
    return next(int(code) for code, each in _DTYPES.items() if each is dtype)


def external_locations(model: ModelProto) -> set[str]:
    """The files that any tensor names: in the graph, in a subgraph, in a function or in an attribute."""
    tensors: list[TensorProto] = []
    graphs: list[GraphProto] = [model.graph]
    attributes = [each for function in model.functions for each in function.attribute_proto]
    attributes += [each for function in model.functions for node in function.node for each in node.attribute]
    while graphs or attributes:
        for graph in graphs:
            tensors += graph.initializer
            attributes += [each for node in graph.node for each in node.attribute]
        tensors += [each.t for each in attributes if each.HasField("t")]
        graphs = [each.g for each in attributes if each.HasField("g")]
        attributes = []
    return {_external_fields(proto)["location"] for proto in tensors if proto.data_location == TensorProto.EXTERNAL}


def _external_fields(proto: TensorProto) -> dict[str, str]:
    return {"location": "", "offset": "0"} | {entry.key: str(entry.value) for entry in proto.external_data}


class StoredTensors:
    """Makes constants of stored tensors. Their values stay in the file until they are needed."""

    def __init__(self, source: Source, origin: str, external: Mapping[str, Source | str]) -> None:
        """`external` maps each location to its file, or to the reason why that cannot be read."""
        self._source = source
        self._origin = origin
        self._external = external

    def constant(self, proto: TensorProto, name: str, span: range | None = None) -> Tensor:
        """A constant for a stored tensor. `span` is where its raw data lies in the source, if that was cut out."""
        what = f"tensor '{name}'"
        shape = tuple(proto.dims)
        dtype = dtype_of(proto.data_type, what)
        if len(shape) > MOST_AXES or any(size < 0 for size in shape) or math.prod(filter(None, shape)) >= 1 << 56:
            raise Error(f"{what} has the impossible shape {list(shape[: MOST_AXES + 1])}")
        count = math.prod(shape)
        source = self._source
        if proto.data_location == TensorProto.EXTERNAL:
            source, span = self._locate(proto, what, count * dtype.bytes)

        def read() -> Array:
            if span is not None or proto.HasField("raw_data"):
                raw = proto.raw_data if span is None else source.read(span.start, len(span))
                values = np.frombuffer(raw, dtype.numpy, len(raw) // dtype.bytes)
            else:
                values = _from_numbers(proto, dtype)
            if values.size != count:
                message = f"{what} has {values.size} values, but its shape {list(shape)} needs {count}"
                raise Error(f"{self._origin}: {message}")
            return values.reshape(shape)

        if span is None or len(span) != count * dtype.bytes:
            read()  # If it is not whole, say so before anything is sized by its shape.
        return Tensor(name, shape, dtype, Constant(read))

    def _locate(self, proto: TensorProto, what: str, size: int) -> tuple[Source, range]:
        """The external file that holds a tensor's data, and the range of bytes in it."""
        fields = _external_fields(proto)
        location = fields["location"]
        offset = fields["offset"]
        file = self._external.get(location, "was not given")
        if not offset.isdecimal() or len(offset) > 20:
            file = "is not there; export or download it again"
        if isinstance(file, str):
            raise Error(f"{what} is stored in '{location}' at offset {offset}, which {file}")
        if file.size < int(offset) + size or fields.get("length", str(size)) != str(size):
            there = fields.get("length", "the rest")
            raise Error(
                f"{what} needs {size} bytes, but has {there} from offset {offset} of '{location}', whose size is "
                f"{file.size}; export or download it again"
            )
        return file, range(int(offset), int(offset) + size)


def _from_numbers(proto: TensorProto, dtype: DType) -> Array:
    """The values of a tensor that is stored as a list of numbers. A 16-bit float is listed by its bits."""
    field, listed_as = _FIELDS.get(dtype, ("int32_data", "int32"))
    values = np.array(getattr(proto, field), listed_as)
    return values.astype(dtype.numpy) if dtype.widened is dtype else values.astype(np.uint16).view(dtype.numpy)
