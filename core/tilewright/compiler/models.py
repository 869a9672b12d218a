"""`tw.compile`: the cache first, and the compiler only if that misses.

`file_models.py` takes a model that is a file. Any other model is read into a graph, and is known by that.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tilewright.compiler import cached, fingerprint
from tilewright.compiler.file_models import FileCompiler, compile_files
from tilewright.compiler.files import ModelFiles
from tilewright.compiler.progress import Progress, reporting
from tilewright.dispatch.front_end import FileWithSettings, ReadOptions
from tilewright.dispatch.front_end import Shapes as Shapes
from tilewright.errors import Error
from tilewright.ir.tensor import as_shape
from tilewright.runtime import cache
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.containers import with_containers
from tilewright.runtime.model import Model
from tilewright.runtime.options import Options, checked_choice
from tilewright.runtime.randomness import checked_seed
from tilewright.runtime.state import StatefulModel, checked_pairs

if TYPE_CHECKING:
    from tilewright.graph import Graph
    from tilewright.graph.divide import Divided

ModelLike: TypeAlias = object
"""A path, bytes, an `onnx.ModelProto`, a `tw.Graph`, or anything that an installed front end accepts."""


def compile(
    model: ModelLike,
    target: str = "cpu",
    *,
    threads: int | None = None,
    shapes: Shapes | None = None,
    device: str | int | None = None,
    precision: str = "float32",
    winograd: bool = True,
    records: str | os.PathLike[str] | None = None,
    state: Mapping[str, str] | None = None,
    state_precision: str = "float32",
    seed: int | None = None,
    progress: Progress | bool | None = None,
) -> Model:
    """Compile an ONNX model (a path, bytes or a `ModelProto`), a `Graph`, or what a plugin's front end reads.

    Every model goes through the cache. `threads` defaults to the physical cores that the process may use. `shapes`
    fixes the open sizes of a model's inputs; any left open are chosen at each run. `device` is where to run, for
    targets that have a choice: an index, a name, or "emulated". With `precision="float16"`, tensors are stored as
    float16, and worked on in float32; with "int8", products are quantised where that is faster. `winograd=False` has
    every convolution do all its multiplications. `records` is a log from `tw.tune` to apply. `state` maps the name of
    each input that lives between runs to that of the output which is its next value, and `state_precision="float16"`
    keeps those that are appended to as float16. With a `seed`, a model with random operators goes through the same
    sequence of values.
    A long compile shows a bar on a terminal, unless `progress` is False, or is a function to report to instead.
    """
    options = Options.checked(target, threads, device, precision, winograd, records)
    options = replace(options, state=checked_pairs({} if state is None else state))
    state_precision = checked_choice("state_precision", state_precision, ["float32", "float16"])
    options = replace(options, state_precision=state_precision)
    seed = checked_seed(seed)
    compiled = _compile(model, options, _checked_shapes(shapes), progress)
    compiled.reseed(seed)
    return StatefulModel(compiled, options.state) if options.state else with_containers(compiled)


def _compile(model: ModelLike, options: Options, shapes: Shapes, progress: Progress | bool | None) -> Model:
    source = as_source(model)
    files = model if source is None else ModelFiles(source)
    if isinstance(files, ModelFiles):
        return compile_files(files, options, _reading(model, shapes), progress)
    with reporting(progress) as report:
        return _graph_through_cache(_read(model, shapes), options, report)


def compile_afresh(
    model: ModelLike, options: Options, shapes: Shapes | None, progress: Progress | None
) -> Artifact | Model:
    """Compile with no cache, and without loading the result."""
    shapes = _checked_shapes(shapes)
    source = as_source(model)
    if source is None:
        with reporting(progress) as report:
            return cached.compiled(_read(model, shapes), options, report)
    with contextlib.closing(ModelFiles(source)) as files:
        return FileCompiler(files, options, _reading(model, shapes), progress).afresh()


def as_graph(model: ModelLike, shapes: Shapes | None) -> Graph | Divided:
    """Read a model. Its files stay in memory, so that the graph's weights can be read at any time."""
    from tilewright.compiler.reading import read_model

    options = _reading(model, _checked_shapes(shapes))
    source = as_source(model)
    if source is None:
        return read_model(model, options)
    with contextlib.closing(ModelFiles(source)) as files:
        graph = read_model(files, options)
        files.hold()
    return graph


def _graph_through_cache(graph: Graph | Divided, options: Options, progress: Progress | None) -> Model:
    from tilewright.compiler.graph_digest import digest_of_graph

    compile_it = functools.partial(cached.compiled, graph, options, progress, is_for_cache=True)
    digest = digest_of_graph(graph) if cache.limit_bytes() else None
    if digest is None:
        logging.getLogger("tilewright").info("the graph is not cached: the cache is off, or the graph has no digest")
        return cached.opened(compile_it(), options)
    key = fingerprint.combine("graph", fingerprint.of_settings(options, {}), digest)
    return cached.through_cache(key, lambda locations: {}, options, compile_it)


def _read(model: object, shapes: Shapes) -> Graph | Divided:
    from tilewright.compiler.reading import read_model

    return read_model(model, ReadOptions(shapes))


def _reading(model: object, shapes: Shapes) -> ReadOptions:
    if isinstance(model, FileWithSettings):
        return ReadOptions(shapes, front_end=model.front_end, settings=dict(model.settings))
    return ReadOptions(shapes)


def _checked_shapes(shapes: Shapes | None) -> Shapes:
    if not isinstance(shapes, Mapping | None):
        raise Error(f"shapes must be a dict such as {{'x': (1, 3, 224, 224)}}, got {shapes!r}")
    return {name: as_shape(shape, f"input '{name}'") for name, shape in (shapes or {}).items()}


def as_source(model: Any) -> Path | bytes | None:
    """Return the path or the bytes of a model that is a file, and None for any other."""
    if isinstance(model, FileWithSettings):
        model = model.path
    if isinstance(model, str | os.PathLike):
        return Path(os.fsdecode(model))
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if "onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto):
        try:
            return bytes(model.SerializeToString())
        except (ValueError, sys.modules["google.protobuf.message"].EncodeError):
            raise Error("the model is too large for protobuf; save it with external data, and pass its path") from None
    return None
