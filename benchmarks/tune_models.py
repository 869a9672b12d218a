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

import tables
import tilewright as tw
from open_sizes import burst
from race import distance, feeds
from tilewright.tools.inspection.reports import brief, config_text
from tilewright.tools.tuning import TuningProgress

LEAST_RATE = 150
MOST_LATENESS = 0.1
MOST_GROWTH = 1.2
NOISE = 0.01


def megabytes() -> float:
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 2**20


def measure(table: tables.Table, path: Path, log: Path, budget: float, threads: int) -> bool:
    """Tune a model, add its row to the table, and return whether the run met the aims."""
    memory: dict[int, float] = {}

    def watch(progress: TuningProgress) -> None:
        memory.setdefault(progress.trials, megabytes())

    result = tw.tune(path, log=log, budget=budget, threads=threads, progress=watch)
    quarter = len(memory) // 4
    if not quarter:
        sys.exit(f"{path.stem}: only {result.trials} trials fit in {budget:g} s; give it a larger --budget")
    held = list(memory.values())
    early = max(held[quarter : 2 * quarter])
    late = max(held[-quarter:])
    inputs = feeds(path)
    models = [tw.compile(path, threads=threads, records=records) for records in (None, log)]
    error = distance(*(list(model.run(inputs).values()) for model in models))
    gain = statistics.median(burst(models[0], inputs) / burst(models[1], inputs) for _ in range(40))
    rate = 60 * result.trials / result.elapsed_s
    if not error < 1e-4:
        sys.exit(f"{path.stem}: the tuned model's outputs differ by {error:.0e}")
    table.add(path.stem, f"{rate:.0f}", f"{result.elapsed_s:.0f} s", f"{early:.0f}, {late:.0f}", f"{gain - 1:.1%}")
    print(
        f"{path.stem}: a gain of {gain:.3f}x, and the tuner says {result.speedup:.3f}x; {result.outcomes}", flush=True
    )
    for kernel in result.kernels:
        if kernel.before_s and kernel.after_s and kernel.before_s > 1.1 * kernel.after_s:
            share = kernel.before_s / result.before_s
            speed = kernel.before_s / kernel.after_s
            nodes = brief(kernel.nodes)[:60]
            print(f"    {speed:.2f}x on {share:.1%}: {kernel.template} {config_text(kernel.config)}: {nodes}")
    is_on_time = abs(result.elapsed_s / budget - 1) <= MOST_LATENESS
    return rate >= LEAST_RATE and is_on_time and late <= MOST_GROWTH * early and gain >= 1 - NOISE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--budget", type=float, default=300, help="in seconds")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to leave the logs")
    tables.add_options(parser)
    args = parser.parse_args()
    table = tables.Table("Model", "Trials a minute", "Ended after", "Memory, MB", "Gain")
    with tempfile.TemporaryDirectory() as scratch:
        logs = Path(args.keep or scratch)
        passed = [measure(table, path, logs / f"{path.stem}.jsonl", args.budget, args.threads) for path in args.models]
    table.show()
    tables.record(table, args, threads=args.threads)
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
