"""What is particular to exports for `cuda`. The suite that all GPU targets take has the rest."""

import json

import numpy as np
import pytest

import tilewright as tw
from support import small_network
from tilewright import ops
from tilewright_cuda import driver


@pytest.fixture
def no_driver(monkeypatch):
    def api():
        raise tw.Error("there is no NVIDIA driver (libcuda.so.1); install one")

    monkeypatch.setattr(driver, "api", api)


@pytest.mark.usefixtures("no_driver")
def test_with_no_card_an_architecture_must_be_named(tmp_path):
    with pytest.raises(tw.Error, match=r"no NVIDIA driver .*; to export without a card, name an architecture"):
        tw.export(small_network(), tmp_path / "export", "cuda")


@pytest.mark.usefixtures("no_driver")
def test_the_files_of_format_1_are_written_with_no_driver_and_no_compiler(tmp_path, monkeypatch):
    x, folder = tw.placeholder((3,), name="x"), tmp_path / "export"
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        tw.export(tw.Graph([x], {"y": ops.relu(x)}), folder, "cuda:sm_90")
    fields = json.loads((folder / "manifest.json").read_text())
    assert (fields["target"], fields["loader"]) == ("cuda:sm_90", "tilewright_cuda.runtime:load")
    assert fields["code"] == {key: f"model.{key}" for key in ("modules", "source", "log", "cubin0")}
    (kernel,) = json.loads((folder / "model.source").read_text())
    assert json.loads((folder / "model.modules").read_text()) == [[kernel]]
    assert " ms" not in (folder / "model.log").read_text()  # A time would differ from one export to the next.
    assert (folder / "model.cubin0").read_bytes().startswith(b"\x7fELF")
    with pytest.raises(tw.Error, match="no NVIDIA driver"):
        tw.load(folder)
    assert tw.load(folder, device="emulated").run({"x": np.float32([-1, 2, 3])})["y"].tolist() == [0, 2, 3]
