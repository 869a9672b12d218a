"""Nodes may come in any order, in a graph, a subgraph or a function."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, onnx_model, random_array


def graph(nodes, outputs, inputs=()):
    infos = [helper.make_tensor_value_info(name, kind, None) for name, kind in inputs]
    return helper.make_graph(nodes, "inner", infos, [*map(helper.make_empty_tensor_value_info, outputs)])


def nested_model(arrange):
    """A branch in a loop reads `square` from two graphs out, and its other branch only hands on `negative`."""
    then_branch = graph(arrange([make_node("Mul", ["v", "square"], ["p"]), make_node("Tanh", ["p"], ["q"])]), ["q"])
    turn = [
        make_node("Identity", ["go"], ["again"]),
        make_node("Add", ["carried", "x"], ["v"]),
        make_node("If", ["c"], ["chosen"], then_branch=then_branch, else_branch=graph([], ["negative"])),
        make_node("Sub", ["chosen", "carried"], ["next"]),
    ]
    inputs = [("i", TensorProto.INT64), ("go", TensorProto.BOOL), ("carried", TensorProto.FLOAT)]
    nodes = [
        make_node("Square", ["x"], ["square"], domain="local"),
        make_node("Neg", ["x"], ["negative"]),
        make_node("Loop", ["n", "", "x"], ["last"], body=graph(arrange(turn), ["again", "next"], inputs)),
        make_node("Clip", ["last", "", "top"], ["y"]),
    ]
    feeds = {"x": (7,), "c": np.array(True), "n": np.array(1)}
    model = onnx_model(arrange(nodes), feeds, weights={"top": np.float32(0.5)})
    body = arrange([make_node("Abs", ["a"], ["b"]), make_node("Mul", ["b", "b"], ["r"])])
    model.functions.append(helper.make_function("local", "Square", ["a"], ["r"], body, model.opset_import))
    return model


@pytest.mark.seeds(3, 20)
def test_any_order_gives_the_same_values(target, seed):
    rng = np.random.default_rng(seed)
    model = nested_model(lambda nodes: [nodes[n] for n in rng.permutation(len(nodes))] if seed else nodes[::-1])
    compiled = tw.compile(model, target)
    x = random_array(rng, 7)
    for condition in (True, False):
        want = x
        for _ in range(3):
            want = (np.tanh((want + x) * x * x) if condition else -x) - want
        got = compiled.run({"x": x, "c": np.array(condition), "n": np.array(3)})["y"]
        assert_close(got, np.minimum(want, np.float32(0.5)))


def test_a_name_in_a_subgraph_is_not_the_outer_one_that_follows_from_it(rng):
    branch = graph([make_node("Neg", ["y"], ["r"]), make_node("Relu", ["x"], ["y"])], ["r"])
    nodes = [make_node("Exp", ["z"], ["y"]), make_node("If", ["c"], ["z"], then_branch=branch, else_branch=branch)]
    feeds = {"x": random_array(rng, 7), "c": np.array(True)}
    assert_close(tw.compile(onnx_model(nodes, feeds)).run(feeds)["y"], np.exp(-np.maximum(feeds["x"], 0)))


def test_a_long_chain_in_reverse(rng):
    nodes = [make_node("Neg", [f"t{n}"], [f"t{n + 1}"]) for n in reversed(range(1501))]
    x = random_array(rng, 3)
    assert_close(tw.compile(onnx_model(nodes, {"t0": x}, ["t1501"]), "reference").run({"t0": x})["t1501"], -x)


def test_a_cycle_is_named():
    nodes = [make_node("Neg", ["a"], ["y"]), make_node("Add", ["x", "b"], ["a"]), make_node("Relu", ["a"], ["b"])]
    with pytest.raises(tw.Error, match=r"node 1 \(Add\): it depends on its own result 'a', through node 2.*cycle"):
        tw.compile(onnx_model(nodes, {"x": (3,)}))


def test_a_cycle_through_a_subgraph_is_named():
    branch = graph([make_node("Neg", ["y"], ["r"])], ["r"])
    nodes = [make_node("If", ["c"], ["a"], then_branch=branch, else_branch=branch), make_node("Relu", ["a"], ["y"])]
    with pytest.raises(tw.Error, match=r"node 0 \(If\): it depends on its own result 'a', through node 1"):
        tw.compile(onnx_model(nodes, {"c": np.array(True)}))


def test_a_missing_producer_is_named_by_its_readers_place_in_the_file():
    nodes = [make_node("Neg", ["a"], ["y"]), make_node("Add", ["x", "lost"], ["a"])]
    with pytest.raises(tw.Error, match=r"node 1 \(Add\): 'lost' is not an input, a weight or the result of another"):
        tw.compile(onnx_model(nodes, {"x": (3,)}))
