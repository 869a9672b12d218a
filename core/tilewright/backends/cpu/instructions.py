"""The x86 instructions that add a few products of small integers to each 32-bit sum of a vector.

The left operand is one word, which every sum shares. The right one is (columns, k), with k innermost.
`vpmaddubsw` is not among them, because it saturates.
"""

import functools
from collections.abc import Sequence

from tilewright.backends.cpu.llvm.builder import Builder, Value
from tilewright.backends.cpu.llvm.intrinsic import VectorIntrinsic
from tilewright.ir.dtype import DType
from tilewright.ir.index import ZERO

_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def _emit(left_dtype: DType, code: Builder, sums: Sequence[Value], left: Value, right: Value) -> list[Value]:
    (total,), lanes = sums, sums[0].lanes
    words = code.splat(code.reinterpret(left, "i32", 0), lanes)
    if left_dtype is DType.INT16:
        pairs = code.reinterpret(words, "i16", 2 * lanes)
        text = code.call_text(total.type, f"llvm.x86.{_PMADDWD[lanes]}", right, pairs)
        return [code.binary("add", total, code.here("i32", lanes, text))]
    weights = code.reinterpret(right, "i32", lanes)
    unsigned_first = [weights, words] if left_dtype.is_signed else [words, weights]
    text = code.call_text(total.type, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total, *unsigned_first)
    return [code.here("i32", lanes, text)]


@functools.cache
def _intrinsic(name: str, lanes: int, left: DType, right: DType) -> VectorIntrinsic:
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
        emit=functools.partial(_emit, left),
    )


def available(features: Sequence[str]) -> tuple[VectorIntrinsic, ...]:
    """An x86 processor's, fastest first, each at its widest."""
    lanes = 16 if "avx512bw" in features else 8 if "avx2" in features else 4
    found = [_intrinsic("pmaddwd", lanes, DType.INT16, DType.INT16)]
    if "avx512vnni" in features or "avxvnni" in features:
        lanes, pair = 16 if "avx512vnni" in features else 8, (DType.UINT8, DType.INT8)
        found[:0] = [_intrinsic("vpdpbusd", lanes, *dtypes) for dtypes in (pair, pair[::-1])]
    return tuple(found)
