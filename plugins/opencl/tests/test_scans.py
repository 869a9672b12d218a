"""Scans under Oclgrind, which fails a run in which threads race or a barrier is missing."""

import numpy as np
import pytest

import tilewright as tw
from scan_models import attention, recurrent
from support import assert_close, random_array


@pytest.mark.long
def test_a_block_of_threads_carries_a_tile_and_fetches_the_next_step_ahead(rng):
    inputs, result, in_numpy = recurrent()
    s = tw.Schedule(result)
    s.compute_inline("ones")
    (tile,) = s.tile_nests("rnn.carried.0.start", "result", [4, None])
    s.bind(tile, "block.x")
    step = s.loops("new")[1]
    s.cache_read("gate", "w", "shared", at=tile)
    s.double_buffer(s.cache_read("new", "x", "shared", at=step))
    for block in s.blocks:
        own = [loop for loop in s.loops(block) if loop not in (tile, step) and not loop.is_reduction]
        s.bind(s.split(s.fuse(*own), [None, 8])[1], "thread.x")
    arrays = [random_array(rng, x.shape) for x in inputs]
    assert_close(tw.build(inputs, s, "opencl", device="oclgrind")(*arrays), in_numpy(*arrays))


def test_the_rule_carries_tiles_in_shared_memory(rng):
    inputs, result, in_numpy = attention()
    arrays = [random_array(rng, x.shape) for x in inputs]
    assert_close(tw.build(inputs, result, "opencl", device="oclgrind")(*arrays), in_numpy(*arrays))


@pytest.mark.parametrize("shape", [(tw.dim("batch"), tw.dim("n"), tw.dim("n")), (5, 5)])
def test_the_rule_carries_open_or_inseparable_tensors_in_global_memory(shape, rng):
    x = tw.placeholder(shape)
    matrices = random_array(rng, (3, 5, 5)[-len(shape) :])
    kernel = tw.build([x], tw.ops.determinant(x), "opencl", device="oclgrind")
    assert_close(kernel(matrices), np.linalg.det(matrices))
