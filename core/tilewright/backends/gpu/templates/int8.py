"""Convolution of int8 in NCHW4c, four channels to an instruction, with exact sums in int32.

These are the float templates with another `instruction`. A device that lacks it multiplies the values one by one.
"""

from collections.abc import Mapping
from typing import ClassVar

from tilewright.backends.gpu.templates.stencil import Stencil
from tilewright.backends.gpu.templates.tiled import Tiled
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir.intrinsic import DOT4, Intrinsic
from tilewright.ir.rewrite import typical
from tilewright.ops.convolution import Convolution


class _ByDotProduct(Template):
    """Puts the channels in blocks as long as the instruction's operands, and declines what it cannot do."""

    reads_moved = True
    instruction: ClassVar[Intrinsic | None] = DOT4
    run: ClassVar[int] = DOT4.width

    def check(self, work: Workload) -> None:
        assert self.instruction is not None
        c = Convolution(work.inputs, work.attrs)
        left, right, sums = self.instruction.dtypes
        if (c.x.dtype, c.w.dtype, c.dtype) != (left, right, sums):
            raise Decline(f"it takes {left if left == right else f'{left} and {right}'} operands and sums in {sums}")
        if not all(isinstance(size, int) and size % self.run == 0 for size in (c.group_channels, c.group_filters)):
            sizes = f"a group has {c.group_channels} channels and {c.group_filters} filters"
            raise Decline(f"{sizes}; {self.run} must divide both")
        super().check(work)

    def layouts(self, work: Workload) -> Mapping[str, str]:
        return dict.fromkeys(("layout", "out_layout"), f"NC{Convolution(work.inputs, work.attrs).spatial}{self.run}c")


class Int8(_ByDotProduct, Tiled, name="int8"):
    """The tiled product through shared memory, by a dot product of four int8 values."""

    def estimate(self, work: Workload) -> float:
        return 0.3


class NarrowInt8(_ByDotProduct, Stencil, op="group_conv2d", name="int8_narrow"):
    """The same instruction in registers alone, for groups with too few filters to pay for a shared tile."""

    def estimate(self, work: Workload) -> float:
        return typical(Convolution(work.inputs, work.attrs).group_filters) / 60
