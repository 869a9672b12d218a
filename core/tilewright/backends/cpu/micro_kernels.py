"""The built-in micro-kernels: the vector multiply-add that any CPU has, and x86's dot products of small integers.

An x86 instruction takes one word of data, which every sum shares, and a vector of weights as (columns, k).
`pmaddubsw` saturates, so it serves only small weights, and block-quantised ones, whose micro-kernels are in `blocks/`.
"""

import functools
from collections.abc import Callable, Sequence

from tilewright.backends.cpu.llvm.builder import Builder, Value, literal, vector_type
from tilewright.backends.cpu.llvm.intrinsic import VectorIntrinsic
from tilewright.ir.dtype import DType
from tilewright.ir.index import ZERO
from tilewright.target import Target
from tilewright.target.extensions import family
from tilewright.target.micro_kernel import Encoding, MicroKernel, broadcast_registers

_Emit = Callable[..., list[Value]]


def micro_kernels_for(
    target: Target,
    data: DType,
    weights: DType,
    sums: DType,
    *,
    with_instructions: bool,
    for_small_weights: bool = False,
) -> dict[str, MicroKernel]:
    """The target's micro-kernels for these types, by name and the cheapest first.

    The plain multiply-add is among them unless one of the others costs no more. Those that have a `largest_weight` are
    left out, unless the caller asks for them and checks the weights itself.
    """
    plain = multiply_add(sums)
    found: dict[str, MicroKernel] = {}
    for kernel in sorted([*target.micro_kernels, plain], key=lambda kernel: kernel.cost):
        is_allowed = not found if kernel is plain else with_instructions or kernel.instruction is None
        is_general = kernel.code_bits is None and (for_small_weights or kernel.largest_weight is None)
        if is_allowed and is_general and kernel.takes(data, weights, sums):
            found.setdefault(kernel.name, kernel)
    return found


@functools.cache
def multiply_add(sums: DType) -> MicroKernel:
    """Each row's data is broadcast, and multiplied by vectors of weights. It takes operands of any type.

    The data is widened once, since a broadcast cannot convert. Narrow weights stay narrow until they are loaded.
    """
    narrow = [dtype for dtype in DType if dtype.bytes < sums.bytes and dtype is not DType.BOOL]
    return MicroKernel(
        name="fma",
        runs_on=lambda target: True,
        data=dict.fromkeys(DType, Encoding(sums)),
        weights={dtype: Encoding(dtype if dtype in narrow else sums) for dtype in DType},
        sums=sums,
    )


def _word_by_vector(name: str, lanes: int, left: DType, right: DType, emit: _Emit) -> VectorIntrinsic:
    depth = 4 // left.bytes
    return VectorIntrinsic(
        f"{name}.{32 * lanes}.{left}",
        (left, right, DType.INT32),
        loops=(depth, lanes),
        width=depth * lanes,
        left_width=depth,
        sums=lambda lane, column: (ZERO, column),
        right=lambda lane, element: [(element // depth, element % depth)],
        sums_per_vector=lanes,
        emit=emit,
    )


def x86_with(*features: str) -> Callable[[Target], bool]:
    return lambda target: family(target.triple) == "x86_64" and set(features) <= set(target.features)


def _pmaddwd(lanes: int, llvm_name: str, *features: str) -> MicroKernel:
    """Two products of int16 for each sum: twice the work of a float's multiply-add, but the addition is apart."""

    def emit(code: Builder, sums: Sequence[Value], left: Value, right: Value) -> list[Value]:
        pairs = code.reinterpret(code.splat(code.reinterpret(left, "i32", 0), lanes), "i16", 2 * lanes)
        products = code.here("i32", lanes, code.call_text(sums[0].type, llvm_name, right, pairs))
        return [code.binary("add", sums[0], products)]

    return MicroKernel(
        name="pmaddwd",
        runs_on=x86_with(*features),
        data=dict.fromkeys([DType.INT8, DType.UINT8], Encoding(DType.INT16)),
        weights={dtype: Encoding(dtype) for dtype in (DType.INT8, DType.UINT8)},
        sums=DType.INT32,
        instruction=_word_by_vector("pmaddwd", lanes, DType.INT16, DType.INT16, emit),
        registers=lambda tile: broadcast_registers(tile) + 1,  # One more holds the products until they are added.
        cost=0.65,
    )


def _pmaddubsw(lanes: int, multiply: str, widen: str, feature: str) -> MicroKernel:
    """Four products for each sum in three instructions, where `pmaddwd` takes four.

    Pairs of products are added in int16, with saturation. Weights of 7 bits reach at most 2 * 255 * 64 = 32,640.
    """

    def emit(code: Builder, sums: Sequence[Value], left: Value, right: Value) -> list[Value]:
        data = code.reinterpret(code.splat(code.reinterpret(left, "i32", 0), lanes), "i8", 4 * lanes)
        pairs = code.here("i16", 2 * lanes, code.call_text(vector_type("i16", 2 * lanes), multiply, data, right))
        ones = code.splat(literal("i16", 1), 2 * lanes)
        return [code.binary("add", sums[0], code.here("i32", lanes, code.call_text(sums[0].type, widen, pairs, ones)))]

    return MicroKernel(
        name="pmaddubsw",
        runs_on=x86_with(feature),
        data={DType.UINT8: Encoding(DType.UINT8), DType.INT8: Encoding(DType.UINT8, offset=128)},
        weights={DType.INT8: Encoding(DType.INT8)},
        sums=DType.INT32,
        instruction=_word_by_vector("pmaddubsw", lanes, DType.UINT8, DType.INT8, emit),
        registers=lambda tile: broadcast_registers(tile) + 2,  # One holds the products, and one the ones.
        cost=0.55,
        largest_weight=64,
    )


def _vpdpwssd(lanes: int, feature: str) -> MicroKernel:
    """`pmaddwd` with its addition. It is slower than `vpdpbusd`, and serves operands that outgrow a byte."""

    def emit(code: Builder, sums: Sequence[Value], left: Value, right: Value) -> list[Value]:
        factors = [code.splat(code.reinterpret(left, "i32", 0), lanes), code.reinterpret(right, "i32", lanes)]
        text = code.call_text(sums[0].type, f"llvm.x86.avx512.vpdpwssd.{32 * lanes}", sums[0], *factors)
        return [code.here("i32", lanes, text)]

    return MicroKernel(
        name="vpdpwssd",
        runs_on=x86_with(feature),
        data=dict.fromkeys([DType.INT8, DType.UINT8], Encoding(DType.INT16)),
        weights={dtype: Encoding(dtype) for dtype in (DType.INT8, DType.UINT8)},
        sums=DType.INT32,
        instruction=_word_by_vector("vpdpwssd", lanes, DType.INT16, DType.INT16, emit),
        cost=0.5,
    )


def vpdpbusd(lanes: int, weights: DType, feature: str) -> MicroKernel:
    """Four products for each sum, of one unsigned and one signed factor. Data of the weights' sign is moved by 128."""
    data = DType.UINT8 if weights.is_signed else DType.INT8

    def emit(code: Builder, sums: Sequence[Value], left: Value, right: Value) -> list[Value]:
        factors = [code.splat(code.reinterpret(left, "i32", 0), lanes), code.reinterpret(right, "i32", lanes)]
        unsigned_first = factors if weights.is_signed else factors[::-1]
        text = code.call_text(sums[0].type, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", sums[0], *unsigned_first)
        return [code.here("i32", lanes, text)]

    return MicroKernel(
        name="vpdpbusd",
        runs_on=x86_with(feature),
        data={data: Encoding(data), weights: Encoding(data, offset=128 if weights.is_signed else -128)},
        weights={weights: Encoding(weights)},
        sums=DType.INT32,
        instruction=_word_by_vector("vpdpbusd", lanes, data, weights, emit),
        cost=0.25,
    )


X86 = (
    vpdpbusd(16, DType.INT8, "avx512vnni"),
    vpdpbusd(16, DType.UINT8, "avx512vnni"),
    vpdpbusd(8, DType.INT8, "avxvnni"),
    vpdpbusd(8, DType.UINT8, "avxvnni"),
    _vpdpwssd(16, "avx512vnni"),
    _vpdpwssd(8, "avxvnni"),
    _pmaddubsw(16, "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512", "avx512bw"),
    _pmaddubsw(8, "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd", "avx2"),
    _pmaddubsw(4, "llvm.x86.ssse3.pmadd.ub.sw.128", "llvm.x86.sse2.pmadd.wd", "ssse3"),
    _pmaddwd(16, "llvm.x86.avx512.pmaddw.d.512", "avx512bw"),
    _pmaddwd(8, "llvm.x86.avx2.pmadd.wd", "avx2"),
    _pmaddwd(4, "llvm.x86.sse2.pmadd.wd"),
)
"""The widest form of each comes first."""
