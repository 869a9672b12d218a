"""Sizes that depend on data."""

import numpy as np
import pytest
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, onnx_model, random_array
from tilewright import ops


@pytest.mark.parametrize(
    ("dtype", "bounds"),
    [
        ("int64", [(0, 5, 1), (7, -30, -4), (3, 3, 1), (5, 0, 2), (2**62, 2**62 + 3, 2), (-(2**63), 2**63 - 1, 2**62)]),
        ("float32", [(0.5, 2.6, 0.25), (1, -1, -0.5), (1, 0, 1)]),
    ],
)
def test_arange_takes_its_bounds_at_run_time(target, dtype, bounds):
    inputs = [tw.placeholder((), dtype) for _ in range(3)]
    kernel = tw.build(inputs, ops.arange(*inputs), target)
    for triple in bounds:
        want = np.array(range(*triple) if dtype == "int64" else np.arange(*triple), dtype)
        assert_close(kernel(*(np.array(bound, dtype) for bound in triple)), want)
    for triple, message in [((0, 5, 0), "the step is 0"), ((0, 1e15, 1), "cannot allocate")]:
        with pytest.raises(tw.Error, match=message):
            kernel(*(np.array(bound, dtype) for bound in triple))


@pytest.mark.parametrize(("size", "share"), [(1, 0), (32, 1), (1025, 0.5), (70_001, 0.01), (33_000, 1)])
def test_argwhere_at_every_level_of_its_tree(target, rng, size, share):
    x, data = tw.placeholder((tw.dim("n"),), "bool"), rng.random(size) < share
    assert_close(tw.build([x], ops.argwhere(x), target)(data), np.argwhere(data))


def test_argwhere_gives_a_coordinate_for_each_axis(target, rng):
    x = tw.placeholder((tw.dim("n"), 5, tw.dim("m")))
    kernel = tw.build([x], ops.argwhere(x), target)
    for shape in ((0, 5, 3), (1, 5, 1), (7, 5, 19)):
        data = rng.choice(np.float32([0, 0, -0.0, np.nan, 0.25]), shape)
        assert_close(kernel(data), np.argwhere(data))


def test_a_graph_carries_on_after_each_count(target, rng):
    """Two counts in a row, with a tensor from before both that is still needed after them."""
    x, w = tw.placeholder((tw.dim("n"), 5)), random_array(rng, (3, 5))
    early = ops.dense(x, tw.constant(w))
    chosen = ops.take(early, ops.squeeze(ops.argwhere(ops.greater(ops.sum(x, 1), 0)), 1))
    again = ops.argwhere(ops.less(chosen, 0))
    kernel = tw.build([x], [ops.add(ops.sum(chosen, 0), early), ops.shape_of(again), again], target)
    for rows in (7, 0, 40_000, 1):
        data = random_array(rng, (rows, 5)).round(1) + np.float32(0.01)
        product = data @ w.T
        kept = product[data.sum(1) > 0]
        total, shape, places = kernel(data)
        assert_close(total, (kept.sum(0, dtype=float) + product).astype("f"), 2e-3)
        assert_close(shape, np.array(places.shape))
        assert_close(places, np.argwhere(kept < 0))


def test_a_counted_size_is_checked_once_it_is_known(target):
    count, y = tw.placeholder((), "int64", "count"), tw.placeholder((3,))
    ones = tw.compute([tw.size_from(count, "no negative counts")], lambda i: 1.0)
    kernel, data = tw.build([count, y], ops.add(ones, y), target), np.zeros(3, "f")
    for bad, message in [
        (2, "do not broadcast .* = 2 from the data"),
        (-1, "no negative counts"),
        (2**63 - 1, "too large"),
    ]:
        with pytest.raises(tw.Error, match=message):
            kernel(np.array(bad), data)
    assert_close(kernel(np.array(3), data), data + 1)


def test_counts_survive_the_cache():
    model = onnx_model([make_node("NonZero", ["x"], ["y"])], {"x": ("n", 2)})
    for _ in range(2):
        assert tw.compile(model).run({"x": np.float32([[0, 1], [2, 0]])})["y"].tolist() == [[0, 1], [1, 0]]
