"""The built-in micro-kernels for block-quantised weights. Every CPU has at least the portable one."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.backends.cpu.blocks.panels import WORD
from tilewright.backends.cpu.llvm.builder import Builder, Value, literal, vector_type
from tilewright.backends.cpu.llvm.intrinsic import VectorIntrinsic
from tilewright.backends.cpu.micro_kernels import vpdpbusd, x86_with
from tilewright.ir.dtype import DType
from tilewright.ir.index import ZERO
from tilewright.target import Target
from tilewright.target.micro_kernel import Encoding, MicroKernel


def block_kernels_for(target: Target, bits: int, group: int) -> dict[str, MicroKernel]:
    """The target's micro-kernels for codes of so many bits, of which `group` share a scale. The cheapest is first."""
    found: dict[str, MicroKernel] = {}
    suitable = (x for x in target.micro_kernels if x.code_bits is not None and x.code_bits >= bits and x.depth <= group)
    for kernel in sorted(suitable, key=lambda kernel: cost_on(kernel, target)):
        found.setdefault(kernel.name, kernel)
    return found


def cost_on(kernel: MicroKernel, target: Target) -> float:
    """A micro-kernel's time relative to float32 on a target, whose vectors may be wider than its own."""
    assert kernel.instruction is not None
    return kernel.cost * max(target.lanes(DType.INT32) / kernel.instruction.loops[-1], 1)


def _by_words(
    name: str,
    runs_on: Callable[[Target], bool],
    emit: Callable[..., list[Value]],
    *,
    lanes: int,
    words: int,
    codes: DType,
    bits: int,
    cost: float,
) -> MicroKernel:
    """A step over several words. `emit` is given each word of the data, and then each vector of the weights' words."""
    return MicroKernel(
        name=name,
        runs_on=runs_on,
        data={DType.INT8: Encoding(DType.INT8)},
        weights={codes: Encoding(codes)},
        sums=DType.INT32,
        instruction=VectorIntrinsic(
            f"{name}.{32 * lanes}.{bits}",
            (DType.INT8, codes, DType.INT32),
            loops=(WORD * words, lanes),
            width=WORD * lanes,
            left_width=WORD,
            sums=lambda lane, column: (ZERO, column),
            left=lambda lane, element: [(ZERO, element + WORD * word) for word in range(words)],
            right=lambda lane, element: [(element // WORD, element % WORD + WORD * word) for word in range(words)],
            sums_per_vector=lanes,
            emit=emit,
        ),
        cost=cost,
        code_bits=bits,
    )


def _repeated(code: Builder, word: Value, lanes: int) -> Value:
    """The four bytes of a word of data, once for each column."""
    return code.reinterpret(code.splat(code.reinterpret(word, "i32", 0), lanes), "i8", WORD * lanes)


def _portable(bits: int, words: int) -> MicroKernel:
    """Products are added up in int16 for as many words as cannot overflow it. On plain NEON that is `smlal`."""
    lanes = 4

    def products(code: Builder, word: Value, weights: Value) -> Value:
        return code.binary("mul", *(code.convert("sext", x, "i16") for x in (_repeated(code, word, lanes), weights)))

    def emit(code: Builder, sums: Sequence[Value], *operands: Value) -> list[Value]:
        pairs = zip(operands[:words], operands[words:], strict=True)
        total = code.convert("sext", code.fold("add", (products(code, *each) for each in pairs)), "i32")
        while total.lanes > lanes:
            total = code.binary("add", *(code.shuffle(total, range(first, total.lanes, 2)) for first in (0, 1)))
        return [code.binary("add", sums[0], total)]

    cost = 0.5 + 0.8 / words
    return _by_words("int16", lambda _: True, emit, lanes=lanes, words=words, codes=DType.INT8, bits=bits, cost=cost)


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
        data = _repeated(code, word, lanes)
        if codes.is_signed:
            zero = literal("i8", 0)
            if give_sign is None:
                data = code.select(code.binary("icmp slt", weights, zero), code.binary("sub", zero, data), data)
            else:
                data = call(code, "i8", WORD * lanes, give_sign, data, weights)
            weights = code.intrinsic("smax", weights, code.binary("sub", zero, weights))
        return call(code, "i16", 2 * lanes, multiply, weights, data)

    def emit(code: Builder, sums: Sequence[Value], *operands: Value) -> list[Value]:
        total = code.fold("add", (pairs(code, *each) for each in zip(operands[:words], operands[words:], strict=True)))
        ones = code.splat(literal("i16", 1), 2 * lanes)
        return [code.binary("add", sums[0], call(code, "i32", lanes, widen, total, ones))]

    cost = 0.25 + 0.25 / words + 0.15 * codes.is_signed
    return _by_words("pmaddubsw", x86_with(feature), emit, lanes=lanes, words=words, codes=codes, bits=bits, cost=cost)


BUILT_IN = (
    replace(vpdpbusd(16, DType.UINT8, "avx512vnni"), code_bits=8),
    replace(vpdpbusd(8, DType.UINT8, "avxvnni"), code_bits=8),
    *(_pmaddubsw(lanes, bits) for lanes in _BYTE_PRODUCTS for bits in range(4, 9)),
    *(_portable(bits, words) for bits, words in ((5, 8), (6, 4), (8, 2))),
)
