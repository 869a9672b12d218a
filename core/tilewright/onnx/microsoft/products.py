"""ONNX Runtime's convolutions and matrix products, which have an activation, a scale or transposes fused in."""

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.tensor import Tensor
from tilewright.onnx.layers import convolve, multiply_matrices, with_bias
from tilewright.onnx.microsoft.activations import with_listed_activation, with_named_activation
from tilewright.onnx.microsoft.operands import widened, with_rank
from tilewright.onnx.microsoft.standard import as_standard
from tilewright.onnx.node import Node, converts
from tilewright.ops.elementwise import converted


def fused_convolution(node: Node, x: Tensor, w: Tensor, residual: Tensor | None) -> Tensor:
    """`activation(conv(x, w) + bias + residual)`, where the bias is the node's third input."""
    sums = with_bias(convolve(node, x, w), node.optional(2))
    if residual is not None:
        sums = ops.add(sums, widened(residual))
    return converted(with_listed_activation(node, sums), x.dtype)


@converts("com.microsoft.FusedConv")
def _fused_conv(node: Node) -> Tensor:
    return fused_convolution(node, node[0], node[1], node.optional(3))


@converts("com.microsoft.FusedGemm")
def _fused_gemm(node: Node) -> Tensor:
    return converted(with_named_activation(node, widened(as_standard(node, "Gemm"))), node[0].dtype)


@converts("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def _fused_matmul(node: Node) -> Tensor:
    a = _transposed(node, node[0], "A")
    b = _transposed(node, node[1], "B")
    alpha = node.attribute("alpha", float, 1.0)
    if alpha == 1:
        return multiply_matrices(a, b)
    # A product of 16-bit floats may be in range only once it is scaled.
    return converted(ops.multiply(multiply_matrices(widened(a), widened(b)), alpha), a.dtype)


def _transposed(node: Node, x: Tensor, letter: str) -> Tensor:
    """An operand of FusedMatMul. `transBatch` moves its first axis behind the batch, and `trans` swaps its last two."""
    order = list(range(x.ndim))
    if node.attribute(f"transBatch{letter}", bool, False):
        if x.ndim < 3:
            raise Error(f"its transBatch{letter} needs an operand with a batch, not {list(x.shape)}")
        order = [*order[1:-1], 0, order[-1]]
    if node.attribute(f"trans{letter}", bool, False):
        order[-2:] = reversed(order[-2:])
    return x if order == sorted(order) else ops.transpose(x, order)


@converts("com.microsoft.CDist")
def _distances(node: Node) -> Tensor:
    a = widened(with_rank(node[0], "A", 2))
    b = widened(with_rank(node[1], "B", 2))
    differences = ops.subtract(ops.expand_dims(a, 1), b)
    squares = ops.sum(ops.multiply(differences, differences), -1)
    is_squared = node.choice("metric", "sqeuclidean", "euclidean") == "sqeuclidean"
    return converted(squares if is_squared else ops.sqrt(squares), node[0].dtype)
