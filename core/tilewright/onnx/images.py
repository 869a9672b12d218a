"""Converters for operators that sample an image at given places, or shuffle its pixels."""

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.index import Size, as_index, maximum
from tilewright.ir.tensor import Tensor
from tilewright.onnx.lists import read_sizes
from tilewright.onnx.node import Node, converts
from tilewright.ops import sized
from tilewright.ops.elementwise import as_vector, converted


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
