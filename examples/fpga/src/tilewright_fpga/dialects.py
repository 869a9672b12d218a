"""Each vendor's OpenCL C. No hint here can change a result: none tells the compiler to ignore a dependence."""

from collections.abc import Sequence

from tilewright.plugin.c import LoopFacts
from tilewright.plugin.ir import FlatKernel
from tilewright_opencl.api import OpenCLC


class _OneWorkItem(OpenCLC):
    def report(self, status: str, code: str) -> str:
        """With nobody to race, there is no need for an atomic unit."""
        return f"*{status} = *{status} ? *{status} : {code};"


class Xilinx(_OneWorkItem):
    """The plain header's `reqd_work_group_size(1, 1, 1)` is what makes a kernel a task here."""

    def hints(self, loop: LoopFacts) -> Sequence[str]:
        """Pipelining an outer loop would unroll all that it holds."""
        return ["__attribute__((xcl_pipeline_loop))"] if loop.is_innermost else []


class Intel(_OneWorkItem):
    def header(self, kernel: FlatKernel, parameters: Sequence[str]) -> str:
        """The attribute leaves out the hardware that deals out work-items."""
        return f"__attribute__((max_global_work_dim(0)))\n{super().header(kernel, parameters)}"

    def hints(self, loop: LoopFacts) -> Sequence[str]:
        """Every loop is pipelined anyway. An interval that cannot be met is an error, so a sum's loop asks for none."""
        if loop.holds_only_a_loop:
            return ["#pragma loop_coalesce 2"]
        return ["#pragma ii 1"] if loop.is_innermost and not loop.may_carry else []
