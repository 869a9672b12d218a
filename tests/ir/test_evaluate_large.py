"""Large computes are evaluated in slabs, and their reads as views."""

import tracemalloc

import numpy as np

import tilewright as tw
from tilewright.evaluate import evaluate


def test_a_large_compute_needs_little_memory_besides_its_result(rng):
    data = rng.integers(0, 256, (1009, 4099), np.uint8)
    x = tw.constant(data)
    y = tw.compute((1009, 4099), lambda i, j: (x[1008 - i, j] ^ x[i, 4098 - j]) * 3 + (i % 7).astype("uint8"))
    tracemalloc.start()
    (found,) = evaluate([y])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(found, (data[::-1] ^ data[:, ::-1]) * 3 + (np.arange(1009) % 7).astype("u1")[:, None])
    assert peak < 2 * data.nbytes


def test_reshapes_of_transposes_keep_every_element_in_its_place(rng):
    data = rng.integers(0, 256, (6, 35, 16, 9, 4), np.uint8)
    for order in [(0, 1, 3, 2, 4), (4, 2, 0, 3, 1)]:
        for shape in [(2, -1), (210, 576), (7, 5, -1, 2), (-1,)]:
            (found,) = evaluate([tw.ops.reshape(tw.ops.transpose(tw.constant(data), order), shape)])
            np.testing.assert_array_equal(found, data.transpose(order).reshape(shape))
