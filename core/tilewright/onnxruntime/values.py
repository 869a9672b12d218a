"""`OrtValue`, and the arrays that lie behind one or behind a caller's pointer."""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.ir.tensor import Array
from tilewright.onnxruntime.element_types import code_of, dtype_in_memory, tensor_type
from tilewright.onnxruntime.environment import real_onnxruntime
from tilewright.onnxruntime.errors import InvalidArgument, catchable


class OrtValue:
    """Holds an array on this machine or on a CUDA device, a list of arrays for a sequence, or None for no value."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """The value shares the array's memory, if that is contiguous."""
        _require_host(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """Take an array's bytes as elements of another type of the same size, such as uint16 as bfloat16."""
        dtype = dtype_in_memory(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise catchable(InvalidArgument, f"an array of {data.dtype} cannot hold {dtype}, which has another size")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        _require_host(device_type)
        return cls(np.zeros(shape, dtype_in_memory(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Any:
        return self.value.numpy() if is_on_gpu(self.value) else self.value

    def data_ptr(self) -> int:
        interface = self.value.__cuda_array_interface__ if is_on_gpu(self.value) else self.value.__array_interface__
        return int(interface["data"][0])

    def device_name(self) -> str:
        return "cuda" if is_on_gpu(self.value) else "cpu"

    def shape(self) -> list[int]:
        return [*self.value.shape]

    def data_type(self) -> str:
        if self.is_tensor_sequence():
            return f"seq({tensor_type(self.value[0].dtype) if self.value else ''})"
        return tensor_type(self.value.dtype)

    def element_type(self) -> int:
        return code_of(self.value.dtype)

    def tensor_size_in_bytes(self) -> int:
        return int(math.prod(self.value.shape) * self.value.dtype.itemsize)

    def has_value(self) -> bool:
        return self.value is not None

    def is_tensor(self) -> bool:
        return self.has_value() and not self.is_tensor_sequence()

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.value, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: Any) -> None:
        mine = host_array(self, "the value to update")
        new = host_array(data, "the new data")
        if (new.dtype, new.size) != (mine.dtype, mine.size):
            raise catchable(InvalidArgument, f"{described(mine)} cannot be updated from {described(new)}")
        mine[...] = new.reshape(mine.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return host_array(self, "a value for DLPack").__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return host_array(self, "a value for DLPack").__dlpack_device__()


@dataclass(frozen=True)
class _GPUMemory:
    """Memory on a CUDA device that belongs to a caller. Holding this keeps its `owner` alive, if that is known."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": self.shape, "typestr": self.dtype.str, "data": (self.address, False), "version": 3}

    def numpy(self) -> Array:
        raise catchable(
            InvalidArgument, "this value is in GPU memory of your own; read it from the array that you bound"
        )


def array_at(device_type: str, element_type: Any, shape: Sequence[int], address: int, owner: object = None) -> Any:
    """Return an array over a caller's memory, on this machine or on a CUDA device."""
    dtype = dtype_in_memory(element_type)
    sizes = tuple(map(operator.index, shape))
    if min(sizes, default=0) < 0:
        raise catchable(InvalidArgument, f"a shape cannot have a negative size, got {list(sizes)}")
    if 0 in sizes:
        return np.empty(sizes, dtype)
    if not address:
        raise catchable(InvalidArgument, f"the pointer to a buffer of shape {list(sizes)} is null")
    if device_type == "cuda":
        return _GPUMemory(address, sizes, dtype, owner)
    require_known_device(device_type)
    buffer: Any = (ctypes.c_byte * (math.prod(sizes) * dtype.itemsize)).from_address(address)
    buffer.owner = owner
    return np.frombuffer(buffer, dtype).reshape(sizes)


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__cuda_array_interface__")


def unwrapped(value: Any) -> Any:
    """Return what an `OrtValue` holds, with no copy, whether it is ours or the real package's. Others pass through."""
    if isinstance(value, OrtValue):
        return value.value
    real = real_onnxruntime()
    if real is None or not isinstance(value, real.OrtValue):
        return value
    if not value.has_value():
        return None
    if not value.is_tensor():
        raise catchable(InvalidArgument, f"an OrtValue of {value.data_type()} cannot be read; pass a list of arrays")
    is_empty = 0 in value.shape()
    return array_at(
        value.device_name(), value.element_type(), value.shape(), 0 if is_empty else value.data_ptr(), value
    )


def wrapped(value: Any) -> Any:
    """Put a result in an `OrtValue`. That is the real package's if it is imported, so that its functions take it."""
    real = real_onnxruntime()
    if real is not None and isinstance(value, np.ndarray) and value.dtype.isbuiltin == 1:
        return real.OrtValue.ortvalue_from_numpy(value)
    return OrtValue(value)


def host_array(value: Any, what: str) -> Array:
    array = unwrapped(value)
    if not isinstance(array, np.ndarray):
        raise catchable(InvalidArgument, f"{what} must be a tensor on the CPU, got {type(array).__name__}")
    return array


def described(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}"


def require_known_device(device_type: str) -> None:
    if device_type not in ("cpu", "cuda"):
        raise catchable(InvalidArgument, f"the device must be 'cpu' or 'cuda', got {device_type!r}")


def _require_host(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise catchable(
            InvalidArgument,
            f"tilewright cannot make an OrtValue on {device_type!r}; make it on 'cpu', which a session on a GPU takes "
            "too, or bind memory of your own by its pointer",
        )
