"""CUDA C. It includes no header, and calls only the functions in `prelude.py`."""

import math
from collections.abc import Sequence

from tilewright import DType
from tilewright.plugin.c import Dialect
from tilewright.plugin.ir import DOT4, Buffer, FlatKernel, Grid, Intrinsic
from tilewright_cuda.prelude import ALIGNMENT

_TYPES = {
    DType.BOOL: "bool", DType.FLOAT32: "float", DType.FLOAT64: "double",
    DType.INT8: "signed char", DType.INT16: "short", DType.INT32: "int", DType.INT64: "long long",
    DType.UINT8: "unsigned char", DType.UINT16: "unsigned short", DType.UINT32: "unsigned",
    DType.UINT64: "unsigned long long",
}  # fmt: skip


class CUDAC(Dialect):
    types = _TYPES

    def header(self, kernel: FlatKernel, parameters: Sequence[str]) -> str:
        assert kernel.grid is not None
        bounds = f"__launch_bounds__({math.prod(kernel.grid.threads)}, 1)"
        return f'extern "C" __global__ void {bounds}\n{kernel.name}({", ".join(parameters)})'

    def parameter(self, buffer: Buffer, name: str, is_written: bool) -> str:
        element = self._stored(buffer)
        return f"{element}* {name}" if is_written else f"const {element}* __restrict__ {name}"

    def shared(self, buffer: Buffer, name: str) -> str:
        return f"__shared__ __align__({ALIGNMENT}) {self._stored(buffer)} {name}[{max(buffer.size.const, 1)}];"

    def _stored(self, buffer: Buffer) -> str:
        return self.type(DType.UINT8 if buffer.dtype is DType.BOOL else buffer.dtype)

    def position(self, axis: str, grid: Grid) -> str:
        if axis == "lane" or (axis == "thread.x" and "lane" in grid.axes):
            return f"threadIdx.x {'%' if axis == 'lane' else '/'} {grid.extent('lane')}"
        return axis.replace(".", "Idx.")

    def barrier(self, is_global: bool) -> str:
        return "__syncthreads();"

    def report(self, status: str, code: str) -> str:
        return f"atomicCAS({status}, 0, {code});"

    def has_vector(self, dtype: DType, width: int) -> bool:
        return dtype is not DType.BOOL and width in (2, 4, 8, 16) and width * dtype.bytes <= ALIGNMENT

    def vector_type(self, dtype: DType, width: int) -> str:
        return f"tw_vector<{_TYPES[dtype]}, {width}>"

    def vector(self, dtype: DType, width: int, parts: Sequence[str]) -> str:
        return f"({self.type(dtype, width)}{{{{{', '.join(f'({self.type(dtype)}){part}' for part in parts)}}}}})"

    def lane(self, vector: str, position: int) -> str:
        return f"{vector}.v[{position}]"

    def can_move(self, buffer: Buffer, width: int, alignment: int) -> bool:
        return self.has_vector(buffer.dtype, width) and alignment % width == 0

    def load(self, buffer: Buffer, name: str, offset: str, width: int) -> str:
        return f"{name}[{offset}]" if width == 1 else f"tw_load<{self.type(buffer.dtype, width)}>({name} + ({offset}))"

    def store(self, buffer: Buffer, name: str, offset: str, width: int, value: str) -> str:
        return f"{name}[{offset}] = {value};" if width == 1 else f"tw_store({name} + ({offset}), {value});"

    def rounded_product(self, a: str, b: str, dtype: DType) -> str:
        return f"__{'d' if dtype is DType.FLOAT64 else 'f'}mul_rn({a}, {b})"

    def bitcast(self, value: str, source: DType, result: DType) -> str:
        return f"tw_bitcast<{self.type(result)}, {self.type(source)}>({value})"

    def to_half(self, value: str) -> str:
        return f"tw_to_half({value})"

    def from_half(self, value: str) -> str:
        return f"tw_from_half({value})"

    def shuffle(self, value: str, lane: str, grid: Grid) -> str:
        return f"__shfl_sync(0xffffffffu, {value}, {lane}, {grid.extent('lane')})"

    def intrinsic(self, intrinsic: Intrinsic, sums: Sequence[str], operands: Sequence[str]) -> str:
        if intrinsic is DOT4:
            return f"{sums[0]} = __dp4a((int){operands[0]}, (int){operands[1]}, {sums[0]});"
        return f"tw_{intrinsic.name}({', '.join([*sums, *operands])});"

    def word(self, buffer: Buffer, name: str, offset: str, alignment: int) -> str | None:
        return f"tw_load<unsigned>({name} + ({offset}))" if alignment * buffer.dtype.bytes % 4 == 0 else None

    def operand(self, vector: str) -> str:
        return f"tw_bitcast<unsigned>({vector})"
