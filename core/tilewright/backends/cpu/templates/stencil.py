"""The schedule under depthwise convolution and pooling: a vector of channels by a strip of one output row."""

from tilewright.backends.cpu.templates.tiles import lanes_for
from tilewright.backends.nests import inline, kept_and_reduced, unroll_and_vectorize
from tilewright.backends.sizes import even_tile
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Loop
from tilewright.schedule import Schedule
from tilewright.schedule.base import BlockRef
from tilewright.target import Target

_MOST_UNROLLED_TAPS = 7
_MOST_STREAMED_TAPS = 32
_TASK_VECTORS = 4


def knobs(width: Size) -> Knobs:
    """A strip leaves registers for a row of the window and for the inputs that neighbouring outputs share."""
    return {
        "strip": Choice(1, 2, 4, 7, 8, 14, default=even_tile(width, 8)),
        "unroll_window": Choice(False, True, default=False),
    }


def schedule(s: Schedule, config: Config, sums: BlockRef, padded: Tensor | None, dtype: DType, target: Target) -> None:
    """Share the rows among threads, reduce each strip's windows in registers, and inline the padding."""
    *rows, column, channel = s.loops(s.output)
    strip, vector = strips(s, config, column, channel, lanes_for(channel.extent, dtype, target))
    if typical(volume(row.extent for row in rows)) < 2 * target.threads:  # Whole rows would leave threads idle.
        block, vector = s.split(vector, [None, _TASK_VECTORS])
        rows += strip, block
    s.parallel(s.fuse(*rows))
    sum_strips(s, config, sums, vector)
    inline(s, padded)


def strips(s: Schedule, config: Config, column: Loop, channel: Loop, lanes: int) -> tuple[Loop, Loop]:
    """Cut a row into strips. Returns the loops over the strips, and over the vectors of channels in a strip."""
    strip, column = s.split(column, [None, config["strip"]])
    vector, lane = s.split(channel, [None, lanes])
    s.reorder(vector, column)
    unroll_and_vectorize(s, column, lane)
    return strip, vector


def sum_strips(s: Schedule, config: Config, sums: BlockRef, vector: Loop) -> None:
    """Compute the sums of one strip at each vector of channels, with the short loops of the window unrolled."""
    s.compute_at(sums, vector)
    (*_, column, lane), taps = kept_and_reduced(s, s.block(sums))
    width = taps[-1].extent
    if isinstance(width, int) and _MOST_UNROLLED_TAPS < width <= _MOST_STREAMED_TAPS:
        s.reorder(*taps, column, lane)  # Its weights do not fit the registers, so they are taken one by one.
        s.unroll(taps[-1])
        taps = []
    else:
        s.reorder(*taps[:-1], column, taps[-1], lane)
    unroll_and_vectorize(s, column, lane)
    for tap in taps if config["unroll_window"] else taps[-1:]:
        if isinstance(tap.extent, int) and tap.extent <= _MOST_UNROLLED_TAPS:
            s.unroll(tap)
