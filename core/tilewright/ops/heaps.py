"""A binary heap of positions inside a serial block, and the order that sorting puts values in."""

from collections.abc import Callable

import numpy as np

from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, Operand
from tilewright.ir.index import Index, Size, as_index
from tilewright.ir.serial import Steps, Variable

Order = Callable[[Expr, Expr], Expr]
"""A function that says whether one position goes before another. It may write steps to find out."""


def sort_key(value: Expr) -> Expr:
    """An integer that sorts as the value does. The two zeros are equal, and all NaNs are equal and the largest."""
    if not value.dtype.is_float:
        return value.astype(DType.UINT8) if value.dtype is DType.BOOL else value
    wide = value.astype(value.dtype.widened)
    bits = expr.make("bitcast", DType.INT64 if wide.dtype is DType.FLOAT64 else DType.INT32, wide)
    magnitude = bits & bits.dtype.highest
    infinity = int(np.array(np.inf, wide.dtype.numpy).view(bits.dtype.numpy))
    return expr.where(magnitude > infinity, infinity + 1, expr.where(bits < 0, -magnitude, magnitude))


def by_key(key: Callable[[Expr], Expr], descending: bool = False) -> Order:
    """The order of positions by their keys. Of two with the same key, the lower position goes first."""

    def precedes(a: Expr, b: Expr) -> Expr:
        left, right = (key(b), key(a)) if descending else (key(a), key(b))
        return (left < right) | (expr.equal(left, right) & (a < b))

    return precedes


class Heap:
    """A heap that lies along one axis of `slots`.

    `row` has an index for each other axis. The root precedes the rest.
    """

    def __init__(self, s: Steps, slots: Variable, row: tuple[Index, ...], axis: int, precedes: Order) -> None:
        self._s = s
        self._slots = slots
        self._row = row
        self._axis = axis
        self._precedes = precedes
        self._room: Size = slots.shape[axis]

    def __getitem__(self, slot: Index | Expr | int) -> Expr:
        return self._slots[*self._row[: self._axis], slot, *self._row[self._axis :]]

    def __setitem__(self, slot: Index | Expr | int, position: Operand) -> None:
        self._slots[*self._row[: self._axis], slot, *self._row[self._axis :]] = position

    def build(self, count: Operand) -> None:
        """Put the first `count` slots in the order of a heap."""
        parent = self._s.scalar(expr.as_expr(count) / 2, "parent")
        with self._s.loop(self._room // 2, until=parent.value < 1):
            parent.value -= 1
            self.sink(self[parent.value], count, parent.value)

    def sink(self, position: Operand, count: Operand, slot: Operand = 0) -> None:
        """Put a position in a slot of a heap that has `count` slots, and sift it down until the order is restored."""
        s = self._s
        last = expr.as_expr(count) - 1
        held = s.scalar(position, "held")
        at = s.scalar(slot, "at")
        left = at.value * 2 + 1
        right = expr.extreme("min", left + 1, last)
        is_placed = s.scalar(False, "is_placed")
        levels = int(min(as_index(self._room).hi, 2**62)).bit_length()
        with s.loop(levels, "level", until=is_placed.value | (left > last)):
            a, b = s.scalar(self[left], "left"), s.scalar(self[right], "right")
            is_right = s.scalar(self._precedes(b.value, a.value), "is_right")
            a.value = expr.where(is_right.value, b.value, a.value)
            is_placed.value = self._precedes(held.value, a.value)
            with s.when(~is_placed.value):
                self[at.value] = a.value
                at.value = left + is_right.value.astype(DType.INT64)
        self[at.value] = held.value
