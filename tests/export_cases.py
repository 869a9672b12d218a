"""Small models that between them use all that an export can do, each exported once for a whole run of the tests."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from onnx.helper import make_node

import tilewright as tw
from support import onnx_model, random_array, small_network
from tilewright.runtime import manifest

TABLE = random_array(np.random.default_rng(1), (11, 5))

MODELS = {
    "net": lambda: small_network(("n", 8, "h", "w")),
    "other_net": lambda: small_network(("n", 8, "h", "w"), seed=1),
    # Two inputs that share a size, and an index from data.
    "lookup": lambda: onnx_model(
        [make_node("Gather", ["table", "ids"], ["rows"], "embed"), make_node("Add", ["rows", "bias"], ["y"])],
        {"ids": np.zeros(1, "int64"), "bias": ("n", 5)},
        weights={"table": TABLE},
    ),
    # Two sizes from data, with an output before, between and after them; and no weights.
    "sparse": lambda: onnx_model(
        [
            make_node("Neg", ["x"], ["negated"]),
            make_node("NonZero", ["x"], ["places"]),
            make_node("NonZero", ["places"], ["again"]),
        ],
        {"x": ("n", "m")},
        ["negated", "places", "again"],
    ),
}

_home = tempfile.TemporaryDirectory(prefix="exports-")


@functools.cache
def model(name):
    proto = MODELS[name]()
    if name == "lookup":
        proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    return proto


@functools.cache
def exported(name, target="cpu"):
    """The folder, which tests must not change."""
    folder = Path(_home.name, f"{name}-{target}".replace(":", "-"))
    tw.export(model(name), folder, target, name=name, threads=2)
    return folder


def copied(name, parent):
    return Path(shutil.copytree(exported(name), parent / name))


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def rewrite_manifest(folder, **changes):
    """With a checksum that is right."""
    fields = json.loads((folder / manifest.FILE).read_text())
    del fields["checksum"]
    (folder / manifest.FILE).write_bytes(manifest.encode(fields | changes))


def truncated(data):
    return data[: len(data) // 2]


def altered(data, position=None):
    position = len(data) // 2 if position is None else position
    return data[:position] + bytes([data[position] ^ 1]) + data[position:][1:]
