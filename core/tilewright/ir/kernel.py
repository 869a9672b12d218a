"""The flat kernel that lowering produces and code generators read: loops and stores over one-dimensional buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, Memory
from tilewright.ir.index import Dim, Index, Site, Var
from tilewright.ir.rewrite import OperationRewriter, Rewriter
from tilewright.ir.tree import LoopKind


@dataclass(eq=False, repr=False)
class Buffer(Memory):
    """`size` elements in a row. The scope says who provides them:

    - `argument`: the caller.
    - `arena`: the kernel's workspace, at `offset` bytes.
    - `worker`: the running thread's own slice of the arena, at `offset` bytes.
    - `local`: the stack, or a GPU thread's private memory.
    - `register`: variables, one for each constant offset, that are only ever read and written whole.
    - any other scope that the target declares.
    """

    name: str
    dtype: DType
    size: Index
    scope: str
    offset: Index | None = None

    def __repr__(self) -> str:
        return self.name


class Lane(Var):
    """The variable of a vector: an expression that uses it has a value per lane."""

    __slots__ = ()


@functools.cache
def lane(width: int) -> Lane:
    return Lane(f"lane{width}", width)


@dataclass(frozen=True, eq=False)
class Store:
    """Where every guard is negative: evaluate all `values`, then write each to the element that its target loads."""

    targets: tuple[Expr, ...]
    values: tuple[Expr, ...]
    guards: tuple[Index, ...] = ()
    lane: Lane | None = None


@dataclass(frozen=True, eq=False)
class Prefetch:
    """A hint to bring an element into cache `level`. The offset may be out of range."""

    buffer: Buffer
    offset: Index
    level: int


@dataclass(frozen=True, eq=False)
class For:
    """`extent` may use outer loops' variables, and may be zero or negative."""

    var: Var
    extent: Index
    kind: LoopKind
    body: Body
    thread: str | None = None


@dataclass(frozen=True, eq=False)
class If:
    """Runs `body` if `guard` is negative."""

    guard: Index
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True, eq=False)
class Allocate:
    buffers: tuple[Buffer, ...]
    body: Body


Statement: TypeAlias = Store | Prefetch | For | If | Allocate
Body: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class FlatKernel:
    """A kernel takes `arguments`, the values of `dims`, a workspace and a status word; it never allocates.

    A failed check stores 1 + its position in `sites` to the status word, and the kernel carries on.
    """

    name: str
    arguments: tuple[Buffer, ...]
    dims: tuple[Dim, ...]
    sites: tuple[Site, ...]
    body: Body
    workspace_bytes: Index
    worker_bytes: Index

    def __str__(self) -> str:
        from tilewright.ir.printer import format_kernel

        return format_kernel(self)


def statements(body: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement in `body`, however deep."""
    pending = list(body)[::-1]
    while pending:
        statement = pending.pop()
        yield statement
        if isinstance(statement, If):
            pending += statement.otherwise[::-1]
        if not isinstance(statement, Store | Prefetch):
            pending += statement.body[::-1]


def stores(body: Sequence[Statement]) -> list[Store]:
    return [statement for statement in statements(body) if isinstance(statement, Store)]


def uses(body: Sequence[Statement]) -> set[object]:
    """All the variables, sizes, buffers and sites that `body` mentions."""
    found: set[object] = set()
    for statement in statements(body):
        if isinstance(statement, Store):
            found.update(*(part.uses for part in (*statement.targets, *statement.values)))
            found.update(*(guard.uses for guard in statement.guards))
        elif isinstance(statement, Prefetch):
            found.update(statement.offset.uses, [statement.buffer])
        elif isinstance(statement, Allocate):
            found.update(*(buffer.offset.uses for buffer in statement.buffers if buffer.offset is not None))
        else:
            found.update((statement.extent if isinstance(statement, For) else statement.guard).uses)
    return found


def with_bodies(statement: Statement, change: Callable[[Body], Body]) -> Statement:
    """The statement with `change` applied to each body directly inside it."""
    if isinstance(statement, If):
        return If(statement.guard, change(statement.body), change(statement.otherwise))
    return statement if isinstance(statement, Store | Prefetch) else replace(statement, body=change(statement.body))


def map_stores(body: Body, change: Callable[[Store], Store | None]) -> Body:
    """Replace each store, or drop it where `change` gives None."""
    changed = (
        change(statement) if isinstance(statement, Store) else with_bodies(statement, lambda b: map_stores(b, change))
        for statement in body
    )
    return tuple(statement for statement in changed if statement is not None)


def map_operations(body: Body, rule: Callable[[Expr], Expr]) -> Body:
    """Apply a rule to every operation of every stored value."""
    rewriter = OperationRewriter(rule)
    return map_stores(body, lambda store: replace(store, values=tuple(map(rewriter.expr, store.values))))


def rewrite(body: Body, rewriter: Rewriter) -> Body:
    """Substitute throughout `body`, and drop whatever can then never run."""
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, Store):
            guards = tuple(guard for guard in map(rewriter.index, statement.guards) if guard.hi >= 0)
            if all(guard.lo < 0 for guard in guards):
                targets, values = (tuple(map(rewriter.expr, part)) for part in (statement.targets, statement.values))
                result.append(Store(targets, values, guards, statement.lane))
        elif isinstance(statement, Prefetch):
            result.append(replace(statement, offset=rewriter.index(statement.offset)))
        elif isinstance(statement, If):
            guard = rewriter.index(statement.guard)
            then = rewrite(statement.body, rewriter) if guard.lo < 0 else ()
            otherwise = rewrite(statement.otherwise, rewriter) if guard.hi >= 0 else ()
            if expr.below_zero(guard).op == "const":
                result += then + otherwise
            elif then or otherwise:
                result.append(If(guard, then, otherwise))
        elif inner := rewrite(statement.body, rewriter):
            if isinstance(statement, For):
                result.append(replace(statement, extent=rewriter.index(statement.extent), body=inner))
            else:
                result.append(replace(statement, body=inner))
    return tuple(result)
