"""The compile cache: a folder with one entry for each key. Nothing that goes wrong in it is an error.

An entry is named KEY.twc, or KEY-DIGEST.twc if the model has external files, so that models which differ only in those
each have their own. It is:

    magic (8 bytes) | format version (4) | header length (4) | checksum (16) | JSON header | code | small weights

The checksum is XXH3-128 of the header and the code, and the header has the digest of each weight. Numbers are
little-endian. The other weights are in files that entries share, which `weight_files.py` describes.
"""

import contextlib
import json
import logging
import os
import re
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from tilewright.errors import Error
from tilewright.runtime import cache_files, stamps, weight_files
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.cache_files import OTHERS_ACCESS, OTHERS_WRITE, open_trusted
from tilewright.runtime.cache_files import folder as folder
from tilewright.runtime.plan_json import plan_from_json, plan_to_json
from tilewright.runtime.weights import WeightAllocator, Weights

FORMAT_VERSION = 3
_MAGIC = b"tilewrit"
_PREFIX = struct.Struct("<8sII16s")
_SHARED_FROM_BYTES = 128 << 10
"""A weight of this size is in a file that entries share. Opening one for less would cost more than it saves."""

_BASE_LIMIT_BYTES = 4096 << 20
_LARGE_MODELS_KEPT = 3
_OURS = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{32})?\.(twc|tww|tws|[0-9a-f]{16}\.tmp)")
_ABANDONED_AFTER_S = 3600

_log = logging.getLogger("tilewright")


def limit_bytes() -> int:
    """Unless the user sets the limit, it grows with the largest model in the cache, so that any model fits."""
    chosen = cache_files.chosen_limit_bytes()
    if chosen is not None:
        return chosen
    largest = max((status.st_size for _, status in _large_files()), default=0)
    return _BASE_LIMIT_BYTES + _LARGE_MODELS_KEPT * largest


def load(key: str, digests: Callable[[Iterable[str]], Mapping[str, str]]) -> Artifact | None:
    """`digests` takes the locations of the model's external files, and gives what `Artifact.sources` must be."""
    if not cache_files.is_on():
        return None
    path = _path(key, {})
    if not os.path.isfile(path):
        path = _path(key, digests(_locations(key)))
        if not os.path.isfile(path):
            return None
    try:
        with open_trusted(path) as file:
            artifact, files = _read(file, path.name)
    except FileNotFoundError:  # It was evicted, or one of its weights was.
        return None
    except (OSError, Error) as problem:
        _log.warning("compiling again, because the cache entry %s is unusable: %s", path, problem)
        return None
    _mark_used(path, files)
    return artifact


def store(key: str, artifact: Artifact) -> Artifact:
    """Return the artifact to use from now on. If it is large, its weights are mapped from the cache."""
    limit = cache_files.chosen_limit_bytes()
    if limit is not None and artifact.weights.size >= limit:
        if limit:
            _log.warning("the model is not cached, because it is larger than TILEWRIGHT_CACHE_MB allows")
        return artifact
    path = _path(key, artifact.sources)
    shared = [weight for weight in artifact.weights.items if weight.data.size >= _SHARED_FROM_BYTES]
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _make_private()
        files = weight_files.store(shared, (file for file, _ in _large_files()))
        cache_files.write_private(path, _entry_contents(artifact, path.name, files))
    except OSError as problem:
        _log.warning("the model is not cached (%s); TILEWRIGHT_CACHE_DIR chooses another folder", problem)
        return artifact
    mapped = weight_files.mapped_weights(files, {weight.digest for weight in shared})
    _mark_used(path, files)
    _evict(limit_bytes())
    return replace(artifact, weights=Weights([mapped.get(x.digest, x) for x in artifact.weights.items]))


def entries() -> list[tuple[Path, os.stat_result]]:
    """Our files in the folder, most recently used first. Any others there are not ours to touch."""
    found = []
    with contextlib.suppress(OSError):
        for path in folder().iterdir():
            with contextlib.suppress(OSError):  # Another process may be evicting.
                if _OURS.fullmatch(path.name):
                    found.append((path, path.stat()))
    return sorted(found, key=lambda entry: (_last_used(*entry), entry[0].suffix != ".twc"), reverse=True)


def clear() -> None:
    for path, _ in entries():
        try:
            path.unlink(missing_ok=True)
        except OSError as problem:
            raise Error(f"cannot remove {path}: {problem.strerror}") from None


def _path(key: str, sources: Mapping[str, str]) -> Path:
    if not sources:
        return folder() / f"{key}.twc"
    return folder() / f"{key}-{xxhash.xxh3_128_hexdigest(json.dumps(sorted(sources.items())).encode())}.twc"


def _large_files() -> Iterator[tuple[Path, os.stat_result]]:
    return ((path, status) for path, status in entries() if _is_large(path, status))


def _is_large(path: Path, status: os.stat_result) -> bool:
    return path.suffix == ".tww" and status.st_size >= weight_files.MAPPED_FROM_BYTES


def _dated_by(path: Path, status: os.stat_result) -> Path:
    """The file whose time says when this one was last used. Touching a file that has a stamp would void the stamp."""
    if _is_large(path, status) and os.path.exists(stamp := stamps.path_for(status)):
        return stamp
    return path


def _last_used(path: Path, status: os.stat_result) -> int:
    with contextlib.suppress(OSError):
        if (other := _dated_by(path, status)) != path:
            return other.stat().st_mtime_ns
    return status.st_mtime_ns


def _mark_used(entry: Path, files: Sequence[str]) -> None:
    """Eviction goes by these times. The weights come last, so that none is evicted before an entry that needs it."""
    with contextlib.suppress(OSError):
        os.utime(entry)
        for path in map(weight_files.path_of, files):
            os.utime(_dated_by(path, path.stat()))


def _locations(key: str) -> list[str]:
    """The external files that a model names. Any entry for its key tells, so the model need not be parsed."""
    with contextlib.suppress(OSError):
        for path in folder().glob(f"{key}-*.twc"):
            with contextlib.suppress(OSError, Error, LookupError, AttributeError), open_trusted(path) as file:
                sources = _read_header(file)[0]["sources"]
                if _path(key, sources) == path:
                    return list(sources)
    return []


def _make_private() -> None:
    """Close this user's files to others. One that others could write is removed, or it would then be trusted."""
    for path, status in entries():
        if status.st_uid == os.geteuid() and status.st_mode & OTHERS_ACCESS:
            with contextlib.suppress(OSError):
                if status.st_mode & OTHERS_WRITE:
                    path.unlink()
                    continue
                with open_trusted(path) as file:
                    os.fchmod(file.fileno(), 0o600)


def _evict(limit: int) -> None:
    total = 0
    for path, status in entries():
        if path.suffix != ".tmp":
            total += status.st_size
            must_go = total > limit
        else:
            must_go = status.st_mtime < time.time() - _ABANDONED_AFTER_S
        if must_go:
            with contextlib.suppress(OSError):
                path.unlink()


def _entry_contents(artifact: Artifact, name: str, files: Sequence[str]) -> list[bytes | memoryview]:
    header = {
        "name": name,
        "plan": plan_to_json(artifact.plan),
        "code": {name: len(code) for name, code in artifact.code.items()},
        "weights": [(weight.digest, weight.data.size) for weight in artifact.weights.items],
        "files": files,
        "target": artifact.target,
        "threads": artifact.threads,
        "loader": artifact.loader,
        "sources": dict(artifact.sources),
        "warnings": artifact.warnings,
    }
    parts = [json.dumps(header).encode(), *artifact.code.values()]
    checksum = xxhash.xxh3_128()
    for part in parts:
        checksum.update(part)
    small_weights = (array.data for array in artifact.weights.arrays if array.size < _SHARED_FROM_BYTES)
    return [_PREFIX.pack(_MAGIC, FORMAT_VERSION, len(parts[0]), checksum.digest()), *parts, *small_weights]


def _read_header(file: BinaryIO) -> tuple[dict[str, Any], bytes, bytes]:
    """The header, its text, and the checksum that the entry should have."""
    prefix = file.read(_PREFIX.size)
    size = os.fstat(file.fileno()).st_size
    if len(prefix) < _PREFIX.size or not prefix.startswith(_MAGIC):
        raise Error("it is not a compiled model")
    _, version, header_size, expected = _PREFIX.unpack(prefix)
    if version != FORMAT_VERSION:
        raise Error(f"it has format version {version}, and this release reads version {FORMAT_VERSION}")
    text = file.read(min(header_size, size))
    try:
        header = json.loads(text)
        small_weights = sum(length for _, length in header["weights"] if length < _SHARED_FROM_BYTES)
        whole = _PREFIX.size + header_size + sum(header["code"].values()) + small_weights == size
    except (ValueError, LookupError, TypeError, AttributeError):
        whole = False
    if not whole:
        raise Error("it is truncated or damaged")
    return header, text, expected


def _read(file: BinaryIO, entry: str) -> tuple[Artifact, list[str]]:
    """Return the artifact, and the names of the files of its weights."""
    header, text, expected = _read_header(file)
    checksum = xxhash.xxh3_128(text)
    code = {name: file.read(length) for name, length in header["code"].items()}
    for part in code.values():
        checksum.update(part)
    if checksum.digest() != expected:
        raise Error("its checksum does not match")
    if header.get("name") != entry:
        raise Error("it was renamed, and holds another model")
    plan = plan_from_json(header["plan"])
    fields = {name: header[name] for name in ("target", "threads", "loader", "sources", "warnings")}
    weights = _read_weights(file, header["weights"], header["files"])
    return Artifact(plan, code, weights, **fields), header["files"]


def _read_weights(entry: BinaryIO, listed: list[tuple[str, int]], files: Sequence[str]) -> Weights:
    found = weight_files.load(files, {digest: size for digest, size in listed if size >= _SHARED_FROM_BYTES})
    small = [(digest, size) for digest, size in listed if size < _SHARED_FROM_BYTES]
    allocator = WeightAllocator(sum(size for _, size in small))
    for digest, size in small:
        weight_files.read_checked(entry, allocator.reserve(size), digest)
        found[digest] = allocator.commit(digest)
    allocator.close()
    return Weights([found[digest] for digest, _ in listed])
