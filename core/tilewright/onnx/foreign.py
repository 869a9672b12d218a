"""Tells what a file is, once it has failed to parse as ONNX. A sound ONNX file never gets here."""

import io
import re
import zipfile

from tilewright.dispatch.front_end import Source

_HEAD = 4096
_EXPORT = "export it with torch.onnx.export"
_FROM_WEIGHTS = f"load it into its PyTorch model and {_EXPORT}, or use 'optimum-cli export onnx' on the model's folder"
_UNPACK = "unpack it, and pass the ONNX file in it"
_AS_INPUT = "pass the ONNX file as the model, and arrays as its inputs"
_FROM_KERAS = "load it in Keras, and call model.export('model.onnx', format='onnx')"
_ORIGINAL = "pass the ONNX file that it was made from"
_TO_BINARY = "convert it with onnx.save(onnx.load(path, format='{}'), 'model.onnx')"

_BY_START = [
    (rb"version https://git-lfs", "a Git LFS pointer", "fetch the model with 'git lfs pull'"),
    (rb"....ORTM", "an .ort file, in ONNX Runtime's own format", _ORIGINAL),
    (rb"GGUF", "a GGUF file", "export the model that it was made from, with 'optimum-cli export onnx'"),
    (rb'....\0\0\0\0\{\s*["}]', "a safetensors file of weights", _FROM_WEIGHTS),
    (rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", "a PyTorch checkpoint", _FROM_WEIGHTS),
    (rb"\x80([\x02\x03][c}\](]|[\x04\x05]\x95)", "a Python pickle", "load it, and export the model in it to ONNX"),
    (rb"....ET\d\d", "an ExecuTorch program", f"take the PyTorch model that it was made from, and {_EXPORT}"),
    (rb"....TFL3", "a TensorFlow Lite model", "convert it with 'python -m tf2onnx.convert --tflite'"),
    (rb"\n.{1,5}\n.{2,200}\x12.(Placeholder|Const)", "a TensorFlow graph", "convert it with tf2onnx"),
    (rb"\x89HDF\r\n", "an HDF5 file, as Keras writes", _FROM_KERAS),
    (rb"\x93NUMPY", "a NumPy array", _AS_INPUT),
    (rb"\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ\0|\x28\xb5\x2f\xfd", "a compressed file", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"(?i)\s*<(!doctype html|html)", "a web page", "download the file itself, and not the page that shows it"),
    (rb"\s*(<\?xml[^>]*>\s*)?<net\s", "an OpenVINO model", _ORIGINAL),
    (rb'\s*\{\s*"kind": "tilewright export"', "an export's manifest", "open its folder with tw.load"),
    (rb'\s*\{\s*"ir_?[vV]ersion"', "the JSON text of a model", _TO_BINARY.format("json")),
    (rb"\s*ir_version\s*:", "the protobuf text of a model", _TO_BINARY.format("textproto")),
    (rb"\s*<\s*ir_version\s*:", "the printed text of a model", _TO_BINARY.format("onnxtxt")),
    (rb'\s*\{\s*"', "a JSON file", "pass the model's .onnx file"),
]
"""Each row has a pattern for the start of a file, the kind of file that this shows, and advice for the user."""

_BY_MEMBER = [
    (r"[^/]+/constants\.pkl", "a TorchScript model", f"take the PyTorch model that it was made from, and {_EXPORT}"),
    (
        r"([^/]+/)?(archive_format|serialized_exported_program\.json)",
        "a PyTorch exported program",
        f"load it with torch.export.load, and {_EXPORT}",
    ),
    (r"[^/]+/data\.pkl", "a PyTorch checkpoint", _FROM_WEIGHTS),
    (r"model\.weights\.h5", "a Keras model", _FROM_KERAS),
    (r".*\.onnx", "a zip archive", _UNPACK),
    (r"[^/]+\.npy", "an archive of NumPy arrays", _AS_INPUT),
]
"""Rows of the same form for zip archives. Their patterns match the name of a member."""


def identify(source: Source, origin: str) -> str | None:
    """A message that says what the file is and what to do, or None if it is of no kind that we know."""
    head = bytes(source.read(0, _HEAD))
    if head.startswith(b"PK\x03\x04"):
        names = _members(source)
        found = [row for pattern, *row in _BY_MEMBER if any(re.fullmatch(pattern, name) for name in names)]
        found.append(["a zip archive", _UNPACK])
    else:
        found = [row for pattern, *row in _BY_START if re.match(pattern, head, re.DOTALL)]
    if origin.endswith((".onnx_data", ".data")):  # Bare weights have no mark of their own.
        found.append(["by its name a file of external weights", "pass the .onnx file that goes with it"])
    if not found:
        return None
    kind, way_out = found[0]
    return f"it is {kind}, not an ONNX model; {way_out}"


def _members(source: Source) -> list[str]:
    try:
        with zipfile.ZipFile(_SourceAsFile(source)) as archive:
            return archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
        return []


class _SourceAsFile(io.RawIOBase):
    """A source as a file object, so that an archive's list is read without the rest of it."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._source.size}[whence]
        if position < 0:
            raise OSError("a seek before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        data = bytes(self._source.read(self._position, self._source.size if size < 0 else size))
        self._position += len(data)
        return data
