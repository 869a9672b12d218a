import numpy as np
import pytest

import tilewright as tw
from support import assert_close, assert_gives, compiled, random_array
from tilewright.evaluate.symbolic import DependsOnData, sizes_in
from tilewright.ir.serial import Repeat, statements
from tilewright.ir.tree import loops_in


def histogram(x, bins):
    """Of each row, up to its first negative element."""
    s = tw.Steps("histogram")
    counts = s.filled([x.shape[0], bins], 0)
    with s.loop(x.shape[0], "row") as row, s.loop(x.shape[1], "i", until=lambda i: x[row, i] < 0) as i:
        counts[row, x[row, i]] += 1
    return s.result(counts)


def smoothed(x):
    """Each row takes in the one before it, mirrored: the columns are independent only within a row."""
    s, (rows, columns) = tw.Steps("smoothed"), x.shape
    y, last = s.array(x), s.filled([columns], 0.0)
    with s.loop(rows, "row") as row:
        with s.loop(columns, "j") as j:
            y[row, j] += last[columns - 1 - j] * 0.5
        with s.when(y[row, 0] > -1), s.loop(columns, "j") as j:
            last[j] = y[row, j]
    return s.result(y)


def smooth(x):
    y, last = x.copy(), np.zeros(x.shape[1], x.dtype)
    for row in y:
        row += last[::-1] * 0.5
        last = row.copy() if row[0] > -1 else last
    return y


def test_steps_stop_early_and_store_at_indices_from_data(target, rng):
    x = tw.placeholder((tw.dim("rows"), tw.dim("n")), "int32")
    kernel = tw.build([x], histogram(x, 7), target, threads=2)
    for shape in ((37, 19), (1, 1), (0, 3), (3, 0)):
        data = rng.integers(-1, 7, shape, "int32")
        want = np.array([np.bincount(row[: [*row, -1].index(-1)], minlength=7) for row in data], "int64")
        assert_gives(kernel, [data], want.reshape(-1, 7))
    assert kernel(np.array([[2, -1, 99]], "int32")).sum() == 1
    with pytest.raises(tw.Error, match="out of range"):
        kernel(np.array([[2, 7, -1]], "int32"))


@pytest.mark.parametrize("columns", [1, 5, 37, 300, tw.dim("n")], ids=str)
def test_independent_loops_inside_ordered_ones_see_each_earlier_step(target, rng, columns):
    x = tw.placeholder((9, columns))
    data = random_array(rng, (9, columns if isinstance(columns, int) else 45))
    assert_gives(tw.build([x], smoothed(x), target), [data], smooth(data))


def test_a_loop_is_independent_only_if_each_turn_has_its_own_slice():
    x, s = tw.placeholder((4, 4)), tw.Steps()
    y, total = s.array(x), s.scalar(0.0)
    with s.loop(4, "own") as i:
        y[i, 0] = y[i, 1] + total.value
    with s.loop(4, "private") as i:
        y[i, 0] = s.scalar(x[i, 0]).value
    with s.loop(4, "crossed") as i:
        y[i, 0] = y[0, i]
    with s.loop(3, "shifted") as i:
        y[i, 0] = y[i + 1, 0]
    with s.loop(4, "carried") as i:
        total.value += x[i, 0]
    with s.loop(4, "stopping", until=lambda i: x[i, 0] > 0) as i:
        y[i, 0] = 0
    loops = [loop for loop in statements(s.result(y).source.body) if isinstance(loop, Repeat)]
    assert [loop.var.name for loop in loops if loop.is_independent] == ["own", "private"]


def test_an_index_that_is_stored_at_may_use_functions_and_halves(target, rng):
    x, s = tw.placeholder((23,), "float16"), tw.Steps()
    counts = s.filled([3], 0)
    with s.loop(23) as i:
        counts[(tw.tanh(x[i]) + 1.5).astype("int32")] += 1
    data = rng.choice([-3, 0, 3], 23).astype("float16")
    assert_gives(tw.build([x], s.result(counts), target), [data], np.bincount(np.sign(data).astype(int) + 1))


def test_a_condition_on_indices_guards_a_read(target):
    x, s = tw.placeholder((5,), "int64"), tw.Steps()
    y = s.array(x)
    with s.loop(5) as i, s.when(i > 0):
        y[i] += y[i - 1]
    assert_gives(tw.build([x], s.result(y), target), [np.arange(5)], np.arange(5).cumsum())


def test_a_store_to_an_empty_axis_is_refused(target):
    x, bins = tw.placeholder((1, 3), "int32"), tw.placeholder((tw.dim("bins"),))
    with pytest.raises(tw.Error, match="empty"):
        tw.build([x, bins], histogram(x, bins.shape[0]), target)(np.zeros((1, 3), "int32"), np.zeros(0, "float32"))


def test_steps_between_other_operators_survive_the_passes(target, rng):
    x, w = tw.placeholder((2, 3, 6, 7)), random_array(rng, (5, 3, 1, 1))
    features = tw.ops.relu(tw.ops.conv2d_nchw(x, tw.constant(w)))
    y = tw.ops.softmax(tw.ops.negative(smoothed(tw.ops.reshape(tw.ops.cumsum(features, 1), [10, 42]))))
    data = random_array(rng, x.shape)
    want = np.exp(-smooth(np.maximum(np.einsum("nchw,oc->nohw", data, w[..., 0, 0]), 0).cumsum(1).reshape(10, 42)))
    assert_gives(tw.build([x], y, target), [data], want / want.sum(1, keepdims=True))


def test_an_operator_may_have_reductions_on_both_sides_of_its_steps(target, rng):
    @tw.ops.operator()
    def mixed(x: tw.Tensor):
        return tw.ops.sum(tw.ops.cumsum(smoothed(tw.ops.sum(x, 2)), 1), 1, keepdims=True)

    x, data = tw.placeholder((5, 19, 3)), random_array(rng, (5, 19, 3))
    assert_gives(tw.build([x], mixed(x), target), [data], smooth(data.sum(2)).cumsum(1).sum(1, keepdims=True))


@pytest.mark.parametrize(("length", "kernels"), [(10, 1), (20_000, 2)])
def test_only_short_steps_on_constants_are_folded(length, kernels):
    x = tw.placeholder((length,), "int64")
    y = tw.ops.add(x, tw.ops.cumsum(tw.constant(np.arange(length))))
    assert len(compiled([x], [y]).plan.phases[0].steps) == kernels
    assert_close(tw.build([x], y)(np.ones(length, "int64")), np.arange(length).cumsum() + 1)


def test_a_running_total_is_not_kept_in_halves():
    x, data = tw.placeholder((1, 8)), np.array([[2048, 1, 1, 1, 1, 1, 1, 0]], "float32")
    totals = tw.ops.scatter_along_axis(
        x, tw.constant(np.full((1, 7), 0)), tw.ops.slice(x, [1], [8], axis=1), 1, reduction="add"
    )
    kernel = tw.build([x], tw.ops.dense(totals, tw.constant(np.eye(8, dtype="float32"))), precision="float16")
    assert kernel(data)[0, 0] == 2054


def test_steps_on_shapes_fold_into_sizes():
    a, b = tw.dim("a"), tw.dim("b")
    shape = tw.ops.shape_of(tw.placeholder((a, 3, b)))
    assert sizes_in(tw.ops.cumsum(shape)) == [a, a + 3, a + b + 3]
    assert sizes_in(tw.ops.scatter_nd(shape, tw.constant([[-2]]), tw.constant([9]))) == [a, 9, b]
    with pytest.raises(DependsOnData):
        sizes_in(tw.ops.argsort(shape))


def test_a_schedule_may_change_only_the_independent_loops(rng):
    x = tw.placeholder((11, 9), "int32")
    s = tw.Schedule(result := histogram(x, 5))
    row, i = s.loops(result)
    for refused, reason in [
        (lambda: s.parallel(i), "must run in order"),
        (lambda: s.split(i, [None, 2]), "must run in order"),
        (lambda: s.reorder(i, row), "must run in order"),
        (lambda: s.vectorize(row), "each lane could leave"),
        (lambda: s.bind(row, "vthread"), "serial block"),
        (lambda: s.cache_write(result), "serial block"),
        (lambda: s.compute_at("histogram.start", row), "not inside it|serial block"),
    ]:
        with pytest.raises(tw.ScheduleError, match=reason):
            refused()
    outer, inner = s.split(row, [None, 4])
    s.parallel(outer)
    s.unroll(inner)
    assert "in ordered(9)" in str(s)
    assert "break unless" in str(s)
    data = rng.integers(0, 5, (11, 9), "int32")
    assert_gives(tw.build([x], s, threads=2), [data], np.array([np.bincount(row, minlength=5) for row in data]))


def test_blocks_of_a_gpu_cannot_share_an_ordered_loop():
    s = tw.Schedule(smoothed(tw.placeholder((3, 8))))
    with pytest.raises(tw.ScheduleError, match="cannot wait"):
        s.bind(next(loop for loop in loops_in(s.tree.body) if loop.name == "j"), "block.x")


def test_misused_steps_are_refused():
    x, s = tw.placeholder((4,)), tw.Steps()
    y = s.array(x)
    with s.loop(4) as i:
        inner = s.scalar(x[i])
        with pytest.raises(tw.Error, match="outside every loop"):
            s.result(y)
    k = tw.reduce_axis(4)
    for place, value, reason in [
        (i, 0.0, "outside the loop"),
        (0, inner.value, "outside the loop"),
        (0, tw.Steps().array(x)[0], "outside the loop or the steps"),
        (0, tw.sum(x[k], over=k), "cannot hold a reduction"),
        (0, x[0].astype("int32"), "cannot hold int32"),
        (4, 0.0, "runs from 4 to 4"),
    ]:
        with pytest.raises(tw.Error, match=reason):
            y[place] = value
    with pytest.raises(tw.Error, match="bool"), s.when(x[0]):
        pass
    s.result(y)
    with pytest.raises(tw.Error, match="result has been taken"):
        y[0] = 1
