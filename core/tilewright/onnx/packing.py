"""Packs the values that leave a branch, or that a loop carries, into plain tensors, and unpacks them again.

One place in a graph may hold any of several values: that of either branch, or that of any iteration. Its layout is the
most specific one that all of them fit. Leading segments that they share stay outside, so appending copies nothing.
"""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, cast

from tilewright.graph.control import Malformed
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size
from tilewright.ir.tensor import Tensor, constant
from tilewright.onnx.optionals import OptionalValue, presence_of
from tilewright.onnx.segments import (
    ElementShape,
    Ragged,
    Segment,
    Single,
    Stack,
    are_stacks_alike,
    as_ragged,
    as_stack,
    common_shape,
    zeros,
)
from tilewright.onnx.tensor_sequence import TensorSequence
from tilewright.onnx.values import Value, kind_of

IsSettled: TypeAlias = Callable[[Size], bool]
"""Tells whether a size is known before the branch or the loop starts."""


class Layout(abc.ABC):
    """How a value is held in tensors. Two layouts are equal if they pack alike."""

    @abc.abstractmethod
    def pack(self, value: Value) -> list[Tensor]:
        """The tensors for a value that fits this layout."""

    @abc.abstractmethod
    def unpack(self, tensors: Iterator[Tensor]) -> Value:
        """Make a value from as many of the tensors as `pack` gives."""


@dataclass(frozen=True)
class _TensorLayout(Layout):
    def pack(self, value: Value) -> list[Tensor]:
        return [cast(Tensor, value)]

    def unpack(self, tensors: Iterator[Tensor]) -> Value:
        return next(tensors)


@dataclass(frozen=True)
class _SequenceLayout(Layout):
    dtype: DType
    shared: tuple[Segment, ...]
    """The segments that all the sequences start with. Only the others are packed."""

    def pack(self, value: Value) -> list[Tensor]:
        return self._pack_segments(cast(TensorSequence, value).segments[len(self.shared) :])

    def unpack(self, tensors: Iterator[Tensor]) -> Value:
        return TensorSequence(self.dtype, (*self.shared, *self._unpack_segments(tensors)))

    @abc.abstractmethod
    def _pack_segments(self, segments: Sequence[Segment]) -> list[Tensor]: ...

    @abc.abstractmethod
    def _unpack_segments(self, tensors: Iterator[Tensor]) -> Sequence[Segment]: ...


@dataclass(frozen=True)
class _ListLayout(_SequenceLayout):
    """For sequences of one static length, with one rank at each position."""

    length: int

    def _pack_segments(self, segments: Sequence[Segment]) -> list[Tensor]:
        return [cast(Single, segment).element for segment in segments]

    def _unpack_segments(self, tensors: Iterator[Tensor]) -> Sequence[Segment]:
        return [*map(Single, itertools.islice(tensors, self.length))]


@dataclass(frozen=True)
class _StackLayout(_SequenceLayout):
    """For sequences whose elements all have one shape."""

    shape: tuple[Size, ...]

    def _pack_segments(self, segments: Sequence[Segment]) -> list[Tensor]:
        return [as_stack(segments).rows if segments else zeros([0, *self.shape], self.dtype)]

    def _unpack_segments(self, tensors: Iterator[Tensor]) -> Sequence[Segment]:
        return [Stack(next(tensors))]


@dataclass(frozen=True)
class _RaggedLayout(_SequenceLayout):
    shape: ElementShape

    def _pack_segments(self, segments: Sequence[Segment]) -> list[Tensor]:
        return [*as_ragged(segments, self.shape, self.dtype).tensors]

    def _unpack_segments(self, tensors: Iterator[Tensor]) -> Sequence[Segment]:
        return [Ragged(next(tensors), next(tensors), self.shape)]


@dataclass(frozen=True)
class _AbsentLayout(Layout):
    """For optionals that are all known to be absent."""

    def pack(self, value: Value) -> list[Tensor]:
        return []

    def unpack(self, tensors: Iterator[Tensor]) -> Value:
        return OptionalValue(constant(False), None)


@dataclass(frozen=True)
class _OptionalLayout(Layout):
    content: Layout
    blank: Value = field(compare=False)
    """What is packed in place of a content that is absent."""

    def pack(self, value: Value) -> list[Tensor]:
        return [presence_of(value), *self.content.pack(_unchecked_content(value) or self.blank)]

    def unpack(self, tensors: Iterator[Tensor]) -> Value:
        return OptionalValue(next(tensors), self.content.unpack(tensors))


def layout_for(values: Sequence[Value], is_settled: IsSettled, what: str, *, is_carried: bool = False) -> Layout:
    """The most specific layout that all the values fit. `what` names them in an error."""
    if any(isinstance(value, OptionalValue) for value in values):
        contents = [*filter(None, map(_unchecked_content, values))]
        if not contents:
            return _AbsentLayout()
        blank = _blank_like(contents[0], is_settled)
        return _OptionalLayout(layout_for([*contents, blank], is_settled, what, is_carried=is_carried), blank)
    if all(isinstance(value, Tensor) for value in values):
        return _TensorLayout()
    if not all(isinstance(value, TensorSequence) for value in values):
        raise Malformed(f"{what} must be all tensors or all sequences, not {' and '.join(map(kind_of, values))}")
    return _sequence_layout(cast(Sequence[TensorSequence], values), is_settled, what, is_carried)


def _sequence_layout(sequences: Sequence[TensorSequence], is_settled: IsSettled, what: str, is_carried: bool) -> Layout:
    dtype, *others = dict.fromkeys(x.dtype for x in sequences if x.segments) or [sequences[-1].dtype]
    if others:
        raise Malformed(f"{what} must have one type, not {dtype} and {others[0]}")
    columns = zip(*(sequence.segments for sequence in sequences), strict=False)
    shared = [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]
    # A loop takes its few first elements in with the rest, so that its body reads from one segment.
    while is_carried and shared and isinstance(shared[-1], Single):
        shared.pop()
    tails = [sequence.segments[len(shared) :] for sequence in sequences]
    segments = [segment for tail in tails for segment in tail]
    ranks = {tuple(len(segment.shape) for segment in tail) for tail in tails}
    if len(ranks) == 1 and all(isinstance(segment, Single) for segment in segments):
        return _ListLayout(dtype, tuple(shared), len(tails[0]))
    shape = tuple(size if size is not None and is_settled(size) else None for size in common_shape(segments))
    if None not in shape and are_stacks_alike(segments):
        return _StackLayout(dtype, tuple(shared), cast(tuple[Size, ...], shape))
    return _RaggedLayout(dtype, tuple(shared), shape)


def _unchecked_content(value: Value) -> Value | None:
    return value.content if isinstance(value, OptionalValue) else value


def _blank_like(value: Value, is_settled: IsSettled) -> Value:
    """A value that holds little, and that keeps what is known in advance of this one's shapes."""
    if isinstance(value, Tensor):
        return zeros([size if is_settled(size) else 0 for size in value.shape], value.dtype)
    if isinstance(value, TensorSequence):
        return TensorSequence(value.dtype)
    return value


def pack(layouts: Sequence[Layout], values: Sequence[Value]) -> list[Tensor]:
    return [x for layout, value in zip(layouts, values, strict=True) for x in layout.pack(value)]


def unpack(layouts: Sequence[Layout], tensors: Sequence[Tensor]) -> list[Value]:
    remaining = iter(tensors)
    return [layout.unpack(remaining) for layout in layouts]


class PackedBranches(NamedTuple):
    """The results of two branches as tensors that correspond one to one. A tensor is its own packed form."""

    otherwise: list[Tensor]
    then: list[Tensor]
    unpack: Callable[[Sequence[Tensor]], list[Value]]
    """Makes the values of the `If` from one tensor for each pair."""


def pack_branches(otherwise: Sequence[Value], then: Sequence[Value], is_settled: IsSettled) -> PackedBranches:
    pairs = enumerate(zip(then, otherwise, strict=True))
    layouts = [layout_for(pair, is_settled, f"output {number} of its two branches") for number, pair in pairs]
    return PackedBranches(pack(layouts, otherwise), pack(layouts, then), lambda tensors: unpack(layouts, tensors))
