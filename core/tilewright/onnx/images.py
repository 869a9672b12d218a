"""Converters for operators that resample an image, or change its size."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.index import Size, as_index, maximum
from tilewright.ir.tensor import Tensor
from tilewright.onnx.lists import read_sizes
from tilewright.onnx.node import Node, converts
from tilewright.ops import sized
from tilewright.ops.definition import normalise_axes
from tilewright.ops.elementwise import as_vector, converted
from tilewright.ops.resizing import resample, scaled


@converts("Resize", "Upsample")
def _resize(node: Node) -> Tensor:
    x = node[0]
    options = _sampling(node)
    mode = options["mode"]
    crops = options["coordinates"] == "tf_crop_and_resize"
    axes = normalise_axes("resize", node.attribute("axes", list[int], None) or range(x.ndim), x.ndim)
    scales = _scales(node)
    sizes = read_sizes(node, "sizes", 3)
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(axes):
        raise Error(f"it needs either scales or sizes, one for each of {len(axes)} axes, got {scales} and {sizes}")
    if node.opset < 11 and mode == "nearest" and min(scales, default=1) < 1:
        raise Error("before opset 11, the nearest cell is not defined for a scale under 1; export with a later opset")
    if crops and scales:
        raise Error("with tf_crop_and_resize, ONNX and its runtimes disagree on what scales mean; give it sizes")
    new, by_axis = _changes(node, axes, scales, sizes)
    filters: dict[str, Any] = {
        "antialias": node.attribute("antialias", bool, False) and mode != "nearest",
        "exclude_outside": node.attribute("exclude_outside", bool, False),
        "outside": node.attribute("extrapolation_value", float, 0.0),
    }
    if not (crops or filters["antialias"] or (filters["exclude_outside"] and mode == "cubic")):
        every = range(x.ndim)
        return ops.resize(x, [*map(new.get, every)], [*map(by_axis.get, every)], **options) if new else x
    result = x if mode == "nearest" else converted(x, x.dtype.widened)
    for n, axis in enumerate(axes):
        span = ops.slice(ops.reshape(node[1], [2 * len(axes)]), [n], [None], [len(axes)]) if crops else None
        if crops or axis in new:
            result = resample(result, axis, new.get(axis, x.shape[axis]), by_axis.get(axis), span, **options, **filters)
    return converted(result, x.dtype)


def _scales(node: Node) -> list[float]:
    """The node's scales, from wherever its opset keeps them. The list is empty if it has none."""
    if node.opset < 9:
        return node.attribute("scales", list[float])
    position = 1 if node.opset < 11 else 2
    return [] if node.optional(position) is None else node.values(position).ravel().tolist()


def _changes(
    node: Node, axes: Sequence[int], scales: list[float], sizes: list[Size]
) -> tuple[dict[int, Size], dict[int, Any]]:
    """The new size of each axis that changes, and the scale that places its samples, if it has one."""
    shape = node[0].shape
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if scales:
        by_axis = {axis: scale for axis, scale in zip(axes, scales, strict=True) if scale != 1}
        return {axis: scaled(shape[axis], scale) for axis, scale in by_axis.items()}, by_axis
    if policy == "stretch":
        return {axis: size for axis, size in zip(axes, sizes, strict=True) if size != shape[axis]}, {}
    up, down = _common_ratio([shape[axis] for axis in axes], sizes, policy).as_integer_ratio()
    new = {axis: (2 * shape[axis] * up + down) // (2 * down) for axis in axes if up != down}
    return new, dict.fromkeys(new, (up, down))


def _common_ratio(old: list[Size], new: list[Size], policy: str) -> Fraction:
    """The one ratio by which all axes are resized, when the node keeps the aspect ratio."""
    pairs = [
        (a, b) for a, b in zip(new, old, strict=True) if isinstance(a, int) and isinstance(b, int) and min(a, b) > 0
    ]
    if len(pairs) < len(old):
        raise Error(
            f"'{policy}' needs constant, positive sizes, got {old} to {new}; fix them with shapes= (or --shape)"
        )
    return (min if policy == "not_larger" else max)(Fraction(*pair) for pair in pairs)


def _sampling(node: Node) -> dict[str, Any]:
    """The options of `ops.resize` that say how samples are placed and interpolated."""
    mode = node.attribute("mode", str, "nearest")
    if node.opset < 11:
        return {"mode": mode, "coordinates": "asymmetric", "rounding": "floor"}
    return {
        "mode": mode,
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
        align_corners=node.attribute("align_corners", bool, False),
    )


@converts("AffineGrid")
def _affine_grid(node: Node) -> Tensor:
    theta = node[0]
    sides = read_sizes(node, "size", 1)[2:]
    rank = len(sides)
    inset = 1 - node.choice("align_corners", 0, 1)
    wide = theta.dtype.widened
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
    x = node[0]
    block = node.attribute("blocksize", int)
    mode = node.attribute("mode", str, "DCR")
    if x.ndim != 4 or block < 1 or mode not in ("DCR", "CRD"):
        raise Error(f"it takes NCHW data, a positive blocksize and DCR or CRD, got {list(x.shape)}, {block} and {mode}")
    n, c, h, w = map(as_index, x.shape)
    # Orders of axes, where i and j are the position within a block: among the channels, and spread over the map.
    deep = "nijchw" if mode == "DCR" else "ncijhw"
    wide = "nchiwj"
    if node.op_type == "DepthToSpace":
        c //= block**2
        old, new = deep, wide
        shape = [n, c, h * block, w * block]
    else:
        h, w = h // block, w // block
        old, new = wide, deep
        shape = [n, c * block**2, h, w]
    sizes: dict[str, Size] = {"n": n, "c": c, "h": h, "w": w, "i": block, "j": block}
    return ops.reshape(ops.transpose(ops.reshape(x, [sizes[a] for a in old]), [*map(old.index, new)]), shape)
