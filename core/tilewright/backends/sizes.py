"""Arithmetic on sizes, for templates that choose their defaults and pad their operands."""

import math

from tilewright.ir.index import Size, ceil_div
from tilewright.ir.rewrite import typical


def round_up(size: Size, multiple: int) -> Size:
    return ceil_div(size, multiple) * multiple


def power_of_two(most: int) -> int:
    """The largest power of two that is at most `most`, or 1 if there is none."""
    return 1 << max(most.bit_length() - 1, 0)


def covering_power(size: Size) -> int:
    """The least power of two that is at least the typical value of this size."""
    return 1 << (typical(size) - 1).bit_length()


def even_tile(size: Size, most: int) -> int:
    """The tile of at most `most` that cuts `size` into the fewest pieces, as evenly as it can."""
    pieces = math.ceil(typical(size) / most)
    return math.ceil(typical(size) / pieces)
