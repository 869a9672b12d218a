"""Sees the 8-bit integers behind a real tensor, and multiplies them as they are.

    conv(dequantise(x, sx, zx), dequantise(w, sw, zw))  ->  (conv(x, w) - zx * sum(w - zw) - zw * sum(x)) * (sx * sw)

The weights are constant, and so are their sums. They are made signed, which mostly leaves `zw` at 0 and no need for
the sums of `x`. Padding stands for the real number 0, so it is filled with `zx`. A `batch_matmul` may multiply two
activations, as in attention, and then each run works out the sums of both.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright import ops
from tilewright.dispatch.rewrites import Match
from tilewright.graph.fold import folded, value_of
from tilewright.graph.graph import call_of, is_constant, is_node, made_by, stages_of
from tilewright.ir.dtype import DType
from tilewright.ir.index import as_index, volume
from tilewright.ir.tensor import Call, Tensor, constant
from tilewright.ops.convolution import Convolution
from tilewright.ops.movement import transposed_order
from tilewright.ops.quantisation import BYTES, WIDENING, flip_sign, sum_transposed
from tilewright.target import Target

_MOVES = ("reshape", "squeeze", "expand_dims", "slice", "transpose")
_DEEPEST = 2**31 // 255**2
"""The most terms whose sum is sure to fit int32."""
_LEAST_PROBABILITY_STEP = 1e-6
"""Rounding at most doubles a probability. So with steps this large, a softmax's row times any bytes fits int32."""


@dataclass(frozen=True)
class Quantised:
    """The tensor `(values - zero) * scale`. With no scale, it is an int32."""

    values: Tensor
    zero: Tensor
    scale: Tensor | None = None

    @property
    def parameters(self) -> list[Tensor]:
        return [self.zero, self.scale] if self.scale else [self.zero]

    def with_parameters(self, change: Callable[[Tensor], Tensor]) -> Quantised:
        return Quantised(self.values, change(self.zero), self.scale and change(self.scale))

    def varies_only_along(self, axes: Sequence[int]) -> bool:
        """Whether the scale and the zero point are the same all along the other axes."""
        sizes = (pair for x in self.parameters for pair in enumerate(x.shape, self.values.ndim - x.ndim))
        return all(size == 1 or axis in axes for axis, size in sizes)

    def held_as(self, dtype: DType) -> Quantised:
        """The same numbers, as int8 or as uint8."""
        return self if self.values.dtype is dtype else Quantised(flipped(self.values), flipped(self.zero), self.scale)

    def moved(self, move: Call) -> Quantised | None:
        """The same after a move; None if its scales or zero points cannot follow."""
        if self.varies_only_along(()):
            result = self.with_parameters(lambda x: _folded_if_known(ops.reshape(x, [])) if x.ndim else x)
        elif move.op == "transpose":
            result = self.with_parameters(lambda x: _folded_if_known(move.apply([_with_rank(x, self.values.ndim)])))
        else:
            return None
        return replace(result, values=_folded_if_known(move.apply([self.values])))


def quantised_form(x: Tensor) -> Quantised | None:
    """The integers that `x` stands for, if it is dequantised from some and at most moved since."""
    moves = []
    while move := made_by(x, *_MOVES):
        moves.append(move)
        x = move.inputs[0]
    widening = made_by(x, *WIDENING)
    if widening is None:
        return None
    values, *scale, zero = widening.inputs
    if values.dtype not in BYTES or values.shape != x.shape or x.dtype.widened is not x.dtype:
        return None
    form: Quantised | None = Quantised(values, zero, *scale)
    for move in reversed(moves):
        form = form and form.moved(move)
    return form


def preferred_dtype(target: Target) -> DType:
    """What all data is quantised to, so that the target's instructions take it with signed weights."""
    of_products = [kernel.factors for kernel in target.micro_kernels if kernel.code_bits is None]
    factors = of_products if target.micro_kernels else [each.dtypes[:2] for each in target.intrinsics]
    return DType.INT8 if (DType.INT8, DType.INT8) in factors else DType.UINT8


def flipped(x: Tensor) -> Tensor:
    """int8 as uint8, or the reverse."""
    if move := made_by(x, "transpose"):  # A product can then still read through the transpose.
        return move.apply([flipped(move.inputs[0])])
    earlier = made_by(x, "flip_sign")
    return earlier.inputs[0] if earlier else _folded_if_known(flip_sign(x))


def integer_product(product: Tensor, match: Match) -> tuple[Tensor, Tensor | None] | None:
    """A product's exact int32 sums, and the scale that makes them real if they are not its result already.

    None unless its operands are quantised, and the target has a template that multiplies them faster that way.
    """
    call = call_of(product)
    if len(call.inputs) != 2 or any(operand.dtype is not product.dtype for operand in call.inputs):
        return None
    x, w = map(quantised_form, call.inputs)
    if x is None or w is None or is_constant(x.values):
        return None
    if call.op == "batch_matmul":
        return _batch_product(product, x, w, match)
    if not all(map(is_constant, (w.values, *w.parameters))):
        return None
    is_dense = call.op == "dense"
    filter_axis = 0 if is_dense else call.attrs["weight_layout"].index("O")
    depth_axes = [axis for axis in range(w.values.ndim) if axis != filter_axis]
    row_axes = range(x.values.ndim - 1) if is_dense else ()
    if not x.varies_only_along(row_axes) or not w.varies_only_along([filter_axis]):
        return None
    if w.scale and as_index(volume(w.values.shape[axis] for axis in depth_axes)).hi > _DEEPEST:
        return None

    x = x.held_as(preferred_dtype(match.target))
    w = w.held_as(DType.INT8)
    data = x.values
    attrs: dict[str, object] = {"out_dtype": DType.INT32}
    if not is_dense and not _is_zero(x.zero):
        data = _padded(x, Convolution((data, w.values), call.attrs))
        attrs["padding"] = 0
    sums = call.apply([data, w.values], **attrs)
    if sums.shape != product.shape or (call.attrs.get("groups", 1) != 1 and not _is_zero(w.zero)):
        return None
    if not _is_faster(sums, product if w.scale else None, match):
        return None

    axes_after_channels = 0 if is_dense else product.ndim - 1 - call.attrs["out_layout"].index("C")

    def by_filter(parameter: Tensor) -> Tensor:
        return ops.reshape(parameter, [volume(parameter.shape), *[1] * axes_after_channels])

    if not _is_zero(x.zero):
        totals = by_filter(ops.sum(_centred(w), depth_axes))
        sums = ops.subtract(sums, ops.multiply(ops.cast(x.zero, DType.INT32), totals))
    if not _is_zero(w.zero):
        one_filter = [1 if axis == filter_axis else size for axis, size in enumerate(w.values.shape)]
        if volume(w.zero.shape) == 1:  # As a filter, it is not written into the kernel, so layers can share that.
            excess = call.apply([data, constant(np.full(one_filter, value_of(w.zero).item(), np.int8))], **attrs)
        else:
            totals = call.apply([data, constant(np.ones(one_filter, np.int8))], **attrs)
            excess = ops.multiply(totals, by_filter(ops.cast(w.zero, DType.INT32)))
        sums = ops.subtract(sums, excess)
    return sums, None if x.scale is None or w.scale is None else ops.multiply(x.scale, by_filter(w.scale))


def _batch_product(product: Tensor, a: Quantised, b: Quantised, match: Match) -> tuple[Tensor, Tensor | None] | None:
    """The same for a batch of products. The parameters may differ from row to row, and from column to column."""
    call = call_of(product)
    if call.attrs["transpose_a"] or call.attrs["transpose_b"]:
        return None
    depth = a.values.shape[-1]
    for operand, summed in ((a, a.values.ndim - 1), (b, b.values.ndim - 2)):
        if not operand.varies_only_along([axis for axis in range(operand.values.ndim) if axis != summed]):
            return None
    if b.scale and as_index(depth).hi > _DEEPEST and not _holds_probabilities(a):
        return None

    a = a.held_as(preferred_dtype(match.target))
    b = b.held_as(DType.INT8)
    sums = call.apply([a.values, b.values], out_dtype=DType.INT32)
    if sums.shape != product.shape or not _is_faster(sums, product if b.scale else None, match):
        return None
    if not _is_zero(a.zero):
        totals = _totals(b, b.values.ndim - 2)
        sums = ops.subtract(sums, ops.multiply(ops.cast(a.zero, DType.INT32), totals))
    if not _is_zero(b.zero):
        totals = _totals(Quantised(a.values, constant(0, a.values.dtype)), a.values.ndim - 1)
        sums = ops.subtract(sums, ops.multiply(totals, ops.cast(b.zero, DType.INT32)))
    return sums, None if a.scale is None or b.scale is None else ops.multiply(a.scale, b.scale)


def _holds_probabilities(x: Quantised) -> bool:
    """Whether its rows are those of a softmax, in steps so large that no sum with them overflows, however long."""
    flip = made_by(x.values, "flip_sign")
    rounding = made_by(flip.inputs[0] if flip else x.values, "quantise")
    if rounding is None or len(rounding.inputs) != 3 or not all(map(is_constant, (*rounding.inputs[1:], x.zero))):
        return False
    source, step, zero = rounding.inputs
    softmax = made_by(source, "softmax")
    if softmax is None or softmax.attrs["axis"] not in (-1, source.ndim - 1):
        return False
    has_same_zero = np.array_equal(value_of(flipped(zero) if flip else zero), value_of(x.zero))
    return has_same_zero and bool((value_of(step) >= _LEAST_PROBABILITY_STEP).all())


def _totals(x: Quantised, axis: int) -> Tensor:
    """Sum the centred values along an axis. Like the product, it reads through a transpose, which is never stored."""
    move = made_by(x.values, "transpose")
    if move is None or x.zero.ndim:
        return ops.sum(_centred(x), [axis], keepdims=True)
    return sum_transposed(move.inputs[0], x.zero, [*transposed_order(move.attrs["axes"], x.values.ndim)], axis)


def _centred(x: Quantised) -> Tensor:
    return ops.subtract(ops.cast(x.values, DType.INT32), ops.cast(x.zero, DType.INT32))


def _is_faster(sums: Tensor, real: Tensor | None, match: Match) -> bool:
    """Whether a template that is made for 8-bit integers takes `sums`, at less cost than the real product has."""
    template = match.template_for(sums)
    if template is None or not template.multiplies_bytes:
        return False
    if real is None:
        return match.estimate(sums) < math.inf
    data, weights = call_of(real).inputs
    weights = folded(weights) if is_constant(call_of(sums).inputs[1]) else weights
    return match.estimate(sums) < match.estimate(call_of(real).apply([data, weights]))


def _padded(x: Quantised, conv: Convolution) -> Tensor:
    by_letter = {axis.letter: (axis.before, axis.after) for axis in conv.axes}
    if all(pair == (0, 0) for pair in by_letter.values()):
        return x.values
    widths = [by_letter.get(letter, (0, 0)) for letter in conv.layout]
    if is_constant(x.zero):
        return ops.pad(x.values, widths, value_of(x.zero).item())
    return ops.add(ops.pad(ops.subtract(x.values, x.zero), widths), x.zero)  # The integers wrap round.


def _with_rank(x: Tensor, rank: int) -> Tensor:
    """`x` with leading axes of 1, as broadcasting would add."""
    return x if x.ndim == rank else _folded_if_known(ops.expand_dims(x, range(rank - x.ndim)))


def _folded_if_known(node: Tensor) -> Tensor:
    is_known = is_node(node) and all(map(is_constant, call_of(node).inputs))
    return folded(node) if is_known and not any(stage.dims for stage in stages_of(node)) else node


def _is_zero(x: Tensor) -> bool:
    return is_constant(x) and not value_of(x).any()
