"""The compile cache: a folder with one entry for each key. Nothing that goes wrong in it is an error.

An entry is named KEY.twc, or KEY-DIGEST.twc if the model has external files, so that models which differ only in those
each have their own. It is:

    magic (8 bytes) | format version (4) | the lengths of the next three parts (4 each) | checksum (16)
    | kernels' keys | kernels' JSON records | JSON header | code | small weights

The checksum is XXH3-128 of all from the keys to the code, and the header has the digest of each weight. Numbers are
little-endian. The other weights are in files that entries share, which `weight_files.py` describes.

Each kernel has a key of its own, by which a compile of another model finds it. A kernel needs no file of its own, so
it is as private as its entry, and it is evicted with the last entry that uses it.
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
from typing import Any, BinaryIO, NamedTuple

import xxhash

from tilewright.errors import Error
from tilewright.runtime import cache_files, stamps, weight_files
from tilewright.runtime.artifact import Artifact, ReusableKernel
from tilewright.runtime.cache_files import OTHERS_ACCESS, OTHERS_WRITE, open_trusted
from tilewright.runtime.cache_files import folder as folder
from tilewright.runtime.plan_json import plan_from_json, plan_to_json
from tilewright.runtime.weights import WeightAllocator, Weights

FORMAT_VERSION = 4
_MAGIC = b"tilewrit"
_PREFIX = struct.Struct("<8sIIII16s")
_KEY_BYTES = 16
_SHARED_FROM_BYTES = 128 << 10
"""A weight of this size is in a file that entries share. Opening one for less would cost more than it saves."""

_BASE_LIMIT_BYTES = 4096 << 20
_LARGE_MODELS_KEPT = 3
_OURS = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{32})?\.(twc|tww|tws|[0-9a-f]{16}\.tmp)")
_ABANDONED_AFTER_S = 3600
_ENTRIES_SEARCHED = 256
"""Kernels are looked for in this many entries, the most recently used, so that a full cache slows no compile."""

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


def load_kernels(keys: Iterable[str]) -> dict[str, tuple[ReusableKernel, bytes]]:
    """Return those of these kernels that some entry has, each with its code."""
    wanted = {bytes.fromhex(key) for key in keys}
    found = {}
    for path in [path for path, _ in entries() if path.suffix == ".twc"][:_ENTRIES_SEARCHED]:
        if not wanted:
            break
        # An unusable entry is reported when its own model is compiled.
        with contextlib.suppress(OSError, Error), open_trusted(path) as file:
            listed = _split_keys(file.read(_read_prefix(file)[0][0]))
            if wanted.isdisjoint(listed):
                continue
            file.seek(0)
            head = _read_head(file)
            code = _read_code(file, head)
            for key, (name, record) in zip(_split_keys(head.keys), json.loads(head.records), strict=True):
                if key in wanted:
                    wanted.remove(key)
                    found[key.hex()] = ReusableKernel(name, record), code[name]
    return found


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
                sources = _read_head(file).header["sources"]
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
    keys = b"".join(map(bytes.fromhex, artifact.kernels))
    records = json.dumps([*artifact.kernels.values()]).encode()
    parts = [keys, records, json.dumps(header).encode(), *artifact.code.values()]
    checksum = xxhash.xxh3_128()
    for part in parts:
        checksum.update(part)
    small_weights = (array.data for array in artifact.weights.arrays if array.size < _SHARED_FROM_BYTES)
    return [_PREFIX.pack(_MAGIC, FORMAT_VERSION, *map(len, parts[:3]), checksum.digest()), *parts, *small_weights]


class _Head(NamedTuple):
    """What comes before an entry's code."""

    keys: bytes
    records: bytes
    text: bytes
    header: dict[str, Any]
    """The same as `text`, parsed."""
    checksum: bytes


def _split_keys(keys: bytes) -> list[bytes]:
    return [keys[start : start + _KEY_BYTES] for start in range(0, len(keys), _KEY_BYTES)]


def _read_prefix(file: BinaryIO) -> tuple[list[int], bytes]:
    """The lengths of the keys, the records and the header, and the checksum that the entry should have."""
    prefix = file.read(_PREFIX.size)
    if len(prefix) < _PREFIX.size or not prefix.startswith(_MAGIC):
        raise Error("it is not a compiled model")
    _, version, *lengths, checksum = _PREFIX.unpack(prefix)
    if version != FORMAT_VERSION:
        raise Error(f"it has format version {version}, and this release reads version {FORMAT_VERSION}")
    if sum(lengths) > os.fstat(file.fileno()).st_size:
        raise Error("it is truncated or damaged")
    return lengths, checksum


def _read_head(file: BinaryIO) -> _Head:
    lengths, checksum = _read_prefix(file)
    keys, records, text = map(file.read, lengths)
    try:
        header = json.loads(text)
        small_weights = sum(length for _, length in header["weights"] if length < _SHARED_FROM_BYTES)
        size = _PREFIX.size + sum(lengths) + sum(header["code"].values()) + small_weights
    except (ValueError, LookupError, TypeError, AttributeError):
        size = -1
    if size != os.fstat(file.fileno()).st_size:
        raise Error("it is truncated or damaged")
    return _Head(keys, records, text, header, checksum)


def _read_code(file: BinaryIO, head: _Head) -> dict[str, bytes]:
    """Read each piece of code, and check it and the head against the checksum."""
    code = {name: file.read(length) for name, length in head.header["code"].items()}
    checksum = xxhash.xxh3_128()
    for part in (head.keys, head.records, head.text, *code.values()):
        checksum.update(part)
    if checksum.digest() != head.checksum:
        raise Error("its checksum does not match")
    return code


def _read(file: BinaryIO, entry: str) -> tuple[Artifact, list[str]]:
    """Return the artifact, and the names of the files of its weights."""
    head = _read_head(file)
    header = head.header
    code = _read_code(file, head)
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
