"""A decoder's attention over a cache that is written in place, in each of the ways in which models spell it."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

import tilewright as tw
from support import CPU_TARGETS, assert_close, random_array
from tilewright import ops

COUNTS = (37, 1, 1, 70, 3, 1)
"""The tokens of each run. They pass the first memory of a state, and no tile or chunk divides their sums."""


def attended(q, k, v, *, window=None, softcap=None, causal=True):
    """Float64 attention of (batch, tokens, heads, width) queries that are the last of the keys' positions."""
    k, v = (x.astype(float).repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = np.einsum("bihd,bjhd->bhij", q, k) / np.sqrt(q.shape[3])
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    distance = np.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - np.arange(k.shape[1])
    weights = np.exp(scores) * ((distance >= 0) | (not causal)) * (distance < (window or np.inf))
    return np.einsum("bhij,bjhd->bihd", weights / weights.sum(-1, keepdims=True), v).astype(np.float32)


def decoder(heads, key_heads, width, dtype="float32", **options):
    batch, count, length = tw.dim("batch"), tw.dim("count"), tw.dim("length")
    q = tw.placeholder((batch, count, heads, width), name="q")
    new = [tw.placeholder((batch, count, key_heads, width), name=name) for name in "kv"]
    pasts = [tw.placeholder((batch, key_heads, length, width), dtype, f"past_{name}") for name in "kv"]
    keys, values = (
        ops.concat([past, ops.transpose(ops.cast(x, dtype), [0, 2, 1, 3])], 2)
        for past, x in zip(pasts, new, strict=True)
    )
    y = ops.grouped_attention(q, keys, values, **options)
    return tw.Graph([q, *new, *pasts], {"y": y, "keys": keys, "values": values})


CACHE = {"past_k": "keys", "past_v": "values"}


def tokens(rng, heads, key_heads, width, batch=2):
    shapes = {"q": heads, "k": key_heads, "v": key_heads}
    return {name: random_array(rng, (batch, sum(COUNTS), count, width)) for name, count in shapes.items()}


def converse(state, whole, stored=np.float32, **options):
    start = state.length
    for count in COUNTS:
        end = start + count
        got = state.run({name: x[:, start:end] for name, x in whole.items()})["y"]
        k, v = (whole[name][:, :end].astype(stored) for name in "kv")
        assert_close(got, attended(whole["q"][:, start:end], k, v, **options), 2e-5, f"{count} tokens at {start}")
        start = end


def test_a_float16_cache_with_a_window_and_a_softcap(target, rng):
    options = {"window": 41, "softcap": 2.0}
    state = tw.compile(decoder(6, 3, 20, "float16", **options), target, threads=2, state=CACHE).state()
    whole = tokens(rng, 6, 3, 20)
    converse(state, whole, np.float16, **options)
    assert_close(state["past_k"], whole["k"].swapaxes(1, 2).astype(np.float16), 0)


@pytest.mark.parametrize(
    ("heads", "key_heads", "width", "threads", "machine", "options"),
    [
        (7, 1, 8, 3, "cpu:x86-64-v3", {}),
        (3, 1, 4, 1, "reference", {"window": 5}),
        pytest.param(2, 2, 40, 8, "cpu", {"causal": False}, marks=pytest.mark.long),
        pytest.param(15, 5, 64, 2, "cpu", {}, marks=pytest.mark.long),
        pytest.param(13, 1, 3, 5, "cpu", {"window": 1}, marks=pytest.mark.long),
        pytest.param(8, 2, 96, 4, "cpu:x86-64", {"window": 64}, marks=pytest.mark.long),
    ],
)
def test_any_group_on_any_number_of_threads(heads, key_heads, width, threads, machine, options, rng):
    if machine not in (*CPU_TARGETS, "reference"):
        pytest.skip("this processor cannot run the target")
    model = tw.compile(decoder(heads, key_heads, width, **options), machine, threads=threads, state=CACHE)
    converse(model.state(), tokens(rng, heads, key_heads, width, batch=1), **options)


def test_a_narrowed_cache_shows_the_models_own_form_and_forgets_what_is_rewound(rng):
    model = tw.compile(decoder(4, 2, 8), state=CACHE, state_precision="float16")
    assert {info.dtype for info in model.inner.inputs if info.name in CACHE} == {tw.DType.FLOAT16}
    whole = tokens(rng, 4, 2, 8)
    start = {f"past_{name}": whole[name][:, :21].swapaxes(1, 2) for name in "kv"}
    state = model.state(sum(COUNTS), start)
    assert_close(state["past_k"], start["past_k"], 0)
    state.run({name: np.full_like(x[:, :30], np.nan) for name, x in whole.items()})
    state.rewind(19)
    assert_close(state["past_k"], start["past_k"][:, :, :19].astype(np.float16).astype(np.float32), 0)
    got = state.run({name: x[:, 19:20] for name, x in whole.items()})["y"]
    k, v = (whole[name][:, :20].astype(np.float16) for name in "kv")
    assert_close(got, attended(whole["q"][:, 19:20], k, v))
    state.rewind(0)
    converse(state, whole, np.float16)
    with pytest.raises(tw.Error, match="state_precision must be 'float32' or 'float16'"):
        tw.compile(decoder(4, 2, 8), state=CACHE, state_precision="int8")


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_turns_each_pair_by_its_angle(interleaved, rng):
    x = random_array(rng, (2, 5, 3, 14))
    angles = random_array(rng, (1, 5, 6))
    inputs = [tw.placeholder(array.shape) for array in (x, angles, angles)]
    got = tw.build(inputs, ops.rotary(*inputs, interleaved=interleaved))(x, np.cos(angles), np.sin(angles))
    first, second = (np.s_[..., 0:12:2], np.s_[..., 1:12:2]) if interleaved else (np.s_[..., :6], np.s_[..., 6:12])
    turned = (x[first] + 1j * x[second]) * np.exp(1j * angles[:, :, None])
    want = x.copy()
    want[first] = turned.real
    want[second] = turned.imag
    assert_close(got, want)


def test_mistakes_are_named():
    q, k = tw.placeholder((1, 5, 4, 8)), tw.placeholder((1, 2, 5, 8))
    table = tw.placeholder((1, 5, 5))
    for mistake, message in [
        (lambda: ops.grouped_attention(q, tw.placeholder((2, 5, 8)), k), "keys must have 4 axes"),
        (lambda: ops.grouped_attention(q, *[tw.placeholder((1, 3, 5, 8))] * 2), "cannot share 3 heads"),
        (lambda: ops.grouped_attention(q, tw.placeholder((1, 2, 5, 7)), k), "keys must have the shape"),
        (lambda: ops.grouped_attention(q, k, tw.placeholder((1, 2, 6, 8))), "values must have the shape"),
        (lambda: ops.grouped_attention(q, *[tw.placeholder((1, 2, 4, 8))] * 2), "needs a key for each query"),
        (lambda: ops.grouped_attention(q, k, k, window=0), "window must be a positive"),
        (lambda: ops.grouped_attention(q, k, k, window=2, causal=False), "needs causal"),
        (lambda: ops.grouped_attention(q, k, k, softcap=-1.0), "softcap must be positive"),
        (lambda: ops.rotary(q, table, table), "5 pairs do not fit in 8 features"),
    ]:
        with pytest.raises(tw.Error, match=message):
            mistake()


# Models in ONNX. Each has 4 heads of width 16, and takes the same inputs.

WIDTH = 16


def node(op, inputs, outputs, **attributes):
    domain = "com.microsoft" if op in ("GroupQueryAttention", "MultiHeadAttention") else ""
    return helper.make_node(op, inputs.split(","), outputs.split(","), domain=domain, **attributes)


def number(name, value, dtype=np.int64):
    array = np.array(value, dtype)
    tensor = helper.make_tensor(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array.flatten())
    return helper.make_node("Constant", [], [name], value=tensor)


def group_query_attention():
    """As onnxruntime-genai's builder writes it: the lengths come from the mask, and the caches' width is a symbol."""
    angles = np.arange(128)[:, None] * 0.7 ** np.arange(WIDTH // 2)
    attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 50}
    return [
        *(number(name, function(angles), np.float32) for name, function in (("cos", np.cos), ("sin", np.sin))),
        number("one", [1]),
        number("second", 1),
        node("ReduceSum", "mask,one", "counts", keepdims=0),
        node("Sub", "counts,one", "last"),
        node("Cast", "last", "seqlens_k", to=TensorProto.INT32),
        node("Shape", "mask", "shape"),
        node("Gather", "shape,second", "columns"),
        node("Cast", "columns", "total", to=TensorProto.INT32),
        node("GroupQueryAttention", "q,k,v,past_k,past_v,seqlens_k,total,cos,sin", "y,keys,values", **attributes),
    ]


def multi_head_attention():
    return [
        node("Cast", "mask", "padding", to=TensorProto.INT32),
        node("MultiHeadAttention", "q,k,v,,padding,,past_k,past_v", "y,keys,values", num_heads=4, unidirectional=1),
    ]


def standard_attention():
    attributes = {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1, "softcap": 3.0}
    return [node("Attention", "q,k,v,,past_k,past_v", "y,keys,values", **attributes)]


def plain_export():
    """As Optimum writes it: the heads of keys repeated, a scale on each operand, and a mask of the lowest float."""
    nodes = [
        *(number(name, value) for name, value in {"third": [2], "repeats": [1, 1, 2, 1, 1], "zero": 0}.items()),
        *(number(name, value) for name, value in {"one": 1, "rows": [1], "middle": [1, 2]}.items()),
        *(number(name, [0, 0, -1, WIDTH] if name == "split" else [0, 0, -1]) for name in ("split", "merged")),
        number("repeated", [0, 4, -1, WIDTH]),
        *(number(name, value, np.float32) for name, value in {"root": 0.5, "none": 0, "lowest": -3.4e38}.items()),
    ]
    for name in "qkv":
        nodes += [
            node("Reshape", f"{name},split", f"{name}1"),
            node("Transpose", f"{name}1", f"{name}2", perm=[0, 2, 1, 3]),
        ]
    for name, whole in (("k", "keys"), ("v", "values")):
        nodes += [
            node("Concat", f"past_{name},{name}2", whole, axis=-2),
            node("Unsqueeze", f"{whole},third", f"{name}3"),
            node("Expand", f"{name}3,repeats", f"{name}4"),
            node("Reshape", f"{name}4,repeated", f"{name}5"),
        ]
    for name, tensor in (("start", "past_k"), ("end", "keys")):
        nodes += [node("Shape", tensor, f"{name}1", start=2, end=3), node("Squeeze", f"{name}1", name)]
    return [
        *nodes,
        node("Range", "start,end,one", "queries1"),
        node("Unsqueeze", "queries1,rows", "queries"),
        node("Range", "zero,end,one", "positions"),
        node("LessOrEqual", "positions,queries", "causal"),
        node("Cast", "mask", "real1", to=TensorProto.BOOL),
        node("Unsqueeze", "real1,middle", "real"),
        node("And", "causal,real", "seen"),
        node("Where", "seen,none,lowest", "bias"),
        node("Transpose", "k5", "k6", perm=[0, 1, 3, 2]),
        node("Mul", "k6,root", "k7"),
        node("Mul", "q2,root", "q3"),
        node("MatMul", "q3,k7", "products"),
        node("Add", "products,bias", "scores"),
        node("Softmax", "scores", "softmax", axis=-1),
        node("IsNaN", "softmax", "is_nan"),
        node("Where", "is_nan,none,softmax", "weights"),
        node("MatMul", "weights,v5", "blend"),
        node("Transpose", "blend", "by_token", perm=[0, 2, 1, 3]),
        node("Reshape", "by_token,merged", "y"),
    ]


def spelled(nodes, key_heads, cache_width):
    shapes = {"q": ["b", "s", 4 * WIDTH]} | dict.fromkeys("kv", ("b", "s", key_heads * WIDTH))
    shapes |= dict.fromkeys(CACHE, ("b", key_heads, "past", cache_width))
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    inputs.append(helper.make_tensor_value_info("mask", TensorProto.INT64, ["b", "total"]))
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("y", *CACHE.values())]
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(helper.make_graph(nodes, "decoder", inputs, outputs), opset_imports=opsets, ir_version=10)


@pytest.mark.parametrize(
    ("spelling", "key_heads", "cache_width", "padding"),
    [
        (group_query_attention, 2, "kv_cache_dim", np.s_[1, 30:37]),
        (multi_head_attention, 4, WIDTH, np.s_[1, 3:9]),
        (standard_attention, 2, WIDTH, np.s_[:0]),
        (plain_export, 2, WIDTH, np.s_[1, :35]),
    ],
)
def test_each_spelling_reaches_the_cache_and_agrees_with_onnx_runtime(
    spelling, key_heads, cache_width, padding, target, rng
):
    model = spelled(spelling(), key_heads, cache_width)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    compiled = tw.compile(model, target, threads=2, state=CACHE)
    assert [(kept.name, kept.is_tiled) for kept in compiled.inner.signature.state] == [
        ("past_k", True),
        ("past_v", False),
    ]
    state = compiled.state()
    pasts = dict.fromkeys(CACHE, np.zeros((2, key_heads, 0, WIDTH), np.float32))
    mask = np.ones((2, 128), np.int64)
    mask[padding] = 0
    for count in (37, 1, 1) if spelling is group_query_attention else COUNTS:
        heads = {"q": 4, "k": key_heads, "v": key_heads}
        feeds = {name: random_array(rng, (2, count, n * WIDTH)) for name, n in heads.items()}
        feeds["mask"] = mask[:, : state.length + count].copy()
        want, *presents = session.run(None, feeds | pasts)
        pasts = dict(zip(CACHE, presents, strict=True))
        assert_close(state.run(feeds)["y"], want, message=f"{count} tokens")
    for name, past in pasts.items():
        assert_close(state[name][0], past[0])
