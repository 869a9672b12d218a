"""Learns from trials which candidates are fast. It knows no template: a knob is only a name and a value."""

from __future__ import annotations

import functools
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import lightgbm
import numpy as np

from tilewright.compiler.log import VERDICTS, KernelShapes, Record
from tilewright.dispatch.knobs import Candidate
from tilewright.ir.tensor import Array

_LEAST_TRIALS = 8
_MOST_BORROWED = 600
_GRADES = 16
_PARAMETERS = {
    "objective": "lambdarank",
    "label_gain": [*range(_GRADES)],
    "lambdarank_truncation_level": 60,
    "learning_rate": 0.15,
    "num_leaves": 12,
    "min_data_in_leaf": 2,
    "min_data_in_bin": 1,
    "min_sum_hessian_in_leaf": 1e-3,
    "feature_fraction": 0.5,
    "num_threads": 1,  # Others would go on spinning through the next trial.
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}
_TREES = 40

_Features = dict[Hashable, float]


class Ranking:
    """The ranking model, and all the trials that it may learn from."""

    def __init__(self, records: Iterable[Record]) -> None:
        """Start with earlier trials, which may be of any kernel on any device."""
        self._groups: dict[Hashable, list[Record]] = defaultdict(list)
        for record in records:
            self.learn(record)

    def learn(self, record: Record) -> None:
        if record.outcome not in VERDICTS and record.shapes and record.shapes[0]:
            self._groups[record.device, record.kernel, record.shapes].append(record)

    def scores(
        self, shapes: KernelShapes, own: Sequence[Record], candidates: Sequence[Candidate]
    ) -> Sequence[float] | None:
        """Score each candidate, with the fastest highest; or give None if there are too few trials.

        The model is trained afresh, on the kernel's own trials and on those of the most similar kernels that use the
        same templates.
        """
        names = {candidate.name for candidate in candidates}
        groups = [own]
        room = _MOST_BORROWED
        others = (group for group in self._groups.values() if not own or group[0][:3] != own[0][:3])
        for group in sorted(others, key=lambda group: math.dist(_size(group[0].shapes[0]), _size(shapes))):
            if len(usable := [trial for trial in group if trial.candidate.name in names][:room]) > 1:
                groups.append(usable)
                room -= len(usable)
        groups = [group[-2000:] for group in groups if len(group) > 1]
        if sum(map(len, groups)) < _LEAST_TRIALS or not candidates:
            return None
        rows = [_features(trial.candidate, trial.shapes[0]) for group in groups for trial in group]
        columns = {name: n for n, name in enumerate(dict.fromkeys(itertools.chain.from_iterable(rows)))}
        borrowed = _borrowed_weight(_MOST_BORROWED - room)
        weights = [1 if len(own) > 1 and n == 0 else borrowed for n, group in enumerate(groups) for _ in group]
        grades = [grade for group in groups for grade in _grades(group)]
        data = lightgbm.Dataset(_table(rows, columns), grades, weight=weights, group=[*map(len, groups)])
        try:
            model = lightgbm.train(_PARAMETERS, data, _TREES)
        except lightgbm.basic.LightGBMError:  # Rounding can leave it with an empty leaf. More trials cure that.
            return None
        table = _table([_features(candidate, shapes) for candidate in candidates], columns)
        return list(model.predict(table, num_threads=1))


def _borrowed_weight(count: int) -> float:
    """The weight of a trial of another kernel. Together they weigh at most as much as 120 of a kernel's own."""
    return min(1, 120 / max(count, 1))


def _grades(group: Sequence[Record]) -> list[int]:
    """The relevance label of each trial.

    The fastest gets the top grade, steps are finest near it, and a failure gets 0.
    """
    best = min((trial.ratio for trial in group if trial.ratio), default=1)
    return [round((_GRADES - 1) * (best / trial.ratio) ** 3) if trial.ratio else 0 for trial in group]


def _table(rows: Sequence[_Features], columns: dict[Hashable, int]) -> Array:
    table = np.full((len(rows), len(columns)), -1, np.float32)
    for line, row in zip(table, rows, strict=True):
        known = [name for name in row if name in columns]
        line[[columns[name] for name in known]] = [row[name] for name in known]
    return table


@functools.lru_cache(1024)
def _size(shapes: KernelShapes) -> tuple[float, ...]:
    """Logarithms of the rows and columns of a kernel's result, and of the sizes of its first two inputs."""
    *inputs, result = shapes
    counts = [math.prod(result[:-1]), math.prod(result[-1:]), *(math.prod(x) for x in [*inputs, (), ()][:2])]
    return tuple(math.log2(max(count, 0) + 1) for count in counts)


@functools.lru_cache(2048)
def _features(candidate: Candidate, shapes: KernelShapes) -> _Features:
    """Describe a candidate by its knobs, their pairwise products, and the share of the result that each wastes."""
    found: _Features = {"template " + candidate.name: 1, **dict(enumerate(_size(shapes)))}
    numbers = {}
    for knob, text in candidate.values:
        value = json.loads(text)
        for place, part in enumerate(value if isinstance(value, list) else [value]):
            if type(part) is int and 0 <= part < 1 << 30:
                found[knob, place] = numbers[knob, place] = part
            else:
                found[knob, place, str(part)] = 1
    sides = [math.prod(shapes[-1][:-1]), *shapes[-1][-2:]]
    for name, number in numbers.items():
        for n, side in enumerate(sides):
            found[name, "waste", n] = -side % max(number, 1) / max(side, 1)
    for (a, first), (b, second) in itertools.combinations(numbers.items(), 2):
        found[a, b] = first * second
    return found
