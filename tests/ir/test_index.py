"""The simplifier keeps values, bounds hold them, and intervals cover them. Python's own integers are the oracle."""

import itertools
import operator
import random

import pytest

import tilewright as tw
from tilewright.ir import index
from tilewright.ir.division import ravel, recombine, unravel
from tilewright.ir.index import Binary, ProductAtom, Var, as_index
from tilewright.ir.interval import interval, is_negative
from tilewright.ir.rewrite import Rewriter, typical


def value_of(x, env):
    """Evaluates the normal form as it stands, with no help from the simplifier."""

    def atom_value(atom):
        if isinstance(atom, ProductAtom):
            return atom_value(atom.factors[0]) * atom_value(index.product(atom.factors[1:]))
        if isinstance(atom, Binary):
            a, b = value_of(atom.a, env), value_of(atom.b, env)
            return {"div": a // max(b, 1), "mod": a % max(b, 1), "min": min(a, b), "max": max(a, b)}[atom.op]
        return env[atom]

    return x.const + sum(coef * atom_value(atom) for atom, coef in x.terms)


def random_index(rnd, variables, n, depth):
    """An index, and a function that gives its value by plain arithmetic."""
    if depth == 0:
        leaf = rnd.choice([*variables, *variables, n, rnd.randint(-6, 9)])
        return (as_index(leaf), lambda env: leaf) if isinstance(leaf, int) else (leaf.index, lambda env: env[leaf])
    a, f = random_index(rnd, variables, n, depth - 1)
    kind = rnd.choice(["add", "add", "sub", "scale", "scale", "mul", "div", "div", "mod", "mod", "min", "max", "join"])
    if kind in ("scale", "div", "mod", "join"):
        c, k = rnd.choice([(0, 1), (0, 2), (0, 3), (0, 4), (0, 6), (0, 8), (0, 12), (1, 0), (2, 0), (1, 2)])
        b, g = n.index * c + k, lambda env: env[n] * c + k
    else:
        b, g = random_index(rnd, variables, n, rnd.randrange(depth))
    if kind == "join":
        return a // b * b + a % b, f
    if kind in ("min", "max"):
        return (index.minimum if kind == "min" else index.maximum)(a, b), lambda e: eval(kind)(f(e), g(e))
    op = getattr(operator, {"scale": "mul", "div": "floordiv"}.get(kind, kind))
    return op(a, b), lambda env: op(f(env), g(env))


@pytest.mark.seeds(20, 400)
def test_simplifying_keeps_values_bounds_and_intervals(seed):
    rnd, n = random.Random(seed), tw.dim("n").atom
    for _ in range(25):
        variables = [Var("i", rnd.randint(1, 7)), Var("j", rnd.choice([2, 3, 4])), Var("k", n.index)]
        x, oracle = random_index(rnd, variables, n, rnd.randint(1, 5))
        running = set(rnd.sample(variables, rnd.randint(1, 3)))
        found, joined, negative = interval(x, running), recombine(x), is_negative(x)
        outer, inner = Var("outer", 4), Var("inner", 2)
        split = Rewriter({variables[0]: outer.index * 2 + inner.index}).index(x)
        for size in (1, 3, 4):
            for point in itertools.product(
                range(variables[0].extent.const), range(variables[1].extent.const), range(size)
            ):
                env = {**dict(zip(variables, point, strict=True)), n: size, outer: point[0] // 2, inner: point[0] % 2}
                want = oracle(env)
                assert value_of(x, env) == value_of(joined, env) == value_of(split, env) == want, (x, env)
                assert x.lo <= want <= x.hi, x
                assert want < 0 or not negative, x
                assert found is None or value_of(found.first, env) <= want <= value_of(found.last, env), (x, found)


def test_equal_forms_are_one_object():
    i, j = Var("i", 5).index, Var("j", 4).index
    assert (i + j) * 2 - j is j + 2 * i
    assert (i * 4 + j) // 4 is i
    assert (i * 4 + j) % 4 is j
    assert (i * 4 + j) // 8 is i // 2
    assert (tw.dim("n") + 1) * (tw.dim("n") - 1) is tw.dim("n") * tw.dim("n") - 1


@pytest.mark.parametrize("shape", [(2, 7, 5), (1, 14, 14), ("n", "h", 3), ("n", 4, "w"), (2, "h-2", "w-2")])
def test_ravel_undoes_unravel(shape):
    shape = [size if isinstance(size, int) else tw.dim(size[0]) + int(size[1:] or 0) for size in shape]
    flat = Var("flat", index.volume(shape)).index
    assert ravel(unravel(flat, shape), shape) is flat
    axes = tuple(Var("axis", size).index for size in shape)
    if 1 not in shape:
        assert unravel(ravel(axes, shape), shape) == axes


def test_ravel_undoes_unravel_where_the_terms_of_a_stride_cancel():
    shape = [tw.dim("n"), tw.dim("h") + 1, tw.dim("h") - 1]
    flat = Var("flat", index.volume(shape)).index
    assert ravel(unravel(flat, shape), shape) is flat


def test_dividing_by_zero_is_refused():
    with pytest.raises(tw.Error, match="positive number"):
        Var("i", 3).index // 0


def test_a_count_of_frames_is_not_taken_to_be_tiny():
    samples = tw.dim("samples")
    assert typical(samples // 160 + 1) > 64
    assert typical(((samples - 400) // 160 + 1) * 80) > 64 * 80
    assert typical(index.minimum(samples // 160, 3)) <= 3
    assert typical(samples // 2) == 64
