"""Primitives that reshape loops (split, fuse, reorder) and say how they run (parallel, vectorize, unroll, bind)."""

import itertools
import math
from collections.abc import Sequence

from tilewright.ir.division import ravel, unravel
from tilewright.ir.guards import at_least, less_than
from tilewright.ir.index import Size, ceil_div, volume
from tilewright.ir.interval import is_negative
from tilewright.ir.tree import THREAD_AXES, VIRTUAL, Loop, LoopKind, StepBlock, blocks_in, loops_around, loops_in, nest
from tilewright.schedule.base import ScheduleBase, ScheduleError, primitive

_MAX_LANES = 256
_MAX_UNROLL = 1024
_MAX_THREADS = 1 << 16


class LoopPrimitives(ScheduleBase):
    @primitive
    def split(self, loop: Loop, factors: Sequence[int | None]) -> list[Loop]:
        """Replace a loop by one per factor, outermost first. One factor may be None: as large as is needed.

        Any factor is legal. `for i in range(10)` split by `[None, 4]` is `for i.0 in range(3): for i.1 in range(4)`,
        and its blocks run `if i.0*4 + i.1 < 10`.
        """
        self._require_plain("split", loop)
        if not isinstance(factors, list | tuple):
            raise ScheduleError("split", loop, f"the factors must be a list, such as [None, 8], got {factors!r}")
        known = [factor for factor in factors if factor is not None]
        if not factors or len(known) < len(factors) - 1 or not all(type(f) is int and f > 0 for f in known):
            raise ScheduleError("split", loop, f"factors must be positive integers and at most one None, got {factors}")
        if len(known) == len(factors) and not loop.var.extent.hi <= math.prod(known):
            raise ScheduleError("split", loop, f"{factors} may not cover its {loop.extent} iterations; make one None")
        extents: list[Size] = [factor or ceil_div(loop.extent, math.prod(known)) for factor in factors]
        parts = [self._new_loop(f"{loop.name}.{n}", extent, loop.reduces) for n, extent in enumerate(extents)]
        position = ravel([part.var.index for part in parts], extents)
        self.tree.substitute(loop.body, {loop.var: position})
        in_range = less_than(position, loop.extent)
        divides_evenly = is_negative(at_least(loop.extent, volume(extents)))
        if not divides_evenly and not is_negative(in_range):
            for block in blocks_in(loop.body):
                block.guards.append(in_range)
        self._replace([loop], parts)
        return parts

    @primitive
    def fuse(self, *loops: Loop) -> Loop:
        """Replace directly nested loops, given outermost first, by one."""
        if not loops:
            raise ScheduleError("fuse", loops, "it needs at least one loop")
        self._require_plain("fuse", *loops)
        for outer, inner in itertools.pairwise(loops):
            if outer.body != [inner] or outer.holds_nests:
                raise ScheduleError("fuse", inner, f"it is not the only thing directly inside {outer!r}")
            if outer.reduces is not inner.reduces:
                raise ScheduleError("fuse", inner, f"only one of it and {outer!r} is a reduction loop")
        if len(loops) == 1:
            return loops[0]
        extents = [loop.extent for loop in loops]
        fused = self._new_loop("_".join(loop.name for loop in loops), volume(extents), loops[0].reduces)
        positions = unravel(fused.var.index, extents)
        self.tree.substitute(loops[-1].body, {loop.var: at for loop, at in zip(loops, positions, strict=True)})
        self._replace(loops, [fused])
        return fused

    @primitive
    def reorder(self, *loops: Loop) -> None:
        """Put loops of one nest into this order, in the places that they hold now. Other loops stay where they are."""
        self._require_live("reorder", *loops)
        if len(loops) < 2:
            return
        deepest = max(loops, key=lambda loop: len(loops_around(loop)))
        path = [*loops_around(deepest), deepest]
        for loop in loops:
            if loops.count(loop) > 1:
                raise ScheduleError("reorder", loop, "it is listed twice")
            if loop not in path:
                raise ScheduleError("reorder", loop, f"it and {deepest!r} are in different nests")
            self._require_no_prefetch("reorder", loop)
        chain = path[min(map(path.index, loops)) :]
        for loop in chain:
            self._require_unordered("reorder", loop)
        for loop in chain[:-1]:
            if len(loop.body) > 1 or loop.holds_nests:
                raise ScheduleError("reorder", loop, "it holds more than one nest; reorder before placing blocks in it")
        wanted = iter(loops)
        order = [next(wanted) if loop in loops else loop for loop in chain]
        kinds = [loop.kind for loop in order]
        if LoopKind.VECTOR in kinds and LoopKind.PARALLEL in kinds[kinds.index(LoopKind.VECTOR) :]:
            raise ScheduleError("reorder", order[kinds.index(LoopKind.PARALLEL)], "it would run inside a vector")
        self._replace(chain, order)

    @primitive
    def parallel(self, loop: Loop) -> None:
        """Share a loop's iterations among the threads."""
        self._require_independent("parallel", loop)
        self._require_none_around("parallel", loop, (LoopKind.PARALLEL, LoopKind.VECTOR), (LoopKind.PARALLEL,))
        loop.kind = LoopKind.PARALLEL

    @primitive
    def vectorize(self, loop: Loop) -> None:
        """Run a loop's iterations as the lanes of one vector. A tail becomes a mask."""
        self._require_independent("vectorize", loop)
        self._require_constant("vectorize", loop, _MAX_LANES)
        self._require_none_around("vectorize", loop, (LoopKind.VECTOR,), (LoopKind.VECTOR, LoopKind.PARALLEL))
        if any(inner.holds_nests for inner in loops_in([loop])):
            raise ScheduleError("vectorize", loop, "it runs over tiles; vectorize the loops within a tile instead")
        if any(inner.may_exit for inner in loops_in([loop])):
            raise ScheduleError("vectorize", loop, "it holds a loop that each lane could leave at another time")
        if len({block.tensors for block in blocks_in([loop]) if not isinstance(block, StepBlock)}) > 1:
            raise ScheduleError("vectorize", loop, "it holds the blocks of more than one tensor")
        loop.kind = LoopKind.VECTOR

    @primitive
    def unroll(self, loop: Loop) -> None:
        """Repeat a loop's body in the code. Small tiles that are indexed only by unrolled loops live in registers."""
        self._require_serial("unroll", loop)
        self._require_constant("unroll", loop, _MAX_UNROLL)
        loop.kind = LoopKind.UNROLLED

    @primitive
    def bind(self, loop: Loop, axis: str) -> None:
        """Give each iteration to one index of a GPU's axis. The target must have the axis.

        The axes are "block.x", "thread.x" (each with y and z), "lane" within a subgroup, and any number of "vthread"s,
        which one thread interleaves. A reduction loop on threads or lanes ends with all of them combining their parts.
        A tile that threads share may have a loop bound to their axis again, so that they fill it together.
        """
        if axis in THREAD_AXES:
            self._require_serial("bind", loop)
            self._require_constant("bind", loop, _MAX_THREADS)
        else:
            self._require_independent("bind", loop)
        if axis == VIRTUAL:
            self._require_constant("bind", loop, _MAX_UNROLL)
            self._require_pure("bind", *(block for block in blocks_in([loop]) if isinstance(block, StepBlock)))
        elif axis not in THREAD_AXES and (ordered := [outer for outer in loops_around(loop) if outer.is_ordered]):
            raise ScheduleError("bind", loop, f"blocks cannot wait for each other at each iteration of {ordered[0]!r}")
        else:
            _require_axis_unused(loop, axis)
        loop.kind = LoopKind.BOUND
        loop.thread = axis

    def _replace(self, old: Sequence[Loop], new: Sequence[Loop]) -> None:
        """Put a chain of new loops in the place of a chain of old ones, around the same body."""
        siblings = self.tree.siblings(old[0])
        parent = old[0].parent
        siblings[siblings.index(old[0])] = new[0]
        holds_nests = old[-1].holds_nests
        old[-1].holds_nests = False
        nest(new, old[-1].body)
        new[-1].holds_nests = holds_nests
        new[0].parent = parent

    def _require_serial(self, name: str, loop: Loop) -> None:
        self._require_live(name, loop)
        if loop.kind is not LoopKind.SERIAL:
            raise ScheduleError(name, loop, f"it is already marked {loop.kind}")
        self._require_unordered(name, loop)

    def _require_unordered(self, name: str, loop: Loop) -> None:
        if loop.is_ordered:
            raise ScheduleError(name, loop, "its steps must run in order, since one may see what another has stored")

    def _require_no_prefetch(self, name: str, loop: Loop) -> None:
        if loop.prefetches or any(hint.ahead is loop for inner in loops_in(loop.body) for hint in inner.prefetches):
            raise ScheduleError(name, loop, "a prefetch refers to it; add prefetches last")

    def _require_plain(self, name: str, *loops: Loop) -> None:
        """Refuse a loop that has any mark or prefetch, since replacing the loop would lose that."""
        for loop in loops:
            self._require_serial(name, loop)
            self._require_no_prefetch(name, loop)

    def _require_independent(self, name: str, loop: Loop) -> None:
        """Refuse a loop whose iterations cannot run at the same time."""
        self._require_serial(name, loop)
        if loop.reduces is not None:
            spatial = [other for other in self.loops(loop.reduces) if not other.is_reduction]
            raise ScheduleError(name, loop, "its iterations all add into one element (rfactor splits them)", spatial)

    def _require_constant(self, name: str, loop: Loop, most: int) -> None:
        if not isinstance(loop.extent, int) or loop.extent > most:
            reason = f"its extent, {loop.extent}, is not a constant of at most {most}; split it and use the inner loop"
            raise ScheduleError(name, loop, reason)

    def _require_none_around(
        self, name: str, loop: Loop, outside: Sequence[LoopKind], inside: Sequence[LoopKind]
    ) -> None:
        """Refuse a loop that lies in a loop of one of the `outside` kinds, or holds one of the `inside` kinds."""
        clashes = [other for other in loops_around(loop) if other.kind in outside]
        clashes += [other for other in loops_in(loop.body) if other.kind in inside]
        if clashes:
            raise ScheduleError(name, loop, f"{clashes[0]!r} in the same nest is already marked {clashes[0].kind}")


def _require_axis_unused(loop: Loop, axis: str) -> None:
    """Refuse an axis that another loop of the nest is bound to, unless the inner of the two fills a shared tile."""
    pairs = [(other, loop) for other in loops_around(loop)] + [(loop, other) for other in loops_in(loop.body)]
    for outer, inner in pairs:
        other = inner if outer is loop else outer
        if other.thread == axis and not (axis in THREAD_AXES and _may_share(outer, inner)):
            reason = f"{other!r} in the same nest is already bound to '{axis}'"
            if axis in THREAD_AXES:
                reason += "; only a tile that those threads share may be, with the same extent"
            raise ScheduleError("bind", loop, reason)


def _may_share(outer: Loop, inner: Loop) -> bool:
    """Whether all iterations of `outer` do the very same work in `inner`."""
    indices = (
        index
        for block in blocks_in([inner])
        for index in (*block.written, *block.conditions, *(block.bind(axis.index) for axis in block.reduce_axes))
    )
    return outer.extent == inner.extent and all(outer.var not in index.uses for index in indices)
