"""Parses the header of a GGUF file.

Every start needs the header. `gguf.GGUFReader` makes NumPy arrays for each word, and takes 2.7 s over a vocabulary of
49,000, where a whole cached start may take 0.5 s. This takes 0.02 s, and reads through a `Source`, as a front end must.
"""

from __future__ import annotations

import array
import itertools
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from tilewright.plugin.front_end import Source

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
"""The types of metadata that are numbers, as `struct` spells them."""
_STRING = 8
_ARRAY = 9
_READ_AHEAD = 1 << 20
_MOST_NESTING = 8
_length_at = struct.Struct("<Q").unpack_from


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """The outermost axis comes first, which is the reverse of the file's order."""
    type: int
    offset: int
    """From the start of the tensors' data."""


class Strings:
    """An array of strings, which are decoded only if they are needed."""

    def __init__(self, data: bytearray, bounds: list[int]) -> None:
        """Each string lies between two bounds, with its length first."""
        self._data = data
        self._bounds = array.array("q", bounds)

    def decoded(self) -> list[str]:
        data = self._data
        return [data[start + 8 : stop].decode("utf-8", "replace") for start, stop in itertools.pairwise(self._bounds)]

    def __repr__(self) -> str:
        return f"<{len(self._bounds) - 1} strings>"


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[TensorEntry]
    data_start: int


def read_header(file: Source) -> Header:
    if file.read(0, 4) != b"GGUF":
        raise tw.Error("it is not a GGUF file; expected one, or a folder with a Hugging Face or an ONNX model")
    reader = _Reader(file)
    reader.take(4)
    if (version := reader.number("I")) not in (2, 3):
        raise tw.Error(f"it has version {version} of GGUF, or is big-endian; little-endian 2 and 3 are supported")
    tensor_count = reader.number("Q")
    metadata = {reader.string(): reader.value(reader.number("I")) for _ in range(reader.number("Q"))}
    tensors = [reader.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise tw.Error(f"it is damaged: its alignment is {alignment!r}; download it again")
    return Header(metadata, tensors, -(-reader.position // alignment) * alignment)


class _Reader:
    def __init__(self, file: Source) -> None:
        self.position = 0
        self._file = file
        self._data = bytearray()

    def take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        self._read_to(self.position)
        return bytes(self._data[start : self.position])

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def tensor(self) -> TensorEntry:
        name = self.string()
        sizes = np.frombuffer(self.take(8 * self.number("I")), "<u8")
        return TensorEntry(name, tuple(sizes[::-1].tolist()), self.number("I"), self.number("Q"))

    def value(self, kind: int, nesting: int = 0) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY or nesting > _MOST_NESTING:
            raise tw.Error(f"it is damaged: its header has a value of the unknown type {kind}; download it again")
        element = self.number("I")
        count = self.number("Q")
        if element in _NUMBERS:
            code = _NUMBERS[element]
            return np.frombuffer(self.take(count * struct.calcsize(code)), f"<{code}").tolist()
        if element == _STRING:
            return self._strings(count)
        return [self.value(element, nesting + 1) for _ in range(count)]

    def _strings(self, count: int) -> Strings:
        data = self._data
        end = self.position
        bounds = [end]
        for _ in range(count):
            if end + 8 > len(data):
                self._read_to(end + 8)
            end += 8 + _length_at(data, end)[0]
            bounds.append(end)
        self._read_to(end)
        self.position = end
        return Strings(data, bounds)

    def _read_to(self, end: int) -> None:
        if len(self._data) < end <= self._file.size:
            self._data += self._file.read(len(self._data), end - len(self._data) + _READ_AHEAD)
        if len(self._data) < end:
            raise tw.Error(f"it is cut short: its header goes on after byte {self._file.size:,}; download it again")
