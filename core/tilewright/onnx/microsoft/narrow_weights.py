"""Converters for ONNX Runtime's operators on weights of 2 to 8 bits, quantised in blocks.

Each is an ordinary product or lookup on dequantised weights. Those are constants, so the compiler stores them as the
narrow values that they are made from, and the kernel decodes them. As in ONNX Runtime on x86, the arithmetic is in
float32, and a 16-bit result is rounded once. A product that allows it has its data rounded to int8 first.
"""

import math

import numpy as np

from tilewright import ops
from tilewright.errors import Error
from tilewright.evaluate import evaluate
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, volume
from tilewright.ir.tensor import Array, Tensor, constant
from tilewright.onnx.layers import multiply_matrices
from tilewright.onnx.node import Node, converts
from tilewright.ops.blocks import ROUNDING_BLOCK, dequantise_blocks, round_to_int8, unpack_bits
from tilewright.ops.definition import normalise_axis, require_floats, require_indices
from tilewright.ops.elementwise import converted

_INT8_LEVEL = 4
"""The `accuracy_level` of a MatMulNBits that lets its data be rounded to int8."""
_UNSIGNED = {2: DType.UINT2, 4: DType.UINT4}
_FP4_MAGNITUDES = tuple(number / 12 for number in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_FP4 = (*_FP4_MAGNITUDES, *(-number for number in _FP4_MAGNITUDES))
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
"""The sixteen numbers of QLoRA's NormalFloat format, which are quantiles of the normal distribution."""


@converts("com.microsoft.MatMulNBits")
def _matmul_n_bits(node: Node) -> Tensor:
    x = node[0]
    require_floats("its product", x)
    columns = _positive(node, "N")
    depth = _positive(node, "K")
    block = _positive(node, "block_size")
    bits = node.choice("bits", 4, 2, 8)
    if node.attribute("weight_prepacked", int, 0):
        raise Error("its weights are prepacked for ONNX Runtime's CUDA provider; export the model for the CPU")
    if not x.ndim:
        raise Error("its first input cannot be a scalar")
    if volume(node[1].shape) == 0:  # This is how a file omits a projection, such as an adapter's.
        node.ignore("accuracy_level")
        sums = ops.broadcast_to(constant(0, DType.FLOAT32), [*x.shape[:-1], columns])
    else:
        sums = _product_in_blocks(node, converted(x, DType.FLOAT32), columns, depth, block, bits)
    if (bias := node.optional(5)) is not None:
        sums = ops.add(sums, converted(_shaped(bias, [columns], "bias"), DType.FLOAT32))
    return converted(sums, x.dtype)


def _product_in_blocks(node: Node, x: Tensor, columns: int, depth: int, block: int, bits: int) -> Tensor:
    """Multiply by the weights of a MatMulNBits, whose rows are padded to whole blocks."""
    count = math.ceil(depth / block)
    codes = _shaped(_unpacked(node[1], bits), [columns, count * block], "unpacked weights")
    codes = _first_columns(codes, depth)
    scale = _shaped(node[2], [columns, count], "scales")
    zero = _zero_points(node.optional(3), columns, count, bits)

    if (groups := node.optional(4)) is not None:
        if groups.shape not in ((depth,), (count * block,)):
            raise Error(f"its g_idx must have the shape [{depth}], not {list(groups.shape)}")
        groups = _first_columns(groups, depth)
        order = _order_by_group(groups, block) if node.is_constant(4) else None
        if order is None:
            scale = ops.take(scale, groups, 1)
            zero = ops.take(zero, groups, 1) if isinstance(zero, Tensor) else zero
            block = 1
        elif (order != np.arange(depth)).any():
            x = ops.take(ops.reshape(x, [*x.shape[:-1], depth]), constant(order), -1)
            codes = ops.take(codes, constant(order), 1)
    # The level is the least accuracy that the model needs. Float32 meets each, but int8 is several times as fast.
    if node.choice("accuracy_level", 0, 1, 2, 3, 4) == _INT8_LEVEL and block % (ROUNDING_BLOCK // 2) == 0:
        x = round_to_int8(x)
    return ops.dense(x, dequantise_blocks(codes, scale, zero, axis=1, block=block))


def _zero_points(given: Tensor | None, columns: int, count: int, bits: int) -> Tensor | int:
    """Integer zero points are packed like the weights, with each column's padded to whole bytes."""
    if given is None:
        return _middle_code(bits)
    if given.dtype.is_float:
        return _shaped(given, [columns, count], "zero points")
    packed = _shaped(given, [columns, math.ceil(count * bits / 8)], "zero points")
    return _first_columns(_unpacked(packed, bits), count)


def _order_by_group(groups: Tensor, block: int) -> Array | None:
    """Return the order of the terms that makes each group one block, or None if the groups have other sizes.

    GPTQ's activation order scatters each group over the depth. Sorted, the weights again need one scale for each block.
    """
    (numbers,) = evaluate([groups])
    order = np.argsort(numbers, kind="stable")
    return order if np.array_equal(numbers[order], np.arange(numbers.size) // block) else None


@converts("com.microsoft.MatMulBnb4")
def _matmul_bnb4(node: Node) -> Tensor:
    x = node[0]
    require_floats("its product", x)
    columns = _positive(node, "N")
    depth = _positive(node, "K")
    block = _positive(node, "block_size")
    codebook = {0: _FP4, 1: _NF4}.get(node.attribute("quant_type", int))
    if codebook is None:
        raise Error("its quant_type must be 0, for FP4, or 1, for NF4")
    node.ignore("training_mode")  # It decides only whether ONNX Runtime keeps a buffer.
    count = columns * depth
    codes = _shaped(unpack_bits(node[1], DType.UINT4, high_first=True), [count + count % 2], "unpacked weights")
    scale = _shaped(node[2], [math.ceil(count / block)], "absmax")
    flat = dequantise_blocks(_first_columns(codes, count), scale, axis=0, block=block, codebook=codebook)
    weights = ops.reshape(flat, [columns, depth])
    data = converted(x, DType.FLOAT32)
    sums = ops.dense(data, weights) if node.attribute("transB", bool, True) else multiply_matrices(data, weights)
    return converted(sums, x.dtype)


@converts("com.microsoft.GatherBlockQuantized")
def _gather_block_quantized(node: Node) -> Tensor:
    codes = node[0]
    scale = node[2]
    given = node.optional(3)
    zero: Tensor | int | None = given
    gather_axis = normalise_axis("its gather_axis", node.attribute("gather_axis", int, 0), codes.ndim)
    axis = normalise_axis("its quantize_axis", node.attribute("quantize_axis", int, 1), codes.ndim)
    block = node.attribute("block_size", int, 128)
    bits = node.choice("bits", 4, 2, 8)
    if scale.ndim != codes.ndim:
        raise Error(f"its scales must have as many axes as its data, which has {codes.ndim}, not {scale.ndim}")
    if codes.dtype is DType.UINT8:
        codes = _unpacked(codes, bits)
        zero = _middle_code(bits) if given is None else _first_columns(_unpacked(given, bits), scale.shape[-1])
    if block == 0 and isinstance(length := codes.shape[axis], int):  # The whole axis is one block.
        block = max(length, 1)
    table = converted(dequantise_blocks(codes, scale, zero, axis=axis, block=block), scale.dtype)
    return _take_or_zero(table, node[1], gather_axis)


def _take_or_zero(table: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Gather, but with zeros for an index that is out of range."""
    require_indices("its lookup", indices)
    size = table.shape[axis]
    if not isinstance(size, int):
        raise Error(f"its data must have a fixed size along its gather_axis, not {size}")
    is_inside = ops.logical_and(ops.greater_equal(indices, -size), ops.less(indices, size))
    rows = ops.take(table, ops.where(is_inside, indices, 0), axis)
    return ops.where(ops.reshape(is_inside, [*indices.shape, *[1] * (table.ndim - axis - 1)]), rows, 0)


def _positive(node: Node, name: str) -> int:
    if (value := node.attribute(name, int)) < 1:
        raise Error(f"its {name} must be positive, not {value}")
    return value


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """Return the unsigned values in some bytes, which are packed along the last axis."""
    if packed.dtype is not DType.UINT8:
        raise Error(f"'{packed.name}' must be uint8, not {packed.dtype}")
    return packed if bits == 8 else unpack_bits(packed, _UNSIGNED[bits])


def _middle_code(bits: int) -> int:
    """The zero point of unsigned values for which a node gives none."""
    return 1 << bits - 1


def _shaped(x: Tensor, shape: list[Size], what: str) -> Tensor:
    """Files give these inputs flat or with several axes, so only the number of elements must be right."""
    count = volume(x.shape)
    if isinstance(count, int) and count != volume(shape):
        raise Error(f"its {what} must fill the shape {shape}, but have the shape {list(x.shape)}")
    return x if list(x.shape) == shape else ops.reshape(x, shape)


def _first_columns(x: Tensor, count: Size) -> Tensor:
    """Drop the padding at the end of the last axis."""
    return x if x.shape[-1] == count else ops.slice(x, [0], [count], axis=[-1])
