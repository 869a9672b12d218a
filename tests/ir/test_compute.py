import numpy as np
import pytest

import tilewright as tw
from support import assert_close, assert_gives, random_array

X = tw.placeholder((6,), "float32", "x")
K = tw.reduce_axis(6, "k")


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: tw.compute((6,), lambda i: X[i + 1]), r"reads axis 0 of x: float32\[6\] at i \+ 1.*tw.where"),
        (lambda: tw.compute((6,), lambda i: X[i, 0]), "has 1 axes, but was indexed with 2"),
        (lambda: tw.compute((6,), lambda i, j: X[i]), "has 1 axes, but its function takes"),
        (lambda: tw.compute((6,), lambda i: X[K]), "axis 'k' outside any reduction"),
        (lambda: tw.compute((6,), lambda i: X), "index a tensor to get an element"),
        (lambda: tw.compute((6,), lambda i: X[X[i]]), "must be an integer"),
        (lambda: tw.compute((6,), lambda i: X[i] + X[i].astype("int32")), "float32 and int32"),
        (lambda: tw.compute((6,), lambda i: X[i].astype("int8") * 300), "300 is not a value of int8"),
        (lambda: tw.compute((6,), lambda i: X[i] if i < 3 else 0.0), "no truth value.*tw.where"),
        (lambda: tw.compute((6,), lambda i: tw.where(i == 0, X[i], 0)), "tw.equal"),
        (lambda: tw.compute((6,), lambda i: tw.sum(X[i], over=i)), "made by tw.reduce_axis"),
        (lambda: tw.compute((), lambda: tw.sum(tw.max(X[K], over=K), over=K)), "cannot hold another"),
        (lambda: tw.compute((-1,), lambda i: 0.0), "non-negative"),
        (lambda: tw.placeholder((2,), "complex64"), "unsupported dtype 'complex64'"),
        (lambda: tw.require_equal(3, 4, "they differ"), "they differ"),
        (lambda: tw.build([], tw.ops.relu(X)), r"depend on x: float32\[6\]"),
        (lambda: tw.build([X], tw.compute((tw.dim("m"),), lambda i: X[0])), "cannot tell the size 'm'"),
    ],
)
def test_a_bad_definition_is_refused(define, message):
    with pytest.raises(tw.Error, match=message):
        define()


def test_a_guarded_read_never_leaves_its_tensor(target, rng):
    n = tw.dim("n")
    x = tw.placeholder((n,))
    y = tw.compute((n + 5,), lambda i: tw.where((i >= 2) & (i < n + 2), x[i - 2], -1.5))
    kernel = tw.build([x], y, target)
    for size in (0, 1, 13, 67):
        data = random_array(rng, size)
        assert_gives(kernel, [data], np.pad(data, (2, 3), constant_values=-1.5))


def test_a_tuple_reduction_keeps_all_its_accumulators(target, rng):
    x, k = tw.placeholder((5, tw.dim("n"))), tw.reduce_axis(tw.dim("n"))

    def merge(a, b):
        count = a[0] + b[0]
        gap, share = b[1] - a[1], b[0] / tw.maximum(count, 1)
        return count, a[1] + gap * share, a[2] + b[2] + gap * gap * a[0] * share

    moments = tw.compute((5,), lambda i: tw.reduce([1.0, x[i, k], 0.0], over=k, identity=[0, 0, 0], combine=merge))
    variance = tw.compute((5,), lambda i: moments[2][i] / moments[0][i])
    kernel = tw.build([x], [moments[1], variance], target)
    for size in (1, 17, 301):
        data = random_array(rng, (5, size)) + 100
        assert_gives(kernel, [data], (data.mean(1), data.var(1)), 1e-3)


@pytest.mark.parametrize("bad", [-1, 7, 2**40])
def test_an_index_from_data_is_checked_and_the_kernel_survives(target, rng, bad):
    table, ids = tw.placeholder((7, 3), name="table"), tw.placeholder((37,), "int64")
    kernel = tw.build([table, ids], tw.ops.relu(tw.compute((3, 37), lambda j, i: table[ids[i], j])), target)
    data, good = random_array(rng, (7, 3)), rng.integers(0, 7, 37)
    with pytest.raises(tw.Error, match="axis 0 of 'table' is out of range"):
        kernel(data, np.where(np.arange(37) == 36, bad, good))
    assert_gives(kernel, [data, good], np.maximum(data[good].T, 0))


def test_an_index_that_is_not_taken_is_not_reported(target, rng):
    table, ids = tw.placeholder((7,)), tw.placeholder((21,), "int32")
    y = tw.compute((21,), lambda i: tw.where(ids[i] >= 0, table[ids[i]], 9.0))
    data, chosen = random_array(rng, 7), rng.integers(-3, 7, 21).astype("int32")
    assert_gives(tw.build([table, ids], y, target), [data, chosen], np.where(chosen >= 0, data[chosen], np.float32(9)))


def test_a_read_that_cannot_be_proven_is_checked_at_run_time(target, rng):
    a, b = tw.placeholder((tw.dim("n"),), name="a"), tw.placeholder((tw.dim("m"),), name="b")
    kernel = tw.build([a, b], tw.compute(a.shape, lambda i: a[i] + b[i]), target)
    x, y = random_array(rng, 5), random_array(rng, 9)
    assert_close(kernel(x, y), x + y[:5])
    with pytest.raises(tw.Error, match="of 'b' is out of range"):
        kernel(y, x)
    with pytest.raises(tw.Error, match="'b', which is empty"):
        kernel(y, x[:0])


def test_a_requirement_on_sizes_names_their_origin(target):
    a, b = tw.placeholder((tw.dim("n"),), name="a"), tw.placeholder((tw.dim("m"),), name="b")
    check = tw.require_equal(a.shape[0], b.shape[0], "lengths differ")
    kernel = tw.build([a, b], tw.compute(a.shape, lambda i: a[i] * b[i], checks=[check]), target)
    with pytest.raises(tw.Error, match=r"lengths differ \(n = 2 from axis 0 of 'a', m = 3 from axis 0 of 'b'\)"):
        kernel(np.ones(2, "float32"), np.ones(3, "float32"))


def test_names_never_reach_the_generated_code(rng):
    name = 'x"\n}\ndefine void @boom() {%'
    x = tw.placeholder((tw.dim(name),), name=name)
    data = random_array(rng, 5)
    assert_close(tw.build([x], tw.compute(x.shape, lambda i: x[i] * 2, name=name, axes=[name]))(data), data * 2)
