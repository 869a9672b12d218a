"""Empty tensors and extreme bounds, where ONNX Runtime takes more than the plain rule of an operator does."""

import numpy as np
import onnx.parser
import pytest

import tilewright as tw
from support import assert_close, random_array, run_onnxruntime


def parsed(text):
    return onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 19]>' + text)


def assert_as_onnxruntime(text, target, rng, *runs):
    """Each run lists the inputs. A tuple is the shape of some random floats."""
    model = parsed(text)
    compiled = tw.compile(model, target)
    for inputs in runs:
        arrays = [random_array(rng, x) if isinstance(x, tuple) else np.array(x) for x in inputs]
        feeds = {info.name: x for info, x in zip(model.graph.input, arrays, strict=True)}
        for got, want in zip(compiled.run(feeds).values(), run_onnxruntime(model, feeds), strict=True):
            assert got.shape == want.shape, inputs
            assert_close(got, want)
    return compiled


@pytest.mark.parametrize("batch", ["batch", "other"])
def test_an_empty_cache_may_have_any_batch_size(target, rng, batch):
    text = f"g (float[batch, past, 3] x, float[{batch}, n, 3] z) => (float[] y) {{ y = Concat <axis = 1> (x, z) }}"
    runs = [((2, 4, 3), (2, 1, 3)), ((1, 0, 3), (2, 5, 3)), ((2, 0, 3), (2, 1, 3)), ((3, 2, 3), (0, 0, 3))]
    compiled = assert_as_onnxruntime(text, target, rng, *runs)
    with pytest.raises(tw.Error, match="may differ only on axis 1"):
        compiled.run({"x": random_array(rng, (1, 1, 3)), "z": random_array(rng, (2, 1, 3))})


def test_a_constant_with_no_rows_joins_any_tensor(rng):
    text = "g (float[a, b] x) => (float[] y) <float[0, 0] none = {}> { y = Concat <axis = 0> (none, x) }"
    assert_as_onnxruntime(text, "reference", rng, [(2, 3)], [(1, 5)])


def test_a_size_that_moves_to_another_axis_and_is_0_copies_the_old_size(target, rng):
    text = """g (float[a, b] x) => (float[] y) <int64[1] rest = {-1}> {
        b = Shape <start = 1> (x)
        shape = Concat <axis = 0> (b, rest)
        y = Reshape (x, shape)
    }"""
    assert_as_onnxruntime(text, target, rng, [(3, 2)], [(3, 0)], [(0, 2)])


def test_a_minus_one_beside_a_zero_takes_the_other_sizes(target, rng):
    text = "g (float[a, 3, 4] x, int64[3] shape) => (float[] y) { y = Reshape <allowzero = 1> (x, shape) }"
    assert_as_onnxruntime(text, target, rng, [(0, 3, 4), [0, 2, -1]], [(2, 3, 4), [-1, 2, 2]])


@pytest.mark.parametrize("mode", ["edge", "reflect"])
def test_any_pad_fits_if_the_result_is_empty(target, rng, mode):
    text = f'g (float[a, b] x, int64[4] pads) => (float[] y) {{ y = Pad <mode = "{mode}"> (x, pads) }}'
    runs = [[(0, 1), [0, 3, 0, 2]], [(2, 0), [1, 0, 0, 0]], [(2, 3), [1, 2, 0, 1]]]
    compiled = assert_as_onnxruntime(text, target, rng, *runs)
    with pytest.raises(tw.Error, match="too short"):
        compiled.run({"x": random_array(rng, (2, 0)), "pads": np.array([0, 1, 0, 0])})


@pytest.mark.parametrize("far", [2**31 - 2, 2**63 - 2, 2**63 - 1])
def test_sizes_may_choose_a_bound_that_means_the_end(target, rng, far):
    text = f"""g (float[a] x, float[b] z) => (float[] y) <int64[1] far = {{{far}}}, int64[1] two = {{2}}> {{
        b = Shape (z)
        is_short = Less (b, two)
        end = Where (is_short, far, b)
        start = Where (is_short, two, far)
        y = Slice (x, start, end)
    }}"""
    assert_as_onnxruntime(text, target, rng, [(7,), (1,)], [(7,), (4,)])


def test_a_loop_that_never_runs_may_have_a_body_that_could_not(rng):
    text = """g (float[2] x, int64 count) => (float[] y) {
        y = Loop (count, , x) <body = step (int64 n, bool going, float[] before) => (bool again, float[] after)
            <int64[1] three = {3}> {
            again = Identity (going)
            after, places = TopK (before, three)
        }>
    }"""
    compiled = tw.compile(parsed(text), "reference")
    x = random_array(rng, (2,))
    assert_close(compiled.run({"x": x, "count": np.array(0)})["y"], x)
    with pytest.raises(tw.Error, match="cannot take 3"):
        compiled.run({"x": x, "count": np.array(1)})


def test_an_input_of_the_wrong_rank_is_not_blamed_on_a_node(rng):
    compiled = tw.compile(parsed("g (float[a, b] x) => (float[] y) { y = Squeeze (x) }"), "reference")
    with pytest.raises(tw.Error, match=r"^input 'x' must have shape \[a, b\]"):
        compiled.run({"x": random_array(rng, (2,))})


def test_a_scale_of_open_length_may_hold_one_value(target, rng):
    text = "g (float[a, b] x, float[n] s) => (float[] y) { q = QuantizeLinear (x, s) y = DequantizeLinear (q, s) }"
    scales = np.float32([0.5, 0.25, 0.125])
    compiled = assert_as_onnxruntime(text, target, rng, [(2, 3), scales], [(2, 3), scales[:1]])
    with pytest.raises(tw.Error):
        compiled.run({"x": random_array(rng, (2, 1)), "s": scales})


def test_an_empty_sequence_is_mapped_and_takes_a_position_from_data(target, rng):
    text = """g (float[a] x, int64 position) => (float[] y) {
        empty = SequenceEmpty ()
        mapped = SequenceMap (empty) <body = each (float[] before) => (float[] after) { after = Neg (before) }>
        one = SequenceInsert (mapped, x, position)
        y = ConcatFromSequence <axis = 0> (one)
    }"""
    compiled = assert_as_onnxruntime(text, target, rng, [(3,), 0])
    with pytest.raises(tw.Error, match="out of range"):
        compiled.run({"x": random_array(rng, (3,)), "position": np.array(1)})
