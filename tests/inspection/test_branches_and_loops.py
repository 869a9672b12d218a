"""The tools work on a model whose runs decide its branches and loops."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node

from control_models import BOOL, FLOAT, graph, loop_body
from support import onnx_model, random_array
from tilewright.dispatch import plugins
from tilewright.dispatch.rewrites import Op, Value, rewrite

PRODUCT = "node 'product' (MatMul)"
ROOT = "node 'root' (Sqrt)"
NEGATION = "node 'minus' (Neg)"


@pytest.fixture(autouse=True)
def saved_model(in_a_folder_with_a_network, rng):
    """A loop doubles the rows of a product, and a branch then takes its root or its negation."""
    steps = [node("MatMul", ["a", "w"], ["p"], "product"), node("Tanh", ["p"], ["t"])]
    body = loop_body([*steps, node("Concat", ["t", "a"], ["b"], axis=0)], {"a": FLOAT}, {"on": BOOL, "b": FLOAT})
    then = graph([node("Abs", ["rows"], ["size"]), node("Sqrt", ["size"], ["c"], "root")], {}, {"c": FLOAT})
    otherwise = graph([node("Neg", ["rows"], ["d"], "minus")], {}, {"d": FLOAT})
    nodes = [
        node("Softmax", ["x"], ["first"], "start"),
        node("Loop", ["count", "", "first"], ["rows"], "loop", body=body),
        node("If", ["flag"], ["y"], "choice", then_branch=then, else_branch=otherwise),
    ]
    feeds = {"x": random_array(rng, (3, 7)), "count": np.array(2), "flag": np.array(True)}
    onnx.save(onnx_model(nodes, feeds, weights={"w": random_array(rng, (7, 7))}), "flow.onnx")
    np.savez("feeds.npz", **feeds)


def row_of(found, label):
    (row,) = [row for row in found["kernels"] if label in row["nodes"]]
    return row


def test_the_kernels_of_bodies_and_of_both_branches_are_listed(command):
    found = command("inspect flow.onnx --json")
    assert row_of(found, "node 'start' (Softmax)")["reads"] == ["x"]
    assert row_of(found, PRODUCT)["reads"] == ["node 'loop' (Loop)"]
    assert row_of(found, ROOT)["number"] != row_of(found, NEGATION)["number"]
    assert found["outputs"][0]["source"] == "node 'choice' (If)"


def test_the_kernels_that_ran_are_verified(command):
    found = command("inspect flow.onnx feeds.npz --verify --json")
    assert found["fault"] is None
    assert 0 <= row_of(found, PRODUCT)["error"] < 1e-5
    assert 0 <= row_of(found, ROOT)["error"] < 1e-5
    assert row_of(found, NEGATION)["error"] is None
    assert "not run" in command("inspect flow.onnx feeds.npz --verify")


def test_a_wrong_pass_in_a_body_is_found(command, monkeypatch):
    drop_tanh = rewrite("drop_tanh", Op("tanh", Value("x")))(lambda match: match["x"])
    monkeypatch.setitem(plugins.installed().rewrites, "drop_tanh", drop_tanh)
    _, message = command("inspect flow.onnx feeds.npz --verify --json", fails=True)
    assert "output 'y' differs" in message


def test_a_profile_has_times_for_the_kernels_that_ran(command):
    found = command("bench flow.onnx feeds.npz --profile --seconds 0 --threads 1 --json")
    assert [row_of(found, label)["ms"] > 0 for label in (PRODUCT, ROOT, NEGATION)] == [True, True, False]
    assert row_of(found, "node 'start' (Softmax)")["flops"] > 0
    assert PRODUCT.split("'")[1] in command("bench flow.onnx feeds.npz --profile --seconds 0 --threads 1")
