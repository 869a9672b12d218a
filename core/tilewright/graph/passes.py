"""The passes that take a model's graph to the groups of nodes that become its kernels."""

from tilewright.graph.chains import gather_chains
from tilewright.graph.chooser import Chooser
from tilewright.graph.fold import fold_constants
from tilewright.graph.fuse import Group, fuse
from tilewright.graph.graph import Graph, call_of
from tilewright.graph.layout import settle_layouts
from tilewright.graph.patterns import gather_attention
from tilewright.graph.quantised import narrow_products
from tilewright.graph.simplify import fold_batch_norm, fold_moves
from tilewright.target import Target


def optimise(graph: Graph, target: Target, chooser: Chooser) -> tuple[Graph, list[Group]]:
    """Returns the graph after all its passes, and its groups in an order in which they can run."""
    graph = narrow_products(graph, target, chooser.choose)
    graph = fold_constants(fold_moves(fold_batch_norm(fold_constants(graph))))
    graph = fold_constants(gather_attention(graph, lambda call: chooser.choose(call) is not None))
    graph, templates = settle_layouts(graph, chooser.choose)
    graph, templates = gather_chains(graph, templates, target, chooser.choose)
    staging = {node for node, template in templates.items() if template.stages_input(chooser.workload(call_of(node)))}
    groups = fuse(graph, {node: template.reads_moved for node, template in templates.items()}, staging)
    for group in groups:
        group.template = templates[group.anchor] if group.anchor else None
    return graph, groups
