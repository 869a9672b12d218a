"""Evaluates one compute over whole arrays."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tilewright.errors import Error
from tilewright.evaluate.grid import GridEvaluator, is_linear
from tilewright.evaluate.serial import evaluate_serial
from tilewright.ir import expr
from tilewright.ir.expr import Expr
from tilewright.ir.index import Binary, Index, Var, as_index
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.serial import Serial
from tilewright.ir.tensor import Array, Compute, Reducer, Tensor
from tilewright.target import host

_MOST_POINTS = 1 << 24
"""Larger grids are evaluated in pieces, to bound memory."""
_SLAB_POINTS = 1 << 19
_FEW_POINTS = 1 << 14
_GATHERED_POINTS = 1 << 10
"""Gathering this many elements is quicker than rewriting their read as a view."""
_MOST_VARIABLES = 24
"""NumPy's arrays have a limited number of axes."""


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
        sized = {axis: axis if axis.extent is as_index(n) else Var(axis.name, n) for axis, n in extents.items()}
        bind = Rewriter({axis: var.index for axis, var in sized.items() if var is not axis})
        values = [bind.expr(sizes.expr(value)) for value in stage.values]
        spatial = [sized[axis] for axis in stage.axes]
        reducing = [sized[axis] for axis in stage.reduce_axes]
        if math.prod(extents.values()) > _GATHERED_POINTS:
            values, spatial, reducing = _without_divisions(values, spatial, reducing)
        return [_reshaped(result, shape) for result in _evaluate(values, spatial, reducing, stage.reducer, arrays)]
    except MemoryError:
        raise Error(host.too_large(size, f"'{stage.tensors[0].name}' of shape {shape}")) from None


def _without_divisions(
    values: list[Expr], spatial: list[Var], reducing: list[Var]
) -> tuple[list[Expr], list[Var], list[Var]]:
    """Split each variable that a read divides by one of its factors, which turns that read into a view."""
    while len(spatial) + len(reducing) < _MOST_VARIABLES:
        indices = (index for load in expr.loads(values) for index in load.args[1:])
        found = next((split for index in indices for split in _splits_for(index)), None)
        if found is None:
            break
        var, factor = found
        parts = [Var(var.name, var.extent.const // factor), Var(var.name, factor)]
        values = [*map(Rewriter({var: parts[0].index * factor + parts[1].index}).expr, values)]
        spatial = [part for each in spatial for part in (parts if each is var else [each])]
        reducing = [part for each in reducing for part in (parts if each is var else [each])]
    return values, spatial, reducing


def _splits_for(index: Index) -> Iterator[tuple[Var, int]]:
    """Yield each variable, with a factor of its extent, whose outer part some division in an index would lose."""
    for atom, _ in index.terms:
        if not isinstance(atom, Binary):
            continue
        yield from _splits_for(atom.a)
        if atom.op not in ("div", "mod") or atom.b.terms:
            continue
        for var, coefficient in atom.a.terms:
            factor = atom.b.const // math.gcd(atom.b.const, coefficient)
            if isinstance(var, Var) and 1 < factor < var.extent.const and var.extent.const % factor == 0:
                yield var, factor


def _reshaped(array: Array, shape: Sequence[int]) -> Array:
    """If a copy is needed, a short last axis moves as one element, which NumPy does several times as fast."""
    row_bytes = array.shape[-1] * array.itemsize if array.ndim else 0
    has_short_rows = row_bytes in (2, 4, 8, 16) and array.shape[-1] > 1 and array.strides[-1] == array.itemsize
    if has_short_rows and array.size > _FEW_POINTS and array.shape != tuple(shape):
        return array.view(f"V{row_bytes}").ravel().view(array.dtype).reshape(shape)
    return array.reshape(shape)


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

    is_view = all(value.op == "load" and is_linear(value) for value in values)
    if reducer is None and points > _SLAB_POINTS and not is_view:
        return _in_slabs(values, spatial, arrays)
    grid = GridEvaluator(variables, arrays)
    shape = grid.shape[: len(spatial)]
    if is_sum:
        return [np.broadcast_to(_sum([*map(grid.value, factors)], grid.shape, len(spatial)), shape)]
    results = [np.broadcast_to(grid.value(value), grid.shape) for value in values]
    return results if reducer is None else _fold([result.reshape(*shape, -1) for result in results], reducer)


def _in_slabs(values: list[Expr], variables: list[Var], arrays: Mapping[Tensor, Array]) -> list[Array]:
    """Evaluate a range of one variable at a time, so that the temporaries are small and stay in the cache."""
    shape = [var.extent.const for var in variables]
    slabs = math.prod(shape) // _SLAB_POINTS
    axis = next((axis for axis, size in enumerate(shape) if size >= slabs), shape.index(max(shape)))
    step = max(shape[axis] // slabs, 1)
    results = [np.empty(shape, value.dtype.numpy) for value in values]
    for start in range(0, shape[axis], step):
        stop = min(start + step, shape[axis])
        grid = GridEvaluator(variables, arrays, {variables[axis]: range(start, stop)})
        for value, result in zip(values, results, strict=True):
            result[(slice(None),) * axis + (slice(start, stop),)] = grid.value(value)
    return results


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
