"""Functions of one float element, written in terms of `exp`, `log` and `sqrt`. Each stays accurate near 0."""

import functools
import math
from collections.abc import Callable, Sequence

from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, const, equal, extreme, function, where


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluate a polynomial by Horner's rule. The coefficient of the lowest power comes first."""
    total = const(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def expm1(x: Expr) -> Expr:
    series = [1 / math.factorial(n + 1) for n in range(15 if x.dtype is DType.FLOAT64 else 8)]
    return where(abs(x) < 0.5, polynomial(x, series) * x, function("exp", x) - 1)


def log1p(x: Expr) -> Expr:
    rounded = x + 1
    lost = where((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return where(equal(rounded, 1), x, function("log", rounded) + lost)


def _odd(of_size: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """Extend a function of positive numbers by `f(-x) = -f(x)`."""

    @functools.wraps(of_size)
    def signed(x: Expr) -> Expr:
        return where(equal(x, 0), x, of_size(abs(x)) * where(x < 0, const(-1, x.dtype), 1))

    return signed


@_odd
def sinh(x: Expr) -> Expr:
    grown = expm1(x)
    root = function("exp", x * 0.5)
    return where(x < 20, (grown + grown / (grown + 1)) * 0.5, root * 0.5 * root)


def cosh(x: Expr) -> Expr:
    root = function("exp", abs(x) * 0.5)
    return root * 0.5 * root + 0.5 / (root * root)


@_odd
def asinh(x: Expr) -> Expr:
    near = log1p(x + x * x / (function("sqrt", x * x + 1) + 1))
    return where(x < 2**28, near, function("log", x) + math.log(2))


def acosh(x: Expr) -> Expr:
    near = log1p(x - 1 + function("sqrt", (x - 1) * (x + 1)))
    return where(x < 1, math.nan, where(x < 2**28, near, function("log", x) + math.log(2)))


@_odd
def atanh(x: Expr) -> Expr:
    return log1p(x * 2 / (1 - x)) * 0.5


@_odd
def atan(x: Expr) -> Expr:
    is_small = x < math.sqrt(2) - 1
    is_large = x > math.sqrt(2) + 1
    rest = where(is_small, x, where(is_large, -1 / x, (x - 1) / (x + 1)))
    series = [(-1) ** n / (2 * n + 1) for n in range(20 if x.dtype is DType.FLOAT64 else 9)]
    start = where(is_small, 0, where(is_large, const(math.pi / 2, x.dtype), math.pi / 4))
    return polynomial(rest * rest, series) * rest + start


def asin(x: Expr) -> Expr:
    return atan(x / function("sqrt", (1 - x) * (1 + x)))


def acos(x: Expr) -> Expr:
    return atan(function("sqrt", (1 - x) / (1 + x))) * 2


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + function("exp", -x))


def softplus(x: Expr) -> Expr:
    small = function("exp", -abs(x))
    rounded = small + 1
    return extreme("max", x, 0) + function("log", rounded) + (small - (rounded - 1)) / rounded


def elu(x: Expr, alpha: float = 1.0) -> Expr:
    return where(x < 0, expm1(x) * alpha, x)
