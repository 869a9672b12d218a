"""Each CPU template and rule against `reference`, at seeded shapes that tiles do not divide and at random configs."""

import numpy as np
import pytest

import tilewright as tw
from cases import Case
from support import assert_close, assert_matches_reference, configs, random_array
from tilewright import ops


def check_conv(case, groups, channels, filters):
    window, sizes, options = case.window(case.pick(1, 2, 2, 2, 3))
    dtype, out_dtype = case.pick(*[("float32", None)] * 4, ("float64", None), ("int8", "int32"))
    x, layout = case.image(groups * channels, sizes, dtype)
    w = case.weights(
        [groups * filters, channels, *window] if layout[1] == "C" else [*window, channels, groups * filters], dtype
    )
    case.check(ops.conv(x, w, groups=groups, layout=layout, out_dtype=out_dtype, **options), "direct")


@pytest.mark.seeds(40, 400)
def test_conv(seed):
    case = Case(seed)
    check_conv(case, 1, case.pick(1, 3, 9, 20, 70), case.pick(1, 5, 16, 37, 70))


@pytest.mark.seeds(30, 300)
def test_winograd(seed):
    case = Case(seed)
    channels, filters, dtype = case.pick(1, 6, 20, 70), case.pick(1, 5, 37, 70), case.pick(*["float32"] * 3, "float64")
    x, layout = case.image(channels, [case.pick(3, 5, 6, 13, 18) for _ in range(2)], dtype)
    w = case.weights([filters, channels, 3, 3] if layout[1] == "C" else [3, 3, channels, filters], dtype)
    case.check(ops.conv(x, w, layout=layout, padding=case.pick(0, 1, 2, [0, 0, 1, 1], [2, 0, 0, 1])), "winograd")


@pytest.mark.seeds(20, 200)
def test_group_conv(seed):
    case = Case(seed)
    check_conv(case, case.pick(2, 3), case.pick(2, 9, 35), case.pick(1, 4, 19, 33))


@pytest.mark.seeds(25, 250)
def test_depthwise_conv(seed):
    case = Case(seed)
    check_conv(case, case.pick(2, 7, 16, 35), 1, case.pick(1, 1, 2, 3))


@pytest.mark.seeds(12, 200)
@pytest.mark.parametrize("is_depthwise", [False, True])
def test_planar_conv(seed, is_depthwise):
    case = Case(seed)
    window, sizes, options = case.window(2)
    sizes = [size + case.pick(0, 0, 37) for size in sizes]
    channels = case.pick(2, 5, 19)
    shape = [channels * case.pick(1, 1, 3), 1] if is_depthwise else [case.pick(1, 5, 13), channels]
    dtype, out_dtype = case.pick(*[("float32", None)] * 3, ("float64", None), ("int8", "int32"))
    x, w = case.data([case.pick(1, 3), channels, *sizes], dtype, [0, 2, 3]), case.data([*shape, *window], dtype)
    case.check(ops.conv(x, w, groups=channels if is_depthwise else 1, out_dtype=out_dtype, **options), "planar")


@pytest.mark.seeds(10, 200)
@pytest.mark.parametrize("template", ["direct", "depthwise"])
def test_transposed_conv(seed, template):
    case = Case(seed)
    if template == "direct":
        groups, channels, filters = case.pick(1, 1, 3), case.pick(2, 9, 70), case.pick(1, 5, 16, 37)
    else:
        groups, channels, filters = case.pick(2, 7, 35), 1, case.pick(1, 1, 2, 3)
    dtype, out_dtype = case.pick(*[("float32", None)] * 3, ("float16", "float32"), ("int8", "int32"))
    x, layout = case.image(groups * channels, [case.pick(3, 4, 11) for _ in "hw"], dtype)
    w = case.weights([groups * channels, filters, case.pick(1, 2, 3, 4), case.pick(1, 2, 3, 5)], dtype)
    options = {key: [case.pick(1, 2, 2, 3, 4) for _ in "hw"] for key in ("stride", "dilation")}
    options |= {"padding": [case.pick(0, 1) for _ in range(4)], "output_padding": case.pick(0, 1)}
    case.check(ops.conv2d_transpose(x, w, groups=groups, layout=layout, out_dtype=out_dtype, **options), template)


@pytest.mark.seeds(25, 250)
@pytest.mark.parametrize("template", ["pack", "nopack"])
def test_dense(seed, template):
    case = Case(seed)
    depth, (dtype, out_dtype) = case.pick(1, 7, 40, 131), case.pick(*[("float32", None)] * 3, ("uint8", "int32"))
    x = case.data([*case.pick([], [3]), case.pick(1, 2, 13, 50), depth], dtype, case.pick([0], [0, 1]))
    shape = [case.pick(1, 9, 50, 101), depth]
    w = case.data(shape, dtype, [0, 1]) if case.symbolic and case.pick(True, False) else case.weights(shape, dtype)
    case.check(ops.dense(x, w, out_dtype=out_dtype), template)


@pytest.mark.seeds(30, 300)
def test_pooling(seed):
    case = Case(seed)
    window, sizes, options = case.window(case.pick(1, 2, 2, 3))
    x, options["layout"] = case.image(case.pick(1, 5, 16, 35), sizes)
    options["ceil_mode"] = case.pick(False, True)
    if seed % 2:
        case.check(ops.max_pool(x, window, **options), "direct")
    else:
        case.check(ops.avg_pool(x, window, count_include_pad=case.pick(False, True), **options), "direct")


@pytest.mark.seeds(60, 600)
def test_reduction_rule(seed):
    case = Case(seed)
    shape = case.pick(
        [case.pick(1, 2, 7, 33, 129) for _ in range(case.pick(1, 2, 2))], [2, 5, 9, 17], [40_000], [1, 70_001]
    )
    axes = [axis for axis in range(len(shape)) if case.pick(True, False)] or None
    op = case.pick(ops.sum, ops.mean, ops.max, ops.min, ops.argmax, ops.argmin)
    x = case.data(shape, case.pick("float32", "float64", "int32", "int8"), [0, 1])
    result = op(case.pick(ops.copy, ops.abs)(x), axes, keepdims=case.pick(False, True))
    config = {"along": case.pick("kept", "reduced"), "vectors": case.pick(1, 2, 4), "parallel": case.pick(False, True)}
    result, config = case.pick(result, ops.negative(result)), case.pick(config, config, {})
    assert_matches_reference(case.inputs, result, case.arrays, case.target, 2e-3, template="reduction", config=config)


@pytest.mark.seeds(30, 300)
def test_elementwise_rule(seed):
    case = Case(seed)
    shape = [case.pick(1, 2, 7, 19, 40) for _ in range(case.pick(1, 2, 3))]
    x, y = case.data(shape, open_axes=[0, 1, 2]), case.data([case.pick(size, 1) for size in shape], open_axes=[0])
    move = case.pick(
        ops.copy, ops.transpose, lambda t: ops.concat([t, t, t], -1), lambda t: ops.pad(t, [(1, 2)] * t.ndim, 3)
    )
    result = ops.tanh(move(ops.multiply(x, y)))
    config = {"vectors": case.pick(1, 2, 4), "parallel": case.pick(False, True)}
    assert_matches_reference(case.inputs, result, case.arrays, case.target, template="elementwise", config=config)


@pytest.mark.parametrize(("channels", "filters", "size"), [(300, 70, 9), (16, 200, 60), (520, 130, 3)])
def test_defaults_that_only_large_layers_reach(cpu, rng, channels, filters, size):
    x, w = tw.placeholder((1, channels, size, size)), random_array(rng, (filters, channels, 3, 3)) / channels
    assert_matches_reference([x], ops.conv(x, tw.constant(w), padding=1), [random_array(rng, x.shape)], cpu)


@pytest.mark.parametrize("groups", [1, 16])
def test_a_nan_stays_in_the_windows_that_touch_it(cpu, rng, groups):
    x, data = tw.placeholder((2, 16, 9, 9)), random_array(rng, (2, 16, 9, 9))
    data[1, :, 8, 0] = np.nan
    y = ops.relu(ops.conv(x, tw.constant(random_array(rng, (16, 16 // groups, 3, 3))), padding=1, groups=groups))
    want = np.zeros(y.shape, bool)
    want[1, :, 7:, :2] = True
    assert_close(np.isnan(tw.build([x], y, cpu)(data)), want)


@pytest.mark.seeds(6, 60)
def test_transposes_in_tiles(seed):
    case = Case(seed)
    x = case.data(case.rng.permutation([3, 17, 70, case.pick(1, 37)]).tolist(), case.pick("float32", "int8"), [1, 3])
    case.check(ops.transpose(x, case.rng.permutation(4).tolist()), "elementwise")


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("winograd", [False, True])
def test_winograd_keeps_a_nan_in_its_image_and_can_be_turned_off(cpu, rng, winograd, value):
    x, data = tw.placeholder((3, 64, 14, 18)), random_array(rng, (3, 64, 14, 18))
    y = ops.conv(x, tw.constant(random_array(rng, (64, 64, 3, 3)) / 24), padding=1)
    with configs() as used:
        kernel = tw.build([x], y, cpu, winograd=winograd)
    assert ("cpu/conv2d/winograd" in used) == (winograd and cpu.startswith("cpu"))
    want, (data[1, :, 0, 0], data[1, :, -1, -1]) = tw.build([x], y, "reference")(data), (value, value)
    got, reach = kernel(data), 4 if winograd else 2
    assert not np.isfinite(got[1, :, (0, -1), (0, -1)]).any()
    got[1, :, :reach, :reach] = got[1, :, -reach:, -reach:] = want[1, :, :reach, :reach] = want[
        1, :, -reach:, -reach:
    ] = 0
    assert_close(got, want)
