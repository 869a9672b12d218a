"""Kernels convert the storage-only dtypes by bit arithmetic, which must agree with ml_dtypes on every value."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops

DTYPES = [dtype for dtype in tw.DType if dtype.is_storage_only]
FLOATS = [dtype for dtype in DTYPES if dtype.widened.is_float]


def every_value(dtype):
    return (np.arange(256) % (1 << dtype.bits)).astype(np.uint8).view(dtype.numpy)


def assert_same(got, want, message):
    """The values must be equal, and so must the signs of their zeros."""
    assert got.dtype == want.dtype
    got, want = got.astype("f"), want.astype("f")
    np.testing.assert_array_equal(got, want, err_msg=message)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0]), err_msg=message)


def run(target, arrays, function):
    inputs = [tw.placeholder(array.shape, array.dtype, f"x{n}") for n, array in enumerate(arrays)]
    results = tw.compute(arrays[0].shape, lambda i: tuple(function(*(x[i] for x in inputs))))
    return tw.build(inputs, results, target)(*arrays)


def test_every_value_is_widened_exactly(target):
    arrays = [*map(every_value, DTYPES)]
    results = run(target, arrays, lambda *values: (value.astype("float32") for value in values))
    for dtype, array, got in zip(DTYPES, arrays, results, strict=True):
        assert_same(got, array.astype("f"), dtype)


def rounding_cases():
    """Every value of each format, the points halfway between them, the float32 on each side of those, and the ends."""
    points = [np.array([0, 1e-45, 1e-30, 1e9, 3e38, np.inf, 464, 61440, 248], "f")]
    for dtype in FLOATS:
        values = np.unique(np.abs(every_value(dtype).astype("f")))
        values = values[np.isfinite(values)]
        points += [values, values[:-1] / 2 + values[1:] / 2]
    exact = np.unique(np.concatenate(points))
    near = np.concatenate([exact, np.nextafter(exact, np.float32(0)), np.nextafter(exact, np.float32(np.inf))])
    return np.concatenate([near, -near, np.array([np.nan], "f")])


def test_floats_round_to_nearest(target):
    x = rounding_cases()
    results = run(target, [x], lambda value: (value.astype(dtype) for dtype in FLOATS))
    for dtype, got in zip(FLOATS, results, strict=True):
        assert_same(got, x.astype(dtype.numpy), dtype)


def test_a_float64_is_rounded_only_once():
    x = np.array([1.0625, 1.0625 + 1e-12, 1.1875 - 1e-12, 1.1875])
    got = run("cpu", [x], lambda value: (value.astype("float8_e4m3fn"),))[0]
    assert got.astype("f").tolist() == [1, 1.125, 1.125, 1.25]


def test_integers_keep_their_low_bits_and_can_be_compared_and_chosen(target):
    x = np.arange(-20, 21, dtype="f") * 0.75

    def function(value):
        narrow = value.astype("int4")
        return narrow, value.astype("uint2"), narrow < 2, tw.where(value > 0, narrow, -3)

    got = run(target, [x], function)
    whole = np.trunc(x).astype(int)
    wrapped = (whole + 8) % 16 - 8
    for result, want in zip(got, [wrapped, whole % 4, wrapped < 2, np.where(x > 0, wrapped, -3)], strict=True):
        assert result.astype(int).tolist() == want.astype(int).tolist()


@pytest.mark.parametrize("dtype", ["int4", "float8_e5m2"])
def test_arithmetic_is_refused(dtype):
    x = tw.placeholder((3,), dtype)
    with pytest.raises(tw.Error, match=f"cannot take {dtype}, which is only for storage; cast it to"):
        ops.add(x, x)
