"""ONNX's Backend API under ONNX's own test runner, and the calls that ONNX Runtime's users know."""

import re
import warnings

import pytest
from onnx.backend.test import BackendTest
from onnx.backend.test.loader import load_model_tests
from onnx.helper import make_node

import tilewright as tw
from node_tests import ATOL, is_counted, node_tests, verdict
from support import assert_close, onnx_model, random_array
from tilewright.onnx import backend

SHARDS = 24
REFUSALS = re.compile(r"unsupported operators: \w|ONNX and its runtimes disagree|unsupported type string")


@pytest.fixture(scope="module")
def runner():
    with warnings.catch_warnings(action="ignore"):
        return BackendTest(backend, __name__, {test.name: {"atol": ATOL} for test in node_tests()}).tests()


@pytest.mark.seeds(3, SHARDS)
def test_node_tests_are_right_or_refused_by_name(runner, seed, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")
    tests, refused = [*filter(is_counted, node_tests())][seed::SHARDS], {}
    for test in tests:
        try:
            getattr(runner, f"{test.name}_cpu")()
        except tw.Error as problem:
            refused[test.name] = str(problem)
        except AssertionError as problem:
            problem.add_note(test.name)
            raise
    assert {name: reason for name, reason in refused.items() if not REFUSALS.search(reason)} == {}
    assert len(refused) < len(tests) / 10


def test_the_node_tests_of_control_flow_and_containers():
    tests = [x for x in node_tests() if re.match("test_(if|loop|scan|identity_(opt|seq))", x.name)]
    verdicts = {test.name: verdict(test, "cpu", None) for test in tests}
    assert {"test_if_opt", "test_loop16_seq_none", "test_scan_sum"} <= verdicts.keys()
    assert {name: why for name, (how, why) in verdicts.items() if how != "right"} == {}


@pytest.mark.seeds(1, 9)
def test_light_networks(runner, seed, tmp_path, monkeypatch):
    """Only those that are in the onnx package, since the runner would download any other."""
    monkeypatch.setenv("ONNX_MODELS", str(tmp_path))
    names = [
        test.name for test in load_model_tests(kind="real") if test.url.startswith("onnx/backend/test/data/light/")
    ]
    getattr(runner, f"{sorted(names, key=lambda name: ('squeeze' not in name, name))[seed]}_cpu")()


def test_a_node_or_a_model_runs_by_position_or_by_name(rng):
    a, b = random_array(rng, (3, 5)), random_array(rng, 5)
    assert_close(backend.run_node(make_node("Sub", ["a", "b"], ["y"]), [a, b])["y"], a - b)
    assert_close(backend.run_node(make_node("Squeeze", ["a"], ["y"], axes=[0]), [a[:1]], opset_version=11)[0], a[0])
    model = onnx_model([make_node("Sub", ["a", "b"], ["y"])], {"a": a, "b": b})
    assert_close(backend.run_model(model, {"b": b, "a": a}, target="reference").y, a - b)
    with pytest.raises(tw.Error, match="takes 2 inputs, got 1"):
        backend.prepare(model).run(a)
    assert (backend.supports_device("CPU"), backend.supports_device("TPU")) == (True, False)
