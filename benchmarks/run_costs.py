"""Time what a run costs besides its arithmetic, beside ONNX Runtime, on one thread.

Each workload has next to no arithmetic. The two engines run in one process, in alternating bursts, and a time is the
median of the bursts.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np
import onnxruntime
from onnx import ModelProto, TensorProto, helper

import tables
import tilewright as tw
from growing_graphs import Builder

BURSTS = 21
ITERATIONS = 1000


def two_nodes() -> ModelProto:
    g = Builder()
    return g.model(g("Relu", g("Neg", g.input(4))))


def loop() -> ModelProto:
    """A loop whose body is one addition. The trip count is computed from the input, so it is not known in advance."""
    inputs = [("number", TensorProto.INT64, []), ("go_on", TensorProto.BOOL, []), ("total", TensorProto.FLOAT, [4])]
    outputs = [("again", TensorProto.BOOL, []), ("more", TensorProto.FLOAT, [4])]
    g = Builder()
    x = g.input(4)
    body = helper.make_graph(
        [helper.make_node("Identity", ["go_on"], ["again"]), helper.make_node("Add", ["total", x], ["more"])],
        "body",
        [helper.make_tensor_value_info(*each) for each in inputs],
        [helper.make_tensor_value_info(*each) for each in outputs],
    )
    count = g("Mul", g("Cast", g("ReduceMax", x, keepdims=0), to=TensorProto.INT64), np.int64(ITERATIONS))
    return g.model(g("Loop", count, np.True_, x, body=body))


def workloads() -> Iterator[tuple[str, ModelProto, int]]:
    """Each workload's title, its model, and the number that a run's time is divided by."""
    yield "A run of two tiny nodes", two_nodes(), 1
    yield f"One of {ITERATIONS:,} iterations of a `Loop`", loop(), ITERATIONS


def burst(run: Callable[[], object]) -> float:
    """The mean time of the runs in 10 ms, in seconds."""
    runs = 0
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < 0.01 or not runs:
        run()
        runs += 1
    return elapsed / runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables.add_options(parser)
    args = parser.parse_args()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    inputs = {"x0": np.array([1, -2, 0.5, -1], np.float32)}
    table = tables.Table("Workload", "tilewright, µs", "ONNX Runtime, µs")
    for title, model, divisor in workloads():
        sessions = [engine.InferenceSession(model.SerializeToString(), options) for engine in (tw, onnxruntime)]
        np.testing.assert_allclose(*(session.run(None, inputs)[0] for session in sessions))
        bursts = [[burst(functools.partial(session.run, None, inputs)) for session in sessions] for _ in range(BURSTS)]
        table.add(
            title, *(tables.figure(1e6 * statistics.median(each) / divisor) for each in zip(*bursts, strict=True))
        )
        table.show()
    tables.record(table, args, threads=1, packages=["onnxruntime"])


if __name__ == "__main__":
    main()
