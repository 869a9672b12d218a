"""Spends a budget on trials, each kernel getting time in proportion to its share of the model's."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tilewright.compiler.log import Record
from tilewright.dispatch.knobs import Candidate
from tilewright.tools.sandbox import Answer, Job
from tilewright.tools.tuning.journal import Journal
from tilewright.tools.tuning.results import TuningProgress
from tilewright.tools.tuning.search import Search
from tilewright.tools.tuning.survey import Task
from tilewright.tools.tuning.trial import run_trial
from tilewright.tools.tuning.workers import Workers

WORTHWHILE = 0.99
"""A ratio must be under this to count as a gain."""
_NEAR = 1.02
"""A trial this close to the best so far is confirmed too, since the whole model may rank them otherwise."""
_TRIALS_IN_A_ROW = 8
"""How many trials of one kernel run in a row. Setting a kernel up takes a worker about as long as one trial."""
_LEAST_LIMIT_S = 5
_PATIENCE = 10
_log = logging.getLogger("tilewright")


@dataclass(eq=False)
class KernelState:
    """How far the tuning of one kernel has come."""

    task: Task
    search: Search
    spent: float = 0.0
    slowest: float | None = None
    """The seconds of the slowest trial that has succeeded in this run."""
    is_over: bool = False
    winners: list[Record] = field(default_factory=list)
    """The confirmed gains, best first."""

    def learn(self, trial: Record) -> None:
        self.search.learn(trial)
        self.winners = [record for record in self.winners if record.candidate != trial.candidate]
        if trial.outcome == "confirmed" and (trial.ratio or 1) < WORTHWHILE and trial.candidate in self.task.space:
            self.winners = sorted([*self.winners, trial], key=lambda record: record.ratio or 1)

    @property
    def best(self) -> float:
        """The time of the best confirmed candidate, divided by that of the default."""
        return (self.winners[0].ratio or 1) if self.winners else 1


def _priority(entry: KernelState) -> float:
    """Weigh the share of the model's time that a kernel still takes against the tuning time that it has had."""
    return entry.task.share * entry.best / (entry.spent + 1)


class Session:
    """Starts trials on the workers, and logs their answers."""

    def __init__(
        self,
        entries: Sequence[KernelState],
        workers: Workers,
        journal: Journal,
        first_limit: float,
        fixed_limit: float | None,
        observe: Callable[[Record], None],
    ) -> None:
        """Without a `fixed_limit`, a kernel's first trial gets `first_limit`, and the others a multiple of its time."""
        self._entries = entries
        self._workers = workers
        self._journal = journal
        self._observe = observe
        self._first_limit = first_limit
        self._fixed_limit = fixed_limit
        self._running: dict[int, tuple[KernelState, float]] = {}
        self._current = entries[0] if entries else None
        self._in_a_row = 0
        self._reported: set[tuple[str, str]] = set()
        self._hangs = Counter[str]()
        self.outcomes = Counter[str]()

    def spend(self, end: float, most: float, report: Callable[[TuningProgress], None]) -> None:
        """Run trials until the monotonic clock reaches `end`, `most` are done, or every candidate has been tried."""
        while (left := end - time.monotonic()) > 0:
            while self._workers.have_room() and self.outcomes.total() + len(self._running) < most and self._start(left):
                pass
            if not self._running and (self.outcomes.total() >= most or all(each.is_over for each in self._entries)):
                return
            report(self.progress(self._current.task.label if self._current else ""))
            for job, answer in self._workers.collect():
                self._finish(job, answer)

    def progress(self, activity: str) -> TuningProgress:
        saved = sum(entry.task.share * (1 - entry.best) for entry in self._entries)
        return TuningProgress(activity, self.outcomes.total(), 1 / (1 - saved))

    def _start(self, left: float) -> bool:
        """Start one trial, with `left` seconds of the budget remaining.

        Return False if there is nothing left to try.
        """
        while entries := [entry for entry in self._entries if not entry.is_over]:
            if self._current not in entries or self._in_a_row >= _TRIALS_IN_A_ROW:
                self._current = max(entries, key=_priority)
                self._in_a_row = 0
            entry = self._current
            assert entry is not None
            candidate = entry.search.propose()
            if candidate is None:
                entry.is_over = True
            elif self._hangs[candidate.name] < 2 or candidate.name == entry.task.space.default.name:
                limit = self._first_limit if entry.slowest is None else max(_PATIENCE * entry.slowest, _LEAST_LIMIT_S)
                limit = self._fixed_limit or limit
                bar = 0 if candidate == entry.task.space.default else min(entry.best * _NEAR, WORTHWHILE)
                # A trial may run a little past the end, but one that hangs may not.
                job = Job(run_trial, entry.task.specimen, (candidate, bar), min(limit, left + (entry.slowest or 1)))
                self._running[id(job)] = entry, limit
                self._in_a_row += 1
                self._workers.start(job)
                return True
            else:
                entry.search.give_up(candidate.name)
        return False

    def _finish(self, job: Job, answer: Answer) -> None:
        entry, limit = self._running.pop(id(job))
        candidate = job.arguments[0]
        entry.spent += answer.seconds
        if answer.failure == "timeout" and job.limit < limit:  # The budget ran out, which is not the candidate's fault.
            return
        is_default = candidate == entry.task.space.default
        if answer.failure:
            outcome = answer.failure
            ratio = None
            note = " ".join(answer.value.split())[:300]
            self._complain(entry, candidate, outcome, note)
            entry.is_over |= is_default  # Nothing can be timed against it.
        else:
            outcome = "confirmed" if answer.value.is_confirmed else "timed"
            note = ""
            ratio = 1.0 if is_default else answer.value.ratio
            entry.slowest = max(entry.slowest or 0, answer.seconds)
        self._hangs[candidate.name] += {"timeout": 1, "timed": -1, "confirmed": -1}.get(outcome, 0)
        task = entry.task
        trial = Record(self._workers.device, task.key, task.shapes, candidate, outcome, ratio, time.time(), note)
        self._journal.add([trial])
        self.outcomes[outcome] += 1
        entry.learn(trial)
        self._observe(trial)

    def _complain(self, entry: KernelState, candidate: Candidate, outcome: str, note: str) -> None:
        """Warn of a failure, once for each template and kind.

        A refusal is no fault, since not every config fits a device.
        """
        if outcome != "refused" and (candidate.name, outcome) not in self._reported:
            self._reported.add((candidate.name, outcome))
            is_default = candidate == entry.task.space.defaults[candidate.name]
            config = "its default config" if is_default else candidate.config
            _log.warning("'%s' fails on %s with %s: %s", candidate.name, entry.task.label, config, note)
