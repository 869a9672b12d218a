"""Rewrites and fusion may be more exact than a model's own arithmetic, and never less."""

import decimal
import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node

import tilewright as tw
from exactness import check_products_that_cancel
from support import assert_close, configs, onnx_model, random_array, run_onnxruntime


def run(target, nodes, feeds, weights=None, opset=18):
    return tw.compile(onnx_model(nodes, feeds, weights=weights, opset=opset), target).run(feeds)["y"]


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_products_round_before_another_node_adds_them(target, rng, dtype):
    check_products_that_cancel(rng, dtype, target)


def power(target, x, exponent, is_constant=False):
    feeds, weights = ({"x": x}, {"e": exponent}) if is_constant else ({"x": x, "e": exponent}, {})
    return run(target, [make_node("Pow", ["x", "e"], ["y"])], feeds, weights)


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64"])
def test_a_power_that_the_dtype_can_hold_is_exact(target, dtype):
    most = {"int32": 2**31, "float32": 2**24}.get(dtype, 2**53)
    roots = [*range(60), 255, 1001, 46339, 94906265]
    shapes = itertools.product(roots, (1, 2, 4, 8), range(1, 34))
    cases = [(root**index, n / index, root**n) for root, index, n in shapes if root ** max(index, n) < most]
    x, exponent, want = zip(*cases, strict=True)
    assert_close(power(target, np.array(x, dtype), np.array(exponent, "f")), np.array(want, dtype), 0)
    for constant in (0.5, 1.5):
        x, _, want = zip(*(case for case in cases if case[1] == constant), strict=True)
        assert_close(power(target, np.array(x, dtype), np.float32(constant), True), np.array(want, dtype), 0)


def test_a_power_of_float64_is_within_its_last_place(target, rng):
    x = np.concatenate([2.0 ** rng.uniform(-1070, 1020, 150), rng.uniform(0.5, 2, 150), 1 + rng.normal(0, 1e-9, 33)])
    exponent = rng.uniform(-700, 700, x.size) / np.log(x)
    with decimal.localcontext(prec=40):
        exact = [decimal.Decimal(a) ** decimal.Decimal(b) for a, b in zip(x, exponent, strict=True)]
        got = power(target, x, exponent)
        errors = [abs(decimal.Decimal(y) - e) / decimal.Decimal(np.spacing(y)) for y, e in zip(got, exact, strict=True)]
    assert max(errors) < (1 if target == "reference" else 0.6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_powers_of_special_values(target, dtype):
    values = [0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 1e30, -1e30, np.inf, -np.inf, np.nan]
    x, exponent = (np.array(side, dtype) for side in zip(*itertools.product(values, repeat=2), strict=True))
    with np.errstate(all="ignore"):
        pairs = [(power(target, x, exponent), np.power(x, exponent))]
        for constant in (0.5, -3):
            pairs += [(power(target, x, np.array(constant, dtype), True), np.power(x, np.full_like(x, constant)))]
    for got, want in pairs:
        np.testing.assert_allclose(got, want, rtol=4 * np.finfo(dtype).eps)
        np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


_IMAGE = (2, 3, 5, 7)
_OF_SEVERAL_STEPS = {
    "Gemm": ([(5, 37), (37, 9), (9,)], {"alpha": 0.37, "beta": 1.3}),
    "Conv": ([_IMAGE, (4, 3, 2, 2), (4,)], {}),
    "ConvTranspose": ([_IMAGE, (3, 4, 3, 3), (4,)], {"strides": [2, 2]}),
    "DeformConv": ([_IMAGE, (4, 3, 1, 1), (2, 2, 5, 7), (4,)], {}),
    "BatchNormalization": ([_IMAGE, *[(3,)] * 4], {}),
    "Softmax": ([(5, 37)], {}),
    "Sum": ([_IMAGE] * 4, {}),
    "Mish": ([_IMAGE], {}),
    "Selu": ([_IMAGE], {}),
    "LeakyRelu": ([_IMAGE], {"alpha": 0.3}),
    "HardSigmoid": ([_IMAGE], {}),
    "HardSwish": ([_IMAGE], {}),
    "Softsign": ([_IMAGE], {}),
    "MeanVarianceNormalization": ([_IMAGE], {}),
    "RMSNormalization": ([_IMAGE, (7,)], {}),
    "Attention": ([_IMAGE] * 3, {}),
}


@pytest.mark.parametrize("op", _OF_SEVERAL_STEPS)
def test_a_float16_operator_rounds_once(target, rng, op):
    shapes, attributes = _OF_SEVERAL_STEPS[op]
    feeds = {f"x{n}": random_array(rng, shape).astype("float16") for n, shape in enumerate(shapes)}
    if op == "BatchNormalization":
        feeds["x4"] = np.abs(feeds["x4"])
    nodes = [make_node(op, list(feeds), ["y"], **attributes)]
    wide = {name: x.astype("float32") for name, x in feeds.items()}
    (want,) = run_onnxruntime(onnx_model(nodes, wide, opset=23), wide)
    got = run(target, nodes, feeds, opset=23)
    assert got.dtype == "float16"
    np.testing.assert_array_less(np.abs(got - want), np.spacing(np.abs(got)).astype("f") / 2 + 2e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_sum_may_leave_the_dtype_on_its_way(target, dtype):
    """256 * 256 overflows float16, and bfloat16 cannot tell it from 128 more."""
    x, w = np.array([[256, 1]], dtype), np.array([[256], [128]], dtype)
    gemm = make_node("Gemm", ["x", "w", "c"], ["y"], alpha=0.5, beta=2.0)
    assert run(target, [gemm], {"x": x}, {"w": w, "c": np.array([-16384], dtype)}, 22).item() == 64
    weights = {"w": w.reshape(1, 2, 1, 1), "b": np.array([-65280], dtype)}
    conv = make_node("Conv", ["x", "w", "b"], ["y"])
    assert run(target, [conv], {"x": x.reshape(1, 2, 1, 1)}, weights, 22).item() == 384


def test_a_scatter_adds_up_float16_in_float32(target):
    feeds = {"x": np.zeros(1, "float16"), "at": np.zeros(3000, "int64"), "ones": np.ones(3000, "float16")}
    assert run(target, [make_node("ScatterElements", list(feeds), ["y"], reduction="add")], feeds).item() == 3000


@pytest.mark.parametrize("after_conv", [False, True])
@pytest.mark.parametrize(("dtype", "mean"), [("float16", 1001), ("float32", 1000001)])
def test_batch_norm_takes_off_a_large_mean_exactly(target, rng, dtype, mean, after_conv):
    x = (mean + rng.integers(-6, 7, (2, 3, 4, 5)) / 2).astype(dtype)
    vectors = {"scale": [0.3, 5, 7], "bias": [0, 0.25, -0.5], "mean": [mean] * 3, "variance": [1, 4, 1]}
    weights = {name: np.array(values, dtype) for name, values in vectors.items()}
    nodes = [make_node("BatchNormalization", ["a", *vectors], ["y"], epsilon=0.0)]
    nodes.insert(0, make_node("Conv", ["x", "w"], ["a"]) if after_conv else make_node("Identity", ["x"], ["a"]))
    scale, bias, _, variance = (vector.astype(float)[:, None, None] for vector in weights.values())
    want = (x.astype(float) - mean) / np.sqrt(variance) * scale + bias
    got = run(target, nodes, {"x": x}, weights | {"w": np.eye(3, dtype=dtype)[..., None, None]})
    assert_close(got, want.astype(dtype), 1e-6)


def test_batch_norm_is_not_folded_into_weights_that_it_would_overflow(target):
    nodes = [make_node("Conv", ["x", "w"], ["a"]), make_node("BatchNormalization", list("asbmv"), ["y"], epsilon=0.0)]
    vectors = {name: np.array([value], "f") for name, value in zip("sbmv", (1e20, 0, 0, 1), strict=True)}
    got = run(
        target, nodes, {"x": np.full((1, 1, 3, 3), 1e-30, "f")}, vectors | {"w": np.full((1, 1, 1, 1), 1e20, "f")}
    )
    np.testing.assert_allclose(got, 1e10, rtol=1e-6)


def attention(target, feeds, op, factor):
    """With the queries and the keys scaled first, as PyTorch exports it. The keys are transposed before that."""
    nodes = [
        make_node(op, ["q", "c"], ["a"]),
        make_node("Transpose", ["k"], ["t"], perm=[0, 2, 1]),
        make_node(op, ["t", "c"], ["b"]),
        make_node("MatMul", ["a", "b"], ["scores"]),
        make_node("Softmax", ["scores"], ["weights"]),
        make_node("MatMul", ["weights", "v"], ["y"]),
    ]
    with configs() as used:
        got = run(target, nodes, feeds, {"c": np.array(factor, feeds["q"].dtype)})
    assert "cpu/flex_attention/fused" in used or target != "cpu"
    return got


@pytest.mark.parametrize(("op", "factor", "size"), [("Mul", 1e-3, 1e20), ("Div", 1e3, 1e20), ("Mul", 1e8, 1e-8)])
def test_attention_scales_its_operands_before_their_product(target, rng, op, factor, size):
    q, k, v = (random_array(rng, (2, length, 8)) for length in (5, 11, 11))
    feeds = {"q": q * np.float32(size), "k": k * np.float32(size), "v": v}
    scale = (size * factor if op == "Mul" else size / factor) ** 2
    want = softmax(q.astype(float) @ k.swapaxes(1, 2) * scale) @ v
    assert_close(attention(target, feeds, op, factor), want.astype("f"), 1e-5)


def test_attention_blends_values_whose_plain_sum_would_overflow(target, rng):
    q, k = (random_array(rng, (2, length, 8)) for length in (5, 37))
    v = rng.uniform(1e38, 3e38, k.shape).astype("f")
    want = softmax(q.astype(float) @ k.swapaxes(1, 2) * 0.01) @ v
    assert_close(attention(target, {"q": q, "k": k, "v": v}, "Mul", 0.1), want.astype("f"), 1e-5)


def test_a_fused_attention_of_float16_rounds_once(rng):
    feeds = {name: random_array(rng, (2, 11, 8)).astype("float16") for name in "qkv"}
    q, k, v = (x.astype(float) for x in feeds.values())
    got = attention("cpu", feeds, "Mul", 0.5)
    want = softmax(q @ k.swapaxes(1, 2) / 4) @ v
    np.testing.assert_array_less(np.abs(got - want), np.spacing(np.abs(got)).astype("f") / 2 + 2e-6)
