"""A kernel with open sizes decides at each run whether its work is worth several threads."""

import ctypes

import numpy as np

import tilewright as tw
from support import assert_close, random_array
from tilewright.backends.cpu.parallelism import PARALLEL_POINTS
from tilewright.runtime.pool import POOL

POINTER, NUMBER = ctypes.c_void_p, ctypes.c_int64
TASK = ctypes.CFUNCTYPE(None, POINTER, NUMBER, NUMBER, NUMBER)


def test_little_work_stays_on_one_thread(monkeypatch, rng):
    x = tw.placeholder((tw.dim("rows"), 37))
    kernel = tw.build([x], tw.ops.flip(x, 0), threads=2)
    kernel(np.zeros((1, 37), "float32"))  # This starts the pool.
    asked = []

    @ctypes.CFUNCTYPE(None, POINTER, TASK, POINTER, NUMBER, NUMBER)
    def parallel(pool, task, closure, count, threads):
        asked.append(threads)
        task(closure, 0, count, 0)

    monkeypatch.setattr(POOL, "parallel", ctypes.cast(parallel, POINTER).value)
    for rows in (9, PARALLEL_POINTS // 37 + 1):
        data = random_array(rng, (rows, 37))
        assert_close(kernel(data), data[::-1], 0)
    assert asked == [1, 2]
