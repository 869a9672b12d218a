"""Time each ONNX operator beside ONNX Runtime, on one thread, at a realistic size and at ten times that.

    python benchmarks/operator_sweep.py [PATTERN] [--all]

The table lists the cases that lose: those that take over twice as long at either size, and those that are slower at the
larger size and have grown twice as fast. Its last row sums up all the cases. The two engines take turns, and a time is
the thread's CPU time in the fastest run. Results are compared first, and one that differs stops the script.
"""

import argparse
import functools
import math
import re
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnxruntime

import tables
import tilewright as tw
from operator_cases import Case, cases

SCALES = (1, 10)
ROUNDS = 3
SECONDS_PER_ROUND = 0.004
MOST_SLOWDOWN = 2
TOLERANCE = 2e-3
_RANDOM = re.compile(r"Random.*|Bernoulli|Multinomial")


class Timing(NamedTuple):
    """The seconds that one run takes."""

    ours: float
    theirs: float

    @property
    def speed(self) -> float:
        return self.theirs / self.ours


def fastest(run: Callable[[], object]) -> float:
    """The least time of the runs in one round, in seconds."""
    best = math.inf
    end = time.thread_time() + SECONDS_PER_ROUND
    while (start := time.thread_time()) < end or best == math.inf:
        run()
        best = min(best, time.thread_time() - start)
    return best


def require_agreement(case: Case, ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> None:
    for got, wanted in zip(ours, theirs, strict=True):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            raise SystemExit(f"{case.title}: we give {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}")
        exact = wanted.astype(np.float64)
        is_close = np.square(got - exact).sum() <= TOLERANCE**2 * np.square(exact).sum()
        if not is_close and not _RANDOM.fullmatch(case.op):
            raise SystemExit(f"{case.title}: our values are not ONNX Runtime's")


def measure(case: Case) -> list[Timing]:
    """The case's times at each of the scales."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    model = case.model().SerializeToString()
    sessions = [engine.InferenceSession(model, options) for engine in (tw, onnxruntime)]

    def timing(feeds: dict[str, np.ndarray]) -> Timing:
        require_agreement(case, *(session.run(None, feeds) for session in sessions))
        runs = [functools.partial(session.run, None, feeds) for session in sessions]
        rounds = [[fastest(run) for run in runs] for _ in range(ROUNDS)]
        return Timing(*map(min, zip(*rounds, strict=True)))

    return [timing(case.feeds(scale)) for scale in SCALES]


def loses(small: Timing, large: Timing) -> bool:
    grows_faster = large.speed < min(1, small.speed / MOST_SLOWDOWN)
    return grows_faster or min(small.speed, large.speed) < 1 / MOST_SLOWDOWN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="time only the cases whose titles start with this regex")
    parser.add_argument("--all", action="store_true", help="list every case, and not only those that lose")
    tables.add_options(parser)
    args = parser.parse_args()
    chosen = [case for case in cases() if re.match(args.pattern, case.title)]
    if not chosen:
        parser.error(f"no case's title starts with '{args.pattern}'")
    table = tables.Table("Operator", "µs", "Speed", "µs at ten times the size", "Speed")
    measured = []
    for case in chosen:
        timings = measure(case)
        measured.append(timings)
        if args.all or loses(*timings):
            cells = ((tables.figure(1e6 * timing.ours), tables.speed(timing.speed)) for timing in timings)
            table.add(case.title, *(cell for pair in cells for cell in pair))
            table.show()
    small, large = (statistics.geometric_mean(each.speed for each in scale) for scale in zip(*measured, strict=True))
    operators = len({case.op for case in chosen})
    table.add(
        f"Geometric mean of {len(chosen)} cases of {operators} operators",
        "",
        tables.speed(small),
        "",
        tables.speed(large),
    )
    table.show()
    tables.record(table, args, threads=1, packages=["onnxruntime"])


if __name__ == "__main__":
    main()
