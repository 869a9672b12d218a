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

_FARTHEST = 2.0**30
"""A corner is cut to this many cells from the origin, so that it can become an integer."""


@operator()
def max_roi_pool(x: Tensor, regions: Tensor, bins: Sequence[int], scale: float = 1.0) -> Tensor:
    """Cut each region of `x` (N, C, H, W) into a grid of `bins`, and take the maximum of each, or 0 if it is empty.

    A row of `regions` holds the number of an image, and then the left, top, right and bottom cells, before `scale`.
    """
    op = "max_roi_pool"
    require_floats(op, x)
    if x.ndim != 4 or regions.ndim != 2 or len(bins) != 2 or min(bins) < 1:
        raise Error(f"{op}: it takes images of four axes, a matrix and two numbers of bins, not {x}, {regions}, {bins}")
    shape = [regions.shape[0], x.shape[1], *bins]
    checks = require_shape(regions.shape, [regions.shape[0], 5], f"{op}: the regions")
    checks += [require_elements(x.shape[axis], shape, f"{op}: the images are empty") for axis in (0, 2, 3)]
    s = Steps(op)
    result = s.filled(shape, expr.const(0, x.dtype))
    with s.loops(shape) as at:
        region, channel, row, column = at
        image, left, top, right, bottom = (regions[region, n].astype(DType.FLOAT32) for n in range(5))
        first_row, end_row = (s.scalar(n).value for n in _bin(top * scale, bottom * scale, row, bins[0], x.shape[2]))
        first, end = (s.scalar(n).value for n in _bin(left * scale, right * scale, column, bins[1], x.shape[3]))
        result[at] = expr.where((first_row < end_row) & (first < end), expr.const(-math.inf, x.dtype), 0)
        with (
            s.loop(x.shape[2], "row", until=lambda i: first_row + i >= end_row) as i,
            s.loop(x.shape[3], "column", until=lambda j: first + j >= end) as j,
        ):
            cell = x[image.astype(DType.INT64), channel, first_row + i, first + j]
            result[at] = expr.extreme("max", result[at], cell)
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
