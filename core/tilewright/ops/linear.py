"""Matrix products. Operands are widened to `out_dtype` before they are multiplied, and 16-bit floats to float32."""

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.errors import Error
from tilewright.ir import reduction
from tilewright.ir.compute import compute, require, require_equal
from tilewright.ir.dtype import DType, DTypeLike
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size
from tilewright.ir.tensor import Tensor
from tilewright.ops.broadcast import broadcast_positions, broadcast_shapes
from tilewright.ops.definition import operator, product_dtype
from tilewright.ops.elementwise import bias_add, converted
from tilewright.ops.movement import expand_dims, squeeze, transpose


def dense(x: Tensor, w: Tensor, bias: Tensor | None = None, *, out_dtype: DTypeLike | None = None) -> Tensor:
    """(..., K) x (O, K) -> (..., O), plus a bias of (O,)."""
    dtype = product_dtype("dense", x, w, out_dtype)
    if x.ndim == 1:  # So that templates always have rows.
        return squeeze(dense(expand_dims(x, 0), w, bias, out_dtype=out_dtype), 0)
    product = _dense(x, w, dtype.widened)
    return converted(product if bias is None else bias_add(product, converted(bias, product.dtype), -1), dtype)


@operator("dense")
def _dense(x: Tensor, w: Tensor, out_dtype: DType) -> Tensor:
    if x.ndim < 1 or w.ndim != 2:
        raise Error(f"dense: it takes x (..., K) and w (O, K), got {list(x.shape)} and {list(w.shape)}")
    check = require_equal(x.shape[-1], w.shape[1], f"dense: x {list(x.shape)} and w {list(w.shape)} must share K")
    k = reduction.reduce_axis(w.shape[1], "k")

    def element(*at: Index) -> Expr:
        return reduction.sum(x[[*at[:-1], k]].astype(out_dtype) * w[at[-1], k].astype(out_dtype), over=k)

    axes = [*(f"batch{n}" for n in range(x.ndim - 2)), "row", "col"]
    return compute([*x.shape[:-1], w.shape[0]], element, name="dense", axes=axes, checks=[check], in_bounds=True)


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: DTypeLike | None = None,
) -> Tensor:
    """(I, K) x (K, J) -> (I, J), with either operand transposed first, plus a bias of (J,). Templates see `dense`."""
    product_dtype("matmul", a, b, out_dtype)
    if a.ndim != 2 or b.ndim != 2:
        raise Error(f"matmul: it takes two matrices, got {list(a.shape)} and {list(b.shape)}; see batch_matmul")
    return dense(transpose(a) if transpose_a else a, b if transpose_b else transpose(b), bias, out_dtype=out_dtype)


class BatchProduct:
    """The checked sizes of one `batch_matmul`, and the reads of its operands.

    Templates build their computes on this.
    """

    def __init__(self, operands: Sequence[Tensor], attrs: Mapping[str, Any]) -> None:
        self._a, self._b = a, b = operands
        self._flip_a = attrs["transpose_a"]
        self._flip_b = attrs["transpose_b"]
        self.dtype = attrs["out_dtype"]
        described = f"batch_matmul: {list(a.shape)} and {list(b.shape)}"
        if a.ndim < 2 or b.ndim < 2:
            raise Error(f"{described} must both be matrices, or batches of them")
        self.rows, self.depth = a.shape[-2:][:: -1 if self._flip_a else 1]
        depth, self.columns = b.shape[-2:][:: -1 if self._flip_b else 1]
        self.batch, self.checks = broadcast_shapes("batch_matmul", [a.shape[:-2], b.shape[:-2]])
        message = f"{described} must share K, but have {self.depth} and {depth}"
        self.checks.append(require_equal(self.depth, depth, message))
        self.shape = (*self.batch, self.rows, self.columns)
        if (given := attrs["out_shape"]) is not None:
            message = f"{described} give {list(self.shape)}, not {list(given)}"
            self.checks.append(require(len(given) == len(self.shape), message))
            self.checks += [require_equal(x, y, message) for x, y in zip(given, self.shape, strict=True)]

    def left(self, batch: Sequence[Index], row: Index, k: Index) -> Expr:
        return self._read(self._a, batch, (k, row) if self._flip_a else (row, k))

    def right(self, batch: Sequence[Index], k: Index, column: Index) -> Expr:
        return self._read(self._b, batch, (column, k) if self._flip_b else (k, column))

    def _read(self, operand: Tensor, batch: Sequence[Index], at: tuple[Index, Index]) -> Expr:
        return operand[*broadcast_positions(operand.shape[:-2], self.batch, batch), *at].astype(self.dtype)


def batch_matmul(
    a: Tensor,
    b: Tensor,
    *,
    transpose_a: bool = False,
    transpose_b: bool = True,
    out_shape: Sequence[Size] | None = None,
    out_dtype: DTypeLike | None = None,
) -> Tensor:
    """(..., I, K) x (..., J, K) -> (..., I, J) by default; `transpose_b=False` takes (..., K, J).

    The leading axes broadcast. `out_shape`, if given, must be the result's.
    """
    dtype = product_dtype("batch_matmul", a, b, out_dtype)
    return converted(_batch_matmul(a, b, transpose_a, transpose_b, out_shape, dtype.widened), dtype)


@operator("batch_matmul")
def _batch_matmul(
    a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool, out_shape: Sequence[Size] | None, out_dtype: DType
) -> Tensor:
    p = BatchProduct((a, b), locals())
    k = reduction.reduce_axis(p.depth, "k")

    def element(*at: Index) -> Expr:
        return reduction.sum(p.left(at[:-2], at[-2], k) * p.right(at[:-2], k, at[-1]), over=k)

    return compute(p.shape, element, name="batch_matmul", checks=p.checks, in_bounds=True)
