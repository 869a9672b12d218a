"""ONNX's element types and stored tensors."""

import math
import os
from pathlib import Path

import numpy as np

from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.tensor import Array, Constant, Tensor
from tilewright.onnx.limits import MOST_AXES
from tilewright.onnx.protos import TensorProto
from tilewright.onnx.wire import Source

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
    if code not in _DTYPES:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise Error(f"{what} has the unsupported type {name}; the supported ones are {', '.join(DType)}")
    return _DTYPES[code]


def code_of(dtype: DType) -> int:
    return next(int(code) for code, each in _DTYPES.items() if each is dtype)


class Weights:
    """Makes constants of stored tensors. Their values stay in the file until they are needed."""

    def __init__(self, source: Source, origin: str, folder: Path | None) -> None:
        self._source, self._origin, self._folder = source, origin, folder
        self.files: set[str] = set()
        """The external files used, relative to the model's folder."""

    def constant(self, proto: TensorProto, name: str, span: range | None = None) -> Tensor:
        """`span` is where its raw data lies in the source, if that has been cut out."""
        what, shape = f"tensor '{name}'", tuple(proto.dims)
        dtype = dtype_of(proto.data_type, what)
        if len(shape) > MOST_AXES or any(size < 0 for size in shape) or math.prod(filter(None, shape)) >= 1 << 56:
            raise Error(f"{what} has the impossible shape {list(shape[: MOST_AXES + 1])}")
        count = math.prod(shape)
        is_external = proto.data_location == TensorProto.EXTERNAL
        external = self._locate(proto, what, count * dtype.bytes) if is_external else None

        def read() -> Array:
            if external is not None:
                values = _from_file(*external, dtype, count, f"{self._origin}: {what}")
            elif span is not None or proto.HasField("raw_data"):
                raw = proto.raw_data if span is None else self._source.read(span.start, len(span))
                values = np.frombuffer(raw, dtype.numpy, len(raw) // dtype.bytes)
            else:
                values = _from_numbers(proto, dtype)
            if values.size != count:
                message = f"{what} has {values.size} values, but its shape {list(shape)} needs {count}"
                raise Error(f"{self._origin}: {message}")
            return values.reshape(shape)

        if external is None and (span is None or len(span) != count * dtype.bytes):
            read()  # If it is not whole, say so before anything is sized by its shape.
        return Tensor(name, shape, dtype, Constant(read))

    def _locate(self, proto: TensorProto, what: str, size: int) -> tuple[Path, int]:
        fields = {entry.key: entry.value for entry in proto.external_data}
        location, offset = str(fields.get("location", "")), str(fields.get("offset", "0"))
        if self._folder is None:
            raise Error(f"{what} is stored in the separate file '{location}'; pass the model's path, not its bytes")
        path = self._folder / location
        # A download cache links both the model and its weights into one other folder.
        homes = [
            Path(os.path.realpath(self._folder)),
            Path(os.path.realpath(self._folder / Path(self._origin).name)).parent,
        ]
        if (
            Path(location).is_absolute()
            or ".." in Path(location).parts
            or "\0" in location
            or not any(Path(os.path.realpath(path)).is_relative_to(home) for home in homes)
        ):
            raise Error(f"{what} is stored in '{location}', which is outside the model's folder; copy it there")
        if not os.path.isfile(path) or not offset.isdecimal() or len(offset) > 20:
            raise Error(
                f"{what} is stored in '{location}' at offset {offset}, which is not there; copy it beside the model"
            )
        if path.stat().st_size < int(offset) + size or str(fields.get("length", size)) != str(size):
            there = fields.get("length", "the rest")
            raise Error(
                f"{what} needs {size} bytes, but has {there} from offset {offset} of '{location}', whose size is "
                f"{path.stat().st_size}; export or download it again"
            )
        self.files.add(location)
        return path, int(offset)


def _from_file(path: Path, offset: int, dtype: DType, count: int, what: str) -> Array:
    """Fewer than `count` values, if the file has been cut short since it was found."""
    try:
        available = max(path.stat().st_size - offset, 0) // dtype.bytes
        return np.fromfile(path, dtype.numpy, min(count, available), offset=offset if available else 0)
    except OSError as problem:
        raise Error(f"{what} cannot be read from {path}: {problem.strerror}") from None


def _from_numbers(proto: TensorProto, dtype: DType) -> Array:
    """A 16-bit float is listed as the integer that has its bits."""
    field, listed_as = _FIELDS.get(dtype, ("int32_data", "int32"))
    values = np.array(getattr(proto, field), listed_as)
    return values.astype(dtype.numpy) if dtype.widened is dtype else values.astype(np.uint16).view(dtype.numpy)
