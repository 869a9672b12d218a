"""Workloads for templates and rules: every option and layout of the heavy operators, at sizes that leave tails."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright import ops
from tilewright.ir.tensor import Array, Tensor
from tilewright.testing.draw import Draw, Maker, ValueMaker


def window(draw: Draw, rank: int) -> tuple[list[int], list[int], dict[str, Any]]:
    """Draw a window. Return its extents, the sizes of an image that it fits, and its options."""
    dilation = [draw.pick(1, 1, 2) for _ in range(rank)]
    padding = draw.pick(0, "SAME", "SAME_LOWER", *[[draw.pick(0, 1, 2, 3) for _ in range(2 * rank)]] * 3)
    taps = [draw.pick(1, 2, 3, 3, 5 if rank < 3 else 1) for _ in range(rank)]
    sizes = [(k - 1) * d + draw.pick(1, 2, 5, 11 if rank < 3 else 3) for k, d in zip(taps, dilation, strict=True)]
    sizes[-1] += draw.pick(0, 0, 0, 17, 37 if rank < 3 else 0)
    options = {"stride": [draw.pick(1, 1, 2, 3) for _ in range(rank)], "dilation": dilation, "padding": padding}
    return taps, [min(size, 9 if rank < 3 else 5) for size in sizes] if draw.small else sizes, options


def image(draw: Draw, channels: int, sizes: Sequence[int], dtype: str = "float32") -> tuple[Tensor, str]:
    """Draw an image with its channels first or last. Return it and its layout."""
    spatial = "DHW"[-len(sizes) :]
    layout = draw.pick(f"NC{spatial}", f"N{spatial}C")
    by_letter = {"N": draw.size(1, 1, 3), "C": channels, **dict(zip(spatial, sizes, strict=True))}
    open_axes = [n for n, letter in enumerate(layout) if letter != "C"]
    return draw.data([by_letter[letter] for letter in layout], dtype, open_axes, _whole_range(draw, dtype)), layout


def with_epilogue(draw: Draw, result: Tensor) -> Tensor:
    """Add a bias, a residual and a relu to a result, half of the time."""
    shape = [size for size in result.shape if isinstance(size, int)]
    if draw.flag() or len(shape) < result.ndim or result.dtype == "bool":
        return result
    bias = draw.weights([draw.pick(size, 1) for size in shape], result.dtype)
    return ops.relu(ops.add(ops.add(result, bias), draw.data(shape, result.dtype)))


def _whole_range(draw: Draw, dtype: str) -> ValueMaker | None:
    if dtype not in ("int8", "uint8"):
        return None
    return partial(draw.rng.integers, np.iinfo(dtype).min, np.iinfo(dtype).max + 1)


def _weights(draw: Draw, shape: Sequence[int], dtype: str) -> Tensor:
    return draw.weights(shape, dtype, _whole_range(draw, dtype))


def _dtypes(draw: Draw) -> tuple[str, str, str | None]:
    """Draw the dtypes of a product's data, weights and result."""
    if draw.rng.random() < 0.2:
        return draw.pick("int8", "int8", "uint8"), draw.pick("int8", "int8", "uint8"), "int32"
    dtype = draw.floats()
    return dtype, dtype, draw.pick(None, "float32") if dtype == "float16" else None


def _conv(draw: Draw, groups: int, channels: int, filters: int, shape: tuple[list[int], list[int], Any]) -> Tensor:
    (taps, sizes, options) = shape
    (data, weights, result) = _dtypes(draw)
    x, layout = image(draw, groups * channels, sizes, data)
    w_shape = [groups * filters, channels, *taps] if layout[1] == "C" else [*taps, channels, groups * filters]
    w = _weights(draw, w_shape, weights)
    return ops.conv(x, w, groups=groups, layout=layout, out_dtype=result, **options)


def conv(draw: Draw, rank: int = 2) -> Tensor:
    channels, filters = draw.size(1, 2, 3, 8, 9, 20, 37, 70), draw.size(1, 2, 3, 4, 5, 8, 16, 29, 37, 70)
    return _conv(draw, 1, channels, filters, window(draw, rank))


def _group_conv(draw: Draw, rank: int = 2) -> Tensor:
    if draw.rng.random() < 0.25:  # Many small groups, which may share a vector.
        width = draw.size(2, 4, 8)
        return _conv(draw, draw.size(2, 4, 5, 9, 13), width, width, window(draw, rank))
    return _conv(draw, draw.pick(2, 3), draw.size(2, 4, 9, 16, 35), draw.size(1, 4, 8, 16, 19, 33), window(draw, rank))


def depthwise(draw: Draw, rank: int = 2) -> Tensor:
    return _conv(draw, draw.size(2, 3, 4, 7, 8, 16, 35, 36), 1, draw.pick(1, 1, 1, 2, 3, 4), window(draw, rank))


def packed_depthwise(draw: Draw) -> Tensor:
    (taps, sizes, options) = window(draw, 2)
    blocks = draw.size(1, 2, 5)
    block = draw.pick(2, 3, 4)
    x = draw.data([draw.pick(1, 2), blocks * block, *sizes], open_axes=[0, 2, 3])
    return ops.depthwise_conv2d(x, draw.weights([blocks, draw.pick(1, 2, 3), *taps, block]), **options)


def _conv_3x3(draw: Draw) -> Tensor:
    sizes = [draw.size(3, 5, 6, 13, 18) for _ in "hw"]
    padding = draw.pick(0, 1, 2, [0, 0, 1, 1], [2, 0, 0, 1])
    return _conv(draw, 1, draw.size(1, 4, 6, 20, 70), draw.size(1, 5, 8, 37, 70), ([3, 3], sizes, {"padding": padding}))


def blocked_conv(draw: Draw) -> Tensor:
    taps, sizes, options = window(draw, 2)
    chunks = draw.size(1, 2, 5)
    lanes = draw.pick(4, 4, 3)
    dtype = draw.floats()
    x = draw.data([draw.pick(1, 2), chunks, *sizes, lanes], dtype, [0, 2, 3])
    return ops.conv2d_nchwc(x, draw.weights([draw.size(1, 2, 3, 9), chunks, *taps, lanes, 4], dtype), **options)


def _int8_conv(draw: Draw, is_grouped: bool = False) -> Tensor:
    """A convolution whose channels come in fours, with plain or packed data and plain or packed weights."""
    (taps, sizes, options) = window(draw, 2)
    groups = draw.pick(2, 3) if is_grouped else 1
    x = [draw.pick(1, 2), groups * 4 * draw.size(1, 2, 3, 9), *sizes]
    w = [groups * 4 * draw.size(1, 2, 5, 9), x[1] // groups, *taps]
    if draw.flag():
        x = [x[0], x[1] // 4, *sizes, 4]
        options["layout"] = "NCHW4c"
    if draw.flag():
        w = [w[0] // 4, w[1] // 4, *taps, 4, 4]
        options["weight_layout"] = "OIHW4o4i"
    data = draw.data(x, "int8", [0, 2, 3], _whole_range(draw, "int8"))
    return ops.conv(data, _weights(draw, w, "int8"), groups=groups, out_dtype="int32", **options)


def conv_transpose(draw: Draw, rank: int = 2) -> Tensor:
    plain = draw.pick(1, 1, 3), draw.size(1, 2, 7, 9, 16, 37, 70), draw.size(1, 3, 5, 16, 37)
    groups, channels, filters = draw.pick(plain, plain, (draw.size(2, 7, 35), 1, draw.pick(1, 1, 2, 3)))
    data, weights, result = _dtypes(draw)
    x, layout = image(draw, groups * channels, [draw.size(3, 4, 11 if rank < 3 else 5) for _ in range(rank)], data)
    w = _weights(draw, [groups * channels, filters, *(draw.pick(*range(1, 8 - rank)) for _ in range(rank))], weights)
    steps = (1, 2, 2, 3, 4) if rank < 3 else (1, 2)
    options: dict[str, Any] = {key: [draw.pick(*steps) for _ in range(rank)] for key in ("stride", "dilation")}
    options |= {"padding": [draw.pick(0, 1) for _ in range(2 * rank)], "output_padding": draw.pick(0, 1)}
    return ops.conv_transpose(x, w, groups=groups, layout=layout, out_dtype=result, **options)


def deformable_conv(draw: Draw) -> Tensor:
    (taps, sizes, options) = window(draw, 2)
    groups = draw.pick(1, 1, 2)
    sharing = draw.pick(1, 2)
    images = draw.pick(1, 2)
    channels = 2 * draw.size(1, 2, 5)
    x = draw.data([images, channels, *sizes], open_axes=[0])
    w = draw.weights([groups * draw.size(1, 5, 18), channels // groups, *taps])
    outputs: Any = ops.conv(x, w, groups=groups, **options).shape[2:]
    places = sharing * math.prod(taps)
    offset = draw.data([images, 2 * places, *outputs], "float32", [0], partial(draw.rng.normal, 0, 2))
    mask = draw.data([images, places, *outputs], open_axes=[0]) if draw.flag() else None
    return ops.deformable_conv2d(x, offset, w, mask, groups=groups, deformable_groups=sharing, **options)


def conv_chain(draw: Draw) -> Tensor:
    """A chain of convolutions. The compiler makes one only where the maps overflow the caches."""
    wide = draw.pick(45, 48)
    (has_first, has_last) = draw.pick((True, True), (True, False), (False, True))
    y = draw.data([1, draw.pick(3, 4) if has_first else wide, draw.pick(157, 190), 83], open_axes=[0])
    if has_first:
        y = ops.relu(ops.conv(y, draw.constant([wide, draw.arrays[0].shape[1], 1, 1])))
    y = ops.relu(ops.conv(y, draw.constant([wide, 1, 3, 3]), groups=wide, padding=draw.pick(0, 1)))
    return ops.conv(y, draw.constant([draw.pick(2, 16, 21), wide, 1, 1])) if has_last else y


def dense(draw: Draw) -> Tensor:
    depth = draw.size(1, 7, 16, 40, 131)
    (data, weights, result) = _dtypes(draw)
    rows = draw.pick([], *[[draw.size(1, 2, 13, 50)]] * 2, [3, draw.size(1, 2, 5, 23)])
    x = draw.data([*rows, depth], data, draw.pick([0], [0, 1], [0, 1, 2]), _whole_range(draw, data))
    shape = [draw.size(1, 9, 12, 50, 101), depth]
    if draw.symbolic and draw.flag():
        return ops.dense(x, draw.data(shape, weights, [0, 1], _whole_range(draw, weights)), out_dtype=result)
    return ops.dense(x, _weights(draw, shape, weights), out_dtype=result)


def _block_weights(draw: Draw, *shapes: Sequence[int]) -> list[Tensor]:
    """Draw a form of quantisation in blocks, and weights of that form for each shape."""
    bits = draw.pick(2, 3, 4, 4, 5, 6, 7, 8)
    block = draw.pick(16, 32, 32, 64)
    form = draw.pick("zero", "zero", "zero points", "minima", "signed", "codebook")
    codebook = draw.rng.integers(-128, 128, 16).tolist()

    def weights(rows: int, depth: int) -> Tensor:
        tables = [rows, -(-depth // block)]
        scale = draw.constant(tables, values=partial(draw.rng.uniform, -0.02, 0.02))
        if form == "signed":
            codes = draw.constant([rows, depth], "int8", _whole_range(draw, "int8"))
            return ops.dequantise_blocks(codes, scale, block=block)
        if form == "codebook":
            codes = draw.constant([rows, depth], "uint4", partial(draw.rng.integers, 0, 16))
            return ops.dequantise_blocks(codes, scale, block=block, codebook=codebook)
        any_code = partial(draw.rng.integers, 0, 1 << bits)
        zero = draw.constant(tables, "uint8", any_code) if form == "zero points" else 1 << bits - 1
        minimum = draw.constant(tables) if form == "minima" else None
        codes = draw.constant([rows, depth], "uint8", any_code)
        return ops.dequantise_blocks(codes, scale, zero, minimum, block=block, bits=bits)

    return [weights(*shape) for shape in shapes]


def block_dense(draw: Draw) -> Tensor:
    """A product of rounded data with weights in blocks, or two of them that are multiplied together."""
    shape = [draw.size(3, 16, 50, 101), draw.size(24, 64, 150, 288)]
    rows = draw.pick([], *[[draw.size(1, 2, 13, 70)]] * 2, [3, draw.size(1, 5, 23)])
    x = ops.round_to_int8(draw.data([*rows, shape[1]], open_axes=range(len(rows))))
    first, second = (ops.dense(x, weights) for weights in _block_weights(draw, shape, shape))
    return draw.pick(first, first, ops.multiply(ops.sigmoid(first), second))


def block_rows(draw: Draw) -> Tensor:
    count = draw.size(5, 50, 101)
    (table,) = _block_weights(draw, [count, draw.size(24, 64, 150)])
    any_row = partial(draw.rng.integers, -count, count)
    return ops.take(table, draw.data([draw.pick(1, 2), draw.size(1, 7, 40)], "int64", [0, 1], any_row), 0)


def batch_matmul(draw: Draw) -> Tensor:
    batch = [draw.pick(1, 2, 3) for _ in range(draw.pick(0, 1, 2))]
    dtype = draw.floats()
    rows, columns, depth = (draw.size(1, 5, 8, 19, 70) for _ in range(3))
    flip_a, flip_b = draw.flag(), draw.flag()
    a = draw.data([*batch, *[rows, depth][:: -1 if flip_a else 1]], dtype, range(4))
    shared = [draw.pick(size, size, 1) for size in batch][draw.pick(0, 0, 1) :]
    shape = [*shared, *[depth, columns][:: -1 if flip_b else 1]]
    b = draw.constant(shape, dtype) if draw.rng.random() < 0.25 else draw.data(shape, dtype, range(4))
    return ops.batch_matmul(a, ops.flip(b, -1) if draw.flag() else b, transpose_a=flip_a, transpose_b=flip_b)


def flex_attention(draw: Draw) -> Tensor:
    """One fused node, as a rewrite makes it where a template wants it."""
    batch = [draw.pick(1, 3) for _ in range(draw.pick(0, 1, 2))]
    queries, keys, depth, width = (draw.size(2, 7, 20, 67) for _ in range(4))
    q, k, v = (draw.data([*batch, *end]) for end in [(queries, depth), (keys, depth), (keys, width)])
    scores = ops.batch_matmul(ops.multiply(q, 0.3) if draw.flag() else q, k)
    if draw.flag():
        scores = ops.multiply(ops.tanh(ops.divide(scores, 5)), 5)
    if draw.flag():
        scores = ops.where(ops.less(draw.data([queries, keys]), 0), -1e9, scores)
    weights = ops.softmax(ops.add(draw.data([keys]), scores) if draw.flag() else scores)
    return ops.batch_matmul(
        ops.multiply(weights, draw.data([queries, 1])) if draw.flag() else weights, v, transpose_b=False
    )


def grouped_attention(draw: Draw) -> Tensor:
    key_heads = draw.pick(1, 3)
    width = draw.pick(4, 20, 32)
    causal = not draw.symbolic  # Open sizes may be given values with more tokens than positions.
    batch = draw.pick(1, 2)
    tokens = draw.size(1, 7)
    q = draw.data([batch, tokens, key_heads * draw.pick(1, 3), width], open_axes=[1])
    shape = [batch, key_heads, tokens + draw.pick(0, 2, 70), width]
    dtype = draw.pick("float32", "float16")
    k, v = (draw.data(shape, dtype, open_axes=[2]) for _ in range(2))
    return ops.grouped_attention(
        q, k, v, causal=causal, window=draw.pick(None, 5) if causal else None, softcap=draw.pick(None, 3.0)
    )


def attention(draw: Draw) -> Tensor:
    def with_holes(shape: Sequence[int]) -> Array:
        return np.where(np.arange(shape[-1]) % 3 == 1, -np.inf, draw.rng.standard_normal(shape))

    batch = [draw.pick(1, 3) for _ in range(draw.pick(0, 1, 2))]
    dtype = draw.pick("float32", "float32", "float64")
    queries, keys, depth, width = (draw.size(1, 7, 20, 67) for _ in range(4))
    q, k, v = (draw.data([*batch, *end], dtype, range(4)) for end in [(queries, depth), (keys, depth), (keys, width)])
    mask = draw.data(draw.pick([queries, keys], [keys]), dtype, [0, 1], with_holes) if draw.flag() else None
    k = ops.transpose(k, [*range(len(batch)), -1, -2])
    return ops.attention(q, k, v, mask, scale=0.3, zero_nans=draw.flag())


def _pool(draw: Draw, op: Callable[..., Tensor], **more: bool) -> Tensor:
    taps, sizes, options = window(draw, draw.pick(1, 2, 2, 2, 3))
    x, layout = image(draw, draw.size(1, 4, 5, 6, 8, 16, 35), sizes, draw.floats())
    return op(x, taps, layout=layout, ceil_mode=draw.flag(), **options, **more)


def max_pool(draw: Draw) -> Tensor:
    return _pool(draw, ops.max_pool)


def avg_pool(draw: Draw) -> Tensor:
    return _pool(draw, ops.avg_pool, count_include_pad=draw.flag())


def group_norm(draw: Draw) -> Tensor:
    groups, share = draw.size(1, 3, 35), draw.size(1, 2, 5)
    x, layout = image(draw, groups * share, [draw.size(1, 5, 8, 13) for _ in range(draw.pick(1, 2, 3))])
    return ops.group_norm(x, groups, epsilon=0.01, layout=layout)


def reduction(draw: Draw) -> Tensor:
    def with_a_small_sum(shape: Sequence[int]) -> Array:
        return draw.rng.normal(0, 1 / math.sqrt(max(math.prod(shape), 1)), shape)

    long = [[700], [2, 900]] if draw.small else [[40_000], [draw.pick(1, 2), 70_001], [3000, 3]]
    short = [draw.size(1, 2, 7, 33, 129) for _ in range(draw.pick(1, 2, 2))]
    shape = draw.pick(short, short, [2, 5, 9, draw.size(7, 17)], [draw.size(5, 33), 4], *long)
    dtype = draw.pick("float32", "float32", "float64", "int32", "int8")
    x = draw.data(shape, dtype, [0, 1], with_a_small_sum if "float" in dtype else None)
    op: Callable[..., Tensor] = draw.pick(ops.sum, ops.mean, ops.max, ops.min, ops.argmax, ops.argmin)
    axes = [axis for axis in range(len(shape)) if draw.flag()] or None
    return op(draw.pick(ops.copy, ops.abs)(x), axes, keepdims=draw.flag())


def rows(draw: Draw) -> Tensor:
    length = draw.size(2, 7, 33, 64, 131, 9001)
    x = draw.data([*draw.pick([1], [5], [1, 3], [3, 7]), length], draw.floats(), range(3))
    if (kind := draw.pick("softmax", "layer", "length")) == "length" and x.dtype != "float16":
        return ops.divide(x, ops.sqrt(ops.add(ops.sum(ops.multiply(x, x), -1, keepdims=True), 1)))
    if kind == "layer":
        return ops.layer_norm(x, draw.weights([length], x.dtype) if draw.flag() else None)
    return ops.softmax(x)


def elementwise(draw: Draw) -> Tensor:
    shape = [draw.size(1, 2, 4, 7, 12, 19, 40) for _ in range(draw.pick(1, 2, 3))]
    x, y = draw.data(shape, open_axes=range(3)), draw.data([draw.pick(size, 1) for size in shape], open_axes=[0])
    product = ops.multiply(x, y)
    moved = (
        ops.flip(product),
        ops.transpose(product),
        ops.concat([product] * 3, -1),
        ops.pad(product, [(1, 3)] * x.ndim, 3),
    )
    return ops.tanh(draw.pick(product, *moved))


def transpose(draw: Draw) -> Tensor:
    shape = draw.rng.permutation([3, draw.size(5, 17), draw.size(18, 70), draw.size(1, 37)]).tolist()
    return ops.transpose(draw.data(shape, draw.pick("float32", "int8"), [1, 3]), draw.rng.permutation(4).tolist())


def serial(draw: Draw) -> Tensor:
    x = draw.data([draw.size(1, 3, 19, 70), draw.size(2, 17, 45)], draw.pick("float32", "int32"), [0, 1])
    axis = draw.pick(0, 1)
    return draw.pick(ops.cumsum(x, axis), ops.sort(x, axis), ops.argsort(x, axis))


def _fourier_transform(draw: Draw) -> Tensor:
    """A scan whose last axis is independent."""
    x = draw.data([draw.size(1, 3, 19, 70), draw.size(6, 16, 45), 2], open_axes=[0])
    return ops.dft(x, x.shape[1])


def _determinant(draw: Draw) -> Tensor:
    """A scan with a reduction in its body. The matrices are far from singular, so that rounding stays small."""
    size = draw.size(2, 5, 9)
    batch = draw.pick([], [3], [19])

    def values(shape: Sequence[int]) -> Array:
        return np.asarray(draw.rng.uniform(-0.2, 0.2, shape) + draw.rng.permutation(np.eye(shape[-1])))

    return ops.determinant(draw.data([*batch, size, size], "float32", range(3), values))


def _grid_sample(draw: Draw) -> Tensor:
    x = draw.data([2, draw.size(3, 9, 21), 5, 7], open_axes=[0, 2, 3])
    return ops.grid_sample(x, draw.data([2, 3, 4, 2], open_axes=[0, 1]), mode=draw.pick("linear", "nearest"))


LAYERS: dict[str, list[Maker]] = {
    f"{kind}conv{rank}d{end}": [partial(maker, rank=rank)]
    for kind, end, maker in [
        ("", "", conv),
        ("group_", "", _group_conv),
        ("depthwise_", "", depthwise),
        ("", "_transpose", conv_transpose),
    ]
    for rank in (1, 2, 3)
}
"""The workloads for each operator's templates, and for each rule. One that is listed twice is drawn twice as often."""
LAYERS |= {
    "conv2d": [*[conv] * 5, _conv_3x3, _int8_conv, blocked_conv],
    "group_conv2d": [*[_group_conv] * 5, partial(_int8_conv, is_grouped=True)],
    "depthwise_conv2d": [depthwise, depthwise, packed_depthwise],
    "deformable_conv2d": [deformable_conv],
    "conv_chain": [conv_chain],
    "dense": [dense],
    "block_dense": [block_dense],
    "block_rows": [block_rows],
    "batch_matmul": [batch_matmul],
    "attention": [attention],
    "flex_attention": [flex_attention],
    "tiled_attention": [grouped_attention],
    "max_pool": [max_pool],
    "avg_pool": [avg_pool],
    "group_norm": [group_norm],
    "grid_samples": [_grid_sample],
    "reduction": [reduction],
    "rows": [rows],
    "elementwise": [*[elementwise] * 4, transpose],
    "steps": [serial],
    "scan": [_fourier_transform, _determinant],
}
