"""The memory that a model keeps between runs, and when it gives that back.

A run takes the last used block that it fills at least half of, or else the smallest that is large enough. If all are
too small, a new one replaces the largest. A block is freed when `MOST_RUNS` runs have passed and none has needed half
of it. While a model holds `TIMED_BYTES` or more, a thread counts each second as `RUNS_PER_SECOND` runs, so that an idle
model gives its memory back too. `backends/cpu/llvm/library/arenas.py` does the same for an export.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from typing import Any

MOST_RUNS = 32
RUNS_PER_SECOND = 8
TIMED_BYTES = 16 << 20
MOST_HEADROOM = 256 << 20


def room_to_grow(size: int) -> int:
    """Return how much to allocate for a buffer that has outgrown its memory in the middle of a run, as in a loop."""
    return size + min(size // 2, MOST_HEADROOM)


class Reusable:
    """A block of `size` bytes that one run uses at a time. Its memory is freed with this object."""

    def __init__(self) -> None:
        self.size = 0
        self.needed_at = 0


class Spares:
    """The blocks of one model. It has no lock for a fork to find held: the operations on lists are atomic."""

    def __init__(self) -> None:
        self._idle: list[Any] = []
        self._blocks: set[weakref.ref[Reusable]] = set()
        """Idle or in use."""
        self._runs = 0
        self._review_at = MOST_RUNS
        self._timers: dict[int, threading.Thread] = {}
        """By process, since a forked child has none of its parent's threads."""
        self._dropped = threading.Lock()
        self._dropped.acquire()
        weakref.finalize(self, self._dropped.release).atexit = False

    def take(self, size: int) -> Any:
        """An idle block of at least this size, or None if the caller must make one."""
        idle = self._idle
        while True:
            try:
                block = idle.pop()
            except IndexError:
                return None
            if size <= block.size <= 2 * size or (size <= block.size and not idle):
                return block
            idle.append(block)
            with contextlib.suppress(ValueError):  # Another thread was quicker.
                block = min(idle[::-1], key=lambda block: _misfit(block.size, size))
                idle.remove(block)
                return block if size <= block.size else None

    def note(self, block: Reusable) -> None:
        """Count a block that is new or has grown."""
        block.needed_at = self._runs
        self._blocks.add(weakref.ref(block, self._blocks.discard))
        self._start_timer()

    def give(self, block: Reusable, used: int) -> None:
        """End a run, and put back its block, of which it needed `used` bytes."""
        self._runs += 1
        if 2 * used >= block.size:
            block.needed_at = self._runs
        if self._runs - block.needed_at < MOST_RUNS:
            self._idle.append(block)
        if self._runs >= self._review_at:
            self._review()

    def count(self, runs: int) -> None:
        """Let this many runs pass."""
        self._runs += runs
        if self._runs >= self._review_at:
            self._review()

    def _review(self) -> None:
        """Free the idle blocks that are overdue, and work out when the next may be."""
        now = oldest = self._runs
        for block in self._all():
            if now - block.needed_at < MOST_RUNS:
                oldest = min(oldest, block.needed_at)
            else:
                with contextlib.suppress(ValueError):  # It is in use, and `give` will decide.
                    self._idle.remove(block)
        self._review_at = oldest + MOST_RUNS
        self._start_timer()

    def _all(self) -> list[Reusable]:
        return [block for reference in self._blocks.copy() if (block := reference()) is not None]

    def _holds_much(self) -> bool:
        return sum(block.size for block in self._all()) >= TIMED_BYTES

    def _start_timer(self) -> None:
        if not self._holds_much() or (process := os.getpid()) in self._timers:
            return
        arguments = weakref.ref(self), self._dropped
        timer = threading.Thread(target=Spares._time, args=arguments, name="tilewright memory", daemon=True)
        if self._timers.setdefault(process, timer) is timer:
            try:
                timer.start()
            except RuntimeError:  # The system has no thread to spare. The next review tries again.
                del self._timers[process]

    @staticmethod
    def _time(reference: weakref.ref[Spares], dropped: threading.Lock) -> None:
        """The timer's thread. It ends when the model holds little, or is dropped."""
        while not dropped.acquire(timeout=1) and (spares := reference()) is not None:
            spares.count(RUNS_PER_SECOND)
            if not spares._holds_much():
                del spares._timers[os.getpid()]
                spares._start_timer()  # A run may have allocated just now, and found this timer still there.
                return
            del spares


def _misfit(size: int, needed: int) -> tuple[bool, int]:
    """Orders the sizes of blocks from the best for a run to the worst."""
    return size < needed, 0 if needed <= size <= 2 * needed else abs(size - needed)
