"""Converters for the layers of neural networks."""

from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.index import ZERO, Size, as_index, as_size, volume
from tilewright.ir.tensor import Tensor
from tilewright.onnx.node import Node, converts
from tilewright.ops.definition import normalise_axes
from tilewright.ops.elementwise import as_vector, converted

_AUTO_PADS = {"VALID": "VALID", "SAME_UPPER": "SAME", "SAME_LOWER": "SAME_LOWER"}


def _window(node: Node) -> dict[str, Any]:
    rank = node[0].ndim - 2
    auto_pad, pads = node.attribute("auto_pad", str, "NOTSET"), node.attribute("pads", list[int], [0] * 2 * rank)
    if auto_pad not in ("", "NOTSET", *_AUTO_PADS):
        raise Error(f"its auto_pad must be NOTSET, {', '.join(_AUTO_PADS)}, not '{auto_pad}'")
    if len(pads) != 2 * rank:
        raise Error(f"its pads must hold two numbers for each of {rank} spatial axes, not {pads}")
    return {
        "stride": node.attribute("strides", list[int], [1] * rank),
        "dilation": node.attribute("dilations", list[int], [1] * rank),
        "padding": _AUTO_PADS.get(auto_pad, pads),
    }


def _require_window(node: Node, w: Tensor) -> None:
    window = node.attribute("kernel_shape", list[int], None)
    if window is not None and any(
        isinstance(size, int) and size not in window[n : n + 1] for n, size in enumerate(w.shape[2:])
    ):
        raise Error(f"its kernel_shape {window} is not that of its weights, {list(w.shape)}")


def convolve(node: Node, x: Tensor, w: Tensor) -> Tensor:
    _require_window(node, w)
    return ops.conv(x, w, groups=node.attribute("group", int, 1), **_window(node))


@converts("Conv")
def _conv(node: Node) -> Tensor:
    result, bias = convolve(node, node[0], node[1]), node.optional(2)
    return result if bias is None else ops.bias_add(result, bias)


@converts("DeformConv")
def _deform_conv(node: Node) -> Tensor:
    x, w, offset, bias, mask = node[0], node[1], node[2], node.optional(3), node.optional(4)
    if x.ndim != 4:
        raise Error(f"only two spatial axes are supported, and its data is {list(x.shape)}")
    _require_window(node, w)
    groups, sharing = node.attribute("group", int, 1), node.attribute("offset_group", int, 1)
    result = ops.deformable_conv2d(x, offset, w, mask, groups=groups, deformable_groups=sharing, **_window(node))
    return result if bias is None else ops.bias_add(result, bias)


@converts("MaxPool", "AveragePool")
def _pool(node: Node) -> Tensor:
    node.ignore("storage_order")  # It concerns only the output of indices.
    window, options = node.attribute("kernel_shape", list[int]), _window(node)
    options["ceil_mode"] = bool(node.attribute("ceil_mode", int, 0))
    if node.op_type == "MaxPool":
        return ops.max_pool(node[0], window, **options)
    return ops.avg_pool(node[0], window, count_include_pad=bool(node.attribute("count_include_pad", int, 0)), **options)


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> Tensor:
    reduce = ops.mean if node.op_type == "GlobalAveragePool" else ops.max
    return reduce(node[0], list(range(2, node[0].ndim)), keepdims=True)


@converts("Gemm")
def _gemm(node: Node) -> Tensor:
    a, b, c = node[0], node[1], node.optional(2)
    if a.ndim != 2 or b.ndim != 2:
        raise Error(f"its operands must be matrices, not {list(a.shape)} and {list(b.shape)}")
    a = ops.transpose(a) if node.attribute("transA", int, 0) else a
    b = b if node.attribute("transB", int, 0) else ops.transpose(b)
    alpha, beta = node.attribute("alpha", float, 1.0), node.attribute("beta", float, 1.0)
    result = ops.dense(a, b) if alpha == 1 else ops.multiply(ops.dense(a, b), alpha)
    return result if c is None or beta == 0 else ops.add(result, c if beta == 1 else ops.multiply(c, beta))


@converts("MatMul")
def _matmul(node: Node) -> Tensor:
    return multiply_matrices(node[0], node[1])


def multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    if not a.ndim or not b.ndim:
        raise Error("its operands cannot be scalars")
    if b.ndim == 1:
        return ops.squeeze(ops.dense(a, ops.expand_dims(b, 0)), -1)
    if b.ndim == 2:
        return ops.dense(a, ops.transpose(b))
    if a.ndim == 1:
        return ops.squeeze(ops.batch_matmul(ops.expand_dims(a, 0), b, transpose_b=False), -2)
    return ops.batch_matmul(a, b, transpose_b=False)


@converts("LayerNormalization")
def _layer_norm(node: Node) -> Tensor:
    node.ignore("stash_type")  # The statistics are never narrower than float32.
    axis, epsilon = node.attribute("axis", int, -1), node.attribute("epsilon", float, 1e-5)
    return ops.layer_norm(node[0], node[1], node.optional(2), axis=axis, epsilon=epsilon)


@converts("InstanceNormalization")
def _instance_norm(node: Node) -> Tensor:
    x, epsilon = node[0], node.attribute("epsilon", float, 1e-5)
    if x.ndim < 3:
        raise Error(f"its data must have a batch, channels and spatial axes, got {list(x.shape)}")
    image = x.call.inputs[0] if x.call is not None and x.call.op == "reshape" else x
    # Exporters spell group norm as this between reshapes, which would hide the channels from the choice of layout.
    if (
        image.ndim < 3
        or image.shape[0] != x.shape[0]
        or x.shape[1] == 0
        or as_index(image.shape[1]) % x.shape[1] is not ZERO
    ):
        image = x
    result = _normalised(image, x.shape[1], node[1], node[2], epsilon, per_group=True)
    return result if image is x else ops.reshape(result, x.shape)


@converts("GroupNormalization")
def _group_norm(node: Node) -> Tensor:
    node.ignore("stash_type")  # The statistics are never narrower than float32.
    if node[0].ndim < 2:
        raise Error(f"its data must have a batch and channels, got {list(node[0].shape)}")
    groups, epsilon = node.attribute("num_groups", int), node.attribute("epsilon", float, 1e-5)
    return _normalised(node[0], groups, node[1], node[2], epsilon, per_group=node.opset < 21)


def _normalised(x: Tensor, groups: Size, scale: Tensor, bias: Tensor, epsilon: float, *, per_group: bool) -> Tensor:
    image = x if 3 <= x.ndim <= 5 else ops.reshape(x, [*x.shape[:2], volume(x.shape[2:])])
    result, channels = ops.group_norm(converted(image, x.dtype.widened), groups, epsilon=epsilon), x.shape[1]
    for apply, vector in ((ops.multiply, scale), (ops.add, bias)):
        if per_group and groups != channels:
            repeated = ops.broadcast_to(as_vector(vector, groups, 2), [groups, as_index(channels) // groups])
            vector = ops.reshape(repeated, [channels])
        result = apply(result, as_vector(converted(vector, result.dtype), channels, image.ndim - 1))
    return converted(result if image is x else ops.reshape(result, x.shape), x.dtype)


@converts("ConvTranspose")
def _conv_transpose(node: Node) -> Tensor:
    x, w, bias, options = node[0], node[1], node.optional(2), _window(node)
    _require_window(node, w)
    extra = node.attribute("output_padding", list[int], [0] * (x.ndim - 2))
    wanted, auto_pad = node.attribute("output_shape", list[int], None), options.pop("padding")
    options |= {"output_padding": extra, "groups": node.attribute("group", int, 1)}
    pads = [0] * 2 * len(extra) if isinstance(auto_pad, str) else auto_pad
    if wanted or auto_pad in ("SAME", "SAME_LOWER"):
        whole = ops.conv_transpose(x, w, **options).shape[2:]
        sizes = (
            wanted[-len(whole) :] if wanted else [a * b for a, b in zip(x.shape[2:], options["stride"], strict=True)]
        )
        excess = [as_size(as_index(a) - b) for a, b in zip(whole, sizes, strict=False)]
        totals = [total for total in excess if isinstance(total, int) and total >= 0]
        if len(totals) != len(whole) or (node.opset < 11 and any(total % 2 for total in totals)):
            raise Error(f"its auto_pad or output_shape amounts to pads of {excess} in all; give it pads instead")
        before = [(total + (auto_pad != "SAME")) // 2 for total in totals]
        pads = [*before, *(total - first for total, first in zip(totals, before, strict=True))]
    result = ops.conv_transpose(x, w, padding=pads, **options)
    return result if bias is None else ops.bias_add(result, bias)


@converts("BatchNormalization")
def _batch_norm(node: Node) -> Tensor:
    node.ignore("momentum")
    if node.attribute("training_mode", int, 0) or not node.attribute("spatial", int, 1):
        raise Error("only inference with one statistic per channel is supported; export the model in eval mode")
    return ops.batch_norm(node[0], node[1], node[2], node[3], node[4], epsilon=node.attribute("epsilon", float, 1e-5))


@converts("Dropout")
def _dropout(node: Node) -> Tensor:
    node.ignore("ratio", "seed")
    if node.optional(2) is not None and node.values(2).any():
        raise Error("training mode is not supported; export the model in eval mode")
    return node[0]


@converts("Softmax")
def _softmax(node: Node) -> Tensor:
    x = node[0]
    (axis,) = normalise_axes("softmax", node.attribute("axis", int, -1 if node.opset >= 13 else 1), x.ndim)
    if node.opset >= 13 or axis == x.ndim - 1:
        return ops.softmax(x, axis)
    # Before opset 13, the axis and all after it are normalised together.
    return ops.reshape(ops.softmax(ops.reshape(x, [*x.shape[:axis], volume(x.shape[axis:])])), x.shape)
