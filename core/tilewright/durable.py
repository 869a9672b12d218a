"""Writes a file so that neither a kill nor a loss of power leaves it half written."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path, scratch: Path | None = None) -> Iterator[BinaryIO]:
    """Open a new file that takes the place and the permissions of `path` once it is complete.

    Until then it lies in the folder `scratch`, or else beside `path`. A symbolic link at `path` is followed.
    """
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():  # A pipe or a device holds nothing to lose, and must stay what it is.
        with path.open("wb") as file:
            yield file
        return
    partial = (scratch or path.parent) / f".{os.urandom(8).hex()}.tmp"
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        sync_folder(path.parent)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def sync_folder(folder: Path) -> None:
    """Put a folder's list of names on the disk, if its file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
