"""Lays intermediate buffers out in one arena, reusing memory whose last reader has run."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir.index import ZERO, Index, as_index, maximum
from tilewright.ir.rewrite import Rewriter

_TYPICAL_SIZE = 64
"""Stands in for symbolic sizes when buffers are compared. The layout is right for any sizes."""


@dataclass(frozen=True)
class Lifetime:
    bytes: Index
    first: int
    last: int
    """The steps that write the buffer and that last read it."""


@dataclass(eq=False)
class _Slot:
    bytes: Index
    typical: int
    busy_until: int


def plan_arena(lifetimes: Sequence[Lifetime]) -> tuple[list[Index], Index]:
    """Each buffer's offset, and the arena's size. `lifetimes` are in order of `first`."""
    slots: list[_Slot] = []
    chosen = []
    for life in lifetimes:
        typical = Rewriter(dict.fromkeys(life.bytes.uses, as_index(_TYPICAL_SIZE))).index(life.bytes).const
        free = [slot for slot in slots if slot.busy_until < life.first]
        # Of the slots that are large enough, the one last used is likeliest to be in cache. Otherwise grow the largest.
        slot = max(free, key=lambda slot: (min(slot.typical, typical), slot.busy_until), default=None)
        if slot is None:
            slots.append(slot := _Slot(ZERO, 0, 0))
        slot.bytes, slot.typical = maximum(slot.bytes, life.bytes), max(slot.typical, typical)
        slot.busy_until = life.last
        chosen.append(slot)
    offsets, total = {}, ZERO
    for slot in slots:
        offsets[slot], total = total, total + slot.bytes
    return [offsets[slot] for slot in chosen], total
