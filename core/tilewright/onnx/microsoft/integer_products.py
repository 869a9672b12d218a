"""Converters for the products of integers that ONNX Runtime's quantisers and its graph optimiser write."""

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.index import volume
from tilewright.ir.tensor import Tensor
from tilewright.onnx.integer_products import centred, per_column, per_row, per_tensor, requantised, scale_of_sums
from tilewright.onnx.layers import multiply_matrices
from tilewright.onnx.node import Node, converts
from tilewright.onnx.quantised import quantise_dynamically
from tilewright.ops.elementwise import converted

Quantised = tuple[Tensor, Tensor, Tensor | None]
"""Integers, their scale, and their zero point unless it is 0."""


def real_product(left: Quantised, right: Quantised, bias: Tensor | None) -> Tensor:
    """The product of two quantised operands plus a bias, in float32. The integers are multiplied exactly.

    The scales need only broadcast to the product, since the optimiser may have mistaken one operand's for the other's.
    """
    a, a_scale, a_zero = left
    b, b_scale, b_zero = right
    sums = multiply_matrices(centred(a, a_zero, per_row), centred(b, b_zero, per_column))
    a_scale, b_scale = (per_tensor(x, sums) if volume(x.shape) == 1 else x for x in (a_scale, b_scale))
    result = ops.multiply(ops.cast(sums, DType.FLOAT32), scale_of_sums(a, a_scale, b, b_scale))
    return result if bias is None else ops.add(result, converted(bias, DType.FLOAT32))


@converts("com.microsoft.MatMulIntegerToFloat")
def _matmul_to_float(node: Node) -> Tensor:
    left = node[0], node[2], node.optional(4)
    right = node[1], node[3], node.optional(5)
    return converted(real_product(left, right, node.optional(6)), node[2].dtype)


@converts("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_matmul(node: Node) -> Tensor:
    return real_product(quantise_dynamically(node[0]), (node[1], node[2], node.optional(3)), node.optional(4))


@converts("com.microsoft.MatMulInteger16")
def _matmul_int16(node: Node) -> Tensor:
    a = node[0]
    b = node[1]
    if not {a.dtype, b.dtype} <= {DType.INT16, DType.UINT16}:
        raise Error(f"its operands must be int16 or uint16, not {a.dtype} and {b.dtype}")
    dtype = DType.INT32 if DType.INT16 in (a.dtype, b.dtype) else DType.UINT32
    return multiply_matrices(ops.cast(a, dtype), ops.cast(b, dtype))


@converts("com.microsoft.QGemm")
def _gemm(node: Node) -> Tensor:
    a = node[0]
    b = node[3]
    if (a.ndim, b.ndim) != (2, 2):
        raise Error(f"its operands must be matrices, not {list(a.shape)} and {list(b.shape)}")
    a = ops.transpose(a) if node.attribute("transA", bool, False) else a
    b = ops.transpose(b) if node.attribute("transB", bool, False) else b
    sums = multiply_matrices(centred(a, node.optional(2)), centred(b, node.optional(5), per_column))
    if (bias := node.optional(6)) is not None:
        sums = ops.add(sums, bias)
    a_scale = ops.multiply(per_tensor(node[1], a), node.attribute("alpha", float, 1.0))
    scale = scale_of_sums(a, a_scale, b, per_column(node[4], b))
    if node.optional(7) is None and node.optional(8) is None:
        return ops.multiply(ops.cast(sums, DType.FLOAT32), scale)
    return requantised(sums, scale, per_tensor(node[7], sums), per_tensor(node[8], sums))
