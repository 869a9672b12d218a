"""I/O binding and `OrtValue`."""

import gc

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from session_models import SHIFT, W, X
from tilewright import onnxruntime as ours


@pytest.fixture
def session():
    return tw.InferenceSession(SHIFT)


def at(array, element_type=np.float32):
    return "cpu", 0, element_type, array.shape, array.ctypes.data


@pytest.mark.parametrize("engine", [tw, onnxruntime])
def test_bound_memory_is_read_and_written_at_each_run(engine):
    session = engine.InferenceSession(SHIFT)
    x = X.copy()
    y = np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", *at(x))
    binding.bind_output("z")
    binding.bind_output("y", *at(y, onnx.TensorProto.FLOAT))
    assert [value.has_value() for value in binding.get_outputs()] == [False, True]
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        assert_array_equal(y, x + W)
        assert_array_equal(binding.copy_outputs_to_cpu()[0], x.T)
        assert binding.get_outputs()[1].data_ptr() == y.ctypes.data
    binding.clear_binding_outputs()
    binding.bind_output("z")
    binding.bind_cpu_input("x", X[:1])
    session.run_with_iobinding(binding)
    assert [value.numpy().tolist() for value in binding.get_outputs()] == [X[:1].T.tolist()]
    assert_array_equal(y, x + W)


@pytest.mark.parametrize("module", [ours, onnxruntime])
def test_an_output_may_be_bound_to_an_inputs_memory(session, module):
    start = np.arange(9, dtype=np.float32).reshape(3, 3)
    value = module.OrtValue.ortvalue_from_numpy(start.copy())
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("z", value)
    binding.bind_output("y")
    del value  # The binding keeps it alive.
    gc.collect(0)
    session.run_with_iobinding(binding)
    transposed, shifted = binding.copy_outputs_to_cpu()
    assert_array_equal(transposed, start.T)
    assert_array_equal(shifted, start + W)
    session.run_with_iobinding(binding)
    assert_array_equal(binding.copy_outputs_to_cpu()[0], start)


def test_an_empty_tensor_needs_no_memory(session):
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, (0, 3), 0)
    binding.bind_output("y", "cpu", 0, np.float32, (0, 3), 0)
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].shape() == [0, 3]


def test_bad_bindings_are_refused_before_anything_is_written(session):
    x = X.copy()
    small = np.zeros(5, np.float32)
    binding = session.io_binding()
    binding.bind_input("x", *at(x))

    def run_with(*output):
        binding.bind_output("z", *output)
        session.run_with_iobinding(binding)

    for call, message in [
        (lambda: session.run_with_iobinding(binding), "no output is bound"),
        (lambda: binding.bind_cpu_input("q", x), "no input 'q'"),
        (lambda: binding.bind_output("q"), "no output 'q'"),
        (lambda: binding.bind_output("y", "dml"), "must be 'cpu' or 'cuda'"),
        (lambda: binding.bind_output("y", buffer_ptr=x.ctypes.data), "needs a type and a shape"),
        (lambda: binding.bind_input("x", "cpu", 0, np.float32, (2, 3), 0), "is null"),
        (lambda: binding.bind_input("x", "cpu", 0, np.float32, (-2, 3), 8), "negative size"),
        (lambda: binding.bind_input("x", *at(x, onnx.TensorProto.STRING)), "not an element type"),
        (lambda: run_with(*at(small)), r"must be float32\[3, 2\]"),
        (lambda: run_with(*at(x)), "does not fit"),
        (lambda: run_with("cuda"), "cannot leave outputs on its device"),
    ]:
        with pytest.raises(tw.Error, match=message):
            call()
    assert_array_equal(x, X)
    assert not small.any()


def test_values_go_in_and_come_out(session):
    (value,) = session.run_with_ort_values(["y"], {"x": ours.OrtValue.ortvalue_from_numpy(X)})
    assert isinstance(value, onnxruntime.OrtValue)  # So it can be passed on to the real package.
    assert_array_equal(session.run_with_ort_values(None, {"x": value})[0].numpy(), X + 2 * W)


def test_our_value_answers_as_onnx_runtimes_does():
    def answers(kind):
        array = X.copy()
        value = kind.ortvalue_from_numpy(array)
        value.update_inplace(X + 1)
        narrow = kind.ortvalue_from_numpy_with_onnx_type(np.ones(4, np.uint16), onnx.TensorProto.BFLOAT16)
        made = kind.ortvalue_from_shape_and_type([2, 5], np.int64)
        calls = ("shape", "data_type", "element_type", "device_name", "tensor_size_in_bytes", "is_tensor", "has_value")
        found = [getattr(each, call)() for each in (value, narrow, made) for call in calls]
        return [*found, array.tolist(), value.data_ptr() == array.ctypes.data, np.from_dlpack(value).tolist()]

    assert answers(ours.OrtValue) == answers(onnxruntime.OrtValue)
    assert ours.OrtValue.ortvalue_from_shape_and_type([1], ml_dtypes.bfloat16).data_type() == "tensor(bfloat16)"
    with pytest.raises(tw.Error, match="cannot be updated from"):
        ours.OrtValue.ortvalue_from_numpy(X.copy()).update_inplace(W)
    with pytest.raises(tw.Error, match="cannot make an OrtValue on 'cuda'"):
        ours.OrtValue.ortvalue_from_numpy(X, "cuda")
