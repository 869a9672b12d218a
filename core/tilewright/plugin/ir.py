"""Sizes and indices, what a block reads, intrinsics, and the kernels that a code generator is given."""

from tilewright.ir.division import ravel, unravel
from tilewright.ir.expr import loads, walk
from tilewright.ir.index import Size, ceil_div, volume
from tilewright.ir.intrinsic import DOT4, Intrinsic
from tilewright.ir.kernel import Buffer, FlatKernel, Grid, Texture
from tilewright.ir.rewrite import typical

__all__ = [
    "DOT4", "Buffer", "FlatKernel", "Grid", "Intrinsic", "Size", "Texture", "ceil_div", "loads", "ravel", "typical",
    "unravel", "volume", "walk",
]  # fmt: skip
