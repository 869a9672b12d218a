"""A compiled model as data, and its file format.

    magic (8 bytes) | format version (4) | header length (4) | checksum (16) | JSON header | code | weights

The checksum is XXH3-128 of all that follows it. Numbers are little-endian.
"""

from __future__ import annotations

import importlib
import json
import logging
import os
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import BinaryIO

import xxhash

from tilewright.errors import Error
from tilewright.ir.tensor import Array
from tilewright.runtime import memory
from tilewright.runtime.model import Executable, Model
from tilewright.runtime.plan import Plan

FORMAT_VERSION = 1
_MAGIC = b"tilewrit"
_PREFIX = struct.Struct("<8sII16s")
_CHUNK = 1 << 19


class Stale(Error):
    """Raised by a loader that finds another device or driver than the code was built for. The cache then misses."""


@dataclass(frozen=True)
class Artifact:
    plan: Plan
    code: Mapping[str, bytes]
    weights: Array
    target: str
    threads: int
    loader: str
    """ "module:function", which takes the artifact and a device and returns an `Executable`."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """Digests of the other files that the model was read from, by path relative to it."""
    warnings: Sequence[str] = ()
    """What the compile had to say. A cache hit says it again."""
    uploaded: dict[Hashable, object] | None = None
    """For a part of a Plan: the weights that it and the other parts have put on a device."""

    def warn(self) -> None:
        for warning in self.warnings:
            logging.getLogger("tilewright").warning("%s", warning)

    def load(self, device: str | None) -> Executable:
        module, _, function = self.loader.partition(":")
        load: Callable[[Artifact, str | None], Executable] = getattr(importlib.import_module(module), function)
        if self.plan.main is None:
            return load(self, device)
        from tilewright.runtime.flow import FlowExecutable

        return FlowExecutable(self.plan, [load(part, device) for part in self.parts()])

    def open(self, device: str | None) -> Model:
        return Model(self.plan.signature, self.load(device), self.target, self.threads)

    def parts(self) -> list[Artifact]:
        """The names of a part's code start with its number and a dot."""
        code: list[dict[str, bytes]] = [{} for _ in self.plan.parts]
        uploaded: dict[Hashable, object] = {}
        for key, contents in self.code.items():
            number, _, name = key.partition(".")
            code[int(number)][name] = contents
        return [replace(self, plan=plan, code=code[n], uploaded=uploaded) for n, plan in enumerate(self.plan.parts)]

    def write(self, file: BinaryIO) -> None:
        header = {
            "plan": self.plan.to_json(),
            "code": {name: len(code) for name, code in self.code.items()},
            "weights": self.weights.size,
            "target": self.target,
            "threads": self.threads,
            "loader": self.loader,
            "sources": dict(self.sources),
            "warnings": self.warnings,
        }
        parts: list[bytes | memoryview] = [json.dumps(header).encode(), *self.code.values(), self.weights.data]
        checksum = xxhash.xxh3_128()
        for part in parts:
            checksum.update(part)
        file.write(_PREFIX.pack(_MAGIC, FORMAT_VERSION, len(parts[0]), checksum.digest()))
        file.writelines(parts)

    @staticmethod
    def read(file: BinaryIO) -> Artifact:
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
