"""The random operators: their distributions, and when their values repeat."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

import tilewright as tw
from support import onnx_model
from tilewright.ops import random

COUNT = 20_011
X = {"x": np.zeros(33, "float32")}


def noise(**attributes):
    return onnx_model([make_node("RandomUniformLike", ["x"], ["y"], **attributes)], {"x": ["n"]})


def runs(model, count=3):
    return np.array([model.run(X)["y"] for _ in range(count)])


def all_differ(rows):
    return len({row.tobytes() for row in rows}) == len(rows)


def assert_follows(values, cdf):
    """Kolmogorov and Smirnov's test, which a right sample fails once in 10,000."""
    shares = cdf(np.sort(values.astype(float).ravel()))
    assert np.abs(shares - (np.arange(shares.size) + 0.5) / shares.size).max() < 2.23 / math.sqrt(shares.size)


def normal_cdf(x):
    return np.array([0.5 + math.erf(value / math.sqrt(2)) / 2 for value in x])


def test_the_generator_gives_the_known_answers_of_threefry(target):
    """These are the vectors that Random123 publishes for Threefry-2x32 with 20 rounds, with word 0 at the bottom."""
    keys, counters, answers = np.array(
        [
            [0, 0, 0x99BA4EFE_6B200159],
            [2**64 - 1, 2**64 - 1, 0xBB002BE7_1CB996FC],
            [0x03707344_13198A2E, 0x85A308D3_243F6A88, 0x483DF7A0_C4923A9C],
        ],
        "uint64",
    ).T
    key = tw.placeholder([3], "uint64", "key")
    counter = tw.placeholder([3], "uint64", "counter")
    bits = tw.compute([3], lambda i: random.threefry(key[i], counter[i]))
    np.testing.assert_array_equal(tw.build([key, counter], bits, target)(keys, counters), answers)


def test_each_operator_has_its_distribution_and_the_same_values_on_every_target(target):
    if target == "reference":
        pytest.skip("each other target is compared with this one")
    nodes = [
        make_node("RandomUniform", [], ["uniform"], shape=[COUNT], low=-2.0, high=6.0),
        make_node("RandomUniform", [], ["twin"], shape=[COUNT], low=-2.0, high=6.0),
        make_node("RandomUniformLike", ["p"], ["float16"], dtype=TensorProto.FLOAT16, low=1.0, high=2.0),
        make_node("RandomNormalLike", ["p"], ["normal"], mean=3.0, scale=0.5),
        make_node("RandomNormal", [], ["float64"], shape=[COUNT], dtype=TensorProto.DOUBLE),
        make_node("Bernoulli", ["p"], ["bernoulli"], dtype=TensorProto.INT32),
        make_node("Multinomial", ["logits"], ["classes"], sample_size=COUNT),
        make_node("Dropout", ["p", "ratio", "training"], ["dropped", "mask"]),
    ]
    chances = np.array([[0.5, 0, 0.2, 0.3, 0], [0, 0.01, 0, 0, 0.99]])
    with np.errstate(divide="ignore"):
        logits = (np.log(chances) + 200).astype("float32")
    p = np.resize(np.float32([0, 0.3, 1]), 3 * COUNT).reshape(COUNT, 3)
    feeds = {"p": p, "logits": logits, "ratio": np.array(0.25, "float32"), "training": np.array(True)}
    shapes = feeds | {"p": ["n", 3], "logits": ["batch", "classes"]}
    file = onnx_model(nodes, shapes, [name for node in nodes for name in node.output])
    model = tw.compile(file, target, seed=5, threads=2)
    got = model.run(feeds)

    assert [info.name for info in model.inputs] == list(feeds)
    assert_follows(got["uniform"], lambda x: (x + 2) / 8)
    assert_follows(got["float16"], lambda x: x - 1)
    assert got["float16"].max() < 2
    assert_follows((got["normal"] - 3) / 0.5, normal_cdf)
    assert_follows(got["float64"], normal_cdf)
    assert abs(np.corrcoef(got["uniform"], got["twin"])[0, 1]) < 0.03
    assert abs(np.corrcoef(got["normal"][:, 0], got["normal"][:, 1])[0, 1]) < 0.03
    assert got["bernoulli"].mean(0).tolist() == [0, pytest.approx(0.3, abs=0.013), 1]
    shares = np.array([np.bincount(row, minlength=5) / COUNT for row in got["classes"]])
    assert (abs(shares - chances) <= 4 * np.sqrt(chances * (1 - chances) / COUNT)).all()
    assert got["mask"].mean() == pytest.approx(0.75, abs=0.007)
    np.testing.assert_allclose(got["dropped"], p * got["mask"] / 0.75, 1e-6)

    for name, want in tw.compile(file, "reference", seed=5).run(feeds).items():
        assert got[name].dtype == want.dtype
        np.testing.assert_allclose(got[name].astype(float), want.astype(float), 0, 2e-6, err_msg=name)

    evaluating = model.run(feeds | {"training": np.array(False)})
    assert evaluating["mask"].all()
    np.testing.assert_array_equal(evaluating["dropped"], p)
    with pytest.raises(tw.Error, match="the ratio must be at least 0, and less than 1"):
        model.run(feeds | {"ratio": np.array(1, "float32")})


def test_a_seed_repeats_the_sequence_of_runs_and_is_no_part_of_the_cached_model(cache_dir):
    first = runs(tw.compile(noise(), seed=0, threads=1))
    stored = sorted(cache_dir.rglob("*"))
    other_seed = runs(tw.compile(noise(), seed=1, threads=1))
    unseeded = [runs(tw.compile(noise(), threads=1)) for _ in range(2)]
    assert sorted(cache_dir.rglob("*")) == stored
    assert all_differ([*first, *other_seed, *unseeded[0], *unseeded[1]])

    model = tw.compile(noise(), seed=0, threads=2, shapes={"x": [33]})
    with pytest.raises(tw.Error, match="must have shape"):
        model.run({"x": np.zeros(2, "float32")})
    np.testing.assert_array_equal(runs(model), first)
    model.reseed(1)
    np.testing.assert_array_equal(runs(model), other_seed)


def test_the_seed_of_a_node_repeats_its_runs_whatever_the_seed_of_the_model():
    first = runs(tw.compile(noise(seed=1.5), "reference"))
    np.testing.assert_array_equal(runs(tw.compile(noise(seed=1.5), "reference", seed=9)), first)
    assert all_differ([*first, *runs(tw.compile(noise(seed=1.25), "reference"))])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_concurrent_runs_and_a_forked_child_draw_other_values():
    model = tw.compile(noise(), seed=0)
    with ThreadPoolExecutor(4) as pool:
        assert all_differ(np.concatenate([*pool.map(runs, [model] * 4, [50] * 4)]))
    model.reseed(None)
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writing, runs(model, 1).tobytes())
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        assert all_differ([np.frombuffer(pipe.read(), "float32").reshape(33), *runs(model)])


def test_a_model_with_state_draws_anew_at_each_run():
    nodes = [make_node("RandomUniformLike", ["x"], ["y"]), make_node("Add", ["total", "y"], ["next"])]
    file = onnx_model(nodes, {"x": [33], "total": [33]}, ["y", "next"])
    model = tw.compile(file, state={"total": "next"}, seed=0)
    assert [info.name for info in model.inputs] == ["x"]
    state = model.state()
    rows = runs(state)
    np.testing.assert_array_equal(rows, runs(tw.compile(noise(), "reference", seed=0)))
    np.testing.assert_allclose(state["total"], rows.sum(0), 1e-6)


@pytest.mark.parametrize("seed", [-1, 2**64, 0.5, True, "1"])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(tw.Error, match="seed must be a whole number"):
        tw.compile(noise(), seed=seed)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (make_node("RandomNormal", [], ["y"], shape=[2], dtype=TensorProto.INT32), "must be float, not int32"),
        (make_node("RandomUniform", [], ["y"]), "'shape' is missing"),
        (make_node("RandomUniform", [], ["y"], shape=[-1]), "non-negative"),
        (make_node("Multinomial", ["x"], ["y"]), r"\[batch, classes\]"),
    ],
)
def test_a_malformed_node_is_refused(node, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(onnx_model([node], X))


def test_each_iteration_of_a_loop_draws_anew_whether_or_not_it_is_unrolled(target):
    def info(name, dtype=TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, dtype, None)

    draw = make_node("RandomNormal", [], ["row"], shape=[5])
    inputs = [info("i", TensorProto.INT64), info("going", TensorProto.BOOL)]
    body = helper.make_graph([draw], "body", inputs, [inputs[1], info("row")])
    scan_body = helper.make_graph([draw], "body", [info("item")], [info("row")])
    nodes = [
        make_node("Loop", ["count", ""], ["y"], body=body),
        make_node("Loop", ["count", ""], ["z"], body=body),
        make_node("Scan", ["y"], ["scanned"], body=scan_body, num_scan_inputs=1),
    ]
    count = {"count": np.array(3)}
    names = ["y", "z", "scanned"]
    looped = tw.compile(onnx_model(nodes, count, names), target, seed=0).run(count)
    unrolled = tw.compile(onnx_model(nodes, {}, names, weights=count), "reference", seed=0).run({})
    assert all_differ(np.concatenate([*looped.values()]))
    np.testing.assert_allclose([*looped.values()], [*unrolled.values()], 0, 2e-6)


def test_each_call_of_a_function_draws_anew():
    file = onnx_model([make_node("Noise", ["x"], [name], domain="own") for name in "yz"], X, ["y", "z"])
    draw = make_node("RandomNormalLike", ["a"], ["b"], seed=1.0)
    file.functions.append(helper.make_function("own", "Noise", ["a"], ["b"], [draw], file.opset_import))
    file.opset_import.append(helper.make_opsetid("own", 1))
    assert all_differ([*tw.compile(file).run(X).values()])


def test_the_variants_of_a_model_that_is_compiled_at_its_first_run_share_one_sequence():
    nodes = [make_node("RandomUniformLike", ["x"], ["y"]), make_node("Unsqueeze", ["y", "axes"], ["z"])]
    model = tw.compile(onnx_model(nodes, {"x": ["n"], "axes": np.array([0])}, ["z"]), "reference", seed=0)
    rows = [model.run(X | {"axes": np.array([axis])})["z"].ravel() for axis in (0, 1, 0)]
    np.testing.assert_array_equal(rows, runs(tw.compile(noise(), "reference", seed=0)))
