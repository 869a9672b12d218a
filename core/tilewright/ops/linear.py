"""Matrix products."""

from tilewright.errors import Error
from tilewright.ir import reduction
from tilewright.ir.compute import compute, require_equal
from tilewright.ir.dtype import DType, DTypeLike, as_dtype
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import operator, require_same_dtype, require_tensors
from tilewright.ops.elementwise import add


def dense(x: Tensor, w: Tensor, bias: Tensor | None = None, *, out_dtype: DTypeLike | None = None) -> Tensor:
    """(..., K) x (O, K) -> (..., O), plus a bias of (O,). Operands are widened before they are multiplied."""
    require_tensors("dense", x=x, w=w)
    if out_dtype is None:
        require_same_dtype("dense", x, w)
    product = _dense(x, w, as_dtype(out_dtype or x.dtype))
    return product if bias is None else add(product, bias)


@operator("dense")
def _dense(x: Tensor, w: Tensor, out_dtype: DType) -> Tensor:
    if x.ndim < 1 or w.ndim != 2:
        raise Error(f"dense: it takes x (..., K) and w (O, K), got {list(x.shape)} and {list(w.shape)}")
    check = require_equal(x.shape[-1], w.shape[1], f"dense: x {list(x.shape)} and w {list(w.shape)} must share K")
    k = reduction.reduce_axis(w.shape[1], "k")

    def element(*at: Index) -> Expr:
        return reduction.sum(x[[*at[:-1], k]].astype(out_dtype) * w[at[-1], k].astype(out_dtype), over=k)

    axes = [*(f"batch{n}" for n in range(x.ndim - 2)), "row", "col"][-x.ndim :]
    return compute([*x.shape[:-1], w.shape[0]], element, name="dense", axes=axes, checks=[check], in_bounds=True)
