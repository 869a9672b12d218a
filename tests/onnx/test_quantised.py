"""Quantised models against ONNX Runtime, which runs them node by node as they are written.

Scales are powers of two unless a test says otherwise. Floats then make no error, and every byte must agree.
"""

import itertools
import platform

import numpy as np
import pytest
from onnx.helper import make_node

import tilewright as tw
from quantised_models import Builder, residual_network
from support import assert_close, configs, onnx_model, pick, random_array, run_onnxruntime
from tilewright.compiler.pipeline import compile_graph
from tilewright.dispatch.front_end import ReadOptions, Source
from tilewright.onnx import import_model
from tilewright.runtime.options import Options


def check(model, target, *feeds):
    """Returns the operators that ran on integer templates."""
    with configs() as used:
        compiled = tw.compile(model, target)
    for feed in feeds:
        for got, want in zip(compiled.run(feed).values(), run_onnxruntime(model, feed), strict=True):
            assert_close(got, want, 1e-5)
    return {name.split("/")[1] for name in used if "/int8" in name}


def artifact(model):
    data = model.SerializeToString()
    graph, _ = import_model(
        Source(len(data), lambda start, length: data[start : start + length]), "model", None, ReadOptions({})
    )
    return compile_graph(graph, Options("cpu", 2, None))


def kernels(model):
    return [launch.label for phase in artifact(model).plan.phases for launch in phase.steps]


def is_cpu(target):
    return target.startswith("cpu")


@pytest.mark.seeds(4, 60)
def test_conv_between_pairs(cpu, seed):
    b = Builder(rng := np.random.default_rng([seed, len(cpu)]))
    groups, channels, filters, window = pick(rng, 1, 1, 1, 2), pick(rng, 3, 8, 17), pick(rng, 1, 6, 35), pick(rng, 1, 3)
    pads = pick(rng, {"pads": rng.integers(0, 3, 4).tolist()}, {"pads": [1] * 4}, {"auto_pad": "SAME_UPPER"})
    dtype, is_centred = pick(rng, "int8", "uint8"), groups > 1 or seed % 2 == 0
    w = b.stored((groups * filters, channels, window, window), dtype, pick(rng, 0, None), is_centred=is_centred)
    x, stride = b.rounded("x", pick(rng, "int8", "uint8")), pick(rng, 1, 2)
    y = b("Conv", x, w, *pick(rng, [], [b.bias(groups * filters)]), group=groups, strides=[stride] * 2, **pads)
    y = pick(rng, y, b("Relu", y), b("Clip", y, np.float32(-0.25), np.float32(1.5)))
    y = pick(rng, y, b.rounded(y, "uint8"), b("QuantizeLinear", y, b.scale(-5), np.int8(-7)))
    feeds = {"x": random_array(rng, (2, groups * channels, 9, 6)) * 3}
    # A lone filter may run faster in floats, with vectors along the channels.
    assert check(b.model(feeds, y), cpu, feeds) or not is_cpu(cpu) or filters == 1


@pytest.mark.seeds(4, 40)
def test_matmul_and_gemm_between_pairs(cpu, seed):
    b = Builder(rng := np.random.default_rng([seed, len(cpu)]))
    depth, columns, dtype = pick(rng, 5, 32, 70), pick(rng, 1, 19, 64), pick(rng, "int8", "uint8")
    x, is_centred, per_column = b.rounded("x", pick(rng, "int8", "uint8")), pick(rng, True, False), pick(rng, 0, 1)
    if seed % 2:
        w = b.stored((columns, depth), dtype, 0 if per_column else None, is_centred=is_centred)
        y = b("Gemm", b("Flatten", x, axis=2), w, b.bias(columns), transB=1, alpha=pick(rng, 1.0, 0.5))
    else:
        y = b("MatMul", x, b.stored((depth, columns), dtype, 1 if per_column else None, is_centred=is_centred))
    feeds = [{"x": random_array(rng, (2, rows, depth)) * 3} for rows in (1, 13)]
    assert check(b.model({"x": (2, "rows", depth)}, b.rounded(y)), cpu, *feeds) or not is_cpu(cpu)


@pytest.mark.parametrize(("left", "right"), list(itertools.product(["int8", "uint8"], repeat=2)))
def test_matmul_integer_takes_a_zero_point_for_each_row_and_column(cpu, rng, left, right):
    b = Builder(rng)
    w, w_zero = b.bytes((300, 21), right), b.bytes(21, right)
    feeds = {"x": b.bytes((11, 300), left), "zero": b.bytes(11, left)}
    y = b("MatMulInteger", "x", w, "zero", w_zero)
    want = (feeds["x"].astype(np.int64) - feeds["zero"][:, None]) @ (w.astype(np.int64) - w_zero)
    assert_close(tw.compile(b.model(feeds, y), cpu).run(feeds)[y], want.astype(np.int32))


def test_dynamic_quantisation(target, rng):
    b = Builder(rng)
    model = b.model({"x": ("rows", "columns")}, *b("DynamicQuantizeLinear", "x", results=3))
    x = random_array(rng, (301, 131))
    check(model, target, *({"x": each} for each in (x, x[:3, :5], abs(x[:1]), -abs(x[:2]), x[:1, :1], x[:2] * 0)))


def test_a_nan_shows_in_the_dynamic_scale(target, rng):
    b = Builder(rng)
    model = tw.compile(b.model({"x": (40,)}, scale := b("DynamicQuantizeLinear", "x", results=3)[1]), target)
    for nan in (np.nan, -np.nan):
        assert np.isnan(model.run({"x": np.float32([*range(-19, 20), nan])})[scale])


def test_padding_takes_a_zero_point_that_is_found_in_the_run(cpu, rng):
    b = Builder(rng)
    x, _, zero = b("DynamicQuantizeLinear", "x", results=3)
    y = b("ConvInteger", x, b.bytes((18, 9, 3, 3), "uint8"), zero, np.uint8(100), pads=[1, 2, 0, 1])
    feeds = [{"x": random_array(rng, (1, 9, size, 7)) + shift} for size, shift in ((2, 1), (11, -1))]
    assert check(b.model({"x": (1, 9, "height", 7)}, y), cpu, *feeds) or not is_cpu(cpu)


@pytest.mark.seeds(1, 10)
def test_residual_network(cpu, seed):
    rng, dtype = np.random.default_rng(seed), ["int8", "uint8"][seed % 2]
    narrowed = check(residual_network(Builder(rng), dtype), cpu, {"x": random_array(rng, (2, 3, 14, 13))})
    assert narrowed >= {"conv2d"} or not is_cpu(cpu)
    assert "depthwise_conv2d" in narrowed or not is_cpu(cpu) or platform.machine() != "x86_64"


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(255), np.int8(-77)])
def test_quantising_saturates_and_rounds_ties_to_even(cpu, zero):
    x = np.array([*np.arange(-300, 300, 0.5), np.nan, np.inf, -np.inf, 3e9, -3e9, 4e4, -4e4, 1e38] * 2, "f")
    b, limits = Builder(None), np.iinfo(zero.dtype)
    y = b("QuantizeLinear", "x", np.float32(1), zero)
    want = np.nan_to_num(np.rint(x.astype(float)) + int(zero), nan=limits.min).clip(limits.min, limits.max)
    assert_close(tw.compile(b.model({"x": x}, y), cpu).run({"x": x})[y], want.astype(zero.dtype))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
def test_data_is_unsigned_on_x86_so_that_padding_after_a_relu_needs_no_copy(rng):
    b = Builder(rng)
    y = b("Conv", b.pair("x", b.scale(-5), np.int8(-128)), b.stored((16, 8, 3, 3)), pads=[1] * 4, strides=[2, 2])
    assert sum("Conv" in label for label in kernels(b.model({"x": (1, 8, 9, 9)}, y))) == 1


def test_with_any_scales_only_a_rare_tie_goes_the_other_way(rng):
    model, feeds = residual_network(Builder(rng, is_exact=False), "int8"), {"x": random_array(rng, (2, 3, 14, 13))}
    (got,), (want,) = tw.compile(model).run(feeds).values(), run_onnxruntime(model, feeds)
    assert np.mean(got != want) < 0.01
    assert abs(got - want).max() < 2**-6


@pytest.mark.parametrize("scale", [6, 110])
def test_an_exact_tie_goes_to_the_even_number_whatever_the_scale(cpu, rng, scale):
    b, one = Builder(rng), np.float32(1)
    x, w = rng.integers(-9, 10, (201, 64)).astype("f"), rng.integers(-30, 31, (64, 70), np.int8)
    product = b("MatMul", b.pair("x", one, np.int8(0)), b("DequantizeLinear", w, one))
    y = b("QuantizeLinear", b("Add", product, np.full(70, 7, "f")), np.float32(scale), np.int8(0))
    want = np.rint((x.astype(float) @ w + 7) / scale).clip(-128, 127).astype("int8")
    assert_close(tw.compile(b.model({"x": x}, y), cpu).run({"x": x})[y], want)


def test_pairs_and_residual_adds_have_no_kernels_of_their_own(rng):
    between = kernels(residual_network(Builder(rng), "int8"))[1:-1]
    assert all("Conv" in label or "MaxPool" in label or label == "pad" for label in between)


def test_layers_that_differ_only_in_their_scales_share_a_kernel(rng):
    b, y = Builder(rng), "x"
    for n in range(8):
        y = b("MatMul", b.pair(y, np.float32(2.0 ** -(4 + n)), np.uint8(100 + n)), b.stored((16, 16), axis=1))
    feeds = {"x": random_array(rng, (5, 16))}
    check(model := b.model(feeds, y), "cpu", feeds)
    assert len({step.kernel for step in artifact(model).plan.phases[0].steps}) <= 4


def test_a_product_that_is_also_an_output_keeps_its_scale(target, rng):
    b = Builder(rng)
    y = b("Relu", b("MatMul", b.rounded("x"), b.stored((8, 5), axis=1)))
    feeds = {"x": random_array(rng, (3, 8))}
    check(b.model(feeds, y, b("QuantizeLinear", y, b.scale(-6), np.int8(3))), target, feeds)


def test_scales_along_the_depth_leave_a_product_in_floats(target, rng):
    b = Builder(rng)
    by_weights = b("MatMul", b.rounded("x"), b.stored((8, 8), axis=0))
    by_data = b("MatMul", b.pair("x", b.scale(-5, 8), b.bytes(8, "int8")), b.stored((8, 8), axis=1))
    feeds = {"x": random_array(rng, (8, 8))}
    assert not check(b.model(feeds, by_weights, by_data), target, feeds)


def test_a_sum_that_may_not_fit_32_bits_is_left_in_floats(rng):
    b, one = Builder(rng), np.float32(1)
    w = b("DequantizeLinear", np.full((40_000, 2), 255, np.uint8), one)
    feeds = {"x": np.full((1, 40_000), 255, np.uint8)}
    model = b.model(feeds, y := b("MatMul", b("DequantizeLinear", "x", one), w))
    np.testing.assert_allclose(tw.compile(model).run(feeds)[y], 255 * 255 * 40_000.0, rtol=1e-3)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_an_embedding_table_stays_in_bytes(rng, axis):
    b = Builder(rng)
    feeds = {"x": rng.integers(-3000, 3000, (2, 7))}
    model = b.model(feeds, b("Gather", b.stored((3000, 40), "uint8", axis, is_centred=False), "x"))
    check(model, "cpu", feeds)
    assert artifact(model).weights.size < 3000 * 40 * 1.2


@pytest.mark.seeds(1, 16)
def test_a_product_of_two_activations_runs_on_integers(cpu, seed):
    rng = np.random.default_rng(seed)
    b, rows, depth, columns = Builder(rng), pick(rng, 7, 30), pick(rng, 5, 18, 67), pick(rng, 3, 19, 70)
    feeds = {"a": random_array(rng, (2, rows, 3, depth)), "b": random_array(rng, (pick(rng, 1, 2), columns, 3, depth))}
    left = b("Transpose", b.rounded("a", pick(rng, "int8", "uint8")), perm=[0, 2, 1, 3])
    right = b("Transpose", b.rounded("b", pick(rng, "int8", "uint8")), perm=[0, 2, 3, 1])
    model = b.model(feeds, y := b.rounded(b("MatMul", left, right), exponent=-2))
    with configs() as used:
        compiled = tw.compile(model, cpu)
    assert not is_cpu(cpu) or "instruction" in used["cpu/batch_matmul/pack"]
    assert_close(compiled.run(feeds)[y], run_onnxruntime(model, feeds)[0], 1e-5)


def test_the_zero_points_of_transposed_activations_are_taken_out_in_the_epilogue(rng):
    b = Builder(rng)
    left, right = b("Transpose", "a", perm=[1, 0, 2]), b("Transpose", "b", perm=[1, 2, 0])
    feeds = {"a": b.bytes((5, 3, 8), "uint8"), "b": b.bytes((7, 3, 8), "int8")}
    model = b.model(feeds, b("MatMulInteger", left, right, np.uint8(9), np.int8(3)))
    check(model, "cpu", feeds)
    assert len(kernels(model)) == 3  # Each operand's sums, and the product.


@pytest.mark.long
@pytest.mark.parametrize("rounds_scores", [True, False])
def test_attention_of_any_length_runs_on_integers_if_its_scores_are_quantised(rng, rounds_scores):
    b = Builder(rng)
    x = b.rounded("x")
    scores = b("MatMul", x, b("Transpose", x, perm=[0, 2, 1]))
    weights = b("Softmax", b.rounded(scores, exponent=-1) if rounds_scores else scores)
    y = b("MatMul", b.pair(weights, np.float32(1 / 256), np.int8(-128)), x)
    model = b.model({"x": (2, "length", 6)}, b.rounded(y) if rounds_scores else y)
    with configs() as used:
        compiled = tw.compile(model)
    assert ("instruction" in used.get("cpu/batch_matmul/pack", {})) == rounds_scores
    assert any("attention" in name for name in used) != rounds_scores
    for length in (1, 9, 70):
        feeds = {"x": random_array(rng, (2, length, 6))}
        (got,), (want,) = compiled.run(feeds).values(), run_onnxruntime(model, feeds)
        assert np.mean(abs(got - want) > 1e-5) < 0.02


@pytest.mark.long
def test_a_sum_of_two_activations_that_may_not_fit_32_bits_is_left_in_floats(rng):
    b, one = Builder(rng), np.float32(1)
    product = b("MatMul", b("DequantizeLinear", "a", one), b("DequantizeLinear", "b", one))
    feeds = {"a": np.full((1, 1, 40_000), 255, np.uint8), "b": np.full((1, 40_000, 2), 255, np.uint8)}
    model = b.model(feeds, y := b("QuantizeLinear", product, np.float32(2**24), np.uint8(0)))
    assert tw.compile(model).run(feeds)[y].tolist() == [[[155, 155]]]


def test_attention_fuses_between_products_that_share_their_bytes(rng):
    b = Builder(rng)
    x, scale, zero = b("DynamicQuantizeLinear", "x", results=3)

    def heads(order):
        sums = b("Cast", b("MatMulInteger", x, b.bytes((32, 32), "int8"), zero), to=1)
        real = b("Mul", sums, b("Mul", scale, b.scale(-10, 32)))
        return b("Transpose", b("Reshape", real, np.array([1, -1, 2, 16])), perm=order)

    scores = b("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
    model = b.model({"x": (1, 19, 32)}, b("MatMul", b("Softmax", scores), heads([0, 2, 1, 3])))
    with configs() as used:
        labels = kernels(model)
    assert any("/flex_attention/" in name for name in used)
    assert sum("(DynamicQuantizeLinear)" in label for label in labels) <= 4
    assert check(model, "cpu", {"x": random_array(rng, (1, 19, 32))}) == {"dense"}


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("QuantizeLinear", [np.ones((4, 3), "f")], {"block_size": 3}, "does not fit a block_size"),
        ("QuantizeLinear", [np.ones(5, "f")], {}, "vector of 6"),
        ("QuantizeLinear", [np.ones((4, 6), "f")], {}, "one value, or be a vector"),
        ("QuantizeLinear", [np.float32(1)], {"output_dtype": 8}, "unsupported type string"),
        ("QuantizeLinear", [np.float32(1), np.int8(0)], {"output_dtype": 2}, "zero point is int8"),
        ("QuantizeLinear", [np.float32(1), np.int32(0)], {}, "8 or 16 bits"),
        ("DequantizeLinear", [np.float32(1)], {}, "must be integers"),
        ("MatMulInteger", [np.ones((6, 2), np.int8)], {}, "int8 or uint8"),
    ],
)
def test_what_is_not_supported_is_named(rng, op, inputs, attributes, message):
    b = Builder(rng)
    with pytest.raises(tw.Error, match=message):
        tw.compile(b.model({"x": (4, 6)}, b(op, "x", *inputs, **attributes)))


def pointwise(b, x):
    return b.rounded(b("Conv", x, b.stored((5, 4, 1, 1))))


SPELLINGS = {
    "weights quantised in the graph": lambda b: b(
        "Conv", b.rounded("x"), b.pair(random_array(b.rng, (5, 4, 2, 2)), b.scale(-5), np.int8(0)), dilations=[2, 1]
    ),
    "channels last": lambda b: b("Conv", b("Transpose", b.rounded("x"), perm=[0, 3, 1, 2]), b.stored((5, 6, 1, 2))),
    "one spatial axis": lambda b: b(
        "Conv", b("Reshape", b.rounded("x"), np.array([0, 4, -1])), b.stored((3, 4, 5)), pads=[2, 1]
    ),
    "strided SAME": lambda b: b("Conv", b.rounded("x"), b.stored((3, 4, 3, 3)), strides=[2, 2], auto_pad="SAME_LOWER"),
    "a vector of weights": lambda b: b("MatMul", b.rounded("x"), b.stored((6,), axis=None, is_centred=False)),
    "weights on the left": lambda b: b("MatMul", b.stored((3, 6)), b("Transpose", b.rounded("x"), perm=[0, 1, 3, 2])),
    "two sets of data": lambda b: b("MatMul", b.rounded("x"), b("Transpose", b.rounded("x"), perm=[0, 1, 3, 2])),
    "weights alone": lambda b: b("MatMul", "x", b.stored((6, 3), axis=1)),
    "a scale for each image": lambda b: b(
        "MatMul",
        b("DequantizeLinear", b("QuantizeLinear", "x", b.scale(-5)), b.scale(-5, 2), b.bytes(2, "uint8"), axis=0),
        b.stored((6, 3), axis=1, is_centred=False),
    ),
    "a pool that changes the scale": lambda b: b.rounded(
        b("MaxPool", b.rounded("x"), kernel_shape=[1, 2]), exponent=-3
    ),
    "a pool with a negative scale": lambda b: b.pair(
        b("MaxPool", b.pair("x", np.float32(-0.125), np.int8(3)), kernel_shape=[1, 2]), np.float32(-0.125), np.int8(3)
    ),
    "a negative scale after relu": lambda b: b.pair(
        b("Relu", b("MatMul", b.rounded("x"), b.stored((6, 3), axis=1))), np.float32(-0.125), np.int8(3)
    ),
    "a sum with itself": lambda b: b.rounded(b("Add", y := pointwise(b, b.rounded("x")), y)),
    "a sum that broadcasts": lambda b: b.rounded(b("Add", b.stored((5, 1, 1)), pointwise(b, b.rounded("x")))),
    "a bias from data": lambda b: b.rounded(
        b("Add", b("MatMul", b.rounded("x"), b.stored((6, 6), axis=1)), b.rounded("x"))
    ),
    "bytes that are moved": lambda b: pointwise(
        b,
        b(
            "DequantizeLinear",
            b("Transpose", b("QuantizeLinear", "x", b.scale(-5), np.int8(1)), perm=[0, 1, 3, 2]),
            b.scale(-5),
        ),
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings(rng, name):
    b = Builder(rng)
    feeds = [{"x": random_array(rng, (2, 4, height, 6)) * 2} for height in (3, 8)]
    check(b.model({"x": (2, 4, "height", 6)}, SPELLINGS[name](b)), "cpu", *feeds)


@pytest.mark.parametrize(("axis", "block"), [(0, 4), (0, 6), (1, 2)])
def test_a_product_with_weights_in_blocks(target, rng, axis, block):
    shape = [-(-size // block) if n == axis else size for n, size in enumerate((6, 5))]
    weights = {"w": rng.integers(-128, 128, (6, 5), np.int8), "s": random_array(rng, shape), "t": np.float32(0.125)}
    nodes = [
        make_node("QuantizeLinear", ["x", "t"], ["a"]),
        make_node("DequantizeLinear", ["a", "t"], ["b"]),
        make_node("DequantizeLinear", ["w", "s"], ["c"], axis=axis, block_size=block),
        make_node("MatMul", ["b", "c"], ["y"]),
    ]
    feeds = {"x": random_array(rng, (7, 6))}
    model = onnx_model(nodes, feeds, weights=weights, opset=21)
    assert_close(tw.compile(model, target).run(feeds)["y"], run_onnxruntime(model, feeds)[0])
