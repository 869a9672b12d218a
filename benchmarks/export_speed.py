"""Time an exported model, through `tw.load`, against the JIT's build of it.

The two run in one process, in alternating bursts. The ratio is the median over the pairs of bursts. Each has a thread
pool of its own, so a pause before each burst lets the other's workers go to sleep.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import tilewright as tw
from open_sizes import burst
from race import Feeds, distance, feeds

MOST_RATIO, MOST_CODE_BYTES = 1.03, 2_000_000


def rested(model: tw.Model, inputs: Feeds) -> float:
    time.sleep(0.005)
    return burst(model, inputs)


def compare(path: Path, target: str, threads: int, rounds: int) -> bool:
    """Prints a row, and says whether the two agree."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        files = tw.export(path, folder, target, threads=threads)
        written = time.perf_counter()
        exported = tw.load(folder, threads=threads)
        loaded = time.perf_counter()
        code = max(file.stat().st_size for file in files if file.suffix in (".o", ".so"))
    jit, inputs = tw.compile(path, target, threads=threads), feeds(path)
    error = distance([*exported.run(inputs).values()], [*jit.run(inputs).values()])
    pairs = []
    for number in range(rounds):
        order = 1 if number % 2 else -1
        pairs.append([rested(model, inputs) for model in (exported, jit)[::order]][::order])
    ours, theirs = (1e3 * statistics.median(side) for side in zip(*pairs, strict=True))
    low, ratio, high = statistics.quantiles((a / b for a, b in pairs), n=4)
    verdict = "WRONG" if not error <= 1e-5 else "met" if ratio <= MOST_RATIO and code < MOST_CODE_BYTES else "short"
    print(
        f"| {path.stem} | {ours:.3f} | {theirs:.3f} | {ratio:.3f} ({low:.3f} to {high:.3f}) | {code:,} | "
        f"{written - start:.1f} | {loaded - written:.3f} | {verdict} |",
        flush=True,
    )
    return verdict != "WRONG"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("--rounds must be 2 or more")
    print(f"The aims: export / JIT at most {MOST_RATIO}, and under {MOST_CODE_BYTES:,} bytes of code.\n")
    print("| | export, ms | JIT, ms | export / JIT (quartiles) | code, bytes | tw.export, s | tw.load, s | aims |")
    print("| --- | --: | --: | --: | --: | --: | --: | --- |")
    agreements = [compare(path, args.target, args.threads, args.rounds) for path in args.models]
    if not all(agreements):
        sys.exit("an export and the JIT gave different results")


if __name__ == "__main__":
    main()
