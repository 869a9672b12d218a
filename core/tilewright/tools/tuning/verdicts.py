"""Decides which of the trials' winners to keep, by how they do inside the whole model.

In each heat, every kernel tries one of its best few. The best of the heats must then win again in the final, and the
model as a whole must be faster with them.
"""

from __future__ import annotations

import logging
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.dispatch.knobs import Candidate
from tilewright.errors import Error
from tilewright.tools.sandbox import Job, Parcel
from tilewright.tools.tuning.finals import LEAST_PAIRS, RUNS_PER_PAIR, Comparison, Pair, compare
from tilewright.tools.tuning.session import WORTHWHILE
from tilewright.tools.tuning.survey import Survey
from tilewright.tools.tuning.workers import Workers

_MOST_HEATS = 3
_FINALS = 2
_ENOUGH_PAIRS = 500
_NO_WORSE = 1.02
"""A winner's time may be at most this many times the default's, at any one set of sizes."""
_log = logging.getLogger("tilewright")

_Lineup = dict[str, Candidate]


@dataclass
class Decision:
    kept: _Lineup
    ratios: dict[tuple[str, Candidate], float]
    """The ratio that was last measured for each candidate that ran in the model."""
    comparison: Comparison
    """The times of the last race. Its losers are left out of `kept`, which can only make the model faster."""


class Judge:
    """Runs the heats and the final. It plans their number and their length from the budget."""

    def __init__(self, workers: Workers, subject: Parcel, survey: Survey, budget: float) -> None:
        self._workers = workers
        self._subject = subject
        self._compile_seconds = survey.compile_seconds
        self._least = LEAST_PAIRS * RUNS_PER_PAIR * survey.run_seconds
        self._planned = max(
            self._least, min(budget / 75, 20, max(_ENOUGH_PAIRS * RUNS_PER_PAIR * survey.run_seconds, 0.3))
        )
        each = self._compile_seconds + self._planned
        self.heats = _MOST_HEATS if (_MOST_HEATS + _FINALS) * each < budget / 5 else 1
        self.seconds = (self.heats + _FINALS) * each + self._compile_seconds + 1
        """An estimate of how long `decide` will take."""

    def decide(
        self, finalists: Mapping[str, Sequence[Candidate]], end: float, report: Callable[[str], None]
    ) -> Decision:
        """Choose which finalists to keep, aiming to be done when the monotonic clock reaches `end`."""
        self._workers.renew()
        heats = max(map(len, finalists.values()), default=0)
        ratios = dict[tuple[str, Candidate], float]()

        def race(lineup: _Lineup, rounds_left: int, what: str) -> Comparison | None:
            report(what)
            share = (end - time.monotonic()) / rounds_left - self._compile_seconds
            seconds = max(min(share, 3 * self._planned), self._planned / 3)
            limit = 30 + 10 * (2 * self._compile_seconds + self._least) + seconds
            answer = self._workers.run(Job(compare, self._subject, (lineup, seconds), limit))
            if answer.failure and not lineup:
                raise Error(f"the model fails with its default kernels: {answer.value}")
            if answer.failure:
                _log.warning("some winners are dropped, since the model fails with them: %s", answer.value)
                return None
            for key, candidate in lineup.items():
                ratios[key, candidate] = _ratio(answer.value.kernels.get(key, answer.value.whole))
            return answer.value  # type: ignore[no-any-return]

        for heat in range(heats):
            lineup = {key: own[heat] for key, own in finalists.items() if heat < len(own)}
            race(lineup, heats - heat + _FINALS, "timing the winners inside the model")
        ranked = sorted(ratios.items(), key=lambda item: -item[1])
        kept = {key: candidate for (key, candidate), ratio in ranked if ratio < WORTHWHILE}
        for left in range(_FINALS, 0, -1):
            if not kept or (comparison := race(kept, left, "timing the whole model both ways")) is None:
                break
            bar = WORTHWHILE if left == _FINALS else 1
            helping = {key: candidate for key, candidate in kept.items() if ratios[key, candidate] < bar}
            if helping == kept or left == 1:
                helping = helping if _ratio(comparison.whole) < 1 else {}
                return Decision(helping, ratios, _with_only(helping, comparison))
            kept = helping
        comparison = race({}, 1, "timing the model")
        assert comparison is not None
        return Decision({}, ratios, _with_only({}, comparison))


def _ratio(pairs: Sequence[Pair]) -> float:
    """One ratio for all sets of sizes: their geometric mean, unless one of them has lost too much."""
    worst = max(pair.ratio for pair in pairs)
    return worst if worst > _NO_WORSE else statistics.geometric_mean(pair.ratio for pair in pairs)


def _with_only(kept: _Lineup, comparison: Comparison) -> Comparison:
    """The comparison, with equal times before and after for whatever has not changed, so that no noise shows."""

    def shown(pairs: list[Pair], has_changed: bool) -> list[Pair]:
        return pairs if has_changed else [Pair(pair.before, pair.before) for pair in pairs]

    kernels = {key: shown(pairs, key in kept) for key, pairs in comparison.kernels.items()}
    return Comparison(shown(comparison.whole, bool(kept)), kernels)
