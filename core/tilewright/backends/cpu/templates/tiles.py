"""How the CPU templates and rules share out a loop among threads and lanes."""

from collections.abc import Sequence

from tilewright.backends.cpu.parallelism import PARALLEL_POINTS
from tilewright.backends.sizes import covering_power
from tilewright.dispatch.knobs import Choice
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, volume
from tilewright.ir.tree import Loop
from tilewright.schedule import Schedule
from tilewright.target import Target

TASKS_PER_THREAD = 4


def parallel_knob(loops: Sequence[Loop]) -> Choice:
    """A knob for whether to run some loops on several threads. The default is to do so unless they are short."""
    points = volume(loop.extent for loop in loops)
    return Choice(False, True, default=not isinstance(points, int) or points >= PARALLEL_POINTS)


def lanes_for(size: Size, dtype: DType, target: Target) -> int:
    """The lanes of a whole register, or for a short axis the least power of two that covers it."""
    return min(target.lanes(dtype), covering_power(size))


def vectorize_by(s: Schedule, loop: Loop, lanes: int) -> None:
    """Split a loop by the number of lanes, and vectorize the inner part."""
    s.vectorize(s.split(loop, [None, lanes])[1])
