"""Converters for the operators that quantise and dequantise."""

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.index import as_index, ceil_div, volume
from tilewright.ir.tensor import Tensor, constant
from tilewright.onnx.node import Node, converts
from tilewright.onnx.tensors import dtype_of
from tilewright.ops.definition import normalise_axis
from tilewright.ops.elementwise import as_vector, converted
from tilewright.ops.quantisation import dequantise, fit_bytes, quantise


def along(parameter: Tensor, x: Tensor, axis: int | None) -> Tensor:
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
    return along(node[1], node[0], axis), along(node.optional(2) or constant(0, dtype), node[0], axis)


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
    return quantise_dynamically(node[0])


def quantise_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` as uint8, with the scale and the zero point that just span its values and 0."""
    fit = fit_bytes(x)
    scale, zero = (ops.reshape(ops.slice(fit, [n], [n + 1]), []) for n in (0, 1))
    zero = ops.cast(zero, DType.UINT8)
    return quantise(x, scale, zero), scale, zero
