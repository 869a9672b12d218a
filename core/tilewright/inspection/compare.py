"""Races the peers that are installed on a user's model, and checks their outputs against ours."""

import importlib.metadata
import importlib.util
import math
import statistics
from dataclasses import dataclass
from typing import Literal

from tilewright.errors import Error
from tilewright.inspection.accuracy import distance
from tilewright.inspection.peers import PEERS
from tilewright.inspection.rounds import OURS, Job, Round, run_round

ROUNDS = 3
_MOST_MESSAGE = 400


@dataclass(frozen=True)
class Entrant:
    engine: str
    status: Literal["ok", "differs", "failed", "missing"]
    version: str = ""
    median_ms: float | None = None
    """Of its best round."""
    our_speed: float | None = None
    """Its time over ours."""
    error: float | None = None
    """The worst distance between one of our outputs and its own."""
    detail: str = ""


def race(job: Job, tolerance: float) -> list[Entrant]:
    """The engines take turns, so that a busy spell on the machine slows them alike. We come first in the result."""
    rounds: dict[str, list[Round]] = {name: [] for name in (OURS, *PEERS) if importlib.util.find_spec(name)}
    failures: dict[str, str] = {}
    for _ in range(ROUNDS if job.seconds else 1):
        for engine in [engine for engine in rounds if engine not in failures]:
            result = run_round(engine, job._replace(seconds=job.seconds / ROUNDS))
            if isinstance(result, Round):
                rounds[engine].append(result)
            elif engine == OURS:
                raise Error(f"the race cannot go on, because our own round failed: {result}")
            else:
                failures[engine] = result[:_MOST_MESSAGE]

    def median_ms(engine: str) -> float:
        return 1e3 * min(statistics.median(each.seconds) for each in rounds[engine])

    entrants = [Entrant(OURS, "ok", _version(OURS), median_ms(OURS))]
    for name, peer in PEERS.items():
        if name not in rounds:
            entrants.append(Entrant(peer.title, "missing", detail=f"install it with: pip install {name}"))
        elif name in failures:
            entrants.append(Entrant(peer.title, "failed", _version(name), detail=failures[name]))
        else:
            error, ms = max(map(_error, rounds[OURS], rounds[name])), median_ms(name)
            status: Literal["ok", "differs"] = "ok" if error <= tolerance else "differs"
            entrants.append(Entrant(peer.title, status, _version(name), ms, ms / median_ms(OURS), error))
    return entrants


def _error(ours: Round, theirs: Round) -> float:
    return max(map(distance, ours.outputs, theirs.outputs)) if len(ours.outputs) == len(theirs.outputs) else math.inf


def _version(module: str) -> str:
    """It may have come in a package of another name, such as onnxruntime-gpu."""
    try:
        return importlib.metadata.version(module)
    except importlib.metadata.PackageNotFoundError:
        return ""
