"""Converters for operators that resample an image, or change its size."""

from fractions import Fraction
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.index import Size, as_index, maximum
from tilewright.ir.tensor import Tensor
from tilewright.onnx.node import Node, converts
from tilewright.ops import sized
from tilewright.ops.definition import normalise_axes
from tilewright.ops.elementwise import as_vector, converted
from tilewright.ops.resizing import resample, scaled


@converts("Resize", "Upsample")
def _resize(node: Node) -> Tensor:
    x, is_old = node[0], node.opset < 11
    options: dict[str, Any] = {"mode": node.attribute("mode", str, "nearest")}
    options |= {"coordinates": "asymmetric", "rounding": "floor"} if is_old else _sampling(node)
    axes = normalise_axes("resize", node.attribute("axes", list[int], None) or range(x.ndim), x.ndim)
    if node.opset < 9:
        scales = node.attribute("scales", list[float])
    else:
        scales = [] if node.optional(2 - is_old) is None else node.values(2 - is_old).ravel().tolist()
    sizes: list[Size] = node.sizes("sizes", 3, since=0) or []
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(axes):
        raise Error(f"it needs either scales or sizes, one for each of {len(axes)} axes, got {scales} and {sizes}")
    if is_old and options["mode"] == "nearest" and min(scales) < 1:
        raise Error("before opset 11, the nearest cell is not defined for a scale under 1; export with a later opset")
    by_axis: dict[int, Any] = {axis: scale for axis, scale in zip(axes, scales, strict=False) if scale != 1}
    new = {axis: scaled(x.shape[axis], scale) for axis, scale in by_axis.items()}
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if sizes and policy != "stretch":
        ratio = _common_ratio([x.shape[axis] for axis in axes], sizes, policy)
        by_axis = dict.fromkeys(axes if ratio != 1 else (), ratio.as_integer_ratio())
        new = {axis: (2 * x.shape[axis] * up + down) // (2 * down) for axis, (up, down) in by_axis.items()}
    else:
        new |= {axis: size for axis, size in zip(axes, sizes, strict=False) if size != x.shape[axis]}
    filters: dict[str, Any] = {
        "antialias": bool(node.attribute("antialias", int, 0)) and options["mode"] != "nearest",
        "exclude_outside": bool(node.attribute("exclude_outside", int, 0)),
        "outside": node.attribute("extrapolation_value", float, 0.0),
    }
    crops = options["coordinates"] == "tf_crop_and_resize"
    if crops and scales:
        raise Error(
            "with tf_crop_and_resize, ONNX and its runtimes disagree on what scales mean; give it sizes instead"
        )
    if not (crops or filters["antialias"] or (filters["exclude_outside"] and options["mode"] == "cubic")):
        return (
            ops.resize(x, [*map(new.get, range(x.ndim))], [*map(by_axis.get, range(x.ndim))], **options) if new else x
        )
    result = x if options["mode"] == "nearest" else converted(x, x.dtype.widened)
    for n, axis in enumerate(axes):
        span = ops.slice(ops.reshape(node[1], [2 * len(axes)]), [n], [None], [len(axes)]) if crops else None
        if crops or axis in new:
            result = resample(result, axis, new.get(axis, x.shape[axis]), by_axis.get(axis), span, **options, **filters)
    return converted(result, x.dtype)


def _common_ratio(old: list[Size], new: list[Size], policy: str) -> Fraction:
    pairs = [
        (a, b) for a, b in zip(new, old, strict=True) if isinstance(a, int) and isinstance(b, int) and min(a, b) > 0
    ]
    if len(pairs) < len(old):
        raise Error(
            f"'{policy}' needs constant, positive sizes, got {old} to {new}; fix them with shapes= (or --shape)"
        )
    return (min if policy == "not_larger" else max)(Fraction(*pair) for pair in pairs)


def _sampling(node: Node) -> dict[str, Any]:
    return {
        "coordinates": node.attribute("coordinate_transformation_mode", str, "half_pixel"),
        "rounding": node.attribute("nearest_mode", str, "round_prefer_floor"),
        "cubic": node.attribute("cubic_coeff_a", float, -0.75),
    }


@converts("GridSample")
def _grid_sample(node: Node) -> Tensor:
    return ops.grid_sample(
        node[0],
        node[1],
        mode=node.attribute("mode", str, "linear").removeprefix("bi"),
        padding=node.attribute("padding_mode", str, "zeros"),
        align_corners=bool(node.attribute("align_corners", int, 0)),
    )


@converts("AffineGrid")
def _affine_grid(node: Node) -> Tensor:
    theta, sides = node[0], (node.sizes("size", 1, since=0) or [])[2:]
    rank, inset, wide = len(sides), 1 - node.choice("align_corners", 0, 1), theta.dtype.widened
    matrix = ops.reshape(converted(theta, wide), [*theta.shape[:1], *[1] * rank, rank, rank + 1])
    *columns, grid = (ops.squeeze(part, -1) for part in ops.split(matrix, [1] * (rank + 1), -1))
    for axis, side in enumerate(sides):
        steps = as_vector(ops.arange(inset, 2 * side + inset, 2, wide), side, rank + 1 - axis)
        places = ops.subtract(ops.divide(steps, ops.cast(sized.sizes([maximum(side - 1 + inset, 1)]), wide)), 1)
        grid = ops.add(grid, ops.multiply(columns[rank - 1 - axis], places))
    return converted(grid, theta.dtype)


@converts("RoiAlign")
def _roi_align(node: Node) -> Tensor:
    placing = node.choice("coordinate_transformation_mode", "half_pixel", "output_half_pixel")
    return ops.roi_align(
        node[0],
        node[1],
        node[2],
        (node.attribute("output_height", int, 1), node.attribute("output_width", int, 1)),
        scale=node.attribute("spatial_scale", float, 1.0),
        samples=node.attribute("sampling_ratio", int, 0),
        half_pixel=node.opset >= 16 and placing == "half_pixel",
        mode=node.attribute("mode", str, "avg"),
    )


@converts("DepthToSpace", "SpaceToDepth")
def _shuffle_pixels(node: Node) -> Tensor:
    x, block, mode = node[0], node.attribute("blocksize", int), node.attribute("mode", str, "DCR")
    if x.ndim != 4 or block < 1 or mode not in ("DCR", "CRD"):
        raise Error(f"it takes NCHW data, a positive blocksize and DCR or CRD, got {list(x.shape)}, {block} and {mode}")
    n, c, h, w = map(as_index, x.shape)
    deep, wide = "nijchw" if mode == "DCR" else "ncijhw", "nchiwj"
    if node.op_type == "DepthToSpace":
        c, old, new = c // block**2, deep, wide
        shape = [n, c, h * block, w * block]
    else:
        h, w, old, new = h // block, w // block, wide, deep
        shape = [n, c * block**2, h, w]
    sizes: dict[str, Size] = {"n": n, "c": c, "h": h, "w": w, "i": block, "j": block}
    return ops.reshape(ops.transpose(ops.reshape(x, [sizes[a] for a in old]), [*map(old.index, new)]), shape)
