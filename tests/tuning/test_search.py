"""The searches and the verdicts, on made-up times."""

import functools
import math
import statistics
import time

import pytest

import tilewright as tw
from tilewright.compiler.log import DeviceKey, Record
from tilewright.dispatch.knobs import Candidate
from tilewright.tools.sandbox import Answer
from tilewright.tools.tuning.finals import Comparison, Pair
from tilewright.tools.tuning.ranking import Ranking
from tilewright.tools.tuning.search import GridSearch, GuidedSearch, Search
from tilewright.tools.tuning.space import Space
from tilewright.tools.tuning.survey import Survey
from tilewright.tools.tuning.verdicts import Judge

DEVICE, SHAPES = DeviceKey("made up", "cpu", False, 1, "float32", True), ((64, 64), (64, 64))
KNOBS = {
    "rows": tw.Choice(*range(1, 9), default=1),
    "columns": tw.Choice(1, 2, 4, 8, 16, default=1),
    "block": tw.Choice(1, 2, 4, 8, 16, 32, default=1),
    "order": tw.Choice("a", "b", "c", "d", default="a"),
}
SPACE = Space.of({"tiled": KNOBS})
SMALL = Space.of({"one": {"a": tw.Choice(1, 2, 3, default=2), "b": tw.Choice(None, (1, 2), default=None)}, "two": {}})


def cost(candidate):
    """1 for 6 rows by 4 columns, in blocks of 8 and order c; 1.05 or more for any other."""
    c = candidate.config
    misses = abs(math.log2(c["rows"] * c["columns"] / 24)) + abs(math.log2(c["columns"] / 4)) / 2
    return 1 + 0.3 * misses + 0.1 * abs(math.log2(c["block"] / 8)) + 0.15 * (c["order"] != "c")


def trial(candidate, ratio, kernel="k", outcome="timed"):
    return Record(DEVICE, kernel, (SHAPES,), candidate, outcome, ratio, 0)


def guided(space, seed, history=()):
    return GuidedSearch(space, seed, functools.partial(Ranking(history).scores, SHAPES))


def trials_to_the_best(search):
    for count in range(1, SPACE.size() + 1):
        search.learn(trial(candidate := search.propose(), cost(candidate)))
        if cost(candidate) < 1.01:
            return count
    raise AssertionError("it was never proposed")


@pytest.mark.parametrize("kind", [Search, GridSearch, guided])
def test_a_search_starts_from_the_defaults_and_tries_each_candidate_once(kind):
    search, tried = kind(SMALL, 0), []
    while candidate := search.propose():
        tried.append(candidate)
        search.learn(trial(candidate, 1 + len(tried) % 3))
    assert tried[:2] == [Candidate.of("one", {"a": 2, "b": None}), Candidate("two")]
    assert len(tried) == len(set(tried)) == SMALL.size() == 7


@pytest.mark.parametrize("kind", [Search, GridSearch, guided])
def test_a_template_that_keeps_failing_is_given_up(kind):
    search, names = kind(Space.of({"good": {"a": tw.Choice(1, 2, default=1)}, "bad": KNOBS}), 0), []
    while candidate := search.propose():
        names.append(candidate.name)
        search.learn(trial(candidate, 1) if candidate.name == "good" else trial(candidate, None, outcome="crashed"))
    assert sorted(names) == ["bad", "bad", "good", "good"]


def test_the_model_finds_the_best_sooner_than_chance_and_sooner_still_with_a_warm_start():
    other = Search(SPACE, "another kernel")
    history = [trial(candidate := other.propose(), 2 * cost(candidate), "another") for _ in range(200)]
    searches = [Search, guided, functools.partial(guided, history=history)]
    chance, cold, warm = (
        statistics.mean(trials_to_the_best(kind(SPACE, seed)) for seed in range(5)) for kind in searches
    )
    assert warm < cold < min(100, chance / 3)


class Scripted:
    """Workers for which each candidate's name is its time inside the model, where each default takes 1."""

    def __init__(self, whole):
        self.whole, self.lineups = whole, []

    def renew(self):
        pass

    def run(self, job):
        self.lineups.append(lineup := job.arguments[0])
        if Candidate("crashes") in lineup.values():
            return Answer("a signal", "crashed")
        sides = {key: [*map(float, lineup.get(key, Candidate("1 1")).name.split())] for key in "abc"}
        kernels = {key: [Pair(1, after) for after in own] for key, own in sides.items()}
        return Answer(
            Comparison([Pair(3, sum(own[n] for own in sides.values()) + self.whole) for n in (0, 1)], kernels)
        )


@pytest.mark.parametrize(
    ("finalists", "elsewhere", "kept"),
    [
        ({"a": ["0.9 0.9", "0.8 0.8"], "b": ["1.1 1.1"], "c": []}, 0, {"a": "0.8 0.8"}),
        ({"a": ["0.5 1.1"], "b": ["0.9 1"]}, 0, {"b": "0.9 1"}),
        ({"a": ["0.9 0.9"]}, 0.2, {}),
        ({"a": ["crashes", "0.9 0.9"]}, 0, {"a": "0.9 0.9"}),
        ({"a": []}, 0, {}),
    ],
)
def test_only_what_helps_the_whole_model_at_every_size_is_kept(finalists, elsewhere, kept):
    workers = Scripted(elsewhere)
    judge = Judge(workers, None, Survey([], 1, 0.01, []), 300)
    decision = judge.decide({key: [*map(Candidate, own)] for key, own in finalists.items()}, time.monotonic(), print)
    assert {key: candidate.name for key, candidate in decision.kept.items()} == kept
    assert all((pair.ratio < 1) <= bool(kept) and pair.ratio <= 1 for pair in decision.comparison.whole)
    assert not kept or workers.lineups[-1] == decision.kept
