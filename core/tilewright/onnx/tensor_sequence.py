"""A sequence of tensors, as the importer holds it.

A sequence is a few segments, one after another. While its length is static and its positions are constant, each segment
is one tensor, so the sequence is a Python list and costs a run nothing. Appending adds a segment and copies none.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, as_size
from tilewright.ir.tensor import Tensor
from tilewright.onnx.segments import Segment, Single, are_stacks_alike, as_ragged, as_stack, common_shape, concatenated
from tilewright.onnx.values import Container
from tilewright.ops.definition import normalise_axis
from tilewright.ops.movement import expand_dims
from tilewright.ops.ragged import requiring


@dataclass(frozen=True, eq=False)
class TensorSequence(Container):
    """The positions that its methods take count from the front. One that is out of range fails the run."""

    dtype: DType
    segments: tuple[Segment, ...] = ()
    kind = "a sequence"

    @staticmethod
    def of(dtype: DType, elements: Iterable[Tensor]) -> TensorSequence:
        return TensorSequence(dtype, tuple(map(Single, elements)))

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [x for segment in self.segments for x in segment.tensors]

    @functools.cached_property
    def elements(self) -> list[Tensor] | None:
        """The sequence as a list, or None unless each element is a tensor of its own."""
        singles = [segment.element for segment in self.segments if isinstance(segment, Single)]
        return singles if len(singles) == len(self.segments) else None

    @functools.cached_property
    def _starts(self) -> list[Size]:
        """The position at which each segment starts, and then the length."""
        starts: list[Size] = [0]
        for segment in self.segments:
            starts.append(as_size(starts[-1] + segment.length))
        return starts

    @property
    def length(self) -> Size:
        return self._starts[-1]

    @functools.cached_property
    def whole(self) -> Segment:
        """All the elements as one segment."""
        if not self.segments:
            raise Error("the sequence is empty")
        if len(self.segments) == 1:
            return self.segments[0]
        if are_stacks_alike(self.segments):
            return as_stack(self.segments)
        return as_ragged(self.segments, common_shape(self.segments), self.dtype)

    def at(self, position: Size) -> Tensor:
        for start, segment in zip(self._starts, self.segments, strict=False):
            if start == position and isinstance(segment, Single):
                return segment.element
        return self.whole.at(position)

    def inserted(self, position: Size, element: Tensor) -> TensorSequence:
        if not self.segments and position != 0:
            message = "the position is out of range for an empty sequence"
            return TensorSequence.of(self.dtype, [requiring(element, expr.equal(position, 0), message)])
        return TensorSequence(self.dtype, (*self._before(position), Single(element), *self._from(position)))

    def erased(self, position: Size) -> TensorSequence:
        return TensorSequence(self.dtype, (*self._before(position), *self._from(as_size(position + 1))))

    def _before(self, position: Size) -> Sequence[Segment]:
        if position in self._starts:
            return self.segments[: self._starts.index(position)]
        return [self.whole.between(0, position)]

    def _from(self, position: Size) -> Sequence[Segment]:
        if position in self._starts:
            return self.segments[self._starts.index(position) :]
        return [self.whole.between(position, self.length)]

    def joined(self, axis: int, is_new_axis: bool) -> Tensor:
        """The elements concatenated along an axis, or stacked along a new one."""
        if not self.elements:
            return self.whole.joined(axis, is_new_axis)
        axis = normalise_axis("concat", axis, self.elements[0].ndim + is_new_axis)
        return concatenated([expand_dims(x, axis) if is_new_axis else x for x in self.elements], axis)
