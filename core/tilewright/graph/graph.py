"""The model graph. Its nodes are tensors, each linked by its `call` to the operator and inputs that made it."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.dispatch.template import Template
from tilewright.errors import Error
from tilewright.ir.index import Dim, as_index, given_dims
from tilewright.ir.operator import Operator
from tilewright.ir.tensor import Call, Check, Compute, Counted, Definition, Tensor, postorder
from tilewright.runtime.plan import SIZE_LIMIT, InPlaceState, Provisos, Signature, TensorInfo

Tensors = Tensor | Sequence[Tensor] | Mapping[str, Tensor]


class Graph:
    """A model: the operators and computes that lead from some placeholders to some results.

    Inputs and outputs go by their tensors' names, or by their keys if given as dicts.
    """

    def __init__(self, inputs: Tensors, outputs: Tensors) -> None:
        self.inputs, self.outputs = named(inputs, "inputs"), named(outputs, "outputs")
        self.counts: dict[Counted, Tensor] = {}
        """The tensor that gives each size that depends on data, in the order in which a run finds them."""
        self.inherited: tuple[Dim, ...] = ()
        """For a part of a model with branches or loops: the sizes that are known before it starts."""
        self.updates: dict[Tensor, Tensor] = {}
        """For each input that is state: the node whose result is written over it."""
        self.state: tuple[InPlaceState, ...] = ()
        self.provisos = Provisos()
        self.templates: dict[Tensor, Template] | None = None
        """The template for each node that has one, once layouts are settled."""
        while True:
            self._link()
            used = (dim for node in self.nodes for stage in stages_of(node) for dim in stage.dims)
            counted = {dim for dim in given_dims(used) if isinstance(dim, Counted)}
            if counted <= self.counts.keys():
                break
            self.counts = {dim: dim.count for dim in sorted(counted, key=lambda dim: dim.serial)}

    def _link(self) -> None:
        tensors = postorder(self.results, lambda tensor: call_of(tensor).inputs if is_node(tensor) else ())
        self.nodes = [tensor for tensor in tensors if is_node(tensor)]
        """The results of operators, each after those that it reads and the counts that size it."""
        require_inputs(self.inputs.values(), tensors)

    @property
    def results(self) -> list[Tensor]:
        """What a run must compute: the counts, then the outputs, and then the updates of its state."""
        return [*self.counts.values(), *self.outputs.values(), *self.updates.values()]

    def with_results(self, replacement: Callable[[Tensor], Tensor]) -> Graph:
        graph = copy.copy(self)
        graph.counts = {dim: replacement(count) for dim, count in self.counts.items()}
        graph.outputs = {name: replacement(output) for name, output in self.outputs.items()}
        graph.updates = {buffer: replacement(update) for buffer, update in self.updates.items()}
        graph._link()
        return graph

    def signature(self) -> Signature:
        checks = [
            replace(check, message=f"{label}: {check.message}") if (label := call_of(node).label) else check
            for node in self.nodes
            for stage in stages_of(node)
            for check in stage.checks
        ]
        computes = (stage for node in self.nodes for stage in stages_of(node))
        signature = make_signature(self.inputs, self.outputs, checks, computes, self.counts, self.inherited, self.state)
        return replace(signature, provisos=self.provisos)

    def with_provisos(self, provisos: Provisos) -> Graph:
        graph = copy.copy(self)
        graph.provisos = provisos
        return graph

    def readers(self) -> dict[Tensor, list[Tensor | None]]:
        """The nodes that read each tensor, once each. None stands for the caller, who reads the results."""
        readers: dict[Tensor, list[Tensor | None]] = {result: [None] for result in self.results}
        for node in self.nodes:
            for source in dict.fromkeys(call_of(node).inputs):
                readers.setdefault(source, []).append(node)
        return readers

    def rewritten(self, rule: Callable[[Tensor, list[Tensor]], Tensor | None]) -> Graph:
        """Offer `rule` each node with its rewritten inputs. It returns a replacement, or None to keep the operator."""
        rebuilder = _Rebuilder(self)
        for node in self.nodes:
            replacement = rule(node, rebuilder.inputs_of(node))
            if replacement is None:
                rebuilder.keep(node)
            else:
                rebuilder.new[node] = replacement
        return rebuilder.graph()

    def deduplicated(self) -> Graph:
        """The graph with one node in place of all that apply the same operator to the same inputs."""
        return self.substituted({})

    def substituted(self, replacements: Mapping[Tensor, Tensor]) -> Graph:
        """The graph with other tensors in place of some. A replacement may read tensors that are replaced too."""

        def sources(x: Tensor) -> Sequence[Tensor]:
            if x in replacements:
                return [replacements[x]]
            return call_of(x).inputs if is_node(x) else ()

        rebuilder = _Rebuilder(self)
        for x in postorder(self.results, sources):
            if any(is_node(source) and source not in rebuilder.new for source in sources(x)):
                raise Error(f"a replacement reads the node that it replaces, or one after it, at {x}")
            if x in replacements:
                rebuilder.new[x] = rebuilder.new.get(replacements[x], replacements[x])
            elif is_node(x):
                rebuilder.keep(x)
        return rebuilder.graph()

    def __str__(self) -> str:
        names: dict[Tensor, str] = {tensor: name for name, tensor in self.inputs.items()}
        lines = [f"graph({', '.join(map(str, infos_of(self.inputs)))})"]
        for number, node in enumerate(self.nodes):
            call, names[node] = call_of(node), f"%{number}"
            arguments = [names.get(source, f"constant{list(source.shape)}") for source in call.inputs]
            arguments += [f"{key}={value!r}" for key, value in call.attrs.items()]
            which = f"[{call.outputs.index(node)}]" if call.definition.gives_tuple else ""
            lines.append(f"    %{number}: {node.dtype}{list(node.shape)} = {call.op}({', '.join(arguments)}){which}")
        results = (f"{name}={names.get(output, 'constant')}" for name, output in self.outputs.items())
        return "\n".join([*lines, f"    return {', '.join(results)}"])


class _Rebuilder:
    """Makes a graph anew, a node at a time. Calls that come to have the same definition and inputs become one."""

    def __init__(self, graph: Graph) -> None:
        self.new: dict[Tensor, Tensor] = {}
        """What stands for each old node."""
        self._old = graph
        self._results: dict[tuple[Definition, tuple[Tensor, ...]], tuple[Tensor, ...]] = {}
        self._templates: dict[Tensor, Template] = {}

    def inputs_of(self, node: Tensor) -> list[Tensor]:
        return [self.new.get(source, source) for source in call_of(node).inputs]

    def keep(self, node: Tensor) -> None:
        """Apply the node's own operator to what now stands for its inputs."""
        call, inputs = call_of(node), tuple(self.inputs_of(node))
        key = call.definition, inputs
        if key not in self._results:
            self._results[key] = call.outputs if inputs == call.inputs else call.definition.applied(inputs, call.label)
        self.new[node] = self._results[key][call.outputs.index(node)]
        if self._old.templates and node in self._old.templates:
            self._templates[self.new[node]] = self._old.templates[node]

    def graph(self) -> Graph:
        graph = self._old.with_results(lambda result: self.new.get(result, result))
        graph.templates = None if self._old.templates is None else self._templates
        return graph


def named(tensors: Tensors, what: str) -> dict[str, Tensor]:
    """Tensors by name. Those that share one are numbered: `input`, `input_2`."""
    listed: Any = list(tensors.values()) if isinstance(tensors, Mapping) else tensors
    listed = listed if isinstance(listed, list | tuple) else [listed]
    if strays := [tensor for tensor in listed if not isinstance(tensor, Tensor)]:
        raise Error(f"the {what} must be tensors, got {type(strays[0]).__name__}")
    if isinstance(tensors, Mapping):
        return dict(tensors)
    result: dict[str, Tensor] = {}
    for tensor in listed:
        options = (tensor.name if n == 1 else f"{tensor.name}_{n}" for n in range(1, len(listed) + 1))
        result[next(name for name in options if name not in result)] = tensor
    return result


def require_inputs(inputs: Iterable[Tensor], used: Iterable[Tensor]) -> None:
    listed: set[Tensor] = set()
    for tensor in inputs:
        if not _is_placeholder(tensor) or tensor in listed:
            raise Error(f"each input must be a distinct tw.placeholder, and {tensor} is not")
        listed.add(tensor)
    if missing := [tensor for tensor in used if _is_placeholder(tensor) and tensor not in listed]:
        raise Error(f"the outputs depend on {', '.join(map(str, missing))}; add that to the inputs")


def infos_of(tensors: Mapping[str, Tensor]) -> tuple[TensorInfo, ...]:
    return tuple(TensorInfo(name, x.dtype, x.shape) for name, x in tensors.items())


def make_signature(
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
    checks: Iterable[Check],
    computes: Iterable[Compute],
    counted: Iterable[Counted] = (),
    inherited: tuple[Dim, ...] = (),
    state: tuple[InPlaceState, ...] = (),
) -> Signature:
    distinct: dict[object, Check] = {}
    for check in checks:
        distinct.setdefault(check.condition, check)
    counts = tuple((dim, dim.message) for dim in counted)
    signature = Signature(infos_of(inputs), infos_of(outputs), tuple(distinct.values()), counts, inherited, state)
    needed: set[Dim] = set()
    for compute in computes:
        needed |= compute.dims
        static = (axis.extent.const for axis in (*compute.axes, *compute.reduce_axes) if not axis.extent.terms)
        if math.prod(filter(None, static)) >= SIZE_LIMIT:
            raise Error(f"{compute.tensors[0]} is too large for any machine")
    needed.update(*(as_index(size).uses for tensor in inputs.values() for size in tensor.shape))  # type: ignore[arg-type]
    if unknown := sorted(dim.name for dim in given_dims(needed) - set(signature.dims)):
        raise Error(f"a run cannot tell the size '{unknown[0]}', because no axis of any input has exactly that size")
    return signature


def is_node(tensor: Tensor) -> bool:
    return tensor.is_computed


def is_constant(tensor: Tensor) -> bool:
    return tensor.is_constant


def _is_placeholder(tensor: Tensor) -> bool:
    return not tensor.is_computed and not tensor.is_constant


def call_of(node: Tensor) -> Call:
    """The call that made a node. A bare `tw.compute` counts as an operator of its own."""
    if node.call is None:
        stage = node.source
        assert isinstance(stage, Compute)
        recompute = functools.partial(_recompute, node)
        slots = (("inputs", range(len(stage.inputs))),)
        definition = Definition(
            Operator("compute", recompute), {}, slots, stage.inputs, (recompute(stage.inputs),), recompute
        )
        node.call = Call(definition, stage.inputs, outputs=(node,))
    return node.call


def made_by(tensor: Tensor, *ops: str) -> Call | None:
    """The call that made a tensor, if it is of one of these operators."""
    return call_of(tensor) if is_node(tensor) and call_of(tensor).op in ops else None


def joined_labels(calls: Iterable[Call | None]) -> str:
    return ", ".join(dict.fromkeys(call.label for call in calls if call and call.label))


def _recompute(node: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """A bare compute on other inputs."""
    stage = node.source
    assert isinstance(stage, Compute)
    return stage.reading(inputs).named("compute")[stage.tensors.index(node)]


def reapply(node: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """The same result of the same operator, on other inputs."""
    call = call_of(node)
    if tuple(inputs) == call.inputs:
        return node
    return call.definition.applied(inputs, call.label)[call.outputs.index(node)]


def stages_of(node: Tensor) -> list[Compute]:
    """The computes that make a node. They are its definition's, and read `formal_input` in place of each input."""
    call = call_of(node)
    return call.definition.stages[call.outputs.index(node)]


def formal_input(node: Tensor, source: Tensor) -> Tensor:
    """What stands for one of a node's inputs in `stages_of(node)`."""
    call = call_of(node)
    return call.definition.inputs[call.inputs.index(source)]


def operation_of(node: Tensor) -> Hashable:
    """Equal for two nodes only if they would compute the same from the same inputs."""
    call = call_of(node)
    return call.definition.identity, call.outputs.index(node)
