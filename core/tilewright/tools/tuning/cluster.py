"""Workers on a Dask cluster. Each declares its device as a resource, and runs our jobs in a sandbox of its own."""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import distributed as _distributed

from tilewright.compiler.log import DeviceKey
from tilewright.errors import Error
from tilewright.tools.sandbox import Answer, Job, Parcel, Sandbox
from tilewright.tools.tuning.workers import Settings, identifying
from tilewright.version import __version__

distributed: Any = _distributed  # Few of its functions have types.

_CONNECT_S = 5
_JOIN_S = 10
_REJOIN_S = 60
_GRACE_S = 360
"""How long past a job's own limit to wait. A worker that takes longer is taken to have hung."""
_CHECK_EVERY_S = 0.5
_log = logging.getLogger("tilewright")


@dataclass(eq=False)
class _Running:
    job: Job
    losses: int = 0
    future: Any = None
    deadline: float = 0


@dataclass
class _Worker:
    is_admitted: bool = False
    is_new: bool = True
    """Whether its sandbox is to start afresh."""
    running: _Running | None = None
    parcels: dict[str, Any] = field(default_factory=dict)


class Cluster:
    """Runs jobs on the workers of a Dask scheduler. `workers.Workers` describes the methods."""

    def __init__(self, cluster: Any, resource: str, settings: Settings) -> None:
        """`cluster` is a scheduler's address, or a `distributed.Client`, which is then left open at the end."""
        self._is_ours = isinstance(cluster, str)
        self._client: Any = connect(cluster) if self._is_ours else cluster
        if not isinstance(self._client, distributed.Client):
            raise Error(f"cluster must be a scheduler's address or a distributed.Client, got {cluster!r}")
        self._address = self._client.scheduler.address
        self._resource = resource
        self._probe = identifying(settings)
        self._workers: dict[str, _Worker] = {}
        self._refusals: dict[str, str] = {}
        self._waiting: list[_Running] = []
        self._first_device: DeviceKey | None = None
        """The device of the first worker that was admitted. Every other worker must have the same."""
        self._next_check = 0.0
        self._has_news = threading.Event()
        try:
            end = time.monotonic() + _JOIN_S
            while not self._first_device and (self._workers or (time.monotonic() < end and not self._refusals)):
                self.collect()
            if not self._first_device:
                raise Error(self._why_nobody())
        except BaseException:
            self.close()
            raise
        self.device = self._first_device

    def have_room(self) -> bool:
        return len(self._idle()) > len(self._waiting)

    def start(self, job: Job) -> None:
        self._waiting.append(_Running(job))

    def collect(self) -> list[tuple[Job, Answer]]:
        with self._reporting():
            ended = self._check_membership() if time.monotonic() >= self._next_check else []
            for address in self._idle()[: len(self._waiting)]:
                self._submit(address, self._waiting.pop(0))
            busy = {address: worker.running for address, worker in self._workers.items() if worker.running}
            self._has_news.wait(0.2)
            self._has_news.clear()
            for address, running in busy.items():
                if running.future.done() or time.monotonic() > running.deadline:
                    ended += self._finish(address, running)
            return ended

    def run(self, job: Job) -> Answer:
        self._waiting = [_Running(job)]
        end = time.monotonic() + _REJOIN_S
        while self._workers or time.monotonic() < end:
            if answers := [answer for ended, answer in self.collect() if ended is job]:
                return answers[0]
            end = time.monotonic() + _REJOIN_S if self._workers else end
        raise Error(f"{self._why_nobody()}. The trials so far are in the log, and the same command goes on from there")

    def renew(self) -> None:
        for worker in self._workers.values():
            worker.is_new = True

    def close(self) -> None:
        self._workers.clear()  # Dask frees what their futures held.
        if self._is_ours:
            with contextlib.suppress(Exception):
                self._client.close(timeout=2)

    def _idle(self) -> list[str]:
        return [address for address, worker in self._workers.items() if worker.is_admitted and not worker.running]

    def _check_membership(self) -> list[tuple[Job, Answer]]:
        """Probe the workers that have joined, and take back the jobs of those that have gone."""
        self._next_check = time.monotonic() + _CHECK_EVERY_S
        known = self._client.sync(self._client.scheduler.identity, n_workers=-1, callback_timeout=2 * _CONNECT_S)
        present = [at for at, info in known["workers"].items() if info["resources"].get(self._resource, 0) >= 1]
        for address in present:
            if address not in self._workers and address not in self._refusals:
                self._workers[address] = _Worker()
                self._submit(address, _Running(self._probe))
        return [ended for address in [*self._workers] if address not in present for ended in self._lose(address)]

    def _submit(self, address: str, running: _Running) -> None:
        worker = self._workers[address]
        job = running.job
        worker.running = running
        running.deadline = time.monotonic() + job.limit + _GRACE_S
        try:
            if job.parcel.digest not in worker.parcels:
                (worker.parcels[job.parcel.digest],) = _call_with_timeout(
                    _GRACE_S, self._client.scatter, [job.parcel.data], [address], direct=False, hash=False, timeout=1
                )
        except (OSError, KeyError):  # The worker has just gone.
            if worker.is_admitted:
                self._waiting.insert(0, running)
            del self._workers[address]
            return
        # Dask would take a tuple apart, and look for its own things in it.
        running.future = self._client.submit(
            _RemoteJob(job._replace(parcel=Parcel(job.parcel.digest, b"")), worker.is_new),
            worker.parcels[job.parcel.digest],
            resources={self._resource: 1},
            workers=[address],
            pure=False,
        )
        running.future.add_done_callback(lambda _: self._has_news.set())
        worker.is_new = False

    def _finish(self, address: str, running: _Running) -> list[tuple[Job, Answer]]:
        """Take a worker's answer. A new worker's answer is to the probe, and decides whether it is admitted."""
        worker = self._workers[address]
        try:
            answer: Answer = running.future.result(timeout=_CONNECT_S if running.future.done() else 0.01)
        except Exception as problem:  # Dask passes on anything, such as the worker's failure to import us.
            if not worker.is_admitted or not running.future.done():
                self._refuse(address, f"{type(problem).__name__}: {problem}")
            return self._lose(address)
        worker.running = None
        if worker.is_admitted:
            return [(running.job, answer)]
        if answer.failure:
            self._refuse(address, answer.value)
        elif answer.value[0] != __version__:
            self._refuse(address, f"it has tilewright {answer.value[0]}, and this is {__version__}")
        elif self._first_device and answer.value[1] != self._first_device:
            self._refuse(address, f"it has {answer.value[1]}, and this run is for {self._first_device}")
        else:
            worker.is_admitted = True
            self._first_device = answer.value[1]
        return [] if worker.is_admitted else self._lose(address)

    def _refuse(self, address: str, reason: str) -> None:
        self._refusals[address] = reason
        _log.warning("worker %s is left out: %s", address, reason)

    def _lose(self, address: str) -> list[tuple[Job, Answer]]:
        """Forget a worker. Its job gets only one more try, since the job may be what brought the machine down."""
        worker = self._workers.pop(address)
        if worker.running is None or not worker.is_admitted:
            return []
        if worker.running.losses:
            return [(worker.running.job, Answer("two workers died while they ran it", "crashed"))]
        self._waiting.insert(0, _Running(worker.running.job, losses=1))
        return []

    def _why_nobody(self) -> str:
        if self._refusals:
            return f"no worker of {self._address} can serve: {next(reversed(self._refusals.values()))}"
        return (
            f"{self._address} has no worker with the resource '{self._resource}'; start one by "
            f"dask worker {self._address} --nthreads 1 --resources {self._resource}=1"
        )

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            if self._client.status != "running":
                raise ConnectionError("the connection is closed")
            yield
        except Error:
            raise
        except Exception as problem:  # Dask has no common class for what a lost scheduler causes.
            raise Error(
                f"the scheduler at {self._address} is lost ({str(problem) or type(problem).__name__}). "
                f"The trials so far are in the log, and the same command goes on from there"
            ) from None


def connect(address: str, ca: str | None = None, cert: str | None = None, key: str | None = None) -> Any:
    """Open a client, which listens on no port. Without these files, TLS follows Dask's own configuration."""
    try:
        files = {"tls_ca_file": ca, "tls_client_cert": cert, "tls_client_key": key}
        security = distributed.Security(**files, require_encryption=True) if ca or cert or key else None
        if not address.strip():
            raise ValueError("the address is empty")
        return _call_with_timeout(
            2 * _CONNECT_S, distributed.Client, address, timeout=_CONNECT_S, security=security, set_as_default=False
        )
    except Exception as problem:  # Its checks of an address and of TLS files raise all kinds.
        cause = problem.__cause__ or problem
        raise Error(
            f"cannot reach a Dask scheduler at '{address}' ({type(cause).__name__}: {cause}); check the address, that "
            f"'dask scheduler' runs there, and for tls:// the certificates"
        ) from None


def _call_with_timeout(seconds: float, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call a function in a thread, with a time limit.

    Dask's own limits do not cover a peer that accepts a connection and then says nothing.
    """
    future = concurrent.futures.Future[Any]()

    def call() -> None:
        try:
            future.set_result(function(*arguments, **options))
        except Exception as problem:
            future.set_exception(problem)

    threading.Thread(target=call, daemon=True).start()
    if not concurrent.futures.wait([future], seconds).done:
        raise TimeoutError(f"no answer in {seconds:.0f} s")
    return future.result()


_sandbox = Sandbox()
_lock = threading.Lock()


@dataclass
class _RemoteJob:
    """A job as a Dask worker calls it, with the bytes of its parcel."""

    job: Job
    is_new: bool

    def __call__(self, data: bytes) -> Answer:
        with _lock:
            if self.is_new:
                _sandbox.close()
            return _sandbox.run(self.job._replace(parcel=Parcel(self.job.parcel.digest, data)))
