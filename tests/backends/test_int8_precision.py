"""`precision="int8"` quantises a float model's products where that gains, with no calibration."""

import numpy as np
import pytest
from onnx import helper

import tilewright as tw
from support import CPU_TARGETS, assert_close, configs, distance, onnx_model, random_array, run_onnxruntime
from tilewright import ops
from tilewright.compiler.models import compile_afresh
from tilewright.runtime.options import Options

QUANTISED = "cpu/block_dense/panels"


@pytest.fixture
def avx2():
    if "cpu:x86-64-v3" not in CPU_TARGETS:
        pytest.skip("this processor has no AVX2")
    return "cpu:x86-64-v3"


def layer(weights, target="cpu", dtype="float32"):
    x = tw.placeholder((tw.dim("rows"), weights.shape[1]), dtype)
    with configs() as used:
        kernel = tw.build([x], ops.dense(x, tw.constant(weights.astype(dtype))), target, precision="int8")
    return kernel, QUANTISED in used


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.long)])
def test_a_row_is_close_and_depends_on_no_other(avx2, dtype, rng):
    weights = random_array(rng, (501, 377)) * rng.uniform(0.01, 1, (501, 1))
    kernel, is_quantised = layer(weights, avx2, dtype)
    assert is_quantised
    data = random_array(rng, (70, 377), dtype)
    data[5] *= 50
    data[6, 100] = np.nan
    got = kernel(data)
    assert np.isnan(got[6]).all()
    for row in (0, 5, 69):
        assert 1e-3 < distance(got[row].astype(float), data[row].astype(float) @ weights.T) < 0.02
        assert_close(kernel(data[row : row + 1]), got[row : row + 1], 0)
    assert_close(kernel(data[:3]), got[:3], 0)


def test_an_outlier_spoils_only_its_block_and_a_nan_weight_only_its_column(rng):
    weights = random_array(rng, (512, 256))
    weights[:, 32:64] = 0
    weights[7, 200] = np.nan
    weights[8] = 0
    weights[9, 100] = 1e20
    data = random_array(rng, (3, 256))
    data[:, 40] = 1e25
    data[:, 96:128] = 0
    kernel, is_quantised = layer(weights)
    got = kernel(data)
    want = data.astype(float) @ weights.T
    assert is_quantised
    assert np.array_equal(np.isnan(got), np.isnan(want))
    assert not got[:, 8].any()
    assert distance(got[:, 9:].astype(float), want[:, 9:]) < 0.02


@pytest.mark.parametrize("shape", [(10, 512), (512, 9)])
def test_a_layer_that_would_gain_nothing_stays_float(shape, rng):
    weights = random_array(rng, shape)
    kernel, is_quantised = layer(weights)
    data = random_array(rng, (5, shape[1]))
    assert not is_quantised
    assert_close(kernel(data), data @ weights.T)


@pytest.mark.parametrize(
    ("image", "filters", "attributes"),
    [
        ((2, 64, "h", "w"), (510, 64, 3, 2), {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 3]}),
        pytest.param((1, 250, 5, 7), (510, 250, 1, 1), {}, marks=pytest.mark.long),
        pytest.param((1, 256, 9, 7), (510, 256, 1, 1), {"strides": [2, 2]}, marks=pytest.mark.long),
        pytest.param(("n", 96, "w"), (510, 96, 5), {"auto_pad": "SAME_UPPER"}, marks=pytest.mark.long),
    ],
)
def test_convolutions_take_it(image, filters, attributes, rng):
    nodes = [helper.make_node("Conv", ["x", "w", "b"], ["z"], **attributes), helper.make_node("Relu", ["z"], ["y"])]
    model = onnx_model(nodes, {"x": image}, weights={"w": random_array(rng, filters), "b": random_array(rng, (510,))})
    with configs() as used:
        compiled = tw.compile(model, precision="int8")
    assert QUANTISED in used
    for size in (3, 11):
        feeds = {"x": random_array(rng, [size if isinstance(each, str) else each for each in image])}
        assert 1e-3 < distance(compiled.run(feeds)["y"], run_onnxruntime(model, feeds)[0]) < 0.02


def test_shared_weights_are_stored_once_in_a_quarter_of_the_room(rng):
    weights = random_array(rng, (512, 512)) / 20
    nodes = [helper.make_node("MatMul", [x, "w"], [y]) for x, y in ("xh", "hy")]
    model = onnx_model(nodes, {"x": (3, 512)}, weights={"w": weights})
    artifact = compile_afresh(model, Options("cpu", 2, precision="int8"), None, None)
    data = random_array(rng, (3, 512))
    assert artifact.weights.size < 0.28 * weights.nbytes
    assert distance(artifact.open(None).run({"x": data})["y"], data @ weights @ weights) < 0.03


def test_every_target_takes_it(cpu, rng):
    weights = random_array(rng, (300, 200))
    data = random_array(rng, (9, 200))
    assert distance(layer(weights, cpu)[0](data), data @ weights.T) < 0.02
