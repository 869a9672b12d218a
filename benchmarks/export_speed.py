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

import tables
import tilewright as tw
from open_sizes import burst
from race import Feeds, distance, feeds

MAX_RATIO = 1.03
MAX_CODE_BYTES = 2_000_000


def rested(model: tw.Model, inputs: Feeds) -> float:
    time.sleep(0.005)
    return burst(model, inputs)


def compare(table: tables.Table, path: Path, target: str, threads: int, rounds: int) -> bool:
    """Add a model's row to the table, and return whether the export and the JIT agree."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        files = tw.export(path, folder, target, threads=threads)
        written = time.perf_counter()
        exported = tw.load(folder, threads=threads)
        loaded = time.perf_counter()
        code = max(file.stat().st_size for file in files if file.suffix in (".o", ".so"))
    jit = tw.compile(path, target, threads=threads)
    inputs = feeds(path)
    error = distance([*exported.run(inputs).values()], [*jit.run(inputs).values()])
    pairs = []
    for number in range(rounds):
        order = 1 if number % 2 else -1
        pairs.append([rested(model, inputs) for model in (exported, jit)[::order]][::order])
    ours, theirs = (1e3 * statistics.median(side) for side in zip(*pairs, strict=True))
    low, ratio, high = statistics.quantiles((a / b for a, b in pairs), n=4)
    is_right = error <= 1e-5
    verdict = "WRONG" if not is_right else "met" if ratio <= MAX_RATIO and code < MAX_CODE_BYTES else "short"
    times = [tables.figure(ours), tables.figure(theirs), f"{ratio:.2f} ({low:.2f} to {high:.2f})"]
    table.add(path.stem, *times, f"{code / 1000:,.0f}", f"{written - start:.1f}", f"{loaded - written:.3f}", verdict)
    table.show()
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=40)
    tables.add_options(parser)
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("--rounds must be 2 or more")
    print(f"The aims: export / JIT at most {MAX_RATIO}, and under {MAX_CODE_BYTES:,} bytes of code.\n")
    times = ["Export, ms", "JIT, ms", "Export / JIT (quartiles)"]
    table = tables.Table("Model", *times, "Code, kB", "`tw.export`, s", "`tw.load`, s", "Aims")
    agreements = [compare(table, path, args.target, args.threads, args.rounds) for path in args.models]
    if not all(agreements):
        sys.exit("an export and the JIT gave different results")
    tables.record(table, args, threads=args.threads)


if __name__ == "__main__":
    main()
