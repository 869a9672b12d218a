import os
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node

import tilewright as tw
from control_models import BOOL, FLOAT, INT64, decoder, graph, loop_body, random_flow, random_flow_feeds
from support import assert_close, onnx_model, random_array, run_onnxruntime, run_python
from tilewright.compiler.models import compile_afresh
from tilewright.runtime import native
from tilewright.runtime.options import Options
from tilewright.runtime.plan import Phase, ReadSize, SetSizes, While


def artifact(model, target="cpu", device=None):
    return compile_afresh(model, Options(target, 1, device), None, None)


def choice(then, otherwise):
    branches = {"then_branch": graph([then], {}, {"a": FLOAT}), "else_branch": graph([otherwise], {}, {"b": FLOAT})}
    return node("If", ["condition"], ["y"], "choice", **branches)


def assert_as_onnxruntime(model, target, *runs):
    ours = tw.compile(model, target)
    assert ours.executable is not None, "it is compiled only at its first run"
    for feeds in runs:
        for got, want in zip(ours.run(feeds).values(), run_onnxruntime(model, feeds), strict=True):
            assert_close(got, want)


def squeezing(shape):
    """As PyTorch exports `x.squeeze(1)`."""
    nodes = [
        node("Shape", ["x"], ["size"], start=1, end=2),
        node("Equal", ["size", "one"], ["condition"]),
        choice(node("Squeeze", ["x", "one"], ["a"]), node("Identity", ["x"], ["b"])),
    ]
    return onnx_model(nodes, {"x": shape}, weights={"one": [1]})


@pytest.mark.parametrize("size", [1, 3])
def test_a_static_size_picks_the_branch(target, rng, size):
    x = random_array(rng, (5, size))
    assert_close(tw.compile(squeezing(("n", size)), target).run({"x": x})["y"], x.squeeze())


def test_an_input_picks_the_branch_at_each_run(target, rng):
    x, nodes = random_array(rng, (3, 5)), [choice(node("Transpose", ["x"], ["a"]), node("Relu", ["x"], ["b"]))]
    model = onnx_model(nodes, {"x": x, "condition": np.array(True)})
    assert_as_onnxruntime(model, target, *({"x": x, "condition": np.array(flag)} for flag in (True, False, True)))


def by_sign(then):
    nodes = [
        node("ReduceSum", ["x"], ["total"], keepdims=0),
        node("Greater", ["total", "zero"], ["condition"]),
        choice(then, node("Neg", ["x"], ["b"])),
    ]
    return onnx_model(nodes, {"x": ("n",), "at": np.zeros(7, "int64")}, weights={"zero": np.float32(0)})


def test_only_the_branch_that_is_taken_makes_its_checks(target, rng):
    model, x = by_sign(node("Gather", ["x", "at"], ["a"], "lookup")), abs(random_array(rng, (5,)))
    good, bad = np.arange(7) % 5, np.arange(7)
    assert_as_onnxruntime(model, target, {"x": x, "at": good}, {"x": -x, "at": bad})
    with pytest.raises(tw.Error, match=r"node 'choice' \(If\): (node 'lookup'|an index in 'at').*out of range"):
        tw.compile(model, target).run({"x": x, "at": bad})


def test_sizes_from_data_pass_into_a_branch_and_out_of_it(target):
    """As a detector treats no boxes. Only the shape of the second output is read."""
    then = [node("ReduceMax", ["found"], ["a"]), node("NonZero", ["found"], ["c"])]
    otherwise = [node("Identity", ["none"], ["b"]), node("Identity", ["found"], ["d"])]
    branches = {
        "then_branch": graph(then, {}, {"a": INT64, "c": INT64}),
        "else_branch": graph(otherwise, {}, {"b": INT64, "d": INT64}, none=np.full((2, 3), -1)),
    }
    nodes = [
        node("NonZero", ["x"], ["found"]),
        node("Size", ["found"], ["size"]),
        node("Cast", ["size"], ["any"], to=BOOL),
        node("If", ["any"], ["best", "others"], **branches),
        node("Add", ["best", "size"], ["y"]),
        node("Shape", ["others"], ["z"]),
    ]
    runs = ({"x": np.array(x, "float32")} for x in ([1, 0, 2, 3, 0], [0, 0], [4]))
    assert_as_onnxruntime(onnx_model(nodes, {"x": ("n",)}, ["y", "z"]), target, *runs)


def test_an_input_that_decides_a_rank_is_specialised_on(target, rng):
    x, nodes = random_array(rng, (3, 5, 2)), [choice(node("Flatten", ["x"], ["a"]), node("Neg", ["x"], ["b"]))]
    model = tw.compile(onnx_model(nodes, {"x": x, "condition": np.array(True)}), target)
    for flag, want in ((True, x.reshape(3, 10)), (False, -x)):
        assert_close(model.run({"x": x, "condition": np.array(flag)})["y"], want)


def test_both_branches_share_one_copy_of_a_weight(rng):
    x, w = random_array(rng, (3, 200)), random_array(rng, (200, 200))
    nodes = [
        node("Neg", ["x"], ["minus"]),
        choice(node("MatMul", ["x", "w"], ["a"]), node("MatMul", ["minus", "w"], ["b"])),
    ]
    model = onnx_model(nodes, {"x": x, "condition": np.array(True)}, weights={"w": w})
    assert w.nbytes <= artifact(model).weights.size < 1.5 * w.nbytes
    assert_as_onnxruntime(model, "cpu", *({"x": x, "condition": np.array(flag)} for flag in (True, False)))


def growing(inputs, stop="i", limit=3):
    """An iteration appends a row to the carried tensor, gives its sum, and goes on while `stop` is below the limit."""
    nodes = [
        node("Cast", ["i"], ["number"], to=FLOAT),
        node("Mul", ["x", "number"], ["row"]),
        node("Concat", ["rows", "row"], ["more"], axis=0),
        node("ReduceSum", ["more"], ["total"], keepdims=0),
        node("Less", [stop, "limit"], ["again"]),
    ]
    bound = np.array(limit, "int64" if stop == "i" else "float32")
    body = loop_body(nodes, {"rows": FLOAT}, {"again": BOOL, "more": FLOAT, "total": FLOAT}, limit=bound)
    loop = node("Loop", [*inputs, "x"], ["y", "totals"], "loop", body=body)
    return onnx_model([loop], {"x": (1, "n"), "turns": np.array(0)}, ["y", "totals"], {"yes": True})


@pytest.mark.parametrize("inputs", [["turns", "yes"], ["", "yes"]])
def test_a_carried_tensor_grows_until_the_count_or_the_condition_ends_the_loop(target, rng, inputs):
    x = random_array(rng, (1, 5))
    assert_as_onnxruntime(growing(inputs), target, *({"x": x, "turns": np.array(n)} for n in (2, 9, 0, -1)))


@pytest.mark.parametrize("inputs", [["", "yes"], ["", ""]])
def test_data_ends_a_loop(target, inputs):
    runs = ({"x": np.full((1, n), value, "float32"), "turns": np.array(0)} for n, value in ((5, 0.1), (3, 99)))
    assert_as_onnxruntime(growing(inputs, "total", 30), target, *runs)


def test_a_loop_with_a_count_and_no_condition_may_not_stop_early(target):
    model, x = growing(["turns", ""]), np.ones((1, 3), "float32")
    assert_as_onnxruntime(model, target, {"x": x, "turns": np.array(4)})
    with pytest.raises(tw.Error, match=r"node 'loop' \(Loop\).*runtimes disagree"):
        tw.compile(model, target).run({"x": x, "turns": np.array(5)})


def test_a_greedy_decoder_ends_on_its_token(target):
    model = decoder()
    runs = [{"prompt": np.array([prompt]), "most": np.array(12)} for prompt in ([3], [5, 1, 4], [9, 2])]
    assert_as_onnxruntime(model, target, *runs)
    lengths = {len(run_onnxruntime(model, feeds)[2]) for feeds in runs}
    assert len(lengths) > 1
    assert min(lengths) < 12


def test_only_the_sizes_that_an_iteration_changes_are_open_and_equal_ones_stay_equal():
    plan = artifact(decoder()).plan
    (loop,) = [statement for statement in plan.body if isinstance(statement, While)]
    (update,) = [statement for statement in loop.body if isinstance(statement, SetSizes)]
    tokens, keys, _ = (info.shape for info in plan.signature.outputs)
    assert (tokens[0], keys[1]) == (1, 7)
    assert [dim.index for dim in update.dims] == [tokens[1], keys[0]], "the keys and the values share a size"
    assert sum(isinstance(statement, Phase) for statement in loop.body) == 1


def counting(nodes, outputs, count="turns", weights=None, x=("n", 3), inputs=None):
    """`x` is carried as `a`. The body gives `outputs`, whose first is the next `a`."""
    body = loop_body(nodes, inputs or {"a": FLOAT}, {"on": BOOL} | dict.fromkeys(outputs, FLOAT))
    names = [f"y{n}" for n in range(len(outputs))]
    loop = node("Loop", [count, "", "x"], names, "loop", body=body)
    return onnx_model([loop], {"x": x, "turns": np.array(0)}, names, weights)


@pytest.mark.parametrize(("count", "loops"), [(5, 0), (20_000, 1)])
def test_only_a_short_constant_loop_is_unrolled(count, loops):
    model = counting([node("Add", ["a", "x"], ["b"])], ["b"], "count", {"count": count})
    x, compiled = np.arange(6, dtype="float32").reshape(2, 3), artifact(model)
    assert sum(isinstance(statement, While) for statement in compiled.plan.body) == loops
    assert_close(compiled.open(None).run({"x": x, "turns": np.array(0)})["y0"], x * (count + 1))


def test_a_loop_over_a_size_slices_by_its_iteration(target, rng):
    """TorchScript's `for i in range(x.size(0))`."""
    nodes = [
        node("Unsqueeze", ["i", "zero"], ["from"]),
        node("Add", ["from", "one"], ["to"]),
        node("Slice", ["x", "from", "to", "zero"], ["row"]),
        node("Add", ["a", "row"], ["b"]),
        node("Gather", ["b", "i"], ["c"]),
    ]
    model = counting(nodes, ["b", "c"], "rows", {"zero": [0], "one": [1], "first": 0})
    model.graph.node.insert(0, node("Gather", ["shape", "first"], ["rows"]))
    model.graph.node.insert(0, node("Shape", ["x"], ["shape"]))
    assert_as_onnxruntime(model, target, *({"x": random_array(rng, (n, 3)), "turns": np.array(0)} for n in (5, 1)))
    assert tw.compile(model, target).run({"x": np.zeros((0, 3), "float32"), "turns": np.array(0)})["y1"].shape == (0, 3)
    (loop,) = [statement for statement in artifact(model).plan.body if isinstance(statement, While)]
    assert not any(isinstance(statement, ReadSize) for statement in loop.body)


def swapping():
    """Carries `a` and `b` crosswise, the last iteration's number, and the axes of a sum untouched."""
    nodes = [node("Identity", ["axes"], ["same"]), node("ReduceSum", ["a", "axes"], ["row"], keepdims=0)]
    nodes += [node("Identity", [name], [f"{name}2"]) for name in ("a", "b", "i", "last")]
    carried = {"a": FLOAT, "b": FLOAT, "last": INT64, "axes": INT64}
    given = {"on": BOOL, "b2": FLOAT, "a2": FLOAT, "i2": INT64, "same": INT64, "row": FLOAT, "last2": INT64}
    names = [f"y{n}" for n in range(6)]
    loop = node("Loop", ["turns", "", "x", "w", "turns", "zero"], names, body=loop_body(nodes, carried, given))
    return onnx_model([loop], {"x": ("n", 3), "w": ("m", 3), "turns": np.array(0)}, names, {"zero": [0]})


def assert_swaps(model, rng):
    x, w = random_array(rng, (2, 3)), random_array(rng, (5, 3))
    for turns in (3, 0, 4):
        rows = np.array([(x, w)[n % 2].sum(0) for n in range(turns)], "float32").reshape(-1, 3)
        lasts = np.array([turns, *range(turns)])
        wants = [*((w, x) if turns % 2 else (x, w)), lasts[-1], [0], rows, lasts[:-1]]
        for got, want in zip(model.run({"x": x, "w": w, "turns": np.array(turns)}).values(), wants, strict=True):
            assert_close(got, want)


def test_carried_tensors_swap_or_pass_untouched(target, rng):
    assert_swaps(tw.compile(swapping(), target), rng)


def test_a_loop_whose_rank_changes_is_unrolled_for_its_count(target, rng):
    model = tw.compile(counting([node("Unsqueeze", ["a", "zero"], ["b"])], ["b"], weights={"zero": [0]}), target)
    x = random_array(rng, (2, 3))
    assert_close(model.run({"x": x, "turns": np.array(2)})["y0"], x[None, None])


def test_only_a_branch_reads_what_its_loop_carries(target, rng):
    then = graph([node("Gather", ["x", "i"], ["row"]), node("Add", ["a", "row"], ["c"])], {}, {"c": FLOAT})
    otherwise = graph([node("Neg", ["a"], ["d"])], {}, {"d": FLOAT})
    nodes = [
        node("Cast", ["i"], ["later"], to=BOOL),
        node("If", ["later"], ["b"], then_branch=then, else_branch=otherwise),
    ]
    assert_as_onnxruntime(counting(nodes, ["b"]), target, {"x": random_array(rng, (3, 3)), "turns": np.array(3)})


def failing():
    return {
        r"node 'loop' \(Loop\): iteration 2: .*out of range for axis 0 of 'x'": counting(
            [node("Gather", ["x", "i"], ["row"], "pick"), node("Add", ["a", "row"], ["b"])], ["b"]
        ),
        r"node 'loop' \(Loop\): iteration 1: node 'add' \(Add\).*do not broadcast": counting(
            [node("Add", ["a", "x"], ["c"], "add"), node("Concat", ["c", "x"], ["b"], axis=0)], ["b"]
        ),
        r"node 'loop' \(Loop\): iteration 1: a scan output must keep one shape": counting(
            [node("Concat", ["a", "x"], ["b"], axis=0), node("Neg", ["b"], ["c"])], ["b", "c"]
        ),
    }


@pytest.mark.parametrize("case", range(3))
def test_a_failure_in_a_body_names_its_node_and_the_model_still_runs(target, case):
    reason, model = [*failing().items()][case]
    ours, x = tw.compile(model, target), np.ones((2, 3), "float32")
    with pytest.raises(tw.Error, match=reason):
        ours.run({"x": x, "turns": np.array(3)})
    feeds = {"x": x, "turns": np.array(1)}
    assert_close(ours.run(feeds)["y0"], run_onnxruntime(model, feeds)[0])


def without_outputs():
    model = counting([node("Neg", ["a"], ["b"])], ["b"])
    del model.graph.node[0].attribute[0].g.output[1:]
    return model


def nested(depth):
    inner = node("Concat", ["a", "x"], ["b"], axis=0)
    for _ in range(depth):
        inner = node("Loop", ["turns", "", "x"], ["b"], body=loop_body([inner], {"a": FLOAT}, {"on": BOOL, "b": FLOAT}))
    return onnx_model([inner], {"x": (1,), "turns": np.array(0)}, ["b"])


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (by_sign(node("Cast", ["x"], ["a"], to=INT64)), "must have one type, not int64 and float32"),
        (counting([node("Cast", ["a"], ["b"], to=INT64)], ["b"]), r"'loop' \(Loop\): carried value 0.*one type"),
        (counting([node("Neg", ["x"], ["b"])], ["b"], inputs={"a": FLOAT, "c": FLOAT}), "takes 4 inputs, but gets 3"),
        (counting([node("Neg", ["a"], ["b"])], ["b"], "x"), "its trip count must be one int64"),
        (without_outputs(), "its body must give a condition and 1 carried values"),
        (growing(["turns", "turns"]), "its condition must be one bool"),
    ],
    ids=["branch types", "carried types", "inputs", "count", "outputs", "condition"],
)
def test_a_bad_subgraph_is_refused(model, reason):
    with pytest.raises(tw.Error, match=reason):
        tw.compile(model)


def test_loops_that_nest_too_deeply_to_read_are_refused(monkeypatch):
    monkeypatch.setattr("tilewright.onnx.scope.MOST_NODES", 500)
    with pytest.raises(tw.Error, match="nest fewer loops"):
        tw.compile(nested(20))


def test_an_endless_loop_keeps_no_memory_and_stops_on_ctrl_c():
    model = tw.compile(counting([node("Neg", ["a"], ["b"])], ["b"]))
    x = np.ones((100, 3), "float32")
    tracemalloc.start()
    try:
        model.run({"x": x, "turns": np.array(3000)})
        assert tracemalloc.get_traced_memory()[1] < 100 * x.nbytes
    finally:
        tracemalloc.stop()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            model.run({"x": x, "turns": np.array(2**62)})
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_close(model.run({"x": x, "turns": np.array(3)})["y0"], -x)


def test_runs_may_overlap(target, rng):
    model = tw.compile(counting([node("Concat", ["a", "x"], ["b"], axis=0)], ["b"]), target)
    runs = [{"x": random_array(rng, (1 + n % 3, 3)), "turns": np.array(n)} for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for turns, (feeds, got) in enumerate(zip(runs, pool.map(model.run, runs), strict=True)):
            assert_close(got["y0"], np.tile(feeds["x"], (turns + 1, 1)))


def test_a_cache_hit_needs_no_compiler(tmp_path):
    onnx.save(model := decoder(), path := tmp_path / "decoder.onnx")
    tw.compile(path)
    script = """
        import sys, numpy as np, tilewright as tw
        print(tw.compile(sys.argv[1]).run({"prompt": np.array([[3]]), "most": np.array(6)})["tokens"].tolist())
        assert not [name for name in sys.modules if name.startswith(("onnx", "tilewright.onnx", "tilewright.graph"))]
    """
    want = run_onnxruntime(model, {"prompt": np.array([[3]]), "most": np.array(6)})[0]
    assert run_python(script, path).strip() == str(want.tolist())


def test_a_profile_sums_each_kernel_over_the_iterations():
    model = tw.compile(counting([node("Neg", ["a"], ["b"], "minus")], ["b"]))
    for turns in (9, 0):
        times = model.profile({"x": np.ones((2, 3), "float32"), "turns": np.array(turns)})
        assert [time.seconds > 0 for time in times if time.label == "node 'minus' (Neg)"] == [True] * (turns > 0)


def test_a_growing_loop_keeps_its_memory_for_the_next_run(monkeypatch, rng):
    source = growing(["turns", "yes"], limit=40)
    model = tw.compile(source)
    feeds = {"x": random_array(rng, (1, 5)), "turns": np.array(30)}
    model.run(feeds)
    model.run(feeds)  # The carried buffers have changed places, and the other one has now grown too.
    monkeypatch.setattr(native._NativeFrame, "reallocate", lambda *_: pytest.fail("it asks for more than its outputs"))
    for got, want in zip(model.run(feeds).values(), run_onnxruntime(source, feeds), strict=True):
        assert_close(got, want)


def exported(model, folder):
    tw.export(model, folder)
    return tw.load(folder)


def test_an_export_runs_its_loops_in_native_code(tmp_path, rng):
    assert_swaps(exported(swapping(), tmp_path / "swap"), rng)
    feeds = {"prompt": np.array([[5, 1, 4]]), "most": np.array(12)}
    results = exported(decoder(), tmp_path / "decoder").run(feeds)
    for got, want in zip(results.values(), run_onnxruntime(decoder(), feeds), strict=True):
        assert_close(got, want)
    reasons = ["'pick'.*out of range", "'add'.*do not broadcast", "keep one shape", "runtimes disagree"]
    for number, model in enumerate([*failing().values(), growing(["turns", ""])]):
        x = np.ones((1 if number == 3 else 2, 3), "float32")
        with pytest.raises(tw.Error, match=reasons[number]):
            exported(model, tmp_path / str(number)).run({"x": x, "turns": np.array(9)})


@pytest.mark.seeds(4, 60)
def test_random_nests_run_as_in_onnx_runtime(target, seed):
    rng = np.random.default_rng(seed)
    assert_as_onnxruntime(random_flow(rng), target, *random_flow_feeds(rng))


@pytest.mark.seeds(2, 40)
def test_random_nests_are_exported(seed, tmp_path):
    rng = np.random.default_rng(100 + seed)
    ours = exported(model := random_flow(rng), tmp_path / "model")
    for feeds in random_flow_feeds(rng):
        for got, want in zip(ours.run(feeds).values(), run_onnxruntime(model, feeds), strict=True):
            assert_close(got, want)


def scanning(shape):
    nodes = [node("Mul", ["p", "q"], ["term"]), node("Add", ["sum", "term"], ["next"]), node("Neg", ["next"], ["out"])]
    body = graph(nodes, dict.fromkeys(["sum", "p", "q"], FLOAT), dict.fromkeys(["next", "out"], FLOAT))
    ways = {"scan_input_axes": [1, -1], "scan_input_directions": [0, 1], "scan_output_axes": [-1]}
    scan = node(
        "Scan", ["first", "x", "x"], ["y", "z"], body=body, num_scan_inputs=2, scan_output_directions=[1], **ways
    )
    return onnx_model([scan], {"first": shape[:1], "x": shape}, ["y", "z"])


def test_scan_walks_any_axis_either_way(target, rng):
    first = random_array(rng, (3,))
    assert_as_onnxruntime(scanning(("n", 5)), target, {"first": first, "x": random_array(rng, (3, 5))})
    last, steps = tw.compile(scanning((3, 0)), target).run({"first": first, "x": np.zeros((3, 0), "float32")}).values()
    assert_close(last, first)
    assert steps.shape == (3, 0)


def test_scan_takes_an_open_length(target, rng):
    model, first = scanning((3, "n")), random_array(rng, (3,))
    assert_as_onnxruntime(model, target, *({"first": first, "x": random_array(rng, (3, n))} for n in (1, 7)))
    assert tw.compile(model, target).run({"first": first, "x": np.zeros((3, 0), "float32")})["z"].shape == (3, 0)


def test_scan_checks_that_its_inputs_have_one_length():
    body = graph([node("Add", ["p", "q"], ["r"])], {"p": FLOAT, "q": FLOAT}, {"r": FLOAT})
    scan = node("Scan", ["a", "b"], ["y"], "scan", body=body, num_scan_inputs=2)
    model, x = tw.compile(onnx_model([scan], {"a": (3,), "b": ("n",)})), np.arange(4, dtype="float32")
    assert_close(model.run({"a": x[:3], "b": x[1:]})["y"], x[:3] + x[1:])
    with pytest.raises(tw.Error, match=r"'scan' \(Scan\).*must have one length"):
        model.run({"a": x[:3], "b": x})
