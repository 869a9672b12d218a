"""Converters for quantised operators. Products are written on centred int32, and the graph's rewrites narrow them."""

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.index import as_index, ceil_div, volume
from tilewright.ir.tensor import Tensor, constant
from tilewright.onnx.layers import convolve, multiply_matrices, with_bias
from tilewright.onnx.node import Node, converts
from tilewright.onnx.tensors import dtype_of
from tilewright.ops.definition import normalise_axis
from tilewright.ops.elementwise import as_vector, converted
from tilewright.ops.quantisation import BYTES, centre, dequantise, fit_bytes, quantise


def _along(parameter: Tensor, x: Tensor, axis: int | None) -> Tensor:
    """Shape a scale or a zero point to broadcast to `x`. It has one value, or one for each position along `axis`."""
    if volume(parameter.shape) == 1:
        return ops.reshape(parameter, []) if parameter.ndim else parameter
    if axis is None or parameter.ndim != 1:
        allowed = "one value" if axis is None else "one value, or be a vector"
        raise Error(f"'{parameter.name}' must hold {allowed}, but its shape is {list(parameter.shape)}")
    axis = normalise_axis("quantisation", axis, x.ndim)
    return as_vector(parameter, x.shape[axis], x.ndim - axis)


def _in_blocks(parameter: Tensor, x: Tensor, axis: int, block: int) -> Tensor:
    """Expand a scale or a zero point, which has one value for each block along an axis, to the shape of `x`."""
    axis = normalise_axis("quantisation", axis, x.ndim)
    before = x.shape[:axis]
    length = x.shape[axis]
    after = x.shape[axis + 1 :]
    count = ceil_div(length, max(block, 1))
    pairs = zip(parameter.shape, (*before, count, *after), strict=False)
    if block < 0 or parameter.ndim != x.ndim or any(not (as_index(a) - b).terms and a != b for a, b in pairs):
        raise Error(f"'{parameter.name}' of shape {list(parameter.shape)} does not fit a block_size of {block}")
    repeated = ops.broadcast_to(ops.reshape(parameter, [*before, count, 1, *after]), [*before, count, block, *after])
    return ops.slice(ops.reshape(repeated, [*before, count * block, *after]), [0], [length], axis=[axis])


def _scale_and_zero(node: Node, dtype: DType) -> tuple[Tensor, Tensor]:
    axis = node.attribute("axis", int, 1)
    block = node.attribute("block_size", int, 0)
    if block:
        zero = constant(0, dtype) if node.optional(2) is None else _in_blocks(node[2], node[0], axis, block)
        return _in_blocks(node[1], node[0], axis, block), zero
    return _along(node[1], node[0], axis), _along(node.optional(2) or constant(0, dtype), node[0], axis)


def _output_dtype(node: Node) -> DType | None:
    code = node.attribute("output_dtype", int, 0)
    return dtype_of(code, "its result") if code else None


@converts("QuantizeLinear")
def _quantize(node: Node) -> Tensor:
    node.ignore("saturate")  # It concerns only 8-bit floats.
    dtype = _output_dtype(node)
    scale, zero = _scale_and_zero(node, dtype or DType.UINT8)
    if dtype not in (None, zero.dtype):
        raise Error(f"its output_dtype is {dtype}, but its zero point is {zero.dtype}")
    code = node.attribute("precision", int, 0)
    return quantise(node[0], converted(scale, dtype_of(code, "its division") if code else scale.dtype), zero)


@converts("DequantizeLinear")
def _dequantize(node: Node) -> Tensor:
    scale, zero = _scale_and_zero(node, node[0].dtype)
    if (dtype := _output_dtype(node)) is None or dtype is scale.dtype:
        return dequantise(node[0], scale, zero)
    return converted(dequantise(node[0], converted(scale, scale.dtype.widened), zero), dtype)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(node: Node) -> tuple[Tensor, ...]:
    fit = fit_bytes(node[0])
    scale, zero = (ops.reshape(ops.slice(fit, [n], [n + 1]), []) for n in (0, 1))
    zero = ops.cast(zero, DType.UINT8)
    return quantise(node[0], scale, zero), scale, zero


def _centred(x: Tensor, zero: Tensor | None, axis: int | None) -> Tensor:
    """An int8 or uint8 operand minus its zero point, as int32."""
    if x.dtype not in BYTES:
        raise Error(f"its operands must be int8 or uint8, not {x.dtype}")
    return centre(x, constant(0, x.dtype) if zero is None else _along(zero, x, axis))


@converts("MatMulInteger")
def _matmul_integer(node: Node) -> Tensor:
    a, b = node[0], node[1]
    rows, columns = -2 if a.ndim > 1 else None, -1 if b.ndim > 1 else None
    return multiply_matrices(_centred(a, node.optional(2), rows), _centred(b, node.optional(3), columns))


@converts("ConvInteger")
def _conv_integer(node: Node) -> Tensor:
    return convolve(node, _centred(node[0], node.optional(2), None), _centred(node[1], node.optional(3), 0))


@converts("QLinearMatMul", "QLinearConv")
def _linear_product(node: Node) -> Tensor:
    x = _centred(node[0], node[2], None)
    w = node[3]
    if node.op_type == "QLinearConv":
        sums = with_bias(convolve(node, x, _centred(w, node[5], 0)), node.optional(8))
        axis = 1
    else:
        sums = multiply_matrices(x, _centred(w, node[5], -1 if w.ndim > 1 else None))
        axis = -1
    x_scale, w_scale, y_scale = (
        converted(_along(node[position], sums, along), DType.FLOAT32)
        for position, along in ((1, None), (4, axis if w.ndim > 1 else None), (6, None))
    )
    steps = ops.multiply(ops.cast(sums, DType.FLOAT32), ops.divide(ops.multiply(x_scale, w_scale), y_scale))
    return quantise(steps, None, _along(node[7], sums, None))
