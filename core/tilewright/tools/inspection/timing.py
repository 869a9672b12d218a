"""Repeats a measurement for a while."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any


def iterations(seconds: float, least: int = 3, most: float = math.inf) -> Iterator[int]:
    """Count from 0 for about this many seconds, but at least `least` times and at most `most` times."""
    count = 0
    end = time.perf_counter() + seconds
    while count < least or (count < most and time.perf_counter() < end):
        yield count
        count += 1


def seconds_for(function: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start
