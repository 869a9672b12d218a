"""Operators that ONNX Runtime had before the standard took them in, and those that the standard has dropped."""

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.index import as_index
from tilewright.ir.tensor import Tensor, constant
from tilewright.onnx.layers import with_bias
from tilewright.onnx.lists import read_sizes
from tilewright.onnx.microsoft.operands import positive_attribute, widened, with_rank
from tilewright.onnx.microsoft.standard import as_standard
from tilewright.onnx.node import Node, converts
from tilewright.ops.cropping import crop_and_resize_boxes
from tilewright.ops.definition import normalise_axis
from tilewright.ops.elementwise import converted
from tilewright.ops.inversion import inverse


@converts("com.microsoft.GatherND", "com.microsoft.GridSample", "com.microsoft.Pad", "com.microsoft.Trilu")
def _namesake(node: Node) -> Tensor:
    return as_standard(node, node.op_type)


@converts("com.microsoft.ExpandDims")
def _expand_dims(node: Node) -> Tensor:
    return as_standard(node, "Unsqueeze")


@converts("DynamicSlice")
def _dynamic_slice(node: Node) -> Tensor:
    return as_standard(node, "Slice")


@converts("com.microsoft.Range")
def _range(node: Node) -> Tensor:
    return as_standard(node, "Range", [node[0], node[1], node.optional(2) or constant(1, node[0].dtype)])


@converts("com.microsoft.Unique")
def _unique(node: Node) -> tuple[Tensor, ...]:
    values, _, places, counts = ops.unique(with_rank(node[0], "input", 1), by_value=False)
    return values, places, counts


@converts("com.microsoft.Inverse")
def _inverse(node: Node) -> Tensor:
    return inverse(node[0])


@converts("com.microsoft.UnfoldTensor")
def _unfold(node: Node) -> Tensor:
    x = node[0]
    axis = normalise_axis("unfold", node.attribute("dim", int, -1), x.ndim)
    size = positive_attribute(node, "size")
    step = node.attribute("step", int, 1)
    if step < 1:
        raise Error(f"its step must be positive, not {step}")
    starts = ops.arange(0, as_index(x.shape[axis]) - size + 1, step)
    windows = ops.take(x, ops.add(ops.expand_dims(starts, 1), ops.arange(size)), axis)
    return ops.transpose(windows, [*(n for n in range(windows.ndim) if n != axis + 1), axis + 1])


@converts("com.microsoft.CropAndResize")
def _crop_and_resize(node: Node) -> Tensor:
    return crop_and_resize_boxes(
        node[0],
        node[1],
        node[2],
        read_sizes(node, "crop_size", 3, required=True),
        nearest=node.choice("mode", "bilinear", "nearest") == "nearest",
        outside=node.attribute("extrapolation_value", float, 0.0),
    )


@converts("com.microsoft.ConvTransposeWithDynamicPads")
def _conv_transpose(node: Node) -> Tensor:
    """The whole result is cropped afterwards, so that one compile serves all pads."""
    x = node[0]
    rank = x.ndim - 2
    node.choice("auto_pad", "NOTSET")
    pads = read_sizes(node, "Pads", 2) or [0] * 2 * rank
    if len(pads) != 2 * rank:
        raise Error(f"its pads must hold two numbers for each of {rank} spatial axes, not {pads}")
    whole = as_standard(node, "ConvTranspose", [x, node[1], node.optional(3)])
    return ops.pad(whole, [(0, 0), (0, 0), *((-pads[axis], -pads[rank + axis]) for axis in range(rank))])


@converts("Crop")
def _crop(node: Node) -> Tensor:
    x = with_rank(node[0], "input", 4)
    border = node.attribute("border", list[int])
    sizes = node.attribute("scale", list[int], [])
    if len(border) != 4 or len(sizes) not in (0, 2):
        raise Error(f"it needs a border of four widths and a scale of two sizes, not {border} and {sizes}")
    left, top, right, bottom = border
    for axis, before, after in ((2, top, bottom), (3, left, right)):
        kept = sizes[axis - 2] if sizes else x.shape[axis] - before - after
        x = ops.split(x, [before, kept, x.shape[axis] - before - kept], axis)[1]
    return x


@converts("ImageScaler")
def _image_scaler(node: Node) -> Tensor:
    scaled = ops.multiply(widened(with_rank(node[0], "input", 4)), node.attribute("scale", float, 1.0))
    bias = node.attribute("bias", list[float], [])
    return converted(with_bias(scaled, constant(bias, scaled.dtype) if bias else None), node[0].dtype)
