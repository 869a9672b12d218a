"""How soon each search comes within 5% of the best config, in three spaces that are measured in full.

Each space is one template's, with some knobs held at their defaults so that about 1,000 configs remain. Every config
gets one trial, and the 30 best are then timed five times more. A search sees the first times, noise and all, and is
scored by the careful ones. A default is often within 5% already, so each search also starts from a random config.
"""

import argparse
import functools
import json
import random
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tables
import tilewright as tw
from tilewright.compiler.log import DeviceKey, KernelShapes, Record
from tilewright.dispatch.knobs import Candidate
from tilewright.tools.sandbox import Job
from tilewright.tools.tuning.arguments import feeds_for
from tilewright.tools.tuning.ranking import Ranking
from tilewright.tools.tuning.search import GridSearch, GuidedSearch, Search
from tilewright.tools.tuning.shipping import pack
from tilewright.tools.tuning.space import Space
from tilewright.tools.tuning.survey import Subject, survey
from tilewright.tools.tuning.trial import run_trial
from tilewright.tools.tuning.workers import Local

SETTINGS = {"target": "cpu", "threads": 2, "device": None, "precision": "float32"}
TRIALS = 100
SEEDS = 20
CLOSE = 1.05
Times = dict[Candidate, float]


def workloads() -> Iterator[tuple[str, tw.Graph, tuple[str, ...]]]:
    """The title and the graph of each workload, and the knobs that vary in its space."""

    def weights(*shape: int) -> tw.Tensor:
        return tw.constant(np.random.default_rng(0).standard_normal(shape, np.float32))

    x = tw.placeholder((128, 384))
    yield "dense 128x384x1536, gelu", tw.Graph(x, tw.ops.gelu(tw.ops.dense(x, weights(1536, 384)))), (
        "rows", "vectors", "row_tiles", "slice")  # fmt: skip
    x = tw.placeholder((1, 56, 56, 24))
    y = tw.ops.relu(tw.ops.conv(x, weights(144, 24, 1, 1), layout="NHWC", weight_layout="OIHW"))
    yield "conv 1x1, 24 to 144 at 56x56", tw.Graph(x, y), ("rows", "vectors", "row_tiles", "panels")
    x = tw.placeholder((1, 28, 28, 64))
    y = tw.ops.relu(tw.ops.conv(x, weights(128, 64, 3, 3), stride=2, padding=1, layout="NHWC", weight_layout="OIHW"))
    yield "conv 3x3/2, 64 to 128 at 28x28", tw.Graph(x, y), ("rows", "vectors", "row_tiles", "prefetch")


def measure(
    graph: tw.Graph, knobs: tuple[str, ...], cache: Path
) -> tuple[Space, DeviceKey, KernelShapes, Times, Times]:
    workers = Local(SETTINGS)
    subject = Subject(graph, [feeds_for(graph.signature(), None, None)[0][0]], SETTINGS)
    task = workers.run(Job(survey, pack(subject, graph.nodes, counts=True), (), 600)).value.tasks[0]
    name, default = task.space.default
    values = {knob: task.space.values[name][knob] if knob in knobs else (value,) for knob, value in default}
    space = Space({name: task.space.default}, {name: values})

    def trial(candidate: Candidate, bar: float) -> float:
        answer = workers.run(Job(run_trial, task.specimen, (candidate, bar), 60))
        if answer.failure:
            sys.exit(f"{candidate}: {answer.value}")
        return float(answer.value.ratio)

    grid = list(space.grid(name))
    if not cache.exists():
        first = [trial(candidate, 0) for candidate in grid]
        best = sorted(range(len(grid)), key=first.__getitem__)[:30]
        careful = {n: statistics.median(trial(grid[n], 0) for _ in range(5)) for n in best}
        cache.parent.mkdir(parents=True, exist_ok=True)
        cache.write_text(json.dumps([first, [careful.get(n, ratio) for n, ratio in enumerate(first)]]))
    workers.close()
    seen, true = (dict(zip(grid, ratios, strict=True)) for ratios in json.loads(cache.read_text()))
    return space, workers.device, task.shapes[0], seen, true


def replay(search: Search, device: DeviceKey, shapes: KernelShapes, seen: Times, true: Times) -> tuple[int, float]:
    """The trials until one is close to the best, and how far from it the best of the first `TRIALS` is."""
    least = min(true.values())
    tried = list[float]()
    while len(tried) < TRIALS or min(tried) > CLOSE:
        candidate = search.propose()
        assert candidate is not None
        search.learn(Record(device, "", (shapes,), candidate, "timed", seen[candidate], 0))
        tried.append(true[candidate] / least)
    return next(n for n, ratio in enumerate(tried, 1) if ratio <= CLOSE), min(tried[:TRIALS])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path("build/spaces"), help="where the measured spaces are kept")
    tables.add_options(parser)
    args = parser.parse_args()
    table = tables.Table("Workload", "Start", "Configs", "Ranking model", "Random", "Grid", labels=2)
    passed = True
    for number, (title, graph, knobs) in enumerate(workloads()):
        space, device, shapes, seen, true = measure(graph, knobs, args.cache / f"{number}.json")
        least = min(true.values())
        name = space.default.name
        close = sum(ratio <= CLOSE * least for ratio in true.values())
        print(
            f"{title}: {len(true)} configs, {close} within 5% of the best; the default takes {1 / least:.2f}x its time"
        )
        for start in ("default", "random"):
            means = {}
            cells = []
            for kind in ("model", "random", "grid"):
                runs = []
                for seed in range(SEEDS):
                    first = space.default if start == "default" else space.sample(name, random.Random(-seed - 1))
                    own = Space({name: first}, space.values)
                    ranker = functools.partial(Ranking([]).scores, shapes)
                    search = (
                        GuidedSearch(own, seed, ranker)
                        if kind == "model"
                        else (GridSearch if kind == "grid" else Search)(own, seed)
                    )
                    runs.append(replay(search, device, shapes, seen, true))
                means[kind] = statistics.mean(n for n, _ in runs)
                worst = max(gap for _, gap in runs)
                hits = sum(n <= TRIALS for n, _ in runs)
                print(
                    f"    from the {start:7} {kind:6}: close after {means[kind]:5.1f} trials on average; "
                    f"within {TRIALS} in {hits} of {SEEDS} seeds; at worst {worst:.3f}x the best",
                    flush=True,
                )
                cells.append(f"{means[kind]:.0f}, {hits} seeds")
                passed &= kind != "model" or hits == SEEDS
            passed &= means["model"] <= means["random"]
            table.add(title, start, f"{len(true):,}", *cells)
    table.show()
    tables.record(table, args, threads=2)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
