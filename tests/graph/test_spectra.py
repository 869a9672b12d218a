"""The phase of a spectrum, as PyTorch exports it."""

import numpy as np
import pytest
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, onnx_model, random_array, run_onnxruntime


def test_the_phase_of_an_empty_frequency_is_zero_and_any_other_zero_over_zero_is_nan(target, rng):
    nodes = [
        make_node("DFT", ["x"], ["spectrum"]),
        make_node("Gather", ["spectrum", "zero"], ["real"], axis=2),
        make_node("Gather", ["spectrum", "one"], ["imaginary"], axis=2),
        make_node("Div", ["imaginary", "real"], ["slope"]),
        make_node("Atan", ["slope"], ["phase"]),
        make_node("Div", ["x", "x"], ["ratio"]),
        make_node("Atan", ["ratio"], ["other"]),
    ]
    x = np.stack([np.ones(4, "f"), np.zeros(4, "f"), random_array(rng, (4,))])[..., None]
    model = onnx_model(nodes, {"x": x}, ["phase", "other"], {"zero": np.array(0), "one": np.array(1)})
    got = tw.compile(model, target).run({"x": x})
    spectrum = np.fft.fft(x[2, :, 0])
    assert_close(got["phase"], np.float32([[0] * 4, [0] * 4, np.arctan(spectrum.imag / spectrum.real)]))
    assert np.isnan(got["other"][1]).all()


@pytest.mark.parametrize(("length", "phase"), [(6, np.pi), (4, -np.pi)])
def test_the_phase_of_a_negative_mean_has_the_sign_that_onnx_runtime_gives_it(target, rng, length, phase):
    nodes = [
        make_node("DFT", ["x"], ["spectrum"]),
        make_node("Gather", ["spectrum", "first"], ["real"], axis=2),
        make_node("Gather", ["spectrum", "second"], ["imaginary"], axis=2),
        make_node("Div", ["imaginary", "real"], ["slope"]),
        make_node("Atan", ["slope"], ["angle"]),
        make_node("Greater", ["imaginary", "zero"], ["is_above"]),
        make_node("Add", ["angle", "pi"], ["above"]),
        make_node("Sub", ["angle", "pi"], ["below"]),
        make_node("Where", ["is_above", "above", "below"], ["left"]),
        make_node("Less", ["real", "zero"], ["is_left"]),
        make_node("Where", ["is_left", "left", "angle"], ["y"]),
    ]
    feeds = {"x": random_array(rng, (5, length, 1)) - 4}
    weights = {"first": np.array(0), "second": np.array(1), "zero": np.float32(0), "pi": np.float32(np.pi)}
    model = onnx_model(nodes, feeds, weights=weights)
    got = tw.compile(model, target).run(feeds)["y"]
    assert_close(got[:, 0], np.full(5, phase, np.float32))
    assert_close(got[:, :2], run_onnxruntime(model, feeds)[0][:, :2])
