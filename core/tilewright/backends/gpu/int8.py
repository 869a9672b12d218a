"""Convolution of bytes, four channels to an instruction."""

from collections.abc import Mapping

from tilewright.backends.gpu.tiled import Tiled
from tilewright.dispatch.template import Decline, Workload
from tilewright.ir.dtype import DType
from tilewright.ir.intrinsic import DOT4
from tilewright.ir.tree import Loop
from tilewright.ops.convolution import Convolution
from tilewright.schedule import Schedule


class Int8(Tiled, name="int8"):
    """NCHW4c, with exact sums in int32. A device with no four-byte dot product multiplies the bytes one by one."""

    run = 4

    def check(self, work: Workload) -> None:
        c = Convolution(work.inputs, work.attrs)
        if (c.x.dtype, c.w.dtype, c.dtype) != DOT4.dtypes:
            raise Decline(f"it takes {DType.INT8} operands and sums in {DType.INT32}")
        if not all(isinstance(size, int) and size % 4 == 0 for size in (c.group_channels, c.group_filters)):
            raise Decline(f"a group has {c.group_channels} channels and {c.group_filters} filters; 4 must divide both")
        super().check(work)

    def estimate(self, work: Workload) -> float:
        return 0.3

    def layouts(self, work: Workload) -> Mapping[str, str]:
        return dict.fromkeys(("layout", "out_layout"), f"NC{Convolution(work.inputs, work.attrs).spatial}4c")

    def innermost(self, s: Schedule, row: Loop, column: Loop, run: Loop) -> None:
        s.unroll(row)
        s.unroll(column)
        s.tensorize(run, DOT4)
