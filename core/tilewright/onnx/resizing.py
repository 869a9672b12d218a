"""The converter for Resize and Upsample. Scales, sizes and crops may all be known only at run time."""

import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tilewright import ops
from tilewright.errors import Error
from tilewright.evaluate.elements import Element, elements_of
from tilewright.evaluate.origins import Origin, constant_value, origin_of
from tilewright.ir.dtype import DType
from tilewright.ir.index import Index, Size, volume
from tilewright.ir.tensor import Tensor, constant, size_from
from tilewright.onnx.lists import read_sizes
from tilewright.onnx.node import Node, converts
from tilewright.ops import sized
from tilewright.ops.definition import normalise_axes
from tilewright.ops.elementwise import converted
from tilewright.ops.resizing import Scale, resample, resize_by_tensors, scaled

_ROUNDING_NOISE = 2**-13
"""More than the error of an interpolated integer, so that a whole result is not truncated to the one below."""
_DEEPEST_SCALES = 8
"""Through how many operators a tensor of scales is followed, to find those of its elements that are constant."""


class _Change(NamedTuple):
    """The new size of an axis, and the scale that places its samples if the ratio of the sizes does not."""

    size: Size
    scale: Scale | Tensor | None = None


@converts("Resize", "Upsample")
def _resize(node: Node) -> Tensor:
    x = node[0]
    options = _sampling(node)
    mode = options["mode"]
    filters: dict[str, Any] = {
        "antialias": node.attribute("antialias", bool, False) and mode != "nearest",
        "exclude_outside": node.attribute("exclude_outside", bool, False),
        "outside": node.attribute("extrapolation_value", float, 0.0),
    }
    axes = normalise_axes("resize", node.attribute("axes", list[int], None) or range(x.ndim), x.ndim)
    changes = _changes(node, axes)
    spans: dict[int, Tensor] = {}
    if options["coordinates"] == "tf_crop_and_resize":
        spans = _spans(node, axes, changes)
    if not changes and not spans:
        return x
    has_filter = filters["antialias"] or (filters["exclude_outside"] and mode == "cubic")
    is_plain = not spans and not has_filter
    result = x
    if mode != "nearest" and not (is_plain and x.dtype.is_float):
        result = converted(x, _interpolation_dtype(x.dtype))
    if is_plain:
        result = _resize_plainly(result, changes, options, is_legacy=node.opset < 11)
    else:
        for axis in sorted({*changes, *spans}):
            size, scale = changes.get(axis, _Change(x.shape[axis]))
            result = resample(result, axis, size, scale, spans.get(axis), **options, **filters)
    if x.dtype.is_float or mode == "nearest":
        return converted(result, x.dtype)
    return _as_integers(result, x.dtype, truncates=mode == "linear" and not has_filter)


def _sampling(node: Node) -> dict[str, Any]:
    """The options of `ops.resize` that say how samples are placed and interpolated."""
    mode = node.attribute("mode", str, "nearest")
    if node.opset < 11:
        return {"mode": mode, "coordinates": "asymmetric", "rounding": "floor", "cubic": -0.75}
    return {
        "mode": mode,
        "coordinates": node.attribute("coordinate_transformation_mode", str, "half_pixel"),
        "rounding": node.attribute("nearest_mode", str, "round_prefer_floor"),
        "cubic": node.attribute("cubic_coeff_a", float, -0.75),
    }


def _resize_plainly(x: Tensor, changes: dict[int, _Change], options: dict[str, Any], *, is_legacy: bool) -> Tensor:
    """Resize with no crop and no filter.

    ONNX does not say which cell is nearest on an axis that shrinks in a legacy opset. ONNX Runtime takes the next one.
    """
    sizes = [changes[axis].size if axis in changes else None for axis in range(x.ndim)]
    scales = [change.scale for change in changes.values()]
    known = {axis: scale for axis, (_, scale) in changes.items() if not isinstance(scale, Tensor)}
    is_legacy_nearest = is_legacy and options["mode"] == "nearest"
    shrinks = any(isinstance(scale, float) and scale < 1 for scale in scales)
    if len(known) == len(changes) and not (is_legacy_nearest and shrinks):
        return ops.resize(x, sizes, [*map(known.get, range(x.ndim))], **options)
    tensors = [scale if isinstance(scale, Tensor) else constant(np.array(scale), DType.FLOAT32) for scale in scales]
    picks = [list(changes).index(axis) if axis in changes else None for axis in range(x.ndim)]
    if is_legacy_nearest:
        options = options | {"rounding": "ceil_if_shrinking"}
    return resize_by_tensors(x, sizes, picks, tensors, **options)


def _interpolation_dtype(dtype: DType) -> DType:
    """The float type in which cells of this dtype are interpolated."""
    if dtype.is_float:
        return dtype.widened
    return DType.FLOAT32 if dtype.bytes == 1 else DType.FLOAT64


def _as_integers(cells: Tensor, dtype: DType, *, truncates: bool) -> Tensor:
    """Turn interpolated cells back into integers. As in ONNX Runtime, they are rounded unless the mode `truncates`."""
    nudge = _ROUNDING_NOISE if truncates else 0.5
    return ops.cast(ops.where(ops.less(cells, 0), ops.subtract(cells, nudge), ops.add(cells, nudge)), dtype)


def _changes(node: Node, axes: Sequence[int]) -> dict[int, _Change]:
    """What happens to each axis that may change."""
    shape = node[0].shape
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    sizes = read_sizes(node, "sizes", 3)
    scales = _scales(node, len(axes), has_sizes=bool(sizes))
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(axes):
        raise Error(f"it needs either scales or sizes, one for each of {len(axes)} axes, got {scales} and {sizes}")
    if scales:
        each = zip(axes, scales, strict=True)
        return {axis: _Change(scaled(shape[axis], scale), scale) for axis, scale in each if scale != 1}
    if policy == "stretch":
        return {axis: _Change(size) for axis, size in zip(axes, sizes, strict=True) if size != shape[axis]}
    changes = _keeping_aspect([shape[axis] for axis in axes], sizes, fits_inside=policy == "not_larger")
    return {axis: change for axis, change in zip(axes, changes, strict=True) if change.scale != (1, 1)}


def _scales(node: Node, count: int, *, has_sizes: bool) -> list[float | Tensor]:
    """The node's scales, each a number if it is known and otherwise a 0-d tensor. The list is empty if it has none."""
    if node.opset < 9:
        return [*node.attribute("scales", list[float])]
    tensor = node.optional(1 if node.opset < 11 else 2)
    if tensor is None:
        return []
    length = volume(tensor.shape)
    if not isinstance(length, int):
        length = 0 if has_sizes else count
    if length == 0:
        return []
    if length != count:
        raise Error(f"it needs either scales or sizes, one for each of {count} axes, got {length} scales")
    vector = tensor if tensor.shape == (length,) else ops.reshape(tensor, [length])
    known = _known_elements(vector, length, _DEEPEST_SCALES)
    parts = ops.split(converted(vector, DType.FLOAT32), [1] * length)
    return [value if isinstance(value, float) else ops.reshape(x, []) for value, x in zip(known, parts, strict=True)]


def _known_elements(vector: Tensor, length: int, depth: int) -> list[float | Index | None]:
    """Each element of a vector of floats: a number, an open size that was cast to a float, or None if it is neither.

    Exporters write scales as ones joined to a ratio of sides, or as one whole shape divided by another. Seeing the ones
    in these keeps the batch and the channels at the sizes that they have.
    """
    if origin_of(vector) is Origin.CONSTANTS:
        return [float(value) for value in constant_value(vector).flat]
    call = vector.call
    lengths = [volume(x.shape) for x in call.inputs] if call and depth else []
    if call and lengths == [length] and call.op == "cast" and call.inputs[0].dtype.is_integer:
        sizes = (None if isinstance(size, Element) else size for size in elements_of(call.inputs[0]))
        return [float(size) if isinstance(size, int) else size for size in sizes]
    if call and lengths and call.op == "concat" and vector.ndim == 1:
        parts = [(x, n) for x, n in zip(call.inputs, lengths, strict=True) if isinstance(n, int)]
        if len(parts) == len(lengths):
            return [element for x, n in parts for element in _known_elements(x, n, depth - 1)]
    if call and lengths == [length, length] and call.op == "divide":
        pairs = zip(*(_known_elements(x, length, depth - 1) for x in call.inputs), strict=True)
        return [1.0 if top is not None and top == bottom else None for top, bottom in pairs]
    return [None] * length


def _keeping_aspect(old: list[Size], box: list[Size], *, fits_inside: bool) -> list[_Change]:
    """Resize all these axes by one scale, so that they just fit inside the box or just cover it.

    The new sizes are worked out in float32, as ONNX Runtime does.
    """
    pairs = [(a, b) for a, b in zip(box, old, strict=True) if isinstance(a, int) and isinstance(b, int) and a > 0 < b]
    if len(pairs) == len(old):
        up, down = (min if fits_inside else max)(Fraction(*pair) for pair in pairs).as_integer_ratio()
        ratio = np.float32(up) / np.float32(down)
        return [_Change(int(float(ratio * np.float32(side)) + 0.5), (up, down)) for _, side in pairs]

    def as_float(size: Size) -> Tensor:
        return ops.cast(ops.reshape(sized.sizes([size]), []), DType.FLOAT32)

    sides = [as_float(side) for side in old]
    ratios = [ops.where(ops.equal(a, 0), 1, ops.divide(as_float(b), a)) for a, b in zip(sides, box, strict=True)]
    scale = functools.reduce(ops.minimum if fits_inside else ops.maximum, ratios)
    rounded = [ops.cast(ops.add(ops.multiply(scale, side), 0.5), DType.INT64) for side in sides]
    return [_Change(size_from(size, "resize: a size is negative"), scale) for size in rounded]


def _spans(node: Node, axes: Sequence[int], changes: dict[int, _Change]) -> dict[int, Tensor]:
    """The start and the end of the crop, as fractions, for each axis that is cropped or resized."""
    rank = node[0].ndim
    roi = node.optional(1)
    if roi is None or volume(roi.shape) == 0:
        return dict.fromkeys(changes, constant([0, 1], DType.FLOAT32))
    cropped = axes if len(axes) == rank or volume(roi.shape) != 2 * rank else range(rank)
    ends = ops.reshape(roi, [2 * len(cropped)])
    spans = {axis: ops.slice(ends, [n], [None], [len(cropped)]) for n, axis in enumerate(cropped)}
    return {axis: span for axis, span in spans.items() if axis in changes or not _is_whole(span)}


def _is_whole(span: Tensor) -> bool:
    return origin_of(span) is Origin.CONSTANTS and constant_value(span).tolist() == [0, 1]
