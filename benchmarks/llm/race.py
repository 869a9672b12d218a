"""Race tilewright against llama.cpp and onnxruntime-genai on quantised language models.

Each engine has a process of its own. They take turns over a number of rounds that is fixed beforehand, and every round
counts. A ratio is the median, over the rounds, of the fastest peer's time over tilewright's on its slower file.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tables
from llm.bandwidth import Probe
from llm.catalogue import DECODE_128, ENTRIES, KL_PROMPT, KL_STEPS, TESTS, Entry, Test, weight_bytes
from llm.worker import Contestant, Worker, environment

PAGE = tables.PAGE.with_name("language-models.md")
_CAPACITY = 2304
_FIRST_PROMPT = 16
_FIRST_CAPACITY = 256
_WARM_STARTS = 3

Times = Mapping[str, Sequence[float]]
"""The seconds that each contestant took in each round, by its title."""


class Results:
    def __init__(self) -> None:
        self.speed = tables.Table("Model", "Engine", *(test.title for test in TESTS), labels=2)
        self.quality = tables.Table("Model", "File", "Peer's KL", "tilewright's KL", labels=2)
        self.bandwidth = tables.Table("Model", "Engine", "Weights, GB/s", "Memory, GB/s", "Share", labels=2)
        starts = ("Cold, s", "Warm, s", "File, MB", "Cold peak, MB", "Warm peak, MB", "Peak over file")
        self.start = tables.Table("Model", "Engine", *starts, labels=2)

    def by_part(self) -> dict[str, tables.Table]:
        return {"": self.speed, "quality": self.quality, "bandwidth": self.bandwidth, "start": self.start}


def contestants_of(entry: Entry, args: argparse.Namespace) -> list[Contestant]:
    gguf = entry.gguf(args.folder)
    genai = entry.genai(args.folder)
    peers = {"llama.cpp": gguf, "llama.cpp without flash attention": gguf, "onnxruntime-genai": genai}
    everyone = [Contestant(engine, path, args.peers) for engine, path in peers.items()]
    everyone += [Contestant("tilewright", path, sys.executable, {"target": args.target}) for path in (gguf, genai)]
    return [each for each in everyone if entry.repository or each.path == gguf]


def first_token(contestant: Contestant, threads: int, cache: str) -> tuple[float, int]:
    """Return the seconds from starting Python to the logits of a short prompt, and the peak memory until then."""
    start = time.perf_counter()
    with contextlib.closing(Worker(contestant, threads, _FIRST_CAPACITY, TILEWRIGHT_CACHE_DIR=cache)) as worker:
        turn = worker.turn(0, [np.arange(_FIRST_PROMPT)], pause=False)
        return time.perf_counter() - start, turn.peak_bytes


def measure_start(entry: Entry, contestant: Contestant, threads: int, cache: str, results: Results) -> None:
    """`cache` is an empty folder. A peer has no cache, so its first start only brings its files into memory."""
    cold_seconds, cold_peak = first_token(contestant, threads, cache)
    warm = [first_token(contestant, threads, cache) for _ in range(_WARM_STARTS)]
    warm_peak = max(peak for _, peak in warm)
    size = weight_bytes(contestant.path)
    results.start.add(
        entry.title,
        contestant.title,
        tables.figure(cold_seconds) if contestant.is_ours else "",
        tables.figure(statistics.median(seconds for seconds, _ in warm)),
        tables.figure(size / 1e6),
        tables.figure(cold_peak / 1e6) if contestant.is_ours else "",
        tables.figure(warm_peak / 1e6),
        f"{max(cold_peak, warm_peak) / size:.2f}",
    )


def divergence(worker: Worker, tokens: Any, wanted_logits: Any) -> float:
    """Return the mean KL divergence of an engine's predictions from the wanted ones, fed a token at a time."""

    def log_probabilities(logits: Any) -> Any:
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))

    singles = np.split(tokens[KL_PROMPT : KL_PROMPT + KL_STEPS], KL_STEPS)
    found = log_probabilities(worker.turn(0, [tokens[:KL_PROMPT], *singles]).logits)
    wanted = log_probabilities(wanted_logits)
    return float(np.mean(np.sum(np.exp(wanted) * (wanted - found), axis=1)))


def time_test(
    test: Test, workers: Mapping[str, Worker], tokens: Any, rounds: int, probe: Probe | None
) -> tuple[Times, list[float]]:
    """Return the engines' times, and the memory's bandwidth in each round if there is a `probe`."""
    pieces = np.split(tokens[test.depth : test.depth + test.tokens * test.steps], test.steps)
    for worker in workers.values():  # Fill the context, and then warm up.
        if test.depth:
            worker.turn(0, [tokens[: test.depth]])
        worker.turn(test.depth, pieces[:1])
    times: dict[str, list[float]] = {title: [] for title in workers}
    bandwidths = []
    for number in range(rounds):
        for title in np.roll(list(workers), number):  # Nobody always follows the same engine.
            times[title].append(workers[title].turn(test.depth, pieces).seconds)
        if probe is not None:
            bandwidths.append(probe.bytes_per_second())
    return times, bandwidths


def tokens_per_second(test: Test, seconds: Sequence[float]) -> float:
    return test.tokens * test.steps / statistics.median(seconds)


def lead(times: Times, contestants: Sequence[Contestant]) -> float:
    fastest_peer = min((times[each.title] for each in contestants if not each.is_ours), key=statistics.median)
    our_slowest = max((times[each.title] for each in contestants if each.is_ours), key=statistics.median)
    return statistics.median(theirs / ours for theirs, ours in zip(fastest_peer, our_slowest, strict=True))


def add_speeds(entry: Entry, contestants: Sequence[Contestant], times: Mapping[Test, Times], results: Results) -> None:
    for title in (contestant.title for contestant in contestants):
        speeds = {test: tables.figure(tokens_per_second(test, each[title])) for test, each in times.items()}
        results.speed.add(entry.title, title, *(speeds.get(test, "") for test in TESTS))
    leads = {test: f"**{tables.speed(lead(each, contestants))}**" for test, each in times.items()}
    results.speed.add(entry.title, "**tilewright over the fastest peer**", *(leads.get(test, "") for test in TESTS))
    results.speed.show()


def add_shares(entry: Entry, contestants: Sequence[Contestant], times: Times, memory: float, results: Results) -> None:
    """A step reads each weight once. The cache of keys and values is small beside them at this depth.

    Only the GGUF's engines count: an ONNX folder may have an embedding table of its own, which a step hardly reads.
    """
    for contestant in (each for each in contestants if each.path.is_file()):
        rate = contestant.path.stat().st_size * tokens_per_second(DECODE_128, times[contestant.title])
        figures = (tables.figure(rate / 1e9), tables.figure(memory / 1e9), f"{rate / memory:.0%}")
        results.bandwidth.add(entry.title, contestant.title, *figures)


def race(entry: Entry, args: argparse.Namespace, probe: Probe, results: Results) -> None:
    contestants = contestants_of(entry, args)
    with contextlib.ExitStack() as stack:
        caches = {each.title: stack.enter_context(tempfile.TemporaryDirectory(dir=args.folder)) for each in contestants}
        for contestant in contestants:
            if contestant.engine != "llama.cpp without flash attention":
                measure_start(entry, contestant, args.threads, caches[contestant.title], results)
        workers = {}
        for contestant in contestants:
            worker = Worker(contestant, args.threads, _CAPACITY, TILEWRIGHT_CACHE_DIR=caches[contestant.title])
            workers[contestant.title] = stack.enter_context(contextlib.closing(worker))

        if entry.repository is None:
            tokens = np.random.default_rng(0).integers(0, 1000, _CAPACITY)
        else:
            reference = dict(np.load(entry.reference(args.folder)))
            tokens = reference["tokens"]
            for peer, kind in (("llama.cpp", "GGUF"), ("onnxruntime-genai", "ONNX")):
                pair = (divergence(workers[x], tokens, reference["logits"]) for x in (peer, f"tilewright, {kind}"))
                results.quality.add(entry.title, f"{peer}'s", *(f"{value:.4f}" for value in pair))

        times = {}
        for test in entry.tests:
            times[test], rates = time_test(test, workers, tokens, args.rounds, probe if test is DECODE_128 else None)
            if rates:
                add_shares(entry, contestants, times[test], statistics.median(rates), results)
        add_speeds(entry, contestants, times, results)


def peers_versions(python: str) -> list[str]:
    script = "import sys, importlib.metadata as m; [print(name, m.version(name)) for name in sys.argv[1:]]"
    return subprocess.check_output(
        [python, "-c", script, "llama-cpp-python", "onnxruntime-genai"], text=True
    ).splitlines()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the models are, or are to be written")
    parser.add_argument("--models", nargs="+", choices=ENTRIES, default=list(ENTRIES))
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON", help="the Python that has the peers")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--target", default="cpu", help="tilewright's; the peers use all that the processor has")
    tables.add_options(parser, PAGE)
    args = parser.parse_args()
    if args.rounds < 1 or args.threads < 1:
        parser.error("--rounds and --threads must be at least 1")
    if subprocess.run([args.peers, "-m", "llm.models", args.folder, *args.models], env=environment()).returncode:
        sys.exit("the models could not be written")

    results = Results()
    probe = Probe(args.threads)
    for name in args.models:
        race(ENTRIES[name], args, probe, results)
    for table in results.by_part().values():
        print()
        table.show()
    versions = peers_versions(args.peers)
    for part, table in results.by_part().items():
        tables.record(table, args, threads=args.threads, others=versions, part=part)


if __name__ == "__main__":
    main()
