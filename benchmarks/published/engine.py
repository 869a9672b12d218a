"""Runs one model in one engine, in a process of its own, so that a crash or a hang costs only that model's row."""

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

Engine = Literal["tilewright", "onnxruntime"]

_LEAST_TIMED_RUNS = 3


class Failure(Exception):
    """An engine gave no result. The message is one line that says why."""


@dataclass(frozen=True)
class Settings:
    threads: int
    timed_s: float
    """How long the first feed is run again and again."""
    limit_s: float
    """When the process is stopped."""


class Measurement(NamedTuple):
    outputs: list[list[Any]]
    """The outputs for each feed, and then those of the last timed run, which is of the first feed again."""
    first_result_s: float
    """From before the engine is imported, with an empty cache."""
    run_s: float
    """The median time of the first feed."""
    compiles: int


def measure(engine: Engine, model: Path, feeds: Path, settings: Settings) -> Measurement:
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(scratch, "cache")
        result = Path(scratch, "result")
        environment = {**os.environ, "TILEWRIGHT_CACHE_DIR": str(cache), "ORT_DISABLE_TELEMETRY": "1"}
        environment.pop("TILEWRIGHT_CACHE_MB", None)  # Compiles are counted by their entries in the cache.
        arguments = map(str, [engine, model, feeds, settings.threads, settings.timed_s, result])
        command = [sys.executable, __file__, *arguments]
        try:
            done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=settings.limit_s)
        except subprocess.TimeoutExpired:
            raise Failure(f"{engine} had not finished after {settings.limit_s:g} s") from None
        if done.returncode < 0:
            raise Failure(f"{engine} was killed by signal {-done.returncode}")
        if done.returncode:
            last_line = done.stderr.strip().rpartition("\n")[-1]
            raise Failure(f"{engine} failed: {last_line}")
        outputs, first_result_s, run_s = pickle.loads(result.read_bytes())
        return Measurement(outputs, first_result_s, run_s, len(list(cache.glob("*.twc"))))


def _open_session(engine: str, model: str, threads: int) -> Any:
    if engine == "tilewright":
        import tilewright as tw

        return tw.InferenceSession(model, threads=threads)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Its int8 sums would otherwise saturate on an x86 processor that has no VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _measure_in_this_process(engine: str, model: str, feeds_file: str, threads: str, timed_s: str, result: str) -> None:
    first_feed, *other_feeds = pickle.loads(Path(feeds_file).read_bytes())
    start = time.perf_counter()
    session = _open_session(engine, model, int(threads))
    outputs = [session.run(None, first_feed)]
    first_result_s = time.perf_counter() - start
    outputs += [session.run(None, feed) for feed in other_feeds]
    times: list[float] = []
    end = time.perf_counter() + float(timed_s)
    while len(times) < _LEAST_TIMED_RUNS or time.perf_counter() < end:
        start = time.perf_counter()
        latest = session.run(None, first_feed)
        times.append(time.perf_counter() - start)
    Path(result).write_bytes(pickle.dumps(([*outputs, latest], first_result_s, statistics.median(times))))


if __name__ == "__main__":
    _measure_in_this_process(*sys.argv[1:])
