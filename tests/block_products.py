"""Weights that are quantised in blocks, and NumPy's account of their products with rounded data."""

import math

import numpy as np

import tilewright as tw
from support import assert_close, configs
from tilewright import ops

HALF = (12, 24)
GGUF_BLOCKS = {
    "q4_0": (32, 18, {1: HALF}), "q4_1": (32, 20, {1: HALF, 3: HALF}), "q5_0": (32, 22, {1: HALF}),
    "q5_1": (32, 24, {1: HALF, 3: HALF}), "q8_0": (32, 34, {1: HALF}), "q8_1": (32, 36, {1: HALF}),
    "q2_k": (256, 84, {81: HALF, 83: HALF}), "q3_k": (256, 110, {109: HALF}), "q4_k": (256, 144, {1: HALF, 3: HALF}),
    "q5_k": (256, 176, {1: HALF, 3: HALF}), "q6_k": (256, 210, {209: HALF}), "q8_k": (256, 292, {3: (58, 62)}),
    "iq4_nl": (32, 18, {1: HALF}), "iq4_xs": (256, 136, {1: HALF}), "tq2_0": (256, 66, {65: HALF}),
    "q2_0": (64, 18, {1: HALF}), "mxfp4": (32, 17, {0: (0, 250)}), "nvfp4": (64, 36, dict.fromkeys(range(4), (0, 128))),
}  # fmt: skip
"""The elements and the bytes of each format's block, and a range for each byte that holds the exponent of a float."""


def gguf_bytes(rng, name, shape):
    """Random blocks whose 16-bit and 8-bit floats are moderate."""
    elements, size, floats = GGUF_BLOCKS[name]
    blocks = rng.integers(256, size=(math.prod(shape) // elements, size)).astype(np.uint8)
    for top_byte, (low, high) in floats.items():
        blocks[:, top_byte] = rng.integers(low, high, len(blocks))
    return blocks.ravel()


def rounded(x):
    """Each run of 32 elements at the nearest of 255 levels, as float64."""
    padded = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % 32)]).reshape(*x.shape[:-1], -1, 32)
    step = np.maximum(np.abs(padded).max(-1, keepdims=True), np.float32(1e-30)) * np.float32(1 / 127)
    return (np.rint(padded * (1 / step)).astype(float) * step).reshape(*x.shape[:-1], -1)[..., : x.shape[-1]]


def assert_is_product(got, x, weights):
    """The error is judged by the size of the terms, since a sum of them may cancel."""
    size = np.abs(rounded(x)) @ np.abs(weights).T + 1e-300
    assert_close(got / size, rounded(x) @ weights.T / size, 2e-6)


def check_extreme_codes(rng, target, instruction, bits, block, **options):
    """The largest codes meet the largest data, where a sum in 16 bits would overflow. Every sum must be exact."""
    ends = np.array([0, (1 << bits) - 1], np.uint8)
    codes = np.vstack([np.tile(ends[:, None], 96), rng.choice(ends, (17, 96))])
    data = np.vstack([np.tile([[127], [-127]], 96), rng.choice([127, -127], (3, 96))]).astype("f")
    weights = ops.dequantise_blocks(tw.constant(codes), tw.constant(np.float32(1)), 1, block=block, bits=bits)
    x = tw.placeholder((tw.dim("rows"), 96))
    with configs() as used:
        kernel = tw.build([x], ops.dense(ops.round_to_int8(x), weights), target, **options)
    assert used["cpu/block_dense/panels"]["instruction"] == instruction
    want = data @ (codes.astype("f") - 1).T
    assert_close(kernel(data), want, 0)
    assert_close(kernel(data[:1]), want[:1], 0)
