"""Any sequence of primitives that is accepted keeps the values, and its trace replays. NumPy is the oracle."""

import json

import numpy as np
import pytest

import tilewright as tw
from programs import PROGRAMS, random_step
from support import CPU_TARGETS, assert_gives, pick, random_array


@pytest.mark.seeds(120, 4000)
def test_random_schedules_keep_values(seed):
    rng = np.random.default_rng(seed)
    sizes = {tw.dim(name): pick(rng, 1, 2, 5, 7, 8, 12, 17) for name in "mnp"}
    shape = [dim if rng.random() < 0.3 else size for dim, size in sizes.items()]
    inputs, outputs, oracle = PROGRAMS[seed % len(PROGRAMS)](*shape)
    s = tw.Schedule(outputs)
    for _ in range(rng.integers(4, 36)):
        before = str(s)
        try:
            random_step(rng, s)()
        except tw.ScheduleError:
            assert str(s) == before

    again = tw.Schedule(outputs)
    again.replay(json.loads(json.dumps(s.trace)))
    assert str(again) == str(s)

    kernel = tw.build(inputs, s, pick(rng, *CPU_TARGETS), threads=3)
    for _ in range(2):
        arrays = [random_array(rng, [sizes.get(size, size) for size in x.shape], x.dtype) for x in inputs]
        assert_gives(kernel, arrays, tuple(oracle(*arrays)), message=str(s))
        sizes = {dim: pick(rng, 1, 3, 4, 11) for dim in sizes}
