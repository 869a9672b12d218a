"""The operators that ONNX Runtime's optimiser writes for diffusion models. Only its GPU providers run them."""

from tilewright import ops
from tilewright.ir.index import as_index
from tilewright.ir.tensor import Tensor
from tilewright.onnx.microsoft.activations import silu
from tilewright.onnx.microsoft.operands import plus_bias, positive_attribute, widened, with_rank
from tilewright.onnx.microsoft.standard import as_standard
from tilewright.onnx.node import Node, converts
from tilewright.ops.elementwise import as_vector, converted


def _channels_first(x: Tensor) -> Tensor:
    return ops.transpose(x, [0, -1, *range(1, x.ndim - 1)])


def _channels_last(x: Tensor) -> Tensor:
    return ops.transpose(x, [0, *range(2, x.ndim), 1])


@converts("com.microsoft.NhwcConv")
def _channels_last_convolution(node: Node) -> Tensor:
    x, w = (_channels_first(with_rank(node[n], name, 3, 4, 5)) for n, name in enumerate(["input", "weights"]))
    return _channels_last(as_standard(node, "Conv", [x, w, node.optional(2)]))


@converts("com.microsoft.GroupNorm", "com.microsoft.SkipGroupNorm")
def _group_norm(node: Node) -> tuple[Tensor, Tensor]:
    """The second result is the sum that was normalised."""
    x = with_rank(node[0], "input", 4)
    is_channels_last = node.attribute("channels_last", bool, True)
    total = widened(_channels_first(x) if is_channels_last else x)
    if node.op_type == "SkipGroupNorm":
        skip = widened(with_rank(node[3], "skip", 2, 4))
        if skip.ndim == 2:
            skip = ops.expand_dims(skip, [2, 3])
        elif is_channels_last:
            skip = _channels_first(skip)
        total = ops.add(total, skip)
        if (bias := node.optional(4)) is not None:
            total = ops.bias_add(total, widened(bias))
    normalised = ops.group_norm(
        total, positive_attribute(node, "groups"), epsilon=node.attribute("epsilon", float, 1e-5)
    )
    result = ops.bias_add(ops.multiply(normalised, as_vector(widened(node[1]), total.shape[1], 3)), widened(node[2]))
    if node.choice("activation", 0, 1):
        result = silu(result)

    def as_given(image: Tensor) -> Tensor:
        return converted(_channels_last(image) if is_channels_last else image, x.dtype)

    return as_given(result), as_given(total)


@converts("com.microsoft.BiasAdd")
def _bias_add(node: Node) -> Tensor:
    return converted(ops.add(plus_bias(node[0], node[1]), widened(node[2])), node[0].dtype)


@converts("com.microsoft.BiasSplitGelu")
def _bias_split_gelu(node: Node) -> Tensor:
    biased = plus_bias(node[0], node[1])
    values, gates = ops.split(biased, [as_index(biased.shape[-1]) // 2] * 2, -1)
    return converted(ops.multiply(values, ops.gelu(gates)), node[0].dtype)
