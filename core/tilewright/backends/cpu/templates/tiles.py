"""How the CPU templates and rules share out a loop among threads and lanes."""

import math
from collections.abc import Sequence

from tilewright.backends.cpu.parallelism import PARALLEL_POINTS
from tilewright.backends.sizes import even_tile, fitted
from tilewright.dispatch.knobs import Choice
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, volume
from tilewright.ir.tree import Loop
from tilewright.schedule import Schedule
from tilewright.target import Target

TASKS_PER_THREAD = 4


def has_many_threads(target: Target) -> bool:
    """Whether tasks are cut to suit the number of threads. With one or two, a spare task costs little."""
    return target.threads > 2


def rounds(tasks: int, target: Target) -> int:
    """How many of some equal tasks the busiest thread runs."""
    return math.ceil(tasks / target.threads)


def balanced_tile(size: int, most: int, target: Target, *, copies: int, overhead: float) -> int:
    """How many iterations of a loop, up to `most`, to give each task so that the last thread ends soonest.

    The threads share so many `copies` of the loop. Besides its iterations, a task takes as long as `overhead` more.
    """
    if not has_many_threads(target):
        return even_tile(size, most)
    tiles = dict.fromkeys(even_tile(size, limit) for limit in range(most, 0, -1))
    return min(tiles, key=lambda tile: rounds(math.ceil(size / tile) * copies, target) * (tile + overhead))


def parallel_knob(loops: Sequence[Loop]) -> Choice:
    """A knob for whether to run some loops on several threads. The default is to do so unless they are short."""
    points = volume(loop.extent for loop in loops)
    return Choice(False, True, default=not isinstance(points, int) or points >= PARALLEL_POINTS)


def lanes_for(size: Size, dtype: DType, target: Target) -> int:
    """The lanes of a whole register, or for a short axis the least power of two that covers it.

    An open size is taken to be long, unless it has a bound.
    """
    return fitted(target.lanes(dtype), size)


def vectorize_by(s: Schedule, loop: Loop, lanes: int) -> None:
    """Split a loop by the number of lanes, and vectorize the inner part."""
    s.vectorize(s.split(loop, [None, lanes])[1])
