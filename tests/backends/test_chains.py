"""A depthwise convolution with its 1x1 neighbours, on a target whose cache is so small that short tests overflow it."""

import dataclasses

import numpy as np
import pytest

import tilewright as tw
from support import CPU_TARGETS, assert_matches_reference, compiled, configs, random_array
from tilewright import ops
from tilewright.dispatch import plugins
from tilewright.testing import Draw, layers


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    backends = plugins.installed().backends
    cpu = backends["cpu"]

    def describe(options):
        return dataclasses.replace(cpu.describe(options), cache_bytes=(32 << 10, 96 << 10))

    monkeypatch.setitem(backends, "cpu", dataclasses.replace(cpu, describe=describe))


def layer(rng, x, filters, window=(1, 1), groups=1, **options):
    w = random_array(rng, (filters, x.shape[1] // groups, *window)) / 4
    y = ops.conv(x, tw.constant(w), groups=groups, **options)
    return ops.bias_add(y, tw.constant(random_array(rng, filters)))


@pytest.mark.seeds(16, 120)
def test_chain(seed):
    draw = Draw(seed)
    rng, (has_first, has_last) = draw.rng, draw.pick((True, True), (True, False), (False, True))
    wide, (window, _, options) = draw.pick(17, 32, 45), layers.window(draw, 2)
    if not has_first:  # The depthwise result is then what must overflow the cache.
        options["stride"] = 1
    data = draw.data([draw.pick(1, 2), draw.pick(8, 9) if has_first else wide, draw.pick(157, 190), 13], open_axes=[0])
    six = tw.constant(np.float32(6))
    activate = draw.pick(ops.relu, lambda t: ops.multiply(t, ops.sigmoid(t)), lambda t: ops.minimum(t, six))
    y = activate(layer(rng, data, wide)) if has_first else data
    y = activate(
        layer(rng, y, wide, [min(size, 3) for size in window], wide, **options | {"dilation": (1, draw.pick(1, 2))})
    )
    y = layers.with_epilogue(draw, layer(rng, y, draw.pick(2, 16, 21)) if has_last else y)
    with configs(rng if seed % 4 else None) as used:
        assert_matches_reference(draw.inputs, y, draw.arrays, draw.pick(*CPU_TARGETS), 3e-4)
    assert "cpu/conv_chain/bands" in used


def launches(inputs, outputs):
    return [step.label for step in compiled(inputs, outputs).plan.phases[0].steps if "conv" in step.label]


def test_a_map_that_something_else_reads_ends_the_chain(rng):
    x = tw.placeholder((1, 8, 60, 21))
    wide = ops.relu(layer(rng, x, 32))
    middle = layer(rng, wide, 32, (3, 3), 32, padding=1)
    y = layer(rng, middle, 8)
    assert [len(launches([x], results)) for results in ([y], [y, wide], [y, middle], [y, wide, middle])] == [1, 2, 2, 3]
    assert_matches_reference([x], [y, wide], [random_array(rng, x.shape)])


def test_chains_that_differ_in_a_number_do_not_share_it(rng):
    x, results = tw.placeholder((1, 8, 60, 21)), []
    for limit in (0.5, 2):
        wide = ops.minimum(ops.add(layer(rng, x, 32), limit), tw.constant(np.float32(limit)))
        results.append(layer(rng, wide, 32, (3, 3), 32, padding=1))
    assert len(launches([x], results)) == 2
    assert_matches_reference([x], results, [random_array(rng, x.shape)])
