"""Reductions inside a compute: `sum`, `max` and their kin, and `reduce` for any tuple of accumulators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.expr import Expr, Memory, Operand, as_expr
from tilewright.ir.index import Index, Size, Var
from tilewright.ir.tensor import Reducer, as_shape, placeholder

ReduceAxes: TypeAlias = Index | Sequence[Index]
Combiner: TypeAlias = Callable[[tuple[Expr, ...], tuple[Expr, ...]], Sequence[Expr]]


class _ReduceAxis(Var):
    __slots__ = ()


@dataclass(eq=False)
class PendingReduction:
    """A reduction inside the expression for an element, which `compute` has yet to turn into a stage."""

    reducer: Reducer
    values: tuple[Expr, ...]
    axes: tuple[Var, ...]


class Pending(Memory):
    """Stands for one result of a reduction, until `compute` gives the reduction a tensor."""

    def __init__(self, reduction: PendingReduction, which: int) -> None:
        self.reduction = reduction
        self.which = which
        self.name = f"{reduction.reducer.name}(...)"
        self.dtype = reduction.values[which].dtype


def reduce_axis(extent: Size, name: str = "k") -> Index:
    """Make an axis for a reduction to run over."""
    return _ReduceAxis(name, as_shape([extent], f"axis '{name}'")[0]).index


def reduce(
    values: Sequence[Operand], *, over: ReduceAxes, identity: Sequence[Operand], combine: Combiner, name: str = "reduce"
) -> tuple[Expr, ...]:
    """Fold tuples of `values` over some axes. Schedules reorder the terms, so `combine` must not mind their order."""
    terms = tuple(map(as_expr, values))
    axes = [axis.atom if isinstance(axis, Index) else None for axis in (over if isinstance(over, Sequence) else [over])]
    variables = tuple(dict.fromkeys(axis for axis in axes if isinstance(axis, _ReduceAxis)))
    if len(variables) != len(axes):
        raise Error(f"{name}: 'over' takes distinct axes made by tw.reduce_axis, got {over}")
    if any(isinstance(used, Pending) for term in terms for used in term.uses):
        raise Error(f"{name}: one reduction cannot hold another; give the inner one a tw.compute of its own")
    if len(identity) != len(terms):
        raise Error(f"{name}: {len(terms)} values need as many identities, got {len(identity)}")
    start = tuple(as_expr(value, term.dtype) for value, term in zip(identity, terms, strict=True))
    left, right = (tuple(placeholder((), t.dtype, f"{side}{n}") for n, t in enumerate(terms)) for side in "ab")
    combined = tuple(map(as_expr, combine(tuple(t[()] for t in left), tuple(t[()] for t in right))))
    dtypes = [term.dtype for term in terms]
    if [value.dtype for value in combined] != dtypes or [value.dtype for value in start] != dtypes:
        raise Error(f"{name}: 'identity' and the results of 'combine' must have the values' dtypes, {dtypes}")
    if any(value.uses for value in start) or not all(value.uses <= {*left, *right} for value in combined):
        raise Error(f"{name}: 'identity' must be constant, and 'combine' may use only its two arguments")
    reduction = PendingReduction(Reducer(name, start, left, right, combined), terms, variables)
    return tuple(expr.load(Pending(reduction, which), ()) for which in range(len(terms)))


def _fold(name: str, value: Expr, over: ReduceAxes, identity: float, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Reduce with one accumulator."""
    return reduce([value], over=over, identity=[identity], combine=lambda a, b: [combine(a[0], b[0])], name=name)[0]


def sum(value: Operand, *, over: ReduceAxes) -> Expr:
    """The sum. 16-bit floats are added in float32, and rounded once."""
    value = as_expr(value)
    return _fold("sum", value.astype(value.dtype.widened), over, 0, lambda a, b: a + b).astype(value.dtype)


def prod(value: Operand, *, over: ReduceAxes) -> Expr:
    """The product. 16-bit floats are multiplied in float32, and rounded once."""
    value = as_expr(value)
    return _fold("prod", value.astype(value.dtype.widened), over, 1, lambda a, b: a * b).astype(value.dtype)


def max(value: Operand, *, over: ReduceAxes) -> Expr:
    """The largest value; NaN if any is."""
    value = as_expr(value)
    return _fold("max", value, over, value.dtype.lowest, lambda a, b: expr.extreme("max", a, b))


def min(value: Operand, *, over: ReduceAxes) -> Expr:
    """The smallest value; NaN if any is."""
    value = as_expr(value)
    return _fold("min", value, over, value.dtype.highest, lambda a, b: expr.extreme("min", a, b))


def arg_extreme(op: str, value: Expr, position: Index, *, over: ReduceAxes, last: bool = False) -> Expr:
    """The `position` of the first (or last) largest (`op` "max") or smallest value. A NaN wins, as in NumPy."""

    def combine(a: tuple[Expr, ...], b: tuple[Expr, ...]) -> list[Expr]:
        better = b[0] > a[0] if op == "max" else b[0] < a[0]
        tied = expr.equal(a[0], b[0])
        if value.dtype.is_float:
            a_is_nan = ~expr.equal(a[0], a[0])
            b_is_nan = ~expr.equal(b[0], b[0])
            better |= b_is_nan & ~a_is_nan
            tied |= a_is_nan & b_is_nan
        wins = better | (tied & (b[1] > a[1] if last else b[1] < a[1]))
        return [expr.where(wins, new, old) for old, new in zip(a, b, strict=True)]

    identity = [value.dtype.lowest if op == "max" else value.dtype.highest, -1 if last else 2**63 - 1]
    return reduce([value, position], over=over, identity=identity, combine=combine, name=f"arg{op}")[1]
