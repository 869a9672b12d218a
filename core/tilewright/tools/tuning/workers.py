"""Where jobs run. `Local` is this machine; `cluster.Cluster` is many."""

from collections.abc import Mapping
from typing import Any, Protocol

from tilewright.compiler.log import DeviceKey
from tilewright.dispatch import plugins
from tilewright.errors import Error
from tilewright.runtime.options import Options
from tilewright.tools.sandbox import NOTHING, Answer, Job, Sandbox
from tilewright.version import __version__

Settings = Mapping[str, Any]
"""The arguments of `Options.checked`. Each worker fills in its own defaults."""


class Workers(Protocol):
    device: DeviceKey
    """The device that every one of the workers has."""

    def have_room(self) -> bool: ...

    def start(self, job: Job) -> None: ...

    def collect(self) -> list[tuple[Job, Answer]]:
        """The jobs that have ended, after a short wait at most if there are several workers."""
        ...

    def run(self, job: Job) -> Answer:
        """Forget the jobs that have been started, and do this one."""
        ...

    def renew(self) -> None:
        """Have the next jobs run in new processes."""
        ...

    def close(self) -> None: ...


def identifying(settings: Settings) -> Job:
    """A job that asks a worker for its version of tilewright and its `DeviceKey`."""
    return Job(_identify, NOTHING, (dict(settings),), 120)


def _identify(_: None, settings: Settings) -> tuple[str, DeviceKey]:
    options = Options.checked(**settings)
    backend, target = plugins.installed().resolve(options)
    if backend.codegen is None:
        raise Error(f"target '{options.target}' has no kernels to tune; use 'cpu'")
    return __version__, DeviceKey.of(options, target)


class Local:
    """Runs jobs on this machine, one at a time, so that nothing disturbs their timing."""

    def __init__(self, settings: Settings) -> None:
        self._sandbox = Sandbox()
        self._started = list[Job]()
        try:
            if (answer := self.run(identifying(settings))).failure:
                raise Error(answer.value)
        except BaseException:
            self.close()
            raise
        self.device: DeviceKey = answer.value[1]

    def have_room(self) -> bool:
        return not self._started

    def start(self, job: Job) -> None:
        self._started.append(job)

    def collect(self) -> list[tuple[Job, Answer]]:
        return [(job, self.run(job)) for job in self._started[:]]

    def run(self, job: Job) -> Answer:
        self._started.clear()
        return self._sandbox.run(job)

    def renew(self) -> None:
        self._sandbox.close()

    close = renew
