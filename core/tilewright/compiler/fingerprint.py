"""Digests of all that a compiled model depends on besides its files, for the cache's keys."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import llvmlite
import xxhash

from tilewright.ir.index import Size
from tilewright.runtime.cache import FORMAT_VERSION
from tilewright.runtime.jit import host_processor
from tilewright.runtime.options import Options
from tilewright.target import host

_TOOLCHAIN_VARIABLES = ("CC", "CFLAGS", "CXX", "CXXFLAGS", "LDFLAGS")
"""By convention these choose the compiler and its flags, for a backend that generates C."""


def combine(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def of_settings(options: Options, shapes: Mapping[str, Sequence[Size]]) -> str:
    sizes = sorted(
        (name, [size if isinstance(size, int) else str(size) for size in shape]) for name, shape in shapes.items()
    )
    toolchain = [os.environ.get(name) for name in _TOOLCHAIN_VARIABLES]
    return combine(options, sizes, toolchain, _of_installation())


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
