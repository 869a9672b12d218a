"""A weight is held once, in memory, in the cache and in an export, however many nodes and variants use it."""

import gc

import numpy as np
import pytest
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, onnx_model, random_array
from tilewright.runtime import weights


def folder_bytes(folder, pattern="*"):
    return sum(path.stat().st_size for path in folder.glob(pattern))


def held_bytes():
    gc.collect()
    return sum(array.size for array in weights._held.values())


def test_nodes_that_share_a_weight_store_it_once(rng, cache_dir, tmp_path):
    x, w = random_array(rng, (3, 250)), random_array(rng, (250, 250)) / 16
    nodes = [make_node("MatMul", [f"t{n}", "w"], [f"t{n + 1}"]) for n in range(6)]
    model = onnx_model(nodes, {"t0": x}, ["t6"], {"w": w})
    want = x @ np.linalg.matrix_power(w, 6)
    assert_close(tw.compile(model).run({"t0": x})["t6"], want)
    tw.export(model, tmp_path / "out")
    assert_close(tw.load(tmp_path / "out").run({"t0": x})["t6"], want)
    assert w.nbytes < folder_bytes(cache_dir) < 1.5 * w.nbytes
    assert w.nbytes < folder_bytes(tmp_path / "out", "*.weights") < 1.5 * w.nbytes


def specialising(rng):
    """A model that is compiled for each value of "axes", and its weight."""
    w = random_array(rng, (300, 300))
    nodes = [make_node("MatMul", ["x", "w"], ["a"]), make_node("ReduceSum", ["a", "axes"], ["y"])]
    return onnx_model(nodes, {"x": (2, 3, 300), "axes": np.array([0])}, weights={"w": w}), w


def test_specialisations_share_their_weights(rng, cache_dir):
    (model, w), x = specialising(rng), random_array(rng, (2, 3, 300))
    before = held_bytes()
    for _ in ("compiled", "from the cache"):
        compiled = tw.compile(model)
        for axis in range(3):
            assert_close(compiled.run({"x": x, "axes": np.array([axis])})["y"], (x @ w).sum(axis, keepdims=True), 1e-3)
        assert w.nbytes <= held_bytes() - before < 1.5 * w.nbytes
        assert w.nbytes <= folder_bytes(cache_dir) < 1.5 * w.nbytes
        del compiled
        assert held_bytes() == before


def test_a_model_outlives_the_one_whose_memory_its_weight_is_in(rng):
    x, shared, other = (random_array(rng, (200, 200)) for _ in range(3))
    add = [make_node("Add", ["x", "other"], ["a"]), make_node("Mul", ["a", "shared"], ["y"])]
    first = tw.compile(onnx_model(add, {"x": x}, weights={"other": other, "shared": shared}))
    second = tw.compile(onnx_model([make_node("Mul", ["x", "w"], ["y"])], {"x": x}, weights={"w": shared}))
    with_both = held_bytes()
    del first
    assert with_both - held_bytes() == other.nbytes
    assert_close(second.run({"x": x})["y"], x * shared, 0)


@pytest.mark.parametrize("damage", ["altered", "cut", "removed", "writable"])
def test_a_bad_file_of_a_weight_costs_a_recompile_and_is_mended(rng, cache_dir, damage):
    x, w = (random_array(rng, (200, 200)) for _ in range(2))
    model = onnx_model([make_node("Mul", ["x", "w"], ["y"])], {"x": x}, weights={"w": w})
    tw.compile(model)
    (path,) = cache_dir.glob("*.tww")
    data = path.read_bytes()
    if damage == "removed":
        path.unlink()
    elif damage == "writable":
        path.chmod(0o666)
    else:
        path.write_bytes(data[:-1] if damage == "cut" else data[:-1] + bytes([data[-1] ^ 1]))
    for expect_miss in (True, False):
        gc.collect()
        reports = []
        compiled = tw.compile(model, progress=lambda *report, reports=reports: reports.append(report))
        assert bool(reports) == expect_miss
        assert_close(compiled.run({"x": x})["y"], x * w, 0)
        del compiled
