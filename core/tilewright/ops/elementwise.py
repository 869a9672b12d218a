"""Operators that work element by element, with NumPy's broadcasting. A number takes the other operand's dtype."""

import math
from collections.abc import Callable

from tilewright.ir import expr
from tilewright.ir.compute import compute, require, require_equal
from tilewright.ir.dtype import DType, DTypeLike
from tilewright.ir.expr import Expr, Operand
from tilewright.ir.index import Size
from tilewright.ir.tensor import Tensor
from tilewright.ops import functions
from tilewright.ops.broadcast import TensorOrNumber, map_elements
from tilewright.ops.definition import Params, normalise_axis, operator, require_floats, require_tensors

_COMMUTATIVE = ("add", "multiply", "maximum", "minimum", "equal", "not_equal", "logical_and", "logical_or")


def clip(x: Tensor, low: TensorOrNumber | None = None, high: TensorOrNumber | None = None) -> Tensor:
    """`min(max(x, low), high)`; either bound may be left out."""
    raised = x if low is None else maximum(x, low)
    return raised if high is None else minimum(raised, high)


@operator(elementwise=True)
def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """Convert to `dtype`. From float to integer this truncates and saturates, and NaN becomes 0."""
    return map_elements("cast", lambda value: value.astype(dtype), x)


@operator(elementwise=True)
def leaky_relu(x: Tensor, slope: TensorOrNumber = 0.01) -> Tensor:
    """`x * slope` where `x` is negative, and `x` elsewhere."""
    return map_elements("leaky_relu", lambda value, factor: expr.where(value < 0, value * factor, value), x, slope)


@operator(elementwise=True)
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """`alpha * (exp(x) - 1)` where `x` is negative, and `x` elsewhere."""
    return _map_floats("elu", lambda value: functions.elu(value, alpha), x)


@operator(elementwise=True)
def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution's integral up to `x`; if `approximate`, by the formula with tanh."""

    def element(value: Expr) -> Expr:
        if approximate:
            return value / (1 + expr.function("exp", (value * value * 0.044715 + 1) * value * -math.sqrt(8 / math.pi)))
        return (expr.function("erf", value * math.sqrt(0.5)) * 0.5 + 0.5) * value

    return _map_floats("gelu", element, x)


@operator(elementwise=True)
def where(condition: Tensor, a: TensorOrNumber, b: TensorOrNumber) -> Tensor:
    """`a` where the condition holds, and `b` elsewhere."""
    return map_elements("where", expr.where, condition, a, b)


def bias_add(x: Tensor, bias: Tensor, axis: int = 1) -> Tensor:
    """Add a vector along one axis."""
    require_tensors("bias_add", x=x, bias=bias)
    along = normalise_axis("bias_add", axis, x.ndim)
    return add(x, as_vector(bias, x.shape[along], x.ndim - along))


@operator()
def as_vector(x: Tensor, size: Size, rank: int) -> Tensor:
    """Check that `x` is a vector of this size, and give it `rank - 1` more axes of size 1 at the end."""
    message = f"expected a vector of {size}, got {list(x.shape)}"
    checks = [require(x.ndim == 1, message), require_equal(x.shape[0], size, message)]
    return compute([size, *[1] * (rank - 1)], lambda *at: x[at[0]], name="vector", checks=checks, in_bounds=True)


def converted(x: Tensor, dtype: DType) -> Tensor:
    """Cast `x` to `dtype`, unless it has that dtype already."""
    require_tensors("cast", x=x)
    return x if x.dtype is dtype else cast(x, dtype)


def _truth(value: Operand) -> Expr:
    return expr.as_expr(value).astype(DType.BOOL)


def _map_floats(op: str, function: Callable[[Expr], Expr], x: Tensor) -> Tensor:
    """Apply a function to each float. A 16-bit float is computed on in float32, and rounded once at the end."""
    require_floats(op, x)
    return map_elements(op, lambda value: function(value.astype(x.dtype.widened)).astype(x.dtype), x)


def _named(op: str, summary: str, apply: Callable[Params, Tensor]) -> Callable[Params, Tensor]:
    apply.__name__ = apply.__qualname__ = op
    apply.__doc__ = summary
    return operator(elementwise=True, commutative=op in _COMMUTATIVE)(apply)


def _unary(op: str, function: Callable[[Expr], Expr], summary: str) -> Callable[[Tensor], Tensor]:
    def apply(x: Tensor) -> Tensor:
        return map_elements(op, function, x)

    return _named(op, summary, apply)


def _binary(
    op: str, function: Callable[[Expr, Expr], Expr], summary: str
) -> Callable[[TensorOrNumber, TensorOrNumber], Tensor]:
    def apply(a: TensorOrNumber, b: TensorOrNumber) -> Tensor:
        return map_elements(op, function, a, b)

    return _named(op, summary, apply)


def _primitive(op: str, summary: str) -> Callable[[Tensor], Tensor]:
    """Make the operator for a function that the IR has."""
    return _unary(op, lambda value: expr.function(op, value), summary)


def _derived(function: Callable[[Expr], Expr], summary: str) -> Callable[[Tensor], Tensor]:
    """Make the operator for a function in `ops.functions`."""

    def apply(x: Tensor) -> Tensor:
        return _map_floats(function.__name__, function, x)

    return _named(function.__name__, summary, apply)


copy = _unary("copy", lambda x: x, "The same values in a new tensor.")
negative = _unary("negative", Expr.__neg__, "`-x`.")
abs = _unary("abs", Expr.__abs__, "`|x|`.")
relu = _unary("relu", lambda x: expr.extreme("max", x, 0), "`max(x, 0)`; NaN stays NaN.")
logical_not = _unary("logical_not", lambda x: ~_truth(x), "Whether each element is zero, or false.")

sqrt = _primitive("sqrt", "The square root.")
floor = _primitive("floor", "The nearest whole number below.")
ceil = _primitive("ceil", "The nearest whole number above.")
round = _primitive("round", "The nearest whole number; ties go to the even one.")
exp = _primitive("exp", "The exponential.")
log = _primitive("log", "The natural logarithm.")
tanh = _primitive("tanh", "The hyperbolic tangent.")
erf = _primitive("erf", "The error function.")

sigmoid = _derived(functions.sigmoid, "`1 / (1 + exp(-x))`.")
softplus = _derived(functions.softplus, "`log(1 + exp(x))`, with no overflow, and all its digits for very negative x.")
expm1 = _derived(functions.expm1, "`exp(x) - 1`, with all its digits near 0.")
log1p = _derived(functions.log1p, "`log(1 + x)`, with all its digits near 0.")
sinh = _derived(functions.sinh, "The hyperbolic sine.")
cosh = _derived(functions.cosh, "The hyperbolic cosine.")
asin = _derived(functions.asin, "The inverse sine.")
acos = _derived(functions.acos, "The inverse cosine.")
atan = _derived(functions.atan, "The inverse tangent.")
asinh = _derived(functions.asinh, "The inverse hyperbolic sine.")
acosh = _derived(functions.acosh, "The inverse hyperbolic cosine.")
atanh = _derived(functions.atanh, "The inverse hyperbolic tangent.")

add = _binary("add", lambda x, y: x + y, "`a + b`.")
subtract = _binary("subtract", lambda x, y: x - y, "`a - b`.")
multiply = _binary("multiply", lambda x, y: x * y, "`a * b`.")
divide = _binary(
    "divide", lambda x, y: x / y, "`a / b`. For integers it rounds toward zero, and dividing by 0 gives 0."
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
