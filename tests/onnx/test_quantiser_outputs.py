"""Small networks as ONNX Runtime's quantisers and its optimiser write them, against its results for those files."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import tilewright as tw
from quantised_models import Builder
from support import configs, distance, random_array, run_onnxruntime


def convolutional_network(rng):
    b = Builder(rng)

    def conv(x, filters, channels, **attributes):
        w = random_array(rng, (filters, channels, 3, 3)) / np.float32(channels**0.5)
        return b("Conv", x, w, random_array(rng, filters), pads=[1] * 4, **attributes)

    x = b("MaxPool", b("LeakyRelu", conv("x", 16, 3)), kernel_shape=[2, 2], strides=[2, 2])
    y = b("Add", x, conv(x, 16, 1, group=16))
    y = b("AveragePool", b("Concat", b("Mul", y, b("Sigmoid", y)), x, axis=1), kernel_shape=[2, 2])
    features = b("Flatten", b("GlobalAveragePool", b("Relu", conv(y, 19, 32))))
    scores = b("Gemm", features, random_array(rng, (7, 19)) / 8, random_array(rng, 7), transB=1)
    return b.model({"x": ("batch", 3, "height", 12)}, b("Softmax", scores), features)


def recurrent_network(rng):
    b = Builder(rng)
    x = b("Add", b("MatMul", "x", random_array(rng, (12, 21))), random_array(rng, 21))
    weights = [random_array(rng, shape) / 4 for shape in ((2, 76, 21), (2, 76, 19), (2, 152))]
    y = b("LSTM", x, *weights, hidden_size=19, direction="bidirectional")
    return b.model({"x": ("steps", 1, 12)}, *(b("MatMul", y, random_array(rng, (19, 5))) for _ in range(2)))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def optimised(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = str(path.with_name("optimised.onnx"))
    onnxruntime.InferenceSession(str(path), options)
    return onnx.load(options.optimized_model_filepath)


def check(model, feeds, operators):
    """The model must hold these operators. A value may fall the other side of a tie, so results are only close."""
    assert operators <= {node.op_type for node in model.graph.node if node.domain == "com.microsoft"}
    with configs() as used:
        compiled = tw.compile(model)
    for feed in feeds:
        for got, want in zip(compiled.run(feed).values(), run_onnxruntime(model, feed), strict=True):
            assert distance(got, want) < 0.01
    return used


_QLINEAR = {f"QLinear{op}" for op in ("Add", "Mul", "Sigmoid", "LeakyRelu", "Concat", "AveragePool", "Softmax")}


@pytest.mark.seeds(1, 4)
def test_static_quantisation(seed, tmp_path):
    rng = np.random.default_rng(seed)
    form, dtype, is_optimised, operators = [
        ("QDQ", "QUInt8", True, _QLINEAR | {"QGemm", "QLinearConv", "QLinearGlobalAveragePool"}),
        ("QOperator", "QUInt8", False, _QLINEAR | {"QGemm", "QLinearGlobalAveragePool"}),
        ("QOperator", "QInt8", True, _QLINEAR | {"QLinearConv"}),
        ("QDQ", "QUInt16", False, {"QuantizeLinear", "DequantizeLinear"}),
    ][seed]
    feeds = [{"x": random_array(rng, (batch, 3, height, 12))} for batch, height in ((3, 14), (1, 9))]
    path = tmp_path / "quantised.onnx"
    quantization.quantize_static(
        onnx.shape_inference.infer_shapes(convolutional_network(rng)),
        path,
        Calibration(feeds[:1]),
        quantization.QuantFormat[form],
        per_channel=True,
        reduce_range=True,  # Without VNNI, ONNX Runtime saturates sums of uint8 times whole int8.
        activation_type=quantization.QuantType[dtype],
        extra_options={"UseQDQContribOps": dtype == "QUInt16"},
    )
    used = check(optimised(path) if is_optimised else onnx.load(path), feeds, operators)
    assert any(name.startswith("cpu/conv2d/int8") for name in used) or dtype == "QUInt16"


@pytest.mark.seeds(1, 2)
def test_dynamic_quantisation(seed, tmp_path):
    rng = np.random.default_rng(seed)
    path = tmp_path / "quantised.onnx"
    model = onnx.shape_inference.infer_shapes(recurrent_network(rng))
    quantization.quantize_dynamic(model, path, per_channel=bool(seed), reduce_range=True)
    feeds = [{"x": random_array(rng, (steps, 1, 12))} for steps in (9, 2)]
    used = check(optimised(path), feeds, {"DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"})
    assert any(name.startswith("cpu/dense/int8") for name in used)
