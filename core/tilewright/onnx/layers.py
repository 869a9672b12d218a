"""Converters for the layers of neural networks."""

import operator
from collections.abc import Callable
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.index import as_index, as_size
from tilewright.ir.tensor import Tensor
from tilewright.onnx.lists import read_integers, read_sizes
from tilewright.onnx.node import Node, converts
from tilewright.ops.elementwise import converted
from tilewright.ops.pooling import add_windows, argmax_pool, sum_pool
from tilewright.ops.windows import default_layout, window_axes

_AUTO_PADS = {"VALID": "VALID", "SAME_UPPER": "SAME", "SAME_LOWER": "SAME_LOWER"}


def _window(node: Node) -> dict[str, Any]:
    """The stride, the dilation and the padding of a convolution or a pool, as keyword arguments."""
    rank = node[0].ndim - 2
    auto_pad = node.attribute("auto_pad", str, "NOTSET")
    pads = node.attribute("pads", list[int], [0] * 2 * rank)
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
    """Refuse a `kernel_shape` that disagrees with the weights."""
    window = node.attribute("kernel_shape", list[int], None)
    fixed = [(n, size) for n, size in enumerate(w.shape[2:]) if isinstance(size, int)]
    if window is not None and any(window[n : n + 1] != [size] for n, size in fixed):
        raise Error(f"its kernel_shape {window} is not that of its weights, {list(w.shape)}")


def convolve(node: Node, x: Tensor, w: Tensor) -> Tensor:
    """The sums of a convolution, before any bias. For 16-bit floats they are float32."""
    _require_window(node, w)
    return ops.conv(x, w, groups=node.attribute("group", int, 1), out_dtype=_sum_dtype(x, w), **_window(node))


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else ops.bias_add(x, converted(bias, bias.dtype.widened))


def _sum_dtype(x: Tensor, w: Tensor) -> DType | None:
    """The dtype that a product has until its bias is added.

    It is None if the operands differ, which is then refused.
    """
    return x.dtype.widened if x.dtype is w.dtype else None


@converts("Conv")
def _conv(node: Node) -> Tensor:
    return converted(with_bias(convolve(node, node[0], node[1]), node.optional(2)), node[0].dtype)


@converts("DeformConv")
def _deform_conv(node: Node) -> Tensor:
    x = node[0]
    w = node[1]
    offset = node[2]
    bias = node.optional(3)
    mask = node.optional(4)
    if x.ndim != 4:
        raise Error(f"only two spatial axes are supported, and its data is {list(x.shape)}")
    _require_window(node, w)
    groups, sharing = node.attribute("group", int, 1), node.attribute("offset_group", int, 1)
    sums = ops.deformable_conv2d(
        x, offset, w, mask, groups=groups, deformable_groups=sharing, out_dtype=_sum_dtype(x, w), **_window(node)
    )
    return converted(with_bias(sums, bias), x.dtype)


@converts("MaxPool", "AveragePool", "LpPool")
def _pool(node: Node) -> Tensor | tuple[Tensor, ...]:
    x = node[0]
    window = node.attribute("kernel_shape", list[int])
    options = _window(node)
    options["ceil_mode"] = node.attribute("ceil_mode", bool, False)
    if node.op_type == "AveragePool":
        counts_pads = node.attribute("count_include_pad", bool, False)
        result = ops.avg_pool(x, window, count_include_pad=counts_pads, **options)
        is_disputed = counts_pads and options["ceil_mode"] and max(options["dilation"]) > 1
        if is_disputed and _may_overhang(x, window, options):
            raise Error(
                "with dilations and count_include_pad, ONNX and its runtimes disagree on the divisor of a window that "
                "ceil_mode lets overhang; pad the input instead"
            )
        return result
    if node.op_type == "LpPool":
        return _p_norm(node, lambda powers: sum_pool(powers, window, **options))
    result = ops.max_pool(x, window, **options)
    by_column = bool(node.choice("storage_order", 0, 1))
    return (result, argmax_pool(x, window, by_column=by_column, **options)) if node.has_more_outputs else result


def _may_overhang(x: Tensor, window: list[int], options: dict[str, Any]) -> bool:
    """Whether `ceil_mode` may let a window reach past the padding."""
    axes = window_axes("avg_pool", dict(zip(default_layout("avg_pool", x), x.shape, strict=True)), window, **options)
    return any((as_index(axis.overhang) - axis.after).hi > 0 for axis in axes)


@converts("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(node: Node) -> Tensor:
    axes = list(range(2, node[0].ndim))
    if node.op_type == "GlobalLpPool":
        return _p_norm(node, lambda powers: ops.sum(powers, axes, keepdims=True))
    return (ops.mean if node.op_type == "GlobalAveragePool" else ops.max)(node[0], axes, keepdims=True)


def _p_norm(node: Node, total: Callable[[Tensor], Tensor]) -> Tensor:
    """The p-norm of the node's input, where `total` adds up the powers."""
    x = node[0]
    order = node.attribute("p", int, 2)
    if order < 1:
        raise Error(f"its p must be positive, not {order}")
    wide = converted(x, x.dtype.widened if order <= 2 else DType.FLOAT64)
    return converted(ops.power(total(ops.power(ops.abs(wide), order)), 1 / order), x.dtype)


@converts("Gemm")
def _gemm(node: Node) -> Tensor:
    a = node[0]
    b = node[1]
    c = node.optional(2)
    if b.ndim != 2 or not (a.ndim == 2 or (a.ndim and node.opset >= 29)):
        raise Error(f"its operands must be matrices, not {list(a.shape)} and {list(b.shape)}")
    if node.attribute("transA", int, 0) and a.ndim > 1:
        a = ops.transpose(a, [*range(a.ndim - 2), -1, -2])
    b = b if node.attribute("transB", int, 0) else ops.transpose(b)
    alpha, beta = node.attribute("alpha", float, 1.0), node.attribute("beta", float, 1.0)
    result = ops.dense(a, b, out_dtype=_sum_dtype(a, b))
    if alpha != 1:
        result = ops.multiply(result, alpha)
    if c is not None and beta != 0:
        c = converted(c, c.dtype.widened)
        result = ops.add(result, c if beta == 1 else ops.multiply(c, beta))
    return converted(result, a.dtype)


@converts("MatMul")
def _matmul(node: Node) -> Tensor:
    return multiply_matrices(node[0], node[1])


def multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    """Multiply as NumPy's `matmul` does, by `dense` where the right operand has no batch axes."""
    if not a.ndim or not b.ndim:
        raise Error("its operands cannot be scalars")
    if b.ndim == 1:
        return ops.squeeze(ops.dense(a, ops.expand_dims(b, 0)), -1)
    if b.ndim == 2:
        return ops.dense(a, ops.transpose(b))
    if a.ndim == 1:
        return ops.squeeze(ops.batch_matmul(ops.expand_dims(a, 0), b, transpose_b=False), -2)
    return ops.batch_matmul(a, b, transpose_b=False)


@converts("ConvTranspose")
def _conv_transpose(node: Node) -> Tensor:
    x = node[0]
    w = node[1]
    bias = node.optional(2)
    options = _window(node)
    _require_window(node, w)
    extra = node.attribute("output_padding", list[int], [0] * (x.ndim - 2))
    wanted = node.attribute("output_shape", list[int], None)
    auto_pad = options.pop("padding")
    options |= {"output_padding": extra, "groups": node.attribute("group", int, 1)}
    pads = [0] * 2 * len(extra) if isinstance(auto_pad, str) else auto_pad
    if wanted or auto_pad in ("SAME", "SAME_LOWER"):
        whole = ops.conv_transpose(x, w, **options).shape[2:]
        same = [size * stride for size, stride in zip(x.shape[2:], options["stride"], strict=True)]
        sizes = wanted[-len(whole) :] if wanted else same
        excess = [as_size(as_index(a) - b) for a, b in zip(whole, sizes, strict=False)]
        if wanted and len(excess) == len(extra):  # The far end grows, as by output_padding.
            each = zip(excess, options["stride"], strict=True)
            short = [-total if isinstance(total, int) and -stride < total < 0 else 0 for total, stride in each]
            options["output_padding"] = [*map(operator.add, extra, short)]
            excess = [*map(operator.add, excess, short)]
        totals = [total for total in excess if isinstance(total, int) and total >= 0]
        if len(totals) != len(whole) or (node.opset < 11 and any(total % 2 for total in totals)):
            raise Error(f"its auto_pad or output_shape amounts to pads of {excess} in all; give it pads instead")
        before = [(total + (auto_pad != "SAME")) // 2 for total in totals]
        pads = [*before, *(total - first for total, first in zip(totals, before, strict=True))]
    sums = ops.conv_transpose(x, w, padding=pads, out_dtype=_sum_dtype(x, w), **options)
    return converted(with_bias(sums, bias), x.dtype)


@converts("Col2Im")
def _columns_to_image(node: Node) -> Tensor:
    image = read_sizes(node, "image_shape", 1)
    window = read_integers(node, "block_shape", 2)
    stride, dilation = (node.attribute(name, list[int], [1] * len(image)) for name in ("strides", "dilations"))
    padding = node.attribute("pads", list[int], [0] * len(image))
    return add_windows(node[0], image, window, stride=stride, padding=padding, dilation=dilation)


@converts("Einsum")
def _einsum(node: Node) -> Tensor:
    return ops.einsum(node.attribute("equation", str), *node.all_inputs())
