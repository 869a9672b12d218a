"""Converters for elementwise operators and reductions."""

import functools
from collections.abc import Callable

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.tensor import Tensor
from tilewright.onnx.node import Node, converts
from tilewright.onnx.tensors import dtype_of

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": ops.abs, "Erf": ops.erf, "Exp": ops.exp, "Log": ops.log, "Neg": ops.negative, "Relu": ops.relu,
    "Sigmoid": ops.sigmoid, "Sqrt": ops.sqrt, "Tanh": ops.tanh, "Not": ops.logical_not,
    "Floor": ops.floor, "Ceil": ops.ceil, "Round": ops.round, "Softplus": ops.softplus, "Sin": ops.sin, "Cos": ops.cos,
    "IsNaN": lambda x: ops.not_equal(x, x), "Reciprocal": lambda x: ops.divide(1, x),
    "Mish": lambda x: ops.multiply(x, ops.tanh(ops.softplus(x))),
}  # fmt: skip
_BINARY = {
    "Add": ops.add, "Sub": ops.subtract, "Mul": ops.multiply, "Div": ops.divide, "Equal": ops.equal, "Less": ops.less,
    "LessOrEqual": ops.less_equal, "Greater": ops.greater, "GreaterOrEqual": ops.greater_equal, "And": ops.logical_and,
    "Or": ops.logical_or, "PRelu": ops.leaky_relu,
}  # fmt: skip
_VARIADIC = {"Sum": ops.add, "Max": ops.maximum, "Min": ops.minimum}
_REDUCTIONS = {
    "ReduceSum": ops.sum, "ReduceProd": ops.prod, "ReduceMean": ops.mean, "ReduceMax": ops.max, "ReduceMin": ops.min,
}  # fmt: skip


@converts(*_UNARY)
def _unary(node: Node) -> Tensor:
    return _UNARY[node.op_type](node[0])


@converts(*_BINARY)
def _binary(node: Node) -> Tensor:
    return _BINARY[node.op_type](node[0], node[1])


@converts(*_VARIADIC)
def _variadic(node: Node) -> Tensor:
    return functools.reduce(_VARIADIC[node.op_type], node.all_inputs())


@converts("Mod")
def _remainder(node: Node) -> Tensor:
    a, b = node[0], node[1]
    if not a.dtype.is_integer:
        raise Error(f"only integers are supported, not {a.dtype}")
    rest = ops.subtract(a, ops.multiply(ops.divide(a, b), b))
    if node.attribute("fmod", int, 0):
        return rest
    differs = ops.logical_and(ops.not_equal(rest, 0), ops.not_equal(ops.less(rest, 0), ops.less(b, 0)))
    return ops.where(differs, ops.add(rest, b), rest)  # It takes the divisor's sign.


@converts("Cast")
def _cast(node: Node) -> Tensor:
    node.ignore("saturate", "round_mode")  # They concern only 8-bit floats.
    dtype = dtype_of(node.attribute("to", int), "its result")
    return node[0] if dtype is node[0].dtype else ops.cast(node[0], dtype)


@converts("Where")
def _where(node: Node) -> Tensor:
    return ops.where(node[0], node[1], node[2])


@converts("Pow")
def _power(node: Node) -> Tensor:
    exponent = node.values(1)
    if exponent.size != 1 or exponent.ndim > node[0].ndim:
        raise Error(f"only a single constant exponent is supported, not one of shape {list(exponent.shape)}")
    return ops.power(node[0], float(exponent.item()))


@converts("Gelu")
def _gelu(node: Node) -> Tensor:
    return ops.gelu(node[0], approximate=node.attribute("approximate", str, "none") == "tanh")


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
    alpha, gamma = (
        node.attribute("alpha", float, 1.6732631921768188),
        node.attribute("gamma", float, 1.0507010221481323),
    )
    return ops.multiply(ops.elu(node[0], alpha), gamma)


@converts("HardSigmoid", "HardSwish")
def _hard_sigmoid(node: Node) -> Tensor:
    slope = node.attribute("alpha", float, 0.2) if node.op_type == "HardSigmoid" else 1 / 6
    gate = ops.clip(ops.add(ops.multiply(node[0], slope), node.attribute("beta", float, 0.5)), 0, 1)
    return gate if node.op_type == "HardSigmoid" else ops.multiply(node[0], gate)


@converts(*_REDUCTIONS)
def _reduction(node: Node) -> Tensor:
    axes = node.integers("axes", 1, since=13 if node.op_type == "ReduceSum" else 18)
    keepdims = bool(node.attribute("keepdims", int, 1))
    if node.attribute("noop_with_empty_axes", int, 0) and not axes:
        return node[0]
    return _REDUCTIONS[node.op_type](node[0], axes or None, keepdims=keepdims)


@converts("ArgMax", "ArgMin")
def _arg_extreme(node: Node) -> Tensor:
    return (ops.argmax if node.op_type == "ArgMax" else ops.argmin)(
        node[0],
        node.attribute("axis", int, 0),
        keepdims=bool(node.attribute("keepdims", int, 1)),
        last=bool(node.attribute("select_last_index", int, 0)),
    )
