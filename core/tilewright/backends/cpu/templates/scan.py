"""The rule for a scan."""

from tilewright.backends.cpu.templates.tiles import parallel_knob
from tilewright.backends.scans import chooses_cases, own_loops, scan_group
from tilewright.backends.sizes import fitted
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Rule
from tilewright.ir.tree import Block, loops_around
from tilewright.schedule import Schedule
from tilewright.target import Target


class ScanRule(Rule, target="cpu", name="scan"):
    """Each thread carries a tile through all the steps, with vectors along the last axis of each block.

    A tile is one point of the independent axes, or one vector of them if the last axis is independent too. If there is
    no independent axis, the threads instead share each block of each step.
    """

    is_for_scans = True

    def knobs(self, s: Schedule, block: Block, target: Target) -> Knobs:
        parallel = [parallel_knob(loops_around(member)).default for member in scan_group(s, block).blocks]
        return {"parallel": Choice(False, True, default=any(parallel))}

    def schedule(self, s: Schedule, block: Block, target: Target, config: Config) -> None:
        group = scan_group(s, block)
        if group.axes:
            is_last_axis = group.axes[-1] == len(block.axes) - 1
            lanes = fitted(target.lanes(block.tensors[0].dtype), block.axes[-1].extent) if is_last_axis else 1
            tiles = s.tile_nests(block, group.blocks[-1], group.sizes(lanes))
            if config["parallel"]:
                s.parallel(s.fuse(*tiles))
        for member in group.blocks:
            schedule_block(s, member, target, is_parallel=config["parallel"] and not group.axes)


def schedule_block(s: Schedule, block: Block, target: Target, *, is_parallel: bool) -> None:
    """Lay vectors along the last axis of a block of a scan. If `is_parallel`, threads share it unless it is small."""
    loops = own_loops(block)
    kept = [loop for loop in loops if not loop.is_reduction]
    if not kept:
        return
    is_parallel = is_parallel and parallel_knob(loops).default
    cases = [loop for loop in kept[:-1] if chooses_cases(block, loop)]
    chunk, lane = s.split(kept[-1], [None, fitted(target.lanes(block.tensors[0].dtype), kept[-1].extent)])
    outer = [*(loop for loop in kept[:-1] if loop not in cases), chunk]
    s.reorder(*outer, *block.reduction_loops, *cases, lane)
    for loop in cases:
        s.unroll(loop)
    s.vectorize(lane)
    if is_parallel:
        s.parallel(s.fuse(*outer))
