"""Converters for elementwise operators."""

import functools
import math
from collections.abc import Callable

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.index import volume
from tilewright.ir.tensor import Tensor
from tilewright.onnx.node import Node, converts
from tilewright.ops.numbers import bit_logic, shift

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": ops.abs, "Erf": ops.erf, "Exp": ops.exp, "Log": ops.log, "Neg": ops.negative, "Relu": ops.relu,
    "Sigmoid": ops.sigmoid, "Sqrt": ops.sqrt, "Tanh": ops.tanh, "Not": ops.logical_not,
    "Floor": ops.floor, "Ceil": ops.ceil, "Round": ops.round, "Softplus": ops.softplus, "Sin": ops.sin, "Cos": ops.cos,
    "Tan": ops.tan, "Asin": ops.asin, "Acos": ops.acos, "Atan": ops.atan, "Sinh": ops.sinh, "Cosh": ops.cosh,
    "Asinh": ops.asinh, "Acosh": ops.acosh, "Atanh": ops.atanh, "Expm1": ops.expm1, "Log1p": ops.log1p,
    "IsNaN": lambda x: ops.not_equal(x, x), "Reciprocal": lambda x: ops.divide(1, x),
    "Mish": lambda x: ops.multiply(x, ops.tanh(ops.softplus(x))),
    "Sign": lambda x: ops.where(ops.greater(x, 0), 1, ops.where(ops.less(x, 0), -1, x) if x.dtype.is_signed else x),
    "BitwiseNot": lambda x: bit_logic(x, -1 if x.dtype.is_signed else int(x.dtype.highest), "xor"),
}  # fmt: skip
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": ops.add, "Sub": ops.subtract, "Mul": ops.multiply, "Div": ops.divide, "Equal": ops.equal, "Less": ops.less,
    "LessOrEqual": ops.less_equal, "Greater": ops.greater, "GreaterOrEqual": ops.greater_equal, "And": ops.logical_and,
    "Or": ops.logical_or, "PRelu": ops.leaky_relu, "Xor": ops.not_equal,
    **{f"Bitwise{op.capitalize()}": functools.partial(bit_logic, op=op) for op in ("and", "or", "xor")},
}  # fmt: skip
_VARIADIC = {"Sum": ops.add, "Max": ops.maximum, "Min": ops.minimum}


@converts(*_UNARY)
def _unary(node: Node) -> Tensor:
    return _UNARY[node.op_type](node[0])


@converts(*_BINARY)
def _binary(node: Node) -> Tensor:
    return _BINARY[node.op_type](node[0], node[1])


@converts(*_VARIADIC)
def _variadic(node: Node) -> Tensor:
    return functools.reduce(_VARIADIC[node.op_type], node.all_inputs())


@converts("Mean")
def _mean(node: Node) -> Tensor:
    terms = node.all_inputs()
    return ops.divide(functools.reduce(ops.add, terms), len(terms))


@converts("Mod")
def _remainder(node: Node) -> Tensor:
    return ops.remainder(node[0], node[1], truncated=bool(node.choice("fmod", 0, 1)))


@converts("BitShift")
def _shift(node: Node) -> Tensor:
    if (direction := node.attribute("direction", str)) not in ("LEFT", "RIGHT"):
        raise Error(f"its direction must be one of LEFT, RIGHT, not '{direction}'")
    return shift(node[0], node[1], left=direction == "LEFT")


@converts("IsInf")
def _is_infinite(node: Node) -> Tensor:
    # Nothing equals NaN.
    high = math.inf if node.attribute("detect_positive", bool, True) else math.nan
    low = -math.inf if node.attribute("detect_negative", bool, True) else math.nan
    return ops.logical_or(ops.equal(node[0], high), ops.equal(node[0], low))


@converts("Where")
def _where(node: Node) -> Tensor:
    return ops.where(node[0], node[1], node[2])


@converts("Pow")
def _power(node: Node) -> Tensor:
    x, exponent = node[0], node[1]
    if node.is_constant(1) and volume(exponent.shape) == 1 and exponent.ndim <= x.ndim:
        value = float(node.values(1).item())
        if abs(value) <= 2**16 and (x.dtype.is_float or (value.is_integer() and value >= 0)):
            return ops.power(x, value)
    return ops.power(x, exponent)


@converts("Gelu")
def _gelu(node: Node) -> Tensor:
    return ops.gelu(node[0], approximate=node.choice("approximate", "none", "tanh") == "tanh")


@converts("Clip")
def _clip(node: Node) -> Tensor:
    if node.opset < 11:
        return ops.clip(node[0], node.attribute("min", float, None), node.attribute("max", float, None))
    return ops.clip(node[0], node.optional(1), node.optional(2))


@converts("LeakyRelu")
def _leaky_relu(node: Node) -> Tensor:
    return ops.leaky_relu(node[0], node.attribute("alpha", float, 0.01))


@converts("Elu")
def _elu(node: Node) -> Tensor:
    return ops.elu(node[0], node.attribute("alpha", float, 1.0))


@converts("Selu")
def _selu(node: Node) -> Tensor:
    unscaled = ops.elu(node[0], node.attribute("alpha", float, 1.6732631921768188))
    return ops.multiply(unscaled, node.attribute("gamma", float, 1.0507010221481323))


@converts("HardSigmoid", "HardSwish")
def _hard_sigmoid(node: Node) -> Tensor:
    slope = node.attribute("alpha", float, 0.2) if node.op_type == "HardSigmoid" else 1 / 6
    gate = ops.clip(ops.add(ops.multiply(node[0], slope), node.attribute("beta", float, 0.5)), 0, 1)
    return gate if node.op_type == "HardSigmoid" else ops.multiply(node[0], gate)
