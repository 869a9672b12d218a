"""Seeded random cases for the templates."""

import numpy as np

import tilewright as tw
from support import CPU_TARGETS, assert_matches_reference, configs, pick, random_array
from tilewright import ops


class Case:
    """Collects the inputs of one random test. Some sizes become symbolic, and some weights constant."""

    def __init__(self, seed):
        self.rng, self.inputs, self.arrays = np.random.default_rng(seed), [], []
        self.target, self.symbolic = pick(self.rng, *CPU_TARGETS), self.rng.random() < 0.3

    def pick(self, *options):
        return pick(self.rng, *options)

    def data(self, shape, dtype="float32", open_axes=()):
        sizes = [tw.dim(f"n{size}") if self.symbolic and n in open_axes else size for n, size in enumerate(shape)]
        self.inputs.append(tw.placeholder(sizes, dtype))
        self.arrays.append(random_array(self.rng, shape, dtype))
        return self.inputs[-1]

    def weights(self, shape, dtype="float32"):
        return tw.constant(random_array(self.rng, shape, dtype)) if self.rng.random() < 0.8 else self.data(shape, dtype)

    def window(self, rank):
        options = {
            "stride": [self.pick(1, 1, 2, 3) for _ in range(rank)],
            "dilation": [self.pick(1, 1, 2) for _ in range(rank)],
            "padding": self.pick(0, "SAME", "SAME_LOWER", *[[self.pick(0, 1, 2, 3) for _ in range(2 * rank)]] * 3),
        }
        window = [self.pick(1, 2, 3, 3, 5 if rank < 3 else 1) for _ in range(rank)]
        sizes = [
            (k - 1) * d + self.pick(1, 2, 5, 11 if rank < 3 else 3)
            for k, d in zip(window, options["dilation"], strict=True)
        ]
        return window, sizes, options

    def image(self, channels, sizes, dtype="float32"):
        spatial = "DHW"[-len(sizes) :]
        layout = self.pick(f"NC{spatial}", f"N{spatial}C")
        by_letter = {"N": self.pick(1, 1, 3), "C": channels, **dict(zip(spatial, sizes, strict=True))}
        open_axes = [n for n, letter in enumerate(layout) if letter != "C"]
        return self.data([by_letter[letter] for letter in layout], dtype, open_axes), layout

    def with_epilogue(self, result):
        """Half of the time."""
        if self.rng.random() < 0.5 and all(isinstance(size, int) for size in result.shape):
            bias = self.weights([size if self.pick(True, False) else 1 for size in result.shape], result.dtype)
            return ops.relu(ops.add(ops.add(result, bias), self.data(result.shape, result.dtype)))
        return result

    def check(self, result, template):
        """Sometimes with the default config."""
        result = self.with_epilogue(result)
        with configs(self.rng if self.rng.random() < 0.8 else None):
            assert_matches_reference(self.inputs, result, self.arrays, self.target, 3e-4, template=template)
