"""The passes that take a model's graph to the groups of nodes that become its kernels.

Rewrites come from the registry, and each names the phase in which it runs:

    imported    The graph is as its front end made it. This phase alone also runs for the `reference` target.
    quantised   Constants are folded, but integer weights are still behind their `dequantise`.
    folded      All constants are folded. Most rewrites belong here.
    laid_out    Each operator has its template, and its tensors have the layouts that this wants.
"""

import functools
from collections.abc import Iterable

from tilewright.dispatch import plugins
from tilewright.dispatch.rewrites import Rewrite, RewritePhase
from tilewright.graph.chooser import Chooser
from tilewright.graph.fold import fold_constants
from tilewright.graph.fuse import Group, fuse
from tilewright.graph.graph import Graph, call_of
from tilewright.graph.layout import settle_layouts
from tilewright.graph.rewriting import apply_rewrites
from tilewright.ops.quantisation import WIDENING
from tilewright.target import Target


def as_imported(graph: Graph, target: Target) -> Graph:
    """The graph that an interpreter runs. These rewrites are part of what a model means, and not for speed."""
    return apply_rewrites(graph, _rewrites("imported", target), target)


def optimise(graph: Graph, target: Target, chooser: Chooser) -> tuple[Graph, list[Group]]:
    """Returns the graph after all its passes, and its groups in an order in which they can run."""
    graph = as_imported(graph.deduplicated(), target)
    if any(call_of(node).op in WIDENING for node in graph.nodes):
        fold_but_integers = functools.partial(fold_constants, keep=WIDENING)
        graph = apply_rewrites(
            fold_but_integers(graph), _rewrites("quantised", target), target, chooser, fold_but_integers
        )
    graph = apply_rewrites(fold_constants(graph), _rewrites("folded", target), target, chooser, fold_constants)
    graph = settle_layouts(graph, chooser)
    graph = apply_rewrites(graph, _rewrites("laid_out", target), target, chooser, fold_constants)
    return graph, fuse(graph, chooser)


def _rewrites(phase: RewritePhase, target: Target) -> list[Rewrite]:
    """Plugins' rewrites come before the built-in ones, so that they can take a pattern for themselves."""
    registered: Iterable[Rewrite] = plugins.installed().rewrites.values()
    chosen = (each for each in registered if each.phase == phase and each.target in (None, *target.keys))
    return sorted(chosen, key=lambda rewrite: rewrite.replace.__module__.startswith("tilewright."))
