"""One run of the tuner, from top to bottom: survey the model, spend the budget on trials, and judge the winners."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilewright.compiler import log
from tilewright.compiler.log import Record
from tilewright.compiler.records import standing
from tilewright.dispatch.knobs import Candidate
from tilewright.errors import Error
from tilewright.graph.divide import Divided
from tilewright.graph.graph import Graph
from tilewright.tools.sandbox import Job
from tilewright.tools.tuning.journal import Journal
from tilewright.tools.tuning.results import TunedKernel, Tuning, TuningProgress
from tilewright.tools.tuning.search import GridSearch, GuidedSearch, Search
from tilewright.tools.tuning.session import KernelState, Session
from tilewright.tools.tuning.shipping import pack
from tilewright.tools.tuning.survey import Feeds, Subject, Survey, Task, survey
from tilewright.tools.tuning.verdicts import Decision, Judge
from tilewright.tools.tuning.workers import Settings, Workers

if TYPE_CHECKING:
    from tilewright.tools.tuning.ranking import Ranking

_SURVEY_LIMIT_S = 3600
_USUAL_TRIAL_S = 0.25
_log = logging.getLogger("tilewright")


@dataclass(frozen=True)
class TuningPlan:
    start: float
    """When the run began, by the monotonic clock."""
    budget: float
    trials: float
    trial_limit: float | None
    search: str
    seed: int


@dataclass
class TuningRun:
    plan: TuningPlan
    workers: Workers
    journal: Journal
    history: Sequence[Record]
    """The records of this log, and of the logs of the warm start."""
    ranking: Ranking | None
    report: Callable[[TuningProgress], None]

    def tune(
        self, graph: Graph | Divided, runs: Sequence[tuple[Feeds, Mapping[str, int]]], settings: Settings
    ) -> Tuning:
        plan = self.plan
        workers = self.workers
        end = plan.start + plan.budget
        self.report(TuningProgress("compiling and profiling the model", 0, 1))
        subject = pack(Subject(graph, [feeds for feeds, _ in runs], settings), graph.nodes, counts=True)
        answer = workers.run(Job(survey, subject, (), _SURVEY_LIMIT_S))
        if answer.failure:
            raise Error(answer.value if answer.failure == "refused" else f"the model fails untuned: {answer.value}")
        found: Survey = answer.value
        for warning in found.warnings:
            _log.warning("%s", warning)
        workers.renew()

        own = [record for record in self.journal.records if record.device == workers.device]
        entries = [self._entry(task, own) for task in found.tasks]
        judge = Judge(workers, subject, found, plan.budget)
        first_limit = 10 + 5 * (found.compile_seconds + 20 * found.run_seconds)
        observe = self.ranking.learn if self.ranking else lambda _: None
        session = Session(entries, workers, self.journal, first_limit, plan.trial_limit, observe)
        session.spend(_end_of_trials(end, judge.seconds), plan.trials, self.report)

        held = standing(own)
        finalists = {e.task.key: _finalists(e, held.get(e.task.key, []), own, judge.heats) for e in entries}
        decision = judge.decide(finalists, end, lambda activity: self.report(session.progress(activity)))
        judged = {task: [*finalists[task.key], *held.get(task.key, [])] for task in found.tasks}
        self.journal.add([verdict for task in judged for verdict in self._verdicts(task, judged[task], decision)])
        before, after = map(sum, zip(*decision.comparison.whole, strict=True))
        kernels = [_summary(entry, decision) for entry in entries]
        sizes = [sizes for _, sizes in runs]
        seconds = time.monotonic() - plan.start
        return Tuning(str(workers.device), sizes, before, after, kernels, dict(session.outcomes), seconds)

    def _entry(self, task: Task, own: Sequence[Record]) -> KernelState:
        """Set up the search for one kernel, and tell it of the trials that the log already has."""
        seed = self.plan.seed, task.key
        if self.ranking is None:
            search = (GridSearch if self.plan.search == "grid" else Search)(task.space, seed)
        else:
            won = [r for r in self.history if r.kernel == task.key and r.outcome == "kept"]
            hints = [record.candidate for record in sorted(won, key=lambda record: record.ratio or 1)][:4]
            search = GuidedSearch(task.space, seed, functools.partial(self.ranking.scores, task.shapes[0]), hints)
        entry = KernelState(task, search)
        for record in own:
            # A default that failed is tried again, since that ends its kernel's tuning.
            counts = log.TIMED if record.candidate == task.space.default else (*log.TIMED, *log.FAILED)
            if (record.kernel, record.shapes) == (task.key, task.shapes) and record.outcome in counts:
                entry.learn(record)
                entry.spent += _USUAL_TRIAL_S
        return entry

    def _verdicts(self, task: Task, finalists: Sequence[Candidate], decision: Decision) -> list[Record]:
        """The records that end a kernel's tuning.

        With no finalist, its default gets one, to show that it was finished.
        """
        verdicts = []
        for candidate in dict.fromkeys(finalists) or [task.space.default]:
            outcome = "kept" if decision.kept.get(task.key) == candidate else "dropped"
            ratio = decision.ratios.get((task.key, candidate))
            verdicts.append(Record(self.workers.device, task.key, task.shapes, candidate, outcome, ratio, time.time()))
        return verdicts


def _end_of_trials(end: float, judging_seconds: float) -> float:
    """Leave time for the verdicts, but give the trials at least a third of the time that remains."""
    now = time.monotonic()
    return max(end - judging_seconds, now + (end - now) / 3)


def _finalists(entry: KernelState, held: Sequence[Candidate], own: Sequence[Record], most: int) -> list[Candidate]:
    """The candidates to time inside the model. The log's present winner is first, since it must win again.

    The winners of this run follow, with those that were dropped before at the end.
    """
    dropped = {r.candidate for r in own if r.kernel == entry.task.key and r.outcome == "dropped"}
    winners = sorted((record.candidate for record in entry.winners), key=dropped.__contains__)
    holder = [candidate for candidate in held if candidate in entry.task.space][:1]
    return list(dict.fromkeys([*holder, *winners]))[: max(most, len(holder) + 1)]


def _summary(entry: KernelState, decision: Decision) -> TunedKernel:
    task = entry.task
    pairs = decision.comparison.kernels.get(entry.task.key)
    chosen = decision.kept.get(task.key, task.space.default)
    before, after = map(sum, zip(*pairs, strict=True)) if pairs else (None, None)
    is_tuned = task.key in decision.kept
    return TunedKernel(
        task.nodes, task.count, len(entry.search.trials), chosen.name, chosen.config, is_tuned, before, after
    )
