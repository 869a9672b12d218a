"""Packs a model's weights. Those that come to the same bytes are stored once, whichever kernels or branches read them.

Each weight is evaluated straight into its final place, so packing needs memory for the result and for one more weight.
The largest goes first, so that its temporaries are gone before the result has grown.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tilewright.compiler.steps import Packed
from tilewright.ir.dtype import DType
from tilewright.ir.index import Index, Size, as_index, volume
from tilewright.ir.tensor import Array
from tilewright.lower.buffers import aligned
from tilewright.runtime.weights import Weight, WeightAllocator, Weights, digest_of


class WeightPacker:
    """Collects the weights of one model, which may come in several lots."""

    def __init__(self) -> None:
        self._weights: list[Weight] = []
        self._offsets: dict[int, int] = {}
        """The offset of each weight, by the identity of its array. Equal weights have one array."""
        self._size = 0

    def add(self, stored: Mapping[Packed, DType]) -> dict[Packed, int]:
        """Pack each constant as the given type, and return its offset in the model's weights."""
        sizes = {packed: room(volume(packed.recipe.shape) * dtype.bytes).const for packed, dtype in stored.items()}
        allocator = WeightAllocator(sum(sizes.values()))
        weights = {}
        for packed in sorted(sizes, key=sizes.__getitem__, reverse=True):
            data = allocator.reserve(sizes[packed])
            _write(packed.value(), stored[packed], data)
            weights[packed] = allocator.commit(digest_of(data))
        allocator.close()
        return {packed: self._offset_of(weights[packed]) for packed in stored}

    def weights(self) -> Weights:
        return Weights(self._weights)

    def _offset_of(self, weight: Weight) -> int:
        if id(weight.data) not in self._offsets:
            self._offsets[id(weight.data)] = self._size
            self._weights.append(weight)
            self._size += weight.data.size
        return self._offsets[id(weight.data)]


def room(size: Size) -> Index:
    """Even an empty buffer has a place of its own, since a GPU's runtime tells buffers apart by their places."""
    return aligned(size if as_index(size).hi > 0 else 1)


def _write(value: Array, dtype: DType, data: Array) -> None:
    """Fill `data` with a weight in its stored type, and then zeros."""
    end = value.size * dtype.bytes
    np.copyto(data[:end].view(dtype.numpy).reshape(value.shape), value)
    data[end:] = 0
