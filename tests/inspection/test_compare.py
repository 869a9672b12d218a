"""The peer is ONNX Runtime itself, and a mock that takes OpenVINO's place."""

import sys
from pathlib import Path

import onnx
import pytest

from support import onnx_model, random_array, small_network

COMPARE = "--compare --seconds 0 --threads 1"
WRONG = """
import numpy

class Core:
    def compile_model(self, *arguments, **options):
        print("noise")
        return self

    create_infer_request = infer = compile_model

    def to_tuple(self):
        return (numpy.ones((1, 10, 1, 1), "float32"),)
"""


@pytest.fixture
def mock_openvino(tmp_path, monkeypatch):
    def install(source):
        Path(tmp_path, "openvino.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "openvino", raising=False)

    return install


def test_a_peer_is_raced_and_a_missing_one_is_named(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    onnx.save(small_network(("n", 8, 20, 20)), "open.onnx")
    ours, runtime, absent = command(f"bench open.onnx --shape x=2,8,20,20 {COMPARE} --json")["engines"]
    assert (runtime["engine"], runtime["status"]) == ("ONNX Runtime", "ok")
    assert runtime["error"] < 1e-5
    assert runtime["our_speed"] == pytest.approx(runtime["median_ms"] / ours["median_ms"])
    assert (absent["status"], absent["detail"]) == ("missing", "install it with: pip install openvino")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise ValueError('no such\\n<operator>')", "ValueError: no such <operator>"),
        ("raise SystemExit(3)", "it left with status 3"),
    ],
)
def test_a_peer_that_fails_is_reported_and_the_others_go_on(command, mock_openvino, source, reason):
    mock_openvino(source)
    *_, runtime, failed = command(f"bench net.onnx {COMPARE} --html page.html").splitlines()
    assert "agree" in runtime
    assert "failed: " in failed
    assert reason in failed
    assert reason.replace("<", "&lt;").replace(">", "&gt;") in Path("page.html").read_text()


def test_int8_is_raced_against_float32_with_its_error(command, monkeypatch, rng):
    for peer in ("onnxruntime", "openvino"):
        monkeypatch.setitem(sys.modules, peer, None)
    product = onnx.helper.make_node("MatMul", ["x", "w"], ["y"])
    onnx.save(onnx_model([product], {"x": (3, 512)}, weights={"w": random_array(rng, (512, 512))}), "wide.onnx")
    figures, message = command(f"bench wide.onnx --precision int8 {COMPARE} --tolerance 0.001 --json", fails=True)
    in_float = figures["engines"][1]
    assert (in_float["engine"], in_float["status"]) == ("tilewright in float32", "differs")
    assert 0.001 < in_float["error"] < 0.02
    assert "leave out --precision int8" in message


def test_outputs_that_differ_fail_the_command(command, mock_openvino, monkeypatch):
    mock_openvino(WRONG)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    figures, message = command(f"bench net.onnx {COMPARE} --json", fails=True)
    assert [engine["status"] for engine in figures["engines"]] == ["ok", "missing", "differs"]
    assert "differ from those of OpenVINO" in message
