"""What makes each run of a model with random operators draw new values.

Such a model has one more input than its callers see, which comes last. It holds a seed and the number of the run, and
the model's own kernels derive each node's key from those. So the compiled code does not depend on the seed.
"""

import itertools
import os
from typing import Any

from tilewright.errors import Error


def checked_seed(seed: Any) -> int | None:
    if seed is None:
        return None
    if isinstance(seed, bool) or not hasattr(seed, "__index__") or not 0 <= seed < 2**64:
        raise Error(f"seed must be a whole number from 0 to 2**64 - 1, or None for a new one at each run; got {seed!r}")
    return int(seed)


class RandomStream:
    """Numbers the runs of one model, and gives each its seed. Several threads may draw from it at once."""

    def __init__(self) -> None:
        self.restart(None)

    def restart(self, seed: int | None) -> None:
        self._sequence = checked_seed(seed), itertools.count()

    def next_run(self) -> tuple[int, int]:
        """Return a seed and a run's number. An unseeded run asks the system, so a forked child repeats nothing."""
        seed, numbers = self._sequence
        return int.from_bytes(os.urandom(8)) if seed is None else seed, next(numbers)
