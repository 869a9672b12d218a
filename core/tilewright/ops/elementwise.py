"""Operators that work element by element, with NumPy's broadcasting. A number takes the other operand's dtype."""

import math
from collections.abc import Callable

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.compute import compute, require, require_equal
from tilewright.ir.dtype import DType, DTypeLike
from tilewright.ir.expr import Expr, Operand
from tilewright.ir.index import Size
from tilewright.ir.tensor import Tensor
from tilewright.ops.broadcast import Value, map_elements
from tilewright.ops.definition import normalise_axes, operator, require_tensors
from tilewright.ops.functions import expm1


def clip(x: Tensor, low: Value | None = None, high: Value | None = None) -> Tensor:
    """`min(max(x, low), high)`; either bound may be left out."""
    raised = x if low is None else maximum(x, low)
    return raised if high is None else minimum(raised, high)


@operator(elementwise=True)
def copy(x: Tensor) -> Tensor:
    """The same values in a new tensor."""
    return map_elements("copy", lambda value: value, x)


@operator(elementwise=True)
def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """Convert to `dtype`. From float to integer this truncates and saturates, and NaN becomes 0."""
    return map_elements("cast", lambda value: value.astype(dtype), x)


@operator(elementwise=True)
def negative(x: Tensor) -> Tensor:
    """`-x`."""
    return map_elements("negative", Expr.__neg__, x)


@operator(elementwise=True)
def abs(x: Tensor) -> Tensor:
    """`|x|`."""
    return map_elements("abs", Expr.__abs__, x)


@operator(elementwise=True)
def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`; NaN stays NaN."""
    return map_elements("relu", lambda value: expr.extreme("max", value, 0), x)


@operator(elementwise=True)
def leaky_relu(x: Tensor, slope: Value = 0.01) -> Tensor:
    """`x * slope` where `x` is negative, and `x` elsewhere."""
    return map_elements("leaky_relu", lambda value, factor: expr.where(value < 0, value * factor, value), x, slope)


@operator(elementwise=True)
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """`alpha * (exp(x) - 1)` where `x` is negative, and `x` elsewhere."""
    return map_elements("elu", _widely(lambda v: expr.where(v < 0, expm1(v) * alpha, v)), x)


@operator(elementwise=True)
def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, computed so that it cannot overflow, and keeps its digits for very negative `x`."""

    def element(value: Expr) -> Expr:
        small = expr.function("exp", -value.__abs__())
        rounded = small + 1
        return expr.extreme("max", value, 0) + expr.function("log", rounded) + (small - (rounded - 1)) / rounded

    return map_elements("softplus", _widely(element), x)


@operator(elementwise=True)
def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return map_elements("sigmoid", _widely(lambda value: 1 / (1 + expr.function("exp", -value))), x)


@operator(elementwise=True)
def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution's integral up to `x`; if `approximate`, by the formula with tanh."""

    def element(value: Expr) -> Expr:
        if approximate:
            return value / (1 + expr.function("exp", (value * value * 0.044715 + 1) * value * -math.sqrt(8 / math.pi)))
        return (expr.function("erf", value * math.sqrt(0.5)) * 0.5 + 0.5) * value

    return map_elements("gelu", _widely(element), x)


@operator(elementwise=True)
def power(x: Tensor, exponent: float) -> Tensor:
    """`x` to a fixed power. Integers take only whole powers that are not negative."""
    whole = float(exponent).is_integer() and (x.dtype.is_float or exponent >= 0)
    if not math.isfinite(exponent) or not (whole or x.dtype.is_float):
        raise Error(f"power: {x.dtype} cannot be raised to {exponent}")

    def element(value: Expr) -> Expr:
        if exponent == 0.5:
            return expr.function("sqrt", value)
        if exponent != 2 and value.dtype.is_float:
            return expr.make("pow", value.dtype, value, expr.const(exponent, value.dtype))
        return expr.whole_power(value, int(exponent))

    return map_elements("power", _widely(element), x)


def _truth(value: Operand) -> Expr:
    return expr.as_expr(value).astype(DType.BOOL)


def _widely(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """Round a 16-bit float once, at the end."""
    return lambda value: function(value.astype(value.dtype.widened)).astype(value.dtype)


@operator(elementwise=True)
def where(condition: Tensor, a: Value, b: Value) -> Tensor:
    """`a` where the condition holds, and `b` elsewhere."""
    return map_elements("where", expr.where, condition, a, b)


@operator(elementwise=True)
def logical_not(x: Tensor) -> Tensor:
    """Whether each element is zero, or false."""
    return map_elements("logical_not", lambda value: ~_truth(value), x)


def bias_add(x: Tensor, bias: Tensor, axis: int = 1) -> Tensor:
    """Add a vector along one axis."""
    require_tensors("bias_add", x=x, bias=bias)
    (along,) = normalise_axes("bias_add", axis, x.ndim)
    return add(x, as_vector(bias, x.shape[along], x.ndim - along))


@operator()
def as_vector(x: Tensor, size: Size, rank: int) -> Tensor:
    """A vector that must have this size, as the first of `rank` axes."""
    message = f"expected a vector of {size}, got {list(x.shape)}"
    checks = [require(x.ndim == 1, message), require_equal(x.shape[0], size, message)]
    return compute([size, *[1] * (rank - 1)], lambda *at: x[at[0]], name="vector", checks=checks, in_bounds=True)


def converted(x: Tensor, dtype: DType) -> Tensor:
    """`cast`, unless there is nothing to do."""
    require_tensors("cast", x=x)
    return x if x.dtype is dtype else cast(x, dtype)


def _binary(op: str, function: Callable[[Expr, Expr], Expr], summary: str) -> Callable[[Value, Value], Tensor]:
    def apply(a: Value, b: Value) -> Tensor:
        return map_elements(op, function, a, b)

    apply.__name__, apply.__qualname__, apply.__doc__ = op, op, summary
    return operator(elementwise=True)(apply)


def _function(op: str, summary: str) -> Callable[[Tensor], Tensor]:
    def apply(x: Tensor) -> Tensor:
        return map_elements(op, lambda value: expr.function(op, value), x)

    apply.__name__, apply.__qualname__, apply.__doc__ = op, op, summary
    return operator(elementwise=True)(apply)


sqrt = _function("sqrt", "The square root.")
floor = _function("floor", "The nearest whole number below.")
ceil = _function("ceil", "The nearest whole number above.")
round = _function("round", "The nearest whole number; ties go to the even one.")
exp = _function("exp", "The exponential.")
log = _function("log", "The natural logarithm.")
tanh = _function("tanh", "The hyperbolic tangent.")
erf = _function("erf", "The error function.")

add = _binary("add", lambda x, y: x + y, "`a + b`.")
subtract = _binary("subtract", lambda x, y: x - y, "`a - b`.")
multiply = _binary("multiply", lambda x, y: x * y, "`a * b`.")
divide = _binary(
    "divide", lambda x, y: x / y, "`a / b`. For integers it rounds toward zero, and a zero divisor gives 0."
)
maximum = _binary("maximum", lambda x, y: expr.extreme("max", x, y), "The larger of each pair; NaN if either is.")
minimum = _binary("minimum", lambda x, y: expr.extreme("min", x, y), "The smaller of each pair; NaN if either is.")
equal = _binary("equal", expr.equal, "`a == b`.")
not_equal = _binary("not_equal", lambda x, y: ~expr.equal(x, y), "`a != b`.")
less = _binary("less", lambda x, y: x < y, "`a < b`.")
less_equal = _binary("less_equal", lambda x, y: x <= y, "`a <= b`.")
greater = _binary("greater", lambda x, y: x > y, "`a > b`.")
greater_equal = _binary("greater_equal", lambda x, y: x >= y, "`a >= b`.")
logical_and = _binary("logical_and", lambda x, y: _truth(x) & _truth(y), "Whether both are true, or not zero.")
logical_or = _binary("logical_or", lambda x, y: _truth(x) | _truth(y), "Whether either is true, or not zero.")
