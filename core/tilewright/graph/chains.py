"""Gathers a depthwise convolution and its 1x1 neighbours into a `conv_chain`, where a template wants one."""

import itertools
from collections.abc import Sequence

from tilewright.dispatch.template import Template
from tilewright.graph.fold import number_in
from tilewright.graph.fuse import Group, fuse
from tilewright.graph.graph import Graph, call_of, is_constant, joined_labels, reapply
from tilewright.graph.layout import Choose
from tilewright.ir import expr
from tilewright.ir.index import volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor
from tilewright.ops.chains import Step, conv_chain
from tilewright.target import Target


def gather_chains(
    graph: Graph, templates: dict[Tensor, Template], target: Target, choose: Choose
) -> tuple[Graph, dict[Tensor, Template]]:
    """Layouts must be settled. Returns the new graph, and the template for each of its nodes that has one."""

    def is_large(x: Tensor) -> bool:
        """Smaller maps stay in the threads' caches as they are."""
        return typical(volume(x.shape), 1) * x.dtype.bytes >= target.threads * target.cache_bytes[1] // 2

    if not any(_is_depthwise(node) and is_large(call_of(node).inputs[0]) for node in templates):
        return graph, templates
    readers, groups = graph.readers(), fuse(graph, dict.fromkeys(templates, False))
    links = {group.anchor: group for group in groups if group.anchor is group.nodes[0] and _is_link(group.nodes[0])}
    after: dict[Group | None, Group] = {}
    for group in links.values():
        (reader, *others), data = readers[group.result], call_of(group.nodes[0]).inputs[0]
        tail_reads = (x for node in group.nodes[1:] for x in call_of(node).inputs if x not in group.nodes)
        if reader in links and not others and all(map(is_constant, tail_reads)) and not is_constant(data):
            after[group] = links[reader]
    before: dict[Group | None, Group | None] = {later: earlier for earlier, later in after.items()}

    chains: dict[Tensor, tuple[Tensor, Template]] = {}
    taken: set[Group | None] = {None}
    for middle in (group for group in links.values() if _is_depthwise(group.nodes[0])):
        first, last = ([x] if x and x not in taken else [] for x in (before.get(middle), after.get(middle)))
        for chain in dict.fromkeys([(*first, middle, *last), (*first, middle), (middle, *last)]):
            is_worth_it = len(chain) > 1 and middle not in taken and is_large(chain[0].result)
            if is_worth_it and (chosen := choose(call_of(whole := _composite(chain)))):
                chains[chain[-1].nodes[0]] = whole, chosen[0]
                taken.update(chain)

    new, kept = dict[Tensor, Tensor](), dict[Tensor, Template]()

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor:
        old, template = chains.get(node, (node, templates.get(node)))
        new[node] = reapply(old, [new.get(x, x) for x in call_of(old).inputs])
        if template is not None:
            kept[new[node]] = template
        return new[node]

    return (graph.rewritten(rule), kept) if chains else (graph, templates)


def _is_depthwise(node: Tensor) -> bool:
    return call_of(node).op == "depthwise_conv2d"


def _is_link(node: Tensor) -> bool:
    call = call_of(node)
    is_conv = call.op in ("conv2d", "depthwise_conv2d") and is_constant(call.inputs[1])
    return is_conv and call.attrs["layout"] == call.attrs["out_layout"] == "NHWC"


def _composite(chain: Sequence[Group]) -> Tensor:
    """Up to the last convolution, whose own tail will be the epilogue."""
    nodes = [*itertools.chain.from_iterable(group.nodes for group in chain[:-1]), chain[-1].nodes[0]]
    reads = dict.fromkeys(x for node in nodes for x in call_of(node).inputs if x not in nodes)
    numbers = {x: (expr.const(number, x.dtype), x.shape) for x in reads if (number := number_in(x)) is not None}
    inputs = [x for x in reads if x not in numbers]
    places = {x: n for n, x in enumerate((*inputs, *nodes))} | numbers
    result = conv_chain(inputs, [Step.of(node, [places[x] for x in call_of(node).inputs]) for node in nodes])
    call_of(result).label = joined_labels(map(call_of, nodes))
    return result
