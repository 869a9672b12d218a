"""A compiled model as data."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.errors import Error
from tilewright.runtime.model import Executable, Model
from tilewright.runtime.plan import Plan
from tilewright.runtime.weights import Weights


class Stale(Error):
    """Raised by a loader that finds another device or driver than the code was built for. The cache then misses."""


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
    uploaded: dict[Hashable, object] | None = None
    """For a part of a Plan: the weights that it and the other parts have put on a device."""

    def warn(self) -> None:
        for warning in self.warnings:
            logging.getLogger("tilewright").warning("%s", warning)

    def load(self, device: str | None) -> Executable:
        module, _, function = self.loader.partition(":")
        load: Callable[[Artifact, str | None], Executable] = getattr(importlib.import_module(module), function)
        if self.plan.main is None:
            return load(self, device)
        from tilewright.runtime.flow import FlowExecutable

        return FlowExecutable(self.plan, [load(part, device) for part in self.parts()])

    def open(self, device: str | None) -> Model:
        return Model(self.plan.signature, self.load(device), self.target, self.threads)

    def parts(self) -> list[Artifact]:
        """The names of a part's code start with its number and a dot."""
        code: list[dict[str, bytes]] = [{} for _ in self.plan.parts]
        uploaded: dict[Hashable, object] = {}
        for key, contents in self.code.items():
            number, _, name = key.partition(".")
            code[int(number)][name] = contents
        return [replace(self, plan=plan, code=code[n], uploaded=uploaded) for n, plan in enumerate(self.plan.parts)]
