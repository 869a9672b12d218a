"""Plugins that add no target: an operator with its ONNX import, and a better template. The first is the docs' own."""

import shutil
import sys

import numpy as np
import pytest
from onnx import helper

import tilewright as tw
from support import assert_close, onnx_model, python_blocks, random_array, run_python
from tilewright import testing

MINE, STAGED = python_blocks("docs/plugins.md")
OTHERS = """
import tilewright as tw
from tilewright.plugin.onnx import converter

TILEWRIGHT_INTERFACE = 1

@tw.ops.operator("mine.shift", elementwise=True)
def shift(x: tw.Tensor, by: float):
    return tw.compute(x.shape, lambda *at: x[at] + by)

@tw.hookimpl
def tilewright_register(registry):
    registry.add_operators(shift)
    registry.add_converters(
        converter("Shift", "com.example")(lambda node: shift(node[0], node.opset)),
        converter("Halves")(lambda node: tuple(tw.ops.multiply(node[0], k) for k in (0.5, int(node.values(1))))),
        converter("Gelu", "com.microsoft")(lambda node: shift(node[0], 10)),
        converter("Softsign")(lambda node: shift(node[0], 200)),
        converter("Sign", "ai.onnx")(lambda node: shift(node[0], 3000)),
        converter("Raises", "com.example")(lambda node: {}["key"]),
        converter("Forgets", "com.example")(lambda node: None),
    )
"""
BETTER = """
import tilewright as tw
from tilewright.plugin import cpu

TILEWRIGHT_INTERFACE = 1
used = []

class Narrow(cpu.Dense, name="narrow"):
    def check(self, work):
        if work.inputs[1].shape[0] > 8:
            raise tw.Decline("it is for few columns")

    def estimate(self, work):
        return 0.5

    def schedule(self, s, work, config):
        used.append(work.inputs[1].shape[0])
        super().schedule(s, work, config)

@tw.hookimpl
def tilewright_register(registry):
    registry.add_templates(Narrow)
"""


def custom(op, inputs=("x",), outputs=("y",), **attributes):
    return helper.make_node(op, inputs, outputs, "here", domain="com.example", **attributes)


def model_of(nodes, shape=("n", 5), version=1, **more):
    model = onnx_model(nodes, {"x": shape}, **more)
    model.opset_import.extend([helper.make_opsetid("com.example", version)] if version else [])
    return model


@pytest.fixture
def centres(rng):
    return random_array(rng, (5, 19))


@pytest.fixture
def file(tmp_path, centres):
    nodes = [custom("Distance", ["x", "c"], ["d"], scale=0.5), helper.make_node("Neg", ["d"], ["y"])]
    (tmp_path / "model.onnx").write_bytes(model_of(nodes, weights={"c": centres}).SerializeToString())
    return tmp_path / "model.onnx"


def test_a_new_operator_goes_from_a_file_to_the_right_answer(install_plugin, file, centres, target, rng):
    with pytest.raises(tw.Error, match=r"unsupported operators: com\.example\.Distance .* a plugin can add others"):
        tw.compile(file, target)
    install_plugin("mine", MINE)
    model = tw.compile(file, target)
    for rows in (1, 7):
        x = random_array(rng, (rows, 5))
        assert_close(model.run({"x": x})["y"], -0.5 * np.abs(x[:, :, None] - centres).sum(1))


def test_its_template_is_chosen_and_passes_the_kit(install_plugin, file):
    install_plugin("mine", MINE)
    assert "by_row" in run_python("from tilewright.tools.cli import main; main()", "inspect", file, "--json")
    for case in testing.cases("cpu", only="template/cpu/mine.distance", samples=3, strict=True):
        case.run()


def test_the_cache_follows_the_plugin(install_plugin, file, centres):
    script = """
        import sys, numpy as np, tilewright as tw
        try:
            print(tw.compile(sys.argv[1]).run({"x": np.zeros((1, 5), "f")})["y"][0, 0], "mine" in sys.modules)
        except tw.Error as problem:
            print(problem)
    """
    for source, factor, compiles in [(MINE, -0.5, True), (MINE, -0.5, False), (MINE.replace("* sc", "/ sc"), -2, True)]:
        site = install_plugin("mine", source)
        value, imported = run_python(script, file).split()
        assert (float(value), imported) == (pytest.approx(factor * np.abs(centres[:, 0]).sum(), 1e-5), str(compiles))
    shutil.rmtree(site)
    assert "unsupported operators" in run_python(script, file)


def test_converters_see_their_own_opset_and_may_give_several_outputs(install_plugin, target, rng):
    install_plugin("others", OTHERS)
    x = random_array(rng, (3, 5))
    alone = model_of([custom("Shift")], version=3)
    del alone.opset_import[0]
    assert_close(tw.compile(alone, target).run({"x": x})["y"], x + 3)
    two = model_of([helper.make_node("Halves", ["x", "k"], ["y", "z"])], outputs=["y", "z"], weights={"k": 3})
    assert_close(np.stack([*tw.compile(two, target).run({"x": x}).values()]), np.stack([x / 2, x * 3]))


def test_a_plugins_converter_comes_before_a_built_in_one(install_plugin, rng):
    install_plugin("others", OTHERS)
    nodes = [
        helper.make_node("Gelu", ["x"], ["a"], domain="com.microsoft"),
        helper.make_node("Softsign", ["a"], ["b"]),
        helper.make_node("Sign", ["b"], ["y"]),
    ]
    model = model_of(nodes)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    x = random_array(rng, (3, 5))
    assert_close(tw.compile(model, "reference").run({"x": x})["y"], x + 3210)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (model_of([custom("Shift", mode=1)]), r"node 'here' \(Shift\): its attribute 'mode' is not supported"),
        (model_of([custom("Shift", [])]), "its input 0 is missing"),
        (model_of([custom("Shift")], version=None), "the model names no version of its domain"),
        (model_of([custom("Raises")]), r"node 'here' .* the converter of plugin 'others' failed \(KeyError: 'key'\)"),
        (model_of([custom("Forgets")]), "the converter of plugin 'others' must give a tensor .*, not None"),
        (model_of([custom("Distance")]), "unsupported operators: .*; plugin 'mine' failed to load: it wants version 7"),
    ],
)
def test_a_bad_node_or_converter_is_named(install_plugin, model, message):
    install_plugin("others", OTHERS)
    install_plugin("mine", MINE + "TILEWRIGHT_INTERFACE = 7")
    with pytest.raises(tw.Error, match=message):
        tw.compile(model)


def test_a_better_template_for_anothers_target_is_chosen_where_it_accepts(install_plugin, rng):
    install_plugin("better", BETTER)
    x, weights = random_array(rng, (3, 5)), {"a": random_array(rng, (5, 21)), "b": random_array(rng, (21, 7))}
    nodes = [helper.make_node("MatMul", ["x", "a"], ["t"]), helper.make_node("MatMul", ["t", "b"], ["y"])]
    assert_close(tw.compile(model_of(nodes, weights=weights)).run({"x": x})["y"], x @ weights["a"] @ weights["b"])
    assert set(sys.modules["better"].used) == {7}


@pytest.mark.parametrize("is_constant", [True, False])
def test_the_template_with_stages_in_the_docs_is_right(install_plugin, rng, is_constant):
    install_plugin("staged", STAGED)
    data = [random_array(rng, (3, 5)), random_array(rng, (19, 5))]
    x = tw.placeholder((3, 5))
    w = tw.constant(data[1]) if is_constant else tw.placeholder((19, 5))
    inputs = [x] if is_constant else [x, w]
    kernel = tw.build(inputs, tw.ops.dense(x, w), template="transposed")
    assert_close(kernel(*data[: len(inputs)]), data[0] @ data[1].T)
