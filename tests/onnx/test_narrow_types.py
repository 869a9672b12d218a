"""ONNX's integers of 2 and 4 bits and its floats of 4 to 8 bits: stored, cast, moved, quantised and dequantised."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from support import assert_close, onnx_model, random_array, run_onnxruntime
from tilewright.onnx.tensors import code_of

DTYPES = [dtype for dtype in tw.DType if dtype.is_storage_only]
FLOAT8 = [dtype for dtype in DTYPES if dtype.startswith(("float8_e4", "float8_e5"))]


def random_values(rng, dtype, shape):
    """Any bit patterns but those of NaN and infinity."""
    values = rng.integers(1 << dtype.bits, size=shape).astype(np.uint8).view(dtype.numpy)
    return np.where(np.isfinite(values.astype("f")), values, np.ones((), dtype.numpy))


def model_of(nodes, inputs, weights=None, opset=25):
    """Every result whose name starts with "y" is an output."""
    outputs = [name for node in nodes for name in node.output if name.startswith("y")]
    model = onnx_model(nodes, inputs, outputs, weights, opset)
    model.ir_version = 11
    return model


def check(model, target, feeds, wanted):
    results = tw.compile(model, target).run(feeds)
    for (name, got), want in zip(results.items(), wanted, strict=True):
        assert_close(got, want, 0, name)


@pytest.mark.parametrize("form", ["raw", "numbers", "external"])
def test_stored_tensors_are_read(rng, tmp_path, form):
    arrays = [random_values(rng, dtype, (3, 7)) for dtype in DTYPES]
    model = model_of([make_node("Identity", [f"w{n}"], [f"y{n}"]) for n in range(len(arrays))], {})
    for n, (dtype, array) in enumerate(zip(DTYPES, arrays, strict=True)):
        listed = helper.make_tensor(f"w{n}", code_of(dtype), array.shape, array.ravel())
        model.graph.initializer.append(listed if form == "numbers" else numpy_helper.from_array(array, f"w{n}"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=form == "external", size_threshold=0)
    check(tmp_path / "model.onnx", "reference", {}, arrays)


@pytest.mark.parametrize(("change", "count"), [(-1, 20), (1, 24)])
def test_packed_data_of_the_wrong_length_is_refused(rng, change, count):
    model = model_of([make_node("Identity", ["w"], ["y"])], {}, {"w": random_values(rng, tw.DType.INT4, (21,))})
    model.graph.initializer[0].raw_data = bytes(11 + change)
    with pytest.raises(tw.Error, match=f"tensor 'w' has {count} values, but its shape .* needs 21"):
        tw.compile(model)


def test_casts_agree_with_onnxruntime(target, rng):
    """Without saturation, ONNX Runtime departs from ONNX's tables at 480 and at 61,440, so neither is here."""
    ends = [0, 0.5, 1.5, 3, 448, 464, 465, 512, 57344, 61439, 1e6, 3e38, np.inf, np.nan]
    x = np.concatenate([random_array(rng, (41,)) * 10.0 ** rng.integers(-6, 6, 41), ends, np.negative(ends)])
    feeds = {"x": x.astype("f"), "small": np.array([0.49999997, 0.5, 1.5, 2.5, -0.5, -2.5, -7.6, 6.9], "f")}
    casts = [("x", dtype, {"saturate": saturate}) for dtype in FLOAT8 for saturate in (0, 1)]
    for mode, saturate in (("up", 1), ("down", 1), ("nearest", 0)):
        casts.append(("x", tw.DType.FLOAT8_E8M0FNU, {"saturate": saturate, "round_mode": mode}))
    casts.append(("small", tw.DType.INT4, {}))
    nodes = []
    for n, (source, dtype, attributes) in enumerate(casts):
        nodes.append(make_node("Cast", [source], [f"narrow{n}"], to=code_of(dtype), **attributes))
        nodes.append(make_node("Cast", [f"narrow{n}"], [f"y{n}"], to=TensorProto.FLOAT))
    model = model_of(nodes, feeds)
    check(model, target, feeds, run_onnxruntime(model, feeds))


@pytest.mark.parametrize("dtype", [tw.DType.INT4, tw.DType.FLOAT8_E5M2])
def test_inputs_are_moved_to_outputs(target, rng, dtype):
    nodes = [
        make_node("Transpose", ["x"], ["turned"]),
        make_node("Pad", ["turned", "pads"], ["padded"]),
        make_node("Gather", ["padded", "rows"], ["picked"]),
        make_node("Reshape", ["picked", "flat"], ["y"]),
    ]
    weights = {"pads": np.array([1, 0, 0, 2]), "rows": np.array([4, 0, -1]), "flat": np.array([-1])}
    x = random_values(rng, dtype, (19, 5))
    want = np.pad(x.T.astype("f"), [(1, 0), (0, 2)])[[4, 0, -1]].ravel().astype(dtype.numpy)
    check(model_of(nodes, {"x": x}, weights), target, {"x": x}, [want])


def test_weights_that_differ_only_in_their_last_zeros_are_each_whole(target):
    """Packed, they are the same 64 bytes, and a device must be given as many of those as the longest needs."""
    weights = {f"w{size}": np.array([1, 2] + [0] * (size - 2), np.int8) for size in (2, 57, 3)}
    feeds = {f"x{size}": np.arange(size, dtype=np.int8) for size in (2, 57, 3)}
    nodes = [make_node("Add", [x, w], [f"y{x}"]) for x, w in zip(feeds, weights, strict=True)]
    check(model_of(nodes, feeds, weights), target, feeds, [*map(np.add, feeds.values(), weights.values())])


def test_quantising_and_dequantising_agree_with_the_reference(target, rng):
    """Each case has a type, the shape of its scales, their type, and the attributes that say where they apply."""
    cases = [
        (tw.DType.INT4, (5, 3), "f4", {"axis": 1, "block_size": 8}),
        (tw.DType.UINT4, (5,), "f2", {"axis": 0}),
        (tw.DType.INT2, (), "f4", {}),
        (tw.DType.FLOAT8_E4M3FN, (3, 19), "f4", {"axis": 0, "block_size": 2}),
        (tw.DType.FLOAT4_E2M1FN, (19,), "f4", {"axis": -1}),
    ]
    nodes = []
    weights = {}
    for n, (dtype, shape, scale_dtype, attributes) in enumerate(cases):
        weights[f"scale{n}"] = (2.0 ** rng.integers(-8, 0, shape)).astype(scale_dtype)
        weights[f"zero{n}"] = random_values(rng, dtype, shape) if "int" in dtype else np.zeros(shape, dtype.numpy)
        nodes.append(make_node("QuantizeLinear", ["x", f"scale{n}", f"zero{n}"], [f"y{n}"], **attributes))
        nodes.append(make_node("DequantizeLinear", [f"y{n}", f"scale{n}", f"zero{n}"], [f"y{n} again"], **attributes))
    feeds = {"x": (rng.integers(-256, 256, (5, 19)) / 128).astype("f")}
    model = model_of(nodes, feeds, weights)
    check(model, target, feeds, ReferenceEvaluator(model).run(None, feeds))
