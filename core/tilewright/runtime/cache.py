"""The compile cache: a folder with one artifact per key. Nothing that goes wrong in it is an error.

An entry is:

    magic (8 bytes) | format version (4) | header length (4) | checksum (16) | JSON header | code | weights

The checksum is XXH3-128 of all that follows it. Numbers are little-endian.
"""

import contextlib
import json
import logging
import os
import re
import struct
import time
from pathlib import Path
from typing import BinaryIO

import xxhash

from tilewright.errors import Error
from tilewright.runtime import memory
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.plan import Plan

FORMAT_VERSION = 1
_MAGIC = b"tilewrit"
_PREFIX = struct.Struct("<8sII16s")
_CHUNK = 1 << 19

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
            artifact = _read(file)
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
            _write(artifact, file)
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


def _write(artifact: Artifact, file: BinaryIO) -> None:
    header = {
        "plan": artifact.plan.to_json(),
        "code": {name: len(code) for name, code in artifact.code.items()},
        "weights": artifact.weights.size,
        "target": artifact.target,
        "threads": artifact.threads,
        "loader": artifact.loader,
        "sources": dict(artifact.sources),
        "warnings": artifact.warnings,
    }
    parts: list[bytes | memoryview] = [json.dumps(header).encode(), *artifact.code.values(), artifact.weights.data]
    checksum = xxhash.xxh3_128()
    for part in parts:
        checksum.update(part)
    file.write(_PREFIX.pack(_MAGIC, FORMAT_VERSION, len(parts[0]), checksum.digest()))
    file.writelines(parts)


def _read(file: BinaryIO) -> Artifact:
    """The weights are copied, not mapped: huge pages are faster, and a file that changes cannot reach them."""
    prefix, size = file.read(_PREFIX.size), os.fstat(file.fileno()).st_size
    if len(prefix) < _PREFIX.size or not prefix.startswith(_MAGIC):
        raise Error("it is not a compiled model")
    _, version, header_size, expected = _PREFIX.unpack(prefix)
    if version != FORMAT_VERSION:
        raise Error(f"it has format version {version}, and this release reads version {FORMAT_VERSION}")
    text = file.read(min(header_size, size))
    try:
        header = json.loads(text)
        whole = _PREFIX.size + header_size + sum(header["code"].values()) + header["weights"] == size
    except (ValueError, LookupError, TypeError, AttributeError):
        whole = False
    if not whole:
        raise Error("it is truncated or damaged")
    checksum = xxhash.xxh3_128(text)
    code = {name: file.read(length) for name, length in header["code"].items()}
    for part in code.values():
        checksum.update(part)
    weights = memory.allocate(header["weights"], "the weights")
    for start in range(0, weights.size, _CHUNK):
        chunk = weights[start : start + _CHUNK].data
        file.readinto(chunk)  # type: ignore[attr-defined]
        checksum.update(chunk)
    if checksum.digest() != expected:
        raise Error("its checksum does not match")
    plan = Plan.from_json(header["plan"])
    return Artifact(plan, code, weights, *map(header.get, ("target", "threads", "loader", "sources", "warnings")))
