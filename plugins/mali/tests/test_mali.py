import re

import pytest

import gpu_suite
import tilewright as tw
from exactness import check_marked_cells
from support import assert_matches_reference, compiled, random_array
from tilewright import ops


@pytest.mark.conformance("mali", only="template/mali", samples=(4, 50))
@pytest.mark.conformance("mali", only=["op", "symbolic", "fusion", "model"], samples=(1, 50), every=19)
def test_conformance(case):
    case.run()


@pytest.mark.conformance("mali", only="template/mali", samples=(2, 8), every=2, device="oclgrind", small=True)
def test_oclgrind_finds_nothing(case):
    case.run()


class TestMali(gpu_suite.Suite):
    target = "mali"
    models = {
        "minilm": ["mali/dense/direct"],
        "mobilenetv2": ["mali/conv2d/spatial_pack", "mali/depthwise_conv2d/direct", "mali/dense/direct"],
        "resnet18": ["mali/conv2d/spatial_pack", "mali/conv2d/winograd", "mali/dense/direct"],
    }


def test_no_template_uses_local_memory(device, rng):
    x = y = tw.placeholder((1, 64, 28, 28))
    for shape, groups in [((64, 64, 3, 3), 1), ((64, 1, 3, 3), 64), ((32, 64, 1, 1), 1)]:
        y = ops.conv(y, tw.constant(random_array(rng, shape)), padding=1, groups=groups)
    source = compiled([x], ops.dense(y, tw.constant(random_array(rng, (16, 30)))), "mali", device).code["source"]
    assert b"float4" in source
    assert b"__local" not in source


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize(("height", "width", "padding"), [(7, 9, 0), (21, 3, 0), (3, 21, 2)])
def test_winograd_extends_the_input_for_a_partial_last_tile(device, rng, tile, height, width, padding):
    x = tw.placeholder((1, 8, height, width))
    y = ops.conv(x, tw.constant(random_array(rng, (8, 8, 3, 3))), padding=padding)
    options = {"template": "winograd", "config": {"tile": tile}, "device": device}
    assert_matches_reference([x], y, [random_array(rng, x.shape)], "mali", 5e-4, **options)


@pytest.mark.parametrize("tile", [2, 4])
def test_winograd_keeps_a_marked_cell_in_the_windows_that_hold_it(device, rng, tile):
    x, w = tw.placeholder((2, 9, tw.dim("height"), 13)), random_array(rng, (10, 9, 3, 3)) / 9
    options = {"template": "winograd", "config": {"tile": tile}, "device": device}
    check_marked_cells(rng, tw.build([x], ops.conv(x, tw.constant(w), padding=1), "mali", **options), (2, 9, 11, 13), w)


@pytest.mark.parametrize("height", [27, tw.dim("height")], ids=str)
def test_winograd_skips_the_direct_sums_of_a_safe_tile(device, rng, height):
    x = tw.placeholder((1, height, 29, 64))
    y = ops.conv(x, tw.constant(random_array(rng, (64, 64, 3, 3))), padding=1, layout="NHWC", weight_layout="OIHW")
    kernels = compiled([x], y, "mali", device).code["source"].split(b"void kernel")[1:]
    assert len(kernels) == 5
    assert re.search(rb"break;\s+for \(int kh", kernels[-1])


def test_winograd_declines_a_stride(device):
    x, w = tw.placeholder((1, 8, 9, 9)), tw.placeholder((8, 8, 3, 3))
    with pytest.raises(tw.Error, match="only a 3x3 window at stride 1"):
        tw.build([x, w], ops.conv(x, w, stride=2), "mali", template="winograd", device=device)
