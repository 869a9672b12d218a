"""Max and average pooling over any spatial axes, in layouts such as NCHW (the default), NHWC and NCHW4c."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilewright.errors import Error
from tilewright.ir import expr, index, reduction
from tilewright.ir.compute import compute, require, require_equal
from tilewright.ir.division import ravel
from tilewright.ir.expr import Expr
from tilewright.ir.index import ONE, Index, Size, as_index, ceil_div, volume
from tilewright.ir.tensor import Tensor
from tilewright.ops import reductions
from tilewright.ops.definition import operator, require_floats, require_tensors
from tilewright.ops.layouts import Layout, layout_transform
from tilewright.ops.windows import (
    Ints,
    Padding,
    WindowAxis,
    arrange,
    default_layout,
    pad_for,
    per_axis,
    spatial_letters,
    window_axes,
)

_Fold = Callable[[Expr, Sequence[Index], Sequence[tuple[WindowAxis, Index]]], Expr]


def _layout(op: str, x: Tensor, text: str | None) -> Layout:
    layout = Layout.parse(op, text or default_layout(op, x))
    if not set(layout.blocks) <= set("NC") < set(layout.plain):
        raise Error(f"{op}: the layout {layout.text} must have N, C and spatial axes, and blocks only of N or C")
    return layout


def _useful_taps(axis: WindowAxis) -> Size:
    """With `ceil_mode` a window may be far larger than the input, and its far taps then see only padding."""
    reach = ceil_div(as_index(axis.before) + axis.size, axis.dilation)
    return min(reach, axis.window) if isinstance(reach, int) and isinstance(axis.window, int) else axis.window


def _pool(
    op: str,
    x: Tensor,
    window: Ints,
    stride: Ints | None,
    padding: Padding,
    dilation: Ints,
    ceil_mode: bool,
    layout: str | None,
    fill: float,
    fold: _Fold,
    is_neutral: bool = True,
) -> Tensor:
    parsed = _layout(op, x, layout)
    layout = parsed.letters
    checks = parsed.checks(op, x)
    sizes = dict(zip(layout, x.shape, strict=True))
    window = per_axis(op, "window", window, len(spatial_letters(layout)), 1)
    axes = window_axes(op, sizes, window, window if stride is None else stride, padding, dilation, ceil_mode=ceil_mode)
    cut = [replace(axis, window=_useful_taps(axis)) for axis in axes] if is_neutral else axes
    source = pad_for(x, layout, cut, fill, "pool.pad")
    taps = [reduction.reduce_axis(axis.window, f"k{axis.letter.lower()}") for axis in cut]

    def element(*at: Index) -> Expr:
        here = dict(zip(layout, at, strict=True))
        read = {axis.letter: axis.position(here[axis.letter], tap) for axis, tap in zip(axes, taps, strict=True)}
        return fold(source[arrange(layout, here | read)], taps, [(axis, here[axis.letter]) for axis in axes])

    shape = arrange(layout, sizes | {axis.letter: axis.outputs for axis in axes})
    checks += [axis.check for axis in axes]
    return compute(shape, element, name="pool", axes=layout.lower(), checks=checks, in_bounds=True)


@operator()
def max_pool(
    x: Tensor,
    window: Ints,
    *,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
    fill: float | None = None,
) -> Tensor:
    """The largest element in each window. The stride is the window's size by default.

    Padding never wins, unless `fill` gives it a value. `ceil_mode` keeps a last window that overhangs the input, unless
    it would start in the padding.
    """

    def fold(value: Expr, taps: Sequence[Index], _: object) -> Expr:
        return reduction.max(value, over=taps)

    value = x.dtype.lowest if fill is None else fill
    return _pool("max_pool", x, window, stride, padding, dilation, ceil_mode, layout, value, fold, fill is None)


@operator()
def avg_pool(
    x: Tensor,
    window: Ints,
    *,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    layout: str | None = None,
) -> Tensor:
    """The mean of each window, with the arguments of `max_pool`.

    `count_include_pad` counts the padding in the divisor. Cells that `ceil_mode` reaches beyond it never count.
    """
    require_floats("avg_pool", x)

    def fold(value: Expr, taps: Sequence[Index], here: Sequence[tuple[WindowAxis, Index]]) -> Expr:
        count = ONE
        for axis, output in here:
            low = as_index(0 if count_include_pad else axis.before)
            high = as_index(axis.before) + axis.size + (axis.after if count_include_pad else 0)
            first, end = (ceil_div(edge - output * axis.stride, axis.dilation) for edge in (low, high))
            count *= index.minimum(end, axis.window) - index.maximum(first, 0)
        total = reduction.sum(value.astype(x.dtype.widened), over=taps)
        return (total / index.maximum(count, 1)).astype(x.dtype)

    return _pool("avg_pool", x, window, stride, padding, dilation, ceil_mode, layout, 0, fold)


@operator()
def sum_pool(x: Tensor, window: Ints, *, stride: Ints, padding: Padding, dilation: Ints, ceil_mode: bool) -> Tensor:
    """The sum of each window."""

    def fold(value: Expr, taps: Sequence[Index], _: object) -> Expr:
        return reduction.sum(value, over=taps)

    return _pool("sum_pool", x, window, stride, padding, dilation, ceil_mode, None, 0, fold)


@operator()
def argmax_pool(
    x: Tensor, window: Ints, *, stride: Ints, padding: Padding, dilation: Ints, ceil_mode: bool, by_column: bool
) -> Tensor:
    """Where the first largest element of each window is in the flattened `x`. `by_column` reverses the spatial axes."""
    sides = x.shape[2:]

    def fold(value: Expr, taps: Sequence[Index], here: Sequence[tuple[WindowAxis, Index]]) -> Expr:
        cells = [axis.position(output, tap) - axis.before for (axis, output), tap in zip(here, taps, strict=True)]
        is_inside = expr.all_of((cell >= 0) & (cell < side) for cell, side in zip(cells, sides, strict=True))
        position: Any = expr.where(is_inside, ravel(cells, sides), 2**62)
        return reduction.arg_extreme("max", value, position, over=taps)

    found = _pool("max_pool", x, window, stride, padding, dilation, ceil_mode, None, x.dtype.lowest, fold)

    def element(n: Index, c: Index, *at: Index) -> Expr:
        place = found[n, c, *at]
        if by_column:
            rest = place
            place = expr.const(0, place.dtype)
            for side in reversed(sides):
                rest, place = rest / side, place * side + rest - rest / side * side
        return expr.where(found[n, c, *at] < 2**62, place + (n * x.shape[1] + c) * volume(sides), -1)

    return compute(found.shape, element, name="argmax_pool", in_bounds=True)


@operator()
def add_windows(
    x: Tensor, image: Sequence[Size], window: Ints, *, stride: Ints, padding: Ints, dilation: Ints
) -> Tensor:
    """Add windows of (N, C * taps, windows) into their places in an image of (N, C, *image)."""
    window = per_axis("add_windows", "window", window, len(image), 1)
    letters = [chr(ord("O") + n) for n in range(len(image))]
    axes = window_axes("add_windows", dict(zip(letters, image, strict=True)), window, stride, padding, dilation)
    counts = [axis.outputs for axis in axes]
    area = math.prod(window)
    misfit = f"add_windows: {list(x.shape)} is not {counts} windows of {list(window)} for each channel"
    checks = [require(x.ndim == 3, misfit), require_equal(x.shape[2], volume(counts), misfit)]
    checks += [require_equal(x.shape[1] % area, 0, misfit), *(axis.check for axis in axes)]
    taps = [reduction.reduce_axis(size) for size in window]

    def element(n: Index, c: Index, *at: Index) -> Expr:
        starts = [cell + axis.before - tap * axis.dilation for cell, tap, axis in zip(at, taps, axes, strict=True)]
        each = list(zip(starts, axes, strict=True))
        is_there = expr.all_of((s >= 0) & (s % axis.stride < 1) & (s // axis.stride < axis.outputs) for s, axis in each)
        value = x[n, c * area + ravel(taps, window), ravel([s // axis.stride for s, axis in each], counts)]
        return reduction.sum(expr.where(is_there, value, 0), over=taps)

    return compute([x.shape[0], x.shape[1] // area, *image], element, name="windows", checks=checks, in_bounds=True)


def _global_pool(op: str, x: Tensor, layout: str | None, reduce: Callable[..., Tensor]) -> Tensor:
    require_tensors(op, x=x)
    parsed = _layout(op, x, layout)
    parsed.checks(op, x)
    axes = [parsed.letters.index(letter) for letter in spatial_letters(parsed.letters)]
    result = reduce(x, axes, keepdims=True)
    is_open = any(isinstance(x.shape[parsed.letters.index(letter.lower())], Index) for letter in parsed.blocks)
    return layout_transform(result, parsed.text, parsed.text) if is_open else result  # It checks the blocks' sizes.


def global_max_pool(x: Tensor, *, layout: str | None = None) -> Tensor:
    """The largest element of each channel. The spatial axes stay, with size 1."""
    return _global_pool("global_max_pool", x, layout, reductions.max)


def global_avg_pool(x: Tensor, *, layout: str | None = None) -> Tensor:
    """The mean of each channel. The spatial axes stay, with size 1."""
    return _global_pool("global_avg_pool", x, layout, reductions.mean)
