"""Whole runs of the tuner on this machine."""

import json
import os
import pty
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import psutil
import pytest

import tilewright as tw
from support import assert_close, configs, run_onnxruntime, run_python, small_network

COMMAND = [sys.executable, "-m", "tilewright", "tune"]


def trials(records):
    return [(r["template"], json.dumps(r["config"])) for r in records if r["outcome"] not in ("kept", "dropped")]


def wait_for(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


def test_a_better_config_is_found_and_serves_every_size(planted, layer, log, lines, rng):
    seen = []
    result = tw.tune(layer, "planted", log=log, budget=30, sizes={"rows": [8, 20]}, threads=1, progress=seen.append)
    (kernel,) = [kernel for kernel in result.kernels if kernel.is_tuned and "node 'product' (MatMul)" in kernel.nodes]
    assert (kernel.config["repeats"], kernel.trials, result.sizes) == (1, 6, [{"rows": 8}, {"rows": 20}])
    assert seen[-1].trials == result.trials
    assert seen[-1].speedup > seen[0].speedup == 1
    first = lines()[0]
    assert (first["config"], first["shapes"][1][0]) == ({"repeats": 40, "tile": [1, 1]}, [20, 37])
    assert "add(" in first["kernel"]
    with configs() as used:
        model = tw.compile(layer, "planted", threads=1, records=log)
    assert used["planted/dense/wasteful"] == {"repeats": 1, "tile": tuple(kernel.config["tile"])}
    for rows in (1, 7, 33):
        feeds = {"x": rng.standard_normal((rows, 37), np.float32)}
        assert_close(model.run(feeds)["y"], run_onnxruntime(onnx.load(layer), feeds)[0])

    stale = next(record for record in lines() if record["outcome"] == "kept") | {"template": "gone", "ratio": 1e-3}
    log.write_text(f"{log.read_text()}{json.dumps(stale)}\n")
    again = tw.tune(layer, "planted", log=log, budget=30, sizes={"rows": [8, 20]}, threads=1)
    assert again.trials == 0
    assert again.kernels[0].config["repeats"] == 1
    assert [record["outcome"] for record in lines() if record["template"] == "gone"] == ["kept", "dropped"]


def test_templates_that_are_wrong_crash_or_hang_never_win_or_stop_the_run(planted, layer, log, lines, caplog):
    result = tw.tune(layer, "faulty", log=log, budget=120, sizes={"rows": 8}, threads=1, trial_limit=8)
    outcomes = {}
    for record in lines():
        outcomes.setdefault(record["template"].removeprefix("faulty/dense/"), set()).add(record["outcome"])
    assert outcomes["wrong"] == outcomes["drops_tails"] == outcomes["drops_signs"] == {"wrong"}
    assert (outcomes["crashes"], outcomes["hangs"]) == ({"crashed"}, {"timeout"})
    assert (result.kernels[0].template, result.outcomes["timeout"]) == ("faulty/dense/honest", 1)
    for words in ("differs from reference", "Segmentation fault", "took more than 8 s", "no knobs today"):
        assert words in caplog.text
    assert not psutil.Process().children()


@pytest.mark.parametrize("stop", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.long)])
def test_a_run_that_is_stopped_resumes(planted, layer, log, lines, stop, caplog):
    command = [*COMMAND, layer, "-t", "slow", "--log", log, "--threads", "1", "--search", "random", "--size", "rows=8"]
    process = subprocess.Popen(
        [*command, "--budget", "10m"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background jobs ignore it.
    )
    wait_for(lambda: len(lines()) >= 6)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(stop)
    message = process.communicate()[1]
    assert process.returncode == (130 if stop == signal.SIGINT else -stop)
    assert ("The same command goes on" in message) == (stop == signal.SIGINT)
    assert children
    wait_for(lambda: not any(child.is_running() and child.status() != "zombie" for child in children), 10)
    tw.compile(layer, "slow", threads=1, records=log)
    assert "stopped before any winner was checked" in caplog.text

    before = lines()
    with log.open("a") as file:
        file.write('{"format": 1, "outcome": "tim')
    done = subprocess.run([*command, "--budget", "1m", "--trials", "5", "--json"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert lines()[: len(before)] == before
    assert len(trials(lines())) == len(set(trials(lines()))) == len(before) + 5
    assert json.loads(done.stdout)["kernels"][0]["config"]["repeats"] == 1


def test_the_command_shows_progress_and_ends_with_a_table(planted, layer, log):
    ours, theirs = pty.openpty()
    command = [*COMMAND, layer, "-t", "planted", "--log", log, "--budget", "0.5m", "--size", "rows=8"]
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "150"}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, text=True, env=env)
    os.close(theirs)
    shown = b""
    with pytest.raises(OSError, match="Input/output"):  # noqa: PT012
        while True:
            shown += os.read(ours, 4096)
    os.close(ours)
    table = process.communicate()[0]
    assert b"of 0:30, 3 trials" in shown
    assert b"so far" in shown
    for words in ("before ms", "after ms", "repeats=1", "rows=8", f"--records {log}"):
        assert words in table
    done = subprocess.run(
        [*COMMAND[:-1], "inspect", layer, "-t", "planted", "--records", log, "--why"], capture_output=True
    )
    assert b"repeats=1 " in done.stdout
    assert b"by a tuning record" in done.stdout


def test_a_network_is_tuned_on_any_target(target, log, lines, rng, device, caplog):
    network = small_network()
    if target == "reference":
        with pytest.raises(tw.Error, match="has no kernels to tune"):
            tw.tune(network, target, log=log)
        assert not log.exists()
        return
    where = None if target == "cpu" else device
    result = tw.tune(network, target, log=log, budget=60, trials=12, device=where)
    assert result.trials == 12
    assert set(result.outcomes) <= {"timed", "confirmed", "refused"}
    assert {record["device"]["stand_in"] for record in lines()} == {where == "emulated"}
    feeds = {"x": rng.standard_normal((1, 8, 20, 20), np.float32)}
    assert_close(tw.compile(network, target, records=log).run(feeds)["y"], run_onnxruntime(network, feeds)[0])
    assert not caplog.text


@pytest.mark.long
def test_an_operator_of_ones_own_is_tuned_by_its_rules(log, lines, rng, caplog):
    @tw.ops.operator()
    def energy(x: tw.Tensor, power: int) -> tw.Tensor:
        k = tw.reduce_axis(x.shape[1])
        return tw.compute(x.shape[:1], lambda n: tw.sum(abs(x[n, k]) * power, over=k))

    x = tw.placeholder((tw.dim("n"), 301), name="x")
    kept = tw.ops.take(x, tw.ops.reshape(tw.ops.argwhere(tw.ops.greater(energy(x, 1), 240.0)), [-1]))
    y = energy(kept, 3)
    result = tw.tune(tw.Graph([x], y), log=log, budget=60, trials=20, sizes={"n": 500}, search="grid")
    assert result.trials == 20
    assert set(result.outcomes) <= {"timed", "confirmed"}
    assert any("energy(" in record["kernel"] and record["template"] == "cpu/reduction" for record in lines())
    data = rng.standard_normal((77, 301), np.float32)
    sums = abs(data).sum(1)
    assert_close(tw.build([x], y, records=log)(data), 3 * sums[sums > 240], 1e-3)
    assert not caplog.text


@pytest.mark.long
def test_the_budget_goes_where_the_time_is(log):
    x, small = tw.placeholder((192, 256), name="x"), tw.placeholder((6, 256), name="small")
    w = tw.constant(np.ones((256, 256), np.float32))
    graph = tw.Graph([x, small], [tw.ops.dense(x, w), tw.ops.dense(small, w)])
    large, little = tw.tune(graph, log=log, budget=120, trials=24, search="random", threads=1).kernels
    assert large.trials > little.trials


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": "soon"}, "budget must be a number of seconds"),
        ({"budget": -1}, "budget must be"),
        ({"budget": float("nan")}, "budget must be"),
        ({"trial_limit": 0}, "more than 0"),
        ({"trials": 1.5}, "trials must be a whole number"),
        ({"search": "genetic"}, "search must be one of"),
        ({"sizes": {"batch": 4}}, "no open size 'batch'; its open sizes are rows"),
        ({"sizes": {"rows": [4, 0]}}, "whole numbers above 0"),
        ({"sizes": {"rows": range(1, 50)}}, "49 combinations"),
        ({"sizes": {"rows": 4}, "inputs": {"x": np.ones((2, 37), "f")}}, "sets the size 'rows' already"),
        ({"inputs": {"x": np.ones((2, 36), "f")}}, "must have shape"),
        ({"inputs": {"z": np.ones(1)}}, "no input 'z'"),
        ({"warm_start": ["nowhere.jsonl"]}, "nowhere.jsonl: No such file"),
        ({"resource": "board"}, "give the cluster too"),
        ({"target": "abacus"}, "unknown target 'abacus'"),
    ],
)
def test_a_bad_argument_is_an_error_that_leaves_nothing_behind(layer, log, options, message):
    with pytest.raises(tw.Error, match=message):
        tw.tune(layer, log=log, **options)
    assert not log.exists()
    assert not psutil.Process().children()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b'{"format": 2, "anything": []}\n', "line 1: the record has format version 2.*upgrade"),
        (b"my notes\n", "not a tuning log"),
        ("folder", "cannot write the log: Is a directory"),
        ("lost", "cannot write the log: No such file"),
        ("pipe", "not a regular file"),
    ],
)
def test_a_log_that_cannot_be_used_is_an_error_before_any_work(log, contents, message):
    if isinstance(contents, bytes):
        log.write_bytes(contents)
    {"folder": log.mkdir, "pipe": lambda: os.mkfifo(log)}.get(contents, lambda: None)()
    with pytest.raises(tw.Error, match=message):
        tw.tune("a model that is never read.onnx", log=log / "log" if contents == "lost" else log)
    assert not isinstance(contents, bytes) or log.read_bytes() == contents


@pytest.mark.parametrize(
    ("package", "extra"), [("lightgbm", "tune"), ("cloudpickle", "tune"), ("distributed", "cluster")]
)
def test_a_missing_extra_is_named(layer, log, package, extra):
    script = """
        import sys, tilewright as tw
        sys.modules[sys.argv[1]] = None
        try:
            tw.tune(sys.argv[2], log=sys.argv[3], cluster="tcp://127.0.0.1:1")
        except tw.Error as problem:
            print(problem)
    """
    assert f"needs {package}; install it by pip install '.[{extra}]'" in run_python(script, package, layer, log)


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("5m", 300), (" 1H30M ", 5400), ("1.5 min", 90), ("2m 5s", 125), (0, 0)]
)
def test_budgets_are_read_as_people_write_them(text, seconds):
    from tilewright.tools.tuning.arguments import seconds_of

    assert seconds_of(text, "budget") == seconds
