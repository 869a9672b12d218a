"""Device memory goes back after a huge request. An emulated device's is that of the process, which can be measured."""

import onnx
import pytest

from memory_checks import check_memory, wide_model


@pytest.mark.parametrize("kind", ["plain", "loop"])
def test_memory_follows_the_recent_runs(tmp_path, kind):
    onnx.save(wide_model(kind), tmp_path / "model.onnx")
    checks = ["small_runs_release", "dropping_releases"]
    check_memory(checks, tmp_path / "model.onnx", "opencl", "emulated")
