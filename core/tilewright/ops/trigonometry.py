"""Sine, cosine and tangent, of arguments of any size.

All three first drop the whole turns from the angle, exactly enough that none of its digits is lost (Payne and Hanek's
reduction). A float32 needs only float64 for that. A float64 takes integers, and a table of the bits of 1 / 2pi.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, bitwise, equal, make, where
from tilewright.ir.tensor import Array, Tensor, constant
from tilewright.ops.broadcast import map_elements
from tilewright.ops.definition import operator, require_floats
from tilewright.ops.functions import polynomial

_DIGITS = "28be60db9391054a7f09d5f47d4d377036d8a5664f10e4107"
_TURNS = [math.ldexp(int(_DIGITS[n : n + 7], 16), -4 * (n + 7)) for n in range(0, len(_DIGITS), 7)]
"""1 / 2pi in parts of 28 bits. The product of each with a float32 is exact, so whole turns can be dropped from it."""
_EXPONENT_OF_ONE_HALF = 1022
_EXPONENT_OF_INFINITY = 2047
_EXPONENT_OF_WHOLE_NUMBERS = 1075
"""A float64 with this biased exponent equals its 53-bit significand."""
_LOW_HALF = 0xFFFFFFFF

_Trigonometric = Callable[[Expr, Expr], Expr]
"""Gives a function's value from the sine and the cosine."""


@operator(elementwise=True)
def sin(x: Tensor) -> Tensor:
    """The sine. It is computed in float64, so the target must support that."""
    return _map_angles("sin", x, lambda sine, _: sine)


@operator(elementwise=True)
def cos(x: Tensor) -> Tensor:
    """The cosine, with the limits of `sin`."""
    return _map_angles("cos", x, lambda _, cosine: cosine)


@operator(elementwise=True)
def tan(x: Tensor) -> Tensor:
    """The tangent, with the limits of `sin`."""
    return _map_angles("tan", x, lambda sine, cosine: sine / cosine)


def _map_angles(op: str, x: Tensor, function: _Trigonometric) -> Tensor:
    require_floats(op, x)
    if x.dtype is DType.FLOAT64:
        table = constant(_turns_by_exponent(), name="turns")
        return map_elements(op, lambda value: function(*sine_and_cosine(*_reduced(value, table))), x)

    def element(value: Expr) -> Expr:
        first, *others = (_fraction(value.astype(DType.FLOAT64) * part) for part in _TURNS)
        turns = sum(others, first)
        return function(sine_of_turns(turns, 7), sine_of_turns(turns + 0.25, 7)).astype(DType.FLOAT32).astype(x.dtype)

    return map_elements(op, element, x)


def sine_of_turns(turns: Expr, terms: int) -> Expr:
    """The sine of an angle that is given in turns of a full circle, by this many terms of its Taylor series."""
    turns = _fraction(turns)
    angle = where(turns > 0.25, 0.5 - turns, where(turns < -0.25, -0.5 - turns, turns)) * math.tau
    return polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(terms)]) * angle


def _fraction(turns: Expr) -> Expr:
    return turns - expr.function("round", turns)


def sine_and_cosine(quarters: Expr, angle: Expr) -> tuple[Expr, Expr]:
    """The sine and the cosine of a whole number of quarter turns, plus an angle of at most pi / 4 either way."""
    terms = range(1, 9 if angle.dtype is DType.FLOAT64 else 5)
    square = angle * angle
    sine = angle + polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in terms]) * square * angle
    sine = where(equal(angle, 0), angle, sine)  # The sum has lost the sign of a zero.
    cosine = 1 + polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in terms]) * square

    def sine_after(turned: Expr) -> Expr:
        size = where(equal(turned & 1, 0), sine, cosine)
        return where(equal(turned & 2, 0), size, -size)

    return sine_after(quarters), sine_after(quarters + 1)


def _reduced(x: Expr, table: Tensor) -> tuple[Expr, Expr]:
    """Write a float64 as a number of quarter turns, plus an angle of at most pi / 4 either way.

    The float is its significand times a power of two, and the table has the fraction of a turn that each such power
    makes. Their product, less the whole turns, is worked out to 128 bits. No float64 lies closer than 2**-64 of a turn
    to a multiple of a quarter, so that always leaves enough digits.
    """
    bits = make("bitcast", DType.UINT64, abs(x))
    exponent = bitwise("shr", bits, 52).astype(DType.INT64)
    significand = (bits & (2**52 - 1)) | 2**52
    row = expr.extreme("max", exponent - _EXPONENT_OF_ONE_HALF, 0)
    first, second, third = (table[row, word] for word in range(3))
    middle = significand * second
    low = middle + _high_product(significand, third)
    high = significand * first + _high_product(significand, second) + (low < middle).astype(DType.UINT64)

    quarters = bitwise("shr", high + 2**61, 62)
    rest = (high - bitwise("shl", quarters, 62)).astype(DType.INT64)
    leading = (rest & -(2**32)).astype(DType.FLOAT64) + (rest & _LOW_HALF).astype(DType.FLOAT64)
    # A small negative angle cancels against the low word, so its 64 bits are added in two exact halves.
    for shift, half in ((32, bitwise("shr", low, 32)), (64, low & _LOW_HALF)):
        leading += half.astype(DType.INT64).astype(DType.FLOAT64) * 2.0**-shift
    angle = leading * (math.tau * 2.0**-64)

    is_small = abs(x) <= math.pi / 4
    signed_quarters = where(x < 0, -quarters.astype(DType.INT64), quarters.astype(DType.INT64))
    signed_angle = where(abs(x) < math.inf, where(x < 0, -angle, angle), math.nan)
    return where(is_small, 0, signed_quarters), where(is_small, x, signed_angle)


def _high_product(significand: Expr, word: Expr) -> Expr:
    """The high 64 bits of the product of two uint64."""
    a_high, b_high = (bitwise("shr", value, 32) for value in (significand, word))
    a_low, b_low = (value & _LOW_HALF for value in (significand, word))
    inner = a_high * b_low + bitwise("shr", a_low * b_low, 32)
    outer = a_low * b_high + (inner & _LOW_HALF)
    return a_high * b_high + bitwise("shr", inner, 32) + bitwise("shr", outer, 32)


@functools.cache
def _turns_by_exponent() -> Array:
    """For each exponent from that of 1/2 up, the fraction of a turn that a significand of 1 makes, as three uint64."""
    precision = 1400
    pi = 16 * _arctangent_of_inverse(5, precision) - 4 * _arctangent_of_inverse(239, precision)
    turns_per_radian = (1 << 2 * precision) // (2 * pi)
    rows = []
    for exponent in range(_EXPONENT_OF_ONE_HALF, _EXPONENT_OF_INFINITY + 1):
        fraction = turns_per_radian >> (precision - 192 - (exponent - _EXPONENT_OF_WHOLE_NUMBERS))
        rows.append([(fraction >> shift) % 2**64 for shift in (128, 64, 0)])
    return np.array(rows, np.uint64)


def _arctangent_of_inverse(n: int, precision: int) -> int:
    """The arctangent of 1 / n, times `2**precision`. Machin's formula makes pi from two of these."""
    total = 0
    power = (1 << precision) // n
    for k in range(precision):
        total += (-1) ** k * (power // (2 * k + 1))
        power //= n * n
    return total
