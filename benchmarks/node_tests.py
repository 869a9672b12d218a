"""Counts ONNX's node tests that tilewright gets right or wrong, refuses, or crashes on.

    python benchmarks/node_tests.py [--target cpu] [--every 1] [PATTERN]

It takes all the tests but those of training and those whose expected values are random. A test of strings counts as
refused. The tolerance is each test's own rtol, and an atol of 1e-6.
"""

import argparse
import collections
import re
import sys
import time
import warnings
from typing import Any

import numpy as np
import onnx
from onnx.backend.test import BackendTest
from onnx.backend.test.loader import load_model_tests

import tables
import tilewright as tw
from tilewright.onnx import backend

ATOL = 1e-6
_RANDOM = re.compile(r"Random.*|Bernoulli|Multinomial")


def node_tests() -> list[Any]:
    with warnings.catch_warnings(action="ignore"):
        return sorted(load_model_tests(kind="node"), key=lambda test: test.name)


def is_counted(test: Any) -> bool:
    nodes = test.model.graph.node
    trains = "training" in test.name or any("training" in node.domain for node in nodes)
    return not trains and not any(_RANDOM.fullmatch(node.op_type) for node in nodes)


def verdict(test: Any, target: str, device: str | None) -> tuple[str, str]:
    try:
        model = backend.BackendRep(tw.compile(test.model, target, device=device, threads=1))
        results = [(_arrays(wanted), model.run(_arrays(inputs))) for inputs, wanted in test.data_sets]
    except tw.Error as problem:
        return "refused", str(problem)
    except Exception as problem:
        return "crashed", repr(problem)
    try:
        for wanted, got in results:
            _assert_similar(wanted, [*got], test.rtol)
    except AssertionError as problem:
        return "wrong", " ".join(str(problem).split())
    return "right", ""


def _arrays(values: Any) -> Any:
    """Convert a test's data to arrays, keeping its lists and each None."""
    if isinstance(values, list | tuple):
        return [*map(_arrays, values)]
    if isinstance(values, onnx.TensorProto):
        return onnx.numpy_helper.to_array(values)
    return None if values is None else np.asarray(values)


def _assert_similar(wanted: Any, got: Any, rtol: float) -> None:
    if isinstance(wanted, np.ndarray):
        assert isinstance(got, np.ndarray), f"expected an array, got {got!r}"
        BackendTest.assert_similar_outputs([wanted], [got], rtol, ATOL)
    elif wanted is None:
        assert got is None, f"expected no value, got {got!r}"
    else:
        assert isinstance(got, list), f"expected a list, got {got!r}"
        assert len(got) == len(wanted), f"expected {len(wanted)} elements, got {len(got)}"
        for wanted_element, element in zip(wanted, got, strict=True):
            _assert_similar(wanted_element, element, rtol)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the tests' names")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--device")
    parser.add_argument("--every", type=int, default=1, help="take only every so many")
    tables.add_options(parser)
    options = parser.parse_args()
    if options.record and (options.pattern or options.every > 1):
        parser.error("--record counts all the tests, so it cannot go with a pattern or with --every")
    chosen = filter(is_counted, node_tests())
    tests = [test for test in chosen if re.search(options.pattern, test.name)][:: options.every]
    counts = collections.Counter[str]()
    start = time.perf_counter()
    for test in tests:
        outcome, reason = verdict(test, options.target, options.device)
        counts[outcome] += 1
        if outcome != "right":
            print(f"{outcome:8}{test.name}: {reason[:300]}", flush=True)
    table = tables.Table("Target", "Tests", "Right", "Wrong", "Refused", "Crashed", "Time, s")
    figures = [len(tests), *(counts[outcome] for outcome in ("right", "wrong", "refused", "crashed"))]
    table.add(f"`{options.target}`", *(f"{count:,}" for count in figures), f"{time.perf_counter() - start:.0f}")
    table.show()
    tables.record(table, options, threads=1, packages=["onnx"])
    sys.exit(bool(counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    main()
