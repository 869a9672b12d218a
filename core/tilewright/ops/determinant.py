"""The determinant."""

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.compute import compute, require_equal
from tilewright.ir.expr import Expr, equal, where
from tilewright.ir.index import Index
from tilewright.ir.scan import scan
from tilewright.ir.tensor import Tensor
from tilewright.ops import reductions
from tilewright.ops.definition import operator, require_floats


@operator()
def determinant(x: Tensor) -> Tensor:
    """The determinant of each matrix in the last two axes, by Gaussian elimination with partial pivoting."""
    require_floats("determinant", x)
    if x.ndim < 2:
        raise Error(f"determinant: it takes matrices, got the shape {list(x.shape)}")
    *batch, size, columns = x.shape
    is_square = require_equal(size, columns, f"determinant: the matrices of {list(x.shape)} must be square")
    if size == 0:
        return compute(batch, lambda *_: expr.const(1, x.dtype), name="determinant", checks=[is_square])
    wide = x.dtype.widened
    shape = [*batch, size, size]

    def eliminate(step: Index, matrix: Tensor, product: Tensor) -> list[Tensor]:
        """Swap the row with the largest element in column `step` to the top, and subtract it from the others."""
        sizes = compute(shape[:-1], lambda *at: where(at[-1] < step, -1, abs(matrix[[*at, step]])), name="candidates")
        best = reductions.argmax(sizes, -1)
        pivot_row = compute(shape[:-1], lambda *at: matrix[[*at[:-1], best[at[:-1]], at[-1]]], name="pivot_row")

        def next_element(*at: Index) -> Expr:
            *which, row, column = at

            def swapped(column: Index) -> Expr:
                return where(equal(best[which], row), matrix[[*which, step, column]], matrix[[*which, row, column]])

            pivot = pivot_row[[*which, step]]
            return swapped(column) - where(equal(pivot, 0), 0, swapped(step) / pivot) * pivot_row[[*which, column]]

        def next_product(*which: Index) -> Expr:
            pivot = pivot_row[[*which, step]]
            return product[which] * where(equal(best[which], step), pivot, -pivot)

        return [compute(shape, next_element, name="eliminated"), compute(batch, next_product, name="product")]

    widened = compute(shape, lambda *at: x[at].astype(wide), name="matrix", checks=[is_square], in_bounds=True)
    ones = compute(batch, lambda *_: expr.const(1, wide), name="ones")
    _, products = scan(size, [widened, ones], eliminate, name="elimination")
    return compute(batch, lambda *which: products[which].astype(x.dtype), name="determinant")
