"""Measures how fast some threads can read memory."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

_BYTES = 1 << 30
"""Far more than any processor's cache. NumPy asks for huge pages for so large an array."""
_PASSES = 2
_PIECE = 1 << 12
"""BLAS keeps a product this short on the calling thread."""


class Probe:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._shares = np.ones((threads, 2, _BYTES // (8 * threads * _PIECE), _PIECE), np.float32)

    def bytes_per_second(self) -> float:
        """Return the best of a few passes, with one stream to a thread and with two."""
        readers = (lambda share: share.view(np.uint32).max(), lambda share: np.vecdot(share[0], share[1]))
        return self._shares.nbytes / min(self._time(read) for read in readers for _ in range(_PASSES))

    def _time(self, read: Callable[[Any], object]) -> float:
        with ThreadPoolExecutor(self._threads) as pool:
            start = time.perf_counter()
            list(pool.map(read, self._shares))
            return time.perf_counter() - start
