"""The cache's files of weights, which entries share. A large one is mapped, and a small one is read.

A file is named DIGEST.tww, after the digest of its table. It is:

    the weights, one after another | the table, as JSON: the digest and size of each | the table's length (8 bytes)

A small model has a file for each weight. The weights of a large one go into one file, since only a long run of bytes
can be mapped in huge pages. Bytes that are read are always checked against their digests. A mapped file is checked once
after each boot, and is then known by its stamp.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import json
import os
import shutil
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import xxhash

from tilewright.errors import Error
from tilewright.ir.tensor import Array
from tilewright.runtime import cache_files, stamps, weights
from tilewright.runtime.memory import HUGE_PAGE
from tilewright.runtime.weights import Weight, WeightAllocator

MAPPED_FROM_BYTES = 32 << 20
"""Reading and checking fewer bytes than this takes about 10 ms."""
_ALWAYS_MAPPED_FROM_BYTES = 1 << 30
"""A smaller file is mapped only if it gets huge pages. Otherwise a copy, which does get them, is worth its time."""
_LENGTH_BYTES = 8
_READ_AT_ONCE = 1 << 19
_WRITTEN_AT_ONCE = 2 * HUGE_PAGE

Table = Sequence[tuple[str, int]]
"""The digest and the size of each weight of a file, in order."""


def path_of(name: str) -> Path:
    return cache_files.folder() / f"{name}.tww"


def store(wanted: Sequence[Weight], large_files: Iterable[Path]) -> list[str]:
    """See that the cache has these weights intact, and return the names of their files.

    One of the cache's `large_files` is used again if at least half of it is wanted.
    """
    missing = {weight.digest: weight for weight in wanted}
    names = []
    for path in large_files if missing else ():
        with contextlib.suppress(OSError, Error), cache_files.open_trusted(path) as file:
            table = _read_table(file, path.stem)
            if 2 * sum(size for digest, size in table if digest in missing) >= _bytes_in(table):
                _require_intact(file, path.stem, table)
                names.append(path.stem)
                for digest, _ in table:
                    missing.pop(digest, None)
    rest = list(missing.values())
    is_large = sum(weight.data.size for weight in rest) >= MAPPED_FROM_BYTES
    return [*names, *map(_store_together, [rest] if is_large else [[weight] for weight in rest])]


def load(names: Sequence[str], wanted: Mapping[str, int]) -> dict[str, Weight]:
    """Return the weights of these digests and sizes. Those that the process holds already are not loaded again."""
    found = {digest: weight for digest in wanted if (weight := weights.held(digest)) is not None}
    allocator = WeightAllocator(sum(size for digest, size in wanted.items() if digest not in found))
    for name in names:
        if len(found) == len(wanted):
            break
        with cache_files.open_trusted(path_of(name)) as file:
            table = _read_table(file, name)
            spans = {digest: span for digest, span in _spans(table) if digest in wanted and digest not in found}
            data = _mapped(file, name, table) if spans else None
            for digest, span in spans.items():
                if data is None:
                    file.seek(span.start)
                    read_checked(file, allocator.reserve(span.stop - span.start), digest)
                    found[digest] = allocator.commit(digest)
                else:
                    found[digest] = weights.hold_mapped(data[span], digest)
    allocator.close()
    if len(found) < len(wanted):
        raise Error("one of its weights is in none of its files")
    return found


def mapped_weights(names: Sequence[str], wanted: Container[str]) -> dict[str, Weight]:
    """Return those of the wanted weights that can be mapped, to take the place of copies that the process holds."""
    found: dict[str, Weight] = {}
    for name in names:
        with contextlib.suppress(OSError, Error), cache_files.open_trusted(path_of(name)) as file:
            table = _read_table(file, name)
            spans = {digest: span for digest, span in _spans(table) if digest in wanted}
            if (data := _mapped(file, name, table)) is not None:
                found |= {digest: weights.hold_mapped(data[span], digest) for digest, span in spans.items()}
    return found


def read_checked(file: BinaryIO, data: Array, digest: str) -> None:
    """Fill `data` from a file. Each chunk is hashed while it is still in the processor's cache."""
    checksum = xxhash.xxh3_128()
    for start in range(0, data.size, _READ_AT_ONCE):
        chunk = data[start : start + _READ_AT_ONCE].data
        count = file.readinto(chunk)  # type: ignore[attr-defined]
        checksum.update(chunk[:count])
    _require_digest(checksum.hexdigest(), digest)


def _store_together(group: Sequence[Weight]) -> str:
    table = [(weight.digest, weight.data.size) for weight in group]
    text = json.dumps(table).encode()
    name = xxhash.xxh3_128_hexdigest(text)
    path = path_of(name)
    with contextlib.suppress(OSError, Error), cache_files.open_trusted(path) as file:
        _require_intact(file, name, _read_table(file, name))
        return name
    ending = text + len(text).to_bytes(_LENGTH_BYTES, "little")
    contents = [*(weight.data.data for weight in group), memoryview(ending)]
    if _bytes_in(table) < MAPPED_FROM_BYTES:
        cache_files.write_private(path, contents)
        return name
    if shutil.disk_usage(path.parent).free < _bytes_in(table):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path.parent))
    # Dated back, it can have a stamp at once: any later write gives it another time.
    status = cache_files.write_private(path, _in_whole_pages(contents), time.time() - 2 * stamps.SETTLED_AFTER_S)
    with cache_files.open_trusted(path) as file:
        _stamp(file, status, name)
    return name


def _in_whole_pages(contents: Iterable[memoryview]) -> Iterator[memoryview]:
    """Regroup bytes into aligned pieces. The kernel caches a file in huge pages only if it is written in whole ones."""
    piece = memoryview(bytearray(_WRITTEN_AT_ONCE))
    filled = 0
    for part in contents:
        while part:
            count = min(len(part), len(piece) - filled)
            piece[filled : filled + count] = part[:count]
            part = part[count:]
            filled = (filled + count) % len(piece)
            if not filled:
                yield piece
    yield piece[:filled]


def _read_table(file: BinaryIO, name: str) -> Table:
    size = os.fstat(file.fileno()).st_size
    end = max(size - _LENGTH_BYTES, 0)
    length = int.from_bytes(os.pread(file.fileno(), _LENGTH_BYTES, end), "little")
    text = os.pread(file.fileno(), length, end - length) if length <= end else b""
    if xxhash.xxh3_128_hexdigest(text) == name:
        with contextlib.suppress(ValueError, TypeError):
            table = [(digest, size) for digest, size in json.loads(text)]
            if _bytes_in(table) + length == end:
                return table
    raise Error("a file of its weights is truncated or damaged")


def _bytes_in(table: Table) -> int:
    return sum(size for _, size in table)


def _spans(table: Table) -> Iterator[tuple[str, slice]]:
    ends = itertools.accumulate(size for _, size in table)
    return ((digest, slice(end - size, end)) for (digest, size), end in zip(table, ends, strict=True))


def _mapped(file: BinaryIO, name: str, table: Table) -> memoryview | None:
    """Map a file and check it. Return None if it is better read, or cannot be mapped safely."""
    size = _bytes_in(table)
    if size < MAPPED_FROM_BYTES:
        return None
    from tilewright.runtime.mapping import MappedFile

    try:
        mapping = MappedFile(file.fileno(), size)
    except OSError:
        return None
    _read_table(file, name)  # It may have been cut before the lease began.
    if size < _ALWAYS_MAPPED_FROM_BYTES and not mapping.has_huge_pages():
        return None
    data = mapping.view()
    status = os.fstat(file.fileno())
    if not _has_stamp(status, name):
        can_stamp = stamps.can_stamp(file.fileno(), status)
        for digest, span in _spans(table):
            _require_digest(xxhash.xxh3_128_hexdigest(data[span]), digest)
        if can_stamp:
            _stamp(file, status, name)
    return data


def _require_intact(file: BinaryIO, name: str, table: Table) -> None:
    if _has_stamp(os.fstat(file.fileno()), name):
        return
    for digest, span in _spans(table):
        checksum = xxhash.xxh3_128()
        for start in range(span.start, span.stop, _READ_AT_ONCE):
            checksum.update(os.pread(file.fileno(), min(_READ_AT_ONCE, span.stop - start), start))
        _require_digest(checksum.hexdigest(), digest)


def _require_digest(found: str, expected: str) -> None:
    if found != expected:
        raise Error("the checksum of one of its weights does not match")


def _has_stamp(status: os.stat_result, name: str) -> bool:
    return bool(_boot_id()) and stamps.recall(status, _boot_id()) == name


def _stamp(file: BinaryIO, status: os.stat_result, name: str) -> None:
    if _boot_id() and stamps.can_stamp(file.fileno(), status):
        stamps.remember(status, _boot_id(), name)


@functools.cache
def _boot_id() -> bytes:
    """A stamp lasts until the machine stops, since a file that had not reached the disk by then may be damaged."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        return b""
