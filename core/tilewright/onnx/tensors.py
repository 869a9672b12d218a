"""ONNX's element types and stored tensors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.dispatch.front_end import Source
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.tensor import Array, Constant, Tensor
from tilewright.onnx.limits import MOST_AXES
from tilewright.onnx.protos import GraphProto, ModelProto, TensorProto

_ONNX_NAMES = {
    DType.FLOAT32: "FLOAT",
    DType.FLOAT64: "DOUBLE",
    DType.FLOAT4_E2M1FN: "FLOAT4E2M1",
    DType.FLOAT6_E2M3FN: "FLOAT6E2M3",
    DType.FLOAT6_E3M2FN: "FLOAT6E3M2",
    DType.FLOAT8_E8M0FNU: "FLOAT8E8M0",
}
"""ONNX's names for the types, where those are not ours in capitals."""
_CODES = dict(TensorProto.DataType.items())
_DTYPES = {
    _CODES[name]: dtype
    for dtype in DType
    if (name := _ONNX_NAMES.get(dtype, dtype.upper().replace("_", ""))) in _CODES  # An older onnx has fewer types.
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
        raise Error(f"{what} has the unsupported type {name}; the supported ones are {', '.join(_DTYPES.values())}")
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
        size = -(-count * dtype.bits // 8)
        source = self._source
        if proto.data_location == TensorProto.EXTERNAL:
            source, span = self._locate(proto, what, size)

        def read() -> Array:
            if span is not None or proto.HasField("raw_data"):
                raw = proto.raw_data if span is None else source.read(span.start, len(span))
                values = _from_bytes(raw, dtype, count)
            else:
                values = _from_numbers(proto, dtype, count)
            if values.size != count:
                message = f"{what} has {values.size} values, but its shape {list(shape)} needs {count}"
                raise Error(f"{self._origin}: {message}")
            return values.reshape(shape)

        if span is None or len(span) != size:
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


def _from_bytes(raw: Any, dtype: DType, count: int) -> Array:
    """The values in some raw data, of which there should be `count`.

    Values of under 8 bits lie one after another from the lowest bit up, and the last byte may have bits to spare.
    """
    if dtype.bits >= 8:
        return np.frombuffer(raw, dtype.numpy, len(raw) // dtype.bytes)
    data = np.frombuffer(raw, np.uint8)
    held = data.size * 8 // dtype.bits
    group_bits = math.lcm(dtype.bits, 8)
    groups = np.pad(data, (0, -data.size % (group_bits // 8))).reshape(-1, group_bits // 8)
    values = np.empty((len(groups), group_bits // dtype.bits), np.uint8)
    for place in range(values.shape[1]):
        byte, first_bit = divmod(place * dtype.bits, 8)
        field = groups[:, byte] >> first_bit
        if first_bit + dtype.bits > 8:
            field |= groups[:, byte + 1] << 8 - first_bit
        values[:, place] = field & (1 << dtype.bits) - 1
    is_last_byte_needed = data.size * 8 - count * dtype.bits < 8
    return values.reshape(-1)[: min(count, held) if is_last_byte_needed else held].view(dtype.numpy)


def _from_numbers(proto: TensorProto, dtype: DType, count: int) -> Array:
    """The values of a tensor that is stored as a list of numbers.

    A float of under 32 bits is listed by its bits, and values of 2 or 4 bits are listed by the bytes that hold them.
    """
    field, listed_as = _FIELDS.get(dtype, ("int32_data", "int32"))
    values = np.array(getattr(proto, field), listed_as)
    if dtype.widened is dtype:
        return values.astype(dtype.numpy)
    if dtype.bits in (2, 4):
        return _from_bytes(values.astype(np.uint8), dtype, count)
    bits: Array = values & (1 << dtype.bits) - 1
    return bits.astype(f"u{dtype.bytes}").view(dtype.numpy)
