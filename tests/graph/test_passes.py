"""Folding, layout, fusion and memory planning: what they save, and that together they keep the values."""

import numpy as np
import pytest

import tilewright as tw
from support import CPU_TARGETS, assert_matches_reference, compiled, pick, random_array
from tilewright import ops


def plan_of(inputs, outputs):
    (phase,) = compiled(inputs, outputs).plan.phases
    return phase


def labels(inputs, outputs):
    return [step.label for step in plan_of(inputs, outputs).steps]


def conv(rng, x, filters, window=3, **options):
    shape = (filters, x.shape[1] // options.get("groups", 1), window, window)
    return ops.conv(
        x, tw.constant(random_array(rng, shape) / np.float32(np.prod(shape[1:]) ** 0.5)), padding=window // 2, **options
    )


def batch_norm(rng, x):
    return ops.batch_norm(
        x, *(tw.constant(random_array(rng, x.shape[1]) ** power) for power in (1, 1, 1, 2)), epsilon=0.5
    )


def test_a_residual_block_is_one_kernel_per_convolution_and_has_no_transpose(rng):
    x = tw.placeholder((1, 3, 12, 12))
    stem = ops.relu(batch_norm(rng, conv(rng, x, 16)))
    y = ops.relu(ops.add(batch_norm(rng, conv(rng, stem, 16)), stem))
    y = ops.dense(ops.reshape(ops.mean(y, (2, 3), keepdims=True), (1, 16)), tw.constant(random_array(rng, (5, 16))))
    assert labels([x], y) == ["conv2d, add, relu", "conv2d, add, add, relu", "mean", "dense"]
    assert_matches_reference([x], y, [random_array(rng, x.shape)])


def test_transposes_around_a_convolution_cancel(rng):
    x = tw.placeholder((1, 6, 6, 16))
    assert labels([x], ops.transpose(conv(rng, ops.transpose(x, (0, 3, 1, 2)), 8), (0, 2, 3, 1))) == ["conv2d"]


def test_an_image_with_few_channels_is_read_where_it_lies(rng):
    x = tw.placeholder((1, 9, 8, 3))
    y = ops.transpose(conv(rng, ops.transpose(x, (0, 3, 1, 2)), 24, stride=2), (0, 2, 3, 1))
    assert labels([x], y) == ["conv2d"]
    assert_matches_reference([x], y, [random_array(rng, x.shape)])


def test_channels_stay_last_through_a_decoder(rng):
    x = tw.placeholder((2, 3, 6, 5))
    a, b = ops.split(conv(rng, x, 32), [16, 16], 1)
    y = ops.reshape(ops.group_norm(ops.reshape(ops.concat([b, a], 1), (2, 32, 30)), 4), (2, 32, 6, 5))
    y = ops.pad(ops.resize(y, [None, None, 12, 10], mode="linear"), [(0, 0), (0, 0), (1, 1), (2, 2)], mode="reflect")
    y = ops.transpose(ops.reshape(conv(rng, y, 8, 1), (2, 8, -1)), (0, 2, 1))
    assert "transpose" not in "".join(labels([x], y))
    assert_matches_reference([x], y, [random_array(rng, x.shape)])


@pytest.mark.seeds(12, 200)
def test_pads_go_into_the_window_after_them(target, seed):
    rng = np.random.default_rng(seed)
    x, is_last = tw.placeholder((2, 4, pick(rng, 4, tw.dim("h")), 4)), pick(rng, False, True)
    widths, value = [(0, 0), *(tuple(map(int, rng.integers(0, 4, 2))) for _ in "hw")], pick(rng, 0, 0, 0.5)
    widths.insert(3 if is_last else 1, pick(rng, (0, 0), (0, 0), (0, 0), (1, 0)))
    y = ops.pad(x, widths, value)
    y, own = ops.transpose(y, (0, 3, 1, 2)) if is_last else y, pick(rng, 0, 0, (1, 0), "VALID", "SAME")
    if seed % 3 == 0:
        w = tw.constant(random_array(rng, (5, y.shape[1], 3, 2)))
        y, folds = ops.conv(y, w, stride=2, padding=own), value == 0
    elif seed % 3 == 1:
        y, folds = ops.max_pool(y, 4, stride=1, padding=own), own in (0, "VALID")
    else:
        y, folds = ops.avg_pool(y, 3, stride=2, padding=own), value == 0 and own in (0, "VALID")
    folds = folds and own != "SAME" and widths[3 if is_last else 1] == (0, 0)
    assert any("pad" in label for label in labels([x], y)) != folds
    assert_matches_reference([x], y, [random_array(rng, (2, 4, 4, 4)) - 1], target)


@pytest.mark.parametrize(("window", "batch"), [(1, tw.dim("n")), (3, 2)], ids=str)
def test_a_convolution_takes_in_what_makes_its_input(rng, window, batch):
    x, gate = tw.placeholder((batch, 14, 13, 40)), tw.placeholder((batch, 1, 1, 40))
    data, scale = (ops.transpose(t, (0, 3, 1, 2)) for t in (x, gate))
    first = conv(rng, data, 40, 1)
    larger = ops.pad(ops.resize(first, [None, None, 20, 26]), [(0, 0), (0, 0), (1, 1), (2, 0)], mode="reflect")
    sources = [ops.multiply(first, scale), ops.tanh(ops.concat([first, first], 1)), larger]
    ys = [ops.transpose(conv(rng, source, 37, window), (0, 2, 3, 1)) for source in sources]
    assert all("conv2d" in label for label in labels([x, gate], ys))
    assert_matches_reference([x, gate], ys, [random_array(rng, (2, *t.shape[1:])) for t in (x, gate)])


def test_chains_diamonds_and_a_reductions_producers_fuse(rng):
    x = tw.placeholder((4, 8, 5, 5))
    assert len(labels([x], ops.add(ops.transpose(ops.pad(x, [(1, 1)] * 4)), 1))) == 1
    assert len(labels([x], ops.sqrt(ops.sum(ops.multiply(x, x), 1)))) == 1
    y = conv(rng, x, 8)
    assert labels([x], ops.max(ops.multiply(y, ops.sigmoid(y)))) == ["transpose", "conv2d, sigmoid, multiply", "max"]


def test_arithmetic_under_a_broadcast_is_done_once():
    small, large = tw.placeholder((8,)), tw.placeholder((100, 8))
    assert labels([small, large], ops.add(ops.exp(small), large)) == ["exp", "add"]


def test_constants_fold_and_like_layers_share_a_kernel_and_an_arena(rng):
    x = y = tw.placeholder((64, 64))
    for _ in range(10):
        y = ops.dense(y, ops.exp(ops.transpose(tw.constant(random_array(rng, (64, 64))))))
    plan = plan_of([x], y)
    assert [step.kernel for step in plan.steps] == [plan.steps[0].kernel] * 10
    assert plan.arena_bytes.const == 2 * 64 * 64 * 4


def test_kernels_that_differ_only_in_a_number_are_not_shared(rng):
    x = tw.placeholder((9,))
    outputs = [
        ops.divide(1, ops.multiply(x, scale))
        for scale in (0.0, -0.0, 2, tw.constant(3, "float32"), tw.constant(4, "float32"))
    ]
    assert_matches_reference([x], outputs, [random_array(rng, 9)])


def test_a_long_chain_compiles_without_recursion(rng):
    x = y = tw.placeholder((5,))
    for _ in range(1500):
        y = ops.add(ops.negative(y), 1)
    assert_matches_reference([x], y, [random_array(rng, 5)])


def random_node(rng, tensors):
    x = pick(rng, *tensors[-3:])
    like = pick(rng, *(other for other in tensors if other.shape == x.shape))
    stackable = pick(
        rng, *(other for other in tensors if other.shape[2:] == x.shape[2:] and other.shape[0] == x.shape[0])
    )
    axis = pick(rng, 1, 2, 3)
    return pick(
        rng,
        lambda: conv(rng, x, pick(rng, 3, 10, 17), pick(rng, 1, 3), stride=pick(rng, 1, 1, 2)),
        lambda: conv(rng, x, x.shape[1], groups=x.shape[1]),
        lambda: batch_norm(rng, x),
        lambda: batch_norm(rng, ops.add(conv(rng, x, 9), tw.constant(random_array(rng, (9, 1, 1))))),
        lambda: pick(rng, ops.relu, ops.tanh, ops.sigmoid, ops.negative)(x),
        lambda: pick(rng, ops.add, ops.multiply, ops.maximum)(x, like),
        lambda: ops.subtract(x, like),
        lambda: ops.multiply(x, tw.constant(random_array(rng, [pick(rng, 1, size) for size in x.shape[axis:]]))),
        lambda: ops.subtract(x, pick(rng, ops.mean, ops.max)(x, pick(rng, axis, (2, 3)), keepdims=True)),
        lambda: ops.expand_dims(ops.sum(x, axis), pick(rng, 1, 2, 3)),
        lambda: pick(rng, ops.max_pool, ops.avg_pool)(x, 3, stride=pick(rng, 1, 2), padding=1),
        lambda: ops.transpose(x, [0, *(int(n) + 1 for n in rng.permutation(3))]),
        lambda: ops.reshape(x, (x.shape[0], x.shape[2], x.shape[1], x.shape[3])),
        lambda: ops.concat([x, stackable], 1),
        lambda: ops.pad(x, [(0, 0), (1, 0), (0, 2), (1, -1)], 0.5),
        lambda: ops.pad(x, [(0, 0), (0, 0), (2, 0), (1, 3)], mode=pick(rng, "edge", "wrap")),
        lambda: ops.resize(x, [None, None, pick(rng, 3, 10), pick(rng, None, 7)], mode=pick(rng, "nearest", "linear")),
        lambda: ops.split(ops.tile(x, [1, 2, 1, 1]), [x.shape[1] + 1, x.shape[1] - 1], 1)[0],
        lambda: ops.slice(ops.flip(x, axis), [None, -4], [None, None], axis=pick(rng, None, (1, 3))),
        lambda: ops.reshape(x, pick(rng, (x.shape[0], *x.shape[1:2], 1, -1), (x.shape[0], 1, -1, x.shape[3]))),
        lambda: ops.group_norm(x, pick(rng, 1, x.shape[1]), epsilon=0.1),
        lambda: ops.softmax(x, axis),
        lambda: ops.dense(x, tw.constant(random_array(rng, (6, x.shape[3])) / 3)),
        lambda: tw.compute(x.shape, lambda n, c, h, w: x[n, c, h, x.shape[3] - 1 - w] + like[n, c, h, w]),
    )()


@pytest.mark.seeds(30, 1000)
def test_random_graphs_keep_values(seed):
    rng = np.random.default_rng(seed)
    shape = (pick(rng, 1, 2), pick(rng, 3, 9), pick(rng, 1, 5, 9), pick(rng, 5, 9))
    tensors = [tw.placeholder((pick(rng, shape[0], shape[0], tw.dim("n")), *shape[1:]))]
    for _ in range(rng.integers(3, 14)):
        tensors.append(random_node(rng, tensors))
    outputs = [tensors[-1], pick(rng, *tensors)]
    assert_matches_reference(tensors[:1], outputs, [random_array(rng, shape)], pick(rng, *CPU_TARGETS), 1e-3)


def test_a_norm_that_is_spelled_out_is_one_kernel():
    x = tw.placeholder((tw.dim("batch"), tw.dim("length"), 24))
    centred = ops.subtract(x, ops.mean(x, -1, keepdims=True))
    y = ops.divide(centred, ops.sqrt(ops.add(ops.mean(ops.power(centred, 2), -1, keepdims=True), 1e-5)))
    assert len(labels([x], y)) == 1


def test_kernels_are_shared_only_if_they_compute_the_same(rng):
    def scaler(factor):
        return ops.operator("scale")(lambda x: ops.multiply(x, factor))

    x, axes, sums = tw.placeholder((2, 2, 2)), [0], []
    for axes[0] in range(3):
        sums.append(ops.sum(x, axes))
    outputs = [ops.subtract(x, 1), ops.subtract(1, x), scaler(2)(x), scaler(3)(x), *sums]
    assert_matches_reference([x], outputs, [random_array(rng, x.shape)])


@pytest.mark.parametrize("computed", [False, True])
def test_joining_an_empty_tensor_gives_the_other(rng, computed):
    past, x = tw.placeholder((1, 0, 8)), tw.placeholder((1, 4, 8))
    joined = ops.concat([ops.exp(past) if computed else past, x], 1)
    assert_matches_reference([past, x], [joined, ops.relu(joined)], [random_array(rng, t.shape) for t in (past, x)])


def test_the_data_of_a_convolution_may_be_the_constant(rng):
    w = tw.placeholder((4, 20, 3, 3))
    y = ops.conv(tw.constant(random_array(rng, (1, 20, 8, 8))), w, padding=np.array([1, 1]))
    assert_matches_reference([w], ops.softmax(y, (1, 2)), [random_array(rng, w.shape)])


def test_nested_choices_compile_in_linear_time(rng):
    x = y = tw.placeholder((8,))
    for _ in range(12):
        y = ops.log(ops.add(ops.sigmoid(y), 1))

    def element(i):
        value = y[i]
        for n in range(15):
            value = tw.where(i < n % 7, value * 0.5, value + 1)
            value = tw.where(value > 1, value * 0.5, value + 1)
        return value

    assert_matches_reference([x], tw.compute((8,), element), [random_array(rng, 8)])


def test_a_scatter_overwrites_only_a_tensor_that_nothing_else_needs(target, rng):
    x, updates = tw.placeholder((9, 5)), tw.placeholder((2, 5))
    rows = tw.constant([[7], [2]])
    spare, needed, viewed = ops.exp(x), ops.tanh(x), ops.reshape(ops.negative(x), (9, 5, 1))
    chain = ops.scatter_nd(ops.scatter_nd(spare, rows, updates), rows, updates, reduction="add")
    sources = [x, needed, ops.reshape(viewed, (9, 5))]
    outputs = [chain, *(ops.scatter_nd(source, rows, updates) for source in sources), needed, viewed]
    _, *scatters = plan_of([x, updates], chain).steps
    assert [len(step.arguments) for step in scatters] == [3, 3]
    assert_matches_reference([x, updates], outputs, [random_array(rng, t.shape) for t in (x, updates)], target)


def test_the_parts_of_a_split_come_from_few_kernels(target, rng):
    x = tw.placeholder((tw.dim("n"), 61))
    parts = ops.split(x, [1, 0, *[3] * 20], 1)
    assert len(labels([x], parts)) == 2
    outputs = [*parts[2:], ops.exp(parts[0]), ops.add(parts[5], parts[6]), parts[1]]
    assert_matches_reference([x], outputs, [random_array(rng, (5, 61))], target)


@pytest.mark.parametrize("axis", [0, 1])
def test_large_constants_are_joined_in_order(rng, axis):
    parts = [random_array(rng, [size, 301][:: 1 - 2 * axis]) for size in (70, 0, 1, 133, 59)]
    joined = ops.concat([tw.constant(part) for part in parts], axis)
    np.testing.assert_array_equal(tw.build([], joined)(), np.concatenate(parts, axis))
