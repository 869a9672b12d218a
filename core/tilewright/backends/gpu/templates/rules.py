"""The rules of last resort. Between them they take any block, so every compute runs on a GPU."""

from tilewright.backends.gpu.target import GPUTarget
from tilewright.backends.gpu.templates.threads import (
    as_gpu,
    busy_threads,
    finisher,
    is_contiguous,
    most_threads,
    thread_tiles,
    threads_knob,
)
from tilewright.backends.nests import PIECE, cut_reduction, gathers, kept_and_reduced, sums_floats
from tilewright.backends.sizes import covering_power
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Decline, Rule
from tilewright.ir.index import Size, volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tree import Block, Loop
from tilewright.schedule import Schedule
from tilewright.target import Target

_LONG = 1 << 14
"""A very long reduction is cut into runs of so many terms, which a second kernel combines."""


class ThreadElementwise(Rule, target="gpu", name="elementwise"):
    """A thread for each element, or for each vector of them."""

    def check(self, s: Schedule, block: Block, target: Target) -> None:
        if block.reducer is not None:
            raise Decline("it is a reduction")

    def knobs(self, s: Schedule, block: Block, target: Target) -> Knobs:
        shape = block.tensors[0].shape or (1,)
        is_whole = isinstance(shape[-1], int) and shape[-1] % 4 == 0
        lanes = 4 if shape[-1] == 4 or (is_whole and is_contiguous(block, block.axes[-1], 4)) else 1
        return {
            "lanes": Choice(1, 2, 4, default=lanes),
            "threads": threads_knob(target, typical(volume(shape)) // lanes),
        }

    def schedule(self, s: Schedule, block: Block, target: Target, config: Config) -> None:
        if loops := s.loops(block):
            thread_tiles(s, loops, [1] * len(loops), config["lanes"], config["threads"])


class ThreadReduction(Rule, target="gpu", name="reduction"):
    """Threads along whichever of the kept and the reduced axes lies contiguous, with an elementwise consumer fused."""

    def check(self, s: Schedule, block: Block, target: Target) -> None:
        if block.reducer is None:
            raise Decline("it is not a reduction")

    def knobs(self, s: Schedule, block: Block, target: Target) -> Knobs:
        kept, reduced = (volume(loop.extent for loop in loops) for loops in kept_and_reduced(s, block))
        is_long = typical(reduced) >= 4 * _LONG and typical(kept) < as_gpu(target).compute_units
        pieces = Choice(False, True, default=is_long)
        return {**reduction_knobs(kept, reduced, _is_along(s, block), target), "two_kernels": pieces}

    def schedule(self, s: Schedule, block: Block, target: Target, config: Config) -> None:
        along = _is_along(s, block)
        reduced = kept_and_reduced(s, block)[1]
        if config["two_kernels"] and reduced:
            reduce_by_threads(s, cut_reduction(s, s.fuse(*reduced), _LONG), along, target, config)
        reduce_by_threads(s, block, along, target, config)


def _is_along(s: Schedule, block: Block) -> bool:
    """Whether neighbouring terms lie closer in memory than neighbouring results' do."""
    kept, reduced = kept_and_reduced(s, block)
    return gathers(block, reduced) < gathers(block, kept)


def reduction_knobs(results: Size, terms: Size, is_along: bool, target: Target) -> Knobs:
    """How many threads share each result, and how many results a block has.

    `is_along` says that neighbouring terms lie side by side in memory, and so should go to neighbouring threads.
    """
    sharing = _threads_per_result(results, terms, is_along, as_gpu(target))
    return {
        "term_threads": Choice(1, 4, 16, 32, 64, default=sharing),
        "result_threads": Choice(1, 2, 4, 16, default=_results_per_block(results, sharing, is_along, as_gpu(target))),
    }


def _threads_per_result(results: Size, terms: Size, is_along: bool, target: GPUTarget) -> int:
    """Enough threads to fill the device and to read memory in whole runs, as long as each gets four terms."""
    filling = covering_power(busy_threads(target) // typical(results))
    most = covering_power(typical(terms) // 4)
    if is_along:
        return min(max(filling, target.simd_width), most, most_threads(target))
    # Neighbouring threads take neighbouring results, and only the rest of the block can share terms.
    room = max(most_threads(target) // min(covering_power(results), target.simd_width), 1)
    return min(filling, most, room, target.max_extents[1])


def _results_per_block(results: Size, sharing: int, is_along: bool, target: GPUTarget) -> int:
    """Enough results for a block of four SIMD groups, within the device's limits."""
    most = most_threads(target)
    filling = max(min(4 * target.simd_width, most) // sharing, 1 if is_along else target.simd_width)
    return min(filling, covering_power(results), most // sharing, target.max_extents[1])


def reduce_by_threads(s: Schedule, block: Block, is_along: bool, target: Target, config: Config) -> None:
    """Schedule a reduction by the knobs of `reduction_knobs`."""
    result_axis, term_axis = ("thread.y", "thread.x") if is_along else ("thread.x", "thread.y")
    if block.axes:
        blocks, results = s.split(s.fuse(*s.loops(finisher(s, block))), [None, config["result_threads"]])
        s.bind(blocks, "block.x")
        s.bind(results, result_axis)
        s.compute_at(block, results)
    fold_across(s, block, config["term_threads"], term_axis, target)


def fold_across(s: Schedule, block: Block, threads: int, axis: str, target: Target) -> None:
    """Share a reduction's terms among the threads of an axis."""
    if not (reduced := block.reduction_loops):
        return
    terms = s.fuse(*reduced)
    is_long = not isinstance(terms.extent, int) or terms.extent > 2 * PIECE * threads
    partial = None
    if is_long and block.placed and sums_floats(block):
        piece, run, thread = s.split(terms, [None, PIECE, threads])
        s.reorder(piece, thread, run)
        partial = s.rfactor(s.fuse(piece, thread))
        terms = s.loops(block)[-1]
    inner = bind_threads(s, s.split(terms, [None, threads])[1], axis, target)
    if partial is not None:
        s.compute_at(partial, inner)


def bind_threads(s: Schedule, loop: Loop, axis: str, target: Target) -> Loop:
    """Bind a loop to an axis; on x, to subgroups and their lanes if it can. Returns the innermost loop."""
    lanes = max((size for size in as_gpu(target).subgroup_sizes if loop.var.extent.const % size == 0), default=0)
    if not lanes or axis != "thread.x":
        s.bind(loop, axis)
        return loop
    subgroup, lane = s.split(loop, [None, lanes])
    s.bind(subgroup, "thread.x")
    s.bind(lane, "lane")
    return lane
