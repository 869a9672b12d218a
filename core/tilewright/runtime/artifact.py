"""A compiled model as data."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewright.errors import Error
from tilewright.runtime.defaults import with_defaults
from tilewright.runtime.model import Executable, Model
from tilewright.runtime.plan import Plan
from tilewright.runtime.weights import Weights


class Stale(Error):
    """Raised by a loader that finds another device or driver than the code was built for. The cache then misses."""


class ReusableKernel(NamedTuple):
    """A kernel that other models may take from the cache."""

    name: str
    """Its name in the artifact's code."""
    record: Any
    """How to launch it, as data that JSON can hold."""


@dataclass(frozen=True)
class Artifact:
    plan: Plan
    code: Mapping[str, bytes]
    weights: Weights
    target: str
    threads: int
    loader: str
    """ "module:function", which takes the artifact and a device and returns an `Executable`."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """Digests of the external files that the model names, by their locations."""
    warnings: Sequence[str] = ()
    """What the compile had to say. A cache hit says it again."""
    seed: int | None = None
    """For an export with a C interface: the seed of its runs, if it was given one."""
    kernels: Mapping[str, ReusableKernel] = field(default_factory=dict)
    """For an artifact on its way into the cache: its kernels, by their keys."""

    def warn(self) -> None:
        for warning in self.warnings:
            logging.getLogger("tilewright").warning("%s", warning)

    def load(self, device: str | None) -> Executable:
        module, _, function = self.loader.partition(":")
        load: Callable[[Artifact, str | None], Executable] = getattr(importlib.import_module(module), function)
        return with_defaults(load(self, device), Executable)

    def open(self, device: str | None) -> Model:
        return Model(self.plan.signature, self.load(device), self.target, self.threads)
