import json
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from support import onnx_model


@pytest.fixture
def planted(install_plugin):
    """Installs planted.py as a plugin, for this process and for those that it starts."""
    install_plugin("planted", Path(__file__).with_name("planted.py").read_text())


@pytest.fixture
def layer(tmp_path):
    """An ONNX file: relu, then a dense layer with a bias, for any number of rows."""
    rng, path = np.random.default_rng(0), tmp_path / "layer.onnx"
    nodes = [
        helper.make_node("Relu", ["x"], ["a"], "gate"),
        helper.make_node("MatMul", ["a", "w"], ["b"], "product"),
        helper.make_node("Add", ["b", "bias"], ["y"], "shift"),
    ]
    weights = {"w": rng.standard_normal((37, 45), np.float32), "bias": rng.standard_normal(45, np.float32)}
    path.write_bytes(onnx_model(nodes, {"x": ("rows", 37)}, weights=weights).SerializeToString())
    return path


@pytest.fixture
def log(tmp_path):
    return tmp_path / "tuned.jsonl"


@pytest.fixture
def lines(log):
    """Reads the log's whole lines."""
    return lambda: [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []
