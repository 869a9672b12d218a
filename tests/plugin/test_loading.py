"""A plugin that cannot be used is named in one line, and the rest work."""

import subprocess
import sys
from importlib.metadata import EntryPoint, entry_points

import numpy as np
import pytest

import tilewright as tw
from tilewright.dispatch import plugins

GOOD = """
import tilewright as tw
from tilewright.plugin.llvm import LLVMCodegen
from tilewright.plugin.onnx import converter

TILEWRIGHT_INTERFACE = 1

def backend(name, **more):
    return tw.Backend(name=name, summary="", describe=print, codegen=LLVMCodegen(), **more)

def operator(name):
    return tw.ops.operator(name)(lambda x: tw.ops.add(x, 1))

@tw.hookimpl
def tilewright_register(registry):
    registry.add_backend(backend(__name__))
"""
FIRST = """
    registry.add_operators(operator("mine.next"))
    registry.add_converters(converter("Next", "com.example")(print))
"""
BOTH = "is registered by both plugin 'first' and plugin 'second'"
BAD = {
    "import no_such_driver": "ModuleNotFoundError: No module named 'no_such_driver'",
    "def (": "SyntaxError: invalid syntax",
    "import sys; sys.exit('no licence')": "SystemExit: no licence",
    "raise OSError('one\\n  two')": "OSError: one two",
    "del TILEWRIGHT_INTERFACE": "it names no version of the plugin interface; set TILEWRIGHT_INTERFACE = 2",
    "TILEWRIGHT_INTERFACE = 3": "it wants version 3 of the plugin interface, and this release has version 2",
    "TILEWRIGHT_INTERFACE = '1'": "it wants version '1' of",
    "TILEWRIGHT_REQUIRES = ('first', 'absent')": "it builds on plugin 'absent', which is left out or not installed",
    "TILEWRIGHT_REQUIRES = 'second'": "it builds on plugin 'second'",
    "del tilewright_register": "it has no tilewright_register function",
    "    raise SystemExit(3)": "SystemExit: 3",
    "    registry.add_backend(backend('host', claims_host=lambda: 1 / 0))": "ZeroDivisionError",
    "    registry.add_backend(backend('first'))": f"target 'first' {BOTH}",
    "    registry.add_operators(operator('mine.next'))": f"operator 'mine.next' {BOTH}",
    "    registry.add_operators(operator('dense'))": "operator 'dense' is built in",
    "    registry.add_operators(operator('conv_chain'))": "operator 'conv_chain' is built in",
    "    registry.add_operators(print)": "must be a function that is marked with @tw.ops.operator()",
    "    registry.add_converters(converter('Next', 'com.example')(print))": f"ONNX operator 'com.example.Next' {BOTH}",
    "    registry.add_converters(converter(print))": "converter takes the names of an operator and a domain",
    "    registry.add_converters(print)": "must be a function that is marked with @tilewright.plugin.onnx.converter",
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_plugin_is_named_in_one_line_and_the_rest_work(install_plugin, caplog, fault):
    for name, source in (("first", GOOD + FIRST), ("second", GOOD + fault), ("third", GOOD)):
        install_plugin(name, source)
    registry = plugins.installed()
    (line,) = caplog.text.splitlines()
    assert "plugin 'second' is left out: " in line
    assert BAD[fault] in line
    assert {"cpu", "first", "third"} <= registry.backends.keys()
    assert "second" not in registry.plugin_of.values()


def test_a_plugin_loads_after_those_that_it_builds_on_or_not_at_all(install_plugin):
    needs = {"early": "late", "late": None, "above": "old", "top": "above", "egg": "hen", "hen": "egg"}
    for name, other in needs.items():
        install_plugin(name, GOOD + f"TILEWRIGHT_REQUIRES = {[other] if other else []}")
    install_plugin("old", GOOD + "TILEWRIGHT_INTERFACE = 0")
    registry = plugins.installed()
    assert [name for name in registry.backends if name in needs] == ["late", "early"]
    assert registry.failures.keys() == {"old", "above", "top", "egg", "hen"}
    x = tw.placeholder((3,))
    assert tw.build([x], tw.ops.add(x, 1))(np.ones(3, "float32")).tolist() == [2, 2, 2]


def test_two_plugins_cannot_share_a_name(install_plugin):
    install_plugin("first", GOOD)
    registry = plugins.load([*entry_points(group="tilewright"), EntryPoint("cpu", "first", "tilewright")])
    assert registry.failures == {"cpu": "both tilewright.backends.cpu.plugin and first have that name; uninstall one"}
    assert registry.plugin_of["cpu"] == "cpu"


def test_the_command_says_it_once_and_goes_on(install_plugin):
    install_plugin("first", GOOD + FIRST)
    install_plugin("second", "import sys; sys.exit(1)")
    done = subprocess.run([sys.executable, "-m", "tilewright", "doctor", "--json"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("plugin 'second' is left out: SystemExit: 1\n")) == (0, 1)
    assert "Traceback" not in done.stderr
    assert "target 'first', operator 'mine.next', ONNX operator 'com.example.Next', 0 templates" in done.stdout
