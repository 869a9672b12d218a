"""Measures the most arithmetic and memory traffic that a target can do, with kernels of our own."""

import itertools
from typing import NamedTuple

import numpy as np

from tilewright.backends.gpu.target import GPUTarget
from tilewright.compiler.cached import opened
from tilewright.compiler.kernels import compile_schedule
from tilewright.ir import reduction
from tilewright.ir.compute import compute
from tilewright.ir.dtype import DType
from tilewright.ir.index import as_index
from tilewright.ir.tensor import Tensor, placeholder
from tilewright.runtime.options import Options
from tilewright.schedule import Schedule
from tilewright.target import Target, host
from tilewright.tools.inspection.timing import iterations

_STREAMED_BYTES = 512 << 20
"""How much memory the probe reads, which is more than the caches hold."""
_STREAMS = 8
_SECONDS = 0.15


class Peaks(NamedTuple):
    gflop_s: float
    """The rate of float32 multiply-adds on values in registers."""
    gb_s: float
    """The rate of reads from main memory."""


class PeakMeter:
    def __init__(self, options: Options, target: Target) -> None:
        """Build the two probes.

        An emulator is slow and its times mean nothing, so it gets only a token amount of work.
        """
        is_gpu = isinstance(target, GPUTarget)
        if isinstance(target, GPUTarget):
            tasks = 32 * target.compute_units
            lanes = min(target.max_threads, 128)
            rows = 2
            vectors = 16
            repeats = 32
        else:
            tasks = 8 * target.threads
            lanes = target.lanes(DType.FLOAT32)
            rows = 6
            repeats = 512
            vectors = target.vector_registers // 8
        # A short run is less often interrupted, so a CPU reads its bytes a part at a time. A GPU needs them all.
        depth = 64
        parts = 1 if is_gpu else 8
        # An odd number of steps keeps the streams out of each other's sets in the cache.
        steps = min(_STREAMED_BYTES, host.memory_bytes() // 16) // (4 * parts * tasks * _STREAMS * lanes) | 1
        if options.is_stand_in:
            tasks = 1
            repeats = 1
            depth = 8
            steps = 8

        x = placeholder((tasks, vectors, lanes), name="x")
        w = placeholder((depth, rows), name="w")
        again = reduction.reduce_axis(repeats, "again")
        k = reduction.reduce_axis(depth, "k")
        over = again, k
        shape = tasks, rows, vectors, lanes
        sums = compute(shape, lambda t, row, vector, n: reduction.sum(w[k, row] * x[t, vector, n], over=over))
        flops = 2 * tasks * rows * vectors * lanes * repeats * depth
        self._arithmetic = _Probe([x, w], _schedule(sums, target, kept=x), options, flops)

        data = placeholder((tasks, _STREAMS, steps, lanes), name="data")
        step = reduction.reduce_axis(steps, "step")
        sums = compute((tasks, _STREAMS, lanes), lambda t, row, n: reduction.sum(data[t, row, step, n], over=step))
        self._memory = _Probe([data], _schedule(sums, target), options, 4 * tasks * _STREAMS * steps * lanes, parts)

    def measure(self) -> Peaks:
        """Run the probes, and return the best rates that this call or an earlier one has seen."""
        return Peaks(self._arithmetic.measure(), self._memory.measure())


class _Probe:
    def __init__(self, inputs: list[Tensor], s: Schedule, options: Options, work: int, parts: int = 1) -> None:
        self._model = opened(compile_schedule(inputs, s, options), options)
        self._work = work
        self._best = 0.0
        shapes = {x.name: [as_index(size).const for size in x.shape] for x in inputs}
        self._feeds = itertools.cycle([{x: np.ones(shapes[x], np.float32) for x in shapes} for _ in range(parts)])

    def measure(self) -> float:
        """Run for a while, and return the most work per nanosecond that any run so far has done."""
        for _ in iterations(_SECONDS, least=2):
            nanoseconds = 1e9 * sum(kernel.seconds for kernel in self._model.profile(next(self._feeds)))
            self._best = max(self._best, self._work / max(nanoseconds, 1))
        return self._best


def _schedule(sums: Tensor, target: Target, kept: Tensor | None = None) -> Schedule:
    """The first axis of `sums` is the tasks, and the last the lanes. The rest stay in registers, and so does `kept`."""
    s = Schedule(sums)
    is_gpu = isinstance(target, GPUTarget)
    block = s.output
    loops = s.loops(s.output)
    (task, *tile, lane), depth = loops[: sums.ndim], loops[sums.ndim :]
    if is_gpu:
        s.reorder(lane, *depth, *tile)
        if target.thread_axes:
            s.bind(task, "block.x")
            s.bind(lane, "thread.x")
    else:
        s.reorder(*depth, *tile, lane)
        s.parallel(task)
        s.vectorize(lane)
    for loop in tile:
        s.unroll(loop)
    s.cache_write(block, "local", at=lane if is_gpu else task)
    if kept is not None:
        *_, vector, lane = s.loops(s.cache_read(block, kept, "local", at=lane if is_gpu else task))
        s.unroll(vector)
        (s.unroll if is_gpu else s.vectorize)(lane)
    return s
