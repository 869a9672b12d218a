"""Instructions for each operation on values, scalar or vector."""

import math

import numpy as np

from tilewright.backends.cpu.llvm.builder import (
    Builder,
    Value,
    literal,
    register_type,
    vector_type,
)
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr

_FLOAT_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT = {**_FLOAT_ARITHMETIC, "lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq"}
_FLOAT_INTRINSIC = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "round": "nearbyint"}
_INTEGER = {op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl")} | {"eq": "icmp eq"}
_SIGNED = {**_INTEGER, "lt": "icmp slt", "le": "icmp sle", "shr": "ashr"}
_UNSIGNED = {**_INTEGER, "lt": "icmp ult", "le": "icmp ule", "shr": "lshr"}


def apply(code: Builder, node: Expr, *operands: Value) -> Value:
    """Emit the operation of `node` on the values of its arguments."""
    source = node.args[0].dtype
    if node.op == "cast":
        return _cast(code, operands[0], source, node.dtype)
    if node.op == "bitcast":
        same = operands[0].scalar == register_type(node.dtype)
        return operands[0] if same else code.convert("bitcast", operands[0], register_type(node.dtype))
    return _float(code, node, *operands) if source.is_float else _integer(code, node.op, source.is_signed, *operands)


def constant(node: Expr) -> Value:
    """A literal. A 16-bit float is given by its bits, which is how registers hold one."""
    number = node.args[0]
    if node.dtype.widened is not node.dtype:
        number = np.array(number, node.dtype.numpy).view(np.uint16).item()
    return literal(register_type(node.dtype), number)


def _float(code: Builder, node: Expr, *operands: Value) -> Value:
    op = node.op
    a = operands[0]
    b = operands[-1]
    if op in _FLOAT:
        return code.binary(_FLOAT[op], a, b)
    if op in _FLOAT_INTRINSIC:
        return code.intrinsic(_FLOAT_INTRINSIC[op], a)
    if op == "neg":
        return code.pure(a.scalar, a.lanes, f"fneg {a}", a)
    numbers = [arg.op == "const" and not math.isnan(arg.args[0]) for arg in node.args]
    a, b = (b, a) if numbers[0] else (a, b)
    # One instruction on x86, and it keeps a NaN in `a`. Only a `b` that may be NaN costs more.
    chosen = code.select(code.binary({"max": "fcmp ogt", "min": "fcmp olt"}[op], b, a), b, a)
    return chosen if any(numbers) else code.select(code.binary("fcmp uno", b, b), b, chosen)


def _integer(code: Builder, op: str, signed: bool, *operands: Value) -> Value:
    a, b = operands[0], operands[-1]
    zero, one, ones = (literal(a.scalar, number) for number in (0, 1, -1))
    if instruction := (_SIGNED if signed else _UNSIGNED).get(op):
        return code.binary(instruction, a, b)
    if op in ("min", "max"):
        return code.intrinsic(f"{'s' if signed else 'u'}{op}", a, b)
    if op == "not":
        return code.binary("xor", a, ones)
    if op == "neg":
        return code.binary("sub", zero, a)
    if op == "abs":
        return code.intrinsic("smax", a, code.binary("sub", zero, a))
    assert op == "div"
    # The hardware traps on a zero divisor, and on the lowest integer over -1.
    by_zero = code.binary("icmp eq", b, zero)
    divisor = code.select(by_zero, one, b)
    if signed:
        negates = code.binary("icmp eq", b, ones)
        a = code.select(negates, code.binary("sub", zero, a), a)
        divisor = code.select(negates, one, divisor)
    return code.select(by_zero, zero, code.binary("sdiv" if signed else "udiv", a, divisor))


def _cast(code: Builder, value: Value, source: DType, target: DType) -> Value:
    scalar = register_type(target)
    if source is DType.FLOAT16:  # Lowering leaves only casts to and from float32, and registers hold the bits.
        return code.convert("fpext", code.convert("bitcast", value, "half"), scalar)
    if target is DType.FLOAT16:
        return code.convert("bitcast", code.convert("fptrunc", value, "half"), scalar)
    if target is DType.BOOL:
        return code.binary("fcmp une" if source.is_float else "icmp ne", value, literal(value.scalar, 0))
    if scalar == value.scalar:
        return value
    if source.is_float and target.is_float:
        return code.convert("fpext" if target.bytes > source.bytes else "fptrunc", value, scalar)
    if source.is_float and value.lanes and target in (DType.INT32, DType.INT64):
        return _saturated(code, value, target)
    if source.is_float:
        result = Value(scalar, "", value.lanes)
        name = f"llvm.fpto{'s' if target.is_signed else 'u'}i.sat.{result.suffix}.{value.suffix}"
        return code.pure(scalar, value.lanes, code.call_text(vector_type(scalar, value.lanes), name, value), value)
    if target.is_float:
        return code.convert("sitofp" if source.is_signed else "uitofp", value, scalar)
    if source is not DType.BOOL and target.bytes < source.bytes:
        return code.convert("trunc", value, scalar)
    return code.convert("sext" if source.is_signed else "zext", value, scalar)


def _saturated(code: Builder, value: Value, target: DType) -> Value:
    """Convert a vector of floats as `llvm.fptosi.sat` does, which x86 would run one lane at a time."""
    scalar = register_type(target)
    result = code.convert("fptosi", value, scalar)
    for test, limit, outcome in [
        ("fcmp oge", -float(target.lowest), target.highest),
        ("fcmp olt", float(target.lowest), target.lowest),
        ("fcmp uno", 0.0, 0),
    ]:
        result = code.select(code.binary(test, value, literal(value.scalar, limit)), literal(scalar, outcome), result)
    return result
