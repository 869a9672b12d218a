"""Where ahead-of-time output goes: a folder that is replaced whole or not at all, and a name for its files."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.ir.tensor import Array
from tilewright.runtime import manifest

_ASIDE = ".writing-"
"""The start of the name of the folder that files are first written to. A process that is killed leaves it behind."""


def c_name(name: str | None, source: object, fallback: str) -> str:
    """`name` if it suits both files and C functions; or, for None, one made from the name of the source's file."""
    if name is None:
        stem = Path(os.fsdecode(source)).stem if isinstance(source, str | os.PathLike) else ""
        name = "_".join(re.findall("[A-Za-z0-9]+", stem))[:48]
        name = name if name[:1].isalpha() else f"{fallback}_{name}".rstrip("_")
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise Error(f"name must be a C identifier of up to 64 characters that starts with a letter, got {name!r}")
    return name


class Folder:
    """It must be new, empty, or hold earlier output of the same kind. Any other is refused before the work starts."""

    def __init__(self, path: str | os.PathLike[str], kind: str = manifest.EXPORT) -> None:
        if not isinstance(path, str | os.PathLike):
            raise Error(f"export takes the path of a folder, got {type(path).__name__}")
        self.path, self.kind = Path(os.fsdecode(path)), kind
        self._earlier_files()

    def _earlier_files(self) -> dict[str, Any]:
        folder = self.path
        try:
            if not os.path.lexists(folder) or all(path.name.startswith(_ASIDE) for path in folder.iterdir()):
                return {}
            return dict(manifest.read(folder, self.kind)["files"])
        except (OSError, ValueError) as problem:
            raise Error(f"{folder}: {getattr(problem, 'strerror', problem)}; name a folder to export to") from None
        except Error as problem:
            why = str(problem).removeprefix(f"{folder}: ").partition("; ")[0]
            raise Error(f"{folder}: it is not empty, and {why}; name a new folder, or empty this one") from None

    def write(self, files: Mapping[str, bytes | Array], fields: Mapping[str, Any]) -> list[Path]:
        """Write the files, and a manifest of them and of `fields`. Returns their paths.

        Everything is written aside first. An example that the user has edited stays, as does any file of theirs.
        """
        folder, earlier = self.path, self._earlier_files()
        if theirs := [file for file in files if file not in earlier and os.path.lexists(folder / file)]:
            raise Error(
                f"{folder / theirs[0]}: it is not part of the earlier {self.kind}, and would be lost; move it away"
            )
        listing = {file: [len(data), manifest.digest(data)] for file, data in files.items()}
        text = manifest.encode({**fields, "files": listing}, self.kind)
        files = {**files, manifest.FILE: text}
        is_new = not folder.exists()
        try:
            examples = [f for f in earlier if f.endswith(".c") and (folder / f).is_file()]
            edited = [f for f in examples if manifest.digest((folder / f).read_bytes()) != earlier[f][1]]
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=_ASIDE, dir=folder) as aside:
                new = [file for file in files if file not in edited]
                for file in new:
                    data = files[file]
                    Path(aside, file).write_bytes(data if isinstance(data, bytes) else data.data)
                _swap(folder, Path(aside), [f for f in (*earlier, manifest.FILE) if f not in edited], new)
        except OSError as problem:
            if is_new:
                shutil.rmtree(folder, ignore_errors=True)
            raise Error(f"{folder}: cannot write the {self.kind}: {problem.strerror or problem}") from None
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
