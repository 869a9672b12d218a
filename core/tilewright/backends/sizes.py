"""Arithmetic on sizes, for templates that choose their defaults and pad their operands."""

import math

from tilewright.ir.index import Size, as_index, ceil_div
from tilewright.ir.rewrite import typical


def round_up(size: Size, multiple: int) -> Size:
    return ceil_div(size, multiple) * multiple


def power_of_two(most: int) -> int:
    """The largest power of two that is at most `most`, or 1 if there is none."""
    return 1 << max(most.bit_length() - 1, 0)


def covering_power(size: Size) -> int:
    """The least power of two that is at least the typical value of this size."""
    return 1 << (typical(size) - 1).bit_length()


def fitted(most: int, size: Size) -> int:
    """How many vector lanes or threads to lay along an axis: `most`, or fewer if the axis is sure to be shorter.

    An open size is taken to be long, since even a count of frames, which is a small fraction of an input, often is.
    """
    return covering_power(int(min(as_index(size).hi, most)))


def even_tile(size: Size, most: int) -> int:
    """The tile of at most `most` that cuts `size` into the fewest pieces, as evenly as it can."""
    pieces = math.ceil(typical(size) / most)
    return math.ceil(typical(size) / pieces)
