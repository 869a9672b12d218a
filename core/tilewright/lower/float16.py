"""Does arithmetic on float16 and bfloat16 in float32, so that they are only ever loaded, chosen and stored.

    a + b  ->  narrow(widen(a) + widen(b))

The conversions are bit arithmetic, except float16's on a target that has instructions for them. LLVM would otherwise
call its own support library, which is not there at run time.
"""

import functools

import numpy as np

from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, bitwise, const, equal, make, where
from tilewright.ir.kernel import Body, map_operations
from tilewright.ir.tensor import Array
from tilewright.target import Target

_SINGLE = DType.FLOAT32
_WORD = DType.UINT32
_EXACT = ("min", "max", "neg", "abs")
"""These give one of their operands, but for its sign, so the next operation can take the result without rounding it."""


def fits_float16(values: Array) -> bool:
    """Whether float16 would only round these: none overflows, they do not underflow, and whole numbers stay exact."""
    sizes = np.abs(values[np.isfinite(values)])
    largest = float(sizes.max(initial=0))
    if largest > 2048 and (sizes == np.rint(sizes)).all():
        return largest <= 65504 and bool((sizes.astype(np.float16) == sizes).all())
    return largest == 0 or 1e-3 <= largest <= 65504


def widen_16_bit_floats(body: Body, target: Target) -> Body:
    return map_operations(body, functools.partial(_in_float32, target.converts_float16, {}))


def _in_float32(native: bool, unrounded: dict[Expr, Expr], node: Expr) -> Expr:
    """`unrounded` has the float32 form of each 16-bit result so far that rounding does not change."""
    operands = [arg for arg in node.args if isinstance(arg, Expr)]
    if node.op in ("load", "select", "bitcast") or all(part.dtype.widened is part.dtype for part in (node, *operands)):
        return node
    wide = [unrounded[operand] if operand in unrounded else _widen(operand, native) for operand in operands]
    if node.op == "cast" and wide[0].dtype is DType.FLOAT64:
        return _narrow(round_to_odd(wide[0]), node.dtype, native)
    result = wide[0].astype(node.dtype.widened) if node.op == "cast" else make(node.op, node.dtype.widened, *wide)
    narrow = _narrow(result, node.dtype, native)
    if node.op in _EXACT:
        unrounded[narrow] = result
    return narrow


def _as(dtype: DType, x: Expr) -> Expr:
    return make("bitcast", dtype, x)


def _widen(x: Expr, native: bool) -> Expr:
    if x.dtype.widened is x.dtype:
        return x
    if x.op == "const":
        return const(x.args[0], _SINGLE)
    if x.dtype is DType.FLOAT16 and native:
        return x.astype(_SINGLE)
    bits = _as(DType.UINT16, x).astype(_WORD)
    if x.dtype is DType.BFLOAT16:
        return _as(_SINGLE, bitwise("shl", bits, 16))
    magnitude = bits & 0x7FFF
    moved = bitwise("shl", magnitude, 13)
    normal = where(magnitude >= 0x7C00, moved | 0x7F800000, moved + ((127 - 15) << 23))
    subnormal = _as(_WORD, magnitude.astype(DType.INT32).astype(_SINGLE) * 2.0**-24)
    return _as(_SINGLE, where(magnitude < 0x400, subnormal, normal) | bitwise("shl", bits & 0x8000, 16))


def _narrow(x: Expr, dtype: DType, native: bool) -> Expr:
    """Round to nearest, ties to even."""
    if dtype.widened is dtype:
        return x
    if dtype is DType.FLOAT16 and native:
        return x.args[0] if x.op == "cast" and x.args[0].dtype is dtype else x.astype(dtype)
    bits = _as(_WORD, x)
    magnitude = bits & 0x7FFFFFFF
    if dtype is DType.BFLOAT16:
        short = drop_bits(magnitude, 16)
        nan = 0x7FC0
    else:
        # Adding 0.5 has the hardware round to float16's smallest step, which is then the unit in the last place.
        subnormal = _as(_WORD, abs(x) + 0.5) - (126 << 23)
        short = where(magnitude < 113 << 23, subnormal, drop_bits(magnitude - ((127 - 15) << 23), 13))
        short = where(magnitude >= 143 << 23, 0x7C00, short)
        nan = 0x7E00
    signed = where(magnitude > 0x7F800000, nan, short) | (bitwise("shr", bits, 16) & 0x8000)
    return _as(dtype, signed.astype(DType.UINT16))


def drop_bits(bits: Expr, count: int) -> Expr:
    """Shift right, rounding to nearest with ties to even."""
    return bitwise("shr", bits + (bitwise("shr", bits, count) & 1) + ((1 << count - 1) - 1), count)


def round_to_odd(x: Expr) -> Expr:
    """A float64 as the float32 from which a second rounding gives what one alone would."""
    nearest = x.astype(_SINGLE)
    back = nearest.astype(x.dtype)
    bits = _as(_WORD, nearest)
    return _as(_SINGLE, where(equal(back, x), bits, where(abs(back) > abs(x), bits - 1, bits) | 1))
