"""`tw.compile`: the cache first, the compiler only if that fails. A hit imports neither onnx nor the compiler."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tilewright.compiler import fingerprint
from tilewright.compiler.files import ModelFiles
from tilewright.compiler.progress import Progress
from tilewright.errors import Error
from tilewright.ir.index import Size
from tilewright.ir.tensor import as_shape
from tilewright.runtime import cache
from tilewright.runtime.artifact import Artifact, Stale
from tilewright.runtime.model import Model
from tilewright.runtime.options import Options, Values
from tilewright.runtime.undecided import Undecided

if TYPE_CHECKING:
    import onnx

    from tilewright.graph import Graph
    from tilewright.graph.divide import Divided

ModelLike: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | Graph"
Shapes = Mapping[str, Sequence[Size]]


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
    progress: Progress | None = None,
) -> Model:
    """Compile an ONNX model (a path, bytes or a `ModelProto`) or a `Graph`. ONNX models go through the cache.

    `threads` defaults to the physical cores that the process may use. `shapes` fixes the open sizes of an ONNX model's
    inputs; any left open are chosen at each run. `device` is where to run, for targets that have a choice: an index, a
    name, or "emulated". With `precision="float16"`, tensors are stored as halves, and worked on in float32.
    `winograd=False` has every convolution do all its multiplications. `records` is a log from `tw.tune` to apply.
    """
    options = Options.checked(target, threads, device, precision, winograd, records)
    shapes = _checked_shapes(shapes)
    if _is_graph(model):
        return opened(compile_afresh(model, options, shapes, progress), options)
    with _opening(model) as files:
        try:
            return _through_cache(files, progress, options, shapes)
        except Undecided as need:
            from tilewright.compiler.specialising import Specialising

            files.hold()
            return Specialising(need, functools.partial(_through_cache, files, None), options, shapes)


def _through_cache(files: ModelFiles, progress: Progress | None, options: Options, shapes: Shapes) -> Model:
    key = fingerprint.combine(fingerprint.of_settings(options, shapes), files.model.digest)
    artifact = cache.load(key, files.digests)
    if artifact is not None:
        with contextlib.suppress(Stale):
            cached = artifact.open(options.device)
            artifact.warn()
            return cached
    del artifact
    with _collecting_afterwards():
        result = _compile_onnx(files, options, shapes, progress)
    if isinstance(result, Artifact):
        cache.store(key, result)
    return opened(result, options)


def compile_afresh(model: Any, options: Options, shapes: Shapes | None, progress: Progress | None) -> Artifact | Model:
    """With no cache, and without loading the result."""
    from tilewright.compiler.pipeline import compile_graph

    shapes = _checked_shapes(shapes)
    if _is_graph(model):
        return compile_graph(as_graph(model, shapes), options, progress=progress)
    with _opening(model) as files, _collecting_afterwards():
        return _compile_onnx(files, options, shapes, progress)


def as_graph(model: Any, shapes: Shapes | None) -> Graph:
    """An ONNX model's files stay in memory, so that the graph's weights can be read at any time."""
    from tilewright.graph.divide import Divided

    shapes = _checked_shapes(shapes)
    if _is_graph(model):
        if shapes:
            raise Error("shapes= is for ONNX models; give a graph's placeholders the shapes that you want")
        return model  # type: ignore[no-any-return]
    with _opening(model) as files:
        graph, _ = _imported(files, shapes, ())
        files.hold()
    if isinstance(graph, Divided):
        raise Error(
            f"{files.origin}: {graph.label}: a model whose runs decide a branch or a loop cannot be inspected, "
            f"tuned or profiled against peaks; save the subgraph as a model, and use that"
        )
    return graph


def opened(result: Artifact | Model, options: Options) -> Model:
    return result.open(options.device) if isinstance(result, Artifact) else result


def _is_graph(model: object) -> bool:
    return (graphs := sys.modules.get("tilewright.graph")) is not None and isinstance(model, graphs.Graph)


def _checked_shapes(shapes: Shapes | None) -> Shapes:
    if not isinstance(shapes, Mapping | None):
        raise Error(f"shapes must be a dict such as {{'x': (1, 3, 224, 224)}}, got {shapes!r}")
    return {name: as_shape(shape, f"input '{name}'") for name, shape in (shapes or {}).items()}


@contextlib.contextmanager
def _collecting_afterwards() -> Iterator[None]:
    """Compiling makes many small objects and little garbage, until the graph goes."""
    was_enabled = gc.isenabled()
    _paused.append(was_enabled)
    gc.disable()
    try:
        yield
    finally:
        _paused.remove(was_enabled)
        if was_enabled:
            gc.enable()
    gc.collect(0 if was_enabled else 2)


_paused: list[bool] = []
os.register_at_fork(after_in_child=lambda: gc.enable() if any(_paused) else None)


def _opening(model: Any) -> contextlib.closing[ModelFiles]:
    return contextlib.closing(ModelFiles(_as_source(model)))


def _as_source(model: Any) -> Path | bytes:
    if isinstance(model, str | os.PathLike):
        return Path(os.fsdecode(model))
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if "onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto):
        try:
            return bytes(model.SerializeToString())
        except (ValueError, sys.modules["google.protobuf.message"].EncodeError):
            raise Error("the model is too large for protobuf; save it with external data, and pass its path") from None
    raise Error(f"compile takes an ONNX path, bytes, an onnx.ModelProto or a tw.Graph, got {type(model).__name__}")


def _compile_onnx(files: ModelFiles, options: Options, shapes: Shapes, progress: Progress | None) -> Artifact | Model:
    from tilewright.compiler.parts import compile_parts
    from tilewright.compiler.pipeline import compile_graph
    from tilewright.dispatch import plugins
    from tilewright.graph.divide import Divided

    backend, _ = plugins.installed().resolve(options)
    try:
        graph, locations = _imported(files, shapes, options.values)
        # An interpreter needs the weights at every run. Otherwise they stay in the file until they are packed.
        if backend.interpreter is not None:
            files.hold()
        if isinstance(graph, Divided):
            result = compile_parts(graph, options, progress)
        else:
            result = compile_graph(graph, options, progress=progress)
    finally:
        files.require_unchanged()
    return replace(result, sources=files.digests(locations)) if isinstance(result, Artifact) else result


def _imported(files: ModelFiles, shapes: Shapes, values: Values) -> tuple[Graph | Divided, set[str]]:
    """The graph, whose constants read from `files`, and the locations of the external files that the model names."""
    from tilewright.onnx import import_model
    from tilewright.onnx.wire import Source

    def external(locations: set[str]) -> dict[str, Source | str]:
        found = files.external(locations)
        return {name: file if isinstance(file, str) else Source(file.size, file.read) for name, file in found.items()}

    return import_model(Source(files.model.size, files.model.read), files.origin, external, shapes, values)
