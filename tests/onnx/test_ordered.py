import numpy as np
import pytest
from onnx import helper

import tilewright as tw
from support import assert_close, fenced, onnx_model, pick, random_array, run_onnxruntime


def single(op, feeds, fixed=None, outputs=1, opset=18, is_open=False, order=None, **attributes):
    """A model of one node. Its inputs are the `feeds` and then the `fixed` weights, unless `order` names them."""
    names = [f"y{n}" for n in range(outputs)]
    node = helper.make_node(op, order or [*feeds, *(fixed or {})], names, "it", **attributes)
    model = onnx_model([node], feeds, names, fixed, opset)
    for info in model.graph.input if is_open else ():
        for axis, size in enumerate(info.type.tensor_type.shape.dim):
            if is_open is True or (info.name, axis) in is_open:
                size.dim_param = f"{info.name}{axis}"
    return model


def run(model, feeds, target):
    return list(tw.compile(model, target, threads=2).run({name: fenced(x) for name, x in feeds.items()}).values())


def assert_as_onnxruntime(target, op, feeds, *arguments, **options):
    model = single(op, feeds, *arguments, **options)
    for got, want in zip(run(model, feeds, target), run_onnxruntime(model, feeds), strict=True):
        assert_close(got, want, message=f"{op} {options}")


@pytest.mark.seeds(6, 60)
def test_cumsum(target, rng, seed):
    rng = np.random.default_rng(seed)
    x = random_array(rng, rng.choice([1, 3, 19, 37], seed % 3 + 1), pick(rng, "float32", "int32", "int64", "float64"))
    flags = {"exclusive": seed % 2, "reverse": seed // 2 % 2, "is_open": pick(rng, False, True)}
    assert_as_onnxruntime(target, "CumSum", {"x": x}, {"axis": np.int32(rng.integers(-x.ndim, x.ndim))}, **flags)


def test_cumprod_takes_its_axis_at_run_time(target, rng):
    feeds = {"x": random_array(rng, (5, 7)), "axis": np.array(-2)}
    assert_close(*run(single("CumProd", feeds, opset=26), feeds, target), feeds["x"].cumprod(0))


@pytest.mark.seeds(6, 60)
def test_top_k_breaks_ties_by_index(target, seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(-4, 5, rng.choice([1, 3, 19, 37], seed % 3 + 1)).astype(pick(rng, "float32", "int64", "float64"))
    axis = int(rng.integers(-x.ndim, x.ndim))
    k = {"k": rng.integers(0, x.shape[axis] + 1, [1])}
    assert_as_onnxruntime(target, "TopK", {"x": x}, k, 2, axis=axis, largest=seed % 2, is_open=pick(rng, False, True))


def test_top_k_of_opset_9_has_k_as_an_attribute(target, rng):
    assert_as_onnxruntime(target, "TopK", {"x": random_array(rng, (3, 11))}, None, 2, 9, k=4)


def test_top_k_takes_a_k_that_comes_from_data(target, rng):
    nodes = [
        helper.make_node("ArgMax", ["x"], ["k"]),
        helper.make_node("TopK", ["x", "k"], ["y", "i"]),
    ]
    model = onnx_model(nodes, {"x": ("n",)}, ["y", "i"])
    ours = tw.compile(model, target)
    for size in (1, 70, 97):
        feeds = {"x": random_array(rng, (size,))}
        for got, want in zip(ours.run(feeds).values(), run_onnxruntime(model, feeds), strict=True):
            assert_close(got, want)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "min", "max"])
@pytest.mark.parametrize("is_open", [False, True])
def test_scatter_elements_with_repeats_and_negative_indices(target, rng, reduction, is_open):
    axis = 1 if is_open else -1
    x = random_array(rng, (3, 7, 21))
    indices = rng.integers(-x.shape[axis], x.shape[axis], (2, 5, 19), "int32" if is_open else "int64")
    feeds = {"x": x, "i": indices, "u": random_array(rng, indices.shape)}
    assert_as_onnxruntime(target, "ScatterElements", feeds, axis=axis, reduction=reduction, is_open=is_open)


def test_scatter_of_opset_9(target, rng):
    feeds = {"x": random_array(rng, (5, 3)), "i": rng.integers(0, 5, (2, 3)), "u": random_array(rng, (2, 3))}
    assert_as_onnxruntime(target, "Scatter", feeds, opset=9)


@pytest.mark.parametrize(
    ("depth", "reduction"), [(1, "none"), (1, "add"), (2, "mul"), (3, "min"), (2, "max"), (3, "add")]
)
def test_scatter_nd(target, rng, depth, reduction):
    x = random_array(rng, (4, 3, 37))
    indices = rng.integers(-np.array(x.shape[:depth]), x.shape[:depth], (2, 5, depth))
    feeds = {"x": x, "i": indices, "u": random_array(rng, (2, 5, *x.shape[depth:]))}
    is_open = depth == 2 and [("x", 0), ("x", 2), ("i", 1), ("u", 1), ("u", 2)]
    assert_as_onnxruntime(target, "ScatterND", feeds, reduction=reduction, is_open=is_open)


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 4]), ("circular", [6, 19]), ("linear", None)])
def test_tensor_scatter(target, rng, mode, starts):
    feeds = {"cache": random_array(rng, (2, 3, 7, 5)), "update": random_array(rng, (2, 3, 3, 5))}
    want = feeds["cache"].copy()
    for item, start in enumerate(starts or [0, 0]):
        want[item][:, (start + np.arange(3)) % 7] = feeds["update"][item]
    feeds |= {"starts": np.array(starts)} if starts else {}
    assert_close(*run(single("TensorScatter", feeds, opset=24, mode=mode), feeds, target), want)


@pytest.mark.parametrize("shape", [None, [2, 3, 7, 9]])
def test_max_unpool(target, rng, shape):
    x = random_array(rng, (2, 3, 3, 4))
    feeds = {"x": x, "i": rng.permutation(2 * 3 * 5 * 8)[: x.size].reshape(x.shape)}
    attributes = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0]}
    assert_as_onnxruntime(target, "MaxUnpool", feeds, shape and {"shape": np.array(shape)}, **attributes)


@pytest.mark.parametrize(("attributes", "length"), [({}, 17), ({"axis": 0}, 5), ({"axis": -1}, 4), ({"axis": 1}, 0)])
def test_compress(target, rng, attributes, length):
    feeds = {"x": random_array(rng, (5, 7)), "keep": random_array(rng, (length,), "bool")}
    want = np.compress(feeds["keep"], feeds["x"], attributes.get("axis"))
    assert_close(*run(single("Compress", feeds, **attributes), feeds, target), want)


@pytest.mark.parametrize("attributes", [{}, {"axis": -1}])
def test_compress_ignores_a_condition_past_the_end(target, rng, attributes):
    feeds = {"x": random_array(rng, (2, 3)), "keep": np.arange(9) % 4 != 1}
    assert_as_onnxruntime(target, "Compress", feeds, None, is_open=True, **attributes)


@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize(("shape", "attributes"), [((5, 7), {}), ((23, 2), {"axis": 0}), ((2, 19, 1), {"axis": -2})])
def test_unique(target, rng, shape, attributes, is_sorted):
    feeds = {"x": rng.integers(-1, 2, shape).astype("float32" if is_sorted else "int64")}
    assert_as_onnxruntime(target, "Unique", feeds, None, 4, sorted=is_sorted, is_open=len(shape) == 2, **attributes)


@pytest.mark.seeds(4, 40)
def test_non_max_suppression(target, seed):
    rng = np.random.default_rng(seed)
    count, given = pick(rng, 19, 37), ["most", "overlap", "score"][: 3 - seed // 3 % 3]
    limits = {"most": np.array([pick(rng, 5, 2**63 - 1)]), "overlap": np.float32([0.21]), "score": np.float32([0.3])}
    feeds = {
        "boxes": rng.integers(0, 8, (2, count, 4)).astype("float32"),
        "scores": (rng.integers(0, 10, (2, 3, count)) / 10).astype("float32"),
    }
    is_open = seed // 2 % 2 and [("boxes", 1), ("scores", 2)]
    limits = {name: limits[name] for name in given}
    feeds, fixed = (feeds | limits, None) if is_open else (feeds, limits)
    assert_as_onnxruntime(target, "NonMaxSuppression", feeds, fixed, center_point_box=seed % 2, is_open=is_open)


def test_non_max_suppression_of_more_boxes_than_it_compares_at_once(rng):
    corners = rng.uniform(0, 40, (1, 300, 2))
    feeds = {"boxes": np.float32(np.concatenate([corners, corners + 5], -1)), "scores": random_array(rng, (1, 2, 300))}
    assert_as_onnxruntime("cpu", "NonMaxSuppression", feeds, {"most": np.array([97]), "overlap": np.float32([0.3])})


def test_non_max_suppression_keeps_nothing_by_default(target, rng):
    feeds = {"boxes": random_array(rng, (1, 5, 4)), "scores": random_array(rng, (1, 2, 5))}
    assert_as_onnxruntime(target, "NonMaxSuppression", feeds)


ROW = np.zeros((1, 4, 2), "float32")
CELL = np.ones((1, 1, 2), "float32")


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "reason"),
    [
        ("ScatterElements", [ROW, np.array([[[0, 4]]]), CELL], {"axis": 1}, "out of range"),
        ("ScatterElements", [ROW, np.array([[[-5, 0]]]), CELL], {"axis": 1}, "out of range"),
        ("ScatterElements", [ROW[:, :0], np.array([[[0, 0]]]), CELL], {"axis": 1}, "out of range"),
        ("ScatterElements", [ROW, np.array([[[0, 0, 0]]]), CELL], {"axis": 1}, "must have the shape"),
        ("ScatterElements", [ROW, np.array([[[0, 0]]]), CELL], {"reduction": "median"}, "one of none, add"),
        ("ScatterND", [ROW, np.array([[0, 2**40]]), CELL[0]], {}, "out of range for axis 1"),
        ("ScatterND", [ROW, np.array([[0, 0, 0, 0]]), CELL[0]], {}, "at most 3"),
        ("TensorScatter", [ROW, CELL, np.array([4])], {}, "out of range"),
        ("TensorScatter", [ROW, CELL, np.array([-1])], {}, "out of range"),
        ("MaxUnpool", [CELL, np.array([[[0, -1]]])], {"kernel_shape": [2]}, "out of range"),
        ("MaxUnpool", [CELL, np.array([[[0, 1]]])], {"kernel_shape": [2, 2]}, "do not suit"),
        ("TopK", [ROW, np.array([3])], {}, "cannot take k.* of an axis of 2"),
        ("TopK", [ROW, np.array([-1])], {}, "is negative"),
        ("CumSum", [ROW, np.array(3)], {}, "axis 3 is out of range"),
        ("NonMaxSuppression", [ROW, ROW], {}, "boxes .B, N, 4."),
    ],
)
def test_bad_input_is_an_error(target, op, inputs, attributes, reason):
    feeds = {f"x{n}": x for n, x in enumerate(inputs)}
    with pytest.raises(tw.Error, match=reason):
        run(single(op, feeds, opset=24, **attributes), feeds, target)


GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(rng, op, ways, steps=5, batch=3, units=19, extras=("b", "lengths", "h", "c", "p")):
    """The feeds, the weights and the order of the inputs."""
    gates, order = GATES[op] * units, ["x", "w", "r", "b", "lengths", "h", "c", "p"][: 8 if op == "LSTM" else 6]
    order = [name if name in ("x", "w", "r", *extras) else "" for name in order]
    shapes = {"w": (ways, gates, 7), "r": (ways, gates, units), "b": (ways, 2 * gates), "p": (ways, 3 * units)}
    weights = {name: random_array(rng, shape) / 4 for name, shape in shapes.items() if name in order}
    shapes = {"x": (steps, batch, 7), "h": (ways, batch, units), "c": (ways, batch, units)}
    feeds = {name: random_array(rng, shape) for name, shape in shapes.items() if name in order}
    if "lengths" in order:
        feeds["lengths"] = np.resize(np.int32([steps, steps // 2, 0]), batch)
    return feeds, weights, order


@pytest.mark.parametrize(
    ("op", "direction", "extras", "attributes"),
    [
        ("RNN", "forward", "", {}),
        ("RNN", "bidirectional", "b h lengths", {"activations": ["Relu", "Softsign"], "clip": 1.5}),
        ("GRU", "reverse", "b h lengths", {}),
        ("GRU", "bidirectional", "b h", {"linear_before_reset": 1, "clip": 0.7}),
        (
            "GRU",
            "forward",
            "b",
            {"activations": ["HardSigmoid", "Elu"], "activation_alpha": [0.3, 0.6], "activation_beta": [0.4]},
        ),
        ("RNN", "forward", "b", {"activations": ["ThresholdedRelu"]}),
        ("LSTM", "bidirectional", "b h c p lengths", {}),
        ("LSTM", "reverse", "c", {"input_forget": 1, "clip": 0.6}),
        ("LSTM", "forward", "b", {"activations": ["Sigmoid", "LeakyRelu", "Softplus"], "activation_alpha": [0.2]}),
        (
            "LSTM",
            "forward",
            "h",
            {
                "activations": ["Affine", "ScaledTanh", "ThresholdedRelu"],
                "activation_alpha": [0.3, 0.9, 0.1],
                "activation_beta": [0.2, 0.7],
            },
        ),
    ],
)
def test_recurrent_layers(target, rng, op, direction, extras, attributes):
    feeds, weights, order = layer(rng, op, 1 + (direction == "bidirectional"), extras=extras.split())
    options = {"order": order, "direction": direction, "hidden_size": 19, **attributes}
    assert_as_onnxruntime(target, op, feeds, weights, 2 + (op == "LSTM"), **options)


@pytest.mark.parametrize("op", GATES)
def test_one_compile_of_a_recurrent_layer_serves_every_length_and_batch(target, rng, op):
    feeds, weights, order = layer(rng, op, 2, units=37, extras=["b"])
    model = single(op, feeds, weights, 2, 18, [("x", 0), ("x", 1)], order, direction="bidirectional", hidden_size=37)
    ours = tw.compile(model, target, threads=2)
    for shape in ((1, 1, 7), (6, 5, 7)):
        feeds = {"x": random_array(rng, shape)}
        for got, want in zip(ours.run(feeds).values(), run_onnxruntime(model, feeds), strict=True):
            assert_close(got, want)
    assert ours.run({"x": np.zeros((0, 2, 7), "float32")})["y0"].shape == (0, 2, 2, 37)


@pytest.mark.long
@pytest.mark.parametrize("op", GATES)
def test_threads_share_each_step_of_a_wide_recurrent_layer(rng, op):
    feeds, weights, order = layer(rng, op, 2, steps=4, batch=8, units=531)
    weights["r"] /= 8
    open_axes = [("x", 1), ("lengths", 0), ("h", 1), *[("c", 1)] * (op == "LSTM")]
    model = single(op, feeds, weights, 2, 18, open_axes, order, direction="bidirectional", hidden_size=531)
    for got, want in zip(tw.compile(model, threads=2).run(feeds).values(), run_onnxruntime(model, feeds), strict=True):
        assert_close(got, want)


def test_layout_1_puts_the_batch_first(target, rng):
    feeds, weights, order = layer(rng, "LSTM", 2, units=5)
    options = {"outputs": 3, "order": order, "direction": "bidirectional", "hidden_size": 5}
    output, *states = run_onnxruntime(single("LSTM", feeds, weights, **options), feeds)
    feeds = {name: x if name == "lengths" else x.swapaxes(0, 1) for name, x in feeds.items()} | weights
    wanted = [output.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    for got, want in zip(run(single("LSTM", feeds, layout=1, **options), feeds, target), wanted, strict=True):
        assert_close(got, want)


@pytest.mark.parametrize(
    ("changed", "attributes", "reason"),
    [
        ({"lengths": np.int32([1, 6, 1])}, {}, "more than the input's 5 steps"),
        ({"lengths": np.int32([1, -1, 1])}, {}, "a length is negative"),
        ({"h": np.zeros((1, 2, 3), "float32")}, {}, "first hidden state must have the shape"),
        ({}, {"direction": "bidirectional"}, "must have the shape"),
        ({}, {"hidden_size": 4}, "hidden_size is 4"),
        ({}, {"activations": ["Tanh"]}, "needs 2 activations"),
        ({}, {"activations": ["Tanh", "Swish"]}, "no activation 'swish'"),
    ],
)
def test_a_bad_recurrent_layer_is_an_error(target, rng, changed, attributes, reason):
    feeds, weights, order = layer(rng, "GRU", 1, units=3)
    with pytest.raises(tw.Error, match=reason):
        run(single("GRU", feeds | changed, weights, order=order, **attributes), feeds | changed, target)
