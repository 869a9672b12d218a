"""A model in 16-bit floats rounds once for each operator, wherever its activations are kept."""

import numpy as np
import pytest

import tilewright as tw
from support import assert_close
from tilewright import ops
from tilewright.compiler.pipeline import compile_with_report
from tilewright.compiler.steering import Steering
from tilewright.dispatch import plugins
from tilewright.runtime.options import Options


def residual_layers(x, weights):
    for w in weights:
        x = ops.add(ops.clip(ops.dense(x, tw.constant(w)), -900, 700), x)
    return x


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_each_operator_rounds_once(cpu, rng, dtype):
    """The numbers are whole, so every sum is exact in float32 and only the rounding to 16 bits can differ."""
    narrow = tw.DType(dtype).numpy
    data = rng.integers(-3000, 3000, (9, 70)).astype("f").astype(narrow)
    weights = [
        (rng.integers(-1, 2, (70, 70)) * (rng.random((70, 70)) < 0.05)).astype("f").astype(narrow) for _ in "abc"
    ]
    want = data
    for w in weights:
        product = (want.astype("f") @ w.astype("f").T).astype(narrow)
        clipped = np.clip(product.astype("f"), *np.float32([-900, 700]).astype(narrow).astype("f"))
        want = (clipped + want.astype("f")).astype(narrow)
    x = tw.placeholder(data.shape, dtype)
    assert_close(tw.build([x], residual_layers(x, weights), cpu)(data), want, 0)


def test_a_product_on_a_cpu_is_given_float32_by_the_kernel_before_it():
    x = tw.placeholder((9, 70), "float16")
    graph = tw.Graph([x], residual_layers(x, [np.full((70, 70), n, "f2") for n in range(3)]))
    report = compile_with_report(graph, *plugins.installed().resolve(Options("cpu", 2)), Steering())
    assert [kernel.group.result.dtype for kernel in report.kernels] == ["float32", "float32", "float16"]
