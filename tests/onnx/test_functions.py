"""Model-local functions, and ONNX's own function bodies with open sizes."""

import numpy as np
import pytest
from onnx import AttributeProto, helper
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, onnx_model, random_array, run_onnxruntime


def function(name, inputs, nodes, outputs=("y",), opset=17, **options):
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("mine", 1)]
    return helper.make_function("mine", name, inputs, outputs, nodes, imports, **options)


def call(name, inputs, outputs, **attributes):
    return make_node(name, inputs, outputs, domain="mine", **attributes)


def referring(node, name, to):
    node.attribute.add(name=name, ref_attr_name=to, type=AttributeProto.FLOAT)
    return node


def model_with(functions, nodes, outputs="y"):
    model = onnx_model(nodes, {"x": ("n", 3, 5)}, outputs, {"top": np.float32(0.5)})
    model.functions.extend(functions)
    model.opset_import.add(domain="mine", version=1)
    return model


def test_attributes_defaults_and_absent_inputs_pass_through_nested_functions(target, rng):
    nodes = [
        referring(make_node("LeakyRelu", ["x"], ["a"]), "alpha", "slope"),
        make_node("Clip", ["a", "", "b"], ["y"]),
    ]
    inner = function("Leaky", ["x", "b"], nodes, ["y", "a"], attribute_protos=[helper.make_attribute("slope", 0.25)])
    outer = function("Relu", ["x"], [referring(call("Leaky", ["x"], ["y"]), "slope", "s")], attributes=["s"])
    nodes = [call("Relu", ["x"], ["a"], s=3.0), call("Relu", ["x"], ["b"]), call("Leaky", ["x", "top"], ["c", "d"])]
    x = random_array(rng, (2, 3, 5))
    steep, plain = (np.where(x < 0, x * slope, x) for slope in (3, 0.25))
    outputs = tw.compile(model_with([inner, outer], nodes, "abcd"), target).run({"x": x})
    for got, want in zip(outputs.values(), [steep, plain, np.minimum(plain, 0.5), plain], strict=True):
        assert_close(got, want)


def test_a_function_has_its_own_opset_and_overloads_differ(rng):
    bodies = [
        function("F", ["x"], [make_node("Softmax", ["x"], ["y"], axis=1)], opset=n, overload=f"v{n}") for n in (11, 13)
    ]
    nodes = [call("F", ["x"], ["a"], overload="v11"), call("F", ["x"], ["b"], overload="v13")]
    x = random_array(rng, (2, 3, 5))
    for got, axes in zip(tw.compile(model_with(bodies, nodes, "ab")).run({"x": x}).values(), [(1, 2), 1], strict=True):
        assert_close(got, np.exp(x) / np.exp(x).sum(axes, keepdims=True))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            make_node("Add", ["x", "top"], ["y"], "inner"),
            r"node 'outer' \(F\): node 'inner' \(Add\): 'top' is not an input",
        ),
        (make_node("StringSplit", ["x"], ["y"], "inner"), r"unsupported operators: StringSplit \(node 'inner'\)"),
        (call("F", ["x"], ["y"]), r"\(mine.F\): .* a function calls itself"),
    ],
)
def test_a_bad_function_is_named(body, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(model_with([function("F", ["x"], [body])], [make_node("F", ["x"], ["y"], "outer", domain="mine")]))


def test_functions_that_double_at_each_level_are_refused_before_they_expand():
    bodies = [function("F0", ["x"], [make_node("Relu", ["x"], ["y"])])]
    bodies += [function(f"F{n + 1}", ["x"], [call(f"F{n}", "x", "a"), call(f"F{n}", "a", "y")]) for n in range(30)]
    with pytest.raises(tw.Error, match="over 200,000 nodes"):
        tw.compile(model_with(bodies, [call("F30", ["x"], ["y"])]))


@pytest.mark.parametrize("masked", [False, True])
def test_a_decoder_layer_serves_every_length(target, rng, masked):
    nodes = [
        make_node("RMSNormalization", ["x", "gain"], ["a"]),
        make_node("RotaryEmbedding", ["a", "cos", "sin"], ["q"], num_heads=4),
        make_node(
            "Attention", ["q", "k", "v", "mask" * masked, "pk", "pv"], "yKV", q_num_heads=4, kv_num_heads=2, is_causal=1
        ),
    ]
    shapes = {"x": (2, "n", 24), "cos": (2, "n", 3), "sin": (2, "n", 3), "k": (2, "n", 12), "v": (2, "n", 10)}
    shapes |= {"pk": (2, 2, "past", 6), "pv": (2, 2, "past", 5), "mask": ("n", "all")}
    model = onnx_model(nodes, shapes, "yKV", {"gain": random_array(rng, 24)}, 23)
    compiled = tw.compile(model, target)
    for n, past in [(5, 0), (1, 5), (3, 19)]:
        sizes = {"n": n, "past": past, "all": n + past}
        feeds = {name: random_array(rng, [sizes.get(size, size) for size in shape]) for name, shape in shapes.items()}
        for got, want in zip(compiled.run(feeds).values(), run_onnxruntime(model, feeds), strict=True):
            assert_close(got, want)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "opset", "message"),
    [
        ("Attention", ["x"], {}, 23, "does not meet ONNX's definition.*input size 1"),
        ("Softsign", ["x"], {"slope": 1.0}, 17, "Unrecognized attribute: slope"),
        ("Swish", ["x"], {}, 17, "no definition of it in opset 17"),
        ("Add", ["x", "x"], {}, 6, "its meaning in opset 6 is not supported"),
        ("Relu", ["x"], {}, 99, "opsets 7 to 29 are supported"),
    ],
)
def test_a_node_that_its_opset_does_not_define_is_named(op, inputs, attributes, opset, message):
    with pytest.raises(tw.Error, match=rf"node 'culprit' \({op}\): .*{message}"):
        tw.compile(onnx_model([make_node(op, inputs, ["y"], "culprit", **attributes)], {"x": (2, 3)}, opset=opset))
