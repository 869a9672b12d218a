"""The flat kernel that lowering produces and code generators read: loops and stores over one-dimensional buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn, TypeAlias

from tilewright.ir import expr
from tilewright.ir.algebra import format_guard
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, Memory
from tilewright.ir.guards import Guard, always_holds, less_than, never_holds
from tilewright.ir.index import ONE, ZERO, Checked, Dim, Index, Site, Var, ceil_div, minimum
from tilewright.ir.interval import is_negative
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.printer import INDENT, comma_separated, loop_header, with_guards
from tilewright.ir.rewrite import OperationRewriter, Rewriter
from tilewright.ir.tree import LoopKind

NARROW_LIMIT = 2**31 - 2**16
"""The most that a kernel's 32-bit indices may reach."""


class Texture(NamedTuple):
    """A 2-D image whose texels have four elements."""

    rows: int
    columns: int


@dataclass(eq=False, repr=False)
class Buffer(Memory):
    """`size` elements in a row. The scope says who provides them:

    - `argument`: the caller.
    - `arena`: the kernel's workspace, at `offset` bytes.
    - `worker`: the running thread's own slice of the arena, at `offset` bytes.
    - `local`: the stack, or a GPU thread's private memory.
    - `register`: variables, one for each constant offset, that are only ever read and written whole.
    - `shared`: the memory of a GPU's block of threads.
    - any other scope that the target declares.

    A load has one index, unless the buffer is a `texture`: then it has a row, a column and a place in the texel.
    """

    name: str
    dtype: DType
    size: Index
    scope: str
    offset: Index | None = None
    texture: Texture | None = None
    position: int | None = None
    """An argument's place among the loop tree's inputs and then outputs."""

    def __repr__(self) -> str:
        return self.name


def is_inside(buffer: Buffer, offset: Index) -> bool:
    """Whether the offset is provably that of one of the buffer's elements."""
    if offset.lo < 0:
        return False
    return offset.hi < buffer.size.lo or is_negative(less_than(offset, buffer.size))


class Lane(Var):
    """The variable of a vector: an expression that uses it has a value per lane."""

    __slots__ = ()


@functools.cache
def lane(width: int) -> Lane:
    """The one lane variable that all vectors of this width share."""
    return Lane(f"lane{width}", width)


def for_all_lanes(guard: Guard) -> Guard:
    """Drop the lane from a guard, if all lanes always agree on it. So `4*i + lane4 < 12` becomes `4*i < 12`."""
    for atom, coef in guard.terms:
        if isinstance(atom, Lane) and coef > 0 and guard.coefficient(atom) == coef:
            rest = guard - atom.index * coef
            if rest.terms and rest.const % rest.stride + atom.hi * coef < rest.stride:
                return rest
    return guard


@dataclass(frozen=True, eq=False)
class Store:
    """If every guard holds, evaluates all `values`, and then writes each to the element that its target loads.

    With an `intrinsic`, the values are its operands, and it adds into the targets. One that `exits` then ends the
    innermost loop if its value is false.
    """

    targets: tuple[Expr, ...]
    values: tuple[Expr, ...]
    guards: tuple[Guard, ...] = ()
    lane: Lane | None = None
    intrinsic: Intrinsic | None = None
    exits: bool = False


@dataclass(frozen=True, eq=False)
class Barrier:
    """Waits for all of a block's threads, and for their writes to shared memory; if `is_global`, to any memory."""

    is_global: bool = False


@dataclass(frozen=True, eq=False)
class Prefetch:
    """A hint to bring an element into cache `level`. The offset may be out of range."""

    buffer: Buffer
    offset: Index
    level: int


@dataclass(frozen=True, eq=False)
class For:
    """A loop. Its `extent` may use the variables of outer loops, and may be zero or negative."""

    var: Var
    extent: Index
    kind: LoopKind
    body: Body


@dataclass(frozen=True, eq=False)
class If:
    """Runs `body` if the guard holds, and `otherwise` if it does not."""

    guard: Guard
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True, eq=False)
class Allocate:
    """Declares buffers that live for as long as `body` runs."""

    buffers: tuple[Buffer, ...]
    body: Body


@dataclass(frozen=True, eq=False)
class Let:
    """Runs `body` once, with a variable set to an integer from data."""

    var: Var
    value: Expr
    body: Body


Leaf = Store | Prefetch | Barrier
Statement: TypeAlias = Leaf | For | If | Allocate | Let
Body: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Grid:
    """The threads of one launch on a GPU."""

    axes: Mapping[str, Var]
    """The variable of each axis that is in use, such as "thread.x"."""
    reach: Index | None
    """An upper bound on every index, if indices have 32 bits. If it is symbolic, a run checks that it fits them."""

    def extent(self, axis: str) -> Index:
        return self.axes[axis].extent if axis in self.axes else ONE

    @property
    def blocks(self) -> tuple[Index, ...]:
        """The number of blocks along x, y and z."""
        return tuple(self.extent(f"block.{letter}") for letter in "xyz")

    @property
    def threads(self) -> tuple[int, ...]:
        """The number of threads in a block along x, y and z. The lanes count as the inner part of x."""
        x, y, z = (self.extent(f"thread.{letter}").const for letter in "xyz")
        return x * self.extent("lane").const, y, z


@dataclass(frozen=True, eq=False)
class FlatKernel:
    """A kernel takes `arguments`, the values of `dims`, a workspace and a status word; it never allocates.

    A failed check stores 1 + its position in `sites` to the status word, and the kernel carries on.
    """

    name: str
    arguments: tuple[Buffer, ...]
    body: Body
    workspace_bytes: Index = ZERO
    worker_bytes: Index = ZERO
    grid: Grid | None = None
    """The threads of a GPU kernel. Its body is then the work of one thread, and arena buffers are arguments too."""

    @functools.cached_property
    def uses(self) -> set[object]:
        return uses(self.body)

    @property
    def dims(self) -> list[Dim]:
        """The symbolic sizes that the kernel takes as arguments, in the order of their names."""
        return sorted((item for item in self.uses if isinstance(item, Dim)), key=lambda dim: dim.name)

    @property
    def sites(self) -> list[Site]:
        """The kernel's run-time checks. Their order is the same in every process, so that the code is too."""
        sites = (item for item in self.uses if isinstance(item, Site))
        return sorted(sites, key=lambda site: (site.message, site.serial))

    def __str__(self) -> str:
        return _format_kernel(self)


def statements(body: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement in `body`, however deep."""
    pending = list(body)[::-1]
    while pending:
        statement = pending.pop()
        yield statement
        if isinstance(statement, If):
            pending += statement.otherwise[::-1]
        if not isinstance(statement, Leaf):
            pending += statement.body[::-1]


def stores(body: Sequence[Statement]) -> list[Store]:
    """Every store in `body`, however deep."""
    return [statement for statement in statements(body) if isinstance(statement, Store)]


def written(body: Sequence[Statement]) -> set[Buffer]:
    """The buffers that `body` stores to."""
    return {target.args[0] for store in stores(body) for target in store.targets}


def allocated(body: Sequence[Statement]) -> list[Buffer]:
    """The buffers that `body` declares."""
    allocations = (statement for statement in statements(body) if isinstance(statement, Allocate))
    return list(dict.fromkeys(buffer for allocation in allocations for buffer in allocation.buffers))


def expressions(body: Sequence[Statement]) -> list[Expr]:
    """The targets and the values of every store, and the value of every `Let`."""
    stored = [part for store in stores(body) for part in (*store.targets, *store.values)]
    return stored + [statement.value for statement in statements(body) if isinstance(statement, Let)]


def local_offsets(body: Sequence[Statement]) -> dict[Buffer, set[Index]]:
    """The offsets at which `body` reads or writes each of its local buffers."""
    offsets: dict[Buffer, set[Index]] = {buffer: set() for buffer in allocated(body) if buffer.scope == "local"}
    for load in expr.loads(part for part in expressions(body) if not part.uses.isdisjoint(offsets)):
        if load.args[0] in offsets:
            offsets[load.args[0]].add(load.args[1])
    return offsets


def uses(body: Sequence[Statement]) -> set[object]:
    """All the variables, sizes, buffers and sites that `body` mentions."""
    found: set[object] = set()
    for statement in statements(body):
        if isinstance(statement, Store):
            for part in (*statement.targets, *statement.values):
                found |= part.uses
            for guard in statement.guards:
                found |= guard.uses
        elif isinstance(statement, Prefetch):
            found.update(statement.offset.uses, [statement.buffer])
        elif isinstance(statement, Allocate):
            found.update(*(buffer.offset.uses for buffer in statement.buffers if buffer.offset is not None))
        elif isinstance(statement, Let):
            found.update(statement.value.uses)
        elif not isinstance(statement, Barrier):
            found.update((statement.extent if isinstance(statement, For) else statement.guard).uses)
    return found


def shortened(loop: For, guard: Guard) -> For | None:
    """Make a loop end where the guard first fails.

    This gives None unless the guard's index grows steadily in the loop.
    """
    step = guard.coefficient(loop.var)
    if step is None or step <= 0:
        return None
    return replace(loop, extent=minimum(loop.extent, ceil_div(loop.var.index * step - guard, step)))


def with_bodies(statement: Statement, change: Callable[[Body], Body]) -> Statement:
    """The statement with `change` applied to each body directly inside it."""
    if isinstance(statement, If):
        return If(statement.guard, change(statement.body), change(statement.otherwise))
    if isinstance(statement, For):
        return For(statement.var, statement.extent, statement.kind, change(statement.body))
    return statement if isinstance(statement, Leaf) else replace(statement, body=change(statement.body))


def map_stores(body: Body, change: Callable[[Store], Store | None]) -> Body:
    """Replace each store, or drop it where `change` gives None."""
    changed = (
        change(statement) if isinstance(statement, Store) else with_bodies(statement, lambda b: map_stores(b, change))
        for statement in body
    )
    return tuple(statement for statement in changed if statement is not None)


def map_operations(body: Body, rule: Callable[[Expr], Expr]) -> Body:
    """Apply a rule to every operation of every stored value, and of every index from data that is stored at."""
    apply = OperationRewriter(rule).expr

    def change(store: Store) -> Store:
        targets = tuple(map(apply, store.targets))
        values = tuple(map(apply, store.values))
        return Store(targets, values, store.guards, store.lane, store.intrinsic, store.exits)

    return map_stores(body, change)


def rewrite(body: Body, rewriter: Rewriter) -> Body:
    """Substitute throughout `body`, and drop whatever can then never run."""
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, Store):
            if guards := statement.guards:
                guards = tuple([guard for guard in map(rewriter.index, guards) if not always_holds(guard)])
                if any(map(never_holds, guards)):
                    continue
            targets = tuple(map(rewriter.expr, statement.targets))
            values = tuple(map(rewriter.expr, statement.values))
            result.append(Store(targets, values, guards, statement.lane, statement.intrinsic, statement.exits))
        elif isinstance(statement, Prefetch):
            result.append(replace(statement, offset=rewriter.index(statement.offset)))
        elif isinstance(statement, Barrier):
            result.append(statement)
        elif isinstance(statement, If):
            guard = rewriter.index(statement.guard)
            then = () if never_holds(guard) else rewrite(statement.body, rewriter)
            otherwise = () if always_holds(guard) else rewrite(statement.otherwise, rewriter)
            if always_holds(guard) or never_holds(guard):
                result += then + otherwise
            elif then or otherwise:
                result.append(If(guard, then, otherwise))
        elif inner := rewrite(statement.body, rewriter):
            if isinstance(statement, For):
                result.append(For(statement.var, rewriter.index(statement.extent), statement.kind, inner))
            elif isinstance(statement, Let):
                result.append(Let(statement.var, rewriter.expr(statement.value), inner))
            else:
                result.append(replace(statement, body=inner))
    return tuple(result)


def no_checks(atom: Checked) -> NoReturn:
    """What a code generator passes in place of its range check, where an index cannot come from data."""
    raise AssertionError("a checked index can stand only inside a store")


def _format_kernel(kernel: FlatKernel) -> str:
    arguments = comma_separated(f"{buffer.name}: {buffer.dtype}[{buffer.size}]" for buffer in kernel.arguments)
    axes = [f"{INDENT}{axis} < {var.extent}" for axis, var in (kernel.grid.axes if kernel.grid else {}).items()]
    return "\n".join([f"kernel {kernel.name}({arguments})", *axes, *_kernel_lines(kernel.body, INDENT)])


def _kernel_lines(body: Body, indent: str) -> Iterator[str]:
    for statement in body:
        if isinstance(statement, For):
            yield indent + loop_header(statement.var.name, statement.extent, statement.kind)
            yield from _kernel_lines(statement.body, indent + INDENT)
        elif isinstance(statement, If):
            yield f"{indent}if {format_guard(statement.guard)}:"
            yield from _kernel_lines(statement.body, indent + INDENT)
            if statement.otherwise:
                yield f"{indent}else:"
                yield from _kernel_lines(statement.otherwise, indent + INDENT)
        elif isinstance(statement, Allocate):
            yield from (f"{indent}{b.name}: {b.dtype}[{b.size}] in {b.scope}" for b in statement.buffers)
            yield from _kernel_lines(statement.body, indent)
        elif isinstance(statement, Let):
            yield f"{indent}{statement.var.name} = {statement.value}"
            yield from _kernel_lines(statement.body, indent)
        elif isinstance(statement, Prefetch):
            yield f"{indent}prefetch {statement.buffer.name}[{statement.offset}]"
        elif isinstance(statement, Barrier):
            yield f"{indent}barrier"
        else:
            values = comma_separated(statement.values)
            assigned = f"+= {statement.intrinsic.name}({values})" if statement.intrinsic else f"= {values}"
            text = f"break unless {values}" if statement.exits else f"{comma_separated(statement.targets)} {assigned}"
            yield indent + with_guards(text, statement.guards)
