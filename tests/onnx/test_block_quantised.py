"""Weights of 2 to 8 bits with a scale for each block: the results are ONNX Runtime's, and they are stored as given."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from block_products import gguf_bytes
from support import assert_close, configs, onnx_model, pick, random_array, run_onnxruntime
from tilewright.compiler.models import compile_afresh
from tilewright.ops.gguf import FORMAT_NAMES
from tilewright.runtime.options import Options


def model_of(nodes, inputs, weights, opset=25):
    outputs = [name for node in nodes for name in node.output if name.startswith("y")]
    model = onnx_model(nodes, inputs, outputs, weights, opset)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    model.ir_version = 11
    return model


def microsoft(op, inputs, output="y", **attributes):
    return make_node(op, inputs, [output], domain="com.microsoft", **attributes)


def random_bytes(rng, *shape):
    return rng.integers(256, size=shape).astype(np.uint8)


def random_codes(rng, dtype, *shape):
    """Any bit patterns but those of NaN and infinity."""
    dtype = tw.DType(dtype)
    codes = rng.integers(1 << dtype.bits, size=shape).astype(np.uint8).view(dtype.numpy)
    return np.where(np.isfinite(codes.astype("f")), codes, np.ones((), dtype.numpy))


def random_scales(rng, *shape, dtype="f"):
    return (rng.uniform(0.002, 0.01, shape) * rng.choice([-1, 1], shape)).astype(dtype)


def check(model, target, device, *feeds, slack=1.25, oracle=run_onnxruntime):
    """Unless `slack` is None, the stored weights may be only so many times as large as those in the model."""
    if target == "reference":
        compiled = tw.compile(model, target)
    else:
        options = Options(target, 2, None if target.startswith("cpu") else device)
        artifact = compile_afresh(model, options, None, None)
        compiled = artifact.open(options.device)
        given = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
        assert slack is None or artifact.weights.size < slack * given
    for feed in feeds:
        for got, want in zip(compiled.run(feed).values(), oracle(model, feed), strict=True):
            assert_close(got, want, 2e-3 if want.dtype == np.float16 else 1e-4)


def n_bits(rng, columns, depth, *, bits=4, block=32, zero=None, groups=None, dtype="f", name=""):
    """Return a MatMulNBits of "x" with a bias, and its weights. Its zero points are "packed", "float" or None."""
    count = -(-depth // block)
    zero_points = {
        "packed": random_bytes(rng, columns * -(-count * bits // 8)),
        "float": rng.uniform(0, 1 << bits, (columns, count)).astype(dtype),
    }
    inputs = {
        f"b{name}": random_bytes(rng, columns, count, block * bits // 8),
        f"scales{name}": random_scales(rng, columns * count, dtype=dtype),
        f"zero{name}": zero_points.get(zero),
        f"groups{name}": None if groups is None else groups.astype(np.int32),
        f"bias{name}": random_array(rng, (columns,)).astype(dtype),
    }
    names = ["" if value is None else key for key, value in inputs.items()]
    node = microsoft("MatMulNBits", ["x", *names], f"y{name}", K=depth, N=columns, bits=bits, block_size=block)
    return node, {key: value for key, value in inputs.items() if value is not None}


@pytest.mark.parametrize(
    ("rows", "depth", "options"),
    [
        (1, 250, {"zero": "packed"}),
        (43, 251, {"bits": 2, "block": 64, "zero": "packed"}),
        (5, 256, {"bits": 8, "block": 128}),
        (19, 256, {"block": 16, "zero": "float", "dtype": "f2"}),
    ],
)
def test_matmul_n_bits(target, device, rng, rows, depth, options):
    node, weights = n_bits(rng, 187, depth, **options)
    feeds = {"x": random_array(rng, (rows, depth)).astype(options.get("dtype", "f"))}
    check(model_of([node], feeds, weights), target, device, feeds)


def test_products_that_share_their_data_stay_narrow_when_merged(target, device, rng):
    nodes = []
    weights = {}
    for name, columns in (("q", 96), ("k", 43), ("v", 51)):
        node, own = n_bits(rng, columns, 256, name=name)
        nodes.append(node)
        weights |= own
    feeds = [{"x": random_array(rng, (1, rows, 256))} for rows in (1, 7, 29)]
    check(model_of(nodes, {"x": (1, "rows", 256)}, weights), target, device, *feeds)


@pytest.mark.parametrize("kind", ["shuffled", "uneven"])
def test_terms_may_name_their_groups(target, device, rng, kind):
    """Groups of whole blocks stay narrow, in whatever order their terms come.

    The zero points are floats, because ONNX Runtime 1.32 drops packed ones from a node that has a g_idx.
    """
    groups = rng.permutation(np.arange(256) // 32) if kind == "shuffled" else rng.integers(8, size=256)
    node, weights = n_bits(rng, 187, 256, zero="float", groups=groups)
    feeds = {"x": random_array(rng, (3, 256))}
    check(model_of([node], feeds, weights), target, device, feeds, slack=1.25 if kind == "shuffled" else None)


def test_unpacked_weights_do_not_count_as_made_from_constants(rng, monkeypatch):
    """The importer's limit would otherwise refuse every model of over a billion weights."""
    monkeypatch.setattr("tilewright.onnx.scope.MOST_FOLDED", 1000)
    node, weights = n_bits(rng, 64, 250, zero="packed")
    feeds = {"x": random_array(rng, (1, 250))}
    check(model_of([node], feeds, weights), "reference", None, feeds)


def test_weights_may_be_inputs_or_empty(target, rng):
    node, weights = n_bits(rng, 5, 40, zero="packed")
    omitted, none = n_bits(rng, 6, 40, name=" omitted")
    none["b omitted"] = np.zeros((0, 2, 16), np.uint8)
    feeds = {"x": random_array(rng, (3, 40)), **weights}
    model = model_of([node, omitted], feeds, none)
    for got, want in zip(tw.compile(model, target).run(feeds).values(), run_onnxruntime(model, feeds), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize(("quant_type", "rows", "depth", "slack"), [(0, 1, 61, None), (1, 23, 256, 1.25)])
def test_matmul_bnb4(target, device, rng, quant_type, rows, depth, slack):
    count = 187 * depth
    weights = {"b": random_bytes(rng, (count + 1) // 2), "absmax": np.abs(random_scales(rng, -(-count // 64))) * 20}
    node = microsoft("MatMulBnb4", ["x", "b", "absmax"], K=depth, N=187, block_size=64, quant_type=quant_type)
    feeds = {"x": random_array(rng, (rows, depth))}
    check(model_of([node], feeds, weights), target, device, feeds, slack=slack)


def test_gather_block_quantized(target, device, rng):
    """Indices that are out of range give zeros."""
    cases = [
        ([random_bytes(rng, 101, 48), random_scales(rng, 101, 3), random_bytes(rng, 101, 2)], {"block_size": 32}),
        ([random_bytes(rng, 101, 32), random_scales(rng, 101, 2, dtype="f2")], {"block_size": 64, "bits": 2}),
        (
            [random_codes(rng, "int4", 90, 101), random_scales(rng, 3, 101), random_codes(rng, "int4", 3, 101)],
            {"block_size": 32, "gather_axis": 1, "quantize_axis": 0},
        ),
        ([random_codes(rng, "float8_e4m3fn", 101, 70), random_scales(rng, 1, 1)], {"block_size": 0}),
        ([random_codes(rng, "float4_e2m1fn", 101, 70), random_scales(rng, 101, 3)], {"block_size": 32}),
    ]
    nodes = []
    weights = {}
    for n, (arrays, attributes) in enumerate(cases):
        data, *tables = names = [f"w{n}.{position}" for position in range(len(arrays))]
        nodes.append(microsoft("GatherBlockQuantized", [data, "x", *tables], f"y{n}", **attributes))
        weights |= zip(names, arrays, strict=True)
    feeds = {"x": np.array([[0, 100, 7, 101], [-1, -101, -102, 50]])}
    check(model_of(nodes, feeds, weights), target, device, feeds)


def run_reference(model, feeds):
    """ONNX Runtime has no kernel for some of these types and formats."""
    return ReferenceEvaluator(model).run(None, feeds)


@pytest.mark.parametrize(
    ("dtype", "scale_dtype"), [("int4", "float32"), ("float4_e2m1fn", "float8_e8m0fnu"), ("float8_e4m3fn", "float32")]
)
def test_standard_spelling_of_a_product(target, device, rng, dtype, scale_dtype):
    scales = np.abs(random_scales(rng, 8, 187)) / (50 if dtype == "float8_e4m3fn" else 1)
    weights = {"q": random_codes(rng, dtype, 250, 187), "scale": scales.astype(tw.DType(scale_dtype).numpy)}
    nodes = [
        make_node("DequantizeLinear", ["q", "scale"], ["w"], axis=0, block_size=32, output_dtype=TensorProto.FLOAT),
        make_node("MatMul", ["x", "w"], ["y"]),
    ]
    feeds = {"x": random_array(rng, (13, 250))}
    check(model_of(nodes, feeds, weights), target, device, feeds, oracle=run_reference)


def test_rows_may_be_gathered_before_they_are_dequantised(target, device, rng):
    """The kernel reads the 4-bit values themselves. Those of the vector can only share bytes along its one axis."""
    weights = {"table": random_codes(rng, "int4", 101, 70), "vector": random_codes(rng, "uint2", 4099)}
    weights["scale"] = np.float32(0.25)
    nodes = []
    for name in ("table", "vector"):
        nodes.append(make_node("Gather", [name, "x"], [f"picked {name}"]))
        nodes.append(make_node("DequantizeLinear", [f"picked {name}", "scale"], [f"y {name}"]))
    feeds = {"x": np.array([0, -1, 7, 50, 100])}
    check(model_of(nodes, feeds, weights), target, device, feeds, oracle=run_reference)


def random_blocks(rng, name, shape):
    """Return a DequantizePacked of "blocks" to "w", and bytes for it."""
    node = make_node("DequantizePacked", ["blocks"], ["w"], format=f"gguf:{name}", shape=shape, output_dtype=1)
    return node, {"blocks": gguf_bytes(rng, name, shape)}


needs_packed = pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="this onnx has no DequantizePacked")


@needs_packed
@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_gguf_blocks_are_decoded_exactly(rng, name):
    node, feeds = random_blocks(rng, name, [3, 512])
    model = model_of([node, make_node("Identity", ["w"], ["y"])], feeds, {}, opset=29)
    assert_close(tw.compile(model, "reference").run(feeds)["y"], run_reference(model, feeds)[0], 0)


@needs_packed
@pytest.mark.parametrize(
    ("name", "rows", "depth", "slack"), [("q5_1", 1, 224, 1.25), ("q3_k", 13, 256, 1.7), ("iq4_nl", 3, 224, 1.25)]
)
def test_gguf_weights_stay_narrow(target, device, rng, name, rows, depth, slack):
    """The K formats store a float32 for each sub-block, where the file has a small integer."""
    node, weights = random_blocks(rng, name, [187, depth])
    feeds = {"x": random_array(rng, (rows, depth))}
    model = model_of([node, make_node("Gemm", ["x", "w"], ["y"], transB=1)], feeds, weights, opset=29)
    check(model, target, device, feeds, slack=slack, oracle=run_reference)


def test_4_bit_filters_meet_8_bit_activations_in_an_integer_product(target, device, rng):
    weights = {
        "step": np.float32(1 / 32),
        "middle": np.uint8(120),
        "q": random_codes(rng, "int4", 63, 64, 3, 3),
        "scale": (2.0 ** rng.integers(-9, -6, 63)).astype("f"),
    }
    nodes = [
        make_node("QuantizeLinear", ["x", "step", "middle"], ["bytes"]),
        make_node("DequantizeLinear", ["bytes", "step", "middle"], ["rounded"]),
        make_node("DequantizeLinear", ["q", "scale"], ["w"], axis=0),
        make_node("Conv", ["rounded", "w"], ["y"]),
    ]
    feeds = {"x": random_array(rng, (1, 64, 7, 6))}
    with configs() as used:
        check(model_of(nodes, feeds, weights), target, device, feeds)
    assert any(name.endswith("/int8") for name in used) or target != "cpu"


@pytest.mark.long
@pytest.mark.seeds(1, 12)
def test_any_product_in_blocks(cpu, device, seed):
    rng = np.random.default_rng([seed, len(cpu)])
    columns, depth = pick(rng, 1, 50, 131), pick(rng, 7, 96, 160, 301)
    bits, zero = pick(rng, (2, "packed"), (4, "packed"), (4, "float"), (4, None), (8, "packed"), (8, None))
    dtype = pick(rng, "f4", "f4", "f2")
    node, weights = n_bits(rng, columns, depth, bits=bits, block=pick(rng, 16, 32, 128), zero=zero, dtype=dtype)
    feeds = {"x": random_array(rng, (pick(rng, 1, 6, 70), depth)).astype(dtype)}
    check(model_of([node], feeds, weights), cpu, device, feeds, slack=None)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"bits": 3}, "its bits must be one of 4, 2, 8"),
        ({"N": 7}, r"its unpacked weights must fill the shape \[7, 64\]"),
        ({"block_size": 0}, "its block_size must be positive"),
        ({"weight_prepacked": 1}, "prepacked for ONNX Runtime's CUDA provider"),
    ],
)
def test_a_malformed_product_is_named(rng, attributes, message):
    _, weights = n_bits(rng, 5, 40)
    node = microsoft("MatMulNBits", ["x", "b", "scales"], **{"K": 40, "N": 5, "block_size": 32, **attributes})
    with pytest.raises(tw.Error, match=message):
        tw.compile(model_of([node], {"x": (3, 40)}, weights))
