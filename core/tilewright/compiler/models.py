"""`tw.compile`: the cache first, and the compiler only if that misses.

A model that is a file is known by its bytes, so a hit imports neither its front end nor the compiler. Any other model
is read into a graph, and is known by that.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tilewright.compiler import fingerprint
from tilewright.compiler.files import ModelFiles
from tilewright.compiler.progress import Progress, reporting
from tilewright.dispatch.front_end import ReadOptions
from tilewright.dispatch.front_end import Shapes as Shapes
from tilewright.errors import Error
from tilewright.ir.tensor import as_shape
from tilewright.runtime import cache
from tilewright.runtime.artifact import Artifact, Stale
from tilewright.runtime.model import Model
from tilewright.runtime.options import Options
from tilewright.runtime.randomness import checked_seed
from tilewright.runtime.state import StatefulModel, checked_pairs, require_pairs
from tilewright.runtime.undecided import Undecided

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
    seed: int | None = None,
    progress: Progress | bool | None = None,
) -> Model:
    """Compile an ONNX model (a path, bytes or a `ModelProto`), a `Graph`, or what a plugin's front end reads.

    Every model goes through the cache. `threads` defaults to the physical cores that the process may use. `shapes`
    fixes the open sizes of a model's inputs; any left open are chosen at each run. `device` is where to run, for
    targets that have a choice: an index, a name, or "emulated". With `precision="float16"`, tensors are stored as
    float16, and worked on in float32. `winograd=False` has every convolution do all its multiplications. `records` is
    a log from `tw.tune` to apply. `state` maps the name of each input that lives between runs to that of the output
    which is its next value. With a `seed`, a model with random operators goes through the same sequence of values.
    A long compile shows a bar on a terminal, unless `progress` is False, or is a function to report to instead.
    """
    options = Options.checked(target, threads, device, precision, winograd, records)
    options = replace(options, state=checked_pairs({} if state is None else state))
    seed = checked_seed(seed)
    compiled = _compile(model, options, _checked_shapes(shapes), progress)
    compiled.reseed(seed)
    return StatefulModel(compiled, options.state) if options.state else compiled


def _compile(model: ModelLike, options: Options, shapes: Shapes, progress: Progress | bool | None) -> Model:
    files = model if isinstance(model, ModelFiles) else None
    if (source := as_source(model)) is not None:
        files = ModelFiles(source)
    if files is None:
        with reporting(progress) as report:
            return _graph_through_cache(_read(model, shapes, options), options, report)
    with contextlib.closing(files):
        try:
            return _files_through_cache(files, progress, options, shapes)
        except Undecided as need:
            from tilewright.compiler.specialising import Specialising

            files.hold()
            require_pairs(need.declared, options.state)
            # A run may use any of its variants, so its state is fed back, and is not updated in place.
            stateless = replace(options, state=())
            return Specialising(need, functools.partial(_files_through_cache, files, progress), stateless, shapes)


def compile_afresh(
    model: ModelLike, options: Options, shapes: Shapes | None, progress: Progress | None
) -> Artifact | Model:
    """Compile with no cache, and without loading the result."""
    shapes = _checked_shapes(shapes)
    source = as_source(model)
    with reporting(progress) as report:
        if source is None:
            return _compile_graph(_read(model, shapes, options), options, report)
        with contextlib.closing(ModelFiles(source)) as files:
            return _compile_files(files, options, shapes, report)


def as_graph(model: ModelLike, shapes: Shapes | None) -> Graph | Divided:
    """Read a model. Its files stay in memory, so that the graph's weights can be read at any time."""
    from tilewright.compiler.reading import read_model

    options = ReadOptions(_checked_shapes(shapes))
    source = as_source(model)
    if source is None:
        return read_model(model, options)
    with contextlib.closing(ModelFiles(source)) as files:
        graph = read_model(files, options)
        files.hold()
    return graph


def opened(result: Artifact | Model, options: Options) -> Model:
    return result.open(options.device) if isinstance(result, Artifact) else result


def _files_through_cache(
    files: ModelFiles, progress: Progress | bool | None, options: Options, shapes: Shapes
) -> Model:
    key = fingerprint.combine("file", fingerprint.of_settings(options, shapes), files.model.digest)
    with reporting(progress) as report:
        return _through_cache(key, files.digests, options, lambda: _compile_files(files, options, shapes, report))


def _graph_through_cache(graph: Graph | Divided, options: Options, progress: Progress | None) -> Model:
    from tilewright.compiler.graph_digest import digest_of_graph

    compile_it = functools.partial(_compile_graph, graph, options, progress)
    digest = digest_of_graph(graph) if cache.limit_bytes() else None
    if digest is None:
        logging.getLogger("tilewright").info("the graph is not cached: the cache is off, or the graph has no digest")
        return opened(compile_it(), options)
    key = fingerprint.combine("graph", fingerprint.of_settings(options, {}), digest)
    return _through_cache(key, lambda locations: {}, options, compile_it)


def _through_cache(
    key: str,
    digests: Callable[[Iterable[str]], Mapping[str, str]],
    options: Options,
    compile_it: Callable[[], Artifact | Model],
) -> Model:
    """Open the cache's entry for a key, or else compile and store one. `digests` is as for `cache.load`."""
    artifact = cache.load(key, digests)
    if artifact is not None:
        with contextlib.suppress(Stale):
            cached = artifact.open(options.device)
            artifact.warn()
            return cached
    del artifact
    result = compile_it()
    if isinstance(result, Artifact):
        cache.store(key, result)
    return opened(result, options)


def _compile_files(files: ModelFiles, options: Options, shapes: Shapes, progress: Progress | None) -> Artifact | Model:
    with _collecting_afterwards():
        try:
            result = _compile_graph(_read_files(files, options, shapes), options, progress)
        finally:
            files.require_unchanged()
    return replace(result, sources=files.digests(files.named)) if isinstance(result, Artifact) else result


def _read_files(files: ModelFiles, options: Options, shapes: Shapes) -> Graph | Divided:
    from tilewright.dispatch import plugins

    backend, _ = plugins.installed().resolve(options)
    graph = _read(files, shapes, options)
    # An interpreter needs the weights at every run. Otherwise they stay in the file until they are packed.
    if backend.interpreter is not None:
        files.hold()
    return graph


def _read(model: object, shapes: Shapes, options: Options) -> Graph | Divided:
    from tilewright.compiler.reading import read_model

    return read_model(model, ReadOptions(shapes, options.values))


def _compile_graph(graph: Graph | Divided, options: Options, progress: Progress | None) -> Artifact | Model:
    from tilewright.compiler.pipeline import compile_graph

    return compile_graph(graph, options, progress=progress)


def _checked_shapes(shapes: Shapes | None) -> Shapes:
    if not isinstance(shapes, Mapping | None):
        raise Error(f"shapes must be a dict such as {{'x': (1, 3, 224, 224)}}, got {shapes!r}")
    return {name: as_shape(shape, f"input '{name}'") for name, shape in (shapes or {}).items()}


def as_source(model: Any) -> Path | bytes | None:
    """Return the path or the bytes of a model that is a file, and None for any other."""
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


@contextlib.contextmanager
def _collecting_afterwards() -> Iterator[None]:
    """Pause the garbage collector. Compiling makes many small objects and little garbage, until the graph goes."""
    was_enabled = gc.isenabled()
    is_paused_by_another_compile = any(_paused)
    _paused.append(was_enabled)
    gc.disable()
    try:
        yield
    finally:
        _paused.remove(was_enabled)
        if was_enabled:
            gc.enable()
    # A full collection stops every thread for long, so it is only for a program that has turned the collector off.
    gc.collect(0 if was_enabled or is_paused_by_another_compile else 2)


_paused: list[bool] = []
"""For each compile in progress, whether it found the collector on."""
os.register_at_fork(after_in_child=lambda: gc.enable() if any(_paused) else None)
