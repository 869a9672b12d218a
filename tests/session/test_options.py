"""Options that change results are honoured or refused, whether they are our objects or ONNX Runtime's."""

import contextlib

import numpy as np
import onnx
import onnxruntime
import pytest

import tilewright as tw
from session_models import SHIFT, W, X, serialised
from tilewright import onnxruntime as ours

BRANCHING = serialised("""
    branching (float[3] x, bool which) => (float[3] y) {
        y = If(which) <
            then_branch = g () => (float[3] a) <float[3] inner = {1, 2, 3}> { a = Add(x, inner) },
            else_branch = h () => (float[3] b) { b = Neg(x) }
        >
    }
""")


@pytest.fixture(params=["ours", "real", "patched"])
def module(request):
    """The real options are probed, unless they are made under the patch."""
    with tw.patch_onnxruntime() if request.param == "patched" else contextlib.nullcontext():
        yield ours if request.param == "ours" else onnxruntime


def with_external_weights(folder):
    model = onnx.load_from_string(SHIFT)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(W, "w"))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    return (folder / "m.onnx").read_bytes()


def test_our_options_have_onnx_runtimes_members_and_defaults():
    for kind in ("SessionOptions", "RunOptions"):
        mine = getattr(ours, kind)()
        theirs = getattr(onnxruntime, kind)()
        for name in dir(mine):
            if not name.startswith("_") and name != "additions" and not callable(value := getattr(mine, name)):
                want = getattr(theirs, name)
                assert value == getattr(want, "value", want), name


def test_threads_and_entries(module):
    options = module.SessionOptions()
    options.intra_op_num_threads = 3
    options.graph_optimization_level = module.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = tw.InferenceSession(SHIFT, options)
    assert session._model.threads == 3
    assert session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(RuntimeError, match="absent"):
        options.get_session_config_entry("absent")


def test_free_dimensions_are_fixed_by_name_and_by_denotation(module):
    model = onnx.load_from_string(serialised("g (float[n, ?, k] x) => (float[n, ?, k] y) { y = Relu(x) }"))
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    options = module.SessionOptions()
    options.add_free_dimension_override_by_name("n", 1)
    options.add_free_dimension_override_by_name("not in the model", 9)
    options.add_free_dimension_override_by_denotation("data_channel", 2)
    session = tw.InferenceSession(model, options)
    assert [each.shape for each in (*session.get_inputs(), *session.get_outputs())] == [[1, 2, "k"]] * 2
    np.testing.assert_array_equal(session.run(None, {"x": X[None]})[0], X[None])
    with pytest.raises(tw.Error, match="input 'x'"):
        session.run(None, {"x": np.stack([X, X])})


def test_added_initializers_take_the_place_of_the_files(module):
    for scale in (10, 20):  # The second must not find the first in the cache.
        options = module.SessionOptions()
        value = module.OrtValue.ortvalue_from_numpy(W * scale)
        for name in ("w", "inner"):
            options.add_initializer(name, value)
        np.testing.assert_array_equal(tw.InferenceSession(SHIFT, options).run(["y"], {"x": X})[0], X + W * scale)
    np.testing.assert_array_equal(tw.InferenceSession(BRANCHING, options).run(None, {"x": W, "which": True})[0], W * 21)


def test_external_weights_for_a_model_that_is_given_as_bytes(module, request, tmp_path):
    model = with_external_weights(tmp_path)
    value = module.OrtValue.ortvalue_from_numpy(W * 10)
    data = (W * 3).tobytes()
    folder = ("session.model_external_initializers_file_folder_path", str(tmp_path))
    for method, arguments, want, is_readable in [
        ("add_session_config_entry", folder, W, True),
        ("add_external_initializers", (["w"], [value]), W * 10, False),
        ("add_external_initializers_from_files_in_memory", (["w.bin"], [data], [len(data)]), W * 3, False),
    ]:
        options = module.SessionOptions()
        getattr(options, method)(*arguments)
        if is_readable or request.node.callspec.id != "real":
            np.testing.assert_array_equal(tw.InferenceSession(model, options).run(["y"], {"x": X})[0], X + want)
        else:
            with pytest.raises(tw.Error, match=r"cannot be read back|pass the model's path"):
                tw.InferenceSession(model, options)


def test_what_cannot_be_honoured_is_an_error(module, tmp_path):
    for change, message in [
        (lambda x: setattr(x, "optimized_model_filepath", str(tmp_path / "out.onnx")), "no optimised ONNX file"),
        (lambda x: x.add_session_config_entry("ep.context_enable", "1"), "use tw.export"),
        (lambda x: x.add_session_config_entry("session.disable_cpu_ep_fallback", "1"), "no other provider"),
    ]:
        change(options := module.SessionOptions())
        with pytest.raises(tw.Error, match=message):
            tw.InferenceSession(SHIFT, options)
    assert not (tmp_path / "out.onnx").exists()


def test_a_library_of_custom_operators_is_an_error():
    options = ours.SessionOptions()
    options.register_custom_ops_library("libmine.so")
    with pytest.raises(tw.Error, match=r"custom operators of libmine\.so"):
        tw.InferenceSession(SHIFT, options)


def test_a_terminated_run_is_an_error(module):
    session = tw.InferenceSession(SHIFT)
    options = module.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    options.terminate = True
    with pytest.raises(tw.Error, match="terminate flag"):
        session.run(None, {"x": X}, options)
    options.terminate = False
    np.testing.assert_array_equal(session.run(["y"], {"x": X}, options)[0], X + W)
