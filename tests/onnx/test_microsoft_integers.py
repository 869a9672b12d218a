"""ONNX Runtime's own operators on integers, against ONNX Runtime.

Signed weights have seven bits, because ONNX Runtime saturates sums of uint8 times int8 on processors without VNNI.
"""

import numpy as np
import pytest
from onnx.helper import make_opsetid

import tilewright as tw
from quantised_models import Builder
from support import assert_close, configs, random_array, run_onnxruntime


class MicrosoftBuilder(Builder):
    def __init__(self, rng):
        super().__init__(rng, is_exact=False)

    def __call__(self, op, *inputs, **attributes):
        return super().__call__(op, *inputs, **{"domain": "com.microsoft"} | attributes)

    def parameters(self, dtype, exponent=-5):
        """A scale, and a zero point near the middle of the range."""
        return self.scale(exponent), np.array(np.iinfo(dtype).min + int(self.rng.integers(96, 160)), dtype)

    def weight(self, shape, dtype="int8"):
        return np.asarray(self.bytes(shape, dtype) // 2)

    def compiled(self, feed, open_axes, outputs, target):
        """The model, and its compiled form. `open_axes` names the open axes of each input."""
        model = self.model(feed, *outputs)
        model.opset_import.append(make_opsetid("com.microsoft", 1))
        for info in model.graph.input:
            for axis, name in open_axes.get(info.name, {}).items():
                info.type.tensor_type.shape.dim[axis].dim_param = name
        return model, tw.compile(model, target)

    def check(self, feeds, open_axes, outputs, target, tolerance=1e-4):
        """Compare each output. A few bytes may be off by one, where a value lay between two."""
        model, compiled = self.compiled(feeds[0], open_axes, outputs, target)
        ops = {name: node.op_type for node in self.nodes for name in node.output}
        for feed in feeds:
            for (name, got), want in zip(compiled.run(feed).items(), run_onnxruntime(model, feed), strict=True):
                message = f"{name} of {ops[name]}"
                if want.dtype.itemsize > 1:
                    assert_close(got, want, tolerance, message)
                    continue
                assert (got.shape, got.dtype) == (want.shape, want.dtype), message
                errors = abs(got.astype(int) - want)
                assert errors.max() <= 1, message
                assert errors.sum() <= 1 + errors.size // 100, message


@pytest.mark.long
@pytest.mark.seeds(1, 6)
def test_elementwise_operators(target, seed):
    rng = np.random.default_rng(seed)
    dtype = ["uint8", "int8"][seed % 2]
    b = MicrosoftBuilder(rng)
    x = ("x", *b.parameters(dtype))
    y = ("y", *b.parameters(dtype))
    result = b.parameters(dtype, -4)
    shares = np.float32(1 / 200.7), np.array(np.iinfo(dtype).min, dtype)
    outputs = [
        b("QLinearAdd", *x, *y, *result),
        b("QLinearMul", *x, *y, result[0]),
        b("QLinearSigmoid", *x, *shares),
        b("QLinearLeakyRelu", *x[:2], "", *result, alpha=0.2),
        b("QLinearSoftmax", *x, *shares, opset={"uint8": 11, "int8": 13}[dtype], axis=1),
        b("QLinearConcat", *x[1:], *x, "x", *y[1:], axis=-2),
        b("QLinearWhere", random_array(rng, (19,), "bool"), *x, *y, *result),
        b("QuantizeLinear", b("DequantizeLinear", *x), b.scale(-12, 3), np.int16([5, -7, 0])),
    ]
    feeds = [{"x": b.bytes((2, 3, rows, 19), dtype), "y": b.bytes((rows, 1), dtype)} for rows in (7, 1)]
    b.check(feeds, {"x": {2: "rows"}, "y": {0: "rows"}}, outputs, target)


@pytest.mark.long
@pytest.mark.seeds(1, 4)
def test_pools_and_convolutions(target, seed):
    rng = np.random.default_rng(seed)
    dtype, channels_last = [("uint8", 1), ("int8", 0), ("uint8", 0), ("int8", 1)][seed % 4]
    b = MicrosoftBuilder(rng)
    x = ("x", *b.parameters(dtype))
    result = b.parameters(dtype, -6)
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 0, 1], "ceil_mode": 1}
    layout = {"channels_last": channels_last}
    w = b.weight((18, 9, 3, 3)), b.scale(-11, 18), np.zeros(18, "int8")
    bias = rng.integers(-999, 999, 18, np.int32)
    outputs = [
        b("QLinearAveragePool", *x, *result, **window, **layout, count_include_pad=channels_last),
        b("QLinearGlobalAveragePool", *x, *b.parameters(dtype, -8), **layout),
        b("NhwcMaxPool", "x", **window),
        b("QLinearConv", *x, *w, *result, bias, pads=[1, 0, 1, 2], **layout),
    ]
    feeds = [{"x": b.bytes((2, 9, width, 9), dtype)} for width in (13, 4)]
    with configs() as used:
        b.check(feeds, {"x": {2: "width"}}, outputs, target)
    assert any(name.startswith("cpu/conv2d/int8") for name in used) or not target.startswith("cpu")


def test_reduce_mean(rng):
    """ONNX Runtime defines this operator, but has no kernel for it."""
    b = MicrosoftBuilder(rng)
    x = b.bytes((3, 7, 5), "uint8")
    y = b("QLinearReduceMean", "x", np.float32(0.5), np.uint8(9), np.float32(1), np.uint8(3), axes=[-1, 1], keepdims=0)
    _, compiled = b.compiled({"x": x}, {"x": {1: "rows"}}, [y], "cpu")
    assert_close(compiled.run({"x": x})[y], np.rint((x.mean((1, 2)) - 9) * 0.5 + 3).astype("uint8"))


@pytest.mark.long
@pytest.mark.seeds(1, 4)
def test_products(target, seed):
    rng = np.random.default_rng(seed)
    dtype = ["int8", "uint8"][seed % 2]
    b = MicrosoftBuilder(rng)
    scale, zero = b.parameters("uint8")
    w = b.weight((37, 19), dtype)
    w_scale = b.scale(-9, 19)
    w_zero = b.weight(19, dtype)
    bias = random_array(rng, 19)
    sums = rng.integers(-9999, 9999, 19, np.int32)
    outputs = [
        b("QGemm", "a", scale, zero, w.T.copy(), w_scale, w_zero, sums, *b.parameters("uint8", -3), transB=1),
        b("QGemm", b("Transpose", "a", domain=""), scale, zero, w, w_scale[0], w_zero[0], transA=1, alpha=0.7),
        b("MatMulIntegerToFloat", "a", w, scale, w_scale, zero, w_zero, bias),
        b("MatMulIntegerToFloat", "a", w, w_scale, scale),
        b("DynamicQuantizeMatMul", "x", w, w_scale, w_zero, bias),
        b("DynamicQuantizeMatMul", "x", b.weight((2, 37, 3), dtype), b.scale(-9, (2, 1, 3))),
        b("MatMulInteger16", b("Cast", "a", to=5, domain=""), b.bytes((37, 3), "int16")),
    ]
    feeds = [{"a": b.bytes((rows, 37), "uint8"), "x": random_array(rng, (2, rows, 37))} for rows in (13, 1)]
    with configs() as used:
        b.check(feeds, {"a": {0: "rows"}, "x": {1: "rows"}}, outputs, target)
    assert any(name.startswith("cpu/dense/int8") for name in used) or not target.startswith("cpu")


@pytest.mark.long
@pytest.mark.seeds(1, 2)
def test_dynamic_lstm(target, seed):
    rng = np.random.default_rng(seed)
    dtype, direction = [("int8", "bidirectional"), ("uint8", "reverse")][seed % 2]
    b = MicrosoftBuilder(rng)
    ways = 2 if direction == "bidirectional" else 1
    each = (ways, 76) if dtype == "int8" else (ways,)
    zero = np.full(each, 0 if dtype == "int8" else 61, dtype)
    weights = b.weight((ways, 7, 76), dtype), b.weight((ways, 19, 76), dtype), random_array(rng, (ways, 152))
    states = [random_array(rng, (ways, 1, 19)) for _ in range(2)]
    inputs = "x", *weights, "lengths", *states, random_array(rng, (ways, 57)), b.scale(-7, each), zero
    outputs = b("DynamicQuantizeLSTM", *inputs, b.scale(-8, each), zero, results=3, hidden_size=19, direction=direction)
    feeds = [{"x": random_array(rng, (steps, 1, 7)), "lengths": np.int32([used])} for steps, used in ((6, 4), (1, 1))]
    feeds[0]["x"][5] *= 100
    b.check(feeds, {"x": {0: "steps"}}, outputs, target)


@pytest.mark.long
@pytest.mark.seeds(1, 2)
def test_embedding_and_attention(target, seed):
    rng = np.random.default_rng(seed)
    dtype = ["int8", "uint8"][seed % 2]
    b = MicrosoftBuilder(rng)
    tables = [b.bytes(shape, dtype) for shape in ((31, 18), (9, 18), (2, 18), 18, 18)]
    scales, zeros = zip(*(b.parameters(dtype, -7) for _ in tables), strict=True)
    embedded, lengths = b("QEmbedLayerNormalization", "ids", "mask", *tables, "mask", *scales, *zeros, results=2)
    scale, zero = b.parameters("uint8")
    each = 54 if seed else ()
    operands = "x", b.weight((18, 54), dtype), random_array(rng, 54), scale, b.scale(-8, each)
    outputs = [
        b("QAttention", *operands, lengths, zero, b.weight(each, dtype), num_heads=3),
        *b("QAttention", *operands, "", zero, "", "past", num_heads=3, unidirectional=1, scale=0.3, results=2),
    ]
    feeds = [
        {
            "ids": rng.integers(0, 31, (2, length), np.int32),
            "mask": np.int32(np.arange(length) < [[length], [1]]),
            "x": b.bytes((2, length, 18), "uint8"),
            "past": random_array(rng, (2, 2, 3, 8 - length, 6)),
        }
        for length in (7, 2)
    ]
    open_axes = {name: {1: "length"} for name in ("ids", "mask", "x")} | {"past": {3: "earlier"}}
    b.check(feeds, open_axes, [embedded, lengths, *outputs], target)


@pytest.mark.parametrize(
    "test",
    [
        test_elementwise_operators,
        test_pools_and_convolutions,
        test_products,
        test_dynamic_lstm,
        test_embedding_and_attention,
    ],
)
def test_the_long_tests_on_the_reference_target(test):
    """These need no compile, so a quick run checks every converter. `test_quantiser_outputs.py` compiles most."""
    test("reference", 0)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "reason"),
    [
        ("QLinearSigmoid", [np.ones(3, "f"), "", np.float32(1)], {}, "must hold one value"),
        ("QLinearConcat", [np.uint8(0), "x", np.float32(1)], {"axis": 0}, "three inputs for each part"),
        ("NhwcMaxPool", [], {"kernel_shape": [2]}, "a batch, spatial axes and channels"),
        ("MatMulInteger16", ["x"], {}, "must be int16 or uint16"),
        ("DynamicQuantizeLSTM", ["x", "x"], {}, "it takes float32 X"),
    ],
)
def test_bad_operands_are_refused(rng, op, inputs, attributes, reason):
    b = MicrosoftBuilder(rng)
    with pytest.raises(tw.Error, match=reason):
        b.compiled({"x": b.bytes((3, 3), "uint8")}, {}, [b(op, "x", *inputs, **attributes)], "cpu")
