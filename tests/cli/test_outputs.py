"""A command that writes a file loses neither the earlier one nor an input."""

import errno
import os
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx.helper import make_node

from support import onnx_model
from tilewright.tools.cli import command

COMMANDS = {"y.npy": "run model.onnx x.npy -o", "page.html": "bench model.onnx --seconds 0 --html"}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    onnx.save(onnx_model([make_node("Neg", ["x"], ["y"])], {"x": (3,)}), "model.onnx")
    np.save("x.npy", np.float32([1, 2, 3]))


def invoke(line):
    result = CliRunner().invoke(command, line.split())
    return str(result.exception) + result.output


@pytest.mark.parametrize("file", COMMANDS)
def test_a_failed_write_leaves_the_earlier_file(monkeypatch, file):
    def failing(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path(file).write_text("earlier")
    monkeypatch.setattr(os, "fsync", failing)
    assert "cannot write it: No space left" in invoke(f"{COMMANDS[file]} {file}")
    assert Path(file).read_text() == "earlier"
    assert set(os.listdir()) == {"model.onnx", "x.npy", file}


@pytest.mark.parametrize("file", COMMANDS)
def test_a_link_to_the_model_is_refused(file):
    Path(file).symlink_to("model.onnx")
    assert "it is one of the inputs" in invoke(f"{COMMANDS[file]} {file}")
    assert onnx.load("model.onnx").graph.node[0].op_type == "Neg"


def test_a_link_and_permissions_stay():
    Path("private.npy").touch(0o600)
    Path("y.npy").symlink_to("private.npy")
    invoke(f"{COMMANDS['y.npy']} y.npy")
    assert np.load("private.npy").tolist() == [-1, -2, -3]
    assert stat.S_IMODE(os.stat("private.npy").st_mode) == 0o600
