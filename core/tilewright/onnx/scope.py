"""Walks the nodes of a graph, a subgraph or a function, and has each converted to operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.errors import Error
from tilewright.graph.control import Malformed
from tilewright.ir.index import as_index
from tilewright.ir.tensor import Compute, Tensor, postorder
from tilewright.onnx.extensions import convert_added, is_added, is_built_in
from tilewright.onnx.fixed_axes import with_fixed_axes
from tilewright.onnx.functions import (
    domain_of,
    key_of,
    op_name,
    opsets_in,
    require_unchanged,
    standard_body,
)
from tilewright.onnx.limits import MOST_AXES, MOST_FOLDED, MOST_NESTING, MOST_NODES, NEWEST_OPSET, OLDEST_OPSET
from tilewright.onnx.node import CONVERTERS, Node
from tilewright.onnx.order import name_of
from tilewright.onnx.protos import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto
from tilewright.onnx.shared import Shared
from tilewright.onnx.sparse import dense_constant
from tilewright.onnx.values import Value, tensors_in
from tilewright.onnx.widening import rounding_once


@dataclass
class Scope:
    """The names that the nodes of one graph, subgraph or function can see."""

    shared: Shared
    opsets: Mapping[str, int]
    tensors: dict[str, Value | None]
    """None is an optional input that a function was not given."""
    stored: Mapping[str, tuple[TensorProto, range | None]] = field(default_factory=dict)
    outer: Scope | None = None
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    """The attributes of the function call that this scope is part of."""
    label: str = ""
    """What messages call all the nodes of this scope, if their own names would mean nothing to the user."""
    withheld: dict[str, str] = field(default_factory=dict)
    """The outputs that a node names but its converter does not give, each with the error for reading it."""
    depth: int = 0
    """How many subgraphs this scope is inside."""

    def find(self, name: str) -> Value | None:
        """The value with this name, here or in an outer scope. An empty name is an omitted input, and gives None."""
        if name not in self.tensors and name in self.stored:
            self.tensors[name] = self.shared.weights.constant(self.stored[name][0], name, self.stored[name][1])
        if name in self.tensors or not name:
            return self.tensors.get(name)
        if self.outer is None or name in self.withheld:
            unknown = f"'{name}' is not an input, a weight or the result of another node; export the model again"
            raise Error(self.withheld.get(name, unknown))
        return self.outer.find(name)

    def output(self, name: str) -> Value:
        if (value := self.find(name)) is None:
            raise Error(f"its output '{name}' has no value")
        return value

    def subgraph(self, graph: GraphProto, inputs: Sequence[Value]) -> list[Value]:
        """Convert a graph that is an attribute of a node, and return its outputs. It sees this scope's names too."""
        stored = {proto.name: (proto, None) for proto in graph.initializer}
        if len(inputs) > len(graph.input) or any(info.name not in stored for info in graph.input[len(inputs) :]):
            raise Malformed(f"its graph '{graph.name}' takes {len(graph.input)} inputs, but gets {len(inputs)}")
        self.shared.subgraph_nodes += len(graph.node) + 1
        if self.shared.subgraph_nodes > MOST_NODES:
            raise Malformed(f"reading the model's subgraphs takes over {MOST_NODES:,} nodes; nest fewer loops")
        if self.depth > MOST_NESTING:
            raise Malformed(f"subgraphs nest over {MOST_NESTING} deep, or a function's graph refers to itself")
        tensors: dict[str, Value | None] = {info.name: x for info, x in zip(graph.input, inputs, strict=False)}
        inner = replace(self, tensors=tensors, stored=stored, outer=self, withheld={}, depth=self.depth + 1)
        inner.convert(graph)
        return [inner.output(info.name) for info in graph.output]

    def convert(self, body: GraphProto | FunctionProto) -> None:
        """Convert each node in order. An error gets the label of its node in front."""
        for sparse in body.sparse_initializer if isinstance(body, GraphProto) else ():
            if sparse.values.name not in self.tensors:
                self.tensors[sparse.values.name] = dense_constant(self.shared, sparse, sparse.values.name)
        for position, proto in self.shared.orders.of(body):
            label = f"{name_of(proto, position)} ({proto.op_type})"
            try:
                names = [name for name in proto.output if name]
                is_taken = any(name in self.tensors or name in self.stored for name in names)
                if not names or len(set(names)) < len(names) or is_taken:
                    raise Error("its output needs a name that nothing else has")
                with self.shared.draws.within(names[0]):
                    results = self._results(proto, self.label or label)
                self.admit(tensors_in(results), self.label or label)
            except Error as problem:
                problem.args = (f"{label}: {problem}",)
                raise problem from None
            for number, (name, result) in enumerate(zip(proto.output, results, strict=False)):
                if name and result is None:
                    self.withheld[name] = f"{label} does not give its output {number}"
                elif name:
                    self.tensors[name] = result
            self.withheld |= dict.fromkeys(proto.output[len(results) :], f"{label} gives only {len(results)} outputs")

    def _results(self, proto: NodeProto, label: str) -> Sequence[Value | None]:
        inputs = [self.find(name) for name in proto.input]
        attributes = self._attributes_of(proto)
        if (body := self.shared.functions.get(key_of(proto))) is not None:
            return self._call(body, proto, inputs, attributes, self.label)
        opset = self.opsets.get("", 0)
        if opset > NEWEST_OPSET:
            raise Error(f"it is in opset {opset}, and opsets {OLDEST_OPSET} to {NEWEST_OPSET} are supported")
        convert = functools.partial(self._converted, proto, attributes, label)
        op = op_name(proto)
        if is_added(op):
            return convert(inputs)
        return rounding_once(op, with_fixed_axes(self.shared, op, inputs), convert)

    def _converted(
        self, proto: NodeProto, attributes: dict[str, AttributeProto], label: str, inputs: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        """Convert one node by a plugin's converter, or else by a built-in one or by ONNX's function body for it."""
        op = op_name(proto)
        node = Node(proto, inputs, attributes, self, label)
        made: Value | tuple[Value | None, ...]
        if is_added(op):
            made = convert_added(op, node)
        elif not is_built_in(op):
            raise Error("this operator is not supported")
        elif op in CONVERTERS:
            if not domain_of(proto) and node.opset < OLDEST_OPSET:
                require_unchanged(proto.op_type, node.opset)
            made = CONVERTERS[op](node)
        else:
            body = standard_body(proto, attributes, node.inputs, self.opsets)
            return self._call(body, proto, inputs, attributes, label)
        if attributes:  # One that no converter read might have changed the result.
            raise Error(f"its attribute '{next(iter(attributes))}' is not supported")
        return made if isinstance(made, tuple) else (made,)

    def _attributes_of(self, proto: NodeProto) -> dict[str, AttributeProto]:
        """A node's attributes, with references to the enclosing function's attributes resolved."""
        found = {}
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                found[attribute.name] = attribute
            elif (given := self.attributes.get(attribute.ref_attr_name)) is not None:
                found[attribute.name] = given
        return found

    def _call(
        self,
        body: FunctionProto,
        proto: NodeProto,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, AttributeProto],
        label: str,
    ) -> list[Value | None]:
        """Expand a function in place, in a scope of its own. A graph passed to it also sees the caller's names."""
        if any(x is not None for x in inputs[len(body.input) :]):
            raise Error(f"it has {len(inputs)} inputs, but its function takes {len(body.input)}")
        tensors = dict.fromkeys(body.input) | dict(zip(body.input, inputs, strict=False))
        given = {default.name: default for default in body.attribute_proto} | dict(attributes)
        opsets = {**self.opsets, **opsets_in(body.opset_import)}
        outer = self if any(attribute.HasField("g") for attribute in attributes.values()) else None
        inner = Scope(self.shared, opsets, tensors, outer=outer, attributes=given, label=label, depth=self.depth)
        inner.convert(body)
        return [inner.output(name) if used else None for name, used in zip(body.output, proto.output, strict=False)]

    def admit(self, results: Sequence[Tensor], label: str) -> None:
        """Label the new tensors behind these results, and check them against the importer's limits."""
        is_fixed = self.shared.is_fixed
        for tensor in postorder(results, lambda x: () if x in is_fixed else _sources(x)):
            if tensor in is_fixed:
                continue
            if tensor.call is not None and not tensor.call.label:
                tensor.call.label = label
            is_fixed[tensor] = tensor.is_constant
            if tensor.is_computed and all(map(is_fixed.get, _sources(tensor))):
                is_fixed[tensor] = all(isinstance(size, int) for size in tensor.shape)
            if is_fixed[tensor] and tensor.is_computed:
                self.shared.folded += _growth(tensor)
                if self.shared.folded > MOST_FOLDED:
                    raise Error(
                        f"its constant of shape {list(tensor.shape)} takes the model past {MOST_FOLDED:,} elements "
                        f"made from constants; make the shape depend on an input"
                    )
        if rank := next((x.ndim for x in results if x.ndim > MOST_AXES), 0):
            raise Error(f"its result has {rank} axes, and the most is {MOST_AXES}")


def _sources(tensor: Tensor) -> Sequence[Tensor]:
    if tensor.call is not None:
        return tensor.call.inputs
    return tensor.source.inputs if isinstance(tensor.source, Compute) else ()


def _growth(tensor: Tensor) -> int:
    """How many more elements a folded tensor has than its inputs. Those that lie packed in the file are not new."""
    sources = _sources(tensor)
    if tensor.call is not None and tensor.call.op in ("unpack_bits", "gguf_codes") and sources[0].is_constant:
        return 0
    return max(_count(tensor) - sum(map(_count, sources)), 0)


def _count(tensor: Tensor) -> int:
    return math.prod(as_index(size).const for size in tensor.shape)
