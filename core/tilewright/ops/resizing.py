"""Resampling along any axes.

Positions are exact ratios of sizes, so no rounding can move a cell. Only a scale or a crop that is a tensor places its
samples in floats.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from tilewright.errors import Error
from tilewright.ir import expr, index, reduction
from tilewright.ir.compute import compute, require
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, Operand, as_expr
from tilewright.ir.index import ZERO, Index, Size, as_index, as_size, ceil_div
from tilewright.ir.operator import Role
from tilewright.ir.tensor import Check, Tensor, size_from
from tilewright.ops.definition import operator

Scale = float | tuple[int, int]
"""A number, or a numerator and a denominator."""

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_OPTIONS = {
    "mode": tuple(_TAPS),
    "coordinates": (
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn", "align_corners",
        "asymmetric",
    ),
    "rounding": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
}  # fmt: skip
_MOST_TAPS = 16
"""If one output would read more inputs than this, the axes are resampled one after another."""
_TIE_WIDTH = 1e-6
"""A float position whose fraction is this close to a half counts as lying between two cells, as in ONNX Runtime."""
_SMALL_DENOMINATOR = 16
"""A product with such a ratio cannot be rounded up to a whole float32 unless it is over half a million."""


def scaled(size: Size, scale: float | Tensor) -> Size:
    """`floor(size * scale)`, where the product is a float32, as in ONNX Runtime. The scale may be a 0-d tensor."""
    if not isinstance(scale, Tensor):
        ratio = _ratio(scale)
        if isinstance(size, int):
            return int(np.float32(size) * np.float32(scale))
        if _is_exact(size, scale, ratio):
            return as_size(size * ratio.numerator // ratio.denominator)

    def count() -> Expr:
        factor = scale[()] if isinstance(scale, Tensor) else expr.const(scale, DType.FLOAT32)
        product = (as_expr(size).astype(DType.FLOAT32) * factor).astype(DType.INT64)
        return expr.where((factor > 0) & (factor < math.inf), product, -1)

    return size_from(compute([], count, name="resize"), "resize: a scale must be positive and finite")


def _is_exact(size: Index, scale: float, ratio: Fraction) -> bool:
    """Whether an open size times a float32 scale has the same floor as it has times the ratio that the scale means.

    If the float32 is too far below the ratio, a whole product can round down: 60 * 1.05 gives 62.999996.
    """
    if Fraction(float(np.float32(scale))) <= ratio * (1 - Fraction(1, 2**25)):
        return False
    is_whole = size // ratio.denominator * ratio.denominator is size
    return is_whole or ratio.numerator == 1 == ratio.denominator.bit_count() or ratio.denominator <= _SMALL_DENOMINATOR


def _ratio(scale: float) -> Fraction:
    """The simple ratio that a float32 stands for, such as 7/10 for 0.699999988."""
    if not 2**-16 <= scale <= 2**16:
        raise Error(f"resize: a scale must lie between 1/65536 and 65536, got {scale}")
    simple = Fraction(scale).limit_denominator(1000)
    return simple if np.float32(float(simple)) == np.float32(scale) else Fraction(float(np.float32(scale)))


def _terms(scale: Scale) -> tuple[int, int]:
    return scale if isinstance(scale, tuple) else _ratio(scale).as_integer_ratio()


def _require_options(x: Tensor, mode: str, coordinates: str, rounding: str) -> None:
    for key, value in (("mode", mode), ("coordinates", coordinates), ("rounding", rounding)):
        if value not in _OPTIONS[key]:
            raise Error(f"resize: {key} must be one of {', '.join(_OPTIONS[key])}, not '{value}'")
    if mode != "nearest" and not x.dtype.is_float:
        raise Error(f"resize: the mode '{mode}' takes only floats, got {x.dtype}; cast it first")


@operator(role=Role.PER_AXIS, neutral={"sizes": None, "scales": None})
def resize(
    x: Tensor,
    sizes: Sequence[Size | None],
    scales: Sequence[Scale | None] | None = None,
    *,
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    cubic: float = -0.75,
) -> Tensor:
    """Resample each axis to its new size, or leave it if that is None. Cells past an edge repeat the edge.

    The options mean what those of ONNX's Resize do. Where `scales` has one, it places the samples of an axis, and
    otherwise the ratio of the sizes does. A scale may be a pair: a numerator and a denominator.
    """
    _require_options(x, mode, coordinates, rounding)
    if len(sizes) != x.ndim or len(scales or sizes) != x.ndim:
        raise Error(f"resize: it needs a size, or None, for each of {x.ndim} axes, got {list(sizes)}")
    axes = {n: size for n, size in enumerate(sizes) if size is not None}
    if _TAPS[mode] ** len(axes) > _MOST_TAPS:
        for n, size in axes.items():
            alone = [size if axis == n else None for axis in range(x.ndim)]
            x = resize(x, alone, scales, mode=mode, coordinates=coordinates, cubic=cubic)
        return x
    checks = [_require_cells(x, n, size) for n, size in axes.items()]

    def sample(at: list[Index], left: list[int]) -> Expr:
        if not left:
            return x[at] if mode == "nearest" else x[at].astype(x.dtype.widened)
        n, *rest = left
        top, bottom = _position(at[n], x.shape[n], axes[n], scales[n] if scales else None, coordinates)

        def cell(position: Index) -> Expr:
            return sample([*at[:n], index.minimum(index.maximum(position, 0), x.shape[n] - 1), *at[n + 1 :]], rest)

        if mode == "nearest":
            bias = {"floor": ZERO, "ceil": 2 * bottom - 1, "round_prefer_ceil": bottom}.get(rounding, bottom - 1)
            return cell(top // bottom if bias is ZERO else (2 * top + bias) // (2 * bottom))
        low = top // bottom
        weights = weights_between(mode, _fraction(top, bottom, x.dtype.widened), cubic)
        terms = [cell(low + tap) * weight for tap, weight in weights.items()]
        return sum(terms[1:], terms[0])

    shape = [axes.get(n, size) for n, size in enumerate(x.shape)]
    return compute(
        shape, lambda *at: sample(list(at), list(axes)).astype(x.dtype), name="resize", checks=checks, in_bounds=True
    )


@operator(role=Role.PER_AXIS, neutral={"sizes": None, "picks": None}, exact=["scales"])
def resize_by_tensors(
    x: Tensor,
    sizes: Sequence[Size | None],
    picks: Sequence[int | None],
    scales: Sequence[Tensor],
    *,
    mode: str,
    coordinates: str,
    rounding: str,
    cubic: float,
) -> Tensor:
    """`resize` with scales that are float32 tensors of one element. Axis `n` has `scales[picks[n]]`, or is left alone.

    The rounding may also be "ceil_if_shrinking", which is "ceil" for a scale under 1 and otherwise "floor".
    """
    _require_options(x, mode, coordinates, "floor" if rounding == "ceil_if_shrinking" else rounding)
    axes = {n: size for n, size in enumerate(sizes) if size is not None}
    if _TAPS[mode] ** len(axes) > _MOST_TAPS:
        for n, size in axes.items():
            alone = [size if axis == n else None for axis in range(x.ndim)]
            x = resize_by_tensors(
                x, alone, picks, scales, mode=mode, coordinates=coordinates, rounding=rounding, cubic=cubic
            )
        return x
    factors = {n: scales[pick][[0] * scales[pick].ndim] for n, pick in enumerate(picks) if pick is not None}

    def sample(at: list[Index | Expr], left: list[int]) -> Expr:
        if not left:
            return x[at] if mode == "nearest" else x[at].astype(x.dtype.widened)
        n, *rest = left
        old = as_index(x.shape[n])
        position = _float_position(as_expr(at[n]), old, as_index(axes[n]), factors[n], coordinates)
        low = expr.function("floor", position)

        def cell(offset: Operand) -> Expr:
            return sample([*at[:n], clamped(as_cell(low) + offset, old - 1), *at[n + 1 :]], rest)

        if mode == "nearest":
            direction = (position > low) & (factors[n] < 1)
            is_next = direction if rounding == "ceil_if_shrinking" else _rounds_up(position - low, rounding, _TIE_WIDTH)
            return cell(is_next.astype(DType.INT64))
        weights = weights_between(mode, (position - low).astype(x.dtype.widened), cubic)
        # An axis whose scale turns out to be 1 must not take a NaN from its neighbour, which has no weight.
        terms = [expr.where(expr.equal(weight, 0), 0, cell(tap) * weight) for tap, weight in weights.items()]
        return sum(terms[1:], terms[0])

    shape = [axes.get(n, size) for n, size in enumerate(x.shape)]
    checks = [_require_cells(x, n, size) for n, size in axes.items()]
    return compute(
        shape, lambda *at: sample(list(at), list(axes)).astype(x.dtype), name="resize", checks=checks, in_bounds=True
    )


def _rounds_up(fraction: Expr, rounding: str, tie_width: float) -> Expr:
    """Whether the nearest cell is the one after a float position that has this fraction."""
    return {
        "floor": expr.FALSE,
        "ceil": fraction > 0,
        "round_prefer_ceil": fraction >= 0.5 - tie_width,
        "round_prefer_floor": fraction > 0.5 + tie_width,
    }[rounding]


def _require_cells(x: Tensor, axis: int, size: Size) -> Check:
    """Check that a new size is not negative, and that there are cells to fill it from."""
    new = as_index(size)
    is_possible = (new >= 0) & ((as_index(x.shape[axis]) > 0) | (new < 1))
    return require(is_possible, f"resize: axis {axis} of {list(x.shape)} is empty, or cannot have the size {size}")


def _position(output: Index, old: Size, new: Size, scale: Scale | None, coordinates: str) -> tuple[Index, Index]:
    """Where an output lies in the input, as a numerator and a denominator."""
    old, new = as_index(old), as_index(new)
    if coordinates == "align_corners":
        return output * (old - 1), index.maximum(new - 1, 1)
    up = new
    down = old
    if scale is not None:
        up, down = map(as_index, _terms(scale))
    elif not (factor := new // old).terms and factor * old is new:
        up = factor
        down = as_index(1)
    if coordinates == "asymmetric":
        return output * down, up
    top = (2 * output + 1) * down - up
    if coordinates == "tf_half_pixel_for_nn":  # It shifts the samples by half a cell, unless the axis keeps its size.
        top += up * index.minimum(index.maximum(up - down, down - up), 1)
    if coordinates == "half_pixel_symmetric":
        top += old * up - new * down
    return top * (index.minimum(new - 1, 1) if coordinates == "pytorch_half_pixel" else 1), 2 * up


def _float_position(output: Expr, old: Index, new: Index, scale: Expr, coordinates: str) -> Expr:
    """Where an output lies in the input, for a float32 scale. Each step rounds as it does in ONNX Runtime."""
    at = output.astype(DType.FLOAT32)
    if coordinates == "align_corners":
        return at * (old - 1) / index.maximum(new - 1, 1)
    if coordinates == "asymmetric":
        return at / scale
    if coordinates == "tf_half_pixel_for_nn":
        return expr.where(expr.equal(scale, 1), at, (at + 0.5) / scale)
    if coordinates == "half_pixel_symmetric":  # Its middle sample is an exact tie, so every digit counts.
        length = old.astype(DType.FLOAT32)
        offset = length / 2 * (1 - new.astype(DType.FLOAT32) / (scale * length))
        wide = DType.FLOAT64
        return (offset.astype(wide) + (at.astype(wide) + 0.5) / scale.astype(wide) - 0.5).astype(DType.FLOAT32)
    centre = (at + 0.5) / scale - 0.5
    return expr.where(new > 1, centre, 0) if coordinates == "pytorch_half_pixel" else centre


def _fraction(top: Index, bottom: Index, dtype: DType) -> Expr:
    return as_expr(top % bottom).astype(dtype) / as_expr(bottom).astype(dtype)


def as_cell(whole: Expr) -> Expr:
    """A whole float as an index. A distant one saturates in int32, so that an offset can be added without overflow."""
    return whole.astype(DType.INT32).astype(DType.INT64)


def clamped(x: Expr, high: Operand) -> Expr:
    return expr.extreme("max", expr.extreme("min", x, high), 0)


def weights_between(mode: str, t: Expr, a: float = -0.75) -> dict[int, Expr]:
    """Each neighbour's weight, by its distance from the cell at or before a position whose fraction is `t`."""
    if mode == "linear":
        return {0: 1 - t, 1: t}
    return {0: _near(t, a), 1: _near(1 - t, a), -1: _far(t + 1, a), 2: _far(2 - t, a)}


def _near(distance: Expr, a: float) -> Expr:
    """The weight of cubic interpolation for a cell at a distance of at most 1."""
    return (distance * (a + 2) - (a + 3)) * distance * distance + 1


def _far(distance: Expr, a: float) -> Expr:
    """The weight of cubic interpolation for a cell at a distance between 1 and 2."""
    return (((distance - 5) * distance + 8) * distance - 4) * a


@operator(exact=["scale", "span"])
def resample(
    x: Tensor,
    axis: int,
    size: Size,
    scale: Scale | Tensor | None,
    span: Tensor | None,
    *,
    mode: str,
    coordinates: str,
    rounding: str,
    cubic: float,
    antialias: bool,
    exclude_outside: bool,
    outside: float,
) -> Tensor:
    """`resize` along one axis, with the rest of ONNX's options.

    The scale may be a 0-d float32 tensor. `span` is the part to crop, as two fractions.
    """
    old = as_index(x.shape[axis])
    new = as_index(size)
    wide = x.dtype.widened if x.dtype.is_float else DType.FLOAT32
    _require_options(x, mode, "half_pixel" if span else coordinates, rounding)
    check = _require_cells(x, axis, size)
    if isinstance(scale, Tensor):
        factor = scale[()]
        ratio = None
        up = 2 * new - 1  # The new size may have been rounded up, so this ratio is at most the scale.
        down = 2 * old
    else:
        ratio = scale
        up, down = (new, old) if scale is None else map(as_index, _terms(scale))
        factor = up.astype(wide) / down
    reach = as_index(2 if mode == "cubic" else 1)
    reach = index.maximum(reach, ceil_div(reach * down, index.maximum(up, 1))) if antialias else reach
    taps = reduction.reduce_axis(reach * 2)

    def place(i: Index) -> tuple[Expr, Expr, Expr]:
        """For an output: the input cell at or before it, its fraction past that cell, and whether it lies inside."""
        if span is None and isinstance(scale, Tensor):
            low = expr.function("floor", at := _float_position(as_expr(i), old, new, factor, coordinates))
            return as_cell(low), (at - low).astype(wide), expr.TRUE
        if span is None:
            top, bottom = _position(i, old, new, ratio, coordinates)
            return as_expr(top // bottom), _fraction(top, bottom, wide), expr.TRUE
        start, end = (span[n].astype(wide) for n in (0, 1))
        spread = expr.where(new > 1, (end - start) * i * (old - 1) / (new - 1), (end - start) * (old - 1) * 0.5)
        low = expr.function("floor", at := spread + start * (old - 1))
        return as_cell(low), at - low, (at >= 0) & (at <= old - 1)

    def weight(i: Index, tap: Index) -> Expr:
        low, t, _ = place(i)
        d = abs(t - (tap - reach + 1)) * (expr.extreme("min", factor.astype(wide), 1) if antialias else 1)
        value = 1 - d if mode == "linear" else expr.where(d <= 1, _near(d, cubic), _far(d, cubic))
        counts = (low + tap >= reach - 1) & (low + tap < old + reach - 1) if exclude_outside else expr.TRUE
        return expr.where(counts & (d < (1 if mode == "linear" else 2)), value, 0)

    def element(*at: Index) -> Expr:
        low, t, is_inside = place(i := at[axis])

        def read(cell: Expr) -> Expr:
            return x[*at[:axis], clamped(cell, old - 1), *at[axis + 1 :]]

        if mode == "nearest":
            fill = expr.const(outside, wide).astype(x.dtype)
            return expr.where(is_inside, read(low + _rounds_up(t, rounding, 0).astype(DType.INT64)), fill)
        value = read(low + (taps - reach + 1)).astype(wide)
        term = expr.where(expr.equal(weights[i, taps], 0), 0, value * weights[i, taps])
        return expr.where(is_inside, reduction.sum(term, over=taps) / totals[i], outside).astype(x.dtype)

    weights = compute([new, reach * 2], weight, name="resize.weights", in_bounds=True)
    totals = compute([new], lambda i: reduction.sum(weights[i, taps], over=taps), name="resize.totals", in_bounds=True)
    shape = [*x.shape[:axis], size, *x.shape[axis + 1 :]]
    return compute(shape, element, name="resize", checks=[check], in_bounds=True)
