"""Follows a Plan's statements in Python. It decides what runs and with which sizes; a subclass keeps the buffers."""

from __future__ import annotations

import abc
from typing import TypeVar, assert_never

import numpy as np

from tilewright.ir.tensor import Array, Check
from tilewright.runtime.failures import Failures
from tilewright.runtime.plan import (
    SIZE_LIMIT,
    Append,
    Branch,
    Phase,
    ReadSize,
    Reserve,
    RunPart,
    SetSizes,
    Statements,
    Swap,
    While,
)
from tilewright.runtime.sizes import Sizes

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Walker(abc.ABC):
    """One run of a Plan."""

    def __init__(self, failures: Failures, sizes: Sizes) -> None:
        self.failures = failures
        self.sizes = sizes
        self.appended: dict[str, bytearray] = {}
        """The contents of the buffers that `Append` built up. They stay on the host until a kernel reads them."""

    def follow(self, statements: Statements) -> None:
        for statement in statements:
            match statement:
                case Phase() | RunPart():
                    self.compute(statement)
                case Reserve():
                    self.appended.pop(statement.buffer, None)
                    self.reserve(statement)
                case Check():
                    if not self.sizes.holds(statement.condition):
                        raise self.failures.error(self.failures.first[statement], self.sizes)
                case ReadSize():
                    self._read_size(statement)
                case SetSizes():
                    values = [self.sizes[value] for value in statement.values]
                    self.sizes = self.sizes.updated(dict(zip(statement.dims, values, strict=True)))
                case Append():
                    self._append(statement)
                case Swap():
                    swap_entries(self.appended, statement.first, statement.second)
                    self.swap(statement)
                case Branch():
                    self.follow(statement.then if self.sizes.holds(statement.condition) else statement.otherwise)
                case While():
                    self._repeat(statement)
                case _:
                    assert_never(statement)

    def _read_size(self, statement: ReadSize) -> None:
        value = int(self.read(statement.buffer, statement.dtype.bytes).view(statement.dtype.numpy)[0])
        self.sizes = self.sizes.updated({statement.dim: max(value, 0)})
        if statement.message is not None and not 0 <= value < SIZE_LIMIT:
            raise self.failures.error(self.failures.first[statement] + (value >= SIZE_LIMIT), self.sizes)

    def _append(self, statement: Append) -> None:
        buffer = statement.buffer
        offset = self.sizes[statement.offset]
        data = self.read(statement.source, self.sizes[statement.bytes])
        if not offset:
            self.appended[buffer] = bytearray()
        elif len(self.appended.get(buffer, b"")) != offset:
            self.appended[buffer] = bytearray(self.read(buffer, offset).data)
        self.appended[buffer] += data.data

    def read(self, buffer: str, size: int) -> Array:
        """Return the first `size` bytes of a buffer, on the host."""
        if buffer in self.appended:
            return np.frombuffer(self.appended[buffer], np.uint8)[:size]
        return self.read_computed(buffer, size)

    def _repeat(self, loop: While) -> None:
        self.sizes = self.sizes.updated({loop.iteration: 0})
        while self.sizes.holds(loop.condition):
            self.follow(loop.body)
            self.sizes = self.sizes.updated({loop.iteration: self.sizes.values[loop.iteration] + 1})

    @abc.abstractmethod
    def compute(self, statement: Phase | RunPart) -> None:
        """Do some of the model's arithmetic."""

    @abc.abstractmethod
    def reserve(self, statement: Reserve) -> None:
        """Prepare a buffer to be written."""

    @abc.abstractmethod
    def swap(self, statement: Swap) -> None:
        """Exchange the memory of two buffers."""

    @abc.abstractmethod
    def read_computed(self, buffer: str, size: int) -> Array:
        """Do as `read` does, for an input or a buffer that a kernel wrote."""


def swap_entries(entries: dict[_Key, _Value], first: _Key, second: _Key) -> None:
    """Exchange the values of two keys, either of which may be absent."""
    moved = {other: entries.pop(key) for key, other in ((first, second), (second, first)) if key in entries}
    entries.update(moved)


def as_bytes(array: Array) -> Array:
    """Return a view of a contiguous array as a vector of bytes."""
    return array.reshape(-1).view("uint8")
