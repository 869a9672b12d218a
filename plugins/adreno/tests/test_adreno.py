import numpy as np
import pytest

import gpu_suite
import tilewright as tw
from support import assert_matches_reference, compiled, configs, random_array
from tilewright import ops
from tilewright_adreno.plugin import ADRENO


@pytest.mark.conformance("adreno", only="fusion/random", samples=(12, 150))
@pytest.mark.conformance("adreno", only="template/adreno", samples=(4, 50))
@pytest.mark.conformance("adreno", only=["op", "symbolic", "fusion", "model"], every=19)
def test_conformance(case):
    case.run()


@pytest.mark.conformance("adreno", only="template/adreno", samples=(2, 8), every=2, device="oclgrind", small=True)
def test_oclgrind_finds_nothing(case):
    case.run()


class TestAdreno(gpu_suite.Suite):
    target = "adreno"
    models = {
        "minilm": ["adreno/dense/direct"],
        "resnet18": ["adreno/conv2d", "adreno/max_pool/direct", "adreno/dense/direct"],
        "mobilenetv2": ["adreno/conv2d", "adreno/depthwise_conv2d/direct"],
    }


def eight_loops(x, w, name, lanes=4):
    c, i, j = tw.reduce_axis(8), tw.reduce_axis(3), tw.reduce_axis(2)

    def element(n, o, row, column, lane):
        return tw.sum(w[o, c, i, j, lane] * x[n, c // 4, row + i, column + j, c % 4], over=[c, i, j])

    return tw.compute((1, 3, 5, 7, lanes), element, name=name)


def test_the_rule_goes_by_structure_and_not_by_name(device, rng):
    x, w, k = tw.placeholder((1, 2, 7, 8, 4)), tw.placeholder((3, 8, 3, 2, 4)), tw.reduce_axis(4)
    i, j = tw.reduce_axis(2), tw.reduce_axis(2)
    name = "conv2d_NCHWc"
    for y, fits in [
        (eight_loops(x, w, "anything"), True),
        (eight_loops(x, w, name, lanes=3), False),
        (tw.compute((3, 8), lambda a, b: tw.sum(w[a, b, 0, 0, k] * x[0, 0, 0, b, k], over=k), name=name), False),
        (tw.compute(x.shape, lambda *at: tw.sum(x[at] * w[0, k, i, j, 0], over=[k, i, j]), name=name), False),
        (
            tw.compute(x.shape, lambda *at: tw.max(x[0, 0, 0, 0, k] * w[0, k, i, j, at[4]], over=[k, i, j]), name=name),
            False,
        ),
    ]:
        with configs() as used:
            arrays = [random_array(rng, tensor.shape) for tensor in (x, w)]
            assert_matches_reference([x, w], ops.relu(y), arrays, "adreno", device=device)
        assert ("adreno/conv2d" in used) == fits


def conv(rng, x, filters, groups=1, window=3):
    w = tw.constant(random_array(rng, (filters, x.shape[1] // groups, window, window)) / 4)
    return ops.relu(
        ops.bias_add(ops.conv(x, w, padding="SAME", groups=groups), tw.constant(random_array(rng, [filters])))
    )


def test_blocks_and_textures_last_from_the_first_layer_to_the_last(device, rng):
    x = tw.placeholder((1, 3, 10, 9))
    a = ops.max_pool(conv(rng, x, 8), 2)
    b = ops.add(conv(rng, conv(rng, a, 8, groups=8), 8), a)
    c = ops.multiply(b, ops.sigmoid(conv(rng, ops.global_avg_pool(b), 8, window=1)))
    y = conv(rng, ops.pad(ops.concat([c, conv(rng, c, 4)], 1), [(0, 0), (0, 0), (1, 0), (0, 1)]), 5)
    assert_matches_reference([x], y, [random_array(rng, x.shape)], "adreno", device=device)

    (phase,) = compiled([x], y, "adreno", device).plan.phases
    assert not [step.label for step in phase.steps if "transform" in step.label or "transpose" in step.label]
    convolutions = [step for step in phase.steps if "conv2d" in step.label][1:-2]  # The last has two launches.
    assert len(convolutions) == 4
    for step in convolutions:
        assert [place for place in step.arguments if place.texture is None and place.bytes.const > 32] == [], step.label


@pytest.mark.parametrize(
    ("shape", "texture"),
    [
        ((1, 2, 8192, 3, 4), (16384, 3)),
        ((1, 2, 8193, 2, 4), None),
        ((1, 3, 8192, 2, 4), (3, 16384)),
        ((16384, 2, 2, 2, 4), (16384, 8)),
        ((16385, 2, 2, 2, 4), None),
    ],
)
def test_a_texture_is_chosen_only_if_both_sides_fit(shape, texture):
    assert ADRENO.texture_for(shape, tw.DType.FLOAT32) == texture


@pytest.mark.parametrize(("width", "is_texture"), [(16384, True), (16385, False)])
def test_either_side_of_the_image_limit_runs(device, rng, width, is_texture):
    x = tw.placeholder((1, 3, 2, width))
    y = conv(rng, conv(rng, x, 8), 3)
    (phase,) = compiled([x], y, "adreno", device).plan.phases
    assert (phase.steps[0].arguments[-1].texture is not None) == is_texture
    assert_matches_reference([x], y, [random_array(rng, x.shape)], "adreno", device=device)


def test_halves_are_in_textures_too(device, rng):
    x = tw.placeholder((1, 4, 6, 6))
    y, data = conv(rng, conv(rng, x, 8), 3), random_array(rng, x.shape)
    error = np.abs(tw.build([x], y, "adreno", device=device, precision="float16")(data) - tw.build([x], y)(data)).max()
    assert 1e-5 < error < 2e-2
