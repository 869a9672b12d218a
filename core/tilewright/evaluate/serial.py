"""Evaluates a serial block: independent loops as the axes of arrays, and the others a turn at a time."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.evaluate.grid import Grid, Path
from tilewright.ir import expr
from tilewright.ir.index import Atom, Index, Var
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.serial import Assign, Repeat, Serial, Statement, mapped
from tilewright.ir.tensor import Array, Tensor


def evaluate_serial(block: Serial, arrays: Mapping[Tensor, Array], sizes: Rewriter) -> Array:
    copies = {array: np.array(arrays[start]) for array, start in zip(block.arrays, block.starts, strict=True)}
    runner = _Runner(dict([*arrays.items(), *copies.items()]), sizes)
    runner.run(mapped(block.body, sizes.expr), {}, np.array(True))
    return runner.arrays[block.arrays[0]]


class _Runner:
    """Each independent loop adds a leading axis. A scalar has an element for each point of those around it."""

    def __init__(self, arrays: dict[Tensor, Array], sizes: Rewriter) -> None:
        self.arrays, self.sizes = arrays, sizes

    def run(self, body: Iterable[Statement], positions: Mapping[Atom, Array], live: Array) -> None:
        """`live` has every axis, and says where the loops around have not ended."""
        for statement in body:
            if isinstance(statement, Assign):
                self._assign(statement, _Step(self.arrays, positions, live))
            else:
                self._repeat(statement, positions, live)

    def _repeat(self, loop: Repeat, positions: Mapping[Atom, Array], live: Array) -> None:
        turns = self.sizes.index(loop.var.extent).const
        if loop.is_independent and turns > 0:
            axis = np.arange(turns).reshape(-1, *[1] * live.ndim)
            self.run(loop.body, {**positions, loop.var: axis}, np.broadcast_to(live, (turns, *live.shape)))
            return
        for turn in range(turns):
            inner = {**positions, loop.var: np.array(turn)}
            if loop.condition is not expr.TRUE:
                live = np.asarray(live & _Step(self.arrays, inner, live).value(loop.condition))
                if not live.any():
                    break
            self.run(loop.body, inner, live)

    def _assign(self, assign: Assign, step: "_Step") -> None:
        (variable, *indices), value, live = assign.target.args, step.value(assign.value), step.live
        if not indices:
            self.arrays[variable] = np.where(live, value, self.arrays.get(variable, value))
        elif live.all():
            self.arrays[variable][step.places(variable, indices, ())] = value
        else:
            places = tuple(np.broadcast_to(at, live.shape)[live] for at in step.places(variable, indices, ()))
            self.arrays[variable][places] = np.broadcast_to(value, live.shape)[live]


class _Step(Grid):
    def __init__(self, arrays: Mapping[Tensor, Array], positions: Mapping[Atom, Array], live: Array) -> None:
        super().__init__([], arrays)
        self.positions, self.live = positions, live

    def _index(self, index: Index, path: Path) -> Array:
        return super()._index(index, path) if index.atom is None else self._atom(index.atom, path)

    def _atom(self, atom: Atom, path: Path) -> Any:
        return self.positions[atom] if isinstance(atom, Var) else super()._atom(atom, path)

    def _load(self, tensor: Tensor, indices: Sequence[Index], path: Path) -> Array:
        return self._gather(tensor, indices, path) if indices else self.arrays[tensor]
