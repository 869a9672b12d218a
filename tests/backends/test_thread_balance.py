"""Kernels divide their work evenly among many threads, and give the same results on any number of them."""

import numpy as np
import pytest

import tilewright as tw
from block_products import assert_is_product, gguf_bytes, rounded
from support import assert_close, assert_gives, random_array
from task_counts import Nest, nests_of
from thread_balance import Case, bound, count
from tilewright import ops
from tilewright.backends.cpu.processors import describe
from tilewright.lower import lower
from tilewright.runtime.options import Options


def convolution(rng, channels, filters, side, window, stride=1):
    x = tw.placeholder((1, side, side, channels))
    w = tw.constant(random_array(rng, (filters, channels, window, window)))
    layouts = {"layout": "NHWC", "weight_layout": "OIHW", "out_layout": "NHWC"}
    return [x], ops.conv(x, w, stride=stride, padding=window // 2, **layouts)


def dense(rng, rows, depth, columns):
    x = tw.placeholder((rows, depth))
    return [x], ops.dense(x, tw.constant(random_array(rng, (columns, depth))))


def attention(rng, heads, length, width):
    q, v = (tw.placeholder((1, heads, length, width), name=name) for name in "qv")
    k = tw.placeholder((1, heads, width, length), name="k")
    return [q, k, v], ops.attention(q, k, v, scale=0.2)


def test_a_thread_that_runs_out_takes_the_others_tasks():
    tasks = np.array([5.0, 1, 1, 1, 1, 1])
    assert [Nest(tasks, is_parallel=True).span(threads) for threads in (1, 2, 64)] == [10, 5, 5]
    assert Nest(np.ones(65), is_parallel=True).span(64) == 2
    assert Nest(tasks, is_parallel=False).span(64) == 10


def test_a_tail_counts_as_the_rows_that_it_has():
    x = tw.placeholder((tw.dim("rows"), 1000))
    s = tw.Schedule(ops.negative(x))
    s.parallel(s.split(s.loops(s.output)[0], [None, 8])[0])
    (kernel,) = lower(s.tree, describe(Options("cpu", 2)))
    (nest,) = nests_of(kernel, lambda size: 19, 64)
    assert nest.is_parallel
    assert nest.tasks.tolist() == [8000, 8000, 3000]  # A load and a store take one cycle together.
    (little,) = nests_of(kernel, lambda size: 9, 64)
    assert not little.is_parallel


@pytest.mark.parametrize(
    ("layer", "sizes", "threads"),
    [
        (convolution, (96, 256, 14, 1), 64),
        (convolution, (64, 512, 28, 1), 8),
        (convolution, (32, 512, 14, 3, 2), 32),
        (dense, (197, 256, 768), 16),
    ],
)
def test_no_round_of_tasks_is_left_to_a_few_threads(rng, layer, sizes, threads):
    graph, case = tw.Graph(*layer(rng, *sizes)), Case("layer")
    alone, shared = (count(graph, [case], "cpu:x86-64-v4", n)[case] for n in (1, threads))
    assert bound(alone, shared) > 0.85 * threads


@pytest.mark.parametrize("threads", [7, pytest.param(64, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("layer", "sizes", "template"),
    [
        (convolution, (19, 83, 13, 1), "direct"),
        (convolution, (21, 75, 17, 3), "winograd"),
        (dense, (101, 300, 211), "pack"),
        (attention, (3, 67, 24), "fused"),
    ],
)
def test_results_are_right_on_many_threads(rng, layer, sizes, template, threads):
    inputs, result = layer(rng, *sizes)
    arrays = [random_array(rng, x.shape) for x in inputs]
    want = tw.build(inputs, result, "reference")(*arrays)
    assert_gives(tw.build(inputs, result, threads=threads, template=template), arrays, want)


@pytest.mark.long
@pytest.mark.parametrize("threads", [7, 64])
def test_products_in_blocks_are_right_on_many_threads(rng, threads):
    shape = [75, 224]
    weights = [ops.dequantise_gguf(tw.constant(gguf_bytes(rng, "q4_1", shape)), "q4_1", shape) for _ in range(2)]
    values = [tw.build([], w, "reference")().astype(float) for w in weights]
    x = tw.placeholder((tw.dim("rows"), 224))
    first, second = (ops.dense(ops.round_to_int8(x), w) for w in weights)
    plain, gated = (tw.build([x], y, threads=threads) for y in (first, ops.multiply(ops.relu(first), second)))
    for rows in (1, 3, 19, 131):
        data = random_array(rng, (rows, 224))
        assert_is_product(plain(data), data, values[0])
        want = np.maximum(rounded(data) @ values[0].T, 0) * (rounded(data) @ values[1].T)
        assert_close(gated(data), want.astype("float32"))
