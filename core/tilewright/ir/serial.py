"""The serial block: loops of stores that run in order, for what no pure compute can express, such as a sort.

It means what the same loops would mean in Python. Their indices show which loops may run in parallel.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from tilewright.ir.rewrite import fresh_variables, renaming
from tilewright.ir.tensor import Check, Compute, Tensor, as_shape

_MAX_FOLDED_STORES = 1 << 12


class Variable(Tensor):
    """A tensor that steps may store to."""

    def __init__(self, name: str, shape: Sequence[Size], dtype: DType, owner: Steps | None) -> None:
        super().__init__(name, shape, dtype)
        self._owner = owner

    def __setitem__(self, key: IndexLike | Expr | Sequence[IndexLike | Expr], value: Operand) -> None:
        if self._owner is None:
            raise Error(f"{self} belongs to steps whose result has been taken; store to it before that")
        self._owner._store(self[key], value)

    @property
    def value(self) -> Expr:
        """The value of a scalar variable."""
        return self[()]

    @value.setter
    def value(self, value: Operand) -> None:
        self[()] = value


@dataclass(frozen=True, eq=False)
class Assign:
    """One store to an element of a variable."""

    target: Expr
    """A load of the element to store to."""
    value: Expr


@dataclass(frozen=True, eq=False)
class Repeat:
    """Runs `body` for each value of `var` in order. It ends early if `condition` is false before an iteration."""

    var: Var
    condition: Expr
    body: tuple[SerialStatement, ...]
    is_independent: bool
    """Whether the iterations may run in any order, because none sees what another stores."""


SerialStatement: TypeAlias = Assign | Repeat


def statements(body: Iterable[SerialStatement]) -> Iterator[SerialStatement]:
    """Every statement in `body`, however deeply it is nested."""
    for statement in body:
        yield statement
        if isinstance(statement, Repeat):
            yield from statements(statement.body)


def stored_to(body: Iterable[SerialStatement]) -> list[Variable]:
    """The variables that `body` stores to."""
    return list(dict.fromkeys(s.target.args[0] for s in statements(body) if isinstance(s, Assign)))


def expressions(body: Iterable[SerialStatement]) -> list[Expr]:
    """Every loop condition, store target and stored value in `body`."""
    parts = ((s.condition,) if isinstance(s, Repeat) else (s.target, s.value) for s in statements(body))
    return [part for each in parts for part in each]


def mapped(
    body: Iterable[SerialStatement], change: Callable[[Expr], Expr], variables: Mapping[Var, Var] = {}
) -> tuple[SerialStatement, ...]:
    """A copy of `body` with `change` applied to each of its expressions, and with other `variables` for its loops."""
    return tuple(
        Repeat(variables.get(s.var, s.var), change(s.condition), mapped(s.body, change, variables), s.is_independent)
        if isinstance(s, Repeat)
        else Assign(change(s.target), change(s.value))
        for s in body
    )


@dataclass(eq=False)
class Serial(Compute):
    """A compute whose elements are revised by loops of stores.

    Each of `arrays` starts as a copy of the matching tensor in `starts`, and then `body` runs. The result is the final
    content of the first array.
    """

    arrays: tuple[Variable, ...] = ()
    starts: tuple[Tensor, ...] = ()
    body: tuple[SerialStatement, ...] = ()

    def __post_init__(self) -> None:
        read = (load.args[0] for load in expr.loads(expressions(self.body)))
        self.inputs = tuple(dict.fromkeys((*self.starts, *(x for x in read if not isinstance(x, Variable)))))

    def _parts(self) -> list[Expr | Index]:
        iterations = (s.var.extent for s in statements(self.body) if isinstance(s, Repeat))
        sizes = (as_index(size) for array in self.arrays for size in array.shape)
        return [*super()._parts(), *expressions(self.body), *iterations, *sizes]

    @property
    def is_foldable(self) -> bool:
        """Whether NumPy may evaluate it while compiling.

        Each sequential store costs a NumPy call, so they must be few.
        """
        return not self.dims and _sequential_stores(self.body) <= _MAX_FOLDED_STORES

    @property
    def overwrites(self) -> Tensor | None:
        start = self.starts[0]
        is_read_again = start in self.starts[1:] or any(x.args[0] is start for x in expr.loads(expressions(self.body)))
        return None if is_read_again else start

    def reading(self, inputs: Sequence[Tensor]) -> Compute:
        """The copy has arrays and scalars of its own too."""
        own = {x: Variable(x.name, x.shape, x.dtype, None) for x in (*self.arrays, *stored_to(self.body))}
        tensors: dict[Tensor, Tensor] = dict(zip(self.inputs, inputs, strict=True))
        counters = (statement.var for statement in statements(self.body) if isinstance(statement, Repeat))
        variables = fresh_variables((*self.axes, *counters))
        change = renaming(variables, {**tensors, **own}).expr
        return replace(
            self,
            axes=tuple(variables[axis] for axis in self.axes),
            values=tuple(map(change, self.values)),
            arrays=tuple(own[array] for array in self.arrays),
            starts=tuple(tensors[start] for start in self.starts),
            body=mapped(self.body, change, variables),
        )


def _sequential_stores(body: Iterable[SerialStatement]) -> float:
    """How many stores must run one after another. A loop with independent iterations counts only once."""
    return math.fsum(
        1 if isinstance(s, Assign) else _sequential_stores(s.body) * (1 if s.is_independent else s.var.extent.hi)
        for s in body
    )


@dataclass
class _LoopScope:
    """What `Steps` knows about the body of one loop while that is being written."""

    known: set[object] = field(default_factory=set)
    """The loop's variable, and the variables that are declared directly in it."""
    iterations: Size = 1
    facts: Facts = frozenset()
    body: list[SerialStatement] = field(default_factory=list)


class Steps:
    """Writes a serial block. An expression reads the variables as they stand at the store or the test that uses it.

    A read or a store that cannot be proven to stay inside its tensor is checked at run time, unless you vouch for all
    of them with `in_bounds`. An index from data is always checked, and its axis must then not be empty.
    """

    def __init__(self, name: str = "serial", *, in_bounds: bool = False) -> None:
        self._name = name
        self._in_bounds = in_bounds
        self._scopes = [_LoopScope()]
        self._starts: dict[Variable, Tensor] = {}
        self._checks: list[Check] = []

    def array(self, start: Tensor, name: str = "array") -> Variable:
        """Declare a variable that holds a copy of `start` before any step runs."""
        if not isinstance(start, Tensor) or isinstance(start, Variable):
            raise Error(f"steps '{self._name}': an array starts from an input, a constant or a compute, not {start!r}")
        array = Variable(f"{self._name}.{name}", start.shape, start.dtype, self)
        self._starts[array] = start
        self._scopes[0].known.add(array)
        return array

    def filled(self, shape: Iterable[Size], value: Operand, name: str = "array") -> Variable:
        """Declare an array that starts with one value throughout."""
        return self.array(compute(shape, lambda *_: value, name=f"{self._name}.start"), name)

    def scalar(self, value: Operand, name: str = "scalar") -> Variable:
        """Declare a variable that is set here, and that lasts for this iteration of the loop."""
        scalar = Variable(name, (), as_expr(value).dtype, self)
        self._scopes[-1].known.add(scalar)
        scalar.value = value
        return scalar

    def _store(self, target: Expr, value: Operand) -> None:
        value = as_expr(value, target.dtype)
        if value.dtype is not target.dtype:
            raise Error(f"steps '{self._name}': {target.args[0]} cannot hold {value.dtype}; convert it with .astype")
        self._scopes[-1].body.append(Assign(self._validated(target), self._validated(value)))

    @contextlib.contextmanager
    def loop(
        self, extent: Size, name: str = "i", *, until: Expr | Callable[[Index], Expr] | None = None
    ) -> Iterator[Index]:
        """Repeat `extent` times, or stop before the first iteration at which `until`, or `until(i)`, holds."""
        var = Var(name, as_shape([extent], f"loop '{name}'")[0])
        outer = self._scopes[-1]
        self._checks += require_sizes([extent], self._name)
        self._scopes.append(scope := _LoopScope({var}, volume([outer.iterations, extent]), outer.facts))
        try:
            stop = until(var.index) if callable(until) else until
            if until is None:
                stop = expr.FALSE
            if not isinstance(stop, Expr) or stop.dtype is not DType.BOOL:
                raise Error(f"steps '{self._name}': a condition must be a boolean expression, got {stop!r}")
            condition = self._validated(stop.args[0] if stop.op == "not" else ~stop)
            scope.facts |= facts_of(condition)
            yield var.index
        finally:
            self._scopes.pop()
        if scope.body:
            is_independent = condition is expr.TRUE and _iterations_are_disjoint(var, scope.body, self._visible())
            outer.body.append(Repeat(var, condition, tuple(scope.body), is_independent))

    @contextlib.contextmanager
    def loops(self, extents: Iterable[Size]) -> Iterator[tuple[Index, ...]]:
        """Open a loop for each extent, outermost first."""
        with contextlib.ExitStack() as stack:
            yield tuple(stack.enter_context(self.loop(extent, f"i{n}")) for n, extent in enumerate(extents))

    def when(self, condition: Expr) -> contextlib.AbstractContextManager[object]:
        """Run the steps inside only if the condition holds."""
        return self.loop(1, "once", until=~condition if isinstance(condition, Expr) else condition)

    def result(self, array: Variable, *, checks: Iterable[Check] = ()) -> Tensor:
        """Finish the block, and return the final content of one of its arrays as a tensor. No step can follow."""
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

    def _visible(self) -> set[object]:
        """The loop variables and the declared variables that an expression may use at this point."""
        return set().union(*(scope.known for scope in self._scopes))

    def _validated(self, value: Expr) -> Expr:
        """Refuse an expression that a serial block cannot hold, and add range checks to its reads."""
        for used in value.uses - self._visible():
            if isinstance(used, Pending):
                raise Error(f"steps '{self._name}' cannot hold a reduction; use a loop, or a tw.compute of its own")
            if isinstance(used, Var | Variable):
                raise Error(f"steps '{self._name}' use '{used.name}' outside the loop or the steps that it belongs to")
        if value.depth > MAX_DEPTH:
            raise Error(f"steps '{self._name}' nest over {MAX_DEPTH} operations; keep part of the value in a scalar")
        scope = self._scopes[-1]
        if self._in_bounds or scope.iterations == 0:
            return value
        guard = ReadGuard(self._name, as_index(scope.iterations))
        value = guard.expr(value, scope.facts)
        self._checks += guard.checks
        return value


def _iterations_are_disjoint(var: Var, body: Sequence[SerialStatement], outer_variables: set[object]) -> bool:
    """Whether each iteration touches only its own slice of every outer variable that the loop stores to."""
    stored = [variable for variable in stored_to(body) if variable in outer_variables]
    loads = expr.loads(expressions(body))
    return all(
        any(all(load.args[1 + axis] is var.index for load in loads if load.args[0] is x) for axis in range(x.ndim))
        for x in stored
    )
