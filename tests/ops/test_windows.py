"""The convolutions and pools against ONNX Runtime, with the batch, height and width open."""

import numpy as np
import pytest
from onnx.helper import make_node

import tilewright as tw
from support import assert_gives, onnx_model, pick, random_array, run_onnxruntime
from tilewright import ops
from tilewright.ops.winograd import transformed_data, transformed_result

N, H, W = tw.dim("n"), tw.dim("h"), tw.dim("w")
IMAGES = [(1, 3, 3), (2, 23, 5), (1, 5, 19)]


def oracle(op, *arrays, **attributes):
    feeds = {f"x{n}": np.ascontiguousarray(array) for n, array in enumerate(arrays) if array is not None}
    names = ["" if array is None else f"x{n}" for n, array in enumerate(arrays)]
    return run_onnxruntime(onnx_model([make_node(op, names, ["y"], **attributes)], feeds, opset=19), feeds)[0]


def to_layout(x, layout):
    if layout[-1] == "c":
        return x.reshape(len(x), -1, int(layout[-2]), *x.shape[2:]).transpose(0, 1, 3, 4, 2)
    return x.transpose(["NCHW".index(letter) for letter in layout])


def check(target, rng, channels, layout, build, expected, tolerance=2e-4):
    """`build` gets the image in `layout`, and `expected` gets it in NCHW."""
    sizes = {"N": N, "C": channels, "H": H, "W": W}
    shape = (N, channels // int(layout[-2]), H, W, int(layout[-2])) if layout[-1] == "c" else [sizes[a] for a in layout]
    x = tw.placeholder(shape)
    kernel = tw.build([x], build(x), target, threads=2)
    for n, h, w in IMAGES:
        data = random_array(rng, (n, channels, h, w))
        assert_gives(kernel, [to_layout(data, layout)], to_layout(expected(data), layout), tolerance)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "HWNC", "CWNH"])
def test_conv_in_any_layout_with_padding_only_at_the_far_end(target, rng, layout):
    w, spatial = random_array(rng, (6, 2, 3, 2)), [letter for letter in layout if letter in "HW"]
    order = ["O", "I", *spatial] if layout.index("C") < layout.index(spatial[0]) else [*spatial, "I", "O"]
    weights = tw.constant(w.transpose(["OIHW".index(letter) for letter in order]))
    check(
        target,
        rng,
        4,
        layout,
        lambda x: ops.conv(x, weights, stride=(2, 1), dilation=(1, 2), padding=(0, 0, 1, 1), groups=2, layout=layout),
        lambda x: oracle("Conv", x, w, strides=[2, 1], dilations=[1, 2], pads=[0, 0, 1, 1], group=2),
    )


def test_the_thin_names(target, rng):
    w, grouped, deep = (random_array(rng, shape) for shape in [(5, 4, 3, 3), (6, 2, 1, 3), (2, 3, 3, 3, 5)])
    plain = lambda x: oracle("Conv", x, w, pads=[2] * 4, dilations=[2, 2])  # noqa: E731
    same = {"padding": "SAME", "dilation": 2}
    check(target, rng, 4, "NCHW", lambda x: ops.conv2d_nchw(x, tw.constant(w), **same), plain)
    check(target, rng, 4, "NHWC", lambda x: ops.conv2d_nhwc(x, tw.constant(w.transpose(2, 3, 1, 0)), **same), plain)
    check(
        target,
        rng,
        4,
        "NCHW",
        lambda x: ops.group_conv2d(x, tw.constant(grouped), 2),
        lambda x: oracle("Conv", x, grouped, group=2),
    )
    x, data = tw.placeholder((N, 4, H, W, 3)), random_array(rng, (2, 4, 5, 7, 3))
    want = oracle("Conv", data.transpose(0, 4, 1, 2, 3), deep.transpose(4, 3, 0, 1, 2), pads=[0, 1, 2, 1, 0, 0])
    result = ops.conv3d_ndhwc(x, tw.constant(deep), padding=(0, 1, 2, 1, 0, 0))
    assert_gives(tw.build([x], result, target), [data], want.transpose(0, 2, 3, 4, 1))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_each_filter_of_a_depthwise_multiplier_reads_its_own_channel(target, rng, layout):
    w = random_array(rng, (2, 2, 3, 3))
    weights = tw.constant(w if layout == "NCHW" else w.transpose(2, 3, 0, 1))
    check(
        target,
        rng,
        2,
        layout,
        lambda x: ops.depthwise_conv2d(x, weights, stride=2, layout=layout),
        lambda x: oracle("Conv", x, w.reshape(4, 1, 3, 3), strides=[2, 2], group=2),
    )


@pytest.mark.parametrize("depthwise", [False, True])
def test_channels_and_filters_may_be_open_too(target, rng, depthwise):
    c, o = tw.dim("c"), tw.dim("o")
    x, w = tw.placeholder((N, c, H, W)), tw.placeholder((c, o, 3, 3) if depthwise else (o, c, 3, 3))
    kernel = tw.build([x, w], (ops.depthwise_conv2d if depthwise else ops.conv)(x, w, padding=1), target)
    for channels, filters in [(1, 1), (7, 2), (19, 37)]:
        data, weights = random_array(rng, (2, channels, 5, 7)), random_array(rng, (filters, channels, 3, 3))
        if depthwise:
            want = oracle("Conv", data, weights.reshape(-1, 1, 3, 3), pads=[1] * 4, group=channels)
            weights = weights.reshape(channels, filters, 3, 3)
        else:
            want = oracle("Conv", data, weights, pads=[1] * 4)
        assert_gives(kernel, [data, weights], want)


def test_blocked_conv(target, rng):
    w = random_array(rng, (24, 16, 3, 2))
    blocked = tw.constant(w.reshape(3, 8, 2, 8, 3, 2).transpose(0, 2, 4, 5, 3, 1))
    check(
        target,
        rng,
        16,
        "NCHW8c",
        lambda x: ops.conv2d_nchwc(x, blocked, stride=2, padding=(1, 0, 2, 1)),
        lambda x: oracle("Conv", x, w, strides=[2, 2], pads=[1, 0, 2, 1]),
    )


@pytest.mark.parametrize(("tile", "padding"), [(2, 0), (3, 1), (4, 0), (4, 2), (5, 1), (6, 1), (7, 0), (8, 2)])
def test_winograd_on_tall_wide_and_partial_tiles(target, rng, tile, padding):
    w = random_array(rng, (5, 3, 3, 3))
    weights, ahead = tw.constant(w.transpose(2, 3, 1, 0)), bool(padding)
    if ahead:
        weights = tw.constant(tw.build([], ops.winograd_weights(weights, tile), target)())
    check(
        target,
        rng,
        3,
        "NHWC",
        lambda x: ops.conv2d_winograd_nhwc(x, weights, padding=padding, tile=tile, pre_transformed=ahead),
        lambda x: oracle("Conv", x, w, pads=[padding] * 4),
        2e-4 if tile <= 6 else 5e-3,
    )


@pytest.mark.parametrize("tile", range(2, 9))
def test_the_winograd_transforms_for_templates_convolve_at_every_tile(rng, tile):
    data, w = rng.standard_normal((1, 1, tile + 2, tile + 2)), rng.standard_normal((3, 3))
    x, weights = tw.placeholder(data.shape, "float64"), ops.winograd_weights(tw.constant(w[:, :, None, None]), tile)
    products = ops.multiply(transformed_data(x, tile, 2)[1], ops.transpose(weights, (2, 3, 0, 1)))
    want = (np.lib.stride_tricks.sliding_window_view(data, (3, 3), (2, 3)) * w).sum((-2, -1))
    assert_gives(tw.build([x], transformed_result(products, tile, 2)[1], "reference"), [data], want)


@pytest.mark.seeds(12, 120)
def test_conv2d_transpose(target, seed):
    rng = np.random.default_rng(seed)
    groups, channels = pick(rng, 1, 2, 3), pick(rng, 1, 3)
    w = random_array(rng, (groups * channels, pick(rng, 1, 2), pick(rng, 2, 3, 4), pick(rng, 1, 2, 5)))
    stride, dilation = ([pick(rng, 1, 2, 2, 3, 4) for _ in "hw"] for _ in range(2))
    padding, extra = [pick(rng, 0, 1) for _ in range(4)], [int(rng.integers(size)) for size in stride]
    options = {"stride": stride, "dilation": dilation, "padding": padding, "output_padding": extra, "groups": groups}
    attributes = {"strides": stride, "dilations": dilation, "pads": padding, "output_padding": extra, "group": groups}
    build, expected = (
        lambda x: ops.conv2d_transpose(x, tw.constant(w), **options),
        lambda x: oracle("ConvTranspose", x, w, **attributes),
    )
    check(target, rng, groups * channels, "NCHW", build, expected)


def test_conv2d_transpose_multiplies_by_no_inserted_zero(target):
    x, w = tw.placeholder((1, 1, 2, 2)), np.float32([[[[np.inf, 1], [2, 3]]]])
    kernel = tw.build([x], ops.conv2d_transpose(x, tw.constant(w), stride=2), target)
    assert_gives(kernel, [np.ones(x.shape, "f")], np.tile(w, (2, 2)))


@pytest.mark.parametrize(("sharing", "groups", "masked"), [(1, 1, False), (2, 1, True), (3, 2, True)])
def test_deformable_conv_fades_past_all_four_edges(target, rng, sharing, groups, masked):
    w, out = random_array(rng, (4, 6 // groups, 3, 2)), (tw.dim("oh"), tw.dim("ow"))
    x, offset, mask = tw.placeholder((N, 6, H, W)), *(tw.placeholder((N, sharing * taps, *out)) for taps in (12, 6))
    options = {"stride": (1, 2), "padding": 1, "deformable_groups": sharing, "groups": groups}
    result = ops.deformable_conv2d(x, offset, tw.constant(w), mask if masked else None, **options)
    kernel = tw.build([x, offset, mask], result, target)
    for n, h, width in IMAGES:
        shapes = [(n, 6, h, width), *((n, sharing * taps, h, width // 2 + 1) for taps in (12, 6))]
        data, shifts, scales = (2 * random_array(rng, shape) for shape in shapes)
        shifts.flat[:2] = 1e30, -1e30
        attributes = {"strides": [1, 2], "pads": [1] * 4, "offset_group": sharing, "group": groups}
        want = oracle("DeformConv", data, w, shifts, None, scales if masked else None, **attributes)
        assert_gives(kernel, [data, shifts, scales], want)
    with pytest.raises(tw.Error, match="the offset must have the shape"):
        kernel(data, shifts[:, :, 1:], scales[:, :, 1:])


def test_a_window_far_larger_than_the_image_with_ceil_mode(target, rng):
    x, data = tw.placeholder((1, 3, 7, 5)), random_array(rng, (1, 3, 7, 5))
    results = [pool(x, 10**6, ceil_mode=True) for pool in (ops.avg_pool, ops.max_pool)]
    wants = data.mean((2, 3), keepdims=True), data.max((2, 3), keepdims=True)
    assert_gives(tw.build([x], results, target), [data], wants)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NCHW4c"])
def test_pools(target, rng, layout):
    options = {"stride": 2, "padding": (1, 0, 0, 1), "ceil_mode": True, "layout": layout}
    attributes = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 0, 1], "ceil_mode": 1}
    for build, expected in [
        (lambda x: ops.max_pool(x, (3, 2), **options), lambda x: oracle("MaxPool", x, **attributes)),
        (lambda x: ops.avg_pool(x, (3, 2), **options), lambda x: oracle("AveragePool", x, **attributes)),
        (
            lambda x: ops.avg_pool(x, (3, 2), count_include_pad=True, **options),
            lambda x: oracle("AveragePool", x, count_include_pad=1, **attributes),
        ),
        (lambda x: ops.global_max_pool(x, layout=layout), lambda x: x.max((2, 3), keepdims=True)),
        (lambda x: ops.global_avg_pool(x, layout=layout), lambda x: x.mean((2, 3), keepdims=True)),
    ]:
        check(target, rng, 12, layout, build, expected)


def test_an_average_over_a_huge_window_does_not_drift(cpu):
    x = tw.placeholder((1, 4, 1024, 1024))
    got = tw.build([x], ops.avg_pool(x, 1024), cpu)(np.full(x.shape, 0.7, "float32"))
    np.testing.assert_allclose(got, np.full((1, 4, 1, 1), 0.7), rtol=1e-5)
