"""Edits a graph from onnxruntime-genai's builder, so that its cache only grows, in place, and can be rewound."""

from __future__ import annotations

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, NodeProto, helper, numpy_helper

from tilewright_llm import names


def edited(data: bytes) -> bytes:
    """A damaged model comes back as it is, for the importer to report."""
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        return data
    _keep_whole_caches(model.graph)
    _remove_rope_branch(model.graph)
    return bytes(model.SerializeToString())


def _keep_whole_caches(graph: GraphProto) -> None:
    """Have the layers with a sliding window keep every position, like the others. They still see only their window.

    The builder gives them a buffer of a fixed size, from which old positions are dropped.
    """
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name == "sliding_window_cache":
                attribute.i = 0
    for info in (*graph.input, *graph.output, *graph.value_info):
        for size in info.type.tensor_type.shape.dim:
            if size.dim_param.endswith("_sliding_length"):
                size.dim_param = size.dim_param.replace("sliding", "sequence")


def _remove_rope_branch(graph: GraphProto) -> None:
    """Choose between Phi-3's two tables of rotary angles with no branch, which would have every run copy the cache.

        before: cos, sin = If(total_length > 4096, long_tables, short_tables)
        after:  cos = Where(longer_than_4096, long_cos, Pad(short_cos)), and the same for sin

    The condition becomes an input, because a long prompt is fed in pieces, and all of them need the long tables.
    """
    producers = {name: node for node in graph.node for name in node.output}
    lengths = {node.output[0]: _switching_length(node, producers) for node in graph.node if node.op_type == "If"}
    if len(set(lengths.values())) != 1 or (length := next(iter(lengths.values()))) is None:
        return
    condition = names.longer_than(length)
    nodes = [new for node in graph.node for new in (_choices(node, condition) if node.op_type == "If" else [node])]
    del graph.node[:]
    graph.node.extend(nodes)
    graph.input.append(helper.make_tensor_value_info(condition, onnx.TensorProto.BOOL, []))


def _switching_length(node: NodeProto, producers: dict[str, NodeProto]) -> int | None:
    """The length beyond which an `If` gives the long tables, or None if it does something else."""
    test = producers.get(node.input[0])
    if test is None or test.op_type != "Greater" or not all(name.startswith(("cos", "sin")) for name in node.output):
        return None
    bound = producers.get(test.input[1])
    if bound is None or not _is_constant(bound) or _tables(node, "then") is None or _tables(node, "else") is None:
        return None
    return int(numpy_helper.to_array(bound.attribute[0].t).item())


def _is_constant(node: NodeProto) -> bool:
    return node.op_type == "Constant" and [attribute.name for attribute in node.attribute] == ["value"]


def _tables(node: NodeProto, side: str) -> list[NodeProto] | None:
    """The constant matrix that a branch gives for each output, or None if it gives anything else."""
    branch = helper.get_node_attr_value(node, f"{side}_branch")
    constants = {x.output[0]: x for x in branch.node if _is_constant(x) and len(x.attribute[0].t.dims) == 2}
    tables = [constants[output.name] for output in branch.output if output.name in constants]
    return tables if len(tables) == len(node.output) else None


def _choices(node: NodeProto, condition: str) -> list[NodeProto]:
    nodes = []
    for name, long, short in zip(node.output, _tables(node, "then") or [], _tables(node, "else") or [], strict=True):
        missing_rows = long.attribute[0].t.dims[0] - short.attribute[0].t.dims[0]
        nodes += [
            helper.make_node("Constant", [], [f"{name}/long"], value=long.attribute[0].t),
            helper.make_node("Constant", [], [f"{name}/short"], value=short.attribute[0].t),
            helper.make_node("Constant", [], [f"{name}/pads"], value_ints=[0, 0, missing_rows, 0]),
            helper.make_node("Pad", [f"{name}/short", f"{name}/pads"], [f"{name}/padded"]),
            helper.make_node("Where", [condition, f"{name}/long", f"{name}/padded"], [name]),
        ]
    return nodes
