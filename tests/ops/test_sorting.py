import numpy as np
import pytest

import tilewright as tw
from support import assert_close, assert_gives, compiled, random_array


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_nan_sorts_last_and_the_zeros_tie(target, rng, dtype):
    x = tw.placeholder((3, 21), dtype)
    data = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.5, -1.5, -2], x.shape)
    rising = np.argsort(data, kind="stable")
    falling = np.lexsort([np.where(np.isnan(data), 0, -data), ~np.isnan(data)])
    kernel = tw.build([x], [tw.ops.argsort(x), tw.ops.argsort(x, descending=True)], target)
    assert_gives(kernel, [data.astype(x.dtype.numpy)], (rising, falling))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "int64"])
def test_integers_sort_over_their_whole_range(target, rng, dtype):
    x = tw.placeholder((13, 2), dtype)
    data = rng.choice(np.array([x.dtype.lowest, x.dtype.highest, 0, 1], dtype), x.shape)
    assert_gives(tw.build([x], tw.ops.sort(x, 0), target), [data], np.sort(data, 0))


def test_one_build_sorts_and_scans_every_size(target, rng):
    x = tw.placeholder((tw.dim("rows"), tw.dim("n")))
    kernel = tw.build([x], [tw.ops.sort(x), tw.ops.cumsum(x, 0)], target, threads=2)
    for shape in ((0, 3), (3, 0), (1, 1), (2, 2), (3, 33)):
        data = random_array(rng, shape)
        assert_gives(kernel, [data], (np.sort(data), data.cumsum(0)))


def test_top_k_of_a_vocabulary_sorts_once(rng):
    x, data = tw.placeholder((2, 50_257)), random_array(rng, (2, 50_257))
    assert len(compiled([x], tw.ops.top_k(x, 50)).plan.phases[0].steps) == 2
    want = np.argsort(-data, kind="stable")[:, :50]
    assert_gives(tw.build([x], tw.ops.top_k(x, 50)), [data], (np.take_along_axis(data, want, 1), want))


def test_a_long_sort_is_not_quadratic(rng):
    x, data = tw.placeholder((400_001,), "int32"), rng.integers(-999, 999, 400_001, "int32")
    assert_close(tw.build([x], tw.ops.argsort(x))(data), np.argsort(data, kind="stable"))


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint64", pytest.param("int64", marks=pytest.mark.long)])
def test_one_build_takes_few_by_a_heap_and_many_by_radix(rng, dtype):
    x = tw.placeholder((2, tw.dim("n")), dtype)
    kernel = tw.build([x], tw.ops.argsort(x, descending=True, count=70))
    ends = [-np.inf, np.inf, -0.0] if x.dtype.is_float else [x.dtype.lowest, x.dtype.highest]
    values = np.concatenate([np.array([*ends, 0], dtype), rng.integers(-(2**40), 2**40, 50).astype(dtype)])
    for n in (70, 301, 3001):
        data = rng.choice(values, (2, n))
        want = [sorted(range(n), key=row.__getitem__, reverse=True)[:70] for row in data.tolist()]
        np.testing.assert_array_equal(kernel(data), want)


def test_unique_joins_nans_and_takes_an_empty_input(target):
    x = tw.placeholder((tw.dim("n"),))
    kernel = tw.build([x], list(tw.ops.unique(x)), target)
    for data in (np.float32([np.nan, 2, 0, np.nan, -0.0, 2]), np.float32([])):
        for got, want in zip(kernel(data), np.unique(data, True, True, True), strict=True):
            assert_close(got, want)


def test_a_sum_of_halves_runs_in_float32(target):
    x = tw.placeholder((3000,), "float16")
    assert_gives(
        tw.build([x], tw.ops.cumsum(x), target), [np.ones(3000, "float16")], np.arange(1, 3001).astype("float16")
    )


def test_scatters_keep_a_nan_and_take_no_updates(target):
    x, at = tw.placeholder((3,)), tw.placeholder((tw.dim("n"),), "int64")
    updates = tw.placeholder(at.shape)
    kernel = tw.build([x, at, updates], tw.ops.scatter_along_axis(x, at, updates, reduction="max"), target)
    data = np.float32([np.nan, 1, 2])
    assert_gives(kernel, [data, np.array([0, 1, 1]), np.float32([5, np.nan, 7])], np.float32([np.nan, np.nan, 2]))
    assert_gives(kernel, [data, np.zeros(0, "int64"), np.float32([])], data)


@pytest.mark.parametrize("width", [19, 7], ids=["whole rows", "parts of rows"])
def test_a_scatter_whose_indices_are_broadcast_along_rows(rng, width):
    count = tw.dim("n")
    x, rows, new = tw.placeholder((5, 19)), tw.placeholder((count, 1), "int64"), tw.placeholder((count, width))
    result = tw.ops.scatter_along_axis(x, tw.ops.broadcast_to(rows, new.shape), new, reduction="add")
    arrays = [random_array(rng, x.shape), np.array([[4], [0], [-1], [2]]), random_array(rng, (4, width))]
    want = arrays[0].copy()
    np.add.at(want[:, :width], arrays[1][:, 0], arrays[2])
    assert_gives(tw.build([x, rows, new], result), arrays, want)


def test_suppression_takes_no_boxes(target):
    boxes, scores = tw.placeholder((1, tw.dim("n"), 4)), tw.placeholder((1, 2, tw.dim("n")))
    kernel = tw.build([boxes, scores], tw.ops.non_max_suppression(boxes, scores, 3, 0.5), target)
    assert kernel(np.zeros((1, 0, 4), "float32"), np.zeros((1, 2, 0), "float32")).shape == (0, 3)


def test_log_cumsum_exp_neither_overflows_nor_loses_infinities(target, rng):
    x, data = tw.placeholder((5, 19)), random_array(rng, (5, 19)) * np.float32([[1], [900], [1], [1], [1]])
    data[2, :3], data[3, 4:6], data[4, 7] = -np.inf, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        assert_gives(tw.build([x], tw.ops.log_cumsum_exp(x, 1), target), [data], np.logaddexp.accumulate(data, 1))


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64", "float32"])
def test_a_scattered_mean_does_not_overflow_and_rounds_integers_down(target, rng, dtype):
    x, updates = tw.placeholder((9,), dtype), tw.placeholder((14,), dtype)
    low, high = (-1e38, 3e38) if x.dtype.is_float else (x.dtype.lowest, x.dtype.highest)
    old, new = (rng.choice(np.array([low, low + 1, high, high - 2, 5], dtype), size) for size in (9, 14))
    at = rng.integers(0, 8, 14)
    groups = [[old[n].item(), *new[at == n].tolist()] for n in range(9)]
    want = np.array(
        [sum(group) / len(group) if x.dtype.is_float else sum(group) // len(group) for group in groups], dtype
    )
    kernel = tw.build([x, updates], tw.ops.scatter_along_axis(x, tw.constant(at), updates, reduction="mean"), target)
    assert_gives(kernel, [old, new], want)
