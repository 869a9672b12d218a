"""The rarer functions, powers and Einstein sums against NumPy, at the values and shapes where they are hard."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from support import assert_close, random_array
from tilewright import ops

FUNCTIONS = ["expm1", "log1p", "sinh", "cosh", "asinh", "acosh", "atanh", "atan", "asin", "acos"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_functions_keep_their_digits(target, rng, dtype):
    sizes = [*10 ** rng.uniform(-30, 30, 200), *rng.uniform(0, 3, 300), *rng.uniform(3, 88, 50), 1 - 2**-20, 1 + 2**-20]
    data = np.array([sign * size for size in (*sizes, 0.0, 1, 89, np.inf, np.nan) for sign in (1, -1)], dtype)
    x = tw.placeholder(data.shape, dtype)
    results = tw.build([x], [getattr(ops, name)(x) for name in FUNCTIONS], target)(data)
    for name, got in zip(FUNCTIONS, results, strict=True):
        with np.errstate(all="ignore"):
            want = getattr(np, name)(data.astype(float)).astype(dtype)
        np.testing.assert_allclose(got, want, rtol=12 * np.finfo(dtype).eps, err_msg=name)
        np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]), name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_powers_of_floats(target, dtype):
    values = [0.0, -0.0, 1, -1, 0.3, -0.3, 2, -2, 3, -3, 0.5, 7.25, 63, 64, -65, 101, 1e30, np.inf, -np.inf, np.nan]
    a, b = (np.array(side, dtype) for side in zip(*itertools.product(values, repeat=2), strict=True))
    x, y = (tw.placeholder(a.shape, dtype) for _ in "ab")
    with np.errstate(all="ignore"):
        want = np.power(a.astype(float), b.astype(float)).astype(dtype)
    np.testing.assert_allclose(
        tw.build([x, y], ops.power(x, y), target)(a, b), want, 2e-7 if dtype == "float32" else 1e-12
    )


def test_powers_of_integers_are_exact(target):
    cases = [(3, 39, 3**39), (-2, 63, -(2**63)), (0, 0, 1), (-1, 2**40 + 1, -1), (-1, -4, 1), (5, -1, 0), (0, 64, 0)]
    a, b, want = map(np.array, zip(*cases, strict=True))
    x, y = (tw.placeholder(a.shape, "int64") for _ in "ab")
    assert_close(tw.build([x, y], ops.power(x, y), target)(a, b), want)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd, bhkd -> bhkq", [(2, 3, 5, 7), (2, 3, 4, 7)]),
        ("abc,cde->aedb", [(2, 3, 19), (19, 4, 5)]),
        ("...ij,...jk", [(2, 1, 3, 5), (4, 5, 2)]),
        ("i...i->...i", [(3, 2, 3)]),
        ("ij,jk,kl,m->li", [(2, 3), (3, 4), (4, 5), (6,)]),
        ("bi,bj->jbi", [(3, 4), (3, 5)]),
        ("ij,ij->", [(3, 1), (3, 5)]),
        ("bA,", [(2, 3), ()]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(target, rng, equation, shapes):
    inputs, arrays = [*map(tw.placeholder, shapes)], [random_array(rng, shape) for shape in shapes]
    assert_close(tw.build(inputs, ops.einsum(equation, *inputs), target)(*arrays), np.einsum(equation, *arrays))


@pytest.mark.parametrize("equation", ["ij", "ijk,jk", "ij,jk->ii", "ij,jk->z", "i1,jk", "ii,jk", "ij,kj", "...ijk,jk"])
def test_a_bad_equation_is_refused(equation):
    with pytest.raises(tw.Error, match=r"does not fit|of one size|do not broadcast"):
        ops.einsum(equation, tw.placeholder((2, 3)), tw.placeholder((3, 4)))
