"""Spells a power of float64 out as arithmetic that is within 0.6 of a unit in the last place.

`exp(log(x) * y)` is off by about `log(x) * y` units, so that 25 ** 0.5 comes out below 5. Here the logarithm and the
product are each carried as two floats, and a power that a float64 can hold comes out exactly.
"""

import math
from fractions import Fraction
from typing import NamedTuple

from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, const, equal, extreme, function, make, rounded, where
from tilewright.ir.kernel import Body, map_operations
from tilewright.lower.functions import LN2, split_exponent, times_power_of_two
from tilewright.ops.functions import polynomial

_FLOAT = DType.FLOAT64
_BITS = DType.INT64
_LN2_HIGH, _LN2_LOW = LN2


class _DoubleDouble(NamedTuple):
    """The number `high + low`, where `low` is about what rounding took from `high`."""

    high: Expr
    low: Expr


def expand_float64_powers(body: Body) -> Body:
    """Replace each power of a float64 in a kernel's body by its arithmetic."""
    return map_operations(body, lambda node: _power(*node.args) if node.op == "pow" and node.dtype is _FLOAT else node)


def _power(x: Expr, y: Expr) -> Expr:
    """`x ** y`, where x is not negative and y is not 0."""
    bounded = extreme("max", extreme("min", y, 2.0**70), -(2.0**70))  # Past that, all but 1 gives 0 or infinity.
    size = _exp(_product(_log(x), _DoubleDouble(bounded, const(0, _FLOAT))))
    limit = where((x < 1) ^ (y < 0), const(0, _FLOAT), math.inf)
    is_number = equal(x, x) & equal(y, y)
    return where(is_number, where((x > 0) & (x < math.inf), size, limit), math.nan)


def _log(x: Expr) -> _DoubleDouble:
    """With `x = 2**n * m` and `s = (m - 1) / (m + 1)`, it is `n*log(2) + 2*s + 2*s**3/3 + 2*s**5/5 + ...`."""
    n, m = split_exponent(x)
    divisor = _exact_sum(m, const(1, _FLOAT))
    quotient = (m - 1) / divisor.high
    back = _exact_product(quotient, divisor.high)
    s = _DoubleDouble(quotient, (m - 1 - back.high - back.low - quotient * divisor.low) / divisor.high)

    square = _product(s, s)
    two_thirds = _DoubleDouble(const(2 / 3, _FLOAT), const(float(Fraction(2, 3) - Fraction(2 / 3)), _FLOAT))
    later_terms = rounded(square.high * polynomial(square.high, [2 / k for k in range(5, 29, 2)]))
    tail = _product(_product(square, s), _plus(two_thirds, later_terms))
    total = _plus(_plus(tail, s.high * 2), n * _LN2_HIGH)
    return _exact_sum(total.high, total.low + s.low * 2 + n * _LN2_LOW)


def _exp(t: _DoubleDouble) -> Expr:
    """With `t = n*log(2) + r`, it is `2**n * (1 + r + r**2/2 + ...)`."""
    high = where(abs(t.high) < 800, t.high, where(t.high < 0, const(-800, _FLOAT), 800))
    low = where(abs(t.high) < 800, t.low, 0)
    n = function("round", high * (1 / math.log(2)))
    r = _exact_sum(high - n * _LN2_HIGH, low - n * _LN2_LOW)
    square = _exact_product(r.high, r.high)
    later_terms = square.high * r.high * polynomial(r.high, [1 / math.factorial(k) for k in range(3, 16)])
    total = _plus(_exact_sum(const(1, _FLOAT), r.high), square.high * 0.5)
    size = total.high + (total.low + square.low * 0.5 + later_terms + r.low * total.high)
    return times_power_of_two(size, n.astype(DType.INT32).astype(_BITS))


def _exact_sum(a: Expr, b: Expr) -> _DoubleDouble:
    """The rounded sum of two floats, and its rounding error."""
    total = a + b
    share = total - a
    return _DoubleDouble(total, (a - (total - share)) + (b - share))


def _exact_product(a: Expr, b: Expr) -> _DoubleDouble:
    """The rounded product of two floats, and its rounding error.

    It needs no multiply-add, because the products of the high and low parts of two mantissas fit a float.
    """
    (a_high, a_low), (b_high, b_low) = _split_mantissa(a), _split_mantissa(b)
    product = rounded(a * b)
    return _DoubleDouble(product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low)


def _split_mantissa(x: Expr) -> _DoubleDouble:
    high = make("bitcast", _FLOAT, make("bitcast", _BITS, x) & -(1 << 27))
    return _DoubleDouble(high, x - high)


def _plus(a: _DoubleDouble, b: Expr) -> _DoubleDouble:
    total = _exact_sum(a.high, b)
    return _DoubleDouble(total.high, total.low + a.low)


def _product(a: _DoubleDouble, b: _DoubleDouble) -> _DoubleDouble:
    product = _exact_product(a.high, b.high)
    return _DoubleDouble(product.high, product.low + (a.high * b.low + a.low * b.high))
