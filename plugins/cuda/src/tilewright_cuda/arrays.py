"""What the real device and the emulated one share: addresses, kernels' packed arguments, and callers' arrays."""

import abc
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright import DType, Error, LimitError
from tilewright.plugin.runtime import Array, Device, DeviceArray, KernelCall, Request
from tilewright_cuda.prelude import ALIGNMENT

LESS_MEMORY = "use smaller inputs, precision='float16' or a larger device"
_MOST_BLOCKS = (2**31 - 1, 65535, 65535)


@dataclass(frozen=True)
class Pointer:
    address: int
    owner: object = None
    """The allocation, which is freed when nothing holds it any more."""


def packed_arguments(call: KernelCall) -> bytes:
    """As a C struct of the kernel's parameters."""
    if any(count > most for count, most in zip(call.blocks, _MOST_BLOCKS, strict=True)):
        raise LimitError(
            f"a launch has {list(call.blocks)} blocks, and CUDA allows {list(_MOST_BLOCKS)}; use 'block.x'"
        )
    kinds = "".join("P" if isinstance(x, Pointer) else "i" if x.itemsize == 4 else "q" for x in call.arguments)
    return struct.pack(kinds, *(x.address if isinstance(x, Pointer) else x for x in call.arguments))


class CUDAArray:
    """An output that was left on the GPU. PyTorch, CuPy and Numba take it in place, and so does another run."""

    def __init__(self, device: "CUDADevice", pointer: Pointer, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape = shape
        self.dtype = dtype
        self._device = device
        self._pointer = pointer

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        address = self._pointer.address if math.prod(self.shape) else 0
        return {"shape": self.shape, "typestr": self.dtype.str, "data": (address, False), "strides": None, "version": 3}

    def numpy(self) -> Array:
        """A copy on the host."""
        return self._device.fetch(self._pointer, np.empty(self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"<CUDAArray {self.dtype}{list(self.shape)} on {self._device.name}>"


class CUDADevice(Device, abc.ABC):
    @abc.abstractmethod
    def allocate(self, requests: Sequence[Request], purpose: str) -> list[Pointer]: ...

    @abc.abstractmethod
    def fetch(self, pointer: Pointer, array: Array) -> Array:
        """Like `download`, but any thread may call it at any time."""

    @abc.abstractmethod
    def require_own(self, address: int, size: int, what: str) -> None:
        """Refuse memory that is not this device's, which would end in a fault that no later call recovers from."""

    def new_array(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        (pointer,) = self.allocate([Request(math.prod(shape) * dtype.bytes)], "an output")
        value = CUDAArray(self, pointer, shape, dtype.numpy)
        return DeviceArray(value, shape, dtype.numpy, pointer.address, Pointer(pointer.address))

    def adopt(self, value: object, what: str) -> DeviceArray | None:
        try:
            if (interface := getattr(value, "__cuda_array_interface__", None)) is None:
                return None
            shape = tuple(map(int, interface["shape"]))
            (address, is_read_only) = interface["data"]
            dtype = value.dtype if isinstance(value, CUDAArray) else np.dtype(interface["typestr"])
            dtype = DType.BFLOAT16.numpy if dtype == "V2" else dtype  # The protocol has no name for it.
            steps = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
            strides = zip(shape, interface.get("strides") or steps, steps, strict=True)
            is_contiguous = 0 in shape or all(size == 1 or stride == step for size, stride, step in strides)
        except (LookupError, TypeError, ValueError, RuntimeError) as problem:
            raise Error(f"{what} cannot be read through __cuda_array_interface__: {problem}") from None
        if not is_contiguous or interface.get("mask") is not None:
            raise Error(f"{what} is on the GPU, so it must be C-contiguous and have no mask; make a contiguous copy")
        in_place = None if address % ALIGNMENT else Pointer(address)
        array = DeviceArray(value, shape, dtype, address, in_place, is_writable=not is_read_only)
        if array.size:
            self.require_own(address, array.nbytes, what)
        return array
