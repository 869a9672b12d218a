"""`compute`, which defines a tensor by the expression for one element, and the checks that sizes must pass."""

import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.bounds import guard_reads
from tilewright.ir.expr import Expr, Operand, as_expr
from tilewright.ir.index import Index, Size, Var, tight_bounds
from tilewright.ir.reduction import Pending, PendingReduction
from tilewright.ir.rewrite import LoadRule, Rewriter
from tilewright.ir.tensor import Check, Compute, Tensor, as_shape

MAX_DEPTH = 100
_POLYNOMIAL_DEPTH = 20
_POLYNOMIALS = {"exp": 1, "log": 1, "tanh": 1, "erf": 1, "pow": 3}
"""How many polynomials lowering expands each function to."""
_SIZE_CONDITION_OPS = ("and", "or", "not", "below_zero", "const")


class StepVar(Var):
    """The step of a scan. The computes in the scan's body may use it, though it is none of their axes."""

    __slots__ = ()


def depth_of_functions(values: Iterable[Expr]) -> int:
    """How much deeper some expressions may get when lowering expands the functions in them."""
    return _POLYNOMIAL_DEPTH * sum(_POLYNOMIALS.get(node.op, 0) for node in expr.walk(values))


def require(condition: Expr | bool, message: str) -> Check:
    """State a condition on sizes.

    A condition that is already false raises at once. Otherwise pass the result to `compute`, and each run tests it.
    """
    condition = as_expr(condition)
    if condition is expr.FALSE:
        raise Error(message)
    if condition is not expr.TRUE and any(node.op not in _SIZE_CONDITION_OPS for node in expr.walk([condition])):
        raise Error(f"a requirement may compare only sizes, got '{condition}'")
    return Check(condition, message)


def require_equal(a: Size, b: Size, message: str) -> Check:
    """State that two sizes are equal, as `require` does."""
    return require(expr.TRUE if a is b else expr.equal(a, b), message)


def require_shape(shape: Sequence[Size], wanted: Sequence[Size], what: str) -> list[Check]:
    """State that a shape is the `wanted` one. `what` names the tensor in the message."""
    message = f"{what} must have the shape {list(wanted)}, not {list(shape)}"
    checks = [require(len(shape) == len(wanted), message)]
    return checks + [require_equal(a, b, message) for a, b in zip(shape, wanted, strict=True)]


def require_sizes(sizes: Iterable[Size], name: str) -> list[Check]:
    """State that no size is negative, as a difference of sizes may turn out to be."""
    doubtful = (size for size in sizes if isinstance(size, Index) and tight_bounds(size)[0] < 0)
    return [require(size >= 0, f"{name}: the size {size} is negative") for size in doubtful]


@overload
def compute(
    shape: Iterable[Size],
    element: Callable[..., Operand],
    *,
    name: str = ...,
    axes: Sequence[str] | None = ...,
    checks: Iterable[Check] = ...,
    in_bounds: bool = ...,
) -> Tensor: ...


@overload
def compute(
    shape: Iterable[Size],
    element: Callable[..., tuple[Operand, ...]],
    *,
    name: str = ...,
    axes: Sequence[str] | None = ...,
    checks: Iterable[Check] = ...,
    in_bounds: bool = ...,
) -> tuple[Tensor, ...]: ...


def compute(
    shape: Iterable[Size],
    element: Callable[..., Any],
    *,
    name: str = "compute",
    axes: Sequence[str] | None = None,
    checks: Iterable[Check] = (),
    in_bounds: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """The tensor whose element at each index is `element(*index)`; several tensors, if that returns a tuple.

    Axes take their names from `axes`, or else from the parameters of `element`. A reduction that is only part of the
    element becomes a stage of its own, such as `name.sum`. A read that cannot be proven to stay inside its tensor is
    checked at run time, unless you vouch for all reads with `in_bounds`.
    """
    sizes = as_shape(shape, f"compute '{name}'")
    names = _axis_names(element, len(sizes), name) if axes is None else axes
    if len(names) != len(sizes):
        raise Error(f"compute '{name}' has {len(sizes)} axes, but {len(names)} names for them")
    variables = tuple(Var(axis, size) for axis, size in zip(names, sizes, strict=True))
    result = element(*(var.index for var in variables))
    values = tuple(map(as_expr, result if isinstance(result, tuple) else [result]))
    if any(value.depth > MAX_DEPTH for value in values):
        raise Error(
            f"compute '{name}' nests over {MAX_DEPTH} operations; use tw.sum for a long sum, or several computes"
        )
    pending = tuple(check for check in checks if check.condition is not expr.TRUE)

    def finish(stage: Compute, stage_name: str) -> tuple[Tensor, ...]:
        """Add the checks to a stage, and return its tensors."""
        bound = {*stage.axes, *stage.reduce_axes}
        used = [var for value in stage.values for var in value.uses if isinstance(var, Var)]
        if stray := [var for var in used if var not in bound and not isinstance(var, StepVar)]:
            raise Error(f"compute '{name}' uses the axis '{stray[0].name}' outside any reduction over it")
        stage.checks = (*pending, *require_sizes((axis.extent for axis in (*stage.axes, *stage.reduce_axes)), name))
        never_runs = any(isinstance(var, StepVar) and var.extent.hi < 1 for var in used)
        if not in_bounds and not never_runs:
            guard_reads(stage, name)
        return stage.named(stage_name)

    def finish_reduction(reduction: PendingReduction, stage_name: str) -> tuple[Tensor, ...]:
        return finish(Compute(variables, reduction.values, reduction.axes, reduction.reducer), stage_name)

    parts = [load.args[0] for load in expr.loads(values) if isinstance(load.args[0], Pending)]
    reductions = list(dict.fromkeys(part.reduction for part in parts))
    if len(reductions) == 1 and _are_results_of(reductions[0], values):
        tensors = finish_reduction(reductions[0], name)
    else:
        results = {r: finish_reduction(r, f"{name}.{r.reducer.name}") for r in reductions}
        here = [var.index for var in variables]
        rewriter = Rewriter(loads={part: _reads(results[part.reduction][part.which], here) for part in parts})
        tensors = finish(Compute(variables, tuple(map(rewriter.expr, values))), name)
    return tensors if isinstance(result, tuple) else tensors[0]


def _reads(tensor: Tensor, indices: Sequence[Index]) -> LoadRule:
    """A rule that replaces a load by a read of `tensor` at `indices`."""
    return lambda _: tensor[indices]


def _are_results_of(reduction: PendingReduction, values: tuple[Expr, ...]) -> bool:
    """Whether `values` are the reduction's results, all of them and in order."""
    return len(values) == len(reduction.values) and all(
        value.op == "load" and isinstance(value.args[0], Pending) and value.args[0].which == which
        for which, value in enumerate(values)
    )


def _axis_names(element: Callable[..., Any], rank: int, name: str) -> list[str]:
    """Name the axes after the parameters of the element's function."""
    if isinstance(element, types.FunctionType) and element.__code__.co_flags & inspect.CO_VARARGS:
        return [f"i{axis}" for axis in range(rank)]
    signature = inspect.signature(element)
    try:
        bound = signature.bind(*range(rank)).arguments
    except TypeError:
        raise Error(f"compute '{name}' has {rank} axes, but its function takes {signature}") from None
    names = {position: parameter for parameter, position in bound.items() if isinstance(position, int)}
    return [names.get(axis, f"i{axis}") for axis in range(rank)]
