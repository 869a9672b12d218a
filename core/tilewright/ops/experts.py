"""The products of a mixture of experts, in which each row is multiplied by the matrix of the expert chosen for it."""

from tilewright.errors import Error
from tilewright.ir import reduction
from tilewright.ir.compute import compute, require, require_shape
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, as_index
from tilewright.ir.tensor import Tensor
from tilewright.ops.broadcast import broadcast_positions
from tilewright.ops.definition import operator
from tilewright.ops.indexing import checked_position

_NO_SUCH_EXPERT = "the number of an expert is out of range"


@operator()
def dense_by_expert(x: Tensor, w: Tensor, experts: Tensor) -> Tensor:
    """(T, C or 1, K) x (E, O, K) -> (T, C, O), where `experts` is (T, C) and holds each token's choices among E."""
    tokens, choices = experts.shape
    count, outputs, depth = w.shape
    checks = require_shape(x.shape, [tokens, 1 if x.shape[1] == 1 else choices, depth], "the input of the experts")
    k = reduction.reduce_axis(depth, "k")

    def element(token: Index, choice: Index, output: Index) -> Expr:
        expert = checked_position(experts[token, choice], count, _NO_SUCH_EXPERT)
        row = broadcast_positions(x.shape[:2], experts.shape, [token, choice])
        return reduction.sum(x[*row, k] * w[expert, output, k].astype(x.dtype), over=k)

    return compute([tokens, choices, outputs], element, name="experts", checks=checks, in_bounds=True)


@operator()
def packed_dense_by_expert(
    x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None, experts: Tensor, bits: int
) -> Tensor:
    """`dense_by_expert` for weights of 2, 4 or 8 bits, which are decoded as they are read.

    `packed` is (E, O, bytes) of uint8, and the first weight of a byte is in its lowest bits. A weight is
    `(code - zero) * scale`. The scales and the zeros are (E, O, blocks), and a zero is `2 ** (bits - 1)` by default.
    """
    if bits not in (2, 4, 8) or packed.dtype is not DType.UINT8:
        raise Error(f"the experts' weights must be uint8 that hold 2, 4 or 8 bits each, not {bits} in {packed.dtype}")
    tokens, choices = experts.shape
    count, outputs, row_bytes = packed.shape
    per_byte = 8 // bits
    blocks = scales.shape[2]
    block_bytes = as_index(row_bytes) // blocks
    shape = [tokens, 1 if x.shape[1] == 1 else choices, row_bytes * per_byte]
    checks = require_shape(x.shape, shape, "the input of the experts")
    checks += require_shape(scales.shape, [count, outputs, blocks], "the scales of the experts")
    checks += [] if zeros is None else require_shape(zeros.shape, scales.shape, "the zero points of the experts")
    checks.append(require(as_index(row_bytes) % blocks < 1, f"{row_bytes} bytes cannot be cut into {blocks} blocks"))

    def by_place(token: Index, choice: Index, place: Index, byte: Index) -> Expr:
        return x[token, choice, byte * per_byte + place]

    # The inputs for one place in each byte lie side by side, so that a vector of bytes meets a vector of inputs.
    inputs = compute([*shape[:2], per_byte, row_bytes], by_place, name="experts.inputs", checks=checks, in_bounds=True)
    block = reduction.reduce_axis(blocks, "block")
    within = reduction.reduce_axis(block_bytes, "byte")

    def element(token: Index, choice: Index, output: Index) -> Expr:
        expert = checked_position(experts[token, choice], count, _NO_SUCH_EXPERT)
        row = broadcast_positions(x.shape[:2], experts.shape, [token, choice])
        byte = block * block_bytes + within
        codes = packed[expert, output, byte].astype(DType.UINT32)
        zero = 2 ** (bits - 1) if zeros is None else zeros[expert, output, block].astype(x.dtype)

        def term(place: int) -> Expr:
            code = (codes / 2 ** (bits * place)) & (2**bits - 1)
            return inputs[*row, place, byte] * (code.astype(DType.INT32).astype(x.dtype) - zero)

        terms = sum(map(term, range(1, per_byte)), term(0))
        return reduction.sum(terms * scales[expert, output, block].astype(x.dtype), over=[block, within])

    return compute([tokens, choices, outputs], element, name="experts", checks=checks, in_bounds=True)
