"""Converters for products of 8-bit integers. They are written on centred int32, and rewrites narrow them."""

from collections.abc import Callable

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.index import volume
from tilewright.ir.tensor import Tensor, constant
from tilewright.onnx.layers import convolve, multiply_matrices, with_bias
from tilewright.onnx.node import Node, converts
from tilewright.onnx.quantised import along
from tilewright.ops.elementwise import converted
from tilewright.ops.quantisation import BYTES, centre, quantise

Shaping = Callable[[Tensor, Tensor], Tensor]
"""Shapes a scale or a zero point, its first argument, to broadcast to the operand that it belongs to."""


def per_tensor(parameter: Tensor, x: Tensor) -> Tensor:
    """Shape a scale or a zero point that has one value for all of `x`."""
    return along(parameter, x, None)


def per_filter(parameter: Tensor, w: Tensor) -> Tensor:
    """Shape a scale or a zero point that has one value, or one for each filter of a convolution."""
    return along(parameter, w, 0)


def per_row(parameter: Tensor, a: Tensor) -> Tensor:
    """Shape a scale or a zero point of a product's left operand. It has one value, or is [M] or [..., M, 1]."""
    return _per_line(parameter, a, kept=-2, summed=-1)


def per_column(parameter: Tensor, b: Tensor) -> Tensor:
    """Shape a scale or a zero point of a product's right operand. It has one value, or is [N] or [..., 1, N]."""
    return _per_line(parameter, b, kept=-1, summed=-2)


def _per_line(parameter: Tensor, x: Tensor, *, kept: int, summed: int) -> Tensor:
    if x.ndim < 2 or parameter.ndim == 0 or volume(parameter.shape) == 1:
        return per_tensor(parameter, x)
    if parameter.ndim == 1 and not isinstance(parameter.shape[0], int):  # It may turn out to hold one value.
        return ops.expand_dims(parameter, 1) if kept == -2 else parameter
    if parameter.ndim == 1:
        return along(parameter, x, kept)
    shape = list(parameter.shape)
    if parameter.ndim > x.ndim or (isinstance(shape[summed], int) and shape[summed] != 1):
        raise Error(
            f"'{parameter.name}' must have one value for each {'column' if kept == -1 else 'row'} of "
            f"{list(x.shape)}, but its shape is {shape}"
        )
    shape[summed] = 1
    return parameter if tuple(shape) == parameter.shape else ops.reshape(parameter, shape)


def centred(x: Tensor, zero: Tensor | None, shaped: Shaping = per_tensor) -> Tensor:
    """An int8 or uint8 operand minus its zero point, as int32."""
    if x.dtype not in BYTES:
        raise Error(f"its operands must be int8 or uint8, not {x.dtype}")
    return centre(x, constant(0, x.dtype) if zero is None else shaped(zero, x))


def scale_of_sums(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    """The float32 scale of the integer sums of `a @ b`, from scales that broadcast to the rows and to the columns."""
    scale = ops.multiply(converted(a_scale, DType.FLOAT32), converted(b_scale, DType.FLOAT32))
    if scale.ndim > 1 and min(a.ndim, b.ndim) == 1:  # The product lacks the axis that a vector lacks.
        return ops.squeeze(scale, -2 if a.ndim == 1 else -1)
    return scale


def requantised(sums: Tensor, scale: Tensor, new_scale: Tensor, new_zero: Tensor) -> Tensor:
    """Quantise int32 sums that are multiples of `scale`. The ratio of the scales is rounded to float32 first."""
    ratio = ops.divide(scale, converted(new_scale, DType.FLOAT32))
    return quantise(ops.multiply(ops.cast(sums, DType.FLOAT32), ratio), None, new_zero)


@converts("MatMulInteger")
def _matmul_integer(node: Node) -> Tensor:
    a = centred(node[0], node.optional(2), per_row)
    b = centred(node[1], node.optional(3), per_column)
    return multiply_matrices(a, b)


@converts("ConvInteger")
def _conv_integer(node: Node) -> Tensor:
    return convolve(node, centred(node[0], node.optional(2)), centred(node[1], node.optional(3), per_filter))


@converts("QLinearMatMul")
def _linear_matmul(node: Node) -> Tensor:
    a = node[0]
    b = node[3]
    sums = multiply_matrices(centred(a, node[2], per_row), centred(b, node[5], per_column))
    scale = scale_of_sums(a, per_row(node[1], a), b, per_column(node[4], b))
    return requantised(sums, scale, per_row(node[6], sums), per_row(node[7], sums))


@converts("QLinearConv")
def _linear_conv(node: Node) -> Tensor:
    return linear_conv(node, node[0])


def linear_conv(node: Node, x: Tensor) -> Tensor:
    """The result of a QLinearConv node for the data `x`, whose channels come first."""
    sums = with_bias(convolve(node, centred(x, node[2]), centred(node[3], node[5], per_filter)), node.optional(8))
    x_scale = converted(per_tensor(node[1], x), DType.FLOAT32)
    w_scale = converted(along(node[4], sums, 1), DType.FLOAT32)
    return requantised(sums, ops.multiply(x_scale, w_scale), per_tensor(node[6], sums), per_tensor(node[7], sums))
