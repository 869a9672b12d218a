"""Chooses the next candidate to try for one kernel."""

from __future__ import annotations

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from tilewright.compiler.log import Record
from tilewright.dispatch.knobs import Candidate
from tilewright.tools.tuning.space import Space

_Ranker = Callable[[Sequence[Record], Sequence[Candidate]], Sequence[float] | None]
"""Given a kernel's trials, a score for each of these candidates, highest for the fastest; None if it cannot say."""

_STRIKES = {"refused": 1, "crashed": 4, "wrong": 4, "timeout": 8}
_MAX_STRIKES = 8
"""A template is given up when its strikes reach this. Each trial of it that succeeds takes as many away."""


class Search:
    """Random search, and the base of the others.

    Each starts with every template's default, and never repeats itself.
    """

    def __init__(self, space: Space, seed: object) -> None:
        self.space = space
        self.trials = list[Record]()
        self._rng = random.Random(str(seed))
        self._taken = set[Candidate]()
        self._strikes = Counter[str]()
        self._proposals = itertools.chain(space.defaults.values(), self._candidates())

    def propose(self) -> Candidate | None:
        """The next candidate to try, or None when there is nothing left."""
        found = next(filter(self._is_open, self._proposals), None)
        if found is not None:
            self._taken.add(found)
        return found

    def learn(self, trial: Record) -> None:
        self.trials.append(trial)
        self._taken.add(trial.candidate)
        if trial.candidate.name != self.space.default.name:
            self._strikes[trial.candidate.name] += _STRIKES.get(trial.outcome, -_MAX_STRIKES)

    def give_up(self, name: str) -> None:
        self._strikes[name] = _MAX_STRIKES

    def _is_open(self, candidate: Candidate) -> bool:
        """Whether a candidate has yet to be tried, and its template has not been given up."""
        return candidate not in self._taken and self._strikes[candidate.name] < _MAX_STRIKES

    def _names(self) -> list[str]:
        """The templates that still have candidates to try."""
        tried = Counter(candidate.name for candidate in self._taken if candidate in self.space)
        return [
            name
            for name in self.space.values
            if self._strikes[name] < _MAX_STRIKES and tried[name] < self.space.size(name)
        ]

    def _candidates(self) -> Iterator[Candidate]:
        while names := self._names():
            (name,) = self._rng.choices(names, [*map(self.space.size, names)])
            yield self.space.sample(name, self._rng)


class GridSearch(Search):
    """Tries every candidate in order."""

    def _candidates(self) -> Iterator[Candidate]:
        for name in self.space.values:
            yield from itertools.takewhile(lambda each: self._strikes[each.name] < _MAX_STRIKES, self.space.grid(name))


class GuidedSearch(Search):
    """Has a ranking model choose among the neighbours of the best so far, and among farther and random candidates."""

    def __init__(self, space: Space, seed: object, ranker: _Ranker, hints: Sequence[Candidate] = ()) -> None:
        """`hints` are candidates that have won for the same kernel on another device, or at other sizes."""
        super().__init__(space, seed)
        self._ranker = ranker
        self._hints = hints

    def _candidates(self) -> Iterator[Candidate]:
        yield from (hint for hint in self._hints if hint in self.space)
        while names := self._names():
            leaders = self._leaders()
            near = [other for leader in leaders[:2] for other in self.space.neighbours(leader)]
            far = [self._mutated(self._rng.choice(leaders), self._rng.randint(2, 3)) for _ in range(150)]
            anywhere = [self.space.sample(self._rng.choice(names), self._rng) for _ in range(150)]
            near, far, anywhere = ([*filter(self._is_open, dict.fromkeys(pool))] for pool in (near, far, anywhere))
            everything = [*dict.fromkeys([*near, *far, *anywhere])]
            self._rng.shuffle(everything)  # For ties.
            if (scores := self._ranker(self.trials, everything)) is None:
                yield from self._rng.sample(near, min(len(near), 3))
                yield from (far or anywhere)[:1]
                continue
            ranked = [each for _, each in sorted(zip(scores, everything, strict=True), key=lambda pair: -pair[0])]
            for pool in map(set, (everything, near, everything)):
                yield from itertools.islice((each for each in ranked if each in pool and self._is_open(each)), 1)
            # The model learns nothing of a knob's value that it never picks.
            seen = Counter((each.name, value) for each in self._taken for value in each.values)
            novel = [each for each in ranked if each in set(near[:60]) and self._is_open(each)] or anywhere[:1]
            yield from sorted(novel, key=lambda each: min([seen[each.name, v] for v in each.values], default=0))[:1]

    def _leaders(self) -> list[Candidate]:
        """The four fastest candidates so far."""
        timed = sorted((trial.ratio, trial.candidate) for trial in self.trials if trial.ratio)
        return [candidate for _, candidate in timed if candidate in self.space][:4] or [self.space.default]

    def _mutated(self, candidate: Candidate, steps: int) -> Candidate:
        """The candidate with random values for up to `steps` of its knobs."""
        values = dict(candidate.values)
        for knob in self._rng.sample([*values], min(steps, len(values))):
            values[knob] = self._rng.choice(self.space.values[candidate.name][knob])
        return Candidate(candidate.name, tuple(values.items()))
