"""ONNX's element types and stored tensors."""

import math
from pathlib import Path

import numpy as np
import onnx

from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.tensor import Array, Constant, Tensor

_DTYPES = {onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in DType}


def dtype_of(code: int, what: str) -> DType:
    if code not in _DTYPES:
        name = onnx.TensorProto.DataType.Name(code).lower() if code in onnx.TensorProto.DataType.values() else code
        raise Error(f"{what} has the unsupported type {name}; the supported ones are {', '.join(DType)}")
    return _DTYPES[code]


class Weights:
    """Makes constants of stored tensors. Their values stay in the file's buffer until they are needed."""

    def __init__(self, origin: str, folder: Path | None) -> None:
        self._origin, self._folder = origin, folder
        self.files: set[str] = set()
        """The external files used, relative to the model's folder."""

    def constant(self, proto: onnx.TensorProto, name: str) -> Tensor:
        what, shape = f"tensor '{name}'", tuple(proto.dims)
        dtype = dtype_of(proto.data_type, what)
        if any(size < 0 for size in shape):
            raise Error(f"{what} has the impossible shape {list(shape)}")
        external = self._locate(proto, what) if proto.data_location == onnx.TensorProto.EXTERNAL else None

        def read() -> Array:
            try:
                if external is None:
                    return np.asarray(onnx.numpy_helper.to_array(proto))
                if external[1] + math.prod(shape) * dtype.bytes > external[0].stat().st_size:
                    raise ValueError(f"{external[0].name} is too short")
                return np.fromfile(external[0], dtype.numpy, math.prod(shape), offset=external[1]).reshape(shape)
            except (ValueError, TypeError, OSError, OverflowError) as problem:
                raise Error(f"{self._origin}: {what} does not hold the data for {list(shape)} ({problem})") from None

        if external is None and not proto.HasField("raw_data"):
            values = read()
            return Tensor(name, shape, dtype, Constant(lambda: values))
        if math.prod(shape) * dtype.bytes > (external[0].stat().st_size if external else _MOST_INLINE_BYTES):
            read()  # It cannot be whole. Say so before anything is sized by its shape.
        return Tensor(name, shape, dtype, Constant(read))

    def _locate(self, proto: onnx.TensorProto, what: str) -> tuple[Path, int]:
        fields = {entry.key: entry.value for entry in proto.external_data}
        location, offset = str(fields.get("location", "")), fields.get("offset", "0")
        if self._folder is None:
            raise Error(f"{what} is stored in the separate file '{location}'; pass the model's path, not its bytes")
        path = self._folder / location
        if Path(location).is_absolute() or ".." in Path(location).parts or "\0" in location:
            raise Error(f"{what} is stored in '{location}', which is outside the model's folder")
        if not path.is_file() or not offset.isdecimal():
            raise Error(
                f"{what} is stored in '{location}' at offset {offset}, which is not there; copy it beside the model"
            )
        self.files.add(location)
        return path, int(offset)


_MOST_INLINE_BYTES = 1 << 31
