"""What `tw.tune` tells its caller."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.dispatch.knobs import Config


@dataclass(frozen=True)
class TuningProgress:
    activity: str
    """The nodes of the kernel on trial, or another stage of the work."""
    trials: int
    speedup: float
    """The speedup that the trials so far promise for the whole model."""


@dataclass(frozen=True)
class TunedKernel:
    nodes: Sequence[str]
    """The nodes of the kernel's first use in the model."""
    uses: int
    trials: int
    """The number of trials, those of earlier runs included."""
    template: str
    config: Config
    is_tuned: bool
    """Whether a record was kept. If not, the template and the config are the defaults."""
    before_s: float | None
    """Seconds inside the model, for all its uses; None if the target has no clock for single kernels."""
    after_s: float | None


@dataclass(frozen=True)
class Tuning:
    """The result of `tw.tune`. Its times are totals over the sets of sizes."""

    device: str
    """All that the records hold for: the target, its hardware and the options."""
    sizes: Sequence[Mapping[str, int]]
    before_s: float
    after_s: float
    kernels: Sequence[TunedKernel]
    outcomes: Mapping[str, int]
    """How many of this run's trials ended in each way."""
    elapsed_s: float

    @property
    def speedup(self) -> float:
        return self.before_s / self.after_s

    @property
    def trials(self) -> int:
        return sum(self.outcomes.values())
