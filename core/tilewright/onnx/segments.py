"""The forms in which tensors hold a stretch of a sequence. `ops/ragged.py` describes stacks, values and tables."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias, cast

from tilewright import ops
from tilewright.graph.fuse import MOST_INPUTS
from tilewright.ir.compute import compute
from tilewright.ir.dtype import DType
from tilewright.ir.expr import as_expr
from tilewright.ir.index import Size, abbreviated, ceil_div, minimum, volume
from tilewright.ir.tensor import Tensor, constant, size_from
from tilewright.ops import ragged
from tilewright.ops.definition import normalise_axis

ElementShape: TypeAlias = tuple[Size | None, ...]
"""The sizes that all of some tensors have, with None for an axis on which they may differ."""
_MOST_APPENDED = 4
"""A reader of one element chooses among the appended segments, so any more than this are copied together."""


class Segment(abc.ABC):
    """Some neighbouring elements of a sequence."""

    @property
    @abc.abstractmethod
    def length(self) -> Size:
        """The number of elements."""

    @property
    @abc.abstractmethod
    def shape(self) -> ElementShape:
        """What is known of the elements' shapes while compiling."""

    @property
    @abc.abstractmethod
    def tensors(self) -> Sequence[Tensor]:
        """The tensors that hold the elements."""

    @abc.abstractmethod
    def at(self, position: Size) -> Tensor:
        """One element. A position that is out of range fails the run."""

    @abc.abstractmethod
    def between(self, start: Size, stop: Size) -> Segment:
        """The elements from `start` on, short of `stop`."""

    @abc.abstractmethod
    def joined(self, axis: int, is_new_axis: bool) -> Tensor:
        """The elements concatenated along an axis, or stacked along a new one."""

    @abc.abstractmethod
    def flattened(self, start: Size, most_axes: int) -> tuple[Tensor, Tensor]:
        """The values and the table, with offsets that count from `start`."""


@dataclass(eq=False)
class Stack(Segment):
    """Elements of one shape, as the rows of a tensor."""

    rows: Tensor

    @property
    def length(self) -> Size:
        return self.rows.shape[0]

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.rows.shape[1:]

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [self.rows]

    def at(self, position: Size) -> Tensor:
        return ragged.row_at(ragged.appended_parts(self.rows), position)

    def between(self, start: Size, stop: Size) -> Segment:
        return Stack(ragged.rows_between(self.rows, start, stop))

    def joined(self, axis: int, is_new_axis: bool) -> Tensor:
        shape = self.shape
        axis = normalise_axis("concat", axis, len(shape) + is_new_axis)
        stacked = ops.transpose(self.rows, [*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1)])
        if is_new_axis:
            return stacked
        return ops.reshape(stacked, [*shape[:axis], volume([self.length, shape[axis]]), *shape[axis + 1 :]])

    def flattened(self, start: Size, most_axes: int) -> tuple[Tensor, Tensor]:
        return _flat(self.rows), ragged.regular_table(self.length, self.shape, start, most_axes)


class Single(Stack):
    """One element, which is a tensor of the graph like any other."""

    def __init__(self, element: Tensor) -> None:
        super().__init__(ops.expand_dims(element, 0))
        self.element = element

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [self.element]


@dataclass(eq=False)
class Ragged(Segment):
    """Elements of any shapes, end to end in a vector, with a table."""

    values: Tensor
    table: Tensor
    common: ElementShape

    @property
    def length(self) -> Size:
        return self.table.shape[0]

    @property
    def shape(self) -> ElementShape:
        return self.common

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [self.values, self.table]

    def at(self, position: Size) -> Tensor:
        def entry(column: int) -> Size:
            return ragged.entry_of(self.table, position, column, len(self.shape))

        shape = [entry(ragged.SIZES + axis) if size is None else size for axis, size in enumerate(self.shape)]
        return ragged.values_at(ragged.appended_parts(self.values), entry(ragged.OFFSET), shape)

    def between(self, start: Size, stop: Size) -> Segment:
        (total,) = self.values.shape
        first = 0 if start == 0 else ragged.offset_of(self.table, start, total)
        last = total if stop == self.length else ragged.offset_of(self.table, stop, total)
        table = ragged.moved_table(ragged.rows_between(self.table, start, stop), -first, len(self.shape))
        return Ragged(ragged.rows_between(self.values, first, last), table, self.shape)

    def joined(self, axis: int, is_new_axis: bool) -> Tensor:
        rank = len(self.shape)
        axis = normalise_axis("concat", axis, rank + is_new_axis)
        unknown = [n for n, size in enumerate(self.shape) if size is None and (is_new_axis or n != axis)]
        shape = [
            ragged.largest_entry(self.table, ragged.SIZES + n) if n in unknown else size
            for n, size in enumerate(self.shape)
        ]
        message = "to be joined, the elements of a sequence must have one shape"
        message += "" if is_new_axis else f" except on axis {axis}"
        values = ragged.only_if(ragged.are_alike(self.table, rank, unknown), self.values, message)
        if None not in shape:
            return Stack(ops.reshape(values, [self.length, *cast(list[Size], shape)])).joined(axis, is_new_axis)
        before = cast(list[Size], shape[:axis])
        after = cast(list[Size], shape[axis + 1 :])
        lengths = ops.take(self.table, constant(ragged.SIZES + axis), 1)
        total = size_from(ops.sum(lengths))
        if (outer := volume(before)) != 1:
            rows = ragged.rows_of_joined(*_spread(lengths, total), outer)
            values = ops.take(ops.reshape(values, [volume([outer, total]), volume(after)]), rows)
        return ops.reshape(values, [*before, total, *after])

    def flattened(self, start: Size, most_axes: int) -> tuple[Tensor, Tensor]:
        if start == 0 and most_axes == len(self.shape):
            return self.values, self.table
        return self.values, ragged.moved_table(self.table, start, most_axes)


@dataclass(eq=False)
class Chunks(Segment):
    """A tensor cut along an axis into elements of one positive size, of which the last may fall short."""

    whole: Tensor
    axis: int
    size: Size

    @property
    def length(self) -> Size:
        return ceil_div(self.whole.shape[self.axis], self.size)

    @property
    def shape(self) -> ElementShape:
        return (*self.whole.shape[: self.axis], None, *self.whole.shape[self.axis + 1 :])

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [self.whole]

    def at(self, position: Size) -> Tensor:
        return ragged.chunk_at(self.whole, self.axis, self.size, position)

    def between(self, start: Size, stop: Size) -> Segment:
        return self._as_ragged().between(start, stop)

    def joined(self, axis: int, is_new_axis: bool) -> Tensor:
        if not is_new_axis and normalise_axis("concat", axis, self.whole.ndim) == self.axis:
            return self.whole
        return self._as_ragged().joined(axis, is_new_axis)

    def flattened(self, start: Size, most_axes: int) -> tuple[Tensor, Tensor]:
        return self._as_ragged().flattened(start, most_axes)

    def _as_ragged(self) -> Ragged:
        total = self.whole.shape[self.axis]
        lengths = compute([self.length], lambda n: as_expr(minimum(self.size, total - n * self.size)), name="lengths")
        return pieces(self.whole, self.axis, lengths)


def pieces(x: Tensor, axis: int, lengths: Tensor) -> Ragged:
    """Cut `x` along an axis. The int64 `lengths` must not be negative, and must add up to the axis's size."""
    before = x.shape[:axis]
    after = x.shape[axis + 1 :]
    total = x.shape[axis]
    table = ragged.pieces_table(ops.cumsum(lengths, exclusive=True), lengths, x.shape, axis)
    if (outer := volume(before)) != 1:
        rows = ragged.rows_of_pieces(*_spread(lengths, total), outer)
        x = ops.take(ops.reshape(x, [volume([outer, total]), volume(after)]), rows)
    return Ragged(_flat(x), table, (*before, None, *after))


def _spread(lengths: Tensor, total: Size) -> tuple[Tensor, Tensor]:
    """For each of the `total` positions that pieces of these lengths cover: the start and the length of its piece."""
    ends = ops.cumsum(lengths)
    ones = ops.broadcast_to(constant(1), lengths.shape)
    ending_here = ops.scatter_along_axis(zeros([total + 1], DType.INT64), ends, ones, reduction="add")
    owners = ragged.rows_between(ops.cumsum(ending_here), 0, total)
    return ops.take(ops.subtract(ends, lengths), owners), ops.take(lengths, owners)


def common_shape(segments: Sequence[Segment]) -> ElementShape:
    """The sizes that the elements of all these segments have. One of a lower rank is filled up with ones."""
    axes = itertools.zip_longest(*(segment.shape for segment in segments), fillvalue=1)
    return tuple(first if all(size == first for size in others) else None for first, *others in axes)


def are_stacks_alike(segments: Sequence[Segment]) -> bool:
    """Whether the segments make up one stack."""
    return all(isinstance(segment, Stack) and segment.shape == segments[0].shape for segment in segments)


def as_stack(segments: Sequence[Segment]) -> Stack:
    """Join one or more segments for which `are_stacks_alike` holds."""
    return Stack(_end_to_end(segments, [cast(Stack, segment).rows for segment in segments]))


def as_ragged(segments: Sequence[Segment], shape: ElementShape, dtype: DType) -> Ragged:
    """Join any segments. `shape` holds for all their elements."""
    if not segments:
        return Ragged(zeros([0], dtype), zeros([0, ragged.SIZES + len(shape)], DType.INT64), shape)
    vectors = []
    tables = []
    start: Size = 0
    for segment in segments:
        values, table = segment.flattened(start, len(shape))
        vectors.append(values)
        tables.append(table)
        start = abbreviated(start + values.shape[0])
    return Ragged(_end_to_end(segments, vectors), _end_to_end(segments, tables), shape)


def _end_to_end(segments: Sequence[Segment], parts: Sequence[Tensor]) -> Tensor:
    """Join a tensor for each segment. A segment that may be long is appended to, so that a loop need not copy it."""
    groups: list[Tensor] = []
    for is_single, group in itertools.groupby(zip(segments, parts, strict=True), lambda x: isinstance(x[0], Single)):
        members = [part for _, part in group]
        groups += [concatenated(members, 0)] if is_single else members
    if len(groups) > _MOST_APPENDED:
        groups[1:] = [concatenated(groups[1:], 0)]
    result = groups.pop()
    for group_before in reversed(groups):
        result = ragged.append(group_before, result)
    return result


def concatenated(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenate any number of tensors, in steps that each have few enough inputs for one kernel."""
    while len(parts) > MOST_INPUTS:
        parts = [ops.concat(parts[first : first + MOST_INPUTS], axis) for first in range(0, len(parts), MOST_INPUTS)]
    return ops.concat(parts, axis)


def zeros(shape: Sequence[Size], dtype: DType) -> Tensor:
    return ops.broadcast_to(constant(0, dtype), shape)


def _flat(x: Tensor) -> Tensor:
    return ops.reshape(x, [volume(x.shape)])
