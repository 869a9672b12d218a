"""Converters for casts, with ONNX's rules for the types of at most 8 bits."""

import math

from tilewright import ops
from tilewright.ir.dtype import DType
from tilewright.ir.tensor import Tensor
from tilewright.onnx.node import Node, converts
from tilewright.onnx.tensors import dtype_of
from tilewright.ops.elementwise import converted
from tilewright.ops.numbers import bitcast

_POWER_OF_TWO = DType.FLOAT8_E8M0FNU


@converts("BitCast")
def _bitcast(node: Node) -> Tensor:
    return bitcast(node[0], dtype_of(node.attribute("to", int), "its result"))


@converts("Cast", "CastLike")
def _cast(node: Node) -> Tensor:
    dtype = node[1].dtype if node.op_type == "CastLike" else dtype_of(node.attribute("to", int), "its result")
    saturate = node.attribute("saturate", bool, True)
    round_mode = node.choice("round_mode", "up", "down", "nearest")
    if dtype is node[0].dtype:
        return node[0]
    if dtype is _POWER_OF_TWO:
        return _to_power_of_two(_as_wide_float(node[0]), round_mode, saturate=saturate)
    if dtype.float_format is not None:
        return to_narrow_float(node[0], dtype, saturate=saturate)
    if dtype.is_storage_only and node[0].dtype.widened.is_float:
        return _to_narrow_integer(_as_wide_float(node[0]), dtype)
    return ops.cast(node[0], dtype)


def to_narrow_float(x: Tensor, dtype: DType, *, saturate: bool) -> Tensor:
    """Round to a float of at most 8 bits. With `saturate`, what is too large becomes its largest finite number."""
    assert dtype.float_format is not None
    largest = dtype.float_format.highest
    return ops.cast(ops.clip(_as_wide_float(x), -largest, largest) if saturate else x, dtype)


def _as_wide_float(x: Tensor) -> Tensor:
    return x if x.dtype is DType.FLOAT64 else converted(x, DType.FLOAT32)


def _to_narrow_integer(x: Tensor, dtype: DType) -> Tensor:
    """Round to an integer of 2 or 4 bits, with ties away from zero as in ONNX Runtime.

    ONNX leaves a number that is out of range undefined. It becomes 0, as in ONNX's reference evaluator.
    """
    size = ops.abs(x)
    below = ops.floor(size)
    rounded = ops.where(ops.less(ops.subtract(size, below), 0.5), below, ops.add(below, 1))
    whole = ops.where(ops.less(x, 0), ops.negative(rounded), rounded)
    is_inside = ops.logical_and(ops.greater_equal(whole, dtype.lowest), ops.less_equal(whole, dtype.highest))
    return ops.cast(ops.where(is_inside, whole, 0), dtype)


def _to_power_of_two(x: Tensor, round_mode: str, *, saturate: bool) -> Tensor:
    """Round to float8_e8m0fnu. A number that is out of range becomes the nearest end, or else NaN."""
    inside = ops.clip(x, _POWER_OF_TWO.lowest, _POWER_OF_TWO.highest)
    power = ops.cast(ops.cast(inside, _POWER_OF_TWO), x.dtype)
    if round_mode == "up":
        power = ops.where(ops.less(power, inside), ops.multiply(power, 2), power)
    elif round_mode == "down":
        power = ops.where(ops.greater(power, inside), ops.multiply(power, 0.5), power)
    # The smallest power is a subnormal float32, which some processors flush to zero, so it is chosen after the cast.
    result = ops.cast(power, _POWER_OF_TWO)
    if saturate:
        return ops.where(ops.less_equal(x, _POWER_OF_TWO.lowest), _POWER_OF_TWO.lowest, result)
    return ops.where(ops.logical_and(ops.equal(x, inside), ops.greater(x, 0)), result, math.nan)
