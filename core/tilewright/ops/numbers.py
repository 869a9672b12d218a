"""Operators that look at a number's bits or digits: bit logic, shifts, remainders and powers. They broadcast."""

import math

from tilewright.errors import Error
from tilewright.ir import expr, reduction
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, bitwise, const, equal, extreme, make, where
from tilewright.ir.tensor import Tensor
from tilewright.ops.broadcast import TensorOrNumber, map_elements
from tilewright.ops.definition import operator, require_same_dtype, require_tensors

_WIDE = DType.FLOAT64
_WORD = DType.INT64


@operator(elementwise=True)
def bit_logic(a: Tensor, b: Tensor | int, op: str) -> Tensor:
    """Combine the bits of `a` and `b`, where `op` is "and", "or" or "xor"."""
    return map_elements(op, lambda x, y: bitwise(op, x, y), a, b)


@operator(elementwise=True)
def shift(x: Tensor, count: Tensor, *, left: bool) -> Tensor:
    """Shift bits left or right. A count that is negative, or is the width or more, shifts every bit out."""
    if not x.dtype.is_integer:
        raise Error(f"shift: it takes integers, got {x.dtype}")
    last = 8 * x.dtype.bytes - 1

    def element(value: Expr, places: Expr) -> Expr:
        fits = (places >= 0) & (places <= last)
        moved = bitwise("shl" if left else "shr", value, where(fits, places, last))
        return moved if x.dtype.is_signed and not left else where(fits, moved, 0)

    return map_elements("shift", element, x, count)


@operator(elementwise=True, exact=["x"])
def bitcast(x: Tensor, dtype: DType) -> Tensor:
    """The same bits as another dtype of that width."""
    if dtype.bits != x.dtype.bits:
        raise Error(f"bitcast: {x.dtype} and {dtype} differ in width")
    if DType.BOOL in (dtype, x.dtype):
        return map_elements("bitcast", lambda value: value.astype(dtype), x)
    return map_elements("bitcast", lambda value: make("bitcast", dtype, value), x)


def remainder(a: Tensor, b: Tensor, *, truncated: bool = False) -> Tensor:
    """The exact remainder of `a / b`. It has the sign of `b`, or that of `a` if `truncated`.

    An integer that is divided by 0 is its own remainder. Floats need a target that has float64.
    """
    require_tensors("remainder", a=a, b=b)
    require_same_dtype("remainder", a, b)
    return _float_remainder(a, b, truncated) if a.dtype.is_float else _integer_remainder(a, b, truncated)


@operator("remainder", elementwise=True)
def _integer_remainder(a: Tensor, b: Tensor, truncated: bool) -> Tensor:
    return map_elements("remainder", lambda x, y: _rest(x, y) if truncated else _floored(_rest(x, y), y), a, b)


def _rest(x: Expr, y: Expr) -> Expr:
    return x - x / y * y


def _floored(rest: Expr, y: Expr) -> Expr:
    return where(((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0)), rest + y, rest)


@operator("float_remainder")
def _float_remainder(a: Tensor, b: Tensor, truncated: bool) -> Tensor:
    def element(x: Expr, y: Expr) -> Expr:
        size = _rest_by_digits(x, y) if x.dtype is _WIDE else _rest_by_long_division(x, y)
        rest = where((abs(x) < abs(y)) | equal(x, 0), x, where(x < 0, -size, size))
        if not truncated:
            rest = where(equal(rest, 0), where(y < 0, const(-0.0, x.dtype), 0), _floored(rest, y))
        return where((abs(x) < math.inf) & (abs(y) > 0), rest, math.nan)

    return map_elements("remainder", element, a, b)


def _rest_by_long_division(x: Expr, y: Expr) -> Expr:
    """The magnitude of the remainder of floats that have at most 24 digits.

    Each step takes 28 bits of the quotient. Their product with the divisor fits float64, so no step rounds.
    """
    rest = abs(x).astype(_WIDE)
    for step in reversed(range(2 if x.dtype is DType.FLOAT16 else 10)):
        divisor = abs(y).astype(_WIDE) * 2.0 ** (28 * step)
        rest = rest - expr.function("floor", rest / divisor) * divisor
    return rest.astype(x.dtype)


def _rest_by_digits(x: Expr, y: Expr) -> Expr:
    """The magnitude of the remainder of float64s, each of which is an integer times a power of two.

    The integer of `x` is multiplied by the ratio of the two powers, 62 bits at a time, modulo the integer of `y`.
    """
    k = reduction.reduce_axis(35)
    (digits, high), (modulus, low) = _digits_and_exponent(x), _digits_and_exponent(y)
    power = bitwise("shl", const(1, _WORD), extreme("max", extreme("min", high - low - (k - 1) * 62, 62), 0))
    terms = [_rest(where(k < 1, digits, power), modulus), modulus]
    left, _ = reduction.reduce(terms, over=k, identity=[1, 0], combine=_modular_product)
    return left.astype(_WIDE) * (abs(y) / modulus.astype(_WIDE))


def _digits_and_exponent(x: Expr) -> tuple[Expr, Expr]:
    bits = make("bitcast", _WORD, abs(x.astype(_WIDE)))
    exponent = extreme("max", bitwise("shr", bits, 52), 1)
    return bits - bitwise("shl", exponent - 1, 52), exponent


def _modular_product(a: tuple[Expr, ...], b: tuple[Expr, ...]) -> list[Expr]:
    """Multiply two numbers modulo a third.

    Floats estimate the quotient to within a few, so the difference fits although both products wrap.
    """
    modulus = extreme("max", a[1], b[1])
    quotient = (a[0].astype(_WIDE) * b[0].astype(_WIDE) / modulus.astype(_WIDE)).astype(_WORD)
    return [_rest(a[0] * b[0] - (quotient - 8) * modulus, modulus), modulus]


@operator(elementwise=True)
def power(x: Tensor, exponent: TensorOrNumber) -> Tensor:
    """`x` to a power, in the dtype of `x`. Integers take only whole numbers that are not negative, or a tensor.

    A tensor of exponents may have any dtype. With floats it needs a target that has float64.
    """
    if isinstance(exponent, Tensor):
        return _to_powers(x, exponent)
    is_natural = float(exponent).is_integer() and exponent >= 0
    if not math.isfinite(exponent) or not (is_natural or x.dtype.is_float):
        raise Error(f"power: {x.dtype} cannot be raised to {exponent}")

    def raised(value: Expr) -> Expr:
        if exponent == 0.5:  # The two differ at -0.0 and at minus infinity.
            return where(equal(value, -math.inf), math.inf, abs(expr.function("sqrt", value)))
        if not value.dtype.is_float or exponent in (0, 1, 2) or (value.dtype is _WIDE and exponent == 3):
            return expr.whole_power(value, int(exponent))
        if value.dtype is _WIDE:
            return _float_power(value, const(exponent, _WIDE))
        return make("pow", value.dtype, value, const(exponent, value.dtype))

    return map_elements("power", lambda value: raised(value.astype(x.dtype.widened)).astype(x.dtype), x)


def _to_powers(x: Tensor, exponent: Tensor) -> Tensor:
    if DType.BOOL in (x.dtype, exponent.dtype):
        raise Error("power: it takes numbers, not bools; cast them first")

    def of_integers(base: Expr, power: Expr) -> Expr:
        count = abs(power).astype(DType.UINT64)
        count = where(count < 64, count, (count & 1) + 62)  # Past that, only 0, 1 and -1 have powers that fit.
        return where((power < 0) & ~equal(abs(base), 1), 0, _by_squaring(base, count.astype(DType.INT32)))

    is_float = x.dtype.is_float or exponent.dtype.is_float
    return map_elements("power", _float_power if is_float else of_integers, x, exponent)


def _float_power(x: Expr, exponent: Expr) -> Expr:
    """Raise to a power as C's `pow` does for two doubles, and give the result in the dtype of `x`."""
    base = x.astype(_WIDE)
    power = exponent.astype(_WIDE)
    is_whole = equal(expr.function("floor", power), power)
    half = power * 0.5
    if x.dtype.widened is DType.FLOAT32:  # The error of the quicker way lies in digits that the result drops.
        size = expr.function("exp", expr.function("log", abs(base)) * power)
    else:
        size = make("pow", _WIDE, abs(base), power)
    size = where(equal(abs(base), 1) | equal(power, 0), 1, size)
    flips = (make("bitcast", _WORD, base) < 0) & is_whole & ~equal(expr.function("floor", half), half)
    return where((base < 0) & (base > -math.inf) & ~is_whole, math.nan, where(flips, -size, size)).astype(x.dtype)


def _by_squaring(base: Expr, count: Expr) -> Expr:
    result = const(1, base.dtype)
    for bit in range(6):
        result = result * where(equal(count & (1 << bit), 0), 1, base)
        base = base * base
    return result
