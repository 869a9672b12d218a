"""Spells `exp`, `log`, `tanh`, `erf` and `pow` out as arithmetic, so that they vectorise and call no library.

Each is within 4 units in the last place, and treats NaN, infinities, signed zeros and subnormals as NumPy does,
unless the processor itself takes subnormals for zero.
The coefficients are minimax or Chebyshev fits, lowest power first, of the function named beside them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, const, extreme, make, where
from tilewright.ir.kernel import Body, map_operations
from tilewright.ops.functions import polynomial

LN2 = (0.6931471803691238, 1.9082149292705877e-10)
"""ln 2 in two float64 parts, as `_FloatFormat.ln2` describes."""


@dataclass(frozen=True)
class _FloatFormat:
    bits: DType
    mantissa: int
    bias: int
    ln2: tuple[float, float]
    """ln 2 in two parts, the first so short that its product with any exponent is exact."""
    exp: tuple[float, ...]
    """(exp(r) - 1 - r) / r**2, for |r| <= ln(2) / 2."""
    log: tuple[float, ...]
    """(2 atanh(s) / s - 2) / s**2, in powers of s**2, for |s| <= 0.172."""


# fmt: off
_FORMATS = {
    DType.FLOAT32: _FloatFormat(
        DType.INT32, 23, 127, (0.693359375, math.log(2) - 0.693359375),
        (0.5, 0.1666657702559799, 0.041666554662050534, 0.008363173074513711, 0.001392617611993558),
        (0.6666668503957586, 0.3998878056602198, 0.2957994939197279),
    ),
    DType.FLOAT64: _FloatFormat(
        DType.INT64, 52, 1023, LN2,
        (0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326141, 0.0013888888888883752,
         0.00019841269874800493, 2.4801587325533363e-05, 2.7557255425746435e-06, 2.7557273661348637e-07,
         2.510520637395701e-08, 2.0914679376583935e-09),
        (0.666666666666667, 0.39999999999899505, 0.28571428625975487, 0.2222221113479508, 0.18182889125261723,
         0.15331721600556042, 0.14616449685043406),
    ),
}
# log2(erfc(x)) / x, for 0 <= x <= 4; and (2**r - 1) / r, for |r| <= 1/2, finely and roughly.
_LOG_ERFC = (
    -1.627907, -0.9184447, -0.14832157, 0.027852211, -0.00026511744, -0.0018281599, 0.0005573503, -5.9753245e-05,
)
_GROWTH = (0.6931472, 0.24022649, 0.055503674, 0.009618311, 0.0013387392, 0.00015381894)
_ROUGH_GROWTH = (0.693147, 0.24022247, 0.055507112, 0.009671297, 0.0013269448)
# erf(x) / x, in powers of x**2, for |x| <= 1.
_ERF = (
    1.1283791670955126, -0.3761263890318375, 0.11283791670954879, -0.026866170645076792, 0.0052239776248180145,
    -0.000854832698083379, 0.0001205533111164271, -1.4925595266831182e-05, 1.6461000484121368e-06,
    -1.6350312701054695e-07, 1.4659775274047436e-08, -1.1372848856791674e-09, 5.957176147748911e-11,
)
# erfc(x) exp(x**2), in powers of 1/x - 7/12, for 1 <= x <= 6.
_SCALED_ERFC = (
    0.2897221163234642, 0.3968704560302751, -0.1775868509285143, 0.038999327356093585, 0.034319978620917034,
    -0.05879495995315363, 0.05075799640963184, -0.0253569989606195, -0.0044543789315782106, 0.028750144548516602,
    -0.041198638230533595, 0.03929875250499522, -0.024255795071217705, 0.000252750252778213, 0.026965325060750125,
    -0.04922198415905474, 0.05397757621385616, -0.044748647653066555, 0.05474666184919451, -0.03741634129231037,
    -0.12983593562362408, 0.2510169158039844, -0.04385624586799439, -0.10669280535574305,
)
# fmt: on


def expand_functions(body: Body) -> Body:
    """Replace each of these functions in a kernel's body by its arithmetic."""
    return map_operations(body, lambda node: _FUNCTIONS[node.op](*node.args) if node.op in _FUNCTIONS else node)


def _bits(x: Expr) -> Expr:
    """The bits of a float, as an integer of the same width."""
    return make("bitcast", _FORMATS[x.dtype].bits, x)


def _power_of_two(n: Expr, dtype: DType) -> Expr:
    return make("bitcast", dtype, expr.bitwise("shl", n + _FORMATS[dtype].bias, _FORMATS[dtype].mantissa))


def _with_sign(magnitude: Expr, x: Expr) -> Expr:
    """A magnitude, which must not be negative, with the sign of x."""
    return make("bitcast", x.dtype, _bits(magnitude) | (_bits(x) & _FORMATS[x.dtype].bits.lowest))


def _reduced_exp(x: Expr) -> tuple[Expr, Expr]:
    """The integer n and the small q for which `exp(x) = 2**n * (1 + q)`."""
    form = _FORMATS[x.dtype]
    shift = const(1.5 * 2**form.mantissa, x.dtype)  # Adding it leaves the nearest integer in the low bits.
    shifted = x * (1 / math.log(2)) + shift
    n = shifted - shift
    r = n * -form.ln2[1] + (n * -form.ln2[0] + x)
    return _bits(shifted) - _bits(shift), r * r * polynomial(r, form.exp) + r


def _exp(x: Expr) -> Expr:
    form = _FORMATS[x.dtype]
    # Lanes that underflow are kept out of the arithmetic, where subnormals are slow.
    vanishes = x < -(form.bias + form.mantissa) * math.log(2)
    n, q = _reduced_exp(where(vanishes, 0, extreme("min", x, (form.bias + 2) * math.log(2))))
    return where(vanishes, 0, times_power_of_two(q + 1, n))


def times_power_of_two(x: Expr, n: Expr) -> Expr:
    """`x * 2**n`, for an integer as wide as x. It takes two steps, which reach the subnormals and infinity."""
    half = expr.bitwise("shr", n, 1)
    return x * _power_of_two(half, x.dtype) * _power_of_two(n - half, x.dtype)


def _tanh(x: Expr) -> Expr:
    n, q = _reduced_exp(extreme("min", abs(x), 20) * 2)
    scale = _power_of_two(n, x.dtype)
    grown = scale * q + (scale - 1)
    return _with_sign(grown / (grown + 2), x)


def split_exponent(x: Expr) -> tuple[Expr, Expr]:
    """For a positive x, the whole number n and the m within a factor of sqrt(2) of 1 for which `x = 2**n * m`."""
    form = _FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    root_half = _bits(const(math.sqrt(0.5), x.dtype))
    above = _bits(where(subnormal, x * 2.0**form.mantissa, x)) - root_half
    exponent = expr.bitwise("shr", above, form.mantissa).astype(DType.INT32).astype(x.dtype)
    exponent = where(subnormal, exponent - form.mantissa, exponent)
    return exponent, make("bitcast", x.dtype, (above & (2**form.mantissa - 1)) + root_half)


def _log(x: Expr) -> Expr:
    form = _FORMATS[x.dtype]
    exponent, mantissa = split_exponent(x)
    f = mantissa - 1
    s = f / (f + 2)
    finite = exponent * form.ln2[0] + (exponent * form.ln2[1] + (s * (s * s * polynomial(s * s, form.log) - f) + f))
    return where(x > 0, where(x < math.inf, finite, x), where(expr.equal(x, 0), const(-math.inf, x.dtype), math.nan))


def _split_power(a: Expr, b: Expr | float) -> tuple[Expr, Expr]:
    """For float32, a power of two and an r of at most 1/2 such that `2**(a*b) = power * 2**r`. 2**-127 becomes 0."""
    shift = const(1.5 * 2**23 + 127, a.dtype)
    shifted = a * b + shift
    return make("bitcast", a.dtype, expr.bitwise("shl", _bits(shifted), 23)), a * b + (shift - shifted)


def exp_up_to_zero(x: Expr) -> Expr:
    """`exp(x)` for `x <= 0`, as a softmax needs it, in half the work.

    The result is 0 where it would be below 1e-38, and its relative error is at most `1e-7 * (2 - x)`.
    """
    if x.dtype is not DType.FLOAT32:
        return expr.function("exp", x)
    power, r = _split_power(extreme("max", x, -88), 1 / math.log(2))
    return polynomial(r, (1, *_ROUGH_GROWTH)) * power


def _erf(x: Expr) -> Expr:
    if x.dtype is DType.FLOAT32:
        size = extreme("min", abs(x), 4)
        power, r = _split_power(size, polynomial(size, _LOG_ERFC))
        return _with_sign(polynomial(r, tuple(-c for c in _GROWTH)) * (r * power) + (1 - power), x)
    far = extreme("max", extreme("min", abs(x), 6), 1)
    erfc = _exp(-far * far) * polynomial(1 / far - 7 / 12, _SCALED_ERFC)
    return where(abs(x) < 1, x * polynomial(x * x, _ERF), _with_sign(1 - erfc, x))


def _pow(x: Expr, exponent: Expr) -> Expr:
    """A power of a float32, computed in float64 so that the spare digits absorb the error.

    `power.py` handles float64.
    """
    wide = x.astype(DType.FLOAT64)
    number = exponent.args[0]
    if number.is_integer():
        return expr.whole_power(wide, int(number)).astype(x.dtype)
    return _exp(_log(where(wide > -math.inf, wide, -wide)) * number).astype(x.dtype)


_FUNCTIONS: dict[str, Callable[..., Expr]] = {"exp": _exp, "log": _log, "tanh": _tanh, "erf": _erf, "pow": _pow}
