"""Compiles a graph, unless the cache holds the result already. The compiler is imported only on a miss."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from tilewright.compiler.progress import Progress
from tilewright.runtime import cache, cache_files
from tilewright.runtime.artifact import Artifact, Stale
from tilewright.runtime.model import Model
from tilewright.runtime.options import Options

if TYPE_CHECKING:
    from tilewright.graph import Graph
    from tilewright.graph.divide import Divided

Digests = Callable[[Iterable[str]], Mapping[str, str]]
"""Gives the digests of a model's external files, as `cache.load` needs them."""


def from_cache(key: str, digests: Digests, options: Options) -> Model | None:
    """Open the cache's entry for a key, if there is one that suits this machine."""
    artifact = cache.load(key, digests)
    if artifact is not None:
        with contextlib.suppress(Stale):
            cached = artifact.open(options.device)
            artifact.warn()
            return cached
    return None


def through_cache(key: str, digests: Digests, options: Options, compile_it: Callable[[], Artifact | Model]) -> Model:
    """Open the cache's entry for a key, or else compile and store one."""
    if (cached := from_cache(key, digests, options)) is not None:
        return cached
    result = compile_it()
    if isinstance(result, Artifact):
        result = cache.store(key, result)
    return opened(result, options)


def opened(result: Artifact | Model, options: Options) -> Model:
    return result.open(options.device) if isinstance(result, Artifact) else result


def compiled(
    graph: Graph | Divided, options: Options, progress: Progress | None, *, is_for_cache: bool = False
) -> Artifact | Model:
    """Compile a graph. One that is for the cache takes what kernels it can from there."""
    from tilewright.compiler.pipeline import compile_graph

    return compile_graph(graph, options, progress=progress, is_for_cache=is_for_cache and cache_files.is_on())


@contextlib.contextmanager
def collecting_afterwards() -> Iterator[None]:
    """Pause the garbage collector. Compiling makes many small objects and little garbage, until the graph goes."""
    was_enabled = gc.isenabled()
    is_paused_by_another_compile = any(_paused)
    _paused.append(was_enabled)
    gc.disable()
    try:
        yield
    finally:
        _paused.remove(was_enabled)
        if was_enabled:
            gc.enable()
    # A full collection stops every thread for long, so it is only for a program that has turned the collector off.
    gc.collect(0 if was_enabled or is_paused_by_another_compile else 2)


_paused: list[bool] = []
"""For each compile in progress, whether it found the collector on."""
os.register_at_fork(after_in_child=lambda: gc.enable() if any(_paused) else None)
