"""Where the tensors that pass between the parts of a Plan are kept."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.ir.tensor import Array
from tilewright.runtime.device import DeviceArray, Memory, Request
from tilewright.runtime.model import new_output
from tilewright.runtime.plan import TensorInfo
from tilewright.runtime.spares import Block, Spares
from tilewright.runtime.walker import DeviceExecutable


class HostStore:
    def new(self, info: TensorInfo, shape: tuple[int, ...]) -> Any:
        return new_output(info, shape, None)

    def taken(self, array: Any) -> Any:
        """One of the caller's inputs, in a form that the other methods take."""
        return array

    def gathered(self, tensors: dict[str, Any], names: Sequence[str]) -> list[Any]:
        """The tensors with these names, where a part reads them best."""
        return [tensors[name] for name in names]

    def on_host(self, array: Any) -> Array:
        return array  # type: ignore[no-any-return]

    def copy(self, array: Any, output: Any) -> None:
        np.copyto(output, array)


class _Buffer(Block):
    """Its size is a power of two, and it serves only tensors that round up to that."""

    def __init__(self, size: int, memory: Memory) -> None:
        super().__init__(size, size)
        self.memory = memory


class DeviceStore(HostStore):
    """Memory is used again once its tensor is dropped, so a loop's launches soon repeat and are recorded only once."""

    def __init__(self, executable: DeviceExecutable, spares: Spares) -> None:
        self._executable = executable
        self._spares = spares

    def new(self, info: TensorInfo, shape: tuple[int, ...]) -> DeviceArray:
        return self._new(shape, info.dtype.numpy)

    def _new(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        room = 1 << max(math.prod(shape) * dtype.itemsize - 1, 255).bit_length()
        with self._executable.exclusively() as device:
            if (buffer := self._spares.take(room, room)) is None:
                buffer = _Buffer(room, *device.allocate([Request(room)], f"a tensor of shape {list(shape)}"))
                self._spares.note(buffer)
        array = DeviceArray(None, shape, dtype, id(buffer.memory), buffer.memory)
        weakref.finalize(array, self._spares.give, buffer, room).atexit = False
        return array

    def _uploaded(self, array: Any) -> DeviceArray:
        result = self._new(array.shape, array.dtype)
        self._transfer("upload", result.memory, array)
        return result

    def _transfer(self, direction: str, memory: Memory, array: Any) -> None:
        """Each part has a queue of its own, so none may be left with work."""
        if array.size:
            with self._executable.exclusively() as device:
                if isinstance(array, DeviceArray):
                    device.wait()
                getattr(device, direction)(memory, array)
                device.wait()

    def taken(self, array: Any) -> Any:
        if isinstance(array, DeviceArray):
            with self._executable.exclusively() as device:
                device.wait()
        return self._uploaded(array) if isinstance(array, DeviceArray) and array.memory is None else array

    def gathered(self, tensors: dict[str, Any], names: Sequence[str]) -> list[Any]:
        for name in names:
            if not isinstance(tensors[name], DeviceArray) and tensors[name].size > 1:
                tensors[name] = self._uploaded(tensors[name])
        return super().gathered(tensors, names)

    def on_host(self, array: Any) -> Array:
        if isinstance(array, DeviceArray):
            self.copy(array, array := np.empty(array.shape, array.dtype))
        return array  # type: ignore[no-any-return]

    def copy(self, array: Any, output: Any) -> None:
        if isinstance(array, DeviceArray):
            self._transfer("download", array.memory, output)
        elif isinstance(output, DeviceArray):
            self.copy(self._uploaded(array), output)
        else:
            np.copyto(output, array)
