"""State that lives between runs: its values, what is done in place, and what a failure leaves."""

import threading

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_graph, make_node, make_tensor_value_info

import tilewright as tw
from support import assert_close, onnx_model, random_array
from tilewright import ops

HEADS, DEPTH = 3, 10
CACHE = {"past_k": "k", "past_v": "v"}


def decoder():
    """One layer of attention over a cache. The new keys and values are `x` and `2 x`."""
    batch, length = tw.dim("batch"), tw.dim("length")
    x = tw.placeholder((batch, HEADS, tw.dim("count"), DEPTH), name="x")
    past_k, past_v = (tw.placeholder((batch, HEADS, length, DEPTH), name=name) for name in CACHE)
    k, v = ops.concat([past_k, x], 2), ops.concat([past_v, ops.multiply(x, 2)], -2)
    y = ops.batch_matmul(ops.softmax(ops.batch_matmul(x, k)), v, transpose_b=False)
    return tw.Graph([x, past_k, past_v], {"y": y, "k": k, "v": v})


def attended(x, everything):
    scores = x.astype(float) @ everything.swapaxes(-1, -2)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ (2 * everything)).astype(np.float32)


def steps(rng, *counts):
    return [random_array(rng, (2, HEADS, count, DEPTH)) for count in counts]


@pytest.fixture(scope="module")
def model():
    return tw.compile(decoder(), state=CACHE)


def test_a_cache_grows_past_its_first_memory_and_can_be_rewound(target, rng):
    state = tw.compile(decoder(), target, state=CACHE).state()
    seen = []
    for x in steps(rng, 5, 1, 0, 61, 1):
        seen.append(x)
        assert_close(state.run({"x": x})["y"], attended(x, np.concatenate(seen, 2)))
    assert state.length == 68
    assert_close(state["past_v"], 2 * np.concatenate(seen, 2), 0)
    state.rewind(3)
    (x,) = steps(rng, 2)
    assert_close(state.run({"x": x})["y"], attended(x, np.concatenate([seen[0][:, :, :3], x], 2)))


def test_the_reference_target_keeps_state_too(rng):
    state = tw.compile(decoder(), "reference", state=CACHE).state(9)
    first, second = steps(rng, 4, 2)
    state.run({"x": first})
    assert_close(state.run({"x": second})["y"], attended(second, np.concatenate([first, second], 2)))


def test_no_kernel_copies_the_cache(model, rng):
    assert [info.name for info in (*model.inputs, *model.outputs)] == ["x", "y"]
    labels = [kernel.label for kernel in model.state().profile({"x": steps(rng, 1)[0]})]
    assert sorted(label for label in labels if label not in ("transpose", "spans_of_last_tokens")) == [
        "multiply", "tiled_attention", "write_at", "write_at",
    ]  # fmt: skip
    for launch in model.inner.executable._artifact.plan.launches:
        buffers = [place.buffer for place in launch.arguments]
        assert launch.label != "write_at" or len(set(buffers)) == len(buffers) == 2


def test_conversations_share_a_model_from_several_threads(model, rng):
    conversations = [steps(rng, 3, 1, 1, 1) for _ in range(4)]
    last = {}

    def talk(number):
        state = model.state(16)
        last[number] = [state.run({"x": x})["y"] for x in conversations[number]][-1]

    threads = [threading.Thread(target=talk, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number, said in enumerate(conversations):
        assert_close(last[number], attended(said[-1], np.concatenate(said, 2)))


def test_a_state_starts_from_given_values_and_leaves_them_alone(model, rng):
    start, x = steps(rng, 7, 1)
    given = {"past_k": start.copy(), "past_v": 2 * start}
    state = model.state(initial=given)
    assert state.length == 7
    state.rewind(6)
    assert_close(state.run({"x": x})["y"], attended(x, np.concatenate([start[:, :, :6], x], 2)))
    assert_close(given["past_k"], start, 0)
    state.reset()
    assert_close(state.run({"x": x})["y"], attended(x, x))


def test_a_refused_run_loses_nothing(model, rng):
    state = model.state(capacity=6)
    first, long, x = steps(rng, 4, 3, 2)
    state.run({"x": first})
    for inputs, out, message in [
        ({"x": long}, None, "would need 7 positions, and its capacity is 6"),
        ({"x": x[:1]}, None, r"axis 0 should be 2 \(batch = 2 from the state"),
        ({"x": x[0]}, None, "must have shape"),
        ({"x": x, "past_k": first}, None, "no input 'past_k'"),
        ({"x": x}, {"k": x}, "output 'k' goes into the state"),
    ]:
        with pytest.raises(tw.Error, match=message):
            state.run(inputs, out)
    assert_close(state.run({"x": x})["y"], attended(x, np.concatenate([first, x], 2)))


def test_mistakes_are_named(model, rng):
    (x,) = steps(rng, 2)
    for mistake, message in [
        (lambda: model.run({"x": x}), r"use model.state\(\).run"),
        (lambda: tw.compile(decoder()).state(), "this model has no state"),
        (lambda: tw.compile(decoder(), state={"past": "k"}), "no input 'past'; its inputs are x, past_k, past_v"),
        (lambda: tw.compile(decoder(), state={"past_k": "key"}), "no output 'key'"),
        (lambda: tw.compile(decoder(), state=["past_k"]), "state must be a dict"),
        (lambda: tw.compile(decoder(), state={"past_k": "k", "past_v": "k"}), "an output of its own"),
        (lambda: model.state(0), "capacity must be a positive whole number"),
        (lambda: model.state(initial={"past_k": x[0]}), "cannot start as"),
        (lambda: model.state(initial={"past_k": x[:, :1]}), "cannot start as"),
        (lambda: model.state(2**50).run({"x": x}), "no memory for state 'past_k'"),
        (lambda: model.state(1, {"past_k": x}), "would need 2 positions"),
        (lambda: model.state(initial={"past_k": x}).run({"x": x}), "initial values of the same length"),
        (lambda: model.state()["past_k"], "no shape until the first run"),
        (lambda: model.state()["k"], "no state 'k'; its state is past_k, past_v"),
        (lambda: model.state().rewind(1), "a length from 0 to 0"),
    ]:
        with pytest.raises(tw.Error, match=message):
            mistake()


def test_a_cache_of_fixed_size_is_scattered_into_in_place(target, rng):
    feeds = {"cache": (2, 9, 5), "new": (2, 2, 5), "at": np.zeros(2, np.int64)}
    nodes = [make_node("TensorScatter", list(feeds), ["next"]), make_node("Neg", ["next"], ["y"])]
    model = tw.compile(onnx_model(nodes, feeds, ("y", "next"), opset=24), target, state={"cache": "next"})
    assert [kept.name for kept in model.inner.signature.state] == ["cache"]
    state, want = model.state(), np.zeros((2, 9, 5), np.float32)
    for at in ([0, 3], [7, 4]):
        new = random_array(rng, (2, 2, 5))
        for row, start in enumerate(at):
            want[row, start : start + 2] = new[row]
        assert_close(state.run({"new": new, "at": np.array(at)})["y"], -want, 0)
    with pytest.raises(tw.Error, match="must have shape"):
        state.run({"new": new[:1], "at": np.array([0, 0])})
    assert_close(state["cache"], want, 0)
    with pytest.raises(tw.Error, match="out of range"):
        state.run({"new": new, "at": np.array([8, 0])})
    with pytest.raises(tw.Error, match="failed while it was overwriting the state"):
        state.run({"new": new, "at": np.array([0, 0])})
    state.reset({"cache": want})
    assert_close(state["cache"], want, 0)


def test_any_other_pair_is_fed_back(target, rng):
    x, hidden, other = (tw.placeholder((tw.dim("batch"), 7), name=name) for name in ("x", "hidden", "other"))
    graph = tw.Graph([x, hidden, other], {"y": ops.add(hidden, other), "a": ops.add(other, x), "b": hidden})
    state = tw.compile(graph, target, state={"hidden": "a", "other": "b"}).state()
    a = b = np.zeros((3, 7), np.float32)
    for _ in range(4):
        step = random_array(rng, (3, 7))
        assert_close(state.run({"x": step})["y"], a + b)
        a, b = b + step, a
    with pytest.raises(tw.Error, match="is not only appended to"):
        state.rewind(0)


def test_the_new_part_may_depend_on_the_old_ones(target):
    past = tw.placeholder((tw.dim("length"),), "int64", "past")
    present = ops.concat([past, ops.add(ops.sum(past, keepdims=True), 1)])
    state = tw.compile(tw.Graph([past], {"present": present}), target, state={"past": "present"}).state()
    for _ in range(5):
        assert state.run({}) == {}
    assert state["past"].tolist() == [1, 2, 4, 8, 16]


def test_a_model_with_a_branch_keeps_its_state():
    def branch(op):
        result = make_tensor_value_info(op, TensorProto.FLOAT, [3])
        return make_graph([make_node(op, ["total", "x"], [op])], op, [], [result])

    node = make_node("If", ["adds"], ["next"], then_branch=branch("Add"), else_branch=branch("Mul"))
    feeds = {"x": np.float32([1, 2, 3]), "adds": np.array(True)}
    state = tw.compile(onnx_model([node], feeds | {"total": (3,)}, ["next"]), state={"total": "next"}).state()
    for adds in (True, True, False):
        state.run(feeds | {"adds": np.array(adds)})
    assert state["total"].tolist() == [2, 8, 18]


def test_a_cache_that_is_joined_in_steps_grows_in_place():
    """PyTorch's TorchScript exporter first joins the old keys with nothing."""
    past, new = tw.placeholder((tw.dim("length"),), name="past"), tw.placeholder((1,), name="new")
    present = ops.concat([ops.concat([ops.concat([past]), new]), ops.negative(new)])
    state = tw.compile(tw.Graph([past, new], {"present": present}), state={"past": "present"}).state()
    for number in (1, 2):
        state.run({"new": np.float32([number])})
    state.rewind(3)
    assert state["past"].tolist() == [1, -1, 2]
