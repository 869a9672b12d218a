"""When a loop is worth several threads. Schedules decide for fixed sizes, and the generated code for open ones."""

import math

from tilewright.ir.index import Index, as_index, is_size
from tilewright.ir.kernel import For, statements

PARALLEL_POINTS = 1 << 14
"""Below this many elements, other threads cost more than they save."""


def most_iterations(loop: For) -> Index:
    """Return a loop's extent; or, if outer loops shorten it, a fixed bound on that where there is one."""
    extent = loop.extent
    return extent if is_size(extent) or math.isinf(extent.hi) else as_index(int(extent.hi))


def has_open_extents(loop: For) -> bool:
    """Return whether the amount of work in a loop follows from sizes alone, some of which only a run knows."""
    extents = [most_iterations(statement) for statement in statements((loop,)) if isinstance(statement, For)]
    return all(map(is_size, extents)) and any(extent.terms for extent in extents)
