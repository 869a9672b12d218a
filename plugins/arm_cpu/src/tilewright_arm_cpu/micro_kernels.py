"""ARM's micro-kernels: the multiply-add by lane for floats, and three ways to multiply 8-bit integers.

Each of those three is a small matrix product whose operands fill one register. An operand is (rows or columns, k),
with k innermost unless it says otherwise. The sums are 32 bits, row by row. For block-quantised weights, `sdot`
and `smmla` each have a form that takes 16 terms of four columns, in words of four terms, so both read one packed copy.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import tilewright as tw
from tilewright.plugin.cpu import Encoding, MicroKernel, RegisterTile, multiply_add
from tilewright.plugin.llvm import Builder, Value, VectorIntrinsic
from tilewright_arm_cpu.target import ARMTarget

_Signs = tuple[bool, bool]
"""Whether the left operand is signed, and whether the right one is."""
_SAME_SIGNS = [(True, True), (False, False)]


def _by_lane(dtype: tw.DType, registers: int, is_in_order: bool) -> MicroKernel:
    """Each multiply-add takes its data from one lane of a vector, which holds a few steps of a row.

    A broadcast from memory would occupy the vector unit, which the multiply-adds need. With only 16 registers, there
    is room for half a vector for each row.
    """
    lanes = 16 // dtype.bytes

    def runs_on(target: tw.Target) -> bool:
        if not isinstance(target, ARMTarget):
            return False
        return min(target.vector_registers, 32) == registers and target.is_in_order == is_in_order

    def registers_for(tile: RegisterTile) -> int:
        data = tile.rows if tile.lane_steps == 1 else math.ceil(tile.rows * tile.lane_steps / lanes)
        weights = tile.vectors if tile.rows > 1 else 1
        return tile.rows * tile.vectors + data + weights + 2

    def cycles(tile: RegisterTile) -> float:
        """A core that runs in order cannot load while it multiplies."""
        loads = tile.rows / tile.lane_steps + tile.vectors
        return max(tile.rows * tile.vectors / 2, 4) + loads * (0.6 if is_in_order else 0.2)

    return replace(
        multiply_add(dtype),
        name="fmla",
        runs_on=runs_on,
        lane_steps=lanes * registers // 32,
        registers=registers_for,
        cycles=cycles,
    )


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


def _int8(
    name: str,
    signs: _Signs,
    emit: Callable[..., list[Value]],
    *,
    side: int,
    depth: int,
    cost: float,
    feature: str | None = None,
    is_widened: bool = False,
) -> MicroKernel:
    """An instruction for `side` rows by as many columns. Operands that are widened have k outermost."""
    left, right = (tw.DType("int8" if signed else "uint8") for signed in signs)

    def fragment(lane: tw.Index, element: tw.Index) -> list[tuple[tw.Index, tw.Index]]:
        return [(element % side, element // side) if is_widened else (element // depth, element % depth)]

    def operands(tile: RegisterTile) -> int:
        return (tile.rows + 4 * tile.vectors) // side

    return MicroKernel(
        name=name,
        runs_on=lambda target: isinstance(target, ARMTarget) and feature in (None, *target.features),
        data={left: Encoding(left)},
        weights={right: Encoding(right)},
        sums=tw.DType.INT32,
        instruction=VectorIntrinsic(
            f"{name}.{left}.{right}",
            (left, right, tw.DType.INT32),
            loops=(depth, side, side),
            width=side * depth,
            sums=lambda lane, row, column: (row, column),
            left=fragment,
            right=fragment,
            sums_per_vector=4,
            emit=functools.partial(emit, signs),
        ),
        registers=lambda tile: tile.rows * tile.vectors + operands(tile) * (2 if is_widened else 1),
        cycles=lambda tile: max(tile.rows * tile.vectors / 2, 4) + 0.4 * operands(tile) + 1,  # The loop takes one.
        cost=cost,
    )


def _dot_of_words(code: Builder, sums: Sequence[Value], row: Value, *words: Value) -> list[Value]:
    """`sdot` by element, once for each word of a row's 16 terms."""
    total = sums[0]
    for position, weights in enumerate(words):
        data = code.shuffle(code.reinterpret(row, "i32", 4), [position] * 4)
        total = _call(code, "dot", (True, True), total, weights, code.reinterpret(data, "i8", 16))
    return [total]


def _matrix_of_words(code: Builder, sums: Sequence[Value], *operands: Value) -> list[Value]:
    """`smmla` for two rows. It takes eight terms of two rows or columns, so pairs of operands are interleaved first.

    The weights are interleaved once for all the rows, and LLVM cancels the shuffles of the sums between instructions.
    """
    first_row, second_row, *words = (code.reinterpret(operand, "i32", 4) for operand in operands)
    low_halves = [0, 1, 4, 5]
    high_halves = [2, 3, 6, 7]
    squares = [code.shuffle(sums[0], halves, sums[1]) for halves in (low_halves, high_halves)]
    for half, terms in enumerate((low_halves, high_halves)):
        rows = code.reinterpret(code.shuffle(first_row, terms, second_row), "i8", 16)
        for pair, order in enumerate(([0, 4, 1, 5], [2, 6, 3, 7])):
            columns = code.reinterpret(code.shuffle(words[2 * half], order, words[2 * half + 1]), "i8", 16)
            squares[pair] = _call(code, "mmla", (True, True), squares[pair], rows, columns)
    return [code.shuffle(squares[0], halves, squares[1]) for halves in (low_halves, high_halves)]


def _for_blocks(name: str, feature: str, emit: Callable[..., list[Value]], *, rows: int, cost: float) -> MicroKernel:
    """An instruction for block-quantised weights, whose codes are unpacked to int8."""
    int8 = tw.DType.INT8

    def place_of_sum(lane: tw.Index, *at: tw.Index) -> tuple[tw.Index, tw.Index]:
        return at[0] if rows > 1 else lane * 0, at[-1]

    return MicroKernel(
        name=name,
        runs_on=lambda target: isinstance(target, ARMTarget) and feature in target.features,
        data={int8: Encoding(int8)},
        weights={int8: Encoding(int8)},
        sums=tw.DType.INT32,
        instruction=VectorIntrinsic(
            f"{name}.words",
            (int8, int8, tw.DType.INT32),
            loops=(16, rows, 4) if rows > 1 else (16, 4),
            width=16,
            sums=place_of_sum,
            left=lambda lane, element: [(lane * 0 + row, element) for row in range(rows)],
            right=lambda lane, element: [(element // 4, element % 4 + 4 * word) for word in range(4)],
            sums_per_vector=4,
            emit=emit,
        ),
        cost=cost,
        code_bits=8,
    )


ALL = (
    *itertools.starmap(_by_lane, itertools.product([tw.DType.FLOAT32, tw.DType.FLOAT64], [16, 32], [False, True])),
    *(
        _int8("smmla", signs, _matrix, side=2, depth=8, cost=0.125, feature="i8mm")
        for signs in [*_SAME_SIGNS, (False, True)]
    ),
    *(_int8("sdot", signs, _dot, side=4, depth=4, cost=0.25, feature="dotprod") for signs in _SAME_SIGNS),
    _for_blocks("smmla", "i8mm", _matrix_of_words, rows=2, cost=0.2),
    _for_blocks("sdot", "dotprod", _dot_of_words, rows=1, cost=0.25),
    # Plain NEON multiplies no more integers at once than floats, but it loads less.
    *(
        _int8("neon", signs, _widening, side=4, depth=2, cost=0.9, is_widened=True)
        for signs in [*_SAME_SIGNS, (False, True), (True, False)]
    ),
)
