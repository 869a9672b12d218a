"""Random tensors, from a counter-based generator.

The generator is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as
1, 2, 3"). It is a pure function from a 64-bit key and a 64-bit counter to 64 random bits. An element's counter is its
position in row-major order, so its value does not depend on the schedule, the threads or the target. All that changes
from run to run is the key, which is an ordinary tensor.
"""

import math
from collections.abc import Sequence

import numpy as np

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.compute import compute, require
from tilewright.ir.division import ravel
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, bitwise, const, where
from tilewright.ir.index import Index, Site, Size, as_index, checked, maximum
from tilewright.ir.serial import Steps
from tilewright.ir.tensor import Tensor
from tilewright.ops import elementwise, reductions
from tilewright.ops.broadcast import map_elements
from tilewright.ops.definition import operator, require_floats
from tilewright.ops.scans import cumsum
from tilewright.ops.trigonometry import sine_of_turns

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_PRECISION_BITS = {DType.BFLOAT16: 8, DType.FLOAT16: 11, DType.FLOAT32: 24, DType.FLOAT64: 53}


def threefry(key: Expr, counter: Expr) -> Expr:
    """Return 64 random bits for a key and a counter. All three are uint64, with the first 32-bit word at the bottom."""
    key_low, key_high = _words(key)
    keys = (key_low, key_high, key_low ^ key_high ^ _KEY_PARITY)
    low, high = _words(counter)
    low += key_low
    high += key_high
    for group in range(1, 6):
        for places in _ROTATIONS[(group - 1) % 2]:
            low += high
            high = (bitwise("shl", high, places) | bitwise("shr", high, 32 - places)) ^ low
        low += keys[group % 3]
        high += keys[(group + 1) % 3] + group
    return low.astype(DType.UINT64) | bitwise("shl", high.astype(DType.UINT64), 32)


def _words(bits: Expr) -> tuple[Expr, Expr]:
    """Split a uint64 into its low and its high 32 bits."""
    return bits.astype(DType.UINT32), bitwise("shr", bits, 32).astype(DType.UINT32)


@operator()
def random_key(numbers: Sequence[Tensor]) -> Tensor:
    """The key that a list of integers leads to. Lists that differ anywhere give unrelated keys.

    Each of `numbers` is a scalar, or a vector of fixed length.
    """
    elements = [x[at].astype(DType.UINT64) for x in numbers for at in np.ndindex(*x.shape)]  # type: ignore[arg-type]
    steps = Steps("random_key")
    key = steps.filled((), const(0, DType.UINT64))
    with steps.loop(len(elements)) as position:
        key.value = threefry(key.value, expr.pick(position, elements))
    return steps.result(key)


@operator()
def random_bits(key: Tensor, shape: Sequence[Size]) -> Tensor:
    """A uint64 tensor of random bits. `key` is a uint64 scalar."""

    def element(*at: Index) -> Expr:
        return threefry(key[()], ravel(at, shape).astype(DType.UINT64))

    return compute(shape, element, name="random_bits")


def _fraction(bits: Expr, dtype: DType) -> Expr:
    """A uniform value from 0 up to 1, with as many random bits as `dtype` can hold. It has the widened dtype."""
    count = _PRECISION_BITS[dtype]
    whole = bitwise("shr", bits, 64 - count).astype(DType.INT64 if dtype is DType.FLOAT64 else DType.INT32)
    return whole.astype(dtype.widened) * 2.0**-count


@operator(elementwise=True)
def uniform(bits: Tensor, low: float, high: float, dtype: DType) -> Tensor:
    """Turn random bits into floats that are uniform from `low` up to `high`, and never round to `high` itself."""
    ends = np.array([low, high], dtype.numpy)
    last = float(np.nextafter(ends[1], ends[0]))

    def element(value: Expr) -> Expr:
        fraction = _fraction(value, dtype)
        scaled = expr.rounded(fraction * (high / 2 - low / 2)) + low / 2  # The whole range might overflow.
        return expr.extreme("min" if low < high else "max", scaled * 2, last).astype(dtype)

    return map_elements("uniform", element, bits)


@operator(elementwise=True)
def normal(radius_bits: Tensor, angle_bits: Tensor, mean: float, scale: float, dtype: DType) -> Tensor:
    """Turn random bits into normal floats, by the Box-Muller transform.

    The radius takes the high bits of its tensor. Except in float64, the angle takes the low 24 bits of its own, so the
    two tensors may then be the same.
    """

    def element(for_radius: Expr, for_angle: Expr) -> Expr:
        if dtype is DType.FLOAT64:
            above_zero = 1 - _fraction(for_radius, dtype)
            turns = _fraction(for_angle, dtype)
        else:
            above_zero = (bitwise("shr", for_radius, 33).astype(DType.INT32).astype(DType.FLOAT32) + 0.5) * 2.0**-31
            turns = (for_angle.astype(DType.INT32) & 0xFFFFFF).astype(DType.FLOAT32) * 2.0**-24
        radius = expr.function("sqrt", abs(expr.function("log", above_zero) * 2))
        return (radius * sine_of_turns(turns, 11 if dtype is DType.FLOAT64 else 7) * scale + mean).astype(dtype)

    return map_elements("normal", element, radius_bits, angle_bits)


@operator(elementwise=True, exact=["probability"])
def bernoulli(bits: Tensor, probability: Tensor) -> Tensor:
    """Turn random bits into bools, each of which is true with its probability."""
    require_floats("bernoulli", probability)
    dtype = probability.dtype.widened
    return map_elements("bernoulli", lambda value, p: _fraction(value, dtype) < p.astype(dtype), bits, probability)


def multinomial(bits: Tensor, logits: Tensor) -> Tensor:
    """Turn random bits [batch, samples] into int64 classes, with the probabilities `softmax(logits)` [batch, classes].

    A class whose logit is not finite is never chosen, unless that is true of all in its row. The probabilities are
    summed as integers, so that a long row loses none of its small ones to rounding.
    """
    require_floats("multinomial", logits)
    finite = _finite_logits(logits)
    weights = _class_weights(finite, reductions.max(finite, 1, keepdims=True))
    return _search_classes(bits, cumsum(weights, 1))


@operator(elementwise=True)
def _finite_logits(logits: Tensor) -> Tensor:
    return map_elements("finite_logits", lambda x: where(abs(x) < math.inf, x, -math.inf), logits)


@operator(elementwise=True)
def _class_weights(logits: Tensor, largest: Tensor) -> Tensor:
    """Integers in proportion to the probabilities. The likeliest class has 2**32."""
    dtype = logits.dtype.widened

    def element(x: Expr, peak: Expr) -> Expr:
        relative = where(x < peak, expr.function("exp", x.astype(dtype) - peak.astype(dtype)), 1)
        return (relative * 2.0**32).astype(DType.INT64).astype(DType.UINT64)

    return map_elements("class_weights", element, logits, largest)


@operator()
def _search_classes(bits: Tensor, totals: Tensor) -> Tensor:
    """For each sample, find by bisection the first class whose running total passes a random share of the whole."""
    if bits.ndim != 2 or totals.ndim != 2:
        raise Error(f"multinomial: the logits must have the axes [batch, classes], got {list(totals.shape)}")
    classes = as_index(totals.shape[1])
    has_classes = require(classes > 0, "multinomial: there must be at least one class")
    steps = Steps("multinomial")
    chosen = steps.filled(bits.shape, const(0, DType.INT64))
    with steps.loops(bits.shape) as (row, sample):
        share = bitwise("shr", bits[row, sample], 32)
        whole = totals[row, maximum(classes - 1, 0)]
        point = steps.scalar(bitwise("shr", whole, 32) * share + bitwise("shr", (whole & 0xFFFFFFFF) * share, 32))
        first = steps.scalar(const(0, DType.INT64), "first")
        last = steps.scalar((classes - 1).astype(DType.INT64), "last")
        with steps.loop(64, until=first.value >= last.value):
            middle = steps.scalar(bitwise("shr", first.value + last.value, 1), "middle")
            is_passed = steps.scalar(totals[row, middle.value] > point.value, "is_passed")
            first.value = where(is_passed.value, first.value, middle.value + 1)
            last.value = where(is_passed.value, middle.value, last.value)
        chosen[row, sample] = first.value
    return steps.result(chosen, checks=[has_classes])


def dropout(bits: Tensor, x: Tensor, ratio: Tensor, is_training: Tensor) -> tuple[Tensor, Tensor]:
    """While training, zero each element with the probability `ratio`, and scale the others to keep the mean.

    Return the result, and the mask of the elements that were kept. `ratio` and `is_training` are scalars.
    """
    require_floats("dropout", x)
    require_floats("dropout", ratio)
    active_ratio = _dropout_ratio(ratio, is_training)
    mask = elementwise.logical_not(bernoulli(bits, active_ratio))
    return _dropout_scaled(x, mask, active_ratio), mask


@operator(exact=["ratio"])
def _dropout_ratio(ratio: Tensor, is_training: Tensor) -> Tensor:
    """The ratio while training, and otherwise 0. A ratio that is out of range fails the run."""

    def element() -> Expr:
        active = where(is_training[()].astype(DType.BOOL), ratio[()], 0)
        site = Site("dropout: the ratio must be at least 0, and less than 1")
        zero = checked(where((active >= 0) & (active < 1), const(0, DType.INT64), -1), as_index(2), site)
        return active + zero.astype(ratio.dtype)

    return compute((), element, name="dropout_ratio")


@operator(elementwise=True, exact=["ratio"])
def _dropout_scaled(x: Tensor, mask: Tensor, ratio: Tensor) -> Tensor:
    wide = x.dtype.widened

    def element(value: Expr, is_kept: Expr, share: Expr) -> Expr:
        return (value.astype(wide) * is_kept.astype(wide) / (1 - share.astype(wide))).astype(x.dtype)

    return map_elements("dropout", element, x, mask, ratio)
