"""The compile cache's folder, and the private files in it.

The files hold weights, so only their owner may read them. They also hold machine code, so one is used only if no other
user could have written it.
"""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from tilewright.errors import Error

OTHERS_ACCESS = stat.S_IRWXG | stat.S_IRWXO
OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def folder() -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tilewright")


def chosen_limit_bytes() -> int | None:
    """Return the limit that the user has set on the cache's size, if any."""
    text = os.environ.get("TILEWRIGHT_CACHE_MB")
    if not text:
        return None
    if not text.strip().isdecimal():
        raise Error(f"TILEWRIGHT_CACHE_MB must be a whole number of megabytes (0 turns the cache off), got '{text}'")
    return int(text) << 20


def is_on() -> bool:
    return chosen_limit_bytes() != 0


@contextlib.contextmanager
def open_trusted(path: Path) -> Iterator[BinaryIO]:
    """Open a file for reading. Raises `Error` if it is not a regular file that only this user or root can write."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOFOLLOW)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise Error("it is not a regular file")
        if status.st_uid not in (os.geteuid(), 0) or status.st_mode & OTHERS_WRITE:
            raise Error("another user could have written it; TILEWRIGHT_CACHE_DIR chooses a folder of your own")
        yield file


def write_private(path: Path, contents: Iterable[bytes | memoryview], mtime: float | None = None) -> os.stat_result:
    """Write a file that appears whole or not at all, and return its status. A file that was there is left untouched."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if os.fstat(file.fileno()).st_mode & OTHERS_ACCESS:
                raise OSError(f"the file system of {path.parent} cannot keep a file private")
            file.writelines(contents)
            file.flush()
            if mtime is not None:
                os.utime(file.fileno(), (mtime, mtime))
            partial.replace(path)
            return os.fstat(file.fileno())
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
