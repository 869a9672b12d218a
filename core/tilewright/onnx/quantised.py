"""Converters for the operators that quantise and dequantise."""

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.index import volume
from tilewright.ir.tensor import Tensor, constant
from tilewright.onnx.casts import to_narrow_float
from tilewright.onnx.node import Node, converts
from tilewright.onnx.tensors import dtype_of
from tilewright.ops.blocks import dequantise_blocks, repeat_blocks
from tilewright.ops.definition import normalise_axis
from tilewright.ops.elementwise import as_vector, converted
from tilewright.ops.gguf import FORMAT_NAMES, dequantise_gguf
from tilewright.ops.quantisation import dequantise, fit_bytes, quantise


def along(parameter: Tensor, x: Tensor, axis: int | None) -> Tensor:
    """Shape a scale or a zero point to broadcast to `x`. It has one value, or one for each position along `axis`."""
    count = volume(parameter.shape)
    has_axis = axis is not None and -x.ndim <= axis < x.ndim
    if count == 1 or not (has_axis or isinstance(count, int)):
        return ops.reshape(parameter, []) if parameter.ndim else parameter
    if axis is None or parameter.ndim != 1:
        allowed = "one value" if axis is None else "one value, or be a vector"
        raise Error(f"'{parameter.name}' must hold {allowed}, but its shape is {list(parameter.shape)}")
    axis = normalise_axis("quantisation", axis, x.ndim)
    if not isinstance(count, int) and count != x.shape[axis]:  # It may turn out to hold one value.
        parameter = ops.broadcast_to(parameter, [x.shape[axis]])
    return as_vector(parameter, x.shape[axis], x.ndim - axis)


def _output_dtype(node: Node) -> DType | None:
    code = node.attribute("output_dtype", int, 0)
    return dtype_of(code, "its result") if code else None


@converts("QuantizeLinear")
def _quantize(node: Node) -> Tensor:
    x = node[0]
    axis = node.attribute("axis", int, 1)
    block = node.attribute("block_size", int, 0)
    saturate = node.attribute("saturate", bool, True)

    def spread(parameter: Tensor) -> Tensor:
        if not block or not parameter.ndim:
            return along(parameter, x, axis)
        return repeat_blocks(parameter, x.shape, axis=normalise_axis("quantisation", axis, x.ndim), block=block)

    zero = node.optional(2)
    dtype = _output_dtype(node) or (DType.UINT8 if zero is None else zero.dtype)
    if zero is not None and zero.dtype is not dtype:
        raise Error(f"its output_dtype is {dtype}, but its zero point is {zero.dtype}")
    scale = converted(spread(node[1]), _precision(node))
    if dtype.float_format is not None:
        steps = converted(ops.divide(converted(x, scale.dtype), scale), DType.FLOAT32)
        if zero is not None:
            steps = ops.add(steps, ops.cast(spread(zero), DType.FLOAT32))
        return to_narrow_float(steps, dtype, saturate=saturate)
    zero = spread(zero or constant(0, dtype))
    if not dtype.is_storage_only:
        return quantise(x, scale, zero)
    return ops.cast(ops.clip(quantise(x, scale, ops.cast(zero, DType.INT8)), dtype.lowest, dtype.highest), dtype)


def _precision(node: Node) -> DType:
    """The type in which a QuantizeLinear divides."""
    if code := node.attribute("precision", int, 0):
        return dtype_of(code, "its division")
    return node[1].dtype if node[1].dtype.is_float else DType.FLOAT32


@converts("DequantizeLinear")
def _dequantize(node: Node) -> Tensor:
    x = node[0]
    scale = node[1]
    axis = node.attribute("axis", int, 1)
    dtype = _output_dtype(node) or (scale.dtype if scale.dtype.is_float else scale.dtype.widened)
    if (block := node.attribute("block_size", int, 0)) and scale.ndim:
        axis = normalise_axis("quantisation", axis, x.ndim)
        return converted(dequantise_blocks(x, scale, node.optional(2), axis=axis, block=block), dtype)
    scale = along(scale, x, axis)
    zero = along(node.optional(2) or constant(0, x.dtype), x, axis)
    if x.dtype.is_storage_only and x.dtype.widened.is_integer and zero.dtype is x.dtype:
        # As int8, they can meet 8-bit activations in an integer product. They are still stored as they came.
        x = ops.cast(x, DType.INT8)
        zero = ops.cast(zero, DType.INT8)
    if dtype is scale.dtype:
        return dequantise(x, scale, zero)
    return converted(dequantise(x, converted(scale, scale.dtype.widened), zero), dtype)


@converts("DequantizePacked")
def _dequantize_packed(node: Node) -> Tensor:
    name = node.attribute("format", str)
    names = {f"gguf:{known}": known for known in FORMAT_NAMES}
    if name not in names:
        raise Error(f"its format '{name}' is not supported; the supported ones are {', '.join(names)}")
    elements = dequantise_gguf(node[0], names[name], node.attribute("shape", list[int]))
    return converted(elements, _output_dtype(node) or DType.FLOAT32)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(node: Node) -> tuple[Tensor, ...]:
    return quantise_dynamically(node[0])


def quantise_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` as uint8, with the scale and the zero point that just span its values and 0."""
    fit = fit_bytes(x)
    scale, zero = (ops.reshape(ops.slice(fit, [n], [n + 1]), []) for n in (0, 1))
    zero = ops.cast(zero, DType.UINT8)
    return quantise(x, scale, zero), scale, zero
