"""A model is built from the bytes that were hashed and keeps them, whatever happens to its files."""

import contextlib
import os
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, onnx_model, random_array, run_python
from tilewright.compiler.models import as_graph

WIDTH = 131
"""A square weight of this width is longer than the blocks that a file is hashed in."""
X = random_array(np.random.default_rng(7), (2, WIDTH))
STORAGE = {
    "inside": {},
    "one file": {"save_as_external_data": True, "location": "m.data"},
    "a file each": {"save_as_external_data": True, "all_tensors_to_one_file": False},
}


def weights(version):
    rng = np.random.default_rng(version)
    return {name: random_array(rng, (WIDTH, WIDTH)) / 8 for name in ("v", "w")}


def answer(version):
    return X @ weights(version)["v"] @ weights(version)["w"]


def save(folder, version, storage, is_specialised=False):
    nodes = [make_node("MatMul", ["x", "v"], ["a"]), make_node("MatMul", ["a", "w"], ["y"])]
    inputs = {"x": X}
    if is_specialised:
        nodes[-1].output[0] = "b"
        nodes.append(make_node("Reshape", ["b", "shape"], ["y"]))
        inputs["shape"] = np.array([1, 1])
    folder.mkdir()
    onnx.save(onnx_model(nodes, inputs, weights=weights(version)), folder / "m.onnx", **STORAGE[storage])


def rename(live, new):
    for path in new.iterdir():
        shutil.copy(path, live / "next")
        os.replace(live / "next", live / path.name)


def overwrite(live, new):
    """Leaves each file its inode, its size and its time."""
    for path in new.iterdir():
        before = (live / path.name).stat()
        with open(live / path.name, "r+b") as file:
            file.write(path.read_bytes())
        os.utime(live / path.name, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(live, new):
    for path in live.iterdir():
        os.truncate(path, 100)


def delete(live, new):
    shutil.rmtree(live.resolve())


def swap_link(live, new):
    live.unlink()
    live.symlink_to(new)


def swap_folder(live, new):
    real = live.resolve()
    real.rename(real.with_name("retired"))
    shutil.copytree(new, real)


CHANGES = [rename, overwrite, truncate, delete, swap_link, swap_folder]


def deployed(root, storage, is_specialised=False):
    """Saves versions 1 and 2, and returns a link to a copy of the first."""
    for version in (1, 2):
        save(root / f"v{version}", version, storage, is_specialised)
    shutil.copytree(root / "v1", root / "real")
    (root / "live").symlink_to("real")
    return root / "live"


def once(action):
    """A `progress` that acts at its first call, which comes after the files are hashed and before they are packed."""
    pending = [action]
    return lambda *_: pending and pending.pop()()


def has_to_compile(path):
    reports = []
    model = tw.compile(path, progress=lambda *report: reports.append(report))
    return model, bool(reports)


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_during_a_compile_reaches_neither_the_model_nor_the_cache(tmp_path, storage, change):
    live = deployed(tmp_path, storage)
    is_in_place = change in (overwrite, truncate)
    with pytest.raises(tw.Error, match="changed while") if is_in_place else contextlib.nullcontext():
        model = tw.compile(live / "m.onnx", progress=once(lambda: change(live, tmp_path / "v2")))
        assert_close(model.run({"x": X})["y"], answer(1))
    model, missed = has_to_compile(tmp_path / "v1/m.onnx")
    assert missed == is_in_place
    assert_close(model.run({"x": X})["y"], answer(1))


@pytest.mark.parametrize("storage", STORAGE)
def test_a_change_that_is_undone_before_the_compile_ends_is_noticed(tmp_path, storage, cache_dir, monkeypatch):
    live = deployed(tmp_path, storage)
    read = os.pread

    def read_during_a_deploy(*arguments):
        overwrite(live, tmp_path / "v2")
        data = read(*arguments)
        overwrite(live, tmp_path / "v1")
        return data

    with pytest.raises(tw.Error, match="changed while it was being compiled"):
        tw.compile(live / "m.onnx", progress=once(lambda: monkeypatch.setattr(os, "pread", read_during_a_deploy)))
    assert not cache_dir.exists()


@pytest.mark.parametrize("change", [rename, swap_folder])
def test_a_deploy_between_the_opening_of_two_files_does_not_mix_them(tmp_path, change, monkeypatch):
    live = deployed(tmp_path, "a file each")
    deploy = once(lambda: change(live, tmp_path / "v2"))
    open_file = os.open

    def open_during_a_deploy(path, *arguments, **options):
        if os.path.basename(path) == "w":
            deploy()
        return open_file(path, *arguments, **options)

    monkeypatch.setattr(os, "open", open_during_a_deploy)
    with pytest.raises(tw.Error, match="changed while it was being compiled"):
        tw.compile(live / "m.onnx")


def test_a_change_of_directory_during_a_compile_does_not_move_the_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(deployed(tmp_path, "one file"))
    model = tw.compile("m.onnx", progress=once(lambda: os.chdir(tmp_path / "v2")))
    assert_close(model.run({"x": X})["y"], answer(1))


def test_an_export_has_one_version(tmp_path):
    live = deployed(tmp_path, "one file")
    tw.export(live / "m.onnx", tmp_path / "out", progress=once(lambda: rename(live, tmp_path / "v2")))
    assert_close(tw.load(tmp_path / "out").run({"x": X})["y"], answer(1))
    with pytest.raises(tw.Error, match=r"its file 'm\.data' changed while"):
        tw.export(live / "m.onnx", tmp_path / "other", progress=once(lambda: overwrite(live, tmp_path / "v1")))


@pytest.mark.parametrize("storage", ["inside", "a file each"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_specialised_model_keeps_the_weights_that_it_was_opened_with(target, tmp_path, storage, change):
    live = deployed(tmp_path, storage, is_specialised=True)
    model = tw.compile(live / "m.onnx", target)
    change(live, tmp_path / "v2")
    for shape in ([WIDTH, 2], [1, -1]):
        assert_close(model.run({"x": X, "shape": np.array(shape)})["y"], answer(1).reshape(shape))


@pytest.mark.parametrize("change", [overwrite, delete])
def test_the_reference_target_and_the_graph_for_tuning_keep_their_weights(tmp_path, change):
    live = deployed(tmp_path, "one file")
    model = tw.compile(live / "m.onnx", "reference")
    graph = as_graph(live / "m.onnx", None)
    change(live, tmp_path / "v2")
    assert_close(model.run({"x": X})["y"], answer(1))
    assert_close(tw.compile(graph).run({"x": X})["y"], answer(1))


def stored_everywhere(folder, value):
    """Gives x + 15 * value, or x + 11 * value if `c` is false. Each weight has a file and a kind of place to itself."""

    def stored(name, factor):
        (folder / name).write_bytes(np.full(3, factor * value, "f").tobytes())
        tensor = TensorProto(name=name, dims=[3], data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
        tensor.external_data.add(key="location", value=name)
        return tensor

    def branch(name, nodes, initializers):
        return helper.make_graph(nodes, name, [], [helper.make_empty_tensor_value_info(name)], initializers)

    folder.mkdir(exist_ok=True)
    default = make_node("Constant", [], ["d"])
    default.attribute.add(name="value", ref_attr_name="given", type=onnx.AttributeProto.TENSOR)
    body = [default, make_node("Constant", [], ["k"], value=stored("body", 2)), make_node("Sum", ["d", "k"], ["r"])]
    function = helper.make_function("local", "F", [], ["r"], body, [helper.make_opsetid("", 17)])
    function.attribute_proto.append(helper.make_attribute("given", stored("default", 8)))
    nodes = [
        make_node("Constant", [], ["a"], value=stored("attribute", 1)),
        make_node("F", [], ["b"], domain="local"),
        make_node(
            "If",
            ["c"],
            ["z"],
            then_branch=branch("t", [make_node("Add", ["x", "subgraph"], ["t"])], [stored("subgraph", 4)]),
            else_branch=branch("e", [make_node("Identity", ["x"], ["e"])], []),
        ),
        make_node("Sum", ["a", "b", "z"], ["s"]),
        make_node("Reshape", ["s", "shape"], ["y"]),
    ]
    model = onnx_model(nodes, {"x": (3,), "c": np.array(True), "shape": np.array([1, 1])})
    model.functions.append(function)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_weights_in_subgraphs_attributes_and_functions_are_kept_and_keyed(target, tmp_path):
    models = {value: tw.compile(stored_everywhere(tmp_path / "model", value), target) for value in (1, 10)}
    shutil.rmtree(tmp_path / "model")
    for value, model in models.items():
        for condition, factor in ((True, 15), (False, 11)):
            feeds = {"x": np.zeros(3, "f"), "c": np.array(condition), "shape": np.array([3, 1])}
            assert model.run(feeds)["y"].tolist() == [[factor * value]] * 3


@pytest.mark.parametrize("storage", ["one file", "a file each"])
def test_fine_tunes_of_one_onnx_file_each_have_an_entry(tmp_path, storage):
    deployed(tmp_path, storage)
    assert (tmp_path / "v1/m.onnx").read_bytes() == (tmp_path / "v2/m.onnx").read_bytes()
    for version, expect_miss in [(1, True), (2, True), (1, False), (2, False)]:
        model, missed = has_to_compile(tmp_path / f"v{version}/m.onnx")
        assert missed == expect_miss
        assert_close(model.run({"x": X})["y"], answer(version))


def test_a_damaged_entry_does_not_hide_those_of_other_fine_tunes(tmp_path, cache_dir):
    deployed(tmp_path, "one file")
    for damaged, sound in (("v1", "v2"), ("v2", "v1")):
        shutil.rmtree(cache_dir, ignore_errors=True)
        tw.compile(tmp_path / damaged / "m.onnx")
        (entry,) = cache_dir.iterdir()
        tw.compile(tmp_path / sound / "m.onnx")
        entry.write_bytes(entry.read_bytes().replace(b"m.data", b"n.data"))
        assert not has_to_compile(tmp_path / sound / "m.onnx")[1]


def many_weights(path, count, length, **storage):
    """Saves a model that gives the first element of each weight, times x. Weight n is full of n."""
    nodes = [make_node("Gather", [f"w{n}", "first"], [f"g{n}"]) for n in range(count)]
    nodes += [make_node("Concat", [f"g{n}" for n in range(count)], ["c"], axis=0), make_node("Mul", ["c", "x"], ["y"])]
    model = onnx_model(nodes, {"x": (1,)}, weights={"first": np.array([0])})
    model.graph.initializer.extend(numpy_helper.from_array(np.full(length, n, "f"), f"w{n}") for n in range(count))
    onnx.save(model, path, **storage)


def test_more_files_than_may_be_open_and_a_hit_that_parses_none(tmp_path):
    many_weights(tmp_path / "m.onnx", 130, 300, **STORAGE["a file each"])
    script = """
        import os, resource, sys, numpy as np, tilewright as tw
        resource.setrlimit(resource.RLIMIT_NOFILE, (120, 120))
        y = tw.compile(sys.argv[1]).run({"x": np.ones(1, "f")})["y"]
        assert y.tolist() == list(range(130))
        left_open = [os.path.realpath(f"/proc/self/fd/{n}") for n in range(3, 120)]
        assert not any(path.startswith(os.path.dirname(sys.argv[1])) for path in left_open)
        print(any(name.startswith(("google", "tilewright.onnx", "tilewright.ops")) for name in sys.modules))
    """
    assert [run_python(script, tmp_path / "m.onnx") for _ in range(2)] == ["True\n", "False\n"]
