"""Cuts a model at its branches and loops, into plain graphs and the statements that say when each of those runs.

Tensors pass between the graphs in named buffers. The last graph of a branch writes straight into the branch's output
buffers, and that of a loop's body into buffers that are then swapped with the carried ones.

A node is put off until a branch, a loop or the end of its scope needs it. Operators on constants are never cut: each
part folds those that it reads.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from tilewright.graph.control import Conditional, Control, Item, Repetition, sources
from tilewright.graph.graph import Graph, call_of, is_constant, is_node, make_signature, reapply, stages_of
from tilewright.ir.dtype import DType
from tilewright.ir.index import Dim, Size, as_index, given_dims
from tilewright.ir.tensor import Counted, Tensor, placeholder, postorder
from tilewright.runtime import planning
from tilewright.runtime.plan import (
    PlanStatement,
    Provisos,
    ReadSize,
    RunPart,
    Signature,
    Statements,
    TensorInfo,
    input_buffer,
    output_buffer,
)


@dataclass(frozen=True)
class Divided:
    """A model as plain graphs, whose inputs and outputs are named after buffers, and the statements that run them."""

    whole: Signature
    parts: Sequence[Graph]
    body: Statements
    owners: Mapping[str, str] = field(default_factory=dict)
    """For each buffer that holds what a branch or a loop gives, the label of that branch or loop."""

    @staticmethod
    def of(model: Graph | Divided) -> Divided:
        """Return any model in this form. One with no branch or loop is a single part."""
        if isinstance(model, Divided):
            return model
        part = model.with_results(lambda result: result)
        part.inputs = {input_buffer(n): x for n, x in enumerate(model.inputs.values())}
        part.outputs = {output_buffer(n): x for n, x in enumerate(model.outputs.values())}
        return Divided(model.signature(), [part], (RunPart(0),))

    def signature(self) -> Signature:
        return self.whole

    def with_provisos(self, provisos: Provisos) -> Divided:
        return replace(self, whole=replace(self.whole, provisos=provisos))

    @property
    def nodes(self) -> list[Tensor]:
        return [node for part in self.parts for node in part.nodes]


def divide(inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> Graph | Divided:
    divider = _Divider(inputs.values())
    if not any(isinstance(item, Control) for item in postorder(list[Item](outputs.values()), divider.sources)):
        return Graph(inputs, outputs)
    results = {output_buffer(position): x for position, x in enumerate(outputs.values())}
    body = divider.scope(results, {*inputs.values(), *_dims(inputs.values())})
    found = _in_order(dim for dim in _dims(outputs.values()) if isinstance(dim, Counted))
    signature = make_signature(inputs, outputs, (), (), cast(list[Counted], found))
    return Divided(signature, divider.parts, body, divider.owners)


def _dims(tensors: Iterable[Tensor]) -> set[Dim]:
    return given_dims(used for x in tensors for size in x.shape for used in as_index(size).uses)


def _in_order(dims: Iterable[Dim]) -> list[Dim]:
    return sorted(dims, key=lambda dim: dim.serial)


def _dim_of(size: Size) -> Dim:
    return cast(Dim, as_index(size).atom)


class _Divider:
    def __init__(self, inputs: Iterable[Tensor]) -> None:
        self.parts: list[Graph] = []
        self.owners: dict[str, str] = {}
        self.sources = functools.cache(sources)
        self._buffers = {x: input_buffer(position) for position, x in enumerate(inputs)}
        self._folded: set[Item] = set()
        """The constants, and the operators on them."""

    def _folds(self, item: Item) -> bool:
        if not isinstance(item, Tensor) or not self._folded.issuperset(self.sources(item)):
            return False
        return is_constant(item) or (is_node(item) and all(stage.is_foldable for stage in stages_of(item)))

    def _buffer(self, x: Tensor) -> str:
        return self._buffers.setdefault(x, f"%{len(self._buffers)} {x.name}")

    def _info(self, x: Tensor, buffer: str | None = None) -> TensorInfo:
        return TensorInfo(buffer or self._buffer(x), x.dtype, x.shape)

    def scope(self, results: Mapping[str, Tensor], outer: set[Item]) -> Statements:
        """Return statements that put each of the results in its buffer. The `outer` items are known already."""
        known = set(outer)

        def missing(wanted: Iterable[Item]) -> list[Item]:
            return [x for x in postorder(wanted, lambda x: () if x in known else self.sources(x)) if x not in known]

        needed = missing(results.values())
        for item in filter(self._folds, needed):
            self._folded.add(item)
        readers = collections.Counter(x for item in needed for x in self.sources(item))
        """How many reads of each item are still to come."""
        readers.update(results.values())

        statements: list[PlanStatement] = []
        for control in (item for item in needed if isinstance(item, Control)):
            items = missing(self.sources(control))
            readers.subtract(x for item in items if item not in self._folded for x in self.sources(item))
            starts = {}
            if isinstance(control, Repetition):
                readers.subtract(control.initial)
                starts = {self._buffer(x): first for x, first in zip(control.carried, control.initial, strict=True)}
            kept = [
                x
                for x in items
                if isinstance(x, Tensor) and (x in control.steering or (readers[x] > 0 and x not in self._folded))
            ]
            statements += self._part(items, {self._buffer(x): x for x in kept} | starts)
            known.update(x for x in kept if x not in self._folded)
            known.update(x for x in items if isinstance(x, Dim))
            statements += self._control(control, known)
            known.update([control], control.outputs, _dims(control.outputs))
        return *statements, *self._part(missing(results.values()), results)

    def _control(self, control: Control, known: set[Item]) -> Statements:
        self.owners.update({self._buffer(x): control.label for x in control.outputs})
        if isinstance(control, Repetition):
            return self._loop(control, known)
        assert isinstance(control, Conditional)
        outputs = [*map(self._info, control.outputs)]
        otherwise, then = (
            planning.Arm(
                self.scope({info.name: x for info, x in zip(outputs, results, strict=True)}, known),
                [x.shape for x in results],
            )
            for results in control.branches
        )
        condition = ReadSize(_dim_of(control.new_size("condition")), self._buffer(control.condition), DType.BOOL)
        return planning.branch(control.label, condition, outputs, then, otherwise)

    def _loop(self, loop: Repetition, known: set[Item]) -> Statements:
        iteration = _dim_of(loop.iteration)
        last = loop.last
        carried = [
            planning.Carried(
                self._info(x), first.shape, self._info(after, f"next {self._buffer(x)}"), x in loop.appended
            )
            for x, first, after in zip(loop.carried, loop.initial, last.carried, strict=True)
        ]
        stacked = [
            planning.Stacked(self._info(stack), self._info(row, f"row of {self._buffer(stack)}"))
            for stack, row in zip(loop.stacks, last.rows, strict=True)
        ]
        again = None if last.again is None else f"condition after {iteration.name}"
        buffers = [*filter(None, [again]), *(x.next.name for x in carried), *(x.row.name for x in stacked)]
        results = dict(zip(buffers, loop.results, strict=True))
        count = None
        if loop.count is not None:
            count = ReadSize(_dim_of(loop.new_size("count")), self._buffer(loop.count), DType.INT64)
        spec = planning.LoopSpec(
            label=loop.label,
            iteration=iteration,
            count=count,
            going=_dim_of(loop.new_size("condition")),
            condition=None if loop.condition is None else self._buffer(loop.condition),
            again=again,
            is_strict=loop.is_strict,
            body=self.scope(results, known.union([iteration], loop.carried, _dims(loop.carried))),
            carried=carried,
            stacked=stacked,
        )
        return planning.loop(spec)

    def _part(self, items: Collection[Item], outputs: Mapping[str, Tensor]) -> Statements:
        """Add a graph that works out these items and fills these buffers, unless there is nothing for it to do."""
        counts = cast(list[Counted], _in_order(x for x in items if isinstance(x, Counted)))
        if not outputs and not counts:
            return ()
        inputs: dict[str, Tensor] = {}
        new: dict[Tensor, Tensor] = {}

        def inside(x: Tensor) -> Tensor:
            if x not in new and not is_constant(x):
                new[x] = inputs[self._buffer(x)] = placeholder(x.shape, x.dtype, x.name)
            return new.get(x, x)

        for node in (x for x in items if isinstance(x, Tensor) and is_node(x)):
            new[node] = reapply(node, [*map(inside, call_of(node).inputs)])
        found = {dim: inside(dim.count) for dim in counts}
        given = {buffer: inside(x) for buffer, x in outputs.items()}
        used = _dims([*inputs.values(), *given.values()]) | given_dims(x for item in items for x in self.sources(item))
        graph = Graph(inputs, {})
        graph.counts = found
        graph.outputs = given
        graph.inherited = tuple(_in_order(used - found.keys()))
        self.parts.append(graph.with_results(lambda result: result))
        return (RunPart(len(self.parts) - 1),)
