"""`tw.export` and the command: what they write, and what they leave alone."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from export_cases import TABLE, contents, copied, exported, model
from support import assert_close, run_python

LOOKUP = {"ids": np.array([3, -1, 0]), "bias": np.ones((3, 5), "float32")}


def files_of(name):
    return {f"{name}.weights", f"{name}.o", f"lib{name}.so", f"{name}.h", "example.c", "manifest.json"}


def saved(path):
    path.write_bytes(model("lookup").SerializeToString())
    return path


@pytest.mark.parametrize(
    ("file", "name"),
    [("res net-50.v2.onnx", "res_net_50_v2"), ("3d.onnx", "model_3d"), ("模型.onnx", "model"), ("m.onnx", "model_m")],
)
def test_files_are_named_after_the_model(tmp_path, file, name):
    paths = tw.export(saved(tmp_path / file), folder := tmp_path / "new" / "folder")
    assert set(paths) == set(folder.iterdir()) == {folder / file for file in files_of(name)}


def test_two_processes_write_the_same_bytes(tmp_path):
    (path := tmp_path / "net.onnx").write_bytes(model("net").SerializeToString())
    for seed in "12":
        script = "import sys, tilewright as tw; tw.export(*sys.argv[1:])"
        run_python(script, path, tmp_path / seed, env={**os.environ, "PYTHONHASHSEED": seed})
    assert contents(tmp_path / "1") == contents(tmp_path / "2")


def test_shapes_fix_open_sizes(tmp_path):
    tw.export(model("lookup"), tmp_path / "out", shapes={"ids": [3], "bias": [3, 5]})
    assert str(tw.load(tmp_path / "out").outputs[0]) == "y: float32[3, 5]"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"name": name}, "name must be a C identifier") for name in ("", "3d", "a-b", "../up", "a\n", "é", 5)),
        ({"target": "reference"}, "generates no code"),
        ({"target": "tpu"}, "installed targets are"),
        ({"target": "cpu:abacus"}, "abacus"),
        ({"device": 0}, "leave out device"),
        ({"threads": 0}, "threads must be"),
        ({"shapes": {"absent": [1]}}, "absent"),
        ({"model": b"not a model"}, "the model"),
        ({"model": 5}, "got int"),
        ({"folder": None}, "takes the path of a folder"),
    ],
)
def test_a_bad_argument_writes_nothing(tmp_path, options, message):
    with pytest.raises(tw.Error, match=message):
        tw.export(**{"model": model("lookup"), "folder": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists()


def test_exporting_again_replaces_ours_and_keeps_the_users(tmp_path):
    folder = copied("net", tmp_path)
    (folder / "notes.txt").write_text("mine")
    (folder / "net.o").write_text("damaged")
    tw.export(model("lookup"), folder, name="net", threads=2)
    tw.export(model("lookup"), tmp_path / "fresh", name="net", threads=2)
    assert contents(folder) == contents(tmp_path / "fresh") | {"notes.txt": b"mine"}
    (folder / "example.c").write_text("edited")
    for _ in range(2):
        tw.export(model("lookup"), folder, name="net")
        assert (folder / "example.c").read_text() == "edited"
    assert_close(tw.load(folder).run(LOOKUP)["y"], TABLE[LOOKUP["ids"]] + 1)


@pytest.mark.parametrize("file", ["thesis.tex", ".hidden", "model.h", "manifest.json"])
def test_a_folder_that_is_not_ours_is_left_alone(tmp_path, file):
    (folder := tmp_path / "theirs").mkdir()
    (folder / file).write_text('{"files": {}}')
    before = contents(folder)
    with pytest.raises(tw.Error, match=r"it is not empty.*; name a new folder"):
        tw.export(model("lookup"), folder)
    with pytest.raises(tw.Error, match="name a folder"):
        tw.export(model("lookup"), folder / file)
    assert contents(folder) == before


def test_a_linker_that_is_missing_or_broken_leaves_the_earlier_export_whole(tmp_path, monkeypatch):
    folder = copied("net", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(tw.Error, match=r"linker.*apt-get install lld"):
        tw.export(model("lookup"), folder, name="net")
    (tmp_path / "ld.lld").write_text("#!/bin/sh\necho out of order >&2\nexit 1\n")
    (tmp_path / "ld.lld").chmod(0o755)
    with pytest.raises(tw.Error, match=r"ld\.lld failed.*out of order"):
        tw.export(model("lookup"), folder, name="net")
    assert contents(folder) == contents(exported("net"))


@pytest.mark.parametrize("linker", ["ld.lld", "ld"])
def test_a_bare_linker_serves(tmp_path, monkeypatch, linker):
    (tmp_path / linker).symlink_to(next(p for d in os.get_exec_path() if (p := Path(d, linker)).exists()))
    monkeypatch.setenv("PATH", str(tmp_path))
    tw.export(model("lookup"), tmp_path / "out")
    assert_close(tw.load(tmp_path / "out").run(LOOKUP)["y"], TABLE[LOOKUP["ids"]] + 1)


def command(line, status=0, without=()):
    start = f"import sys; sys.modules.update(dict.fromkeys({without})); from tilewright.tools.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", start, *line.split()], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr if status else done.stdout


def test_the_command_exports_and_then_runs_with_neither_llvm_nor_onnx(tmp_path, monkeypatch):
    monkeypatch.chdir(saved(tmp_path / "lookup.onnx").parent)
    np.savez("inputs.npz", **LOOKUP)
    listed = command("export lookup.onnx --target cpu -o out --name table --shape ids=3 --shape bias=3,5")
    assert {line.split()[0] for line in listed.splitlines()[1:]} == {f"out/{file}" for file in files_of("table")}
    command("run out inputs.npz -o y.npy", without=("llvmlite", "onnx"))
    assert_close(np.load("y.npy"), TABLE[LOOKUP["ids"]] + 1)
    figures = json.loads(command("bench out --seconds 0 --threads 3 --json", without=("llvmlite", "onnx")))
    assert (figures["shapes"], figures["threads"]) == ({"ids": [3], "bias": [3, 5]}, 3)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("export lookup.onnx", 2, "Missing option '-o'"),
        ("export absent.onnx -o out", 1, "absent.onnx: No such file"),
        ("export lookup.onnx -o .", 1, "it is not empty"),
        ("export lookup.onnx -o out --name a-b", 1, "C identifier"),
        ("run lookup --precision float16", 2, "an export has its target, precision and shapes already"),
        ("run .", 1, "expected the folder of an export"),
    ],
)
def test_a_mistake_gets_a_few_lines(tmp_path, monkeypatch, line, status, message):
    monkeypatch.chdir(saved(tmp_path / "lookup.onnx").parent)
    copied("lookup", tmp_path)
    text = command(line, status)
    assert message in text
    assert len(text.splitlines()) <= 5
    assert not Path("out").exists()
