"""Applies rewrites to a graph, until none of them finds anything more to do.

Each rewrite in turn sweeps the whole graph. Its matches are all found on the graph as it stands, and are then replaced
together. Two matches that overlap are never both replaced in one sweep; the second gets another chance in the next.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.dispatch.rewrites import Match, Replacement, Rewrite
from tilewright.dispatch.template import Template
from tilewright.errors import Error
from tilewright.graph import matching
from tilewright.graph.chooser import Chooser
from tilewright.graph.graph import Graph, call_of, is_node, joined_labels
from tilewright.ir.tensor import Call, Tensor, postorder
from tilewright.target import Target

_MOST_ROUNDS = 50
"""Rounds that leave the graph smaller than it has ever been do not count, since those must come to an end."""


def apply_rewrites(
    graph: Graph,
    rewrites: Sequence[Rewrite],
    target: Target,
    chooser: Chooser | None = None,
    tidy: Callable[[Graph], Graph] = lambda graph: graph,
) -> Graph:
    """`tidy` runs after each sweep that changed the graph. With no `chooser`, no operator has a template."""
    sweeper = _Sweeper(graph, target, chooser)
    last_to_change = None
    fewest_nodes = len(graph.nodes)
    rounds = 0
    while rounds < _MOST_ROUNDS:
        changers = []
        for rewrite in rewrites:
            if replacements := sweeper.replacements(rewrite):
                sweeper = _Sweeper(tidy(sweeper.replaced(replacements, rewrite)), target, chooser)
                changers.append(last_to_change := rewrite)
            elif rewrite is last_to_change:  # Every rewrite has now seen the graph as it is.
                return sweeper.graph
        if not changers:
            return sweeper.graph
        rounds += len(sweeper.graph.nodes) >= fewest_nodes
        fewest_nodes = min(fewest_nodes, len(sweeper.graph.nodes))
    names = " and ".join(f"'{rewrite.name}'" for rewrite in changers)
    raise Error(
        f"the graph was still being changed by {names} after {_MOST_ROUNDS} rounds; "
        "a rewrite must return None for what it, or another, has made already"
    )


class _Sweeper:
    """Finds and replaces matches in one graph."""

    def __init__(self, graph: Graph, target: Target, chooser: Chooser | None) -> None:
        self.graph = graph
        self.target = target
        self.chooser = chooser
        self.readers = graph.readers()

    def replacements(self, rewrite: Rewrite) -> dict[Tensor, Tensor]:
        ops = matching.root_ops(rewrite.pattern)
        replacements: dict[Tensor, Tensor] = {}
        taken: set[Tensor] = set()
        for node in self.graph.nodes:
            if node in taken or (ops is not None and call_of(node).op not in ops):
                continue
            for found in matching.find(rewrite.pattern, node, self.readers):
                if not taken.isdisjoint(found.private):
                    continue
                match = _Match(self, rewrite, node, found)
                made = match.checked(rewrite.replace(match))
                if made and taken.isdisjoint(made):
                    replacements |= made
                    taken.update(found.private, made)
                    break
        return replacements

    def replaced(self, replacements: Mapping[Tensor, Tensor], rewrite: Rewrite) -> Graph:
        try:
            return self.graph.substituted(replacements)
        except Error as problem:
            raise Error(f"rewrite '{rewrite.name}': {problem}") from None

    def choose(self, call: Call) -> Template | None:
        """Once layouts are settled, only a template that is content with them will do."""
        chosen = None if self.chooser is None else self.chooser.choose(call)
        if chosen is None:
            return None
        template, layouts = chosen
        is_content = all(call.attrs.get(name) == layout for name, layout in layouts.items())
        return template if self.graph.templates is None or is_content else None


class _Match(Match):
    def __init__(self, sweeper: _Sweeper, rewrite: Rewrite, result: Tensor, found: matching.Found) -> None:
        self.result = result
        self.target = sweeper.target
        self._sweeper = sweeper
        self._rewrite = rewrite
        self._found = found

    def __getitem__(self, name: str) -> Any:
        if name not in self._found.named:
            known = ", ".join(map(repr, self._found.named)) or "none"
            raise Error(f"rewrite '{self._rewrite.name}' matched nothing named {name!r}; its names are {known}")
        return self._found.named[name]

    def __contains__(self, name: str) -> bool:
        return name in self._found.named

    def readers(self, tensor: Tensor) -> Sequence[Tensor | None]:
        return self._sweeper.readers.get(tensor, ())

    def template_for(self, tensor: Tensor) -> Template | None:
        settled = self._sweeper.graph.templates
        if settled is not None and tensor in self._sweeper.readers:
            return settled.get(tensor)
        return self._sweeper.choose(call_of(tensor)) if is_node(tensor) else None

    def estimate(self, tensor: Tensor) -> float:
        template, chooser = self.template_for(tensor), self._sweeper.chooser
        if template is None or chooser is None:
            return math.inf
        return template.estimate(chooser.workload(call_of(tensor)))

    @property
    def label(self) -> str:
        return joined_labels(map(call_of, self._vanishing()))

    def checked(self, replacement: Replacement) -> dict[Tensor, Tensor]:
        """What the rewrite returned, by the tensors that it replaces, with a label on every new node."""
        if replacement is None:
            return {}
        pairs = dict(replacement) if isinstance(replacement, Mapping) else {self.result: replacement}
        for old, new in pairs.items():
            if not isinstance(old, Tensor) or not is_node(old) or old not in self._sweeper.readers:
                raise Error(
                    f"rewrite '{self._rewrite.name}' can replace only the results of the graph's nodes, not {old}"
                )
            if not isinstance(new, Tensor) or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise Error(
                    f"rewrite '{self._rewrite.name}' gave {new!r} in place of {old}; "
                    "it must return a tensor of the same shape and dtype, or None"
                )
            self._admit(old, new)
        return {old: new for old, new in pairs.items() if new is not old}

    def _admit(self, old: Tensor, new: Tensor) -> None:
        """Errors and profiles go on naming every node that was matched. New nodes get templates, if others have."""
        known, templates = self._sweeper.readers, self._sweeper.graph.templates
        reached = postorder([new], lambda x: call_of(x).inputs if is_node(x) and x not in known else ())
        fresh = [x for x in reached if is_node(x) and x not in known]
        kept = {call_of(x).label for x in fresh if x is not new}
        if new in fresh and not call_of(new).label:
            lost = (call_of(x) for x in self._vanishing() if call_of(x).label not in kept)
            call_of(new).label = joined_labels(lost) if old is self.result else call_of(old).label
        for node in reversed(fresh):  # A step that the rewrite made up is credited to the node that reads it.
            call = call_of(node)
            for source in call.inputs:
                if is_node(source) and source not in known and not call_of(source).label:
                    call_of(source).label = call.label if node is not new else call_of(old).label
            if templates is not None and (template := self._sweeper.choose(call_of(node))):
                templates[node] = template

    def _vanishing(self) -> list[Tensor]:
        """The matched nodes that nothing else reads, in order."""
        inside = set(self._found.private)
        return postorder([self.result], lambda node: [x for x in call_of(node).inputs if x in inside])
