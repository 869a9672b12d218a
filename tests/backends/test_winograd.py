"""Winograd's method mixes the cells of a tile. No cell may reach an output whose window leaves it out."""

import numpy as np
import pytest

import tilewright as tw
from exactness import assert_as_exact_as_direct_sums, check_marked_cells, convolved
from support import configs, random_array
from tilewright import ops
from tilewright.lower import flatten
from tilewright.lower.skips import skip_for


def weights(rng, filters, channels, dtype="float32"):
    return (random_array(rng, (filters, channels, 3, 3)) / np.sqrt(9 * channels)).astype(dtype)


def by_winograd(x, w, target="cpu", padding=1, **config):
    y = ops.conv(x, tw.constant(w), padding=padding)
    return tw.build([x], y, target, template="winograd", config=config, threads=2)


@pytest.mark.parametrize("winograd", [False, True])
def test_a_marked_cell_stays_in_the_windows_that_hold_it(cpu, rng, winograd):
    x, w = tw.placeholder((3, 64, 14, 18)), weights(rng, 64, 64)
    with configs() as used:
        kernel = tw.build([x], ops.conv(x, tw.constant(w), padding=1), cpu, winograd=winograd)
    assert ("cpu/conv2d/winograd" in used) == (winograd and cpu.startswith("cpu"))
    check_marked_cells(rng, kernel, x.shape, w)


@pytest.mark.parametrize(("tile", "fused", "padding"), [(2, False, 1), (2, True, 3), (4, False, 0), (4, True, 1)])
def test_marked_cells_at_open_sizes(cpu, rng, tile, fused, padding):
    if "cpu" not in cpu:
        pytest.skip("only processors have this template")
    x, w = tw.placeholder((tw.dim("n"), 19, tw.dim("h"), tw.dim("w"))), weights(rng, 21, 19)
    kernel = by_winograd(x, w, cpu, padding, tile=tile, fused=fused)
    for shape in [(2, 19, 11, 21), (1, 19, 3, 3)]:
        check_marked_cells(rng, kernel, shape, w, padding)


def test_marked_cells_under_weights_that_vary_and_after_another_operator(rng):
    x, w = tw.placeholder((1, 17, 9, 10)), tw.placeholder((5, 17, 3, 3))
    kernel, values = (
        tw.build([x, w], ops.conv(ops.negative(x), w, padding=1), template="winograd"),
        weights(rng, 5, 17),
    )
    check_marked_cells(rng, lambda data: kernel(-data, values), x.shape, values)


@pytest.mark.parametrize("tile", [2, 4])
def test_images_that_no_single_threshold_would_tell(rng, tile):
    x, w = tw.placeholder((1, 16, 13, 14)), weights(rng, 16, 16)
    w[:, 0] *= 1e-6
    w[0] = 0
    w[0, :, 1, 1] = 1
    kernel = by_winograd(x, w, tile=tile)
    tiny, blank, missing, units = (random_array(rng, x.shape) for _ in range(4))
    tiny *= 1e-15
    tiny[0, 3, 5, 6] = 1e-8
    blank[..., 5:] = 0
    missing[0, 2, :9] = np.finfo("float32").min
    units[0, 0] *= 1e6  # This channel is in other units, which its weights make up for.
    units[0, 3, 5, 6] = 1e6
    for data in (tiny, blank, missing, units):
        assert_as_exact_as_direct_sums(kernel(data)[:, 1:], data, w[1:])
    np.testing.assert_allclose(kernel(tiny)[:, 0], tiny.sum(1), rtol=1e-4, atol=1e-19)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_marked_cell_in_other_dtypes(rng, dtype):
    x, w = tw.placeholder((1, 16, 9, 11), dtype), weights(rng, 16, 16, dtype)
    data = random_array(rng, x.shape).astype(dtype)
    data[0, 1, 2, 3] = np.nan
    data[0, 4, 6, 8] = np.finfo(dtype).max
    tolerance = 1e-3 if dtype == "float16" else 1e-12
    np.testing.assert_allclose(by_winograd(x, w)(data), convolved(data, w), tolerance, tolerance / 100)


@pytest.mark.parametrize("ahead", [False, True])
def test_the_winograd_operator_is_guarded_too(target, rng, ahead):
    x, w = tw.placeholder((2, 5, 9, 10)), weights(rng, 7, 5)
    taps = tw.constant(w.transpose(2, 3, 1, 0))
    taps = ops.winograd_weights(taps) if ahead else taps
    y = ops.conv2d_winograd_nhwc(ops.transpose(x, (0, 2, 3, 1)), taps, padding=1, pre_transformed=ahead)
    kernel = tw.build([x], ops.transpose(y, (0, 3, 1, 2)), target)
    data = random_array(rng, x.shape)
    data[0, 1, 2, 3] = np.nan
    data[1, 4, 6, 8] = 1e8
    np.testing.assert_allclose(kernel(data), convolved(data, w), 1e-4, 1e-5)


@pytest.mark.parametrize(("tile", "fused"), [(2, True), (4, False)])
@pytest.mark.parametrize("is_open", [False, True])
def test_the_direct_sums_of_a_safe_tile_are_skipped(rng, monkeypatch, tile, fused, is_open):
    skips = {}
    monkeypatch.setattr(flatten, "skip_for", lambda block: skips.setdefault(block.name, skip_for(block)))
    x = tw.placeholder((tw.dim("n"), 19, tw.dim("h"), tw.dim("w")) if is_open else (2, 19, 11, 21))
    by_winograd(x, weights(rng, 21, 19), tile=tile, fused=fused)
    assert [name for name, skip in skips.items() if skip] == ["winograd.direct"]
