"""Models take kernels from each other's cache entries, and only those that are right for them."""

import os

import numpy as np
import pytest
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, onnx_model, random_array, run_onnxruntime, run_python, small_network
from tilewright.compiler import linking
from tilewright.compiler.scheduling import Scheduler
from tilewright.runtime import cache


@pytest.fixture
def built(monkeypatch):
    """Compile a model, and return it with the number of kernels that had to be scheduled or lowered."""
    trees = set()
    lower, schedule = linking.lower, Scheduler._schedule
    monkeypatch.setattr(linking, "lower", lambda tree, *rest: trees.add(tree) or lower(tree, *rest))
    monkeypatch.setattr(Scheduler, "_schedule", lambda self, s, *rest: trees.add(s.tree) or schedule(self, s, *rest))

    def build(model, **options):
        trees.clear()
        return tw.compile(model, **options), len(trees)

    return build


def assert_right(compiled, model, feeds):
    for got, want in zip(compiled.run(feeds).values(), run_onnxruntime(model, feeds), strict=True):
        assert_close(got, want)


def scaled(weights, shape=("n", 5), then=()):
    """x * weights, and then other operators."""
    nodes = [make_node("Mul", ["x", "w"], ["t0"])]
    nodes += [make_node(op, [f"t{n}"], [f"t{n + 1}"]) for n, op in enumerate(then)]
    return onnx_model(nodes, {"x": shape}, [f"t{len(then)}"], {"w": np.array(weights, "f")})


def test_a_fine_tune_builds_no_kernel(built, rng):
    assert built(small_network(("n", 8, 9, 11)))[1] > 1
    model = small_network(("batch", 8, 9, 11), seed=1)
    compiled, count = built(model)
    assert count == 0
    assert_right(compiled, model, {"x": random_array(rng, (3, 8, 9, 11))})


def test_a_sibling_builds_only_its_own_kernels_whatever_their_numbers(built, rng):
    built(scaled(range(5)))
    nodes = [make_node("Softmax", ["x"], ["a"]), make_node("Mul", ["z", "w"], ["b"])]
    model = onnx_model(nodes, {"x": ("m", 3), "z": ("k", 5)}, ["a", "b"], {"w": random_array(rng, 5)})
    compiled, count = built(model)
    assert count == 1
    assert_right(compiled, model, {"x": random_array(rng, (2, 3)), "z": random_array(rng, (7, 5))})


@pytest.mark.long
def test_kernels_pass_from_one_process_to_another():
    script = """
        import sys, numpy as np, tilewright as tw
        earlier = [tw.dim(name) for name in sys.argv[2]]
        x = tw.placeholder((tw.dim("a"), tw.dim("b"), 3))
        bias = tw.constant([0, 1, int(sys.argv[1])], "float32")
        y = tw.ops.add(tw.ops.reshape(x, (tw.dim("a") * tw.dim("b"), 3)), bias)
        totals = set()
        model = tw.compile(tw.Graph({"x": x}, {"y": y}), progress=lambda done, total, what: totals.add(total))
        print(max(totals) - 2, model.run({"x": np.ones((2, 1, 3), "f")})["y"].tolist())
    """
    assert run_python(script, "5", "ab").strip() == "1 [[1.0, 2.0, 6.0], [1.0, 2.0, 6.0]]"
    assert run_python(script, "7", "ba").strip() == "0 [[1.0, 2.0, 8.0], [1.0, 2.0, 8.0]]"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (scaled(2), scaled(3)),
        (scaled(0.0, then=["Reciprocal", "Sign"]), scaled(-0.0, then=["Reciprocal", "Sign"])),
        (scaled(range(5), then=["Relu"]), scaled(range(5), then=["Abs"])),
        (scaled(range(5)), scaled([[1], [2], [3], [4], [5]], (5, "n"))),
        (scaled(2, ("n", "m")), scaled(2, ("n", 5))),
    ],
)
def test_what_is_written_into_a_kernel_is_in_its_key(built, rng, first, second):
    built(first)
    compiled, count = built(second)
    assert count == 1
    assert_right(compiled, second, {"x": random_array(rng, (5, 5))})


@pytest.mark.parametrize("options", [{"threads": 2}, {"precision": "float16"}, {"winograd": False}])
def test_the_options_are_in_the_key(built, options):
    built(scaled(range(5)), threads=1)
    assert built(scaled(range(1, 6)), **{"threads": 1, **options})[1] == 1


def test_the_sources_of_the_compiler_are_in_the_key(built, monkeypatch):
    built(scaled(range(5)))
    monkeypatch.setattr("tilewright.compiler.fingerprint._of_installation", lambda: "edited")
    assert built(scaled(range(1, 6)))[1] == 1


def test_how_a_weight_is_stored_is_in_the_key(built, rng):
    x = random_array(rng, (3, 64))
    for scale in (1, 1e6):  # The second weight is too large for float16.
        weights = random_array(rng, (64, 70)) * np.float32(scale)
        model = onnx_model([make_node("MatMul", ["x", "w"], ["y"])], {"x": x.shape}, weights={"w": weights})
        compiled, count = built(model, precision="float16")
        assert count == 1
        assert_close(compiled.run({"x": x})["y"] / scale, x @ weights / scale, 1e-2)


def test_an_operator_is_known_by_what_it_computes(built):
    for shift in (1, 2):

        @tw.ops.operator("rolled")
        def rolled(x):
            return tw.compute(x.shape, lambda i: x[(i + shift) % 5])  # noqa: B023

        x = tw.placeholder((5,))
        compiled, count = built(tw.Graph({"x": x}, {"y": rolled(x)}))
        assert count == 1
        assert compiled.run({"x": np.arange(5, dtype="f")})["y"].tolist() == np.roll(range(5), -shift).tolist()


def test_a_kernel_from_the_cache_still_checks_its_indices(built):
    for start in (0, 10):
        weights = {"w": np.arange(start, start + 4, dtype="f")}
        model = onnx_model([make_node("Gather", ["w", "x"], ["y"])], {"x": np.zeros(2, np.int64)}, weights=weights)
        compiled, count = built(model)
    assert count == 0
    assert compiled.run({"x": np.array([3, 0])})["y"].tolist() == [13, 10]
    with pytest.raises(tw.Error, match="out of range"):
        compiled.run({"x": np.array([4, 0])})


def test_kernels_on_different_sizes_from_data_share_their_code(built):
    nodes = [make_node("NonZero", [x], [f"{x} at"]) for x in "ab"]
    alone = built(onnx_model(nodes[:1], {"a": (9,)}, ["a at"]), threads=1)[1]
    model = onnx_model(nodes, {"a": (9,), "b": (9,)}, ["a at", "b at"])
    compiled, count = built(model, threads=2)
    assert count == alone
    assert_right(compiled, model, {"a": np.arange(9, dtype="f") % 2, "b": np.arange(9, dtype="f") % 4})


@pytest.mark.parametrize("fault", ["record", "code", "cut", "writable", "cleared", "off"])
def test_no_kernel_comes_from_an_entry_that_cannot_be_used(built, cache_dir, monkeypatch, rng, fault):
    built(scaled(range(5)))
    (entry,) = cache_dir.iterdir()
    data = entry.read_bytes()
    if fault == "record":
        entry.write_bytes(data.replace(b'"float32"', b'"float16"', 1))
    elif fault == "code":
        entry.write_bytes(data.replace(b"\x7fELF", b"\x7fELG", 1))
    elif fault == "cut":
        entry.write_bytes(data[:50])
    elif fault == "writable":
        entry.chmod(0o666)
    elif fault == "cleared":
        cache.clear()
    else:
        monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")
    model = scaled(range(1, 6))
    compiled, count = built(model)
    assert count == 1
    assert_right(compiled, model, {"x": random_array(rng, (2, 5))})


def test_a_kernel_outlives_the_entry_that_it_came_from(built, cache_dir):
    built(scaled(range(5)))
    (first,) = cache_dir.iterdir()
    built(scaled(range(1, 6)))
    first.unlink()
    assert built(scaled(range(2, 7)))[1] == 0


def test_only_the_latest_entries_are_searched(built, cache_dir, monkeypatch):
    monkeypatch.setattr(cache, "_ENTRIES_SEARCHED", 1)
    built(scaled(range(5)))
    os.utime(*cache_dir.iterdir(), (1, 1))
    built(scaled(2))
    assert built(scaled(range(1, 6)))[1] == 1
