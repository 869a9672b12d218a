"""Repeats a measurement for a while."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any


def turns(seconds: float, least: int = 3, most: float = math.inf) -> Iterator[int]:
    """Counts up for about this long."""
    turn, end = 0, time.perf_counter() + seconds
    while turn < least or (turn < most and time.perf_counter() < end):
        yield turn
        turn += 1


def seconds_for(function: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start
