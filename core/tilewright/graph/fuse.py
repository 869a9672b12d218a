"""Cuts the graph into groups, each of which becomes one kernel.

A template's node or a reduction takes along its elementwise tail. Then every other node that has no reduction joins
its readers, if they are all in one group and it would not be recomputed there. Last, groups that reduce along the same
rows merge. A node with a serial block or a scan stays alone. Nodes are judged by the structure of their computes, so a
user's own fuse just as ours do. A kernel has one result, unless it computes several results of one call, as of a split.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field

from tilewright.dispatch.template import Template
from tilewright.graph.chooser import Chooser
from tilewright.graph.graph import Graph, call_of, formal_input, joined_labels, stages_of
from tilewright.ir import expr
from tilewright.ir.compute import MAX_DEPTH, depth_of_functions
from tilewright.ir.division import ravel
from tilewright.ir.index import ZERO, as_index, volume
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.scan import Scan
from tilewright.ir.serial import Serial
from tilewright.ir.tensor import Compute, Tensor, postorder

_MOST_NODES = 24
"""Bounds the depth of a kernel's expressions."""
_MOST_TAIL_DEPTH = MAX_DEPTH - 10
"""A tail must fit one expression, together with the last stage of its head."""
_MOST_RESULTS = 16
MOST_INPUTS = 64
"""No node brings more inputs to a kernel that would then have more than this. LLVM's time grows with their square."""


@dataclass(eq=False)
class Group:
    nodes: list[Tensor] = field(default_factory=list)
    """In order. The last is the result."""
    anchor: Tensor | None = None
    """The node that has a template."""
    is_serial: bool = False
    template: Template | None = None
    overwrites: Tensor | None = None
    """The input whose memory the result takes over, so that only the elements that change are written."""
    siblings: list[Tensor] = field(default_factory=list)
    """The nodes before the last that are read from outside too. They are other results of the last one's call."""

    @property
    def result(self) -> Tensor:
        return self.nodes[-1]

    @property
    def results(self) -> list[Tensor]:
        return [*self.siblings, self.result]

    @property
    def inputs(self) -> list[Tensor]:
        return list(dict.fromkeys(x for node in self.nodes for x in call_of(node).inputs if x not in self.nodes))

    @property
    def operands(self) -> set[Tensor]:
        """The inputs whose values reach the anchor unchanged, but for those that it needs exact."""
        if self.anchor is None:
            return set()
        call = call_of(self.anchor)
        rounded = [x for x in call.inputs if x not in call.exact]
        passing = [node for node in self.nodes if _only_picks(node)]
        return set(postorder(rounded, lambda x: call_of(x).inputs if x in passing else ())) - set(self.nodes)

    @property
    def is_view(self) -> bool:
        """Whether the result is its input's memory under another shape."""
        return self.anchor is None and not self.siblings and all(map(_is_view, self.nodes))

    @property
    def label(self) -> str:
        calls = [call_of(node) for node in self.nodes]
        return joined_labels(calls) or ", ".join(call.op for call in calls)


def fuse(graph: Graph, chooser: Chooser) -> list[Group]:
    """The groups of a graph whose layouts are settled, in an order in which they can run."""
    templates = graph.templates or {}
    anchors = {node: template.reads_moved for node, template in templates.items()}
    staging = {node for node, template in templates.items() if template.stages_input(chooser.workload(call_of(node)))}
    readers, position = graph.readers(), {node: n for n, node in enumerate(graph.nodes)}
    group_of: dict[Tensor, Group] = {}
    for node in graph.nodes:
        own = stages_of(node)
        is_serial = any(isinstance(stage, Serial | Scan) for stage in own)
        if node in anchors or is_serial or any(stage.reducer for stage in own):
            group_of[node] = Group([node], node if node in anchors else None, is_serial, templates.get(node))
    for head, group in list(group_of.items()):
        group.nodes += [] if group.is_serial else _tail(head, graph.nodes, position, readers, group_of)
        group_of.update(dict.fromkeys(group.nodes, group))
    for node in reversed(graph.nodes):
        if node not in group_of:
            homes = {None if reader is None else group_of[reader] for reader in readers[node]}
            home = homes.pop() if len(homes) == 1 else None
            joins = home and _may_join(node, home, readers[node], anchors, home.anchor in staging)
            group_of[node] = home if home and joins else Group()
            group_of[node].nodes.append(node)
    for group in sorted(set(group_of.values()), key=lambda group: -max(map(position.__getitem__, group.nodes))):
        group.nodes.sort(key=position.__getitem__)
        homes = {None if reader is None else group_of[reader] for reader in readers[group.result]}
        if len(homes) == 1 and (home := homes.pop()) and _shares_rows(group, home):
            home.nodes[:0] = group.nodes
            group_of.update(dict.fromkeys(group.nodes, home))
    groups = list(dict.fromkeys(group_of.values()))
    for group in groups:
        group.nodes.sort(key=position.__getitem__)
        group.overwrites = _overwritten(group, graph, readers, group_of)
    return _with_siblings_joined(sorted(groups, key=lambda group: position[group.result]))


def _overwritten(
    group: Group, graph: Graph, readers: Mapping[Tensor, list[Tensor | None]], group_of: Mapping[Tensor, Group]
) -> Tensor | None:
    """The input that a group may update in place: a state, or the result of a kernel that nothing else reads."""
    node = group.result
    target = call_of(node).aliases.get(node) if group.nodes == [node] else None
    if target is None:
        return None
    is_spare = target in group_of and not group_of[target].is_view and readers[target] == [node]
    return target if is_spare or graph.updates.get(target) is node else None


def _with_siblings_joined(groups: list[Group]) -> list[Group]:
    """Results of one call that would each be a kernel become one kernel, which runs where the first of them would."""
    joined: list[Group] = []
    gathering: dict[Hashable, Group] = {}
    for group in groups:
        node = group.result
        if len(call_of(node).outputs) == 1 or len(group.nodes) > 1 or group.is_view:
            joined.append(group)
            continue
        # A result with other sizes may have to wait until a run has counted those.
        key = call_of(node), frozenset(dim for stage in stages_of(node) for dim in stage.dims)
        if key in gathering and len(gathering[key].nodes) < _MOST_RESULTS:
            gathering[key].siblings.append(gathering[key].result)
            gathering[key].nodes.append(node)
        else:
            gathering[key] = group
            joined.append(group)
    return joined


def _tail(
    head: Tensor,
    nodes: list[Tensor],
    position: dict[Tensor, int],
    readers: dict[Tensor, list[Tensor | None]],
    taken: Collection[Tensor],
) -> list[Tensor]:
    """The longest run of elementwise nodes after `head` from which only the last value escapes."""
    members, best = [head], 0
    depths = {head: 0}
    expansion = 0
    waiting = [len(nodes) if reader is None else position[reader] for reader in readers[head]]
    heapq.heapify(waiting)
    while waiting and waiting[0] < len(nodes) and len(members) < _MOST_NODES:
        node = nodes[heapq.heappop(waiting)]
        if node in members:
            continue
        if node in taken or not all(_reads_in_place(node, x) for x in call_of(node).inputs if x in members):
            break
        values = [value for stage in stages_of(node) for value in stage.values]
        depths[node] = max(depths.get(x, 0) for x in call_of(node).inputs) + max(value.depth for value in values) - 1
        expansion += depth_of_functions(values)
        if depths[node] + expansion > _MOST_TAIL_DEPTH:
            break
        members.append(node)
        if all(nodes[n] is node for n in waiting if n < len(nodes)) and len(nodes) not in waiting:
            best = len(members) - 1
        for reader in readers[node]:
            heapq.heappush(waiting, len(nodes) if reader is None else position[reader])
    return members[1 : best + 1]


def _may_join(
    node: Tensor, group: Group, readers: list[Tensor | None], anchors: Mapping[Tensor, bool], is_staging: bool
) -> bool:
    if len(group.nodes) >= _MOST_NODES or group.is_serial:
        return False
    if len(brought := set(call_of(node).inputs)) > 1 and len(brought.union(group.inputs)) - 1 > MOST_INPUTS:
        return False
    head = group.nodes[0]
    if group.anchor is not None and any(reader in _feeding(group) for reader in readers):
        if not is_staging or not all(reader in _feeding(group) for reader in readers):
            return anchors[group.anchor] and _only_moves(node)
        head, *others = call_of(group.anchor).inputs
        if group.anchor in readers:
            return node is head and node not in others and not _is_view(node) and not _transposes(node)
        if _transposes(node):
            return False
    reads = [
        (stage, load)
        for r in readers
        if r is not None
        for stage in stages_of(r)
        for load in stage.loads_of(formal_input(r, node))
    ]
    if len(reads) > 1 and not all(reader is not None and _reads_in_place(reader, node) for reader in readers):
        return _only_moves(node) and len(reads) <= 3
    # Moving elements costs nothing extra, however often it is repeated. Arithmetic should be done once.
    points = as_index(volume(node.shape))
    visits = (volume(axis.extent for axis in (*stage.axes, *stage.reduce_axes)) for stage, _ in reads)
    grows = any((visit - points).hi > 0 for visit in visits) or (volume(head.shape) - points).hi > 0
    return _only_moves(node) or not grows


def _feeding(group: Group) -> list[Tensor]:
    """The anchor, and the nodes of its group that it reads through."""
    assert group.anchor is not None
    return postorder([group.anchor], lambda node: [x for x in call_of(node).inputs if x in group.nodes])


def _shares_rows(producer: Group, consumer: Group) -> bool:
    """Whether both work on the same rows and reduce along nothing else, as the parts of a spelled-out norm do."""
    rows, nodes = consumer.result.shape[:-1], [*producer.nodes, *consumer.nodes]
    if any(group.anchor or group.is_serial for group in (producer, consumer)) or not rows or len(nodes) > _MOST_NODES:
        return False
    reductions = [node for node in nodes if not call_of(node).elementwise]
    for node in reductions:
        folds = [stage for stage in stages_of(node) if stage.reducer]
        if not folds or any(fold.tensors[0].shape != (*rows, 1) for fold in folds):
            return False
    return bool(reductions) and all(node.shape[:-1] == rows for node in nodes)


def _single_stage(node: Tensor) -> Compute | None:
    stage, *others = stages_of(node)
    return None if others or stage.reducer or isinstance(stage, Serial | Scan) else stage


def _reads_in_place(node: Tensor, source: Tensor) -> bool:
    """Whether each element of `node` reads only the same element of `source`."""
    stage = _single_stage(node)
    if stage is None or node.shape != source.shape:
        return False
    return all(
        index is axis.index or (index is ZERO and size == 1)
        for load in stage.loads_of(formal_input(node, source))
        for index, axis, size in zip(load.args[1:], stage.axes, node.shape, strict=True)
    )


def _only_moves(node: Tensor) -> bool:
    stage = _single_stage(node)
    return stage is not None and len(stage.values) == 1 and stage.values[0].op == "load"


def _only_picks(node: Tensor) -> bool:
    """Whether it has no arithmetic, as a move, a pad or a concatenation."""
    stage = _single_stage(node)
    picks = ("load", "const", "select", "and", "or", "not", "below_zero")
    return stage is not None and (_only_moves(node) or all(part.op in picks for part in expr.walk(stage.values)))


def _transposes(node: Tensor) -> bool:
    """Whether a row of `node` is scattered over some input. That takes a schedule of its own."""
    stage = _single_stage(node)
    if stage is None or not stage.axes:
        return stage is None
    offsets = (ravel(load.args[1:], load.args[0].shape) for load in expr.loads(stage.values))
    return any(offset.coefficient(stage.axes[-1]) not in (0, 1) for offset in offsets)


def _is_view(node: Tensor) -> bool:
    stage = _single_stage(node)
    if stage is None or not _only_moves(node) or len(set(call_of(node).inputs)) > 1:
        return False
    source, *indices = stage.values[0].args
    moved = ravel(indices, source.shape) - ravel([axis.index for axis in stage.axes], node.shape)
    units = Rewriter({axis: ZERO for axis, size in zip(stage.axes, node.shape, strict=True) if size == 1})
    return units.index(moved) is ZERO and volume(node.shape) == volume(source.shape)
