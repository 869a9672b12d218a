"""Lets Oclgrind, which has no sub-groups, run kernels that use them. Their global loads and stores are unchanged."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from unittest import mock

from tilewright.ir.kernel import FlatKernel, Grid
from tilewright_opencl import devices, dialect
from tilewright_opencl.dialect import PRELUDE, OpenCLC

_SHUFFLE = """
__attribute__((overloadable)) TYPE shuffle_in(__local long* room, int lanes, TYPE value, uint lane) {
  size_t own = get_local_id(0) + get_local_size(0) * (get_local_id(1) + get_local_size(1) * get_local_id(2));
  barrier(CLK_LOCAL_MEM_FENCE);
  ((__local TYPE*)room)[own] = value;
  barrier(CLK_LOCAL_MEM_FENCE);
  return ((__local TYPE*)room)[own - own % lanes + lane];
}
"""


class _WithoutSubgroups(OpenCLC):
    def header(self, kernel: FlatKernel, parameters: Sequence[str]) -> str:
        return re.sub(r"intel_reqd_sub_group_size\(\d+\)", "", super().header(kernel, parameters))

    def position(self, axis: str, grid: Grid) -> str:
        if axis != "lane":
            return super().position(axis, grid)
        return f"get_local_id(0) % {grid.extent('lane')}; __local long room[{math.prod(grid.threads)}]"

    def shuffle(self, value: str, lane: str, grid: Grid) -> str:
        return f"shuffle_in(room, {grid.extent('lane')}, {value}, {lane})"


@contextlib.contextmanager
def subgroups_in_local_memory() -> Iterator[None]:
    shuffles = "".join(_SHUFFLE.replace("TYPE", name) for name in ("int", "uint", "long", "ulong", "float", "double"))
    with (
        mock.patch.object(devices, "subgroup_sizes", return_value=(8, 16)),
        mock.patch.multiple(dialect, OpenCLC=_WithoutSubgroups, PRELUDE=PRELUDE + shuffles),
    ):
        yield
