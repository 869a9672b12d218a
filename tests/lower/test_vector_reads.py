"""Reads whose lanes do not simply lie side by side: choices, clamps, strides and transposes."""

import numpy as np
import pytest

import tilewright as tw
from support import random_array
from tilewright import ops


@pytest.mark.parametrize("axis", [0, 1])
def test_a_concatenation_of_many_ragged_inputs(rng, axis):
    lengths = [16, 3, 1, 29, tw.dim("n"), 2, 32, 5, 1, 1, 7]
    inputs = [tw.placeholder((length, 3)[:: 1 - 2 * axis]) for length in lengths]
    kernel = tw.build(inputs, ops.concat([ops.negative(inputs[0]), *inputs[1:]], axis))
    for n in (0, 15, 37):
        first, *others = (random_array(rng, [s if isinstance(s, int) else n for s in x.shape]) for x in inputs)
        np.testing.assert_array_equal(kernel(first, *others), np.concatenate([-first, *others], axis))


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_a_pad_reads_straight_only_between_its_edges(rng, mode):
    x = tw.placeholder((2, tw.dim("n")))
    kernel = tw.build([x], ops.pad(x, [(0, 0), (5, 18)], mode=mode))
    for n in (19, 27, 43, 70):
        data = random_array(rng, (2, n))
        np.testing.assert_array_equal(kernel(data), np.pad(data, [(0, 0), (5, 18)], mode))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_transpose_has_whole_squares_and_tails(rng, dtype):
    x = tw.placeholder((37, tw.dim("n"), 7), dtype)
    bias = tw.placeholder((37,), dtype)
    kernel = tw.build([x, bias], ops.add(ops.transpose(x, [1, 2, 0]), bias))
    for n in (1, 5, 16):
        data, added = (rng.integers(-999, 999, shape).astype(dtype) for shape in ((37, n, 7), 37))
        np.testing.assert_array_equal(kernel(data, added), data.transpose(1, 2, 0) + added)


@pytest.mark.parametrize(("step", "dtype"), [(2, "float32"), (3, "uint8"), (4, "float32")])
def test_a_strided_read(rng, step, dtype):
    x = tw.placeholder((149 * step - step + 1,), dtype)
    data = rng.integers(0, 256, x.shape).astype(dtype)
    np.testing.assert_array_equal(tw.build([x], tw.compute([149], lambda i: x[i * step]))(data), data[::step])


def test_a_tile_of_rows_that_no_vector_divides(rng):
    x = tw.placeholder((tw.dim("n"), 21))
    data = random_array(rng, (3, 21))
    np.testing.assert_array_equal(tw.build([x], ops.tile(x, [2, 3]))(data), np.tile(data, [2, 3]))
