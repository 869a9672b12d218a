"""Branches and loops that a run decides. Each owns the nodes of its subgraphs, and its results' sizes may be open."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from tilewright import ops
from tilewright.errors import Error
from tilewright.graph.graph import call_of, is_node, made_by, stages_of
from tilewright.ir.dtype import DType
from tilewright.ir.index import Dim, Index, Named, Size, as_index
from tilewright.ir.tensor import Counted, Tensor, postorder, size_from
from tilewright.ops.sized import sizes

Item: TypeAlias = "Tensor | Dim | Control"
"""Something that a run works out."""


class Malformed(Error):
    """A subgraph that no values could make right."""


class Outcome(Tensor):
    """A tensor that a branch or a loop gives. To the nodes that read it, it is like an input."""

    def __init__(self, control: Control, name: str, shape: Sequence[Size], dtype: DType) -> None:
        super().__init__(name, shape, dtype)
        self.control = control


class Control:
    """Make one before its subgraphs. Whatever they read of the `outer` tensors is worked out before it starts."""

    def __init__(self, label: str, outer: Container[Tensor]) -> None:
        self.label = label
        self._outer = outer
        self._serial = Dim("now").serial
        self.steering: list[Tensor] = []
        """The conditions and the count that a run must read before it starts."""
        self.operands: list[Tensor] = []
        self.captured: list[Item] = []
        self.outputs: list[Tensor] = []

    def new_size(self, name: str = "size") -> Index:
        return size_from(Outcome(self, name, (), DType.INT64))

    def _is_outer(self, item: Item) -> bool:
        if isinstance(item, Outcome):  # Even what an enclosing loop carries, which nothing may have read yet.
            return self._is_outer(item.control)
        if isinstance(item, Tensor):
            return item in self._outer
        if isinstance(item, Named):
            return item.newest < self._serial
        return (item.serial if isinstance(item, Dim) else item._serial) < self._serial

    def is_settled(self, size: Size) -> bool:
        """Whether it is known before the subgraphs run."""
        return all(isinstance(dim, Dim) and self._is_outer(dim) for dim in as_index(size).uses)

    def _capture(self, results: Iterable[Tensor]) -> None:
        def inner_sources(item: Item) -> list[Item]:
            return [] if item is self or self._is_outer(item) else sources(item)

        reached = postorder(list[Item](results), inner_sources)
        self.captured = [*filter(self._is_outer, reached)]
        self._outer = ()


def sources(item: Item) -> list[Item]:
    """What must be worked out first."""
    if isinstance(item, Control):
        return [*item.operands, *item.captured]
    if isinstance(item, Named):
        return [*_in_order(item.definition.uses)]
    if isinstance(item, Dim):
        return [item.count] if isinstance(item, Counted) else []
    if isinstance(item, Outcome):
        return [item.control]
    if not is_node(item):
        return []
    dims = {dim for stage in stages_of(item) for dim in stage.dims}
    return [*call_of(item).inputs, *_in_order(dims)]


def _in_order(uses: Iterable[object]) -> list[Dim]:
    return sorted((used for used in uses if isinstance(used, Dim)), key=lambda dim: dim.serial)


def _require_alike(a: Tensor, b: Tensor, what: str) -> None:
    if a.dtype is not b.dtype:
        raise Malformed(f"{what} must have one type, not {a.dtype} and {b.dtype}")
    if a.ndim != b.ndim:
        raise Error(
            f"{what} must have one rank, not the shapes {list(a.shape)} and {list(b.shape)}; "
            f"if sizes decide it, fix them with shapes= (or --shape)"
        )


class Conditional(Control):
    def define(self, condition: Tensor, otherwise: Sequence[Tensor], then: Sequence[Tensor]) -> list[Tensor]:
        """Return the tensors that the branch gives, whichever side a run takes."""
        self.condition = condition
        self.branches = (otherwise, then)
        opened: dict[tuple[Size, Size], Size] = {}

        def merged(in_then: Size, in_otherwise: Size) -> Size:
            """A size that both sides know in advance stays. Any other becomes a run-time size, one for each pair."""
            if in_then == in_otherwise and self.is_settled(in_then):
                return in_then
            if (in_then, in_otherwise) not in opened:
                opened[in_then, in_otherwise] = self.new_size()
            return opened[in_then, in_otherwise]

        for number, (a, b) in enumerate(zip(then, otherwise, strict=True)):
            _require_alike(a, b, f"output {number} of its two branches")
            self.outputs.append(Outcome(self, a.name, [*map(merged, a.shape, b.shape)], a.dtype))
        self.steering = self.operands = [condition]
        self._capture([*otherwise, *then])
        return self.outputs


class Iteration(NamedTuple):
    """What a loop's body gives."""

    again: Tensor | None
    """Whether to run another iteration. With None, the body never stops the loop."""
    carried: Sequence[Tensor]
    rows: Sequence[Tensor]


LoopBody = Callable[[Tensor, Sequence[Tensor]], Iteration]
"""Makes an iteration's nodes, from its number and the tensors that are carried into it."""


class Repetition(Control):
    def __init__(self, label: str, outer: Container[Tensor], is_strict: bool) -> None:
        super().__init__(label, outer)
        self.is_strict = is_strict
        self.last: Iteration
        """What the body gives."""

    def define(
        self,
        count: Tensor | None,
        length: Size | None,
        condition: Tensor | None,
        initial: Sequence[Tensor],
        body: LoopBody,
    ) -> list[Tensor]:
        """The carried tensors after the last iteration, and then the stacked rows.

        `length` is how many iterations `count` allows, if sizes tell. The number of an iteration is a size too, so
        that slices by it need nothing read back.
        """
        self.count = count
        self.condition = condition
        self.initial = initial
        self.iteration = self.new_size("iteration")
        self.number = ops.reshape(sizes([self.iteration]), [])
        self._settle(body)
        self._find_appended()
        if length is None or condition is not None or self.last.again is not None:
            length = self.new_size("iterations")
        self.stacks: list[Tensor] = []
        opened = {size: self.new_size() for row in self.last.rows for size in row.shape if not self.is_settled(size)}
        for row in self.last.rows:
            self.stacks.append(Outcome(self, row.name, [length, *(opened.get(n, n) for n in row.shape)], row.dtype))
        self.steering = [*filter(None, (count, condition))]
        self.operands = [*self.steering, *initial]
        self.results = [*filter(None, [self.last.again]), *self.last.carried, *self.last.rows]
        self.outputs = [*self.carried, *self.stacks]
        self._capture(self.results)
        return self.outputs

    def _find_appended(self) -> None:
        """Where the body appends to a carried tensor, have it give only the new rows."""
        self.appended: set[Tensor] = set()
        """The carried tensors that grow in place."""
        given = []
        for before, after in zip(self.carried, self.last.carried, strict=True):
            call = made_by(after, "append")
            if call is not None and call.inputs[0] is before:
                self.appended.add(before)
                given.append(call.inputs[1])
            else:
                given.append(after)
        self.last = self.last._replace(carried=given)

    def _settle(self, body: LoopBody) -> None:
        """Open the sizes that an iteration changes, until it changes no other. Those that change alike stay equal.

        An empty axis is there to be filled, so it is open from the start.
        """
        empty = self.new_size()
        shapes = [[empty if size == 0 else size for size in x.shape] for x in self.initial]
        while True:
            given = zip(self.initial, shapes, strict=True)
            self.carried = [Outcome(self, x.name, shape, x.dtype) for x, shape in given]
            self.last = body(self.number, self.carried)
            changes = list[list[tuple[Size, Size]]]()
            for number, (before, after) in enumerate(zip(self.carried, self.last.carried, strict=True)):
                _require_alike(before, after, f"carried value {number}, before and after an iteration,")
                changes.append(list(zip(before.shape, after.shape, strict=True)))
            moving = dict.fromkeys((m, n) for pairs in changes for m, n in pairs if m != n or not self.is_settled(m))
            if len({size for size, _ in moving if not self.is_settled(size)}) == len(moving):
                return
            opened = {pair: self.new_size() for pair in moving}
            shapes = [[opened.get(pair, pair[0]) for pair in pairs] for pairs in changes]
