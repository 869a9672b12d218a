"""Kinds of fault that other compilers have had: a stored case of each, and the same kind with other parameters.

A case's file holds its model, and for each set of data its inputs and outputs. At least two independent implementations
agree on those outputs; ONNX Runtime alone is not right on all of them. Windows, resizing and transposed convolutions
have their sweeps in test_operators.py and test_images.py, and quantisation in test_quantised.py.
"""

import itertools
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, onnx_model, random_array, run_onnxruntime


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("cases").glob("*.npz")), ids=lambda path: path.stem)
def test_stored_case(target, path):
    with np.load(path) as stored:
        model = tw.compile(stored["model"].tobytes(), target)
        for data in sorted({key.partition("/")[0] for key in stored} - {"model"}):
            outputs = model.run({info.name: stored[f"{data}/input_{n}"] for n, info in enumerate(model.inputs)})
            for n, got in enumerate(outputs.values()):
                want = stored[f"{data}/output_{n}"]
                assert_close(got, want)
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


def run(target, op, *arrays, opset=18, weights=None, **attributes):
    feeds = {f"x{n}": array for n, array in enumerate(arrays)}
    model = onnx_model([make_node(op, [*feeds, *(weights or {})], ["y"], **attributes)], feeds, "y", weights, opset)
    return tw.compile(model, target).run(feeds)["y"]


def pairs(values, dtype):
    return [np.array(side, dtype) for side in zip(*itertools.product(values, repeat=2), strict=True)]


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint16"])
def test_integer_division_is_exact_and_never_traps(target, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, b = pairs([value for value in (low, low + 1, -7, -2, -1, 0, 1, 3, high - 1, high) if value >= low], dtype)
    with np.errstate(all="ignore"):
        assert_close(run(target, "Div", a, b), (a - np.fmod(a, b)) // b)
        for fmod, oracle in enumerate((np.mod, np.fmod)):
            assert_close(run(target, "Mod", a, b, fmod=fmod), np.where(b == 0, a, oracle(a, b)))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_float_remainders_are_exact(target, rng, dtype):
    info = np.finfo(dtype)
    spread = rng.uniform(-1, 1, 25) * 2.0 ** rng.integers(info.minexp, info.maxexp, 25)
    a, b = pairs([*spread, 0, -0.0, 1, -3, 0.1, info.max, -info.tiny, np.inf, -np.inf, np.nan], dtype)
    for fmod, oracle in enumerate((np.mod, np.fmod)):
        with np.errstate(all="ignore"):
            got, want = run(target, "Mod", a, b, fmod=fmod, opset=28), oracle(a, b)
        np.testing.assert_array_equal(got, want)
        np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_extremes_keep_a_nan_wherever_it_is(target, dtype):
    x = np.where(np.eye(37), np.nan, np.arange(37)).astype(dtype)
    for op, oracle in (("Max", np.maximum), ("Min", np.minimum)):
        assert_close(run(target, op, x, x[::-1].copy(), x[:1]), oracle(oracle(x, x[::-1]), x[:1]))
        assert np.isnan(run(target, f"Reduce{op}", x, weights={"axes": np.array([1])})).all()


@pytest.mark.parametrize("length", [1, 15, 17, 129, 1031])
def test_a_reduction_covers_exactly_its_axis(target, rng, length):
    x = -1 - rng.integers(1, 4, (3, length)).astype("f")
    x[:, -1] = -1
    assert_close(run(target, "ReduceMax", x, axes=[1], opset=13), np.full((3, 1), -1, "f"))
    assert_close(run(target, "ArgMin", x, axis=1, keepdims=0), x.argmin(1))
    assert_close(run(target, "ArgMin", x, axis=1, keepdims=0, select_last_index=1), length - 1 - x[:, ::-1].argmin(1))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_sums_of_exponentials_do_not_overflow(target, dtype):
    x = np.array([[9e3, 9e3, 0], [-9e3, -9e3, -np.inf], [-np.inf] * 3, [np.inf, 0, -np.inf], [np.nan, 1, 2]], dtype)
    with np.errstate(invalid="ignore"):
        want = np.logaddexp.reduce(x.astype(float), 1)
    assert_close(run(target, "ReduceLogSumExp", x, axes=[1], keepdims=0, opset=11), want.astype(dtype))
    assert_close(run(target, "LogSoftmax", x[:2]), (x[:2] - want[:2, None]).astype(dtype), 1e-3)


def test_a_softmax_of_more_halves_than_a_half_can_count(target):
    assert_close(
        run(target, "Softmax", np.zeros((1, 70001), "float16")), np.full((1, 70001), 1 / 70001, "float16"), 1e-7
    )


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize(
    ("opset", "attributes"), [(9, {}), (11, {"axis": -2}), (12, {"axis": 0}), (13, {}), (13, {"axis": 1})]
)
def test_the_softmax_family_has_the_meaning_of_its_opset(target, rng, op, opset, attributes):
    feeds = {"x": random_array(rng, (2, 3, 5, 7))}
    model = onnx_model([make_node(op, ["x"], ["y"], **attributes)], feeds, opset=opset)
    assert_close(tw.compile(model, target).run(feeds)["y"], run_onnxruntime(model, feeds)[0])


@pytest.mark.parametrize(
    ("a", "b"), [((3, 0), (0, 5)), ((0, 4), (4, 5)), ((2, 3, 0), (2, 0, 5)), ((0, 3, 4), (4, 5)), ((0,), (0,))]
)
def test_products_of_empty_matrices(target, a, b):
    a, b = np.ones(a, "f"), np.ones(b, "f")
    assert_close(run(target, "MatMul", a, b), a @ b)
    assert_close(run(target, "MatMul", a, weights={"b": b}), a @ b)


def test_slices_in_either_direction_from_and_to_anywhere(target):
    x, edges = np.arange(7, dtype="f"), (-(2**63), -9, -7, -1, 0, 3, 7, 2**63 - 1)
    bounds = list(itertools.product(edges, edges, (-(2**63), -2, -1, 3)))[:: 1 if target == "reference" else 9]
    nodes = [make_node("Slice", ["x", f"s{n}", f"e{n}", "", f"t{n}"], [f"y{n}"]) for n in range(len(bounds))]
    weights = {f"{key}{n}": np.array([v]) for n, each in enumerate(bounds) for key, v in zip("set", each, strict=True)}
    model = onnx_model(nodes, {"x": ("n",)}, [node.output[0] for node in nodes], weights)
    for got, (start, end, step) in zip(tw.compile(model, target).run({"x": x}).values(), bounds, strict=True):
        assert_close(got, x[max(start, -7) : end : step], 0, f"{start}:{end}:{step}")


@pytest.mark.parametrize("op", ["LayerNormalization", "InstanceNormalization"])
def test_variance_survives_a_large_mean(target, rng, op):
    x, count = random_array(rng, (2, 3, 131)) + 1000, 131 if op == "LayerNormalization" else 3
    wide = x.astype(float)
    want = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-5)
    got = run(target, op, x, weights={"scale": np.ones(count, "f"), "bias": np.zeros(count, "f")})
    assert_close(got, want.astype("f"), 1e-3)


@pytest.mark.parametrize("shape", [(8,), (8, 1), (8, 1, 1), (2, 1, 1, 1)], ids=str)
def test_a_factor_after_relu_stays_there_and_on_its_axis(target, rng, shape):
    nodes = [make_node("Conv", ["x", "w"], ["a"]), make_node("Relu", ["a"], ["b"]), make_node("Mul", ["b", "s"], ["y"])]
    feeds, weights = (
        {"x": random_array(rng, (2, 3, 9, 9))},
        {"w": random_array(rng, (8, 3, 2, 2)), "s": random_array(rng, shape)},
    )
    model = onnx_model(nodes, feeds, weights=weights)
    assert_close(tw.compile(model, target).run(feeds)["y"], run_onnxruntime(model, feeds)[0])


@pytest.mark.parametrize(("value", "own"), [(0, 0), (0, 1), (-1.5, 0)])
def test_a_pad_before_a_max_pool_takes_part_in_it(target, rng, value, own):
    nodes = [
        make_node("Pad", ["x", "p", "v"], ["a"]),
        make_node("MaxPool", ["a"], ["y"], kernel_shape=[3, 2], pads=[own] * 4),
    ]
    feeds = {"x": random_array(rng, (1, 3, 5, 7)) - 3}
    model = onnx_model(nodes, feeds, weights={"p": np.array([0, 0, 1, 0, 0, 0, 2, 1]), "v": np.float32(value)})
    assert_close(tw.compile(model, target).run(feeds)["y"], run_onnxruntime(model, feeds)[0])
