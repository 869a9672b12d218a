"""A session describes, takes and returns what ONNX Runtime's does."""

import inspect
import json
import pickle
import queue
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as real_errors

import tilewright as tw
from session_models import REFUSED, SHIFT, W, X, serialised
from support import run_python
from tilewright import onnxruntime as ours

CPU = "CPUExecutionProvider"
DESCRIBED = serialised("""
    described (float[n, ?, 3] x, int64 rate, bool[2] flags, float[3] w = {1, 2, 3})
    => (float[m, k, j] sum, float[] unranked, float[?, ?, ?] unnamed, int64 twice, bool[2] negated) {
        sum = Add(x, w)
        unranked = Relu(x)
        unnamed = Neg(x)
        twice = Add(rate, rate)
        negated = Not(flags)
    }
""")


def assert_same(got, want):
    for one, other in zip(got, want, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


@pytest.mark.parametrize("kind", ["InferenceSession", "IOBinding"])
def test_the_methods_have_onnx_runtimes_parameters(kind):
    theirs = inspect.getmembers(getattr(onnxruntime, kind), inspect.isfunction)
    for name, method in theirs:
        if hasattr(getattr(ours, kind), name) and not name.startswith("_"):
            mine = getattr(getattr(ours, kind), name)
            assert [*inspect.signature(mine).parameters] == [*inspect.signature(method).parameters], name


def test_it_describes_a_file_as_onnx_runtime_does(tmp_path):
    model = onnx.load_from_string(DESCRIBED)
    model.producer_name = "a test"
    model.domain = "org.example"
    model.doc_string = "of the model"
    model.graph.doc_string = "of the graph"
    model.model_version = 7
    onnx.helper.set_model_props(model, {"character": "a\n字\n" * 9000, "empty": ""})
    onnx.save(model, path := tmp_path / "model.onnx")
    for source in (path, SHIFT):
        mine = tw.InferenceSession(source)
        theirs = onnxruntime.InferenceSession(source, providers=[CPU])
        mine.get_inputs()[0].shape[0] = "changed by a caller"
        for call in ("get_inputs", "get_outputs", "get_overridable_initializers"):
            assert [*map(str, getattr(mine, call)())] == [*map(str, getattr(theirs, call)())]
        for name, value in vars(mine.get_modelmeta()).items():
            assert value == getattr(theirs.get_modelmeta(), name), name
        assert (mine._model_path, mine._model_bytes) == (theirs._model_path, theirs._model_bytes)
        assert mine.get_provider_options() == theirs.get_provider_options()


def test_a_cached_start_imports_neither_onnx_nor_the_compiler(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(SHIFT)
    tw.InferenceSession(path)
    script = """
        import sys
        import tilewright as tw
        session = tw.InferenceSession(sys.argv[1])
        print(session.get_modelmeta().graph_name, *sys.modules)
    """
    name, *modules = run_python(script, path).split()
    assert name == "shift"
    assert not {"onnx", "onnxruntime", "google.protobuf", "rich", "tilewright.onnx", "tilewright.graph"} & {*modules}


def test_it_takes_lists_numbers_and_values_as_feeds():
    mine = tw.InferenceSession(DESCRIBED)
    arrays = {"x": X[None], "rate": np.array(8), "flags": np.array([True, False])}
    want = onnxruntime.InferenceSession(DESCRIBED).run(None, arrays)
    for feeds in (
        {"x": X[None].tolist(), "rate": 8, "flags": (1, 0)},
        {"x": [X], "rate": np.int32(8), "flags": [True, False]},
        {**arrays, "rate": np.array([8])},
        {name: ours.OrtValue.ortvalue_from_numpy(x) for name, x in arrays.items()},
        {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in arrays.items()},
    ):
        assert_same(mine.run([], feeds), want)
    assert_same(mine.run(["twice", "sum", "twice"], arrays), [want[3], want[0], want[3]])
    assert_same(mine.run(["sum"], {**arrays, "w": [0, 0, 0]}), [X[None]])
    with pytest.raises(tw.Error, match=r"input 'x' is not a tensor\(float\)"):
        mine.run(None, {**arrays, "x": [[1], [2, 3]]})


def test_a_list_is_a_sequence_where_the_file_declares_one():
    model = serialised("""
        g (seq(float[n]) parts, optional(float[3]) extra) => (float[?] joined, bool has) {
            joined = ConcatFromSequence<axis = 0>(parts)
            has = OptionalHasElement(extra)
        }
    """)
    mine = tw.InferenceSession(model)
    theirs = onnxruntime.InferenceSession(model)
    assert [*map(str, mine.get_inputs())] == [*map(str, theirs.get_inputs())]
    assert_same(mine.run(None, {"parts": [W, [1, 2]]}), theirs.run(None, {"parts": [W, W[:2]]}))


def test_it_takes_a_graph():
    x = tw.placeholder((tw.dim("n"), 3), "float32", "x")
    session = tw.InferenceSession(tw.Graph({"x": x}, {"y": tw.ops.relu(x)}), target="reference")
    assert session.get_outputs() == [("y", "tensor(float)", ["n", 3])]
    assert_same(session.run(None, {"x": [[-1, 0, 2]]}), [np.float32([[0, 0, 2]])])


def test_errors_are_ours_and_also_onnx_runtimes(tmp_path):
    session = tw.InferenceSession(SHIFT)
    for call, kind, message in [
        (lambda: session.run(["q"], {"x": X}), real_errors.InvalidArgument, "no output 'q'; its outputs are y, z"),
        (lambda: session.run(None, {}), ValueError, "input 'x' is missing"),
        (lambda: session.run(None, {"x": X.astype(float)}), real_errors.InvalidArgument, "must be float32"),
        (lambda: tw.InferenceSession(REFUSED), real_errors.Fail, "Mystery"),
        (lambda: tw.InferenceSession(b"\xff" * 9), real_errors.Fail, "not an ONNX model"),
        (lambda: tw.InferenceSession(tmp_path / "none.onnx"), real_errors.NoSuchFile, "No such file"),
        (lambda: tw.InferenceSession(SHIFT, [CPU]), ValueError, "must be a SessionOptions"),
        (lambda: tw.InferenceSession(SHIFT, None, [CPU], []), ValueError, "a dict for each"),
        (lambda: tw.InferenceSession(SHIFT, None, [(CPU, 3)]), ValueError, "a name and a dict"),
    ]:
        with pytest.raises(tw.Error, match=message) as caught:
            call()
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), kind)


@pytest.mark.parametrize(
    ("providers", "skipped"),
    [
        (["AzureExecutionProvider", CPU], []),
        ([(CPU, {"arena_extend_strategy": "kSameAsRequested"})], []),
        (["CoreMLExecutionProvider"], ["CoreML"]),
        (["TensorrtExecutionProvider", ("CUDAExecutionProvider", {"device_id": 99}), CPU], ["Tensorrt", "CUDA"]),
    ],
)
def test_providers_that_are_not_available_are_skipped_with_a_warning(providers, skipped):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = tw.InferenceSession(SHIFT, providers=providers)
        session.set_providers(providers)
    assert [str(each.message).split("'")[1] for each in caught] == [f"{x}ExecutionProvider" for x in skipped * 2]
    assert session.get_providers() == [CPU]
    assert_same(session.run(["y"], {"x": X}), [X + W])


def test_keywords_go_to_compile_and_unknown_ones_are_ignored_with_a_warning():
    with pytest.warns(UserWarning, match="no option 'provider'"):
        session = tw.InferenceSession(SHIFT, provider=CPU, disabled_optimizers=["a"], target="reference")
    assert session._model.target == "reference"


def test_run_async_reports_results_and_errors():
    session = tw.InferenceSession(SHIFT)
    reports = queue.Queue()
    session.run_async(["y"], {"x": X}, lambda *report: reports.put(report), "mine")
    results, data, message = reports.get(timeout=60)
    assert_same(results, [X + W])
    assert (data, message) == ("mine", "")
    session.run_async(None, {"x": W}, lambda *report: reports.put(report), None)
    results, _, message = reports.get(timeout=60)
    assert results == []
    assert "input 'x'" in message


@pytest.mark.parametrize("module", [ours, onnxruntime])
def test_profiling_writes_a_trace(module, tmp_path):
    options = module.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "trace")
    session = tw.InferenceSession(SHIFT, options)
    assert_same(session.run(["y"], {"x": X}), [X + W])
    path = session.end_profiling()
    (written,) = tmp_path.glob("trace*")
    assert str(written) == path
    assert [event["cat"] for event in json.loads(written.read_text())] == ["Session", "Node", "Node"]
    assert session.get_profiling_start_time_ns() > 0
    assert session.end_profiling() == ""
