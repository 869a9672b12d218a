"""Scalar expressions, which say what one element of a tensor is, and the functions that build and walk them.

`Expr` itself is defined in `ir.algebra`, and its docstring lists the operations.
"""

from collections.abc import Iterable, Iterator, Sequence

from tilewright.errors import Error
from tilewright.ir.algebra import (
    FALSE,
    TRUE,
    Expr,
    Memory,
    Operand,
    arithmetic,
    as_expr,
    below_zero,
    bitwise,
    compare,
    const,
    from_index,
    make,
    unify,
)
from tilewright.ir.dtype import DType
from tilewright.ir.index import Binary, Checked, Index, factors_of, is_checked

__all__ = [
    "FALSE", "TRUE", "Expr", "Memory", "Operand", "all_of", "arithmetic", "as_expr", "below_zero", "bitwise", "compare",
    "conjuncts", "const", "equal", "extreme", "from_index", "function", "load", "loads", "look_up", "make", "pick",
    "rounded", "walk", "where", "whole_power",
]  # fmt: skip


def load(memory: Memory, indices: Iterable[Index]) -> Expr:
    """The element of `memory` at `indices`. No index is checked."""
    return make("load", memory.dtype, memory, *indices)


def equal(a: Operand, b: Operand) -> Expr:
    """Whether two values are equal at run time. (`==` asks whether they are the same expression.)"""
    return compare("eq", a, b)


def where(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    """`then` if the condition holds, else `otherwise`. A condition on indices may guard a read that is out of range."""
    if not isinstance(condition, Expr) or condition.dtype is not DType.BOOL:
        raise Error(f"where needs a boolean expression, got {condition!r}; for equality use tw.equal, not '=='")
    then, otherwise = unify("where", then, otherwise)
    return make("select", then.dtype, condition, then, otherwise)


def pick(position: Index, values: Sequence[Operand]) -> Expr:
    """The value at a position in a list, chosen at run time. A position past the end gives the last value."""
    result = as_expr(values[-1] if values else 0)
    for n in reversed(range(len(values) - 1)):
        result = where(position <= n, values[n], result)
    return result


def look_up(code: Expr, codebook: Sequence[float], dtype: DType = DType.FLOAT32) -> Expr:
    """The number at position `code` of a short list, whose length is a power of two. It reads no memory."""
    choices = [const(number, dtype) for number in codebook]
    for bit in range(len(codebook).bit_length() - 1):
        is_clear = equal(code.astype(DType.INT32) & 1 << bit, 0)
        choices = [where(is_clear, *choices[n : n + 2]) for n in range(0, len(choices), 2)]
    return choices[0]


def all_of(conditions: Iterable[Expr]) -> Expr:
    result = TRUE
    for condition in conditions:
        result &= condition
    return result


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    """Split a condition into the parts that are joined by `and`."""
    if condition.op == "and":
        return (*conjuncts(condition.args[0]), *conjuncts(condition.args[1]))
    if condition.op == "not" and condition.args[0].op == "or":
        return tuple(part for side in condition.args[0].args for part in conjuncts(~side))
    return () if condition is TRUE else (condition,)


def extreme(op: str, a: Operand, b: Operand) -> Expr:
    """The minimum or the maximum of two values, as `op` says. For bools these are `and` and `or`."""
    a, b = unify(op, a, b)
    return make({"min": "and", "max": "or"}[op] if a.dtype is DType.BOOL else op, a.dtype, a, b)


def function(op: str, x: Operand) -> Expr:
    """Apply a function of one float, such as `sqrt`."""
    x = as_expr(x)
    if not x.dtype.is_float:
        raise Error(f"{op} needs a float, got {x.dtype}; convert it with .astype")
    return make(op, x.dtype, x)


def rounded(x: Expr) -> Expr:
    """The same value, in a form that does not merge into a multiply-add with whatever is later added to it."""
    return _rounded(x, {}) if x.dtype in (DType.FLOAT32, DType.FLOAT64) else x


def _rounded(x: Expr, done: dict[Expr, Expr]) -> Expr:
    """A compiler may fold a negation or a choice away, so the products behind those are rounded too."""
    if x.op == "mul":
        return make("cast", x.dtype, x)
    if x.op not in ("neg", "select"):
        return x
    if x not in done:
        done[x] = make(x.op, x.dtype, *(_rounded(arg, done) if arg.dtype is x.dtype else arg for arg in x.args))
    return done[x]


def whole_power(x: Expr, exponent: int) -> Expr:
    """Raise x to an integer power, by squaring and multiplying."""
    result = x if exponent else const(1, x.dtype)
    for bit in f"{abs(exponent):b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return 1 / result if exponent < 0 else result


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Each distinct expression under `roots`, those inside checked indices included, parents first."""
    seen: set[Expr] = set()
    pending = list(roots)[::-1]
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            if node.op not in ("const", "load", "index", "below_zero"):
                pending += node.args[::-1]
            elif is_checked(node):
                pending += [value for arg in node.args if isinstance(arg, Index) for value in _checked_values(arg)]


def _checked_values(index: Index) -> Iterator[Expr]:
    for atom, _ in index.terms:
        for factor in factors_of(atom):
            if isinstance(factor, Checked):
                yield factor.value
            elif isinstance(factor, Binary):
                yield from _checked_values(factor.a)
                yield from _checked_values(factor.b)


def loads(roots: Iterable[Expr]) -> list[Expr]:
    """Each distinct load under `roots`."""
    return [node for node in walk(roots) if node.op == "load"]
