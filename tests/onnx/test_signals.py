"""Fourier transforms, mel weights, determinants, and trigonometry in float64."""

import math

import numpy as np
import pytest
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, onnx_model, run_onnxruntime
from tilewright.compiler.models import as_graph
from tilewright.graph.fold import fold_constants
from tilewright.testing.draw import random_array


def as_complex(x):
    return x[..., 0].astype(float) + (1j * x[..., 1].astype(float) if x.shape[-1] == 2 else 0)


def assert_near(got, want, tolerance=4e-7):
    """The default is a few roundings of float32, which ONNX Runtime's error exceeds at all but short lengths."""
    assert got.shape == (*want.shape, 2 if np.iscomplexobj(want) else 1)
    assert np.linalg.norm(as_complex(got) - want) <= tolerance * np.linalg.norm(want)


def dft(shape, length=None, **attributes):
    weights = {} if length is None else {"length": np.array(length)}
    return onnx_model([make_node("DFT", ["x", *weights], ["y"], **attributes)], {"x": shape}, weights=weights)


def check_length(length, target, rng):
    x = random_array(rng, (5, length, 2))
    assert_near(tw.compile(dft(x), target).run({"x": x})["y"], np.fft.fft(as_complex(x)))


@pytest.mark.parametrize("length", [20, 594])
def test_a_fixed_length_is_transformed_to_the_accuracy_of_float32(length, target, rng):
    check_length(length, target, rng)


@pytest.mark.long
@pytest.mark.parametrize("length", [*range(1, 18), 169, 400, 512, 513, 1022, 4096, 7680, 65537, 1 << 18])
def test_many_more_fixed_lengths(length, target, rng):
    check_length(length, target, rng)


def test_one_compile_serves_any_length_and_step_from_data(target, rng):
    node = make_node("STFT", ["x", "step", "", "length"], ["y"], onesided=0)
    sizes = {"step": np.array(1), "length": np.array(1)}
    model = tw.compile(onnx_model([node], {"x": ["batch", "n", 2], **sizes}), target)
    x = random_array(rng, (2, 300, 2))
    for length, step in [(1, 100), (31, 13), (64, 64), (300, 1)]:
        frames = np.lib.stride_tricks.sliding_window_view(as_complex(x), length, 1)[:, ::step]
        assert_near(model.run({"x": x, "step": np.array(step), "length": np.array(length)})["y"], np.fft.fft(frames))
    for length, step, message in [(0, 1, "length must be from 1"), (8, 0, "must be positive"), (301, 1, "shorter")]:
        with pytest.raises(tw.Error, match=message):
            model.run({"x": x, "step": np.array(step), "length": np.array(length)})


def test_inverse_onesided_cut_and_padded_transforms_on_any_axis(target, rng):
    feeds = {"real": random_array(rng, (3, 9, 5, 1)), "complex": random_array(rng, (3, 9, 5, 2))}
    cases = [
        ("real", 8, 1, {"onesided": 1}, np.fft.rfft),
        ("real", 9, 2, {"inverse": 1}, np.fft.ifft),
        ("complex", 8, 1, {"inverse": 1}, np.fft.ifft),
        ("complex", 8, 2, {"inverse": 1, "onesided": 1}, np.fft.irfft),
        ("complex", 9, 0, {"inverse": 1, "onesided": 1}, np.fft.irfft),
    ]
    nodes = [
        make_node("DFT", [name, f"length{length}"], [f"y{n}"], axis=axis, **attributes)
        for n, (name, length, axis, attributes, _) in enumerate(cases)
    ]
    file = onnx_model(nodes, feeds, [x.output[0] for x in nodes], {"length8": np.array(8), "length9": np.array(9)})
    results = tw.compile(file, target).run(feeds)
    for got, (name, length, axis, _, function) in zip(results.values(), cases, strict=True):
        signal = as_complex(feeds[name])
        assert_near(got, function(signal.real if name == "real" else signal, length, axis))


def test_a_windowed_signal_of_two_axes_and_open_length(target, rng):
    weights = {"step": np.array(5), "window": np.hanning(20).astype("float32")}
    file = onnx_model([make_node("STFT", ["x", "step", "window"], ["y"])], {"x": ["batch", "n"]}, weights=weights)
    model = tw.compile(file, target)
    for shape in [(1, 21), (2, 333)]:
        feeds = {"x": random_array(rng, shape)}
        assert_close(model.run(feeds)["y"], run_onnxruntime(file, feeds)[0])


def test_an_open_last_axis_is_real_or_complex_at_each_run(rng):
    weights = {"step": np.array(1), "window": random_array(rng, (34,))}
    file = onnx_model([make_node("STFT", ["x", "step", "window"], ["y"])], {"x": [2, 40, "parts"]}, weights=weights)
    model = tw.compile(file, "reference")
    for parts in (1, 2):
        x = random_array(rng, (2, 40, parts))
        frames = np.lib.stride_tricks.sliding_window_view(as_complex(x), 34, 1)
        spectra = model.run({"x": x})["y"]
        assert_near(spectra, np.fft.fft(frames * weights["window"])[..., :18])
        assert spectra[:, :, [0, 17], 1].any() == (parts == 2)
    with pytest.raises(tw.Error, match="must be 1 for real or 2 for complex"):
        model.run({"x": random_array(rng, (2, 40, 3))})


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-15), ("float16", 4e-4)])
def test_a_transform_has_the_accuracy_of_its_type(dtype, tolerance, rng):
    x = rng.standard_normal((1, 19, 2)).astype(dtype)
    got = tw.compile(dft(x)).run({"x": x})["y"]
    assert got.dtype == dtype
    assert_near(got, np.fft.fft(as_complex(x)), tolerance)


@pytest.mark.parametrize("length", [401, "n"])
def test_a_float32_transform_needs_no_float64_at_run_time(length):
    graph = fold_constants(as_graph(dft(["batch", length, 1]), None))
    assert "float64" not in str(graph)


def test_mel_weights_are_those_of_onnx_runtime(target):
    names = ["bands", "length", "rate", "lowest", "highest"]
    cases = [(80, 400, 16000, 0, 8000), (8, 16, 8192, 0, 4096), (23, 511, 22050, 125, 7600)]
    feeds = [
        dict(zip(names, [*map(np.array, case[:3]), *map(np.array, np.float32(case[3:]))], strict=True))
        for case in cases
    ]
    file = onnx_model([make_node("MelWeightMatrix", names, ["y"])], feeds[0])
    model = tw.compile(file, target)
    for each in feeds:
        assert_close(model.run(each)["y"], run_onnxruntime(file, each)[0], 1e-6)


def test_determinants_of_any_size_are_found_with_pivoting(target, rng):
    model = tw.compile(onnx_model([make_node("Det", ["x"], ["y"])], {"x": ["batch", "n", "n"]}), target)
    for size in (0, 1, 2, 13):
        x = (random_array(rng, (5, size, size)) + 6 * rng.permutation(np.eye(size))).astype("float32")
        x[0] = np.eye(size)[::-1]
        x[1, :, :1] = 0
        assert_close(model.run({"x": x})["y"], np.linalg.det(x))


def test_sines_cosines_and_tangents_of_float64_are_within_a_few_ulps_at_any_size(target, rng):
    special = [0.0, -0.0, 5e-324, math.pi / 4, np.finfo(float).max, math.inf, math.nan]
    spread = np.ldexp(rng.uniform(-1, 1, 2100), np.arange(-1076, 1024))
    x = np.concatenate([special, spread, rng.uniform(-7, 7, 1000), np.arange(-300, 300) * math.pi / 2])
    nodes = [make_node(op, ["x"], [op.lower()]) for op in ("Sin", "Cos", "Tan")]
    model = tw.compile(onnx_model(nodes, {"x": x}, ["sin", "cos", "tan"]), target)
    results = model.run({"x": x})
    is_finite = np.isfinite(x)
    for name, got in results.items():
        want = np.array([*map(getattr(math, name), x[is_finite])])
        assert np.isnan(got[~is_finite]).all()
        np.testing.assert_array_max_ulp(got[is_finite], want, 4 if name == "tan" else 2)
        np.testing.assert_array_equal(np.signbit(got[is_finite]), np.signbit(want))

    # No float64 is nearer to a multiple of a right angle than this one, at which C libraries lose some digits.
    hardest = np.full_like(x, math.ldexp(6381956970095103, 797))
    np.testing.assert_array_max_ulp(model.run({"x": hardest})["cos"][0], -4.687165924254628e-19, 2)


def test_a_product_may_be_followed_by_more_functions_than_fit_its_kernel(rng):
    functions = ["Sin", "Cos", "Sin", "Tanh", "Exp", "Log", "Erf"]
    nodes = [make_node("MatMul", ["x", "w"], ["0"])]
    nodes += [make_node(op, [str(n)], [str(n + 1)]) for n, op in enumerate(functions)]
    feeds = {"x": random_array(rng, (5, 64))}
    file = onnx_model(nodes, feeds, ["7"], {"w": random_array(rng, (64, 32)) / 8})
    assert_close(tw.compile(file).run(feeds)["7"], run_onnxruntime(file, feeds)[0])
