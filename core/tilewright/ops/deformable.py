"""Deformable convolution."""

from collections.abc import Callable, Mapping, Sequence

from tilewright.errors import Error
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute, require, require_equal, require_shape
from tilewright.ir.dtype import DType, DTypeLike
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import operator, product_dtype
from tilewright.ops.resizing import as_cell
from tilewright.ops.windows import Ints, Padding, WindowAxis, group_of, group_share, sizes_by_letter, window_axes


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
    data = sizes_by_letter(op, x, "NCHW", "NCHW")
    weights = sizes_by_letter(op, w, "OIHW", "OIHW")
    window = [weights["H"], weights["W"]]
    axes = window_axes(op, data, window, stride, padding, dilation)
    outputs = [axis.outputs for axis in axes]
    checks = [axis.check for axis in axes]
    message = f"{op}: the data has {data['C']} channels, but the weights expect {groups} x {weights['I']}"
    filters, filters_divide = group_share(op, "filters", weights["O"], groups)
    _, channels_divide = group_share(op, "channels", data["C"], deformable_groups)
    checks += [filters_divide, channels_divide, require_equal(data["C"], weights["I"] * groups, message)]
    checks.append(require((as_index(data["H"]) > 0) & (as_index(data["W"]) > 0), f"{op}: the image is empty"))
    for name, tensor, per_tap in (("offset", offset, 2), ("mask", mask, 1)):
        if tensor is not None:
            wanted = [data["N"], deformable_groups * per_tap * window[0] * window[1], *outputs]
            checks += require_shape(tensor.shape, wanted, f"{op}: the {name}")

    sample = _sampler(lambda *at: x[at].astype(wide), data, offset, mask, axes, deformable_groups, wide)
    samples = compute([data["N"], data["C"], *window, *outputs], sample, name="conv.samples", in_bounds=True)
    channel, i, j = over = [reduction.reduce_axis(weights[letter], f"k{letter}") for letter in "IHW"]

    def element(n: Index, o: Index, row: Index, column: Index) -> Expr:
        value = samples[n, group_of(o, filters, groups) * weights["I"] + channel, i, j, row, column]
        return reduction.sum(value * w[o, channel, i, j].astype(wide), over=over).astype(dtype)

    return compute([data["N"], weights["O"], *outputs], element, name="conv", checks=checks, in_bounds=True)


@operator(exact=["offset"])
def deformable_samples(
    x: Tensor,
    offset: Tensor,
    mask: Tensor | None = None,
    *,
    window: Sequence[Size],
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    deformable_groups: int,
) -> Tensor:
    """What `deformable_conv2d` multiplies by its weights, as (N, OH, OW, KH, KW, C). It takes NHWC data.

    It makes none of that operator's checks.
    """
    data = dict(zip("NHWC", x.shape, strict=True))
    axes = window_axes("deformable_conv2d", data, window, stride, padding, dilation)
    sample = _sampler(lambda n, c, y, z: x[n, y, z, c], data, offset, mask, axes, deformable_groups, x.dtype)

    def element(n: Index, row: Index, column: Index, i: Index, j: Index, c: Index) -> Expr:
        return sample(n, c, i, j, row, column)

    shape = [data["N"], *(axis.outputs for axis in axes), *window, data["C"]]
    return compute(shape, element, name="deformable_samples", in_bounds=True)


def _sampler(
    cell: Callable[[Index, Index, Expr, Expr], Expr],
    data: Mapping[str, Size],
    offset: Tensor,
    mask: Tensor | None,
    axes: Sequence[WindowAxis],
    deformable_groups: int,
    wide: DType,
) -> Callable[..., Expr]:
    """A function that gives a sample, by its image, its channel, its tap and its place in the result."""
    sharing, _ = group_share("deformable_conv2d", "channels", data["C"], deformable_groups)

    def sample(n: Index, c: Index, i: Index, j: Index, row: Index, column: Index) -> Expr:
        tap = (group_of(c, sharing, deformable_groups) * axes[0].window + i) * axes[1].window + j
        neighbours = []
        for number, (axis, at, k) in enumerate(zip(axes, (row, column), (i, j), strict=True)):
            shift = offset[n, 2 * tap + number, row, column].astype(wide)
            whole = expr.function("floor", shift)
            low = as_cell(whole) + (axis.position(at, k) - axis.before)
            neighbours.append([(low, 1 - (shift - whole)), (low + 1, shift - whole)])
        total = expr.const(0, wide)
        for y, y_weight in neighbours[0]:
            for z, z_weight in neighbours[1]:
                inside = (y >= 0) & (y < data["H"]) & (z >= 0) & (z < data["W"])
                total += expr.where(inside, cell(n, c, y, z) * (y_weight * z_weight), 0)
        return total if mask is None else total * mask[n, tap, row, column].astype(wide)

    return sample
