"""Puts each node after those whose results it reads. ONNX asks for that order, but common tools do not keep to it."""

from tilewright.errors import Error
from tilewright.ir.tensor import postorder
from tilewright.onnx.protos import FunctionProto, GraphProto, NodeProto


def name_of(node: NodeProto, position: int) -> str:
    """How an error message refers to a node: by its name, or else by its position in the file."""
    return f"node '{node.name}'" if node.name else f"node {position}"


class Orders:
    """The order of each graph and function in a model. It is worked out once, however often a loop's body is read."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, list[tuple[int, NodeProto]]]] = {}
        """By the body's `id`, since a proto has no hash. The body is kept so that its `id` stays its own."""

    def of(self, body: GraphProto | FunctionProto) -> list[tuple[int, NodeProto]]:
        """Each node with its position in the file. Nodes that are in order already stay as they are."""
        if id(body) not in self._known:
            self._known[id(body)] = body, _sorted(list(body.node))
        return self._known[id(body)][1]


def _sorted(nodes: list[NodeProto]) -> list[tuple[int, NodeProto]]:
    """Sort nodes topologically, and refuse a cycle with the names of two nodes on it."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            producers.setdefault(name, position)
    needs = [
        {name: producers[name] for name in _reads(node) if producers.get(name, position) != position}
        for position, node in enumerate(nodes)
    ]
    order = postorder(range(len(nodes)), lambda position: needs[position].values())
    done: set[int] = set()
    for position in order:
        for name, producer in needs[position].items():
            if producer not in done:
                writer, reader = (f"{name_of(nodes[n], n)} ({nodes[n].op_type})" for n in (producer, position))
                raise Error(
                    f"{writer}: it depends on its own result '{name}', through {reader}; a graph may have no cycle, "
                    f"so write the repetition as a Loop or a Scan"
                )
        done.add(position)
    return [(position, nodes[position]) for position in order]


def _reads(node: NodeProto) -> list[str]:
    """A node's inputs, and the names that its subgraphs take from outside themselves."""
    graphs = (attribute.g for attribute in node.attribute if attribute.HasField("g"))
    return list(dict.fromkeys([*node.input, *(name for graph in graphs for name in outer_names(graph))]))


def outer_names(graph: GraphProto) -> list[str]:
    """The names that a subgraph takes from outside itself."""
    own = {info.name for info in graph.input} | {stored.name for stored in graph.initializer}
    own |= {sparse.values.name for sparse in graph.sparse_initializer}
    made = {name for inner in graph.node for name in inner.output}
    names = []
    for inner in graph.node:
        # A node cannot read its own result, so a name that it both reads and writes is an outer one.
        written = set(inner.output)
        names += [name for name in _reads(inner) if name not in own and (name not in made or name in written)]
    names += [info.name for info in graph.output if info.name not in own and info.name not in made]
    return list(dict.fromkeys(names))
