"""Finds the narrow numbers that a constant is made from, so that those can be stored in its place.

    pack(transpose(dequantise(q, scale, zero)))  ->  values = pack(transpose(q)), and tables of scales and zero points

A folded constant is only a recipe: a chain of computes that has not been evaluated. This module follows a recipe from
its sources. Where each step only moves, pads, concatenates, widens, looks up, centres or scales narrow
values, the moves are applied to the values alone, and the arithmetic is left for the kernel that loads them. Steps are
judged by their expressions, so this serves every operator and every template, a plugin's too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tilewright.evaluate.grid import GridEvaluator
from tilewright.graph.fold import recipe_of
from tilewright.ir import expr, index
from tilewright.ir.compute import compute
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Var, as_index, volume
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tensor import Compute, Tensor, postorder

_MAX_INDEX_COMPLEXITY = 200
"""Each move may multiply the atoms in the index of a scale, so a long chain of moves is not followed past this."""
_CODE_DTYPES = (DType.UINT2, DType.UINT4)


def trace(weight: Tensor, actual: Mapping[Tensor, Tensor] = {}) -> Traced | None:
    """Write a constant in terms of narrow values, if it has any. `actual` has what each placeholder stands for."""
    return _Tracer(actual).trace(weight)


def narrow_dtype(weight: Tensor) -> DType | None:
    """Return the type of 2 to 16 bits that a constant's values come from, and that a large one is stored in."""
    traced = trace(weight)
    return traced and traced.parts.value.dtype


@dataclass(frozen=True)
class Parts:
    """An expression `(value - zero_point) * scale + minimum`, rounded to `rounding`. Only `value` must be there."""

    value: Expr
    source_size: int
    """The number of elements in the largest tensor that the values come from."""
    bits: int
    """How many of a value's low bits matter. That is fewer than its dtype has if it was masked."""
    zero_point: Expr | None = None
    scale: Expr | None = None
    minimum: Expr | None = None
    rounding: DType | None = None
    has_merged_scales: bool = False
    """Whether two scales have been multiplied together, which may change an element's last bit."""
    codebook: tuple[float, ...] = ()
    """If given, `value` is a position in this list of float32 numbers, and stands for the number there."""

    def rewritten(self, rewriter: Rewriter) -> Parts:
        zero_point, scale, minimum = (None if part is None else rewriter.expr(part) for part in self._tables)
        return replace(self, value=rewriter.expr(self.value), zero_point=zero_point, scale=scale, minimum=minimum)

    @property
    def table_loads(self) -> list[Expr]:
        return expr.loads(part for part in self._tables if part is not None)

    @property
    def _tables(self) -> tuple[Expr | None, ...]:
        return self.zero_point, self.scale, self.minimum


class Traced(NamedTuple):
    """The parts of a tensor's element at `axes`. Its `value` loads that element from a tensor of narrow values."""

    axes: tuple[Var, ...]
    parts: Parts


class _Tracer:
    def __init__(self, actual: Mapping[Tensor, Tensor]) -> None:
        self._actual = actual
        self._traced: dict[Tensor, Traced | None] = {}

    def trace(self, weight: Tensor) -> Traced | None:
        for tensor in postorder([weight], self._inputs):
            if (recipe := self._recipe(tensor)) is not None:
                self._traced[tensor] = self._traced[recipe]
            else:
                self._traced[tensor] = self._through_stage(tensor) or _as_source(tensor)
        return self._traced[weight]

    def _recipe(self, tensor: Tensor) -> Tensor | None:
        """Return what a kernel's placeholder or a folded constant stands for."""
        return self._actual.get(tensor) or recipe_of(tensor)

    def _inputs(self, tensor: Tensor) -> Sequence[Tensor]:
        if (recipe := self._recipe(tensor)) is not None:
            return [recipe]
        stage = _plain_stage(tensor)
        return () if stage is None else _value_sources(stage.values[0])

    def _through_stage(self, tensor: Tensor) -> Traced | None:
        stage = _plain_stage(tensor)
        if stage is None or not any(self._traced[source] for source in _value_sources(stage.values[0])):
            return None
        parts = self._split(stage.values[0])
        if parts is None or any(map(_is_too_complex, parts.table_loads)):
            return None
        values = _tensor_of(parts.value, stage.axes, tensor.name)
        return Traced(stage.axes, replace(parts, value=expr.load(values, [axis.index for axis in stage.axes])))

    def _split(self, node: Expr) -> Parts | None:
        """Write an expression as parts, if it has that form."""
        if node.op == "load":
            traced = self._traced[node.args[0]]
            return traced and traced.parts.rewritten(Rewriter(dict(zip(traced.axes, node.args[1:], strict=True))))
        if node.op == "cast":
            parts = self._split(node.args[0])
            return parts and _converted(parts, node.dtype)
        if node.op == "sub" and node.dtype in (DType.INT32, DType.FLOAT32):
            return self._centred(*node.args)
        if node.op == "mul" and node.dtype.widened is DType.FLOAT32:
            return self._scaled(node)
        if node.op == "add" and node.dtype is DType.FLOAT32:
            return self._raised(*node.args)
        if node.op == "select":
            return self._looked_up(node) or self._selected(*node.args)
        return None

    def _centred(self, minuend: Expr, subtrahend: Expr) -> Parts | None:
        """An integer zero point must have the type of the values. A float one may be any number."""
        parts = self._split(minuend)
        if parts is None or parts.zero_point is not None or parts.scale is not None or parts.codebook:
            return None
        zero_point = self._inlined(subtrahend)
        if minuend.dtype.is_float:
            is_quantised = parts.value.dtype.bytes == 1
            return replace(parts, zero_point=zero_point) if is_quantised else None
        zero_point = without_widening(zero_point)
        if zero_point.dtype is not parts.value.dtype:
            return None
        return replace(parts, zero_point=zero_point, bits=max(parts.bits, _bits_in(zero_point)))  # It may be padding.

    def _raised(self, product: Expr, addend: Expr) -> Parts | None:
        """A number that is added to scaled values is their minimum, if it is shared by several of them."""
        parts = self._split(product)
        if parts is None or parts.scale is None or parts.minimum is not None or parts.rounding is not None:
            return None
        minimum = self._inlined(addend)
        sizes = (as_index(volume(load.args[0].shape)).const for load in expr.loads([minimum]))
        return replace(parts, minimum=minimum) if sum(sizes) < parts.source_size else None

    def _looked_up(self, node: Expr) -> Parts | None:
        """A float32 that depends on nothing but one code of a few bits is given by a list of all that it can be."""
        loads = expr.loads([node])
        if node.dtype is not DType.FLOAT32 or len(loads) != 1 or loads[0].dtype not in _CODE_DTYPES:
            return None
        (load,) = loads
        parts = self._split(load)
        codes = np.arange(1 << load.dtype.bits).astype(load.dtype.numpy)
        table = Tensor("codes", codes.shape, load.dtype)
        position = Var("code", codes.size)
        entry = Rewriter(loads={load.args[0]: lambda _: table[position.index]}).expr(node)
        if parts is None or parts.table_loads or entry.uses != {table, position}:
            return None
        return replace(parts, codebook=tuple(GridEvaluator([position], {table: codes}).value(entry).tolist()))

    def _scaled(self, product: Expr) -> Parts | None:
        """The factor that comes from the larger tensor has the values, and the other is their scale."""
        options = [(parts, other) for this, other in (product.args, product.args[::-1]) if (parts := self._split(this))]
        if not options:
            return None
        parts, factor = max(options, key=lambda option: option[0].source_size)
        if parts.rounding is not None or parts.minimum is not None:
            return None
        scale = self._inlined(factor).astype(DType.FLOAT32)
        rounding = None if product.dtype is DType.FLOAT32 else product.dtype
        if parts.scale is None:
            return replace(parts, scale=scale, rounding=rounding)
        return replace(parts, scale=parts.scale * scale, has_merged_scales=True)

    def _selected(self, condition: Expr, then: Expr, otherwise: Expr) -> Parts | None:
        if _is_zero(then) or _is_zero(otherwise):
            inside, element = (~condition, otherwise) if _is_zero(then) else (condition, then)
            parts = self._split(element)
            return parts and _padded(parts, inside)
        first = self._split(then)
        second = self._split(otherwise)
        return first and second and _concatenated(condition, first, second)

    def _inlined(self, node: Expr) -> Expr:
        """Look through the moves and casts behind an expression, to the indices on which it really depends."""
        while True:
            rules = {load.args[0]: self._definition(load.args[0]) for load in expr.loads([node])}
            moves = {tensor: functools.partial(element_at, *rule) for tensor, rule in rules.items() if rule}
            if not moves or any(map(_is_too_complex, expr.loads([node]))):
                return node
            node = Rewriter(loads=moves).expr(node)

    def _definition(self, tensor: Tensor) -> tuple[Sequence[Var], Expr] | None:
        """Return the axes and the element of a tensor that only moves or casts another."""
        while (recipe := self._recipe(tensor)) is not None:
            tensor = recipe
        stage = _plain_stage(tensor)
        if stage is None or any(node.op not in ("load", "cast") for node in expr.walk(stage.values)):
            return None
        return stage.axes, stage.values[0]


def _plain_stage(tensor: Tensor) -> Compute | None:
    """Return the compute that makes a tensor, if it is one expression with no reduction."""
    stage = tensor.source
    return stage if type(stage) is Compute and stage.reducer is None and len(stage.values) == 1 else None


def _value_sources(node: Expr) -> list[Tensor]:
    """Return the tensors that `_split` may take an expression's values from. The others need not be traced."""
    if node.op in ("cast", "sub", "add"):
        return _value_sources(node.args[0])
    return [load.args[0] for load in expr.loads([node])] if node.op in ("load", "mul", "select") else []


def _as_source(tensor: Tensor) -> Traced | None:
    size = volume(tensor.shape)
    has_no_zero = tensor.dtype is DType.FLOAT8_E8M0FNU  # It serves as a scale, and could not be padded.
    if tensor.dtype.bytes > 2 or tensor.dtype is DType.BOOL or has_no_zero or not isinstance(size, int):
        return None
    axes = tuple(Var(f"i{number}", extent) for number, extent in enumerate(tensor.shape))
    stage = _plain_stage(tensor)
    bits = tensor.dtype.bits if stage is None else _bits_in(stage.values[0])
    return Traced(axes, Parts(expr.load(tensor, [axis.index for axis in axes]), size, bits))


def _bits_in(node: Expr) -> int:
    """Return how many low bits hold all of a value. Only a uint8 that is masked or constant has any to spare."""
    bound = node.args[1] if node.op == "and" else node
    if node.dtype is DType.UINT8 and bound.op == "const":
        return max(int(bound.args[0]).bit_length(), 1)
    return node.dtype.bits


def _converted(parts: Parts, dtype: DType) -> Parts | None:
    """Apply a cast. It must change no value, unless it rounds a float32 one to a 16-bit float."""
    if parts.scale is None and not parts.codebook and not _has_float_zero_point(parts):
        return parts if _holds(dtype, parts.value.dtype, is_difference=parts.zero_point is not None) else None
    if dtype in (DType.FLOAT32, DType.FLOAT64, parts.rounding):
        return parts
    if not dtype.is_float or parts.rounding is not None or parts.has_merged_scales:  # A last bit may decide a tie.
        return None
    return replace(parts, rounding=dtype)


def _has_float_zero_point(parts: Parts) -> bool:
    return parts.zero_point is not None and parts.zero_point.dtype.is_float


def _holds(wide: DType, narrow: DType, *, is_difference: bool = False) -> bool:
    """Whether `wide` holds every value of `narrow` exactly, or else every difference of two such values."""
    if wide is narrow:
        return not is_difference
    if wide.bits <= narrow.bits or wide.is_storage_only:
        return False
    if narrow is DType.FLOAT8_E8M0FNU:
        return wide.is_float and wide is not DType.FLOAT16
    if wide.is_float:
        return narrow.is_float or narrow.bytes <= 2
    is_unsigned = not (narrow.is_signed or is_difference)
    return narrow.widened.is_integer and wide.is_integer and (wide.is_signed or is_unsigned)


def _padded(parts: Parts, inside: Expr) -> Parts | None:
    """Pad with zeros. Padding takes what it can of a neighbour's scale and zero point, so as to break no block."""
    tables = (load.args[0] for load in parts.table_loads)
    clamped = parts.rewritten(Rewriter(loads={table: functools.partial(_load_nearest, table) for table in tables}))
    padding = expr.const(0, parts.value.dtype)
    if 0 in parts.codebook:
        padding = expr.const(parts.codebook.index(0), parts.value.dtype)
    elif parts.codebook:  # No value stands for zero, so the scale must.
        if clamped.scale is None:
            return None
        clamped = replace(clamped, scale=expr.where(inside, clamped.scale, 0))
    if clamped.zero_point is not None and _has_float_zero_point(parts):  # No value need equal it.
        clamped = replace(clamped, zero_point=expr.where(inside, clamped.zero_point, 0))
    elif clamped.zero_point is not None:
        padding = clamped.zero_point
    if clamped.minimum is not None:
        clamped = replace(clamped, minimum=expr.where(inside, clamped.minimum, 0))
    return replace(clamped, value=expr.where(inside, parts.value, padding))


def _load_nearest(table: Tensor, indices: Sequence[Index]) -> Expr:
    places = zip(indices, table.shape, strict=True)
    return expr.load(table, [index.maximum(index.minimum(place, size - 1), 0) for place, size in places])


def _concatenated(condition: Expr, first: Parts, second: Parts) -> Parts | None:
    dtype = first.value.dtype
    if second.value.dtype is not dtype or first.rounding is not second.rounding or first.codebook != second.codebook:
        return None
    zero_dtypes = {parts.zero_point.dtype for parts in (first, second) if parts.zero_point is not None}
    if len(zero_dtypes) > 1:
        return None

    def either(a: Expr | None, b: Expr | None, neutral: Expr) -> Expr | None:
        if a is b:
            return a
        return expr.where(condition, neutral if a is None else a, neutral if b is None else b)

    return Parts(
        value=expr.where(condition, first.value, second.value),
        source_size=max(first.source_size, second.source_size),
        bits=max(first.bits, second.bits),
        zero_point=either(first.zero_point, second.zero_point, expr.const(0, next(iter(zero_dtypes), dtype))),
        scale=either(first.scale, second.scale, expr.const(1, DType.FLOAT32)),
        minimum=either(first.minimum, second.minimum, expr.const(0, DType.FLOAT32)),
        rounding=first.rounding,
        has_merged_scales=first.has_merged_scales or second.has_merged_scales,
        codebook=first.codebook,
    )


def element_at(axes: Sequence[Var], element: Expr, indices: Sequence[Index]) -> Expr:
    return Rewriter(dict(zip(axes, map(as_index, indices), strict=True))).expr(element)


def _tensor_of(element: Expr, axes: Sequence[Var], name: str) -> Tensor:
    """Return the tensor that has this element at `axes`. A mere copy is its source."""
    shape = tuple(axis.extent.const for axis in axes)
    if element.op == "load" and element.args[0].shape == shape and element.args[1:] == tuple(a.index for a in axes):
        return element.args[0]  # type: ignore[no-any-return]
    return compute(shape, lambda *indices: element_at(axes, element, indices), name=name, in_bounds=True)


def without_widening(node: Expr) -> Expr:
    """Drop the outermost casts that change no value, on both sides of a choice too."""
    while node.op == "cast" and _holds(node.dtype, node.args[0].dtype):
        node = node.args[0]
    if node.op != "select":
        return node
    then, otherwise = map(without_widening, node.args[1:])
    if _is_zero(otherwise) and then.dtype.lowest <= 0:
        otherwise = expr.const(0, then.dtype)
    return expr.where(node.args[0], then, otherwise) if then.dtype is otherwise.dtype else node


def _is_zero(node: Expr) -> bool:
    return node.op == "const" and node.args[0] == 0 and math.copysign(1, node.args[0]) > 0


def _is_too_complex(load: Expr) -> bool:
    return sum(place.complexity for place in load.args[1:]) > _MAX_INDEX_COMPLEXITY
