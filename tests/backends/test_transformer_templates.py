"""The templates and the rule that transformers lean on, against `reference`."""

import numpy as np
import pytest
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from support import assert_close, assert_gives, assert_matches_reference, compiled, configs, onnx_model, random_array
from tilewright import ops


def spelled_attention(q, k, v, mask):
    scores = ops.add(mask, ops.divide(ops.batch_matmul(q, k), tw.constant(2.5, "float32")))
    return scores, ops.batch_matmul(ops.softmax(scores), v, transpose_b=False)


def test_attention_is_gathered_unless_its_scores_are_wanted_or_its_template_declines(rng):
    inputs = [tw.placeholder(shape) for shape in [(2, 9, 8), (2, 11, 8), (2, 11, 5), (11,)]]
    shared = [inputs[0], tw.placeholder((1, 11, 8)), *inputs[2:]]
    scores, result = spelled_attention(*inputs)
    wider = [*inputs[:3], tw.placeholder((3, 1, 1, 11))]
    with_shared_keys, with_wider_mask = (
        ops.attention(q, ops.transpose(k, (0, 2, 1)), v, mask) for q, k, v, mask in (shared, wider)
    )
    cases = [(inputs, [result], 1), (inputs, [result, scores], 3), (shared, [with_shared_keys], 1)]
    for given, outputs, kernels in [*cases, (wider, [with_wider_mask], 3)]:
        assert len(compiled(given, outputs).plan.phases[0].steps) == kernels
        assert_matches_reference(given, outputs, [random_array(rng, x.shape) for x in given])


def test_a_nan_or_a_wholly_masked_row_spoils_only_its_own_results(cpu, rng):
    inputs = [tw.placeholder(shape) for shape in [(2, 9, 8), (2, 11, 8), (2, 11, 5), (9, 11)]]
    arrays = [random_array(rng, x.shape) for x in inputs]
    arrays[0][1, 8, 0], arrays[3][2] = np.nan, -np.inf
    result = spelled_attention(*inputs)[1]
    assert np.isnan(tw.build(inputs, result, cpu)(*arrays)).all(-1).sum() == 3
    assert_matches_reference(inputs, result, arrays, cpu)


def test_pytorchs_attention_is_one_kernel_and_drops_the_weights_that_are_nan(cpu, rng):
    q, k, v, mask = inputs = [tw.placeholder(shape) for shape in [(2, 9, 8), (2, 11, 8), (2, 11, 5), (9, 11)]]
    half, zero = tw.constant(0.5, "float32"), tw.constant(0, "float32")
    weights = ops.softmax(ops.add(ops.batch_matmul(ops.multiply(q, half), ops.multiply(k, half)), mask))
    result = ops.batch_matmul(ops.where(ops.not_equal(weights, weights), zero, weights), v, transpose_b=False)
    assert len(compiled(inputs, result).plan.phases[0].steps) == 1
    arrays = [random_array(rng, x.shape) for x in inputs]
    arrays[0][1, 8, 0], arrays[2][0, 3, 4], arrays[3][2], arrays[3][4, 0] = np.nan, np.nan, -np.inf, np.inf
    got = tw.build(inputs, result, cpu)(*arrays)
    assert not got[1, [2, 4, 8]].any()
    assert np.isnan(got).sum() == np.isnan(got[0, :, 4]).sum() == 9
    assert_matches_reference(inputs, result, arrays, cpu)


@pytest.mark.parametrize("heads", [4, 2])
def test_onnxs_attention_never_stores_its_scores(rng, heads):
    shapes = {"q": (2, 4, "n", 8), "k": (2, heads, "m", 8), "v": (2, heads, "m", 5), "mask": ("n", "m")}
    model = onnx_model([make_node("Attention", list(shapes), ["y"], is_causal=1)], shapes, opset=23)
    feeds = {name: random_array(rng, [{"n": 9, "m": 11}.get(n, n) for n in shape]) for name, shape in shapes.items()}
    feeds["mask"][3] = -np.inf
    with configs() as used:
        got = tw.compile(model).run(feeds)["y"]
    assert "cpu/flex_attention/fused" in used
    assert not got[:, :, 3].any()
    assert_close(got, ReferenceEvaluator(model).run(None, feeds)[0])


@pytest.mark.parametrize("template", ["pack", "nopack"])
def test_dense_serves_every_size_from_one_build(template, rng):
    x, w = tw.placeholder((tw.dim("m"), tw.dim("k"))), tw.placeholder((tw.dim("n"), tw.dim("k")))
    y = ops.dense(x, w)
    with configs(rng):
        kernel = tw.build([x, w], y, template=template)
    for m, k, n in [(1, 40, 50), (0, 3, 3), (3, 0, 3), (3, 3, 0), (1, 1, 1), *((m, 97, 67) for m in range(2, 18))]:
        a, b = random_array(rng, (m, k)), random_array(rng, (n, k))
        assert_gives(kernel, [a, b], a @ b.T)


def test_attention_of_a_single_query_is_a_variant_of_one_build(cpu, rng):
    queries, keys = tw.dim("queries"), tw.dim("keys")
    inputs = [tw.placeholder(shape) for shape in [(2, queries, 19), (2, keys, 19), (2, keys, 21), (keys,)]]
    kernel = tw.build(inputs, spelled_attention(*inputs)[1], cpu)
    for rows, columns in [(1, 1), (1, 83), (2, 83)]:
        q, k, v = (random_array(rng, shape) for shape in [(2, rows, 19), (2, columns, 19), (2, columns, 21)])
        mask = random_array(rng, columns)
        weights = np.exp(q @ k.swapaxes(1, 2) / 2.5 + mask)
        assert_close(kernel(q, k, v, mask), weights / weights.sum(-1, keepdims=True) @ v)
