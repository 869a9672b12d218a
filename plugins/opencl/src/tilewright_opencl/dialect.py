"""OpenCL C 1.2. It loads and stores float16 by `vload_half` and `vstore_half`, which need no extension."""

from collections.abc import Sequence

from tilewright import DType
from tilewright.plugin.c import Dialect
from tilewright.plugin.ir import Buffer, FlatKernel, Grid, Intrinsic

PRELUDE = """\
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#ifdef TW_NO_VECTORISER
#define TW_KERNEL __kernel __attribute__((intel_vec_len_hint(1)))
#else
#define TW_KERNEL __kernel
#endif
#ifdef TW_HIDDEN_IDS
size_t tw_local_id(uint dimension) {
  return get_local_id(dimension) ^ get_global_offset(dimension);  // No launch has an offset.
}
#define get_local_id tw_local_id
#endif
#ifdef TW_HIDDEN_SIGNS
#define TW_MINUS_ONE as_float(0xbf800000u ^ (uint)get_global_offset(0))
#define TW_MINUS_ZERO as_float(0x80000000u ^ (uint)get_global_offset(0))
// A bare product would merge into a multiply-add with a difference, which negates its other operand.
#define TW_NEGATED(x) ((x) * TW_MINUS_ONE + TW_MINUS_ZERO)
#else
#define TW_MINUS_ONE (-1.0f)
#define TW_MINUS_ZERO (-0.0f)
#define TW_NEGATED(x) (-(x))
#endif
#ifdef __IMAGE_SUPPORT__
__constant sampler_t tw_sampler = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;
#endif

float tw_round_to_half(float x) {
  ushort bits;
  vstore_half_rte(x, 0, (__private half*)&bits);
  return vload_half(0, (const __private half*)&bits);
}

#ifdef TW_ARM_DOT
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#define tw_dot4(a, b) arm_dot(a, b)
#elif defined(TW_KHR_DOT) && defined(__opencl_c_integer_dot_product_input_4x8bit)
#define tw_dot4(a, b) dot(a, b)
#else
int tw_dot4(char4 a, char4 b) {
  return a.s0 * b.s0 + a.s1 * b.s1 + a.s2 * b.s2 + a.s3 * b.s3;
}
#endif
"""

_TYPES = {
    DType.BOOL: "bool", DType.FLOAT32: "float", DType.FLOAT64: "double",
    DType.INT8: "char", DType.INT16: "short", DType.INT32: "int", DType.INT64: "long",
    DType.UINT8: "uchar", DType.UINT16: "ushort", DType.UINT32: "uint", DType.UINT64: "ulong",
}  # fmt: skip


class OpenCLC(Dialect):
    types = _TYPES
    half = DType.FLOAT32
    vector_arithmetic = True

    def header(self, kernel: FlatKernel, parameters: Sequence[str]) -> str:
        assert kernel.grid is not None
        lanes = kernel.grid.extent("lane").const
        size = f"__attribute__((reqd_work_group_size{kernel.grid.threads}))"
        kind = f"__kernel __attribute__((intel_reqd_sub_group_size({lanes})))" if lanes > 1 else "TW_KERNEL"
        return f"{kind} {size}\nvoid {kernel.name}({', '.join(parameters)})"

    def parameter(self, buffer: Buffer, name: str, is_written: bool) -> str:
        if buffer.texture is not None:
            return f"{'__write_only' if is_written else '__read_only'} image2d_t {name}"
        element = self._stored(buffer)
        return f"__global {element}* {name}" if is_written else f"__global const {element}* restrict {name}"

    def shared(self, buffer: Buffer, name: str) -> str:
        return f"__local {self._stored(buffer)} {name}[{max(buffer.size.const, 1)}] __attribute__((aligned(16)));"

    def _stored(self, buffer: Buffer) -> str:
        return {DType.BOOL: "uchar", DType.FLOAT16: "ushort"}.get(buffer.dtype) or self.type(buffer.dtype)

    def position(self, axis: str, grid: Grid) -> str:
        if axis == "lane":
            return "get_sub_group_local_id()"
        kind = "group" if axis.startswith("block") else "local"
        dimension = "xyz".index(axis[-1])
        position = f"get_{kind}_id({dimension})"
        return f"{position} / {grid.extent('lane')}" if axis == "thread.x" and "lane" in grid.axes else position

    def barrier(self, is_global: bool) -> str:
        return f"barrier(CLK_LOCAL_MEM_FENCE{' | CLK_GLOBAL_MEM_FENCE' * is_global});"

    def report(self, status: str, code: str) -> str:
        return f"atomic_cmpxchg({status}, 0, {code});"

    def has_vector(self, dtype: DType, width: int) -> bool:
        return dtype is not DType.BOOL and width in (2, 4, 8, 16)

    def vector_type(self, dtype: DType, width: int) -> str:
        return f"{_TYPES[dtype]}{width}"

    def vector(self, dtype: DType, width: int, parts: Sequence[str]) -> str:
        return f"(({self.type(dtype, width)})({', '.join(parts)}))"

    def lane(self, vector: str, position: int) -> str:
        return f"{vector}.s{position:x}"

    def load(self, buffer: Buffer, name: str, offset: str, width: int) -> str:
        if buffer.dtype is DType.FLOAT16:
            return f"vload_half{_suffix(width)}(0, (const {_space(buffer)} half*){name} + ({offset}))"
        return f"{name}[{offset}]" if width == 1 else f"vload{width}(0, {name} + ({offset}))"

    def store(self, buffer: Buffer, name: str, offset: str, width: int, value: str) -> str:
        if buffer.dtype is DType.FLOAT16:
            return f"vstore_half{_suffix(width)}_rte({value}, 0, ({_space(buffer)} half*){name} + ({offset}));"
        return f"{name}[{offset}] = {value};" if width == 1 else f"vstore{width}({value}, 0, {name} + ({offset}));"

    def function(self, op: str, dtype: DType) -> str:
        return {"abs": "fabs", "round": "rint"}.get(op, op)

    def float_literal(self, number: float, dtype: DType) -> str:
        """A compiler turns `x * -1` and `-0.0 - x` into negations, so those two numbers can be hidden from it."""
        name = {"-1.0": "TW_MINUS_ONE", "-0.0": "TW_MINUS_ZERO"}.get(repr(float(number)))
        return super().float_literal(number, dtype) if name is None else f"(({self.type(dtype)}){name})"

    def negated(self, value: str) -> str:
        return f"TW_NEGATED({value})"

    def bitcast(self, value: str, source: DType, result: DType) -> str:
        return f"as_{self.type(result)}(({self.type(source)}){value})"

    def to_half(self, value: str) -> str:
        return f"tw_round_to_half({value})"

    def from_half(self, value: str) -> str:
        return value

    def shuffle(self, value: str, lane: str, grid: Grid) -> str:
        return f"intel_sub_group_shuffle({value}, {lane})"

    def intrinsic(self, intrinsic: Intrinsic, sums: Sequence[str], operands: Sequence[str]) -> str:
        a, b = operands
        return f"{sums[0]} = as_int(as_uint({sums[0]}) + as_uint(tw_dot4(as_char4({a}), as_char4({b}))));"

    def word(self, buffer: Buffer, name: str, offset: str, alignment: int) -> str | None:
        return f"*(const {_space(buffer)} uint*)({name} + ({offset}))" if alignment % 4 == 0 else None

    def read_texel(self, name: str, row: str, column: str) -> str:
        return f"read_imagef({name}, tw_sampler, (int2)({column}, {row}))"

    def write_texel(self, name: str, row: str, column: str, value: str) -> str:
        return f"write_imagef({name}, (int2)({column}, {row}), {value});"


def _suffix(width: int) -> str:
    return "" if width == 1 else str(width)


def _space(buffer: Buffer) -> str:
    return "__local" if buffer.scope == "shared" else "__global"
