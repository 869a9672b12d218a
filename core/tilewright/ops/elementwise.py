"""Operators that work element by element, with NumPy's broadcasting. A number takes the other operand's dtype."""

from collections.abc import Callable, Sequence

from tilewright.errors import Error
from tilewright.ir import expr, index
from tilewright.ir.compute import compute, require
from tilewright.ir.dtype import DTypeLike
from tilewright.ir.expr import Expr, Operand
from tilewright.ir.index import ZERO, Index, Size, as_index, as_size
from tilewright.ir.tensor import Check, Shape, Tensor
from tilewright.ops.definition import operator

Value = Tensor | float


def broadcast_shapes(op: str, shapes: Sequence[Shape]) -> tuple[Shape, list[Check]]:
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    checks = []
    message = f"{op}: the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast"
    for shape in shapes:
        for axis, size in enumerate(shape, start=rank - len(shape)):
            other = result[axis]
            if other == 1 or size in (1, other):
                result[axis] = size if other == 1 else other
                continue
            checks.append(require(expr.equal(size, other) | expr.equal(size, 1) | expr.equal(other, 1), message))
            if isinstance(size, int):
                result[axis] = size
            elif not isinstance(other, int):  # The one that is not 1, even if that is 0.
                result[axis] = as_size(index.maximum(size, other) * index.minimum(index.minimum(size, other), 1))
    return tuple(result), checks


def broadcast_read(tensor: Tensor, shape: Shape, at: Sequence[Index]) -> Expr:
    """The element of `tensor` that lands at `at` when it is broadcast to `shape`."""
    skipped = len(shape) - tensor.ndim
    return tensor[
        [
            ZERO if size == 1 else position if size == full else position * index.minimum(as_index(size) - 1, 1)
            for size, full, position in zip(tensor.shape, shape[skipped:], at[skipped:], strict=True)
        ]
    ]


def map_elements(op: str, function: Callable[..., Operand], *values: Value) -> Tensor:
    """Broadcast the tensors among `values` against each other, and apply `function` to their elements."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not tensors:
        raise Error(f"{op}: at least one operand must be a tensor; wrap values in tw.constant")
    shape, checks = broadcast_shapes(op, [tensor.shape for tensor in tensors])

    def element(*at: Index) -> Operand:
        return function(*(broadcast_read(value, shape, at) if isinstance(value, Tensor) else value for value in values))

    return compute(shape, element, name=op, axes=[f"i{n}" for n in range(len(shape))], checks=checks, in_bounds=True)


@operator(elementwise=True)
def add(a: Value, b: Value) -> Tensor:
    """`a + b`."""
    return map_elements("add", lambda x, y: x + y, a, b)


@operator(elementwise=True)
def subtract(a: Value, b: Value) -> Tensor:
    """`a - b`."""
    return map_elements("subtract", lambda x, y: x - y, a, b)


@operator(elementwise=True)
def multiply(a: Value, b: Value) -> Tensor:
    """`a * b`."""
    return map_elements("multiply", lambda x, y: x * y, a, b)


@operator(elementwise=True)
def divide(a: Value, b: Value) -> Tensor:
    """`a / b`. For integers it rounds toward zero, and a zero divisor gives 0."""
    return map_elements("divide", lambda x, y: x / y, a, b)


@operator(elementwise=True)
def maximum(a: Value, b: Value) -> Tensor:
    """The larger of each pair; NaN if either is."""
    return map_elements("maximum", lambda x, y: expr.extreme("max", x, y), a, b)


@operator(elementwise=True)
def minimum(a: Value, b: Value) -> Tensor:
    """The smaller of each pair; NaN if either is."""
    return map_elements("minimum", lambda x, y: expr.extreme("min", x, y), a, b)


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
def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return map_elements("sigmoid", lambda value: 1 / (1 + expr.function("exp", -value)), x)


def _function(op: str, summary: str) -> Callable[[Tensor], Tensor]:
    def apply(x: Tensor) -> Tensor:
        return map_elements(op, lambda value: expr.function(op, value), x)

    apply.__name__, apply.__qualname__, apply.__doc__ = op, op, summary
    return operator(elementwise=True)(apply)


sqrt = _function("sqrt", "The square root.")
exp = _function("exp", "The exponential.")
log = _function("log", "The natural logarithm.")
tanh = _function("tanh", "The hyperbolic tangent.")
erf = _function("erf", "The error function.")
