"""The loop tree after each rewrite. `pytest --update-golden` rewrites the files; read the diff before keeping it."""

from pathlib import Path

import pytest

import tilewright as tw
from tilewright.lower import lower

CASES = {}


def case(function):
    CASES[function.__name__] = function


def matmul(rows=10):
    a, b, k = tw.placeholder((rows, 6), name="a"), tw.placeholder((6, 16), name="b"), tw.reduce_axis(6, "k")
    c = tw.compute((rows, 16), lambda i, j: tw.sum(a[i, k] * b[k, j], over=k), name="c")
    s = tw.Schedule(tw.compute((rows, 16), lambda y, x: tw.maximum(c[y, x], 0), name="d"))
    return s, *s.loops("c")


def stencil():
    n = tw.dim("n")
    x = tw.placeholder((n,), name="x")
    t = tw.compute((n,), lambda i: x[i] * 2, name="t")
    return tw.Schedule(tw.compute((n,), lambda j: tw.where(j >= 1, t[j - 1], 0) + t[j], name="y"))


@case
def split_fuse_reorder():
    s, i, j, k = matmul()
    outer, inner = s.split(s.fuse(i, j), [None, 7])
    s.reorder(outer, k, inner)
    return s


@case
def annotations():
    s, i, j, k = matmul()
    s.parallel(i)
    s.vectorize(j)
    s.unroll(k)
    s.bind(s.loops("d")[0], "block.x")
    return s


@case
def compute_at_with_halo():
    s = stencil()
    s.compute_at("t", s.split(s.loops("y")[0], [None, 8])[0])
    return s


@case
def reverse_compute_at():
    s, i, _, _ = matmul()
    s.reverse_compute_at("d", s.split(i, [None, 4])[0])
    return s


@case
def compute_inline():
    s = stencil()
    s.compute_inline("t")
    return s


@case
def reverse_compute_inline():
    s = tw.Schedule(tw.ops.transpose(tw.ops.abs(tw.placeholder((6, 4), name="x"))))
    s.split(s.loops("abs")[0], [2, 3])
    s.reverse_compute_inline("transpose")
    return s


@case
def caches_layout_and_prefetch():
    s, i, _, k = matmul()
    s.transform_layout(s.cache_read("c", "b"), [1, 0, (1, 4)])
    s.cache_write("c", "local", at=i)
    s.prefetch("a", i, spread=k)
    return s


@case
def decompose_reduction():
    s, _, j, _ = matmul()
    s.decompose_reduction("c", j)
    return s


@case
def rfactor_of_argmax():
    s = tw.Schedule(tw.ops.argmax(tw.placeholder((3, 10), name="x"), 1))
    s.rfactor(s.split(s.loops(s.blocks[0])[1], [None, 4])[1])
    return s


@case
def lowered_register_tile():
    s, i, j, k = matmul(5)
    tile, row = s.split(i, [None, 2])
    s.reorder(k, row, j)
    s.unroll(row)
    s.vectorize(j)
    s.reverse_compute_at("d", tile)
    return lower(s.tree, tw.Target(name="test", keys=()))[0]


@pytest.mark.parametrize("name", CASES)
def test_the_tree_prints_as_expected(name, request):
    path, text = Path(__file__).with_name("golden") / f"{name}.txt", f"{CASES[name]()}\n"
    if request.config.getoption("--update-golden"):
        path.write_text(text)
    assert text == path.read_text()
