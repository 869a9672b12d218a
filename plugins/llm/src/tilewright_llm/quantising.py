"""Rounds a checkpoint's matrices to GGUF's Q4_0 or Q8_0, while they are being compiled."""

import functools
import math

import numpy as np

from tilewright.plugin.runtime import Array
from tilewright_llm.weights import Weight

_BLOCK = 32
_BLOCK_BYTES = {4: 18, 8: 34}
_CHUNK = 1 << 17
"""How many numbers to work on at a time, so that the temporaries stay in the processor's cache."""
_RECENT = 3
"""The compiler reads a weight once for its codes and once for its scales, and it joins up to three weights."""


class Quantiser:
    def __init__(self) -> None:
        self._blocks = functools.lru_cache(maxsize=_RECENT)(_blocks)

    def quantised(self, weight: Weight, bits: int) -> Weight:
        """A vector, or a matrix whose rows are not whole blocks, stays as it is. That is so in llama.cpp too."""
        if len(weight.shape) != 2 or weight.shape[1] % _BLOCK:
            return weight
        size = math.prod(weight.shape) // _BLOCK * _BLOCK_BYTES[bits]
        return Weight(
            weight.name, weight.shape, f"q{bits}_0", size, lambda start, stop: self._blocks(weight, bits)[start:stop]
        )


def _blocks(weight: Weight, bits: int) -> Array:
    rows, depth = weight.shape
    result = np.empty((rows, depth // _BLOCK, _BLOCK_BYTES[bits]), np.uint8)
    step = max(_CHUNK // depth, 1)
    for first in range(0, rows, step):
        values = weight.rows(first, min(step, rows - first)).values()
        # With each block as a column, NumPy reduces along whole rows, which is several times as fast.
        columns = values.reshape(-1, _BLOCK).T.astype(np.float32, order="C")
        with np.errstate(all="ignore"):
            scales, codes = _q4_0(columns) if bits == 4 else _q8_0(columns)
        blocks = result[first : first + step].reshape(-1, _BLOCK_BYTES[bits])
        blocks[:, :2] = scales.astype("<f2").reshape(-1, 1).view(np.uint8)
        blocks[:, 2:] = codes.T
    return result.reshape(-1)


def _q8_0(columns: Array) -> tuple[Array, Array]:
    scales = (np.abs(columns).max(0) / 127).astype(np.float16).astype(np.float32)
    return scales, _rounded(columns, scales, -127, 127).astype(np.int8).view(np.uint8)


def _q4_0(columns: Array) -> tuple[Array, Array]:
    """llama.cpp gives the number of largest magnitude the code -8. We also try scales near that, and keep the best."""
    low, high = columns.min(0), columns.max(0)
    extreme = np.where(high > -low, high, low)
    best_scales = np.zeros_like(extreme)
    best_gains = np.zeros_like(extreme)
    for code in _EXTREME_CODES:
        codes = _rounded(columns, extreme / code, -8, 7)
        overlap = np.einsum("ij,ij->j", codes, columns)
        scales = overlap / np.maximum(np.einsum("ij,ij->j", codes, codes), 1)  # By least squares.
        gains = scales * overlap  # By how much the squared error is less than the squared numbers.
        best_scales = np.where(gains > best_gains, scales, best_scales)
        best_gains = np.maximum(gains, best_gains)
    codes = (_rounded(columns, best_scales, -8, 7) + 8).astype(np.uint8)
    return best_scales, codes[:16] | codes[16:] << 4


_EXTREME_CODES = (-8.0, -7.4, -8.6)


def _rounded(columns: Array, scales: Array, least: int, most: int) -> Array:
    codes: Array = columns * np.where(np.abs(scales) > 1e-30, 1 / scales, 0)
    return np.clip(np.rint(codes, out=codes), least, most, out=codes)
