"""Layers that differ only in the names of their sizes share their kernels."""

import numpy as np

import tilewright as tw
from growing_graphs import build
from support import assert_close, random_array, run_onnxruntime


def kernel_count(model, feeds):
    return len({time.kernel for time in model.profile(feeds)})


def test_each_layer_runs_the_shared_kernels_with_its_own_sizes(target, rng):
    counts = []
    for lengths in ([3, 5], [1, 37, 0, 150, 18]):
        proto = build("decoder", len(lengths))
        rows = [7, *np.repeat(lengths, 2)]
        feeds = {x.name: random_array(rng, (n, 8)) for x, n in zip(proto.graph.input, rows, strict=True)}
        model = tw.compile(proto, target)
        assert_close(*model.run(feeds).values(), *run_onnxruntime(proto, feeds))
        counts.append(0 if target == "reference" else kernel_count(model, feeds))
    assert counts[0] == counts[1]


def test_sizes_are_exchanged_and_never_merged(target, rng):
    m, n = tw.dim("m"), tw.dim("n")
    shapes = {"a": (m, n), "b": (n, m), "c": (m, m)}
    inputs = [tw.placeholder(shape, "float32", name) for name, shape in shapes.items()]
    outputs = {f"{x.name} out": tw.ops.softmax(tw.ops.transpose(x, (1, 0)), -1) for x in inputs}
    feeds = {name: random_array(rng, [19 if size is m else 6 for size in shape]) for name, shape in shapes.items()}
    results = tw.compile(tw.Graph(inputs, outputs), target).run(feeds)
    for name, x in feeds.items():
        assert_close(results[f"{name} out"], (np.exp(x) / np.exp(x).sum(0)).T)
