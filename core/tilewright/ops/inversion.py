"""The inverse of a matrix."""

from tilewright.errors import Error
from tilewright.ir import expr, index
from tilewright.ir.compute import compute, require_equal
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, as_index
from tilewright.ir.serial import Steps
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import operator, require_floats
from tilewright.ops.elementwise import converted
from tilewright.ops.indexing import split


def inverse(x: Tensor) -> Tensor:
    """The inverse of each matrix in the last two axes. That of a singular matrix has infinities or NaN."""
    require_floats("inverse", x)
    if x.ndim < 2:
        raise Error(f"inverse: it takes square matrices, not {list(x.shape)}")
    return converted(split(_eliminated(x), [x.shape[-1]] * 2, -1)[1], x.dtype)


@operator("gauss_jordan_elimination")
def _eliminated(x: Tensor) -> Tensor:
    """Turn `[x | identity]` into `[identity | inverse]`. The pivot of each column is its largest remaining element."""
    *batch, rows, size = x.shape
    dtype = x.dtype.widened
    checks = [require_equal(rows, size, f"inverse: it takes square matrices, not {list(x.shape)}")]

    def augmented(*at: Index) -> Expr:
        given = x[*at[:-1], index.minimum(at[-1], as_index(size) - 1)].astype(dtype)
        return expr.where(at[-1] < size, given, expr.equal(at[-1] - size, at[-2]).astype(dtype))

    s = Steps("inverse")
    matrix = s.array(compute([*batch, size, 2 * size], augmented, name="augmented", checks=checks, in_bounds=True))
    with s.loops(batch) as at, s.loop(size, "step") as step:
        best = s.scalar(step, "best")
        with s.loop(size, "row") as row:
            is_larger = abs(matrix[*at, row, step]) > abs(matrix[*at, best.value, step])
            with s.when((row > step) & is_larger):
                best.value = row
        pivot = s.scalar(matrix[*at, best.value, step], "pivot")
        with s.loop(2 * size, "column") as column:
            scaled = s.scalar(matrix[*at, best.value, column] / pivot.value, "scaled")
            matrix[*at, best.value, column] = matrix[*at, step, column]
            matrix[*at, step, column] = scaled.value
        with s.loop(size, "row") as row, s.when(~expr.equal(row, step)):
            factor = s.scalar(matrix[*at, row, step], "factor")
            with s.loop(2 * size, "column") as column:
                matrix[*at, row, column] -= factor.value * matrix[*at, step, column]
    return s.result(matrix, checks=checks)
