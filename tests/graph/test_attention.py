"""Attention is one kernel however it is spelt, and its queries, keys and values come from one product."""

import numpy as np
import onnxruntime
import pytest
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, configs, onnx_model, random_array
from tilewright.compiler.choosing import TemplateChooser
from tilewright.compiler.models import as_graph
from tilewright.dispatch import plugins
from tilewright.graph.passes import optimise
from tilewright.runtime.options import Options
from tilewright.tools.inspection.accuracy import allowed_error

HEADS, QUERIES, KEYS, DEPTH = 3, 13, 37, 10
PRODUCT, BLEND = "s = MatMul q kt", "y = MatMul p v"
SOFTMAX = "p = Softmax t"
SPELLINGS = {
    "plain": [PRODUCT, "p = Softmax s", BLEND],
    "scale after": [PRODUCT, "t = Mul s c", SOFTMAX, BLEND],
    "scale first": [PRODUCT, "t = Mul c s", SOFTMAX, BLEND],
    "divided": [PRODUCT, "t = Div s c", SOFTMAX, BLEND],
    "scaled queries": ["a = Mul c q", "t = MatMul a kt", SOFTMAX, BLEND],
    "both scaled": ["a = Div q c", "b = Mul kt c", "t = MatMul a b", SOFTMAX, BLEND],
    "scale at run time": [PRODUCT, "t = Mul temperature s", SOFTMAX, BLEND],
    "where": [PRODUCT, "t = Where keep s low", SOFTMAX, BLEND],
    "masked fill": [PRODUCT, "drop = Not keep", "t = Where drop low s", SOFTMAX, BLEND],
    "inverted mask": [PRODUCT, "a = Sub c mask", "b = Mul a c", "t = Add b s", SOFTMAX, BLEND],
    "bias and mask": [PRODUCT, "a = Add bias s", "b = Mul a c", "t = Add b mask", SOFTMAX, BLEND],
    "softcap": [PRODUCT, "a = Mul s c", "b = Tanh a", "d = Div b c", "t = Where keep d low", SOFTMAX, BLEND],
    "clamped": [PRODUCT, "a = Add s mask", "t = Max a c", SOFTMAX, BLEND],
    "mask on the weights": [PRODUCT, "w = Softmax s", "p = Mul bias w", BLEND],
    "heads in the batch": [
        PRODUCT, "a = Reshape s flat", "b = Add a bias", "w = Softmax b", "p = Reshape w whole", BLEND,
    ],
    "shared keys": ["t = MatMul q one_head", SOFTMAX, BLEND],
    "shifted softmax": [PRODUCT, "m = ReduceMax s", "t = Sub s m", SOFTMAX, BLEND],
    "spelled softmax": [
        PRODUCT, "m = ReduceMax s", "t = Sub s m", "e = Exp t", "z = ReduceSum e last", "p = Div e z", BLEND,
    ],
}  # fmt: skip
CONSTANTS = {
    "c": np.float32(0.3),
    "low": np.float32(-1e4),
    "flat": np.array([HEADS, QUERIES, KEYS]),
    "whole": np.array([1, HEADS, QUERIES, KEYS]),
    "last": np.array([-1]),
}


def model_of(lines, feeds, constants, outputs=("y",)):
    """Each line is `result = Operator inputs...`. Only the feeds and constants that they use go into the model."""
    nodes = []
    for line in lines:
        result, _, op, *inputs = line.split()
        attributes = {"ReduceMax": {"axes": [-1]}, "Transpose": {"perm": [0, 1, 3, 2]}}.get(op, {})
        nodes.append(make_node(op, inputs, [result], **attributes))
    used = {name for node in nodes for name in node.input}
    feeds, constants = ({name: x for name, x in given.items() if name in used} for given in (feeds, constants))
    return onnx_model(nodes, feeds, outputs, constants), feeds


def attention_feeds(rng):
    shapes = {
        "q": (1, HEADS, QUERIES, DEPTH),
        "k": (1, HEADS, KEYS, DEPTH),
        "v": (1, HEADS, KEYS, 19),
        "one_head": (1, 1, DEPTH, KEYS),
        "bias": (HEADS, QUERIES, KEYS),
        "mask": (KEYS,),
        "temperature": (),
    }
    return {name: np.asarray(random_array(rng, shape)) for name, shape in shapes.items()} | {
        "keep": np.tri(QUERIES, KEYS, dtype=bool)
    }


def check(model, feeds, target="cpu", tolerance=2e-5):
    """Compares with ONNX Runtime, and returns the labels of the kernels."""
    compiled = tw.compile(model, target)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    for got, want in zip(compiled.run(feeds).values(), session.run(None, feeds), strict=True):
        assert_close(got, want, tolerance)
    return [kernel.label for kernel in compiled.profile(feeds)]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_attention_is_one_kernel_however_it_is_spelt(spelling, rng):
    lines = SPELLINGS[spelling]
    lines = ["kt = Transpose k", *lines] if any(" kt" in line for line in lines) else lines
    assert len(check(*model_of(lines, attention_feeds(rng), CONSTANTS))) == 1


def test_attention_on_plain_matrices_is_one_kernel(rng):
    feeds = {"q": random_array(rng, (13, 10)), "kt": random_array(rng, (10, 37)), "v": random_array(rng, (37, 19))}
    assert len(check(*model_of(SPELLINGS["scale first"], feeds, CONSTANTS))) == 1


def test_attention_as_keras_writes_it_is_fused(rng):
    nodes = [
        make_node("Einsum", ["k", "q"], ["s"], equation="aecd,abcd->acbe"),
        make_node("Softmax", ["s"], ["p"]),
        make_node("Einsum", ["p", "v"], ["y"], equation="acbe,aecd->abcd"),
    ]
    lengths = {"q": QUERIES, "k": KEYS, "v": KEYS}
    feeds = {name: random_array(rng, (2, length, HEADS, DEPTH)) for name, length in lengths.items()}
    with configs() as used:
        check(onnx_model(nodes, feeds), feeds)
    assert any("flex_attention" in name for name in used)


def test_a_quantisation_inside_an_attention_is_allowed_its_ties(rng):
    lines = [PRODUCT, "a = QuantizeLinear s c", "t = DequantizeLinear a c", SOFTMAX, BLEND]
    feeds = {"q": random_array(rng, (13, 10)), "kt": random_array(rng, (10, 37)), "v": random_array(rng, (37, 19))}
    _, target = plugins.installed().resolve(Options("cpu", 1))
    graph = as_graph(model_of(lines, feeds, CONSTANTS)[0], None)
    _, (group,) = optimise(graph, target, TemplateChooser(plugins.installed(), target, None))
    assert allowed_error(group, 1e-4) > 1e-4


def test_weights_that_depend_on_the_scores_too_stay_right(rng):
    lines = ["kt = Transpose k", PRODUCT, "w = Softmax s", "p = Mul w s", BLEND]
    assert len(check(*model_of(lines, attention_feeds(rng), CONSTANTS))) > 1


def projections(rng, steps, widths=(24, 24, 24), outputs=("q", "k", "v")):
    constants = {"c": np.float32(0.3)}
    for name, width in zip("qkv", widths, strict=True):
        constants |= {f"w{name}": random_array(rng, (19, width)), f"b{name}": random_array(rng, (width,))}
    lines = [*(f"{name}0 = MatMul x w{name}" for name in "qkv"), *steps]
    feeds = {"x": random_array(rng, (2, 7, 19)), "z": random_array(rng, (2, 7, 19))}
    return model_of(lines, feeds, constants, outputs)


def products_among(labels):
    return sum("MatMul" in label for label in labels)


@pytest.mark.parametrize(
    "steps",
    [
        ["q = Add q0 bq", "k = Add bk k0", "v = Add v0 bv"],
        ["a = Add q0 bq", "q = Mul c a", "k = Identity k0", "v = Add v0 bv"],
        ["q = Div q0 c", "k = Mul k0 c", "v = Identity v0"],
        ["a = Add q0 bq", "q = Relu a", "k = Relu k0", "v = Relu v0"],
    ],
    ids=["biases", "a scale and a missing bias", "scales", "one activation"],
)
def test_products_of_the_same_data_become_one(steps, rng):
    assert products_among(check(*projections(rng, steps, (24, 7, 9)))) == 1


def test_merged_products_are_right_on_every_target(target, rng):
    model, feeds = projections(rng, ["a = Add q0 bq", "q = Mul c a", "k = Identity k0", "v = Add v0 bv"], (24, 7, 9))
    want = tw.compile(model, "reference").run(feeds)
    for name, got in tw.compile(model, target).run(feeds).items():
        assert_close(got, want[name])


def test_products_with_different_activations_stay_apart(rng):
    assert products_among(check(*projections(rng, ["q = Relu q0", "k = Tanh k0", "v = Sigmoid v0"]))) == 3


def test_a_weight_that_is_also_used_alone_is_not_joined(rng):
    steps = ["y = MatMul z wq"]
    assert products_among(check(*projections(rng, steps, outputs=("q0", "k0", "v0", "y")))) == 4


@pytest.mark.parametrize(("activation", "count"), [("Tanh", 2), ("Relu", 4)])
def test_shared_weights_are_joined_at_every_use_or_at_none(activation, count, rng):
    first = ["a = MatMul x wq", "b = MatMul x wk"]
    second = ["z = Transpose a", "c = MatMul z wq", "d = MatMul z wk", "e = Tanh c", f"f = {activation} d"]
    constants = {name: random_array(rng, (19, 19)) / 4 for name in ("wq", "wk")}
    model, feeds = model_of([*first, *second], {"x": random_array(rng, (1, 2, 19, 19))}, constants, "bef")
    _, target = plugins.installed().resolve(Options("cpu", 1))
    graph, _ = optimise(as_graph(model, None), target, TemplateChooser(plugins.installed(), target, None))
    assert sum(node.call.op == "dense" for node in graph.nodes) == count
    check(model, feeds)


def test_a_layer_of_attention_is_two_kernels(rng):
    steps = ["q = Add q0 bq", "k = Add k0 bk", "v = Add v0 bv", "kt = Transpose k", *SPELLINGS["scale after"]]
    constants = {"c": np.float32(0.1)}
    for name in "qkv":
        constants |= {f"w{name}": random_array(rng, (19, 24)) / 4, f"b{name}": random_array(rng, (24,))}
    lines = [*(f"{name}0 = MatMul x w{name}" for name in "qkv"), *steps]
    with configs() as used:
        assert len(check(*model_of(lines, {"x": random_array(rng, (1, 2, 7, 19))}, constants))) == 2
    assert {name.split("/")[1] for name in used} == {"dense", "flex_attention"}


def test_scores_that_are_rounded_down_are_divided_exactly(rng):
    feeds = {"q": np.float32([[41], [82]]), "kt": np.float32([[1, 0, 2]]), "v": random_array(rng, (3, 19))}
    lines = [PRODUCT, "a = Div s c", "t = Floor a", SOFTMAX, BLEND]
    model, _ = model_of(lines, feeds, {"c": np.float32(41)})
    weights = np.exp(np.float32([[1, 0, 2], [2, 0, 4]]))
    assert_close(tw.compile(model).run(feeds)["y"], weights / weights.sum(1, keepdims=True) @ feeds["v"])


def test_sibling_products_keep_the_signs_of_their_zeros():
    x = tw.placeholder((2, 3), name="x")
    products = [tw.ops.dense(x, tw.constant(np.full((4, 3), n, np.float32))) for n in (1, 2)]
    results = [tw.ops.multiply(product, zero) for product, zero in zip(products, (0.0, -0.0), strict=True)]
    first, second = tw.compile(tw.Graph([x], results)).run({"x": np.ones((2, 3), np.float32)}).values()
    assert not np.signbit(first).any()
    assert np.signbit(second).all()


def test_one_of_two_sibling_products_may_be_divided_by_an_open_size():
    x = tw.placeholder((tw.dim("rows"), 3), name="x")
    first, second = (tw.ops.dense(x, tw.constant(np.full((4, 3), n, np.float32))) for n in (1, 2))
    graph = tw.Graph([x], {"mean": tw.ops.divide(first, x.shape[0]), "plain": second})
    results = tw.compile(graph).run({"x": np.ones((2, 3), np.float32)})
    assert (results["mean"] == 1.5).all()
    assert (results["plain"] == 6).all()
