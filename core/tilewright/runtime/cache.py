"""The compile cache: a folder with one entry for each key. Nothing that goes wrong in it is an error.

An entry is named KEY.twc, or KEY-DIGEST.twc if the model has external files, so that models which differ only in those
each have their own. It holds weights, so only its owner may read it; and machine code, so it is used only if no other
user could have written it. It is:

    magic (8 bytes) | format version (4) | header length (4) | checksum (16) | JSON header | code | small weights

The checksum is XXH3-128 of the header and the code, and the header has the digest of each weight. Numbers are
little-endian. A large weight is in a file of its own, DIGEST.tww, which every entry that has this weight shares.
"""

import contextlib
import json
import logging
import os
import re
import stat
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from tilewright.errors import Error
from tilewright.ir.tensor import Array
from tilewright.runtime import weights
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.plan_json import plan_from_json, plan_to_json
from tilewright.runtime.weights import Weight, WeightAllocator, Weights

FORMAT_VERSION = 2
_MAGIC = b"tilewrit"
_PREFIX = struct.Struct("<8sII16s")
_CHUNK = 1 << 19
_SHARED_FROM_BYTES = 128 << 10
"""A weight of this size has a file of its own. Opening one for a smaller weight would cost more than it saves."""

_DEFAULT_LIMIT_MB = 4096
_OURS = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{32})?\.(twc|tww|[0-9a-f]{16}\.tmp)")
_ABANDONED_AFTER_S = 3600
_OTHERS_ACCESS = stat.S_IRWXG | stat.S_IRWXO
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH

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


def load(key: str, digests: Callable[[Iterable[str]], Mapping[str, str]]) -> Artifact | None:
    """`digests` takes the locations of the model's external files, and gives what `Artifact.sources` must be."""
    if not limit_bytes():
        return None
    path = _path(key, {})
    if not os.path.isfile(path):
        path = _path(key, digests(_locations(key)))
        if not os.path.isfile(path):
            return None
    try:
        with _open(path) as file:
            artifact = _read(file, path.name)
    except FileNotFoundError:  # It was evicted, or one of its weights was.
        return None
    except (OSError, Error) as problem:
        _log.warning("compiling again, because the cache entry %s is unusable: %s", path, problem)
        return None
    _mark_used(path, artifact)
    return artifact


def store(key: str, artifact: Artifact) -> None:
    limit = limit_bytes()
    if artifact.weights.size >= limit:
        if limit:
            _log.warning("the model is not cached, because it is larger than TILEWRIGHT_CACHE_MB allows")
        return
    path = _path(key, artifact.sources)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _make_private()
        for weight in _shared_weights(artifact):
            if not _is_stored(weight):
                _write_file(_weight_path(weight.digest), [weight.data.data])
        _write_file(path, _entry_contents(artifact, path.name))
        _mark_used(path, artifact)
        _evict(limit)
    except OSError as problem:
        _log.warning("the model is not cached (%s); TILEWRIGHT_CACHE_DIR chooses another folder", problem)


def entries() -> list[tuple[Path, os.stat_result]]:
    """Our files in the folder, most recently used first. Any others there are not ours to touch."""
    found = []
    with contextlib.suppress(OSError):
        for path in folder().iterdir():
            with contextlib.suppress(OSError):  # Another process may be evicting.
                if _OURS.fullmatch(path.name):
                    found.append((path, path.stat()))
    return sorted(found, key=lambda entry: (entry[1].st_mtime_ns, entry[0].suffix == ".tww"), reverse=True)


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


def _weight_path(digest: str) -> Path:
    return folder() / f"{digest}.tww"


def _shared_weights(artifact: Artifact) -> list[Weight]:
    return [weight for weight in artifact.weights.items if weight.data.size >= _SHARED_FROM_BYTES]


def _mark_used(path: Path, artifact: Artifact) -> None:
    """Eviction goes by these times. The weights come last, so that none is evicted before an entry that needs it."""
    with contextlib.suppress(OSError):
        os.utime(path)
        for weight in _shared_weights(artifact):
            os.utime(_weight_path(weight.digest))


def _locations(key: str) -> list[str]:
    """The external files that a model names. Any entry for its key tells, so the model need not be parsed."""
    with contextlib.suppress(OSError):
        for path in folder().glob(f"{key}-*.twc"):
            with contextlib.suppress(OSError, Error, LookupError, AttributeError), _open(path) as file:
                sources = _read_header(file)[0]["sources"]
                if _path(key, sources) == path:
                    return list(sources)
    return []


@contextlib.contextmanager
def _open(path: Path) -> Iterator[BinaryIO]:
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOFOLLOW)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise Error("it is not a regular file")
        if status.st_uid not in (os.geteuid(), 0) or status.st_mode & _OTHERS_WRITE:
            raise Error("another user could have written it; TILEWRIGHT_CACHE_DIR chooses a folder of your own")
        yield file


def _make_private() -> None:
    """Close this user's files to others. One that others could write is removed, or it would then be trusted."""
    for path, status in entries():
        if status.st_uid == os.geteuid() and status.st_mode & _OTHERS_ACCESS:
            with contextlib.suppress(OSError):
                if status.st_mode & _OTHERS_WRITE:
                    path.unlink()
                    continue
                with _open(path) as file:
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


def _write_file(path: Path, contents: Iterable[bytes | memoryview]) -> None:
    """Write a private file, which appears whole or not at all."""
    partial = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if os.fstat(file.fileno()).st_mode & _OTHERS_ACCESS:
                raise OSError(f"the file system of {path.parent} cannot keep a file private")
            file.writelines(contents)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _is_stored(weight: Weight) -> bool:
    """Whether the cache has an intact file of this weight."""
    checksum = xxhash.xxh3_128()
    with contextlib.suppress(OSError, Error), _open(_weight_path(weight.digest)) as file:
        while chunk := file.read(_CHUNK):
            checksum.update(chunk)
    return checksum.hexdigest() == weight.digest


def _entry_contents(artifact: Artifact, name: str) -> list[bytes | memoryview]:
    header = {
        "name": name,
        "plan": plan_to_json(artifact.plan),
        "code": {name: len(code) for name, code in artifact.code.items()},
        "weights": [(weight.digest, weight.data.size) for weight in artifact.weights.items],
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


def _read(file: BinaryIO, entry: str) -> Artifact:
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
    return Artifact(plan, code, _read_weights(file, header["weights"]), **fields)


def _read_weights(entry: BinaryIO, listed: list[tuple[str, int]]) -> Weights:
    """The weights are copied, not mapped: huge pages are faster, and a file that changes cannot reach them."""
    allocator = WeightAllocator(sum(size for _, size in listed))
    found = []
    for digest, size in listed:
        if size < _SHARED_FROM_BYTES:
            _read_checked(entry, allocator.reserve(size), digest)
            found.append(allocator.commit(digest))
        elif (weight := weights.held(digest)) is not None:
            found.append(weight)
        else:
            with _open(_weight_path(digest)) as file:
                _read_checked(file, allocator.reserve(size), digest)
            found.append(allocator.commit(digest))
    allocator.close()
    return Weights(found)


def _read_checked(file: BinaryIO, data: Array, digest: str) -> None:
    """Fill `data` from a file. Each chunk is hashed while it is still in the processor's cache."""
    checksum = xxhash.xxh3_128()
    for start in range(0, data.size, _CHUNK):
        chunk = data[start : start + _CHUNK].data
        count = file.readinto(chunk)  # type: ignore[attr-defined]
        checksum.update(chunk[:count])
    if checksum.hexdigest() != digest:
        raise Error("the checksum of one of its weights does not match")
