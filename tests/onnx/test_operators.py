"""Imported operators against ONNX Runtime, on `reference` and on `cpu`. This is the outside oracle for the computes."""

import re

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from onnx.numpy_helper import from_array

import tilewright as tw
from node_tests import node_tests
from support import assert_close, onnx_model, pick, random_array, run_onnxruntime, standard_converters
from tilewright.onnx.functions import EXPANDED, op_name


def check(op, feeds, weights=None, opset=17, inputs=None, outputs="y", **attributes):
    node = make_node(op, inputs or [*feeds, *(weights or {})], outputs, **attributes)
    model = onnx_model([node], feeds, outputs, weights, opset)
    wants = run_onnxruntime(model, feeds)
    for target in ("reference", "cpu"):
        for got, want in zip(tw.compile(model, target).run(feeds).values(), wants, strict=True):
            assert_close(got, want, 2e-4, f"{target}: {op} {attributes}")


def random_window(rng, rank):
    window = [pick(rng, 1, 2, 3, 4) for _ in range(rank)]
    attributes = {"kernel_shape": window, "strides": [pick(rng, 1, 2, 3) for _ in window]}
    if rng.random() < 0.25:
        attributes["auto_pad"] = pick(rng, "SAME_UPPER", "SAME_LOWER", "VALID")
        attributes["strides"] = [min(pair) for pair in zip(window, attributes["strides"], strict=True)]
    else:
        attributes["dilations"] = [pick(rng, 1, 1, 2) for _ in window]
        attributes["pads"] = [int(rng.integers(size)) for size in window * 2]
    return [2 * size + pick(rng, 0, 1, 4) for size in window], attributes


@pytest.mark.seeds(30, 300)
def test_conv(seed):
    rng = np.random.default_rng(seed)
    sizes, attributes = random_window(rng, pick(rng, 1, 2, 2, 3))
    groups, channels, filters = pick(rng, 1, 1, 3), pick(rng, 1, 2, 9), pick(rng, 1, 2, 7)
    weights = {"w": random_array(rng, (groups * filters, channels, *attributes["kernel_shape"]))}
    weights |= pick(rng, {}, {"b": random_array(rng, groups * filters)})
    check("Conv", {"x": random_array(rng, (2, groups * channels, *sizes))}, weights, group=groups, **attributes)


@pytest.mark.seeds(40, 400)
def test_pooling(seed):
    rng = np.random.default_rng(seed)
    sizes, attributes = random_window(rng, pick(rng, 1, 2, 2, 3))
    if "auto_pad" not in attributes:
        attributes["ceil_mode"] = pick(rng, 0, 1)
    op, outputs, more = [
        ("MaxPool", "y", {}),
        ("AveragePool", "y", {"count_include_pad": 0}),
        (
            "AveragePool",
            "y",
            {"count_include_pad": 1} | ({"dilations": [1] * len(sizes)} if attributes.get("ceil_mode") else {}),
        ),
        ("MaxPool", "yi", {"storage_order": pick(rng, 0, 1)}),
        ("LpPool", "y", {"p": pick(rng, 1, 2, 3)}),
    ][seed % 5]
    x = random_array(rng, (2, 3, *sizes)) - 2
    check(op, {"x": x.round() if outputs == "yi" else x}, opset=19, outputs=outputs, **attributes | more)


def test_an_average_on_which_runtimes_disagree_is_refused():
    options = {"kernel_shape": [2], "strides": [2], "dilations": [2], "ceil_mode": 1, "count_include_pad": 1}
    check("AveragePool", {"x": floats(1, 2, 7)}, opset=19, **options)
    with pytest.raises(tw.Error, match="disagree on the divisor"):
        check("AveragePool", {"x": floats(1, 2, 8)}, opset=19, **options)


RNG = np.random.default_rng(0)


def floats(*shape):
    return random_array(RNG, shape)


X, INTEGERS = {"x": floats(2, 3, 5, 7)}, {"x": random_array(RNG, (4, 19), "int32")}
POSITIVE, MATRICES = {"x": np.abs(X["x"]) + 0.1}, {"a": floats(5, 7), "b": floats(7, 3)}
STATISTICS = {"scale": floats(3), "bias": floats(3), "mean": floats(3), "variance": floats(3) ** 2}
SIGNED, UNSIGNED = RNG.integers(-128, 128, (4, 3, 2, 2), np.int8), RNG.integers(0, 256, (2, 3, 5, 7), np.uint8)
TIES = {"x": np.float32([*np.arange(-300, 300) / 4, 1e30, -1e30, np.inf, -np.inf])}
SCALES = np.float32([0.011, 0.3, 0.007])


def linear(w, w_scale, **others):
    """The inputs of QLinearMatMul and QLinearConv after the first."""
    w_zero = np.full(w_scale.shape, 121, np.uint8)
    weights = {"sx": np.float32(0.5), "zx": np.uint8(131), "w": w.view(np.uint8), "sw": w_scale, "zw": w_zero}
    return {"weights": weights | {"sy": np.float32(32), "zy": np.uint8(99), **others}}


CASES = [
    *(
        (op, X, {})
        for op in ["Abs", "Erf", "Exp", "Neg", "Relu", "Sigmoid", "Tanh", "Identity", "Dropout", "HardSwish"]
    ),
    *((op, POSITIVE, {}) for op in ["Log", "Sqrt"]),
    *((op, {**X, "z": floats(3, 1, 7)}, {}) for op in ["Add", "Sub", "Mul", "Div"]),
    *((op, {**X, "z": floats(7), "w": floats(5, 1)}, {}) for op in ["Sum", "Max", "Min"]),
    ("Div", INTEGERS, {"weights": {"z": np.int32([[3], [-2], [1], [-4]])}}),
    *(("Mod", INTEGERS, {"weights": {"z": np.int32([[3], [-2], [1], [-4]])}, "fmod": fmod}) for fmod in (0, 1)),
    ("Cast", {"x": X["x"] * 9}, {"to": TensorProto.INT32}),
    ("Clip", X, {"opset": 9, "min": -0.5, "max": 0.25}),
    ("Clip", X, {"weights": {"high": np.float32(0.3)}, "inputs": ["x", "", "high"]}),
    *((op, X, {"alpha": 1.7}) for op in ["LeakyRelu", "Elu", "Selu"]),
    *((op, {"x": X["x"] * 40}, {"opset": 18}) for op in ["Selu", "Softplus", "Mish", "Reciprocal", "Sin", "Cos"]),
    *((op, {"x": np.arange(-9, 10, dtype="f") / 4}, {}) for op in ["Floor", "Ceil", "Round"]),
    ("PRelu", X, {"weights": {"slope": floats(3, 1, 1)}}),
    ("Tile", X, {"weights": {"repeats": np.array([1, 2, 1, 3])}}),
    *(("DepthToSpace", {"x": floats(2, 18, 2, 5)}, {"blocksize": 3, "mode": mode}) for mode in ("DCR", "CRD")),
    ("SpaceToDepth", {"x": floats(2, 3, 4, 6)}, {"blocksize": 2}),
    ("HardSigmoid", X, {"alpha": 0.4, "beta": 0.3}),
    *((f"Reduce{op}", X, {"axes": [1, -1], "keepdims": 0}) for op in ["Prod", "Mean", "Max", "Min"]),
    ("ReduceMean", INTEGERS, {"axes": [1]}),
    ("ReduceSum", X, {"weights": {"axes": np.array([2])}}),
    ("ReduceSum", X, {"noop_with_empty_axes": 1}),
    ("ReduceMax", X, {"opset": 18}),
    *((op, INTEGERS, {"axis": -1, "select_last_index": last}) for op in ["ArgMax", "ArgMin"] for last in (0, 1)),
    *((op, X, {}) for op in ["GlobalAveragePool", "GlobalMaxPool"]),
    ("Gemm", {**MATRICES, "c": floats(5, 1)}, {"alpha": 0.5, "beta": 2.0}),
    ("Gemm", {"a": floats(7, 5)}, {"weights": {"b": floats(3, 7), "c": floats(3)}, "transA": 1, "transB": 1}),
    *(("MatMul", {"x": x}, {"weights": {"w": w}}) for x in (X["x"], floats(7)) for w in (floats(7, 4), floats(7))),
    ("BatchNormalization", X, {"weights": STATISTICS, "epsilon": 0.01}),
    *(("Softmax", X, {"axis": 1, "opset": opset}) for opset in (11, 13)),
    *(("Flatten", X, {"axis": axis}) for axis in (0, 2, -1, 4)),
    ("Reshape", X, {"weights": {"shape": np.array([0, -1, 5])}}),
    ("Transpose", X, {"perm": [2, 0, 3, 1]}),
    ("Squeeze", {"x": floats(1, 3, 1)}, {"axes": [-1], "opset": 11}),
    ("Squeeze", {"x": floats(1, 3, 1)}, {}),
    ("Unsqueeze", X, {"weights": {"axes": np.array([-1, 1])}}),
    ("Concat", {**X, "z": floats(2, 0, 5, 7), "w": floats(2, 4, 5, 7)}, {"axis": -3}),
    ("Pad", X, {"weights": {"pads": np.array([0, 1, -2, 3, 1, 0, 2, -1]), "value": np.float32(4)}}),
    ("Pad", X, {"pads": [0, 0, 1, 2, 0, 0, 3, 4], "value": -1.0, "opset": 10}),
    *(
        (op, {"x": INTEGERS["x"], "z": INTEGERS["x"][0]}, {})
        for op in ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]
    ),
    *((op, {"x": floats(3, 19) > 0, "z": floats(19) > 0}, {}) for op in ["And", "Or"]),
    ("IsNaN", {"x": np.float32([0, np.nan, np.inf])}, {}),
    ("GatherElements", {**X, "i": RNG.integers(-5, 5, (2, 2, 9, 7))}, {"axis": 2}),
    ("Not", {"x": floats(19) > 0}, {}),
    ("Where", {"c": floats(5, 1) > 0, **X, "z": floats(7)}, {}),
    *(("Pow", X, {"weights": {"e": np.float32(e)}}) for e in (0, 2, 3, -2, 0.5, 1.7, -0.3)),
    *(("Gelu", X, {"approximate": kind, "opset": 20}) for kind in ("none", "tanh")),
    *(("MatMul", {"a": a, "b": floats(3, 7, 4)}, {}) for a in (X["x"], floats(7), floats(2, 1, 5, 7))),
    ("LayerNormalization", X, {"weights": {"scale": floats(5, 7), "bias": floats(5, 7)}, "axis": 2}),
    ("ConvTranspose", X, {"weights": {"w": floats(3, 2, 3, 2), "b": floats(6)}, "group": 3, "strides": [2, 3]}),
    ("Shape", X, {"start": 1, "end": -1}),
    *(("Gather", {**X, "i": np.array(i)}, {"axis": 2}) for i in (-5, [[4, -1], [0, 2]])),
    ("Slice", X, {"starts": [1, -3], "ends": [9, -1], "axes": [1, 3], "opset": 9}),
    *(
        ("Slice", X, {"weights": {name: np.array([n]) for name, n in zip("seat", bounds, strict=True)}})
        for bounds in [(-1, -(2**63), 3, -2), (-99, -99, 3, -1), (2**63 - 1, 1, 2, -1), (3, 2, 2, 1)]
    ),
    ("Expand", {"x": floats(3, 1)}, {"weights": {"shape": np.array([2, 1, 4])}}),
    ("ConstantOfShape", {}, {"weights": {"shape": np.array([2, 3])}, "value": from_array(np.int32([7]))}),
    ("Range", {"a": np.array(9), "b": np.array(-3), "c": np.array(-4)}, {}),
    ("Range", {}, {"weights": {"a": np.float32(0.5), "b": np.float32(3), "c": np.float32(0.75)}}),
    ("NonZero", INTEGERS, {}),
    (
        "DeformConv",
        {"x": floats(2, 4, 5, 6), "w": floats(6, 2, 2, 3), "offset": floats(2, 24, 4, 4), "bias": floats(6)},
        {"opset": 19, "group": 2, "offset_group": 2},
    ),
    *(
        ("QuantizeLinear", TIES, {"weights": {"s": np.float32(0.5), **zero}, "opset": 21})
        for zero in ({}, {"z": np.uint8(3)}, {"z": np.int8(-5)}, {"z": np.int16(32700)}, {"z": np.uint16(7)})
    ),
    ("QuantizeLinear", TIES, {"weights": {"s": np.float32([0.1])}, "opset": 21, "output_dtype": TensorProto.INT8}),
    ("QuantizeLinear", {**X, "s": SCALES, "z": np.int8([-128, 0, 127])}, {"axis": -3}),
    ("DequantizeLinear", {"x": UNSIGNED, "s": SCALES, "z": np.uint8([255, 0, 9])}, {}),
    ("DequantizeLinear", {"x": SIGNED}, {"weights": {"s": np.float16(0.1), "z": np.int8(127)}, "opset": 19}),
    ("DequantizeLinear", INTEGERS, {"weights": {"s": np.float32(0.1)}, "opset": 10}),
    ("DynamicQuantizeLinear", X, {"outputs": "ysz"}),
    ("MatMulInteger", {"a": UNSIGNED, "b": UNSIGNED[0].swapaxes(1, 2), "za": np.uint8([255]), "zb": np.uint8([3])}, {}),
    ("MatMulInteger", {"a": UNSIGNED}, {"weights": {"b": SIGNED.ravel()[:7]}}),
    ("ConvInteger", {"x": UNSIGNED, "w": SIGNED.view(np.uint8), "zx": np.uint8([200])}, {"pads": [1, 0, 1, 1]}),
    ("QLinearMatMul", {"x": UNSIGNED}, linear(UNSIGNED[0, 0].T, np.float32([1, 2, 4, 1, 2]) / 8)),
    ("QLinearConv", {"x": UNSIGNED}, linear(SIGNED, np.float32([1, 2, 4, 1]) / 8, b=np.int32([900, -900, 0, 7]))),
    ("Constant", {}, {"value_floats": [1.0, 2.5]}),
    *((op, X, {}) for op in ["Tan", "Sign", "Sinh", "Cosh", "Asinh", "Atan", "Size", "Softsign", "Celu"]),
    *((op, {"x": np.tanh(X["x"])}, {}) for op in ["Asin", "Acos", "Atanh"]),
    *(("IsInf", {"x": np.float32([np.inf, -np.inf, np.nan, 1])}, {"detect_negative": n}) for n in (0, 1)),
    ("Mean", {**X, "z": floats(7), "w": floats(5, 1)}, {}),
    *((f"Bitwise{op}", {**INTEGERS, "z": INTEGERS["x"][1]}, {"opset": 18}) for op in ["And", "Or", "Xor"]),
    *(("BitShift", {"x": UNSIGNED, "z": UNSIGNED[0] % 8}, {"direction": way}) for way in ("LEFT", "RIGHT")),
    ("Pow", {**POSITIVE, "z": floats(5, 1)}, {}),
    ("Pow", INTEGERS, {"weights": {"z": np.float32([[0], [1], [2], [3]])}}),
    *(
        (f"Reduce{op}", POSITIVE, {"axes": [1, -1], "keepdims": 0})
        for op in ["L1", "L2", "LogSum", "LogSumExp", "SumSquare"]
    ),
    ("ReduceL2", INTEGERS, {"axes": [1]}),
    *(("LpNormalization", X, {"axis": 1, "p": p}) for p in (1, 2)),
    ("GlobalLpPool", X, {"p": 3}),
    ("LRN", {"x": floats(2, 7, 3, 5) * 9}, {"size": 5, "alpha": 0.1, "bias": 2.0}),
    ("LayerNormalization", X, {"weights": {"scale": floats(5, 7)}, "axis": -2, "outputs": "ymf"}),
    ("Dropout", X, {"outputs": "ym"}),
    *(("Pad", {**X, "p": np.array([0, 1, -2, 3, 0, 0, 2, -1]), "value": np.array(v, "f")}, {}) for v in (4, -np.inf)),
    *(("Trilu", {**X, "k": np.array(k)}, {"upper": upper}) for k, upper in [(-2, 1), (1, 0)]),
    ("EyeLike", INTEGERS, {"k": 2, "dtype": TensorProto.FLOAT}),
    ("OneHot", {"x": np.int64(INTEGERS["x"]), "depth": np.array(7), "values": np.float32([2, 5])}, {"axis": 1}),
    *(("GatherND", {**X, "i": RNG.integers(-3, 3, (2, 4, 2))}, {"batch_dims": n}) for n in (1,)),
    ("GatherND", {**X, "i": RNG.integers(-2, 2, (5, 3))}, {}),
    ("ReverseSequence", {**X, "lengths": np.array([3, 1])}, {"batch_axis": 0, "time_axis": 1}),
    (
        "Col2Im",
        {"x": floats(2, 18, 20), "image": np.array([7, 6]), "block": np.array([2, 3])},
        {"opset": 18, "strides": [2, 1], "pads": [1, 0, 2, 1], "dilations": [2, 1]},
    ),
    *(
        (
            "AffineGrid",
            {"t": floats(2, n, n + 1), "s": np.array([2, 1, 3, 5, 4][: n + 2])},
            {"opset": 20, "align_corners": n % 2},
        )
        for n in (2, 3)
    ),
    *(("DFT", {"x": floats(2, 7, 3, 2)}, {"weights": {"n": np.array(n)}, "inverse": n % 2}) for n in (4, 9)),
    ("DFT", {"x": floats(2, 3, 11, 1)}, {"onesided": 1, "axis": 2}),
    ("STFT", {"x": floats(2, 45, 1), "step": np.array(7), "window": floats(10)}, {}),
    (
        "QuantizeLinear",
        {**X, "s": floats(2, 3, 5, 3) ** 2 / 9, "z": SIGNED.ravel()[0] + np.zeros((2, 3, 5, 3), "int8")},
        {"opset": 21, "axis": -1, "block_size": 3},
    ),
    ("DequantizeLinear", {"x": UNSIGNED, "s": floats(2, 3, 3, 7)}, {"opset": 21, "axis": 2, "block_size": 2}),
]


@pytest.mark.parametrize(("op", "feeds", "options"), CASES, ids=[case[0] for case in CASES])
def test_operator(op, feeds, options):
    check(op, feeds, **options)


def test_every_operator_has_a_case_here_or_in_onnx():
    theirs = {op_name(node) for test in node_tests() for node in test.model.graph.node}
    have_own_tests = ("classical", "legacy", "optionals", "random", "sequences")
    converted = {op for op, each in standard_converters().items() if not each.__module__.endswith(have_own_tests)}
    assert {*converted, *EXPANDED} - theirs - {case[0] for case in CASES} == set()


def test_the_table_in_the_docs_is_current(request):
    families = {}
    for op, converter in standard_converters().items():
        families.setdefault(f"`{converter.__module__.rpartition('.')[2]}.py`", []).append(op)
    rows = [*sorted(families.items()), ("ONNX's function bodies", EXPANDED)]
    table = "| Defined by | Operators |\n| --- | --- |\n" + "".join(
        f"| {a} | {', '.join(sorted(b))} |\n" for a, b in rows
    )
    page = request.config.rootpath / "docs/onnx.md"
    current = re.sub(r"^\| Defined by .*\n(\|.*\n)*", table, page.read_text(), flags=re.MULTILINE)
    if request.config.getoption("--update-golden"):
        page.write_text(current)
    assert table in page.read_text(), "run this test with --update-golden"
