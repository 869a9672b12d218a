"""Each operation on each dtype, at its edges, on every instruction set."""

import math

import numpy as np
import pytest

import tilewright as tw
from support import assert_gives

DTYPES = [dtype for dtype in tw.DType if not dtype.is_storage_only]


def edge_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype.is_float:
        values = [0.0, -0.0, 0.5, -1.5, 2.5, 127.9, -129.0, 256.0, 3e9, -3e9, 1e19, 1e30, np.inf, -np.inf, np.nan]
        with np.errstate(over="ignore"):
            return np.array(values).astype(dtype.numpy)
    values = [0, 1, 2, 7, 100, dtype.highest, dtype.lowest, *([-1, -7] if dtype.is_signed else [])]
    return np.array(values, dtype.numpy)


def truncating_divide(a, b, dtype):
    exact = [0 if y == 0 else abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1) for x, y in zip(a, b, strict=True)]
    return np.array([value % 2**64 for value in exact], "uint64").astype(dtype)


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype != "bool"])
def test_arithmetic_agrees_with_numpy(cpu, dtype):
    a, b = (grid.ravel() for grid in np.meshgrid(edge_values(dtype), edge_values(dtype)))
    x, y = tw.placeholder(a.shape, dtype), tw.placeholder(a.shape, dtype)

    def element(i):
        p, q = x[i], y[i]
        ordered = (tw.maximum(p, q), tw.minimum(p, q), tw.maximum(p, 1), tw.minimum(2, q))
        return p + q, p - q, p * q, p / q, -p, abs(p), *ordered, p < q, p >= q, tw.equal(p, q)

    with np.errstate(all="ignore"):
        quotient = a / b if dtype.is_float else truncating_divide(a.tolist(), b.tolist(), dtype.numpy)
        ordered = (np.maximum(a, b), np.minimum(a, b), np.maximum(a, a.dtype.type(1)), np.minimum(a.dtype.type(2), b))
        want = (a + b, a - b, a * b, quotient, -a, abs(a), *ordered, a < b, a >= b, a == b)
    s = tw.Schedule(tw.compute(a.shape, element))
    s.vectorize(s.split(s.loops(s.output)[0], [None, 8])[1])
    for where in (cpu, "reference"):
        assert_gives(tw.build([x, y], s, where), [a, b], want, 0)


@pytest.mark.parametrize("source", DTYPES)
def test_casts_truncate_and_saturate(cpu, source):
    values = edge_values(source)
    x = tw.placeholder(values.shape, source)

    def expected(dtype):
        if source.is_float and dtype.is_integer:
            clamped = [
                0 if math.isnan(v) else int(min(max(v, dtype.lowest), dtype.highest)) for v in map(float, values)
            ]
            return np.array(clamped, dtype.numpy)
        with np.errstate(all="ignore"):
            return values.astype(dtype.numpy)

    s = tw.Schedule(tw.compute(values.shape, lambda i: tuple(x[i].astype(dtype) for dtype in DTYPES)))
    s.vectorize(s.split(s.loops(s.output)[0], [None, 4])[1])
    for where in (cpu, "reference"):
        assert_gives(tw.build([x], s, where), [values], tuple(map(expected, DTYPES)), 0)


def flushed(values):
    return np.where(np.abs(values) < np.finfo(values.dtype).tiny, np.copysign(0, values), values)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf", "sqrt", "floor", "ceil", "round"])
def test_functions_are_within_four_ulps(cpu, rng, name, dtype):
    info = np.finfo(dtype)
    anywhere = rng.integers(0, 256, 40_000 * info.bits // 8, "uint8").view(dtype)
    special = [0.0, -0.0, 1, -1, 0.5, 1.5, 2.5, np.inf, -np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    spans = [rng.uniform(-span, span, 20_000) for span in (0.01, 1.1, 7, 110, 750)]
    data = np.concatenate([anywhere, np.concatenate([special, *spans]).astype(dtype)])
    x = tw.placeholder(data.shape, dtype)
    got = tw.build([x], tw.compute(x.shape, lambda i: getattr(tw, name)(x[i])), cpu)(data)
    with np.errstate(all="ignore"):
        oracle = np.vectorize(math.erf, otypes=[float]) if name == "erf" else getattr(np, name)
        want = oracle(data.astype(float)).astype(dtype)
        if dtype == "float32" and cpu in ("arm_cpu:armv7", "arm_cpu:cortex-a7"):
            # There, vector instructions read and write subnormals as zero, and scalar ones keep them.
            in_vectors = flushed(oracle(flushed(data).astype(float)).astype(dtype))
            want = np.where(got == in_vectors, in_vectors, want)
        exact = ~np.isfinite(want) | (data == 0)
        np.testing.assert_array_equal(got[exact], want[exact])
        np.testing.assert_array_equal(np.signbit(got[data == 0]), np.signbit(want[data == 0]))
        assert np.nanmax(np.abs(got - want)[~exact] / np.spacing(np.abs(want[~exact]))) <= 4
    assert np.isfinite(got[~exact]).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_float_widens_exactly_and_every_tie_rounds_to_even(cpu, dtype):
    halves = np.arange(2**16, dtype="uint16").view(tw.DType(dtype).numpy)
    with np.errstate(all="ignore"):
        exact = halves.astype("float32")
        ties = exact[:-1] / 2 + exact[1:] / 2
        singles = np.concatenate(
            [exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), [65520]], dtype="f"
        )
        doubles = ties.astype(float) * (1 + 2.0**-40)
        for data, result in [(halves, "float32"), (singles, dtype), (doubles, dtype)]:
            x = tw.placeholder(data.shape, data.dtype)
            assert_gives(tw.build([x], tw.ops.cast(x, result), cpu), [data], data.astype(tw.DType(result).numpy), 0)
