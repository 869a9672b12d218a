"""Each CPU template and rule against `reference`, at seeded shapes that tiles do not divide and at random configs."""

import numpy as np
import pytest

import tilewright as tw
from support import CPU_TARGETS, assert_close, assert_matches_reference, random_array
from tilewright import ops


@pytest.mark.conformance("cpu", only="template", samples=(3, 50), device=None)
@pytest.mark.conformance(*CPU_TARGETS[1:], only="template", samples=(3, 50), every=3, device=None)
@pytest.mark.conformance(*CPU_TARGETS, only=["op", "symbolic", "fusion", "model"], samples=(3, 9), every=7, device=None)
def test_conformance(case):
    case.run()


@pytest.mark.parametrize(("channels", "filters", "size"), [(300, 70, 9), (16, 200, 60), (520, 130, 3)])
def test_defaults_that_only_large_layers_reach(cpu, rng, channels, filters, size):
    x, w = tw.placeholder((1, channels, size, size)), random_array(rng, (filters, channels, 3, 3)) / channels
    assert_matches_reference([x], ops.conv(x, tw.constant(w), padding=1), [random_array(rng, x.shape)], cpu)


@pytest.mark.parametrize("groups", [1, 16])
def test_a_nan_stays_in_the_windows_that_touch_it(cpu, rng, groups):
    x, data = tw.placeholder((2, 16, 9, 9)), random_array(rng, (2, 16, 9, 9))
    data[1, :, 8, 0] = np.nan
    y = ops.relu(ops.conv(x, tw.constant(random_array(rng, (16, 16 // groups, 3, 3))), padding=1, groups=groups))
    want = np.zeros(y.shape, bool)
    want[1, :, 7:, :2] = True
    assert_close(np.isnan(tw.build([x], y, cpu)(data)), want)


@pytest.mark.parametrize("rows", [1_000_003, tw.dim("rows")], ids=str)
@pytest.mark.parametrize("combine", [lambda a, b: [a[0] + b[0]], lambda a, b: [b[0] + a[0]]], ids=["a+b", "b+a"])
def test_a_long_sum_that_is_spelled_out_keeps_its_small_terms(target, rows, combine):
    x, k = tw.placeholder((rows, 4)), tw.reduce_axis(rows)
    y = tw.compute((4,), lambda j: tw.reduce([x[k, j]], over=k, identity=[0], combine=combine))[0]
    got = tw.build([x], y, target)(np.full((1_000_003, 4), 0.1, "float32"))
    np.testing.assert_allclose(got, 100_000.3, rtol=1e-4)
