"""Crops boxes out of images and resizes them, as TensorFlow's `crop_and_resize` does."""

import functools
from collections.abc import Callable, Sequence

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.compute import compute, require_shape
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import operator, require_floats, require_indices
from tilewright.ops.indexing import require_elements


@operator()
def crop_and_resize_boxes(
    x: Tensor, boxes: Tensor, images: Tensor, sizes: Sequence[Size], *, nearest: bool, outside: float
) -> Tensor:
    """Sample each box of NCHW data on a grid of these two sizes, whose corners are those of the box.

    A box is (top, left, bottom, right), where 0 and 1 are the first and the last pixel. `images` says which image each
    box is in. A sample is bilinear unless it is the `nearest` pixel, and one that is beyond the image is `outside`.
    """
    require_floats("crop_and_resize", x)
    require_indices("crop_and_resize", images)
    if x.ndim != 4 or images.ndim != 1 or len(sizes) != 2:
        raise Error(f"crop_and_resize: it takes NCHW data, a vector and two sizes, not {x}, {images} and {list(sizes)}")
    dtype = x.dtype.widened
    shape = [images.shape[0], x.shape[1], *sizes]
    checks = require_shape(boxes.shape, [shape[0], 4], "crop_and_resize: the boxes")
    checks += [require_elements(x.shape[axis], shape, "crop_and_resize: there is no pixel") for axis in (0, 2, 3)]
    last_pixels = [as_index(side - 1).astype(dtype) for side in x.shape[2:]]

    def places_along(axis: int) -> Tensor:
        """Where each sample of each box lies. The last one is exactly on the box's edge."""
        gaps = as_index(sizes[axis]) - 1
        last_pixel = last_pixels[axis]

        def place(box: Index, sample: Index) -> Expr:
            start = boxes[box, axis].astype(dtype)
            end = boxes[box, axis + 2].astype(dtype)
            pitch = (end - start) * last_pixel / gaps.astype(dtype)
            spaced = expr.where(sample < gaps, start * last_pixel + sample.astype(dtype) * pitch, end * last_pixel)
            return expr.where(gaps > 0, spaced, (start + end) * 0.5 * last_pixel)

        return compute([shape[0], sizes[axis]], place, name="crop.places", checks=checks, in_bounds=True)

    places = [places_along(0), places_along(1)]

    def element(box: Index, channel: Index, row: Index, column: Index) -> Expr:
        wanted = [places[0][box, row], places[1][box, column]]
        is_inside = expr.all_of((at >= 0) & (at <= last) for at, last in zip(wanted, last_pixels, strict=True))
        down, across = (expr.where(is_inside, at, 0) for at in wanted)

        def pixel(top: Expr, left: Expr) -> Expr:
            return x[images[box], channel, top.astype(DType.INT64), left.astype(DType.INT64)].astype(dtype)

        def between(at: Expr, value_at: Callable[[Expr], Expr]) -> Expr:
            low = expr.function("floor", at)
            if nearest:
                return value_at(expr.where(at - low < 0.5, low, low + 1))
            return value_at(low) + (value_at(expr.function("ceil", at)) - value_at(low)) * (at - low)

        sample = between(down, lambda top: between(across, functools.partial(pixel, top)))
        return expr.where(is_inside, sample, outside).astype(x.dtype)

    return compute(shape, element, name="crop", checks=checks)
