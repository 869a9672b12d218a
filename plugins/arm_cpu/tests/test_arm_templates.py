"""Each template against `reference` under qemu, on both architectures, at seeded shapes and configs."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from block_products import check_extreme_codes
from logged_int8 import check_logged_int8_dense
from support import assert_close, assert_gives, assert_matches_reference, configs, random_array
from tilewright import ops

ARM64 = ["arm_cpu:cortex-a53", "arm_cpu:cortex-a76", "arm_cpu:neoverse-v1"]
ARM32 = ["arm_cpu:cortex-a7", "arm_cpu:armv7"]
OWN_CODE = [
    "template/arm_cpu",
    *(f"template/cpu/{name}" for name in ("conv2d/direct", "group_conv2d/direct", "conv2d/winograd", "conv2d/int8")),
    *(f"template/cpu/{name}" for name in ("dense/pack", "dense/int8", "batch_matmul/pack")),
    "template/cpu/block_dense",
]
"""The plugin's templates, and the chief users of its micro-kernels."""
EMULATED = {"device": "emulated"}
on_both = pytest.mark.parametrize("arm", ["arm_cpu:cortex-a53", "arm_cpu:cortex-a7"])


@pytest.mark.conformance(*ARM64, only=OWN_CODE, samples=(3, 17), every=2)
@pytest.mark.conformance(*ARM32, only=OWN_CODE, samples=(2, 25))
@pytest.mark.conformance(ARM64[0], ARM32[0], only=["op", "symbolic", "fusion", "model"], samples=(1, 25), every=19)
def test_conformance(case):
    case.run()


@pytest.mark.parametrize(
    ("processor", "instruction", "dtypes"),
    [
        *(("cortex-a53", "neon", pair) for pair in itertools.product(("int8", "uint8"), repeat=2)),
        *(("cortex-a7", "neon", pair) for pair in itertools.product(("int8", "uint8"), repeat=2)),
        *(("cortex-a55", "sdot", (dtype, dtype)) for dtype in ("int8", "uint8")),
        *(("apple-m2", "smmla", pair) for pair in [("int8", "int8"), ("uint8", "uint8"), ("uint8", "int8")]),
    ],
)
def test_the_best_instruction_sums_extreme_bytes_exactly(rng, processor, instruction, dtypes):
    ends = [np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype) for dtype in dtypes]
    data, weights = (np.vstack([np.tile(pair[:, None], 301), rng.choice(pair, (11, 301))]) for pair in ends)
    x = tw.placeholder(data.shape, dtypes[0])
    with configs() as used:
        kernel = tw.build(
            [x], ops.dense(x, tw.constant(weights), out_dtype="int32"), f"arm_cpu:{processor}", **EMULATED
        )
    assert used["cpu/dense/int8"]["instruction"] == instruction
    assert_close(kernel(data), data.astype("int32") @ weights.astype("int32").T)


@pytest.mark.parametrize(("bits", "block"), [(4, 32), (8, 16), pytest.param(5, 32, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("processor", "instruction"),
    [("cortex-a7", "int16"), ("cortex-a53", "int16"), ("cortex-a76", "sdot"), ("neoverse-v1", "smmla")],
)
def test_block_quantised_weights_are_summed_exactly(rng, processor, instruction, bits, block):
    check_extreme_codes(rng, f"arm_cpu:{processor}", instruction, bits, block, **EMULATED)


@pytest.mark.parametrize(("rows", "columns"), [(1, 12), (5, 1)])
def test_int8_takes_a_lone_row_or_column_with_an_epilogue(rng, rows, columns):
    x, w = tw.placeholder((rows, 9), "int8"), tw.constant(random_array(rng, (columns, 9), "int8"))
    y = ops.dense(x, w, tw.constant(random_array(rng, (columns,), "int32")), out_dtype="int32")
    assert_matches_reference([x], y, [random_array(rng, x.shape, "int8")], ARM64[2], template="int8", **EMULATED)


def test_a_log_that_names_the_former_int8_template_still_applies(tmp_path, rng):
    config = {"instruction": "sdot", "rows": 12, "columns": 8, "row_tiles": 3, "panels": 5}
    with configs() as used:
        check_logged_int8_dense(tmp_path, rng, "arm_cpu:cortex-a76", "arm_cpu/dense/int8", config, "emulated")
    assert used["cpu/dense/int8"].items() >= {"rows": 12, "vectors": 2, "row_tiles": 3, "panels": 5}.items()


@pytest.mark.parametrize("processor", ["cortex-a7", "cortex-a76", "neoverse-v1"])
def test_int8_with_open_rows_and_a_sliced_depth(rng, processor):
    weights = rng.integers(-128, 128, (21, 13001), np.int8)
    x = tw.placeholder((tw.dim("rows"), 13001), "int8")
    with configs() as used:
        y = ops.dense(x, tw.constant(weights), out_dtype="int32")
        kernel = tw.build([x], y, f"arm_cpu:{processor}", threads=2, **EMULATED)
    assert used["cpu/dense/int8"]["slice"]
    for rows in (1, 7, 11, 29):
        data = rng.integers(-128, 128, (rows, 13001), np.int8)
        assert_close(kernel(data), data.astype("int32") @ weights.astype("int32").T)


@on_both
@pytest.mark.parametrize("is_packed", [False, True])
def test_each_output_channel_has_its_own_filter(arm, rng, is_packed):
    """Two channels in a vector, each with two filters."""
    data, w = random_array(rng, (1, 2, 4, 5)), np.float32([[1, 10], [100, 1000]])[..., None, None]
    x, weights = tw.placeholder(data.shape), tw.constant(np.moveaxis(w, 0, -1)[None] if is_packed else w)
    options = {"template": "contrib_spatial_pack", "config": {"channels": 2}, **EMULATED}
    kernel = tw.build([x], ops.depthwise_conv2d(x, weights), arm, **options)
    assert_gives(kernel, [data], data.repeat(2, 1) * w.reshape(4, 1, 1), rounds=1)


@on_both
@pytest.mark.parametrize(("template", "groups"), [("contrib_spatial_pack", 8), ("spatial_pack", 1)])
@pytest.mark.parametrize("window", [{"stride": 2}, {"dilation": (2, 1)}])
def test_the_last_patch_stays_inside_the_input(arm, rng, template, groups, window):
    x, w = tw.placeholder((1, 5, 7, 8)), tw.constant(random_array(rng, (3, 3, 8 // groups, 8)))
    y, options = ops.conv2d_nhwc(x, w, groups=groups, **window), {"template": template, "config": {"rows": 2}}
    assert_matches_reference([x], y, [random_array(rng, x.shape)], arm, **options, **EMULATED)


@on_both
def test_winograd_extends_the_input_for_a_partial_last_tile(arm, rng):
    x = tw.placeholder((1, 8, 7, 9))
    y, options = ops.conv(x, tw.constant(random_array(rng, (8, 8, 3, 3)))), {"config": {"tile": 4}, **EMULATED}
    assert_matches_reference([x], y, [random_array(rng, x.shape)], arm, template="winograd", **options)


@on_both
@pytest.mark.parametrize(("window", "options"), [(3, {"padding": (0, 0, 1, 1)}), (1, {"stride": 2})])
def test_int8_keeps_far_padding_and_the_stride_of_a_1x1(arm, rng, window, options):
    x, w = tw.placeholder((1, 8, 6, 7), "int8"), tw.constant(random_array(rng, (8, 8, window, window), "int8"))
    y = ops.conv(x, w, out_dtype="int32", **options)
    assert_matches_reference([x], y, [random_array(rng, x.shape, "int8")], arm, template="int8", **EMULATED)


@on_both
@pytest.mark.parametrize(("channels", "filters", "size", "stride"), [(300, 70, 9, 2), (64, 40, 30, 1), (520, 33, 3, 1)])
def test_defaults_that_only_large_layers_reach(arm, rng, channels, filters, size, stride):
    x, w = tw.placeholder((1, channels, size, size)), random_array(rng, (filters, channels, 3, 3)) / channels
    y = ops.conv(x, tw.constant(w), padding=1, stride=stride)
    assert_matches_reference([x], y, [random_array(rng, x.shape)], arm, **EMULATED)
