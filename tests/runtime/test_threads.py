"""A kernel with open sizes decides at each run whether its work is worth several threads."""

import ctypes

import numpy as np
import pytest

import tilewright as tw
from support import assert_close, random_array, run_python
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


@pytest.mark.parametrize("threads", [7, 64, *(pytest.param(n, marks=pytest.mark.long) for n in (9, 10, 75))])
def test_each_task_runs_once_and_has_ended_when_the_loop_returns(threads):
    """The pool's threads form a tree, which has one level of workers for 9 threads, two for 10, and three for 75."""
    script = f"""
import ctypes, time
import numpy as np
from tilewright.backends.cpu.llvm import compile_module, emit_pool
from tilewright.backends.cpu.processors import describe
from tilewright.runtime.options import Options
from tilewright.runtime.pool import POOL

target = describe(Options("cpu", {threads}))
POOL.grow({threads}, compile_module(emit_pool(target), target.triple, optimise=False))
POINTER, NUMBER = ctypes.c_void_p, ctypes.c_int64
TASK = ctypes.CFUNCTYPE(None, POINTER, NUMBER, NUMBER, NUMBER)
parallel = ctypes.CFUNCTYPE(None, POINTER, TASK, POINTER, NUMBER, NUMBER)(POOL.parallel)

@TASK
def task(closure, begin, end, worker):
    workers.add(worker)
    deadline = time.monotonic() + 30
    while waits_for_all and len(workers) < {threads} and time.monotonic() < deadline:
        time.sleep(0.005)
    ended.extend(range(begin, end))

for count, waits_for_all in [({threads}, True), (2, False), (1001, False), (11, False), ({threads} + 3, True)] * 2:
    workers, ended = set(), []
    parallel(POOL.address, task, None, count, {threads})
    assert sorted(ended) == list(range(count))
    assert workers == set(range({threads})) if waits_for_all else max(workers) < min(count, {threads})
"""
    run_python(script)
