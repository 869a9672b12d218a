"""Masks and biases on attention's scores, in forms that the fused kernel reads without a tensor of every score."""

from collections.abc import Sequence

from tilewright.ir import expr, index, reduction
from tilewright.ir.compute import compute, require, require_equal
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index
from tilewright.ir.tensor import Tensor
from tilewright.ops.broadcast import broadcast_positions, map_elements
from tilewright.ops.definition import operator


@operator(elementwise=True)
def mask_outside_span(scores: Tensor, keys: Tensor, first: Tensor | int, end: Tensor, fill: float) -> Tensor:
    """Keep the scores whose key's number is at least `first` and under `end`, and put `fill` in place of the others."""

    def element(score: Expr, key: Expr, low: Expr | int, high: Expr) -> Expr:
        return expr.where((key >= low) & (key < high), score, fill)

    return map_elements("mask_outside_span", element, scores, keys, first, end)


@operator()
def bias_of_grouped_heads(bias: Tensor, shape: Sequence[Size], group: int) -> Tensor:
    """Arrange a bias that broadcasts over the batch and the heads of `shape`, which is (batch, heads, queries, keys).

    The heads are taken `group` at a time. The result has a matrix for each group, in which each query has a row for
    each head of the group. It keeps the axes of size 1 that the bias has for the batch or the heads.
    """
    batch, heads, queries, keys = shape
    message = f"an attention bias of shape {list(bias.shape)} does not suit scores of shape {list(shape)}"
    checks = [require(bias.ndim == 4, message)]
    for size, full in zip(bias.shape[:2], shape, strict=False):
        checks.append(require(expr.equal(size, 1) | expr.equal(size, full), message))
    checks += [require_equal(bias.shape[2], queries, message), require_equal(bias.shape[3], keys, message)]

    def element(entry: Index, matrix: Index, row: Index, key: Index) -> Expr:
        leading = broadcast_positions(bias.shape[:2], (batch, heads), [entry, matrix * group + row % group])
        return bias[*leading, row // group, key]

    entries = 1 if bias.shape[0] == 1 else batch
    matrices = 1 if bias.shape[1] == 1 else as_index(heads) // group
    return compute([entries, matrices, queries * group, keys], element, name="bias", checks=checks, in_bounds=True)


@operator()
def bias_of_padding(mask: Tensor, batch: Size, queries: Size, keys: Size, fill: float, dtype: DType) -> Tensor:
    """The bias that adds `fill` to the scores of padded keys, for all heads. The mask holds integers, in one form of:

    (batch,)                 The number of keys in each entry. The rest are padding.
    (2 * batch,)             Those numbers, and then the first key of each entry that is not padding.
    (3 * batch + 2,)         Those numbers, and then offsets into packed sequences, which are not read.
    (batch, keys)            A value that is not positive marks padding.
    (batch, queries, keys)   The same, for each query.
    (batch or 1, 1)          Nothing is padding.
    """
    message = f"a mask of shape {list(mask.shape)} does not suit {batch} entries of {queries} queries and {keys} keys"
    checks = [require(1 <= mask.ndim <= 3, message)]
    length = as_index(mask.shape[0])
    width = as_index(mask.shape[-1])
    if mask.ndim == 1:
        fits = expr.equal(length, batch) | expr.equal(length, 2 * batch) | expr.equal(length, 3 * batch + 2)
    elif mask.ndim == 2:
        is_whole = expr.equal(length, batch) & expr.equal(width, keys)
        fits = is_whole | (expr.equal(width, 1) & (expr.equal(length, batch) | expr.equal(length, 1)))
    else:
        fits = expr.all_of(map(expr.equal, mask.shape, (batch, queries, keys)))
    checks.append(require(fits, message))

    def is_kept(entry: Index, query: Index, key: Index) -> Expr:
        if mask.ndim == 3:
            return mask[entry, query, key] > 0
        if mask.ndim == 2:
            return (width < 2) | (mask[index.minimum(entry, length - 1), index.minimum(key, width - 1)] > 0)
        start = expr.where(expr.equal(length, 2 * batch), mask[index.minimum(batch + entry, length - 1)], 0)
        return (key.astype(mask.dtype) >= start) & (key.astype(mask.dtype) < mask[entry])

    def element(entry: Index, _: Index, query: Index, key: Index) -> Expr:
        return expr.where(is_kept(entry, query, key), expr.const(0, dtype), expr.const(fill, dtype))

    shape = [batch, 1, queries if mask.ndim == 3 else 1, keys]
    return compute(shape, element, name="padding", checks=checks, in_bounds=True)


@operator()
def blocks_of_sparse_rows(starts: Tensor, columns: Tensor) -> Tensor:
    """Which blocks of scores each layout keeps, as bools of (layouts, blocks, blocks).

    The layouts are in compressed rows: those of a row are in `columns[layout, starts[layout, row] : next start]`.
    """
    layouts = columns.shape[0]
    blocks = as_index(starts.shape[1]) - 1
    checks = [require_equal(starts.shape[0], layouts, "the rows and the columns must be of as many layouts")]
    nth = reduction.reduce_axis(blocks, "nth")

    def element(layout: Index, row: Index, column: Index) -> Expr:
        entry = starts[layout, row] + nth.astype(starts.dtype)
        is_in_row = entry < starts[layout, row + 1]
        is_hit = is_in_row & expr.equal(columns[layout, expr.where(is_in_row, entry, 0)], column.astype(columns.dtype))
        return reduction.max(is_hit.astype(DType.INT32), over=nth) > 0

    return compute([layouts, blocks, blocks], element, name="layouts", checks=checks)
