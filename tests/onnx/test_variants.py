"""Runs that the usual build of a model does not suit, and ranks that only a run can tell."""

import gc
import os
from unittest import mock

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_empty_tensor_value_info, make_graph, make_node, make_tensor_value_info

import tilewright as tw
from support import assert_close, onnx_model, random_array, run_onnxruntime
from tilewright.compiler import cached


@pytest.fixture
def compiles(monkeypatch):
    """Counts the graphs that are compiled."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")
    with mock.patch.object(cached, "compiled", wraps=cached.compiled) as counter:
        yield counter


def check(compiled, model, feeds):
    for got, want in zip(compiled.run(feeds).values(), run_onnxruntime(model, feeds), strict=True):
        assert_close(got, want)


def arrays(rng, **shapes):
    return {name: random_array(rng, shape) for name, shape in shapes.items()}


def branch(*nodes):
    return make_graph(nodes, "branch", [], [make_empty_tensor_value_info(nodes[-1].output[0])])


def joined():
    nodes = [make_node("Concat", ["a", "b", "c"], ["y"], "join", axis=1)]
    return onnx_model(nodes, dict.fromkeys("abc", ("batch", "length")))


def test_axes_of_one_name_get_names_of_their_own_when_a_run_needs_that(target, rng, compiles):
    compiled, counts = tw.compile(joined(), target), []
    for lengths in [(3, 3, 3), (3, 5, 5), (2, 7, 7), (4, 4, 4), (1, 2, 3), (6, 6, 0), (9, 1, 1)]:
        check(compiled, joined(), arrays(rng, **{name: (2, n) for name, n in zip("abc", lengths, strict=True)}))
        counts.append(compiles.call_count)
    assert counts == [1, 2, 2, 2, 3, 3, 3]
    assert str(compiled.outputs[0]) == "y: float32[batch, length*3]"


def test_sizes_that_an_operator_needs_to_agree_are_refused_with_no_compile(rng, compiles):
    compiled = tw.compile(joined(), "reference")
    with pytest.raises(tw.Error, match=r"'join' \(Concat\).*may differ only on axis 1.* 4 from axis 0 of 'b'"):
        compiled.run(arrays(rng, a=(2, 3), b=(4, 3), c=(2, 3)))
    with pytest.raises(tw.Error, match=r"input 'b' must have shape \[batch, length\], got \[3\]"):
        compiled.run(arrays(rng, a=(2, 3), b=(3,), c=(2, 3)))
    assert compiles.call_count == 1


def test_shapes_may_give_two_sizes_to_one_name(rng):
    compiled = tw.compile(joined(), "reference", shapes={"a": (2, 3), "b": (2, 5)})
    check(compiled, joined(), arrays(rng, a=(2, 3), b=(2, 5), c=(2, 3)))


def test_a_model_that_contradicts_its_own_names_still_runs(rng):
    nodes = [make_node("Concat", ["past", "new"], ["all"], axis=0), make_node("MatMul", ["mask", "all"], ["y"])]
    model = onnx_model(nodes, {"past": ("length", 3), "new": (1, 3), "mask": (2, "length")})
    check(tw.compile(model, "reference"), model, arrays(rng, past=(4, 3), new=(1, 3), mask=(2, 5)))


@pytest.mark.parametrize("is_session", [False, True])
def test_a_variant_is_compiled_from_the_file_as_it_was(tmp_path, rng, is_session):
    path = tmp_path / "model.onnx"
    path.write_bytes(joined().SerializeToString())
    tw.compile(path)
    gc.collect()
    open_before = len(os.listdir("/proc/self/fd"))
    compiled = tw.InferenceSession(path)._model if is_session else tw.compile(path)
    path.unlink()
    check(compiled, joined(), arrays(rng, a=(2, 3), b=(2, 5), c=(2, 3)))
    del compiled
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) == open_before


def test_an_input_that_a_flag_turns_off_may_have_any_size_with_no_second_compile(target, rng, compiles):
    first = branch(make_node("Add", ["mask", "encoded"], ["fresh"]))
    later = branch(make_node("Concat", ["mask", "past"], ["again"], axis=1))
    nodes = [make_node("If", ["use_cache"], ["y"], then_branch=later, else_branch=first)]
    inputs = dict.fromkeys(["past", "mask", "encoded"], ("batch", "length"))
    model = onnx_model(nodes, inputs | {"use_cache": np.array([True])})
    compiled, counts = tw.compile(model, target), []
    for past, encoded, use_cache in [((1, 0), (2, 5), False), ((2, 5), (2, 1), True), ((2, 3), (2, 5), True)]:
        feeds = arrays(rng, past=past, mask=(2, 5), encoded=encoded) | {"use_cache": np.array([use_cache])}
        check(compiled, model, feeds)
        counts.append(compiles.call_count)
    assert counts == [1, 1, 2]


def test_a_size_in_a_shape_that_turns_out_to_be_zero_or_minus_one(target, rng, compiles):
    nodes = [
        make_node("Shape", ["z"], ["n"]),
        make_node("Sub", ["n", "one"], ["less"]),
        make_node("Concat", ["less", "three", "two"], ["shape"], axis=0),
        make_node("Reshape", ["x", "shape"], ["y"]),
    ]
    weights = {"one": np.array([1]), "two": np.array([2]), "three": np.array([3])}
    model = onnx_model(nodes, {"x": ("rows", 6), "z": ("n",)}, weights=weights)
    compiled, counts = tw.compile(model, target), []
    for rows, n in [(4, 5), (0, 1), (4, 1), (7, 0), (2, 3)]:
        check(compiled, model, arrays(rng, x=(rows, 6), z=(n,)))
        counts.append(compiles.call_count)
    assert counts == [1, 1, 2, 2, 2]


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_a_window_may_be_a_little_longer_than_an_open_axis(rng, compiles, op):
    model = onnx_model([make_node(op, ["x"], ["y"], kernel_shape=[4], strides=[3])], {"x": (1, 2, "n")})
    compiled = tw.compile(model, "reference")
    for length in (11, 3, 4, 2):
        check(compiled, model, arrays(rng, x=(1, 2, length)))
    with pytest.raises(tw.Error, match="does not fit"):
        compiled.run(arrays(rng, x=(1, 2, 1)))
    assert compiles.call_count == 3


def test_the_length_of_an_index_tuple_may_be_open(target, rng):
    nodes = [
        make_node("Cast", ["at"], ["indices"], to=TensorProto.INT64),
        make_node("GatherND", ["x", "indices"], ["y"]),
    ]
    model = onnx_model(nodes, {"x": (3, 4, 5), "at": ("n", "depth")})
    compiled = tw.compile(model, target)
    for shape in [(2, 1), (7, 3), (4, 1)]:
        check(compiled, model, arrays(rng, x=(3, 4, 5)) | {"at": rng.integers(0, 3, shape).astype("f")})


def with_default():
    model = onnx_model([make_node("Mul", ["x", "scale"], ["y"])], {"x": ("n", 3)}, weights={"scale": np.float32([2])})
    model.graph.input.append(make_tensor_value_info("scale", TensorProto.FLOAT, ["k"]))
    return model


def test_an_initializer_that_is_an_input_can_be_fed(target, rng, compiles):
    compiled = tw.compile(with_default(), target)
    assert [*map(str, compiled.inputs)] == ["x: float32[n, 3]"]
    assert [*map(str, compiled.optional_inputs)] == ["scale: float32[k]"]
    for shapes in [{}, {"scale": (1,)}, {"scale": (3,)}, {}]:
        check(compiled, with_default(), arrays(rng, x=(5, 3), **shapes))
    assert compiles.call_count == 2
    with pytest.raises(tw.Error, match="input 'scale' must be float32"):
        compiled.run(arrays(rng, x=(5, 3)) | {"scale": np.ones(1)})


def test_a_cached_model_knows_its_optional_inputs_and_an_export_can_require_them(tmp_path, rng):
    feeds = arrays(rng, x=(5, 3), scale=(3,))
    tw.compile(with_default())
    check(tw.compile(with_default()), with_default(), feeds)
    tw.export(with_default(), tmp_path / "out", shapes={"scale": (3,)})
    check(tw.load(tmp_path / "out"), with_default(), feeds)


def squeezes_if_one():
    """What PyTorch writes for `x.squeeze(1)`."""
    squeezed = branch(make_node("Squeeze", ["x", "axes"], ["squeezed"]))
    kept = branch(make_node("Identity", ["x"], ["kept"]))
    return [
        make_node("Shape", ["x"], ["size"], start=1, end=2),
        make_node("Equal", ["size", "axes"], ["is_one"]),
        make_node("If", ["is_one"], ["z"], then_branch=squeezed, else_branch=kept),
    ]


def test_branches_may_differ_in_rank_even_inside_another_branch(target, rng, compiles):
    taken = branch(*squeezes_if_one(), make_node("ReduceSum", ["z"], ["total"], keepdims=0))
    other = branch(make_node("ReduceMax", ["x"], ["most"], keepdims=0))
    nodes = [make_node("If", ["flag"], ["y"], then_branch=taken, else_branch=other)]
    model = onnx_model(nodes, {"x": ("n", "m", 2), "flag": np.array(True)}, weights={"axes": np.array([1])})
    compiled = tw.compile(model, target)
    for shape, flag in [((3, 1, 2), True), ((5, 1, 2), False), ((3, 4, 2), True), ((1, 7, 2), True)]:
        check(compiled, model, arrays(rng, x=shape) | {"flag": np.array(flag)})
    assert compiles.call_count == 2


def test_data_inside_a_branch_may_decide_a_rank(target):
    found = [make_node("NonZero", ["x"], ["at"]), make_node("Squeeze", ["at"], ["squeezed"])]
    taken = branch(*found, make_node("Shape", ["squeezed"], ["shape"]))
    other = branch(make_node("Shape", ["x"], ["whole"]))
    nodes = [make_node("If", ["flag"], ["y"], then_branch=taken, else_branch=other)]
    model = onnx_model(nodes, {"x": ("n",), "flag": np.array(True)})
    compiled = tw.compile(model, target)
    for values, flag in [([0, 1, 1], True), ([0, 0, 1], True), ([0, 1], False), ([1, 1, 1, 1], True), ([0], True)]:
        check(compiled, model, {"x": np.float32(values), "flag": np.array(flag)})


def test_a_rank_and_the_values_follow_from_the_same_random_draw():
    nodes = [
        make_node("RandomUniform", [], ["drawn"], shape=[2]),
        make_node("Round", ["drawn"], ["bits"]),
        make_node("NonZero", ["bits"], ["at"]),
        make_node("Squeeze", ["at"], ["y"]),
    ]
    compiled = tw.compile(onnx_model(nodes, {}, ["bits", "y"]), "reference", seed=0)
    runs = [compiled.run({}) for _ in range(20)]
    assert {run["y"].ndim for run in runs} == {0, 1}
    for run in runs:
        assert_close(run["y"], np.flatnonzero(run["bits"]).squeeze())


def test_a_model_whose_rank_a_run_decides_is_exported_for_fixed_shapes(tmp_path, rng):
    model = onnx_model(squeezes_if_one(), {"x": ("n", "m", 2)}, ["z"], {"axes": np.array([1])})
    with pytest.raises(tw.Error, match=r"must have one rank.*fix those sizes with shapes="):
        tw.export(model, tmp_path / "out")
    tw.export(model, tmp_path / "out", shapes={"x": (tw.dim("n"), 1, 2)})
    check(tw.load(tmp_path / "out"), model, arrays(rng, x=(3, 1, 2)))
