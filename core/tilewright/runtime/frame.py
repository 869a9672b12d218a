"""The Python side of a compiled Plan's run: it answers the machine code's requests, and raises its failures."""

from __future__ import annotations

import abc
from typing import Any

from tilewright.ir.index import as_index, given_dims
from tilewright.ir.tensor import Array
from tilewright.runtime.abi import BufferRecord, Context, FrameLayout, RunOutcome
from tilewright.runtime.failures import Failures
from tilewright.runtime.model import Outputs
from tilewright.runtime.plan import Plan
from tilewright.runtime.sizes import Sizes


class RunFrame(abc.ABC):
    """A frame for `tw_run`, wherever it lies. A subclass fills it for a run, and then calls `advance` and `finish`."""

    def __init__(self, plan: Plan, layout: FrameLayout, slots: Any) -> None:
        self.plan = plan
        self.layout = layout
        self.slots = slots
        """The frame's `layout.length` integers."""

    @abc.abstractmethod
    def advance(self) -> int:
        """Call `tw_run`, and return its result."""

    @abc.abstractmethod
    def reallocate(self, old: int, size: int, kept: int) -> int:
        """Return the address of `size` bytes that start with the `kept` bytes at `old`, which may be null."""

    @abc.abstractmethod
    def place_output(self, array: Array) -> int:
        """Return the address to which the code is to write one of the caller's outputs."""

    def finish(self, outcome: int, sizes: Sizes, outputs: Outputs) -> None:
        """Take a run to its end, given what its first call returned. `sizes` are those of the inputs."""
        slots = self.slots
        while outcome != RunOutcome.DONE:
            if outcome > 0:
                found = {dim: int(slots[slot]) for dim, slot in self.layout.dims.items()}
                raise Failures(self.plan).error(outcome, sizes.updated(found))
            if outcome == RunOutcome.NEEDS_MEMORY:
                record = int(slots[Context.WANTED_RECORD])
                position = (record - self.layout.first_output) // len(BufferRecord)
                if position < len(self.plan.signature.outputs):
                    sizes = self._with_sizes_of_output(sizes, position)
                    slots[record + BufferRecord.DATA] = self.place_output(outputs(sizes)[position])
                else:
                    self._grow(record, int(slots[Context.WANTED_BYTES]), int(slots[Context.KEPT_BYTES]))
            outcome = self.advance()

    def reserve_first_arena(self, sizes: Sizes) -> None:
        """Give a new frame the arena that the run would ask for first, which saves a call."""
        size = first_arena_bytes(self.plan, sizes, int(self.slots[Context.THREADS]))
        self._grow(self.layout.arena, max(size, 0), 0)

    def _with_sizes_of_output(self, sizes: Sizes, position: int) -> Sizes:
        shape = self.plan.signature.outputs[position].shape
        dims = given_dims(used for size in shape for used in as_index(size).uses)
        return sizes.with_output(position, {dim: int(self.slots[self.layout.dims[dim]]) for dim in dims})

    def _grow(self, record: int, size: int, kept: int) -> None:
        slots = self.slots
        old = int(slots[record + BufferRecord.DATA])
        slots[record + BufferRecord.DATA] = 0  # The old memory is gone even if the new cannot be had.
        slots[record + BufferRecord.DATA] = self.reallocate(old, size, kept)
        slots[record + BufferRecord.CAPACITY] = size


def first_arena_bytes(plan: Plan, sizes: Sizes, threads: int) -> int:
    """Return the size of the arena with which a run starts, as far as the inputs' sizes tell."""
    phase = plan.first_phase
    return 0 if phase is None else sizes[phase.arena_bytes] + threads * sizes[phase.worker_bytes]
