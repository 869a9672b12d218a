"""The discrete Fourier transform of any length, by fast algorithms. Its work grows as `n log n`.

Here a complex tensor has a first axis of two, for its real and its imaginary part.

- `fft_columns` is the kernel: a mixed-radix FFT down each column, with a scan for the passes of each radix. Columns are
  independent, so they are what vectors and threads run along.
- A short transform puts the batch in the columns. A long one is split into two sets of short ones, on the columns and
  then on the rows of a matrix, so that even a single signal has many columns (Bailey's four-step algorithm).
- A length that is open, or that has a large prime factor, becomes a convolution whose length is a power of two
  (Bluestein's algorithm). A run skips that if an open length is a power of two itself.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.errors import Error
from tilewright.ir import expr, index, reduction
from tilewright.ir.compute import compute, require
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, bitwise, const, where
from tilewright.ir.index import Index, Size, as_index, as_size
from tilewright.ir.rewrite import typical
from tilewright.ir.scan import scan
from tilewright.ir.tensor import Tensor
from tilewright.ops import movement
from tilewright.ops.definition import operator, require_floats
from tilewright.ops.elementwise import converted
from tilewright.ops.trigonometry import sine_and_cosine

_RADICES = (4, 2, 3, 5, 7, 11, 13)
_LONGEST_UNSPLIT = 512
"""A longer transform is split in two, which keeps a vector of columns within the first levels of cache."""
_MOST_BITS = 30
"""No transform may be longer than two to this power."""

_Complex = tuple[Expr, Expr]
_Passes = Sequence[tuple[int, Size]]
"""The radices of an FFT in order, each with its number of passes."""


class _Plan(NamedTuple):
    """How to transform one length directly."""

    length: Size
    passes: _Passes


def dft(x: Tensor, length: Size, *, inverse: bool = False, onesided: bool = False) -> Tensor:
    """The Fourier transform along the axis before the last, which is first cut or padded with zeros to `length`.

    The last axis holds the real part, or the real and the imaginary part. With `onesided`, the spectrum has only the
    first `length // 2 + 1` frequencies, which determine a real signal. 16-bit floats are transformed in float32.
    """
    require_floats("dft", x)
    if x.ndim < 2:
        raise Error(f"dft: it needs an axis to transform and one for the parts, got the shape {list(x.shape)}")
    signal = _fft_input(converted(x, x.dtype.widened), length, inverse, onesided)
    if isinstance(length, int) and (factors := _small_factors(length)) is not None:
        spectrum = _transformed(signal, _fixed_plans(factors))
    else:
        spectrum = _by_convolution(signal, length)
    return converted(_fft_output(spectrum, x.shape[-1], inverse, onesided), x.dtype)


@operator("fft_input")
def _fft_input(x: Tensor, length: Size, inverse: bool, onesided: bool) -> Tensor:
    """The complex signal to transform. An inverse transform is the forward one between two conjugations."""
    *batch, given, parts = x.shape
    is_mirrored = inverse and onesided

    def element(part: Index, *at: Index) -> Expr:
        *row, position = at
        source = index.minimum(position, length - position) if is_mirrored else position
        value = where((source < given) & (part < parts), x[[*row, source, part]], 0)
        if not inverse:
            return value
        # The other half of a real signal's spectrum is the conjugate of the first already.
        is_conjugated = (part > 0) & (position * 2 < length if is_mirrored else expr.TRUE)
        return where(is_conjugated, -value, value)

    has_length = (as_index(length) > 0) & (as_index(length) <= 1 << _MOST_BITS)
    has_parts = (as_index(parts) > 0) & (as_index(parts) < 3)
    checks = [
        require(has_parts, f"dft: the last axis of {list(x.shape)} must be 1 for real or 2 for complex data"),
        require(has_length, f"dft: the length must be from 1 to {1 << _MOST_BITS:,}, and is {length}"),
    ]
    return compute([2, *batch, length], element, name="fft_input", checks=checks, in_bounds=True)


@operator("fft_output")
def _fft_output(spectrum: Tensor, parts: Size, inverse: bool, onesided: bool) -> Tensor:
    """If the signal has only a real part, so have its first and its middle frequency, exactly."""
    _, *batch, length = spectrum.shape
    count = as_index(length) // 2 + 1 if onesided and not inverse else length

    def element(*at: Index) -> Expr:
        *position, part = at
        value = spectrum[[part, *position]]
        if inverse:
            value = where(part > 0, -value, value) / as_index(length).astype(value.dtype)
        is_own_mirror = (position[-1] < 1) | expr.equal(position[-1] * 2, length)
        return where((as_index(parts) < 2) & (part > 0) & is_own_mirror, 0, value)

    return compute([*batch, count, 1 if onesided and inverse else 2], element, name="fft_output", in_bounds=True)


def _small_factors(length: int) -> list[int] | None:
    """The radices whose product is this length, or None if it has a larger prime factor."""
    factors = []
    for radix in _RADICES:
        while length % radix == 0:
            factors.append(radix)
            length //= radix
    return factors if length == 1 else None


def _fixed_plans(factors: Sequence[int]) -> list[_Plan]:
    """One plan for a short transform. A long one gets two, whose lengths are as near each other as is easy to find."""
    groups: list[list[int]] = [[], []] if math.prod(factors) > _LONGEST_UNSPLIT else [[]]
    for factor in sorted(factors, reverse=True):
        min(groups, key=math.prod).append(factor)
    counted = ([(radix, len(list(run))) for radix, run in itertools.groupby(group)] for group in groups)
    return [_Plan(math.prod(group), passes) for group, passes in zip(groups, counted, strict=True)]


def _convolution_plans(length: Size) -> list[_Plan]:
    """The plans for Bluestein's convolution, whose length is the least power of two at which it does not wrap around.

    The chirp of an even length is periodic, so wrapping around does no harm if the length is a power of two itself.
    """
    if isinstance(length, int):
        return _fixed_plans(_small_factors(1 << (2 * length - 2).bit_length()) or [])
    rounded_up = _doubled([_exceeds(length, 1 << bit) for bit in range(_MOST_BITS)])
    least = index.named(length + (length - 1) * _exceeds(rounded_up, length))

    def plan(first_bit: int) -> _Plan:
        """The two plans take the bits of the length by turns, and each has at least one pass."""
        passes = [index.ONE, *(_exceeds(least, 1 << bit) for bit in range(first_bit + 2, _MOST_BITS + 1, 2))]
        return _Plan(_doubled(passes), [(2, index.named(sum(passes, index.ZERO)))])

    return [plan(1), plan(0)]


def _exceeds(size: Index, limit: Size) -> Index:
    """1 if a size is above the limit, and otherwise 0."""
    return index.minimum(index.maximum(size - limit, 0), 1)


def _doubled(flags: Sequence[Index]) -> Index:
    """Two to the power of the number of flags that are 1. They must come before those that are 0."""
    return index.named(sum((flag * (1 << n) for n, flag in enumerate(flags)), index.ONE))


def _transformed(signal: Tensor, plans: Sequence[_Plan]) -> Tensor:
    """The FFT along the last axis, whose length is the product of the plans' lengths."""
    if len(plans) == 2:
        columns, rows = plans
        matrix = movement.reshape(signal, [*signal.shape[:-1], columns.length, rows.length])
        twiddles = _four_step_twiddles(columns.length, rows.length, signal.dtype)
        turned = _twiddled_and_transposed(_columns_transformed(matrix, columns), twiddles)
        return movement.reshape(_columns_transformed(turned, rows), signal.shape)
    if signal.ndim == 2:
        return movement.squeeze(_columns_transformed(movement.expand_dims(signal, 2), plans[0]), 2)
    longest = max(range(1, signal.ndim - 1), key=lambda axis: (typical(signal.shape[axis]), axis))
    order = [*(axis for axis in range(signal.ndim) if axis != longest), longest]
    result = _columns_transformed(movement.transpose(signal, order), plans[0])
    return movement.transpose(result, [*map(order.index, range(signal.ndim))])


def _columns_transformed(x: Tensor, plan: _Plan) -> Tensor:
    if not plan.passes:
        return x
    twiddles = [_pass_twiddles(plan.length, plan.passes, number, x.dtype) for number in range(len(plan.passes))]
    return _fft_columns(x, twiddles, _digit_reversal(plan.length, plan.passes))


@operator("fft_columns", exact=["twiddles"])
def _fft_columns(x: Tensor, twiddles: Sequence[Tensor], positions: Tensor) -> Tensor:
    """The FFT along the axis before the last, by decimation in frequency with constant geometry.

    Every pass reads its rows as `[radix, butterflies]` and writes them as `[butterflies, radix]`. So all the passes of
    one radix differ only in their twiddle factors, and are the steps of a scan. `positions` then says where each
    frequency has ended up.
    """
    _, *batch, length, columns = x.shape

    def part_of_input(part: int) -> Tensor:
        return compute([*batch, length, 1, columns], lambda *at: x[[part, *at[:-2], at[-1]]], name="fft.input")

    parts = (part_of_input(0), part_of_input(1))
    for table in twiddles:
        parts = _passes_of_one_radix(parts, table)

    def element(part: Index, *at: Index) -> Expr:
        *row, frequency, column = at
        position = index.checked(positions[frequency], as_index(length), _BAD_POSITION)
        return where(part < 1, *(_row_of(values, row, position, column) for values in parts))

    return compute(x.shape, element, name="fft", in_bounds=True)


_BAD_POSITION = index.Site("dft: a frequency's position is out of range")


def _row_of(values: Tensor, batch: Sequence[Index], row: Index, column: Index) -> Expr:
    """Read a tensor `[..., butterflies, radix, columns]` as if its rows were one axis."""
    radix = values.shape[-2]
    return values[[*batch, row // radix, row % radix, column]]


def _passes_of_one_radix(parts: Sequence[Tensor], twiddles: Tensor) -> tuple[Tensor, Tensor]:
    """Run a pass on the real and the imaginary part for each of the twiddles [passes, butterflies, radix, 2]."""
    passes, butterflies, radix, _ = twiddles.shape
    assert isinstance(radix, int)
    *batch, _, _, columns = parts[0].shape
    shape = [*batch, butterflies, radix, columns]

    def regrouped(values: Tensor) -> Tensor:
        def element(*at: Index) -> Expr:
            return _row_of(values, at[:-3], at[-3] * radix + at[-2], at[-1])

        return compute(shape, element, name="fft.start", in_bounds=True)

    def one_pass(step: Index, real: Tensor, imaginary: Tensor) -> list[Tensor]:
        def butterfly(*at: Index) -> tuple[Expr, ...]:
            *row, number, column = at
            sources = [number + butterflies * n for n in range(radix)]
            inputs = [(_row_of(real, row, n, column), _row_of(imaginary, row, n, column)) for n in sources]
            first, *others = _small_dft(inputs)
            factors = [(twiddles[step, number, n, 0], twiddles[step, number, n, 1]) for n in range(1, radix)]
            return tuple(itertools.chain(first, *map(_product, others, factors)))

        outputs = compute([*batch, butterflies, columns], butterfly, name="fft.butterfly", in_bounds=True)
        return [interleaved(outputs[0::2]), interleaved(outputs[1::2])]

    def interleaved(outputs: Sequence[Tensor]) -> Tensor:
        return compute(shape, lambda *at: expr.pick(at[-2], [x[[*at[:-2], at[-1]]] for x in outputs]), name="fft.next")

    real, imaginary = scan(passes, [*map(regrouped, parts)], one_pass, name=f"fft.radix{radix}")
    return real, imaginary


def _small_dft(inputs: Sequence[_Complex]) -> list[_Complex]:
    """The transform of two, four or an odd number of complex values, written out."""
    radix = len(inputs)
    if radix == 2:
        return [_sum(*inputs), _difference(*inputs)]
    if radix == 4:
        even_sum, even_difference = _small_dft(inputs[0::2])
        odd_sum, odd_difference = _small_dft(inputs[1::2])
        first, third = _plus_and_minus_i_times(even_difference, odd_difference)
        return [_sum(even_sum, odd_sum), third, _difference(even_sum, odd_sum), first]

    # Inputs n and -n have conjugate factors, so their sum meets only cosines, and their difference only sines.
    half = range(1, radix // 2 + 1)
    sums = [_sum(inputs[n], inputs[-n]) for n in half]
    differences = [_difference(inputs[n], inputs[-n]) for n in half]
    outputs = [_sum(inputs[0], _weighted(sums, [1.0] * len(half)))] * radix
    for k in half:
        angles = [math.tau * (n * k % radix) / radix for n in half]
        even = _sum(inputs[0], _weighted(sums, [*map(math.cos, angles)]))
        outputs[-k], outputs[k] = _plus_and_minus_i_times(even, _weighted(differences, [*map(math.sin, angles)]))
    return outputs


def _sum(a: _Complex, b: _Complex) -> _Complex:
    return a[0] + b[0], a[1] + b[1]


def _difference(a: _Complex, b: _Complex) -> _Complex:
    return a[0] - b[0], a[1] - b[1]


def _product(a: _Complex, b: _Complex) -> _Complex:
    return a[0] * b[0] + -(a[1] * b[1]), a[0] * b[1] + a[1] * b[0]


def _plus_and_minus_i_times(a: _Complex, b: _Complex) -> tuple[_Complex, _Complex]:
    """Return `a + ib` and `a - ib`."""
    return (a[0] - b[1], a[1] + b[0]), (a[0] + b[1], a[1] - b[0])


def _weighted(values: Sequence[_Complex], weights: Sequence[float]) -> _Complex:
    """The sum of some complex values, each times a real weight."""
    first, *others = (
        (real * weight, imaginary * weight) for (real, imaginary), weight in zip(values, weights, strict=True)
    )
    for term in others:
        first = _sum(term, first)
    return first


def _root_of_unity(power: Expr, order: Size, part: Index, dtype: DType) -> Expr:
    """The real or the imaginary part of `exp(-2 pi i power / order)`, for an int64 power from 0 up to `order`.

    The angle is reduced in integers, so it is exact up to one division. A table of a fixed size is folded while
    compiling, and can therefore use float64 on any target.
    """
    precise = DType.FLOAT64 if isinstance(order, int) else dtype
    whole = as_index(order).astype(DType.INT64)
    quarters = (power * 8 + whole) / (whole * 2)
    rest = (power * 4 - quarters * whole).astype(precise) / whole.astype(precise)
    sine, cosine = sine_and_cosine(quarters, rest * (math.pi / 2))
    return where(part < 1, cosine, -sine).astype(dtype)


def _stride_of_pass(passes: _Passes, number: int, step: Index) -> Expr:
    """The product of the radices of all the passes before this step of this radix."""
    radix, count = passes[number]
    before = math.prod(earlier ** as_index(times).const for earlier, times in passes[:number])
    if isinstance(count, int):
        return expr.pick(step, [const(before * radix**n, DType.INT64) for n in range(count)])
    # An open length has only passes of radix 2.
    return bitwise("shl", const(1, DType.INT64), step.astype(DType.INT64))


@operator("fft_twiddles")
def _pass_twiddles(length: Size, passes: _Passes, number: int, dtype: DType) -> Tensor:
    """The factors [passes, butterflies, radix, 2] for the outputs of the butterflies, in the passes of one radix."""
    radix, count = passes[number]

    def element(step: Index, butterfly: Index, output: Index, part: Index) -> Expr:
        stride = _stride_of_pass(passes, number, step)
        return _root_of_unity(butterfly.astype(DType.INT64) / stride * stride * output, length, part, dtype)

    return compute([count, as_index(length) // radix, radix, 2], element, name="fft_twiddles")


@operator("fft_positions")
def _digit_reversal(length: Size, passes: _Passes) -> Tensor:
    """The row that each frequency is in after all the passes. It has the frequency's digits in the opposite order."""

    def digits_of_one_radix(frequency: Index, number: int) -> Expr:
        radix, count = passes[number]
        step = reduction.reduce_axis(count, "step")
        stride = _stride_of_pass(passes, number, step)
        higher_digits = frequency.astype(DType.INT64) / stride
        digit = higher_digits - higher_digits / radix * radix
        return reduction.sum(digit * (as_index(length).astype(DType.INT64) / (stride * radix)), over=step)

    def element(frequency: Index) -> Expr:
        first, *others = (digits_of_one_radix(frequency, number) for number in range(len(passes)))
        return sum(others, first)

    return compute([length], element, name="fft_positions")


@operator("fft_four_step_twiddles")
def _four_step_twiddles(rows: Size, columns: Size, dtype: DType) -> Tensor:
    def element(part: Index, column: Index, row: Index) -> Expr:
        return _root_of_unity((row * column).astype(DType.INT64), as_size(rows * columns), part, dtype)

    return compute([2, columns, rows], element, name="fft_four_step_twiddles")


@operator("fft_transpose", exact=["twiddles"])
def _twiddled_and_transposed(x: Tensor, twiddles: Tensor) -> Tensor:
    *outer, rows, columns = x.shape

    def element(part: Index, *at: Index) -> Expr:
        *batch, column, row = at
        return _part_of_product(part, x, [*batch, row, column], twiddles, [column, row])

    return compute([*outer, columns, rows], element, name="fft_transpose")


def _part_of_product(part: Index, a: Tensor, at_a: Sequence[Index], b: Tensor, at_b: Sequence[Index]) -> Expr:
    """The real or the imaginary part of the product of two complex elements."""
    crossed = a[[1, *at_a]] * b[[1 - part, *at_b]]
    return a[[0, *at_a]] * b[[part, *at_b]] + where(part < 1, -crossed, crossed)


def _by_convolution(signal: Tensor, length: Size) -> Tensor:
    """Bluestein's algorithm: multiply by a chirp, convolve with its conjugate, and multiply by the chirp again.

    The convolution's inverse FFT is a forward one, whose result is read backwards.
    """
    plans = _convolution_plans(length)
    padded = index.volume(plan.length for plan in plans)
    if not isinstance(length, int):
        return _by_convolution_unless_direct(signal, length, plans)
    # The filter's spectrum is folded while compiling.
    chirp = _chirp(length, DType.FLOAT64)
    response = converted(_transformed(_chirp_filter(chirp, padded), plans), signal.dtype)
    chirp = converted(chirp, signal.dtype)
    spectrum = _transformed(_times(signal, chirp, padded), plans)
    convolved = _transformed(_times(spectrum, response, padded), plans)
    return _times(_backwards(convolved, length), chirp, length)


def _by_convolution_unless_direct(signal: Tensor, length: Index, plans: Sequence[_Plan]) -> Tensor:
    """An open length may turn out to be the plans' own, and then the first of the three FFTs is the whole transform.

    So all the other steps have one more axis, whose size is 1 if they are needed and otherwise 0.
    """
    padded = index.volume(plan.length for plan in plans)
    needed = index.named(_exceeds(as_index(padded), length))
    chirp = _chirp(length, signal.dtype)
    response = _transformed(_copies(_chirp_filter(chirp, padded), needed), plans)
    spectrum = _transformed(_copy_or_else(_times(_copies(signal, needed), chirp, padded), signal), plans)
    convolved = _transformed(_times(_copies(spectrum, needed), response, padded), plans)
    return _copy_or_else(_times(_backwards(convolved, length), chirp, length), spectrum)


@operator("fft_copies")
def _copies(x: Tensor, count: Size) -> Tensor:
    """So many copies of a complex tensor, along a new axis after that of its parts."""
    return compute([2, count, *x.shape[1:]], lambda part, _, *at: x[part, *at], name="fft_copies")


@operator("fft_copy_or_else")
def _copy_or_else(copies: Tensor, other: Tensor) -> Tensor:
    """The one copy, if there is one. If there is none, the other tensor must turn out to have a copy's shape."""
    _, count, *shape = copies.shape

    def element(part: Index, *at: Index) -> Expr:
        return where(as_index(count) > 0, copies[part, 0, *at], other[part, *at])

    return compute([2, *shape], element, name="fft_copy_or_else", in_bounds=True)


@operator("fft_chirp")
def _chirp(length: Size, dtype: DType) -> Tensor:
    """The complex vector `exp(-pi i n**2 / length)`."""

    def element(part: Index, n: Index) -> Expr:
        return _root_of_unity((n * n % (2 * length)).astype(DType.INT64), 2 * length, part, dtype)

    return compute([2, length], element, name="fft_chirp")


@operator("fft_chirp_filter")
def _chirp_filter(chirp: Tensor, padded: Size) -> Tensor:
    """The chirp's conjugate, to either side of 0 on a circle of `padded` points, and with the inverse FFT's scale."""

    def element(part: Index, n: Index) -> Expr:
        distance = index.minimum(n, padded - n)
        value = where(distance < chirp.shape[1], chirp[part, distance], 0)
        return where(part < 1, value, -value) / as_index(padded).astype(chirp.dtype)

    return compute([2, padded], element, name="fft_chirp_filter", in_bounds=True)


@operator("fft_multiply", exact=["factors"])
def _times(x: Tensor, factors: Tensor, padded: Size) -> Tensor:
    """Multiply each complex row by a vector, and pad it with zeros. Both may have an axis of `_copies`."""

    def element(part: Index, *at: Index) -> Expr:
        product = _part_of_product(part, x, at, factors, [*at[: factors.ndim - 2], at[-1]])
        return where(at[-1] < x.shape[-1], product, 0)

    return compute([*x.shape[:-1], padded], element, name="fft_multiply", in_bounds=True)


@operator("fft_backwards")
def _backwards(x: Tensor, count: Size) -> Tensor:
    """The elements 0, -1, -2 and so on of each row."""

    def element(*at: Index) -> Expr:
        return x[[*at[:-1], index.minimum(at[-1], 1) * x.shape[-1] - at[-1]]]

    return compute([*x.shape[:-1], count], element, name="fft_backwards", in_bounds=True)


@operator()
def frames(x: Tensor, length: Size, step: Size) -> Tensor:
    """Cut signals [batch, samples, parts] into frames [batch, frames, length, parts], which start `step` apart."""
    batch, samples, parts = x.shape
    checks = [
        require(as_index(step) > 0, f"stft: the step between frames must be positive, and is {step}"),
        require(
            as_index(length) <= samples, f"stft: the signal of {samples} samples is shorter than a frame of {length}"
        ),
    ]
    shape = [batch, as_index(samples - length) // step + 1, length, parts]
    return compute(
        shape, lambda b, frame, n, part: x[b, frame * step + n, part], name="frames", checks=checks, in_bounds=True
    )
