"""The last jobs: the whole model with some candidates in it, timed alternately with the whole model without."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tilewright.compiler.pipeline import compile_with_report
from tilewright.compiler.records import Choices
from tilewright.compiler.report import Report
from tilewright.compiler.steering import Steering
from tilewright.dispatch import plugins
from tilewright.dispatch.knobs import Candidate
from tilewright.runtime.model import KernelTime, Model
from tilewright.runtime.options import Options
from tilewright.tools.inspection.accuracy import distance, quantises, usual_tolerance
from tilewright.tools.inspection.timing import iterations, seconds_for
from tilewright.tools.sandbox import Wrong
from tilewright.tools.tuning.survey import Feeds, Subject, seconds_by_kernel

LEAST_PAIRS = 5
RUNS_PER_PAIR = 6
_ROUNDING = 10
"""Two right builds may differ by this many times what one kernel is allowed, as errors add up."""


class Pair(NamedTuple):
    """The seconds without and with some candidates, at one set of sizes."""

    before: float
    after: float

    @staticmethod
    def of(before: ArrayLike, after: ArrayLike) -> Pair:
        """Summarise runs that alternated. The median of their ratios cancels any drift in the machine's speed."""
        usual = float(np.median(np.asarray(before)))
        return Pair(usual, usual * float(np.median(np.divide(after, np.maximum(before, 1e-12)))))

    @property
    def ratio(self) -> float:
        return self.after / self.before if self.before and self.after else 1.0


class Comparison(NamedTuple):
    whole: list[Pair]
    kernels: dict[str, list[Pair]]
    """The times of each distinct kernel. It is empty if the target cannot time single kernels."""


def compare(subject: Subject, lineup: Mapping[str, Candidate], seconds: float) -> Comparison:
    """Build the model with the candidates in `lineup`, check its outputs, and time it against the default build."""
    options = Options.checked(**subject.settings)

    def build(choices: Choices | None) -> tuple[Report, Model]:
        report = compile_with_report(subject.graph, *plugins.installed().resolve(options), Steering(choices=choices))
        return report, report.artifact.open(options.device)

    default = subject.default = subject.default or build(None)
    tuned = build(Choices(lineup)) if lineup else default
    allowed = _ROUNDING * usual_tolerance(default[1], options.precision)
    result = Comparison([], {})
    for feeds in subject.feeds:
        default[1].reseed(0)
        want = default[1].run(feeds)
        tuned[1].reseed(0)
        got = tuned[1].run(feeds)
        floats = [] if quantises(subject.graph.nodes) else [name for name in want if want[name].dtype.kind not in "iub"]
        for name in floats:
            if (error := distance(got[name], want[name])) > allowed:
                raise Wrong(f"output '{name}' differs from the default build's by {error:.1e}")
        whole, profiles = _race(default[1], tuned[1], feeds, seconds / len(subject.feeds))
        result.whole.append(whole)
        if default[1].has_clock:
            before, after = map(seconds_by_kernel, (default[0], tuned[0]), profiles)
            for key in before:
                result.kernels.setdefault(key, []).append(Pair.of(before[key], after[key]))
    return result


def _race(default: Model, tuned: Model, feeds: Feeds, seconds: float) -> tuple[Pair, list[list[list[KernelTime]]]]:
    """Time two builds alternately. Return their times, and the profiles of each."""
    times: list[list[float]] = [[], []]
    profiles: list[list[list[KernelTime]]] = [[], []]
    for iteration in iterations(seconds, LEAST_PAIRS):
        for side, model in ((1, tuned), (0, default)) if iteration % 2 else ((0, default), (1, tuned)):
            model.run(feeds)  # This untimed run refills the caches, which the other model has just used.
            times[side].append(seconds_for(model.run, feeds))
            if model.has_clock and len(profiles[side]) < 500:
                profiles[side].append(model.profile(feeds))
    return Pair.of(*times), profiles
