"""Counts the work in a flat kernel, task by task, and how long the thread pool would take over it. Nothing is run.

Work is in cycles of an ideal core, which starts two operations and two memory accesses in each, and never misses its
cache. Tails count as what they are, since the loops' extents and guards are evaluated for every task. Where data
decides, a loop takes its largest extent, and one that may exit early does so at once, as Winograd's guard does.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.cpu.llvm.pool import CHUNKS_PER_THREAD
from tilewright.backends.cpu.parallelism import PARALLEL_POINTS, has_open_extents, most_iterations
from tilewright.ir import expr
from tilewright.ir.expr import Expr
from tilewright.ir.guards import Guard
from tilewright.ir.index import Atom, Binary, Checked, Dim, Index, ProductAtom, Var
from tilewright.ir.kernel import Allocate, Body, Buffer, FlatKernel, For, If, Lane, Let, Statement, Store, statements
from tilewright.ir.tree import LoopKind

_PORTS = 2
_LATENCY = 4
"""A sum in a register can take one term in so many cycles."""
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "min": np.minimum,
    "max": np.maximum,
    "div": lambda a, b: a // np.maximum(b, 1),
    "mod": lambda a, b: a % np.maximum(b, 1),
}

Values = Mapping[Atom, Any]
"""The variables of the loops around a statement. Each is a number, or an array with an axis of its own."""


@dataclass(frozen=True)
class Nest:
    """A loop nest, with the cycles of each of its tasks."""

    tasks: NDArray[np.float64]
    is_parallel: bool

    @property
    def work(self) -> float:
        return float(self.tasks.sum())

    def span(self, threads: int) -> float:
        """The cycles until the last thread ends. Each takes chunks of its own range, and then of the others'."""
        count = len(self.tasks)
        threads = min(threads, count)
        if threads == 1 or not self.is_parallel:
            return self.work
        chunk = max(count // (threads * CHUNKS_PER_THREAD), 1)
        ends = [count * n // threads for n in range(threads + 1)]
        ranges = [
            iter(np.add.reduceat(self.tasks[begin:end], range(0, end - begin, chunk)).tolist())
            for begin, end in itertools.pairwise(ends)
        ]
        queues = [itertools.chain(*ranges[thread:], *ranges[:thread]) for thread in range(threads)]
        free_at = [(0.0, thread) for thread in range(threads)]
        while (cycles := next(queues[free_at[0][1]], None)) is not None:
            now, thread = free_at[0]
            heapq.heapreplace(free_at, (now + cycles, thread))
        return max(free_at)[0]


def nests_of(kernel: FlatKernel, size_of: Callable[[Index], int], vector_bytes: int) -> list[Nest]:
    """The nests that a kernel runs, in order. `size_of` gives the value of each of its open sizes."""
    return [nest for nest in _Counter(size_of, vector_bytes).nests(kernel.body, {}) if nest.work]


class _Counter:
    def __init__(self, size_of: Callable[[Index], int], vector_bytes: int) -> None:
        self._size_of = size_of
        self._vector_bytes = vector_bytes

    def nests(self, body: Body, values: Values) -> Iterator[Nest]:
        """Follow the statements around the parallel loops, one iteration at a time."""
        for statement in body:
            if not any(map(_is_parallel, statements([statement]))):
                yield Nest(np.atleast_1d(self._cycles((statement,), values, 0)).astype(float), is_parallel=False)
            elif isinstance(statement, For) and _is_parallel(statement):
                tasks = np.arange(self._value(statement.extent, values))
                cycles = self._cycles(statement.body, {**values, statement.var: tasks}, 1)
                is_little = has_open_extents(statement) and self._elements_stored((statement,)) < PARALLEL_POINTS
                yield Nest(np.broadcast_to(cycles, tasks.shape).astype(float), len(tasks) > 1 and not is_little)
            elif isinstance(statement, For):
                for position in range(self._value(statement.extent, values)):
                    yield from self.nests(statement.body, {**values, statement.var: position})
            elif isinstance(statement, If):
                holds = self._value(statement.guard, values) < 0
                yield from self.nests(statement.body if holds else statement.otherwise, values)
            elif isinstance(statement, Allocate | Let):
                yield from self.nests(statement.body, self._inside(statement, values))

    def _elements_stored(self, body: Body) -> int:
        """The count by which generated code decides whether a loop of open size is worth several threads."""
        total = 0
        for statement in body:
            if isinstance(statement, Store):
                total += statement.lane.extent.const if statement.lane else 1
            elif isinstance(statement, For):
                total += self._value(most_iterations(statement), {}) * self._elements_stored(statement.body)
            elif isinstance(statement, If):
                total += max(map(self._elements_stored, (statement.body, statement.otherwise)))
            elif isinstance(statement, Allocate | Let):
                total += self._elements_stored(statement.body)
        return total

    def _cycles(self, body: Body, values: Values, axes: int) -> Any:
        """The cycles of serial statements, for all the values at once. Those have so many axes between them."""
        total: Any = 0
        stores: dict[tuple[Guard, ...], list[Store]] = {}
        for statement in body:
            if isinstance(statement, Store):
                guards = tuple(guard for guard in statement.guards if statement.lane not in guard.uses)
                stores.setdefault(guards, []).append(statement)
            elif isinstance(statement, For):
                total = total + self._loop_cycles(statement, values, axes)
            elif isinstance(statement, If):
                then, otherwise = (self._cycles(side, values, axes) for side in (statement.body, statement.otherwise))
                total = total + np.where(self._value(statement.guard, values) < 0, then, otherwise)
            elif isinstance(statement, Allocate | Let):
                total = total + self._cycles(statement.body, self._inside(statement, values), axes)
        for guards, run in stores.items():
            holds = math.prod(self._value(guard, values) < 0 for guard in guards)
            total = total + holds * self._straight_cycles(run)
        return total

    def _loop_cycles(self, loop: For, values: Values, axes: int) -> Any:
        if any(isinstance(statement, Store) and statement.exits for statement in loop.body):
            return 1
        extent = np.maximum(self._value(loop.extent, values), 0)
        positions = np.arange(max(np.max(extent, initial=0), 1)).reshape(-1, *[1] * axes)
        cycles = self._cycles(loop.body, {**values, loop.var: positions}, axes + 1)
        if np.ndim(cycles) <= axes:  # Every iteration is alike.
            return cycles * extent
        if len(cycles) == 1:
            return cycles[0] * extent
        return (cycles * (positions < extent)).sum(axis=0)

    def _straight_cycles(self, stores: Sequence[Store]) -> float:
        """Stores with no branch between them share their common parts, and a multiply-add is one operation."""
        operations: dict[object, int] = {}
        accesses: dict[object, int] = {}
        is_summing = False
        for store in stores:
            nodes = list(expr.walk(store.values))
            fused = {arg for node in nodes if node.op == "add" for arg in node.args if arg.op == "mul"}
            for node in nodes:
                if _is_in_memory(node):
                    accesses[node] = self._registers(node, store)
                elif _works_on_data(node) and node not in fused:
                    operations[node] = self._registers(node, store)
            if store.intrinsic:
                operations[store] = math.ceil(sum(sums.dtype.bytes for sums in store.targets) / self._vector_bytes)
            for target in store.targets[:1] if store.intrinsic else store.targets:
                if _is_in_memory(target):
                    accesses[store, target] = self._registers(target, store)
                elif target in nodes or store.intrinsic:
                    is_summing = True
        return max(sum(operations.values()) / _PORTS, sum(accesses.values()) / _PORTS, _LATENCY * is_summing)

    def _registers(self, value: Expr, store: Store) -> int:
        lanes = store.lane.extent.const if store.lane is not None and store.lane in value.uses else 1
        return math.ceil(lanes * value.dtype.bytes / self._vector_bytes)

    def _inside(self, statement: Allocate | Let, values: Values) -> Values:
        if isinstance(statement, Allocate):
            return values
        return {**values, statement.var: self._value(statement.var.extent, values) - 1}

    def _value(self, index: Index, values: Values) -> Any:
        return index.const + sum(self._atom(atom, values) * coefficient for atom, coefficient in index.terms)

    def _atom(self, atom: Atom, values: Values) -> Any:
        if isinstance(atom, Dim):
            return self._size_of(atom.index)
        if isinstance(atom, ProductAtom):
            return math.prod(self._atom(factor, values) for factor in atom.factors)
        if isinstance(atom, Binary):
            return _BINARY[atom.op](self._value(atom.a, values), self._value(atom.b, values))
        return self._value(atom.extent, values) - 1 if isinstance(atom, Checked) else values[atom]


def _is_parallel(statement: Statement) -> bool:
    return isinstance(statement, For) and statement.kind is LoopKind.PARALLEL


def _works_on_data(value: Expr) -> bool:
    """Arithmetic on indices leaves the inner loop, and so does a choice between an element and its padding."""
    deciding = value.args[0] if value.op == "select" else value
    return value.op not in ("load", "bitcast") and any(isinstance(used, Buffer) for used in deciding.uses)


def _is_in_memory(value: Expr) -> bool:
    """LLVM also keeps a local buffer in registers, if no loop moves along it."""
    if value.op != "load" or value.args[0].scope == "register":
        return False
    return value.args[0].scope != "local" or any(isinstance(x, Var) and not isinstance(x, Lane) for x in value.uses)
