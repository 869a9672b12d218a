"""Templates that a plugin adds lazily load with the first target that has their key, and their faults are reported."""

import sys

import numpy as np
import pytest

import tilewright as tw
from support import configs, modules_after_a_cpu_compile
from tilewright.dispatch import plugins

BOARD = """
from dataclasses import replace

import tilewright as tw
from tilewright.backends.cpu.processors import describe
from tilewright.plugin.llvm import LLVMCodegen

TILEWRIGHT_INTERFACE = 2
LOADS = []

class Mine(tw.Template, op="dense", target="board", name="mine"):
    def schedule(self, s, work, config):
        pass

class Stray(Mine, target="cpu"):
    pass

@tw.hookimpl
def tilewright_register(registry):
    board = lambda options: replace(describe(options), name="board", keys=("board", "cpu"))
    registry.add_backend(tw.Backend(name="board", summary="", describe=board, codegen=LLVMCodegen()))
    registry.add_templates_lazily("board", templates)

def templates():
    LOADS.append(1)
"""
OTHER = """
import tilewright as tw

TILEWRIGHT_INTERFACE = 2

class Other(tw.Template, op="dense", target="board", name=NAME):
    def schedule(self, s, work, config):
        pass

@tw.hookimpl
def tilewright_register(registry):
"""
EAGERLY = "    registry.add_templates(Other)"
LAZILY = "    registry.add_templates_lazily('board', lambda: [Other])"


def template_of_dense(target):
    x = tw.placeholder((2, 3))
    with configs() as used:
        kernel = tw.build([x], tw.ops.dense(x, tw.constant(np.ones((1, 3), "float32"))), target)
    assert kernel(np.ones((2, 3), "float32")).tolist() == [[3], [3]]
    return next(name for name in used if "/dense/" in name)


def test_they_load_once_and_only_for_a_target_with_their_key(install_plugin):
    install_plugin("board", BOARD + "    return [Mine]")
    assert template_of_dense("cpu").startswith("cpu/")
    assert sys.modules["board"].LOADS == []
    assert [template_of_dense("board") for _ in range(2)] == ["board/dense/mine"] * 2
    assert sys.modules["board"].LOADS == [1]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("import no_such_module", "ModuleNotFoundError: No module named 'no_such_module'"),
        ("return [Mine, Stray]", "template 'cpu/dense/mine' is under another key"),
        ("return [Mine, int]", "must be a tw.Template"),
    ],
)
def test_a_failure_to_load_is_an_error_for_the_plugins_own_target_alone(install_plugin, caplog, fault, message):
    install_plugin("board", f"{BOARD}    {fault}")
    for _ in range(2):
        with pytest.raises(tw.Error, match=f"target 'board' cannot be used.*{message}"):
            template_of_dense("board")
    (line,) = caplog.messages
    assert "plugin 'board' is left out: its templates under 'board' do not load" in line
    assert template_of_dense("cpu").startswith("cpu/")


@pytest.mark.parametrize("adding", [EAGERLY, LAZILY])
@pytest.mark.parametrize("name", ["mine", "other"])
def test_the_plugin_that_loaded_first_wins_a_clash_and_a_tie(install_plugin, adding, name):
    install_plugin("board", BOARD + "    return [Mine]")
    install_plugin("later", f"NAME = {name!r}\n{OTHER}{adding}")
    assert template_of_dense("board") == "board/dense/mine"
    clash = "'board/dense/mine' is registered by both plugin 'board' and plugin 'later'"
    assert (clash in plugins.installed().failures.get("later", "")) == (name == "mine")


def test_a_cpu_compile_imports_nothing_of_the_gpus_or_the_tools():
    loaded = modules_after_a_cpu_compile(only_built_in=True)
    unwanted = ("tilewright.backends.gpu.", "tilewright.tools", "tilewright.testing", "tilewright_")
    assert [name for name in loaded if name.startswith(unwanted)] == ["tilewright.backends.gpu.plugin"]
