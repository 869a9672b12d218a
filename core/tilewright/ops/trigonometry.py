"""Sine and cosine of float32 and narrower floats, of any size, worked out in float64."""

import math

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.tensor import Tensor
from tilewright.ops.broadcast import map_elements
from tilewright.ops.definition import operator

_DIGITS = "28be60db9391054a7f09d5f47d4d377036d8a5664f10e4107"
_TURNS = [math.ldexp(int(_DIGITS[n : n + 7], 16), -4 * (n + 7)) for n in range(0, len(_DIGITS), 7)]
"""1 / 2pi in parts of 28 bits. The product of each with a float32 is exact, so whole turns can be dropped from it."""


@operator(elementwise=True)
def sin(x: Tensor) -> Tensor:
    """The sine. It takes no float64, and needs a target that has it."""
    return _wave("sin", x, 0)


@operator(elementwise=True)
def cos(x: Tensor) -> Tensor:
    """The cosine, with the limits of `sin`."""
    return _wave("cos", x, 0.25)


def _wave(op: str, x: Tensor, phase: float) -> Tensor:
    if x.dtype.widened is not DType.FLOAT32:
        raise Error(f"{op}: the data must be float32 or a narrower float, got {x.dtype}; cast it first")

    def element(value: Expr) -> Expr:
        first, *others = (_fraction(value.astype(DType.FLOAT64) * part) for part in _TURNS)
        turns = _fraction(sum(others, first) + phase)
        angle = expr.where(turns > 0.25, 0.5 - turns, expr.where(turns < -0.25, -0.5 - turns, turns)) * math.tau
        series = expr.const(0, DType.FLOAT64)
        for n in reversed(range(7)):
            series = series * (angle * angle) + (-1) ** n / math.factorial(2 * n + 1)
        return (series * angle).astype(DType.FLOAT32).astype(x.dtype)

    return map_elements(op, element, x)


def _fraction(turns: Expr) -> Expr:
    return turns - expr.function("round", turns)
