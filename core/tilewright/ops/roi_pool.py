"""Max pooling over regions of interest, as in Fast R-CNN."""

import math
from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.compute import require_shape
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size
from tilewright.ir.serial import Steps
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import operator, require_floats
from tilewright.ops.indexing import require_elements
from tilewright.ops.movement import transpose

_FARTHEST = 2.0**30
"""A corner is cut to this many cells from the origin, so that it can become an integer."""


def max_roi_pool(x: Tensor, regions: Tensor, bins: Sequence[int], scale: float = 1.0) -> Tensor:
    """Cut each region of `x` (N, C, H, W) into a grid of `bins`, and take the maximum of each, or 0 if it is empty.

    A row of `regions` holds the number of an image, and then the left, top, right and bottom cells, before `scale`.
    """
    op = "max_roi_pool"
    require_floats(op, x)
    if x.ndim != 4 or regions.ndim != 2 or len(bins) != 2 or min(bins) < 1:
        raise Error(f"{op}: it takes images of four axes, a matrix and two numbers of bins, not {x}, {regions}, {bins}")
    return transpose(_pooled(transpose(x, [0, 2, 3, 1]), regions, bins, scale), [0, 3, 1, 2])


@operator("max_roi_pool")
def _pooled(x: Tensor, regions: Tensor, bins: Sequence[int], scale: float) -> Tensor:
    """The data and the result have their channels last, since all the channels have the same bins."""
    op = "max_roi_pool"
    _, height, width, channels = x.shape
    shape = [regions.shape[0], *bins, channels]
    checks = require_shape(regions.shape, [regions.shape[0], 5], f"{op}: the regions")
    checks += [require_elements(x.shape[axis], shape, f"{op}: the images are empty") for axis in (0, 1, 2)]
    s = Steps(op)
    result = s.filled(shape, expr.const(0, x.dtype))
    with s.loops(shape[:-1]) as at:
        region, row, column = at
        image, left, top, right, bottom = (regions[region, n].astype(DType.FLOAT32) for n in range(5))
        first_row, end_row = (s.scalar(n).value for n in _bin(top * scale, bottom * scale, row, bins[0], height))
        first, end = (s.scalar(n).value for n in _bin(left * scale, right * scale, column, bins[1], width))
        with s.loop(channels) as c:
            result[*at, c] = expr.where((first_row < end_row) & (first < end), expr.const(-math.inf, x.dtype), 0)
        with (
            s.loop(height, "row", until=lambda i: first_row + i >= end_row) as i,
            s.loop(width, "column", until=lambda j: first + j >= end) as j,
            s.loop(channels) as c,
        ):
            cell = x[image.astype(DType.INT64), first_row + i, first + j, c]
            result[*at, c] = expr.extreme("max", result[*at, c], cell)
    return s.result(result, checks=checks)


def _bin(low: Expr, high: Expr, number: Index, count: int, size: Size) -> list[Expr]:
    """The first cell of one of a region's bins along an axis, and the cell after its last."""
    start = _nearest(low)
    width = expr.extreme("max", _nearest(high) - start + 1, 1) / count
    position = expr.as_expr(number).astype(DType.FLOAT32)
    edges = [expr.function("floor", position * width), expr.function("ceil", (position + 1) * width)]
    return [expr.extreme("min", expr.extreme("max", (start + edge).astype(DType.INT64), 0), size) for edge in edges]


def _nearest(value: Expr) -> Expr:
    """Round to a whole number, with halves away from zero."""
    magnitude = expr.extreme("min", expr.function("floor", abs(expr.rounded(value)) + 0.5), _FARTHEST)
    return expr.where(value < 0, -magnitude, magnitude)
