"""An engine in a process of its own, which may run another Python. `Worker` starts this module as its other end."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llm.engines import OPENERS

_SPINNING_S = 0.1
"""The threads of the engine that ran last have gone to sleep after this long."""


class Contestant(NamedTuple):
    """An engine, the file or the folder that it runs, and the Python that has it."""

    engine: str
    path: Path
    python: str
    options: Mapping[str, str] = {}

    @property
    def is_ours(self) -> bool:
        return self.engine == "tilewright"

    @property
    def title(self) -> str:
        return f"tilewright, {'ONNX' if self.path.is_dir() else 'GGUF'}" if self.is_ours else self.engine


class Turn(NamedTuple):
    seconds: float
    logits: Any
    """One row for each piece that was fed."""
    peak_bytes: int
    """The most memory that has been resident in the process so far, mapped files included."""


def environment(**changes: str) -> dict[str, str]:
    """Return the environment for a child that imports this package."""
    search = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(search), "OPENBLAS_NUM_THREADS": "1", **changes}


class Worker:
    def __init__(self, contestant: Contestant, threads: int, capacity: int, **variables: str) -> None:
        self._contestant = contestant
        ours, theirs = socket.socketpair()
        arguments = [contestant.engine, str(contestant.path), threads, capacity, contestant.options]
        command = [contestant.python, "-m", "llm.worker", str(theirs.fileno()), json.dumps(arguments)]
        with theirs:
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=environment(**variables))
        self._connection = Connection(ours.detach())

    def turn(self, depth: int, pieces: Sequence[Any], *, pause: bool = True) -> Turn:
        """Rewind to `depth` tokens, and feed each piece. Only the feeding is timed."""
        time.sleep(_SPINNING_S if pause else 0)
        try:
            self._connection.send((depth, [piece.tolist() for piece in pieces]))
            seconds, logits, peak_bytes = self._connection.recv()
        except (EOFError, OSError):
            sys.exit(f"{self._contestant.title} failed on {self._contestant.path}")
        return Turn(seconds, np.frombuffer(logits, np.float32).reshape(len(pieces), -1), peak_bytes)

    def close(self) -> None:
        self._connection.close()
        self._process.wait()


def _peak_bytes() -> int:
    """`getrusage` would also count the parent's memory from before the `exec`."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) << 10


def serve(connection: Connection, kind: str, path: str, threads: int, capacity: int, options: Any) -> None:
    engine = OPENERS[kind](path, threads, capacity, **options)
    while True:
        try:
            depth, listed = connection.recv()
        except EOFError:
            return
        pieces = [np.array(piece, np.int32) for piece in listed]
        engine.rewind(depth)
        start = time.perf_counter()
        logits = [engine.feed(piece) for piece in pieces]
        seconds = time.perf_counter() - start
        connection.send((seconds, np.stack(logits).astype(np.float32).tobytes(), _peak_bytes()))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), *json.loads(sys.argv[2]))
