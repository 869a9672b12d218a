"""An export is built when it is loaded, perhaps on another device than it was planned for."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from support import assert_close, random_array, run_onnxruntime, small_network
from tilewright import ops
from tilewright.dispatch import plugins
from tilewright_opencl import backend, devices
from tilewright_opencl.plugin import OPENCL


def test_an_export_of_format_1_still_runs(device):
    """The folder is as release 0.1.0 wrote it. Never write it again: later releases must open it as it is."""
    model = tw.load(Path(__file__).with_name("format1"), device=device)
    x, ids = np.arange(45, dtype="float32"), np.array([37, -2])
    got = model.run({"x": x, "ids": ids})
    assert (got["taken"].tolist(), got["sevens"].tolist()) == ([38, 44], [7] * 37)
    with pytest.raises(tw.Error, match="out of range"):
        model.run({"x": x[:4], "ids": ids})


def test_an_export_of_format_1_with_a_branch_in_a_loop_still_runs(device):
    """The folder is as release 0.1.0 wrote it. An iteration appends `x` if its flag is set, and the fifth stops."""
    model = tw.load(Path(__file__).with_name("format1_loop"), device=device)
    x, flags = np.array([0, 7]), np.array([True, False, True, True, False, True])
    for count, copies, iterations in ((3, 3, 3), (0, 1, 0), (9, 4, 5)):
        got = model.run({"x": x, "flags": flags, "count": np.array(count)})
        assert [array.tolist() for array in got.values()] == [[0, 7] * copies, list(range(iterations)), [[1]]]
    with pytest.raises(tw.Error, match=r"node 'loop' \(Loop\): iteration 2: node 'pick'.*out of range"):
        model.run({"x": x, "flags": flags[:2], "count": np.array(3)})


def test_an_export_needs_no_driver_and_runs_on_any_device(tmp_path, monkeypatch, rng):
    with monkeypatch.context() as patch:
        patch.delattr(devices, "api")
        tw.export(small_network(), tmp_path / "export", "opencl")
    feeds = {"x": random_array(rng, (1, 8, 20, 20))}
    for device in ("emulated", "oclgrind"):
        model = tw.load(tmp_path / "export", device=device)
        assert_close(model.run(feeds)["y"], run_onnxruntime(small_network(), feeds)[0])


def test_a_model_with_no_kernels(tmp_path, device):
    tw.export(tw.Graph([tw.placeholder((3,), name="x")], {}), tmp_path / "export", "opencl")
    assert tw.load(tmp_path / "export", device=device).run({"x": np.ones(3, "float32")}) == {}


def test_sub_groups_of_a_size_that_the_device_lacks(tmp_path, monkeypatch):
    describe, x = backend.describe, tw.placeholder((9, 300))
    registry = plugins.installed()
    with_subgroups = replace(
        registry.backend("opencl"), describe=lambda options: replace(describe(OPENCL, options), subgroup_sizes=(16,))
    )
    monkeypatch.setattr(registry, "backend", lambda name: with_subgroups)
    tw.export(tw.Graph([x], ops.softmax(x)), tmp_path / "export", "opencl")
    monkeypatch.setattr(devices, "subgroup_sizes", lambda device: (8,))
    with pytest.raises(tw.LimitError, match="has no sub-groups of 16 threads; export the model again"):
        tw.load(tmp_path / "export", device="emulated")
