"""The rule for a serial block."""

import math

from tilewright.backends.cpu.templates.tiles import lanes_for, parallel_knob
from tilewright.backends.nests import has_exit, step_loops
from tilewright.backends.sizes import power_of_two
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Rule
from tilewright.ir.division import ravel
from tilewright.ir.rewrite import typical
from tilewright.ir.tree import Block, Loop, blocks_in, loops_in
from tilewright.schedule import Schedule
from tilewright.target import Target


class SerialRule(Rule, target="cpu", name="steps"):
    """Threads over the outer independent loops, and vectors along each one that stores to neighbouring elements."""

    is_for_steps = True

    def knobs(self, s: Schedule, block: Block, target: Target) -> Knobs:
        deepest = max(map(s.loops, blocks_in([s.tree.body[s.tree.position(block)]])), key=len)
        return {"vectors": Choice(1, 2, 4, default=2), "parallel": parallel_knob(deepest)}

    def schedule(self, s: Schedule, block: Block, target: Target, config: Config) -> None:
        outer, inner = step_loops(s, block)
        for loop in [loop for loop in (*outer, *inner) if _runs_along_stores(loop)][::-1]:
            if any(other.kind.is_expanded for other in loops_in([loop])):
                continue
            widest = max((x.dtype for step in blocks_in([loop]) for x in step.inputs), key=lambda dtype: dtype.bytes)
            lanes = lanes_for(loop.extent, widest, target)
            # Steps in order wait for each other, so several vectors of them run at once.
            is_chain = any(other.is_ordered for other in loops_in([loop]))
            vectors = min(config["vectors"], power_of_two(math.ceil(typical(loop.extent) / lanes))) if is_chain else 1
            chunk, lane = s.split(loop, [None, lanes * vectors])
            if loop in outer:
                outer[outer.index(loop) :] = [chunk]
            s.vectorize(lane)
        if outer and config["parallel"]:
            s.parallel(s.fuse(*outer))


def _runs_along_stores(loop: Loop) -> bool:
    offsets = [ravel(step.written, step.tensors[0].shape) for step in blocks_in([loop]) if step.written]
    return loop.extent != 1 and not has_exit(loop) and {at.coefficient(loop.var) for at in offsets} == {1}
