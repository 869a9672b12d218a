"""ONNX folders in each of their forms, against ONNX Runtime on the whole text with no cache."""

import json

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from seeded_models import CONFIGS, IDS, STOPS, VOCABULARY, logits_of, write_settings

import tilewright as tw
import tilewright_llm

WIDTH = 16
HEADER = '<ir_version: 9, opset_import: ["": 17, "com.microsoft": 1]>'
INPUTS = "int64[batch, count] input_ids, int64[batch, total] attention_mask"


def caches(prefix, length, width=WIDTH):
    return ", ".join(f'float[batch, 1, {length}, {width}] "{prefix}.0.{part}"' for part in ("key", "value"))


def attention(outputs, *, has_past=True, is_causal=True):
    """One head, as Optimum exports it. Its older versions left out the mask where there was a past."""
    logits, keys, values = outputs
    joined = [
        f'{name} = Concat<axis=2>("past_key_values.0.{part}", {new})' if has_past else f"{name} = Identity({new})"
        for name, part, new in ((keys, "key", "k"), (values, "value", "v"))
    ]
    causal = """
        all = CumSum(attention_mask, one)  last = Unsqueeze(position_ids, two)  hidden = Sub(all, last)
        is_hidden = Greater(hidden, one)  masked = Where(is_hidden, low, scores)"""
    return f"""
        tokens = Gather(table, input_ids)  places = Gather(table, position_ids)  sum = Add(tokens, places)
        x = Unsqueeze(sum, ones)  k = MatMul(x, wk)  v = MatMul(x, wv)  {" ".join(joined)}
        kt = Transpose<perm=[0, 1, 3, 2]>({keys})  scores = MatMul(x, kt)
        {causal if is_causal else "masked = Identity(scores)"}
        p = Softmax(masked)  y = MatMul(p, {values})  z = Squeeze(y, ones)  {logits} = MatMul(z, head)"""


def model_of(inputs, outputs, body, **tables):
    model = onnx.parser.parse_model(f"{HEADER} net ({inputs}) => ({outputs}) {{ {body} }}")
    rng = np.random.default_rng(0)
    shapes = {"table": (VOCABULARY, WIDTH), "wk": (WIDTH, WIDTH), "wv": (WIDTH, WIDTH), "head": (WIDTH, VOCABULARY)}
    constants = {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    constants |= {"one": np.array(1), "ones": np.array([1]), "two": np.array([2]), "low": np.float32(-1e9), **tables}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model


def optimum_model(form):
    inputs = f"{INPUTS}, int64[batch, count] position_ids"
    logits = f"float[batch, count, {VOCABULARY}] logits"
    if form == "no cache":
        return model_of(inputs, logits, attention(["logits", "keys", "values"], has_past=False))
    inputs += f", {caches('past_key_values', 'past')}"
    names = ["logits", '"present.0.key"', '"present.0.value"']
    body = attention(names, is_causal=form == "model")
    if form == "decoder_model_merged":
        inputs += ", bool[1] use_cache_branch"
        results = "(float[?, ?, ?] a, float[?, ?, ?, ?] b, float[?, ?, ?, ?] c)"
        body = f"""{", ".join(names)} = If(use_cache_branch) <
            then_branch = later () => {results} {{ {attention("abc", is_causal=False)} }},
            else_branch = first () => {results} {{ {attention("abc", has_past=False)} }}>"""
    return model_of(inputs, f"{logits}, {caches('present', 'total')}", body)


def of_onnx_runtime(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def after(n):
        feeds = {"input_ids": IDS[None, :n], "attention_mask": np.ones((1, n), int), "position_ids": np.arange(n)[None]}
        empty = np.zeros((1, 1, 0, WIDTH), np.float32)
        return session.run(["logits"], {x.name: feeds.get(x.name, empty) for x in session.get_inputs()})[0][0, -1]

    return np.stack([after(n) for n in STOPS])


def assert_follows(model, want):
    np.testing.assert_allclose(logits_of(model), want, atol=2e-3)
    context = model.context()
    np.testing.assert_allclose(context.feed(IDS), want[-1], atol=2e-3)
    context.rewind(10)
    np.testing.assert_allclose(context.feed(IDS[10:20]), want[STOPS.index(20)], atol=2e-3)


def write_optimum(folder, form, name):
    write_settings(folder, CONFIGS["llama"] | {"num_hidden_layers": 1})
    (folder / name).parent.mkdir(exist_ok=True)
    onnx.save(optimum_model(form), folder / name)
    return folder


@pytest.mark.parametrize("name", ["model", "onnx/decoder_model_merged", "decoder_with_past_model"])
def test_a_folder_from_optimum_runs(tmp_path, name):
    folder = write_optimum(tmp_path, name.removeprefix("onnx/"), f"{name}.onnx")
    model = tilewright_llm.load(folder, threads=1, cache_dtype="float32")
    assert_follows(model, of_onnx_runtime(optimum_model("no cache")))
    assert model.generate("hi", max_tokens=0).read() == ""


def genai_model(*, slides):
    """It has the builder's branch for long conversations, and a sliding window."""

    def branch(name, rows, base):
        angles = np.outer(np.arange(rows), base ** -np.linspace(0, 1, WIDTH // 2)).astype(np.float32)
        tables = {f"{name}_{f.__name__}": f(angles) for f in (np.cos, np.sin)}
        nodes = [
            onnx.helper.make_node("Constant", [], [n], value=onnx.numpy_helper.from_array(x)) for n, x in tables.items()
        ]
        return onnx.helper.make_graph(nodes, name, [], [onnx.helper.make_tensor_value_info(n, 1, None) for n in tables])

    body = f"""
        shape = Shape(attention_mask)  length = Gather(shape, one)  total = Cast<to=6>(length)
        counts = ReduceSum<keepdims=0>(attention_mask, ones)  lasts = Sub(counts, one)  seqlens = Cast<to=6>(lasts)
        bound = Constant<value = int64 {{21}}>()  is_long = Greater(length, bound)
        cos_cache, sin_cache = If(is_long)
        x = Gather(table, input_ids)  k = MatMul(x, wk)  v = MatMul(x, wv)
        y, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention<
            num_heads=1, kv_num_heads=1, do_rotary=1, local_window_size=7 {", sliding_window_cache=1" * slides}
        >(x, k, v, "past_key_values.0.key", "past_key_values.0.value", seqlens, total, cos_cache, sin_cache)
        logits = MatMul(y, head)"""
    inputs = f"{INPUTS}, {caches('past_key_values', 'past_sliding_length', 'kv_cache_dim')}"
    outputs = f"float[batch, count, {VOCABULARY}] logits, {caches('present', 'total_sliding_length', 'kv_cache_dim')}"
    model = model_of(inputs, outputs, body)
    (choice,) = (node for node in model.graph.node if node.op_type == "If")
    branches = {"then_branch": branch("long", 84, 900.0), "else_branch": branch("short", 21, 30.0)}
    choice.attribute.extend(onnx.helper.make_attribute(name, graph) for name, graph in branches.items())
    return model


def test_a_folder_from_the_genai_builder_runs(tmp_path):
    decoder = {"filename": "net.onnx", "num_hidden_layers": 1, "inputs": {}, "outputs": {}}
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"context_length": 84, "decoder": decoder}}))
    onnx.save(genai_model(slides=True), tmp_path / "net.onnx")
    model = tilewright_llm.load(tmp_path, threads=1)
    assert {x.dtype for x in model.compiled.inner.inputs if x.name.startswith("past")} == {tw.DType.FLOAT16}
    assert_follows(model, of_onnx_runtime(genai_model(slides=False)))
    assert model.compiled.outputs[0].shape == (1, 1, VOCABULARY)
    with pytest.raises(tilewright_llm.ContextFull, match="has positions for 84 tokens"):
        model.context(200).feed([0] * 85)
    with pytest.raises(tw.Error, match=r"tokenizer\.json: it is missing"):
        model.generate("hi")


def test_an_export_that_cannot_run_is_refused(tmp_path):
    with pytest.raises(tw.Error, match="takes no cache; export it with --task text-generation-with-past"):
        tilewright_llm.load(write_optimum(tmp_path, "no cache", "model.onnx"))
    with pytest.raises(tw.Error, match="runs as it was exported; leave out bits"):
        tilewright_llm.load(tmp_path, bits=4)
    (tmp_path / "model.onnx").write_bytes(optimum_model("model").SerializeToString()[:9000])
    with pytest.raises(tw.Error, match=r"model\.onnx: .*truncated"):
        tilewright_llm.load(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(tw.Error, match=r"no config\.json"):
        tilewright_llm.load(tmp_path)
