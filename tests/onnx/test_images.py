"""Resize, Pad, Split, ConvTranspose and the spatial norms against ONNX Runtime, over their attributes."""

import numpy as np
import pytest
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from support import assert_close, assert_gives, onnx_model, pick, random_array, run_onnxruntime


def check(nodes, x, weights, opset=19, outputs=("y",), open_axes=()):
    shape = [f"size{axis}" if axis in open_axes else size for axis, size in enumerate(x.shape)]
    model = onnx_model(nodes, {"x": shape}, outputs, weights, opset)
    wants = run_onnxruntime(model, {"x": x})
    for target in ("reference", "cpu"):
        for got, want in zip(tw.compile(model, target).run({"x": x}).values(), wants, strict=True):
            assert_close(got, want, 2e-4, f"{target}: {x.shape} {weights if len(nodes) == 1 else ''} {nodes}")


@pytest.mark.seeds(20, 150)
def test_resize(seed):
    rng = np.random.default_rng(seed)
    mode = pick(rng, "nearest", "nearest", "linear", "cubic")
    x = random_array(rng, (2, 3, *rng.integers(4, 10, 2 if mode == "cubic" else pick(rng, 1, 2, 2, 3))))
    coordinates = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": pick(rng, *coordinates),
        "nearest_mode": pick(rng, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        "cubic_coeff_a": pick(rng, -0.5, -0.75),
    }
    if seed % 2:
        inputs, given = ["x", "", "given"], np.float32([1, 1, *rng.choice([0.25, 0.5, 0.6, 1.5, 2, 3], x.ndim - 2)])
    else:
        inputs, given = ["x", "", "", "given"], np.array([2, 3, *rng.integers(1, 20, x.ndim - 2)])
    if rng.random() < 0.3:
        given, attributes["axes"] = given[:1:-1], list(range(x.ndim))[:1:-1]
    open_axes = pick(rng, (), (), (0, 2, 3))
    check([make_node("Resize", inputs, ["y"], **attributes)], x, {"given": given}, open_axes=open_axes)


@pytest.mark.seeds(16, 120)
def test_resize_with_filters_crops_and_kept_ratios(seed):
    rng = np.random.default_rng(seed)
    x, weights = random_array(rng, (2, 3, *rng.integers(5, 20, 2))), {"sizes": rng.integers(3, 20, 2)}
    attributes = [
        {"mode": pick(rng, "linear", "cubic"), "antialias": 1, "exclude_outside": pick(rng, 0, 1)},
        {"mode": "cubic", "exclude_outside": 1},
        {"mode": pick(rng, "nearest", "linear"), "coordinate_transformation_mode": "tf_crop_and_resize"},
        {"mode": "linear", "keep_aspect_ratio_policy": pick(rng, "not_larger", "not_smaller")},
    ][seed % 4]
    weights["roi"] = np.float32([*rng.uniform(-0.2, 0.4, 2), *rng.uniform(0.6, 1.2, 2)])
    node = make_node("Resize", ["x", "roi", "", "sizes"], ["y"], axes=[2, 3], extrapolation_value=9.0, **attributes)
    model = onnx_model([node], {"x": x.shape if seed % 4 == 3 else (2, 3, "h", "w")}, "y", weights, 19)
    # ONNX's reference shifts its window where a position rounds to a whole number, so it has only the other options.
    (want,) = run_onnxruntime(model, {"x": x}) if seed % 4 == 0 else ReferenceEvaluator(model).run(None, {"x": x})
    for target in ("reference", "cpu"):
        assert_close(tw.compile(model, target).run({"x": x})["y"], want, 2e-4, f"{target}: {attributes}")


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "rank"), [("nearest", 2), ("linear", 2), ("linear", 3), ("cubic", 2)])
def test_grid_sample(rng, mode, rank, padding):
    x = random_array(rng, (2, 3 if padding == "border" else 9, *[5, 7, 2][:rank]))
    grid = random_array(rng, (2, *[3, 19, 2][:rank], rank))
    grid = (
        grid.clip(-1, 1) if (mode, padding) == ("cubic", "border") else grid * 2
    )  # Runtimes differ on where to clamp.
    for corners in (0, 1):
        node = make_node("GridSample", ["x", "grid"], ["y"], mode=mode, padding_mode=padding, align_corners=corners)
        check([node], x, {"grid": grid}, 20, open_axes=(2, 3) if corners else ())


def test_a_wild_grid_or_box_reads_nothing_outside(target):
    x, grid, boxes = tw.placeholder((1, 1, 3, 3)), tw.placeholder((1, 1, 4, 2)), tw.placeholder((1, 4))
    data, places = np.ones(x.shape, "f"), np.float32([1e30, -1e30, np.inf, np.nan]).repeat(2).reshape(grid.shape)
    assert_gives(
        tw.build([x, grid], tw.ops.grid_sample(x, grid), target), [data, places], np.float32([[[[0, 0, 0, np.nan]]]])
    )
    kernel = tw.build([x, boxes], tw.ops.roi_align(x, boxes, tw.constant([0]), (2, 2)), target)
    with pytest.raises(tw.Error, match="bins of over 4096 cells"):
        kernel(data, np.float32([[0, 0, 1e30, 1]]))
    assert not kernel(data, np.full((1, 4), np.nan, "f")).any()


@pytest.mark.parametrize(("opset", "mode", "samples"), [(10, "avg", 0), (16, "avg", 0), (16, "avg", 3), (16, "max", 1)])
def test_roi_align(target, rng, opset, mode, samples):
    options = {"output_height": 3, "output_width": 5, "spatial_scale": 0.5, "mode": mode, "sampling_ratio": samples}
    shapes = {"x": (2, 3, "h", 11), "boxes": ("n", 4), "images": np.array([0])}
    model = onnx_model([make_node("RoiAlign", [*shapes], ["y"], **options)], shapes, opset=opset)
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "n"
    compiled = tw.compile(model, target)
    for count in (7, 0, 1):
        boxes = np.sort(rng.uniform(-6, 30, (count, 2, 2)), 1).reshape(count, 4).astype("f")
        feeds = {"x": random_array(rng, (2, 3, 13, 11)), "boxes": boxes, "images": rng.integers(0, 2, count)}
        assert_close(compiled.run(feeds)["y"], run_onnxruntime(model, feeds)[0])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_in_older_opsets(rng, mode):
    x, scales = random_array(rng, (1, 2, 4, 5)), np.float32([1, 1, 2, 1.5])
    check([make_node("Upsample", ["x"], ["y"], mode=mode, scales=scales.tolist())], x, {}, 7)
    check([make_node("Resize", ["x", "scales"], ["y"], mode=mode)], x, {"scales": scales}, 10)
    node = make_node(
        "Resize", ["x", "none", "none", "sizes"], ["y"], coordinate_transformation_mode="tf_half_pixel_for_nn"
    )
    check([node], x, {"none": np.float32([]), "sizes": np.array([1, 2, 8, 15])}, 11)


@pytest.mark.seeds(9, 60)
def test_pad_modes(seed):
    rng = np.random.default_rng(seed)
    mode, x = ("edge", "reflect", "wrap")[seed % 3], random_array(rng, (2, 5, 6, 19))
    pads = np.array([0, *rng.integers(-1, 4, 3), 0, *rng.integers(-1, 4, 3)])
    check([make_node("Pad", ["x", "pads"], ["y"], mode=mode)], x, {"pads": pads}, open_axes=pick(rng, (), (2, 3)))


@pytest.mark.parametrize(
    ("opset", "size", "attributes", "weights"),
    [
        (11, 7, {"split": [2, 0, 5]}, {}),
        (13, 7, {}, {"parts": np.array([1, 4, 2])}),
        (13, 9, {}, {}),
        (18, 7, {"num_outputs": 3}, {}),
    ],
)
def test_split(rng, opset, size, attributes, weights):
    node = make_node("Split", ["x", *weights], ["a", "b", "c"], axis=-2, **attributes)
    check([node], random_array(rng, (2, size, 5)), weights, opset, "abc", open_axes=() if opset == 11 else (1,))


@pytest.mark.seeds(12, 150)
def test_conv_transpose(seed):
    rng = np.random.default_rng(seed)
    rank, groups, channels = pick(rng, 1, 1, 2, 2, 3), pick(rng, 1, 1, 3), pick(rng, 1, 2, 9)
    strides, filters = [pick(rng, 1, 2, 3) for _ in range(rank)], pick(rng, 1, 3, 18)
    window, sizes = [stride + pick(rng, 0, 1, 2) for stride in strides], rng.integers(4, 8, rank)
    attributes = pick(
        rng,
        {"pads": rng.integers(0, 3, 2 * rank).clip(0, 1).tolist(), "dilations": [pick(rng, 1, 2) for _ in window]},
        {"output_padding": [stride - 1 for stride in strides], "auto_pad": pick(rng, "VALID", "SAME_UPPER")},
        {"auto_pad": pick(rng, "SAME_UPPER", "SAME_LOWER")},
        {"output_shape": (sizes * strides - 1).tolist(), "auto_pad": pick(rng, "NOTSET", "SAME_UPPER")},
    )
    weights = {"w": random_array(rng, (groups * channels, filters, *window)), "b": random_array(rng, groups * filters)}
    node = make_node("ConvTranspose", ["x", "w", "b"], ["y"], strides=strides, group=groups, **attributes)
    check([node], random_array(rng, (2, groups * channels, *sizes)), weights)


@pytest.mark.parametrize("shape", [(2, 6, 9), (2, 24, 5, 7), (1, 6, 2, 3, 2, 3)], ids=str)
def test_norms(rng, shape):
    x, channels = random_array(rng, shape) + 3, shape[1]
    weights = {"scale": random_array(rng, channels), "bias": random_array(rng, channels)}
    check([make_node("InstanceNormalization", ["x", *weights], ["y"], epsilon=0.1)], x, weights, open_axes=(0, 2))
    check([make_node("GroupNormalization", ["x", *weights], ["y"], num_groups=3)], x, weights, 21)
    spelled = [
        make_node("Reshape", ["x", "grouped"], ["a"]),
        make_node("InstanceNormalization", ["a", "scale", "bias"], ["b"]),
        make_node("Shape", ["x"], ["shape"]),
        make_node("Reshape", ["b", "shape"], ["y"]),
    ]
    for groups in (3, 9 if channels == 6 else 7):  # The second does not divide the channels.
        weights = {"grouped": np.array([0, groups, -1]), "scale": random_array(rng, groups)}
        check(spelled, x, weights | {"bias": random_array(rng, groups)})


def test_group_norm_has_a_scale_for_each_group_before_opset_21(rng):
    x, weights = random_array(rng, (2, 6, 5)), {"scale": np.float32([2, 3]), "bias": np.float32([5, 7])}
    model = onnx_model(
        [make_node("GroupNormalization", ["x", *weights], ["y"], num_groups=2)], {"x": x}, "y", weights, 18
    )
    groups = x.reshape(2, 2, 15)
    normal = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    want = normal * weights["scale"][:, None] + weights["bias"][:, None]
    assert_close(tw.compile(model).run({"x": x})["y"], want.reshape(x.shape))


@pytest.mark.parametrize(
    ("op", "given", "attributes", "message"),
    [
        ("Resize", np.float32([1, 1, 2, 2]), {"keep_aspect_ratio_policy": "square"}, "not 'square'"),
        ("Resize", np.float32([1, 1, 0, 2]), {}, "a scale must lie between"),
        ("Resize", np.float32([2, 2]), {}, "one for each of 4 axes"),
        ("Pad", np.array([0, 0, 4, 0, 0, 0, 0, 0]), {"mode": "reflect"}, "too short"),
        ("Pad", np.zeros(8, int), {"mode": "mirror"}, "not 'mirror'"),
        ("Split", np.array([3]), {"axis": 1}, "cannot be cut into parts of"),
        ("ConvTranspose", np.ones((2, 1, 1, 1), "f"), {"strides": [2, 2], "output_shape": [9, 9]}, "a stride or more"),
    ],
)
def test_what_is_not_handled_is_refused(op, given, attributes, message):
    node = make_node(op, ["x", "", "given"] if op == "Resize" else ["x", "given"], ["y"], **attributes)
    with pytest.raises(tw.Error, match=message):
        tw.compile(onnx_model([node], {"x": (1, 2, 4, 4)}, weights={"given": given}, opset=19))


@pytest.mark.parametrize("groups", [1, 20])
def test_group_norm_is_accurate_for_a_large_mean_and_an_outlier(target, rng, groups):
    x, data = tw.placeholder((2, 20, tw.dim("length"))), random_array(rng, (2, 20, 3001)) + 300
    data[0, :, 0], data[1, 3, 7] = 340, np.nan
    wide = data[:1].astype(float).reshape(groups, -1)
    want = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    got = tw.build([x], tw.ops.group_norm(x, groups), target)(data)
    assert_close(got[0], want.reshape(20, -1).astype("f"), 3e-4)
    assert np.isnan(got[1]).sum() == got[1].size // groups
