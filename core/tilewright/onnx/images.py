"""Converters for operators that change the size of an image."""

from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.index import Size, as_index
from tilewright.ir.tensor import Tensor
from tilewright.onnx.node import Node, converts
from tilewright.ops.definition import normalise_axes
from tilewright.ops.resizing import scaled


@converts("Resize", "Upsample")
def _resize(node: Node) -> Tensor:
    x, is_old = node[0], node.opset < 11
    options: dict[str, Any] = {"mode": node.attribute("mode", str, "nearest")}
    options |= {"coordinates": "asymmetric", "rounding": "floor"} if is_old else _sampling(node, options["mode"])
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
    by_axis = {axis: scale for axis, scale in zip(axes, scales, strict=False) if scale != 1}
    new = {axis: scaled(x.shape[axis], scale) for axis, scale in by_axis.items()}
    new |= {axis: size for axis, size in zip(axes, sizes, strict=False) if size != x.shape[axis]}
    return ops.resize(x, [*map(new.get, range(x.ndim))], [*map(by_axis.get, range(x.ndim))], **options) if new else x


def _sampling(node: Node, mode: str) -> dict[str, Any]:
    node.ignore("extrapolation_value")  # It concerns only tf_crop_and_resize, as the input `roi` does.
    for name, matters in (("antialias", mode != "nearest"), ("exclude_outside", mode == "cubic")):
        if node.attribute(name, int, 0) and matters:
            raise Error(f"its attribute '{name}' is not supported; export the model without it")
    if (policy := node.attribute("keep_aspect_ratio_policy", str, "stretch")) != "stretch":
        raise Error(f"only the keep_aspect_ratio_policy 'stretch' is supported, not '{policy}'")
    return {
        "coordinates": node.attribute("coordinate_transformation_mode", str, "half_pixel"),
        "rounding": node.attribute("nearest_mode", str, "round_prefer_floor"),
        "cubic": node.attribute("cubic_coeff_a", float, -0.75),
    }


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
