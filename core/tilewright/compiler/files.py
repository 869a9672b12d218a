"""A model's files, as they were when they were hashed.

The cache's key is made from the files, and the compiler reads each weight from them much later. So a file is hashed in
blocks, and every block that is read afterwards is checked against its digest. Whatever happens to the file meanwhile,
a read gives the bytes that were hashed, or fails.

A large file that has not changed since it was last hashed is known by its stamp, and is hashed only if it is read.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import xxhash

from tilewright.compiler.links import resolve_weights
from tilewright.errors import Error
from tilewright.runtime import manifest, memory, stamps

_BLOCK = 1 << 16
_STAMPED_FROM_BYTES = 32 << 20
_SAMPLES = 32
_SAMPLE_BYTES = 1024
_MOST_OPEN = 64
"""Some models have a file for each tensor, which is more than a process may have open."""


class File:
    """While it is open, it can be read even after its path has been replaced or deleted."""

    def __init__(self, source: Path | bytes, title: str) -> None:
        """`title` is what an error calls it. Raises `OSError` if it cannot be read."""
        self.has_changed = False
        self.title = title
        self._descriptor: int | None = None
        self._held: memoryview | None = None
        self._digests: list[bytes] | None = None
        """The digest of each block, once the file has been hashed."""
        self._version: tuple[int, ...] | None = None
        if isinstance(source, bytes):
            self._held = memoryview(source)
            self.size = len(source)
            self.digest = xxhash.xxh3_128_hexdigest(source)
            return
        self._path = source
        self._descriptor = _open(source)
        try:
            self._status = os.fstat(self._descriptor)
            self._version = _version(self._status)
            self.size, self.digest = self._identify(self._descriptor)
        except BaseException:
            self.close()
            raise

    def read(self, start: int, length: int) -> memoryview:
        """Gives fewer bytes only at the end of the file."""
        if self._held is not None:
            return self._held[start : start + length]
        return self._read_into(np.empty(max(min(length, self.size - start), 0), np.uint8).data, start)

    def hold(self) -> None:
        """Copy it into memory, where no later change can reach it."""
        if self._held is None:
            self._held = self._read_into(memory.allocate(self.size, "the model's files").data, 0)

    def close(self) -> None:
        """Unless it is held, each later read opens its path again."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def is_at(self, path: Path) -> bool:
        """Whether `path` still leads to this file, with no sign of a write since it was opened. Bytes never change."""
        try:
            return self._version is None or _version(path.stat()) == self._version
        except OSError:
            return False

    def require_unchanged(self) -> None:
        if self.has_changed:
            raise Error(f"{self.title} changed while it was being compiled; compile it again")

    def _identify(self, descriptor: int) -> tuple[int, str]:
        """Return the file's size and digest, from its stamp if it has one."""
        status = self._status
        can_stamp = False
        if status.st_size >= _STAMPED_FROM_BYTES:
            sample = _sample(descriptor, status.st_size)
            if (digest := stamps.recall(status, sample)) is not None:
                return status.st_size, digest
            can_stamp = stamps.can_stamp(descriptor, status) and _flush(descriptor)
        size, self._digests = _hash_blocks(descriptor)
        digest = _combined(self._digests)
        if can_stamp and stamps.path_for(os.fstat(descriptor)) == stamps.path_for(status):
            stamps.remember(status, sample, digest)
        return size, digest

    def _block_digests(self, descriptor: int) -> list[bytes]:
        if self._digests is None:
            _, digests = _hash_blocks(descriptor)
            if _combined(digests) != self.digest:
                stamps.forget(self._status)
                self.has_changed = True
            self.require_unchanged()
            self._digests = digests
        return self._digests

    def _read_into(self, buffer: memoryview, start: int) -> memoryview:
        filled = 0
        while filled < len(buffer):
            number, skipped = divmod(start + filled, _BLOCK)
            part = memoryview(self._block(number))[skipped : skipped + len(buffer) - filled]
            buffer[filled : filled + len(part)] = part
            filled += len(part)
        return buffer.toreadonly()

    def _block(self, number: int) -> bytes:
        start = number * _BLOCK
        try:
            descriptor = _open(self._path) if self._descriptor is None else self._descriptor
            try:
                expected = self._block_digests(descriptor)[number]
                block = os.pread(descriptor, min(_BLOCK, self.size - start), start)
            finally:
                if descriptor != self._descriptor:
                    os.close(descriptor)
        except OSError as problem:
            self.has_changed = True
            raise Error(f"{self.title} can no longer be read ({problem.strerror}); compile it again") from None
        self.has_changed |= xxhash.xxh3_128_digest(block) != expected
        self.require_unchanged()
        return block


class ModelFiles:
    """A model's file or its bytes, and the files of weights that it names. Each is opened and hashed once."""

    def __init__(
        self, source: Path | bytes, path: Path | None = None, in_memory: Mapping[str, bytes] | None = None
    ) -> None:
        """If `source` is bytes, its weights are looked for as those of a model at `path` are.

        `in_memory` has the contents of files of weights by their locations. It comes before the disk.
        """
        path = source if isinstance(source, Path) else path
        self.origin = "the model" if path is None else str(path)
        """What errors call the model."""
        self._path: Path | None = None
        """The model's path in its real folder, so that a later chdir or a swapped link does not move the weights."""
        self.named: set[str] = set()
        """The locations of the external files that the front end has asked for."""
        self._in_memory = {location: File(data, location) for location, data in (in_memory or {}).items()}
        self._external: dict[str, File | str] = {}
        self._by_path: dict[Path, File] = {}
        try:
            if isinstance(source, Path):
                _require_file(source)
            if path is not None:
                self._path = Path(os.path.realpath(path.parent), path.name)
            self.model = File(source, f"{self.origin}: it")
        except (OSError, ValueError) as problem:
            cause = getattr(problem, "strerror", problem)
            raise Error(f"{self.origin}: {cause}; expected the path of an ONNX file") from None

    def external(self, locations: Iterable[str]) -> dict[str, File | str]:
        """The file at each location, or else why it cannot be read. That is an error only if a node needs it."""
        found = {location: self._at(location) for location in sorted(locations)}
        self.named.update(found)
        if self._path is not None and found:
            # They were opened one after another, so a deploy meanwhile would leave some of each version.
            for name, file in {self._path.name: self.model, **found}.items():
                if isinstance(file, File):
                    file.has_changed |= not file.is_at(self._path.parent / name)
            self.require_unchanged()
        return found

    def digests(self, locations: Iterable[str]) -> dict[str, str]:
        """The digest of the file at each location. It is empty for one that cannot be read."""
        found = {location: self._at(location) for location in sorted(locations)}
        return {location: file.digest if isinstance(file, File) else "" for location, file in found.items()}

    def hold(self) -> None:
        """Copy all that has been opened into memory, and never look at the disk again."""
        for file in self._files():
            file.hold()
        self.detach()

    def detach(self) -> None:
        """Open no more files. Those that are open can still be read after their paths are replaced or deleted."""
        self._path = None

    def require_unchanged(self) -> None:
        """Raise the error of any read that failed, in case the compiler took it for a reason to try another way."""
        for file in self._files():
            file.require_unchanged()

    def close(self) -> None:
        for file in self._files():
            file.close()

    def _files(self) -> list[File]:
        return [self.model, *self._by_path.values()]

    def _at(self, location: str) -> File | str:
        if location not in self._external:
            self._external[location] = self._open_external(location)
        return self._external[location]

    def _open_external(self, location: str) -> File | str:
        if location in self._in_memory:
            return self._in_memory[location]
        if self._path is None:
            return "is a separate file; pass the model's path, not its bytes"
        if (path := resolve_weights(self._path, location)) is None:
            return "is outside the model's folder; copy it there"
        if path not in self._by_path:
            if not os.path.isfile(path):
                return "is not there; copy it beside the model"
            try:
                self._by_path[path] = File(path, f"{self.origin}: its file '{location}'")
            except OSError as problem:
                return f"cannot be read: {problem.strerror}"
            if len(self._by_path) > _MOST_OPEN:
                self._by_path[path].close()
        return self._by_path[path]


def _open(path: Path) -> int:
    """Does not wait for a writer, should a pipe have taken the file's place."""
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)


def _hash_blocks(descriptor: int) -> tuple[int, list[bytes]]:
    """Return the size of an open file, and the digest of each of its blocks."""
    size = 0
    digests = []
    while block := os.pread(descriptor, _BLOCK, size):
        digests.append(xxhash.xxh3_128_digest(block))
        size += len(block)
        if len(block) < _BLOCK:
            break
    return size, digests


def _combined(digests: list[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(digests))


def _sample(descriptor: int, size: int) -> bytes:
    """Read a few pieces from all over a file. They tell apart the files of two disk images that have fixed times."""
    return b"".join(os.pread(descriptor, _SAMPLE_BYTES, size * number // _SAMPLES) for number in range(_SAMPLES))


def _flush(descriptor: int) -> bool:
    """Write a file's dirty pages out, so that the next write through a mapping sets its times. Say if none are left."""
    try:
        os.fsync(descriptor)
    except OSError as problem:
        return problem.errno in (errno.EINVAL, errno.EROFS)  # A file system that cannot be written has none.
    return True


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _require_file(path: Path) -> None:
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise Error(f"{path}: it is a folder{_about_folder(path)}")
    if not stat.S_ISREG(mode):
        raise Error(f"{path}: it is not a regular file; expected an ONNX file")


def _about_folder(folder: Path) -> str:
    if models := sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")]):
        return f"; pass the ONNX file in it, such as {models[0]}"
    if (folder / "saved_model.pb").exists():
        return " that holds a TensorFlow SavedModel; convert it to ONNX with tf2onnx"
    if (folder / "config.json").exists():
        return " that holds a Hugging Face model with no ONNX file; make one with 'optimum-cli export onnx'"
    if (folder / manifest.FILE).exists():
        return "; expected an ONNX file. An export is compiled already: open it with tw.load, or 'tilewright run'"
    return "; expected an ONNX file"
