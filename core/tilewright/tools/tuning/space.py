"""All the candidates for one kernel."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilewright.dispatch.knobs import Candidate, Knobs, as_text


@dataclass(frozen=True)
class Space:
    defaults: Mapping[str, Candidate]
    """The default of each template or rule, by its full name. The first is what a compile would choose."""
    values: Mapping[str, Mapping[str, tuple[str, ...]]]
    """For each template or rule, the values that each of its knobs may take, as text."""

    @staticmethod
    def of(owners: Mapping[str, Knobs]) -> Space:
        return Space(
            {name: Candidate.of(name, {k: knob.default for k, knob in own.items()}) for name, own in owners.items()},
            {name: {k: tuple(map(as_text, own[k].values)) for k in sorted(own)} for name, own in owners.items()},
        )

    @property
    def default(self) -> Candidate:
        return next(iter(self.defaults.values()))

    def size(self, name: str | None = None) -> int:
        """The number of candidates of one template or rule, or of them all."""
        return sum(math.prod(map(len, self.values[each].values())) for each in ([name] if name else self.values))

    def __contains__(self, candidate: Candidate) -> bool:
        knobs = self.values.get(candidate.name)
        if knobs is None or [*knobs] != [knob for knob, _ in candidate.values]:
            return False
        return all(value in knobs[knob] for knob, value in candidate.values)

    def grid(self, name: str) -> Iterator[Candidate]:
        for values in itertools.product(*self.values[name].values()):
            yield Candidate(name, tuple(zip(self.values[name], values, strict=True)))

    def sample(self, name: str, rng: random.Random) -> Candidate:
        return Candidate(name, tuple((knob, rng.choice(values)) for knob, values in self.values[name].items()))

    def neighbours(self, candidate: Candidate) -> list[Candidate]:
        """The candidates that differ from this one in a single knob."""
        name, values = candidate
        return [
            Candidate(name, (*values[:n], (knob, other), *values[n + 1 :]))
            for n, (knob, own) in enumerate(values)
            for other in self.values[name][knob]
            if other != own
        ]
