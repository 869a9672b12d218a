"""Time appending one position to a key-value cache: kept as state, and fed back as an input.

The cache has 12 heads of 64 floats. All the timings alternate in one process, on one thread, and each is the median of
its bursts.
"""

import argparse
import statistics
from collections.abc import Callable

import numpy as np

import tables
import tilewright as tw
from run_costs import BURSTS, burst

LENGTHS = (16, 2000)
HEADS, DEPTH = 12, 64


def appending() -> tw.Graph:
    past = tw.placeholder((1, HEADS, tw.dim("length"), DEPTH), name="past")
    new = tw.placeholder((1, HEADS, 1, DEPTH), name="new")
    return tw.Graph([past, new], {"present": tw.ops.concat([past, new], 2)})


def steps_at(length: int) -> dict[str, Callable[[], object]]:
    """For each way of keeping the cache: a function that appends one position to a cache of this length."""
    rng = np.random.default_rng(0)
    past, new = (rng.standard_normal((1, HEADS, count, DEPTH), np.float32) for count in (length, 1))
    plain = tw.compile(appending(), threads=1)
    state = tw.compile(appending(), threads=1, state={"past": "present"}).state(max(LENGTHS) + 1, {"past": past})

    def in_place() -> None:
        state.rewind(length)
        state.run({"new": new})

    in_place()
    np.testing.assert_array_equal(state["past"], plain.run({"past": past, "new": new})["present"])
    return {"As state": in_place, "Fed back": lambda: plain.run({"past": past, "new": new})}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables.add_options(parser)
    args = parser.parse_args()
    short, long = map(steps_at, LENGTHS)
    table = tables.Table("The cache", *(f"{length:,} positions, µs" for length in LENGTHS), "Ratio")
    for way in short:
        bursts = [(burst(short[way]), burst(long[way])) for _ in range(BURSTS)]
        at_short, at_long = (1e6 * statistics.median(each) for each in zip(*bursts, strict=True))
        table.add(way, tables.figure(at_short), tables.figure(at_long), f"{at_long / at_short:.2f}")
        table.show()
    tables.record(table, args, threads=1)


if __name__ == "__main__":
    main()
