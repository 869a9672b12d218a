"""What `precision="int8"` does: it moves a float model's products onto the kernels for weights in blocks.

    dense(x, w)   ->  dense(round_to_int8(x), quantised(w))
    conv(x, w)    ->  block_dense(windows(x), packed(quantised(w)))

Each run of 32 weights gets a scale while compiling, and each run of 32 activations gets one at run time. So there is no
calibration, and no element affects any scale but that of its own run. A product that would gain little stays as it is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright import ops
from tilewright.backends.cpu.blocks.micro_kernels import block_kernels_for, cost_on
from tilewright.backends.cpu.blocks.panels import PANEL, STEP, STREAMS
from tilewright.backends.cpu.blocks.rewrites import multiply_packed, packable, packed_for
from tilewright.backends.workloads import is_pointwise
from tilewright.dispatch.rewrites import Const, Match, Op, Value, rewrite
from tilewright.graph.fold import folded, value_of
from tilewright.graph.graph import call_of, is_constant, made_by
from tilewright.ir import expr
from tilewright.ir.compute import compute
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index
from tilewright.ir.tensor import Array, Constant, Tensor, placeholder
from tilewright.ops.convolution import Convolution
from tilewright.ops.definition import operator
from tilewright.ops.elementwise import converted
from tilewright.target import Target

_CONVOLUTIONS = [f"conv{rank}d" for rank in (1, 2, 3)]
_LEAST_SCALE = 2.0**-100
_LEAST_GAIN = 1.15
_SCALING_COST = 0.1
"""What it costs to scale the sums after each step, relative to that step in float32."""
_ROUNDING_VECTORS = 1.3
_STORING_VECTORS = 0.5
"""Rounding an activation takes as long as so many vector multiply-adds, and so does a sum's way through memory."""


@rewrite("quantise_dense", Op("dense", Value("x"), Const("weights")), phase="laid_out", target="cpu")
def quantise_dense(match: Match) -> dict[Tensor, Tensor] | None:
    """One match replaces every product with these weights, so layers that share them quantise them once."""
    weights = match["weights"]
    if not _is_candidate(match.result, match) or not _gains(*_sizes(weights), match):
        return None
    quantised = weights if packable(weights) else _quantised(weights, match.target)
    replacements = {}
    for reader in filter(None, match.readers(weights)):
        if (call := made_by(reader, "dense")) and call.inputs[1] is weights and _is_candidate(reader, match):
            replacements[reader] = converted(ops.dense(ops.round_to_int8(call.inputs[0]), quantised), reader.dtype)
    return replacements


@rewrite("quantise_convolution", Op(_CONVOLUTIONS, Value("x"), Const("weights")), phase="laid_out", target="cpu")
def quantise_convolution(match: Match) -> Tensor | None:
    """Each window is rounded by itself, so a large window gains only where many filters share that work."""
    if not _is_candidate(match.result, match):
        return None
    call = call_of(match.result)
    c = Convolution(call.inputs, call.attrs)
    filters, depth = _sizes(match["weights"], c.weight_layout.index("O"))
    has_whole_steps = is_pointwise(c) or as_index(c.group_channels).const % STEP == 0
    if {c.layout, c.out_layout} != {f"N{c.spatial}C"} or not has_whole_steps or not _gains(filters, depth, match):
        return None
    by_filter = ops.transpose(match["weights"], [c.weight_layout.index(letter) for letter in f"O{c.spatial}I"])
    weights = packable(_quantised(ops.reshape(by_filter, [filters, depth]), match.target))
    assert weights is not None
    packed = packed_for(weights, match.target)
    x = c.x if is_pointwise(c) else _windows(c.x, c.w.shape, tuple(call.attrs.items()))
    depth_axes = 1 if is_pointwise(c) else len(c.axes) + 1
    return converted(multiply_packed(x, packed, filters, match.target, depth_axes=depth_axes), match.result.dtype)


def _is_candidate(product: Tensor, match: Match) -> bool:
    """Whether it multiplies run-time floats of at most 32 bits, which are not rounded already, by constant weights."""
    x, weights = call_of(product).inputs
    are_floats = all(each.dtype.widened is DType.FLOAT32 for each in (x, weights, product))
    is_rounded = made_by(x, "round_to_int8") is not None
    has_weights = all(isinstance(size, int) and size > 0 for size in weights.shape)
    return match.target.precision == "int8" and are_floats and has_weights and not is_rounded and not is_constant(x)


def _sizes(weights: Tensor, column_axis: int = 0) -> tuple[int, int]:
    """The columns and the depth of the product with these weights."""
    sizes = [as_index(size).const for size in weights.shape]
    return sizes[column_axis], math.prod(sizes) // sizes[column_axis]


def _gains(columns: int, depth: int, match: Match) -> bool:
    """Compare the times for one row, in multiply-adds of float32. Padding, rounding and storing count against int8."""
    target = match.target
    lanes = target.lanes(DType.FLOAT32)
    padded_columns = columns + -columns % (STREAMS * PANEL)
    padded_depth = depth + -depth % STEP
    multiplying = padded_columns * padded_depth * (_cost(_weight_bits(target), target) + _SCALING_COST)
    in_integers = multiplying + lanes * (padded_depth * _ROUNDING_VECTORS + padded_columns * _STORING_VECTORS)
    return in_integers * _LEAST_GAIN <= columns * depth * match.estimate(match.result)


def _cost(bits: int, target: Target) -> float:
    return cost_on(next(iter(block_kernels_for(target, bits, STEP).values())), target)


def _weight_bits(target: Target) -> int:
    """Weights give up a bit where that makes the instruction quicker, as it does `pmaddubsw`."""
    return 7 if _cost(7, target) < _cost(8, target) else 8


def _quantised(weights: Tensor, target: Target) -> Tensor:
    """A constant matrix at its nearest levels. A block with a NaN or an infinity gets a scale of NaN."""
    bits = _weight_bits(target)
    zero = 1 << bits - 1
    columns, depth = _sizes(weights)
    steps = -(-depth // STEP)

    def blocks() -> Array:
        values = value_of(weights).astype(np.float32, copy=False)
        return (np.pad(values, [(0, 0), (0, -depth % STEP)]) if depth % STEP else values).reshape(columns, steps, STEP)

    @functools.cache
    def scales() -> Array:
        """They are bfloat16, which has the range of float32. Rounding one moves no level past the last."""
        largest = np.abs(blocks()).max(-1)
        exact = np.maximum(largest / np.float32(zero - 1), np.float32(_LEAST_SCALE))
        return np.ascontiguousarray(np.where(np.isfinite(exact), exact, np.nan), DType.BFLOAT16.numpy)

    def codes() -> Array:
        levels = blocks() / scales().astype(np.float32)[..., None]
        levels += np.float32(zero + 0.5)
        with np.errstate(invalid="ignore"):
            return np.ascontiguousarray(levels.astype(np.uint8).reshape(columns, -1)[:, :depth])

    stored_codes = Tensor("codes", (columns, depth), DType.UINT8, Constant(codes))
    stored_scales = Tensor("scales", (columns, steps), DType.BFLOAT16, Constant(scales))
    return folded(ops.dequantise_blocks(stored_codes, stored_scales, zero, block=STEP, bits=bits))


@operator("windows")
def _windows(x: Tensor, weights_shape: Sequence[Size], attrs: Sequence[tuple[str, Any]]) -> Tensor:
    """The data of a convolution with these attributes, as (image, *output position, *tap, channel)."""
    c = Convolution([x, placeholder(weights_shape, x.dtype)], dict(attrs))
    rank = len(c.axes)

    def element(image: Index, *at: Index) -> Expr:
        places = [axis.position(at[n], at[rank + n]) - axis.before for n, axis in enumerate(c.axes)]
        is_inside = expr.all_of((place >= 0) & (place < axis.size) for place, axis in zip(places, c.axes, strict=True))
        return expr.where(is_inside, x[image, *places, at[-1]], 0)

    shape = [c.batch, *(axis.outputs for axis in c.axes), *(axis.window for axis in c.axes), c.group_channels]
    return compute(shape, element, name="windows", checks=c.checks, in_bounds=True)
