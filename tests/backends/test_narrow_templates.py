"""The templates for few filters, small groups, wide windows and group norm, against `reference` at random configs."""

import pytest

import tilewright as tw
from cases import Case
from support import assert_matches_reference, configs, random_array
from tilewright import ops
from tilewright.dispatch import plugins
from tilewright.runtime.options import Options


def check_conv(case, template, groups, channels, filters):
    window, sizes, options = case.window(case.pick(1, 2, 2, 2, 3))
    sizes[-1] += case.pick(0, 0, 17)
    x, layout = case.image(groups * channels, sizes)
    w = case.weights(
        [groups * filters, channels, *window] if layout[1] == "C" else [*window, channels, groups * filters]
    )
    case.check(ops.conv(x, w, groups=groups, layout=layout, **options), template)


def lanes_of(case):
    return plugins.installed().resolve(Options(case.target, 1, None))[1].lanes(tw.DType.FLOAT32)


@pytest.mark.seeds(8, 100)
def test_dot(seed):
    case = Case(seed)
    check_conv(case, "dot", 1, case.pick(1, 2, 7, 16, 37), case.pick(1, 2, 3, 4))


@pytest.mark.seeds(6, 100)
def test_transposed_dot(seed):
    case = Case(seed)
    rank, channels, dtype = case.pick(1, 2, 2), case.pick(1, 7, 16, 37), case.pick("float32", "float32", "float64")
    x, layout = case.image(channels, [case.pick(3, 4, 11) for _ in range(rank)], dtype)
    w = case.weights([channels, case.pick(1, 3), *(case.pick(1, 2, 3, 4) for _ in range(rank))], dtype)
    options = {key: [case.pick(1, 2, 2, 3) for _ in range(rank)] for key in ("stride", "dilation")}
    options |= {"padding": [case.pick(0, 1) for _ in range(2 * rank)], "output_padding": case.pick(0, 1)}
    case.check(ops.conv_transpose(x, w, layout=layout, **options), "dot")


@pytest.mark.seeds(8, 100)
def test_strip(seed):
    case = Case(seed)
    lanes = lanes_of(case)
    if seed % 2:
        check_conv(case, "strip", case.pick(1, 1, 3), case.pick(2, 3, 9), lanes)
    else:
        width = case.pick(2, lanes // 2, min(lanes // 2, 4))
        check_conv(case, "strip", lanes // width + case.pick(0, 1, 2, 5), width, width)


@pytest.mark.seeds(8, 100)
def test_group_norm(seed):
    case = Case(seed)
    groups, share = case.pick(1, 3, 35), case.pick(1, 2, 5)
    x, layout = case.image(groups * share, [case.pick(1, 5, 8, 13) for _ in range(case.pick(1, 2, 3))])
    case.check(ops.group_norm(x, groups, epsilon=0.01, layout=layout), "pieces")


@pytest.mark.parametrize(("groups", "filters", "template"), [(1, 2, "conv1d/dot"), (16, 32, "group_conv1d/strip")])
def test_they_are_chosen_by_default(rng, groups, filters, template):
    x, w = tw.placeholder((1, 32, 40)), tw.constant(random_array(rng, (filters, 32 // groups, 7)))
    with configs() as used:
        assert_matches_reference([x], ops.conv(x, w, groups=groups), [random_array(rng, x.shape)])
    assert f"cpu/{template}" in used


@pytest.mark.parametrize("template", ["conv2d/dot", "conv2d/planar", "conv2d_transpose/depthwise"])
def test_sizes_that_a_slice_has_capped(rng, template):
    x, w = tw.placeholder((1, 16, tw.dim("h"), tw.dim("w"))), tw.placeholder((2, 16, 3, 3))
    cropped, arrays = ops.slice(x, [0, 0], [9, 50], axis=[2, 3]), [random_array(rng, (1, 16, 11, 13))]
    arrays.append(random_array(rng, w.shape))
    if "transpose" in template:
        y = ops.conv_transpose(cropped, tw.constant(random_array(rng, (16, 1, 2, 2))), stride=2, groups=16)
    else:
        y = ops.conv(cropped, w if "planar" in template else tw.constant(arrays[1]), padding=1)
    with configs() as used:
        assert_matches_reference([x, w], y, arrays)
    assert f"cpu/{template}" in used


@pytest.mark.parametrize("length", [16, 24, 21, tw.dim("n")], ids=str)
def test_lanes_that_pick_from_one_vector_stay_inside_the_buffer(cpu, rng, length):
    x, data = tw.placeholder((3, length)), random_array(rng, (3, length if isinstance(length, int) else 21))
    doubled = ops.resize(x, [None, 2 * length], coordinates="asymmetric", rounding="floor")
    assert_matches_reference([x], [doubled, ops.flip(x, 1), ops.pad(ops.flip(x, 1), [(1, 1), (0, 0)])], [data], cpu)


@pytest.mark.seeds(4, 40)
def test_wide_depthwise_windows(seed):
    case = Case(seed)
    window = [2, case.pick(8, 13, 31, 33)][case.pick(0, 1) :]
    x, layout = case.image(19, [size + case.pick(1, 12) for size in window])
    w = case.weights([19, 1, *window] if layout[1] == "C" else [*window, 1, 19])
    case.check(ops.conv(x, w, groups=19, layout=layout, stride=case.pick(1, 2), padding=case.pick(0, "SAME")), "direct")
