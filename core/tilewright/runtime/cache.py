"""The compile cache: a folder with one artifact per key. Nothing that goes wrong in it is an error."""

import contextlib
import logging
import os
import re
import time
from pathlib import Path

from tilewright.errors import Error
from tilewright.runtime.artifact import Artifact

_DEFAULT_LIMIT_MB = 4096
_OURS = re.compile(r"[0-9a-f]{32}\.(twc|[0-9a-f]{16}\.tmp)")
_ABANDONED_AFTER_S = 3600

_log = logging.getLogger("tilewright")


def folder() -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tilewright")


def limit_bytes() -> int:
    text = os.environ.get("TILEWRIGHT_CACHE_MB") or str(_DEFAULT_LIMIT_MB)
    if not text.strip().isdecimal():
        raise Error(f"TILEWRIGHT_CACHE_MB must be a whole number of megabytes (0 turns the cache off), got '{text}'")
    return int(text) << 20


def load(key: str) -> Artifact | None:
    path = folder() / f"{key}.twc"
    if not limit_bytes() or not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as file:
            artifact = Artifact.read(file)
    except (OSError, Error) as problem:
        _log.warning("compiling again, because the cache entry %s is unusable: %s", path, problem)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Eviction goes by this time.
    return artifact


def store(key: str, artifact: Artifact) -> None:
    limit = limit_bytes()
    if artifact.weights.size >= limit:
        if limit:
            _log.warning("the model is not cached, because it is larger than TILEWRIGHT_CACHE_MB allows")
        return
    path = folder() / f"{key}.twc"
    partial = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with partial.open("xb") as file:
            artifact.write(file)
        partial.replace(path)
        _evict(limit)
    except OSError as problem:
        _log.warning("the model is not cached (%s); TILEWRIGHT_CACHE_DIR chooses another folder", problem)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def entries() -> list[tuple[Path, os.stat_result]]:
    """Our files in the folder, most recently used first. Any others there are not ours to touch."""
    found = []
    with contextlib.suppress(OSError):
        for path in folder().iterdir():
            with contextlib.suppress(OSError):  # Another process may be evicting.
                if _OURS.fullmatch(path.name):
                    found.append((path, path.stat()))
    return sorted(found, key=lambda entry: entry[1].st_mtime_ns, reverse=True)


def clear() -> None:
    for path, _ in entries():
        try:
            path.unlink(missing_ok=True)
        except OSError as problem:
            raise Error(f"cannot remove {path}: {problem.strerror}") from None


def _evict(limit: int) -> None:
    total = 0
    for path, stat in entries():
        if path.suffix == ".twc":
            total += stat.st_size
            must_go = total > limit
        else:
            must_go = stat.st_mtime < time.time() - _ABANDONED_AFTER_S
        if must_go:
            with contextlib.suppress(OSError):
                path.unlink()
