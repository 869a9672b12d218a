"""`tw.export`: a compiled model as a folder, for a C program or for `tw.load`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilewright.compiler.models import ModelLike, Shapes, compile_afresh
from tilewright.compiler.progress import Progress
from tilewright.dispatch import plugins
from tilewright.errors import Error
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.manifest import Contents
from tilewright.runtime.options import Options
from tilewright.runtime.plan_json import plan_to_json
from tilewright.runtime.randomness import checked_seed
from tilewright.tools.folders import Folder, c_name
from tilewright.version import __version__


def export(
    model: ModelLike,
    folder: str | os.PathLike[str],
    target: str = "cpu",
    *,
    name: str | None = None,
    threads: int | None = None,
    shapes: Shapes | None = None,
    device: str | int | None = None,
    precision: str = "float32",
    winograd: bool = True,
    records: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    progress: Progress | None = None,
) -> list[Path]:
    """Compile a model into a folder, and return the paths of its files. The arguments are those of `tw.compile`.

    `name` is what the files and the C functions are called; by default, as the model's file is. `threads` is how many
    to plan for, and any number may run it. The folder must be new, empty or an earlier export of the same name.
    """
    options = replace(Options.checked(target, threads, device, precision, winograd, records), is_export=True)
    seed = checked_seed(seed)
    is_named = name is not None
    name = _name(name, model)
    output = Folder(folder, name)
    backend, described = plugins.installed().resolve(options)
    if backend.codegen is None:
        raise Error(f"target '{target}' generates no code, so it has none to export; use 'cpu'")
    artifact = compile_afresh(model, options, shapes, progress)
    assert isinstance(artifact, Artifact)

    fields: dict[str, Any] = {"tilewright": __version__, "name": name, "target": artifact.target}
    if seed is not None:
        fields["seed"] = seed
    files: dict[str, Contents] = {f"{name}.weights": artifact.weights}
    if (library := backend.codegen.package(replace(artifact, seed=seed), name, described)) is not None:
        files |= library
        fields |= {"triple": described.triple, "library": f"lib{name}.so"}
    else:
        fields |= {"loader": artifact.loader, "code": {key: f"{name}.{key}" for key in artifact.code}}
        files |= {f"{name}.{key}": code for key, code in artifact.code.items()}
    fields |= {"weights": f"{name}.weights", "plan": plan_to_json(artifact.plan)}
    return output.write(files, fields, must_match=not is_named)  # Many a model's file is called model.onnx.


def _name(name: str | None, model: object) -> str:
    """Choose the export's name. It is never one letter by default, since `m.onnx` would give libm.so.

    Likewise, `x.onnx` would define the X_OK of unistd.h.
    """
    chosen = c_name(name, model, "model")
    return f"model_{chosen}" if name is None and len(chosen) == 1 else chosen
