"""A model of one node for each ONNX operator, at a size that real models use. `operator_sweep.py` times them.

Each has one open size, which is called "n". So one compile serves for any multiple of the case's own size.
There are no cases for what only holds or steers other nodes' values: constants, control flow, sequences and optionals.
Nor are there any for operators that ONNX Runtime cannot run.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

OPSET = 21
ML = "ai.onnx.ml"
Values = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


@dataclass(frozen=True)
class Input:
    """An input of the model. `values` draws its elements. Without that, each of them is the open size."""

    shape: Sequence[int | str]
    values: Values | None
    dtype: type[np.generic]

    def draw(self, rng: np.random.Generator, n: int) -> np.ndarray:
        shape = tuple(n if isinstance(size, str) else size for size in self.shape)
        return np.asarray(np.full(shape, n) if self.values is None else self.values(rng, shape), self.dtype, order="C")


class Case:
    """One node. An operand is an `Input`, None if it is left out, or else a constant."""

    def __init__(
        self, op: str, *operands: Any, n: int = 128, note: str = "", outputs: int = 1, opset: int = OPSET, **attrs: Any
    ) -> None:
        self.op = op
        self.n = n
        self._domain, _, self._op_type = op.rpartition(".")
        self.title = f"{self._op_type}, {note}" if note else self._op_type
        self._operands = {f"x{number}": operand for number, operand in enumerate(operands)}
        self._inputs = {name: x for name, x in self._operands.items() if isinstance(x, Input)}
        self._outputs = [f"y{number}" for number in range(outputs)]
        self._opset = opset
        self._attrs = attrs

    def model(self) -> ModelProto:
        names = ["" if x is None else name for name, x in self._operands.items()]
        node = helper.make_node(self._op_type, names, self._outputs, domain=self._domain, **self._attrs)
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), x.shape)
            for name, x in self._inputs.items()
        ]
        constants = [
            numpy_helper.from_array(np.asarray(self._operands[name]), name)
            for name in names
            if name and name not in self._inputs
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self._outputs]
        graph = helper.make_graph([node], self.title, inputs, outputs, constants)
        opsets = [helper.make_opsetid("", self._opset), helper.make_opsetid(ML, 3)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def feeds(self, scale: int) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(0)
        return {name: x.draw(rng, self.n * scale) for name, x in self._inputs.items()}


def floats(*shape: int | str, low: float = -3, high: float = 3) -> Input:
    return Input(shape, lambda rng, sizes: rng.random(sizes, np.float32) * (high - low) + low, np.float32)


def integers(*shape: int | str, low: int = 0, high: int = 100, dtype: type[np.generic] = np.int64) -> Input:
    return Input(shape, lambda rng, sizes: rng.integers(low, high, sizes), dtype)


def flags(*shape: int | str, share: float = 0.5) -> Input:
    return Input(shape, lambda rng, sizes: rng.random(sizes, np.float32) < share, np.bool_)


def size(*shape: int) -> Input:
    """An input whose value is the open size."""
    return Input(shape, None, np.int64)


def weights(*shape: int) -> np.ndarray:
    return np.random.default_rng(1).normal(0, 0.05, shape).astype(np.float32)


def _boxes(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Pairs of corners, in a square of 50 by 50."""
    corners = rng.uniform(0, 35, (*shape[:-1], 2))
    return np.concatenate([corners, corners + rng.uniform(2, 14, corners.shape)], -1)


def _distinct(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.permutation(int(np.prod(shape))).reshape(shape)


TOKENS = floats("n", 768)
POSITIVE = floats("n", 768, low=1, high=3)
COUNTS = integers("n", 768, low=1, dtype=np.int32)
MASK = flags("n", 768)
IMAGE = floats(1, 64, "n", 56)
"""Its height is open."""
ONE = np.float32(1)


def _elementwise() -> Iterator[Case]:
    plain = """Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN
        LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tan Tanh ThresholdedRelu"""
    yield from (Case(op, TOKENS) for op in plain.split())
    yield from (Case(op, POSITIVE) for op in ("Acosh", "Log", "Reciprocal", "Sqrt"))
    yield from (Case(op, floats("n", 768, low=-0.9, high=0.9)) for op in ("Acos", "Asin", "Atanh"))
    binary = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Sub Sum"
    yield from (Case(op, TOKENS, POSITIVE) for op in binary.split())
    yield from (Case(op, MASK, MASK) for op in ("And", "Or", "Xor"))
    yield from (Case(op, COUNTS, COUNTS) for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Mod"))
    yield Case("Add", floats("n", 3), weights(3), n=30_000, note="short rows")
    yield Case("Div", integers("n", 768), integers("n", 768, low=1), note="int64")
    yield Case("Mod", TOKENS, POSITIVE, fmod=1, note="floats")
    yield Case("Not", MASK)
    yield Case("BitwiseNot", COUNTS)
    yield Case("BitShift", *[integers("n", 768, high=9, dtype=np.uint32)] * 2, direction="LEFT")
    yield Case("Pow", POSITIVE, TOKENS)
    yield Case("Pow", TOKENS, np.float32(2), note="squares")
    yield Case("PRelu", IMAGE, weights(64, 1, 1), n=56)
    yield Case("Clip", TOKENS, -ONE, ONE)
    yield Case("Where", MASK, TOKENS, POSITIVE)
    yield Case("Cast", TOKENS, to=TensorProto.FLOAT16, note="to float16")
    yield Case("Cast", TOKENS, to=TensorProto.INT64, note="to int64")
    yield Case("CastLike", COUNTS, ONE)
    yield Case("BitCast", TOKENS, to=TensorProto.INT32, opset=26)
    yield Case("Swish", TOKENS, opset=24)
    yield Case("Dropout", TOKENS)


def _reductions() -> Iterator[Case]:
    for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Sum", "SumSquare"):
        yield Case(f"Reduce{kind}", POSITIVE, [1])
    yield Case("ReduceProd", floats("n", 768, low=0.99, high=1.01), [1])
    yield Case("ReduceSum", POSITIVE, [0], note="down columns")
    yield Case("ReduceSum", POSITIVE, note="of everything")
    yield Case("ReduceMax", floats("n", 4), [1], n=20_000, note="short rows")
    yield from (Case(op, TOKENS, axis=1) for op in ("ArgMax", "ArgMin", "Hardmax", "LogSoftmax", "Softmax"))
    yield Case("ArgMax", IMAGE, axis=1, n=56, note="over channels")
    yield Case("Softmax", IMAGE, axis=1, n=56, note="over channels")
    yield Case("Softmax", floats("n", 2), n=20_000, note="short rows")
    yield Case("CumSum", POSITIVE, 1)
    yield Case("CumSum", POSITIVE, 0, note="down columns")
    yield Case("CumProd", floats("n", 768, low=0.99, high=1.01), 1, opset=26)
    yield Case("LpNormalization", TOKENS)
    yield Case("LayerNormalization", TOKENS, weights(768), weights(768))
    yield Case("RMSNormalization", TOKENS, weights(768), opset=23)
    yield Case("BatchNormalization", IMAGE, *[abs(weights(64))] * 4, n=56)
    yield Case("InstanceNormalization", IMAGE, weights(64), weights(64), n=56)
    yield Case("GroupNormalization", IMAGE, weights(64), weights(64), num_groups=8, n=56)
    yield Case("MeanVarianceNormalization", IMAGE, n=56)
    yield Case("LRN", IMAGE, size=5, n=14)
    yield Case("NegativeLogLikelihoodLoss", TOKENS, integers("n"))
    yield Case("SoftmaxCrossEntropyLoss", TOKENS, integers("n"))


def _movement() -> Iterator[Case]:
    yield Case("Reshape", TOKENS, [-1, 12, 64])
    yield Case("Flatten", IMAGE, n=56)
    yield Case("Squeeze", IMAGE, [0], n=56)
    yield Case("Unsqueeze", TOKENS, [0])
    yield Case("Shape", TOKENS)
    yield Case("Size", TOKENS)
    yield Case("Transpose", TOKENS)
    yield Case("Transpose", floats(1, "n", 12, 64), perm=[0, 2, 1, 3], note="of heads")
    yield Case("Transpose", IMAGE, perm=[0, 2, 3, 1], n=56, note="to channels last")
    yield Case("Transpose", floats(1, "n", 224, 3), perm=[0, 3, 1, 2], n=224, note="of RGB pixels")
    yield Case("Concat", TOKENS, TOKENS, axis=1)
    yield Case("Concat", TOKENS, TOKENS, TOKENS, axis=0, note="of rows")
    yield Case("Concat", *[floats("n", 1)] * 4, axis=1, n=20_000, note="of single columns")
    yield Case("Concat", *[floats("n", 16)] * 100, axis=1, note="of 100 inputs")
    yield Case("Split", TOKENS, axis=1, num_outputs=3, outputs=3)
    yield Case("Slice", TOKENS, [100], [600], [1])
    yield Case("Slice", IMAGE, [0, 0], [2**31, 56], [2, 3], [2, 2], n=56, note="with steps")
    yield Case("Slice", TOKENS, [-1], [-769], [1], [-1], note="backwards")
    yield Case("Expand", floats("n", 1, 64), [1, 12, 64])
    yield Case("Tile", floats("n", 100), [2, 4])
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield Case("Pad", IMAGE, [0, 0, 2, 2] * 2, mode=mode, n=56, note=mode)
    yield Case("DepthToSpace", IMAGE, blocksize=2, mode="CRD", n=56)
    yield Case("SpaceToDepth", IMAGE, blocksize=2, n=56)
    yield Case("CenterCropPad", IMAGE, [48], axes=[3], n=56)
    yield Case("Trilu", floats("n", 128, 128), n=8)
    yield Case("EyeLike", TOKENS)
    yield Case("ConstantOfShape", size(1), n=100_000)
    yield Case("Range", 0, size(), 1, n=10_000)
    yield Case("ReverseSequence", floats(50, "n", 256), integers("n", low=1, high=50), n=8)


def _indexing() -> Iterator[Case]:
    picks = integers("n", 768, high=768)
    yield Case("Gather", weights(5000, 768), integers("n", high=5000))
    yield Case("Gather", TOKENS, integers(300, high=768), axis=1, note="of columns")
    yield Case("GatherElements", TOKENS, picks, axis=1)
    yield Case("GatherND", floats(64, 64, 64), integers("n", 2, high=64), n=1000)
    yield Case("ScatterElements", TOKENS, picks, TOKENS, axis=1, reduction="add")
    yield Case("Scatter", floats("n"), Input(["n"], _distinct, np.int64), floats("n"), n=50_000, opset=10)
    yield Case("ScatterND", TOKENS, Input(["n", 1], _distinct, np.int64), TOKENS)
    yield Case("TensorScatter", floats("n", 8, 256, 64), floats("n", 8, 4, 64), integers("n"), n=1, opset=24)
    yield Case("OneHot", integers("n", high=768), 768, np.array([0, 1], np.float32))
    yield Case("Compress", TOKENS, flags("n"), axis=0)
    yield Case("NonZero", MASK)
    yield Case("NonZero", flags("n", 768, share=0.001), note="sparse")
    yield Case("TopK", floats("n", 32_000), [50], outputs=2, n=1)
    yield Case("TopK", floats("n", 64), [4], outputs=2, note="short rows")
    yield Case("TopK", floats("n", 5000), [5000], outputs=2, n=1, note="a full sort")
    yield Case("Unique", integers("n"), outputs=4, n=10_000)
    yield Case("Unique", floats("n"), outputs=4, n=3000, note="few repeats")
    boxes = Input([1, "n", 4], _boxes, np.float32)
    yield Case("NonMaxSuppression", boxes, floats(1, 1, "n"), [200], np.array([0.5], np.float32), n=1000)


def _layers() -> Iterator[Case]:
    yield Case("MatMul", TOKENS, weights(768, 768), n=32)
    yield Case("MatMul", floats("n", 128, 64), floats("n", 64, 128), n=12, note="in batches")
    yield Case("Gemm", TOKENS, weights(768, 768), weights(768), transB=1, n=32)
    yield Case("Einsum", floats("n", 128, 64), floats("n", 128, 64), equation="bik,bjk->bij", n=12)
    yield Case("Conv", IMAGE, weights(64, 64, 3, 3), n=14, pads=[1] * 4)
    yield Case("Conv", IMAGE, weights(64, 1, 3, 3), group=64, n=56, note="depthwise", pads=[1] * 4)
    yield Case("Conv", floats(1, 128, "n"), weights(128, 128, 5), n=200, note="1-D")
    yield Case("ConvTranspose", IMAGE, weights(64, 32, 4, 4), strides=[2, 2], n=14, pads=[1] * 4)
    yield Case("DeformConv", IMAGE, weights(64, 64, 3, 3), floats(1, 18, "n", 56), n=7, opset=22, pads=[1] * 4)
    for op in ("MaxPool", "AveragePool", "LpPool"):
        yield Case(op, IMAGE, kernel_shape=[3, 3], strides=[2, 2], n=56, pads=[1] * 4)
    yield Case("MaxPool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], outputs=2, n=56, note="with indices")
    yield Case("MaxUnpool", IMAGE, Input(IMAGE.shape, _distinct, np.int64), kernel_shape=[2, 2], strides=[2, 2], n=14)
    yield from (Case(f"Global{kind}Pool", IMAGE, n=56) for kind in ("Average", "Max", "Lp"))
    for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        matrices = weights(1, gates * 256, 128), weights(1, gates * 256, 256)
        yield Case(op, floats("n", 1, 128), *matrices, hidden_size=256, n=30)
        yield Case(op, floats(10, "n", 128), *matrices, hidden_size=256, n=6, note="in batches")
    yield Case("Attention", *[floats("n", 4, 128, 64)] * 3, n=1, opset=23)
    angles = weights(2048, 32)
    yield Case("RotaryEmbedding", floats(1, 12, "n", 64), angles, angles, integers(1, "n"), opset=23)


def _images_and_signals() -> Iterator[Case]:
    twice = np.array([1, 1, 2, 2], np.float32)
    for mode in ("nearest", "linear", "cubic"):
        yield Case("Resize", IMAGE, None, twice, mode=mode, n=14, note=mode)
    photo = floats(1, 3, "n", 480)
    yield Case(
        "Resize", photo, None, np.array([1, 1, 0.4, 0.4], np.float32), mode="linear", antialias=1, note="antialiased"
    )
    yield Case("Upsample", IMAGE, twice, n=14, opset=9)
    yield Case("GridSample", floats(1, 32, 56, 56), floats(1, "n", 56, 2, low=-1, high=1), n=28)
    yield Case("AffineGrid", floats(1, 2, 3), [1, 3, 224, 224])
    features = floats(1, 64, 50, 50)
    regions = Input(["n", 4], _boxes, np.float32)
    bins: dict[str, Any] = {"output_height": 7, "output_width": 7, "sampling_ratio": 2}
    yield Case("RoiAlign", features, regions, integers("n", high=1), n=20, **bins)
    numbered = Input(["n", 5], lambda rng, shape: np.insert(_boxes(rng, shape), 0, 0, axis=1), np.float32)
    yield Case("MaxRoiPool", features, numbered, pooled_shape=[7, 7], n=20)
    yield Case("Col2Im", floats("n", 16 * 9, 28 * 28), [30, 30], [3, 3], n=1)
    yield Case("DFT", floats("n", 512, 1), onesided=1, n=20)
    yield Case("DFT", floats(8, "n", 2), n=400, note="of open length")
    yield Case("STFT", floats(1, "n", 1), 160, np.hanning(512).astype(np.float32), n=16_000)
    yield from (Case(f"{kind}Window", size(), n=512) for kind in ("Blackman", "Hamming", "Hann"))
    yield Case("MelWeightMatrix", 80, size(), 16_000, np.float32(0), np.float32(8000), n=512)
    yield Case("Det", floats("n", 4, 4), n=1000)


def _quantised() -> Iterator[Case]:
    scale = np.float32(0.05)
    unsigned = (scale, np.uint8(128))
    signed = (scale, np.int8(0))
    rows = integers("n", 768, dtype=np.uint8)
    image = integers(*IMAGE.shape, dtype=np.uint8)
    matrix = (weights(768, 768) * 200).astype(np.int8)
    filters = (weights(64, 64, 3, 3) * 200).astype(np.int8)
    yield Case("QuantizeLinear", TOKENS, *unsigned)
    yield Case("DequantizeLinear", rows, *unsigned)
    yield Case("DynamicQuantizeLinear", TOKENS, outputs=3)
    yield Case("MatMulInteger", rows, matrix, n=32)
    yield Case("QLinearMatMul", rows, *unsigned, matrix, *signed, ONE, np.uint8(128), n=32)
    yield Case("ConvInteger", image, filters, n=14)
    yield Case("QLinearConv", image, *unsigned, filters, *signed, ONE, np.uint8(128), n=14)


def _random() -> Iterator[Case]:
    yield from (Case(op, TOKENS) for op in ("RandomNormalLike", "RandomUniformLike"))
    yield from (Case(op, shape=[128, 768]) for op in ("RandomNormal", "RandomUniform"))
    yield Case("Bernoulli", floats("n", 768, low=0, high=1))
    yield Case("Multinomial", floats("n", 32_000), n=1)


def _classical() -> Iterator[Case]:
    table = floats("n", 30)
    labels = integers("n", 30)
    keys = list(range(100))
    row = weights(30).tolist()
    cases: list[tuple[str, Sequence[Any], dict[str, Any]]] = [
        ("Scaler", [table], {"offset": row, "scale": row}),
        ("Normalizer", [table], {"norm": "L2"}),
        ("Binarizer", [table], {}),
        ("Imputer", [table], {"imputed_value_floats": row, "replaced_value_float": float("nan")}),
        ("ArrayFeatureExtractor", [table, [3, 1, 20, 7]], {}),
        ("FeatureVectorizer", [table, table], {"inputdimensions": [30, 30]}),
        ("OneHotEncoder", [integers("n", 1)], {"cats_int64s": keys}),
        ("LabelEncoder", [labels], {"keys_int64s": keys, "values_int64s": keys[::-1]}),
        ("LinearRegressor", [table], {"coefficients": row, "intercepts": [0.5]}),
    ]
    yield from (Case(f"{ML}.{op}", *operands, n=1000, **attrs) for op, operands, attrs in cases)
    classes = {"coefficients": weights(90).tolist(), "intercepts": row[:3], "classlabels_ints": [0, 1, 2]}
    yield Case(f"{ML}.LinearClassifier", table, outputs=2, n=1000, post_transform="SOFTMAX", **classes)


def cases() -> list[Case]:
    families = (_elementwise, _reductions, _movement, _indexing, _layers, _images_and_signals, _quantised, _random)
    return [case for family in (*families, _classical) for case in family()]
