"""Expressions of quantised models for which x86 has instructions that LLVM does not find by itself.

Each is written in portable arithmetic, and is recognised by building it again from its operands.
"""

from collections.abc import Callable

from tilewright.backends.cpu.llvm.builder import Builder, Value, literal, vector_type
from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ops.quantisation import BYTES, dot_of_words, saturated
from tilewright.target import Target
from tilewright.target.extensions import family

_Emit = Callable[[Expr], Value]
_PMADDWD = {
    4: (None, "llvm.x86.sse2.pmadd.wd"),
    8: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}
_ABOVE_ANY_BYTE = 1024.0


def packs_bytes(target: Target) -> bool:
    """Whether floats become bytes by saturating packs, which take two vectors at once. AVX-512 narrows one as fast."""
    return "avx2" in target.features and "avx512bw" not in target.features


def word_depths(target: Target, lanes: int) -> list[int]:
    """The numbers of parts for which one instruction does `dot_of_words` on so many lanes, the largest first."""
    if family(target.triple) != "x86_64" or lanes not in _PMADDWD or _PMADDWD[lanes][0] not in (None, *target.features):
        return []
    has_vnni = "avx512vnni" in target.features or ("avxvnni" in target.features and lanes < 16)
    return [4, 2] if has_vnni else [2]


def emit_saturated(code: Builder, node: Expr, lanes: int, emit: _Emit) -> Value | None:
    """Emit what `saturated` made as a conversion and two packs, if it gives bytes and the processor gains by that.

    The conversion turns NaN, and all that is too low for it, into the lowest integer. So only the top needs a clamp.
    """
    target = code.module.target
    is_suited = target is not None and packs_bytes(target) and lanes in (8, 16) and node.dtype in BYTES
    found = _as_saturated(node) if is_suited else None
    if found is None:
        return None
    steps, zero = map(emit, found)
    top = literal("float", _ABOVE_ANY_BYTE)
    steps = code.splat(code.select(code.binary("fcmp olt", top, steps), top, steps), lanes)
    parts = [code.shuffle(steps, range(first, first + 8)) for first in range(0, lanes, 8)]
    parts = [code.pure("i32", 8, code.call_text("<8 x i32>", "llvm.x86.avx.cvt.ps2dq.256", x), x) for x in parts]
    whole = code.shuffle(parts[0], range(lanes), parts[-1])
    zero = code.convert("sext" if node.dtype.is_signed else "zext", zero, "i16")
    moved = code.intrinsic("sadd.sat", _narrowed(code, whole, DType.INT16), code.splat(zero, lanes))
    return _narrowed(code, moved, node.dtype)


def _narrowed(code: Builder, value: Value, dtype: DType) -> Value:
    """LLVM makes a pack of this."""
    value = code.intrinsic("smax", value, literal(value.scalar, dtype.lowest))
    value = code.intrinsic("smin", value, literal(value.scalar, dtype.highest))
    return code.convert("trunc", value, f"i{8 * dtype.bytes}")


def _as_saturated(node: Expr) -> tuple[Expr, Expr] | None:
    """The steps and the zero point for which `saturated` gives just this expression."""
    if node.op != "cast" or node.args[0].dtype is not DType.INT32:
        return None
    bits, point = node.args[0].args if node.args[0].op == "add" else (node.args[0], expr.const(0, DType.INT32))
    steps = _descend(bits, ("bitcast", 0), ("add", 0), ("select", 1), ("select", 1))
    if point.op == "const" and node.dtype.lowest <= point.args[0] <= node.dtype.highest:
        zero: Expr | None = expr.const(point.args[0], node.dtype)
    else:
        zero = _descend(point, ("cast", 0))
    if steps is None or zero is None or steps.dtype is not DType.FLOAT32 or zero.dtype is not node.dtype:
        return None
    return (steps, zero) if saturated(steps, zero) is node else None


def emit_dot_of_words(code: Builder, node: Expr, lanes: int, emit: _Emit) -> Value | None:
    """Emit the sum of an int32 and a `dot_of_words` as `vpdpbusd`, or by `pmaddwd`, if the processor has that."""
    total, products = node.args
    found = _as_dot_of_words(products)
    if found is None or code.module.target is None or found[2] not in word_depths(code.module.target, lanes):
        return None
    data, weights, parts = found
    sums, *words = (code.splat(emit(x), lanes) for x in (total, data, weights))
    result = vector_type("i32", lanes)
    if parts == 4:
        return code.here("i32", lanes, code.call_text(result, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", sums, *words))
    pairs = (code.reinterpret(word, "i16", 2 * lanes) for word in words)
    return code.binary("add", sums, code.here("i32", lanes, code.call_text(result, _PMADDWD[lanes][1], *pairs)))


def _as_dot_of_words(node: Expr) -> tuple[Expr, Expr, int] | None:
    """The arguments for which `dot_of_words` gives just this expression. Its first term has the words' top parts."""
    weights = _descend(node, ("add", 0), ("mul", 1), ("shr", 0))
    if weights is None:
        return None
    for parts, mask in ((2, []), (4, [("and", 0)])):
        data = _descend(node, ("add", 0), ("mul", 0), *mask, ("shr", 0))
        if data is not None and dot_of_words(data, weights, parts) is node:
            return data, weights, parts
    return None


def _descend(node: Expr, *path: tuple[str, int]) -> Expr | None:
    """Follow a path of operations, taking the given argument of each. None if another operation is met."""
    for op, position in path:
        if node.op != op:
            return None
        node = node.args[position]
    return node
