"""Weights that come as float16, bfloat16 or int8 are stored that way, and decoded by the kernels that read them."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, configs, onnx_model, pick, random_array
from tilewright import ops
from tilewright.compiler.models import compile_afresh
from tilewright.runtime.options import Options

ENCODINGS = ["float16", "bfloat16", "per tensor", "per channel", "in blocks", "in blocks of filters", "float16 scales"]


def encoded(rng, encoding, shape, filters, depth):
    """Return the nodes and the initializers that make a float32 "w", and its value as NumPy works it out."""
    if encoding in ("float16", "bfloat16"):
        narrow = random_array(rng, shape).astype(ml_dtypes.bfloat16 if encoding == "bfloat16" else np.float16)
        return [make_node("Cast", ["q"], ["w"], to=TensorProto.FLOAT)], {"q": narrow}, narrow.astype("f")
    dtype = np.uint8 if encoding in ("per channel", "in blocks") else np.int8
    axis = depth if encoding == "in blocks" else filters
    block = 32 if encoding.startswith("in blocks") else 0
    sizes = [-(-size // block) if n == axis else size for n, size in enumerate(shape)] if block else [shape[axis]]
    sizes = [] if encoding == "per tensor" else sizes
    limits = np.iinfo(dtype)
    values, zero = (rng.integers(limits.min, limits.max + 1, each).astype(dtype) for each in (shape, sizes))
    scale = rng.uniform(0.002, 0.01, sizes).astype("f2" if encoding == "float16 scales" else "f")

    def spread(table):
        if block:
            return np.repeat(table, block, axis).take(range(shape[axis]), axis)
        return table.reshape([-1 if n == axis else 1 for n in range(len(shape))])

    real = ((values.astype("f") - spread(zero)) * spread(scale).astype("f")).astype(scale.dtype).astype("f")
    nodes = [
        make_node("DequantizeLinear", ["q", "scale", "zero"], ["real"], axis=axis, block_size=block),
        make_node("Cast", ["real"], ["w"], to=TensorProto.FLOAT),
    ]
    return nodes, {"q": values, "scale": scale, "zero": zero}, real


def run(model, target, device, x):
    """Return the model's output, and the size of its stored weights."""
    options = Options(target, 2, None if target.startswith("cpu") else device)
    artifact = compile_afresh(model, options, None, None)
    return artifact.open(options.device).run({"x": x})["y"], artifact.weights.size


def check(rng, target, device, encoding, node, x, shape, filters, depth, oracle):
    """The results are the oracle's, and the weights take no more room than padding to whole tiles explains."""
    nodes, weights, real = encoded(rng, encoding, shape, filters, depth)
    model = onnx_model([*nodes, node], {"x": x}, weights=weights, opset=21)
    got, stored = run(model, target, device, x)
    assert_close(got, oracle(real.astype(float)).astype("f"))
    slack = 2.5 if encoding == "in blocks of filters" else 1.6  # A panel of 24 filters cuts blocks of 32 into eights.
    assert stored < slack * sum(array.nbytes for array in weights.values())


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_under_a_dense_layer(cpu, device, rng, encoding):
    x = random_array(rng, (1 if encoding in ("bfloat16", "per tensor") else 43, 123))
    check(rng, cpu, device, encoding, make_node("MatMul", ["x", "w"], ["y"]), x, (123, 250), 1, 0, lambda w: x @ w)


def test_every_variant_for_an_open_size_decodes_them(cpu, rng):
    nodes, weights, real = encoded(rng, "per channel", (123, 250), 1, 0)
    model = onnx_model([*nodes, make_node("MatMul", ["x", "w"], ["y"])], {"x": ("n", 123)}, weights=weights, opset=21)
    compiled = tw.compile(model, cpu)
    for rows in (1, 7, 13, 43):
        x = random_array(rng, (rows, 123))
        assert_close(compiled.run({"x": x})["y"], x @ real)


@pytest.mark.parametrize("encoding", ["float16", "per channel", "in blocks"])
def test_under_a_batch_of_products(cpu, device, rng, encoding):
    x = random_array(rng, (3, 5, 61))
    check(rng, cpu, device, encoding, make_node("MatMul", ["x", "w"], ["y"]), x, (3, 61, 125), 2, 1, lambda w: x @ w)


@pytest.mark.parametrize("encoding", ["bfloat16", "per channel", "in blocks"])
def test_under_a_convolution(cpu, device, rng, encoding):
    x = random_array(rng, (1, 64, 9, 7))
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 2), (2, 3))

    def convolve(w):
        return np.einsum("nchwij,ocij->nohw", windows, w)

    check(rng, cpu, device, encoding, make_node("Conv", ["x", "w"], ["y"]), x, (61, 64, 2, 2), 0, 1, convolve)


@pytest.mark.parametrize(("encoding", "side"), [("per channel", 13), ("float16", 38)])
def test_under_winograds_method(cpu, device, rng, encoding, side):
    """The filters are transformed by each task for the small image, and by each run for the large one."""
    if "cpu" not in cpu:
        pytest.skip("Mali stores transformed filters")
    x = random_array(rng, (1, 37, side, side))
    x[0, 3, 5, 5] = 1e4  # Its tiles are convolved directly, from the same stored filters.
    nodes, weights, real = encoded(rng, encoding, (61, 37, 3, 3), 0, 1)
    model = onnx_model([*nodes, make_node("Conv", ["x", "w"], ["y"])], {"x": x}, weights=weights, opset=21)
    with configs() as used:
        got, stored = run(model, cpu, device, x)
    assert used["cpu/conv2d/winograd"]["filters"] == ("task" if side == 13 else "run")
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    assert_close(got, np.einsum("nchwij,ocij->nohw", windows, real.astype(float), optimize=True).astype("f"), 3e-4)
    assert stored < 1.2 * weights["q"].nbytes


@pytest.mark.parametrize("encoding", ["float16", "per channel", "in blocks"])
def test_under_an_embedding_lookup(cpu, device, rng, encoding):
    x = rng.integers(-300, 300, (2, 7))
    check(rng, cpu, device, encoding, make_node("Gather", ["w", "x"], ["y"]), x, (300, 75), 0, 1, lambda w: w[x])


def test_concatenated_weights_keep_their_own_scales(cpu, device, rng):
    x, array = tw.placeholder((5, 128)), random_array(rng, (5, 128))
    values = [rng.integers(-128, 128, (filters, 128)).astype("i1") for filters in (70, 33, 150)]
    scales = [np.float32(0.01), rng.uniform(0.01, 0.02, (33, 1)).astype("f"), np.float32(0.003)]
    zeros = [np.int8(0), np.int8(5), np.int8(-7)]
    parts = [*zip(values, scales, zeros, strict=True)]
    y = ops.dense(x, ops.concat([ops.quantisation.dequantise(*map(tw.constant, part)) for part in parts], 0))
    real = np.concatenate([(q.astype("f") - zero) * scale for q, scale, zero in parts])
    got, stored = run(tw.Graph({"x": x}, {"y": y}), cpu, device, array)
    assert_close(got, array @ real.T)
    assert stored < 1.3 * real.size


@pytest.mark.parametrize("encoding", ["float16", "per channel"])
def test_a_batch_norm_goes_into_the_scales(cpu, device, rng, encoding):
    x = random_array(rng, (1, 96, 5, 5))
    nodes, weights, real = encoded(rng, encoding, (64, 96, 1, 1), 0, 1)
    gain, bias, mean, variance = terms = rng.uniform(0.5, 2, (4, 64)).astype("f")
    nodes += [make_node("Conv", ["x", "w"], ["c"]), make_node("BatchNormalization", ["c", *"gbmv"], ["y"], epsilon=0.0)]
    model = onnx_model(nodes, {"x": x}, weights=weights | dict(zip("gbmv", terms, strict=True)), opset=21)
    want = (np.einsum("nchw,oc->nhwo", x, real[:, :, 0, 0]) - mean) / np.sqrt(variance) * gain + bias
    got, stored = run(model, cpu, device, x)
    assert_close(got, want.transpose(0, 3, 1, 2))
    assert stored < 1.3 * weights["q"].nbytes


@pytest.mark.parametrize("through", ["bfloat16", "int8"])
def test_a_cast_that_loses_digits_still_loses_them(cpu, rng, through):
    values = (random_array(rng, (80, 80)) * 20).astype("f2")
    x = tw.placeholder(values.shape)
    y = ops.add(x, ops.cast(ops.cast(ops.cast(tw.constant(values), "float32"), through), "float32"))
    want = values.astype("f").astype(tw.DType(through).numpy).astype("f")
    assert_close(tw.build([x], y, cpu)(np.zeros_like(want)), want, 0)


def random_source(rng, shape):
    """A constant of 16-bit floats, or of integers that are dequantised along some axis or none."""
    dtype = pick(rng, "float16", "bfloat16", "int8", "uint8", "int16")
    if "float" in dtype:
        return ops.cast(tw.constant(random_array(rng, shape), dtype), "float32")
    limits, sizes = np.iinfo(dtype), pick(rng, [], [shape[0], 1], [shape[1]])
    values, zero = (tw.constant(rng.integers(limits.min, limits.max, each), dtype) for each in (shape, sizes))
    scale = tw.constant(rng.uniform(-0.1, 0.1, sizes), pick(rng, "float32", "float32", "float16"))
    return ops.cast(ops.quantisation.dequantise(values, scale, zero), "float32")


def random_step(rng, w):
    rows, columns = w.shape
    factor = tw.constant(rng.uniform(0.5, 2, pick(rng, [], [rows, 1], [columns])), "float32")
    steps = [
        lambda: ops.transpose(w),
        lambda: ops.reshape(w, [columns, rows]),
        lambda: ops.pad(w, [(3, 1), (2, 5)], pick(rng, 0, 0, 1.5)),
        lambda: ops.slice(w, [1, 2], [rows, columns - 1]),
        lambda: ops.flip(w, 0),
        lambda: ops.concat([w, random_source(rng, w.shape)], pick(rng, 0, 1)),
        lambda: ops.concat([w, w], 1),
        lambda: ops.take(w, tw.constant(rng.permutation(rows)), 0),
        lambda: ops.multiply(factor, w),
        lambda: ops.subtract(w, factor),
        lambda: ops.cast(ops.cast(w, pick(rng, "float16", "bfloat16", "float64", "int32")), "float32"),
    ]
    return pick(rng, *steps)()


@pytest.mark.seeds(6, 150)
def test_any_recipe_keeps_its_values(seed):
    rng = np.random.default_rng(seed)
    w = random_source(rng, (72, 80))
    for _ in range(rng.integers(1, 5)):
        w = random_step(rng, w)
    x = tw.placeholder((w.shape[1], w.shape[1]))
    y, identity = ops.dense(x, w), np.eye(w.shape[1], dtype="f")
    want = tw.build([x], y, "reference")(identity)
    np.testing.assert_allclose(tw.build([x], y)(identity), want, rtol=5e-7)
