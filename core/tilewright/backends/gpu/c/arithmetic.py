"""C for each operation on values. Integers wrap, and nothing is undefined or traps."""

import math

import numpy as np

from tilewright.backends.gpu.c.dialect import Dialect
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==",
    "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>",
}  # fmt: skip


def literal(dialect: Dialect, number: float, dtype: DType) -> str:
    if dtype.widened is not dtype and dialect.type(dtype) == dialect.type(DType.UINT16):
        number = np.array(number, dtype.numpy).view(np.uint16).item()
        dtype = DType.UINT16
    if dtype is DType.BOOL:
        return "true" if number else "false"
    if not dtype.is_float:
        return _integer_literal(dialect, number, dtype)
    if not math.isfinite(number):
        name = {math.inf: "INFINITY", -math.inf: "-INFINITY"}.get(number, "NAN")
        return f"(({dialect.type(dtype)}){name})"
    return dialect.float_literal(number, dtype)


def _integer_literal(dialect: Dialect, number: float, dtype: DType) -> str:
    if dtype is DType.INT32 and number >= 0:
        return str(number)
    if number == dtype.lowest < 0:  # C would negate a positive literal, which is one too large for the type.
        return f"(({dialect.type(dtype)})({number + 1} - 1))"
    return f"(({dialect.type(dtype)})({number}{'u' if number >= 2**31 else ''}))"


def repeats_operands(node: Expr) -> bool:
    """Whether the text of an operation mentions an operand more than once, so that the operand needs a name."""
    return node.op in ("min", "max") or (node.op in ("abs", "div", "cast") and node.dtype.is_integer)


def is_rounded_product(node: Expr) -> bool:
    """Whether it is a product that must not merge into a multiply-add. `apply` then takes the product's operands."""
    return node.op == "cast" and node.args[0].op == "mul" and node.args[0].dtype is node.dtype


def takes_vectors(node: Expr) -> bool:
    """Whether an operation is written the same way for vectors of floats as for single ones."""
    is_arithmetic = node.op not in ("cast", "bitcast", "select", "shuffle") or is_rounded_product(node)
    return node.dtype in (DType.FLOAT32, DType.FLOAT64) and is_arithmetic


def apply(dialect: Dialect, node: Expr, *operands: str) -> str:
    """The text of the operation of `node`, given the text of its operands."""
    op = node.op
    source = node.args[0].dtype
    a = operands[0]
    b = operands[-1]
    if is_rounded_product(node):
        return dialect.rounded_product(a, b, source)
    if op == "cast":
        return _cast(dialect, a, source, node.dtype)
    if op == "bitcast":
        return a if dialect.type(source) == dialect.type(node.dtype) else dialect.bitcast(a, source, node.dtype)
    if op == "select":
        return f"({a} ? {operands[1]} : {b})"
    if op in ("min", "max"):
        numbers = [not source.is_float or (arg.op == "const" and not math.isnan(arg.args[0])) for arg in node.args]
        a, b = (b, a) if numbers[0] else (a, b)
        keeps_nan = "" if any(numbers) else f" || {b} != {b}"
        return f"({b} {'>' if op == 'max' else '<'} {a}{keeps_nan} ? {b} : {a})"
    if node.dtype is DType.BOOL:
        return f"(!{a})" if op == "not" else f"({a} {_INFIX[op]} {b})"
    if not source.is_float:
        return f"(({dialect.type(source)}){_integer(dialect, op, source, a, b)})"
    if op in _INFIX:
        return f"({a} {_INFIX[op]} {b})"
    return dialect.negated(a) if op == "neg" else f"{dialect.function(op, source)}({', '.join(operands)})"


def _integer(dialect: Dialect, op: str, dtype: DType, a: str, b: str) -> str:
    unsigned = f"({dialect.type(DType.UINT64 if dtype.bytes == 8 else DType.UINT32)})"
    negated = f"({dialect.type(dtype)})(0 - {unsigned}{a})"
    if op in ("add", "sub", "mul", "shl"):
        return f"({unsigned}{a} {_INFIX[op]} {unsigned}{b})"
    if op == "div":
        by_minus_one = f"{b} == -1 ? {negated} : " if dtype.is_signed else ""
        return f"({b} == 0 ? 0 : {by_minus_one}{a} / {b})"
    if op in _INFIX:
        return f"({a} {_INFIX[op]} {b})"
    return {"not": f"~{a}", "neg": negated, "abs": f"({a} < 0 ? {negated} : {a})"}[op]


def _cast(dialect: Dialect, value: str, source: DType, result: DType) -> str:
    if result is DType.FLOAT16:
        return dialect.to_half(value)
    if source is DType.FLOAT16:
        return dialect.from_half(value)
    if result is DType.BOOL:
        return f"({value} != 0)"
    plain = f"(({dialect.type(result)}){value})"
    if not source.is_float or result.is_float:
        return plain
    low, high = (literal(dialect, edge, result) for edge in (result.lowest, result.highest))
    floor, ceiling = (literal(dialect, float(edge), source) for edge in (result.lowest, result.highest + 1))
    zero = literal(dialect, 0, result)
    return f"({value} >= {ceiling} ? {high} : {value} > {floor} ? {plain} : {value} == {value} ? {low} : {zero})"
