"""Converters for the operators that take 8-bit integers to 8-bit integers, as ONNX Runtime's static quantiser writes.

Most dequantise their operands, apply a float operator and quantise its result. Fusion makes that one kernel, and the
graph's rewrites drop the conversions where the scales and the zero points are the same on both sides.
"""

import math
from collections.abc import Callable

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.index import volume
from tilewright.ir.tensor import Tensor, constant
from tilewright.onnx.integer_products import centred, linear_conv, per_tensor, requantised
from tilewright.onnx.layers import pool_options
from tilewright.onnx.node import CONVERTERS, Node, converts
from tilewright.ops import sized
from tilewright.ops.definition import normalise_axis
from tilewright.ops.pooling import sum_pool
from tilewright.ops.quantisation import dequantise, quantise

# These two differ from the standard operators only in taking more types in older opsets.
converts("com.microsoft.QuantizeLinear")(CONVERTERS["QuantizeLinear"])
converts("com.microsoft.DequantizeLinear")(CONVERTERS["DequantizeLinear"])


def real_values(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """Dequantise a tensor that has one scale and one zero point, which is 0 if it is missing."""
    return dequantise(x, per_tensor(scale, x), per_tensor(zero or constant(0, x.dtype), x))


def _real_input(node: Node, position: int) -> Tensor:
    """The real values of the input at this position. Its scale and its zero point are the next two inputs."""
    return real_values(node[position], node[position + 1], node.optional(position + 2))


def _scale_and_zero(node: Node, position: int) -> tuple[Tensor, Tensor]:
    """The result's scale, which is the input at this position, and its zero point, which is the next."""
    zero = node.optional(position + 1) or constant(0, node[0].dtype)
    return per_tensor(node[position], node[0]), per_tensor(zero, node[0])


def _with_channels_first(node: Node, apply: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function of channels-first data to the node's first input, whichever layout the node says it has."""
    return _from_channels_last(node[0], apply) if node.attribute("channels_last", bool, False) else apply(node[0])


def _from_channels_last(x: Tensor, apply: Callable[[Tensor], Tensor]) -> Tensor:
    if x.ndim < 3:
        raise Error(f"its data must have a batch, spatial axes and channels, got {list(x.shape)}")
    result = apply(ops.transpose(x, [0, x.ndim - 1, *range(1, x.ndim - 1)]))
    return ops.transpose(result, [0, *range(2, x.ndim), 1])


@converts("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def _binary(node: Node) -> Tensor:
    apply = ops.add if node.op_type == "QLinearAdd" else ops.multiply
    return quantise(apply(_real_input(node, 0), _real_input(node, 3)), *_scale_and_zero(node, 6))


@converts("com.microsoft.QLinearSigmoid")
def _sigmoid(node: Node) -> Tensor:
    return quantise(ops.sigmoid(_real_input(node, 0)), *_scale_and_zero(node, 3))


@converts("com.microsoft.QLinearLeakyRelu")
def _leaky_relu(node: Node) -> Tensor:
    result = ops.leaky_relu(_real_input(node, 0), node.attribute("alpha", float, 0.01))
    return quantise(result, *_scale_and_zero(node, 3))


@converts("com.microsoft.QLinearSoftmax")
def _softmax(node: Node) -> Tensor:
    x = _real_input(node, 0)
    axis = normalise_axis("softmax", node.attribute("axis", int, -1), x.ndim)
    if node.attribute("opset", int) >= 13 or axis == x.ndim - 1:
        shares = ops.softmax(x, axis)
    else:  # The axis and all after it are normalised together.
        shares = ops.reshape(ops.softmax(ops.reshape(x, [*x.shape[:axis], volume(x.shape[axis:])]), -1), x.shape)
    scale, zero = _scale_and_zero(node, 3)
    steps_in_one = ops.floor(ops.divide(1, scale))  # ONNX Runtime drops the fraction too.
    return quantise(ops.multiply(shares, steps_in_one), None, zero)


@converts("com.microsoft.QLinearConcat")
def _concat(node: Node) -> Tensor:
    count = len(node.all_inputs())
    if count < 5 or count % 3 != 2:
        raise Error(f"it takes a scale and a zero point, and then three inputs for each part, but has {count} in all")
    result = _scale_and_zero(node, 0)
    parts = [quantise(_real_input(node, position), *result) for position in range(2, count, 3)]
    return ops.concat(parts, node.attribute("axis", int))


@converts("com.microsoft.QLinearWhere")
def _where(node: Node) -> Tensor:
    result = per_tensor(node[7], node[1]), per_tensor(node[8], node[1])
    return ops.where(node[0], quantise(_real_input(node, 1), *result), quantise(_real_input(node, 4), *result))


@converts("com.microsoft.QLinearAveragePool")
def _average_pool(node: Node) -> Tensor:
    def pool(x: Tensor) -> Tensor:
        window, options = pool_options(node, x)
        real = real_values(x, node[1], node.optional(2))
        if node.attribute("count_include_pad", bool, False):  # Unlike in AveragePool, cells past the padding count too.
            mean = ops.divide(sum_pool(real, window, **options), math.prod(window))
        else:
            mean = ops.avg_pool(real, window, **options)
        # A mean of integers often lies between two. ONNX Runtime adds the zero point before it rounds such a tie.
        scale, zero = _scale_and_zero(node, 3)
        steps = ops.add(ops.divide(mean, scale), ops.cast(zero, DType.FLOAT32))
        return quantise(steps, None, constant(0, zero.dtype))

    return _with_channels_first(node, pool)


@converts("com.microsoft.QLinearGlobalAveragePool")
def _global_average_pool(node: Node) -> Tensor:
    return _with_channels_first(node, lambda x: _mean(node, x, list(range(2, x.ndim)), keepdims=True))


@converts("com.microsoft.QLinearReduceMean")
def _reduce_mean(node: Node) -> Tensor:
    axes = node.attribute("axes", list[int]) or list(range(node[0].ndim))
    return _mean(node, node[0], axes, keepdims=node.attribute("keepdims", bool))


def _mean(node: Node, x: Tensor, axes: list[int], *, keepdims: bool) -> Tensor:
    """The quantised mean over some axes, from an exact sum of the integers."""
    sums = ops.sum(centred(x, node.optional(2)), axes, keepdims=keepdims)
    count = ops.cast(ops.reshape(sized.sizes([volume(x.shape[axis] for axis in axes)]), []), DType.FLOAT32)
    scale, zero = _scale_and_zero(node, 3)
    return requantised(sums, per_tensor(node[1], x), ops.multiply(scale, count), zero)


@converts("com.microsoft.QLinearConv")
def _conv(node: Node) -> Tensor:
    return _with_channels_first(node, lambda x: linear_conv(node, x))


@converts("com.microsoft.NhwcMaxPool")
def _max_pool(node: Node) -> Tensor:
    node.ignore("storage_order")  # It concerns only the indices, which this operator does not give.

    def pool(x: Tensor) -> Tensor:
        window, options = pool_options(node, x)
        return ops.max_pool(x, window, **options)

    return _from_channels_last(node[0], pool)
