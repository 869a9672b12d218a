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

_MOST_HEATS, _FINALS = 3, 2
_ENOUGH_PAIRS = 500
_NO_WORSE = 1.02
"""The most ratio at any one set of sizes."""
_log = logging.getLogger("tilewright")

_Lineup = dict[str, Candidate]


@dataclass
class Decision:
    kept: _Lineup
    ratios: dict[tuple[str, Candidate], float]
    """The last that was measured for each that ran in the model."""
    comparison: Comparison
    """Of the last race. Any that lost in it are left out of `kept`, which can only make the model faster than that."""


class Judge:
    def __init__(self, workers: Workers, subject: Parcel, survey: Survey, budget: float) -> None:
        self._workers, self._subject, self._compile_seconds = workers, subject, survey.compile_seconds
        self._least = LEAST_PAIRS * RUNS_PER_PAIR * survey.run_seconds
        self._planned = max(
            self._least, min(budget / 75, 20, max(_ENOUGH_PAIRS * RUNS_PER_PAIR * survey.run_seconds, 0.3))
        )
        each = self._compile_seconds + self._planned
        self.heats = _MOST_HEATS if (_MOST_HEATS + _FINALS) * each < budget / 5 else 1
        self.seconds = (self.heats + _FINALS) * each + self._compile_seconds + 1
        """About how long it will take."""

    def decide(
        self, finalists: Mapping[str, Sequence[Candidate]], end: float, report: Callable[[str], None]
    ) -> Decision:
        self._workers.renew()
        heats, ratios = max(map(len, finalists.values()), default=0), dict[tuple[str, Candidate], float]()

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
    worst = max(pair.ratio for pair in pairs)
    return worst if worst > _NO_WORSE else statistics.geometric_mean(pair.ratio for pair in pairs)


def _with_only(kept: _Lineup, comparison: Comparison) -> Comparison:
    """What has not changed has one time, whatever the noise made of it."""

    def shown(pairs: list[Pair], has_changed: bool) -> list[Pair]:
        return pairs if has_changed else [Pair(pair.before, pair.before) for pair in pairs]

    kernels = {key: shown(pairs, key in kept) for key, pairs in comparison.kernels.items()}
    return Comparison(shown(comparison.whole, bool(kept)), kernels)
