"""Operators on attention's cache of keys or values, whose shape is (batch, heads, rows, head size)."""

from tilewright.ir import expr, index
from tilewright.ir.compute import compute, require_shape
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Site, Size, as_index, checked
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import operator, require_same_dtype


def _count(value: Expr, most: Size, message: str) -> Index:
    """A number from data. A run fails unless it is between 0 and `most`."""
    return checked(value.astype(DType.INT64), as_index(most) + 1, Site(message))


def _row_or_zero(x: Tensor, entry: Index, head: Index, row: Index, column: Index) -> Expr:
    """Read the nearest row that exists. A tensor with no rows gives 0."""
    rows = as_index(x.shape[2])
    return expr.where(rows > 0, x[entry, head, index.maximum(index.minimum(row, rows - 1), 0), column], 0)


@operator()
def checked_lengths(lengths: Tensor, most: Size, message: str) -> Tensor:
    """The same integers. A run fails with this message unless each is between 0 and `most`."""

    def element(*at: Index) -> Expr:
        return _count(lengths[at], most, message).astype(lengths.dtype)

    return compute(lengths.shape, element, name="lengths", in_bounds=True)


@operator()
def append_to_cache(past: Tensor, new: Tensor, kept: Tensor, rows: Size, *, clears_rest: bool) -> Tensor:
    """A cache of `rows` rows, in which each entry has its first `kept[entry]` rows of `past`, and then those of `new`.

    The rows after these hold zeros, or else what they hold in `past`.
    """
    require_same_dtype("append_to_cache", past, new)
    batch, heads, added, width = new.shape
    checks = require_shape(past.shape, [batch, heads, past.shape[2], width], "the cache")
    checks += require_shape(kept.shape, [batch], "the lengths of the cache")
    message = f"a cache of {past.shape[2]} rows is shorter than the lengths that are given for it"

    def element(entry: Index, head: Index, row: Index, column: Index) -> Expr:
        start = _count(kept[entry], past.shape[2], message)
        old = _row_or_zero(past, entry, head, row, column)
        appended = _row_or_zero(new, entry, head, row - start, column)
        return expr.where(row < start, old, expr.where(row < start + added, appended, 0 if clears_rest else old))

    return compute([batch, heads, rows, width], element, name="cache", checks=checks, in_bounds=True)


@operator()
def rows_from_beams(cache: Tensor, sources: Tensor, past: Size, rows: Size) -> Tensor:
    """The first `rows` rows of a cache whose entries are the beams of a search.

    `sources` is (searches, beams, capacity). It names the beam that holds each of an entry's first `past` rows.
    """
    batch, heads, capacity, width = cache.shape
    beams = index.maximum(sources.shape[1], 1)
    checks = require_shape(sources.shape, [as_index(batch) // beams, beams, capacity], "the cache's indirection")
    checks += require_shape([sources.shape[0] * beams], [batch], "the beams of all searches")
    message = "the cache's indirection names a beam that does not exist"

    def element(entry: Index, head: Index, row: Index, column: Index) -> Expr:
        search = entry // beams
        own = entry % beams
        beam = expr.where(row < past, sources[search, own, row], own.astype(sources.dtype))
        return cache[search * beams + _count(beam, beams - 1, message), head, row, column]

    return compute([batch, heads, rows, width], element, name="beams", checks=checks)
