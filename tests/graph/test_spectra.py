"""The phase of a spectrum, as PyTorch exports it."""

import numpy as np
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, onnx_model, random_array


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
