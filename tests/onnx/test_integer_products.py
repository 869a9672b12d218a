"""The forms that the zero points and the scales of a product of integers may take."""

import numpy as np
import pytest

import tilewright as tw
from quantised_models import Builder
from support import assert_close


@pytest.mark.parametrize(
    ("left", "rows", "right", "columns"),
    [
        ((2, 5, 37), (2, 5, 1), (2, 37, 19), (2, 1, 19)),
        pytest.param((2, 5, 37), (5,), (37, 19), (1, 19), marks=pytest.mark.long),
        ((37,), (), (2, 37, 19), (2, 1, 19)),
        pytest.param((2, 5, 37), (2, 5, 1), (37,), (1,), marks=pytest.mark.long),
    ],
    ids=str,
)
def test_parameters_for_each_row_and_column_of_each_matrix(target, rng, left, rows, right, columns):
    b = Builder(rng)
    feeds = {"x": b.bytes(left, "uint8"), "zero": b.bytes(rows, "uint8")}
    w = b.bytes(right, "int8")
    w_zero = b.bytes(columns, "int8")
    x_scale, w_scale = (np.array(2.0 ** rng.integers(-7, -4, shape), "f") for shape in (rows, columns))
    sums = b("MatMulInteger", "x", w, "zero", w_zero)
    rounded = b("QLinearMatMul", "x", x_scale, "zero", w, w_scale, w_zero, np.float32(0.5), np.int8(3))
    got = tw.compile(b.model(feeds, sums, rounded), target).run(feeds)

    def by_row(parameter):
        return parameter[:, None] if parameter.ndim == 1 else parameter

    x = feeds["x"].astype(np.int32) - by_row(feeds["zero"])
    w = w.astype(np.int32) - w_zero
    assert_close(got[sums], x @ w)
    real = (x * by_row(x_scale)) @ (w * w_scale)
    assert_close(got[rounded], (np.rint(real / 0.5) + 3).clip(-128, 127).astype(np.int8))


def test_a_zero_point_cannot_vary_along_the_sum(rng):
    b = Builder(rng)
    y = b("MatMulInteger", "x", b.bytes((4, 3), "int8"), np.uint8(0), b.bytes((4, 3), "int8"))
    with pytest.raises(tw.Error, match="one value for each column"):
        tw.compile(b.model({"x": b.bytes((2, 4), "uint8")}, y))
