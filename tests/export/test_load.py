"""`tw.load`."""

import ctypes
import gc
import json
import platform
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from export_cases import TABLE, altered, copied, exported, model, rewrite_manifest, truncated
from support import assert_close, fenced, random_array, run_onnxruntime, run_python
from tilewright import ops
from tilewright.runtime import exported as loading
from tilewright.target import host

LOOKUP = {"ids": np.array([3, -1, 0]), "bias": np.ones((3, 5), "float32")}


def test_it_gives_what_compile_does(rng):
    loaded, compiled = tw.load(exported("net"), threads=3), tw.compile(model("net"), threads=2)
    assert (loaded.inputs, loaded.outputs, loaded.target) == (compiled.inputs, compiled.outputs, compiled.target)
    assert (loaded.threads, loaded.device) == (3, compiled.device)
    for shape in [(1, 8, 3, 3), (2, 8, 41, 19), (0, 8, 5, 5), (3, 8, 4, 7)]:
        feeds = {"x": fenced(random_array(rng, shape))}
        assert_close(loaded.run(feeds)["y"], compiled.run(feeds)["y"], 0)
        if shape[0]:
            assert_close(loaded.run(feeds)["y"], run_onnxruntime(model("net"), feeds)[0])


def test_sizes_from_data_into_new_arrays_or_given_ones(rng):
    loaded = tw.load(str(exported("sparse")))
    for shape, density in [((7, 13), 0.3), ((3, 3), 0), ((0, 4), 1)]:
        x = (rng.random(shape) < density).astype("float32")
        wants = {"negated": -x, "places": np.array(np.nonzero(x)), "again": np.array(np.nonzero(np.nonzero(x)))}
        out = {name: fenced(np.full_like(want, 77)) for name, want in wants.items()}
        loaded.run({"x": x}, out)
        for name, got in loaded.run({"x": x.T.copy().T}).items():
            assert_close(got, wants[name], 0)
            assert_close(out[name], wants[name], 0)
    with pytest.raises(tw.Error, match=r"out\['places'\] must be int64\[2, 3\], got int64\[2, 2\]"):
        loaded.run({"x": np.eye(3, dtype="float32")}, {"places": np.zeros((2, 2), "int64")})


def test_scalars_and_narrow_types(tmp_path):
    x, y = tw.placeholder((), "bfloat16", name="x"), tw.placeholder((3,), "bool", name="y")
    tw.export(tw.Graph([x, y], {"a": ops.add(x, x), "b": ops.logical_not(y)}), tmp_path / "out")
    got = tw.load(tmp_path / "out").run({"x": np.array(1.5, x.dtype.numpy), "y": np.array([True, False, True])})
    assert (got["a"].shape, float(got["a"]), got["b"].tolist()) == ((), 3, [False, True, False])


def test_a_bad_run_is_explained_and_the_model_still_works():
    loaded = tw.load(exported("lookup"))
    for feeds, message in [
        ({"ids": np.array([0, 11, 0])}, "embed.*out of range"),
        ({"ids": np.array([0])}, r"axis 0 should be 1 \(n = 1 from axis 0 of 'ids'\)"),
        ({"ids": np.int32([0, 1, 2])}, "must be int64, got int32"),
    ]:
        with pytest.raises(tw.Error, match=message):
            loaded.run(LOOKUP | feeds)
        assert_close(loaded.run(LOOKUP)["y"], TABLE[LOOKUP["ids"]] + 1)


def test_a_run_that_a_container_has_no_memory_for(monkeypatch):
    loaded = tw.load(exported("net"))
    monkeypatch.setattr(host, "memory_bytes", lambda: 4 << 20)
    with pytest.raises(tw.Error, match=r"cannot allocate \d+ MB for the model's intermediate tensors"):
        loaded.run({"x": np.ones((1, 8, 300, 300), "float32")})
    loaded.run({"x": np.ones((1, 8, 30, 30), "float32")})


def test_threads_share_a_model(rng):
    loaded = tw.load(exported("net"), threads=2)
    feeds = [{"x": random_array(rng, (1 + n % 3, 8, 5 + n, 21))} for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for feed, got in zip(feeds, list(pool.map(loaded.run, feeds)), strict=True):
            assert_close(got["y"], loaded.run(feed)["y"], 0)


def test_it_needs_only_numpy_and_xxhash_and_works_in_a_forked_child():
    script = """
        import os, sys
        before = set(sys.modules)
        import numpy as np, tilewright as tw
        model, feeds = tw.load(sys.argv[1], threads=2), {"x": np.ones((2, 8, 30, 30), "float32")}
        want = model.run(feeds)["y"]
        if not os.fork():
            os._exit(int((model.run(feeds)["y"] != want).any()))
        assert os.wait()[1] == 0
        print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
    """
    imported = {name for name in run_python(script, exported("net")).split() if not name.startswith("_")}
    assert imported == {"numpy", "tilewright", "xxhash"}


def test_a_size_from_data_in_an_export_is_not_confused_with_one_compiled_later(tmp_path):
    (path := tmp_path / "sparse.onnx").write_bytes(model("sparse").SerializeToString())
    run_python("import sys, tilewright as tw; tw.export(*sys.argv[1:])", path, tmp_path / "out")
    script = """
        import sys, numpy as np, tilewright as tw
        for model in tw.load(sys.argv[2]), tw.compile(sys.argv[1]), tw.load(sys.argv[2]):
            assert model.run({"x": np.eye(3, dtype="float32")})["again"].shape == (2, 4)
    """
    run_python(script, path, tmp_path / "out")


def test_a_loaded_model_outlasts_its_folder_and_a_later_export_there(tmp_path, rng):
    feeds, folder = {"x": random_array(rng, (1, 8, 9, 9))}, tmp_path / "out"
    models = {}
    for name in ("net", "other_net"):
        tw.export(model(name), folder)
        models[name] = tw.load(folder)
    shutil.rmtree(folder)
    for name in ("net", "other_net"):
        assert_close(models.pop(name).run(feeds)["y"], run_onnxruntime(model(name), feeds)[0])
        gc.collect()


@pytest.mark.parametrize("file", ["manifest.json", "lookup.weights", "liblookup.so", "lookup.o", "lookup.h"])
@pytest.mark.parametrize("damage", [truncated, altered])
def test_a_damaged_file_is_refused_by_name(tmp_path, file, damage):
    tw.load(folder := copied("lookup", tmp_path))
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(tw.Error, match=rf"{file}.*; copy it again"):
        tw.load(folder)


@pytest.mark.parametrize("file", ["manifest.json", "lookup.weights", "liblookup.so"])
def test_a_missing_file_is_refused_by_name(tmp_path, file):
    (copied("lookup", tmp_path) / file).unlink()
    with pytest.raises(tw.Error, match=rf"{file}.*No such file"):
        tw.load(tmp_path / "lookup")


def test_the_files_for_c_may_be_left_out_and_the_text_of_the_manifest_may_change(tmp_path):
    folder = copied("lookup", tmp_path)
    for file in ("lookup.o", "lookup.h"):
        (folder / file).unlink()
    (folder / "example.c").write_text("mine")
    fields = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(fields, indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert_close(tw.load(folder).run(LOOKUP)["y"], TABLE[LOOKUP["ids"]] + 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"name": "a web app"}', "is not tilewright's"),
        ("[]", "is not tilewright's"),
        ("", "truncated or damaged"),
        ("[" * 100_000, "truncated or damaged"),
        (
            '{"kind": "tilewright export", "format": 3}',
            "format version 3, and this release reads versions up to 2; upgrade",
        ),
        ('{"kind": "tilewright export", "format": 1}', "has been altered"),
    ],
    ids=range(6),
)
def test_a_foreign_manifest(tmp_path, text, message):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(tw.Error, match=message):
        tw.load(tmp_path)


def test_bad_arguments(tmp_path):
    for folder, options, message in [
        (tmp_path / "absent", {}, "expected the folder of an export"),
        (exported("net") / "net.o", {}, "expected the folder of an export"),
        (None, {}, "takes the path of an export's folder, got NoneType"),
        (exported("net"), {"threads": 0}, "threads must be a whole number"),
        (exported("net"), {"device": 0}, "leave out device=0"),
    ]:
        with pytest.raises(tw.Error, match=message):
            tw.load(folder, **options)


@pytest.mark.parametrize(
    ("triple", "machine", "pointer_bytes", "message"),
    [
        ("aarch64-unknown-linux-gnu", "x86_64", 8, "is for aarch64, and this machine is x86_64"),
        ("armv7-unknown-linux-gnueabihf", "aarch64", 8, "is for arm, and this machine is aarch64"),
        ("aarch64-unknown-linux-gnu", "aarch64", 4, "is for aarch64, and this machine is arm"),
        ("armv7-unknown-linux-gnueabihf", "armv7l", 4, None),
        ("armv7-unknown-linux-gnueabihf", "aarch64", 4, None),
        ("aarch64-unknown-linux-gnu", "arm64", 8, None),
    ],
)
def test_the_code_must_be_for_the_architecture_of_the_process(
    tmp_path, monkeypatch, triple, machine, pointer_bytes, message
):
    rewrite_manifest(folder := copied("lookup", tmp_path), triple=triple)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(ctypes, "sizeof", lambda kind: pointer_bytes)
    if message is None:
        tw.load(folder)
    else:
        with pytest.raises(tw.Error, match=message):
            tw.load(folder)


def test_a_plugin_that_is_not_installed_is_named(tmp_path):
    fields = {"target": "tpu", "loader": "tilewright_tpu.runtime:load", "code": {}, "weights": "lookup.weights"}
    plan = json.loads((exported("lookup") / "manifest.json").read_text())["plan"]
    (tmp_path / "manifest.json").write_bytes(loading.manifest.encode(fields | {"plan": plan}))
    with pytest.raises(tw.Error, match="for target 'tpu'; install the plugin tilewright-tpu"):
        tw.load(tmp_path)


def test_no_place_for_a_copy_of_the_library(tmp_path, monkeypatch):
    folder = exported("lookup")
    monkeypatch.setattr(loading, "_libraries", {})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(tw.Error, match=r"its library does not load .*; set TMPDIR"):
        tw.load(folder)
