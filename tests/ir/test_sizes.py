"""Sizes keep their values as they are simplified, named and stored. Python's own integers are the oracle."""

import itertools
import json
import operator
import random

import pytest

import tilewright as tw
from tilewright.ir import index
from tilewright.ir.index import is_nonnegative
from tilewright.ir.rewrite import SizeRewriter
from tilewright.runtime.plan import Plan, Reserve, Signature
from tilewright.runtime.plan_json import plan_from_json, plan_to_json
from tilewright.runtime.sizes import Sizes

N, M = tw.dim("n"), tw.dim("m")
POINTS = list(itertools.product([0, 1, 2, 3, 7, 20], [0, 1, 2, 5]))
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    *2 * [(index.minimum, min), (index.maximum, max)],
]


def random_sizes(rnd, count):
    """Pairs of a size and its values at POINTS. Each is made from earlier ones, so that they share their parts."""
    made = [(N, [n for n, _ in POINTS]), (M, [m for _, m in POINTS])]
    while len(made) < count:
        (a, xs), (b, ys) = rnd.choice(made[-4:]), rnd.choice(made)
        kind, number = rnd.random(), rnd.randint(1, 4)
        if kind < 0.25:
            ours = plain = rnd.choice([operator.floordiv, operator.floordiv, operator.mod, operator.mul])
            b, ys = number, [number] * len(POINTS)
        elif kind < 0.35:
            ours = plain = rnd.choice([operator.floordiv, operator.mod, operator.mul])
            b, ys = index.maximum(b, 1), [max(y, 1) for y in ys]
        else:
            ours, plain = rnd.choice(OPERATIONS)
            if kind < 0.6:
                b, ys = number - 2, [number - 2] * len(POINTS)
        values = list(map(plain, xs, ys))
        if max(map(abs, values)) < 2**30:
            made.append((index.as_index(index.abbreviated(ours(a, b))), values))
    return made


@pytest.mark.seeds(20, 1000)
def test_values_bounds_and_proofs_hold(seed):
    made = random_sizes(random.Random(seed), 60)
    plan = Plan(Signature((), ()), tuple(Reserve("buffer", size) for size, _ in made))
    stored = plan_from_json(json.loads(json.dumps(plan_to_json(plan))))
    rewriters = [SizeRewriter({N.atom: n, M.atom: m}) for n, m in POINTS]
    runs = [Sizes(plan.signature, {N.atom: n, M.atom: m}, {}) for n, m in POINTS]
    for (size, values), statement in zip(made, stored.body, strict=True):
        assert [rewriter.index(size).const for rewriter in rewriters] == values, size
        assert [run[size] for run in runs] == values, size
        assert statement.bytes is size
        assert size.lo <= min(values) <= max(values) <= size.hi, size
        assert min(values) >= 0 or not is_nonnegative(size), size
        assert size.complexity <= 40


def test_plainly_equal_sizes_are_one_object():
    assert index.minimum(N, N // 2) is N // 2
    assert index.maximum(index.maximum(N - 1, 0) - 1, 0) is index.maximum(N - 2, 0)
    assert tw.ops.slice(tw.placeholder((N, 3)), [-N], [N]).shape == (N, 3)
    assert tw.ops.reshape(tw.placeholder((M, N, 8)), [M, -1, 8]).shape == (M, N, 8)
    x, y = tw.placeholder((N,)), tw.placeholder((M,))
    assert tw.ops.add(tw.ops.add(x, y), y).shape == tw.ops.add(y, x).shape
