"""Convolution over 1 to 3 spatial axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.errors import Error
from tilewright.ir import reduction
from tilewright.ir.compute import compute, require_equal
from tilewright.ir.dtype import DTypeLike, as_dtype
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, ceil_div
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import operator, product_dtype, require_tensors
from tilewright.ops.elementwise import converted
from tilewright.ops.layouts import Layout, layout_transform
from tilewright.ops.movement import padded, reshape
from tilewright.ops.windows import (
    Ints,
    Padding,
    arrange,
    default_layout,
    group_of,
    group_share,
    pad_for,
    sizes_by_letter,
    spatial_letters,
    window_axes,
)


class Convolution:
    """The checked sizes of one convolution, and its reads by role. Templates build their computes on this.

    The data and the result may have a block of channels, where a template has asked for one.
    """

    def __init__(self, operands: Sequence[Tensor], attrs: Mapping[str, Any]) -> None:
        self.x, self.w = x, w = operands
        self._padded: Tensor | None = None
        self.groups = attrs["groups"]
        self.dtype = as_dtype(attrs["out_dtype"])
        self.layout = attrs["layout"]
        self.weight_layout = attrs["weight_layout"]
        self.out_layout = attrs["out_layout"]
        self.spatial = spatial_letters(self.layout)
        self.source = Layout.parse("conv", self.layout)
        self.result = Layout.parse("conv", self.out_layout)
        sizes_by_letter("conv", x, self.source.letters, "NC" + self.spatial + "c" * bool(self.source.blocks))
        data = self.source.totals(x.shape)
        weights = sizes_by_letter("conv", w, self.weight_layout, "OI" + self.spatial)
        if sorted(self.result.plain) != sorted(self.source.plain):
            raise Error(f"conv: the layout '{self.out_layout}' must name each axis once, from '{self.layout}'")
        window = arrange(self.spatial, weights)
        self.axes = window_axes("conv", data, window, attrs["stride"], attrs["padding"], attrs["dilation"])
        self.batch = data["N"]
        self.filters = weights["O"]
        self.group_channels = weights["I"]
        self.group_filters, divides = group_share("conv", "filters", self.filters, self.groups)
        message = f"conv: the data has {data['C']} channels, but the weights expect {self.groups} x {weights['I']}"
        agrees = require_equal(data["C"], self.group_channels * self.groups, message)
        self.checks = [agrees, divides, *(axis.check for axis in self.axes)]
        self.shape = self.result.shape({"N": self.batch, "C": self.filters, **{a.letter: a.outputs for a in self.axes}})

    def widen(self, outputs: Sequence[Size], filters: Size) -> list[Size]:
        """Let `data` serve more outputs and filters than there are, with zeros. Returns the shape of such a result."""
        axes = [replace(axis, outputs=size) for axis, size in zip(self.axes, outputs, strict=True)]
        widths: dict[str, tuple[Size, Size]] = {axis.letter: (axis.before, axis.overhang) for axis in axes}
        if self.groups != 1:
            spare = ceil_div(filters - self.filters, self.group_filters) * self.group_channels
            widths["C"] = 0, ceil_div(spare, self.source.blocks.get("C", 1))
        self._padded = padded(self.x, [widths.get(letter, (0, 0)) for letter in self.source.letters], 0, "conv.pad")
        return self.result.shape({"N": self.batch, "C": filters, **{axis.letter: axis.outputs for axis in axes}})

    def taps(self) -> list[Index]:
        """A new reduction axis for each axis of the window."""
        return [reduction.reduce_axis(axis.window, f"k{axis.letter.lower()}") for axis in self.axes]

    def group_of(self, filter_: Index) -> Index:
        return group_of(filter_, self.group_filters, self.groups)

    def padded(self) -> Tensor:
        """The data with its padding, as the stage `conv.pad` if it has any."""
        self._padded = self._padded or pad_for(self.x, self.source.letters, self.axes, 0, "conv.pad")
        return self._padded

    def padding_stage(self) -> Tensor | None:
        """The stage that pads the data, or None if `data` reads the input as it is."""
        return None if self.padded() is self.x else self.padded()

    def data(self, image: Index, outputs: Sequence[Index], taps: Sequence[Index], channel: Index) -> Expr:
        positions = {axis.letter: axis.position(*at) for axis, *at in zip(self.axes, outputs, taps, strict=True)}
        return self.padded()[self.source.split({"N": image, "C": channel, **positions})].astype(self.dtype)

    def weight(self, filter_: Index, taps: Sequence[Index], channel: Size) -> Expr:
        positions = dict(zip(self.spatial, taps, strict=True))
        return self.w[arrange(self.weight_layout, {"O": filter_, "I": channel, **positions})].astype(self.dtype)

    def roles(self, at: Sequence[Index]) -> tuple[Index, list[Index], Index]:
        """An index of the result, as its image, its spatial position and its filter."""
        by_letter = self.result.join(at)
        return by_letter["N"], arrange(self.spatial, by_letter), by_letter["C"]


def conv(
    x: Tensor,
    w: Tensor,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: Size = 1,
    layout: str | None = None,
    weight_layout: str | None = None,
    out_layout: str | None = None,
    out_dtype: DTypeLike | None = None,
) -> Tensor:
    """Convolve (without flipping the window) over 1 to 3 spatial axes. Operands are widened before they multiply.

    `layout` names the axes of `x`, and is NCW, NCHW or NCDHW by default. The weights are (O, C/groups, window) if C
    comes before the spatial axes, and otherwise (window, C/groups, O). Filter f belongs to group f // (O/groups).
    Layouts may have blocks, such as NCHW4c and OIHW4o4i.
    The operator's name, for templates, is `conv2d`, `group_conv2d` or `depthwise_conv2d`, and likewise for 1d and 3d.
    """
    dtype = product_dtype("conv", x, w, out_dtype)
    layout = layout or default_layout("conv", x)
    wanted = Layout.parse("conv", out_layout or layout)
    x, layout = _unblocked(x, layout)
    default_layout("conv", x)  # It checks the rank.
    sizes_by_letter("conv", x, layout, "NC" + spatial_letters(layout))
    spatial = "".join(letter for letter in layout if letter not in "NC")
    usual = "OI" + spatial if layout.find("C") < layout.find(spatial[0]) else spatial + "IO"
    w, weight_layout = _unblocked(w, weight_layout or usual)
    op = f"conv{len(spatial)}d"
    if groups != 1:
        one_channel = sizes_by_letter("conv", w, weight_layout, "OI" + spatial)["I"] == 1
        op = f"depthwise_{op}" if one_channel else f"group_{op}"
    result = _OPERATORS[op](x, w, stride, padding, dilation, groups, layout, weight_layout, wanted.plain, dtype.widened)
    result = converted(result, dtype)
    return layout_transform(result, wanted.plain, wanted.text) if wanted.blocks else result


def _unblocked(x: Tensor, text: str) -> tuple[Tensor, str]:
    """The tensor with no blocks, and its layout then. Where a template likes blocks, they stay."""
    layout = Layout.parse("conv", text)
    return layout_transform(x, text, layout.plain) if layout.blocks else x, layout.plain


def conv2d_nchw(x: Tensor, w: Tensor, **options: Any) -> Tensor:
    """`conv` of NCHW data with OIHW weights."""
    return conv(x, w, layout="NCHW", **options)


def conv2d_nhwc(x: Tensor, w: Tensor, **options: Any) -> Tensor:
    """`conv` of NHWC data with HWIO weights."""
    return conv(x, w, layout="NHWC", **options)


def conv3d_ndhwc(x: Tensor, w: Tensor, **options: Any) -> Tensor:
    """`conv` of NDHWC data with DHWIO weights."""
    return conv(x, w, layout="NDHWC", **options)


def group_conv2d(x: Tensor, w: Tensor, groups: Size, *, layout: str = "NCHW", **options: Any) -> Tensor:
    """`conv` in groups. For NCHW data the weights are (O, C/groups, KH, KW)."""
    return conv(x, w, groups=groups, layout=layout, **options)


def depthwise_conv2d(x: Tensor, w: Tensor, *, layout: str = "NCHW", **options: Any) -> Tensor:
    """`conv` with a group per channel, and M filters in each. Channel `c*M + m` of the result is filter `m` of `c`.

    The weights are (C, M, KH, KW) for NCHW data, and (KH, KW, C, M) for NHWC. For NCHW they may also come packed, as
    (C / block, M, KH, KW, block).
    """
    require_tensors("depthwise_conv2d", w=w)
    if layout == "NCHW" and w.ndim == 5 and isinstance(w.shape[-1], int) and w.shape[-1]:
        w = layout_transform(w, f"CMHW{w.shape[-1]}c", "CMHW")
    if layout not in ("NCHW", "NHWC") or w.ndim != 4:
        raise Error(f"depthwise_conv2d: it takes NCHW or NHWC data and 4-D weights, got {layout} and {list(w.shape)}")
    (channels, each), window = (w.shape[:2], w.shape[2:]) if layout == "NCHW" else (w.shape[2:], w.shape[:2])
    filters = reshape(w, [channels * each, 1, *window] if layout == "NCHW" else [*window, 1, channels * each])
    return conv(x, filters, groups=channels, layout=layout, **options)


def conv2d_nchwc(x: Tensor, w: Tensor, **options: Any) -> Tensor:
    """`conv` of blocked data, such as NCHW8c, with blocked weights, such as OIHW8i8o. The result has their O block."""
    require_tensors("conv2d_nchwc", w=w)
    if w.ndim != 6 or not all(isinstance(block, int) and block for block in w.shape[4:]):
        raise Error(f"conv2d_nchwc: the weights must be OIHW and then two blocks of fixed size, got {list(w.shape)}")
    i, o = w.shape[4:]
    return conv(x, w, layout=f"NCHW{i}c", weight_layout=f"OIHW{i}i{o}o", out_layout=f"NCHW{o}c", **options)


def _conv(
    x: Tensor,
    w: Tensor,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    groups: Size,
    layout: str,
    weight_layout: str,
    out_layout: str,
    out_dtype: DTypeLike,
) -> Tensor:
    c = Convolution((x, w), locals())
    taps = c.taps()
    channel = reduction.reduce_axis(c.group_channels, "kc")

    def element(*at: Index) -> Expr:
        image, outputs, filter_ = c.roles(at)
        data = c.data(image, outputs, taps, c.group_of(filter_) * c.group_channels + channel)
        return reduction.sum(data * c.weight(filter_, taps, channel), over=[*taps, channel])

    return compute(c.shape, element, name="conv", axes=c.result.letters.lower(), checks=c.checks, in_bounds=True)


_OPERATORS = {
    name: operator(name)(_conv)
    for name in (f"{kind}conv{rank}d" for kind in ("", "group_", "depthwise_") for rank in (1, 2, 3))
}
