"""Chooses the front end for a model, and has it read the model into a graph."""

from __future__ import annotations

from typing import Any

from tilewright.compiler.files import ModelFiles
from tilewright.dispatch import plugins
from tilewright.dispatch.front_end import FrontEnd, ModelFile, ReadOptions, Source
from tilewright.errors import Error
from tilewright.graph import Graph
from tilewright.graph.divide import Divided


def read_model(model: object, options: ReadOptions) -> Graph | Divided:
    """`model` is a `ModelFiles` or any object of the user's. The graph's constants may read from it later."""
    if isinstance(model, Graph):
        if options.shapes:
            raise Error("shapes= is for ONNX models; give a graph's placeholders the shapes that you want")
        return model
    offered = _as_model_file(model) if isinstance(model, ModelFiles) else model
    front_end = _front_end_for(offered) if options.front_end is None else _front_end_named(options.front_end)
    graph = front_end.read(offered, options)
    if not isinstance(graph, Graph | Divided):
        raise Error(f"front end '{front_end.name}' must return a tw.Graph, but gave {type(graph).__name__}")
    return graph


def read_onnx(file: ModelFile, options: ReadOptions) -> Graph | Divided:
    """Import an ONNX file. One with branches or loops that runs decide gives no `Graph`, but can still be compiled."""
    from tilewright.onnx import import_model

    return import_model(file, file.origin, file.beside, options)[0]


_ONNX = FrontEnd(
    name="onnx",
    takes="an ONNX path, bytes, an onnx.ModelProto",
    accepts=lambda model: isinstance(model, ModelFile),
    read=read_onnx,
)
"""An ONNX file has no signature, so this takes every file that no plugin does. Its errors say what the file is."""


def _front_end_named(name: str) -> FrontEnd:
    catalogue = plugins.installed()
    if name not in catalogue.front_ends:
        raise Error(f"no plugin has a front end named '{name}'; install the one that does{catalogue.left_out()}")
    return catalogue.front_ends[name]


def _front_end_for(model: Any) -> FrontEnd:
    catalogue = plugins.installed()
    accepting = [front_end for front_end in catalogue.front_ends.values() if front_end.accepts(model)]
    if len(accepting) > 1:
        raise Error(f"front ends '{accepting[0].name}' and '{accepting[1].name}' both take this model; uninstall one")
    if accepting:
        return accepting[0]
    if _ONNX.accepts(model):
        return _ONNX
    kinds = ", ".join(front_end.takes for front_end in (_ONNX, *catalogue.front_ends.values()))
    raise Error(f"compile takes {kinds} or a tw.Graph, got {type(model).__name__}{catalogue.left_out()}")


def _as_model_file(files: ModelFiles) -> ModelFile:
    def beside(locations: set[str]) -> dict[str, Source | str]:
        found = files.external(locations)
        return {name: file if isinstance(file, str) else Source(file.size, file.read) for name, file in found.items()}

    return ModelFile(files.model.size, files.model.read, files.origin, beside)
