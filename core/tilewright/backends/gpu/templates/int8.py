"""Convolution of bytes in NCHW4c, four channels to an instruction, with exact sums in int32.

A device with no four-byte dot product multiplies the bytes one by one.
"""

from collections.abc import Mapping

from tilewright.backends.gpu.templates.stencil import Stencil
from tilewright.backends.gpu.templates.threads import unroll_short
from tilewright.backends.gpu.templates.tiled import Tiled
from tilewright.backends.nests import inline
from tilewright.dispatch.knobs import Config
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir.intrinsic import DOT4
from tilewright.ir.rewrite import typical
from tilewright.ir.tree import Loop
from tilewright.ops.convolution import Convolution
from tilewright.schedule import Schedule


class _InQuads(Template):
    reads_moved = True

    def check(self, work: Workload) -> None:
        c = Convolution(work.inputs, work.attrs)
        if (c.x.dtype, c.w.dtype, c.dtype) != DOT4.dtypes:
            raise Decline("it takes int8 operands and sums in int32")
        if not all(isinstance(size, int) and size % 4 == 0 for size in (c.group_channels, c.group_filters)):
            raise Decline(f"a group has {c.group_channels} channels and {c.group_filters} filters; 4 must divide both")
        super().check(work)

    def layouts(self, work: Workload) -> Mapping[str, str]:
        return dict.fromkeys(("layout", "out_layout"), f"NC{Convolution(work.inputs, work.attrs).spatial}4c")


class Int8(_InQuads, Tiled, name="int8"):
    """Through shared memory."""

    run = 4

    def estimate(self, work: Workload) -> float:
        return 0.3

    def _innermost(self, s: Schedule, row: Loop, column: Loop, run: Loop) -> None:
        s.unroll(row)
        s.unroll(column)
        s.tensorize(run, DOT4)


class NarrowInt8(_InQuads, Stencil, op="group_conv2d", name="int8_narrow"):
    """In registers alone, for groups with too few filters to pay for a shared tile."""

    run = 4

    def estimate(self, work: Workload) -> float:
        return typical(Convolution(work.inputs, work.attrs).group_filters) / 60

    def sum_in_registers(self, s: Schedule, c: Convolution, config: Config) -> None:
        inline(s, "conv.patch", "conv.packed")
        *cells, i, j, channel = s.compute_at("conv.acc", self._tile_outputs(s, c, config))
        quad, run = s.split(channel, [None, 4])
        s.reorder(i, quad, j, *cells, run)
        for loop in cells:
            s.unroll(loop)
        unroll_short(s, [i, quad, j], 3)
        s.tensorize(run, DOT4)
