"""docs/backends.md against examples/c99, and that backend on a whole network."""

import re
import shutil

import pytest
from click.testing import CliRunner

import tilewright as tw
from networks import network
from support import ROOT, distance, python_blocks, run_python, small_network
from tilewright.tools.cli import command

EXAMPLE = ROOT / "examples/c99"
SOURCES = {str(path.relative_to(EXAMPLE)): path.read_text() for path in EXAMPLE.glob("src/*/*.py")}


def files_in_the_tutorial():
    found = (re.fullmatch(r"# (\S+)\n(.*)", block, re.DOTALL) for block in python_blocks("docs/backends.md"))
    return dict(match.groups() for match in found if match)


def test_the_tutorial_ends_with_the_example():
    files, name = files_in_the_tutorial(), "src/tilewright_c99/plugin.py"
    imported, added = (block.partition("\n")[2] for block in python_blocks("docs/backends.md")[-2:])
    files[name] = files[name].replace("\nTILEWRIGHT_INTERFACE", f"{imported}\nTILEWRIGHT_INTERFACE") + f"    {added}"
    assert files == {name: text for name, text in SOURCES.items() if not name.endswith("__init__.py")}
    assert (EXAMPLE / "pyproject.toml").read_text() in (ROOT / "docs/backends.md").read_text()
    assert sum(text.count("\n") for text in SOURCES.values()) < 300


def test_the_backend_works_before_it_has_a_template(install_plugin):
    site = install_plugin("c99", module="tilewright_c99.plugin")
    (site / "tilewright_c99").mkdir()
    for name, text in {"src/tilewright_c99/__init__.py": "", **files_in_the_tutorial()}.items():
        (site / name.removeprefix("src/")).write_text(text)
    (site / "tilewright_c99/templates.py").unlink()
    (trial,) = (block for block in python_blocks("docs/backends.md") if not block.startswith("#"))
    assert run_python(trial) == trial.rpartition("# ")[2]


@pytest.fixture
def example(install_plugin):
    shutil.copytree(EXAMPLE / "src", install_plugin("c99", module="tilewright_c99.plugin"), dirs_exist_ok=True)


def test_its_commands_work_on_a_device_with_one_thread(example, tmp_path, monkeypatch):
    monkeypatch.setattr("tilewright.tools.inspection.peaks._STREAMED_BYTES", 1 << 20)
    (file := tmp_path / "model.onnx").write_bytes(small_network().SerializeToString())
    for line, shown in [("inspect --code", "void kernel0"), ("bench --profile --seconds 0", "second (Conv)")]:
        result = CliRunner().invoke(command, [*line.split(), str(file), "--target", "c99"])
        assert result.exit_code == 0, result.output
        assert shown in result.output


def test_it_runs_mobilenetv2(example):
    model, [(feeds, want)] = network("mobilenetv2")
    assert distance(tw.compile(model, "c99").run(feeds)["logits"], want) < 1e-5
