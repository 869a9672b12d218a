"""The `Device` that a GPU's plugin supplies. `DeviceExecutable` runs a Plan on it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.kernel import Texture
from tilewright.ir.tensor import Array

DeviceMemory: TypeAlias = Any
"""A buffer or an image on the device. It is freed when the last reference to it goes."""


@dataclass(frozen=True)
class Request:
    bytes: int
    texture: tuple[Texture, DType] | None = None


@dataclass(frozen=True)
class KernelCall:
    kernel: str
    blocks: tuple[int, ...]
    threads: tuple[int, ...]
    arguments: Sequence[DeviceMemory | np.int32 | np.int64]


@dataclass(frozen=True)
class DeviceArray:
    """A caller's C-contiguous array that is on the device already, at `address`. `value` is the caller's object."""

    value: object
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    address: int
    memory: DeviceMemory | None
    """What kernels can be given in place, which must not keep the array alive; None if it has to be copied."""
    is_writable: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def overlaps(self, other: "DeviceArray") -> bool:
        return max(self.address, other.address) < min(self.address + self.nbytes, other.address + other.nbytes)


class Device:
    """One model's kernels, loaded on a device, and a queue that runs in order. One thread uses it at a time.

    Whatever the driver refuses is raised as a `tw.Error`. A device that can take a caller's own arrays where they are
    also defines `adopt`, `new_array` and `wait`, and its `upload` and `download` must then take a `DeviceArray` too.
    """

    name: str

    def allocate(self, requests: Sequence[Request], purpose: str) -> list[DeviceMemory]:
        """Return a memory for each request. They will be dropped together, so they may be parts of one allocation."""
        raise self._lacks("allocate")

    def upload(self, memory: DeviceMemory, array: Array) -> None:
        """Copy an array to the start of a memory. The array may change as soon as this returns."""
        raise self._lacks("upload")

    def download(self, memory: DeviceMemory, array: Array) -> None:
        """Wait for the queue, and then fill an array from the start of a memory."""
        raise self._lacks("download")

    def record(self, calls: Sequence[KernelCall]) -> Callable[[], None]:
        """Return a function that queues these calls. It is used again and again, so work done here pays."""
        raise self._lacks("record")

    def time(self, calls: Sequence[KernelCall]) -> list[float]:
        """Run these calls, and return the seconds that each took by the device's own clock."""
        raise self._lacks("time")

    def adopt(self, value: Any, what: str) -> DeviceArray | None:
        """Describe a caller's value if it is an array on this device, and otherwise return None."""
        return None

    def new_array(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        """Return an array on this device, for an output that is to stay there."""
        raise self._lacks("new_array")

    def wait(self) -> None:
        """Wait for all of the device's work, including that of other queues."""
        raise self._lacks("wait")

    def _lacks(self, method: str) -> Error:
        return Error(f"device '{self.name}' has no method '{method}'; its plugin must define one")
