"""The serial block: loops of stores that run in order, for what no pure compute can say, such as a sort or a scatter.

Its meaning is that of the same loops in Python. Which loops may run side by side is found from their indices.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.bounds import Facts, ReadGuard, facts_of
from tilewright.ir.compute import MAX_DEPTH, compute, require_sizes
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, Operand, as_expr
from tilewright.ir.index import Index, IndexLike, Size, Var, as_index, volume
from tilewright.ir.reduction import Pending
from tilewright.ir.tensor import Check, Compute, Tensor, as_shape

_MOST_FOLDED_STEPS = 1 << 12


class Variable(Tensor):
    """A tensor that steps may store to."""

    def __init__(self, name: str, shape: Sequence[Size], dtype: DType, owner: Steps) -> None:
        super().__init__(name, shape, dtype)
        self._owner: Steps | None = owner

    def __setitem__(self, key: IndexLike | Expr | Sequence[IndexLike | Expr], value: Operand) -> None:
        if self._owner is None:
            raise Error(f"{self} belongs to steps whose result has been taken; store to it before that")
        self._owner._store(self[key], value)

    @property
    def value(self) -> Expr:
        """Of a scalar."""
        return self[()]

    @value.setter
    def value(self, value: Operand) -> None:
        self[()] = value


@dataclass(frozen=True, eq=False)
class Assign:
    target: Expr
    """A load of the element to store to."""
    value: Expr


@dataclass(frozen=True, eq=False)
class Repeat:
    """Runs `body` for each value of `var` in turn, and ends early once `condition` fails before a turn."""

    var: Var
    condition: Expr
    body: tuple[Statement, ...]
    is_independent: bool
    """Whether no turn can tell that another has run."""


Statement: TypeAlias = Assign | Repeat


def statements(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Repeat):
            yield from statements(statement.body)


def stored_to(body: Iterable[Statement]) -> list[Variable]:
    return list(dict.fromkeys(s.target.args[0] for s in statements(body) if isinstance(s, Assign)))


def expressions(body: Iterable[Statement]) -> list[Expr]:
    parts = ((s.condition,) if isinstance(s, Repeat) else (s.target, s.value) for s in statements(body))
    return [part for each in parts for part in each]


def mapped(body: Iterable[Statement], change: Callable[[Expr], Expr]) -> tuple[Statement, ...]:
    return tuple(
        replace(s, condition=change(s.condition), body=mapped(s.body, change))
        if isinstance(s, Repeat)
        else Assign(change(s.target), change(s.value))
        for s in body
    )


@dataclass(eq=False)
class Serial(Compute):
    """Each of `arrays` starts as its element of `starts`, and `body` runs. The result is what the first is left as."""

    arrays: tuple[Variable, ...] = ()
    starts: tuple[Tensor, ...] = ()
    body: tuple[Statement, ...] = ()

    def __post_init__(self) -> None:
        read = (load.args[0] for load in expr.loads(expressions(self.body)))
        self.inputs = tuple(dict.fromkeys((*self.starts, *(x for x in read if not isinstance(x, Variable)))))

    def _parts(self) -> list[Expr | Index]:
        turns = (s.var.extent for s in statements(self.body) if isinstance(s, Repeat))
        sizes = (as_index(size) for array in self.arrays for size in array.shape)
        return [*super()._parts(), *expressions(self.body), *turns, *sizes]

    @property
    def is_foldable(self) -> bool:
        """NumPy takes a call for each step that is in order, so many of those are left to a kernel."""
        return not self.dims and _ordered_steps(self.body) <= _MOST_FOLDED_STEPS

    def reading(self, inputs: Sequence[Tensor]) -> Compute:
        starts = tuple(inputs[self.inputs.index(start)] for start in self.starts)
        change = self._reader(inputs).expr
        return replace(self, values=tuple(map(change, self.values)), starts=starts, body=mapped(self.body, change))


def _ordered_steps(body: Iterable[Statement]) -> float:
    return math.fsum(
        1 if isinstance(s, Assign) else _ordered_steps(s.body) * (1 if s.is_independent else s.var.extent.hi)
        for s in body
    )


@dataclass
class _Scope:
    known: set[object] = field(default_factory=set)
    """The loop's variable, and the variables that are declared directly in it."""
    turns: Size = 1
    facts: Facts = frozenset()
    body: list[Statement] = field(default_factory=list)


class Steps:
    """Writes a serial block. An expression reads the variables as they stand at the store or the test that uses it.

    A read or a store that cannot be proven to stay inside its tensor is checked at run time, unless you vouch for all
    of them with `in_bounds`. An index from data is always checked, and its axis must then not be empty.
    """

    def __init__(self, name: str = "serial", *, in_bounds: bool = False) -> None:
        self._name, self._in_bounds = name, in_bounds
        self._scopes = [_Scope()]
        self._starts: dict[Variable, Tensor] = {}
        self._checks: list[Check] = []

    def array(self, start: Tensor, name: str = "array") -> Variable:
        """A variable that holds a copy of `start` before any step runs."""
        if not isinstance(start, Tensor) or isinstance(start, Variable):
            raise Error(f"steps '{self._name}': an array starts from an input, a constant or a compute, not {start!r}")
        array = Variable(f"{self._name}.{name}", start.shape, start.dtype, self)
        self._starts[array] = start
        self._scopes[0].known.add(array)
        return array

    def filled(self, shape: Iterable[Size], value: Operand, name: str = "array") -> Variable:
        """An array that starts with one value throughout."""
        return self.array(compute(shape, lambda *_: value, name=f"{self._name}.start"), name)

    def scalar(self, value: Operand, name: str = "scalar") -> Variable:
        """A variable that is set here, and lasts for this turn of the loop."""
        scalar = Variable(name, (), as_expr(value).dtype, self)
        self._scopes[-1].known.add(scalar)
        scalar.value = value
        return scalar

    def _store(self, target: Expr, value: Operand) -> None:
        value = as_expr(value, target.dtype)
        if value.dtype is not target.dtype:
            raise Error(f"steps '{self._name}': {target.args[0]} cannot hold {value.dtype}; convert it with .astype")
        self._scopes[-1].body.append(Assign(self._admitted(target), self._admitted(value)))

    @contextlib.contextmanager
    def loop(
        self, extent: Size, name: str = "i", *, until: Expr | Callable[[Index], Expr] | None = None
    ) -> Iterator[Index]:
        """Take `extent` turns; or stop before the first at which `until`, or `until(turn)`, holds."""
        var, outer = Var(name, as_shape([extent], f"loop '{name}'")[0]), self._scopes[-1]
        self._checks += require_sizes([extent], self._name)
        self._scopes.append(scope := _Scope({var}, volume([outer.turns, extent]), outer.facts))
        try:
            stop = until(var.index) if callable(until) else until
            if until is None:
                stop = expr.FALSE
            if not isinstance(stop, Expr) or stop.dtype is not DType.BOOL:
                raise Error(f"steps '{self._name}': a condition must be a boolean expression, got {stop!r}")
            condition = self._admitted(stop.args[0] if stop.op == "not" else ~stop)
            scope.facts |= facts_of(condition)
            yield var.index
        finally:
            self._scopes.pop()
        if scope.body:
            is_independent = condition is expr.TRUE and _keeps_apart(var, scope.body, self._in_sight())
            outer.body.append(Repeat(var, condition, tuple(scope.body), is_independent))

    @contextlib.contextmanager
    def loops(self, extents: Iterable[Size]) -> Iterator[tuple[Index, ...]]:
        """A loop for each extent, outermost first."""
        with contextlib.ExitStack() as stack:
            yield tuple(stack.enter_context(self.loop(extent, f"i{n}")) for n, extent in enumerate(extents))

    def when(self, condition: Expr) -> contextlib.AbstractContextManager[object]:
        """Steps that run only if the condition holds."""
        return self.loop(1, "once", until=~condition if isinstance(condition, Expr) else condition)

    def result(self, array: Variable, *, checks: Iterable[Check] = ()) -> Tensor:
        """What the steps leave in one of the arrays. No more can follow."""
        if array not in self._starts or len(self._scopes) > 1:
            raise Error(f"steps '{self._name}': the result must be one of its arrays, taken outside every loop")
        for variable in (*self._starts, *stored_to(self._scopes[0].body)):
            variable._owner = None  # The graph must not keep these steps, and all that they read, alive.
        arrays = (array, *(other for other in self._starts if other is not array))
        axes = tuple(Var(f"i{n}", size) for n, size in enumerate(array.shape))
        block = Serial(
            axes,
            (expr.load(self._starts[array], [axis.index for axis in axes]),),
            checks=tuple(check for check in (*checks, *self._checks) if check.condition is not expr.TRUE),
            arrays=arrays,
            starts=tuple(self._starts[each] for each in arrays),
            body=tuple(self._scopes[0].body),
        )
        return block.named(self._name)[0]

    def _in_sight(self) -> set[object]:
        return set().union(*(scope.known for scope in self._scopes))

    def _admitted(self, value: Expr) -> Expr:
        for used in value.uses - self._in_sight():
            if isinstance(used, Pending):
                raise Error(f"steps '{self._name}' cannot hold a reduction; use a loop, or a tw.compute of its own")
            if isinstance(used, Var | Variable):
                raise Error(f"steps '{self._name}' use '{used.name}' outside the loop or the steps that it belongs to")
        if value.depth > MAX_DEPTH:
            raise Error(f"steps '{self._name}' nest over {MAX_DEPTH} operations; keep part of the value in a scalar")
        scope = self._scopes[-1]
        if self._in_bounds or scope.turns == 0:
            return value
        guard = ReadGuard(self._name, as_index(scope.turns))
        value = guard.expr(value, scope.facts)
        self._checks += guard.checks
        return value


def _keeps_apart(var: Var, body: Sequence[Statement], lasting: set[object]) -> bool:
    """Whether each turn has a slice of its own of every `lasting` variable that is stored to."""
    stored = [variable for variable in stored_to(body) if variable in lasting]
    loads = expr.loads(expressions(body))
    return all(
        any(all(load.args[1 + axis] is var.index for load in loads if load.args[0] is x) for axis in range(x.ndim))
        for x in stored
    )
