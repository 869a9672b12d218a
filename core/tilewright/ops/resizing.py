"""Resampling along any axes. Positions are exact ratios of sizes, so no rounding can move a cell."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from tilewright.errors import Error
from tilewright.ir import index
from tilewright.ir.compute import compute, require
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, as_expr
from tilewright.ir.index import ZERO, Index, Size, as_index, as_size
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import operator

_OPTIONS = {
    "mode": ("nearest", "linear", "cubic"),
    "coordinates": (
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn", "align_corners",
        "asymmetric",
    ),
    "rounding": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
}  # fmt: skip
_MOST_TAPS = 16
"""Beyond this, the axes are resampled in turn."""


def scaled(size: Size, scale: float) -> Size:
    """`floor(size * scale)`. For a static size the product is a float32, as in ONNX's inference of shapes."""
    ratio = _ratio(scale)
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    return as_size(as_index(size) * ratio.numerator // ratio.denominator)


def _ratio(scale: float) -> Fraction:
    """The simple ratio that a float32 stands for, such as 7/10 for 0.699999988."""
    if not 2**-16 <= scale <= 2**16:
        raise Error(f"resize: a scale must lie between 1/65536 and 65536, got {scale}")
    simple = Fraction(scale).limit_denominator(1000)
    return simple if np.float32(float(simple)) == np.float32(scale) else Fraction(float(np.float32(scale)))


@operator()
def resize(
    x: Tensor,
    sizes: Sequence[Size | None],
    scales: Sequence[float | None] | None = None,
    *,
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    cubic: float = -0.75,
) -> Tensor:
    """Resample each axis to its new size, or leave it if that is None. Cells past an edge repeat the edge.

    The options mean what those of ONNX's Resize do. Where `scales` has one, it places the samples of an axis, and
    otherwise the ratio of the sizes does.
    """
    for key, value in (("mode", mode), ("coordinates", coordinates), ("rounding", rounding)):
        if value not in _OPTIONS[key]:
            raise Error(f"resize: {key} must be one of {', '.join(_OPTIONS[key])}, not '{value}'")
    if len(sizes) != x.ndim or len(scales or sizes) != x.ndim:
        raise Error(f"resize: it needs a size, or None, for each of {x.ndim} axes, got {list(sizes)}")
    if mode != "nearest" and not x.dtype.is_float:
        raise Error(f"resize: the mode '{mode}' takes only floats, got {x.dtype}; cast it first")
    axes = {n: size for n, size in enumerate(sizes) if size is not None}
    if (1, 2, 4)[_OPTIONS["mode"].index(mode)] ** len(axes) > _MOST_TAPS:
        for n, size in axes.items():
            alone = [size if axis == n else None for axis in range(x.ndim)]
            x = resize(x, alone, scales, mode=mode, coordinates=coordinates, cubic=cubic)
        return x
    empty = f"resize: an axis of {list(x.shape)} is empty, or would be in {list(sizes)}"
    checks = [require((as_index(x.shape[n]) > 0) & (as_index(size) > 0), empty) for n, size in axes.items()]

    def sample(at: list[Index], left: list[int]) -> Expr:
        if not left:
            return x[at] if mode == "nearest" else x[at].astype(x.dtype.widened)
        n, *rest = left
        top, bottom = _position(at[n], x.shape[n], axes[n], scales[n] if scales else None, coordinates)

        def cell(position: Index) -> Expr:
            return sample([*at[:n], index.minimum(index.maximum(position, 0), x.shape[n] - 1), *at[n + 1 :]], rest)

        if mode == "nearest":
            bias = {"floor": ZERO, "ceil": 2 * bottom - 1, "round_prefer_ceil": bottom}.get(rounding, bottom - 1)
            return cell(top // bottom if bias is ZERO else (2 * top + bias) // (2 * bottom))
        low, weights = top // bottom, _weights(mode, top % bottom, bottom, cubic, x.dtype.widened)
        terms = [cell(low + tap) * weight for tap, weight in weights.items()]
        return sum(terms[1:], terms[0])

    shape = [axes.get(n, size) for n, size in enumerate(x.shape)]
    return compute(
        shape, lambda *at: sample(list(at), list(axes)).astype(x.dtype), name="resize", checks=checks, in_bounds=True
    )


def _position(output: Index, old: Size, new: Size, scale: float | None, coordinates: str) -> tuple[Index, Index]:
    """Where an output lies in the input, as a numerator and a denominator."""
    old, new = as_index(old), as_index(new)
    if coordinates == "align_corners":
        return output * (old - 1), index.maximum(new - 1, 1)
    up, down = new, old
    if scale is not None:
        up, down = map(as_index, _ratio(scale).as_integer_ratio())
    elif not (factor := new // old).terms and factor * old is new:
        up, down = factor, as_index(1)
    if coordinates == "asymmetric":
        return output * down, up
    top = (2 * output + 1) * down - (0 if coordinates == "tf_half_pixel_for_nn" else up)
    if coordinates == "half_pixel_symmetric":
        top += old * up - new * down
    return top * (index.minimum(new - 1, 1) if coordinates == "pytorch_half_pixel" else 1), 2 * up


def _weights(mode: str, top: Index, bottom: Index, a: float, dtype: DType) -> dict[int, Expr]:
    """Each neighbour's weight, by its distance from the cell at or before a position whose fraction is top / bottom."""
    t = as_expr(top).astype(dtype) / as_expr(bottom).astype(dtype)
    if mode == "linear":
        return {0: 1 - t, 1: t}
    near = {tap: (d * (a + 2) - (a + 3)) * d * d + 1 for tap, d in ((0, t), (1, 1 - t))}
    return near | {tap: (((d - 5) * d + 8) * d - 4) * a for tap, d in ((-1, t + 1), (2, 2 - t))}
