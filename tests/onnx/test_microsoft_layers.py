"""ONNX Runtime's own operators other than attention, against ONNX Runtime itself.

The open sizes are `b` for the batch and `s` for a length.
"""

import numpy as np
import pytest

import tilewright as tw
from microsoft_nodes import Case, Fed, assert_cases_agree, integers, model_of, stored
from support import run_python

RUNS = [{"b": 2, "s": 7}, {"b": 3, "s": 1}]
TOKENS = "b s 12"
IMAGE = "b 3 s+4 6"


def counting(shape, below, dtype="int32"):
    """Integers from 0 to `below - 1`, in no simple order."""

    def values(**sizes):
        lengths = [eval(word, {}, dict(sizes)) for word in shape.split()]
        return np.random.default_rng(1).integers(below, size=lengths)

    return Fed(shape, dtype, values)


def embedding(*more, segments=True):
    ids = [counting("b s", 11), counting("b s", 2) if segments else None]
    tables = [stored(11, 12), stored(9, 12), stored(2, 12) if segments else None]
    return Case("EmbedLayerNormalization", *ids, *tables, stored(12), stored(12) / 2, *more, outputs="yyy")


def fused_conv(activation, *parameters, residual=None):
    attributes = {"activation": activation} | ({"activation_params": parameters} if parameters else {})
    return Case("FusedConv", IMAGE, stored(4, 3, 3, 3), stored(4), residual, pads=[1, 0, 1, 0], **attributes)


def fused_gemm(activation, **parameters):
    attributes = {f"activation_{name}": value for name, value in parameters.items()}
    return Case("FusedGemm", "s 12", stored(5, 12), stored(5), transB=1, alpha=0.3, activation=activation, **attributes)


def mixture(activation, width=10, **attributes):
    layers = [stored(5, width, 12, scale=0.4), stored(5, width), stored(5, 12, 10, scale=0.4), stored(5, 12)]
    return Case("MoE", TOKENS, "b*s 5", *layers, k=2, activation_type=activation, **attributes)


def quantised_mixture(bits, blocks=(), *, zeros=False, shares=None, **attributes):
    def codes(*shape):
        return np.random.default_rng(shape).integers(256, size=shape, dtype="uint8")

    def layer(rows):
        return [codes(4, rows, 4 * bits), abs(stored(4, rows, *blocks, scale=0.6 / 2**bits)), stored(4, rows)]

    def zero_points(rows):
        shape = (4, rows, -(-blocks[0] * bits // 8)) if blocks else (4, rows * bits // 8)
        return codes(*shape) if zeros else None

    attributes |= {"block_size": 32 // blocks[0]} if blocks else {}
    inputs = [
        "b s 32",
        "b*s 4",
        *layer(64),
        *layer(32),
        None,
        None,
        None,
        zero_points(64),
        zero_points(32),
        None,
        shares,
    ]
    return Case("QMoE", *inputs, k=2, expert_weight_bits=bits, activation_type="swiglu", swiglu_fusion=1, **attributes)


def small(shape, scale=0.3, offset=0.0):
    """Random floats that keep a recurrence stable."""

    def values(**sizes):
        return np.random.default_rng(2).random([eval(word, {}, dict(sizes)) for word in shape.split()]) * scale + offset

    return Fed(shape, values=values)


def linear_attention(rule, query_heads, key_heads, *more):
    inputs = [f"b s {4 * query_heads}", small(f"b s {4 * key_heads}"), "b s 10", *more]
    return Case("LinearAttention", *inputs, outputs="yy", q_num_heads=query_heads, kv_num_heads=2, update_rule=rule)


def delta_net(*inputs, **attributes):
    return Case("GatedDeltaNet", *inputs, outputs="yy", qk_l2_norm=1, beta_activation="sigmoid", **attributes)


BOXES = np.array([[0, 0, 1, 1], [0.13, 0.21, 0.87, 0.62], [0.93, -0.31, 0.11, 1.23]])
SWIGLU = {"swiglu_fusion": 1, "swiglu_limit": 1.5, "activation_alpha": 1.702, "activation_beta": 1.0}
CASES = {
    "gelu": Case("Gelu", TOKENS),
    "bias_gelu": Case("BiasGelu", TOKENS, stored(12)),
    "fast_gelu": Case("FastGelu", TOKENS),
    "biased_fast_gelu": Case("FastGelu", TOKENS, stored(12)),
    "quick_gelu": Case("QuickGelu", TOKENS),
    "silu": Case("QuickGelu", TOKENS, alpha=1.0),
    "scaled_silu": Case("ScaledSiLU", TOKENS, np.array(0.7)),
    "gated_add": Case("GatedAdd", TOKENS, TOKENS, "b s 1"),
    "rms_norm": Case("SimplifiedLayerNormalization", TOKENS, stored(12), outputs="yy", epsilon=0.1),
    "rms_norm_of_matrices": Case("SimplifiedLayerNormalization", "b 3 4", stored(3, 4), axis=1),
    "skip_norm": Case("SkipLayerNormalization", TOKENS, TOKENS, stored(12), stored(12) + 1, "12", outputs="yyyy"),
    "skip_norm_with_gaps": Case("SkipLayerNormalization", TOKENS, "s 12", stored(12), outputs="y--y", epsilon=0.1),
    "skip_rms_norm": Case("SkipSimplifiedLayerNormalization", TOKENS, "1 s 12", stored(12), "12", outputs="yyyy"),
    "gated_rms_norm": Case("GatedRMSNorm", TOKENS, stored(4), TOKENS),
    "branchwise_rms_norm": Case("BranchwiseRMSNorm", TOKENS, stored(12), num_branches=3),
    "embedding": embedding(counting("b s", 3)),
    "embedding_at_positions": embedding(None, counting("1 s", 9), segments=False),
    "conv_relu": fused_conv("Relu", residual="b 4 s+4 4"),
    "conv_clip": fused_conv("Clip", -1.0, 2.0),
    "conv_leaky": fused_conv("LeakyRelu", 0.2),
    "conv_hard_sigmoid": fused_conv("HardSigmoid", 0.1, 0.4),
    "conv_tanh": fused_conv("Tanh"),
    "gemm_sigmoid": fused_gemm("Sigmoid"),
    "gemm_elu": fused_gemm("Elu", alpha=0.5),
    "gemm_selu": fused_gemm("Selu", alpha=0.5, gamma=2.0),
    "gemm_softplus": fused_gemm("Softplus"),
    "gemm_softsign": fused_gemm("Softsign"),
    "gemm_thresholded": fused_gemm("ThresholdedRelu", alpha=0.4),
    "gemm_scaled_tanh": fused_gemm("ScaledTanh", alpha=2.0, beta=0.5),
    "matmul": Case("FusedMatMul", "b 12 s", "b 5 12", transA=1, transB=1, alpha=0.25),
    "matmul_batches": Case("FusedMatMul", "s b 2 12", "5 b 2 12", transBatchA=1, transBatchB=1, transB=1),
    "matmul_vector": Case("FusedMatMul", "12", stored(5, 12), transA=1, transB=1),
    "transpose_matmul": Case("TransposeMatMul", TOKENS, stored(5, 12), transB=1),
    "distances": Case("CDist", "s 12", stored(5, 12), metric="euclidean"),
    "grid_sample": Case("GridSample", IMAGE, "b 2 s 2", mode="bicubic", padding_mode="border"),
    "triangle": Case("Trilu", TOKENS, np.array(2), upper=0),
    "range": Case("Range", np.array(2, "int32"), integers("", lambda s, **_: s + 3)),
    "pad": Case("Pad", TOKENS, np.array([[0, 1, -2, 1, 0, 3]]), np.array([0.5])),
    "gather_nd": Case("GatherND", TOKENS, np.int32([[1, 0], [0, -1]])),
    "expand_dims": Case("ExpandDims", TOKENS, np.array(-2, "int32")),
    "unique": Case("Unique", Fed("3*s", values=lambda s, **_: np.arange(3 * s) ** 2 * 3 % 7), outputs="yyy"),
    "inverse": Case("Inverse", Fed("b s s", values=lambda b, s: stored(b, s, s) + 5 * np.eye(s)[::-1])),
    "unfold": Case("UnfoldTensor", IMAGE, dim=2, size=3, step=2),
    "crop_bilinear": Case(
        "CropAndResize",
        IMAGE,
        BOXES,
        np.int32([1, 0, 1]),
        integers("2", lambda s, **_: [s, 4]),
        extrapolation_value=9.0,
    ),
    "crop_nearest": Case("CropAndResize", IMAGE, BOXES, np.int32([1, 0, 1]), np.int32([3, 4]), mode="nearest"),
    "dynamic_pads": Case(
        "ConvTransposeWithDynamicPads",
        IMAGE,
        stored(3, 2, 3, 3),
        Fed("4", "int64", lambda b, **_: [1, 0, b, 2]),
        stored(2),
        strides=[2, 2],
    ),
    "mixture": mixture("relu"),
    "mixture_gelu": mixture("gelu", normalize_routing_weights=1),
    "mixture_swiglu": mixture("swiglu", 20, **SWIGLU),
    "mixture_4_bits": quantised_mixture(4),
    "mixture_8_bits": quantised_mixture(8, zeros=True, normalize_routing_weights=1),
    "mixture_blocks": quantised_mixture(4, [2], zeros=True, shares=small("b*s 4", offset=0.1)),
    "mixture_2_bits": quantised_mixture(2, [2], shares=small("b*s 4", offset=0.1), normalize_routing_weights=1),
    "causal_conv": Case(
        "CausalConvWithState", "b 6 s", stored(6, 1, 4), stored(6), "b 6 3", outputs="yy", activation="silu"
    ),
    "causal_conv_last": Case(
        "CausalConvWithState", "b s 2 3", stored(6, 1, 3), outputs="yy", channels_last=1, dilation=2
    ),
    "gates": Case("LinearAttentionGate", TOKENS, np.float32(stored(12)), np.float32(-stored(12)), TOKENS, outputs="yy"),
    "linear": linear_attention("linear", 4, 2),
    "gated": linear_attention("gated", 2, 2, "b 2 4 5", small("b s 8", -1)),
    "delta": linear_attention("delta", 1, 1, "b 2 4 5", None, small("b s 1")),
    "gated_delta": linear_attention("gated_delta", 2, 2, "b 2 4 5", small("b s 2", -1), small("b s 2")),
    "delta_net": delta_net(
        "b s 1 4",
        "b s 1 4",
        "b s 2 5",
        None,
        "b s 2",
        "b s 2",
        None,
        np.float32([0.1, -1]),
        np.float32([1, 0.5]),
        gate_activation="softplus",
    ),
    "packed_delta_net": delta_net(
        "b*s 18",
        None,
        None,
        None,
        "b*s 2 4",
        "b*s 2",
        Fed("b 2 5 4", "float32"),
        np.float32([0.1, -1]),
        np.float32(stored(8)),
        gate_activation="kda",
    ),
}
BEFORE_OPSET_10 = {
    "affine": Case("Affine", TOKENS, alpha=2.0, beta=0.5),
    "scale": Case("Scale", TOKENS, scale=3.0),
    "scaled_tanh": Case("ScaledTanh", TOKENS, alpha=2.0, beta=0.5),
    "softplus": Case("ParametricSoftplus", TOKENS, alpha=2.0, beta=0.5),
    "image_scaler": Case("ImageScaler", IMAGE, scale=0.5, bias=[1.0, 2.0, 3.0]),
    "crop": Case("Crop", IMAGE, border=[1, 2, 0, 1]),
    "crop_to_size": Case("Crop", IMAGE, border=[2, 1, 0, 0], scale=[2, 3]),
    "slice": Case("DynamicSlice", TOKENS, np.array([1, -5]), np.array([9, -1]), np.array([0, 2])),
    "layer_norm": Case("LayerNormalization", TOKENS, stored(12), stored(12) + 1, outputs="yyy"),
}


@pytest.mark.parametrize("name", [*CASES, *BEFORE_OPSET_10])
def test_each_operator_means_what_it_does_in_onnx_runtime(name):
    case = (CASES | BEFORE_OPSET_10)[name]
    assert_cases_agree({name: case}, RUNS, "reference", opset=17 if name in CASES else 9)


@pytest.mark.long
@pytest.mark.parametrize("floats", ["float32", "float16"])
@pytest.mark.parametrize("name", [*CASES, *BEFORE_OPSET_10])
def test_each_operator_compiles(name, floats, target):
    if floats == "float16" and name in ("distances", "unfold"):
        pytest.skip("ONNX Runtime has no float16 kernel for it")
    case = (CASES | BEFORE_OPSET_10)[name]
    assert_cases_agree({name: case}, RUNS, target, floats, opset=17 if name in CASES else 9)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (fused_conv("Clip", 1.0), r"its activation_params must hold min and max, not \[1.0\]"),
        (fused_gemm("Cube"), "its activation must be one of"),
        (mixture("relu", use_sparse_mixer=1), "its attribute 'use_sparse_mixer' is for ONNX Runtime's GPU providers"),
        (mixture("swiglu", 20), "its swiglu_fusion must be 1"),
        (quantised_mixture(3), "its weights must have 2, 4 or 8 bits, not 3"),
        (Case("Inverse", "2 3"), "it takes square matrices"),
        (Case("BeamSearch", TOKENS), "unsupported operators: com.microsoft.BeamSearch"),
    ],
)
def test_a_node_that_cannot_be_honoured_is_refused(case, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(model_of({"node": case})[0], "reference")


@pytest.mark.long
def test_a_standard_model_does_not_load_these_converters():
    script = """
import sys, onnx, tilewright as tw
text = '<ir_version: 9, opset_import: ["": 17]> g (float x) => (float y) { y = Relu(x) }'
tw.compile(onnx.parser.parse_model(text), "reference")
print(any("onnx.microsoft" in name for name in sys.modules))
"""
    assert run_python(script).strip() == "False"
