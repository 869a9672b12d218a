"""Cuts a model at its branches and loops, into plain graphs and the steps that say when each of those runs.

A node is put off until a step needs it. Operators on constants are never cut: each part folds those that it reads.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.graph.control import Choice, Control, Item, Repetition, sources
from tilewright.graph.graph import Graph, call_of, is_constant, is_node, make_signature, reapply, stages_of
from tilewright.ir.index import Dim, Size, as_index, given_dims
from tilewright.ir.tensor import Counted, Tensor, constant, placeholder, postorder
from tilewright.runtime.plan import SIZE_INPUT, Block, Branch, Loop, Signature, Step, TensorInfo


@dataclass(frozen=True)
class Divided:
    signature: Signature
    parts: Sequence[Graph]
    main: Block
    label: str
    """That of its first branch or loop."""


def divide(inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> Graph | Divided:
    divider = _Divider()
    order = postorder(list[Item](outputs.values()), divider.sources)
    if not (controls := [item for item in order if isinstance(item, Control)]):
        return Graph(inputs, outputs)
    found = sorted((d for d in _dims(outputs.values()) if isinstance(d, Counted)), key=lambda dim: dim.serial)
    main = divider.block([*inputs.values()], [*outputs.values()], set())
    parts = divider.parts or [Graph([], constant(0))]  # A device is opened by loading a part.
    return Divided(make_signature(inputs, outputs, (), (), found), parts, main, controls[0].label)


def _dims(tensors: Iterable[Tensor]) -> set[Dim]:
    return _dims_in(size for x in tensors for size in x.shape)


def _dims_in(sizes: Iterable[Size]) -> set[Dim]:
    return given_dims(used for size in sizes for used in as_index(size).uses)


class _Divider:
    def __init__(self) -> None:
        self.parts: list[Graph] = []
        self.sources = functools.cache(sources)
        self._names: dict[Tensor, str] = {}
        self._fixed: set[Item] = set()

    def _folds(self, item: Item) -> bool:
        if not isinstance(item, Tensor) or not self._fixed.issuperset(self.sources(item)):
            return False
        return is_constant(item) or (is_node(item) and all(stage.is_foldable for stage in stages_of(item)))

    def name(self, x: Tensor) -> str:
        return self._names.setdefault(x, f"%{len(self._names)} {x.name}")

    def infos(self, tensors: Iterable[Tensor]) -> tuple[TensorInfo, ...]:
        return tuple(TensorInfo(self.name(x), x.dtype, x.shape) for x in tensors)

    def block(self, inputs: Sequence[Tensor], results: Sequence[Tensor], outer: set[Item]) -> Block:
        known, steps = set[Item]([*outer, *inputs, *_dims(inputs)]), list[Step]()

        def missing(wanted: Iterable[Item]) -> list[Item]:
            return [x for x in postorder(wanted, lambda x: () if x in known else self.sources(x)) if x not in known]

        left = dict.fromkeys(missing(results))
        for item in filter(self._folds, left):
            self._fixed.add(item)
        for control in [*(item for item in left if isinstance(item, Control)), None]:
            items = missing(results if control is None else self.sources(control))
            for item in items:
                left.pop(item, None)
            later = {*results, *(x for item in left for x in self.sources(item))} - self._fixed
            later.update(results if control is None else control.operands)
            outputs = [x for x in items if isinstance(x, Tensor) and x in later]
            counts = sorted((x for x in items if isinstance(x, Counted)), key=lambda dim: dim.serial)
            if outputs or counts:
                steps.append(len(self.parts))
                self.parts.append(self._part(items, counts, outputs))
            known |= set[Item]([*outputs, *counts]) - self._fixed
            if control is not None:
                steps.append(self._step(control, known))
                known.update([control], control.outputs, _dims(control.outputs))
                left = {item: None for item in left if item not in known}
        return Block(self.infos(inputs), tuple(steps), tuple(map(self.name, results)))

    def _step(self, control: Control, known: set[Item]) -> Step:
        if isinstance(control, Choice):
            otherwise, then = (self.block([], results, known) for results in control.branches)
            return Branch(control.label, self.name(control.condition), otherwise, then, self.infos(control.outputs))
        assert isinstance(control, Repetition)
        return Loop(
            control.label,
            None if control.count is None else self.name(control.count),
            None if control.condition is None else self.name(control.condition),
            tuple(map(self.name, control.initial)),
            control.turn,
            self.block([control.number, *control.carried], control.results, known | _dims_in([control.turn])),
            control.last.again is not None,
            control.is_strict,
            self.infos(control.stacks),
            tuple(map(tuple, control.empty_shapes)),
        )

    def _part(self, items: Collection[Item], counts: Sequence[Counted], outputs: Sequence[Tensor]) -> Graph:
        inputs, new = dict[str, Tensor](), dict[Tensor, Tensor]()

        def inside(x: Tensor) -> Tensor:
            if x not in new and not is_constant(x):
                new[x] = inputs[self.name(x)] = placeholder(x.shape, x.dtype, x.name)
            return new.get(x, x)

        for node in (x for x in items if isinstance(x, Tensor) and is_node(x)):
            new[node] = reapply(node, [*map(inside, call_of(node).inputs)])
        found, given = {dim: inside(dim.count) for dim in counts}, {self.name(x): inside(x) for x in outputs}
        used = _dims(inputs.values()) | given_dims(x for item in items for x in self.sources(item))
        axes: set[Size] = {size for x in inputs.values() for size in x.shape}
        for dim in sorted(used - found.keys(), key=lambda dim: dim.serial):
            if dim.index not in axes:
                inputs[f"{SIZE_INPUT}{len(inputs)}"] = placeholder([dim.index, 0], "bool")
        graph = Graph(inputs, {})
        graph.counts, graph.outputs = found, given
        return graph.with_results(lambda result: result)
