"""The weights that turn a spectrum into one on the mel scale."""

from tilewright.ir import expr
from tilewright.ir.compute import compute, require
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, equal, where
from tilewright.ir.index import Index, Size, as_index
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import operator

_CORNER_HERTZ = 700
"""A frequency's mel is in proportion to `log(1 + hertz / 700)`."""


@operator(exact=["lowest", "highest"])
def mel_weights(bands: Size, length: Size, rate: Tensor, lowest: Tensor, highest: Tensor, dtype: DType) -> Tensor:
    """A matrix [length // 2 + 1, bands] of triangles, as ONNX's MelWeightMatrix defines it.

    The sampling `rate` and the `lowest` and `highest` frequencies are scalars. Corners are placed in float64.
    """
    wide = DType.FLOAT64 if dtype is DType.FLOAT64 else DType.FLOAT32

    def corner(number: Index) -> Expr:
        """The frequency bin at which one band has its peak, the band before it ends, and the band after it starts."""
        low, high = (expr.function("log", 1 + x[()].astype(DType.FLOAT64) / _CORNER_HERTZ) for x in (lowest, highest))
        mel = low + (high - low) * number.astype(DType.FLOAT64) / as_index(bands + 2).astype(DType.FLOAT64)
        hertz = where(number < 1, lowest[()].astype(DType.FLOAT64), (expr.function("exp", mel) - 1) * _CORNER_HERTZ)
        place = hertz * as_index(length + 1).astype(DType.FLOAT64) / rate[()].astype(DType.FLOAT64)
        return expr.function("floor", place).astype(wide)

    corners = compute([bands + 2], corner, name="mel_corners")

    def element(row: Index, band: Index) -> Expr:
        at = row.astype(wide)
        start, peak, end = (corners[band + n] for n in range(3))
        distance = where(at < peak, at - start, end - at)
        slope = where(distance > 0, distance / where(at < peak, peak - start, end - peak), 0)
        return where(equal(at, peak), 1, slope).astype(dtype)

    check = require(as_index(length) >= 0, f"mel_weights: the length of the transform cannot be {length}")
    return compute([as_index(length) // 2 + 1, bands], element, name="mel_weights", checks=[check])
