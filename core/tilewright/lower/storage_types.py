"""Replaces the storage-only dtypes, such as int4 and float8, by bytes and arithmetic on their bits.

    float32(x[i]), for an int4 x  ->  float32(int32(x[i]) << 28 >> 28), for a uint8 x

Their buffers are uint8 already, so no code generator ever meets one of these types.
"""

import math

import numpy as np

from tilewright.ir.dtype import DType, FloatFormat
from tilewright.ir.expr import Expr, bitwise, const, equal, extreme, make, where
from tilewright.ir.kernel import Body, map_operations
from tilewright.lower.float16 import drop_bits, round_to_odd

_BYTE = DType.UINT8
_WORD = DType.INT32
_SINGLE = DType.FLOAT32
_SINGLE_MANTISSA = 23
_SINGLE_BIAS = 127
_SINGLE_INFINITY = 0x7F800000
_SMALLEST_POWER = 1 << 22
"""The bits of the float32 for 2**-127, which is the smallest float8_e8m0fnu. It is a subnormal."""


def expand_storage_types(body: Body) -> Body:
    return map_operations(body, _on_bytes)


def decode(byte: Expr, dtype: DType, first_bit: Expr | None = None) -> Expr:
    """Return the number in a byte's `dtype.bits` bits from `first_bit` up, as `dtype.widened`."""
    word = byte.astype(_WORD)
    if dtype.float_format is None and dtype.is_signed:
        spare = const(32 - dtype.bits, _WORD)
        return bitwise("shr", bitwise("shl", word, spare if first_bit is None else spare - first_bit), spare)
    if first_bit is not None:
        word = bitwise("shr", word, first_bit)
    if dtype.float_format is None:
        return word & int(dtype.highest)
    if dtype is DType.FLOAT8_E8M0FNU:
        power = extreme("max", bitwise("shl", word, _SINGLE_MANTISSA), _SMALLEST_POWER)
        return where(equal(word, 0xFF), math.nan, _as(_SINGLE, power))
    return _decode_float(word, dtype.float_format)


def _on_bytes(node: Expr) -> Expr:
    """Rewrite one operation. Each storage-only value before and after it is a constant or a bitcast of a byte."""
    operands = [arg for arg in node.args if isinstance(arg, Expr)]
    if not any(part.dtype.is_storage_only for part in (node, *operands)):
        return node
    if node.op == "select":
        return _as(node.dtype, where(operands[0], _byte_of(operands[1]), _byte_of(operands[2])))
    if node.op == "bitcast":
        return _as(node.dtype, _byte_of(operands[0]))
    wide = [decode(_byte_of(x), x.dtype) if x.dtype.is_storage_only else x for x in operands]
    result = wide[0] if node.op == "cast" else make(node.op, node.dtype.widened, *wide)
    if not node.dtype.is_storage_only:
        return result.astype(node.dtype)
    return _as(node.dtype, _encode(result, node.dtype).astype(_BYTE))


def _as(dtype: DType, x: Expr) -> Expr:
    return x if x.dtype is dtype else make("bitcast", dtype, x)


def _byte_of(x: Expr) -> Expr:
    if not x.dtype.is_storage_only:
        return _as(_BYTE, x)
    if x.op == "const":
        return const(np.array(x.args[0]).astype(x.dtype.numpy).view(np.uint8).item(), _BYTE)
    return x.args[0]  # type: ignore[no-any-return]


def _decode_float(word: Expr, form: FloatFormat) -> Expr:
    magnitude = word & (form.sign_bit - 1)
    normal = bitwise("shl", magnitude, _SINGLE_MANTISSA - form.mantissa) + _rebiasing(form)
    subnormal = _as(_WORD, magnitude.astype(_SINGLE) * form.smallest_step)
    sign = bitwise("shl", word & form.sign_bit, 31 - form.exponent - form.mantissa)
    bits = where(magnitude < 1 << form.mantissa, subnormal, normal)
    if form.infinity is not None:
        bits = where(equal(magnitude, form.infinity), _SINGLE_INFINITY, bits)
    number = _as(_SINGLE, bits | sign)
    if form.nan is None:
        return number
    is_nan = magnitude > (form.infinity or form.largest) if form.has_negative_zero else equal(word, form.nan)
    return where(is_nan, math.nan, number)


def _encode(x: Expr, dtype: DType) -> Expr:
    """Return the bits of the `dtype` that `x` is cast to, as an int32."""
    if dtype.float_format is None:
        return x.astype(_WORD) & ((1 << dtype.bits) - 1)
    single = round_to_odd(x) if x.dtype is DType.FLOAT64 else x.astype(_SINGLE)
    return _encode_power(single) if dtype is DType.FLOAT8_E8M0FNU else _encode_float(single, dtype.float_format)


def _encode_power(x: Expr) -> Expr:
    """Round to the nearest power of two, with ties upward. What is not positive, or is too large, becomes NaN."""
    bits = _as(_WORD, x)
    normal = bitwise("shr", extreme("min", bits, _SINGLE_INFINITY) + (1 << _SINGLE_MANTISSA - 1), _SINGLE_MANTISSA)
    return where(bits <= 0, 0xFF, where(bits < _SMALLEST_POWER * 3 // 2, 0, normal))


def _encode_float(x: Expr, form: FloatFormat) -> Expr:
    """Round to nearest, with ties to even. What is too large becomes infinity, else NaN, else the largest number."""
    bits = _as(_WORD, x)
    magnitude = bits & 0x7FFFFFFF
    is_nan = magnitude > _SINGLE_INFINITY
    # Adding this has the hardware round to the format's smallest step, which is then the unit in the last place.
    rounder = const(form.smallest_step * 2**_SINGLE_MANTISSA, _SINGLE)
    subnormal = _as(_WORD, abs(x) + rounder) - _as(_WORD, rounder)
    normal = drop_bits(magnitude - _rebiasing(form), _SINGLE_MANTISSA - form.mantissa)
    code = where(magnitude < _rebiasing(form) + (1 << _SINGLE_MANTISSA), subnormal, normal)
    sign = bitwise("shr", bits, 31) & form.sign_bit
    if form.nan is None:  # A NaN becomes the zero of the other sign, as in ml_dtypes and so in ONNX's own tests.
        return where(is_nan, sign ^ form.sign_bit, extreme("min", code, form.largest) | sign)
    if not form.has_negative_zero:
        return where(code > form.largest, form.nan, where(equal(code, 0), 0, code | sign))
    return where(is_nan, form.nan, extreme("min", code, form.infinity or form.nan)) | sign


def _rebiasing(form: FloatFormat) -> int:
    """What turns the format's exponent into a float32's, once it is in that one's place."""
    return (_SINGLE_BIAS - form.bias) << _SINGLE_MANTISSA
