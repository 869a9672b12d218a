"""Evaluates one compute over whole arrays."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.errors import Error
from tilewright.evaluate.grid import GridEvaluator
from tilewright.evaluate.serial import evaluate_serial
from tilewright.ir import expr
from tilewright.ir.expr import Expr
from tilewright.ir.index import Binary, Index, Var
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.serial import Serial
from tilewright.ir.tensor import Array, Compute, Reducer, Tensor
from tilewright.target import host

_MOST_POINTS = 1 << 24
"""Larger grids are evaluated in pieces, to bound memory."""
_FEW_POINTS = 1 << 14


def evaluate_stage(stage: Compute, arrays: Mapping[Tensor, Array], sizes: Rewriter) -> list[Array]:
    """The results of one compute, given the arrays of its inputs and the values of the symbolic sizes."""
    extents = {axis: max(sizes.index(axis.extent).const, 0) for axis in (*stage.axes, *stage.reduce_axes)}
    shape = [extents[axis] for axis in stage.axes]
    size = math.prod(shape) * sum(value.dtype.bytes for value in stage.values)
    try:
        if size > host.memory_bytes():
            raise MemoryError
        if 0 in extents.values():
            fills = stage.reducer.identity if stage.reducer else [expr.const(0, value.dtype) for value in stage.values]
            return [np.full(shape, fill.args[0], fill.dtype.numpy) for fill in fills]
        if isinstance(stage, Serial):
            return [evaluate_serial(stage, arrays, sizes)]
        values = [sizes.expr(value) for value in stage.values]
        parts = {axis: _split_axis(axis, extent, values) for axis, extent in extents.items()}
        bind = Rewriter({axis: position for axis, (_, position) in parts.items()})
        spatial = [var for axis in stage.axes for var in parts[axis][0]]
        reducing = [var for axis in stage.reduce_axes for var in parts[axis][0]]
        results = _evaluate([*map(bind.expr, values)], spatial, reducing, stage.reducer, arrays)
        return [result.reshape(shape) for result in results]
    except MemoryError:
        raise Error(host.too_large(size, f"'{stage.tensors[0].name}' of shape {shape}")) from None


def _split_axis(axis: Var, extent: int, values: Sequence[Expr]) -> tuple[list[Var], Index]:
    """The variables that span an axis, and the position along it in terms of them.

    If a read divides the axis by one of its factors, there are two variables, which turns that read into a view.
    """
    for load in expr.loads(values):
        for atom, _ in (term for index in load.args[1:] for term in index.terms):
            if not isinstance(atom, Binary) or atom.op not in ("div", "mod"):
                continue
            if atom.a is axis.index and not atom.b.terms and extent % atom.b.const == 0:
                outer = Var(axis.name, extent // atom.b.const)
                inner = Var(axis.name, atom.b.const)
                return [outer, inner], outer.index * atom.b.const + inner.index
    whole = Var(axis.name, extent)
    return [whole], whole.index


def _evaluate(
    values: list[Expr], spatial: list[Var], reducing: list[Var], reducer: Reducer | None, arrays: Mapping[Tensor, Array]
) -> list[Array]:
    """Evaluate at every point, and reduce.

    A reduction with too many points is done in two halves, to bound the memory. A large concatenation is done a part
    at a time, so that its reads are views.
    """
    is_sum = reducer is not None and reducer.is_sum
    factors = list(values[0].args) if is_sum and values[0].op == "mul" else values
    variables = [*spatial, *reducing]
    points = max(math.prod(var.extent.const for var in variables if var in factor.uses) for factor in factors)
    if reducer is not None and not is_sum:
        points = math.prod(var.extent.const for var in variables)
    widest = max(spatial, key=lambda var: var.extent.const, default=None)
    cut = None
    if points > _MOST_POINTS and reducer is not None and widest is not None and widest.extent.const > 1:
        cut = widest, widest.extent.const // 2
    elif points > _FEW_POINTS and reducer is None:
        cut = _seam(values[0])
    if cut is not None:
        axis, middle = cut
        pieces = []
        for first, extent in ((0, middle), (middle, axis.extent.const - middle)):
            piece = Var(axis.name, extent)
            shifted = [*map(Rewriter({axis: piece.index + first}).expr, values)]
            pieces.append(_evaluate(shifted, [piece if v is axis else v for v in spatial], reducing, reducer, arrays))
        return [np.concatenate(pair, spatial.index(axis)) for pair in zip(*pieces, strict=True)]

    grid = GridEvaluator(variables, arrays)
    shape = grid.shape[: len(spatial)]
    if is_sum:
        return [np.broadcast_to(_sum([*map(grid.value, factors)], grid.shape, len(spatial)), shape)]
    results = [np.broadcast_to(grid.value(value), grid.shape) for value in values]
    return results if reducer is None else _fold([result.reshape(*shape, -1) for result in results], reducer)


def _seam(value: Expr) -> tuple[Var, int] | None:
    """If a value is one thing before some position on an axis and another from there on: the axis and the position."""
    if value.op != "select" or value.args[0].op != "below_zero":
        return None
    (difference,) = value.args[0].args
    if len(difference.terms) != 1:
        return None
    ((axis, factor),) = difference.terms
    is_inside = isinstance(axis, Var) and factor == 1 and 0 < -difference.const < axis.extent.const
    return (axis, -difference.const) if is_inside else None


def _sum(factors: list[Array], shape: tuple[int, ...], kept: int) -> Array:
    """Sum a product over all but the first `kept` axes. Floats are summed in float64, since this is the reference."""
    dtype = factors[0].dtype
    factors[0] = np.broadcast_to(factors[0], [*factors[0].shape[:kept], *shape[kept:]])
    operands: list[object] = []
    for factor in factors:
        wide = factor.astype(np.float64) if dtype.kind == "f" else factor
        operands += [wide.squeeze(), [axis for axis, size in enumerate(factor.shape) if size > 1]]
    sizes = [max(factor.shape[axis] for factor in factors) for axis in range(kept)]
    total = np.einsum(*operands, [axis for axis in range(kept) if sizes[axis] > 1], optimize=len(factors) > 1)  # type: ignore[call-overload]
    return np.asarray(total).astype(dtype).reshape(sizes)


def _fold(terms: list[Array], reducer: Reducer) -> list[Array]:
    """Reduce along the last axis, by combining its two halves until one term is left."""

    def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        grid = GridEvaluator([], dict(zip((*reducer.left, *reducer.right), (*left, *right), strict=True)))
        return [np.broadcast_to(grid.value(value), right[0].shape) for value in reducer.combined]

    while (count := terms[0].shape[-1]) > 1:
        half = count // 2
        pairs = combine([term[..., :half] for term in terms], [term[..., half : 2 * half] for term in terms])
        terms = [np.concatenate([pair, term[..., 2 * half :]], -1) for pair, term in zip(pairs, terms, strict=True)]
    identity = [np.array(value.args[0], value.dtype.numpy) for value in reducer.identity]
    return combine(identity, [term[..., 0] for term in terms])
