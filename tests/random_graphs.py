"""Seeded random ONNX graphs, in which the fusion, folding and layout passes meet in combination.

ONNX Runtime runs each step as it is drawn. A step is dropped if it is invalid there, or if rounding could change its
result by much, so that any difference which remains is a fault.
"""

import math

import numpy as np
from onnx import helper, numpy_helper

from support import onnx_model, pick, random_array, run_onnxruntime

OPSET = 19
MOST_ELEMENTS = 30_000
MOVES = {"Concat", "DepthToSpace", "Expand", "Gather", "Pad", "Relu", "Reshape", "Slice", "Split", "Tile", "Transpose"}
STEPS = []


class UnfitError(Exception):
    """The step does not suit its input."""


def need(condition):
    if not condition:
        raise UnfitError


class RandomGraph:
    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.nodes, self.weights, self.values = [], {}, {}
        channels = self.pick(1, 3, 4, 8, 16, 17, 24, 32, 40)
        shape = self.pick(
            *[(self.pick(1, 1, 2), channels, *rng.integers(1, 18, 2))] * 4,
            (self.pick(1, 2), *rng.integers(1, 18, 2), channels),
            *[(self.pick(1, 2, 3), self.number(1, 20), channels)] * 2,
            (self.number(1, 40), channels),
        )
        self.feeds = {name: random_array(rng, shape) for name in ["x", "z"][: self.pick(1, 1, 2)]}
        self.values.update(self.feeds)
        self.exact = set(self.feeds)
        """The tensors that every engine gets bit for bit."""
        self.has_jumps = False
        """Whether some step was safe from rounding only at these feeds."""
        self.results = list(self.feeds)
        for _ in range(self.number(3, 8)):
            while not self._try_step():
                pass
        read = {name for node in self.nodes for name in node.input}
        outputs = [name for name in self.results[len(self.feeds) :] if name not in read or self.chance(0.08)]
        self.open_axes = [axis for axis in range(len(shape)) if self.chance(0.4)] if self.chance(0.4) else []
        declared = [f"size{axis}" if axis in self.open_axes else int(size) for axis, size in enumerate(shape)]
        self.model = onnx_model(self.nodes, dict.fromkeys(self.feeds, declared), outputs, self.weights, OPSET)

    def _try_step(self):
        nodes, weights = len(self.nodes), dict(self.weights)
        x = self.results[-1] if self.chance(0.8) else self.pick(*self.results)
        try:
            self.results.append(self.pick(*STEPS)(self, x, self.values[x].shape))
        except UnfitError:
            self.nodes, self.weights = self.nodes[:nodes], weights
            return False
        return True

    def pick(self, *options):
        return pick(self.rng, *options)

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def chance(self, share):
        return self.rng.random() < share

    def axis(self, shape):
        return self.number(-len(shape), len(shape) - 1)

    def weight(self, *shape, fan_in=1):
        return random_array(self.rng, shape) / np.float32(math.sqrt(fan_in))

    def positive(self, *shape):
        return self.rng.uniform(0.5, 2, shape).astype("f")

    def other(self, fits):
        """An earlier result whose shape fits."""
        found = [name for name in self.results if fits(self.values[name].shape)]
        need(found)
        return self.pick(*found)

    def keep_clear(self, x, margins):
        """For a step with a jump, such as a comparison: the distances of `x` from it."""
        need(x in self.exact or np.min(margins, initial=1) > 2e-4 * max(np.abs(self.values[x]).max(), 1))
        self.has_jumps = True

    def add(self, op, *inputs, outputs=1, **attributes):
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        made = [f"{op}{len(self.values) + n}" for n in range(outputs)]
        node = helper.make_node(op, names, made, made[0], **attributes)
        feeds = {name: self.values[name] for name in names if name and name not in self.weights}
        weights = {name: self.weights[name] for name in names if name in self.weights}
        try:
            values = run_onnxruntime(onnx_model([node], feeds, made, weights, OPSET), feeds)
        except Exception as problem:
            raise UnfitError from problem
        for value in values:
            need(0 < value.size <= MOST_ELEMENTS and value.ndim <= 6)
            need(value.dtype.kind != "f" or np.abs(value).max() < 50)
        self.values.update(zip(made, values, strict=True))
        self.exact.update(made if op in MOVES and feeds.keys() <= self.exact else ())
        self.nodes.append(node)
        return made[0] if outputs == 1 else made

    def _constant(self, value):
        value, name = np.asarray(value), f"constant{len(self.values)}"
        self.values[name] = value = value.astype("f") if value.dtype == float else value
        if value.size < 8 and self.chance(0.2):
            self.nodes.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value)))
        else:
            self.weights[name] = value
        return name


def step(share):
    return lambda function: STEPS.extend([function] * share) or function


def convolve(g, x, filters, window, groups=1, **attributes):
    shape = g.values[x].shape
    w = g.weight(filters, shape[1] // groups, *window, fan_in=shape[1] // groups * math.prod(window))
    return g.add("Conv", x, w, *[g.weight(filters)][: g.pick(0, 1, 1)], group=groups, **attributes)


@step(8)
def conv(g, x, shape):
    need(len(shape) in (3, 4))
    rank, channels = len(shape) - 2, shape[1]
    groups = g.pick(1, 1, 1, channels, g.pick(*(n for n in range(1, channels + 1) if channels % n == 0)))
    filters = groups * (g.pick(1, 1, 2) if groups == channels > 1 else g.pick(1, 3, 4, 8, 16, 20, 33, 48))
    window = [g.pick(1, 1, 3, 3, 3, 5)] * rank if g.chance(0.8) else [g.number(1, 4) for _ in range(rank)]
    attributes = {"strides": [g.pick(1, 1, 2)] * rank, "dilations": [g.pick(1, 1, 1, 2)] * rank}
    pads = [size // 2 for size in window] * 2 if g.chance(0.7) else [g.number(0, 2) for _ in range(2 * rank)]
    return convolve(g, x, filters, window, groups, pads=pads, **attributes)


@step(2)
def inverted_residual(g, x, shape):
    need(len(shape) == 4)
    wide, size, stride = g.pick(16, 24, 48), g.pick(3, 3, 5), g.pick(1, 1, 2)
    y = activation(g, convolve(g, x, wide, [1, 1]))
    y = activation(g, convolve(g, y, wide, [size] * 2, wide, pads=[size // 2] * 4, strides=[stride] * 2))
    y = convolve(g, y, shape[1], [1, 1])
    return g.add("Add", x, y) if g.values[y].shape == shape else y


@step(1)
def squeeze_and_excite(g, x, shape):
    need(len(shape) == 4)
    y = activation(g, convolve(g, g.add("GlobalAveragePool", x), g.number(1, 9), [1, 1]))
    return g.add("Mul", x, g.add("Sigmoid", convolve(g, y, shape[1], [1, 1])))


@step(2)
def conv_transpose(g, x, shape):
    need(len(shape) in (3, 4))
    rank, groups, size, stride = len(shape) - 2, g.pick(1, 1, shape[1]), g.number(1, 4), g.pick(1, 2, 2)
    w = g.weight(shape[1], g.pick(1, 5, 16) if groups == 1 else 1, *[size] * rank, fan_in=shape[1] // groups * size)
    pads, extra = [g.number(0, size // 2) for _ in range(2 * rank)], [g.number(0, stride - 1)] * rank
    return g.add("ConvTranspose", x, w, group=groups, strides=[stride] * rank, pads=pads, output_padding=extra)


@step(2)
def quantised_product(g, x, shape):
    need(x in g.exact and len(shape) >= 2)
    scale, zero = np.float32(2.0 ** -g.number(3, 6)), g.pick(np.uint8(g.number(0, 255)), np.int8(g.number(-9, 9)))
    y = g.add("DequantizeLinear", g.add("QuantizeLinear", x, scale, zero), scale, zero)
    filters, size = g.pick(3, 16, 21), g.pick(1, 3)
    is_conv = len(shape) == 4 and g.chance(0.8)
    stored = g.rng.integers(-127, 128, (filters, shape[1], size, size) if is_conv else (shape[-1], filters), np.int8)
    scales = g.positive(*[filters][: g.pick(0, 1)]) / np.float32(100 * math.sqrt(stored.size / filters))
    w = g.add("DequantizeLinear", stored, scales, np.zeros(scales.shape, np.int8), axis=0 if is_conv else 1)
    return g.add("Conv", y, w, pads=[g.number(0, size // 2)] * 4) if is_conv else g.add("MatMul", y, w)


@step(3)
def pool(g, x, shape):
    need(len(shape) in (3, 4))
    if g.chance(0.2):
        return g.add(g.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    rank, size = len(shape) - 2, g.number(2, 3)
    need(min(shape[2:]) >= size)
    pads = [g.number(0, size // 2) for _ in range(2 * rank)]
    options = {"kernel_shape": [size] * rank, "strides": [g.number(1, 2)] * rank, "pads": pads}
    if g.chance(0.5):
        return g.add("MaxPool", x, ceil_mode=g.pick(0, 0, 1), **options)
    return g.add("AveragePool", x, count_include_pad=g.pick(0, 1), **options)


@step(4)
def product(g, x, shape):
    need(shape)
    columns = g.pick(1, 5, 16, 31, 64)
    if len(shape) == 2 and g.chance(0.5):
        w, bias = g.weight(columns, shape[1], fan_in=shape[1]), g.weight(columns)
        return g.add("Gemm", x, w, bias, transB=1, alpha=g.pick(1.0, 0.5), beta=g.pick(1.0, 2.0))
    if len(shape) >= 2 and g.chance(0.15):
        return g.add("MatMul", g.weight(columns, shape[-2], fan_in=shape[-2]), x)
    if len(shape) >= 2 and g.chance(0.3):
        y = g.other(lambda other: len(other) >= 2 and other[-1] == shape[-1])
        return g.add("MatMul", x, swap_last(g, y))
    y = g.add("MatMul", x, g.weight(shape[-1], columns, fan_in=shape[-1]))
    return g.add("Add", *[y, g.weight(columns)][:: g.pick(1, -1)]) if g.chance(0.6) else y


def swap_last(g, x):
    *batch, rows, columns = range(g.values[x].ndim)
    return g.add("Transpose", x, perm=[*batch, columns, rows])


@step(2)
def attention(g, x, shape):
    """In the spellings of several exporters."""
    need(len(shape) == 3)
    heads, depth, memory = g.number(1, 3), g.pick(4, 9, 16), g.other(lambda s: len(s) == 3 and s[0] == shape[0])

    def project(source, order):
        features = g.values[source].shape[-1]
        y = g.add("MatMul", source, g.weight(features, heads * depth, fan_in=features))
        return g.add("Transpose", g.add("Reshape", y, [0, 0, heads, depth]), perm=order)

    q, k, v = project(x, [0, 2, 1, 3]), project(memory, [0, 2, 3, 1]), project(memory, [0, 2, 1, 3])
    if g.chance(0.3):
        scores = g.add("MatMul", g.add("Mul", q, depth**-0.25), g.add("Mul", k, depth**-0.25))
    else:
        scores = g.add(g.pick("Mul", "Div"), g.add("MatMul", q, k), g.pick(0.5, 2.0))
    if g.chance(0.6):
        scores = g.add("Add", scores, g.weight(*g.values[scores].shape[-g.number(1, 3) :]))
    weights = g.add("Softmax", scores)
    if g.chance(0.4):
        weights = g.add("Where", g.add("IsNaN", weights), 0.0, weights)
    y = g.add("Transpose", g.add("MatMul", weights, v), perm=[0, 2, 1, 3])
    return g.add("Reshape", y, [0, 0, -1])


@step(4)
def norm(g, x, shape):
    need(len(shape) >= 2)
    kind, channels = g.number(0, 5), [g.positive(shape[1]), g.weight(shape[1])]
    if kind <= 1:
        return g.add("BatchNormalization", x, *channels, g.weight(shape[1]), g.positive(shape[1]))
    if kind == 2:
        return g.add("InstanceNormalization", x, *channels, epsilon=0.05)
    if kind == 3:
        axis = g.pick(-1, -1, -2)
        scale, shift = g.positive(*shape[axis:]), g.weight(*shape[axis:])
        return g.add("LayerNormalization", x, scale, shift, axis=axis, epsilon=0.05)
    axes = [g.pick(-1, -1, 1)]
    centred = g.add("Sub", x, g.add("ReduceMean", x, axes)) if kind == 4 else x
    variance = g.add("ReduceMean", g.add("Pow", centred, 2.0), axes)
    return g.add("Div", centred, g.add("Sqrt", g.add("Add", variance, 0.05)))


@step(6)
def activation(g, x, shape=None):
    kind = g.pick(*["Relu"] * 4, "Clip", "Sigmoid", "Tanh", "HardSwish", "LeakyRelu", "Abs", "Neg", "SiLU", "GELU")
    if kind == "SiLU":
        return g.add("Mul", x, g.add("Sigmoid", x))
    if kind == "GELU":
        return g.add("Mul", g.add("Mul", x, g.add("Add", g.add("Erf", g.add("Div", x, 2**0.5)), 1.0)), 0.5)
    return g.add(kind, x, *([0.0, g.pick(1.0, 6.0)] if kind == "Clip" else []))


@step(8)
def binary(g, x, shape):
    op = g.pick("Add", "Add", "Mul", "Mul", "Sub", "Max", "Min")
    if g.chance(0.6):
        y = g.other(lambda other: all(a == b or 1 in (a, b) for a, b in zip(other[::-1], shape[::-1], strict=False)))
    else:
        sizes = [size if g.chance(0.4) else g.pick(1, 1, 3) if size == 1 else 1 for size in shape]
        y = g.weight(*sizes[g.number(0, len(shape)) :])
        if g.chance(0.2):
            return g.add("Div", x, g.positive(*y.shape))
    return g.add(op, *[x, y][:: g.pick(1, -1)])


@step(3)
def reduce(g, x, shape):
    need(shape)
    if g.chance(0.3):
        return g.add(g.pick("Softmax", "LogSoftmax"), x, axis=g.axis(shape))
    op = g.pick("ReduceMean", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceLogSumExp")
    axes = g.rng.permutation(len(shape))[: g.pick(1, 1, 2)]
    return g.add(op, x, axes, keepdims=g.pick(0, 1, 1))


@step(4)
def transpose(g, x, shape):
    need(len(shape) >= 2)
    usual = g.pick([0, *range(2, len(shape)), 1], [0, len(shape) - 1, *range(1, len(shape) - 1)])
    return g.add("Transpose", x, perm=usual if g.chance(0.5) else g.rng.permutation(len(shape)).tolist())


@step(4)
def reshape(g, x, shape):
    """Merges two axes or splits one, with sizes that are constants or come from `Shape`."""
    need(shape)
    axis = g.number(0, len(shape) - 1)
    if g.chance(0.2):
        return g.add("Squeeze", x, [axis]) if shape[axis] == 1 else g.add("Unsqueeze", x, [g.axis(shape)])
    factor = g.pick(*(n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0))
    middle, end = g.pick(([-1], axis + 2), ([factor, -1], axis + 1))
    if g.chance(0.5):
        return g.add("Reshape", x, [*shape[:axis], *middle, *shape[end:]])
    before, after = [g.add("Shape", x, end=axis)] if axis else [], [g.add("Shape", x, start=end)] if shape[end:] else []
    return g.add("Reshape", x, g.add("Concat", *before, middle, *after, axis=0))


@step(3)
def concat(g, x, shape):
    need(shape)
    axis = g.pick(min(1, len(shape) - 1), g.number(0, len(shape) - 1))

    def fits(other):
        return len(other) == len(shape) and (*other[:axis], *other[axis + 1 :]) == (*shape[:axis], *shape[axis + 1 :])

    parts = [x, *(g.other(fits) if g.chance(0.85) else g.weight(*shape) for _ in range(g.pick(1, 1, 2)))]
    return g.add("Concat", *parts[:: g.pick(1, -1)], axis=axis)


@step(4)
def cut(g, x, shape):
    need(shape)
    axis, kind = g.axis(shape), g.number(0, 3)
    size = shape[axis]
    if kind == 0:
        first, second = g.add("Split", x, outputs=2, axis=axis, num_outputs=2)
        return g.add("Mul", first, g.add("Sigmoid", second)) if size % 2 == 0 else g.pick(first, second)
    if kind == 1:
        return g.add("Gather", x, g.rng.integers(-size, size, g.pick((), (3,), (2, 2))), axis=axis)
    start, end = g.pick(0, g.number(-size, size)), g.pick(2**62, -(2**62), g.number(-size, size))
    return g.add("Slice", x, [start], [end], [axis], [g.pick(1, 1, 2, -1, -3)])


@step(3)
def pad(g, x, shape):
    need(shape)
    first, mode = g.pick(2, 2, 0), g.pick("constant", "constant", "reflect", "edge")
    most = [0 if axis < first else min(2, size - 1) if mode == "reflect" else 2 for axis, size in enumerate(shape)]
    y = g.add("Pad", x, [g.number(0, n) for n in most * 2], g.pick(0.0, 0.0, -1.5), mode=mode)
    return g.pick(conv, pool)(g, y, g.values[y].shape) if g.chance(0.5) else y


@step(3)
def enlarge(g, x, shape):
    need(shape)
    kind = g.number(0, 4)
    if kind == 0:
        return g.add("Tile", x, [g.pick(1, 1, 2) for _ in shape])
    if kind == 1:
        return g.add("Expand", x, [g.pick(1, 3) if size == 1 else 1 for size in shape])
    need(len(shape) == 4)
    if kind == 2:
        return g.add("DepthToSpace", x, blocksize=2, mode=g.pick("DCR", "CRD"))
    return g.add("Resize", x, "", np.float32([1, 1, 2, g.pick(2, 1, 4)]), mode=g.pick("nearest", "linear"))


@step(2)
def select(g, x, shape):
    g.keep_clear(x, np.abs(g.values[x] - 0.3))
    above = g.add("Greater", x, 0.3)
    if g.chance(0.2):
        return g.add("Gather", g.add("Reshape", x, [-1]), g.add("NonZero", g.add("Reshape", above, [-1])))
    if g.chance(0.3):
        return g.add("Mul", g.add("Cast", above, to=1), x)
    return g.add("Where", above, g.other(lambda other: other == shape), g.pick(x, -1.0))


@step(2)
def order(g, x, shape):
    need(shape)
    axis, kind = g.axis(shape), g.number(0, 3)
    if kind == 0:
        return g.add("CumSum", x, axis, exclusive=g.pick(0, 1), reverse=g.pick(0, 1))
    if kind == 1:
        return g.add("TopK", x, [g.number(1, shape[axis])], outputs=2, axis=axis, largest=g.pick(0, 1))[0]
    if kind == 2:
        places = g.rng.integers(shape[axis], size=shape)
        return g.add("ScatterElements", x, places, g.other(lambda other: other == shape), axis=axis, reduction="add")
    g.keep_clear(x, np.diff(np.sort(np.moveaxis(g.values[x], axis, 0), 0)[-2:], axis=0))
    return g.add("GatherElements", g.other(lambda other: other == shape), g.add("ArgMax", x, axis=axis), axis=axis)
