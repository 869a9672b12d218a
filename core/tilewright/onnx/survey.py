"""Looks over a whole model before any of it is converted: for operators that we lack, and for sizes past our limits."""

from collections.abc import Iterable, Mapping

from tilewright.dispatch import plugins
from tilewright.errors import Error
from tilewright.onnx.extensions import is_added, is_built_in
from tilewright.onnx.functions import FunctionKey, key_of, op_name
from tilewright.onnx.limits import MOST_NESTING, MOST_NODES
from tilewright.onnx.order import name_of
from tilewright.onnx.protos import FunctionProto, GraphProto, NodeProto


def survey(graph: GraphProto, functions: Mapping[FunctionKey, FunctionProto]) -> None:
    """Raise one error that lists every unsupported operator, and refuse a model that is too large or too deep."""
    missing: dict[str, list[str]] = {}
    sizes: dict[FunctionKey, int] = {}

    def count(nodes: Iterable[NodeProto], depth: int, owner: str) -> int:
        """The number of nodes once functions are expanded, those of subgraphs included."""
        if depth > MOST_NESTING:
            raise Error(f"{owner}: subgraphs and functions nest over {MOST_NESTING} deep, or a function calls itself")
        total = 0
        for position, node in enumerate(nodes):
            key = key_of(node)
            op = op_name(node)
            name = name_of(node, position)
            if any(isinstance(text, bytes) for text in (*node.output, *(a.name for a in node.attribute))):
                raise Error(f"{name} ({op}): a name in it is not valid text; export or download the model again")
            if key in functions:
                if key not in sizes:
                    sizes[key] = count(functions[key].node, depth + 1, f"{name} ({op})")
            elif not is_added(op) and not is_built_in(op):
                missing.setdefault(op, []).append(name)
            inner = (count(a.g.node, depth + 1, f"{name} ({op})") for a in node.attribute if a.HasField("g"))
            total += 1 + sizes.get(key, 0) + sum(inner)
            if total > MOST_NODES:
                raise Error(
                    f"{name} ({op}): with functions expanded there are over {MOST_NODES:,} nodes; split the model"
                )
        return total

    count(graph.node, 0, "")
    if missing:
        uses = (f"{op} ({at[0]}{f' and {len(at) - 1} more' if at[1:] else ''})" for op, at in missing.items())
        raise Error(
            f"unsupported operators: {', '.join(sorted(uses))}. docs/onnx.md lists the supported ones, and a plugin "
            f"can add others{plugins.installed().left_out()}"
        )
