"""Remembers the digests of large files, so that an unchanged file need not be read to be known.

A stamp is a small file in the cache. It is named after the device, inode, size, modification time and change time of
the file that it describes. Writing to that file, replacing it or setting its times gives it another change time, which
no program can set back, and so the stamp is no longer found.

That leaves the writes that the times do not show, and a file that could get one has no stamp:

- A write within the same tick of the file system's clock as the last one. The file must have been idle for longer.
- A write through a mapping on tmpfs.
- A write through a mapping whose page is dirty already. The caller rules that out, by a lease or by flushing the file.

A stamp also holds the caller's `evidence`, and counts only if the same is shown again.
"""

import contextlib
import fcntl
import os
import time
from pathlib import Path

import xxhash

from tilewright.errors import Error
from tilewright.runtime import cache_files

SETTLED_AFTER_S = 2
"""The longest tick of any file system's clock."""
_DIGEST_LENGTH = 32


def path_for(status: os.stat_result) -> Path:
    """Return where the stamp of a file with this status would be."""
    identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return cache_files.folder() / f"{xxhash.xxh3_128_hexdigest(ascii(identity).encode())}.tws"


def recall(status: os.stat_result, evidence: bytes) -> str | None:
    """Return the digest that a file had when it last had this status."""
    if not cache_files.is_on():
        return None
    path = path_for(status)
    with contextlib.suppress(OSError, Error, UnicodeError), cache_files.open_trusted(path) as file:
        contents = file.read(4 * _DIGEST_LENGTH)
        digest = contents[:_DIGEST_LENGTH].decode("ascii")
        if contents == _contents(path, digest, evidence):
            with contextlib.suppress(OSError):
                os.utime(path)
            return digest
    return None


def can_stamp(descriptor: int, status: os.stat_result) -> bool:
    """Whether any write from now on would change this open file's status. Ask before reading what is to be hashed."""
    is_settled = status.st_mtime < time.time() - SETTLED_AFTER_S
    return cache_files.is_on() and is_settled and not _is_on_tmpfs(descriptor)


def remember(status: os.stat_result, evidence: bytes, digest: str) -> None:
    path = path_for(status)
    with contextlib.suppress(OSError):
        cache_files.write_private(path, [_contents(path, digest, evidence)])


def forget(status: os.stat_result) -> None:
    with contextlib.suppress(OSError):
        path_for(status).unlink()


def _contents(path: Path, digest: str, evidence: bytes) -> bytes:
    """The digest, and a checksum that ties it to the stamp's name and to the evidence."""
    return (digest + xxhash.xxh3_128_hexdigest((path.name + digest).encode() + evidence)).encode()


def _is_on_tmpfs(descriptor: int) -> bool:
    """Only a file in shared memory has seals."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_GET_SEALS)
    except (OSError, AttributeError):
        return False
    return True
