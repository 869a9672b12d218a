"""Builds models from nodes of ONNX Runtime's own operators, and compares our results with ONNX Runtime's."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tilewright as tw
from support import assert_close, run_onnxruntime

DEFAULT_DOMAIN = {
    "Affine", "Crop", "DynamicSlice", "ImageScaler", "LayerNormalization", "ParametricSoftplus", "Scale", "ScaledTanh",
    "SimplifiedLayerNormalization",
}  # fmt: skip


@dataclass
class Fed:
    """An input of the model. Each word of `shape` is a number, or arithmetic on the open sizes of a run."""

    shape: str
    dtype: str = "float"
    values: Callable | None = None
    """Takes the open sizes by name. Without it, floats are random, and integers are mostly 1 and otherwise 0."""

    def array(self, rng, sizes, floats):
        shape = [eval(word, {}, dict(sizes)) for word in self.shape.split()]
        dtype = floats if self.dtype == "float" else self.dtype
        if self.values is not None:
            return np.array(np.broadcast_to(self.values(**sizes), shape), dtype)
        return (rng.standard_normal(shape) if self.dtype.startswith("float") else rng.random(shape) < 0.7).astype(dtype)


def integers(shape, values=None):
    return Fed(shape, "int32", values)


def stored(*shape, scale=1.0):
    """Random weights. They are float64 here, and take the float type of the model that they are put in."""
    return np.random.default_rng(shape).standard_normal(shape) * scale


class Case:
    """One node. An input is a `Fed`, the shape of one, an array to store in the model, or None to leave it out.

    `outputs` has a character for each output: "-" omits it, "f" declares it as a float, and "y" declares no type.
    """

    def __init__(self, op, *inputs, outputs="y", **attributes):
        self.op = op
        self.inputs = [Fed(x) if isinstance(x, str) else x for x in inputs]
        self.outputs = outputs
        self.attributes = attributes


def model_of(cases, floats="float32", opset=17):
    """Return a model in which the nodes stand side by side, and the `Fed` of each of its inputs."""
    nodes = []
    fed = {}
    weights = []
    outputs = []
    float_type = helper.np_dtype_to_tensor_dtype(np.dtype(floats))
    for name, case in cases.items():
        reads = ["" if x is None else f"{name}/in{n}" for n, x in enumerate(case.inputs)]
        for read, x in zip(reads, case.inputs, strict=True):
            if isinstance(x, Fed):
                fed[read] = x
            elif x is not None:
                weights.append(numpy_helper.from_array(x.astype(floats) if x.dtype == "float64" else x, read))
        writes = ["" if kind == "-" else f"{name}/out{n}" for n, kind in enumerate(case.outputs)]
        for write, kind in zip(writes, case.outputs, strict=True):
            if kind == "f":
                outputs.append(helper.make_tensor_value_info(write, float_type, None))
            elif kind == "y":
                outputs.append(helper.make_empty_tensor_value_info(write))
        domain = "" if case.op in DEFAULT_DOMAIN else "com.microsoft"
        nodes.append(helper.make_node(case.op, reads, writes, name, domain=domain, **case.attributes))
    inputs = [
        helper.make_tensor_value_info(
            name,
            float_type if x.dtype == "float" else helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)),
            [int(word) if word.isdigit() else word for word in x.shape.split()],
        )
        for name, x in fed.items()
    ]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "cases", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=9), fed


def feeds_for(fed, sizes, floats="float32"):
    rng = np.random.default_rng(0)
    return {name: x.array(rng, sizes, floats) for name, x in fed.items()}


def assert_agrees(model: onnx.ModelProto, runs, target, tolerance=1e-4):
    """Compile the model once, and compare its outputs with ONNX Runtime's for each of these feeds."""
    compiled = tw.compile(model, target)
    for feeds in runs:
        results = compiled.run(feeds)
        for (name, got), want in zip(results.items(), run_onnxruntime(model, feeds), strict=True):
            assert_close(got, want, tolerance, f"{name}, for {[x.shape for x in feeds.values()][:4]}")
    return compiled


def assert_cases_agree(cases, runs, target, floats="float32", opset=17):
    """`runs` holds the open sizes of each run."""
    model, fed = model_of(cases, floats, opset)
    tolerance = 1e-2 if floats == "float16" else 1e-4
    return assert_agrees(model, [feeds_for(fed, sizes, floats) for sizes in runs], target, tolerance)
