"""What the tests share: fenced arrays, comparisons, and small ONNX models."""

import ctypes
import mmap
import platform
import subprocess
import sys
import textwrap

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tilewright as tw
from tilewright.dispatch import plugins
from tilewright.dispatch.template import Workload
from tilewright.runtime.jit import host_processor

CPU_TARGETS = ["cpu"]
if platform.machine() == "x86_64":
    CPU_TARGETS += ["cpu:x86-64", *(["cpu:x86-64-v3"] if host_processor()[2].get("avx2") else [])]

_libc = ctypes.CDLL(None)


def fenced(array, at_start=False):
    """A copy that touches an unreadable page, so that a stray access past that end crashes the test."""
    array, page = np.asarray(array), mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    block = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for fence in (0, page + room):
        assert _libc.mprotect(ctypes.c_void_p(block.ctypes.data + fence), page, 0) == 0
    first = page if at_start else page + room - array.nbytes
    copy = block[first : first + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def random_array(rng, shape, dtype="float32"):
    dtype = tw.DType(dtype).numpy
    if dtype.kind in "iub":
        return rng.integers(-9 if dtype.kind == "i" else 0, 2 if dtype == "bool" else 10, shape).astype(dtype)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def assert_close(got, want, tolerance=1e-4, message=""):
    want = np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype), message
    if want.dtype.kind in "iub":
        np.testing.assert_array_equal(got, want, err_msg=message)
    else:
        np.testing.assert_allclose(got.astype(float), want.astype(float), tolerance, tolerance, err_msg=message)


def assert_gives(kernel, arrays, want, tolerance=1e-4, message=""):
    """Run with every buffer fenced at its end, then at its start, into outputs that start out wrong."""
    wants = [np.asarray(part) for part in (want if isinstance(want, tuple) else [want])]
    for at_start in (False, True):
        outs = [fenced(np.full(part.shape, 77).astype(part.dtype), at_start) for part in wants]
        kernel(*(fenced(array, at_start) for array in arrays), out=outs)
        for got, part in zip(outs, wants, strict=True):
            assert_close(got, part, tolerance, message)


def assert_matches_reference(inputs, outputs, arrays, target="cpu", tolerance=1e-4, **options):
    want = tw.build(inputs, outputs, "reference")(*arrays)
    assert_gives(tw.build(inputs, outputs, target, threads=2, **options), arrays, want, tolerance, str(options))


def pick(rng, *options):
    return options[rng.integers(len(options))]


def random_config(rng, result, target, name):
    """A value for each knob that the named template has for the call that made `result`."""
    registry, call = plugins.installed(), result.call
    work = Workload(call, call.inputs, (False,) * len(call.inputs), registry.resolve(target, 2)[1])
    template = registry.choose_template(work, name)
    if layouts := template.layouts(work):
        layout = call.attrs["layout"]
        data = tw.ops.transpose(call.inputs[0], [layout.index(letter) for letter in layouts["layout"]])
        call = call.apply([data, *call.inputs[1:]], **layouts).call
        work = Workload(call, call.inputs, work.constant, work.target)
    return {knob: pick(rng, *choice.values) for knob, choice in template.knobs(work).items()}


def onnx_model(nodes, inputs, outputs=("y",), weights=None, opset=17):
    """`inputs` maps each name to an example array, or to a shape of float32."""
    infos = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        if isinstance(x, np.ndarray)
        else helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x)
        for name, x in inputs.items()
    ]
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", infos, [helper.make_empty_tensor_value_info(n) for n in outputs], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def small_network(shape=(1, 8, 20, 20), seed=0):
    """conv, relu, conv, global pool: enough work to use the thread pool."""
    rng = np.random.default_rng(seed)
    nodes = [
        helper.make_node("Conv", ["x", "w1"], ["a"], "first", pads=[1] * 4),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "w2"], ["c"], "second"),
        helper.make_node("GlobalAveragePool", ["c"], ["y"]),
    ]
    weights = {"w1": random_array(rng, (24, 8, 3, 3)) / 8, "w2": random_array(rng, (10, 24, 3, 3)) / 8}
    return onnx_model(nodes, {"x": shape}, weights=weights)


def run_onnxruntime(model, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def run_python(script, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
