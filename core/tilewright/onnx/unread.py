"""Finds the inputs that a run does not read, because they are used only by a branch that another input turns off.

A merged decoder has one branch for its first step and one for the later ones, and a flag to choose. Callers feed it
an empty key-value cache on the first step, whatever the names of that cache's axes promise.
"""

import collections

from tilewright.onnx.order import outer_names
from tilewright.onnx.protos import GraphProto
from tilewright.runtime.plan import Unread


def unread_inputs(graph: GraphProto, inputs: list[str]) -> tuple[Unread, ...]:
    readers: dict[str, set[tuple[str, bool] | None]] = collections.defaultdict(set)
    """For each name, the flag and its value under which each reader runs. None is a reader that always may."""
    for info in graph.output:
        readers[info.name].add(None)
    for node in graph.node:
        for name in node.input:
            readers[name].add(None)
        is_flagged = node.op_type == "If" and not node.domain and len(node.input) == 1 and node.input[0] in inputs
        for attribute in node.attribute:
            for name in outer_names(attribute.g) if attribute.HasField("g") else ():
                readers[name].add((node.input[0], attribute.name == "then_branch") if is_flagged else None)
    found = []
    for name in inputs:
        only, *others = readers[name] or [None]
        if only is not None and not others:
            found.append(Unread(name, only[0], not only[1]))
    return tuple(found)
