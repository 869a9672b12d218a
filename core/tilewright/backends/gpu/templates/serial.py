"""The rules for a device with a single thread. They bind no loop, and between them take any block."""

from tilewright.backends.gpu.templates.threads import finisher
from tilewright.backends.nests import PIECE, sums_floats
from tilewright.dispatch.knobs import Config
from tilewright.dispatch.template import Rule
from tilewright.ir.index import volume
from tilewright.ir.tree import Block
from tilewright.schedule import Schedule
from tilewright.target import Target


class Loops(Rule, target="serial", name="loops"):
    """The plain nest. A reduction works in a register, with an elementwise consumer fused, and a long sum in pieces."""

    def schedule(self, s: Schedule, block: Block, target: Target, config: Config) -> None:
        if block.reducer is None:
            return
        if block.axes:
            s.compute_at(block, s.loops(finisher(s, block))[-1])
        terms = volume(loop.extent for loop in block.reduction_loops)
        if sums_floats(block):
            for piece in (PIECE**2, PIECE):
                if not isinstance(terms, int) or terms > 2 * piece:
                    block = _in_pieces(s, block, piece)


def _in_pieces(s: Schedule, block: Block, piece: int) -> Block:
    """Sum in pieces of so many terms. Returns the block that sums one piece."""
    partial = s.rfactor(s.split(s.fuse(*block.reduction_loops), [None, piece])[0])
    s.compute_at(partial, block.reduction_loops[-1])
    return partial


class PlainSteps(Rule, target="serial", name="steps"):
    """A serial block's loops, as they are written."""

    is_for_steps = True

    def schedule(self, s: Schedule, block: Block, target: Target, config: Config) -> None:
        """There is nothing to change."""


class PlainScan(Rule, target="serial", name="scan"):
    """A scan's loops, as they are written."""

    is_for_scans = True

    def schedule(self, s: Schedule, block: Block, target: Target, config: Config) -> None:
        """There is nothing to change."""
