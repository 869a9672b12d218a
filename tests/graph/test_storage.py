"""Tensors kept as halves, and in blocks."""

import numpy as np
import pytest

import tilewright as tw
from support import assert_close, assert_matches_reference, distance, random_array
from tilewright import ops


def in_halves(inputs, y, arrays, target):
    return tw.build(inputs, y, target, precision="float16")(*arrays), tw.build(inputs, y, "reference")(*arrays)


def test_operands_are_rounded(cpu, rng):
    x, w = tw.placeholder((9, 32)), tw.constant(random_array(rng, (32, 32)))
    assert (
        1e-5
        < distance(*in_halves([x], ops.dense(ops.relu(ops.dense(x, w)), w), [random_array(rng, x.shape)], cpu))
        < 2e-3
    )


def test_a_mask_may_hide_a_whole_row(cpu, rng):
    x, shown, w = tw.placeholder((2, 6, 8)), tw.placeholder((2, 1, 6)), tw.constant(random_array(rng, (8, 8)) / 3)
    y, mask = x, ops.multiply(ops.subtract(1, shown), -1e9)
    for _ in range(2):
        q = ops.dense(y, w)
        y = ops.batch_matmul(ops.softmax(ops.add(ops.batch_matmul(q, y), mask)), y, transpose_b=False)
    arrays = [random_array(rng, x.shape), np.array([[[0] * 6], [[0, 0, 1, 1, 1, 1]]], "float32")]
    assert distance(*in_halves([x, shown], y, arrays, cpu)) < 1e-2


@pytest.mark.parametrize(("huge", "scale"), [(lambda s: ops.multiply(s, s), 400), (ops.exp, 15)])
def test_what_an_epilogue_makes_huge_does_not_overflow(cpu, huge, scale):
    x = tw.placeholder((5, 16))
    y = ops.sqrt(ops.mean(huge(ops.dense(x, tw.constant(np.eye(16, dtype="float32")))), 1))
    assert distance(*in_halves([x], y, [np.full(x.shape, scale, "float32")], cpu)) < 1e-5


@pytest.mark.parametrize("window", [1, 3])
def test_what_a_convolution_computes_its_input_from_stays_whole(cpu, rng, window):
    x = tw.placeholder((1, 16, 28, 28))
    first, second = (tw.constant(random_array(rng, (16, 16, size, size)) / 4) for size in (1, window))
    huge = ops.exp(ops.multiply(ops.conv(x, first), 4))
    y = ops.conv(ops.divide(huge, ops.sum(huge, 1, keepdims=True)), second)
    assert distance(*in_halves([x], y, [random_array(rng, x.shape)], cpu)) < 1e-2


def test_what_goes_into_a_group_norm_stays_whole(cpu, rng):
    x, w = tw.placeholder((1, 16, 9, 9)), tw.constant(random_array(rng, (16, 16, 1, 1)))
    y = ops.group_norm(ops.multiply(ops.conv(x, w), 1e5), 4)
    assert distance(*in_halves([x], y, [random_array(rng, x.shape)], cpu)) < 1e-2


@pytest.mark.parametrize("values", [[1e30, 1 / 3], [1e-8, 3e-9], [2049, 4097]])
def test_constants_that_halves_cannot_hold_stay_whole(cpu, values):
    x, table = tw.placeholder((64, 64)), tw.constant(np.resize(np.array(values, "float32"), (64, 64)))
    got, want = in_halves([x], [ops.add(x, table), ops.dense(x, table)], [np.eye(64, dtype="float32")], cpu)
    for pair in zip(got, want, strict=True):
        assert_close(*pair, 0)


def test_blocks_of_different_axes_are_different_copies(cpu, rng):
    x = tw.placeholder((1, 4, 4, 4))
    moved = ops.layout_transform(ops.transpose(x, [0, 3, 1, 2]), "NCHW", "NHWC2c")
    results = ops.relu(ops.layout_transform(x, "NCHW", "NCHW2c")), ops.relu(moved)
    assert_matches_reference([x], results, [random_array(rng, x.shape)], cpu)
