"""Digests of all that a compiled model depends on, for the cache's keys."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import llvmlite
import xxhash

from tilewright.errors import Error
from tilewright.ir.index import Size
from tilewright.runtime.cache import FORMAT_VERSION
from tilewright.runtime.jit import host_processor
from tilewright.runtime.options import Options
from tilewright.target import host

_CHUNK = 1 << 19


def combine(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def reading(path: Path) -> BinaryIO:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise Error(f"{path}: it is {'a folder' if path.is_dir() else 'not a regular file'}; expected an ONNX file")
        return path.open("rb")
    except (OSError, ValueError) as problem:
        raise Error(f"{path}: {getattr(problem, 'strerror', problem)}; expected the path of an ONNX file") from None


def of_contents(source: Path | bytes) -> str:
    if isinstance(source, bytes):
        return xxhash.xxh3_128_hexdigest(source)
    digest = xxhash.xxh3_128()  # Not by hashlib.file_digest, whose import would slow a cache hit.
    with reading(source) as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def of_settings(options: Options, shapes: Mapping[str, Sequence[Size]]) -> str:
    sizes = sorted(
        (name, [size if isinstance(size, int) else str(size) for size in shape]) for name, shape in shapes.items()
    )
    return combine(options, sizes, _of_installation())


@functools.cache
def _of_installation() -> str:
    """The processor, LLVM, and the sources of the core and of each plugin, so that editing a checkout counts too."""
    points = sorted(importlib.metadata.entry_points(group="tilewright"))
    sources = xxhash.xxh3_128()
    for package in sorted({"tilewright", *(point.module.partition(".")[0] for point in points)}):
        with contextlib.suppress(OSError, ImportError, ValueError):  # A broken plugin is reported when it is loaded.
            if spec := importlib.util.find_spec(package):
                folders = spec.submodule_search_locations or []
                files = [path for folder in folders for path in Path(folder).rglob("*.py")]
                for path in sorted(files) if folders else [Path(spec.origin or "")]:
                    sources.update(path.read_bytes())
    plugins = [(point.name, point.value) for point in points]
    return combine(
        FORMAT_VERSION, llvmlite.__version__, host_processor(), host.cache_bytes(), plugins, sources.hexdigest()
    )
