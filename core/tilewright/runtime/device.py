"""The `Device` that a GPU's plugin supplies. `DeviceExecutable` runs a Plan on it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from tilewright.ir.dtype import DType
from tilewright.ir.kernel import Texture
from tilewright.ir.tensor import Array

Memory: TypeAlias = Any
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
    arguments: Sequence[Memory | np.int32 | np.int64]


@dataclass(frozen=True)
class DeviceArray:
    """A caller's C-contiguous array that is on the device already, at `address`. `value` is the caller's object."""

    value: object
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    address: int
    memory: Memory | None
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


class Device(Protocol):
    """One model's kernels, loaded on a device, and a queue that runs in order. One thread uses it at a time.

    Whatever the driver refuses is raised as a `tw.Error`. One that can take a caller's own arrays on the device also
    has `adopt(value, what)`, which gives a `DeviceArray` or None; `new_array(shape, dtype)`; and `wait()`, for all the
    device's work. Its `upload` and `download` must then take a `DeviceArray` too.

    One with `wait()` may set `shares_memory = True`, if its `Memory` also serves the other `Device`s that the process
    opens on that hardware. Tensors then stay there between a model's branches and turns, and not on the host.
    """

    name: str

    def allocate(self, requests: Sequence[Request], purpose: str) -> list[Memory]:
        """These will be dropped together, so they may be parts of one allocation."""
        ...

    def upload(self, memory: Memory, array: Array) -> None:
        """The array may change as soon as this returns."""
        ...

    def download(self, memory: Memory, array: Array) -> None:
        """Waits for the queue."""
        ...

    def record(self, calls: Sequence[KernelCall]) -> Callable[[], None]:
        """A function that queues these calls. It is used again and again, so work done here pays."""
        ...

    def time(self, calls: Sequence[KernelCall]) -> list[float]:
        """Run these calls, and return the seconds that each took by the device's own clock."""
        ...
