"""Forms of the standard layers that few exporters write, but that ONNX Runtime runs."""

import pytest
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, onnx_model, random_array, run_onnxruntime


def check(target, nodes, x, open_axes, weights=None, opset=19):
    shape = [f"size{axis}" if axis in open_axes else size for axis, size in enumerate(x.shape)]
    model = onnx_model(nodes, {"x": shape}, [name for node in nodes for name in node.output], weights, opset)
    for got, want in zip(
        tw.compile(model, target).run({"x": x}).values(), run_onnxruntime(model, {"x": x}), strict=True
    ):
        assert_close(got, want)


@pytest.mark.parametrize(
    ("opset", "shape", "each", "outputs", "attributes"),
    [
        (15, (2, 3, 19), (3,), "ymv", {"training_mode": 1, "momentum": 0.7}),
        pytest.param(9, (5, 3), (3,), "ymvst", {}, marks=pytest.mark.long),
        (7, (2, 3, 5), (3, 5), "y", {"spatial": 0}),
        (15, (7,), (1,), "y", {}),
    ],
)
def test_batch_norm_in_training_and_by_cell(target, rng, opset, shape, each, outputs, attributes):
    weights = {name: rng.uniform(0.5, 2, each).astype("f") for name in ("scale", "bias", "mean", "variance")}
    node = make_node("BatchNormalization", ["x", *weights], list(outputs), **attributes)
    check(target, [node], random_array(rng, shape) + 2, [0], weights, opset)


@pytest.mark.parametrize("on", ["reference", pytest.param("cpu", marks=pytest.mark.long)])
def test_a_convolution_over_four_axes(on, rng):
    weights = {"w": random_array(rng, (6, 2, 3, 2, 1, 2)), "b": random_array(rng, 6)}
    pads = [2, 0, 0, 1, 1, 1, 0, 0]
    node = make_node("Conv", ["x", "w", "b"], ["y"], group=2, strides=[2, 1, 2, 1], dilations=[2, 1, 1, 1], pads=pads)
    check(on, [node], random_array(rng, (2, 4, 7, 3, 4, 5)), [0, 2], weights)


def test_a_pool_whose_window_is_longer_than_its_axis(target, rng):
    window = {"kernel_shape": [4, 2], "strides": [3, 2], "pads": [1, 0, 0, 0]}
    nodes = [
        make_node("MaxPool", ["x"], ["largest", "places"], **window),
        make_node("AveragePool", ["x"], ["mean"], **window),
        make_node("AveragePool", ["x"], ["with_pads"], **window, count_include_pad=1),
    ]
    check(target, nodes, random_array(rng, (1, 3, 2, 9)), [3])
