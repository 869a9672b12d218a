"""Inputs and outputs that are not tensors: sequences, optionals, and lists of class scores.

A compiled model takes and gives only tensors. Each such value is a few of them, whose names are the value's own with a
suffix. `WithContainers` puts lists and None in their place. `ops/ragged.py` describes a sequence's values and table.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size
from tilewright.ir.tensor import Array
from tilewright.runtime.model import KernelTime, Model, Out
from tilewright.runtime.plan import Signature, TensorInfo
from tilewright.runtime.undecided import ANY_RANK

_FIRST_SIZE = 2
"""In a row of a table, the sizes follow the offset and the rank."""


class Part(enum.StrEnum):
    """One of the tensors that stand for a value. An optional tensor's content keeps the value's own name."""

    PRESENT = "present"
    VALUES = "values"
    TABLE = "table"
    RANK = "rank"
    """An empty tensor with the rank of a sequence's elements. An input has one if the file gives no rank."""
    LABELS = "labels"
    SCORES = "scores"

    def of(self, name: str) -> str:
        return f"{name} ({self})"


@dataclass(frozen=True)
class ContainerInfo(TensorInfo):
    """An input or an output that is not a plain tensor. Only an optional tensor has a shape."""

    is_optional: bool = False
    is_sequence: bool = False

    def __str__(self) -> str:
        content = f"list of {self.dtype}" if self.is_sequence else f"{self.dtype}{list(self.shape)}"
        return f"{self.name}: {'optional ' * self.is_optional}{content}"


def _owner(name: str, names: Collection[str]) -> str:
    """The name of the value that a tensor is a part of, or else the tensor's own."""
    for part in Part:
        owner = name.removesuffix(part.of(""))
        is_marked = any(mark.of(owner) in names for mark in (Part.PRESENT, Part.TABLE, Part.LABELS))
        if owner != name and is_marked:
            return owner
    return name


def _gathered(infos: Iterable[TensorInfo]) -> tuple[TensorInfo, ...]:
    """Describe the values that these tensors stand for."""
    parts = {info.name: info for info in infos}

    def described(name: str) -> TensorInfo:
        is_optional = Part.PRESENT.of(name) in parts
        if content := parts.get(Part.VALUES.of(name)) or parts.get(Part.SCORES.of(name)):
            return ContainerInfo(name, content.dtype, (), is_optional, is_sequence=True)
        content = parts.get(name, TensorInfo(name, DType.FLOAT32, ANY_RANK))
        return ContainerInfo(name, content.dtype, content.shape, is_optional) if is_optional else content

    return tuple(map(described, dict.fromkeys(_owner(name, parts) for name in parts)))


def with_containers(model: Model) -> Model:
    """Return a model that takes and gives lists and None where the file does. Most models need no change."""
    is_plain = _gathered(model.inputs) == model.inputs and _gathered(model.outputs) == model.outputs
    return model if is_plain else WithContainers(model)


class WithContainers(Model):
    """A sequence is a list of arrays, and class scores are a list of dicts. An absent optional is None, or left out."""

    def __init__(self, inner: Model) -> None:
        signature = Signature(_gathered(inner.inputs), _gathered(inner.outputs), provisos=inner.signature.provisos)
        super().__init__(signature, inner.executable, inner.target, inner.threads)
        self.random_stream = inner.random_stream
        self.device = inner.device
        self.has_clock = inner.has_clock
        self.inner = inner
        """The model that takes and gives only tensors."""
        self._parts = {info.name: info for info in inner.inputs}
        self._containers = [info for info in self.inputs if isinstance(info, ContainerInfo)]

    def execute(self, inputs: Mapping[str, Any], out: Out, **options: Any) -> tuple[dict[str, Any], list[KernelTime]]:
        for info in self.outputs:
            if isinstance(info, ContainerInfo) and (out == "device" or (isinstance(out, Mapping) and info.name in out)):
                raise Error(f"out: output '{info.name}' is not a plain tensor, so each run makes it anew on the host")
        results, times = self.inner.execute(self._scattered(inputs), out, **options)
        self.outputs = _gathered(self.inner.outputs)
        self.device = self.inner.device
        names = dict.fromkeys(_owner(name, results) for name in results)
        return {name: _value_of(name, results) for name in names}, times

    def _scattered(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the feeds with each container replaced by its parts."""
        if not isinstance(inputs, Mapping):
            self._require_names(inputs)
        feeds = {info.name: None for info in self._containers if info.is_optional} | dict(inputs)
        with_defaults = {info.name for info in self.optional_inputs}
        self._require_names({name: x for name, x in feeds.items() if name not in with_defaults})
        for info in self._containers:
            value = feeds.pop(info.name)
            is_absent = info.is_optional and value is None
            if info.is_optional:
                feeds[Part.PRESENT.of(info.name)] = np.array(not is_absent)
            if info.is_sequence:
                feeds |= self._sequence_parts(info, [] if is_absent else value)
            else:
                feeds[info.name] = self._blank(info, inputs) if is_absent else value
        return feeds

    def _sequence_parts(self, info: TensorInfo, value: Any) -> dict[str, Array]:
        name = info.name
        if not isinstance(value, list | tuple):
            raise Error(f"input '{name}' is a sequence, so it must be a list of arrays, not {type(value).__name__}")
        elements = [self.fetch(self._input(info, element)) for element in value]
        rank = max((element.ndim for element in elements), default=1)
        parts = {}
        if Part.RANK.of(name) in self._parts:
            parts[Part.RANK.of(name)] = np.zeros((0,) * rank, bool)
        width = self._parts[Part.TABLE.of(name)].shape[1]
        if not isinstance(width, int):
            width = _FIRST_SIZE + rank
        elif elements and _FIRST_SIZE + rank > width:
            raise Error(f"the elements of input '{name}' must have {width - _FIRST_SIZE} axes, got {rank}")
        table = np.ones((len(elements), width), np.int64)
        offset = 0
        for row, element in zip(table, elements, strict=True):
            row[: _FIRST_SIZE + element.ndim] = offset, element.ndim, *element.shape
            offset += element.size
        values = np.concatenate([np.zeros(0, info.dtype.numpy), *elements], axis=None)
        return parts | {Part.VALUES.of(name): values, Part.TABLE.of(name): table}

    def _blank(self, info: TensorInfo, inputs: Mapping[str, Any]) -> Array:
        """Return zeros for an absent tensor. An open axis is empty, unless another input gives it a size."""
        sizes: dict[Size, int] = {}
        for other in self.inputs:
            sizes |= zip(other.shape, getattr(inputs.get(other.name), "shape", ()), strict=False)
        shape = [size if isinstance(size, int) else sizes.get(size, 0) for size in info.shape]
        return np.zeros(shape, info.dtype.numpy)


def _value_of(name: str, results: Mapping[str, Any]) -> Any:
    """Put one output together from its parts."""
    if not results.get(Part.PRESENT.of(name), True):
        return None
    if Part.TABLE.of(name) in results:
        return [_element(results[Part.VALUES.of(name)], row) for row in results[Part.TABLE.of(name)].tolist()]
    if Part.LABELS.of(name) in results:
        labels = results[Part.LABELS.of(name)].tolist()
        return [dict(zip(labels, row, strict=True)) for row in results[Part.SCORES.of(name)].tolist()]
    return results[name]


def _element(values: Array, row: Sequence[int]) -> Array:
    offset, rank, *sizes = row
    return values[offset : offset + math.prod(sizes)].reshape(sizes[:rank])
