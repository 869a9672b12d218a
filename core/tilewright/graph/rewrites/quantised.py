"""Rewrites that keep a quantised model in integers from one product to the next.

A file spells each layer as dequantise, a real product, and quantise. `integers.py` makes the product an integer one.
Its scale, its bias, a clip and the next `quantise` are then elementwise nodes, which fusion makes its epilogue.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright import ops
from tilewright.dispatch.rewrites import Chain, Const, Match, Op, Pattern, Value, rewrite
from tilewright.graph.fold import value_of
from tilewright.graph.graph import call_of, is_constant, is_node, made_by
from tilewright.graph.rewrites.integers import (
    Quantised,
    flipped,
    integer_product,
    preferred_dtype,
    quantised_form,
)
from tilewright.ir.dtype import DType
from tilewright.ir.tensor import Tensor
from tilewright.ops.quantisation import BYTES, WIDENING, add_dequantised, quantise, scale_and_shift

_CONVOLUTIONS = [f"{kind}conv{rank}d" for kind in ("", "group_", "depthwise_") for rank in (1, 2, 3)]
_PRODUCTS = ["dense", "batch_matmul", *_CONVOLUTIONS]
_SHORT_BITS = 14


def _is_known(x: Tensor, depth: int = 3) -> bool:
    """Whether it is a constant, or soon will be, as a dequantised bias."""
    return is_constant(x) or (is_node(x) and depth > 0 and all(_is_known(y, depth - 1) for y in call_of(x).inputs))


def _commutes_with_scaling(node: Tensor, operand: Tensor) -> bool:
    """Whether dividing all the inputs of `node` by a positive number divides its result, as with a bias or a clip."""
    call = call_of(node)
    is_such = call.op in ("add", "relu", "maximum", "minimum") and not call.attrs
    return is_such and [x for x in call.inputs if not _is_known(x)] == [operand]


def _requantised(source: Pattern, name: str, *, shared: bool = False) -> Op:
    """The quantisation of what `source` matches, after its bias and its clip."""
    tail = Chain(source, f"{name} tail", _commutes_with_scaling)
    return Op("quantise", tail, Const(f"{name} scale"), Value(f"{name} zero"), shared=shared)


_PRODUCT = Op(_PRODUCTS, name="product")
_ROUNDED_TERM = Op("dequantise", _requantised(_PRODUCT, "product", shared=True), shared=True)
_RESIDUAL = Op("add", _ROUNDED_TERM, Value(), name="residual")


@rewrite("quantise_to_preferred_sign", Op("quantise"), phase="quantised")
def quantise_to_preferred_sign(match: Match) -> Tensor | None:
    """The flip that follows cancels against the one before the next product."""
    call = call_of(match.result)
    *others, zero = call.inputs
    if zero.dtype not in BYTES or zero.dtype is preferred_dtype(match.target):
        return None
    return flipped(call.apply([*others, flipped(zero)]))


@rewrite("widen_without_flip", Op(WIDENING, Op("flip_sign", Value("values"), shared=True)), phase="quantised")
def widen_without_flip(match: Match) -> Tensor:
    call = call_of(match.result)
    _, *scale, zero = call.inputs
    return call.apply([match["values"], *scale, flipped(zero)])


@rewrite("skip_round_trip", Op("quantise", Value("x"), Const("scale"), Const("zero")), phase="quantised")
def skip_round_trip(match: Match) -> Tensor | None:
    """Quantising with the scale and the zero point that the tensor was dequantised with gives the integers back."""
    zero, scale = match["zero"], match["scale"]
    source = quantised_form(match["x"]) or _pooled(match["x"])
    if source is None or zero.dtype not in BYTES or not _is_ordinary(scale) or not _same(source.scale, scale):
        return None
    source = source.held_as(zero.dtype)
    return source.values if _same(source.zero, zero) else None


def _pooled(x: Tensor) -> Quantised | None:
    """With a positive scale, the largest integer stands for the largest number, so a max pool can work on integers."""
    pool = made_by(x, "max_pool")
    source = None if pool is None else quantised_form(pool.inputs[0])
    if pool is None or source is None or not source.varies_only_along(()) or pool.attrs["fill"] is not None:
        return None
    return replace(source, values=pool.apply([source.values]))


@rewrite("requantise_residual", _requantised(_RESIDUAL, "residual"), phase="quantised")
def requantise_residual(match: Match) -> Tensor | None:
    scale = match["residual scale"]
    total = _residual(match, scale) if _can_multiply_instead(scale, match["residual zero"]) else None
    return total and _rounded(total, match, "residual")


@rewrite("add_residual", _RESIDUAL, phase="quantised")
def add_residual(match: Match) -> Tensor | None:
    """As one node, the sum reads both terms as integers however the graph is cut into kernels."""
    return _residual(match, 1)


def _residual(match: Match, divisor: Tensor | float) -> Tensor | None:
    """The residual sum over `divisor`, if one term is a product that will be requantised by multiplying.

    A tie in such a product may go either way, and so may one in the sum.
    """
    add = call_of(match["residual"])
    operands = []
    for term in map(quantised_form, add.inputs):
        if term is None or term.scale is None or not is_constant(term.scale):
            return None
        operands += [term.values, ops.divide(term.scale, divisor), term.zero]
    if len(add.inputs) < 2 or _product_in_steps(match) is None:
        return None
    total = add_dequantised(*operands)
    call_of(total).label = add.label
    return total


@rewrite("requantise_product", _requantised(_PRODUCT, "product"), phase="quantised")
def requantise_product(match: Match) -> Tensor | None:
    """The division by the result's scale goes into the product's own scale, so no element is divided."""
    steps = _product_in_steps(match)
    return steps and _rounded(steps, match, "product")


def _product_in_steps(match: Match) -> Tensor | None:
    """The integer product, as a multiple of the scale that it is quantised with."""
    step = match["product scale"]
    for operand in map(quantised_form, call_of(match["product"]).inputs):
        if operand is None or operand.scale is None or not is_constant(operand.scale):
            return None
    found = integer_product(match["product"], match) if _can_multiply_instead(step, match["product zero"]) else None
    if found is None or found[1] is None:
        return None
    return ops.multiply(ops.cast(found[0], DType.FLOAT32), ops.divide(found[1], step))


def _rounded(steps: Tensor, match: Match, name: str) -> Tensor:
    """Takes a product or a sum that is already divided by the scale through its tail, and quantises it."""
    tail: Sequence[Tensor] = match[f"{name} tail"]
    for previous, node in zip([match[name], *tail], tail, strict=False):
        call = call_of(node)
        operands = [steps if x is previous else ops.divide(x, match[f"{name} scale"]) for x in call.inputs]
        scaling = made_by(steps, "multiply")
        if scaling and call.op == "add" and len(operands) == 2:
            steps = scale_and_shift(scaling.inputs[0], scaling.inputs[1], operands[operands[0] is steps])
        else:
            steps = call.apply(operands)
    return quantise(steps, None, match[f"{name} zero"])


@rewrite("multiply_integers", _PRODUCT, phase="quantised")
def multiply_integers(match: Match) -> Tensor | None:
    found = None if _is_left_for_attention(match) else integer_product(match.result, match)
    if found is None:
        return None
    sums, scale = found
    return sums if scale is None else ops.multiply(ops.cast(sums, DType.FLOAT32), scale)


def _is_left_for_attention(match: Match) -> bool:
    """Whether a batch of products gives floats that are not quantised at once. Fused attention never stores those."""
    if call_of(match.result).op != "batch_matmul" or not match.result.dtype.is_float:
        return False
    return not all(reader is not None and made_by(reader, "quantise") for reader in match.readers(match.result))


def _can_multiply_instead(scale: Tensor, zero: Tensor) -> bool:
    """Whether quantising to 8 bits may multiply by the scale's inverse, in place of dividing.

    Not for a short number such as 6 or 0.75: quotients by it can be exact ties, which its inverse would miss. The
    inverse of a power of two is exact, and with a calibrated scale the model's own products round already.
    """
    if zero.dtype not in BYTES or not _is_ordinary(scale):
        return False
    digits = math.ldexp(math.frexp(value_of(scale).item())[0], _SHORT_BITS)
    return not digits.is_integer() or digits == 1 << (_SHORT_BITS - 1)


def _is_ordinary(scale: Tensor) -> bool:
    """Whether it is one positive float32, far from the ends of its range."""
    return scale.dtype is DType.FLOAT32 and not scale.ndim and bool(1e-18 < value_of(scale) < 1e18)


def _same(a: Tensor | None, b: Tensor) -> bool:
    return a is not None and is_constant(a) and np.array_equal(value_of(a), value_of(b))
