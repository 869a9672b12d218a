"""Tune each model for a budget, and report the rate of trials, the finish, the memory and the gain.

The gain is measured apart from the tuner: two builds by `tw.compile`, in alternating bursts. Memory is that of the
tuner with its worker, at its most in the second and in the last quarter of the trials.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

import psutil

import tilewright as tw
from open_sizes import burst
from race import distance, feeds
from tilewright.tools.inspection.reports import brief, config_text
from tilewright.tools.tuning import Progress

LEAST_RATE, MOST_LATENESS, MOST_GROWTH, NOISE = 150, 0.1, 1.2, 0.01


def megabytes() -> float:
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 2**20


def measure(path: Path, log: Path, budget: float, threads: int) -> bool:
    memory: dict[int, float] = {}

    def watch(progress: Progress) -> None:
        memory.setdefault(progress.trials, megabytes())

    result = tw.tune(path, log=log, budget=budget, threads=threads, progress=watch)
    quarter, held = len(memory) // 4, list(memory.values())
    early, late = max(held[quarter : 2 * quarter]), max(held[-quarter:])
    inputs, models = feeds(path), [tw.compile(path, threads=threads, records=records) for records in (None, log)]
    error = distance(*(list(model.run(inputs).values()) for model in models))
    gain = statistics.median(burst(models[0], inputs) / burst(models[1], inputs) for _ in range(40))
    rate = 60 * result.trials / result.elapsed_s
    print(
        f"{path.stem}: {result.trials} trials in {result.elapsed_s:.0f} s, {rate:.0f} a minute; "
        f"{early:.0f} then {late:.0f} MB; {gain:.3f}x (the tuner says {result.speedup:.3f}x); "
        f"the outputs differ by {error:.0e}; {result.outcomes}",
        flush=True,
    )
    for kernel in result.kernels:
        if kernel.before_s and kernel.after_s and kernel.before_s > 1.1 * kernel.after_s:
            share, speed = kernel.before_s / result.before_s, kernel.before_s / kernel.after_s
            nodes = brief(kernel.nodes)[:60]
            print(f"    {speed:.2f}x on {share:.1%}: {kernel.template} {config_text(kernel.config)}: {nodes}")
    is_on_time = abs(result.elapsed_s / budget - 1) <= MOST_LATENESS
    return rate >= LEAST_RATE and is_on_time and late <= MOST_GROWTH * early and gain >= 1 - NOISE and error < 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--budget", type=float, default=300, help="in seconds")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to leave the logs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        logs = [Path(args.keep or scratch, f"{path.stem}.jsonl") for path in args.models]
        passed = [measure(path, log, args.budget, args.threads) for path, log in zip(args.models, logs, strict=True)]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
