import json
import os
import pty
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from support import assert_close, onnx_model, run_python, small_network

A, B = np.float32([[1, 2, 3]]), np.float32([[10, 20, 30]])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [make_node("Sub", ["a", "b"], ["file"]), make_node("Neg", ["a"], ["[red]x/y"])]
    onnx.save(onnx_model(nodes, {"a": ("n", 3), "b": ("n", 3)}, ["file", "[red]x/y"]), "two.onnx")
    onnx.save(onnx_model(nodes[:1], {"a": ("n", 3), "b": ("n", 3)}, ["file"]), "one.onnx")
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.save("objects.npy", np.array([{}]))
    np.savez("named.npz", b=B, a=A)
    np.savez("ordered.npz", A, B)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "named.npz").read_bytes()[:200])


def command(line, status=0):
    done = subprocess.run([sys.executable, "-m", "tilewright", *line.split()], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr if status else done.stdout


@pytest.mark.parametrize(
    "inputs", ["a.npy b.npy", "b=b.npy a.npy", "named.npz", "ordered.npz", "-i a=a.npy -i b=b.npy"]
)
def test_run_takes_inputs_in_each_form(inputs):
    command(f"run one.onnx {inputs} -o out.npy")
    assert_close(np.load("out.npy"), A - B)


def test_run_saves_and_shows_outputs_of_any_name():
    assert "[red]x/y" in command("run two.onnx named.npz --target reference -o out.npz")
    with np.load("out.npz") as saved:
        assert {name: array.tolist() for name, array in saved.items()} == {
            "file": (A - B).tolist(),
            "[red]x/y": (-A).tolist(),
        }


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("run absent.onnx", 1, "absent.onnx: No such file"),
        ("run one.onnx a.npy", 1, "input 'b' is missing"),
        ("run one.onnx a.npy absent.npy", 1, "absent.npy: No such file"),
        ("run one.onnx a.npy b.npy a.npy", 1, "3 arrays were given"),
        ("run one.onnx named.npz a=a.npy", 1, "'a' is given twice"),
        ("run one.onnx two.onnx", 1, "not a .npy or .npz file"),
        ("run one.onnx cut.npz", 1, "cut.npz: it is damaged"),
        ("run one.onnx objects.npy", 1, "holds objects"),
        ("run two.onnx named.npz -o out.npy", 1, "2 outputs; use .npz"),
        ("run one.onnx a.npy b.npy -o a.npy", 1, "one of the inputs"),
        ("run one.onnx named.npz -o out.txt", 1, "must end in .npy or .npz"),
        ("run one.onnx named.npz -t tpu", 1, "installed targets are"),
        ("bench one.onnx --shape a=big", 2, "NAME=SIZES"),
        ("frobnicate", 2, "No such command"),
    ],
)
def test_a_mistake_gets_a_few_lines(line, status, message):
    text = command(line, status)
    assert message in text
    assert len(text.splitlines()) <= 5


def test_bench_makes_up_what_is_not_given():
    figures = json.loads(command("bench two.onnx --shape a=5,3 --seconds 0 --threads 1 --json"))
    assert (figures["shapes"], figures["runs"], figures["threads"]) == ({"a": [5, 3], "b": [5, 3]}, 3, 1)
    assert "a [1, 3], b [1, 3]" in command("bench two.onnx a.npy --seconds 0")


def test_listings():
    assert {"cpu", "reference"} <= {row["target"] for row in json.loads(command("targets --json"))}
    assert {"op": "conv2d", "target": "cpu", "template": "direct", "plugin": "cpu"} in json.loads(
        command("templates --json")
    )
    assert "max_pool" not in command("templates --op dense")


def test_cache_is_shown_and_cleared(cache_dir):
    command("run one.onnx named.npz")
    assert command("cache dir").strip() == str(cache_dir)
    assert command("cache").splitlines()[1].split() == ["models", "1"]
    command("cache clear")
    assert not list(cache_dir.iterdir())


def test_a_terminal_sees_a_progress_bar_until_the_model_is_cached():
    onnx.save(small_network(), "net.onnx")

    def shown():
        ours, theirs = pty.openpty()
        line = [sys.executable, "-m", "tilewright", "bench", "net.onnx", "--seconds", "0"]
        subprocess.run(line, stderr=theirs, check=True, env={**os.environ, "TERM": "xterm"})
        os.write(theirs, b".")
        text = os.read(ours, 1 << 16)
        os.close(ours)
        os.close(theirs)
        return b"Compiling" in text

    assert [shown(), shown()] == [True, False]


@pytest.mark.parametrize(
    ("statement", "allowed"),
    [
        ("import tilewright", set()),
        ("import tilewright.tools.cli; tilewright.tools.cli.command(['--help'], standalone_mode=False)", {"click"}),
    ],
)
def test_starting_imports_no_library_no_plugin_and_none_of_the_compiler(statement, allowed):
    script = f"import sys; before = set(sys.modules); {statement}; print(); print(*set(sys.modules) - before)"
    modules = run_python(script).splitlines()[-1].split()
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names == {"tilewright", *allowed}
    ours = [name for name in modules if name.startswith("tilewright.") and not name.startswith("tilewright.tools.cli")]
    assert set(ours) <= {"tilewright.errors", "tilewright.tools", "tilewright.version"}
