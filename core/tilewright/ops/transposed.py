"""Transposed convolution over 1 to 3 spatial axes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute, require, require_equal
from tilewright.ir.dtype import DTypeLike
from tilewright.ir.expr import Expr
from tilewright.ir.index import ZERO, Index, Size, as_index, as_size, ceil_div
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import operator, product_dtype, require_tensors
from tilewright.ops.windows import (
    Ints,
    arrange,
    default_layout,
    group_of,
    group_share,
    pad_widths,
    per_axis,
    sizes_by_letter,
    spatial_letters,
)


@dataclass(frozen=True)
class _SpreadAxis:
    """One spatial axis of a transposed convolution. Cell `i` adds to output `i*stride + tap*dilation - before`."""

    size: Size
    window: Size
    stride: int
    dilation: int
    before: int
    outputs: Size

    @property
    def _common(self) -> int:
        return math.gcd(self.stride, self.dilation)

    @property
    def steps(self) -> Size:
        """The most taps that reach any one output."""
        return ceil_div(self.window, self.stride // self._common)

    def tap(self, output: Index, step: Index) -> Index:
        """It repeats every `stride` outputs, and may lie past the window."""
        period = self.stride // self._common
        first = (output + self.before) // self._common * pow(self.dilation // self._common, -1, period) % period
        return first + step * period

    def is_tap(self, output: Index, step: Index) -> Expr:
        return ((output + self.before) % self._common < 1) & (self.tap(output, step) < self.window)

    def cell(self, output: Index, step: Index) -> Index:
        """The input that a tap brings to an output. It may lie outside."""
        first = (output + self.before - self.tap(output, ZERO) * self.dilation) // self.stride
        return first - step * (self.dilation // self._common)


class Transposition:
    """The checked sizes of one transposed convolution, and its reads by role. Templates build on this."""

    def __init__(self, operands: Sequence[Tensor], attrs: Mapping[str, Any]) -> None:
        self.x, self.w = x, w = operands
        self.layout = attrs["layout"]
        self.groups = attrs["groups"]
        self.spatial = spatial = spatial_letters(self.layout)
        op = f"conv{len(spatial)}d_transpose"
        rank = len(spatial)
        self.dtype = product_dtype(op, x, w, attrs["out_dtype"])
        data = sizes_by_letter(op, x, self.layout, "NC" + spatial)
        weights = sizes_by_letter(op, w, "IO" + spatial, "IO" + spatial)
        strides, dilations = (per_axis(op, key, attrs[key], rank, 1) for key in ("stride", "dilation"))
        pads = pad_widths(op, attrs["padding"], rank)
        extras = per_axis(op, "output_padding", attrs["output_padding"], rank, 0)
        message = f"{op}: the data has {data['C']} channels, the weights {weights['I']}"
        self.group_channels, divides = group_share(op, "channels", weights["I"], self.groups)
        self.checks = [require_equal(data["C"], weights["I"], message), divides]
        self.axes = []
        for n, a in enumerate(spatial):
            whole = (as_index(data[a]) - 1) * strides[n] + (weights[a] - 1) * dilations[n] + 1
            size = whole - sum(pads[n]) + extras[n]
            message = f"{op}: axis {a} of the result would have {size} cells"
            self.checks.append(require((size > 0) & (as_index(data[a]) > 0), message))
            self.axes.append(_SpreadAxis(data[a], weights[a], strides[n], dilations[n], pads[n][0], as_size(size)))
        self.batch = data["N"]
        self.group_filters = weights["O"]
        self.filters = weights["O"] * self.groups
        outputs = {a: axis.outputs for a, axis in zip(spatial, self.axes, strict=True)}
        self.shape = arrange(self.layout, {"N": self.batch, "C": self.filters, **outputs})

    def steps(self) -> list[Index]:
        """A new reduction axis for each axis of the window, over the taps that reach an output."""
        return [
            reduction.reduce_axis(axis.steps, f"k{a.lower()}") for a, axis in zip(self.spatial, self.axes, strict=True)
        ]

    def group_of(self, filter_: Index) -> Index:
        return group_of(filter_, self.group_filters, self.groups)

    def taps(self, outputs: Sequence[Index], steps: Sequence[Index]) -> tuple[list[Index], Expr]:
        """The taps, and whether they are in the window."""
        each = list(zip(self.axes, outputs, steps, strict=True))
        return [axis.tap(*at) for axis, *at in each], expr.all_of(axis.is_tap(*at) for axis, *at in each)

    def cells(self, outputs: Sequence[Index], steps: Sequence[Index]) -> list[Index]:
        return [axis.cell(*at) for axis, *at in zip(self.axes, outputs, steps, strict=True)]

    def is_inside(self, cells: Sequence[Index]) -> Expr:
        return expr.all_of((cell >= 0) & (cell < axis.size) for axis, cell in zip(self.axes, cells, strict=True))

    def data(self, image: Index, cells: Sequence[Index], channel: Index) -> Expr:
        return self.x[arrange(self.layout, dict(zip(f"N{self.spatial}C", (image, *cells, channel), strict=True)))]


def conv_transpose(
    x: Tensor,
    w: Tensor,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: Size = 1,
    layout: str | None = None,
    out_dtype: DTypeLike | None = None,
) -> Tensor:
    """The gradient of `conv` with respect to its data. In any `layout`, the weights are (C, O/groups, window).

    An axis has `(size - 1)*stride + (window - 1)*dilation + 1` cells, less its padding, plus `output_padding` at the
    far end. Each output visits only the taps that reach it, so no zeros are inserted.
    The operator's name, for templates, is `conv2d_transpose`, and likewise for 1d and 3d.
    """
    require_tensors("conv_transpose", x=x)
    plain = default_layout("conv_transpose", x)
    return _TRANSPOSES[x.ndim - 2](x, w, stride, padding, output_padding, dilation, groups, layout or plain, out_dtype)


def conv2d_transpose(x: Tensor, w: Tensor, *, layout: str = "NCHW", **options: Any) -> Tensor:
    """`conv_transpose` over two spatial axes, with weights of (C, O/groups, KH, KW)."""
    return conv_transpose(x, w, layout=layout, **options)


def _conv_transpose(
    x: Tensor,
    w: Tensor,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    dilation: Ints,
    groups: Size,
    layout: str,
    out_dtype: DTypeLike | None,
) -> Tensor:
    t = Transposition((x, w), locals())
    steps = t.steps()
    channel = reduction.reduce_axis(t.group_channels, "kc")
    wide = t.dtype.widened

    def element(*at: Index) -> Expr:
        image, o, *outputs = arrange("NC" + t.spatial, dict(zip(layout, at, strict=True)))
        (taps, are_taps) = t.taps(outputs, steps)
        cells = t.cells(outputs, steps)
        group = t.group_of(o)
        c = group * t.group_channels + channel
        term = t.data(image, cells, c).astype(wide) * w[c, o - group * t.group_filters, *taps].astype(wide)
        return reduction.sum(expr.where(are_taps & t.is_inside(cells), term, 0), over=[*steps, channel]).astype(t.dtype)

    return compute(t.shape, element, name="conv_transpose", axes=layout.lower(), checks=t.checks, in_bounds=True)


_TRANSPOSES = {rank: operator(f"conv{rank}d_transpose")(_conv_transpose) for rank in (1, 2, 3)}
