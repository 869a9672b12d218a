"""The templates and the rule that transformers lean on, against `reference`."""

import numpy as np
import pytest

import tilewright as tw
from support import assert_gives, assert_matches_reference, compiled, configs, random_array
from tilewright import ops


def spelled_attention(q, k, v, mask):
    scores = ops.add(mask, ops.divide(ops.batch_matmul(q, k), tw.constant(2.5, "float32")))
    return scores, ops.batch_matmul(ops.softmax(scores), v, transpose_b=False)


def test_attention_is_gathered_unless_its_scores_are_wanted_or_its_template_declines(rng):
    inputs = [tw.placeholder(shape) for shape in [(2, 9, 8), (2, 11, 8), (2, 11, 5), (11,)]]
    shared = [inputs[0], tw.placeholder((1, 11, 8)), *inputs[2:]]
    scores, result = spelled_attention(*inputs)
    composite = ops.attention(shared[0], ops.transpose(shared[1], (0, 2, 1)), *shared[2:])
    for given, outputs, kernels in [(inputs, [result], 1), (inputs, [result, scores], 3), (shared, [composite], 3)]:
        assert len(compiled(given, outputs).plan.phases[0].steps) == kernels
        assert_matches_reference(given, outputs, [random_array(rng, x.shape) for x in given])


def test_a_nan_or_a_wholly_masked_row_spoils_only_its_own_results(cpu, rng):
    inputs = [tw.placeholder(shape) for shape in [(2, 9, 8), (2, 11, 8), (2, 11, 5), (9, 11)]]
    arrays = [random_array(rng, x.shape) for x in inputs]
    arrays[0][1, 8, 0], arrays[3][2] = np.nan, -np.inf
    result = spelled_attention(*inputs)[1]
    assert np.isnan(tw.build(inputs, result, cpu)(*arrays)).all(-1).sum() == 3
    assert_matches_reference(inputs, result, arrays, cpu)


@pytest.mark.parametrize("template", ["pack", "nopack"])
def test_dense_serves_every_size_from_one_build(template, rng):
    x, w = tw.placeholder((tw.dim("m"), tw.dim("k"))), tw.placeholder((tw.dim("n"), tw.dim("k")))
    y = ops.dense(x, w)
    with configs(rng):
        kernel = tw.build([x, w], y, template=template)
    for m, k, n in [(1, 40, 50), (0, 3, 3), (3, 0, 3), (3, 3, 0), (1, 1, 1), *((m, 97, 67) for m in range(2, 18))]:
        a, b = random_array(rng, (m, k)), random_array(rng, (n, k))
        assert_gives(kernel, [a, b], a @ b.T)
