"""Bounds, pads, steps and shapes that come from data. One compile serves all their values."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, onnx_model, random_array, run_onnxruntime
from tilewright.runtime.model import Model

INT64 = np.iinfo(np.int64)


def ints(*values):
    return np.array(values, np.int64)


def compiled_once(model, target):
    compiled = tw.compile(model, target)
    assert type(compiled) is Model, "it could be compiled again"
    return compiled


def test_a_slice_takes_any_bounds_and_step(target):
    inputs = {"x": (2, "n"), "start": ints(0), "end": ints(0), "step": ints(0)}
    nodes = [make_node("Slice", ["x", "start", "end", "axes", "step"], ["y"])]
    compiled = compiled_once(onnx_model(nodes, inputs, weights={"axes": ints(-1)}), target)
    edges = (INT64.min, -9, -7, -1, 0, 3, 7, INT64.max)
    cases = list(itertools.product((0, 1, 7), edges, edges, (INT64.min, -2, -1, 1, 3, INT64.max)))
    for length, start, end, step in cases[:: 1 if target == "cpu" else 23]:
        x = np.arange(2 * length, dtype="f").reshape(2, length)
        got = compiled.run({"x": x, "start": ints(start), "end": ints(end), "step": ints(step)})["y"]
        assert_close(got, x[:, max(start, -length) : end : step], 0, f"{start}:{end}:{step} of {length}")
    with pytest.raises(tw.Error, match=r"the step .* is 0"):
        compiled.run({"x": x, "start": ints(0), "end": ints(3), "step": ints(0)})


def test_a_symbolic_step_follows_python(target):
    x = tw.placeholder([tw.dim("n")], name="x")
    step = tw.dim("n") - 5
    bounds = [(None, None), (2, None), (None, -3), (-1, 1)]
    outputs = [tw.ops.slice(x, [start], [stop], [step]) for start, stop in bounds]
    kernel = tw.build([x], outputs, target)
    for length in (0, 2, 4, 6, 7, 13):
        values = np.arange(length, dtype="f")
        for got, (start, stop) in zip(kernel(values), bounds, strict=True):
            assert_close(got, values[start : stop : length - 5], 0)


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_pads_may_crop_and_only_those_from_data_are_open(target, rng, mode):
    """The pads are shuffled as PyTorch's exporter does it, which must not open the other axes."""
    nodes = [
        make_node("Concat", ["pair", "zeros"], ["listed"], axis=0),
        make_node("Reshape", ["listed", "rows"], ["table"]),
        make_node("Slice", ["table", "last", "before", "first", "last"], ["flipped"]),
        make_node("Transpose", ["flipped"], ["columns"]),
        make_node("Reshape", ["columns", "last"], ["pads"]),
        make_node("Pad", ["x", "pads"], ["y"], mode=mode),
    ]
    weights = {"zeros": ints(0, 0), "rows": ints(-1, 2), "last": ints(-1), "before": ints(-9), "first": ints(0)}
    model = onnx_model(nodes, {"x": (3, "n"), "pair": ints(0, 0)}, weights=weights)
    compiled = compiled_once(model, target)
    assert compiled.outputs[0].shape[0] == 3
    for pair in [(2, 3), (-2, 1), (3, -4), (-1, -1), (0, 0)]:
        feeds = {"x": random_array(rng, (3, 9)), "pair": ints(*pair)}
        assert_close(compiled.run(feeds)["y"], run_onnxruntime(model, feeds)[0], 0)


@pytest.mark.parametrize("allowzero", [0, 1])
def test_a_shape_from_data_may_hold_zero_and_minus_one(target, rng, allowzero):
    nodes = [make_node("Reshape", ["x", "shape"], ["y"], "it", allowzero=allowzero)]
    model = onnx_model(nodes, {"x": ("n", 6), "shape": ints(0, 0, 0)})
    compiled = compiled_once(model, target)
    zeros = [(0, (5, 0, 2)), (0, (0, 0, 0))] if allowzero else [(4, (0, 2, -1)), (4, (-1, 0, 2)), (0, (0, 3, 2))]
    for rows, shape in [(4, (2, 3, 4)), (5, (-1, 3, 2)), (5, (3, 5, -1)), *zeros]:
        feeds = {"x": random_array(rng, (rows, 6)), "shape": ints(*shape)}
        assert_close(compiled.run(feeds)["y"], run_onnxruntime(model, feeds)[0], 0)
    for shape in [(-1, -1, 2), (-2, -3, 4), (5, 5, 5), (-1, 5, 1), (2**40, 2**40, -1)]:
        with pytest.raises(tw.Error, match=r"negative|number of elements|too large"):
            compiled.run({"x": random_array(rng, (4, 6)), "shape": ints(*shape)})


def test_a_batch_is_cut_to_the_longest_of_any_number_of_lengths(target, rng):
    nodes = [
        make_node("ReduceMax", ["lengths"], ["longest"]),
        make_node("Cast", ["longest"], ["end"], to=TensorProto.INT64),
        make_node("Slice", ["x", "zero", "end", "one"], ["y"]),
    ]
    inputs = {"x": ("n", 11), "lengths": ("count",)}
    compiled = compiled_once(onnx_model(nodes, inputs, weights={"zero": ints(0), "one": ints(1)}), target)
    for count, most in [(1, 3), (65, 9), (5000, 12)]:
        x, lengths = random_array(rng, (2, 11)), rng.integers(0, most, count).astype("f")
        assert_close(compiled.run({"x": x, "lengths": lengths})["y"], x[:, : int(lengths.max())], 0)


def test_a_negative_size_fails_one_run_and_names_its_node(target):
    model = onnx_model([make_node("ConstantOfShape", ["shape"], ["y"], "fill")], {"shape": ints(0, 0)})
    compiled = compiled_once(model, target)
    with pytest.raises(tw.Error, match=r"'fill' \(ConstantOfShape\): a value of its 'input' is negative"):
        compiled.run({"shape": ints(2, -1)})
    assert compiled.run({"shape": ints(2, 3)})["y"].shape == (2, 3)
