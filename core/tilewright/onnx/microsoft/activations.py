"""ONNX Runtime's activation functions, on their own and as the attributes of fused operators."""

from collections.abc import Callable

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.tensor import Tensor
from tilewright.onnx.microsoft.operands import plus_bias, refuse_inputs, widened
from tilewright.onnx.node import Node, converts
from tilewright.ops.elementwise import converted


def silu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """`x * sigmoid(alpha * x)`."""
    return ops.multiply(x, ops.sigmoid(x if alpha == 1 else ops.multiply(x, alpha)))


def _hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return ops.clip(ops.add(ops.multiply(x, alpha), beta), 0, 1)


def _celu(x: Tensor, alpha: float) -> Tensor:
    return ops.where(ops.greater(x, 0), x, ops.multiply(ops.expm1(ops.divide(x, alpha)), alpha))


_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Affine": (lambda x, alpha, beta: ops.add(ops.multiply(x, alpha), beta), ("alpha", "beta")),
    "Celu": (_celu, ("alpha",)),
    "Clip": (ops.clip, ("min", "max")),
    "Elu": (ops.elu, ("alpha",)),
    "HardSigmoid": (_hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (lambda x: ops.multiply(x, _hard_sigmoid(x, 1 / 6, 0.5)), ()),
    "LeakyRelu": (ops.leaky_relu, ("alpha",)),
    "ParametricSoftplus": (
        lambda x, alpha, beta: ops.multiply(ops.softplus(ops.multiply(x, beta)), alpha),
        ("alpha", "beta"),
    ),
    "Relu": (ops.relu, ()),
    "ScaledTanh": (lambda x, alpha, beta: ops.multiply(ops.tanh(ops.multiply(x, beta)), alpha), ("alpha", "beta")),
    "Selu": (lambda x, alpha, gamma: ops.multiply(ops.elu(x, alpha), gamma), ("alpha", "gamma")),
    "Sigmoid": (ops.sigmoid, ()),
    "Softplus": (ops.softplus, ()),
    "Softsign": (lambda x: ops.divide(x, ops.add(ops.abs(x), 1)), ()),
    "Tanh": (ops.tanh, ()),
    "ThresholdedRelu": (lambda x, alpha: ops.where(ops.greater(x, alpha), x, 0), ("alpha",)),
}
"""Each function that a fused operator can name, with the names of its parameters."""


def _activation_of(node: Node) -> tuple[Callable[..., Tensor], tuple[str, ...]]:
    return _ACTIVATIONS[node.choice("activation", *_ACTIVATIONS)]


def with_listed_activation(node: Node, x: Tensor) -> Tensor:
    """Apply the activation of a fused convolution, whose parameters are in the list `activation_params`."""
    function, names = _activation_of(node)
    parameters = node.attribute("activation_params", list[float], [])
    if names and len(parameters) != len(names):
        raise Error(f"its activation_params must hold {' and '.join(names)}, not {parameters}")
    return function(x, *parameters[: len(names)])


def with_named_activation(node: Node, x: Tensor) -> Tensor:
    """Apply the activation of a fused product, whose parameters are attributes such as `activation_alpha`."""
    function, names = _activation_of(node)
    parameters = [node.attribute(f"activation_{name}", float) for name in names]
    node.ignore("activation_alpha", "activation_beta", "activation_gamma")
    return function(x, *parameters)


@converts("com.microsoft.Gelu")
def _gelu(node: Node) -> Tensor:
    return ops.gelu(node[0])


@converts("com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def _biased_gelu(node: Node) -> Tensor:
    result = ops.gelu(plus_bias(node[0], node.optional(1)), approximate=node.op_type == "FastGelu")
    return converted(result, node[0].dtype)


@converts("com.microsoft.QuickGelu")
def _quick_gelu(node: Node) -> Tensor:
    return converted(silu(widened(node[0]), node.attribute("alpha", float, 1.702)), node[0].dtype)


@converts("com.microsoft.ScaledSiLU")
def _scaled_silu(node: Node) -> Tensor:
    """The operator is defined to round after each of its steps."""
    x = node[0]
    alpha = node.attribute("alpha", float, 1.0)
    scale = node.optional(1)
    factor = alpha if scale is None else converted(ops.reshape(scale, []), x.dtype.widened)
    return silu(converted(ops.multiply(widened(x), factor), x.dtype))


@converts("com.microsoft.GatedAdd")
def _gated_add(node: Node) -> Tensor:
    refuse_inputs(node, gate_weight=3)
    return ops.add(node[0], ops.multiply(node[1], node[2]))


@converts("Affine")
def _affine(node: Node) -> Tensor:
    function, _ = _ACTIVATIONS["Affine"]
    result = function(widened(node[0]), node.attribute("alpha", float, 1.0), node.attribute("beta", float, 0.0))
    return converted(result, node[0].dtype)


@converts("ParametricSoftplus", "ScaledTanh")
def _parametric(node: Node) -> Tensor:
    function, names = _ACTIVATIONS[node.op_type]
    return converted(function(widened(node[0]), *(node.attribute(name, float) for name in names)), node[0].dtype)


@converts("Scale")
def _scale(node: Node) -> Tensor:
    return converted(ops.multiply(widened(node[0]), node.attribute("scale", float, 1.0)), node[0].dtype)
