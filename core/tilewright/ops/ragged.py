"""Operators on a list of tensors whose number is open.

Tensors of one shape are the rows of a stack. Others lie end to end in one vector of values, and a table has a row for
each: its offset in the vector, its rank, and its sizes, filled up with ones.

    [[1, 2], [3, 4]], [5, 6, 7]    ->    values [1, 2, 3, 4, 5, 6, 7]
                                         table  [[0, 2, 2, 2], [4, 1, 3, 1]]
"""

from collections.abc import Sequence

from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute, require
from tilewright.ir.division import ravel
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index, ceil_div, minimum, volume
from tilewright.ir.tensor import Check, Tensor, size_from
from tilewright.ops.definition import operator
from tilewright.ops.movement import concat

OFFSET = 0
RANK = 1
SIZES = 2
"""The first of a table's columns of sizes."""


@operator()
def append(x: Tensor, more: Tensor) -> Tensor:
    """`x` and then `more`, along the first axis. If a loop carries `x` and hands on the result, `x` is not copied."""
    return concat([x, more])


def appended_parts(x: Tensor) -> list[Tensor]:
    """The tensors that were appended to each other to make `x`. A reader of a few rows need not wait for a copy."""
    if x.call is None or x.call.op != "append":
        return [x]
    return [part for source in x.call.inputs for part in appended_parts(source)]


def _load(parts: Sequence[Tensor], row: Index, *rest: Index | int) -> Expr:
    """An element of the tensor that these parts make up along their first axis."""
    first, *others = parts
    if not others:
        return first[row, *rest]
    return expr.where(row < first.shape[0], first[row, *rest], _load(others, row - first.shape[0], *rest))


def _row_count(parts: Sequence[Tensor]) -> Size:
    return sum(part.shape[0] for part in parts)


def require_position(position: Size, length: Size) -> Check:
    """Check that a sequence of this length has an element at this position."""
    is_inside = (as_index(position) >= 0) & (as_index(position) < length)
    return require(is_inside, f"the position {position} is out of range for a sequence of length {length}")


@operator()
def rows_between(x: Tensor, start: Size, stop: Size) -> Tensor:
    """`x[start:stop]`, where bounds that are out of range fail the run."""
    is_inside = (as_index(start) >= 0) & (as_index(start) <= stop) & (as_index(stop) <= x.shape[0])
    check = require(is_inside, f"a position is out of range for a sequence of length {x.shape[0]}")
    shape = [stop - start, *x.shape[1:]]
    return compute(shape, lambda *at: x[at[0] + start, *at[1:]], name="rows_between", checks=[check], in_bounds=True)


@operator()
def row_at(parts: Sequence[Tensor], position: Size) -> Tensor:
    """One row of the stack that these parts make up."""
    check = require_position(position, _row_count(parts))
    row = as_index(position)
    return compute(parts[0].shape[1:], lambda *at: _load(parts, row, *at), name="row", checks=[check], in_bounds=True)


@operator()
def values_at(parts: Sequence[Tensor], offset: Size, shape: Sequence[Size]) -> Tensor:
    """The tensor that starts at an offset in the vector that these parts make up."""
    fits = as_index(offset) + volume(shape) <= _row_count(parts)
    check = require(fits, "the table of a sequence reaches past its values")

    def element(*at: Index) -> Expr:
        return _load(parts, ravel(at, shape) + offset)

    return compute(shape, element, name="values_at", checks=[check], in_bounds=True)


@operator()
def regular_table(count: Size, shape: Sequence[Size], start: Size, most_axes: int) -> Tensor:
    """The table of so many tensors of one shape, the first of which is at the offset `start`."""

    def entry(row: Index, column: Index) -> Expr:
        return expr.pick(column, [row * volume(shape) + start, len(shape), *shape, 1])

    return compute([count, SIZES + most_axes], entry, name="table")


@operator()
def pieces_table(starts: Tensor, lengths: Tensor, shape: Sequence[Size], axis: int) -> Tensor:
    """The table of the pieces that a tensor of this shape is cut into along an axis."""
    slice_volume = volume([*shape[:axis], *shape[axis + 1 :]])

    def entry(row: Index, column: Index) -> Expr:
        sizes = [*shape[:axis], lengths[row], *shape[axis + 1 :]]
        return expr.pick(column, [starts[row] * slice_volume, len(shape), *sizes])

    return compute([lengths.shape[0], SIZES + len(shape)], entry, name="table", in_bounds=True)


@operator()
def moved_table(table: Tensor, shift: Size, most_axes: int) -> Tensor:
    """The table with `shift` added to its offsets, and with columns for so many axes."""

    def entry(row: Index, column: Index) -> Expr:
        return expr.where(column < table.shape[1], table[row, column], 1) + expr.where(column <= OFFSET, shift, 0)

    return compute([table.shape[0], SIZES + most_axes], entry, name="table", in_bounds=True)


def offset_of(table: Tensor, position: Size, total: Size) -> Size:
    """Where the element at a position starts among `total` values. The position after the last gives `total`."""
    row = as_index(position)

    def offset() -> Expr:
        return expr.where((row >= 0) & (row < table.shape[0]), table[row, OFFSET], total)

    return size_from(compute([], offset, name="offset", in_bounds=True), "the table of a sequence is damaged")


def entry_of(table: Tensor, position: Size, column: int, rank: int) -> Size:
    """The offset or a size of one element. A run fails unless the element has this rank."""
    parts = appended_parts(table)
    row = as_index(position)

    def entry() -> Expr:
        return expr.where(expr.equal(_load(parts, row, RANK), rank), _load(parts, row, column), -1)

    count = compute([], entry, name="element", checks=[require_position(position, table.shape[0])], in_bounds=True)
    return size_from(count, f"a sequence mixes ranks, so only its elements of rank {rank} can be read at run time")


def largest_entry(table: Tensor, column: int) -> Size:
    """The largest size in a column of the table, or 0 if it has no rows."""
    row = reduction.reduce_axis(table.shape[0])
    return size_from(
        compute([], lambda: expr.extreme("max", reduction.max(table[row, column], over=row), 0), name="size")
    )


def are_alike(table: Tensor, rank: int, axes: Sequence[int]) -> Tensor:
    """Whether all the elements have this rank, and agree on the sizes of these axes."""
    row = reduction.reduce_axis(table.shape[0])
    agreements = [expr.equal(table[row, SIZES + axis], table[0, SIZES + axis]) for axis in axes]
    differs = ~expr.all_of([expr.equal(table[row, RANK], rank), *agreements])
    return compute([], lambda: reduction.sum(differs.astype(DType.INT64), over=row) < 1, name="alike", in_bounds=True)


def size_if(condition: Tensor, size: Size, message: str) -> Size:
    """The same size, but a run that needs it fails with the message unless the 0-d condition holds."""
    return size_from(compute([], lambda: expr.where(condition[()], size, -1), name="checked"), message)


def only_if(condition: Tensor, x: Tensor, message: str) -> Tensor:
    """The same tensor, but a run that needs it fails with the message unless the 0-d condition holds."""
    return requiring(x, as_index(size_if(condition, 0, message)) < 1, message)


@operator()
def requiring(x: Tensor, condition: Expr, message: str) -> Tensor:
    """The same tensor, but a run that needs it fails with the message unless a condition on sizes holds."""
    return compute(x.shape, lambda *at: x[at], name="requiring", checks=[require(condition, message)], in_bounds=True)


@operator()
def rows_of_joined(starts: Tensor, lengths: Tensor, outer: Size) -> Tensor:
    """For pieces `[outer, length, inner]` that lie end to end: which of their rows goes where when they are joined.

    `starts` and `lengths` hold, for each position along the joined axis, those of the piece that has the position.
    """

    def row(before: Index, position: Index) -> Expr:
        return starts[position] * (outer - 1) + lengths[position] * before + position

    return compute([outer, starts.shape[0]], row, name="rows", in_bounds=True)


@operator()
def rows_of_pieces(starts: Tensor, lengths: Tensor, outer: Size) -> Tensor:
    """The inverse of `rows_of_joined`: which row of the whole each row of the pieces is."""
    (total,) = starts.shape

    def row(position: Index, within: Index) -> Expr:
        start = starts[position]
        length = lengths[position]
        in_piece = (position - start) * outer + within
        before = in_piece / length
        return before * total + start + in_piece - before * length

    return compute([total, outer], row, name="rows", in_bounds=True)


@operator()
def chunk_at(x: Tensor, axis: int, size: Size, position: Size) -> Tensor:
    """One of the chunks of this size that an axis is cut into. The last chunk holds what is left."""
    check = require_position(position, ceil_div(x.shape[axis], size))
    start = as_index(position) * size
    shape = [*x.shape[:axis], minimum(size, x.shape[axis] - start), *x.shape[axis + 1 :]]

    def element(*at: Index) -> Expr:
        return x[*at[:axis], at[axis] + start, *at[axis + 1 :]]

    return compute(shape, element, name="chunk", checks=[check], in_bounds=True)
