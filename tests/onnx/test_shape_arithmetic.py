"""Shape, Gather, Concat and their kin fold into symbolic sizes."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, onnx_model, random_array, run_onnxruntime, run_python
from tilewright.ir.index import as_index

NUMBERS = {"zero": np.array([0]), "one": np.array([1]), "two": np.array([2]), "last": np.array([-1])}


def model_of(lines, **weights):
    """Each line is "output = Op inputs...", or that with a dict of attributes."""
    nodes = []
    for line in ["shape = Shape x", "n = Gather shape zero", "m = Gather shape last", *lines]:
        text, attributes = line if isinstance(line, tuple) else (line, {})
        output, _, op, *inputs = text.split()
        nodes.append(make_node(op, inputs, [output], output, **attributes))
    return onnx_model(nodes, {"x": ("n", 6, "m")}, weights=NUMBERS | weights)


JOIN = {"axis": 0}
PROGRAMS = {
    "arithmetic": ["a = Mul n two", "b = Div a two", "c = Add m m", ("s = Concat last c b", JOIN), "y = Reshape x s"],
    "product": ["all = ReduceProd shape", "y = Reshape x all"],
    "through int32": [
        ("a = Cast shape", {"to": TensorProto.INT32}),
        ("b = Cast a", {"to": TensorProto.INT64}),
        "s = Slice b last two zero last",
        ("t = Concat s m last", JOIN),
        "y = Reshape x t",
    ],
    "expand": [
        ("s = Concat m last one m", JOIN),
        "open = Equal s last",
        "t = Where open one s",
        "y = Expand x t",
    ],
    "remainder": ["a = Mod m two", "b = Sub m a", "y = Slice x zero b two"],
    "size": ["a = Size x", "s = Unsqueeze a zero", "y = Reshape x s"],
    "slice": ["half = Div m two", "y = Slice x half m two"],
    "range and fill": [
        *(f"{name}0 = Squeeze {name}" for name in ("zero", "m", "one")),
        "r = Range zero0 m0 one0",
        ("f = Cast r", {"to": TensorProto.FLOAT}),
        "c = ConstantOfShape shape",
        "y = Sum x f c",
    ],
    "a static axis is a constant": ["six = Gather shape one", "y = Pow x six"],
    "constant floats": [
        ("f = Cast one", {"to": TensorProto.FLOAT}),
        "r = Sqrt f",
        ("i = Cast r", {"to": TensorProto.INT64}),
        ("s = Concat m i last", JOIN),
        "y = Reshape x s",
    ],
    "sizes as data": [("f = Cast m", {"to": TensorProto.FLOAT}), "r = Sqrt f", "y = Div x r"],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_compile_serves_every_size(target, rng, name):
    model = model_of(PROGRAMS[name])
    compiled = tw.compile(model, target)
    assert all(as_index(size).uses <= {tw.dim("n").atom, tw.dim("m").atom} for size in compiled.outputs[0].shape)
    for n, m in [(1, 1), (3, 7), (2, 1), (5, 38)]:
        feeds = {"x": random_array(rng, (n, 6, m))}
        assert_close(compiled.run(feeds)["y"], run_onnxruntime(model, feeds)[0])


def test_a_sequence_past_its_table_is_named(target):
    compiled = tw.compile(model_of(["part = Slice table zero m", "y = Add x part"], table=np.ones(9, "f")), target)
    assert compiled.outputs[0].shape == (tw.dim("n"), 6, tw.dim("m"))
    with pytest.raises(tw.Error, match=r"node 'y' \(Add\).*m can be at most 9 \(m = 10 from axis 2 of 'x'\)"):
        compiled.run({"x": np.zeros((1, 6, 10), "f")})


def test_a_size_that_turns_out_negative_fails_the_run(target):
    lines = ["gap = Sub two n", ("s = Concat gap six m", JOIN), "fill = ConstantOfShape s", ("y = Concat fill x", JOIN)]
    compiled = tw.compile(model_of(lines, six=np.array([6])), target)
    assert compiled.run({"x": np.ones((1, 6, 3), "f")})["y"].sum((1, 2)).tolist() == [0, 18]
    with pytest.raises(tw.Error, match=r"node 'fill'.*is negative \(n = 3"):
        compiled.run({"x": np.ones((3, 6, 3), "f")})


COUNTED = {
    "a cast that wraps": [
        ("a = Cast m", {"to": TensorProto.UINT8}),
        ("b = Cast a", {"to": TensorProto.INT64}),
        "y = Slice x zero b two",
    ],
    "floats": [
        ("f = Cast m", {"to": TensorProto.FLOAT}),
        "r = Sqrt f",
        ("i = Cast r", {"to": TensorProto.INT64}),
        "part = Slice x zero i two",
        ("s = Concat last i", JOIN),
        "y = Reshape part s",
    ],
    "data": ["all = Reshape x last", "i = ArgMax all", "y = Slice all zero i"],
}


@pytest.mark.parametrize("name", COUNTED)
def test_a_size_that_does_not_fold_is_found_by_each_run(target, rng, name):
    model = model_of(COUNTED[name])
    compiled = tw.compile(model, target)
    for n, m in [(1, 1), (3, 7), (2, 300)]:
        feeds = {"x": random_array(rng, (n, 6, m))}
        assert_close(compiled.run(feeds)["y"], run_onnxruntime(model, feeds)[0])


def test_memory_is_bounded_by_the_largest_size_seen(tmp_path):
    (tmp_path / "m.onnx").write_bytes(model_of(["a = Softmax x", "b = ReduceMax a", "y = Sub a b"]).SerializeToString())
    script = """
        import sys, numpy as np, tilewright as tw
        model, data, out = tw.compile(sys.argv[1]), np.ones(6 * 64 * 1200, "f"), np.ones(6 * 64 * 1200, "f")
        def pages_after(sizes):
            for m in sizes:
                x, y = (block[: 6 * 64 * m].reshape(64, 6, m) for block in (data, out))
                model.run({"x": x}, out={"y": y})
            return int(open("/proc/self/statm").read().split()[1])
        print(-pages_after(range(1100, 1201)) + pages_after(range(1, 1001)))
    """
    assert int(run_python(script, tmp_path / "m.onnx")) <= 2048  # The table of interned sizes fills to its bound.


def test_the_last_row_broadcasts_against_the_rest_and_leaves_the_shape_plain(target, rng):
    nodes = [make_node("Slice", ["x", "start", "end"], ["last"]), make_node("Sub", ["x", "last"], ["y"])]
    model = tw.compile(onnx_model(nodes, {"x": ("n", 3)}, weights={"start": [-1], "end": [2**63 - 1]}), target)
    assert model.outputs[0].shape == model.inputs[0].shape
    for rows in (0, 1, 5):
        x = random_array(rng, (rows, 3))
        assert_close(model.run({"x": x})["y"], x - x[-1:])
