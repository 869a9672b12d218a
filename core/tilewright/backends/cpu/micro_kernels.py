"""The built-in micro-kernels: the vector multiply-add that any CPU has, and x86's dot products of small integers.

An x86 instruction takes one word of data, which every sum shares, and a vector of weights as (columns, k).
`vpmaddubsw` saturates, so it serves only block-quantised weights, whose codes are known to be small enough.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.backends.cpu.llvm.builder import Builder, Value, literal, vector_type
from tilewright.backends.cpu.llvm.intrinsic import VectorIntrinsic
from tilewright.ir.dtype import DType
from tilewright.ir.index import ZERO
from tilewright.target import Target
from tilewright.target.extensions import family
from tilewright.target.micro_kernel import Encoding, MicroKernel, broadcast_registers

_Emit = Callable[..., list[Value]]


def micro_kernels_for(
    target: Target, data: DType, weights: DType, sums: DType, *, with_instructions: bool
) -> dict[str, MicroKernel]:
    """The target's micro-kernels for these types, by name and the cheapest first.

    The plain multiply-add is among them unless one of the others costs no more.
    """
    plain = multiply_add(sums)
    found: dict[str, MicroKernel] = {}
    for kernel in sorted([*target.micro_kernels, plain], key=lambda kernel: kernel.cost):
        is_allowed = not found if kernel is plain else with_instructions or kernel.instruction is None
        if is_allowed and kernel.code_bits is None and kernel.takes(data, weights, sums):
            found.setdefault(kernel.name, kernel)
    return found


def block_kernels_for(target: Target, bits: int, group: int) -> dict[str, MicroKernel]:
    """The target's micro-kernels for codes of so many bits, of which `group` share a scale. The cheapest is first."""
    found: dict[str, MicroKernel] = {}
    for kernel in sorted(target.micro_kernels, key=lambda kernel: kernel.cost):
        if kernel.code_bits is not None and kernel.code_bits >= bits and kernel.depth <= group:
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


def _x86_with(*features: str) -> Callable[[Target], bool]:
    return lambda target: family(target.triple) == "x86_64" and set(features) <= set(target.features)


def _pmaddwd(lanes: int, llvm_name: str, *features: str) -> MicroKernel:
    """Two products of int16 for each sum: twice the work of a float's multiply-add, but the addition is apart."""

    def emit(code: Builder, sums: Sequence[Value], left: Value, right: Value) -> list[Value]:
        pairs = code.reinterpret(code.splat(code.reinterpret(left, "i32", 0), lanes), "i16", 2 * lanes)
        products = code.here("i32", lanes, code.call_text(sums[0].type, llvm_name, right, pairs))
        return [code.binary("add", sums[0], products)]

    return MicroKernel(
        name="pmaddwd",
        runs_on=_x86_with(*features),
        data=dict.fromkeys([DType.INT8, DType.UINT8], Encoding(DType.INT16)),
        weights={dtype: Encoding(dtype) for dtype in (DType.INT8, DType.UINT8)},
        sums=DType.INT32,
        instruction=_word_by_vector("pmaddwd", lanes, DType.INT16, DType.INT16, emit),
        registers=lambda tile: broadcast_registers(tile) + 1,  # One more holds the products until they are added.
        cost=0.65,
    )


def _vpdpbusd(lanes: int, weights: DType, feature: str) -> MicroKernel:
    """Four products for each sum, of one unsigned and one signed factor. Data of the weights' sign is moved by 128."""
    data = DType.UINT8 if weights.is_signed else DType.INT8

    def emit(code: Builder, sums: Sequence[Value], left: Value, right: Value) -> list[Value]:
        factors = [code.splat(code.reinterpret(left, "i32", 0), lanes), code.reinterpret(right, "i32", lanes)]
        unsigned_first = factors if weights.is_signed else factors[::-1]
        text = code.call_text(sums[0].type, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", sums[0], *unsigned_first)
        return [code.here("i32", lanes, text)]

    return MicroKernel(
        name="vpdpbusd",
        runs_on=_x86_with(feature),
        data={data: Encoding(data), weights: Encoding(data, offset=128 if weights.is_signed else -128)},
        weights={weights: Encoding(weights)},
        sums=DType.INT32,
        instruction=_word_by_vector("vpdpbusd", lanes, data, weights, emit),
        cost=0.25,
    )


_BYTE_PRODUCTS = {
    16: ("avx512bw", "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512", None),
    8: ("avx2", "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd", "llvm.x86.avx2.psign.b"),
    4: ("ssse3", "llvm.x86.ssse3.pmadd.ub.sw.128", "llvm.x86.sse2.pmadd.wd", "llvm.x86.ssse3.psign.b.128"),
}
"""For each number of lanes: the extension, and LLVM's names for `pmaddubsw`, `pmaddwd` and, if it exists, `psignb`."""


def _pmaddubsw(lanes: int, bits: int) -> MicroKernel:
    """Pairs of products are added up in int16 for as many words as cannot overflow it, and only then widened.

    Eight words of 4-bit codes reach at most 16 * 15 * 127 = 30,480, and each further bit halves the words. Codes of
    8 bits are signed, and hand their signs to the data, which leaves magnitudes of at most 128.
    """
    feature, multiply, widen, give_sign = _BYTE_PRODUCTS[lanes]
    codes = DType.INT8 if bits == 8 else DType.UINT8
    words = 1 << max(7 - bits, 0)

    def call(code: Builder, scalar: str, count: int, name: str, *operands: Value) -> Value:
        return code.here(scalar, count, code.call_text(vector_type(scalar, count), name, *operands))

    def pairs(code: Builder, word: Value, weights: Value) -> Value:
        data = code.reinterpret(code.splat(code.reinterpret(word, "i32", 0), lanes), "i8", 4 * lanes)
        if codes.is_signed:
            zero = literal("i8", 0)
            if give_sign is None:
                data = code.select(code.binary("icmp slt", weights, zero), code.binary("sub", zero, data), data)
            else:
                data = call(code, "i8", 4 * lanes, give_sign, data, weights)
            weights = code.intrinsic("smax", weights, code.binary("sub", zero, weights))
        return call(code, "i16", 2 * lanes, multiply, weights, data)

    def emit(code: Builder, sums: Sequence[Value], *operands: Value) -> list[Value]:
        total = code.fold("add", (pairs(code, *each) for each in zip(operands[:words], operands[words:], strict=True)))
        ones = code.splat(literal("i16", 1), 2 * lanes)
        return [code.binary("add", sums[0], call(code, "i32", lanes, widen, total, ones))]

    return MicroKernel(
        name="pmaddubsw",
        runs_on=_x86_with(feature),
        data={DType.INT8: Encoding(DType.INT8)},
        weights={codes: Encoding(codes)},
        sums=DType.INT32,
        instruction=VectorIntrinsic(
            f"pmaddubsw.{32 * lanes}.{bits}",
            (DType.INT8, codes, DType.INT32),
            loops=(4 * words, lanes),
            width=4 * lanes,
            left_width=4,
            sums=lambda lane, column: (ZERO, column),
            left=lambda lane, element: [(ZERO, element + 4 * word) for word in range(words)],
            right=lambda lane, element: [(element // 4, element % 4 + 4 * word) for word in range(words)],
            sums_per_vector=lanes,
            emit=emit,
        ),
        cost=(0.25 + 0.25 / words + 0.15 * codes.is_signed) * 16 / lanes,
        code_bits=bits,
    )


X86 = (
    _vpdpbusd(16, DType.INT8, "avx512vnni"),
    _vpdpbusd(16, DType.UINT8, "avx512vnni"),
    _vpdpbusd(8, DType.INT8, "avxvnni"),
    _vpdpbusd(8, DType.UINT8, "avxvnni"),
    _pmaddwd(16, "llvm.x86.avx512.pmaddw.d.512", "avx512bw"),
    _pmaddwd(8, "llvm.x86.avx2.pmadd.wd", "avx2"),
    _pmaddwd(4, "llvm.x86.sse2.pmadd.wd"),
    replace(_vpdpbusd(16, DType.UINT8, "avx512vnni"), code_bits=8),
    replace(_vpdpbusd(8, DType.UINT8, "avxvnni"), code_bits=8),
    *(_pmaddubsw(lanes, bits) for lanes in _BYTE_PRODUCTS for bits in range(4, 9)),
)
"""The widest form of each comes first."""
