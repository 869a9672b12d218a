"""Each operator against NumPy, on both targets: built once with open sizes and run at several, then built for one."""

import math

import numpy as np
import pytest

import tilewright as tw
from support import CPU_TARGETS, assert_close, assert_gives, random_array
from tilewright import ops

SIZES = [dict(zip("abcd", sizes, strict=True)) for sizes in [(2, 7, 13, 3), (1, 1, 1, 1), (5, 1, 37, 2)]]
EMPTY = [dict(zip("abcd", sizes, strict=True)) for sizes in [(0, 3, 5, 2), (3, 0, 5, 2), (3, 5, 0, 2)]]
CASES = {}


def case(name, shapes, build, oracle, dtype="float32", empty=True):
    """A shape is a string, with a letter for each open size and a digit for each fixed one."""
    assert name not in CASES
    CASES[name] = shapes.split(","), build, oracle, dtype, empty


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def dilated(x):
    result = np.full(
        [max((size - 1) * stride + 1, 0) for size, stride in zip(x.shape, (1, 3), strict=True)], 2, x.dtype
    )
    result[:, ::3] = x
    return result


case("dense", "ab,cb,c", ops.dense, lambda x, w, b: x @ w.T + b)
case(
    "dense widens",
    "ab,cb",
    lambda x, w: ops.dense(ops.multiply(x, 14), w, out_dtype="int32"),
    lambda x, w: (x * 14).astype("i") @ w.T,
    "int8",
)
for ta in (False, True):
    for tb in (False, True):
        left, right = "ba" if ta else "ab", "cb" if tb else "bc"
        flips = {"transpose_a": ta, "transpose_b": tb}
        case(
            f"matmul {ta} {tb}",
            f"{left},{right},c",
            lambda *xs, flips=flips: ops.matmul(*xs, **flips),
            lambda x, y, bias, spec=f"{left},{right}->ac": np.einsum(spec, x, y) + bias,
        )
        case(
            f"batch_matmul {ta} {tb}",
            f"d{left},{'1' if ta else 'd'}{right}",
            lambda *xs, flips=flips: ops.batch_matmul(*xs, **flips),
            lambda x, y, spec=f"d{left},d{right}->dac": np.einsum(spec, x, y),
        )
case("attention", "dab,dbc,dc5", ops.attention, lambda q, k, v: softmax(q @ k) @ v)
for name in ["sum", "prod", "mean", "variance", "max", "min", "all", "any", "argmax", "argmin"]:
    theirs, ours, is_truth = getattr(np, name.replace("variance", "var")), getattr(ops, name), name in ("all", "any")
    options = {"dtype": "bool" if is_truth else "float64", "empty": is_truth or name in ("sum", "prod")}
    case(name, "abc", ours, theirs, **options)
    case(
        f"{name} last",
        "abc",
        lambda x, f=ours: f(x, -1, keepdims=True),
        lambda x, f=theirs: f(x, -1, keepdims=True),
        **options,
    )
    case(
        f"{name} exclude", "abc", lambda x, f=ours: f(x, [0, -1], exclude=True), lambda x, f=theirs: f(x, 1), **options
    )
for name in ["add", "subtract", "multiply", "divide", "maximum", "minimum"]:
    case(name, "a1c,bc", getattr(ops, name), getattr(np, name))
for name in ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "logical_and", "logical_or"]:
    case(name, "a1c,bc", getattr(ops, name), getattr(np, name), "int16")
for name in ["negative", "abs", "exp", "tanh", "logical_not", "copy", "flip", "transpose", "argwhere"]:
    case(
        name, "abc", getattr(ops, name), getattr(np, name), "int8" if name in ("argwhere", "logical_not") else "float32"
    )
case("sqrt and log", "ab", lambda x: ops.log(ops.sqrt(ops.abs(x))), lambda x: np.log(np.sqrt(abs(x))))
case("relu", "ab", ops.relu, lambda x: np.maximum(x, 0))
case("cast", "ab", lambda x: ops.cast(ops.multiply(x, 9), "int16"), lambda x: (x * 9).astype("int16"))
case("bias_add", "abc,b", ops.bias_add, lambda x, b: x + b[:, None])
case("softmax", "abc", ops.softmax, softmax)
case("softmax first", "abc", lambda x: ops.softmax(x, 0), lambda x: softmax(x, 0))
case(
    "layer_norm",
    "abc,c,c",
    ops.layer_norm,
    lambda x, g, b: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + np.float32(1e-5)) * g + b,
    empty=False,
)
case("gelu", "ab", ops.gelu, lambda x: x * (1 + np.vectorize(math.erf, otypes="f")(x / 2**0.5)) / 2)
case(
    "cross_entropy",
    "ac,ac",
    lambda x, y: ops.cross_entropy(ops.abs(x), y),
    lambda x, y: -(np.log(abs(x)) * y).sum() / len(x),
    empty=False,
)
case("with logits", "ac,ac", ops.cross_entropy_with_logits, lambda x, y: -(x * y).sum() / len(x), empty=False)
case("flip plus one", "abc", lambda x: ops.add(ops.flip(x, -1), 1), lambda x: x[..., ::-1] + 1)
case("transpose negative", "abc", lambda x: ops.transpose(x, (-1, 0, -2)), lambda x: x.transpose(2, 0, 1))
case("expand_dims", "ab", lambda x: ops.expand_dims(x, (0, -1, 2)), lambda x: np.expand_dims(x, (0, -1, 2)))
case("squeeze", "a1b1", lambda x: ops.squeeze(x, (-1, 1)), lambda x: x.squeeze((1, 3)))
case("dilate", "ab", lambda x: ops.dilate(x, (1, 3), 2), dilated)
case("reshape", "a6b", lambda x: ops.reshape(x, (3, -1, 2)), lambda x: x.reshape(3, x.size // 6, 2))
case("reshape_like", "abc,cab", lambda x, y: ops.add(ops.reshape_like(x, y), y), lambda x, y: x.reshape(y.shape) + y)
case("batch_flatten", "abc", ops.batch_flatten, lambda x: x.reshape(len(x), math.prod(x.shape[1:])))
case("concat", "ab,ac,a3", lambda *xs: ops.concat(xs, -1), lambda *xs: np.concatenate(xs, -1))
case("pad", "ab", lambda x: ops.pad(x, [(1, 0), (2, 3)], 7), lambda x: np.pad(x, [(1, 0), (2, 3)], constant_values=7))
case("slice", "abc", lambda x: ops.slice(x, [1, -3, None], [None, 5, -9], [1, 2, -3]), lambda x: x[1:, -3:5:2, :-9:-3])
case(
    "slice by a size",
    "c,b",
    lambda x, y: ops.slice(x, [y.shape[0] - 3], [y.shape[0]]),
    lambda x, y: x[len(y) - 3 : len(y)],
)
case(
    "take", "a9b,cd", lambda x, i: ops.take(x, ops.minimum(i, 8), 1), lambda x, i: x.take(np.minimum(i, 8), 1), "int32"
)
for name, ours, theirs in [
    ("softmax", ops.softmax, softmax),
    ("sum", lambda x: ops.sum(x, 0), lambda x: x.sum(0)),
    ("dense", lambda x: ops.dense(x, tw.constant(np.ones((2, 5), "f"))), lambda x: x @ np.ones((5, 2), "f")),
    ("attention", lambda x: ops.attention(x, ops.transpose(x), x), lambda x: softmax(x @ x.T) @ x),
]:
    case(f"{name} of a few rows", "c5", lambda x, f=ours: f(ops.slice(x, [0], [3])), lambda x, f=theirs: f(x[:3]))
case(
    "scores scaled by a size",
    "1cc",
    lambda x: ops.batch_matmul(ops.softmax(ops.divide(ops.batch_matmul(x, x), x.shape[1])), x),
    lambda x: softmax(x @ x.mT / max(x.shape[1], 1)) @ x.mT,
)
case(
    "attention of constants",
    "2c",
    lambda v: ops.attention(*[tw.constant(np.eye(2, dtype="f"))] * 2, v),
    lambda v: softmax(np.eye(2, dtype="f")) @ v,
)
case("shape_of", "a3b", ops.shape_of, lambda x: np.array(x.shape))
case("arange by a size", "c", lambda x: ops.arange(x.shape[0], 1, -3), lambda x: np.arange(len(x), 1, -3))
case(
    "broadcast_to",
    "a1,c",
    lambda x, y: ops.broadcast_to(x, (2, 1, *y.shape)),
    lambda x, y: np.broadcast_to(x, (2, len(x), len(y))),
)
case(
    "NCHW4c to NCHW2c",
    "abcd4",
    lambda x: ops.layout_transform(x, "NCHW4c", "NCHW2c"),
    lambda x: (
        x.reshape(*x.shape[:4], 2, 2).transpose(0, 1, 4, 2, 3, 5).reshape(len(x), 2 * x.shape[1], *x.shape[2:4], 2)
    ),
)
case(
    "NCHW6n to NHWC",
    "abcd6",
    lambda x: ops.layout_transform(x, "NCHW6n", "NHWC"),
    lambda x: x.transpose(0, 4, 2, 3, 1).reshape(6 * len(x), *x.shape[2:4], x.shape[1]),
)
case("tile", "ab", lambda x: ops.tile(x, (2, 3)), lambda x: np.tile(x, (2, 3)))
case("split", "a5", lambda x: ops.split(x, (2, 3), 1)[1], lambda x: x[:, 2:])
case("leaky_relu", "ab,b", ops.leaky_relu, lambda x, slope: np.where(x < 0, x * slope, x))
case(
    "softplus",
    "ab",
    lambda x: ops.softplus(ops.elu(x, 9)),
    lambda x: np.logaddexp(0, np.where(x < 0, 9 * np.expm1(x), x)),
)
case(
    "pad by edge and reflection",
    "b4",
    lambda x: ops.pad(ops.pad(x, [(2, 1), (0, 0)], mode="edge"), [(0, 0), (3, 2)], mode="reflect"),
    lambda x: np.pad(np.pad(x, [(2, 1), (0, 0)], "edge"), [(0, 0), (3, 2)], "reflect"),
    empty=False,
)
case(
    "resize",
    "ab2",
    lambda x: ops.resize(ops.resize(x, [None, x.shape[1] * 2, None]), [None, None, 4], mode="linear"),
    lambda x: x.repeat(2, 1) @ np.float32([[1, 0.75, 0.25, 0], [0, 0.25, 0.75, 1]]),
    empty=False,
)
case(
    "group_norm",
    "abc",
    lambda x: ops.group_norm(x, x.shape[1], epsilon=0.5),
    lambda x: (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 0.5),
    empty=False,
)
case("CH to C4cH", "8c", lambda x: ops.layout_transform(x, "CH", "C4cH"), lambda x: x.reshape(2, 4, x.shape[1]))


@pytest.mark.parametrize("name", CASES)
def test_operator(target, rng, name):
    shapes, build, oracle, dtype, empty = CASES[name]

    def sized(sizes):
        return [[int(letter) if letter.isdigit() else sizes[letter] for letter in shape] for shape in shapes]

    def built(sizes):
        inputs = [tw.placeholder(shape, dtype) for shape in sized(sizes)]
        return tw.build(inputs, build(*inputs), target, threads=2)

    open_build, runs = built({letter: tw.dim(letter) for letter in "abcd"}), SIZES + (EMPTY if empty else [])
    for kernel, sizes in [*((open_build, sizes) for sizes in runs), *((built(sizes), sizes) for sizes in runs[::2])]:
        arrays = [random_array(rng, shape, dtype) for shape in sized(sizes)]
        assert_gives(kernel, arrays, oracle(*arrays), message=str(sizes))


def test_every_operator_has_a_docstring():
    assert [name for name in ops.__all__ if not getattr(ops, name).__doc__] == []


def test_an_open_size_that_turns_out_to_be_one_broadcasts(target, rng):
    x, y = tw.placeholder((tw.dim("a"), 5), name="x"), tw.placeholder((tw.dim("b"), tw.dim("c")), name="y")
    kernel = tw.build([x, y], ops.sum(ops.subtract(x, y), 1), target)
    for a, b, c in [(7, 7, 5), (1, 7, 1), (7, 1, 5), (1, 1, 1), (0, 1, 5), (1, 0, 1)]:
        arrays = [random_array(rng, (a, 5)), random_array(rng, (b, c))]
        assert_gives(kernel, arrays, (arrays[0] - arrays[1]).sum(1))
    with pytest.raises(tw.Error, match=r"do not broadcast \(a = 2 from axis 0 of 'x', b = 3 from axis 0 of 'y'\)"):
        kernel(np.ones((2, 5), "f"), np.ones((3, 5), "f"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_floats_are_multiplied_and_summed_in_float32(target, dtype):
    x, numpy = tw.placeholder((2, 4097), dtype), tw.DType(dtype).numpy
    results = [ops.dense(x, x, out_dtype="float32"), ops.mean(x, 1), ops.softmax(x), ops.variance(x, 1)]
    got = tw.build([x], results, target)(np.full(x.shape, 300, numpy))
    wants = [
        np.full((2, 2), 9e4 * 4097, "f"),
        np.full(2, 300, numpy),
        np.full(x.shape, 1 / 4097, numpy),
        np.zeros(2, numpy),
    ]
    for result, want in zip(got, wants, strict=True):
        assert_close(result, want, 1e-4)


def test_a_large_mean_costs_no_variance_and_a_long_sum_no_terms(target, rng):
    x, data = tw.placeholder((3, 999)), random_array(rng, (3, 999)) + 3000
    assert_close(tw.build([x], ops.variance(x, 1), target)(data), data.astype(float).var(1).astype("f"), 1e-3)
    y = tw.placeholder((1000, 1000, 8))
    assert_close(tw.build([y], ops.mean(y, (0, 1)), target)(np.full(y.shape, 0.7, "f")), np.full(8, 0.7, "f"), 5e-5)


X, N = tw.placeholder((2, 6, 5, 5), name="x"), tw.dim("n")


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: ops.layout_transform(X, "NCHW", "NCHW4c"), "a block of 4 does not divide axis C, which has 6"),
        (lambda: ops.layout_transform(X, "NCHW", "NCH"), "do not have the same axes"),
        (lambda: ops.layout_transform(X, "NCH4w", "NCHW"), "is not a layout"),
        (lambda: ops.layout_transform(X, "NCH4c", "NCH"), "is not in the layout NCH4c"),
        (lambda: ops.batch_matmul(X, X, out_shape=(2, 7, 5, 5)), r"give \[2, 6, 5, 5\], not \[2, 7, 5, 5\]"),
        (lambda: ops.batch_matmul(X, ops.transpose(X, (1, 0, 2, 3)), out_shape=X.shape), "do not broadcast"),
        (lambda: ops.matmul(X, X), "two matrices"),
        (lambda: ops.conv(X, tw.placeholder((3, 5, 1, 1))), "6 channels, but the weights expect 1 x 5"),
        (lambda: ops.conv(tw.placeholder([2] * 6), tw.placeholder([2] * 6)), "1 to 3 spatial axes"),
        (lambda: ops.max_pool(X, 6), "a window that spans 6 does not fit axis H"),
        (lambda: ops.bias_add(X, tw.placeholder((5,))), "a vector of 6"),
        (lambda: ops.squeeze(tw.placeholder((N, 1))), "name the axes"),
        (lambda: ops.sum(X, (1, -3)), "name one axis twice"),
        (lambda: ops.slice(X, [0], [1], [0]), "a step other than 0"),
        (lambda: ops.take(X, X), "must be integers"),
        (lambda: ops.remainder(X, 2), "'b' must be a tensor"),
        (lambda: ops.split(X, 2), "the size of each part"),
        (lambda: ops.sinh(ops.cast(X, "int32")), "sinh: the data must be float"),
        (lambda: ops.conv2d_nchwc(X, X), "two blocks of fixed size"),
        (lambda: ops.power(X, "a"), "wrong kind"),
        (lambda: tw.build([], ops.arange(0.0, 1e308, 1e-308)), "too large for any machine"),
        (lambda: ops.arange(0, 5, 0), "the step is 0"),
        (lambda: ops.relu(np.ones(3)), "must be a tensor.*tw.constant"),
        (lambda: ops.reshape(X, -1), "wrong kind"),
        (lambda: tw.constant([[1, 2], [3]]), "must be an array of numbers"),
        (lambda: tw.compute((2,), lambda i: sum(X[i, 0, 0, 0] for _ in range(500))), "use tw.sum"),
        (lambda: tw.build([X], ops.broadcast_to(X, (2**30, 2**30, 1, 1, 1, 1))), "too large for any machine"),
    ],
)
def test_a_mistake_in_static_sizes_is_refused_at_once(define, message):
    with pytest.raises(tw.Error, match=message):
        define()


@pytest.mark.parametrize(
    ("build", "bad", "message"),
    [
        (lambda x, y: ops.dense(x, y), (3, 5), "must share K"),
        (lambda x, y: ops.reshape_like(x, y), (3, 5), "the same number of elements"),
        (lambda x, y: ops.layout_transform(y, "CH", "C4cH"), (6, 4), "block of 4 does not divide axis C.*m = 6"),
        (lambda x, y: ops.max_pool(ops.expand_dims(y, 0), 3), (4, 2), "window that spans 3 does not fit"),
        (lambda x, y: ops.sum(ops.broadcast_to(x, (y.shape[0] - 3, 4, 4))), (1, 4), "the size m - 3 is negative"),
        (lambda x, y: ops.shape_of(ops.broadcast_to(x, (y.shape[0] - 3, 4, 4))), (1, 4), "m - 3 is negative"),
        (lambda x, y: ops.global_max_pool(ops.expand_dims(y, (0, 1)), layout="NCW4c"), (4, 3), "not in the layout"),
        (lambda x, y: ops.argmax(y, 1), (4, 0), "axis 1 is empty"),
        (lambda x, y: ops.take(y, tw.constant([3, -4])), (3, 4), "out of range for axis 0 of 'y'"),
        (lambda x, y: ops.take(y, tw.constant([0])), (0, 4), "out of range for axis 0 of 'y'"),
        (lambda x, y: ops.broadcast_to(x, (y.shape[0] * y.shape[0], 4, 4)), (2**22, 0), "cannot allocate .* MB"),
        (lambda x, y: ops.sum(ops.softmax(ops.broadcast_to(x, (y.shape[0], 4, 4)), 0)), (2**40, 0), "cannot allocate"),
    ],
)
def test_a_mistake_in_open_sizes_fails_one_run(target, build, bad, message):
    x, y = tw.placeholder((4, 4), name="x"), tw.placeholder((tw.dim("m"), N), name="y")
    kernel, good = tw.build([x, y], build(x, y), target), np.arange(16, dtype="f").reshape(4, 4)
    before = kernel(good, good)
    with pytest.raises(tw.Error, match=message):
        kernel(good, np.zeros(bad, "f"))
    assert_close(kernel(good, good), before, 0)


@pytest.mark.parametrize("target_name", ["reference", *CPU_TARGETS])
def test_sine_cosine_and_tangent_are_accurate_at_any_size(rng, target_name):
    sizes = random_array(rng, 4000) * 10 ** rng.uniform(-30, 37, 4000)
    data = np.float32([*sizes, *np.arange(-40, 40) * math.pi / 2, np.inf, np.nan])
    x = tw.placeholder(data.shape)
    results = tw.build([x], [ops.sin(x), ops.cos(x), ops.tan(x)], target_name)(data)
    for got, oracle in zip(results, (np.sin, np.cos, np.tan), strict=True):
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(got, oracle(data.astype(float)), rtol=2e-7)
