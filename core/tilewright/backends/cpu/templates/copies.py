"""Vectorises copies. One that transposes is done in square tiles, which are transposed in registers."""

from collections.abc import Sequence

from tilewright.backends.nests import gathers
from tilewright.ir.rewrite import typical
from tilewright.ir.tree import Block, Loop
from tilewright.schedule import Schedule


def vectorize_copy(s: Schedule, block: Block, loops: Sequence[Loop], lanes: int) -> None:
    """Vectorize the last of a block's own loops. If its one read is contiguous along another loop, tile both loops."""
    *outer, inner = loops
    across = [loop for loop in outer if typical(loop.extent) >= lanes and not gathers(block, [loop])]
    is_transposed = len(block.loads) == 1 and block.inputs[0] in s.tree.inputs and across and gathers(block, [inner])
    vector, lane = s.split(inner, [None, lanes])
    if is_transposed:
        tile, within = s.split(across[-1], [None, lanes])
        s.reorder(*(loop for loop in outer if loop is not across[-1]), vector, tile, within)
        s.unroll(within)
        (source,) = block.inputs
        if _is_square(block, within, lane):
            *rows, run = s.loops(s.cache_read(block, source, "local", tile))[-source.ndim :]
            for row in rows:
                s.unroll(row)
            s.vectorize(run)
    s.vectorize(lane)


def _is_square(block: Block, within: Loop, lane: Loop) -> bool:
    """Whether the two loops step through one axis of the source each, so that the tile is a box of it."""
    at = [block.bind(index) for index in block.loads[0].args[1:]]
    steps = [(index.coefficient(lane.var), index.coefficient(within.var)) for index in at]
    return steps[-1] == (0, 1) and [step for step in steps[:-1] if step != (0, 0)] == [(1, 0)]
