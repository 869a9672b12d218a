"""3x3 convolution by Winograd's minimal filtering, F(m x m, 3 x 3)."""

import functools
from fractions import Fraction

import numpy as np

from tilewright.errors import Error
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute
from tilewright.ir.division import ravel, unravel
from tilewright.ir.dtype import DType, DTypeLike, as_dtype
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, ceil_div, volume
from tilewright.ir.tensor import Array, Tensor, constant
from tilewright.ops.convolution import Convolution
from tilewright.ops.definition import require_tensors
from tilewright.ops.elementwise import converted
from tilewright.ops.linear import batch_matmul
from tilewright.ops.windows import Padding
from tilewright.ops.winograd_guard import WinogradGuard

_OP = "conv2d_winograd_nhwc"
_POINTS = [Fraction(text) for text in ["0", "-1", "1", "1/2", "-2", "2", "-1/2", "-1/4", "4"]]
_PAIRED_POINTS = [Fraction(text) for text in ["0", "-5/8", "5/8", "-3/2", "3/2"]]
"""For a tile of 4. Opposite points share half their arithmetic, and these round about as little as any."""


@functools.cache
def matrices(tile: int) -> tuple[Array, Array, Array]:
    """The transforms of the data, the weights and the result, by Cook-Toom interpolation."""
    points = _PAIRED_POINTS if tile == 4 else _POINTS[: tile + 1]

    def with_roots(roots: list[Fraction]) -> list[Fraction]:
        terms = [Fraction(1)]
        for root in roots:
            terms = [low - root * high for low, high in zip([Fraction(0), *terms], [*terms, Fraction(0)], strict=True)]
        return terms + [Fraction(0)] * (tile + 2 - len(terms))

    data = [with_roots([other for other in points if other != point]) for point in points]
    scales = [sum(term * point**n for n, term in enumerate(row)) for row, point in zip(data, points, strict=True)]
    weights = [[point**n / scale for n in range(3)] for point, scale in zip(points, scales, strict=True)]
    result = [[*(point**n for point in points), Fraction(n == tile - 1)] for n in range(tile)]
    return np.array([*data, with_roots(points)], float), np.array([*weights, [0, 0, 1]], float), np.array(result, float)


def _transform(x: Tensor, matrix: Array, name: str) -> Tensor:
    """Multiply the first two axes by `matrix`, one after the other."""
    table = constant(matrix, x.dtype, f"{name}.matrix")

    def along(source: Tensor, axis: int) -> Tensor:
        k = reduction.reduce_axis(matrix.shape[1])

        def element(*at: Index) -> Expr:
            return reduction.sum(table[at[axis], k] * source[*at[:axis], k, *at[axis + 1 :]], over=k)

        shape = [*source.shape[:axis], matrix.shape[0], *source.shape[axis + 1 :]]
        return compute(shape, element, name=name, in_bounds=True)

    return along(along(x, 0), 1)


def transformed_data(tiles: Tensor, tile: int, axis: int) -> tuple[Tensor, Tensor]:
    """Transform the data along two neighbouring axes. Returns the stage after the first axis, and that after both."""
    groups = [range(0, tile + 2, 2), range(1, tile + 2, 2)]
    half = _written_out(tiles, matrices(tile)[0], groups, axis, "winograd.data.half")
    return half, _written_out(half, matrices(tile)[0], groups, axis + 1, "winograd.data")


def transformed_result(products: Tensor, tile: int, axis: int) -> tuple[Tensor, Tensor]:
    """Transform the products back. Returns the stage after the first axis, and that after both."""
    pairs = (range(n, min(n + 2, tile + 1)) for n in range(1, tile + 1, 2))
    groups = [range(1), *pairs, range(tile + 1, tile + 2)]
    half = _written_out(products, matrices(tile)[2], groups, axis, "winograd.result.half")
    return half, _written_out(half, matrices(tile)[2], groups, axis + 1, "winograd.result")


def _written_out(x: Tensor, matrix: Array, groups: list[range], axis: int, name: str) -> Tensor:
    """Multiply one axis by `matrix`, term by term. Once that axis is unrolled, zeros and ones cost nothing.

    Each group of terms is summed apart, with a factor taken out, so that rows come to share those sums.
    """

    def total(terms: list[tuple[Expr, float]]) -> Expr:
        (first, factor), *others = sorted(terms, key=lambda term: term[1] != 1)
        result = first if factor == 1 else first * factor
        for term, factor in others:
            if factor == -1:
                result -= term
            else:
                result += term if factor == 1 else term * factor
        return result

    def element(*at: Index) -> Expr:
        def row(factors: list[float]) -> Expr:
            sums = []
            for group in groups:
                if used := [k for k in group if factors[k]]:
                    common = factors[used[-1]]
                    terms = [(x[*at[:axis], k, *at[axis + 1 :]], factors[k] / common) for k in used]
                    sums.append((total(terms), common))
            return total(sums)

        return expr.pick(at[axis], [*map(row, matrix.tolist())])

    return compute([*x.shape[:axis], len(matrix), *x.shape[axis + 1 :]], element, name=name, in_bounds=True)


def _checked_dtype(tile: int, dtype: DType) -> DType:
    if not isinstance(tile, int) or not 2 <= tile <= 8 or not dtype.is_float:
        raise Error(f"{_OP}: it needs a tile from 2 to 8 and a float result, got {tile!r} and {dtype}")
    return dtype.widened


def winograd_weights(w: Tensor, tile: int = 4, *, out_dtype: DTypeLike | None = None) -> Tensor:
    """Transform (3, 3, C, O) weights ahead of time, to (tile + 2, tile + 2, O, C)."""
    require_tensors(_OP, w=w)
    dtype = _checked_dtype(tile, as_dtype(out_dtype or w.dtype))
    if w.ndim != 4 or w.shape[:2] != (3, 3):
        raise Error(f"{_OP}: the weights must be (3, 3, C, O), got {list(w.shape)}")
    swapped = compute(
        [3, 3, w.shape[3], w.shape[2]], lambda i, j, o, c: w[i, j, c, o].astype(dtype), name="winograd.taps"
    )
    return _transform(swapped, matrices(tile)[1], "winograd.weights")


def conv2d_winograd_nhwc(
    x: Tensor,
    w: Tensor,
    *,
    padding: Padding = 0,
    tile: int = 4,
    pre_transformed: bool = False,
    out_dtype: DTypeLike | None = None,
) -> Tensor:
    """`conv2d_nhwc` for a 3x3 window at stride 1, with fewer multiplications.

    `w` is HWIO, or if `pre_transformed` the result of `winograd_weights`. Rounding error grows with `tile`. A tile
    whose cells differ too much in size is convolved directly.
    """
    require_tensors(_OP, x=x, w=w)
    result = as_dtype(out_dtype or x.dtype)
    dtype = _checked_dtype(tile, result)
    side = tile + 2
    taps = w
    if not pre_transformed:
        w = winograd_weights(w, tile, out_dtype=dtype)
    if w.ndim != 4 or w.shape[:2] != (side, side):
        raise Error(f"{_OP}: weights for a tile of {tile} must be ({side}, {side}, O, C), got {list(w.shape)}")
    if pre_transformed:
        taps = _transform(converted(w, dtype), np.linalg.pinv(matrices(tile)[1]), "winograd.taps")
    layouts = {"layout": "NHWC", "weight_layout": "HWOI" if pre_transformed else "HWIO", "out_layout": "NHWC"}
    c = Convolution(
        (x, taps), {"stride": 1, "padding": padding, "dilation": 1, "groups": 1, "out_dtype": dtype} | layouts
    )
    tiles = [c.batch, *(ceil_div(axis.outputs, tile) for axis in c.axes)]
    c.widen([count * tile for count in tiles[1:]], c.filters)
    guard = WinogradGuard(c, tile, tiles)

    def gather(i: Index, j: Index, position: Index, channel: Index) -> Expr:
        image, row, column = unravel(position, tiles)
        return c.data(image, [row * tile, column * tile], [i, j], channel)

    shape = [side, side, volume(tiles), c.group_channels]
    patches = compute(shape, gather, name="winograd.tiles", checks=c.checks, in_bounds=True)
    transformed = _transform(patches, matrices(tile)[0], "winograd.data")
    product = batch_matmul(transformed, converted(w, dtype))
    blocks = _transform(product, matrices(tile)[2], "winograd.result")

    def scatter(n: Index, row: Index, column: Index, o: Index) -> Expr:
        block = blocks[row % tile, column % tile, ravel([n, row // tile, column // tile], tiles), o]
        return guard.output(n, row, column, o, block).astype(result)

    return compute(c.shape, scatter, name="winograd", in_bounds=True)
