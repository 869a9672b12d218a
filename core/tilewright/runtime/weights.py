"""A compiled model's packed weights. The process holds each distinct weight once, however many models use it.

A Plan names a weight by its offset in an export's file of weights. In memory each weight is an array of its own, known
by the digest of its bytes, so the specialisations of a model share whichever of their weights are packed alike.
"""

from __future__ import annotations

import bisect
import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from tilewright.ir.tensor import Array
from tilewright.runtime import memory

_LARGEST_BLOCK = 256 << 20
"""Weights are allocated together so that small ones lie in huge pages too. A larger weight has a block to itself."""

_held: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()
"""The weights that some model of this process is using, by their digests."""


class Weight(NamedTuple):
    """Read-only bytes, which include the padding up to the next weight, and their digest."""

    data: Array
    digest: str


class Weights:
    """The weights of one compiled model, in the order in which they lie in an export's file."""

    def __init__(self, items: Sequence[Weight] = ()) -> None:
        self.items = tuple(items)
        self.arrays = [weight.data for weight in items]
        self._offsets = [0, *itertools.accumulate(array.size for array in self.arrays)]
        self.size = self._offsets[-1]

    @staticmethod
    def of_block(block: Array) -> Weights:
        """Wrap the contents of an export's file of weights."""
        return Weights([Weight(block, digest_of(block))])

    def at(self, offset: int) -> Array:
        """Return the bytes from `offset` to the end of the weight that lies there."""
        number = bisect.bisect_right(self._offsets, offset) - 1
        return self.arrays[number][offset - self._offsets[number] :]

    def joined(self) -> Array:
        """Copy the weights into one block."""
        return np.concatenate([np.empty(0, np.uint8), *self.arrays])


class WeightAllocator:
    """Gives memory to weights that total at most `capacity` bytes, and none to one that the process holds already.

    Fill the array that `reserve` returns, and then call `commit`. Call `close` after the last weight.
    """

    def __init__(self, capacity: int) -> None:
        self._remaining = capacity
        self._free: Array = np.empty(0, np.uint8)
        self._reserved = self._free

    def reserve(self, size: int) -> Array:
        if size > self._free.size:
            self.close()
            self._free = memory.allocate(max(size, min(self._remaining, _LARGEST_BLOCK)), "the weights")
        self._remaining -= size
        self._reserved = self._free[:size]
        return self._reserved

    def commit(self, digest: str) -> Weight:
        """Keep the reserved bytes, which have this digest, unless an equal weight is held."""
        known = held(digest)
        if known is not None and _are_equal(known.data, self._reserved):
            return known
        # Going through a buffer makes `data` the base of all its slices, so they keep its pages from being released.
        data = np.frombuffer(self._reserved.data.toreadonly(), np.uint8)
        weakref.finalize(data, memory.release, self._reserved).atexit = False
        self._free = self._free[data.size :]
        _held[digest] = data
        return Weight(data, digest)

    def close(self) -> None:
        """Give back the memory that only duplicates were written to."""
        memory.release(self._free)


def held(digest: str) -> Weight | None:
    """Return the weight with this digest, if a model of this process is using it."""
    data = _held.get(digest)
    return None if data is None else Weight(data, digest)


def hold_mapped(data: memoryview, digest: str) -> Weight:
    """Make a weight of bytes that are mapped from a file. Models that are loaded later share it."""
    array = np.frombuffer(data, np.uint8)
    _held[digest] = array
    return Weight(array, digest)


def digest_of(data: Array) -> str:
    return xxhash.xxh3_128_hexdigest(data.data)


def _are_equal(first: Array, second: Array) -> bool:
    """Compare a megabyte at a time, so that no large temporary is needed."""
    pieces = (slice(start, start + (1 << 20)) for start in range(0, first.size, 1 << 20))
    return first.size == second.size and all(np.array_equal(first[piece], second[piece]) for piece in pieces)
