"""Resize and ConvTranspose whose scales, sizes, crops and pads are known only at run time, against ONNX Runtime."""

import numpy as np
import pytest
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, configs, onnx_model, pick, random_array, run_onnxruntime

_COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
_ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def check(nodes, inputs, feeds, target, weights=None, opset=19):
    """Compile once, and compare the result of each Resize or ConvTranspose for each of the feeds."""
    outputs = [node.output[0] for node in nodes if node.op_type in ("Resize", "Upsample", "ConvTranspose")]
    model = onnx_model(nodes, inputs, outputs, weights, opset)
    compiled = tw.compile(model, target)
    for feed in feeds:
        with configs() as scheduled:
            results = compiled.run(feed)
        assert not scheduled  # Nothing is compiled again for the values.
        for (name, got), want in zip(results.items(), run_onnxruntime(model, feed), strict=True):
            assert_close(got, want, 2e-4, f"{name} of {feed['x'].shape}")
    return compiled


def resize(*inputs, **attributes):
    """A Resize node whose result is named for its attributes."""
    return make_node("Resize", inputs, [" ".join(map(str, [*inputs, *attributes.values()]))], **attributes)


@pytest.mark.seeds(1, 24)
def test_scales_from_an_input(target, seed):
    rng = np.random.default_rng(seed)
    filters = [
        {"nearest_mode": pick(rng, *_ROUNDINGS)},
        {"mode": pick(rng, "linear", "cubic"), "antialias": 1 - seed % 2},
    ]
    nodes = [
        resize("x", "", "scales", axes=[3, 2], coordinate_transformation_mode=pick(rng, *_COORDINATES), **each)
        for each in filters
    ]
    feeds = [
        {"x": random_array(rng, (batch, 3, *rng.integers(7, 30, 2))), "scales": np.float32(scales)}
        for batch, scales in [(2, rng.uniform(0.3, 0.9, 2)), (1, rng.uniform(1.2, 3, 2)), (1, (1, 0.6)), (0, (2, 2))]
    ]
    check(nodes, {"x": ("batch", 3, "h", "w"), "scales": (2,)}, feeds, target)


@pytest.mark.long
def test_a_scale_for_every_axis_between_convolutions(target, rng):
    nodes = [
        make_node("Conv", ["x", "w"], ["features"]),
        make_node("Resize", ["features", "", "scales"], ["resized"], mode="linear"),
        make_node("ConvTranspose", ["resized", "w"], ["y"]),
    ]
    feeds = [
        {"x": random_array(rng, (2, 3, 5, 7)), "scales": np.float32([1, 1, *pair])} for pair in [(2, 1.7), (0.5, 1)]
    ]
    check(nodes, {"x": (2, 3, 5, 7), "scales": (4,)}, feeds, target, {"w": random_array(rng, (16, 3, 1, 1))})


def test_a_ratio_of_shapes_leaves_the_batch_and_the_channels_known(target, rng):
    nodes = [
        make_node("Shape", ["x"], ["old"]),
        make_node("Shape", ["like"], ["new"]),
        make_node("Cast", ["old"], ["below"], to=1),
        make_node("Cast", ["new"], ["above"], to=1),
        make_node("Div", ["above", "below"], ["scales"]),
        resize("x", "scales"),  # Before opset 11, an axis that shrinks rounds its positions up.
    ]
    feeds = [
        {"x": random_array(rng, (2, 3, *old)), "like": random_array(rng, (2, 3, *new))}
        for old, new in [((13, 19), (25, 38)), ((10, 7), (6, 31)), ((41, 47), (1, 3))]
    ]
    compiled = check(nodes, {"x": ("n", 3, "h", "w"), "like": ("n", 3, "H", "W")}, feeds, target, opset=10)
    assert str(compiled.outputs[0]).split("float32")[1].startswith("[n, 3, ")


def test_an_open_size_is_scaled_in_float32(rng):
    """In float32, 60 * 1.05 is under 63, although 100 * 0.7 is 70."""
    weights = {str(scale): np.float32([1, scale]) for scale in (1.05, 0.7, 1 / 3, 1 / 300, 0.123456)}
    nodes = [resize("x", "", name, mode="linear") for name in weights]
    feeds = [{"x": np.linspace(0, 1, length, dtype="f")[None]} for length in (0, 60, 100, 299, 900)]
    check(nodes, {"x": (1, "length")}, feeds, "cpu", weights)


def test_sizes_aspect_ratios_and_crops_from_inputs(target, rng):
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    nodes = [
        resize("x", "", "", "box", axes=[2, 3], mode="cubic"),
        resize("x", "", "", "box", axes=[2, 3], mode="linear", keep_aspect_ratio_policy="not_larger"),
        resize("x", "", "", "box", axes=[2, 3], keep_aspect_ratio_policy="not_smaller"),
        resize("x", "roi", "scales", axes=[2, 3], mode="linear", **crop),
        resize("x", "", "scales", axes=[2, 3], **crop),
    ]
    feeds = [
        {
            "x": random_array(rng, (1, 2, *sides)),
            "box": np.array(box),
            "roi": rng.uniform([-0.2, 0, 0.6, 0.6], [0.4, 0.4, 1, 1.3]).astype("f"),
        }
        for sides, box in [((6, 12), (23, 14)), ((37, 9), (11, 5))]
    ]
    check(nodes, feeds[0] | {"x": (1, 2, "h", "w")}, feeds, target, {"scales": np.float32([1.5, 0.75])})


@pytest.mark.parametrize("scale", [0, -1, np.inf, np.nan])
def test_a_bad_scale_fails_the_run(scale):
    model = tw.compile(onnx_model([make_node("Resize", ["x", "", "scale"], ["y"])], {"x": (4,), "scale": (1,)}))
    with pytest.raises(tw.Error, match="a scale must be positive and finite"):
        model.run({"x": np.ones(4, "f"), "scale": np.float32([scale])})


@pytest.mark.parametrize("dtype", ["uint8", pytest.param("int32", marks=pytest.mark.long)])
def test_integers_are_interpolated(target, rng, dtype):
    x = rng.integers(0 if dtype == "uint8" else -256, 256, (1, 2, 7, 9)).astype(dtype)
    x[0, 1] = 255
    weights = {"double": np.float32([1, 1, 2, 2]), "sizes": np.array([1, 2, 13, 23])}
    nodes = [
        resize("x", "", "double", mode="linear"),
        resize("x", "", "", "sizes", mode="linear"),
        resize("x", "", "", "sizes", mode="linear", antialias=1),
    ]
    model = onnx_model(nodes, {"x": x}, [node.output[0] for node in nodes], weights, 19)
    doubled, *others = tw.compile(model, target).run({"x": x}).values()
    exact, *wants = run_onnxruntime(model, {"x": x})
    assert_close(doubled, exact)
    for got, want in zip(others, wants, strict=True):
        assert got.dtype == dtype
        assert abs(got - want.astype(int)).max() <= 1
        assert (got[0, 1] == 255).all()  # Rounding errors do not darken an even image.


def test_conv_transpose_to_a_shape_from_open_sizes(target, rng):
    weights = {"w": random_array(rng, (2, 3, 3, 1)), "b": random_array(rng, 3)}
    cases = [{"output_shape": [7, 8]}, {"output_shape": [8, 7], "auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}]
    nodes = [make_node("ConvTranspose", ["x", "w", "b"], [str(each)], strides=[2, 3], **each) for each in cases]
    feeds = [{"x": random_array(rng, (1, 2, *sides))} for sides in [(3, 3), (4, 5), (6, 4)]]
    compiled = check(nodes, {"x": (1, 2, "h", "w")}, feeds, target, weights, opset=10)
    with pytest.raises(tw.Error, match="a stride or more larger"):
        compiled.run({"x": random_array(rng, (1, 2, 2, 3))})
