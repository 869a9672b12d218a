"""Repeats the body of a `Loop`, a `Scan` or a `SequenceMap`. A short loop is written out in place."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from tilewright import ops
from tilewright.errors import Error
from tilewright.evaluate import evaluate
from tilewright.evaluate.symbolic import DependsOnData, sizes_in
from tilewright.graph.control import Iteration, Malformed, Repetition
from tilewright.graph.graph import call_of
from tilewright.ir import expr
from tilewright.ir.compute import compute, require_equal
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, as_index, as_size, maximum, volume
from tilewright.ir.tensor import Compute, Tensor, constant, stages
from tilewright.onnx.limits import MOST_UNROLLED
from tilewright.onnx.node import Node
from tilewright.onnx.optionals import OptionalValue, content_of
from tilewright.onnx.order import outer_names
from tilewright.onnx.packing import Layout, layout_for, pack, unpack
from tilewright.onnx.protos import GraphProto
from tilewright.onnx.questions import decide
from tilewright.onnx.segments import concatenated, zeros
from tilewright.onnx.subgraphs import apart, known_value
from tilewright.onnx.tensor_sequence import TensorSequence
from tilewright.onnx.values import Container, Value
from tilewright.runtime.undecided import Undecided

_SHORT_ITERATIONS = 32
_SHORT_TENSORS = 1000
_SMALL_CONSTANT = 64
_GROWING_ITERATIONS = 4
"""Iterations of different shapes cannot share their kernels."""


class Results(NamedTuple):
    """What a body gives. It is an `Iteration` whose carried values may be sequences and optionals."""

    again: Tensor | None
    carried: Sequence[Value]
    rows: Sequence[Tensor]


Body: TypeAlias = Callable[[Tensor, Sequence[Value]], Results]
"""Makes an iteration's nodes, from its number and the values that are carried into it."""
Outputs: TypeAlias = tuple[list[Value], list[Tensor]]
"""The carried values after the last iteration, and the stacked rows."""


def run_body(node: Node, graph: GraphProto, number: Tensor, inputs: Sequence[Value]) -> list[Value]:
    """Convert the graph for the iteration that has this number."""
    with node.scope.shared.draws.within(number):
        return node.scope.subgraph(graph, inputs)


def as_tensors(values: Sequence[Value], what: str) -> list[Tensor]:
    for value in values:
        if isinstance(value, Container):
            raise Malformed(f"{what} must be tensors, but one is {value.kind}")
    return [value for value in values if isinstance(value, Tensor)]


def agreed_count(node: Node, lengths: Sequence[Size], what: str) -> Tensor:
    """The number of iterations over some things that must have one length."""
    length, *others = dict.fromkeys(lengths)
    checks = [require_equal(length, other, f"{what} must have one length, not {[length, *others]}") for other in others]
    count = compute([], lambda: expr.as_expr(length, DType.INT64), name="length", checks=checks)
    call_of(count).label = node.label
    return count


def repeated(
    node: Node,
    graph: GraphProto,
    count: Tensor | None,
    condition: Tensor | None,
    initial: Sequence[Value],
    body: Body,
    *,
    may_unroll: bool = True,
    has_rows: bool = True,
) -> Outputs:
    """Run a body, which converts `graph`, up to `count` times, starting only if `condition` holds.

    A body that gives no rows need not be read if it never runs, so it may then be wrong for the carried shapes.
    """
    node.scope.admit([*filter(None, (count, condition))], node.label)
    _gather_sequences(node, graph)
    loop = _Loop(node, count, condition, initial, body, may_unroll, is_strict=count is not None and condition is None)
    with contextlib.suppress(Error):
        if outputs := loop.unrolled(has_rows):
            return outputs
    try:
        return loop.at_run_time()
    except (Undecided, Malformed):
        raise
    except Error as problem:
        if outputs := loop.peeled() or loop.unrolled(has_rows, forced_by=problem):
            return outputs
        raise


def _gather_sequences(node: Node, graph: GraphProto) -> None:
    """Have each sequence that the body sees joined into one segment before the loop, if the body reads it that way."""
    for name in (None, *outer_names(graph)):
        with contextlib.suppress(Error):  # The body reports a name that it cannot see.
            for value in node.operands if name is None else [node.scope.find(name)]:
                if isinstance(value, TensorSequence) and value.segments:
                    node.scope.admit(value.whole.tensors, node.label)


class _LayoutsChanged(Exception):
    """An iteration gave a value that the layout of its carried value cannot hold."""


class _Loop:
    def __init__(
        self,
        node: Node,
        count: Tensor | None,
        condition: Tensor | None,
        initial: Sequence[Value],
        body: Body,
        may_unroll: bool,
        is_strict: bool,
    ) -> None:
        """With `is_strict`, it is an error for the body to stop the loop before its count."""
        self._node = node
        self._count = count
        self._condition = condition
        self._initial = initial
        self._body = body
        self._may_unroll = may_unroll
        self._is_strict = is_strict
        self._outer = {*node.scope.shared.is_fixed}

    def unrolled(self, has_rows: bool, forced_by: Error | None = None) -> Outputs | None:
        """Write the iterations out, or give None if they are long or only a run can count them.

        `forced_by` says why one body cannot serve them all. A run is then asked for their number.
        """
        node = self._node
        is_forced = forced_by is not None

        def decided(x: Tensor, what: str) -> int | None:
            if (value := known_value(x)) is None and is_forced:
                (value,) = decide(node.scope.shared, x, f"{forced_by}. So its {what}")
            return value

        shared = node.scope.shared
        most = math.inf if self._count is None else decided(self._count, "trip count")
        if not self._may_unroll or most is None or (_SHORT_ITERATIONS < most < math.inf and not is_forced):
            return None
        last = Results(self._condition, self._initial, [])
        rows = list[Sequence[Tensor]]()
        start = len(shared.is_fixed)
        controls = shared.controls
        while len(rows) < most and (going := last.again is None or decided(last.again, "condition")):
            grows = any(map(_changes_shape, self._initial, last.carried))
            made = len(shared.is_fixed) - start + len(rows)
            is_long = made > _SHORT_TENSORS or len(rows) >= (_GROWING_ITERATIONS if grows else _SHORT_ITERATIONS)
            if made > MOST_UNROLLED or (not is_forced and (is_long or shared.controls > controls)):
                return None
            last = self._body(constant(len(rows), DType.INT64), last.carried)
            last = last._replace(carried=[_worked_out(node, x) for x in last.carried])
            rows.append(last.rows)
        if len(rows) < most and (going is None or self._is_strict):
            return None
        if not rows:
            first_rows = self._body(constant(0, DType.INT64), self._initial).rows if has_rows else []
            return [*self._initial], [zeros([0, *x.shape], x.dtype) for x in first_rows]
        return [*last.carried], [concatenated([ops.expand_dims(x, 0) for x in xs], 0) for xs in zip(*rows, strict=True)]

    def peeled(self) -> Outputs | None:
        """Write out only the first iteration, if that changes a carried tensor's rank and the later ones do not."""
        node = self._node
        zero = constant(0, DType.INT64)
        try:
            with apart(node):
                trial = self._body(zero, self._initial)
            if not self._may_unroll or not any(map(_changes_rank, self._initial, trial.carried)):
                return None
            starts = constant(True) if self._count is None else ops.greater(self._count, 0)
            starts = starts if self._condition is None else ops.logical_and(starts, self._condition)
            if (is_started := known_value(starts)) is None:
                what = "its first iteration changes a rank, so whether it starts"
                (is_started,) = decide(node.scope.shared, starts, what)
            if not is_started:
                return [*self._initial], [zeros([0, *x.shape], x.dtype) for x in trial.rows]
            first = self._body(zero, self._initial)
            carried, stacks = self._after_first(first).at_run_time()
        except (Undecided, Malformed):
            raise
        except Error:
            return None
        return carried, [*map(_with_first_row, first.rows, stacks)]

    def _after_first(self, first: Results) -> _Loop:
        """The loop over all the iterations but the first."""
        count = None if self._count is None else ops.subtract(self._count, 1)
        self._node.scope.admit([*filter(None, (count, first.again))], self._node.label)

        def body(number: Tensor, carried: Sequence[Value]) -> Results:
            return self._body(ops.add(number, 1), carried)

        return _Loop(self._node, count, first.again, first.carried, body, self._may_unroll, self._is_strict)

    def at_run_time(self) -> Outputs:
        """Make a loop that each run follows. The body is read again until the carried values' layouts hold."""
        loop = Repetition(self._node.label, self._outer, self._is_strict)
        seen = [[value] for value in self._initial]
        if any(isinstance(value, Container) for value in self._initial):
            # An empty sequence says nothing of its elements' shapes, but the first iteration may.
            with contextlib.suppress(Error), apart(self._node):
                first = self._body(constant(0, DType.INT64), self._initial)
                for values, after in zip(seen, first.carried, strict=True):
                    values.append(after)
        while True:
            with contextlib.suppress(_LayoutsChanged):
                return self._define(loop, seen)

    def _define(self, loop: Repetition, seen: list[list[Value]]) -> Outputs:
        """`seen` lists, for each carried value, what it has been so far. What the body gives is added."""
        node = self._node

        def current_layouts() -> list[Layout]:
            what = "carried value {}, before and after an iteration,"
            return [layout_for(xs, loop.is_settled, what.format(n), is_carried=True) for n, xs in enumerate(seen)]

        def packed_body(number: Tensor, tensors: Sequence[Tensor]) -> Iteration:
            with apart(node):
                again, carried, rows = self._body(number, unpack(layouts, tensors))
            for values, after in zip(seen, carried, strict=True):
                values.append(after)
            if current_layouts() != layouts:
                raise _LayoutsChanged
            return Iteration(again, pack(layouts, carried), rows)

        layouts = current_layouts()
        initial = pack(layouts, self._initial)
        length = None
        with contextlib.suppress(DependsOnData):
            length = None if self._count is None else as_size(maximum(sizes_in(self._count)[0], 0))
        start = None if self._condition is None or known_value(self._condition) else self._condition
        outputs = loop.define(self._count, length, start, initial, packed_body)
        carried = unpack(layouts, outputs[: len(initial)])
        # The body's outputs give the loop's their types, so one that starts as an optional may end as its content.
        for number, values in enumerate(seen):
            if not isinstance(values[-1], OptionalValue):
                carried[number] = content_of(carried[number], f"carried value {number} of {node.label}")
        return carried, outputs[len(initial) :]


def _with_first_row(row: Tensor, stack: Tensor) -> Tensor:
    rest = ops.reshape(stack, [stack.shape[0], *row.shape])  # A stack of no rows does not know their sizes.
    return ops.concat([ops.expand_dims(row, 0), rest])


def _changes_shape(before: Value, after: Value) -> bool:
    return isinstance(before, Tensor) and isinstance(after, Tensor) and before.shape != after.shape


def _changes_rank(before: Value, after: Value) -> bool:
    return isinstance(before, Tensor) and isinstance(after, Tensor) and before.ndim != after.ndim


def _worked_out(node: Node, x: Value) -> Value:
    """A small constant is evaluated at once, or each condition would go back through all earlier iterations."""
    if not isinstance(x, Tensor):
        return x
    is_small = isinstance(x.source, Compute) and as_index(volume(x.shape)).hi <= _SMALL_CONSTANT
    if is_small and node.scope.shared.is_fixed.get(x) and not any(stage.dims for stage in stages([x])):
        return constant(evaluate([x])[0], name=x.name)
    return x
