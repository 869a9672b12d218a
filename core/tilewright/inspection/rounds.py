"""One engine's round of a race. It has a process to itself, so no other engine's threads can be spinning meanwhile."""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tilewright.inspection.peers import PEERS, Run, Shapes

OURS = "tilewright"


class Job(NamedTuple):
    path: str
    options: Mapping[str, Any]
    """For `tw.compile`. Its `threads` are every engine's."""
    fixed: Shapes
    feeds: Mapping[str, Any]
    seconds: float


class Round(NamedTuple):
    seconds: list[float]
    outputs: list[Any]
    """Those of the last run."""


def time_calls(call: Callable[[], object], seconds: float) -> list[float]:
    """The seconds of each call, for about this long and at least three times."""
    times, end = list[float](), time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def run_round(engine: str, job: Job) -> Round | str:
    """Or else why the engine failed."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    done = subprocess.run(command, input=pickle.dumps((engine, job)), capture_output=True, env=env)
    if done.returncode < 0:
        return f"it was stopped by a signal ({signal.strsignal(-done.returncode)})"
    if done.returncode or not done.stdout:
        return (done.stderr.decode(errors="replace").strip() or "it left no message").splitlines()[-1]
    result: Round | str = pickle.loads(done.stdout)
    return result


def serve() -> None:
    """The child's side: a job comes in on standard input, and its result goes to standard output."""
    engine, job = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # An engine may print.
        try:
            run = _open(engine, job)
            run(job.feeds)
            result: Round | str = Round(time_calls(lambda: run(job.feeds), job.seconds), run(job.feeds))
        except Exception as problem:  # Each peer has errors of its own.
            result = " ".join(f"{type(problem).__name__}: {problem}".split())
        pickle.dump(result, answer)


def _open(engine: str, job: Job) -> Run:
    if engine != OURS:
        return PEERS[engine].open(job.path, job.options["threads"], job.fixed)
    from tilewright.compiler.models import compile

    model = compile(job.path, **job.options)
    return lambda feeds: list(model.run(feeds).values())
