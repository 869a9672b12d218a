"""Operators that read an image between its cells, at places that come from data."""

import functools
import itertools
import math
from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute, require, require_equal
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, as_expr, extreme, function, where
from tilewright.ir.index import Index, Size, as_index, volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Check, Tensor, size_from
from tilewright.ops.definition import operator, require_tensors
from tilewright.ops.movement import transpose
from tilewright.ops.resizing import as_cell, clamped, weights_between
from tilewright.ops.windows import Ints, per_axis

_MOST_SAMPLES = 4096
"""The limit on the samples along one side of one bin."""
_LEAST_CHANNELS = 8
"""So many channels are worth putting last, where neighbours in memory share their places and their weights."""


@operator(composite=True, exact=["grid"])
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str = "linear", padding: str = "zeros", align_corners: bool = False
) -> Tensor:
    """Sample (N, C, ...) data at a grid of (N, ..., axes) places, which run from -1 to 1 and list the last axis first.

    `mode` is "nearest", "linear" or "cubic". `padding` is "zeros", "border" or "reflection".
    """
    rank = x.ndim - 2
    if mode not in ("nearest", "linear", "cubic") or padding not in ("zeros", "border", "reflection"):
        raise Error(f"grid_sample: there is no mode '{mode}' with padding '{padding}'")
    if not grid.dtype.is_float or not (x.dtype.is_float or mode == "nearest"):
        raise Error(f"grid_sample: the mode '{mode}' does not take {x.dtype} with a grid of {grid.dtype}; cast them")
    misfit = f"grid_sample: a grid of {list(grid.shape)} does not fit data of {list(x.shape)}, with 1 to 3 spatial axes"
    checks = [require(1 <= rank <= 3 and grid.ndim == x.ndim, misfit), require_equal(grid.shape[-1], rank, misfit)]
    checks += [require_equal(grid.shape[0], x.shape[0], misfit), require(as_index(volume(x.shape[2:])) > 0, misfit)]
    sampled = functools.partial(_grid_samples, mode=mode, padding=padding, align_corners=align_corners, checks=checks)
    if typical(x.shape[1]) < _LEAST_CHANNELS:
        return sampled(x, grid, channel_axis=1)
    samples = sampled(transpose(x, [0, *range(2, x.ndim), 1]), grid, channel_axis=x.ndim - 1)
    return transpose(samples, [0, x.ndim - 1, *range(1, x.ndim - 1)])


@operator("grid_samples", exact=["grid"])
def _grid_samples(
    x: Tensor, grid: Tensor, *, channel_axis: int, mode: str, padding: str, align_corners: bool, checks: Sequence[Check]
) -> Tensor:
    """`grid_sample`, with the channels of the data and of the result on some axis."""
    rank = x.ndim - 2
    wide = x.dtype.widened if x.dtype.is_float else DType.FLOAT32
    sides = [*x.shape[1:channel_axis], *x.shape[channel_axis + 1 :]]

    def reflected(place: Expr, size: Index) -> Expr:
        margin, span = (0, size - 1) if align_corners else (0.5, size)
        period = as_expr(span * 2).astype(wide)
        folded = abs(place + margin) - function("floor", abs(place + margin) / extreme("max", period, 1)) * period
        return extreme("min", folded, period - folded) - margin

    def taps(at: Sequence[Index], axis: int) -> list[tuple[Expr, Expr, Expr]]:
        """The cells that a sample reads along one axis. Each comes with whether it counts, and its weight."""
        size = as_index(sides[axis])
        unit = grid[*at, rank - 1 - axis].astype(wide) + 1
        place = unit * 0.5 * (size - 1) if align_corners else (unit * size - 1) * 0.5
        if mode != "cubic" and padding != "zeros":
            place = clamped(place if padding == "border" else reflected(place, size), size - 1)
        low = function("round" if mode == "nearest" else "floor", place)
        weights = {0: expr.const(1, wide)} if mode == "nearest" else weights_between(mode, place - low)
        result = []
        for tap, weight in weights.items():
            cell = as_cell(reflected(low + tap, size) if mode == "cubic" and padding == "reflection" else low + tap)
            counts = (cell >= 0) & (cell < size) if padding == "zeros" else expr.TRUE
            result.append((clamped(cell, size - 1), counts, weight))
        return result

    def element(*at: Index) -> Expr:
        each = [taps([*at[:channel_axis], *at[channel_axis + 1 :]], axis) for axis in range(rank)]

        def sample(cells: list[Expr]) -> Expr:
            if len(cells) == rank:
                cell = x[at[0], *cells[: channel_axis - 1], at[channel_axis], *cells[channel_axis - 1 :]]
                return cell if mode == "nearest" else cell.astype(wide)
            values = [(counts, sample([*cells, cell]), weight) for cell, counts, weight in each[len(cells)]]
            terms = [where(counts, value if mode == "nearest" else value * w, 0) for counts, value, w in values]
            return sum(terms[1:], terms[0])

        return sample([]).astype(x.dtype)

    shape = [x.shape[0], *grid.shape[1:channel_axis], x.shape[channel_axis], *grid.shape[channel_axis:-1]]
    return compute(shape, element, name="grid_sample", checks=checks, in_bounds=True)


def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    size: Ints,
    *,
    scale: float = 1.0,
    samples: int = 0,
    half_pixel: bool = True,
    mode: str = "avg",
) -> Tensor:
    """Cut each box (x1, y1, x2, y2) of NCHW data into bins, and pool bilinear samples in each, as ONNX's RoiAlign does.

    `images` says which image each box is in. A bin has `samples` along each side, or with 0 about one for each cell.
    """
    require_tensors("roi_align", x=x, boxes=boxes, images=images)
    if (x.ndim, boxes.ndim, images.ndim) != (4, 2, 1) or not (x.dtype.is_float and images.dtype.is_integer):
        raise Error(f"roi_align: it takes NCHW floats, boxes (R, 4) and integers (R,), got {x}, {boxes} and {images}")
    size = per_axis("roi_align", "size", size, 2, 1)
    if mode not in ("avg", "max") or not 0 <= samples <= _MOST_SAMPLES:
        raise Error(f"roi_align: there is no mode '{mode}' with bins of {samples} samples a side")
    bins = _bins(boxes, size, scale, samples, half_pixel)
    most = [samples or _most_samples(bins, axis) for axis in (0, 1)]
    return transpose(_pooled(transpose(x, [0, 2, 3, 1]), bins, images, size, most, mode), [0, 3, 1, 2])


@operator("roi_bins", exact=["boxes"])
def _bins(boxes: Tensor, size: Sequence[int], scale: float, samples: int, half_pixel: bool) -> Tensor:
    """For each box and axis, three numbers: where the box starts, the length of a bin, and the samples in a bin."""

    def element(box: Index, axis: Index, which: Index) -> Expr:
        start, end = (boxes[box, n - axis].astype(boxes.dtype.widened) * scale - half_pixel / 2 for n in (1, 3))
        side = end - start if half_pixel else extreme("max", end - start, 1)
        length = side / expr.pick(axis, size).astype(end.dtype)
        count = expr.const(samples, end.dtype) if samples else function("ceil", length)
        return expr.pick(which, [start, length, where(count > 0, count, 0)])

    check = require_equal(boxes.shape[1], 4, f"roi_align: a box has 4 numbers, got {list(boxes.shape)}")
    return compute([boxes.shape[0], 2, 3], element, name="roi_bins", checks=[check], in_bounds=True)


def _most_samples(bins: Tensor, axis: int) -> Size:
    box = reduction.reduce_axis(bins.shape[0])

    def element() -> Expr:
        most = reduction.max(bins[box, axis, 2], over=box)
        return where(most > _MOST_SAMPLES, -1, as_cell(extreme("max", most, 0)))

    message = f"roi_align: a box has bins of over {_MOST_SAMPLES} cells a side; clip the boxes to the image"
    return size_from(compute([], element, name="roi_samples"), message)


@operator("roi_align", exact=["bins"])
def _pooled(x: Tensor, bins: Tensor, images: Tensor, size: Sequence[int], most: Sequence[Size], mode: str) -> Tensor:
    """The data and the result have their channels last, since all the channels are sampled at the same places."""
    wide = x.dtype.widened
    steps = [reduction.reduce_axis(count) for count in most]
    checks = [require_equal(bins.shape[0], images.shape[0], "roi_align: each box needs the number of its image")]
    checks.append(require(as_index(volume(x.shape[:3])) > 0, "roi_align: the data is empty"))

    def element(box: Index, *at: Index) -> Expr:
        is_used = expr.TRUE
        is_inside = expr.TRUE
        total = expr.const(1, wide)
        taps = []
        for axis, (step, side) in enumerate(zip(steps, map(as_index, x.shape[1:3]), strict=True)):
            start, length, count = (bins[box, axis, n].astype(wide) for n in range(3))
            place = start + length * at[axis] + (step.astype(wide) + 0.5) * length / count
            is_used &= count > step
            is_inside = is_inside & (place >= -1) & (place <= side)
            total *= count
            low = function("floor", place := clamped(place, side - 1))
            weights = weights_between("linear", place - low)
            taps.append([(clamped(as_cell(low) + tap, side - 1), weight) for tap, weight in weights.items()])
        corners = [x[images[box], i, j, at[2]].astype(wide) * (u * v) for (i, u), (j, v) in itertools.product(*taps)]
        if mode == "avg":
            value = reduction.sum(where(is_used & is_inside, sum(corners[1:], corners[0]), 0), over=steps) / total
        else:
            largest = where(is_inside, functools.reduce(functools.partial(extreme, "max"), corners), 0)
            value = reduction.max(where(is_used, largest, -math.inf), over=steps)
        return where(total > 0, value, 0).astype(x.dtype)

    return compute([bins.shape[0], *size, x.shape[3]], element, name="roi_align", checks=checks, in_bounds=True)
