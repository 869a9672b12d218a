"""Convolutions that `conv` cannot express: blocked, transposed and deformable."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.errors import Error
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute, require, require_equal
from tilewright.ir.dtype import DType, DTypeLike
from tilewright.ir.expr import Expr
from tilewright.ir.index import ZERO, Index, Size, as_index, as_size, ceil_div
from tilewright.ir.tensor import Check, Tensor
from tilewright.ops.definition import operator, product_dtype, require_tensors
from tilewright.ops.windows import (
    Ints,
    Padding,
    arrange,
    default_layout,
    pad_for,
    per_axis,
    sizes_by_letter,
    spatial_letters,
    window_axes,
)


def _shares(op: str, what: str, total: Size, groups: Size, checks: list[Check]) -> Index:
    """How many of `total` each group has."""
    if not isinstance(groups, Size) or as_index(groups).hi < 1:
        raise Error(f"{op}: a number of groups must be a positive integer, got {groups!r}")
    checks.append(
        require_equal(as_index(total) % groups, 0, f"{op}: {total} {what} do not divide into {groups} groups")
    )
    return as_index(total) // groups


def _group(position: Index, share: Index, groups: Size) -> Index:
    return as_index(0) if groups == 1 or share.hi < 1 else position // share


@operator()
def conv2d_nchwc(
    x: Tensor,
    w: Tensor,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    out_dtype: DTypeLike | None = None,
) -> Tensor:
    """Convolve blocked data, such as NCHW8c, with blocked weights, such as OIHW8i8o. The result has their O block."""
    op = "conv2d_nchwc"
    dtype = product_dtype(op, x, w, out_dtype)
    data, weights = sizes_by_letter(op, x, "NCHWc", "NCHWc"), sizes_by_letter(op, w, "OIHWio", "OIHWio")
    axes = window_axes(op, data, [weights["H"], weights["W"]], stride, padding, dilation)
    message = f"{op}: the data has {data['C']} x {data['c']} channels, but the weights {weights['I']} x {weights['i']}"
    checks = [require_equal(data[a], weights[b], message) for a, b in ("CI", "ci")] + [axis.check for axis in axes]
    source = pad_for(x, "NCHWc", axes, 0, "conv.pad")
    chunk, i, j, lane = over = [reduction.reduce_axis(weights[letter], f"k{letter}") for letter in "IHWi"]

    def element(n: Index, o: Index, row: Index, column: Index, o_lane: Index) -> Expr:
        value = source[n, chunk, axes[0].position(row, i), axes[1].position(column, j), lane].astype(dtype.widened)
        return reduction.sum(value * w[o, chunk, i, j, lane, o_lane].astype(dtype.widened), over=over).astype(dtype)

    shape = [data["N"], weights["O"], *(axis.outputs for axis in axes), weights["o"]]
    return compute(shape, element, name="conv", checks=checks, in_bounds=True)


@dataclass(frozen=True)
class SpreadAxis:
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
        self.layout, self.groups, padding = attrs["layout"], attrs["groups"], attrs["padding"]
        self.spatial = spatial = spatial_letters(self.layout)
        op, rank = f"conv{len(spatial)}d_transpose", len(spatial)
        self.dtype = product_dtype(op, x, w, attrs["out_dtype"])
        data = sizes_by_letter(op, x, self.layout, "NC" + spatial)
        weights = sizes_by_letter(op, w, "IO" + spatial, "IO" + spatial)
        strides, dilations = (per_axis(op, key, attrs[key], rank, 1) for key in ("stride", "dilation"))
        has_both = not isinstance(padding, int) and len(padding) == 2 * rank
        pads = per_axis(op, "padding", padding, 2 * rank if has_both else rank, 0)
        extras = per_axis(op, "output_padding", attrs["output_padding"], rank, 0)
        message = f"{op}: the data has {data['C']} channels, the weights {weights['I']}"
        self.checks, self.axes = [require_equal(data["C"], weights["I"], message)], []
        self.group_channels = as_size(_shares(op, "channels", weights["I"], self.groups, self.checks))
        for n, a in enumerate(spatial):
            whole = (as_index(data[a]) - 1) * strides[n] + (weights[a] - 1) * dilations[n] + 1
            size = whole - pads[n] - pads[n - rank] + extras[n]
            message = f"{op}: axis {a} of the result would have {size} cells"
            self.checks.append(require((size > 0) & (as_index(data[a]) > 0), message))
            self.axes.append(SpreadAxis(data[a], weights[a], strides[n], dilations[n], pads[n], as_size(size)))
        self.batch, self.group_filters, self.filters = data["N"], weights["O"], weights["O"] * self.groups
        outputs = {a: axis.outputs for a, axis in zip(spatial, self.axes, strict=True)}
        self.shape = arrange(self.layout, {"N": self.batch, "C": self.filters, **outputs})

    def steps(self) -> list[Index]:
        """A new reduction axis for each axis of the window, over the taps that reach an output."""
        return [
            reduction.reduce_axis(axis.steps, f"k{a.lower()}") for a, axis in zip(self.spatial, self.axes, strict=True)
        ]

    def group_of(self, filter_: Index) -> Index:
        return _group(filter_, as_index(self.group_filters), self.groups)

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
    steps, channel, wide = t.steps(), reduction.reduce_axis(t.group_channels, "kc"), t.dtype.widened

    def element(*at: Index) -> Expr:
        image, o, *outputs = arrange("NC" + t.spatial, dict(zip(layout, at, strict=True)))
        (taps, are_taps), cells, group = t.taps(outputs, steps), t.cells(outputs, steps), t.group_of(o)
        c = group * t.group_channels + channel
        term = t.data(image, cells, c).astype(wide) * w[c, o - group * t.group_filters, *taps].astype(wide)
        return reduction.sum(expr.where(are_taps & t.is_inside(cells), term, 0), over=[*steps, channel]).astype(t.dtype)

    return compute(t.shape, element, name="conv_transpose", axes=layout.lower(), checks=t.checks, in_bounds=True)


_TRANSPOSES = {rank: operator(f"conv{rank}d_transpose")(_conv_transpose) for rank in (1, 2, 3)}


@operator(exact=["offset"])
def deformable_conv2d(
    x: Tensor,
    offset: Tensor,
    w: Tensor,
    mask: Tensor | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    deformable_groups: int = 1,
    groups: int = 1,
    out_dtype: DTypeLike | None = None,
) -> Tensor:
    """Convolve NCHW data with OIHW weights, each tap sampled bilinearly at an offset from its usual place.

    `offset` is (N, deformable_groups * KH * KW * 2, OH, OW), the row's shift before the column's. `mask` has a channel
    per tap, and scales the sample. Cells outside the image count as 0, on all four sides.
    """
    op = "deformable_conv2d"
    dtype = product_dtype(op, x, w, out_dtype)
    wide = dtype.widened
    if not dtype.is_float:
        raise Error(f"{op}: the result must be float, got {dtype}")
    data, weights = sizes_by_letter(op, x, "NCHW", "NCHW"), sizes_by_letter(op, w, "OIHW", "OIHW")
    window = [weights["H"], weights["W"]]
    axes = window_axes(op, data, window, stride, padding, dilation)
    outputs, checks = [axis.outputs for axis in axes], [axis.check for axis in axes]
    message = f"{op}: the data has {data['C']} channels, but the weights expect {groups} x {weights['I']}"
    filters = _shares(op, "filters", weights["O"], groups, checks)
    sharing = _shares(op, "channels", data["C"], deformable_groups, checks)
    checks.append(require_equal(data["C"], weights["I"] * groups, message))
    checks.append(require((as_index(data["H"]) > 0) & (as_index(data["W"]) > 0), f"{op}: the image is empty"))
    for name, tensor, per_tap in (("offset", offset, 2), ("mask", mask, 1)):
        if tensor is not None:
            wanted = [data["N"], deformable_groups * per_tap * window[0] * window[1], *outputs]
            message = f"{op}: the {name} must have the shape {wanted}, got {list(tensor.shape)}"
            checks.append(require(tensor.ndim == 4, message))
            checks += [require_equal(a, b, message) for a, b in zip(tensor.shape, wanted, strict=True)]

    def sample(n: Index, c: Index, i: Index, j: Index, row: Index, column: Index) -> Expr:
        tap = (_group(c, sharing, deformable_groups) * window[0] + i) * window[1] + j
        neighbours = []
        for number, (axis, at, k) in enumerate(zip(axes, (row, column), (i, j), strict=True)):
            shift = offset[n, 2 * tap + number, row, column].astype(wide)
            whole = expr.function("floor", shift)
            low = whole.astype(DType.INT32).astype(DType.INT64) + (axis.position(at, k) - axis.before)
            neighbours.append([(low, 1 - (shift - whole)), (low + 1, shift - whole)])
        total = expr.const(0, wide)
        for y, y_weight in neighbours[0]:
            for z, z_weight in neighbours[1]:
                inside = (y >= 0) & (y < data["H"]) & (z >= 0) & (z < data["W"])
                total += expr.where(inside, x[n, c, y, z].astype(wide) * (y_weight * z_weight), 0)
        return total if mask is None else total * mask[n, tap, row, column].astype(wide)

    samples = compute([data["N"], data["C"], *window, *outputs], sample, name="conv.samples", in_bounds=True)
    channel, i, j = over = [reduction.reduce_axis(weights[letter], f"k{letter}") for letter in "IHW"]

    def element(n: Index, o: Index, row: Index, column: Index) -> Expr:
        value = samples[n, _group(o, filters, groups) * weights["I"] + channel, i, j, row, column]
        return reduction.sum(value * w[o, channel, i, j].astype(wide), over=over).astype(dtype)

    return compute([data["N"], weights["O"], *outputs], element, name="conv", checks=checks, in_bounds=True)
