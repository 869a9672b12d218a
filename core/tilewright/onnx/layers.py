"""Converters for the layers of neural networks."""

import operator
from collections.abc import Callable
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.compute import compute, require
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, where
from tilewright.ir.index import Index, Size, as_index, maximum, minimum
from tilewright.ir.tensor import Tensor
from tilewright.onnx.lists import read_integers, read_sizes
from tilewright.onnx.node import Node, converts
from tilewright.onnx.questions import assume, decide, follows_from_input_shapes
from tilewright.ops.elementwise import converted
from tilewright.ops.pooling import add_windows, argmax_pool, sum_pool
from tilewright.ops.sized import sizes
from tilewright.ops.windows import default_layout, window_axes

_AUTO_PADS = {"VALID": "VALID", "SAME_UPPER": "SAME", "SAME_LOWER": "SAME_LOWER"}
_MOST_CONV_AXES = 3
"""The most spatial axes that `ops.conv` takes."""


def window_options(node: Node) -> dict[str, Any]:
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
    return _conv_of_any_rank(x, w, groups=node.attribute("group", int, 1), **window_options(node))


def _conv_of_any_rank(
    x: Tensor, w: Tensor, *, groups: int, stride: list[int], dilation: list[int], padding: str | list[int]
) -> Tensor:
    """Convolve. With too many spatial axes, the first one's outputs join the batch, and its taps the channels."""
    rank = x.ndim - 2
    if rank <= _MOST_CONV_AXES or (w.ndim, len(stride), len(dilation)) != (x.ndim, rank, rank):
        options: dict[str, Any] = {"stride": stride, "dilation": dilation, "padding": padding}
        return ops.conv(x, w, groups=groups, out_dtype=_sum_dtype(x, w), **options)
    batch, channels, length, *others = x.shape
    filters, depth, taps, *window = w.shape
    first_pads = padding if isinstance(padding, str) else padding[::rank]
    other_pads = padding if isinstance(padding, str) else padding[1:rank] + padding[rank + 1 :]
    (axis,) = window_axes("conv", {"W": length}, [taps], stride[:1], first_pads, dilation[:1])

    def unfold(image: Index, output: Index, channel: Index, tap: Index, *at: Index) -> Expr:
        cell = axis.position(output, tap) - axis.before
        return where((cell >= 0) & (cell < length), x[image, channel, cell, *at], 0)

    unfolded = compute([batch, axis.outputs, channels, taps, *others], unfold, name="unfold", checks=[axis.check])
    sums = _conv_of_any_rank(
        ops.reshape(unfolded, [batch * axis.outputs, channels * taps, *others]),
        ops.reshape(w, [filters, depth * taps, *window]),
        groups=groups,
        stride=stride[1:],
        dilation=dilation[1:],
        padding=other_pads,
    )
    return ops.transpose(ops.reshape(sums, [batch, axis.outputs, *sums.shape[1:]]), [0, 2, 1, *range(3, x.ndim)])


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
        x, offset, w, mask, groups=groups, deformable_groups=sharing, out_dtype=_sum_dtype(x, w), **window_options(node)
    )
    return converted(with_bias(sums, bias), x.dtype)


@converts("MaxPool", "AveragePool", "LpPool")
def _pool(node: Node) -> Tensor | tuple[Tensor, ...]:
    x = node[0]
    window, options = pool_options(node, x)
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


def pool_options(node: Node, x: Tensor) -> tuple[list[int], dict[str, Any]]:
    """The window of a pool over `x`, and the pool's other keyword arguments.

    ONNX Runtime gives one output for a window that is longer than its padded axis by less than a stride. Such a window
    is cut to fit.
    """
    window = node.attribute("kernel_shape", list[int])
    options = window_options(node)
    options["ceil_mode"] = node.attribute("ceil_mode", bool, False)
    shared = node.scope.shared
    rank = x.ndim - 2
    pads = [0] * 2 * rank if options["padding"] == "VALID" else options["padding"]
    if isinstance(pads, str):
        return window, options
    each = zip(x.shape[2:], window, options["stride"], options["dilation"], strict=False)
    for axis, (size, taps, stride, dilation) in enumerate(each):
        room = size + pads[axis] + pads[axis + rank]
        span = (taps - 1) * dilation + 1
        may_be_cut = stride > 1 and not options["ceil_mode"] and as_index(room).lo < span
        is_open = not isinstance(room, int) and follows_from_input_shapes(shared, room)
        if is_open and may_be_cut and not assume(shared, as_index(room) >= span):
            room, size = decide(shared, sizes([minimum(room, span), minimum(size, 1)]), "whether its window fits")
        if isinstance(room, int) and size != 0 and dilation > 0 and 0 < span - room < stride:
            window[axis] = (room - 1) // dilation + 1
    return window, options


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
    options = window_options(node)
    _require_window(node, w)
    padding = options.pop("padding")
    options["output_padding"] = node.attribute("output_padding", list[int], [0] * (x.ndim - 2))
    options["groups"] = node.attribute("group", int, 1)
    options["out_dtype"] = _sum_dtype(x, w)
    wanted = node.attribute("output_shape", list[int], None)
    if wanted or padding in ("SAME", "SAME_LOWER"):
        sums = _transposed_to_size(x, w, wanted, options, crops_end_more=padding == "SAME")
    else:
        sums = ops.conv_transpose(x, w, padding=0 if padding == "VALID" else padding, **options)
    return converted(with_bias(sums, node.optional(2)), x.dtype)


def _transposed_to_size(
    x: Tensor, w: Tensor, wanted: list[int] | None, options: dict[str, Any], *, crops_end_more: bool
) -> Tensor:
    """A transposed convolution that is cropped evenly to the `wanted` sizes, or else to its stride times its input's.

    Where a wanted size is larger than the whole result, by less than a stride, the far end grows instead.
    """
    strides = options["stride"]
    whole = [as_index(size) for size in ops.conv_transpose(x, w, **options).shape[2:]]
    sizes: list[Size] = [minimum(a * stride, b) for a, stride, b in zip(x.shape[2:], strides, whole, strict=True)]
    if wanted:
        if len(wanted) not in (len(whole), x.ndim) or min(wanted[-len(whole) :]) < 1:
            raise Error(f"its output_shape must hold a positive size for each spatial axis, not {wanted}")
        sizes = [*wanted[-len(whole) :]]
    excess = [a - b for a, b in zip(whole, sizes, strict=True)]
    before = [(maximum(total, 0) + (not crops_end_more)) // 2 for total in excess]
    message = f"its output_shape {wanted} is a stride or more larger than the whole result, {whole}"
    checks = [require(total + stride > 0, message) for total, stride in zip(excess, strides, strict=True)]

    def grown(cells: list[int]) -> dict[str, Any]:
        return options | {"output_padding": [*map(operator.add, options["output_padding"], cells)]}

    if not any(total.terms for total in excess):
        heads = [as_index(cells).const for cells in before]
        tails = [max(total.const, 0) - head for total, head in zip(excess, heads, strict=True)]
        return ops.conv_transpose(x, w, padding=heads + tails, **grown([max(-total.const, 0) for total in excess]))

    # Each run decides the pads, so the result is cut from the largest that it might be.
    largest = ops.conv_transpose(x, w, **grown([stride - 1 for stride in strides]))

    def element(*at: Index) -> Expr:
        return largest[*at[:2], *map(operator.add, at[2:], before)]

    return compute([*largest.shape[:2], *sizes], element, name="crop", checks=checks, in_bounds=True)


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
