"""`tw.tune`: look for faster templates and configs on the device itself, and log them for `tw.compile(records=)`."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tilewright.compiler.log import parse
from tilewright.compiler.models import ModelLike, Shapes, as_graph
from tilewright.errors import Error
from tilewright.runtime.options import LogFile, Options
from tilewright.tools.tuning.arguments import feeds_for, needing, seconds_of
from tilewright.tools.tuning.journal import Journal
from tilewright.tools.tuning.results import TunedKernel, Tuning, TuningProgress
from tilewright.tools.tuning.workers import Local, Workers

__all__ = ["TunedKernel", "Tuning", "TuningProgress", "tune"]

_SEARCHES = ("model", "random", "grid")


def tune(
    model: ModelLike,
    target: str = "cpu",
    *,
    log: str | os.PathLike[str],
    budget: float | str = "5m",
    trials: int | None = None,
    sizes: Mapping[str, int | Iterable[int]] | None = None,
    inputs: Mapping[str, Any] | None = None,
    search: str = "model",
    warm_start: Sequence[str | os.PathLike[str]] = (),
    seed: int = 0,
    trial_limit: float | str | None = None,
    cluster: Any = None,
    resource: str | None = None,
    threads: int | None = None,
    shapes: Shapes | None = None,
    device: str | int | None = None,
    precision: str = "float32",
    winograd: bool = True,
    progress: Callable[[TuningProgress], None] | None = None,
) -> Tuning:
    """Tune a model, or one operator as a `Graph`, and add what is found to `log`. No trial in the log is repeated.

    It ends after `budget` (seconds, or text such as "5m"), or sooner after so many `trials`. `sizes` gives one or more
    values for open sizes, by name, and `inputs` any that cannot be made up. `search` is "model", "random" or "grid";
    the model also learns from the logs in `warm_start`. A trial is stopped after `trial_limit`.

    `cluster` is a Dask scheduler's address or a `distributed.Client`. Trials then run on its workers that declare
    `resource`, by default the target's name. The other arguments are those of `tw.compile`.
    """
    start = time.monotonic()
    where = Options.checked(target, threads, device, precision, winograd).device
    settings = {"target": target, "threads": threads, "device": where, "precision": precision, "winograd": winograd}
    seconds = seconds_of(budget, "budget")
    limit = None if trial_limit is None else seconds_of(trial_limit, "trial_limit")
    if limit == 0:
        raise Error("trial_limit must be more than 0")
    if trials is not None and not (hasattr(trials, "__index__") and trials >= 0):
        raise Error(f"trials must be a whole number, got {trials!r}")
    if search not in _SEARCHES:
        raise Error(f"search must be one of {', '.join(map(repr, _SEARCHES))}, got {search!r}")
    if resource is not None and cluster is None:
        raise Error("a resource names the workers of a cluster; give the cluster too")
    with needing("tune"):
        from tilewright.tools.tuning.run import TuningPlan, TuningRun

        if search == "model":
            from tilewright.tools.tuning.ranking import Ranking
    report = progress or (lambda _: None)
    with contextlib.ExitStack() as stack:
        journal = Journal(log)
        stack.push(lambda failure, *_: journal.discard_if_unused() if failure else None)
        paths = [warm_start] if isinstance(warm_start, str | os.PathLike) else warm_start
        earlier = [(journal.records[:], journal.warnings), *(parse(LogFile.read(path)) for path in paths)]
        for warning in (warning for _, warnings in earlier for warning in warnings):
            logging.getLogger("tilewright").warning("%s", warning)
        report(TuningProgress("starting", 0, 1))
        workers = Local(settings) if cluster is None else _cluster(cluster, resource or target, settings)
        stack.callback(workers.close)
        graph = as_graph(model, shapes)
        history = [record for records, _ in earlier for record in records]
        plan = TuningPlan(start, seconds, math.inf if trials is None else trials, limit, search, seed)
        run = TuningRun(plan, workers, journal, history, Ranking(history) if search == "model" else None, report)
        return run.tune(graph, feeds_for(graph.signature(), sizes, inputs), settings)


def _cluster(cluster: Any, resource: str, settings: Mapping[str, Any]) -> Workers:
    with needing("cluster"):
        from tilewright.tools.tuning.cluster import Cluster
    return Cluster(cluster, resource, settings)
