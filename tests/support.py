"""What the tests share: fenced arrays, comparisons, and small ONNX models."""

import contextlib
import os
import platform
import re
import runpy
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tilewright as tw
from tilewright.compiler import choosing
from tilewright.compiler.pipeline import compile_graph
from tilewright.ir import expr
from tilewright.ir.kernel import Store
from tilewright.runtime.jit import host_processor
from tilewright.runtime.options import Options
from tilewright.testing.draw import random_array
from tilewright.testing.guards import fenced

ROOT = Path(__file__).parents[1]
CPU_TARGETS = ["cpu"]
if platform.machine() == "x86_64":
    CPU_TARGETS += ["cpu:x86-64", *(["cpu:x86-64-v3"] if "avx2" in host_processor()[2] else [])]


def assert_close(got, want, tolerance=1e-4, message=""):
    want = np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype), message
    if want.dtype.kind in "iub":
        np.testing.assert_array_equal(got, want, err_msg=message)
    else:
        np.testing.assert_allclose(got.astype(float), want.astype(float), tolerance, tolerance, err_msg=message)


def assert_gives(kernel, arrays, want, tolerance=1e-4, message="", rounds=2):
    """Run with every buffer fenced at its end, then at its start, into outputs that start out wrong."""
    wants = [np.asarray(part) for part in (want if isinstance(want, tuple) else [want])]
    for at_start in (False, True)[:rounds]:
        outs = [fenced(np.full(part.shape, 77).astype(part.dtype), at_start) for part in wants]
        kernel(*(fenced(array, at_start) for array in arrays), out=outs)
        for got, part in zip(outs, wants, strict=True):
            assert_close(got, part, tolerance, message)


def assert_matches_reference(inputs, outputs, arrays, target="cpu", tolerance=1e-4, **options):
    want = tw.build(inputs, outputs, "reference")(*arrays)
    assert_gives(tw.build(inputs, outputs, target, threads=2, **options), arrays, want, tolerance, str(options))


def pick(rng, *options):
    return options[rng.integers(len(options))]


@contextlib.contextmanager
def configs(rng=None):
    """Collects the config of each template and rule that is used, by its name. With `rng`, they are drawn at random."""
    used, configure = {}, choosing.configure

    def draw(owner, knobs, chosen):
        drawn = {} if rng is None else {name: pick(rng, *knob.values) for name, knob in knobs.items()}
        used[owner.split("'")[1]] = config = configure(owner, knobs, {**drawn, **chosen})
        return config

    with mock.patch.object(choosing, "configure", draw):
        yield used


def overrunning(codegen, argument, offset):
    """A code generator whose first kernel ends by storing to one of its arguments, at `offset(its size)`."""

    def compile(kernels, count, target):
        first, *others = kernels
        buffer = first.arguments[argument]
        stray = Store((expr.load(buffer, [offset(buffer.size)]),), (expr.const(1, buffer.dtype),))
        return codegen.compile([replace(first, body=(*first.body, stray)), *others], count, target)

    return mock.Mock(wraps=codegen, loader=codegen.loader, compile=compile)


def distance(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def tokens(rng, batch, length):
    mask = np.arange(length) <= rng.integers(length, size=(batch, 1))
    ids = rng.integers(0, 30522, mask.shape)
    return {"input_ids": ids, "attention_mask": mask.astype(int), "token_type_ids": mask * 1}


def compiled(inputs, outputs, target="cpu", device=None):
    """The artifact of a graph, for a look at its plan."""
    return compile_graph(tw.Graph(inputs, outputs), Options(target, 2, device))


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
    """ONNX's own evaluator answers for MatMulInteger: without VNNI, ONNX Runtime saturates sums of uint8 times int8."""
    import onnxruntime

    if any(node.op_type == "MatMulInteger" for node in model.graph.node):
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(model).run(None, feeds)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def standard_converters():
    """The converters without those of ONNX Runtime's own operators, which are loaded only when a model needs them."""
    from tilewright.onnx import CONVERTERS

    return {op: each for op, each in CONVERTERS.items() if ".microsoft." not in f"{each.__module__} .{op}"}


def run_python(script, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def modules_after_a_cpu_compile(*, only_built_in=False):
    """The names of the modules that a new process holds once it has compiled and run a small ONNX model."""
    script = """
        import importlib.metadata, sys
        import numpy as np
        import tilewright as tw
        from tilewright.dispatch import plugins

        if sys.argv[1] == "True":
            points = importlib.metadata.entry_points(group="tilewright")
            catalogue = plugins.load(point for point in points if point.module.startswith("tilewright."))
            plugins.installed = lambda: catalogue
        tw.compile(bytes.fromhex(sys.argv[2])).run({"x": np.ones((2, 3), "float32")})
        print(*sys.modules)
    """
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    model = onnx_model([node], {"x": (2, 3)}, weights={"w": np.ones((3, 4), "float32")})
    with tempfile.TemporaryDirectory() as empty_cache:
        environment = os.environ | {"TILEWRIGHT_CACHE_DIR": empty_cache}
        return run_python(script, only_built_in, model.SerializeToString().hex(), env=environment).split()


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def write_demo_model(folder):
    """As the README does, for the code in the docs."""
    (folder / "build").mkdir()
    (folder / "build/resnet18.onnx").write_bytes(
        runpy.run_path(ROOT / "examples/resnet18.py")["resnet18"]().SerializeToString()
    )
