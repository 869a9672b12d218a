"""`tw.export`: a compiled model as a folder, for a C program or for `tw.load`."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright import __version__
from tilewright.compiler.models import Progress, compile_afresh
from tilewright.dispatch import plugins
from tilewright.errors import Error
from tilewright.ir.index import Size
from tilewright.ir.tensor import Array
from tilewright.runtime import manifest
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.options import Options

if TYPE_CHECKING:
    import onnx

    from tilewright.graph import Graph


def export(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto | Graph,
    folder: str | os.PathLike[str],
    target: str = "cpu",
    *,
    name: str | None = None,
    threads: int | None = None,
    shapes: Mapping[str, Sequence[Size]] | None = None,
    device: str | int | None = None,
    precision: str = "float32",
    progress: Progress | None = None,
) -> list[Path]:
    """Compile a model into a folder, and return the paths of its files. The arguments are those of `tw.compile`.

    `name` is what the files and the C functions are called; by default, as the model's file is. `threads` is how many
    to plan for, and any number may run it. The folder must be new, empty or an earlier export.
    """
    options = replace(Options.checked(target, threads, device, precision), is_export=True)
    if not isinstance(folder, str | os.PathLike):
        raise Error(f"export takes the path of a folder, got {type(folder).__name__}")
    folder, name = Path(os.fsdecode(folder)), _name(name, model)
    earlier = _earlier_files(folder)
    backend, described = plugins.installed().resolve(options)
    if backend.codegen is None:
        raise Error(f"target '{target}' generates no code, so it has none to export; use 'cpu'")
    artifact = compile_afresh(model, options, shapes, progress)
    assert isinstance(artifact, Artifact)

    fields: dict[str, Any] = {"tilewright": __version__, "name": name, "target": artifact.target}
    files: dict[str, bytes | Array] = {f"{name}.weights": artifact.weights}
    if hasattr(backend.codegen, "package"):
        files |= backend.codegen.package(artifact, name, described)
        fields |= {"triple": described.triple, "library": f"lib{name}.so"}
    else:
        fields |= {"loader": artifact.loader, "code": {key: f"{name}.{key}" for key in artifact.code}}
        files |= {f"{name}.{key}": code for key, code in artifact.code.items()}
    fields |= {
        "weights": f"{name}.weights",
        "files": {file: [len(data), manifest.digest(data)] for file, data in files.items()},
        "plan": artifact.plan.to_json(),
    }
    return _write(folder, files | {manifest.FILE: manifest.encode(fields)}, earlier)


def _name(name: str | None, model: object) -> str:
    if name is None:
        stem = Path(os.fsdecode(model)).stem if isinstance(model, str | os.PathLike) else ""
        name = "_".join(re.findall("[A-Za-z0-9]+", stem))[:48]
        name = name if name[:1].isalpha() else f"model_{name}".rstrip("_")
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise Error(f"name must be a C identifier of up to 64 characters that starts with a letter, got {name!r}")
    return name


def _earlier_files(folder: Path) -> dict[str, Any]:
    """Those of the export that is there now. Any other folder with something in it is refused."""
    try:
        if not os.path.lexists(folder) or not any(folder.iterdir()):
            return {}
        return dict(manifest.read(folder)["files"])
    except (OSError, ValueError) as problem:
        raise Error(f"{folder}: {getattr(problem, 'strerror', problem)}; name a folder to export to") from None
    except Error as problem:
        why = str(problem).partition(": ")[2].partition("; ")[0]
        raise Error(f"{folder}: it is not empty, and {why}; name a new folder, or empty this one") from None


def _write(folder: Path, files: Mapping[str, bytes | Array], earlier: Mapping[str, Any]) -> list[Path]:
    """Everything is written aside first. An example that the user has edited stays, as does any file of theirs."""
    if theirs := [file for file in files if file not in (*earlier, manifest.FILE) and os.path.lexists(folder / file)]:
        raise Error(f"{folder / theirs[0]}: it is not part of the earlier export, and would be lost; move it away")
    is_new = not folder.exists()
    try:
        edited = [f for f in earlier if f.endswith(".c") and (folder / f).is_file()]
        edited = [f for f in edited if manifest.digest((folder / f).read_bytes()) != earlier[f][1]]
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=folder) as aside:
            new = [file for file in files if file not in edited]
            for file in new:
                data = files[file]
                Path(aside, file).write_bytes(data if isinstance(data, bytes) else data.data)
            _swap(folder, Path(aside), [f for f in (*earlier, manifest.FILE) if f not in edited], new)
    except OSError as problem:
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise Error(f"{folder}: cannot write the export: {problem.strerror or problem}") from None
    return [folder / file for file in files]


def _swap(folder: Path, aside: Path, old: Sequence[str], new: Sequence[str]) -> None:
    """Move the old files out and the new ones in; or, if that fails, put everything back."""
    (retired := aside / "earlier").mkdir()
    moves = [(folder / file, retired / file) for file in old if file == Path(file).name and (folder / file).is_file()]
    with contextlib.ExitStack() as undo:
        for source, destination in (*moves, *((aside / file, folder / file) for file in new)):
            source.replace(destination)
            undo.callback(destination.replace, source)
        undo.pop_all()
