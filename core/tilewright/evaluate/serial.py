"""Evaluates a serial block. Independent loops become the axes of arrays, and the others run one iteration at a time."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tilewright.evaluate.grid import GridEvaluator, TakenBranches
from tilewright.ir import expr
from tilewright.ir.expr import Expr
from tilewright.ir.index import Atom, Index, Var
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.serial import Assign, Repeat, Serial, SerialStatement, mapped
from tilewright.ir.tensor import Array, Tensor


def evaluate_serial(block: Serial, arrays: Mapping[Tensor, Array], sizes: Rewriter) -> Array:
    """The result of a serial block, given the arrays of its inputs and the values of the symbolic sizes."""
    copies = {array: np.array(arrays[start]) for array, start in zip(block.arrays, block.starts, strict=True)}
    runner = _Runner(dict([*arrays.items(), *copies.items()]), sizes)
    runner.run(mapped(block.body, sizes.expr), {}, np.array(True))
    return runner.arrays[block.arrays[0]]


class _Runner:
    """Runs the statements of a serial block on `arrays`, which hold its inputs and its variables.

    Each independent loop adds a leading axis, so a scalar has an element for each iteration of such loops around it.
    """

    def __init__(self, arrays: dict[Tensor, Array], sizes: Rewriter) -> None:
        self.arrays = arrays
        self.sizes = sizes

    def run(self, body: Iterable[SerialStatement], positions: Mapping[Atom, Array], live: Array) -> None:
        """Run `body` with the loop variables at `positions`. The mask `live` says where no enclosing loop has ended."""
        for statement in body:
            if isinstance(statement, Assign):
                self._assign(statement, _StatementEvaluator(self.arrays, positions, live))
            else:
                self._repeat(statement, positions, live)

    def _repeat(self, loop: Repeat, positions: Mapping[Atom, Array], live: Array) -> None:
        iterations = self.sizes.index(loop.var.extent).const
        if loop.is_independent and iterations > 0:
            axis = np.arange(iterations).reshape(-1, *[1] * live.ndim)
            self.run(loop.body, {**positions, loop.var: axis}, np.broadcast_to(live, (iterations, *live.shape)))
            return
        for iteration in range(iterations):
            inner = {**positions, loop.var: np.array(iteration)}
            if loop.condition is not expr.TRUE:
                live = np.asarray(live & _StatementEvaluator(self.arrays, inner, live).value(loop.condition))
                if not live.any():
                    break
            self.run(loop.body, inner, live)

    def _assign(self, assign: Assign, step: "_StatementEvaluator") -> None:
        (variable, *indices) = assign.target.args
        value = step.value(assign.value)
        live = step.live
        if not indices:
            self.arrays[variable] = np.where(live, value, self.arrays.get(variable, value))
        elif live.all():
            self.arrays[variable][step.places(variable, indices, ())] = value
        else:
            places = tuple(np.broadcast_to(at, live.shape)[live] for at in step.places(variable, indices, ()))
            self.arrays[variable][places] = np.broadcast_to(value, live.shape)[live]


class _StatementEvaluator(GridEvaluator):
    """Evaluates the expressions of one statement, with the loop variables at given positions."""

    def __init__(self, arrays: Mapping[Tensor, Array], positions: Mapping[Atom, Array], live: Array) -> None:
        super().__init__([], arrays)
        self.positions = positions
        self.live = live

    def _index(self, index: Index, path: TakenBranches) -> Array:
        return super()._index(index, path) if index.atom is None else self._atom(index.atom, path)

    def _atom(self, atom: Atom, path: TakenBranches) -> Any:
        return self.positions[atom] if isinstance(atom, Var) else super()._atom(atom, path)

    def _load(self, load: Expr, path: TakenBranches) -> Array:
        tensor, *indices = load.args
        return self._gather(tensor, indices, path) if indices else self.arrays[tensor]
