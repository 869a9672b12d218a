"""Whole models as ONNX Runtime's tools write them: saved by its optimiser, or laid out as its model builder does."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import tilewright as tw
from microsoft_nodes import assert_agrees, stored
from support import assert_close, configs, onnx_model, random_array, run_onnxruntime
from tilewright.compiler import reading
from tilewright.graph.graph import call_of
from tilewright.onnx.microsoft import blocked

BLOCKED_DOMAIN = "com.microsoft.nchwc"


class Builder:
    """Collects nodes and weights. Each call adds a node, and returns the name of its first output."""

    def __init__(self):
        self.nodes = []
        self.weights = {}

    def __call__(self, op, *inputs, outputs=None, **attributes):
        domain, _, op_type = op.rpartition(".")
        outputs = outputs or [f"t{len(self.nodes)}"]
        names = [x if isinstance(x, str) else self.weight(x) for x in inputs]
        self.nodes.append(helper.make_node(op_type, names, outputs, domain=domain, **attributes))
        return outputs[0]

    def weight(self, value):
        name = f"w{len(self.weights)}"
        self.weights[name] = np.float32(value) if value.dtype == "float64" else value
        return name

    def conv(self, x, channels, filters, side, group=1, **attributes):
        w = stored(filters, channels // group, side, side, scale=(channels // group) ** -0.5 / side)
        return self("Conv", x, w, stored(filters), pads=[side // 2] * 4, group=group, **attributes)

    def model(self, inputs, outputs):
        model = onnx_model(self.nodes, inputs, outputs, self.weights)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        return model


def image_network():
    """It has each kind of layer that the optimiser keeps in blocks, and channel counts that it has to pad."""
    add = Builder()
    x = add("Relu", add.conv("x", 3, 32, 3, strides=[2, 2]))
    depthwise = add("Clip", add.conv(x, 32, 32, 3, group=32), np.array(0.0), np.array(6.0))
    gate = add("Sigmoid", add.conv(add("GlobalAveragePool", depthwise), 32, 32, 1))
    gated = add("Add", add("Mul", depthwise, gate), add("GlobalMaxPool", x))
    residual = add("Relu", add("Add", add.conv(gated, 32, 32, 3, group=2), x))
    pooled = add("AveragePool", residual, kernel_shape=[3, 3], pads=[1] * 4)
    joined = add("MaxPool", add("Concat", pooled, add("Tanh", x), axis=1), kernel_shape=[2, 2], strides=[2, 2])
    twice = np.array([1.0, 1, 2, 2])
    smooth = add("Resize", add.conv(joined, 64, 20, 1), "", twice, mode="linear")
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    add("Resize", add.conv(smooth, 20, 7, 1), "", twice, outputs=["y"], **nearest)
    add("Transpose", add.conv(add("Transpose", "last", perm=[0, 3, 1, 2]), 20, 5, 1), perm=[0, 2, 3, 1], outputs=["z"])
    return add.model({"x": ("batch", 3, "height", "width"), "last": (1, 3, 2, 20)}, ["y", "z"])


@pytest.fixture
def saved_in_blocks(tmp_path):
    """The image network, as ONNX Runtime saves it at its highest level of optimisation."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(image_network().SerializeToString(), options)
    model = onnx.load(options.optimized_model_filepath)
    if not any(node.domain == BLOCKED_DOMAIN for node in model.graph.node):
        pytest.skip("ONNX Runtime keeps no channels in blocks on this processor")
    return model


def images(rng, *shape):
    return {"x": random_array(rng, shape), "last": random_array(rng, (1, 3, 2, 20))}


def test_a_file_with_channels_in_blocks_means_what_it_does_in_onnx_runtime(saved_in_blocks, rng):
    assert_agrees(saved_in_blocks, [images(rng, 2, 3, 9, 14), images(rng, 1, 3, 4, 4)], "reference")


@pytest.mark.long
def test_a_file_with_channels_in_blocks_compiles(saved_in_blocks, target, rng):
    assert_agrees(saved_in_blocks, [images(rng, 2, 3, 9, 14), images(rng, 1, 3, 4, 4)], target)


def test_such_a_file_may_leave_its_channels_open(saved_in_blocks, rng):
    image, last = (info.type.tensor_type.shape.dim for info in saved_in_blocks.graph.input)
    image[1].dim_param = "channels"
    last[3].dim_param = "features"
    assert_agrees(saved_in_blocks, [images(rng, 2, 3, 9, 14)], "reference")


def test_no_tensor_of_such_a_file_is_moved_into_blocks(saved_in_blocks, monkeypatch):
    graphs = []
    read_model = reading.read_model
    monkeypatch.setattr(reading, "read_model", lambda *given: graphs.append(read_model(*given)) or graphs[-1])
    tw.compile(saved_in_blocks, "reference")
    used = {call_of(node).op for node in graphs[0].nodes}
    assert "concat" in used
    assert not any(op.startswith(BLOCKED_DOMAIN) for op in used)


def test_any_other_operator_sees_the_channels_in_blocks(saved_in_blocks, rng):
    add = Builder()
    sums = add("CumSum", add(f"{BLOCKED_DOMAIN}.ReorderInput", "x"), np.array(2))
    add(f"{BLOCKED_DOMAIN}.ReorderOutput", add("Relu", sums), channels=20, outputs=["y"])
    model = add.model({"x": (2, 20, 3, 5)}, ["y"])
    model.opset_import.append(helper.make_opsetid(BLOCKED_DOMAIN, 1))
    assert_agrees(model, [{"x": random_array(rng, (2, 20, 3, 5))}], "reference")


def test_channels_that_do_not_fill_this_machines_blocks_are_refused(saved_in_blocks, monkeypatch):
    monkeypatch.setattr(blocked, "_block_size", lambda: 64)
    with pytest.raises(tw.Error, match="optimised this file for another kind of processor"):
        tw.compile(saved_in_blocks, "reference")


def decoder():
    """One layer of a language model, with the nodes that the onnxruntime-genai model builder gives it."""
    add = Builder()
    last_keys = add(
        "Cast", add("Sub", add("ReduceSum", "mask", np.array([1])), np.array([1])), to=onnx.TensorProto.INT32
    )
    total = add("Cast", add("Gather", add("Shape", "mask"), np.array(1)), to=onnx.TensorProto.INT32)
    x = add("Gather", stored(23, 24), "ids")
    packed = add("MatMul", add("SimplifiedLayerNormalization", x, stored(24)), stored(24, 128, scale=0.2))
    tables = [np.cos(stored(32, 8)), np.sin(stored(32, 8))]
    attended = add(
        "com.microsoft.GroupQueryAttention",
        *[packed, "", "", "past_key", "past_value", last_keys, total, *tables],
        outputs=["attended", "key", "value"],
        num_heads=4,
        kv_num_heads=2,
        do_rotary=1,
    )
    projected = add("MatMul", attended, stored(64, 24, scale=0.2))
    add("com.microsoft.SkipSimplifiedLayerNormalization", x, projected, stored(24), outputs=["normed", "", "", "sum"])
    add("MatMul", add("Add", "sum", "normed"), stored(24, 23), outputs=["logits"])
    cache = ("batch", 2, "past", 16)
    inputs = {"ids": ("batch", "length"), "mask": ("batch", "total"), "past_key": cache, "past_value": cache}
    model = add.model(inputs, ["logits", "key", "value"])
    for info in model.graph.input[:2]:
        info.type.tensor_type.elem_type = onnx.TensorProto.INT64
    return model


def test_a_decoder_generates_from_padded_prompts_with_fused_attention(target, rng):
    model = decoder()
    with configs() as used:
        compiled = tw.compile(model, target)
    assert target != "cpu" or "cpu/tiled_attention/spans" in used
    empty = np.zeros((2, 2, 0, 16), "float32")
    mask = np.array([[1] * 7, [1] * 4 + [0] * 3])
    feeds = {"ids": rng.integers(23, size=(2, 7)), "mask": mask, "past_key": empty, "past_value": empty}
    for _ in range(3):
        got = compiled.run(feeds)
        for name, want in zip(got, run_onnxruntime(model, feeds), strict=True):
            assert_close(got[name], want, 2e-4, name)
        feeds = {
            "ids": got["logits"][:, -1:].argmax(-1),
            "mask": np.pad(feeds["mask"], [(0, 0), (0, 1)], constant_values=1),
            "past_key": got["key"],
            "past_value": got["value"],
        }
    with pytest.raises(tw.Error, match="is shorter than the lengths that are given for it"):
        compiled.run(feeds | {"past_key": empty, "past_value": empty})


def test_a_mask_cut_from_a_table_keeps_the_shape_of_the_scores(rng):
    """GPT-2 masks its scores so. If their shape became a new size there, attention could not be fused."""
    past = tw.dim("past")
    scores = tw.placeholder((tw.dim("length"), 3), "float32", "scores")
    window = tw.ops.slice(tw.constant(np.float32(stored(8, 3))), [past], [past + scores.shape[0]])
    masked = tw.ops.add(window, scores)
    assert masked.shape == scores.shape
    kernel = tw.build([scores, tw.placeholder((past,), "float32", "cache")], masked, "reference")
    x = random_array(rng, (4, 3))
    for start in (0, 4, 7):
        assert_close(kernel(x, np.zeros(start, "float32")), np.float32(stored(8, 3))[start : start + 4] + x)
    with pytest.raises(tw.Error, match="do not broadcast"):
        kernel(x, np.zeros(5, "float32"))


def test_the_operators_for_diffusion_models_match_their_standard_spellings(rng):
    """ONNX Runtime's CPU provider has no kernels for these, so it runs the nodes that they were fused from."""
    w = stored(6, 4, 3, 3, scale=0.3)
    gamma, beta, bias = stored(3, 6)
    fused = Builder()
    x = fused("com.microsoft.NhwcConv", "x", w.transpose(0, 2, 3, 1), bias, pads=[1] * 4)
    x = fused("com.microsoft.GroupNorm", x, gamma, beta, groups=2, activation=1)
    fused("com.microsoft.SkipGroupNorm", x, gamma, beta, "skip", bias, groups=3, activation=0, outputs=["norm", "sum"])
    fused("com.microsoft.BiasSplitGelu", fused("com.microsoft.BiasAdd", "norm", beta, "sum"), bias, outputs=["y"])

    plain = Builder()

    def group_norm(x, groups):
        rows = plain("Reshape", plain("Transpose", x, perm=[0, 3, 1, 2]), np.array([2, groups, -1]))
        normalised = plain("InstanceNormalization", rows, np.ones(groups), np.zeros(groups))
        image = plain("Transpose", plain("Reshape", normalised, np.array([2, 6, 5, 3])), perm=[0, 2, 3, 1])
        return plain("Add", plain("Mul", image, gamma), beta)

    x = plain("Conv", plain("Transpose", "x", perm=[0, 3, 1, 2]), w, bias, pads=[1] * 4)
    x = group_norm(plain("Transpose", x, perm=[0, 2, 3, 1]), 2)
    total = plain("Sum", plain("Mul", x, plain("Sigmoid", x)), plain("Unsqueeze", "skip", np.array([1, 2])), bias)
    plain("Split", plain("Sum", group_norm(total, 3), beta, total, bias), axis=-1, outputs=["values", "gates"])
    plain("Mul", "values", plain("com.microsoft.Gelu", "gates"), outputs=["y"])

    feeds = {"x": random_array(rng, (2, 5, 3, 4)), "skip": random_array(rng, (2, 6))}
    (want,) = run_onnxruntime(plain.model(feeds, ["y"]), feeds)
    assert_close(tw.compile(fused.model(feeds, ["y"]), "reference").run(feeds)["y"], want)
