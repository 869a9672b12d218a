"""Arithmetic that the CPU templates share when they choose their defaults."""

from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, as_index
from tilewright.ir.rewrite import Rewriter
from tilewright.target import Target

_TYPICAL_SIZE = 128


def typical(size: Size) -> int:
    """The size, with a middling value for whatever in it is symbolic; at least 1."""
    index = as_index(size)
    return max(Rewriter(dict.fromkeys(index.uses, as_index(_TYPICAL_SIZE))).index(index).const, 1)


def lanes_for(size: Size, dtype: DType, target: Target) -> int:
    """A whole register's lanes, or the least power of two that covers a short axis."""
    return min(target.lanes(dtype), 1 << (typical(size) - 1).bit_length())


def even_tile(size: Size, most: int) -> int:
    """The tile of at most `most` that cuts `size` into the fewest pieces, as evenly as it can."""
    pieces = -(-typical(size) // most)
    return -(-typical(size) // pieces)
