"""The instructions that multiply bytes, each as a small matrix product whose operands fill one register.

An operand is (rows or columns, k), with k innermost. The sums are 32 bits, row by row.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import tilewright as tw
from tilewright.plugin.llvm import Builder, Value, VectorIntrinsic

_Signs = tuple[bool, bool]
"""Whether the left operand is signed, and whether the right one is."""


def _widening(signs: _Signs, code: Builder, sums: Sequence[Value], left: Value, right: Value) -> list[Value]:
    """Plain NEON: `smlal` by lane, on operands widened to 16 bits. Its k is outermost, so that no lanes need moving."""
    pairs = zip((left, right), signs, strict=True)
    # LLVM would widen straight to 32 bits, and multiply at half the rate, if it could see through.
    wide = (code.convert("sext" if signed else "zext", operand, "i16") for operand, signed in pairs)
    left, right = (code.pure("i16", 8, f"freeze {operand}", operand) for operand in wide)
    totals = list(sums)
    for k, row in itertools.product(range(2), range(4)):
        factors = code.shuffle(right, range(4 * k, 4 * k + 4)), code.shuffle(left, [4 * k + row] * 4)
        product = code.binary("mul", *(code.convert("sext", factor, "i32") for factor in factors))
        totals[row] = code.binary("add", totals[row], product)
    return totals


def _dot(signs: _Signs, code: Builder, sums: Sequence[Value], left: Value, right: Value) -> list[Value]:
    """`sdot` by element, once for each row."""
    words = code.reinterpret(left, "i32", 4)
    rows = (code.reinterpret(code.shuffle(words, [row] * 4), "i8", 16) for row in range(4))
    return [_call(code, "dot", signs, total, right, row) for total, row in zip(sums, rows, strict=True)]


def _matrix(signs: _Signs, code: Builder, sums: Sequence[Value], left: Value, right: Value) -> list[Value]:
    return [_call(code, "mmla", signs, sums[0], left, right)]


def _call(code: Builder, name: str, signs: _Signs, *arguments: Value) -> Value:
    prefix = {(True, True): "s", (False, False): "u", (False, True): "us"}[signs]
    return code.here("i32", 4, code.call_text("<4 x i32>", f"llvm.aarch64.neon.{prefix}{name}.v4i32.v16i8", *arguments))


_SAME = [(True, True), (False, False)]
_KINDS: dict[str, tuple[str | None, int, int, Callable[..., list[Value]], list[_Signs]]] = {
    "smmla": ("i8mm", 2, 8, _matrix, [*_SAME, (False, True)]),
    "sdot": ("dotprod", 4, 4, _dot, _SAME),
    "neon": (None, 4, 2, _widening, [*_SAME, (False, True), (True, False)]),
}
"""Fastest first: the feature that it needs, its rows (and as many columns), its k, its emitter, and what it takes."""


@functools.cache
def _intrinsic(kind: str, signs: _Signs) -> VectorIntrinsic:
    _, side, depth, emit, _ = _KINDS[kind]
    left, right = (tw.DType("int8" if signed else "uint8") for signed in signs)

    def fragment(lane: tw.Index, element: tw.Index) -> list[tuple[tw.Index, tw.Index]]:
        return [(element % side, element // side) if kind == "neon" else (element // depth, element % depth)]

    return VectorIntrinsic(
        f"{kind}.{left}.{right}",
        (left, right, tw.DType("int32")),
        loops=(depth, side, side),
        width=side * depth,
        sums=lambda lane, row, column: (row, column),
        left=fragment,
        right=fragment,
        sums_per_vector=4,
        emit=functools.partial(emit, signs),
    )


def available(features: Sequence[str]) -> tuple[VectorIntrinsic, ...]:
    kinds = ((kind, takes) for kind, (feature, *_, takes) in _KINDS.items() if feature is None or feature in features)
    return tuple(_intrinsic(kind, signs) for kind, takes in kinds for signs in takes)
