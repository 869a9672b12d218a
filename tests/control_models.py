"""ONNX models with branches and loops."""

import itertools

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node as node

from support import onnx_model, pick, random_array

FLOAT, BOOL, INT64 = TensorProto.FLOAT, TensorProto.BOOL, TensorProto.INT64


def graph(nodes, inputs, outputs, **weights):
    """Inputs and outputs map names to element types."""
    taken, given = ([helper.make_tensor_value_info(n, t, None) for n, t in side.items()] for side in (inputs, outputs))
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    return helper.make_graph(nodes, "inner", taken, given, stored)


def loop_body(nodes, carried, outputs, first=("i", "on"), **weights):
    body = graph(nodes, {first[0]: INT64, first[1]: BOOL} | carried, outputs, **weights)
    for info in body.input[:2]:
        info.type.tensor_type.shape.SetInParent()
    return body


def decoder(words=11, width=7):
    """Greedy decoding with one layer of attention. The tokens, the keys and the values grow until token 0 comes."""
    rng = np.random.default_rng(3)
    nodes = [
        node("Gather", ["so_far", "last"], ["token"], axis=1),
        node("Gather", ["table", "token"], ["word"]),
        node("Cast", ["i"], ["place"], to=FLOAT),
        node("Sub", ["word", "place"], ["moved"]),
        node("Tanh", ["moved"], ["bent"]),
        node("Add", ["word", "bent"], ["h"]),
        node("MatMul", ["h", "wk"], ["key"]),
        node("Concat", ["k", "key"], ["k2"], axis=0),
        node("Concat", ["v", "h"], ["v2"], axis=0),
        node("Gemm", ["h", "k2"], ["scores"], transB=1),
        node("Softmax", ["scores"], ["shares"]),
        node("MatMul", ["shares", "v2"], ["mixed"]),
        node("MatMul", ["mixed", "wo"], ["logits"]),
        node("ArgMax", ["logits"], ["next"], axis=1),
        node("Concat", ["so_far", "next"], ["longer"], axis=1),
        node("Cast", ["next"], ["again"], to=BOOL),
    ]
    given = {"again": BOOL, "longer": INT64, "k2": FLOAT, "v2": FLOAT, "logits": FLOAT}
    body = loop_body(nodes, {"so_far": INT64, "k": FLOAT, "v": FLOAT}, given)
    loop = node("Loop", ["most", "yes", "prompt", "none", "none"], ["tokens", "keys", "values", "all"], body=body)
    shapes = {"table": (words, width), "wk": (width, width), "wo": (width, words), "none": (0, width)}
    weights = {name: random_array(rng, shape) for name, shape in shapes.items()} | {"last": -1, "yes": True}
    inputs = {"prompt": np.zeros((1, 1), "int64"), "most": np.array(0)}
    model = onnx_model([loop], inputs, ["tokens", "keys", "all"], weights)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    return model


def random_flow(rng):
    """Branches and loops within each other, over matrices of three columns and at least one row."""
    numbers = itertools.count()

    def add(nodes, op, *inputs, outputs=1, **attributes):
        names = [f"t{next(numbers)}" for _ in range(outputs)]
        nodes.append(node(op, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def condition(nodes, seen):
        if rng.random() < 0.3:
            return add(nodes, "Less", add(nodes, "Size", pick(rng, *seen)), "ten")
        return pick(rng, "flag", add(nodes, "Less", add(nodes, "ReduceSum", pick(rng, *seen), keepdims=0), "bar"))

    def subgraph(seen, depth):
        nodes = []
        seen = fill(nodes, seen, depth - 1, rng.integers(3))
        return nodes, seen, [add(nodes, "Identity", x) for x in (seen[-1], pick(rng, *seen))]

    def branch(nodes, seen, depth):
        made = (subgraph(seen, depth) for _ in range(2))
        then, otherwise = (graph(inner, {}, dict.fromkeys(results, FLOAT)) for inner, _, results in made)
        return add(nodes, "If", condition(nodes, seen), outputs=2, then_branch=then, else_branch=otherwise)

    def loop(nodes, seen, depth):
        number, on, a, b = (f"t{next(numbers)}" for _ in range(4))
        inner, visible, results = subgraph([*seen, a, b], depth)
        again = add(inner, "Identity", on if rng.random() < 0.5 else condition(inner, visible))
        top = add(inner, "ReduceMax", pick(rng, *visible), axes=[0], keepdims=0)
        row = add(inner, "Add", top, add(inner, "Cast", number, to=FLOAT))
        given = {again: BOOL} | dict.fromkeys([*results, row], FLOAT)
        body = loop_body(inner, {a: FLOAT, b: FLOAT}, given, (number, on))
        body.output[-1].type.tensor_type.shape.dim.add().dim_value = 3
        starts = pick(rng, "turns", "two"), pick(rng, "yes", condition(nodes, seen)), pick(rng, *seen), seen[-1]
        *carried, stack = add(nodes, "Loop", *starts, outputs=3, body=body)
        return [*carried, add(nodes, "Concat", stack, pick(rng, *carried), axis=0)]

    def plain(nodes, seen, depth):
        x, other, kind = seen[-1], pick(rng, *seen), rng.integers(5)
        if kind == 0:
            return [add(nodes, "Concat", x, pick(rng, "x", "w"), axis=0)]
        if kind == 1:
            return [add(nodes, "Tanh", add(nodes, "MatMul", other, "w"))]
        if kind == 2:
            return [add(nodes, "Sub", x, add(nodes, "ReduceMean", other, axes=[0]))]
        if kind == 3:
            return [add(nodes, "Slice", x, "start", "end")]
        kept = add(nodes, "Less", add(nodes, "ReduceMax", x, axes=[1], keepdims=0), "bar")
        return [add(nodes, "Concat", add(nodes, "Compress", x, kept, axis=0), "w", axis=0)]

    def fill(nodes, seen, depth, count):
        for _ in range(count):
            seen = [*seen, *pick(rng, plain, *[branch, loop] * (depth > 0))(nodes, seen, depth)]
        return seen

    nodes = []
    seen = fill(nodes, ["w", "x"], 1, 1)
    seen = fill(nodes, [*seen, *pick(rng, branch, loop)(nodes, seen, 2)], 1, 1)
    weights = {"w": random_array(rng, (3, 3)), "bar": np.float32(0.37), "ten": 10, "two": 2, "yes": True}
    inputs = {"x": ("n", 3), "turns": np.array(0), "flag": np.array(True)}
    outputs = [add(nodes, "Identity", name) for name in seen[-4:]]
    return onnx_model(nodes, inputs, outputs, weights | {"start": [-2], "end": [99]})


def random_flow_feeds(rng):
    cases = (2, 3, True), (5, 0, False), (1, 2, False)
    return [{"x": random_array(rng, (n, 3)), "turns": np.array(t), "flag": np.array(flag)} for n, t, flag in cases]
