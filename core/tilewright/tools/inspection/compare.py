"""Races the peers that are installed on a user's model, and checks their outputs against ours."""

import contextlib
import importlib.metadata
import importlib.util
import math
import operator
import os
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tilewright.compiler.models import compile
from tilewright.errors import Error
from tilewright.tools.inspection.accuracy import distance
from tilewright.tools.inspection.peers import PEERS, InputShapes, Runner
from tilewright.tools.inspection.timing import iterations, seconds_for
from tilewright.tools.sandbox import NOTHING, Job, Sandbox

_OURS = "tilewright"
_OURS_IN_FLOAT = "tilewright in float32"
"""It joins a race at `precision="int8"`, to show what that gains and loses even where no peer is installed."""
_ROUNDS = 3
_MOST_MESSAGE = 400


class Course(NamedTuple):
    """What every engine runs."""

    path: str
    options: Mapping[str, Any]
    """The arguments of `tw.compile`. Every engine uses their `threads`."""
    fixed: InputShapes
    feeds: Mapping[str, Any]


class _Round(NamedTuple):
    median_ms: float
    outputs: list[Any]
    is_random: list[bool]
    """For each output, whether it changed from one run to the next."""


@dataclass(frozen=True)
class Entrant:
    """How one engine did in the race."""

    engine: str
    status: Literal["ok", "differs", "random", "failed", "missing"]
    version: str = ""
    median_ms: float | None = None
    """The median time of its best round."""
    our_speed: float | None = None
    """Its time divided by ours."""
    error: float | None = None
    """The worst distance between one of our outputs and its own."""
    detail: str = ""


def race(course: Course, seconds: float, tolerance: float) -> list[Entrant]:
    """Time each installed engine, and list the results with ours first.

    The engines alternate, so that a busy spell on the machine slows them alike.
    """
    rounds: dict[str, list[_Round]] = {name: [] for name in (_OURS, *PEERS) if importlib.util.find_spec(name)}
    rivals = {name: peer.title for name, peer in PEERS.items()}
    if course.options["precision"] == "int8":
        rounds[_OURS_IN_FLOAT] = []
        rivals = {_OURS_IN_FLOAT: _OURS_IN_FLOAT} | rivals
    failures: dict[str, str] = {}
    for _ in range(_ROUNDS if seconds else 1):
        for engine in [engine for engine in rounds if engine not in failures]:
            # With a process for each round, no other engine's threads can be spinning meanwhile.
            with contextlib.closing(Sandbox()) as sandbox:
                answer = sandbox.run(Job(_round, NOTHING, (engine, course, seconds / _ROUNDS), math.inf))
            if not answer.failure:
                rounds[engine].append(answer.value)
            elif engine == _OURS:
                raise Error(f"the race cannot go on, because our own round failed: {answer.value}")
            else:
                failures[engine] = " ".join(answer.value.split())[:_MOST_MESSAGE]

    def median_ms(engine: str) -> float:
        return min(each.median_ms for each in rounds[engine])

    entrants = [Entrant(_OURS, "ok", _version(_OURS), median_ms(_OURS))]
    for name, title in rivals.items():
        if name not in rounds:
            entrants.append(Entrant(title, "missing", detail=f"install it with: pip install {name}"))
        elif name in failures:
            entrants.append(Entrant(title, "failed", _version(name), detail=failures[name]))
        else:
            error = max(map(_error, rounds[_OURS], rounds[name]))
            random_outputs = sum(map(operator.and_, rounds[_OURS][0].is_random, rounds[name][0].is_random))
            ms = median_ms(name)
            status: Literal["ok", "differs", "random"] = "ok" if error <= tolerance else "differs"
            detail = ""
            if random_outputs and status == "ok":
                status = "random"
                detail = f"{random_outputs} of them change at each run, and were not compared"
            entrants.append(Entrant(title, status, _version(name), ms, ms / median_ms(_OURS), error, detail))
    return entrants


def _round(_: None, engine: str, course: Course, seconds: float) -> _Round:
    os.environ["OMP_NUM_THREADS"] = str(course.options["threads"])  # The sandbox's 1 would hold back a peer.
    run = _open(engine, course)
    first = run(course.feeds)
    times = [seconds_for(run, course.feeds) for _ in iterations(seconds)]
    last = run(course.feeds)
    return _Round(1e3 * statistics.median(times), last, [distance(a, b) > 0 for a, b in zip(first, last, strict=True)])


def _open(engine: str, course: Course) -> Runner:
    if engine in PEERS:
        return PEERS[engine].open(course.path, course.options["threads"], course.fixed)
    changes = {"precision": "float32", "records": None} if engine == _OURS_IN_FLOAT else {}
    model = compile(course.path, **{**course.options, **changes})
    return lambda feeds: list(model.run(feeds).values())


def _error(ours: _Round, theirs: _Round) -> float:
    """The worst distance between the outputs. Engines have generators of their own, so random ones are left out."""
    if len(ours.outputs) != len(theirs.outputs):
        return math.inf
    outputs = zip(ours.outputs, theirs.outputs, ours.is_random, theirs.is_random, strict=True)
    return max((distance(a, b) for a, b, *are_random in outputs if not all(are_random)), default=0.0)


def _version(module: str) -> str:
    """A module's version. It is empty if the module came in a package of another name, such as onnxruntime-gpu."""
    try:
        return importlib.metadata.version(module)
    except importlib.metadata.PackageNotFoundError:
        return ""
