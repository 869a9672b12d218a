"""Lays intermediate buffers out in one arena, reusing memory whose last reader has run."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from tilewright.ir.index import ZERO, Index, abbreviated, as_index, maximum
from tilewright.ir.rewrite import typical


@dataclass(frozen=True)
class Lifetime:
    bytes: Index
    first: int
    last: int
    """The steps that write the buffer and that last read it."""
    phase: int
    kind: Hashable = None
    """Only buffers of one kind can take each other's place. An image's is its size and format."""


@dataclass(eq=False)
class _Slot:
    bytes: Index
    busy_until: int
    phase: int
    typical_bytes: int = 1
    held: set[Index] = field(default_factory=set)
    """The sizes that `bytes` covers. Taking a symbolic one in again would only make the expression longer."""


def plan_arena(lifetimes: Sequence[Lifetime], phases: int) -> tuple[list[Index], list[Index]]:
    """Each buffer's offset, and the arena's size in each phase. `lifetimes` are in order of `first`."""
    slots: list[_Slot] = []
    alike: dict[tuple[int, Hashable], list[_Slot]] = {}
    chosen = []
    for life in lifetimes:
        # A slot of an earlier phase has been laid out already, and cannot grow.
        candidates = alike.setdefault((life.phase, life.kind), [])
        free = [slot for slot in candidates if slot.busy_until < life.first]
        # Of the slots that are large enough, the one last used is likeliest to be in cache. Otherwise grow the largest.
        wanted = typical(life.bytes)
        slot = max(free, key=lambda slot: (min(slot.typical_bytes, wanted), slot.busy_until), default=None)
        if slot is None:
            slots.append(slot := _Slot(ZERO, 0, life.phase))
            candidates.append(slot)
        if life.bytes not in slot.held:
            slot.bytes = maximum(slot.bytes, life.bytes)
            slot.typical_bytes = typical(slot.bytes)
            slot.held.add(life.bytes)
        slot.busy_until = life.last
        chosen.append(slot)
    offsets = {}
    totals = [ZERO] * phases
    for slot in slots:
        offsets[slot] = totals[-1]
        totals[slot.phase :] = [as_index(abbreviated(totals[-1] + slot.bytes))] * (phases - slot.phase)
    return [offsets[slot] for slot in chosen], totals
