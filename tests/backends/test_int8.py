"""Products of bytes against NumPy's sums in int64, with every instruction that this processor has."""

import itertools
import platform
import re
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from logged_int8 import check_logged_int8_dense
from support import assert_gives, configs, pick
from tilewright import ops
from tilewright.backends.cpu.llvm import machine, statements
from tilewright.dispatch import plugins
from tilewright.runtime.jit import host_processor
from tilewright.runtime.options import Options

SIGNS = list(itertools.product(["int8", "uint8"], repeat=2))
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")


def random_bytes(rng, shape, dtype):
    """Half are at the ends of the range."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    ends = rng.choice([low, high], shape)
    return np.where(rng.random(shape) < 0.5, ends, rng.integers(low, high + 1, shape)).astype(dtype)


def exact_conv(x, w, stride, padding, dilation, groups):
    x = np.pad(x.astype(np.int64), [(0, 0), (0, 0), *[(padding, padding)] * (x.ndim - 2)])
    spans = [(size - 1) * dilation + 1 for size in w.shape[2:]]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, x.ndim))
    windows = windows[:, :, *[slice(None, None, stride)] * len(spans), *[slice(None, None, dilation)] * len(spans)]
    parts = zip(np.split(windows, groups, 1), np.split(w.astype(np.int64), groups), strict=True)
    sums = [np.tensordot(a, b, ([1, *range(x.ndim, a.ndim)], range(1, b.ndim))) for a, b in parts]
    return np.moveaxis(np.concatenate(sums, -1), -1, 1).astype(np.int32)


def exact_dense(x, w):
    return (x.astype(np.int64) @ w.astype(np.int64).T).astype(np.int32)


def build_dense(shape, dtype, w, target):
    x = tw.placeholder(shape, dtype)
    return tw.build([x], ops.dense(x, tw.constant(w), out_dtype="int32"), target, threads=2)


@pytest.mark.parametrize(("left", "right"), SIGNS)
def test_sums_of_the_largest_bytes_never_saturate(cpu, left, right):
    x, w = (np.array([[np.iinfo(t).min], [np.iinfo(t).max]], t).repeat(4099, 1) for t in (left, right))
    with configs() as used:
        assert_gives(build_dense(x.shape, left, w, cpu), [x], exact_dense(x, w))
    assert not cpu.startswith("cpu") or any(name.endswith("/dense/int8") for name in used)


@pytest.mark.skipif("avx2" not in host_processor()[2], reason="needs AVX2")
@pytest.mark.parametrize("left", ["int8", "uint8"])
def test_only_weights_of_7_bits_take_the_instruction_that_saturates(rng, left):
    """The layers have one structure, so they would share a kernel if they had one template."""
    x = random_bytes(rng, (13, 70), left)
    x[0] = np.iinfo(left).max
    small = rng.integers(-64, 65, (29, 70), "int8")
    small[:2] = [[64], [-64]]
    weights = [
        small,
        np.where(small == 64, 65, small).astype("int8"),
        np.where(small == -64, -65, small).astype("int8"),
    ]
    inputs = [tw.placeholder(x.shape, left) for _ in weights]
    results = [ops.dense(data, tw.constant(w), out_dtype="int32") for data, w in zip(inputs, weights, strict=True)]
    with configs() as used:
        kernel = tw.build(inputs, results, "cpu:x86-64-v3", threads=2)
    assert used["cpu/dense/int8_small"]["instruction"] == "pmaddubsw"
    for got, w in zip(kernel(x, x, x), weights, strict=True):
        np.testing.assert_array_equal(got, exact_dense(x, w))


@pytest.mark.seeds(4, 60)
def test_dense_with_random_configs(cpu, seed):
    rng, (left, right) = np.random.default_rng([seed, len(cpu)]), SIGNS[seed % 4]
    depth, columns = pick(rng, 1, 3, 4, 18, 64, 131), pick(rng, 1, 7, 16, 50, 133)
    x = random_bytes(rng, (*pick(rng, [1], [13], [3, 11], [70]), depth), left)
    w = random_bytes(rng, (columns, depth), right)
    with configs(rng if seed % 3 and cpu.startswith("cpu") else None) as used:
        assert_gives(build_dense(x.shape, left, w, cpu), [x], exact_dense(x, w), message=str(used))


@pytest.mark.seeds(5, 80)
def test_conv_with_random_configs(cpu, seed):
    rng, (left, right) = np.random.default_rng([seed, len(cpu)]), SIGNS[seed % 4]
    rank, groups, channels = pick(rng, 1, 2, 2, 2, 3), pick(rng, 1, 1, 1, 3), pick(rng, 2, 3, 8, 13, 32)
    options = {"stride": pick(rng, 1, 2), "padding": pick(rng, 0, 1, 2), "dilation": pick(rng, 1, 1, 2)}
    x = random_bytes(rng, (pick(rng, 1, 2), groups * channels, *rng.integers(5, 10, rank)), left)
    w = random_bytes(rng, (groups * pick(rng, 1, 5, 16, 37), channels, *rng.integers(1, 4, rank)), right)
    data = tw.placeholder(x.shape, left)
    with configs(rng if seed % 3 and cpu.startswith("cpu") else None) as used:
        result = ops.conv(data, tw.constant(w), groups=groups, out_dtype="int32", **options)
        kernel = tw.build([data], result, cpu, threads=2)
    assert_gives(kernel, [x], exact_conv(x, w, groups=groups, **options), message=str(used))


@on_x86
@pytest.mark.seeds(2, 40)
def test_depthwise_with_random_configs(cpu, seed):
    rng, (left, right) = np.random.default_rng([seed, len(cpu)]), SIGNS[(seed + 2) % 4]
    rank, channels = pick(rng, 1, 2, 2, 2, 3), pick(rng, 5, 16, 37)
    options = {"stride": pick(rng, 1, 2), "padding": pick(rng, 0, 1, 2), "dilation": pick(rng, 1, 1, 2)}
    x = random_bytes(rng, (pick(rng, 1, 2), channels, *rng.integers(11, 15, rank)), left)
    w = random_bytes(rng, (channels * pick(rng, 1, 1, 2), 1, *rng.integers(1, 7 if rank < 3 else 4, rank)), right)
    data = tw.placeholder(x.shape, left)
    with configs(rng if seed % 3 and cpu.startswith("cpu") else None) as used:
        result = ops.conv(data, tw.constant(w), groups=channels, out_dtype="int32", **options)
        kernel = tw.build([data], result, cpu, threads=2)
    assert not cpu.startswith("cpu") or f"cpu/depthwise_conv{rank}d/int8" in used
    assert_gives(kernel, [x], exact_conv(x, w, groups=channels, **options), message=str(used))


def build_winograd(shape, dtype, w, padding, target):
    x = tw.placeholder(shape, dtype)
    result = ops.conv(x, tw.constant(w), padding=padding, out_dtype="int32")
    return tw.build([x], result, target, threads=2, template="int8_winograd")


@on_x86
@pytest.mark.seeds(1, 20)
def test_winograd_with_random_configs(seed):
    rng = np.random.default_rng(seed)
    target, left = ["cpu", "cpu:x86-64"][seed % 2], pick(rng, "int8", "uint8")
    x = random_bytes(rng, (pick(rng, 1, 2), pick(rng, 1, 13, 32, 70), *rng.integers(3, 23, 2)), left)
    w, padding = random_bytes(rng, (pick(rng, 1, 16, 37), x.shape[1], 3, 3), "int8"), pick(rng, 0, 1, 2)
    shape = x.shape if seed % 5 < 4 else [tw.dim("n"), x.shape[1], *map(tw.dim, "hw")]
    with configs(rng if seed % 3 else None) as used:
        kernel = build_winograd(shape, left, w, padding, target)
    assert_gives(kernel, [x], exact_conv(x, w, 1, padding, 1, 1), message=str(used))


@on_x86
@pytest.mark.long
@pytest.mark.parametrize("left", ["int8", "uint8"])
def test_winograd_is_exact_for_the_largest_transforms_and_sums(left):
    """The images follow the signs of each pair of rows of the data's transform. The last has the largest sums."""
    rows = np.array([[2, 3, -4, -3, 2, 0], [0, -2, -5, -1, 2, 0], [0, 2, 1, -5, 2, 0], [0, 2, 3, -4, -3, 2]])
    signs = [sign * np.outer(a, b) > 0 for a in rows for b in rows for sign in (1, -1)]
    images = np.where([*signs, np.zeros((6, 6)), np.ones((6, 6))], np.iinfo(left).max, np.iinfo(left).min)
    x = images[:, None].repeat(1827, 1).astype(left)
    checks = np.where(np.indices((3, 3)).sum(0) % 2, 127, -128)
    w = np.array([np.full((3, 3), -128), np.full((3, 3), 127), checks], "int8")[:, None].repeat(1827, 1)
    assert_gives(build_winograd(x.shape, left, w, 0, "cpu"), [x], exact_conv(x, w, 1, 0, 1, 1))
    with pytest.raises(tw.Error, match="1827 channels"):
        build_winograd((1, 1828, 6, 6), left, np.ones((3, 1828, 3, 3), "int8"), 0, "cpu")


@pytest.mark.seeds(2, 40)
def test_batch_matmul_with_random_configs(cpu, seed):
    rng, (left, right) = np.random.default_rng([seed, len(cpu)]), SIGNS[seed % 4]
    rows, columns, depth = pick(rng, 1, 7, 30), pick(rng, 1, 19, 70), pick(rng, 1, 4, 18, 131)
    a, b = random_bytes(rng, (3, rows, depth), left), random_bytes(rng, (3, depth, columns), right)
    flips = {"transpose_a": pick(rng, False, True), "transpose_b": pick(rng, False, True)}
    arrays = [np.ascontiguousarray(x.mT) if flip else x for x, flip in zip((a, b), flips.values(), strict=True)]
    inputs = [tw.placeholder(x.shape, x.dtype) for x in arrays]
    with configs(rng if seed % 3 and cpu.startswith("cpu") else None) as used:
        kernel = tw.build(inputs, ops.batch_matmul(*inputs, out_dtype="int32", **flips), cpu, threads=2)
    assert not cpu.startswith("cpu") or "instruction" in used["cpu/batch_matmul/pack"]
    assert_gives(kernel, arrays, a.astype("int32") @ b.astype("int32"), message=str(used))


def test_one_build_serves_any_number_of_rows(cpu, rng):
    w = random_bytes(rng, (50, 36), "int8")
    kernel = build_dense([tw.dim("batch"), tw.dim("rows"), 36], "uint8", w, cpu)
    for batch, rows in [*((1, rows) for rows in range(10)), (3, 67), (2, 150)]:
        x = random_bytes(rng, (batch, rows, 36), "uint8")
        assert_gives(kernel, [x], exact_dense(x, w))


@pytest.mark.parametrize(("left", "right"), SIGNS[::3])
def test_weights_may_be_an_input_of_any_size(cpu, rng, left, right):
    m, n, k = map(tw.dim, "mnk")
    inputs = [tw.placeholder((m, k), left), tw.placeholder((n, k), right)]
    kernel = tw.build(inputs, ops.dense(*inputs, out_dtype="int32"), cpu)
    for rows, columns, depth in [(1, 1, 1), (9, 70, 22), (5, 3, 0), (20, 17, 64)]:
        x, w = random_bytes(rng, (rows, depth), left), random_bytes(rng, (columns, depth), right)
        assert_gives(kernel, [x, w], exact_dense(x, w))


def test_one_build_serves_any_size_of_image(cpu, rng):
    w, data = random_bytes(rng, (20, 12, 3, 3), "int8"), tw.placeholder([tw.dim("n"), 12, *map(tw.dim, "hw")], "int8")
    kernel = tw.build([data], ops.conv(data, tw.constant(w), stride=2, padding=1, out_dtype="int32"), cpu)
    for batch, height, width in [(1, 1, 1), (2, 7, 10), (1, 23, 4)]:
        x = random_bytes(rng, (batch, 12, height, width), "int8")
        assert_gives(kernel, [x], exact_conv(x, w, 2, 1, 1, 1))


@on_x86
def test_a_log_from_before_micro_kernels_still_applies(tmp_path, rng):
    config = {"instruction": "pmaddwd", "rows": 3, "vectors": 2, "row_tiles": 11, "panels": 1, "prefetch": True}
    with configs() as used:
        check_logged_int8_dense(tmp_path, rng, "cpu", "cpu/dense/int8", config)
    assert used["cpu/dense/int8"].items() >= (config | {"prefetch": "weights"}).items()


@pytest.fixture
def with_features(monkeypatch):
    """Gives `cpu` these features, and the micro-kernels of a processor with others."""

    def change(features, claimed):
        catalogue = plugins.installed()
        own = catalogue.backends["cpu"]
        other = replace(own.describe(Options("cpu", 1)), features=claimed).with_micro_kernels(catalogue.micro_kernels)
        monkeypatch.setattr(catalogue, "micro_kernels", [replace(k, runs_on=bool) for k in other.micro_kernels])
        changed = replace(own, describe=lambda options: replace(own.describe(options), features=features))
        monkeypatch.setitem(catalogue.backends, "cpu", changed)

    return change


@pytest.mark.skipif(not {"avx512vnni", "avxvnni"} & set(host_processor()[2]), reason="needs VNNI")
@pytest.mark.parametrize(("left", "right"), SIGNS[:2])
def test_vpdpbusd_on_256_bits(with_features, rng, left, right):
    with_features(host_processor()[2], ("avx2", "avxvnni"))
    x, w = random_bytes(rng, (13, 70), left), random_bytes(rng, (29, 70), right)
    assert_gives(build_dense(x.shape, left, w, "cpu"), [x], exact_dense(x, w))


@on_x86
@pytest.mark.parametrize(
    ("features", "wanted"),
    [
        ((), r"\spmaddwd\s.*%xmm"),
        (("avx2",), r"vpmaddwd\s.*%ymm"),
        (("avx2", "avxvnni"), r"\{vex\}\s+vpdpbusd\s.*%ymm"),
        (("avx2", "avx512f", "avx512bw"), r"vpmaddwd\s.*%zmm"),
        (("avx2", "avx512f", "avx512bw", "avx512vnni"), r"vpdpbusd\s.*%zmm"),
    ],
)
def test_each_processor_gets_its_best_instruction(with_features, monkeypatch, rng, features, wanted):
    with_features(features, features)
    texts, emit = [], statements.emit_kernel
    monkeypatch.setattr("tilewright.backends.cpu.llvm.emit_kernel", lambda *a: texts.append(emit(*a)) or texts[-1])
    build_dense((4, 64), "uint8", random_bytes(rng, (16, 64), "int8"), "cpu")
    llvm = machine.plain_machine(host_processor()[0])
    assert re.search(wanted, llvm.emit_assembly(machine.parse(texts[0], llvm, machine.llvm.create_context())))
