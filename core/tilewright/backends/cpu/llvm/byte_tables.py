"""Looks up a vector of codes in a list of up to 16 bytes by one shuffle, where `look_up` would take 15 selects."""

from collections.abc import Callable, Iterator

from tilewright.backends.cpu.llvm.builder import Builder, Value, vector_literal, vector_type
from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.target.extensions import family

_TABLE_BYTES = 16
_X86_SHUFFLES = {
    16: ("ssse3", "llvm.x86.ssse3.pshuf.b.128"),
    32: ("avx2", "llvm.x86.avx2.pshuf.b"),
    64: ("avx512bw", "llvm.x86.avx512.pshuf.b.512"),
}


def emit_byte_table(code: Builder, node: Expr, lanes: int, emit: Callable[[Expr], Value]) -> Value | None:
    """Emit a select that `look_up` made, if the processor can shuffle so many bytes. `emit` gives the codes' value."""
    shuffle = _shuffle_for(code, lanes) if node.dtype in (DType.INT8, DType.UINT8) else None
    found = shuffle and _as_look_up(node)
    if not shuffle or not found:
        return None
    position, entries = found
    positions = code.splat(emit(position & len(entries) - 1), lanes)
    table = vector_literal("i8", entries * (lanes // len(entries)))
    return code.pure("i8", lanes, code.call_text(vector_type("i8", lanes), shuffle, table, positions), positions)


def _shuffle_for(code: Builder, lanes: int) -> str | None:
    target = code.module.target
    if target is None:
        return None
    if family(target.triple) == "aarch64":
        return "llvm.aarch64.neon.tbl1.v16i8" if lanes == _TABLE_BYTES else None
    feature, name = _X86_SHUFFLES.get(lanes, (None, None))
    return name if feature in target.features else None


def _as_look_up(node: Expr) -> tuple[Expr, list[int]] | None:
    """The uint8 position and the list for which `look_up` gives just this expression."""
    position = node.args[0]
    for op in ("eq", "and", "cast"):
        if position.op != op:
            return None
        position = position.args[0]
    choices = [choice for _, choice in zip(range(_TABLE_BYTES + 1), _choices(node), strict=False)]
    if position.dtype is not DType.UINT8 or len(choices) not in (4, 16) or any(x.op != "const" for x in choices):
        return None
    entries = [choice.args[0] for choice in choices]
    return (position, entries) if expr.look_up(position, entries, node.dtype) is node else None


def _choices(node: Expr) -> Iterator[Expr]:
    if node.op == "select":
        yield from _choices(node.args[1])
        yield from _choices(node.args[2])
    else:
        yield node
