"""Very large, very deep and damaged models: each compiles or is refused, and none crashes or hangs."""

import itertools

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, onnx_model, pick, random_array


def chain(ops, length):
    nodes = [
        make_node(op, [f"t{n}"], [f"t{n + 1}"]) for n, op in zip(range(length), itertools.cycle(ops), strict=False)
    ]
    return onnx_model(nodes, {"t0": (3, 5)}, [f"t{length}"])


@pytest.mark.seeds(1, 2)
def test_a_long_chain_compiles(rng, seed):
    length, x = (2_001, 20_001)[seed], random_array(rng, (3, 5))
    assert_close(tw.compile(chain(["Neg", "Transpose", "Abs", "Neg"], length)).run({"t0": x})[f"t{length}"], np.abs(x))


def test_a_chain_of_deep_functions_compiles(target, rng):
    want = x = random_array(rng, (3, 5))
    for _ in range(12):
        want = np.arcsinh(np.arctan(want))
    assert_close(tw.compile(chain(["Atan", "Asinh"], 24), target).run({"t0": x})["t24"], want)


def fill(name, *shape):
    return [
        make_node("Constant", [], [f"{name}.shape"], value_ints=shape),
        make_node("ConstantOfShape", [f"{name}.shape"], [name], name),
    ]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (lambda: [make_node("Neg", ["x"], ["y"])] * 200_001, r"node 200000 \(Neg\): .* over 200,000 nodes"),
        (lambda: fill("y", *[1] * 17), "node 'y' .* 17 axes, and the most is 16"),
        (lambda: fill("y", *[1] * 4000), "node 'y' .* the most is 16"),
        (lambda: fill("y", 2**20, 2**20), "node 'y' .* made from constants"),
        (lambda: [*fill("a", 2**28), *fill("b", 2**28), *fill("y", 2**28)], "node 'y' .* made from constants"),
        (lambda: [make_node("Neg", ["y"], ["a"], "first"), make_node("Neg", ["a"], ["y"])], "node 'first' .* no cycle"),
    ],
)
def test_a_model_past_a_limit_is_refused(nodes, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(onnx_model(nodes(), {"x": (3,)}))


def small_models():
    rng, integers = np.random.default_rng(0), {"a": np.array([1]), "b": np.array([3]), "s": np.array([0, -1, 2])}
    weights = {
        "w": random_array(rng, (2, 3, 2, 2)),
        "f": np.float32([1, 1, 2, 1.5]),
        "g": random_array(rng, 4),
        **integers,
    }
    programs = [
        [("Conv", "xw", {"pads": [1] * 4}), ("MaxPool", "_", {"kernel_shape": [2, 2]}), ("Softmax", "_", {"axis": 1})],
        [("Slice", "xabb", {}), ("Reshape", "_s", {}), ("Gather", "_a", {"axis": 1}), ("Trilu", "_", {"upper": 0})],
        [("Resize", "x f", {"mode": "linear", "antialias": 1}), ("LRN", "_", {"size": 3}), ("ReduceL2", "_a", {})],
        [("RMSNormalization", "xg", {"axis": 3}), ("Attention", "___", {"is_causal": 1})],
        [("Einsum", "xg", {"equation": "abcd,d->cab"}), ("Pow", "_b", {}), ("Cast", "_", {"to": 6}), ("Mod", "__", {})],
    ]
    for program in programs:
        names = [*"pqr"[: len(program) - 1], "y"]
        nodes = [
            make_node(op, [c.replace("_", names[n - 1]).strip() for c in inputs], [names[n]], **attributes)
            for n, (op, inputs, attributes) in enumerate(program)
        ]
        used = {name: value for name, value in weights.items() if any(name in node.input for node in nodes)}
        yield onnx_model(nodes, {"x": ("n", 3, 4, 4)}, weights=used, opset=23).SerializeToString()


def with_wrong_bytes(whole, rng):
    damaged = bytearray(whole)
    for at in rng.integers(len(whole), size=rng.integers(1, 3)):
        damaged[at] = rng.choice([rng.integers(256), damaged[at] ^ 1 << rng.integers(8), rng.integers(8)])
    return damaged


def with_a_wrong_number(whole, rng):
    """Most wrong bytes only spoil a name. This reaches the converters."""
    model, number = onnx.load_from_string(whole), pick(rng, -(2**63), -3, -1, 0, 1, 2, 5, 2**40, 2**63 - 1)
    attributes = [each for node in model.graph.node for each in node.attribute if not each.s]
    owner = pick(rng, *attributes, *model.graph.initializer, *model.graph.input[0].type.tensor_type.shape.dim)
    if isinstance(owner, onnx.TensorProto):
        values = onnx.numpy_helper.to_array(owner).copy()
        values.flat[rng.integers(values.size)] = number
        owner.raw_data = values.tobytes()
    elif not isinstance(owner, onnx.AttributeProto):
        owner.dim_value = number
    elif owner.ints:
        owner.ints[rng.integers(len(owner.ints))] = number
    else:
        owner.i = number
    return model


@pytest.mark.seeds(2, 40)
def test_a_corrupted_file_runs_or_is_refused(seed):
    whole, rng, refused = [*small_models()][seed % 5], np.random.default_rng(seed), 0
    feeds = {"x": random_array(rng, (1, 3, 4, 4))}
    tw.compile(whole).run(feeds)
    for corrupt in [*[with_wrong_bytes] * 40, *[with_a_wrong_number] * 10]:
        try:
            tw.compile(corrupt(whole, rng)).run(feeds)
        except tw.Error:
            refused += 1
    assert refused > 10
