"""ONNX Runtime's attention operators and rotary embeddings, against ONNX Runtime itself.

The open sizes are `b` for the batch, `s` for the queries, `p` for the past and `t` for the keys of cross-attention.
"""

import numpy as np
import onnxruntime
import pytest

import tilewright as tw
from microsoft_nodes import Case, Fed, assert_cases_agree, feeds_for, integers, model_of, stored
from support import assert_close, configs, run_onnxruntime

PROMPT = {"b": 3, "s": 7, "p": 0, "t": 5}
NEXT_TOKEN = {"b": 2, "s": 1, "p": 18, "t": 19}
CHUNK = {"b": 1, "s": 4, "p": 3, "t": 2}
RUNS = [PROMPT, NEXT_TOKEN, CHUNK]


def lengths(b, s, p, **_):
    """The tokens of each entry after a step. All but the first are padded."""
    return p + s - 2 * np.arange(b)


def keeps_first_key(b, s, p, **_):
    """A query that sees only padding gets scores near the mask's value, and those round too coarsely to compare."""
    return (np.arange(b * s * (p + s)).reshape(b, s, -1) % 3 > 0) | (np.arange(p + s) == 0)


KEY_MASK = integers("b p+s", lambda **sizes: keeps_first_key(**sizes)[:, -1])
PAST_LENGTH = integers("1", lambda p, **_: p)


def attention(*more, outputs="y", widths=(12, 12, 12), **attributes):
    weights = stored(10, sum(widths), scale=0.3)
    return Case("Attention", "b s 10", weights, stored(sum(widths)), *more, outputs=outputs, num_heads=3, **attributes)


def with_past(mask, *more, **attributes):
    return attention(mask, "2 b 3 p 4", *more, outputs="yy", **attributes)


def multi_head(*inputs, **attributes):
    return Case("MultiHeadAttention", *inputs, num_heads=3, **attributes)


def decoder(*inputs, **attributes):
    return Case("DecoderMaskedMultiHeadAttention", "2*b 1 12", *inputs, num_heads=3, **attributes)


def beams(b, **_):
    return np.random.default_rng(0).integers(2, size=(b, 2, 24))


BUFFERS = ["2*b 3 24 4"] * 2
SHARING = {"past_present_share_buffer": 1, "outputs": "yyy"}
MULTI_HEAD = {
    "plain": attention(),
    "uneven_widths": attention(widths=(6, 6, 15), qkv_hidden_sizes=[6, 6, 15], scale=0.7),
    "first_present": attention(outputs="yy", unidirectional=1),
    "lengths": with_past(integers("b", lengths)),
    "ends_and_starts": with_past(integers("2*b", lambda b, **z: [*lengths(b, **z), *np.arange(b) % 2 + 1])),
    "key_mask": with_past(KEY_MASK, unidirectional=1),
    "soft_mask": with_past(integers("b p+s"), unidirectional=1, mask_filter_value=-2.0),
    "query_mask": with_past(integers("b s p+s", keeps_first_key)),
    "dummy_mask": attention(integers("b 1"), None, "b 1 s s"),
    "cross": multi_head("b s 12", "b t 12", "b t 15", stored(39), integers("b", lambda t, **_: t - 1), outputs="yyyf"),
    "cross_causal": multi_head("b s 12", "b t 12", "b t 12", unidirectional=1),
    "cached_cross": multi_head("b s 12", "b 3 t 4", "b 3 t 4", stored(36), None, "b 3 s t", scale=1.0),
    "packed_lengths": multi_head(
        *["b s 12"] * 3, None, integers("3*b+2", lambda b, s, **_: [s - s // 3] * (3 * b + 2))
    ),
    "self": multi_head(
        *["b s 12"] * 3, stored(36), KEY_MASK, "1 1 s p+s", *["b 3 p 4"] * 2, outputs="yyyf", unidirectional=1
    ),
    "buffer": multi_head(
        *["b s 12"] * 3, None, KEY_MASK, None, *["b 3 24 4"] * 2, PAST_LENGTH, outputs="yyyf", unidirectional=1
    ),
    "buffer_beams": multi_head(
        *["2*b 1 12"] * 3, None, None, None, *BUFFERS, PAST_LENGTH, integers("b 2 24", beams), outputs="yyy"
    ),
    "decoder_cross": decoder("2*b 3 t 4", "2*b 3 t 4", *[None] * 7, stored(36), outputs="y--f", output_qk=1),
    "decoder_self": decoder(
        *["2*b 1 12"] * 2, None, "1 3 1 p+1", *BUFFERS, PAST_LENGTH, None, None, stored(36), **SHARING
    ),
    "decoder_beams": decoder(
        *["2*b 1 12"] * 2, None, None, *BUFFERS, PAST_LENGTH, np.int32([2]), integers("b 2 24", beams), **SHARING
    ),
}


def grouped(*, packed=False, past="b 2 p 16", pairs=0, key_length="s", outputs="yyy", more=(), **attributes):
    """`more` maps the positions of further inputs to those inputs."""
    last_keys = integers("b", lambda **sizes: lengths(**sizes) - 1)
    inputs = {0: "b s 160"} if packed else {0: "b s 96", 1: f"b {key_length} 32", 2: f"b {key_length} 32"}
    inputs |= {3: past, 4: past, 5: last_keys, 6: integers("", lambda s, p, **_: p + s)}
    if pairs:
        inputs |= {7: np.cos(stored(32, pairs)), 8: np.sin(stored(32, pairs))}
        attributes["do_rotary"] = 1
    inputs |= dict(more)
    listed = map(inputs.get, range(max(inputs) + 1))
    return Case("GroupQueryAttention", *listed, outputs=outputs, num_heads=6, kv_num_heads=2, **attributes)


def quantised(bits, kind, scales):
    width = 2 * bits
    past = Fed(
        f"b 2 24 {width}", "int8" if bits == 8 else "uint8", lambda **_: np.arange(24 * width).reshape(24, -1) % 99
    )
    more = {12: np.float32(scales), 13: np.float32(scales) * 2}
    return grouped(past=past, more=more, kv_cache_bit_width=bits, k_quant_type=kind, v_quant_type=kind)


POSITIONS = Fed("b s", "int64", lambda b, s, **_: np.arange(b * s).reshape(b, s) * 5 % 23 + 1)
UNPADDED = integers("b", lambda s, p, **_: p + s - 1)
"""With a window, the kernels of ONNX Runtime disagree with each other on the results for padding."""
GROUPED = {
    "plain": grouped(),
    "packed_rotary": grouped(packed=True, pairs=8, scale=0.4),
    "buffer": grouped(past="b 2 24 16", pairs=8, rotary_interleaved=1),
    "window": grouped(more={5: UNPADDED}, local_window_size=3),
    "positions": grouped(pairs=8, more={9: POSITIONS, 10: "b 1 s p+s"}),
    "softcap": grouped(softcap=1.5, more={10: "1 6 s p+s"}, qk_output=1, outputs="yyyf"),
    "smooth": grouped(smooth_softmax=1, qk_output=2, outputs="yyyf"),
    "sinks": grouped(more={10: "b 6 s p+s", 11: stored(6)}, local_window_size=4),
    "bidirectional": grouped(causal=0),
    "no_window": grouped(local_window_size=0),
    "borrowed_cache": grouped(past="b 2 p+s 16", key_length="0", pairs=8, outputs="y"),
    "int8": quantised(8, "PER_CHANNEL", np.linspace(0.01, 0.03, 32).reshape(1, 2, 1, 16)),
    "int4": quantised(4, "PER_TENSOR", [0.3]),
}

TABLES = [np.cos(stored(32, 4)), np.sin(stored(32, 4))]
STREAMS = Fed("3 b s", "int64", lambda b, s, **_: np.arange(3 * b * s).reshape(3, b, s) * 7 % 31)
ROTARY = {
    "merged": Case("RotaryEmbedding", "b s 24", POSITIONS, *TABLES),
    "offset": Case("RotaryEmbedding", "b 3 s 8", Fed("1", "int64", lambda p, **_: p), *TABLES, interleaved=1),
    "partial": Case("RotaryEmbedding", "b s 24", POSITIONS, *TABLES, num_heads=2, rotary_embedding_dim=8),
    "sections": Case("MRotaryEmbedding", "b s 24", STREAMS, *TABLES, num_heads=3, mrope_section=[1, 1, 2], scale=2.0),
    "alternating": Case("MRotaryEmbedding", "b 3 s 8", STREAMS, *TABLES, mrope_section=[2, 1, 1], mrope_layout=1),
}

CASES = {
    f"{family}_{name}": case
    for family, cases in {"multi_head": MULTI_HEAD, "grouped": GROUPED, "rotary": ROTARY}.items()
    for name, case in cases.items()
}


@pytest.mark.parametrize("name", CASES)
def test_each_form_means_what_it_does_in_onnx_runtime(name):
    assert_cases_agree({name: CASES[name]}, RUNS, "reference")


@pytest.mark.long
@pytest.mark.parametrize("floats", ["float32", "float16"])
@pytest.mark.parametrize("name", CASES)
def test_each_form_compiles_and_is_fused(name, floats, target):
    case = CASES[name]
    with configs() as used:
        assert_cases_agree({name: case}, RUNS, target, floats)
    shows_scores = len(case.outputs) == 4
    if target == "cpu" and "Attention" in case.op and not shows_scores:
        assert ("cpu/tiled_attention/spans" if case.op.startswith("Group") else "cpu/flex_attention/fused") in used


def results_of(case, sizes, target):
    """Our outputs and ONNX Runtime's, for one node."""
    model, fed = model_of({"node": case})
    feeds = feeds_for(fed, sizes)
    return [*tw.compile(model, target).run(feeds).values()], run_onnxruntime(model, feeds)


@pytest.mark.parametrize("sizes", [{"b": 1, "s": 9, "p": 0}, {"b": 2, "s": 1, "p": 10}, {"b": 1, "s": 4, "p": 6}])
def test_a_sliding_cache_drops_old_tokens(sizes):
    more = {5: UNPADDED, 10: "1 6 s p+s"}
    case = grouped(past="b 2 5 16", pairs=8, more=more, local_window_size=3, sliding_window_cache=1)
    got, want = results_of(case, sizes, "reference")
    assert_close(got[0], want[0])
    resident = 3 + (sizes["p"] + sizes["s"] - 3) % 3  # The rows after these are not specified.
    for ours, theirs in zip(got[1:], want[1:], strict=True):
        assert_close(ours[:, :, :resident], theirs[:, :, :resident])


@pytest.mark.parametrize("positions", [None, POSITIONS])
def test_each_entry_of_a_padded_chunk_has_its_own_number_of_queries(positions):
    tokens = np.int32([9, 2, 5])
    counts = np.int32([4, 2, 0])
    case = grouped(past="b 2 24 16", pairs=8, more={5: tokens - 1, 9: positions, 16: counts})
    got, want = results_of(case, {"b": 3, "s": 4, "p": 20}, "reference")
    for entry in range(3):  # What lies in the padding is not specified.
        assert_close(got[0][entry, : counts[entry]], want[0][entry, : counts[entry]])
        assert_close(got[1][entry, :, : tokens[entry]], want[1][entry, :, : tokens[entry]])


@pytest.mark.parametrize("sizes", [{"b": 2, "s": 50, "p": 0}, {"b": 2, "s": 1, "p": 55}])
def test_sparse_attention_skips_the_blocks_that_a_layout_lacks(sizes):
    starts = np.int32([[0, 1, 3, 5, 7], [0, 1, 2, 4, 7]])
    columns = np.int32([[0, 0, 1, 1, 2, 0, 3], [0, 1, 0, 2, 1, 2, 3]])
    totals = [integers(shape, lambda s, p, **_: p + s) for shape in ("", "b")]
    tables = [np.cos(stored(64, 8)), np.sin(stored(64, 8))]
    inputs = ["b s 160", None, None, "b 2 64 16", "b 2 64 16", starts, columns, *totals, *tables]
    case = Case(
        "SparseAttention", *inputs, outputs="yyy", num_heads=6, kv_num_heads=2, sparse_block_size=16, do_rotary=1
    )
    model, fed = model_of({"node": case})
    feeds = feeds_for(fed, sizes)
    got = tw.compile(model, "reference").run(feeds)

    session = onnxruntime.InferenceSession(model.SerializeToString())
    binding = session.io_binding()  # ONNX Runtime needs each past and its present to be the same memory.
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("node/out0")
    binding.bind_ortvalue_output("node/out1", values["node/in3"])
    binding.bind_ortvalue_output("node/out2", values["node/in4"])
    session.run_with_iobinding(binding)
    for ours, theirs in zip(got.values(), binding.copy_outputs_to_cpu(), strict=True):
        assert_close(ours, theirs)


def test_packed_inputs_mean_the_same_as_separate_ones():
    """ONNX Runtime's CPU provider refuses these forms, so it is given the separate ones."""
    q, k, v = stored(3, 2, 5, 12)

    def packed(*parts):
        return np.stack([part.reshape(2, 5, 3, 4) for part in parts], 3)

    (want,) = run_onnxruntime(model_of({"node": multi_head(q, k, v)})[0], {})
    cases = {"all": multi_head(packed(q, k, v)), "keys_and_values": multi_head(q, packed(k, v))}
    for got in tw.compile(model_of(cases)[0], "reference").run({}).values():
        assert_close(got, want)


@pytest.mark.parametrize("is_bidirectional", [0, 1])
def test_the_bias_of_relative_positions_is_that_of_t5(is_bidirectional):
    """The table holds the number of each bucket, and 100 more for the second head."""
    table = np.add.outer([0.0, 100.0], np.arange(8)).reshape(8, 2)
    length = Fed("", "int64", lambda: 22)
    case = Case("RelativePositionBias", table, length, length, max_distance=20, is_bidirectional=is_bidirectional)
    model, fed = model_of({"node": case})
    (bias,) = tw.compile(model, "reference").run(feeds_for(fed, {})).values()
    if is_bidirectional:
        earlier = np.repeat([0, 1, 2, 3], [1, 1, 5, 15])
        later = np.where(earlier > 0, earlier + 4, 0)
    else:
        earlier = np.repeat(range(8), [1, 1, 1, 1, 2, 3, 5, 8])
        later = np.zeros(22)
    assert (bias[0, 0, :, 0].tolist(), bias[0, 1, 0].tolist()) == (earlier.tolist(), (later + 100).tolist())


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (attention(do_rotary=1), "its attribute 'do_rotary' is for ONNX Runtime's GPU providers"),
        (attention(integers("b+1")), r"a mask of shape \[.*\] does not suit"),
        (attention(None, None, "1 2 s s"), r"an attention bias of shape .* does not suit"),
        (multi_head("b s", "b s", "b s"), "its query must have 3 or 5 axes"),
        (grouped(more={14: stored(16), 15: stored(16)}), "its input 'q_norm_weight' is for ONNX Runtime's GPU"),
        (grouped(more={5: np.int32([0, 7, 0])}), "a value of seqlens_k is negative, or not under"),
        (grouped(more={5: np.int32([0, -1, 0])}), "a value of seqlens_k is negative, or not under"),
        (grouped(causal=0, local_window_size=2), "its local_window_size must be -1"),
    ],
)
def test_a_bad_node_or_input_is_named(case, message):
    model, fed = model_of({"node": case})
    with pytest.raises(tw.Error, match=message):
        tw.compile(model, "reference").run(feeds_for(fed, PROMPT))
