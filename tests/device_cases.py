"""Seeded random workloads for the templates of GPUs and ARM, and the check that a template gets them right."""

import itertools

import numpy as np

import tilewright as tw
from cases import Case
from support import assert_gives, configs, random_array
from tilewright import ops
from tilewright.backends.gpu.tiled import Tiled


class DeviceCase(Case):
    """A `small` one is for a checker that interprets."""

    def __init__(self, seed, small=False):
        super().__init__(seed)
        self.small, self.halves = small, False

    def size(self, *options):
        return self.pick(*(options[: (len(options) + 1) // 2] if self.small else options))

    def data(self, shape, dtype="float32", open_axes=(), may_be_constant=False):
        if may_be_constant and self.rng.random() < 0.1:
            return tw.constant(random_array(self.rng, shape, dtype))
        return super().data(shape, dtype, open_axes)

    def floats(self):
        return "float16" if self.halves else self.pick(*["float32"] * 6, "float16", "float64")

    def window(self, rank):
        window, sizes, options = super().window(rank)
        return window, [min(size, 9) if self.small else size for size in sizes], options

    def conv(self, groups, channels, filters, rank=2, dtype=None, **more):
        window, sizes, options = self.window(rank)
        x, layout = self.image(groups * channels, sizes, dtype := dtype or self.floats())
        shape = [groups * filters, channels, *window] if layout[1] == "C" else [*window, channels, groups * filters]
        return ops.conv(x, self.weights(shape, dtype), groups=groups, layout=layout, **options, **more)

    def verify(self, result, key, target, device, **options):
        """Build with random configs (sometimes the default) until one fits the device, and compare with `reference`."""
        result = self.with_epilogue(result)
        want = tw.build(self.inputs, result, "reference")(*self.arrays)
        for attempt in itertools.count():
            with configs(self.rng if attempt < 20 and self.rng.random() < 0.85 else None) as used:
                try:
                    kernel = tw.build(
                        self.inputs, result, target, template=key.split("/")[-1], device=device, **options
                    )
                except tw.LimitError:
                    assert attempt < 20, "the default config must fit"
                    continue
            assert key in used, used
            tolerance = 1e-2 if result.dtype == "float16" else 5e-4
            assert_gives(kernel, self.arrays, want, tolerance, str(used), rounds=1)
            break


def of_halves(maker):
    """Products of float16 that have at least two rows and two columns."""

    def make(case):
        case.halves = True
        while True:
            case.inputs, case.arrays = [], []
            call = (result := maker(case)).call
            while "out_dtype" not in call.attrs:
                call = call.inputs[0].call
            p = Tiled().product(tw.Workload(call, call.inputs, (False, False), None))
            if 1 not in (p.left.size, p.right.size):
                return result

    return make


def conv2d(case):
    return case.conv(1, case.size(1, 3, 8, 9, 20, 70), case.size(1, 5, 8, 16, 37, 70))


def conv1d(case):
    return case.conv(1, case.size(3, 8, 21), case.size(4, 5, 37), 1)


def conv3d(case):
    return case.conv(1, case.size(3, 4, 9), case.size(2, 5, 16), 3)


def group_conv2d(case):
    return case.conv(case.pick(2, 3), case.size(2, 4, 9, 16), case.size(1, 4, 8, 19))


def depthwise_conv2d(case):
    return case.conv(case.size(2, 4, 7, 16, 35), 1, case.pick(1, 1, 1, 2, 3))


def blocked_depthwise(case):
    groups, each = case.pick((4, 1), (8, 1), (2, 2), (4, 3), *[] if case.small else [(36, 1), (3, 4)])
    return case.conv(groups, 1, each)


def window_3x3(case):
    sizes = [case.size(3, 5, 6, 13, 18) for _ in range(2)]
    channels, filters = case.size(1, 4, 6, 20), case.size(1, 5, 8, 37)
    x, layout = case.image(channels, sizes, dtype := case.pick("float32", "float32", "float64"))
    w = case.weights([filters, channels, 3, 3] if layout[1] == "C" else [3, 3, channels, filters], dtype)
    return ops.conv(x, w, layout=layout, padding=case.pick(0, 1, 2, [0, 0, 1, 1], [2, 0, 0, 1]))


def int8(case, groups):
    """Plain or packed data with plain or packed weights, over the whole range of a byte."""
    (window, sizes, options), channels, filters = case.window(2), 4 * case.size(1, 2, 3, 9), 4 * case.size(1, 2, 5, 9)
    x, w = [case.pick(1, 2), groups * channels, *sizes], [groups * filters, channels, *window]
    if case.pick(False, True):
        x, options["layout"] = [x[0], x[1] // 4, *sizes, 4], "NCHW4c"
    if case.pick(False, True):
        w, options["weight_layout"] = [w[0] // 4, w[1] // 4, *window, 4, 4], "OIHW4o4i"
    data = case.data(x, "int8", [0, 2, 3])
    case.arrays[-1] = case.rng.integers(-128, 128, x, "int8")
    weights = case.pick(tw.constant(case.rng.integers(-128, 128, w, "int8")), None) or case.data(w, "int8")
    return ops.conv(data, weights, groups=groups, out_dtype="int32", **options)


def int8_conv2d(case):
    return int8(case, 1)


def int8_group_conv2d(case):
    return int8(case, case.pick(2, 3))


def deformable_conv2d(case):
    (window, sizes, options), groups, sharing = case.window(2), case.pick(1, 1, 2), case.pick(1, 2)
    x = case.data([case.pick(1, 2), 2 * case.size(1, 2, 5), *sizes], open_axes=[0])
    w = case.weights([groups * case.size(1, 5, 18), x.shape[1] // groups, *window])
    outputs, taps = ops.conv(x, w, groups=groups, **options).shape[2:], sharing * window[0] * window[1]
    images = len(case.arrays[0])
    offset = case.data([images, 2 * taps, *outputs], open_axes=[0])
    case.arrays[-1] *= 2
    mask = case.data([images, taps, *outputs], open_axes=[0]) if case.pick(False, True) else None
    return ops.deformable_conv2d(x, offset, w, mask, groups=groups, deformable_groups=sharing, **options)


def dense(case, dtype=None):
    depth, dtype = case.size(1, 7, 16, 40, 131), dtype or case.floats()
    x = case.data(
        [*case.pick([], [case.size(1, 13, 50)], [3, case.size(2, 5, 23)]), depth], dtype, case.pick([0], [0, 1])
    )
    shape = [case.size(1, 9, 12, 50, 101), depth]
    w = case.data(shape, dtype, [0, 1]) if case.symbolic and case.pick(True, False) else case.weights(shape, dtype)
    return ops.dense(x, w, out_dtype="int32" if dtype == "int8" else None)


def any_dense(case):
    return dense(case, case.pick(None, None, "int8"))


def batch_matmul(case):
    rows, columns, depth = (case.size(1, 6, 8, 17, 70) for _ in range(3))
    flips, dtype = {"transpose_a": case.pick(False, True), "transpose_b": case.pick(False, True)}, case.floats()
    a = case.data([2, case.pick(1, 3), *[rows, depth][:: -1 if flips["transpose_a"] else 1]], dtype, [0, 2, 3])
    b = case.data(
        [*case.pick([], [3], [2, 1]), *[depth, columns][:: -1 if flips["transpose_b"] else 1]], dtype, [2, 3], True
    )
    return ops.batch_matmul(a, b, **flips)


def pool(case, op, **more):
    window, sizes, options = case.window(case.pick(1, 2, 2, 2, 3))
    x, layout = case.image(case.size(1, 4, 6, 8, 35), sizes, case.floats())
    return op(x, window, layout=layout, ceil_mode=case.pick(False, True), **options, **more)


def max_pool(case):
    return pool(case, ops.max_pool)


def avg_pool(case):
    return pool(case, ops.avg_pool, count_include_pad=case.pick(False, True))


def reduction(case):
    long = [[700], [2, 900]] if case.small else [[40_000], [2, 70_001], [3000, 3]]
    shape = case.pick([case.size(1, 2, 7, 33, 129) for _ in range(2)], [2, 5, 9, 7], [case.size(5, 33), 4], *long)
    x = case.data(shape, case.pick("float32", "float32", "float64", "int32", "int8"), [0, 1])
    if x.dtype.is_float:
        case.arrays[-1] /= np.sqrt(case.arrays[-1].size)
    op = case.pick(ops.sum, ops.mean, ops.max, ops.min, ops.argmax, ops.argmin)
    axes = [axis for axis in range(len(shape)) if case.pick(True, False)] or None
    return op(case.pick(ops.copy, ops.abs)(x), axes, keepdims=case.pick(False, True))


def rows(case):
    x = case.data([*case.pick([1], [5], [3, 7]), case.size(2, 7, 64, 130, 9001)], case.floats(), [0, 1, 2])
    return case.pick(ops.softmax, ops.layer_norm)(x)


def elementwise(case):
    shape = [case.size(1, 2, 4, 7, 12, 19) for _ in range(case.pick(1, 2, 3))]
    x, y = case.data(shape, open_axes=[0, 1, 2]), case.data([case.pick(size, 1) for size in shape], open_axes=[0])
    moves = ops.flip, ops.transpose, lambda t: ops.concat([t, t, t], -1), lambda t: ops.pad(t, [(1, 3)] * t.ndim, 3)
    return ops.tanh(case.pick(*moves)(ops.multiply(x, y)))


GENERAL = {
    "gpu/conv1d/direct": conv1d,
    "gpu/conv2d/direct": conv2d,
    "gpu/conv3d/direct": conv3d,
    "gpu/conv2d/int8": int8_conv2d,
    "gpu/group_conv2d/direct": group_conv2d,
    "gpu/group_conv2d/narrow": group_conv2d,
    "gpu/group_conv2d/int8": int8_group_conv2d,
    "gpu/group_conv2d/int8_narrow": int8_group_conv2d,
    "gpu/depthwise_conv2d/direct": depthwise_conv2d,
    "gpu/deformable_conv2d/direct": deformable_conv2d,
    "gpu/dense/direct": any_dense,
    "gpu/dense/vector": any_dense,
    "gpu/batch_matmul/direct": batch_matmul,
    "gpu/max_pool/direct": max_pool,
    "gpu/avg_pool/direct": avg_pool,
    "gpu/reduction": reduction,
    "gpu/rows": rows,
    "gpu/elementwise": elementwise,
}
