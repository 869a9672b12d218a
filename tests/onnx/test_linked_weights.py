"""External weights behind links: those of a download cache are read, and those that a model brings along are not."""

import os

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import tilewright as tw
from support import onnx_model

MODEL, WEIGHTS = "the model", "the weights"
REPO = "hub/models--owner--name"
SNAPSHOT = f"{REPO}/snapshots/0123"
CLASSIC = {f"{REPO}/blobs/m": MODEL, f"{REPO}/blobs/w": WEIGHTS}
SHARED_WEIGHTS = {"hub/blobs/cd/cd34": WEIGHTS, f"{REPO}/blobs/w": "hub/blobs/cd/cd34"}
SHARED = {"hub/blobs/ab/ab12": MODEL, f"{REPO}/blobs/m": "hub/blobs/ab/ab12", **SHARED_WEIGHTS}


def snapshot(folder, location):
    return {f"{folder}/m.onnx": f"{REPO}/blobs/m", f"{folder}/{location}": f"{REPO}/blobs/w"}


def lay_out(root, location, files):
    """Each path holds the model, the weights, or else a link to another path."""
    model = onnx_model([make_node("Add", ["x", "w"], ["y"])], {"x": (3,)})
    weight = model.graph.initializer.add(name="w", dims=[3], data_type=TensorProto.FLOAT)
    weight.data_location = TensorProto.EXTERNAL
    weight.external_data.add(key="location", value=location)
    contents = {MODEL: model.SerializeToString(), WEIGHTS: np.float32([1, 2, 3]).tobytes()}
    for name, what in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if what in contents:
            path.write_bytes(contents[what])
        else:
            path.symlink_to(os.path.relpath(root / what, path.parent.resolve()))


def assert_opens(path):
    for _ in ("compiled", "cached"):
        assert tw.compile(path).run({"x": np.ones(3, "f")})["y"].tolist() == [2, 3, 4]


@pytest.mark.parametrize("blobs", [CLASSIC, SHARED, CLASSIC | SHARED_WEIGHTS], ids=["classic", "shared", "mixed"])
@pytest.mark.parametrize(("folder", "location"), [(SNAPSHOT, "w.bin"), (f"{SNAPSHOT}/onnx", "data/w.bin")])
def test_a_model_in_the_hub_cache_opens(tmp_path, blobs, folder, location, monkeypatch):
    own_links = {"mine/m.onnx": f"{folder}/m.onnx", f"mine/{location}": f"{folder}/{location}", "current": folder}
    lay_out(tmp_path, location, blobs | snapshot(folder, location) | own_links)
    for each in (folder, "current", "mine"):
        assert_opens(tmp_path / each / "m.onnx")
    monkeypatch.chdir(tmp_path / folder)
    assert_opens("m.onnx")


@pytest.mark.parametrize(
    "files",
    [
        {"a/m.onnx": MODEL, "a/data/w.bin": "a/other.bin", "a/other.bin": WEIGHTS},
        {"a/m.onnx": "b/m.onnx", "a/data": "b/data", "b/m.onnx": MODEL, "b/data/w.bin": WEIGHTS},
        {"a/m.onnx": "b/m.onnx", "b/m.onnx": MODEL, "a/data/w.bin": WEIGHTS},
    ],
    ids=["within the folder", "a mirror of another folder", "only the model"],
)
def test_other_links_that_stay_with_the_model_are_followed(tmp_path, files):
    lay_out(tmp_path, "data/w.bin", files)
    assert_opens(tmp_path / "a/m.onnx")


ESCAPES = {
    "a link": ("a", {"a/m.onnx": MODEL, "a/w.bin": "own/key", "own/key": WEIGHTS}),
    "a link, with a linked model": ("a", {"a/m.onnx": "b/m", "b/m": MODEL, "a/w.bin": "own/key", "own/key": WEIGHTS}),
    "a model planted above": ("a", {"a/m.onnx": "m", "m": MODEL, "a/w.bin": "own/key", "own/key": WEIGHTS}),
    "a model planted beside it, above": ("a", {"a/m.onnx": "m", "m": MODEL, "a/w.bin": "key", "key": WEIGHTS}),
    "a model planted over it": ("a", {"a/m.onnx": "b/m", "b/m": MODEL, "a/w.bin": "b/own/key", "b/own/key": WEIGHTS}),
    "a model link that passes by": (
        "a",
        {"a/m.onnx": "own/step", "own/step": "a/m", "a/m": MODEL, "a/w.bin": "own/w.bin", "own/w.bin": WEIGHTS},
    ),
    "a blob that leads elsewhere": (
        SNAPSHOT,
        CLASSIC | snapshot(SNAPSHOT, "w.bin") | {f"{REPO}/blobs/w": "hub/token", "hub/token": WEIGHTS},
    ),
    "a linked folder of blobs": (
        SNAPSHOT,
        {f"{SNAPSHOT}/m.onnx": MODEL, f"{SNAPSHOT}/w.bin": f"{REPO}/blobs/w", f"{REPO}/blobs": "own", "own/w": WEIGHTS},
    ),
    "a linked store": (
        SNAPSHOT,
        {f"{REPO}/blobs/m": MODEL, f"{REPO}/blobs/w": "hub/blobs/cd/key", "hub/blobs/cd": "own", "own/key": WEIGHTS}
        | snapshot(SNAPSHOT, "w.bin"),
    ),
    "a blob of another repository": (
        SNAPSHOT,
        SHARED | snapshot(SNAPSHOT, "w.bin") | {f"{SNAPSHOT}/w.bin": "hub/blobs/ef/ef56", "hub/blobs/ef/ef56": WEIGHTS},
    ),
}


@pytest.mark.parametrize("escape", ESCAPES)
def test_a_link_to_elsewhere_is_refused_even_if_the_model_is_cached(tmp_path, escape):
    lay_out(tmp_path, "w.bin", {"honest/m.onnx": MODEL, "honest/w.bin": WEIGHTS})
    tw.compile(tmp_path / "honest/m.onnx")
    folder, files = ESCAPES[escape]
    lay_out(tmp_path, "w.bin", files)
    assert (tmp_path / folder / "w.bin").is_file()
    with pytest.raises(tw.Error, match="outside the model's folder"):
        tw.compile(tmp_path / folder / "m.onnx")


@pytest.mark.parametrize("location", ["../../blobs/w", f"{{root}}/{REPO}/blobs/w"])
def test_a_model_in_the_hub_cache_cannot_name_a_path_outside(tmp_path, location):
    lay_out(tmp_path, location.format(root=tmp_path), CLASSIC | snapshot(SNAPSHOT, "w.bin"))
    with pytest.raises(tw.Error, match="outside the model's folder"):
        tw.compile(tmp_path / SNAPSHOT / "m.onnx")


def test_a_loop_of_links_and_a_pipe_are_no_weights(tmp_path):
    lay_out(tmp_path, "w.bin", {"a/m.onnx": MODEL, "a/w.bin": "a/w.bin", "b/m.onnx": MODEL})
    os.mkfifo(tmp_path / "b/w.bin")
    for folder in "ab":
        with pytest.raises(tw.Error, match="is not there"):
            tw.compile(tmp_path / folder / "m.onnx")
