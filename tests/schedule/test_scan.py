"""Scans: what they compute, how the primitives schedule them, and which changes are refused."""

import numpy as np
import pytest

import tilewright as tw
from scan_models import attention, recurrent
from support import assert_gives, pick
from tilewright.ir.tree import loops_in
from tilewright.testing.draw import random_array


def assert_right(inputs, scheduled, in_numpy, target, rng, message=""):
    arrays = [random_array(rng, x.shape) for x in inputs]
    assert_gives(tw.build(inputs, scheduled, target), arrays, in_numpy(*arrays), message=message)


@pytest.mark.parametrize("model", [attention, recurrent])
def test_one_build_of_a_scan_serves_any_rows_and_steps(model, target, rng):
    inputs, result, in_numpy = model(tw.dim("rows"), tw.dim("steps"))
    kernel = tw.build(inputs, result, target)
    for rows, steps in [(1, 1), (37, 7), (0, 2), *([(3, 0)] if model is recurrent else [])]:
        arrays = [random_array(rng, x.shape) for x in model(rows, steps)[0]]
        assert_gives(kernel, arrays, in_numpy(*arrays))


def test_a_scan_with_no_independent_axis_swaps_its_tensors_and_gives_several_results(target, rng):
    a = tw.placeholder((5003,), name="a")
    b = tw.placeholder((5003,), name="b")

    def one_step(step, older, newer):
        mixed = tw.compute(a.shape, lambda i: older[(i + step) % 5003] - newer[5002 - i])
        return newer, mixed, tw.ops.max(older)

    arrays = [random_array(rng, a.shape), random_array(rng, b.shape)]
    older, newer = arrays
    peaks = []
    for step in range(4):
        peaks.append(older.max())
        older, newer = newer, np.roll(older, -step) - newer[::-1]
    assert_gives(tw.build([a, b], tw.scan(4, [a, b], one_step), target), arrays, (older, newer, np.array(peaks)))


def test_attention_keeps_its_tiles_in_registers(rng):
    inputs, result, in_numpy = attention()
    s = tw.Schedule(result)
    for name in ("lowest", "nothing", "zeros", "online.1", "online.2", "next_total", "next_sums"):
        s.compute_inline(name)
    (tile,) = s.tile_nests("online.carried.0.start", "result", [4])
    s.parallel(tile)
    _, step, row, column, key = s.loops("mix")
    s.reorder(key, row, column)
    s.unroll(row)
    s.vectorize(column)
    s.cache_read("scores", "q", "local", at=tile)
    s.cache_read("mix", "v", "local", at=step)
    s.transform_layout("scores", [1, 0])
    s.set_scope("online.carried.2", "local")
    assert step.is_ordered
    assert "online.carried.2: float32[11, 6], in local, tile [4, 6]" in str(s)
    assert_right(inputs, s, in_numpy, "cpu", rng)

    replayed = tw.Schedule(result)
    replayed.replay(s.trace)
    assert str(replayed) == str(s)


def try_a_primitive(s, rng):
    block = pick(rng, *s.blocks)
    loop = pick(rng, *loops_in(s.tree.body))
    own = pick(rng, *s.loops(block), loop)
    used = pick(rng, *(s.loops(s.consumers(block)[0]) if s.consumers(block) else ()), loop)
    made = pick(rng, *(s.loops(s.producers(block)[-1]) if s.producers(block) else ()), loop)
    choices = [
        lambda: s.split(own, [None, pick(rng, 2, 3, 4)]),
        lambda: s.fuse(*s.loops(block)[-2:]),
        lambda: s.reorder(*s.loops(block)[:-3:-1]),
        lambda: pick(rng, s.parallel, s.vectorize, s.unroll)(own),
        lambda: s.compute_inline(block),
        lambda: s.reverse_compute_inline(block),
        lambda: s.compute_at(block, used),
        lambda: s.reverse_compute_at(block, made),
        lambda: block.inputs and s.cache_read(block, pick(rng, *block.inputs), at=pick(rng, own, own, None)),
        lambda: s.cache_write(block, at=pick(rng, own, None)),
        lambda: s.rfactor(own),
        lambda: s.decompose_reduction(block, own),
    ]
    pick(rng, *choices)()


@pytest.mark.seeds(2, 400)
def test_no_primitive_changes_what_a_scan_computes(seed):
    rng = np.random.default_rng(seed)
    inputs, result, in_numpy = pick(rng, attention, recurrent)()
    s = tw.Schedule(result)
    tiling_attempt = pick(rng, 0, 0, 2, None)
    for attempt in range(60):
        before = str(s)
        try:
            if attempt == tiling_attempt:
                first = pick(rng, *s.blocks[:5])
                sizes = [pick(rng, 1, 3, 4), *[None] * (len(first.axes) - 1)]
                s.tile_nests(first, pick(rng, *s.blocks[-3:]), sizes, keep_whole=pick(rng, False, False, True))
            else:
                try_a_primitive(s, rng)
        except tw.ScheduleError:
            assert str(s) == before
    assert_right(inputs, s, in_numpy, "cpu", rng, str(s))


def tiled(s):
    return s.tile_nests("rnn.carried.0.start", "result", [4, None])[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.parallel(s.loops("gate")[0]), "must run in order"),
        (lambda s: s.reorder(*s.loops("gate")[1::-1]), "must run in order"),
        (lambda s: s.compute_inline("turned"), "as the step overwrites it"),
        (lambda s: s.compute_at("turned", s.loops("rnn.carried.1")[1]), "as the step overwrites it"),
        (lambda s: s.compute_inline("rnn.carried.0"), "a scan carries"),
        (lambda s: s.cache_write("rnn.carried.0"), "a scan carries"),
        (lambda s: s.cache_write("gate"), "give a loop"),
        (lambda s: s.cache_read("gate", "rnn.carried.0"), "changes in each iteration of loop 'step'"),
        (lambda s: s.compute_inline("rnn.2"), "cannot leave loop 'step'"),
        (lambda s: s.compute_at("gate", tiled(s)), "cannot leave loop 'step'"),
        (lambda s: s.vectorize(tiled(s)), "runs over tiles"),
        (lambda s: (tiled(s), tiled(s)), "tile the nests first"),
        (lambda s: s.tile_nests("rnn.carried.0.start", "result", [None, 2]), "at other positions than its own"),
        (lambda s: s.tile_nests("rnn.carried.0.start", "result", [4]), "for each of its 2 axes"),
        (lambda s: s.tile_nests("result", "ones", [1, 1, 1]), "comes after"),
    ],
)
def test_a_change_that_would_break_a_scan_is_refused(change, message):
    with pytest.raises(tw.ScheduleError, match=message):
        change(tw.Schedule(recurrent()[1]))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda step, x: [], "must return a tensor for each"),
        (lambda step, x: tw.ops.cast(x, "int32"), "must be float32"),
        (lambda step, x: tw.ops.slice(x, [0], [2]), r"must have the shape \[3\]"),
        (lambda step, x: tw.ops.cumsum(x), "can hold only computes"),
        (lambda step, x: tw.compute([3], lambda i: x[step]), "runs from 0 to 3"),
    ],
)
def test_a_malformed_scan_is_refused(body, message):
    with pytest.raises(tw.Error, match=message):
        tw.scan(4, [tw.placeholder([3])], body)


def test_a_tensor_of_one_step_cannot_be_used_outside_its_scan(target):
    x = tw.placeholder([4])
    made = []

    def one_step(step, _):
        made.append(tw.compute([4], lambda i: x[step]))
        return made[-1]

    tw.scan(4, [x], one_step)
    with pytest.raises(tw.Error, match="uses the step of a scan, outside it"):
        tw.build([x], made[0], target)(np.ones(4, "float32"))
