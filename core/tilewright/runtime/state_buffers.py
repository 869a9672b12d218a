"""The memory of a state's tensors that grow in place, and how it maps to the tensors that the model describes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.state_layout import CHUNK, TILE
from tilewright.ir.tensor import Array
from tilewright.runtime import memory
from tilewright.runtime.plan import InPlaceState, TensorInfo

_ALIGNMENT = 64


@dataclass(frozen=True)
class GrowingBuffer:
    """Describes the input that holds one such tensor."""

    kept: InPlaceState
    stored: TensorInfo

    @property
    def axis(self) -> int:
        assert self.kept.axis is not None
        return self.kept.axis

    @property
    def shown(self) -> TensorInfo:
        """The tensor as the model describes it."""
        shape = self.stored.shape[:-1] if self.kept.is_tiled else self.stored.shape
        dtype = DType.FLOAT32 if self.kept.is_narrowed else self.stored.dtype
        return replace(self.stored, dtype=dtype, shape=(*shape[: self.axis], self.kept.length, *shape[self.axis + 1 :]))

    def shape_for(self, shown: Sequence[int], capacity: int) -> tuple[int, ...]:
        """The shape of a buffer with room for `capacity` positions of a tensor."""
        room = -(-capacity // CHUNK) * CHUNK
        if self.kept.is_tiled:
            return (*shown[:-2], room // TILE, shown[-1], TILE)
        return (*shown[: self.axis], room, *shown[self.axis + 1 :])

    def read(self, buffer: Array, length: int) -> Array:
        """A copy of the first positions in a buffer."""
        if self.kept.is_tiled:
            *leading, _, width, _ = buffer.shape
            tiles = -(-length // TILE)
            buffer = buffer[..., :tiles, :, :].swapaxes(-1, -2).reshape(*leading, tiles * TILE, width)
        return np.array(buffer[self._first(length)], self.shown.dtype.numpy)

    def write(self, buffer: Array, values: Array) -> None:
        """Put a tensor at the start of a buffer."""
        length = values.shape[self.axis]
        if self.kept.is_tiled:
            *leading, _, width = values.shape
            tiles = -(-length // TILE)
            padded = np.zeros((*leading, tiles * TILE, width), values.dtype)
            padded[self._first(length)] = values
            values = padded.reshape(*leading, tiles, TILE, width).swapaxes(-1, -2)
            length = tiles
        with np.errstate(over="ignore"):
            buffer[self._first(length)] = values

    def copy(self, source: Array, buffer: Array, length: int) -> None:
        """Put the first positions of another buffer at the start of a larger one."""
        used = self._first(-(-length // TILE) if self.kept.is_tiled else length)
        buffer[used] = source[used]

    def _first(self, count: int) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, slice(count))


def zeros(infos: Sequence[TensorInfo], shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """An array for each tensor. They share one block, so that huge pages can hold them and waste little."""
    sizes = [math.prod(shape) * info.dtype.bytes for info, shape in zip(infos, shapes, strict=True)]
    strides = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
    try:
        block = memory.allocate(sum(strides), "a state")
    except Error:
        name = infos[0].name
        raise Error(f"there is no memory for state '{name}' of shape {list(shapes[0])}; use less capacity") from None
    arrays = []
    start = 0
    for info, shape, size, stride in zip(infos, shapes, sizes, strides, strict=True):
        arrays.append(block[start : start + size].view(info.dtype.numpy).reshape(shape))
        start += stride
    return arrays
