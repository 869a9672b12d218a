"""Files as people have them, good and bad."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, onnx_model, random_array, run_onnxruntime, run_python, small_network


def test_a_path_bytes_and_a_proto_give_the_same_model(tmp_path, rng):
    model, feeds, path = small_network(), {"x": random_array(rng, (1, 8, 20, 20))}, tmp_path / "my model [ü].onnx"
    onnx.save(model, path)
    for source in (path, str(path), model.SerializeToString(), model):
        assert_close(tw.compile(source).run(feeds)["y"], run_onnxruntime(model, feeds)[0])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file.*expected the path of an ONNX file"),
        (b"", "empty; expected an ONNX model"),
        (b"just some text\n" * 9, "not an ONNX model"),
        (b"PK\x03\x04" + bytes(99), "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (onnx.numpy_helper.from_array(np.zeros(3)).SerializeToString(), "not an ONNX model"),
    ],
)
def test_a_bad_file_is_named(tmp_path, contents, message):
    if contents is not None:
        (tmp_path / "bad.onnx").write_bytes(contents)
    with pytest.raises(tw.Error, match=f"bad.onnx: .*{message}"):
        tw.compile(tmp_path / "bad.onnx")


def test_a_folder_and_a_number_are_not_models(tmp_path):
    with pytest.raises(tw.Error, match="it is a folder"):
        tw.compile(tmp_path)
    with pytest.raises(tw.Error, match=r"takes an ONNX path.*got int"):
        tw.compile(3)


def test_a_file_cut_anywhere_is_refused():
    whole = onnx_model(
        [make_node("Add", ["x", "w"], ["y"])], {"x": (3,)}, weights={"w": np.ones(3, "f")}
    ).SerializeToString()
    for length in range(1, len(whole)):
        with pytest.raises(tw.Error, match="truncated"):
            tw.compile(whole[:length])


def test_a_file_that_changes_while_it_compiles_is_refused(tmp_path, cache_dir):
    onnx.save(small_network(), path := tmp_path / "m.onnx")
    with pytest.raises(tw.Error, match="changed while it was being compiled"):
        tw.compile(path, progress=lambda *_: onnx.save(small_network(seed=1), path))
    assert not cache_dir.exists()


def test_a_model_outlives_its_file(target, tmp_path, rng):
    onnx.save(small_network(), path := tmp_path / "m.onnx")
    model, feeds = tw.compile(path, target), {"x": random_array(rng, (1, 8, 20, 20))}
    path.write_bytes(b"")
    assert_close(model.run(feeds)["y"], run_onnxruntime(small_network(), feeds)[0])


def test_all_unsupported_operators_are_listed_at_once():
    nodes = [
        make_node("StringNormalizer", ["x"], ["a"], "first"),
        make_node("StringNormalizer", ["a"], ["b"]),
        make_node("Relu", ["b"], ["c"], domain="com.example"),
        make_node("ImageDecoder", ["c"], ["y"]),
    ]
    listed = r"ImageDecoder \(node 3\), StringNormalizer \(node 'first' and 1 more\), com.example.Relu"
    with pytest.raises(tw.Error, match=listed):
        tw.compile(onnx_model(nodes, {"x": (2, 2)}))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Relu", ["nowhere"], {}, "'nowhere' is not an input"),
        ("Relu", ["y"], {}, "'y' is not an input"),
        ("Add", ["x"], {}, "input 1 is missing"),
        ("Add", ["x", "w"], {}, "do not broadcast"),
        ("Relu", ["x"], {"slope": 2.0}, "attribute 'slope' is not supported"),
        ("Conv", ["x", "w"], {"strides": [0, 1]}, "stride must be an integer of at least 1"),
        ("Conv", ["x", "w"], {"strides": 2.0}, "'strides' must be of type ints"),
        ("Conv", ["x", "w"], {"group": 2}, "4 channels, but the weights expect 2 x 4"),
        ("Conv", ["x", "w"], {"dilations": [3, 1]}, "window that spans 7 does not fit axis H"),
        ("Conv", ["x", "w"], {"kernel_shape": [2, 2]}, "kernel_shape"),
        ("MaxPool", ["x"], {}, "'kernel_shape' is missing"),
        ("Softmax", ["x"], {"axis": 4}, "axis 4 is out of range"),
    ],
)
def test_a_bad_node_is_named(op, inputs, attributes, message):
    node = make_node(op, inputs, ["y"], "culprit", **attributes)
    with pytest.raises(tw.Error, match=rf"node 'culprit' \({op}\): .*{message}"):
        tw.compile(onnx_model([node], {"x": (1, 4, 5, 5)}, weights={"w": np.ones((2, 4, 3, 3), "f")}))


def test_weights_shorter_than_their_shape_are_refused(target):
    model = small_network()
    model.graph.initializer[1].raw_data = model.graph.initializer[1].raw_data[:-4]
    with pytest.raises(tw.Error, match=r"tensor 'w2' has 2159 values, but its shape .* needs 2160"):
        tw.compile(model, target).run({"x": np.zeros((1, 8, 20, 20), "f")})


@pytest.mark.parametrize("dtype", [dtype for dtype in tw.DType if not dtype.is_storage_only])
def test_weights_stored_as_numbers_are_read(dtype):
    values = np.array(
        [0, 1, 1] if dtype == "bool" else [0, 3, 1.5 if dtype.is_float else min(dtype.highest, 2**40)], dtype.numpy
    )
    model = onnx_model([make_node("Identity", ["w"], ["y"])], {})
    model.graph.initializer.append(helper.make_tensor("w", helper.np_dtype_to_tensor_dtype(dtype.numpy), [3], values))
    assert_close(tw.compile(model).run({})["y"], values, 0)


def test_external_weights_are_read_and_watched(tmp_path, rng):
    feeds, path = {"x": random_array(rng, (1, 8, 20, 20))}, tmp_path / "model.onnx"
    for seed in (0, 1):  # Only the weights' file differs, so the cache must look at it.
        (tmp_path / "weights.bin").unlink(missing_ok=True)
        onnx.save(small_network(seed=seed), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
        assert_close(tw.compile(path).run(feeds)["y"], run_onnxruntime(small_network(seed=seed), feeds)[0])
    with pytest.raises(tw.Error, match="pass the model's path"):
        tw.compile(path.read_bytes())
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(tw.Error, match=r"'weights\.bin' .* is not there"):
        tw.compile(path)
    path.write_bytes(path.read_bytes().replace(b"weights.bin", b"../ghts.bin"))
    with pytest.raises(tw.Error, match="outside the model's folder"):
        tw.compile(path)


def test_outputs_may_be_inputs_constants_views_or_each_other(target, rng):
    nodes = [
        make_node("Relu", ["x"], ["a"]),
        make_node("Identity", ["a"], ["b"]),
        make_node("Flatten", ["a"], ["c"], axis=0),
    ]
    feeds = {"x": random_array(rng, (2, 3)), "unused": random_array(rng, 2)}
    model = onnx_model(nodes, feeds, ["c", "x", "w", "b", "a"], {"w": np.arange(3)})
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.INT64, [3]))
    outputs, a = tw.compile(model, target).run(feeds), np.maximum(feeds["x"], 0)
    assert list(outputs) == ["c", "x", "w", "b", "a"]
    for got, want in zip(outputs.values(), [a.reshape(1, 6), feeds["x"], np.arange(3), a, a], strict=True):
        assert_close(got, want)
        assert got.flags.owndata


def test_open_sizes_are_chosen_at_each_run_or_fixed_by_shapes(rng):
    model = small_network(("batch", 8, None, "width"))
    compiled = tw.compile(model)
    for shape in [(1, 8, 3, 3), (3, 8, 17, 7), (0, 8, 5, 5)]:
        feeds = {"x": random_array(rng, shape)}
        assert_close(compiled.run(feeds)["y"], tw.compile(model, "reference").run(feeds)["y"])
    with pytest.raises(tw.Error, match=r"node 'second' \(Conv\).*does not fit axis W.*width = 2 from axis 3 of 'x'"):
        compiled.run({"x": np.zeros((1, 8, 5, 2), "f")})
    assert tw.compile(model, shapes={"x": (2, 8, 6, 7)}).outputs[0].shape == (2, 10, 1, 1)
    with pytest.raises(tw.Error, match=r"shapes: input 'x' .*\[2, 9, 6, 7\] does not fit"):
        tw.compile(model, shapes={"x": (2, 9, 6, 7)})
    with pytest.raises(tw.Error, match="no input 'z'; its inputs are x"):
        tw.compile(model, shapes={"z": (1,)})


def test_onnx_can_be_imported_after_us(tmp_path):
    onnx.save(small_network(), tmp_path / "m.onnx")
    script = """
        import sys, tilewright as tw
        assert not {"onnx", "llvmlite", "numpy"} & set(sys.modules)
        tw.compile(sys.argv[1])
        assert "onnx" not in sys.modules
        import onnx
        print(tw.compile(onnx.load(sys.argv[1]), threads=1).outputs[0])
    """
    assert run_python(script, tmp_path / "m.onnx") == "y: float32[1, 10, 1, 1]\n"


def test_names_may_hold_any_characters(target, tmp_path, rng):
    x, y, size = 'in "put"\n/ü:0', "%out\\{}*/\0", "a + b'é"
    onnx.save(
        onnx_model([make_node("Softmax", [x], [y], '"; @\n')], {x: (size, 3)}, [y]), path := tmp_path / "%s é'.onnx"
    )
    data = random_array(rng, (5, 3))
    for _ in ("compiled", "cached"):
        assert_close(tw.compile(path, target).run({x: data})[y], np.exp(data) / np.exp(data).sum(1, keepdims=True))


def test_a_size_of_minus_one_is_open(rng):
    compiled = tw.compile(onnx_model([make_node("Neg", ["x"], ["y"])], {"x": (-1, -1, "?")}))
    assert_close(compiled.run({"x": (x := random_array(rng, (2, 3, 5)))})["y"], -x)


def test_a_float16_model(target, rng):
    model, x = small_network(), random_array(rng, (1, 8, 20, 20), "float16")
    (want,) = run_onnxruntime(model, {"x": x.astype("f")})
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.FLOAT16
    for weight in model.graph.initializer:
        weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight).astype("float16"), weight.name))
    assert_close(tw.compile(model, target).run({"x": x})["y"], want.astype("float16"), 3e-3)


def with_external_weight(**fields):
    model = onnx_model([make_node("Add", ["x", "w"], ["y"], "culprit")], {"x": (3,)})
    weight = model.graph.initializer.add(
        name="w", dims=[3], data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL
    )
    for key, value in fields.items():
        weight.external_data.add(key=key, value=str(value))
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"location": "w.bin", "offset": 8}, "needs 12 bytes"),
        ({"location": "w.bin", "length": 8}, "needs 12 bytes, but has 8"),
        ({"location": "w.bin", "offset": -4}, "not there"),
        ({"location": "w" * 5000}, "not there"),
        ({}, "not there"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"location": "../other.bin"}, "outside the model's folder"),
    ],
)
def test_bad_external_weights_name_their_node(tmp_path, fields, message):
    (folder := tmp_path / "model").mkdir()
    for path in (folder / "w.bin", tmp_path / "other.bin"):
        path.write_bytes(bytes(16))
    (folder / "link.bin").symlink_to(tmp_path / "other.bin")
    (folder / "m.onnx").write_bytes(with_external_weight(**fields))
    with pytest.raises(tw.Error, match=rf"node 'culprit' \(Add\): tensor 'w' .*{message}"):
        tw.compile(folder / "m.onnx")


def test_a_model_and_its_weights_may_both_be_links_into_a_cache(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (folder := tmp_path / "snapshot").mkdir()
    for name, data in (("m.onnx", with_external_weight(location="w.bin")), ("w.bin", np.float32([1, 2, 3]).tobytes())):
        (blobs / name[0]).write_bytes(data)
        (folder / name).symlink_to(blobs / name[0])
    assert tw.compile(folder / "m.onnx").run({"x": np.ones(3, "f")})["y"].tolist() == [2, 3, 4]


def test_a_file_past_2_gb(tmp_path, monkeypatch):
    """Protobuf could not parse it whole. A hole stands for a large weight, and the one in use follows it."""

    def header(field, length):
        return bytes([field << 3 | 2, *(length >> shift & 127 | 128 for shift in range(0, 35, 7)), 0])

    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")
    size, rest = (
        2**31 + 64,
        onnx_model([make_node("Add", ["x", "w"], ["y"])], {"x": (3,)}, weights={"w": np.float32([1, 2, 3])}),
    )
    tensor = TensorProto(name="large", dims=[size], data_type=TensorProto.UINT8).SerializeToString() + header(9, size)
    graph = header(5, len(tensor) + size) + tensor
    with open(tmp_path / "m.onnx", "wb") as file:
        file.write(header(7, len(graph) + size) + graph)
        file.seek(size, 1)
        file.write(rest.SerializeToString())
    assert tw.compile(tmp_path / "m.onnx").run({"x": np.ones(3, "f")})["y"].tolist() == [2, 3, 4]
