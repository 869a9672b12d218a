"""A child process that does one job at a time, under a time limit. A crash or a hang costs only that job."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import IO, Any, NamedTuple

from tilewright.errors import Error

_JOBS_PER_CHILD = 100
"""A child is replaced after this many jobs, since LLVM and drivers keep a little of all that they have compiled."""
_KEPT_PARCELS = 8
_START_S = 300
_IDLE_S = 60


class Parcel(NamedTuple):
    """A pickle whose last item is the object that was sent."""

    digest: str
    data: bytes


NOTHING = Parcel("nothing", pickle.dumps([None]))


class Job(NamedTuple):
    """Calls `function(what the parcel holds, *arguments)`. What a parcel holds stays in the child between jobs."""

    function: Callable[..., Any]
    parcel: Parcel
    arguments: tuple[Any, ...]
    limit: float
    """The time limit in seconds, counted from when the parcel has been opened."""


class Answer(NamedTuple):
    value: Any
    """What the function returned, or else what went wrong."""
    failure: str = ""
    """One of the log's outcomes: "refused" for a `tw.Error`, "wrong", "crashed" or "timeout"."""
    seconds: float = 0.0


class Wrong(Error):
    """Raised by a job whose kernel gave wrong values."""


class Sandbox:
    """Runs jobs in a child process, and starts a new child whenever the last one has failed."""

    def __init__(self) -> None:
        self._child: _Child | None = None

    def run(self, job: Job) -> Answer:
        try:
            child = self._ready_for(job)
        except Error as problem:
            return Answer(str(problem), "crashed")
        start = time.monotonic()
        try:
            value, failure = child.receive(job.limit)
        except TimeoutError:
            value = f"it took more than {job.limit:.3g} s"
            failure = "timeout"
        except (EOFError, OSError):
            value = child.cause_of_death()
            failure = "crashed"
        # Wrong code may have written where it should not have.
        if failure not in ("", "refused") or child.jobs >= _JOBS_PER_CHILD:
            self.close()
        return Answer(value, failure, time.monotonic() - start)

    def _ready_for(self, job: Job) -> _Child:
        """Send a job and its parcel to a child, and return that child. If an idle child has exited, start a new one."""
        while True:
            child = self._child = self._child or _Child()
            child.jobs += 1
            try:
                child.connection.send((job.function, job.parcel.digest, job.arguments))
                if not child.receive(_START_S):
                    child.connection.send_bytes(job.parcel.data)
                    child.receive(_START_S)
                return child
            except (EOFError, OSError):
                cause = child.cause_of_death()
                self.close()
                if child.jobs == 1:
                    raise Error(f"a worker process cannot start: {cause}") from None

    def close(self) -> None:
        child = self._child
        self._child = None
        if child is not None:
            child.close()


class _Child:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self.jobs = 0
        self.connection = Connection(ours.detach())
        self._output: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(str(path) or os.getcwd() for path in sys.path)}
        env |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}  # NumPy's would spin through the timing.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env=env,
                start_new_session=True,
            )

    def receive(self, limit: float) -> Any:
        end = time.monotonic() + limit
        while not self.connection.poll(max(min(end - time.monotonic(), 3600), 0)):
            if time.monotonic() >= end:
                raise TimeoutError
        return self.connection.recv()

    def cause_of_death(self) -> str:
        """Why the child has stopped answering: a signal, or else the last line that it printed."""
        try:
            status = self._process.wait(1)
        except subprocess.TimeoutExpired:
            return "it does not answer"
        if status < 0:
            return f"it was stopped by a signal ({signal.strsignal(-status)})"
        self._output.seek(max(os.fstat(self._output.fileno()).st_size - 1000, 0))
        return (self._output.read().decode(errors="replace").strip() or f"it left with status {status}").split("\n")[-1]

    def close(self) -> None:
        if self._process.poll() is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)  # With any emulator or compiler that it started.
        with self._process, self._output, self.connection:
            pass


def _serve(descriptor: int) -> None:
    """The main loop of the child. It runs jobs until its parent is gone, or it has been idle for too long."""

    def follow_parent() -> None:
        os.read(0, 1)  # It writes nothing there, so this returns when it is gone.
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=follow_parent, daemon=True).start()
    from tilewright.dispatch import plugins

    plugins.installed()
    connection = Connection(descriptor)
    opened: dict[str, Any] = {}
    while connection.poll(_IDLE_S):
        function, digest, arguments = connection.recv()
        if digest not in opened:
            connection.send(False)
            opened[digest] = pickle.loads(connection.recv_bytes())[-1]
        opened[digest] = opened.pop(digest)
        while len(opened) > _KEPT_PARCELS:
            del opened[next(iter(opened))]
        connection.send(True)
        try:
            answer = function(opened[digest], *arguments), ""
        except Error as problem:
            answer = str(problem), "wrong" if isinstance(problem, Wrong) else "refused"
        except Exception as problem:  # A third party's template or engine may raise anything.
            answer = f"{type(problem).__name__}: {problem}", "crashed"
        connection.send(answer)
    os._exit(0)
