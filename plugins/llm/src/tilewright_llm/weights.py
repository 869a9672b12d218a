"""A file's tensors. Their bytes stay in the file until the compiler packs them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

import tilewright as tw
from tilewright.plugin.front_end import Source, lazy_constant
from tilewright.plugin.runtime import Array

FLOATS = {"f32": tw.DType("float32"), "f16": tw.DType("float16"), "bf16": tw.DType("bfloat16")}


@dataclass(frozen=True, eq=False)
class Weight:
    """A vector or a matrix. Each row is a whole number of bytes, so rows can be moved without being decoded."""

    name: str
    shape: tuple[int, ...]
    format: str
    """One of `FLOATS`, or the name of a GGUF block format."""
    size: int
    """The number of bytes."""
    read: Callable[[int, int], Array]
    """Gives the bytes from a start to a stop, which are both at the start of a row."""

    @staticmethod
    def in_file(file: Source, offset: int, name: str, shape: tuple[int, ...], format: str, size: int) -> Weight:
        if offset + size > file.size:
            raise tw.Error(
                f"it is cut short: tensor '{name}' ends at byte {offset + size:,}, and the file has {file.size:,}; "
                "download it again"
            )
        if 0 in shape:
            raise tw.Error(f"its tensor '{name}' is empty")

        def read(start: int, stop: int) -> Array:
            return np.frombuffer(file.read(offset + start, stop - start), np.uint8)

        return Weight(name, shape, format, size, read)

    @property
    def row_bytes(self) -> int:
        return self.size // self.shape[0]

    def rows(self, first: int, count: int) -> Weight:
        offset = first * self.row_bytes
        return replace(
            self,
            shape=(count, *self.shape[1:]),
            size=count * self.row_bytes,
            read=lambda start, stop: self.read(offset + start, offset + stop),
        )

    def unpermuted(self, head_width: int) -> Weight:
        """Put the even rows of each head before its odd ones, which undoes what llama.cpp's converter does."""

        def read(start: int, stop: int) -> Array:
            rows = self.read(0, self.size).reshape(-1, head_width // 2, 2, self.row_bytes)
            return rows.swapaxes(1, 2).reshape(-1)[start:stop]

        return replace(self, read=read)

    def values(self) -> Array:
        """Read the numbers of a weight that is not quantised."""
        if self.format not in FLOATS:
            raise tw.Error(f"its tensor '{self.name}' must hold floats, but is {self.format.upper()}")
        return self.read(0, self.size).view(FLOATS[self.format].numpy).reshape(self.shape)

    def tensor(self) -> tw.Tensor:
        """Return it as float32. The compiler keeps it as narrow as it is stored."""
        if self.format in FLOATS:
            stored = lazy_constant(self.shape, FLOATS[self.format], self.values, self.name)
            return stored if self.format == "f32" else tw.ops.cast(stored, "float32")
        data = lazy_constant([self.size], "uint8", lambda: self.read(0, self.size), self.name)
        return tw.ops.dequantise_gguf(data, self.format, self.shape)


class Weights:
    """A model's weights by their Hugging Face names. Each must be used, since one that is not would be ignored."""

    def __init__(self, stored: dict[str, Weight], stored_name: Callable[[str], str] = lambda name: name) -> None:
        self._stored = stored
        self._stored_name = stored_name
        self._unused = set(stored)

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._stored

    def take(self, name: str, *shape: int | None) -> Weight:
        """Return a weight that has this shape, in which None stands for any size."""
        name = self._stored_name(name)
        if name not in self._stored:
            raise tw.Error(f"it lacks the tensor '{name}'")
        weight = self._stored[name]
        sizes = zip(shape, weight.shape, strict=False)
        if len(shape) != len(weight.shape) or any(wanted not in (None, size) for wanted, size in sizes):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise tw.Error(f"its tensor '{name}' has the shape {list(weight.shape)}, but its settings need [{wanted}]")
        self._unused.discard(name)
        return weight

    def require_all_taken(self) -> None:
        if self._unused:
            raise tw.Error(f"it has the tensor '{min(self._unused)}', which no model of its family uses")
