"""Sine, cosine and tangent of float32 and narrower floats, of any size, worked out in float64."""

import math
from collections.abc import Callable, Sequence

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.compute import compute, require
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index
from tilewright.ir.tensor import Tensor
from tilewright.ops.broadcast import map_elements
from tilewright.ops.definition import operator
from tilewright.ops.functions import polynomial

_DIGITS = "28be60db9391054a7f09d5f47d4d377036d8a5664f10e4107"
_TURNS = [math.ldexp(int(_DIGITS[n : n + 7], 16), -4 * (n + 7)) for n in range(0, len(_DIGITS), 7)]
"""1 / 2pi in parts of 28 bits. The product of each with a float32 is exact, so whole turns can be dropped from it."""


@operator(elementwise=True)
def sin(x: Tensor) -> Tensor:
    """The sine. The data cannot be float64, but the target must support float64, in which it is computed."""
    return _map_turns("sin", x, lambda turns: _sine(turns, 7))


@operator(elementwise=True)
def cos(x: Tensor) -> Tensor:
    """The cosine, with the limits of `sin`."""
    return _map_turns("cos", x, lambda turns: _sine(turns + 0.25, 7))


@operator(elementwise=True)
def tan(x: Tensor) -> Tensor:
    """The tangent, with the limits of `sin`."""
    return _map_turns("tan", x, lambda turns: _sine(turns, 7) / _sine(turns + 0.25, 7))


def _map_turns(op: str, x: Tensor, function: Callable[[Expr], Expr]) -> Tensor:
    """Apply a function to each angle, which is given to it in turns of a full circle, with the whole turns dropped."""
    if x.dtype.widened is not DType.FLOAT32:
        raise Error(f"{op}: the data must be float32 or a narrower float, got {x.dtype}; cast it first")

    def element(value: Expr) -> Expr:
        first, *others = (_fraction(value.astype(DType.FLOAT64) * part) for part in _TURNS)
        return function(sum(others, first)).astype(DType.FLOAT32).astype(x.dtype)

    return map_elements(op, element, x)


def sine_of_turns(turns: Expr) -> Expr:
    return _sine(turns, 11 if turns.dtype is DType.FLOAT64 else 7)


def _sine(turns: Expr, terms: int) -> Expr:
    """The sine of an angle that is given in turns, by this many terms of its Taylor series."""
    turns = _fraction(turns)
    angle = expr.where(turns > 0.25, 0.5 - turns, expr.where(turns < -0.25, -0.5 - turns, turns)) * math.tau
    return polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(terms)]) * angle


@operator()
def fourier_matrix(shape: Sequence[Size], length: Size, inverse: bool) -> Tensor:
    """What each term and part of a signal adds to each of its transform's, as (outputs, parts, terms, parts).

    If the transform has one part, it is real, and the signal is the first half of a symmetric one.
    """

    def element(k: Index, part: Index, j: Index, from_part: Index) -> Expr:
        turns = (j * k % length).astype(DType.FLOAT64) / length * (1 if inverse else -1)
        value = _sine(turns + (from_part - part + 1).astype(DType.FLOAT64) / 4, 11)
        if shape[1] == 1:
            value = expr.where((j > 0) & (j * 2 < length), value * 2, value)
        return value / length if inverse else value

    check = require(as_index(length) > 0, f"a Fourier transform cannot have the length {length}")
    return compute(shape, element, name="fourier_matrix", checks=[check])


def _fraction(turns: Expr) -> Expr:
    return turns - expr.function("round", turns)
