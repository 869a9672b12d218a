"""The rarer functions of floats, written over `exp`, `log` and `sqrt`. Each keeps its digits near 0."""

import math
from collections.abc import Callable, Sequence

from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, const, equal, function, where
from tilewright.ir.tensor import Tensor
from tilewright.ops.broadcast import map_elements
from tilewright.ops.definition import operator


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The lowest power comes first."""
    total = const(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def expm1(x: Expr) -> Expr:
    series = [1 / math.factorial(n + 1) for n in range(15 if x.dtype is DType.FLOAT64 else 8)]
    return where(abs(x) < 0.5, polynomial(x, series) * x, function("exp", x) - 1)


def _log1p(x: Expr) -> Expr:
    rounded = x + 1
    lost = where((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return where(equal(rounded, 1), x, function("log", rounded) + lost)


def _odd(of_size: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: where(equal(x, 0), x, of_size(abs(x)) * where(x < 0, const(-1, x.dtype), 1))


@_odd
def _sinh(x: Expr) -> Expr:
    grown, root = expm1(x), function("exp", x * 0.5)
    return where(x < 20, (grown + grown / (grown + 1)) * 0.5, root * 0.5 * root)


def _cosh(x: Expr) -> Expr:
    root = function("exp", abs(x) * 0.5)
    return root * 0.5 * root + 0.5 / (root * root)


@_odd
def _asinh(x: Expr) -> Expr:
    near = _log1p(x + x * x / (function("sqrt", x * x + 1) + 1))
    return where(x < 2**28, near, function("log", x) + math.log(2))


def _acosh(x: Expr) -> Expr:
    near = _log1p(x - 1 + function("sqrt", (x - 1) * (x + 1)))
    return where(x < 1, math.nan, where(x < 2**28, near, function("log", x) + math.log(2)))


@_odd
def _atan(x: Expr) -> Expr:
    is_small, is_large = x < math.sqrt(2) - 1, x > math.sqrt(2) + 1
    rest = where(is_small, x, where(is_large, -1 / x, (x - 1) / (x + 1)))
    series = [(-1) ** n / (2 * n + 1) for n in range(20 if x.dtype is DType.FLOAT64 else 9)]
    start = where(is_small, 0, where(is_large, const(math.pi / 2, x.dtype), math.pi / 4))
    return polynomial(rest * rest, series) * rest + start


FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "expm1": expm1,
    "log1p": _log1p,
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _odd(lambda x: _log1p(x * 2 / (1 - x)) * 0.5),
    "atan": _atan,
    "asin": lambda x: _atan(x / function("sqrt", (1 - x) * (1 + x))),
    "acos": lambda x: _atan(function("sqrt", (1 - x) / (1 + x))) * 2,
}


@operator(elementwise=True)
def special(x: Tensor, name: str) -> Tensor:
    """The function of this name: expm1, log1p, sinh, cosh, asinh, acosh, atanh, atan, asin or acos."""
    if name not in FUNCTIONS or not x.dtype.is_float:
        raise Error(f"special: it takes floats and one of {', '.join(FUNCTIONS)}, got {x.dtype} and {name!r}")
    return map_elements(name, lambda value: FUNCTIONS[name](value.astype(x.dtype.widened)).astype(x.dtype), x)
