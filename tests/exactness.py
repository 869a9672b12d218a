"""Checks that no target may compute less exactly than the model's own arithmetic, for the core and the plugins."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tilewright as tw
from support import random_array
from tilewright import ops

MARKS = [np.nan, np.inf, -np.inf, 1e8, -9999, 300, float(np.finfo("float32").min)]
"""What images put in a missing cell, and a value that only just stands out."""


def convolved(x, w, padding=1):
    """NCHW by OIHW, in float64."""
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *[(padding, padding)] * 2])
    with np.errstate(invalid="ignore"):
        return np.einsum("nchwij,ocij->nohw", sliding_window_view(padded, w.shape[2:], (2, 3)), w.astype(float))


def assert_as_exact_as_direct_sums(got, x, w, padding=1):
    """Each output may be off by a few roundings of the terms in its own window, whatever lies outside that."""
    want, terms = convolved(x, w, padding), convolved(np.abs(x), np.abs(w), padding)
    is_finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~is_finite], want[~is_finite])
    np.testing.assert_array_less(np.abs(got[is_finite] - want[is_finite]), 5e-6 * terms[is_finite] + 1e-30)


def check_marked_cells(rng, convolve, shape, w, padding=1):
    """Mark two corners and a few cells anywhere, in one channel or in all."""
    for number, mark in enumerate(MARKS):
        x = random_array(rng, shape)
        for image, channel, row, column in [(0, 0, 0, 0), (-1, -1, -1, -1), *rng.integers(shape, size=(3, 4))]:
            x[image, slice(None) if number % 2 else channel, row, column] = mark
        assert_as_exact_as_direct_sums(convolve(x), x, w, padding)


def check_products_that_cancel(rng, dtype, target, **options):
    """A multiply-add would leave the rounding error of one product, in each way that two nodes can meet."""
    x, y = (tw.placeholder((3, 37), dtype, name) for name in "xy")
    product, opposite = ops.multiply(x, 0.3), ops.multiply(y, -0.3)
    sums = [
        ops.add(product, opposite),
        ops.subtract(ops.multiply(x, 0.7), ops.multiply(y, 0.7)),
        ops.add(ops.negative(ops.power(x, 2)), ops.multiply(y, y)),
        ops.add(ops.leaky_relu(ops.negative(x), 0.1), ops.multiply(y, 0.1)),
        ops.add(ops.transpose(ops.multiply(x, 0.9)), ops.transpose(ops.multiply(y, -0.9))),
        ops.sum(ops.multiply(ops.concat([ops.expand_dims(z, 2) for z in (x, ops.negative(y))], 2), 1.1), 2),
    ]
    data = rng.uniform(1, 100, x.shape).astype(dtype)
    for number, got in enumerate(tw.build([x, y], sums, target, **options)(data, data.copy())):
        assert not got.any(), number
