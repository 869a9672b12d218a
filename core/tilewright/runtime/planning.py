"""Writes a Plan's statements for the three things that a model is made of: a plain graph, a branch and a loop."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import ONE, ZERO, Dim, Index, Named, as_index, as_size
from tilewright.ir.tensor import Check, Shape
from tilewright.runtime.plan import (
    Append,
    Branch,
    Phase,
    PlanStatement,
    ReadSize,
    Reserve,
    RunPart,
    SetSizes,
    Signature,
    Statements,
    Swap,
    TensorInfo,
    While,
)

_DISPUTED_STOP = "its body says to stop, which runtimes disagree on unless the loop has a condition input"


def count_buffer(dim: Dim) -> str:
    """Return the name of the buffer in which a kernel leaves a size that depends on data."""
    return f"count {dim.name}"


def plain_graph(signature: Signature, phases: Sequence[Phase], outputs: Sequence[str]) -> Statements:
    """Return the statements of a graph, all but its initial checks. `outputs` are the buffers of its outputs.

    Each phase but the last finds one of the `counted` sizes. A check is made, and an output is reserved, as soon as its
    sizes are known.
    """
    before: list[list[PlanStatement]] = [[] for _ in phases]
    for number, (dim, message) in enumerate(signature.counted):
        before[number + 1].append(ReadSize(dim, count_buffer(dim), DType.INT64, message))
    for check in signature.checks:
        if number := signature.phase_of(check.condition.uses):
            before[number].append(replace(check))
    for buffer, info in zip(outputs, signature.outputs, strict=True):
        uses = frozenset[object]().union(*(as_index(size).uses for size in info.shape))
        before[signature.phase_of(uses)].append(Reserve(buffer, info.bytes))
    for number, (dim, _) in enumerate(signature.counted):
        before[number].append(Reserve(count_buffer(dim), as_index(DType.INT64.bytes)))

    statements: list[PlanStatement] = []
    kept_bytes = ZERO
    for preparations, phase in zip(before, phases, strict=True):
        statements += [*preparations, replace(phase, kept_bytes=kept_bytes)]
        kept_bytes = phase.arena_bytes
    return tuple(statements)


@dataclass(frozen=True)
class Arm:
    """One side of a branch: statements that fill the branch's output buffers, and the shapes of what they put there."""

    statements: Statements
    shapes: Sequence[Shape]


def branch(label: str, condition: ReadSize, outputs: Sequence[TensorInfo], then: Arm, otherwise: Arm) -> Statements:
    """Return the statements of a branch. Each arm ends by setting the open sizes of the `outputs`."""
    declared = [info.shape for info in outputs]
    arms = [(*arm.statements, *_set_shapes(declared, arm.shapes)) for arm in (then, otherwise)]
    return condition, Branch(label, _is_true(condition.dim), *arms)


@dataclass(frozen=True)
class Carried:
    """A tensor that one iteration hands to the next. The names are those of buffers."""

    current: TensorInfo
    """It is filled before the loop, read by the body, and holds the result afterwards."""
    initial_shape: Shape
    next: TensorInfo
    """The body fills it."""
    is_appended: bool = False
    """Whether `next` holds only rows to add to `current`, and not the whole of its next value."""

    @property
    def next_shape(self) -> Shape:
        if not self.is_appended:
            return self.next.shape
        return as_size(self.current.shape[0] + self.next.shape[0]), *self.current.shape[1:]


@dataclass(frozen=True)
class Stacked:
    """A tensor to which each iteration adds a row. The names are those of buffers."""

    stack: TensorInfo
    row: TensorInfo
    """The body fills it."""


@dataclass(frozen=True, kw_only=True)
class LoopSpec:
    label: str
    iteration: Dim
    count: ReadSize | None
    """Reads the greatest number of iterations, if there is one."""
    going: Dim
    """A size for the loop's own use, which is zero once a condition says to stop."""
    condition: str | None
    """The buffer that says whether to start."""
    again: str | None
    """The buffer in which the body says whether to go on."""
    is_strict: bool
    """Whether it is an error to stop before the count."""
    body: Statements
    carried: Sequence[Carried]
    stacked: Sequence[Stacked]


def loop(spec: LoopSpec) -> Statements:
    """Return the statements of a loop. The buffers of the carried tensors must hold their initial values already."""
    iteration = spec.iteration.index
    carried_shapes = [item.current.shape for item in spec.carried]
    before: list[PlanStatement] = []
    body: list[PlanStatement] = []
    condition = expr.TRUE
    if spec.count is not None:
        before.append(spec.count)
        condition = expr.below_zero(iteration - spec.count.dim.index)
    if spec.condition is not None:
        before.append(ReadSize(spec.going, spec.condition, DType.BOOL))
    elif spec.again is not None:
        before.append(SetSizes((spec.going,), (ONE,)))
    if spec.condition is not None or spec.again is not None:
        if spec.is_strict:
            body.append(Check(_is_true(spec.going), _DISPUTED_STOP))
        else:
            condition &= _is_true(spec.going)
    before += _set_shapes(carried_shapes, [item.initial_shape for item in spec.carried])

    body += spec.body
    if spec.again is not None:
        body.append(ReadSize(spec.going, spec.again, DType.BOOL))
    # The sizes of the rows are those of the first iteration's, or zero if there is none.
    for assignment in _set_shapes([x.stack.shape[1:] for x in spec.stacked], [x.row.shape for x in spec.stacked]):
        before.append(SetSizes(assignment.dims, (ZERO,) * len(assignment.dims)))
        body.append(Branch("", expr.below_zero(iteration - 1), (assignment,), _require_unchanged(assignment)))
    for item in spec.stacked:
        before.append(Reserve(item.stack.name, ZERO))
        body.append(Append(item.stack.name, iteration * item.row.bytes, item.row.name, item.row.bytes))
    body += [Append(x.current.name, x.current.bytes, x.next.name, x.next.bytes) for x in spec.carried if x.is_appended]
    body += _set_shapes(carried_shapes, [item.next_shape for item in spec.carried])
    body += [Swap(item.current.name, item.next.name) for item in spec.carried if not item.is_appended]

    after = _set_shapes([item.stack.shape[:1] for item in spec.stacked], [(iteration,)] * len(spec.stacked))
    return *before, While(spec.label, spec.iteration, condition, tuple(body)), *after


def with_parts_replaced(statements: Statements, parts: Sequence[Statements]) -> Statements:
    """Return the statements, with `parts[n]` wherever they run part `n`."""
    result: list[PlanStatement] = []
    for statement in statements:
        if isinstance(statement, RunPart):
            result += parts[statement.number]
        elif isinstance(statement, Branch):
            then = with_parts_replaced(statement.then, parts)
            result.append(replace(statement, then=then, otherwise=with_parts_replaced(statement.otherwise, parts)))
        elif isinstance(statement, While):
            result.append(replace(statement, body=with_parts_replaced(statement.body, parts)))
        else:
            result.append(statement)
    return tuple(result)


def _is_true(flag: Dim) -> Expr:
    return expr.below_zero(-flag.index)


def _set_shapes(declared: Iterable[Shape], actual: Iterable[Shape]) -> list[SetSizes]:
    """Return the statement, if one is needed, that gives the open sizes of some shapes their actual values."""
    values: dict[Dim, Index] = {}
    for declared_shape, actual_shape in zip(declared, actual, strict=True):
        for size, value in zip(map(as_index, declared_shape), map(as_index, actual_shape), strict=True):
            if size is not value and isinstance(size.atom, Dim) and not isinstance(size.atom, Named):
                values[size.atom] = value
    return [SetSizes(tuple(values), tuple(values.values()))] if values else []


def _require_unchanged(assignment: SetSizes) -> Statements:
    checks = []
    for dim, value in zip(assignment.dims, assignment.values, strict=True):
        differs = expr.below_zero(dim.index - value) | expr.below_zero(value - dim.index)
        checks.append(Check(~differs, f"a scan output must keep one shape, but {value} is no longer {dim.name}"))
    return tuple(checks)
