"""What the rules for scans share, on CPUs and GPUs alike."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir import expr
from tilewright.ir.tree import Block, Loop, TreeNode, blocks_in, loops_around
from tilewright.schedule import Schedule, ScheduleError
from tilewright.schedule.tiling import shared_axis

_MOST_CASES = 16


class ScanGroup(NamedTuple):
    """A scan, and the nests after it that can run on the same tiles."""

    blocks: list[Block]
    axes: list[int]
    """The axes of the first block on which they are all independent. Axes of one element are left out."""

    def sizes(self, last_size: int) -> list[int | None]:
        """The argument of `tile_nests` for tiles that have this size on the last of the axes, and 1 on the others."""
        sizes = dict.fromkeys(self.axes, 1) | {self.axes[-1]: last_size}
        return [*map(sizes.get, range(len(self.blocks[0].axes)))]


def scan_group(s: Schedule, first: Block, *, keep_whole: bool = False) -> ScanGroup:
    """Find the group of the scan that starts with this block. It grows for as long as it loses no independent axis."""
    nests = s.tree.plain_scan_from(first)
    axes = _independent_axes(s, nests, first, keep_whole)
    for following in s.tree.body[s.tree.position(first) + len(nests) :]:
        if following in nests:
            continue
        more = s.tree.plain_scan_from(blocks_in([following])[0]) or [following]
        if not axes or not _can_join(s, more) or _independent_axes(s, [*nests, *more], first, keep_whole) != axes:
            break
        nests += more
    return ScanGroup(blocks_in(nests), axes)


def _can_join(s: Schedule, nests: Sequence[TreeNode]) -> bool:
    """A reduction after a scan is left to the rules for reductions, which know how to add up a long one."""
    blocks = blocks_in(nests)
    is_elementwise = len(blocks) == 1 and blocks[0].reducer is None and not s.tree.is_revised(blocks[0].tensors[0])
    return len(nests) > 1 or (is_elementwise and blocks[0].is_plain)


def _independent_axes(s: Schedule, nests: Sequence[TreeNode], first: Block, keep_whole: bool) -> list[int]:
    found = []
    for number, axis in enumerate(first.axes):
        with contextlib.suppress(ScheduleError):
            shared_axis(s.tree, nests, first, number, keep_whole=keep_whole)
            found += [number] if axis.extent.hi > 1 else []
    return found


def own_loops(block: Block) -> list[Loop]:
    """The loops around a block of a scan, but for those over the steps and over the tiles."""
    loops = loops_around(block)
    shared = max((depth + 1 for depth, loop in enumerate(loops) if loop.holds_nests), default=0)
    return loops[shared:]


def chooses_cases(block: Block, loop: Loop) -> bool:
    """Whether a loop is short and decides the block's conditions, which then vanish if it is unrolled."""
    tests = (node for node in expr.walk(map(block.bind_expr, block.values)) if node.op == "below_zero")
    is_short = isinstance(loop.extent, int) and loop.extent <= _MOST_CASES
    return is_short and any(test.uses == {loop.var} for test in tests)
