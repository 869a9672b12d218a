"""An export's `manifest.json`: its format version, its Plan, and the size and checksum of each of its files."""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias, TypeVar

import xxhash

from tilewright.errors import Error
from tilewright.ir.tensor import Array
from tilewright.runtime import memory
from tilewright.runtime.weights import Weights

FILE = "manifest.json"
PENDING = "tilewright-pending"
"""The subfolder that holds those files of the latest export that have not yet been moved into place."""
EXPORT = "export"
KERNEL_LIBRARY = "kernel library"
_FORMAT_VERSIONS = (1, 2)
"""Version 2 has the Plan as statements. A kernel library's manifest has no Plan, and is still of version 1."""
_AGAIN = "copy it again, or export it again"
_Result = TypeVar("_Result")


Contents: TypeAlias = bytes | Array | Weights
"""What a file holds. Weights are written and hashed one at a time, so that they are never copied into one block."""


def pieces_of(contents: Contents) -> list[bytes | memoryview]:
    if isinstance(contents, Weights):
        return [array.data for array in contents.arrays]
    return [contents if isinstance(contents, bytes) else contents.data]


def digest(contents: Contents) -> str:
    checksum = xxhash.xxh3_128()
    for piece in pieces_of(contents):
        checksum.update(piece)
    return checksum.hexdigest()


def encode(fields: dict[str, Any], kind: str = EXPORT) -> bytes:
    version = 2 if kind == EXPORT else 1
    fields = json.loads(json.dumps({"kind": f"tilewright {kind}", "format": version, **fields}))
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in (fields | _checksum(fields)).items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def _checksum(fields: dict[str, Any]) -> dict[str, str]:
    """Of the values and not their text, so that a change of line endings is no damage."""
    others = {key: value for key, value in fields.items() if key != "checksum"}
    return {"checksum": digest(json.dumps(others, sort_keys=True).encode())}


def places(folder: Path, name: str) -> tuple[Path, Path]:
    """Where to look for a file, in order. It only ever moves from the first place to the second."""
    return folder / PENDING / name, folder / name


def open_file(folder: Path, name: str) -> BinaryIO:
    pending, final = places(folder, name)
    try:
        return pending.open("rb")
    except (FileNotFoundError, NotADirectoryError):
        return final.open("rb")


def read(folder: Path, kind: str = EXPORT) -> dict[str, Any]:
    return consistently(folder, lambda fields: fields, kind)


def consistently(folder: Path, use: Callable[[dict[str, Any]], _Result], kind: str = EXPORT) -> _Result:
    """Call `use` with the manifest. If it fails and a new export has come meanwhile, start again with that one."""
    while True:
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(open_file(folder, FILE))
                text = file.read()
            except OSError as problem:
                raise Error(
                    f"{folder}: its {FILE} cannot be read ({problem.strerror}); expected the folder of an export"
                ) from None
            try:
                return use(decode(text, folder, kind))
            except Error:
                if _is_current(file, folder):
                    raise


def _is_current(manifest: BinaryIO, folder: Path) -> bool:
    try:
        with open_file(folder, FILE) as current:
            return os.path.sameopenfile(manifest.fileno(), current.fileno())
    except OSError:
        return False


def decode(text: bytes, folder: Path, kind: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        raise Error(f"{folder}: its {FILE} is truncated or damaged; {_AGAIN}") from None
    found = fields.get("kind") if isinstance(fields, dict) else None
    if found != f"tilewright {kind}":
        is_ours = found in (f"tilewright {EXPORT}", f"tilewright {KERNEL_LIBRARY}")
        whose = f"that of a {found}" if is_ours else "not tilewright's"
        raise Error(f"{folder}: its {FILE} is {whose}; expected the folder of an export")
    if fields.get("format") not in _FORMAT_VERSIONS:
        raise Error(
            f"{folder}: it has format version {fields.get('format')}, and this release reads versions up to "
            f"{_FORMAT_VERSIONS[-1]}; upgrade tilewright, or export it again"
        )
    if fields | _checksum(fields) != fields:
        raise Error(f"{folder}: its {FILE} has been altered; {_AGAIN}")
    return dict(fields)


def read_file(folder: Path, fields: dict[str, Any], name: str) -> Array:
    """One of the export's files, if it is just as it was written."""
    size, checksum = fields["files"][name]
    try:
        with open_file(folder, name) as file:
            if (actual := os.fstat(file.fileno()).st_size) != size:
                raise Error(f"{folder / name}: it has {actual:,} bytes, and should have {size:,}; {_AGAIN}")
            data = memory.allocate(size, name)
            file.readinto(data.data)  # type: ignore[attr-defined]
    except OSError as problem:
        raise Error(f"{folder / name}: {problem.strerror}; {_AGAIN}") from None
    if digest(data) != checksum:
        raise Error(f"{folder / name}: it has been altered; {_AGAIN}")
    return data
