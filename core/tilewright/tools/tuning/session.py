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
from tilewright.tools.tuning.results import Progress
from tilewright.tools.tuning.search import Search
from tilewright.tools.tuning.survey import Task
from tilewright.tools.tuning.trial import run_trial
from tilewright.tools.tuning.workers import Workers

WORTHWHILE = 0.99
"""A ratio must be under this to count as a gain."""
_NEAR = 1.02
"""A trial this close to the best so far is confirmed too, since the whole model may rank them otherwise."""
_TURN = 8
"""Trials of one kernel in a row. A worker takes about as long to set a kernel up as to do one."""
_LEAST_LIMIT_S, _PATIENCE = 5, 10
_log = logging.getLogger("tilewright")


@dataclass(eq=False)
class Entry:
    task: Task
    search: Search
    spent: float = 0.0
    slowest: float | None = None
    """Of this run's trials that succeeded."""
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
        return (self.winners[0].ratio or 1) if self.winners else 1


class Session:
    def __init__(
        self,
        entries: Sequence[Entry],
        workers: Workers,
        journal: Journal,
        first_limit: float,
        fixed_limit: float | None,
        observe: Callable[[Record], None],
    ) -> None:
        """Without a `fixed_limit`, a kernel's first trial gets `first_limit`, and the others a multiple of its time."""
        self._entries, self._workers, self._journal, self._observe = entries, workers, journal, observe
        self._first_limit, self._fixed_limit = first_limit, fixed_limit
        self._running: dict[int, tuple[Entry, float]] = {}
        self._current, self._turn = entries[0] if entries else None, 0
        self._reported: set[tuple[str, str]] = set()
        self._hangs = Counter[str]()
        self.outcomes = Counter[str]()

    def spend(self, end: float, most: float, report: Callable[[Progress], None]) -> None:
        """Until the monotonic clock reaches `end`, `most` trials are done, or every candidate has been tried."""
        while (left := end - time.monotonic()) > 0:
            while self._workers.have_room() and self.outcomes.total() + len(self._running) < most and self._start(left):
                pass
            if not self._running and (self.outcomes.total() >= most or all(each.is_over for each in self._entries)):
                return
            report(self.progress(self._current.task.label if self._current else ""))
            for job, answer in self._workers.collect():
                self._finish(job, answer)

    def progress(self, activity: str) -> Progress:
        saved = sum(entry.task.share * (1 - entry.best) for entry in self._entries)
        return Progress(activity, self.outcomes.total(), 1 / (1 - saved))

    def _start(self, left: float) -> bool:
        while entries := [entry for entry in self._entries if not entry.is_over]:
            if self._current not in entries or self._turn >= _TURN:
                self._current, self._turn = max(entries, key=lambda e: e.task.share * e.best / (e.spent + 1)), 0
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
                self._running[id(job)], self._turn = (entry, limit), self._turn + 1
                self._workers.start(job)
                return True
            else:
                entry.search.give_up(candidate.name)
        return False

    def _finish(self, job: Job, answer: Answer) -> None:
        (entry, limit), candidate = self._running.pop(id(job)), job.arguments[0]
        entry.spent += answer.seconds
        if answer.failure == "timeout" and job.limit < limit:  # The budget ran out, which is not the candidate's fault.
            return
        is_default = candidate == entry.task.space.default
        if answer.failure:
            outcome, ratio, note = answer.failure, None, " ".join(answer.value.split())[:300]
            self._complain(entry, candidate, outcome, note)
            entry.is_over |= is_default  # Nothing can be timed against it.
        else:
            outcome, note = "confirmed" if answer.value.is_confirmed else "timed", ""
            ratio, entry.slowest = 1.0 if is_default else answer.value.ratio, max(entry.slowest or 0, answer.seconds)
        self._hangs[candidate.name] += {"timeout": 1, "timed": -1, "confirmed": -1}.get(outcome, 0)
        task = entry.task
        trial = Record(self._workers.device, task.key, task.shapes, candidate, outcome, ratio, time.time(), note)
        self._journal.add([trial])
        self.outcomes[outcome] += 1
        entry.learn(trial)
        self._observe(trial)

    def _complain(self, entry: Entry, candidate: Candidate, outcome: str, note: str) -> None:
        """Once for each template and kind of fault. A refusal is no fault: not every config fits a device."""
        if outcome != "refused" and (candidate.name, outcome) not in self._reported:
            self._reported.add((candidate.name, outcome))
            is_default = candidate == entry.task.space.defaults[candidate.name]
            config = "its default config" if is_default else candidate.config
            _log.warning("'%s' fails on %s with %s: %s", candidate.name, entry.task.label, config, note)
