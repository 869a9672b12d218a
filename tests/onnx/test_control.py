import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw
from support import assert_close, onnx_model, random_array, run_onnxruntime

node = helper.make_node
FLOAT, BOOL, INT64 = TensorProto.FLOAT, TensorProto.BOOL, TensorProto.INT64


def graph(nodes, inputs, outputs, **weights):
    """Inputs and outputs map names to element types."""
    taken, given = ([helper.make_tensor_value_info(n, t, None) for n, t in side.items()] for side in (inputs, outputs))
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    return helper.make_graph(nodes, "inner", taken, given, stored)


def choice(then, otherwise):
    branches = {"then_branch": graph([then], {}, {"a": FLOAT}), "else_branch": graph([otherwise], {}, {"b": FLOAT})}
    return node("If", ["condition"], ["y"], "choice", **branches)


def assert_as_onnxruntime(model, target, *runs):
    ours = tw.compile(model, target)
    for feeds in runs:
        for got, want in zip(ours.run(feeds).values(), run_onnxruntime(model, feeds), strict=True):
            assert_close(got, want)


def squeezing(shape):
    """As PyTorch exports `x.squeeze(1)`."""
    nodes = [
        node("Shape", ["x"], ["size"], start=1, end=2),
        node("Equal", ["size", "one"], ["condition"]),
        choice(node("Squeeze", ["x", "one"], ["a"]), node("Identity", ["x"], ["b"])),
    ]
    return onnx_model(nodes, {"x": shape}, weights={"one": [1]})


@pytest.mark.parametrize("size", [1, 3])
def test_a_static_size_picks_the_branch(target, rng, size):
    x = random_array(rng, (5, size))
    assert_close(tw.compile(squeezing(("n", size)), target).run({"x": x})["y"], x.squeeze())


def test_an_input_picks_the_branch_at_each_run(target, rng):
    x, nodes = random_array(rng, (3, 5)), [choice(node("Transpose", ["x"], ["a"]), node("Relu", ["x"], ["b"]))]
    model = onnx_model(nodes, {"x": x, "condition": np.array(True)})
    assert_as_onnxruntime(model, target, *({"x": x, "condition": np.array(flag)} for flag in (True, False, True)))


def by_sign(then):
    nodes = [
        node("ReduceSum", ["x"], ["total"], keepdims=0),
        node("Greater", ["total", "zero"], ["condition"]),
        choice(then, node("Neg", ["x"], ["b"])),
    ]
    return onnx_model(nodes, {"x": ("n",), "at": np.zeros(7, "int64")}, weights={"zero": np.float32(0)})


def test_data_picks_between_branches_that_cannot_fail(target, rng):
    x, at = abs(random_array(rng, (7,))), np.zeros(7, "int64")
    assert_as_onnxruntime(by_sign(node("Sqrt", ["x"], ["a"])), target, {"x": x, "at": at}, {"x": -x, "at": at})


def test_other_branches_on_a_run_time_condition_are_refused():
    with pytest.raises(tw.Error, match=r"node 'choice' \(If\).*differ in shape.*shapes="):
        tw.compile(squeezing((2, "n")))
    with pytest.raises(tw.Error, match="checks sizes or indices"):
        tw.compile(by_sign(node("Gather", ["x", "at"], ["a"])), shapes={"x": (7,)})


def growing(inputs, stop="i", limit=3):
    """Each turn appends a row to the carried tensor, gives its sum, and goes on while `stop` is below the limit."""
    nodes = [
        node("Cast", ["i"], ["number"], to=FLOAT),
        node("Mul", ["x", "number"], ["row"]),
        node("Concat", ["rows", "row"], ["more"], axis=0),
        node("ReduceSum", ["more"], ["total"], keepdims=0),
        node("Less", [stop, "limit"], ["again"]),
    ]
    bound = np.array(limit, "int64" if stop == "i" else "float32")
    body = graph(
        nodes, {"i": INT64, "on": BOOL, "rows": FLOAT}, {"again": BOOL, "more": FLOAT, "total": FLOAT}, limit=bound
    )
    for info in body.input[:2]:
        info.type.tensor_type.shape.SetInParent()
    loop = node("Loop", [*inputs, "x"], ["y", "totals"], "loop", body=body)
    return onnx_model([loop], {"x": (1, "n"), "turns": np.array(0)}, ["y", "totals"], {"yes": True})


@pytest.mark.parametrize("inputs", [["turns", "yes"], ["", "yes"]])
def test_a_carried_tensor_grows_until_the_count_or_the_condition_ends_the_loop(target, rng, inputs):
    x = random_array(rng, (1, 5))
    assert_as_onnxruntime(growing(inputs), target, *({"x": x, "turns": np.array(n)} for n in (2, 9, 0)))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (growing(["", "yes"], "total"), "its condition is known only at run time"),
        (growing(["", "yes"], limit=2**62), "loops make over"),
        (growing(["", ""]), "runtimes disagree"),
    ],
    ids=["data", "endless", "no condition"],
)
def test_a_loop_that_cannot_be_unrolled_is_refused(model, reason):
    with pytest.raises(tw.Error, match=rf"node 'loop' \(Loop\).*{reason}"):
        tw.compile(model)


def scanning(shape):
    nodes = [node("Mul", ["p", "q"], ["term"]), node("Add", ["sum", "term"], ["next"]), node("Neg", ["next"], ["out"])]
    body = graph(nodes, dict.fromkeys(["sum", "p", "q"], FLOAT), dict.fromkeys(["next", "out"], FLOAT))
    ways = {"scan_input_axes": [1, -1], "scan_input_directions": [0, 1], "scan_output_axes": [-1]}
    scan = node(
        "Scan", ["first", "x", "x"], ["y", "z"], body=body, num_scan_inputs=2, scan_output_directions=[1], **ways
    )
    return onnx_model([scan], {"first": shape[:1], "x": shape}, ["y", "z"])


def test_scan_walks_any_axis_either_way(target, rng):
    first = random_array(rng, (3,))
    assert_as_onnxruntime(scanning(("n", 5)), target, {"first": first, "x": random_array(rng, (3, 5))})
    last, steps = tw.compile(scanning((3, 0)), target).run({"first": first, "x": np.zeros((3, 0), "float32")}).values()
    assert_close(last, first)
    assert steps.shape == (3, 0)


def test_scan_needs_a_fixed_length():
    with pytest.raises(tw.Error, match=r"one fixed length.*shapes="):
        tw.compile(scanning((3, "n")))
