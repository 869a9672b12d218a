from dataclasses import replace
from importlib.metadata import entry_points

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import tilewright as tw
from support import onnx_model, random_array
from tilewright.backends.cpu.llvm import LLVMCodegen
from tilewright.backends.cpu.processors import describe
from tilewright.dispatch import plugins
from tilewright.plugin.graph import Op, Value, rewrite
from tilewright.tools.inspection.accuracy import distance


class Forgetful(tw.Template, op="dense", target="board", name="forgetful"):
    """It is wrong in one element."""

    def check(self, work):
        if work.inputs[1].shape[0] != 7:
            raise tw.Decline("it takes only seven columns")

    def estimate(self, work):
        return 0.25

    def compute(self, work, config):
        right = work.call.apply(work.inputs)
        return tw.compute(right.shape, lambda i, j: tw.where(tw.equal(7 * i + j, 17), 0, right[i, j]))

    def schedule(self, s, work, config):
        pass


class Dear(Forgetful, name="dear"):
    def estimate(self, work):
        return 3


@pytest.fixture(autouse=True)
def layers(monkeypatch, rng, in_a_folder_with_a_network):
    """Three products, and a target on which the second goes wrong."""
    catalogue = plugins.load(entry_points(group="tilewright"))
    registry = tw.Registry(catalogue, "board")
    board = lambda options: replace(describe(options), name="board", keys=("board", "cpu"))  # noqa: E731
    registry.add_backend(tw.Backend(name="board", summary="", describe=board, codegen=LLVMCodegen()))
    registry.add_templates(Dear, Forgetful)
    monkeypatch.setattr(plugins, "installed", lambda: catalogue)
    nodes = [
        make_node("MatMul", ["x", "u"], ["a"], "/net/one"),
        make_node("Tanh", ["a"], ["b"], "/net/Tanh"),
        make_node("MatMul", ["b", "v"], ["c"], "/net/two"),
        make_node("MatMul", ["c", "w"], ["d"], "/net/three"),
        make_node("Add", ["d", "x"], ["y"], "/net/Add"),
    ]
    weights = {name: random_array(rng, shape) for name, shape in {"u": (6, 9), "v": (9, 7), "w": (7, 6)}.items()}
    onnx.save(onnx_model(nodes, {"x": (5, 6)}, weights=weights), "layers.onnx")


def test_the_fused_graph(command):
    found = command("inspect layers.onnx --json")
    assert [(k["operators"], k["reads"], k["dtype"], k["shape"]) for k in found["kernels"]] == [
        (["dense", "tanh"], ["x"], "float32", [5, 9]),
        (["dense"], ["#0"], "float32", [5, 7]),
        (["dense", "add"], ["#1", "x"], "float32", [5, 6]),
    ]
    assert found["inputs"] == [{"name": "x", "dtype": "float32", "shape": [5, 6]}]
    assert found["outputs"] == [{"name": "y", "dtype": "float32", "shape": [5, 6], "source": "#2"}]
    assert "y: float32[5, 6] = #2" in command("inspect layers.onnx")
    assert "/net/{one (MatMul), Tanh}" in command("inspect layers.onnx")


def test_why_each_template_was_chosen_or_declined(command):
    first, second, _ = (
        {x["name"]: (x["outcome"], x["estimate"], x["reason"]) for x in kernel["why"][0]["candidates"]}
        for kernel in command("inspect layers.onnx -t board --why --json")["kernels"]
    )
    assert first["board/dense/forgetful"] == ("declined", None, "it takes only seven columns")
    assert [name[:10] for name in first if first[name][0] == "chosen"] == ["cpu/dense/"]
    assert second["board/dense/forgetful"] == ("chosen", 0.25, None)
    assert second["board/dense/dear"] == ("passed over", 3, "another costs less")
    assert second["cpu/dense/pack"][0::2] == ("passed over", "another costs less")
    assert "it takes only seven columns" in command("inspect layers.onnx -t board --why -k one")


def test_attention_names_all_its_nodes_or_says_why_it_was_not_gathered(command):
    nodes = [
        make_node("MatMul", ["q", "k"], ["s"], "scores"),
        make_node("Softmax", ["s"], ["p"], "soften"),
        make_node("MatMul", ["p", "v"], ["y"], "blend"),
    ]
    for name, batch in (("whole", 2), ("parts", 1)):
        onnx.save(onnx_model(nodes, {"q": (batch, 4, 4), "k": (batch, 4, 4), "v": (2, 4, 4)}), f"{name}.onnx")
    assert "scores (MatMul), soften (Softmax), blend (MatMul)" in command("inspect whole.onnx")
    assert "the values may have more rows, columns or batches" in command("inspect parts.onnx --why -k scores")


def test_one_kernel_at_each_level(command):
    (kernel,) = command("inspect layers.onnx -k 0 --tree --lowered --code --assembly --json")["kernels"]
    assert "tanh(" in kernel["tree"]
    assert kernel["lowered"].startswith("kernel kernel0(")
    assert "define void @kernel0(" in kernel["code"]
    assert "\nkernel0:" in kernel["assembly"]
    text = command("inspect layers.onnx -k two -k #2 --tree")
    assert [line for line in text.splitlines() if line.startswith("kernel ")] == [
        "kernel 1: /net/two (MatMul)",
        "kernel 2: /net/{three (MatMul), Add}",
    ]


@pytest.mark.parametrize("options", ["", "--precision float16"])
def test_verify_passes_a_right_model(command, options):
    assert "Every kernel matches reference" in command(f"inspect net.onnx --verify {options}")


def test_verify_names_the_wrong_kernel_and_blames_none_after_it(command):
    found, message = command("inspect layers.onnx -t board --verify --json", fails=True)
    assert [kernel["error"] > 1e-4 for kernel in found["kernels"]] == [False, True, False]
    assert found["output_errors"]["y"] > 1e-4
    assert message.startswith("kernel 1 is the first to differ")
    for part in ("element [2, 3] is 0.0", "node '/net/two' (MatMul)", "board/dense/forgetful"):
        assert part in message


@pytest.fixture
def wrong_pass(monkeypatch):
    drop_tanh = rewrite("drop_tanh", Op("tanh", Value("x")))(lambda match: match["x"])
    monkeypatch.setitem(plugins.installed().rewrites, "drop_tanh", drop_tanh)


@pytest.mark.usefixtures("wrong_pass")
def test_verify_only_reports_how_far_a_quantised_models_outputs_are(command):
    nodes = [make_node("Tanh", ["x"], ["t"]), make_node("QuantizeLinear", ["t", "step"], ["y"])]
    onnx.save(onnx_model(nodes, {"x": (50,)}, weights={"step": np.float32(0.1)}), "bytes.onnx")
    assert "as quantising spreads" in command("inspect bytes.onnx --verify")


@pytest.mark.usefixtures("wrong_pass")
def test_verify_tells_a_wrong_pass_from_a_wrong_kernel(command):
    assert "every kernel matches reference, but output 'y'" in command("inspect layers.onnx --verify", fails=True)[1]


@pytest.mark.parametrize(
    ("got", "want", "expected"),
    [
        ([3, 5], [3, 4], 0.2),
        ([3, 5, np.nan, -np.inf], [3, 4, np.nan, -np.inf], 0.2),
        ([3, np.nan], [3, 4], np.inf),
        ([3, 4], [3, np.inf], np.inf),
        ([3], [3, 3], np.inf),
        ([0.5], [0], 0.5),
        ([], [], 0),
        (5, 4, 0.25),
    ],
)
def test_distance(got, want, expected):
    assert distance(np.array(got, np.float32), np.array(want, np.float32)) == pytest.approx(expected)


@pytest.mark.parametrize("unit", [1e-200, 1e200, 3e307])
def test_distance_holds_where_squares_overflow_or_vanish(unit):
    want = unit * np.array([3.0, 4.0] * 50)
    assert distance(unit * np.array([3.0, 5.0] * 50), want) == pytest.approx(0.2)
    assert distance(np.full(100, np.nan), want) == np.inf
