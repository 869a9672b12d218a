"""A `tw.Graph` goes through the cache, and is never taken for another."""

import numpy as np
import pytest

import tilewright as tw
from support import assert_close, run_python
from tilewright import ops

X = np.arange(12, dtype="f").reshape(3, 4)


def run(graph, **options):
    """The first output for X, and whether the compiler had to run."""
    reports = []
    model = tw.compile(graph, **options, progress=lambda *report: reports.append(report))
    return next(iter(model.run(dict.fromkeys(graph.inputs, X)).values())), bool(reports)


def graph_of(function, name="x"):
    x = tw.placeholder((tw.dim("n"), 4), name=name)
    return tw.Graph([x], {"y": function(x)})


def own_operator(factor):
    """Each has the same name and the same code."""

    @ops.operator("test.scaled")
    def scaled(x: tw.Tensor) -> tw.Tensor:
        return tw.compute(x.shape, lambda i, j: x[i, j] * factor)

    return scaled


def running_sum(step):
    def function(x):
        s = tw.Steps("running")
        total = s.array(x)
        with s.loop(x.shape[0], "i") as i, s.loop(3, "j") as j:
            total[i, j + 1] = total[i, j + 1] + total[i, j] * step
        return s.result(total)

    return function


PAIRS = {
    "constant": [lambda x, n=n: ops.add(x, tw.constant(np.float32([0, 0, 0, n]))) for n in (1, 2)],
    "attribute": [lambda x, n=n: ops.sum(x, n) for n in (0, 1)],
    "operand order": [lambda x: ops.subtract(x, ops.sqrt(x)), lambda x: ops.subtract(ops.sqrt(x), x)],
    "index": [lambda x, n=n: tw.compute(x.shape, lambda i, j: x[i, (j + n) % 4]) for n in (1, 2)],
    "own operator": [own_operator(2.0), own_operator(3.0)],
    "steps": [running_sum(1.0), running_sum(2.0)],
}  # fmt: skip


@pytest.mark.parametrize("difference", PAIRS)
def test_an_equal_graph_hits_and_one_that_differs_misses(difference):
    for function in PAIRS[difference]:
        want, _ = run(graph_of(function), target="reference")
        for expect_miss in (True, False):
            got, missed = run(graph_of(function))
            assert missed == expect_miss
            assert_close(got, want)


def test_names_and_options_are_in_the_key(monkeypatch):
    assert run(graph_of(ops.relu), threads=1)[1]
    assert run(graph_of(ops.relu, "other"), threads=1)[1]
    assert run(graph_of(ops.relu), threads=2)[1]
    monkeypatch.setenv("CC", "another-compiler")
    assert run(graph_of(ops.relu), threads=2)[1]


def test_a_graph_with_a_function_among_its_attributes_is_compiled_every_time(cache_dir):
    @ops.operator("test.mapped")
    def mapped(x: tw.Tensor, function) -> tw.Tensor:
        return tw.compute(x.shape, lambda i, j: function(x[i, j]))

    got, _ = run(graph_of(lambda x: mapped(x, tw.sqrt)))
    assert_close(got, np.sqrt(X))
    assert not cache_dir.exists()


def test_another_process_hits():
    script = """
        import numpy as np, tilewright as tw
        x, reports = tw.placeholder((tw.dim("n"), 8)), []
        y = tw.ops.softmax(tw.ops.dense(x, tw.constant(np.eye(8, dtype="f"))))
        tw.compile(tw.Graph([x], y), progress=lambda *report: reports.append(report))
        print(bool(reports))
    """
    assert [run_python(script).strip() for _ in range(2)] == ["True", "False"]
