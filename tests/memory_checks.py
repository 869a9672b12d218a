"""Checks that a model gives its memory back. Each measures a whole process, so `check_memory` gives it a new one."""

import gc
import resource
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

import tilewright as tw
from support import assert_close, onnx_model, run_python

WIDTH, HUGE, SMALL = 2048, 6143, 5
ARENA = 4 * WIDTH * HUGE
A, B = (np.random.default_rng(0).standard_normal(shape, "float32") / 8 for shape in ((2, WIDTH), (WIDTH, 2)))


def wide_model(kind):
    """Small inputs and outputs, with a wide tensor between them. In a loop, the loop carries that tensor."""
    node, info = helper.make_node, helper.make_tensor_value_info
    widen = [node("MatMul", ["x", "a"], ["p"]), node("Relu", ["p"], ["q"])]
    if kind == "plain":
        nodes = [*widen, node("MatMul", ["q", "b"], ["y"])]
    elif kind == "branch":
        result = [info("r", TensorProto.FLOAT, None)]
        then = helper.make_graph([*widen, node("MatMul", ["q", "b"], ["r"])], "then", [], result)
        otherwise = helper.make_graph([node("Neg", ["x"], ["r"])], "otherwise", [], result)
        nodes = [node("If", ["huge"], ["y"], then_branch=then, else_branch=otherwise)]
    else:
        flag, carried = info("on", TensorProto.BOOL, []), [info(name, TensorProto.FLOAT, ["n", WIDTH]) for name in "uv"]
        inputs = [info("i", TensorProto.INT64, []), flag, carried[0]]
        body = helper.make_graph([node("Abs", ["u"], ["v"])], "body", inputs, [flag, carried[1]])
        nodes = [*widen, node("Loop", ["count", "", "q"], ["s"], body=body), node("MatMul", ["s", "b"], ["y"])]
    inputs = {"x": ("n", 2), "huge": np.array(True), "count": np.array(1)}
    return onnx_model(nodes, inputs, weights={"a": A, "b": B})


def check_memory(checks, source, target="cpu", device=""):
    """`checks` are names of the functions below. `source` is a file of `wide_model`, or an export of one."""
    script = "import sys; sys.path.append(sys.argv[1]); import memory_checks; memory_checks.main(*sys.argv[2:])"
    run_python(script, Path(__file__).parent, source, target, device, *checks)


def main(source, target, device, *checks):
    gc.disable()
    for check in checks:
        if Path(source).is_dir():
            globals()[check](lambda: tw.load(source, threads=2))
        else:
            globals()[check](lambda: tw.compile(source, target, threads=2, device=device or None))


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def run(model, rows):
    x = np.linspace(-1, 1, 2 * rows, dtype="float32").reshape(rows, 2)
    y = model.run({"x": x, "huge": np.array(rows > SMALL), "count": np.array(2)})["y"]
    if rows > SMALL:  # A small run takes the other branch, if there is one.
        assert_close(y[-3:], np.maximum(x[-3:] @ A, 0) @ B)


def after_a_huge_run(model):
    """The memory of the process before that run."""
    run(model, SMALL + 1)
    before = resident()
    run(model, HUGE)
    assert resident() > before + ARENA / 2
    return before


def small_runs_release(make):
    before = after_a_huge_run(model := make())
    for _ in range(36):
        run(model, SMALL)
    assert resident() < before + ARENA / 4
    run(model, SMALL + 1)


def idleness_releases(make):
    threads = threading.active_count()
    before = after_a_huge_run(model := make())
    for _ in range(600):
        if resident() > before + ARENA / 4 or threading.active_count() > threads:
            time.sleep(0.05)
    assert resident() < before + ARENA / 4
    assert threading.active_count() <= threads
    run(model, SMALL + 1)


def dropping_releases(make):
    before = after_a_huge_run(make())
    assert resident() < before + ARENA / 4


def a_burst_is_released(make):
    before = after_a_huge_run(model := make())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, [model] * 12, [HUGE] * 12))
    for _ in range(36):
        run(model, HUGE)
    assert resident() < before + 1.5 * ARENA


def a_mix_of_sizes_keeps_its_pages(make):
    after_a_huge_run(model := make())
    least = sys.maxsize
    for rows in [*[SMALL] * 9, HUGE] * 8:
        run(model, rows)
        least = min(least, resident())
    assert least > resident() - ARENA / 4
