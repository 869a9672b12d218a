"""A workload for each operator in `tw.ops`, by its name there."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright import ops
from tilewright.ir.tensor import Tensor
from tilewright.testing import layers
from tilewright.testing.draw import Draw, Maker


def _on(shapes: str, build: Callable[..., Any], *dtypes: str, between: tuple[float, float] | None = None) -> Maker:
    """Each shape has a letter for a size that is drawn and may be open, and a digit for a fixed one."""

    def make(draw: Draw) -> Any:
        sizes = {"a": draw.pick(2, 3), "b": draw.size(5, 7), "c": draw.size(13, 19, 37), "d": draw.size(4, 9)}
        dtype = draw.pick(*dtypes or ["float32"])
        values = partial(draw.rng.uniform, *between) if between else None
        inputs = []
        for shape in shapes.split(","):
            open_axes = [n for n, letter in enumerate(shape) if letter in sizes]
            inputs.append(draw.data([sizes.get(letter) or int(letter) for letter in shape], dtype, open_axes, values))
        return build(*inputs)

    return make


def _places(draw: Draw, shape: Sequence[int], count: int, open_axes: Sequence[int] = ()) -> Tensor:
    """Indices into an axis of `count`, from either end."""
    return draw.data(shape, draw.pick("int64", "int32"), open_axes, partial(draw.rng.integers, -count, count))


def _reduction(op: Callable[..., Tensor], *dtypes: str, between: tuple[float, float] | None = None) -> Maker:
    def make(draw: Draw) -> Any:
        return _on("abc", lambda x: [op(x), op(x, -1, keepdims=True), op(x, 1)], *dtypes, between=between)(draw)

    return make


def _scan(op: Callable[..., Tensor]) -> Maker:
    return _on("bc", lambda x: [op(x, 0), op(x, 1, exclusive=True, reverse=True)], between=(-1.5, 1.5))


def _take(draw: Draw) -> Tensor:
    return ops.take(draw.data([3, 9, 13], open_axes=[0, 2]), _places(draw, [5, 7], 9, [0, 1]), 1)


def _take_along_axis(draw: Draw) -> Tensor:
    return ops.take_along_axis(draw.data([5, 9], open_axes=[0]), _places(draw, [5, 19], 9, [0, 1]), 1)


def _take_nd(draw: Draw) -> Tensor:
    return ops.take_nd(draw.data([6, 6, 13], open_axes=[2]), _places(draw, [7, 2], 6, [0]))


def _scatter_along_axis(draw: Draw) -> Tensor:
    x, updates = draw.data([5, 9], open_axes=[0]), draw.data([5, 13], open_axes=[0, 1])
    return ops.scatter_along_axis(
        x, _places(draw, [5, 13], 9, [0, 1]), updates, 1, reduction=draw.pick(None, "add", "max")
    )


def _scatter_nd(draw: Draw) -> Tensor:
    x, updates = draw.data([6, 6, 13], open_axes=[2]), draw.data([7, 13], open_axes=[0, 1])
    return ops.scatter_nd(x, _places(draw, [7, 2], 6, [0]), updates, reduction=draw.pick(None, "add", "max"))


def _roi_align(draw: Draw) -> Tensor:
    boxes = draw.data([5, 4], "float32", [0], lambda shape: draw.rng.uniform([0, 0, 4, 4], [4, 4, 8, 8], shape))
    images = draw.data([5], "int64", [0], partial(draw.rng.integers, 0, 2))
    return ops.roi_align(draw.data([2, 3, 9, 11], open_axes=[2, 3]), boxes, images, (2, 3), samples=draw.pick(0, 2))


def _recurrent(draw: Draw) -> Tensor:
    kind, gates = draw.pick(("rnn", 1), ("gru", 3), ("lstm", 4))
    w, r = (draw.weights([1, gates * 5, size], values=partial(draw.rng.normal, 0, 0.3)) for size in (7, 5))
    return ops.recurrent(kind, draw.data([4, 3, 7], open_axes=[0, 1]), w, r)[0]


def _dequantise_blocks(draw: Draw) -> Tensor:
    codes = draw.data([5, 40], "uint8", [0], partial(draw.rng.integers, 0, 256))
    return ops.dequantise_blocks(codes, draw.data([5, 3], open_axes=[0]), 128, draw.data([1, 3]), block=16)


def _dequantise_gguf(draw: Draw) -> Tensor:
    """No byte is large enough to make a scale infinite."""
    data = draw.weights([9 * 2 * 18], "uint8", values=partial(draw.rng.integers, 0, 64))
    return ops.take(ops.dequantise_gguf(data, "q4_0", [9, 64]), _places(draw, [5], 9, [0]))


_NUMBERS = ("float32", "float32", "int32", "int64", "int8")
_POSITIVE = (0.1, 3)

_FAMILIES: list[tuple[str, Callable[[Any], Maker]]] = [
    ("abs copy flip negative relu transpose batch_flatten shape_of", lambda op: _on("abc", op, *_NUMBERS)),
    (
        "ceil floor round cos sin elu erf exp gelu leaky_relu sigmoid softplus tanh",
        lambda op: _on("bc", op, between=(-6, 6)),
    ),
    ("expm1 log1p sinh cosh tan asin acos atan asinh atanh", lambda op: _on("bc", op, between=(-0.95, 0.95))),
    ("acosh", lambda op: _on("bc", op, between=(1.05, 3))),
    ("log sqrt", lambda op: _on("bc", op, between=_POSITIVE)),
    ("add subtract multiply maximum minimum", lambda op: _on("a1c,bc", op, *_NUMBERS)),
    (
        "equal not_equal less less_equal greater greater_equal",
        lambda op: _on("a1c,bc", op, "float32", "int32", "int16"),
    ),
    ("logical_and logical_or", lambda op: _on("a1c,bc", op, "bool")),
    ("sum max min argmax argmin", lambda op: _reduction(op, "float32", "float32", "int32")),
    ("mean variance", _reduction),
    ("cumsum cumprod", _scan),
    ("softmax log_softmax log_cumsum_exp", lambda op: _on("abc", lambda x: [op(x, -1), op(x, 1)])),
    ("sort argsort", lambda op: _on("bc", lambda x: [op(x), op(x, 0, descending=True)], "float32", "int32")),
    ("global_avg_pool global_max_pool", lambda op: _on("abcd", op)),
]
OPERATORS = {name: maker(getattr(ops, name)) for names, maker in _FAMILIES for name in names.split()}
OPERATORS |= {
    "all": _reduction(lambda x, *a, **k: ops.all(ops.less(x, 2), *a, **k)),
    "any": _reduction(lambda x, *a, **k: ops.any(ops.greater(x, 2), *a, **k)),
    "arange": _on("c", lambda x: ops.arange(x.shape[0], 1, -3)),
    "argwhere": _on("bc", ops.argwhere, "bool"),
    "attention": layers.attention,
    "grouped_attention": layers.grouped_attention,
    "rotary": _on("ab38,1b3,1b3", lambda *x: [ops.rotary(*x), ops.rotary(*x, interleaved=True)]),
    "avg_pool": layers.avg_pool,
    "batch_matmul": layers.batch_matmul,
    "batch_norm": _on("abc,b,b,b,b", ops.batch_norm, between=_POSITIVE),
    "bias_add": _on("abc,b", ops.bias_add),
    "broadcast_to": _on("a1,c", lambda x, y: ops.broadcast_to(x, (2, 1, *y.shape))),
    "cast": _on("bc", lambda x: [ops.cast(x, to) for to in ("int8", "int32", "int64", "bool")], between=(-99, 99)),
    "clip": _on("bc", lambda x: ops.clip(x, -0.5, 1)),
    "concat": _on("ab,ac,a3", lambda *parts: ops.concat(parts, -1), *_NUMBERS),
    "conv": layers.conv,
    "conv2d_nchw": _on("a3dc,5332", lambda x, w: ops.conv2d_nchw(x, w, padding=1, stride=(1, 2))),
    "conv2d_nchwc": layers.blocked_conv,
    "conv2d_nhwc": _on("adc3,3235", lambda x, w: ops.conv2d_nhwc(x, w, padding="SAME", dilation=(2, 1))),
    "conv2d_transpose": _on("a3db,3532", lambda x, w: ops.conv2d_transpose(x, w, stride=2)),
    "conv2d_winograd_nhwc": _on("adb3,3335", lambda x, w: ops.conv2d_winograd_nhwc(x, w, padding=1)),
    "conv3d_ndhwc": _on("1adb3,22335", lambda x, w: ops.conv3d_ndhwc(x, w, padding=1)),
    "conv_transpose": layers.conv_transpose,
    "cross_entropy": _on("bc,bc", ops.cross_entropy, between=_POSITIVE),
    "cross_entropy_with_logits": _on("bc,bc", ops.cross_entropy_with_logits),
    "deformable_conv2d": layers.deformable_conv,
    "dense": layers.dense,
    "depthwise_conv2d": layers.packed_depthwise,
    "dequantise_blocks": _dequantise_blocks,
    "dequantise_gguf": _dequantise_gguf,
    "determinant": _on("b33", ops.determinant, between=(-1, 1)),
    "dft": _on("bc2", lambda x: [ops.dft(x, 12), ops.dft(x, 10, inverse=True, onesided=True)]),
    "dilate": _on("bc", lambda x: ops.dilate(x, (1, 3), 2)),
    "divide": _on("a1c,bc", ops.divide, between=_POSITIVE),
    "einsum": _on("abc,cd,b", partial(ops.einsum, "abc,cd,b->da")),
    "expand_dims": _on("bc", lambda x: ops.expand_dims(x, (0, -1))),
    "grid_sample": _on("a3bd,ac32", ops.grid_sample, between=(-1.2, 1.2)),
    "group_conv2d": _on("a6dc,9232", lambda x, w: ops.group_conv2d(x, w, 3, padding=1)),
    "group_norm": layers.group_norm,
    "layer_norm": _on("abc,c,c", ops.layer_norm),
    "layout_transform": _on("a8bc", lambda x: ops.layout_transform(x, "NCHW", "NCHW4c")),
    "logical_not": _on("bc", ops.logical_not, "bool"),
    "matmul": _on("cb,cd,d", partial(ops.matmul, transpose_a=True)),
    "max_pool": layers.max_pool,
    "non_max_suppression": _on("ac4,a2c", lambda boxes, scores: ops.non_max_suppression(boxes, scores, 6, 0.3)),
    "pad": _on(
        "c5", lambda x: [ops.pad(x, [(0, 0), (3, 2)], 7, mode=mode) for mode in ("constant", "edge", "reflect")]
    ),
    "power": _on("bc", lambda x: [ops.power(x, 3), ops.power(x, -0.7)], between=_POSITIVE),
    "prod": _reduction(ops.prod, between=(0.8, 1.2)),
    "recurrent": _recurrent,
    "remainder": _on(
        "a1c,bc", lambda a, b: [ops.remainder(a, b), ops.remainder(a, b, truncated=True)], "int32", "float32"
    ),
    "reshape": _on("a6c", lambda x: ops.reshape(x, (3, -1, 2))),
    "reshape_like": _on("abc,cab", ops.reshape_like),
    "resize": _on(
        "ab5", lambda x: [ops.resize(x, [None, 2 * x.shape[1], 7], mode=m) for m in ("nearest", "linear", "cubic")]
    ),
    "roi_align": _roi_align,
    "round_to_int8": _on("bc", ops.round_to_int8),
    "scatter_along_axis": _scatter_along_axis,
    "scatter_nd": _scatter_nd,
    "slice": _on("abc", lambda x: ops.slice(x, [1, -3, None], [None, 9, -9], [1, 2, -3])),
    "split": _on("c5", lambda x: ops.split(x, (2, 3), 1)),
    "squeeze": _on("b1c1", lambda x: ops.squeeze(x, (-1, 1))),
    "take": _take,
    "take_along_axis": _take_along_axis,
    "take_nd": _take_nd,
    "tile": _on("bc", lambda x: ops.tile(x, (2, 3))),
    "top_k": _on("bc", lambda x: ops.top_k(x, 3), "float32", "int32"),
    "unique": _on("c", lambda x: list(ops.unique(x)), "int32"),
    "unpack_bits": _on("bc", lambda x: ops.cast(ops.unpack_bits(x, "uint4"), "int32"), "uint8"),
    "where": _on("a1c,bc,c", lambda x, a, b: ops.where(ops.less(x, 0), a, b), *_NUMBERS),
    "winograd_weights": _on("33bc", ops.winograd_weights),
}
