"""Random graphs on `cpu` and `reference`, against ONNX Runtime. `--seeds 10000` runs that many."""

import numpy as np
import onnx
import pytest

import tilewright as tw
from random_graphs import RandomGraph
from support import CPU_TARGETS, configs, random_array, run_onnxruntime


def trials(graph):
    """Feeds and their right outputs: the graph's own, and those of other sizes if it takes them."""
    # Taken node by node: ONNX Runtime refuses a whole graph where it infers one size for a pool and computes another.
    yield graph.feeds, [graph.values[output.name] for output in graph.model.graph.output]
    if graph.open_axes and not graph.has_jumps:
        old = graph.feeds["x"].shape
        shape = [size + graph.number(1, 7) * (axis in graph.open_axes) for axis, size in enumerate(old)]
        feeds = {name: random_array(graph.rng, shape) for name in graph.feeds}
        try:
            wants = run_onnxruntime(graph.model, feeds)
        except Exception:
            return
        yield feeds, wants


def check(graph, target, **options):
    model = tw.compile(graph.model, target, **options)
    for feeds, wants in trials(graph):
        for (name, got), want in zip(model.run(feeds).items(), wants, strict=True):
            scale = np.abs(want[np.isfinite(want)]).max(initial=1)
            is_right = got.shape == want.shape and np.allclose(got, want, 0, 2e-4 * scale)
            assert is_right, f"{name} on {target} at {feeds['x'].shape}:\n{onnx.printer.to_text(graph.model)[-3000:]}"


@pytest.mark.seeds(200, 1000)
def test_a_random_graph_matches_onnx_runtime(seed):
    graph = RandomGraph(seed)
    check(graph, "reference")
    with configs(graph.rng if seed % 5 == 0 else None):
        check(graph, CPU_TARGETS[seed % 8] if seed % 8 < len(CPU_TARGETS) else "cpu", threads=1 + seed // 8 % 3)


@pytest.mark.seeds(10, 60)
def test_a_random_graph_is_right_on_any_target(target, seed):
    check(RandomGraph(100_000 + seed), target)
