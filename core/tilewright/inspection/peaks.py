"""Measures the most arithmetic and memory traffic that a target can do, with kernels of our own."""

import time
from typing import NamedTuple

import numpy as np

from tilewright.compiler.kernels import compile_schedule
from tilewright.compiler.models import opened
from tilewright.ir import reduction
from tilewright.ir.compute import compute
from tilewright.ir.dtype import DType
from tilewright.ir.tensor import Tensor, placeholder
from tilewright.runtime.options import Options
from tilewright.schedule import Schedule
from tilewright.target import GPUTarget, Target, host

_STREAMED_BYTES = 512 << 20
"""More than the caches hold."""
_SECONDS = 0.25


class Peaks(NamedTuple):
    gflop_s: float
    """Of float32 multiply-adds, in registers."""
    gb_s: float
    """Of reads from main memory."""


def measure_peaks(options: Options, target: Target, is_stand_in: bool) -> Peaks:
    """A stand-in is slow and its times mean nothing, so it gets only a token amount of work."""
    if isinstance(target, GPUTarget):
        tasks, lanes, rows, vectors = 32 * target.compute_units, min(target.max_threads, 128), 2, 16
    else:
        tasks, lanes, rows = 8 * target.threads, target.lanes(DType.FLOAT32), 6
        vectors = target.vector_registers // 8
    tasks, repeats, depth = (1, 1, 8) if is_stand_in else (tasks, 32 if isinstance(target, GPUTarget) else 512, 64)

    x, w = placeholder((tasks, vectors, lanes), name="x"), placeholder((depth, rows), name="w")
    _, k = over = reduction.reduce_axis(repeats, "again"), reduction.reduce_axis(depth, "k")
    sums = compute((tasks, rows, vectors, lanes), lambda t, r, v, n: reduction.sum(w[k, r] * x[t, v, n], over=over))
    flops = 2 * tasks * rows * vectors * lanes * repeats * depth
    gflop_s = flops / _best_seconds([x, w], sums, options, target, kept=x) / 1e9

    streams = 8
    step_bytes = 4 * tasks * streams * lanes
    steps = 8 if is_stand_in else max(min(_STREAMED_BYTES, host.memory_bytes() // 16) // step_bytes, 1) | 1
    x, k = placeholder((tasks, streams, steps, lanes), name="x"), reduction.reduce_axis(steps, "k")
    sums = compute((tasks, streams, lanes), lambda t, stream, n: reduction.sum(x[t, stream, k, n], over=k))
    return Peaks(gflop_s, steps * step_bytes / _best_seconds([x], sums, options, target) / 1e9)


def _best_seconds(
    inputs: list[Tensor], sums: Tensor, options: Options, target: Target, kept: Tensor | None = None
) -> float:
    """The first axis of `sums` is the tasks, and the last the lanes. The rest stay in registers, and so does `kept`."""
    s = Schedule(sums)
    block, loops = s.output, s.loops(s.output)
    (task, *tile, lane), depth = loops[: sums.ndim], loops[sums.ndim :]
    if is_gpu := isinstance(target, GPUTarget):
        s.reorder(lane, *depth, *tile)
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

    model = opened(compile_schedule(inputs, s, options), options)
    feeds = {x.name: np.ones(x.shape, np.float32) for x in inputs}  # type: ignore[type-var]
    times, end = list[float](), time.perf_counter() + _SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        times.append(sum(kernel.seconds for kernel in model.profile(feeds)))
    return max(min(times), 1e-9)
