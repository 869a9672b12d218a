"""Measures the most arithmetic and memory traffic that a target can do, with kernels of our own."""

import itertools
from typing import NamedTuple

import numpy as np

from tilewright.backends.gpu.target import GPUTarget
from tilewright.compiler.kernels import compile_schedule
from tilewright.compiler.models import opened
from tilewright.ir import reduction
from tilewright.ir.compute import compute
from tilewright.ir.dtype import DType
from tilewright.ir.index import as_index
from tilewright.ir.tensor import Tensor, placeholder
from tilewright.runtime.options import Options
from tilewright.schedule import Schedule
from tilewright.target import Target, host
from tilewright.tools.inspection.timing import turns

_STREAMED_BYTES = 512 << 20
"""More than the caches hold."""
_STREAMS = 8
_SECONDS = 0.15


class Peaks(NamedTuple):
    gflop_s: float
    """Of float32 multiply-adds, in registers."""
    gb_s: float
    """Of reads from main memory."""


class PeakMeter:
    def __init__(self, options: Options, target: Target) -> None:
        """A stand-in is slow and its times mean nothing, so it gets only a token amount of work."""
        is_gpu = isinstance(target, GPUTarget)
        if isinstance(target, GPUTarget):
            tasks, lanes, rows, vectors, repeats = 32 * target.compute_units, min(target.max_threads, 128), 2, 16, 32
        else:
            tasks, lanes, rows, repeats = 8 * target.threads, target.lanes(DType.FLOAT32), 6, 512
            vectors = target.vector_registers // 8
        # A short run is less often interrupted, so a CPU reads its bytes a part at a time. A GPU needs them all.
        depth, parts = 64, 1 if is_gpu else 8
        # An odd number of steps keeps the streams out of each other's sets in the cache.
        steps = min(_STREAMED_BYTES, host.memory_bytes() // 16) // (4 * parts * tasks * _STREAMS * lanes) | 1
        if options.is_stand_in:
            tasks, repeats, depth, steps = 1, 1, 8, 8

        x, w = placeholder((tasks, vectors, lanes), name="x"), placeholder((depth, rows), name="w")
        _, k = over = reduction.reduce_axis(repeats, "again"), reduction.reduce_axis(depth, "k")
        shape = tasks, rows, vectors, lanes
        sums = compute(shape, lambda t, row, vector, n: reduction.sum(w[k, row] * x[t, vector, n], over=over))
        flops = 2 * tasks * rows * vectors * lanes * repeats * depth
        self._arithmetic = _Probe([x, w], _schedule(sums, target, kept=x), options, flops)

        data, step = placeholder((tasks, _STREAMS, steps, lanes), name="data"), reduction.reduce_axis(steps, "step")
        sums = compute((tasks, _STREAMS, lanes), lambda t, row, n: reduction.sum(data[t, row, step, n], over=step))
        self._memory = _Probe([data], _schedule(sums, target), options, 4 * tasks * _STREAMS * steps * lanes, parts)

    def measure(self) -> Peaks:
        """The best that this call or an earlier one has seen."""
        return Peaks(self._arithmetic.measure(), self._memory.measure())


class _Probe:
    def __init__(self, inputs: list[Tensor], s: Schedule, options: Options, work: int, parts: int = 1) -> None:
        self._model = opened(compile_schedule(inputs, s, options), options)
        self._work, self._best = work, 0.0
        shapes = {x.name: [as_index(size).const for size in x.shape] for x in inputs}
        self._feeds = itertools.cycle([{x: np.ones(shapes[x], np.float32) for x in shapes} for _ in range(parts)])

    def measure(self) -> float:
        """The most work in a nanosecond so far."""
        for _ in turns(_SECONDS, least=2):
            nanoseconds = 1e9 * sum(kernel.seconds for kernel in self._model.profile(next(self._feeds)))
            self._best = max(self._best, self._work / max(nanoseconds, 1))
        return self._best


def _schedule(sums: Tensor, target: Target, kept: Tensor | None = None) -> Schedule:
    """The first axis of `sums` is the tasks, and the last the lanes. The rest stay in registers, and so does `kept`."""
    s, is_gpu = Schedule(sums), isinstance(target, GPUTarget)
    block, loops = s.output, s.loops(s.output)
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
