"""How a caller has a say in a compile: by a tuning log, a forced template, or keeping their results."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from tilewright.compiler.choosing import Forced
from tilewright.compiler.records import Choices
from tilewright.compiler.scheduling import Scheduler
from tilewright.compiler.steps import Argument, KernelSource
from tilewright.errors import LimitError
from tilewright.graph.fuse import Group
from tilewright.lower import lowering_for
from tilewright.runtime.options import Options
from tilewright.target import Target


@dataclass(frozen=True, kw_only=True)
class Steering:
    """The pipeline calls this back for each kernel, and when a kernel passes a limit of the device."""

    forced: Forced | None = None
    choices: Choices | None = None
    cache_options: Options | None = None
    """The options of a compile that goes through the cache, and so may take kernels from other entries."""
    keeps_results: bool = False
    """Whether the model also gives back what each kernel read and wrote, as `compiler/keeping.py` describes."""

    def kernel_for(self, scheduler: Scheduler, group: Group) -> tuple[KernelSource, list[Argument]]:
        """Build a group's kernel. A forced template comes before a tuning record, and that before the default."""
        build = functools.partial(scheduler.kernel_for, group, group.template)
        if self.choices is None or scheduler.is_forced(group.template):
            return build(None)
        return self.choices.build(group, build)

    def target_after(self, problem: LimitError, target: Target) -> Target | None:
        """Return the target to compile for again: a narrower one, or the same with a record withdrawn; else None."""
        knobs_are_forced = self.forced is not None and self.forced.config
        if not knobs_are_forced and (narrower := lowering_for(target).target_within(problem)):
            return narrower
        return target if self.choices is not None and self.choices.withdraw(problem) else None
