"""Real numbers held as small integers: `real = (integer - zero) * scale`. Scales and zero points broadcast."""

from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index
from tilewright.ir.operator import Role
from tilewright.ir.tensor import Tensor
from tilewright.ops.broadcast import map_elements
from tilewright.ops.definition import operator, require_same_dtype

BYTES = (DType.INT8, DType.UINT8)
WIDENING = ("dequantise", "centre")
"""The operators that make wider numbers from quantised ones."""
ROUNDER = 1.5 * 2**23
"""Adding this float32 to a small one leaves the nearest integer in the low bits, with ties to even."""


@operator(elementwise=True)
def quantise(x: Tensor, scale: Tensor | None, zero: Tensor) -> Tensor:
    """`round(x / scale) + zero`, with ties to even, saturated to the dtype of `zero`. NaN gives the lowest value."""
    if not zero.dtype.is_integer or zero.dtype.bytes > 2:
        raise Error(f"quantise: the zero point must be an integer of 8 or 16 bits, got {zero.dtype}")
    require_scale("quantise", scale or x)

    def element(value: Expr, point: Expr, step: Expr | None = None) -> Expr:
        return saturated((value if step is None else value.astype(step.dtype) / step).astype(DType.FLOAT32), point)

    return map_elements("quantise", element, x, zero, *([scale] if scale else []))


@operator(elementwise=True)
def dequantise(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """`(x - zero) * scale`, in the dtype of `scale`."""
    require_quantised("dequantise", x, zero)
    require_scale("dequantise", scale)

    def element(value: Expr, step: Expr, point: Expr) -> Expr:
        return (centred(value, point).astype(DType.FLOAT32) * step.astype(DType.FLOAT32)).astype(scale.dtype)

    return map_elements("dequantise", element, x, scale, zero)


@operator(elementwise=True)
def add_dequantised(a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor) -> Tensor:
    """The sum of two `dequantise`s in float32. As one node, it reads both as integers however the graph is cut."""

    def element(*parts: Expr) -> Expr:
        first, second = (centred(x, zero).astype(DType.FLOAT32) * scale for x, scale, zero in (parts[:3], parts[3:]))
        return expr.rounded(first) + expr.rounded(second)

    return map_elements("add_dequantised", element, a, a_scale, a_zero, b, b_scale, b_zero)


@operator(elementwise=True)
def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`x * scale + shift`. As one node it is one multiply-add, which may round only once."""
    return map_elements("scale_and_shift", lambda value, factor, term: value * factor + term, x, scale, shift)


@operator(elementwise=True)
def centre(x: Tensor, zero: Tensor) -> Tensor:
    """`x - zero`, in int32 if they are integers."""
    require_quantised("centre", x, zero)
    return map_elements("centre", centred, x, zero)


@operator()
def sum_transposed(x: Tensor, zero: Tensor, order: Sequence[int], axis: int) -> Tensor:
    """The sums of `transpose(x, order) - zero` along an axis, which is kept. They are int32, and `zero` is a scalar."""
    k = reduction.reduce_axis(x.shape[order[axis]], "k")

    def element(*at: Index) -> Expr:
        positions = dict(zip(order, at, strict=True)) | {order[axis]: k}
        return reduction.sum(centred(x[[positions[n] for n in range(x.ndim)]], zero[()]), over=k)

    shape = [1 if n == axis else x.shape[source] for n, source in enumerate(order)]
    return compute(shape, element, name="sum_transposed", in_bounds=True)


@operator(elementwise=True)
def flip_sign(x: Tensor) -> Tensor:
    """Turn int8 into uint8 by adding 128, or the reverse.

    If its zero point is flipped too, it means the same numbers.
    """
    other = BYTES[x.dtype is DType.INT8]
    return map_elements("flip_sign", lambda value: (value.astype(DType.UINT8) ^ 128).astype(other), x)


@operator(role=Role.CONSUMES_ALL)
def fit_bytes(x: Tensor) -> Tensor:
    """The scale and the zero point, as two floats, with which uint8 just spans 0 and all of `x`.

    If all of `x` is 0, the scale is 1. If any is NaN, so is the scale.
    """
    if x.dtype is not DType.FLOAT32:
        raise Error(f"fit_bytes: the data must be float32, got {x.dtype}; cast it first")
    over = [reduction.reduce_axis(size, f"k{n}") for n, size in enumerate(x.shape)]
    # As signed integers the positive floats come last, and as unsigned ones the negative; both in order of size.
    bits = [expr.make("bitcast", dtype, x[over]) for dtype in (DType.UINT32, DType.INT32)]

    def widest(a: tuple[Expr, ...], b: tuple[Expr, ...]) -> list[Expr]:
        return [expr.extreme("max", *pair) for pair in zip(a, b, strict=True)]

    ends = compute(
        (), lambda: reduction.reduce(bits, over=over, identity=[2**31, 0], combine=widest), name="ends", in_bounds=True
    )

    def element(which: Index) -> Expr:
        low, high = (expr.make("bitcast", DType.FLOAT32, end[()]) for end in ends)
        scale = expr.where(expr.equal(low, high), 1, (high - low) / 255)
        return expr.where(which < 1, scale, expr.function("round", -low / scale))

    return compute([2], element, name="fit_bytes", in_bounds=True)


def saturated(steps: Expr, zero: Expr) -> Expr:
    """A float32 rounded to the nearest integer, moved by `zero`, and clamped to the dtype of `zero`."""
    low, high = (bound - zero.astype(DType.FLOAT32) for bound in (zero.dtype.lowest, zero.dtype.highest))
    steps = expr.where(steps > low, steps, low)
    bits = expr.make("bitcast", DType.INT32, expr.where(steps < high, steps, high) + ROUNDER)
    return (bits + zero.astype(DType.INT32)).astype(zero.dtype)


def dot_of_words(data: Expr, weights: Expr, parts: int) -> Expr:
    """The dot product of two int32 words, each taken as 2 or 4 parts. All are signed, but for bytes of `data`."""
    bits = 32 // parts

    def signed(word: Expr, part: int) -> Expr:
        above = 32 - bits * (part + 1)
        return (word << above if above else word) >> 32 - bits

    def product(part: int) -> Expr:
        return (data >> bits * part & 255 if parts == 4 else signed(data, part)) * signed(weights, part)

    return product(parts - 1) + sum(map(product, range(1, parts - 1)), product(0))


def centred(value: Expr, zero: Expr) -> Expr:
    """`value - zero`, in float32 if either is a float, and otherwise in int32."""
    exact = DType.FLOAT32 if value.dtype.widened.is_float or zero.dtype.widened.is_float else DType.INT32
    return value.astype(exact) - zero.astype(exact)


def require_quantised(op: str, x: Tensor, zero: Tensor | None) -> None:
    if not x.dtype.is_storage_only and (not x.dtype.is_integer or x.dtype.highest >= 2**31):
        raise Error(f"{op}: the data must be integers that fit int32, or floats of at most 8 bits, got {x.dtype}")
    require_same_dtype(op, x, zero or x)


def require_scale(op: str, scale: Tensor) -> None:
    if scale.dtype.widened is not DType.FLOAT32:
        raise Error(f"{op}: the scale must be float32, float16 or bfloat16, got {scale.dtype}")
