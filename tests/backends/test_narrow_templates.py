"""The templates for few filters, small groups and wide windows: when they are chosen, and odd sizes."""

import pytest

import tilewright as tw
from support import CPU_TARGETS, assert_matches_reference, configs, random_array
from tilewright import ops
from tilewright.testing import Draw, layers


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
    draw = Draw(seed)
    window = [2, draw.pick(8, 13, 31, 33)][draw.pick(0, 1) :]
    x, layout = layers.image(draw, 19, [size + draw.pick(1, 12) for size in window])
    w = draw.weights([19, 1, *window] if layout[1] == "C" else [*window, 1, 19])
    y = ops.conv(x, w, groups=19, layout=layout, stride=draw.pick(1, 2), padding=draw.pick(0, "SAME"))
    with configs(draw.rng if seed % 4 else None):
        assert_matches_reference(draw.inputs, y, draw.arrays, draw.pick(*CPU_TARGETS), 3e-4, template="direct")
