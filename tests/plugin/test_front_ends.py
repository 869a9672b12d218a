"""A plugin may add a front end and commands. The plugin here is the one in docs/front-ends.md."""

import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest

import tilewright as tw
from support import assert_close, python_blocks, random_array, run_python, small_network
from tilewright.plugin.front_end import FileWithSettings, lazy_constant

FRONT_END, COMMAND = python_blocks("docs/front-ends.md")


@pytest.fixture
def layer(install_plugin, tmp_path, rng):
    """The path of a model in the plugin's format, and its weights."""
    install_plugin("layers", FRONT_END)
    w = random_array(rng, (5, 7)).astype("f2")
    (path := tmp_path / "model.layer").write_bytes(b"LAYR" + np.array(w.shape, "<u4").tobytes() + w.tobytes())
    return path, w


def test_its_files_are_compiled_and_exported(layer, rng, tmp_path):
    (path, w), x = layer, random_array(rng, (3, 7))
    tw.export(path, tmp_path / "out")
    for model in (tw.compile(path), tw.compile(path.read_bytes(), shapes={"x": (3, 7)}), tw.load(tmp_path / "out")):
        assert_close(model.run({"x": x})["y"], x @ w.astype("f").T)
    assert tw.compile(small_network(), "reference").outputs[0].name == "y"


def test_a_hit_imports_no_front_end(layer):
    script = "import sys, tilewright as tw; tw.compile(sys.argv[1]); print('layers' in sys.modules)"
    assert [run_python(script, layer[0]).strip() for _ in range(2)] == ["True", "False"]


def test_two_that_take_one_model_are_named(layer, install_plugin):
    install_plugin("rival", FRONT_END.replace('name="layer"', 'name="rival"'))
    with pytest.raises(tw.Error, match="front ends 'layer' and 'rival' both take this model"):
        tw.compile(layer[0])


def test_settings_reach_the_named_front_end_and_the_key(install_plugin, tmp_path):
    source = """
import tilewright as tw
from tilewright.plugin.front_end import FrontEnd
from tilewright.plugin.onnx import read_onnx

TILEWRIGHT_INTERFACE = 2

def read(file, options):
    return read_onnx(file, options).with_results(lambda y: tw.ops.multiply(y, options.settings["factor"]))

@tw.hookimpl
def tilewright_register(registry):
    registry.add_front_end(FrontEnd(name="scaled", takes="nothing", accepts=lambda model: False, read=read))
"""
    install_plugin("scaled", source)
    text = '<ir_version: 9, opset_import: ["": 17]> net (float[2] x) => (float[2] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "model.onnx")
    x = {"x": np.ones(2, "f")}
    for factor in (2.0, 3.0, 2.0):
        assert tw.compile(FileWithSettings(path, "scaled", {"factor": factor})).run(x)["y"][0] == -factor
    assert tw.compile(path).run(x)["y"][0] == -1
    with pytest.raises(tw.Error, match="no plugin has a front end named 'absent'"):
        tw.compile(FileWithSettings(path, "absent"))
    with pytest.raises(tw.Error, match="setting 'factor' must be a string, a number or None, got list"):
        FileWithSettings(path, "scaled", {"factor": []})


def test_one_may_take_objects_which_are_cached_by_their_graphs(install_plugin, cache_dir):
    source = """
import tilewright as tw
from tilewright.plugin.front_end import FrontEnd

TILEWRIGHT_INTERFACE = 2

def read(factor, options):
    x = tw.placeholder((2,), name="x")
    return tw.Graph([x], {"y": tw.ops.multiply(x, factor)}) if factor else None

@tw.hookimpl
def tilewright_register(registry):
    registry.add_front_end(FrontEnd(name="factor", takes="a float", accepts=lambda x: type(x) is float, read=read))
"""
    install_plugin("factors", source)
    for factor in (2.0, 3.0, 2.0):
        assert tw.compile(factor).run({"x": np.ones(2, "f")})["y"].tolist() == [factor] * 2
    assert len(list(cache_dir.iterdir())) == 2
    with pytest.raises(tw.Error, match=r"front end 'factor' must return a tw\.Graph, but gave NoneType"):
        tw.compile(0.0)
    with pytest.raises(tw.Error, match=r"an onnx\.ModelProto, a float or a tw\.Graph, got int"):
        tw.compile(1)


def test_a_lazy_constant_must_be_what_it_declares():
    x = tw.placeholder((3,))
    y = tw.ops.add(x, lazy_constant((3,), "float32", lambda: np.zeros(2, "f"), "bias"))
    with pytest.raises(tw.Error, match=r"'bias' is declared as float32\[3\], but was read as float32\[2\]"):
        tw.build([x], y)


def test_commands_are_listed_and_run_and_a_broken_one_says_why(layer, install_plugin):
    site = install_plugin("layers", FRONT_END)
    (site / "layer_commands.py").write_text(COMMAND)
    with (site / "tilewright_layers-1.0.dist-info/entry_points.txt").open("a") as file:
        file.write("[tilewright.commands]\ninputs = layer_commands:inputs\nbroken = no_such_module:command\n")

    def tilewright(*arguments):
        return subprocess.run([sys.executable, "-m", "tilewright", *arguments], capture_output=True, text=True)

    assert "List a model's inputs." in tilewright("--help").stdout
    assert tilewright("inputs", str(layer[0])).stdout == "x float32\n"
    broken = tilewright("broken", "--flag")
    assert broken.returncode == 1
    assert "command 'broken' failed to load: ModuleNotFoundError" in broken.stderr
