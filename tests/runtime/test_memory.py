"""A model gives its memory back after a huge request, and when it is dropped."""

import gc
import weakref

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import tilewright as tw
from memory_checks import check_memory, wide_model
from support import assert_close, onnx_model
from tilewright.runtime import memory


def saved(kind, is_export, tmp_path):
    if is_export:
        tw.export(wide_model(kind), tmp_path / "out", threads=2)
        return tmp_path / "out"
    onnx.save(wide_model(kind), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("is_export", [False, True])
@pytest.mark.parametrize(
    ("kind", "checks"),
    [
        ("plain", ["a_burst_is_released", "idleness_releases"]),
        ("branch", []),
    ],
)
def test_memory_follows_the_recent_runs(tmp_path, kind, checks, is_export):
    common = ["small_runs_release", "dropping_releases", "a_mix_of_sizes_keeps_its_pages"]
    check_memory(common + checks, saved(kind, is_export, tmp_path))


@pytest.fixture
def allocations(monkeypatch):
    """The size of each block that is allocated."""
    sizes, allocate = [], memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda size, purpose: sizes.append(size) or allocate(size, purpose))
    return sizes


def test_the_iterations_of_a_loop_do_not_count_as_runs(allocations):
    model = tw.compile(wide_model("loop"))
    feeds = {"x": np.ones((9, 2), "float32"), "huge": np.array(True), "count": np.array(100)}
    model.run(feeds)
    allocations.clear()
    for _ in range(40):
        model.run(feeds)
    assert allocations == []


def test_a_size_from_data_moves_a_run_to_a_larger_arena_once(allocations, rng):
    nodes = [
        make_node("Softmax", ["x"], ["soft"]),
        make_node("Relu", ["x"], ["positive"]),
        make_node("NonZero", ["positive"], ["places"]),
        make_node("Transpose", ["places"], ["pairs"]),
        make_node("GatherND", ["soft", "pairs"], ["found"]),
        make_node("Softmax", ["found"], ["spread"]),
        make_node("CumSum", ["spread", "axis"], ["y"]),
    ]
    model = tw.compile(onnx_model(nodes, {"x": (37, 41)}, weights={"axis": np.array(0)}))
    for number, shift in enumerate([-2, 2, *[-2, 0, 2] * 20]):
        if number == 2:
            allocations.clear()
        x = rng.standard_normal((37, 41), "float32") + (9 if shift == 2 else shift)
        found = np.exp((np.exp(x) / np.exp(x).sum(1, keepdims=True))[x > 0])
        assert_close(model.run({"x": x})["y"], np.cumsum(found / found.sum()))
    assert allocations == []


def test_a_specialised_model_goes_without_the_collector():
    nodes = [make_node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)]
    model = tw.compile(onnx_model(nodes, {"x": (3, 5), "axes": np.array([0])}))
    model.run({"x": np.ones((3, 5), "float32"), "axes": np.array([1])})
    reference = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()
