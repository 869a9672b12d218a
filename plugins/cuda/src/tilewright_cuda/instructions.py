"""The `mma.sync` instructions, which multiply tiles of float16 and sum in float32.

One instruction multiplies 16 rows by 8 columns. Lane `4*g + t` holds the sums of the rows that PTX calls g and g + 8,
in the columns 2t and 2t + 1. Which rows of the matrix those are is ours to say, and we say 2g and 2g + 1. A lane's sums
are then a plain 2 x 2 tile, and the schedule is like any other.
"""

from tilewright import DType
from tilewright.plugin.ir import Intrinsic


def _mma(depth: int) -> Intrinsic:
    starts = range(0, depth, 8)
    return Intrinsic(
        f"mma_m16n8k{depth}",
        (DType.FLOAT16, DType.FLOAT16, DType.FLOAT32),
        loops=(depth, 2, 2),
        width=2,
        lanes=32,
        sums=lambda lane, row, column: (lane // 4 * 2 + row, lane % 4 * 2 + column),
        left=lambda lane, n: [(lane // 4 * 2 + row, k + lane % 4 * 2 + n) for k in starts for row in (0, 1)],
        right=lambda lane, n: [(lane // 4, k + lane % 4 * 2 + n) for k in starts],
    )


MMA_K8 = _mma(8)
MMA_K16 = _mma(16)
