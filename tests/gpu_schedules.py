"""Schedules for GPUs: each feature by hand, and then all of them at random. A plugin's tests run them on its device."""

import contextlib
import json
import re

import numpy as np

import tilewright as tw
from programs import PROGRAMS, random_step
from support import pick, random_array
from tilewright.backends.gpu.templates.threads import fill_together
from tilewright.dispatch import plugins
from tilewright.ir.index import volume
from tilewright.ir.kernel import stores
from tilewright.ir.rewrite import typical
from tilewright.ir.tree import THREAD_AXES, loops_in
from tilewright.lower import lower
from tilewright.runtime.options import Options

REFUSED = (
    "bytes of|constant size|threads in a block|is a GPU|must hold all|inside a vector|reduces across threads|"
    "one launch to the next|keeps none in the arena|several threads fill|double buffered|unroll fewer|lane|subgroup"
)
"""The ways in which lowering may refuse a schedule that the primitives accepted."""


def matmul(m=37, n=29, p=21):
    a, b, k = tw.placeholder((m, p), name="a"), tw.placeholder((p, n), name="b"), tw.reduce_axis(p)
    return [a, b], tw.Schedule(tw.compute((m, n), lambda i, j: tw.sum(a[i, k] * b[k, j], over=k), name="c"))


def shared_tiles(*sizes, double=False):
    """Virtual threads, shared and local caches, and loads done together, on operands with no padding."""
    inputs, s = matmul(*sizes)
    i, j, k = s.loops("c")
    rows, columns = s.split(i, [None, 2, 4, 2]), s.split(j, [None, 2, 2, 2])
    step, k = s.split(k, [None, 8])
    s.reorder(
        *(loop for pair in list(zip(rows, columns, strict=True))[:3] for loop in pair), step, k, rows[3], columns[3]
    )
    for loops, letter in ((rows, "y"), (columns, "x")):
        for loop, axis in zip(loops, (f"block.{letter}", "vthread", f"thread.{letter}"), strict=False):
            s.bind(loop, axis)
    s.cache_write("c", "local", columns[2])
    for name in "ab":
        shared = s.cache_read(product := s.blocks[-2], name)
        s.cache_read(product, shared.tensors[0], "local", k)
        s.set_scope(shared, "shared")
        fill_together(s, s.compute_at(shared, step), {"thread.y": 4, "thread.x": 2}, 2)
        if double:
            s.double_buffer(shared)
    return inputs, s


def across_threads(*extents, axes):
    """An argmax, whose terms are shared among threads or lanes."""
    x = tw.placeholder((5, tw.dim("n")), "int8")
    s = tw.Schedule(tw.ops.argmax(x, 1))
    block = s.blocks[0]
    row, k = s.loops(block)
    s.bind(row, "block.x")
    for loop, axis in zip(s.split(k, [None, *extents])[1:], axes, strict=True):
        s.bind(loop, axis)
    return [x], s


def _gpu_step(rng, s, axes):
    block = pick(rng, *s.blocks)
    everywhere = loops_in(s.tree.body)
    own = s.loops(block) or everywhere
    loop, users = pick(rng, *own), [loop for user in s.tree.consumers(block) for loop in s.loops(user)] or everywhere

    def bind_part():
        s.bind(s.split(loop, [None, pick(rng, 2, 3, 4, 8, 11)])[1], pick(rng, *axes))

    def share():
        at = pick(rng, *users)
        s.set_scope(block, "shared")
        loops = s.compute_at(block, at, clamp=pick(rng, False, True))
        outer = {other.thread: other.extent for other in s.loops(block) if other.thread in THREAD_AXES}
        if outer and (spatial := [other for other in loops if not other.is_reduction]):
            fill_together(s, spatial, outer, pick(rng, 1, 2))
        if pick(rng, False, True):
            s.double_buffer(block)

    def cache_and_share():
        nonlocal block, users
        block, users = s.cache_read(block, pick(rng, *block.inputs)), own
        share()

    return pick(
        rng,
        *[bind_part] * 4,
        *[share, cache_and_share] * 2 if block.inputs and block is not s.output else [bind_part],
        cache_and_share if block.inputs else bind_part,
        lambda: s.bind(own[0], pick(rng, "block.x", "block.y")) if not own[0].is_reduction else None,
        lambda: s.bind(loop, pick(rng, *axes)),
        lambda: s.compute_at(block, pick(rng, *users), clamp=True),
    )


def random_schedule(seed, target, device, axes=("thread.x", "thread.y", "vthread")):
    """A kernel that builds, its schedule, inputs for it, and what it should give."""
    rng = np.random.default_rng(seed)
    sizes = {tw.dim(name): pick(rng, 1, 2, 5, 7, 8, 12, 17) for name in "mnp"}
    shape = [dim if rng.random() < 0.2 else size for dim, size in sizes.items()]
    inputs, outputs, oracle = PROGRAMS[seed % len(PROGRAMS)](*shape)
    s = tw.Schedule(outputs)
    for _ in range(rng.integers(10, 50)):
        trace = json.loads(json.dumps(s.trace))
        with contextlib.suppress(tw.ScheduleError):
            (_gpu_step(rng, s, axes) if rng.random() < 0.6 else random_step(rng, s))()
        if len(s.trace) > len(trace) and not _lowers(s, target, device):
            s = tw.Schedule(outputs)
            s.replay(trace)
    arrays = [random_array(rng, [sizes.get(size, size) for size in x.shape], x.dtype) for x in inputs]
    return tw.build(inputs, s, target, device=device), s, arrays, tuple(oracle(*arrays))


def _lowers(s, target, device):
    if any(typical(volume(loop.extent for loop in s.loops(block)), 17) > 20_000 for block in s.blocks):
        return False  # Too slow for an interpreter.
    try:
        kernels = lower(s.tree, plugins.installed().resolve(Options(target, 1, device))[1])
    except tw.Error as problem:
        if not re.search(REFUSED, str(problem)):
            raise
        return False
    return all(len(stores(kernel.body)) < 200 for kernel in kernels)
