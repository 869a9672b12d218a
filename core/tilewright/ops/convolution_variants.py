"""Two-dimensional convolutions that `conv` cannot express: blocked, transposed and deformable."""

import math

from tilewright.errors import Error
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute, require, require_equal
from tilewright.ir.dtype import DType, DTypeLike
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index, ceil_div
from tilewright.ir.tensor import Check, Tensor
from tilewright.ops.definition import operator, product_dtype
from tilewright.ops.windows import Ints, Padding, pad_for, per_axis, sizes_by_letter, window_axes


def _shares(op: str, what: str, total: Size, groups: int, checks: list[Check]) -> Index:
    """How many of `total` each group has."""
    if not isinstance(groups, int) or groups < 1:
        raise Error(f"{op}: a number of groups must be a positive integer, got {groups!r}")
    checks.append(
        require_equal(as_index(total) % groups, 0, f"{op}: {total} {what} do not divide into {groups} groups")
    )
    return as_index(total) // groups


def _group(position: Index, share: Index, groups: int) -> Index:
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


@operator()
def conv2d_transpose(
    x: Tensor,
    w: Tensor,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    out_dtype: DTypeLike | None = None,
) -> Tensor:
    """The gradient of a convolution with respect to its data: NCHW by (C, O/groups, KH, KW) weights.

    An axis has `(size - 1)*stride + (window - 1)*dilation + 1` cells, less its padding, plus `output_padding` at the
    far end. Each output visits only the taps that reach it, so no zeros are inserted.
    """
    op = "conv2d_transpose"
    dtype = product_dtype(op, x, w, out_dtype)
    data, weights = sizes_by_letter(op, x, "NCHW", "NCHW"), sizes_by_letter(op, w, "IOHW", "IOHW")
    strides, dilations = per_axis(op, "stride", stride, 2, 1), per_axis(op, "dilation", dilation, 2, 1)
    pads = per_axis(op, "padding", padding, 4 if not isinstance(padding, int) and len(padding) == 4 else 2, 0)
    extras = per_axis(op, "output_padding", output_padding, 2, 0)
    checks = [
        require_equal(data["C"], weights["I"], f"{op}: the data has {data['C']} channels, the weights {weights['I']}")
    ]
    share, filters = _shares(op, "channels", weights["I"], groups, checks), as_index(weights["O"])
    outputs = [
        (as_index(data[a]) - 1) * strides[n] + (weights[a] - 1) * dilations[n] + 1 - pads[n] - pads[n - 2] + extras[n]
        for n, a in enumerate("HW")
    ]
    for size, a in zip(outputs, "HW", strict=True):
        checks.append(
            require((size > 0) & (as_index(data[a]) > 0), f"{op}: axis {a} of the result would have {size} cells")
        )
    common = [math.gcd(*pair) for pair in zip(strides, dilations, strict=True)]
    periods = [s // g for s, g in zip(strides, common, strict=True)]
    steps = [reduction.reduce_axis(ceil_div(weights[a], periods[n]), f"k{a}") for n, a in enumerate("HW")]
    channel = reduction.reduce_axis(share, "kc")

    def element(image: Index, o: Index, row: Index, column: Index) -> Expr:
        taps, cells, reaches = [], [], expr.TRUE
        for n, (a, position) in enumerate(zip("HW", (row + pads[0], column + pads[1]), strict=True)):
            # The taps for which position - tap*dilation is a multiple of the stride.
            first = position // common[n] * pow(dilations[n] // common[n], -1, periods[n]) % periods[n]
            taps.append(first + steps[n] * periods[n])
            cells.append((position - taps[n] * dilations[n]) // strides[n])
            reaches &= (position % common[n] < 1) & (taps[n] < weights[a]) & (cells[n] >= 0) & (cells[n] < data[a])
        group = _group(o, filters, groups)
        c = group * share + channel
        term = x[image, c, *cells].astype(dtype.widened) * w[c, o - group * filters, *taps].astype(dtype.widened)
        return reduction.sum(expr.where(reaches, term, 0), over=[*steps, channel]).astype(dtype)

    return compute([data["N"], filters * groups, *outputs], element, name=op, checks=checks, in_bounds=True)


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
