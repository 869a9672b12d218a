"""Time one build with open sizes against a build for each size.

The two run in one process, in alternating bursts, on two threads. The ratio is the median over the pairs of bursts.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

import tables
import tilewright as tw
from race import Feeds, feeds

TEXT_SIZES = [(1, 7), (1, 128), (1, 384), (8, 128)]
DENSE_ROWS = [1, 7, 512]


def burst(model: tw.Model, inputs: Feeds) -> float:
    """The median time of the runs in 50 ms, in seconds."""
    times: list[float] = []
    end = time.perf_counter() + 0.05
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        model.run(inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(table: tables.Table, name: str, opened: tw.Model, fixed: tw.Model, inputs: Feeds) -> None:
    pairs = [(burst(opened, inputs), burst(fixed, inputs)) for _ in range(21)]
    ours, theirs = (1e3 * statistics.median(side) for side in zip(*pairs, strict=True))
    ratio = statistics.median(a / b for a, b in pairs)
    table.add(name, tables.figure(ours), tables.figure(theirs), f"{ratio:.2f}")
    table.show()


def dense(rows: tw.Index | int, weights: tw.Tensor) -> tw.Model:
    x = tw.placeholder((rows, weights.shape[1]), name="x")
    return tw.compile(tw.Graph([x], tw.ops.dense(x, weights)), threads=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, metavar="TEXT_MODEL.onnx")
    tables.add_options(parser)
    args = parser.parse_args()
    table = tables.Table("Workload", "Open, ms", "Fixed, ms", "Open / fixed")
    for path in args.models:
        opened = tw.compile(path, threads=2)
        for batch, length in TEXT_SIZES:
            inputs = feeds(path, length, batch)
            fixed = tw.compile(path, threads=2, shapes={name: value.shape for name, value in inputs.items()})
            compare(table, f"{path.stem}, {batch} {tables.TIMES} {length}", opened, fixed, inputs)
    rng = np.random.default_rng(0)
    weights = tw.constant(rng.standard_normal((1024, 1024), np.float32))
    opened = dense(tw.dim("rows"), weights)
    for rows in DENSE_ROWS:
        inputs = {"x": rng.standard_normal((rows, 1024), np.float32)}
        compare(table, f"dense 1024 → 1024, {rows} {tables.TIMES} 1024", opened, dense(rows, weights), inputs)
    tables.record(table, args, threads=2)


if __name__ == "__main__":
    main()
