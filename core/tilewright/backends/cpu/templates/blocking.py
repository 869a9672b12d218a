"""The default blocking of a matrix product: how it is cut so that each operand stays in a cache while it is reused.

It counts only bytes, steps and tiles, so every number format is blocked by the same rules.
"""

import math
from dataclasses import dataclass

from tilewright.backends.cpu.templates.tiles import TASKS_PER_THREAD, balanced_tile, rounds
from tilewright.backends.sizes import even_tile
from tilewright.target import Target

_SHORTEST_SLICED_RUN = 32
_MOST_ROW_TILES = 36
_ALL_ROW_TILES = 128
_MOST_PACKED_TILES = 16
_PANELS_TO_PACK_FOR = 16
"""Packing a tile's rows takes about as long as multiplying them by one panel, so it should serve this many."""
FETCH_OVERHEAD = 0.25
"""Each task fetches its weights anew. Prefetching hides all of that but about so much of one row tile's time."""


@dataclass(frozen=True, kw_only=True)
class Blocking:
    """A product whose register tile is chosen, with a guess for each open size. Its methods give the other defaults."""

    target: Target
    groups: int
    tiles: int
    """How many register tiles cover the rows."""
    panels: int
    """How many cover the columns."""
    steps: int
    """The micro-kernel's steps along the whole depth."""
    run_steps: int
    """The micro-kernel's steps along the depth's innermost axis."""
    weight_bytes: int
    """What one step of a tile reads of the packed weights."""
    data_bytes: int
    """What it reads of the data."""
    sum_bytes: int
    """The size of a tile's sums."""
    result_bytes: int
    is_fixed: bool
    """Whether these are the sizes of every run, and not guesses."""
    packs_panels: bool
    """Whether each task packs its own panel of weights."""
    packs_rows: bool
    """Whether each task packs its own rows of data."""

    @property
    def _panel_bytes(self) -> int:
        return self.steps * self.weight_bytes

    @property
    def _wanted_tasks(self) -> int:
        return TASKS_PER_THREAD * self.target.threads

    @property
    def _can_slice(self) -> bool:
        return self.run_steps >= _SHORTEST_SLICED_RUN and self.tiles > 1

    @property
    def _weights_fit_l2(self) -> bool:
        """Whether all the weights can stay in the L2 cache, with enough rows to share among the threads."""
        l1, l2 = self.target.cache_bytes
        if self._can_slice and self._panel_bytes > 1.5 * l1:
            return False
        return self.panels * self._panel_bytes <= l2 // 4 and self.tiles * self.groups >= self._wanted_tasks

    def is_resident(self) -> bool:
        """Whether each row tile crosses all the panels, so that the data and the results pass by only once."""
        return self._weights_fit_l2 and not self.packs_panels

    def slice_steps(self) -> int:
        """The length of a slice of the depth whose weights stay in the L1 cache; 0 if a panel needs no slices."""
        l1 = self.target.cache_bytes[0]
        if not self._can_slice or self._weights_fit_l2 or self._panel_bytes <= l1:
            return 0
        return even_tile(self.run_steps, max(l1 * 2 // 3 // self.weight_bytes, 1))

    def task_panels(self) -> int:
        """How many panels a task has. One that packs its rows takes all it can, since each task packs them anew."""
        if self.is_resident():
            return self.panels
        if self.packs_rows:
            row_blocks = math.ceil(self.tiles / self.task_tiles()) * self.groups
            return math.ceil(self.panels / math.ceil(self._wanted_tasks / row_blocks))
        return 1

    def task_tiles(self) -> int:
        """How many row tiles a task has."""
        has_tasks_enough = self.groups * self.panels >= self._wanted_tasks
        if self.packs_panels and has_tasks_enough and not self.slice_steps():
            return _ALL_ROW_TILES  # The more rows a task has, the less often a panel is packed.
        if self.packs_rows:
            return even_tile(self.tiles, max(self._most_tiles_to_pack(), 1))
        if not self._weights_fit_l2:
            return self._balanced(max(self._most_tiles_for_one_panel(), 1))
        if self._panels_take_turns_in_l1():  # Each then serves a few tiles before the next replaces it.
            return self._balanced(min(self.tiles * self.groups // self._wanted_tasks, 4))
        return 1

    def busiest_tiles(self) -> float:
        """The time that the busiest thread takes, in register tiles."""
        tiles = min(self.task_tiles(), self.tiles)
        panels = self.task_panels()
        tasks = self.groups * math.ceil(self.tiles / tiles) * math.ceil(self.panels / panels)
        return rounds(tasks, self.target) * panels * (tiles + FETCH_OVERHEAD)

    def _balanced(self, most_tiles: int) -> int:
        if not self.is_fixed:
            return even_tile(self.tiles, most_tiles)
        copies = self.groups if self.is_resident() else self.groups * self.panels
        return balanced_tile(self.tiles, most_tiles, self.target, copies=copies, overhead=FETCH_OVERHEAD)

    def _panels_take_turns_in_l1(self) -> bool:
        return self.panels > 1 and self.panels * self._panel_bytes > self.target.cache_bytes[0]

    def _most_tiles_for_one_panel(self) -> int:
        """A task's data must stay in the L2 cache from panel to panel, and a sliced task's sums in the L1 cache."""
        l1, l2 = self.target.cache_bytes
        for_data = max(l2 // 2 // (self.run_steps * self.data_bytes), 8)
        for_sums = l1 // 2 // self.sum_bytes if self.slice_steps() else _MOST_ROW_TILES
        most = min(for_data, for_sums)
        # Rows are cut for the sake of more tasks, unless whole panels go round evenly: each is then fetched only once.
        if self.panels * self.groups % self.target.threads or self.tiles > most:
            return min(most, self.tiles * self.panels * self.groups // self._wanted_tasks)
        return most

    def _most_tiles_to_pack(self) -> int:
        """Packed rows must stay in the L2 cache, and there must be tasks enough.

        Cutting the columns repeats the packing. Cutting the rows fetches large weights again, which costs more unless
        few panels would be left to a task.
        """
        for_data = self.target.cache_bytes[1] // 4 // (self.steps * self.data_bytes)
        column_blocks = 1 if self._weights_fit_l2 else max(self.panels // _PANELS_TO_PACK_FOR, 1)
        return min(for_data, self.tiles * self.groups * column_blocks // self._wanted_tasks, _MOST_PACKED_TILES)

    def widening(self, *, is_cheap: bool) -> str:
        """Where narrow weights are widened: at each "load", or into a copy of a task's "panel" or of the "whole".

        A copy pays once it serves enough row tiles, which takes more of them if widening is only one instruction.
        """
        enough = 8 if is_cheap else 2
        if self.is_resident():
            return "whole" if self.tiles >= enough else "load"
        return "panel" if self.task_tiles() >= enough else "load"

    def prefetch(self) -> str:
        """What is fetched ahead: the next weights, the next task's result, or nothing.

        Weights that one tile reads once are left to the hardware, as several "streams". So are those of a task
        that packs its rows: it reads many panels in the order of memory, and its inner loop has no slot to spare.
        """
        if self.packs_panels or self.packs_rows:
            return "none"
        if not self.is_resident():
            return "weights" if self.tiles > 1 else "streams"
        if self.groups == 1 and self.result_bytes > self.target.threads * self.target.cache_bytes[1] // 2:
            return "result"
        return "weights" if self._panels_take_turns_in_l1() else "none"
