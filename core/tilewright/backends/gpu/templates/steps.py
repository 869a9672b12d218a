"""The rule for a serial block."""

from tilewright.backends.gpu.templates.threads import busy_threads, most_threads, threads_knob
from tilewright.backends.nests import step_loops
from tilewright.backends.sizes import covering_power
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Rule
from tilewright.ir.index import volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tree import Block, Loop, loops_around
from tilewright.schedule import Schedule
from tilewright.target import Target

_WIDE = 16
"""An inner loop is worth sharing among threads if it has at least so many iterations."""


class ThreadSteps(Rule, target="gpu", name="steps"):
    """A thread for each point of the outer independent loops; or a block, whose threads share the inner ones."""

    is_for_steps = True

    def knobs(self, s: Schedule, block: Block, target: Target) -> Knobs:
        outer, inner = step_loops(s, block)
        points = typical(volume(loop.extent for loop in outer), 8)
        if not (shared := _shared(inner)) or points >= busy_threads(target):
            return {"together": Choice(False, default=False), "threads": threads_knob(target, points)}
        most = min(most_threads(target), max(covering_power(loop.extent) for loop in shared))
        return {"together": Choice(False, True, default=True), "threads": Choice(min(most, 16), most, default=most)}

    def schedule(self, s: Schedule, block: Block, target: Target, config: Config) -> None:
        outer, inner = step_loops(s, block)
        if config["together"]:
            for loop in _shared(inner):
                s.bind(s.split(loop, [None, config["threads"]])[1], "thread.x")
            if outer:
                s.bind(s.fuse(*outer), "block.x")
        elif outer:
            blocks, threads = s.split(s.fuse(*outer), [None, config["threads"]])
            s.bind(blocks, "block.x")
            s.bind(threads, "thread.x")


def _shared(inner: list[Loop]) -> list[Loop]:
    """The outermost of the inner loops that are wide enough for a block's threads to share."""
    wide = [loop for loop in inner if typical(loop.extent) >= _WIDE]
    return [loop for loop in wide if not any(other in wide for other in loops_around(loop))]
