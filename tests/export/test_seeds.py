"""A model with random operators, as an export and through the commands."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx.helper import make_node

import tilewright as tw
from c_programs import build, check
from support import onnx_model
from tilewright.tools.cli import command

X = {"x": np.float32([1, 2, 3, 4])}
PROGRAM = """
#include <stdio.h>
#include "noise.h"

int main(int argc, char** argv) {
  float x[4] = {1, 2, 3, 4}, y[4], z[4];
  noise_model* model;
  noise_tensor inputs[NOISE_INPUTS] = {{x, sizeof x, 1, {4}}};
  noise_tensor outputs[2] = {{y, sizeof y, 0, {0}}, {z, sizeof z, 0, {0}}};
  if (argc != 2 || noise_open(argv[1], 2, &model)) return 1;
  for (int n = 0; n < 3; n++) {
    if (n == 1 && noise_run_seeded(model, inputs, outputs, NULL, 8, 1)) return 2;
    if (n != 1 && noise_run(model, inputs, outputs, NULL)) return 3;
    fwrite(y, sizeof y, 1, stdout);
  }
  noise_close(model);
  return noise_run(NULL, inputs, outputs, NULL) != NOISE_BAD_ARGUMENT;
}
"""


@pytest.fixture
def path(tmp_path):
    nodes = [make_node("RandomUniformLike", ["x"], ["y"]), make_node("Neg", ["x"], ["z"])]
    onnx.save(onnx_model(nodes, {"x": ["n"]}, ["y", "z"]), tmp_path / "noise.onnx")
    return tmp_path / "noise.onnx"


def two_runs(model):
    return np.array([model.run(X)["y"] for _ in range(2)])


def invoke(*words):
    result = CliRunner().invoke(command, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def from_c(folder):
    """The first run, run 1 of seed 8, and the second run."""
    program = build(PROGRAM, [folder], folder.parent / "program")
    return np.frombuffer(check([program, folder / "noise.weights"]), "float32").reshape(3, 4)


def test_a_seeded_export_gives_the_runs_of_a_compile_from_python_and_from_c(path, tmp_path):
    sevens, eights = (two_runs(tw.compile(path, "reference", seed=seed)) for seed in (7, 8))
    invoke("export", path, "--seed", 7, "-o", tmp_path / "out")
    model = tw.load(tmp_path / "out")
    assert [info.name for info in model.inputs] == ["x"]
    np.testing.assert_array_equal(two_runs(model), sevens)
    np.testing.assert_array_equal(from_c(tmp_path / "out"), [sevens[0], eights[1], sevens[1]])

    np.savez(tmp_path / "x.npz", **X)
    for source in (path, tmp_path / "out"):
        invoke("run", source, tmp_path / "x.npz", "--seed", 8, "-o", tmp_path / "y.npz")
        with np.load(tmp_path / "y.npz") as results:
            np.testing.assert_array_equal(results["y"], eights[0])


def test_an_export_with_no_seed_never_repeats(path, tmp_path):
    tw.export(path, tmp_path / "out")
    rows = [row for _ in range(2) for row in (*two_runs(tw.load(tmp_path / "out")), *from_c(tmp_path / "out")[::2])]
    assert len({row.tobytes() for row in rows}) == 8


@pytest.mark.long
def test_random_kernels_are_verified(path):
    found = json.loads(invoke("inspect", path, "--verify", "--json"))
    assert ([info["name"] for info in found["inputs"]], found["fault"]) == (["x"], None)


@pytest.mark.long
def test_a_race_compares_only_the_outputs_that_are_not_random(path):
    found = json.loads(invoke("bench", path, "--compare", "--profile", "--seed", 1, "--seconds", 0, "--json"))
    _, theirs, *_ = found["engines"]
    assert (theirs["status"], theirs["error"]) == ("random", 0)
    assert theirs["detail"].startswith("1 of them change")
