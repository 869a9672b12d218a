"""Functions of elements, for use inside a compute."""

from typing import overload

from tilewright.ir import expr, index
from tilewright.ir.expr import Expr, Operand
from tilewright.ir.index import Index, IndexLike


@overload
def minimum(a: IndexLike, b: IndexLike) -> Index: ...  # type: ignore[overload-overlap]
@overload
def minimum(a: Operand, b: Operand) -> Expr: ...
def minimum(a: Operand, b: Operand) -> Index | Expr:
    """The smaller of two indices, or of two values; NaN if either is."""
    return index.minimum(a, b) if isinstance(a, IndexLike) and isinstance(b, IndexLike) else expr.extreme("min", a, b)


@overload
def maximum(a: IndexLike, b: IndexLike) -> Index: ...  # type: ignore[overload-overlap]
@overload
def maximum(a: Operand, b: Operand) -> Expr: ...
def maximum(a: Operand, b: Operand) -> Index | Expr:
    """The larger of two indices, or of two values; NaN if either is."""
    return index.maximum(a, b) if isinstance(a, IndexLike) and isinstance(b, IndexLike) else expr.extreme("max", a, b)


def sqrt(x: Operand) -> Expr:
    return expr.function("sqrt", x)


def floor(x: Operand) -> Expr:
    return expr.function("floor", x)


def ceil(x: Operand) -> Expr:
    return expr.function("ceil", x)


def round(x: Operand) -> Expr:
    """Round to the nearest whole number. Ties go to the even neighbour."""
    return expr.function("round", x)


def exp(x: Operand) -> Expr:
    return expr.function("exp", x)


def log(x: Operand) -> Expr:
    return expr.function("log", x)


def tanh(x: Operand) -> Expr:
    return expr.function("tanh", x)


def erf(x: Operand) -> Expr:
    return expr.function("erf", x)
