"""The conformance kit finds planted faults, and passes nothing that it has not compared."""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from support import run_python
from tilewright import ops, testing
from tilewright.ops import definition
from tilewright.testing.operators import OPERATORS
from tilewright.testing.trial import _compare


@pytest.fixture(autouse=True)
def faults(install_plugin, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    install_plugin("faults", Path(__file__).with_name("faults.py").read_text())


def failures(target, only, **options):
    found = {}
    for case in testing.cases(target, only=only, strict=True, **options):
        try:
            case.run()
        except testing.Failure as problem:
            found[case.id] = str(problem)
    return found


def command(*words):
    done = subprocess.run([sys.executable, "-m", "tilewright", *words], capture_output=True, text=True, timeout=300)
    return done.returncode, done.stdout + done.stderr


def test_every_operator_has_a_workload_that_calls_it():
    assert OPERATORS.keys() == set(ops.__all__) - {"operator"}
    for name, maker in OPERATORS.items():
        code, called = getattr(getattr(ops, name), "__wrapped__", getattr(ops, name)).__code__, set()
        definition._definitions.clear()  # Or an earlier call of the same kind would stand for this one.
        sys.setprofile(lambda frame, *_, called=called: called.add(frame.f_code))
        try:
            maker(testing.Draw(0))
        finally:
            sys.setprofile(None)
        assert code in called, name


def test_every_symbolic_case_can_have_open_sizes():
    for name, maker in OPERATORS.items():
        maker(draw := testing.Draw(0, symbolic=True))
        assert draw.sizes, name


def test_listing_draws_nothing_and_needs_no_test_tools():
    script = """
        import sys, numpy, tilewright.testing
        numpy.random.default_rng = None
        assert not {"pytest", "onnxruntime", "onnx", "cloudpickle"} & sys.modules.keys()
        print(*tilewright.testing.cases("cpu"))
    """
    assert run_python(script).split() == [case.id for case in testing.cases("cpu")]


def test_a_strangers_sound_templates_and_rules_pass():
    owners = {case.id.rpartition("/")[0] for case in testing.cases("sound", only="template/sound")}
    assert owners == {f"template/sound/{name}" for name in ("dense/tiled", "triple/known", "flip/plain", "matrices")}
    assert failures("sound", "template/sound") == {}


def test_a_dropped_tail_is_reported_with_a_command_that_repeats_it():
    name, report = failures("dropped_tail", "template/dropped_tail", seed=3, samples=8).popitem()
    assert re.match(rf"{name} on dropped_tail: y0\[[\d, ]+\] is \S+ and should be \S+; \d+ of its \d+ elem", report)
    assert re.search(
        r"= dense\(.*shapes: x0\[[\d, ]+\].*config: dropped_tail/dense/tiled step=\d panel=\d", report, re.S
    )
    status, output = command(*shlex.split(report.partition("repeat: tilewright")[2]))
    assert (status, f"FAILED {report}\n" in output) == (1, True)


def test_a_swapped_knob_is_found_by_configs_other_than_the_default():
    found = failures("swapped_knob", "template/swapped_knob")
    assert found
    for report in found.values():
        assert len(set(re.search(r"step=(\d) panel=(\d)", report).groups())) == 2


def test_one_build_is_run_at_other_sizes():
    assert any("should be" in report for report in failures("one_size", "template/one_size", samples=12).values())


def test_a_new_operator_is_checked_on_its_templates_workloads():
    assert len(failures("new_operator", "template/new_operator")) == 6


@pytest.mark.parametrize(
    ("faulty", "only", "message"),
    [
        ("past_the_end", "op/exp", "out of bounds, up to 4 bytes past the end of 'y0'"),
        ("before_the_start", "symbolic/exp", "out of bounds, up to 4 bytes before the start of 'y0'"),
        ("past_the_end", "fusion/shared_result", "out of bounds"),
        ("past_the_end", "model/unet", "past the end of 'intermediate of"),
        ("over_an_input", "op/exp", "writes to its input 'x0'"),
    ],
)
def test_a_stray_write_is_found(faulty, only, message):
    assert message in failures(faulty, only)[only]


@pytest.mark.parametrize(
    ("only", "reason"),
    [
        ("template/fussy/dense/declines/1", "declined: .*it takes only 4096 rows"),
        ("template/fussy/dense/never_fits/1", "the default config is past a limit: it needs 9 banks"),
        ("template/fussy/triple/unknown/0", "the kit has no workload for it; a method workload"),
        ("op/logical_not", "bool is not supported: it has no truth values"),
        ("op/cumsum", "declined: target 'fussy.*' cannot schedule"),
    ],
)
def test_what_was_not_compared_does_not_pass(only, reason):
    with pytest.raises(testing.Unchecked, match=reason):
        testing.cases("fussy", only=only)[0].run()
    assert re.search(f"nothing was checked: {reason}", failures("fussy", only)[only])


def test_an_error_that_is_no_refusal_fails():
    with mock.patch.object(tw.Schedule, "vectorize", side_effect=tw.Error("no vectors today")):
        assert "no vectors today" in failures("sound", "op/exp")["op/exp"]


def test_the_command_counts_refusals_and_passes():
    status, output = command("check", "fussy", "-k", "*/seldom_fits", "-k", "op/logical_not", "-k", "op/exp")
    assert (status, "unchecked op/logical_not: bool is not supported" in output) == (0, True)
    assert re.search(r"all +7 +0 +1 *\ndrawn again \d+ times because a config is past a limit", output)
    assert command("check", "fussy", "-k", "op/logical_not")[0] == 1


def test_the_command_survives_a_crash_and_a_hang():
    status, output = command("check", "deadly", "-k", "template/deadly", "-k", "op/exp", "--samples=1", "--timeout=5")
    assert re.search(r"crashes/0 on deadly: .*Segmentation fault.*?config: deadly/dense/crashes step=4", output, re.S)
    assert "hangs/0 on deadly: it took more than 5 s" in output
    assert "raises/0 on deadly: ZeroDivisionError" in output
    assert (status, bool(re.search(r"all +1 +3 +0", output))) == (1, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "gone"}, "unknown target 'gone'"),
        ({"only": "op/gone"}, "no case of target 'cpu' matches 'op/gone'"),
        ({"only": [3]}, "only must be"),
        ({"samples": 0}, "samples must be"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_a_bad_argument_is_refused(options, message):
    with pytest.raises(tw.Error, match=message):
        testing.cases(**{"target": "cpu"} | options)


def test_values_whose_squares_overflow_are_still_compared():
    want = np.array([1e200, 2e200])
    _compare("y", want * (1 + 1e-9), want, 1e-7)
    with pytest.raises(tw.Error, match=r"y\[0\] is 2e\+200 and should be 1e\+200"):
        _compare("y", want[::-1], want, 1e-7)
