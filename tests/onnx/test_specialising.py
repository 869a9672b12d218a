"""Models whose shapes follow from the values of an input, or whose inputs have no declared rank."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, onnx_model, random_array, run_onnxruntime
from tilewright.compiler import cached, specialising

ADD = specialising.Specialising._add


def reshape_and_sum():
    nodes = [make_node("Reshape", ["x", "shape"], ["a"], "first"), make_node("ReduceSum", ["a", "axes"], ["y"])]
    model = onnx_model(nodes, {"x": ("n", 6), "shape": np.array([1]), "axes": np.array([0])})
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "rank"
    return model


def feeds(rng, rows, shape, axis=0):
    return {"x": random_array(rng, (rows, 6)), "shape": np.array(shape), "axes": np.array([axis])}


@pytest.fixture
def compiles():
    with mock.patch.object(specialising.Specialising, "_add", autospec=True, side_effect=ADD) as counter:
        yield counter


def test_only_new_ranks_and_new_axes_compile(target, rng, compiles):
    compiled = tw.compile(reshape_and_sum(), target)
    assert [info.name for info in (*compiled.inputs, *compiled.outputs)] == ["x", "shape", "axes", "y"]
    for case in [(5, [-1, 3]), (7, [-1, 2]), (5, [0, 2, 3], -1), (5, [-1, 3], 1), (1, [6, 1])]:
        given = feeds(rng, *case)
        assert_close(compiled.run(given)["y"], run_onnxruntime(reshape_and_sum(), given)[0])
    assert compiles.call_count == 3


def test_has_clock_says_whether_profile_works(target, rng):
    compiled = tw.compile(reshape_and_sum(), target)
    compiled.run(given := feeds(rng, 5, [-1, 3]))
    if compiled.has_clock:
        assert compiled.profile(given)
    else:
        with pytest.raises(tw.Error, match="has no clock"):
            compiled.profile(given)


def test_only_the_latest_builds_are_kept(rng, compiles, monkeypatch):
    monkeypatch.setattr(specialising, "MOST_BUILDS", 2)
    compiled, counts = tw.compile(reshape_and_sum(), "reference"), []
    for rank in (1, 2, 1, 3, 1, 2):
        assert compiled.run(feeds(rng, 1, [-1] + [1] * rank))["y"].shape == (1,) * (rank + 1)
        counts.append(compiles.call_count)
    assert counts == [1, 2, 2, 3, 3, 4]


def test_threads_may_ask_for_different_builds_at_once(rng):
    compiled, cases = tw.compile(reshape_and_sum()), [feeds(rng, 5, [5, 2, 3], axis) for axis in (0, 1, 2) * 4]
    with ThreadPoolExecutor(4) as pool:
        for given, got in zip(cases, pool.map(compiled.run, cases), strict=True):
            assert_close(got["y"], given["x"].reshape(5, 2, 3).sum(given["axes"][0], keepdims=True))


def test_a_compile_stops_no_other_request_and_is_done_once(rng, monkeypatch):
    compiled, old, new = tw.compile(reshape_and_sum()), feeds(rng, 5, [-1, 3]), feeds(rng, 5, [-1, 2, 3])
    compiled.run(old)
    started, may_finish, compile_graph, held_up = threading.Event(), threading.Event(), cached.compiled, []

    def slowly(graph, *others, **options):
        if "y" in graph.outputs and graph.outputs["y"].ndim == 3:
            held_up.append(graph)
            started.set()
            assert may_finish.wait(60)
        return compile_graph(graph, *others, **options)

    monkeypatch.setattr(cached, "compiled", slowly)
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(compiled.run, new) for _ in range(2)]
        try:
            assert started.wait(60)
            assert pool.submit(compiled.run, old).result(30)["y"].shape == (1, 3)
            assert pool.submit(compiled.run, feeds(rng, 5, [-1, 6], 1)).result(30)["y"].shape == (5, 1)
        finally:
            may_finish.set()
        assert [each.result()["y"].shape for each in waiting] == [(1, 2, 3)] * 2
    assert len(held_up) == 1


def test_bad_values_fail_one_run(rng):
    compiled, good = tw.compile(reshape_and_sum()), feeds(rng, 5, [-1, 3])
    for change, message in [
        ({"shape": np.array([-1, -1])}, r"node 'first' \(Reshape\).*'shape' is negative"),
        ({"shape": np.int32([-1, 3])}, "input 'shape' must be int64"),
        ({"shape": np.ones(65, int)}, "65 axes, and the most is 16"),
        ({"other": 0}, "has no input 'other'"),
    ]:
        with pytest.raises(tw.Error, match=message):
            compiled.run(good | change)
    assert compiled.run(good)["y"].shape == (1, 3)


def test_an_export_is_refused(tmp_path):
    with pytest.raises(
        tw.Error, match=r"node 'first' \(Reshape\): the length of its 'shape' .* fix those sizes with shapes="
    ):
        tw.export(reshape_and_sum(), tmp_path / "out")


def test_an_input_with_no_shape_takes_any_rank(target, rng, compiles):
    compiled = tw.compile(onnx_model([make_node("ReduceMax", ["x"], ["y"], axes=[-1])], {"x": None}), target)
    for shape in [(3, 5), (7,), (2, 19)]:
        x = random_array(rng, shape)
        assert_close(compiled.run({"x": x})["y"], x.max(-1, keepdims=True))
    assert compiles.call_count == 2
