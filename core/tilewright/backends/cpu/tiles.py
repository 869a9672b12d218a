"""Arithmetic that the CPU templates share when they choose their defaults."""

from collections.abc import Sequence

from tilewright.dispatch.knobs import Choice
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tree import Loop
from tilewright.target import Target

TASKS_PER_THREAD = 4
_PARALLEL_POINTS = 1 << 14
"""Below this many elements, other threads cost more than they save."""


def parallel_knob(loops: Sequence[Loop]) -> Choice:
    points = volume(loop.extent for loop in loops)
    return Choice(False, True, default=not isinstance(points, int) or points >= _PARALLEL_POINTS)


def lanes_for(size: Size, dtype: DType, target: Target) -> int:
    """A whole register's lanes, or the least power of two that covers a short axis."""
    return min(target.lanes(dtype), 1 << (typical(size) - 1).bit_length())


def even_tile(size: Size, most: int) -> int:
    """The tile of at most `most` that cuts `size` into the fewest pieces, as evenly as it can."""
    pieces = -(-typical(size) // most)
    return -(-typical(size) // pieces)
