"""Where ahead-of-time output goes: a folder that always holds one whole version, and a name for its files.

A writer locks the folder, and then goes through three states:

    .writing-*/           The new files are written and synced. After a kill the earlier version stands.
    tilewright-pending/   One rename commits them. From here on, readers see the new version; see `manifest.places`.
    the folder itself     Each file replaces its earlier one, the manifest last. After a kill the next writer goes on.
"""

import contextlib
import fcntl
import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tilewright.durable import replacing, sync_folder
from tilewright.errors import Error
from tilewright.runtime import manifest

_STAGING = ".writing-"
_EXAMPLE = "example.c"
_TEXT_SUFFIXES = (".h", ".source")
"""The other files that a user may have edited. A change to any of the rest is damage."""


def c_name(name: str | None, source: object, fallback: str) -> str:
    """Check that `name` suits both files and C functions.

    If it is None, make one from the name of the source's file.
    """
    if name is None:
        stem = Path(os.fsdecode(source)).stem if isinstance(source, str | os.PathLike) else ""
        name = "_".join(re.findall("[A-Za-z0-9]+", stem))[:48]
        name = name if name[:1].isalpha() else f"{fallback}_{name}".rstrip("_")
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise Error(f"name must be a C identifier of up to 64 characters that starts with a letter, got {name!r}")
    return name


class Folder:
    """A folder to write. It must be new or empty, or hold earlier output of this kind and name.

    Any other folder is refused when this object is made, and so before the work of compiling.
    """

    def __init__(self, path: str | os.PathLike[str], name: str, kind: str = manifest.EXPORT) -> None:
        if not isinstance(path, str | os.PathLike):
            raise Error(f"export takes the path of a folder, got {type(path).__name__}")
        self.path = Path(os.fsdecode(path))
        self.name = name
        self.kind = kind
        try:
            if os.path.lexists(self.path):
                with _locked(self.path):
                    self._earlier()
        except (OSError, ValueError) as problem:
            raise Error(f"{self.path}: {getattr(problem, 'strerror', problem)}; name a folder to export to") from None

    def _earlier(self) -> dict[str, Any] | None:
        """The manifest of the output that would be replaced, if there is any."""
        folder = self.path
        interrupted = _interrupted_swap(folder)
        if interrupted is None and set(folder.iterdir()) == set(_staging_folders(folder)):
            return None
        try:
            earlier = manifest.read(interrupted or folder, self.kind)
        except Error as problem:
            why = str(problem).removeprefix(f"{interrupted or folder}: ").partition("; ")[0]
            raise Error(f"{folder}: it is not empty, and {why}; name a new folder, or empty this one") from None
        if earlier["name"] != self.name:
            raise Error(
                f"{folder}: it holds the {self.kind} '{earlier['name']}', which '{self.name}' would replace; give each "
                f"a folder of its own (they still link into one program), or name this one '{earlier['name']}' too"
            )
        return earlier

    def write(
        self, files: Mapping[str, manifest.Contents], fields: Mapping[str, Any], *, must_match: bool = False
    ) -> list[Path]:
        """Write the files, and a manifest of them and of `fields`. Returns their paths.

        With `must_match`, an earlier export is replaced only if its inputs and outputs have the same names.
        """
        folder = self.path
        listing = {
            file: [sum(map(len, manifest.pieces_of(data))), manifest.digest(data)] for file, data in files.items()
        }
        files = {**files, manifest.FILE: manifest.encode({**fields, "files": listing}, self.kind)}
        try:
            with _locked(folder):
                earlier = self._earlier()
                if earlier is not None and must_match:
                    self._require_same_tensors(earlier["plan"], fields["plan"])
                self._recover()
                for file in listing:
                    self._require_ours(file, earlier)
                _commit(folder, files)
                try:
                    self._move_in()
                except KeyboardInterrupt:  # The files are best not left half old and half new.
                    self._move_in()
                    raise
        except OSError as problem:
            message = f"{folder}: cannot write the {self.kind}: {problem.strerror or problem}"
            if os.path.exists(folder / manifest.PENDING):
                message += f"; some of its files are still in {manifest.PENDING}, so mend that and export again"
            raise Error(message) from None
        return [folder / file for file in files]

    def _require_same_tensors(self, earlier: Mapping[str, Any], plan: Mapping[str, Any]) -> None:
        def names(plan: Mapping[str, Any]) -> str:
            inputs, outputs = (", ".join(sorted(name for name, *_ in plan[side])) for side in ("inputs", "outputs"))
            return f"({inputs}) -> ({outputs})"

        if names(earlier) != names(plan):
            raise Error(
                f"{self.path}: it holds another model, {names(earlier)}, which this one, {names(plan)}, would replace; "
                f"give each a folder and a name of its own, or pass the name '{self.name}' to replace it"
            )

    def _require_ours(self, file: str, earlier: Mapping[str, Any] | None) -> None:
        path = self.path / file
        if os.path.lexists(path) and (earlier is None or file not in earlier["files"] or path.is_dir()):
            raise Error(f"{path}: it is not part of the earlier {self.kind}, and would be lost; move it away")

    def _recover(self) -> None:
        """Finish what a killed writer had committed, and remove what it had not."""
        if interrupted := _interrupted_swap(self.path):
            interrupted.rename(self.path / manifest.PENDING)
        self._move_in()
        for staging in _staging_folders(self.path):
            shutil.rmtree(staging, ignore_errors=True)

    def _move_in(self) -> None:
        """Put the committed files in their places. It may be stopped at any point, and called again."""
        folder = self.path
        pending = folder / manifest.PENDING
        if (pending / manifest.FILE).exists():
            new = self._listing(pending)
            earlier = self._listing(folder) if (folder / manifest.FILE).exists() else {}
            for file in earlier | new:
                if file in new and not (pending / file).exists():
                    continue
                if _is_users(folder / file, earlier.get(file)):
                    if file == _EXAMPLE or file not in new:
                        continue
                    _keep_copy(folder / file, pending)
                if file in new:
                    (pending / file).replace(folder / file)
                else:
                    (folder / file).unlink(missing_ok=True)
            sync_folder(folder)
            (pending / manifest.FILE).replace(folder / manifest.FILE)
            sync_folder(folder)
        if pending.exists():
            shutil.rmtree(pending)

    def _listing(self, folder: Path) -> dict[str, list[Any]]:
        """The size and checksum of each file, by the manifest that lies in this very folder."""
        fields = manifest.decode((folder / manifest.FILE).read_bytes(), folder, self.kind)
        return {file: entry for file, entry in fields["files"].items() if file == Path(file).name}


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Wait until no other writer has the folder. One that had to be made is removed again if it stays empty."""
    while True:
        missing = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
        if missing:
            folder.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            if folder.is_symlink():
                raise
            continue
        try:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if not folder.exists() or not os.path.samestat(os.fstat(descriptor), folder.stat()):
                continue  # A writer that failed has removed it meanwhile.
            for path in missing:
                sync_folder(path.parent)
            try:
                yield
            finally:
                if missing:
                    with contextlib.suppress(OSError):
                        folder.rmdir()
            return
        finally:
            with contextlib.suppress(OSError):  # Closing is not enough, if a child was forked meanwhile.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _commit(folder: Path, files: Mapping[str, manifest.Contents]) -> None:
    """Write the files to a staging folder, and commit them all by renaming that to the pending folder."""
    staging = folder / f"{_STAGING}{os.urandom(4).hex()}"
    try:
        staging.mkdir()
        for name, data in files.items():
            with (staging / name).open("xb") as file:
                file.writelines(manifest.pieces_of(data))
                file.flush()
                os.fsync(file.fileno())
        sync_folder(staging)
        staging.rename(folder / manifest.PENDING)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    sync_folder(folder)


def _staging_folders(folder: Path) -> list[Path]:
    named = (path for path in folder.iterdir() if re.fullmatch(rf"{re.escape(_STAGING)}\w{{8}}", path.name))
    return [path for path in named if path.is_dir() and not path.is_symlink()]


def _interrupted_swap(folder: Path) -> Path | None:
    """Release 0.1.0 moved the old files out first. If it was killed after that, its staging folder has the new ones."""
    if any(place.exists() for place in manifest.places(folder, manifest.FILE)):
        return None
    begun = (path for path in _staging_folders(folder) if (path / "earlier").is_dir())
    return max((path for path in begun if (path / manifest.FILE).exists()), key=os.path.getmtime, default=None)


def _is_users(path: Path, entry: list[Any] | None) -> bool:
    """Whether the user has made or edited this file. `entry` is what the earlier manifest says of it."""
    if not path.is_file() or entry is None:
        return path.is_file()
    is_text = path.name == _EXAMPLE or path.suffix in _TEXT_SUFFIXES
    return is_text and manifest.digest(path.read_bytes()) != entry[1]


def _keep_copy(path: Path, scratch: Path) -> None:
    """Save a copy of a file that the user has edited, before it is replaced."""
    data = path.read_bytes()
    copy = path.with_name(f"{path.name}.edited-{manifest.digest(data)[:8]}")
    with replacing(copy, scratch) as file:
        file.write(data)
    logging.getLogger("tilewright").warning("%s had been edited; that version is now %s", path, copy.name)
