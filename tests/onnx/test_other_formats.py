"""A sound file of another kind is named for what it is, with a way out."""

import gzip
import io
import json
import lzma
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx.helper import make_node

import tilewright as tw
from support import onnx_model
from tilewright.tools.cli import command

MODEL = onnx_model([make_node("Add", ["x", "w"], ["y"])], {"x": (3,)}, weights={"w": np.float32([1, 2, 3])})
TORCH_MAGIC = 0x1950A86A20F9469CFC6C


def written(write, *arguments):
    write(file := io.BytesIO(), *arguments)
    return file.getvalue()


def zipped(file, *names):
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            archive.writestr(name, b"contents")


def tarred(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.onnx"))


def safetensors(header_length):
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    return struct.pack("<Q", header_length) + header.ljust(header_length) + bytes(4)


FILES = {
    "gguf": (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "GGUF file.*optimum-cli"),
    "safetensors": (safetensors(64), "safetensors.*torch.onnx.export"),
    "safetensors that starts as ONNX does": (safetensors(0x108), "safetensors"),
    "torch": (written(zipped, "m/data.pkl", "m/data/0", "m/version"), "PyTorch checkpoint.*torch.onnx.export"),
    "legacy torch": (pickle.dumps(TORCH_MAGIC, 2), "PyTorch checkpoint"),
    "legacy torch in frames": (pickle.dumps(TORCH_MAGIC, 4), "PyTorch checkpoint"),
    "torchscript": (written(zipped, "m/data.pkl", "m/code/__torch__.py", "m/constants.pkl"), "TorchScript"),
    "pt2": (written(zipped, "m/models/model.json", "m/archive_format"), "exported program.*torch.export.load"),
    "pickle": (pickle.dumps({"w": [1.0]}), "Python pickle"),
    "tflite": (b"\x1c\0\0\0TFL3" + bytes(24), "TensorFlow Lite.*tf2onnx"),
    "tensorflow": (b"\n\x10\n\x01x\x12\x0bPlaceholder", "TensorFlow graph.*tf2onnx"),
    "hdf5": (b"\x89HDF\r\n\x1a\n" + bytes(24), "HDF5"),
    "keras": (written(zipped, "config.json", "model.weights.h5"), "Keras model"),
    "npy": (written(np.save, np.ones(3)), "NumPy array.*inputs"),
    "npz": (written(np.savez, np.ones(3)), "NumPy arrays"),
    "gzip": (gzip.compress(MODEL.SerializeToString(), mtime=0), "compressed file.*unpack"),
    "xz": (lzma.compress(MODEL.SerializeToString()), "compressed file"),
    "zip": (written(zipped, "input.npy", "model.onnx"), "zip archive.*unpack"),
    "tar": (written(tarred), "tar archive.*unpack"),
    "html": (b"\n<!DOCTYPE html>\n<html></html>", "web page"),
    "json": (b'{\n  "model_type": "bert"\n}', "JSON file"),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_is_known_by_its_contents(tmp_path, kind):
    contents, message = FILES[kind]
    (tmp_path / "m.onnx").write_bytes(contents)
    for model in (tmp_path / "m.onnx", contents):
        with pytest.raises(tw.Error, match=message) as refusal:
            tw.compile(model)
        assert "damaged" not in str(refusal.value)


def test_every_entry_point_names_an_ort_file(tmp_path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = path = str(tmp_path / "m.ort")
    onnxruntime.InferenceSession(MODEL.SerializeToString(), options)
    message = "ONNX Runtime's own format, not an ONNX model; pass the ONNX file"
    for enter in (tw.compile, tw.InferenceSession, lambda model: tw.export(model, tmp_path / "out")):
        with pytest.raises(tw.Error, match=message):
            enter(path)
    for name, *rest in (["run"], ["bench"], ["inspect"], ["tune", "--log", str(tmp_path / "log")]):
        assert message in str(CliRunner().invoke(command, [name, path, *rest]).exception)


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize("form", ["json", "textproto", "onnxtxt"])
def test_the_way_out_for_a_model_as_text_works(tmp_path, form):
    model = onnx_model([make_node("Neg", ["x"], ["y"])], {"x": (3,)})
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    onnx.save(model, path := tmp_path / "text", format=form)
    with pytest.raises(tw.Error, match=f"text of a model.*format='{form}'"):
        tw.compile(path)
    onnx.save(onnx.load(path, format=form), tmp_path / "model.onnx")
    assert tw.compile(tmp_path / "model.onnx", "reference").run({"x": np.ones(3, "f")})["y"].tolist() == [-1] * 3


def test_external_weights_and_folders_point_to_the_model(tmp_path):
    (tmp_path / "m.onnx.data").write_bytes(np.float32([1, 2, 3]).tobytes())
    onnx.save(MODEL, tmp_path / "m.onnx")
    with pytest.raises(tw.Error, match=r"external weights.*pass the \.onnx file"):
        tw.compile(tmp_path / "m.onnx.data")
    with pytest.raises(tw.Error, match=r"it is a folder; pass the ONNX file in it, such as .*m\.onnx"):
        tw.compile(tmp_path)
    tw.export(MODEL, tmp_path / "out")
    with pytest.raises(tw.Error, match=r"it is a folder.*tw\.load"):
        tw.compile(tmp_path / "out")


@pytest.mark.parametrize("producer", ["ORTM", "TFL3"])
def test_a_sound_model_that_has_the_mark_and_the_name_of_another_kind_compiles(tmp_path, producer):
    model = onnx.ModelProto.FromString(MODEL.SerializeToString())
    model.producer_name = producer
    assert model.SerializeToString()[4:8] == producer.encode()
    (tmp_path / "m.data").write_bytes(model.SerializeToString())
    assert tw.compile(tmp_path / "m.data", "reference").run({"x": np.ones(3, "f")})["y"].tolist() == [2, 3, 4]
