"""Compiles a session's model, as its `SessionOptions` ask."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.compiler.files import ModelFiles
from tilewright.compiler.models import as_source, compile
from tilewright.errors import Error
from tilewright.ir.index import Size, dim
from tilewright.onnxruntime.declarations import Declarations, Declared, read_declarations
from tilewright.onnxruntime.initializers import with_initializers
from tilewright.onnxruntime.messages import Message
from tilewright.onnxruntime.options import Additions
from tilewright.onnxruntime.real_options import additions_to
from tilewright.onnxruntime.values import host_array
from tilewright.runtime import abi
from tilewright.runtime.model import Model

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


def load(model: Any, options: Any, compile_options: Mapping[str, Any]) -> tuple[Model, Declarations]:
    """Return the compiled model, and what its file declares. `compile_options` come before what `options` imply."""
    _require_no_files_to_write(options)
    threads = min(getattr(options, "intra_op_num_threads", 0), abi.MAX_THREADS)
    compile_options = {"threads": threads if threads > 0 else None, **compile_options}
    source = as_source(model)
    if source is None:
        _require_none(additions_to(options, None, ()))
        return compile(model, **compile_options), Declarations()
    folder = config_entry(options, _WEIGHTS_FOLDER)
    path = source if isinstance(source, Path) else Path(folder, "model.onnx") if folder else None
    with contextlib.ExitStack() as unused:  # A compiled model closes its own files, once it is done with them.
        files = unused.enter_context(contextlib.closing(ModelFiles(source, path)))
        try:
            message = Message.of_file(files.model.read, files.model.size)
            declarations = read_declarations(message)
            additions = additions_to(options, message, declarations.inputs)
            edited = _with_added_weights(message, path, additions)
        except (ValueError, RecursionError) as problem:
            if isinstance(problem, Error):
                raise
            # A plugin's front end may read it. If none does, the compile's error says what the file is.
            compiled = compile(files, **compile_options)
            unused.pop_all()
            _require_none(additions_to(options, None, ()))
            return compiled, Declarations()
        if additions.custom_libraries:
            raise Error(
                f"the options register the custom operators of {os.fsdecode(additions.custom_libraries[0])}, which are "
                "built for ONNX Runtime and cannot run here; leave out register_custom_ops_library"
            )
        if shapes := _overridden_shapes(declarations.inputs, additions):
            compile_options = {**compile_options, "shapes": {**shapes, **(compile_options.get("shapes") or {})}}
        compiled = compile(edited or files, **compile_options)
        if edited is None:
            unused.pop_all()
        return compiled, declarations


def config_entry(options: Any, key: str) -> str:
    """Return an entry of a session's options. It is empty if there is none."""
    try:
        return str(options.get_session_config_entry(key))
    except (AttributeError, RuntimeError):
        return ""


def _require_no_files_to_write(options: Any) -> None:
    if path := getattr(options, "optimized_model_filepath", ""):
        raise Error(
            f"optimized_model_filepath asks for {path}, but tilewright makes no optimised ONNX file; leave it empty, "
            "since the compile cache already makes the next start quick"
        )
    if config_entry(options, "ep.context_enable") == "1":
        raise Error("ep.context_enable asks for a compiled ONNX file, which tilewright does not make; use tw.export")


def _require_none(additions: Additions) -> None:
    if additions != Additions():
        raise Error("the options add sizes, initializers or operators, which only an ONNX model can take")


def _with_added_weights(model: Message, path: Path | None, additions: Additions) -> ModelFiles | None:
    if not additions.initializers and not additions.files:
        return None
    values = {name: host_array(value, f"initializer '{name}'") for name, value in additions.initializers.items()}
    data, files = with_initializers(model, values)
    return ModelFiles(data, path, additions.files | files)


def _overridden_shapes(inputs: Sequence[Declared], additions: Additions) -> dict[str, list[Size]]:
    """Return the shapes of the inputs in which the options fix the size of an open axis."""
    shapes = {}
    for each in inputs:
        shape: list[Size] = []
        is_overridden = False
        for position, (axis, denotation) in enumerate(zip(each.shape or (), each.denotations, strict=True)):
            size = additions.sizes_by_denotation.get(denotation.lower())
            if isinstance(axis, str):
                size = additions.sizes_by_name.get(axis, size)
            if size is not None:
                is_overridden = True
                shape.append(size)
            else:
                shape.append(axis if isinstance(axis, int) else dim(axis or f"{each.name}.{position}"))
        if is_overridden:
            shapes[each.name] = shape
    return shapes
