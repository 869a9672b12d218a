"""One case for each refusal. The last call is refused with this message, and the schedule stays as it was."""

from types import SimpleNamespace

import pytest

import tilewright as tw


def fresh():
    """p(r, q) = 2a;  c(i, j) = sum over k of p * b;  e(u) = |v|;  d(y, x) = c + e;  f(n) = w + d[0, 0]."""
    a, b, v = tw.placeholder((8, 6), name="a"), tw.placeholder((6, 300), name="b"), tw.placeholder((300,), name="v")
    w, k = tw.placeholder((tw.dim("size"),), name="w"), tw.reduce_axis(6, "k")
    p = tw.compute((8, 6), lambda r, q: a[r, q] * 2, name="p")
    c = tw.compute((8, 300), lambda i, j: tw.sum(p[i, k] * b[k, j], over=k), name="c")
    e = tw.compute((300,), lambda u: abs(v[u]), name="e")
    d = tw.compute((8, 300), lambda y, x: e[x] + c[y, x], name="d")
    s = tw.Schedule(tw.compute(w.shape, lambda n: w[n] + d[0, 0], name="f"))
    return s, SimpleNamespace(**{loop.name: loop for block in s.blocks for loop in s.loops(block)})


def nothing(s, at):
    pass


REFUSALS = [
    (nothing, lambda s, at: s.block("nope"), "no such block. Try 'e' or 'p'"),
    (nothing, lambda s, at: s.cache_read("c", "nope"), "no such tensor"),
    (nothing, lambda s, at: s.unroll("i"), "expected a loop"),
    (lambda s, at: s.split(at.i, [2, 4]), lambda s, at: s.unroll(at.i), "has been replaced"),
    (nothing, lambda s, at: s.split(at.i, 4), "must be a list"),
    (nothing, lambda s, at: s.split(at.i, [None, 0]), "positive integers and at most one None"),
    (nothing, lambda s, at: s.split(at.i, [None, None]), "at most one None"),
    (nothing, lambda s, at: s.split(at.i, [2, 3]), "may not cover its 8 iterations"),
    (nothing, lambda s, at: s.split(at.n, [64, 64]), "may not cover its size iterations"),
    (lambda s, at: s.unroll(at.i), lambda s, at: s.split(at.i, [2, 4]), "already marked unrolled"),
    (lambda s, at: s.prefetch("b", at.j, spread=at.k), lambda s, at: s.split(at.j, [None, 4]), "prefetch refers"),
    (nothing, lambda s, at: s.fuse(), "at least one loop"),
    (nothing, lambda s, at: s.fuse(at.j, at.i), "not the only thing directly inside loop 'j'"),
    (nothing, lambda s, at: s.fuse(at.j, at.k), "only one of it and loop 'j' is a reduction"),
    (nothing, lambda s, at: s.reorder(at.i, at.i), "listed twice"),
    (nothing, lambda s, at: s.reorder(at.k, at.y), "different nests"),
    (lambda s, at: s.compute_at("p", at.i), lambda s, at: s.reorder(at.j, at.i), "more than one nest"),
    (lambda s, at: (s.parallel(at.r), s.vectorize(at.q)), lambda s, at: s.reorder(at.q, at.r), "inside a vector"),
    (nothing, lambda s, at: s.parallel(at.k), "^parallel: loop 'k' of block 'c': .* one element.*Try 'i' or 'j'.$"),
    (lambda s, at: s.parallel(at.i), lambda s, at: s.parallel(at.j), "loop 'i' in the same nest is already marked"),
    (nothing, lambda s, at: s.vectorize(at.k), "all add into one element"),
    (nothing, lambda s, at: s.vectorize(at.n), "its extent, size, is not a constant"),
    (nothing, lambda s, at: s.vectorize(at.j), "at most 256; split it"),
    (lambda s, at: s.vectorize(at.q), lambda s, at: s.vectorize(at.r), "already marked vector"),
    (lambda s, at: s.compute_at("p", at.i), lambda s, at: s.vectorize(at.i), "more than one tensor"),
    (nothing, lambda s, at: s.unroll(at.n), "not a constant"),
    (lambda s, at: s.bind(at.i, "block.x"), lambda s, at: s.bind(at.j, "block.x"), "already bound to 'block.x'"),
    (nothing, lambda s, at: s.compute_at("f", at.i), "output of the kernel"),
    (nothing, lambda s, at: s.compute_at("p", at.y), "block 'c' is not inside it. Try 'i' or 'j' or 'k'"),
    (lambda s, at: s.vectorize(at.i), lambda s, at: s.compute_at("p", at.j), "inside a vector"),
    (lambda s, at: s.compute_at("p", at.i), lambda s, at: s.compute_at("c", at.y), "place consumers before producers"),
    (lambda s, at: s.decompose_reduction("c", at.j), lambda s, at: s.compute_at("c", at.y), "has been decomposed"),
    (lambda s, at: s.reverse_compute_at("d", at.i), lambda s, at: s.rfactor(at.k), "consumer has been placed inside"),
    (nothing, lambda s, at: s.compute_inline("c"), "reduction cannot be inlined"),
    (nothing, lambda s, at: s.reverse_compute_at("d", at.r), "holds no producer of block 'd'"),
    (nothing, lambda s, at: s.reverse_compute_at("d", at.k), "not complete in it. Try 'i' or 'j'"),
    (nothing, lambda s, at: s.reverse_compute_at("d", at.u), "also reads block 'c', which is not complete"),
    (
        lambda s, at: s.decompose_reduction("c", at.i),
        lambda s, at: s.reverse_compute_at("d", at.i),
        "stored outside it",
    ),
    (nothing, lambda s, at: s.reverse_compute_at("c", at.r), "it is a reduction"),
    (nothing, lambda s, at: s.reverse_compute_at("f", at.y), "element by element"),
    (lambda s, at: (s.compute_at("d", at.n),), lambda s, at: s.reverse_compute_at("d", at.i), "already been placed"),
    (nothing, lambda s, at: s.reverse_compute_inline("p"), "reads only the kernel's inputs"),
    (nothing, lambda s, at: s.reverse_compute_inline("d"), "reduction cannot be inlined"),
    (nothing, lambda s, at: s.cache_read("c", "a"), "does not read 'a'. Try 'p' or 'b'"),
    (lambda s, at: s.compute_at("p", at.i), lambda s, at: s.cache_read("c", "p"), "shares loops with the block"),
    (lambda s, at: s.decompose_reduction("c", at.j), lambda s, at: s.cache_write("c"), "has been decomposed"),
    (lambda s, at: s.compute_at("p", at.i), lambda s, at: s.cache_write("p"), "set_scope"),
    (nothing, lambda s, at: s.cache_write("c", at=at.y), "block 'c' is not inside it"),
    (nothing, lambda s, at: s.set_scope("f", "local"), "output of the kernel"),
    (nothing, lambda s, at: s.transform_layout("p", [0, 0]), "each of its 2 axes once"),
    (nothing, lambda s, at: s.transform_layout("p", [0, 1, (1, 0)]), "positive size"),
    (nothing, lambda s, at: s.prefetch("b", at.j, spread=at.i), "not inside loop 'j'"),
    (nothing, lambda s, at: s.prefetch("p", at.j), "not an input or output"),
    (nothing, lambda s, at: s.prefetch("a", at.j), "nothing in it uses 'a'"),
    (nothing, lambda s, at: s.prefetch("b", at.j, level=4), "level 1, 2 or 3"),
    (nothing, lambda s, at: s.decompose_reduction("p", at.r), "not a reduction"),
    (nothing, lambda s, at: s.decompose_reduction("c", at.y), "must hold all the reduction loops"),
    (
        lambda s, at: s.decompose_reduction("c", at.j),
        lambda s, at: s.decompose_reduction("c", at.k),
        "decomposed already",
    ),
    (nothing, lambda s, at: s.rfactor(at.i), "not a reduction loop"),
    (nothing, lambda s, at: s.replay([{"primitive": "unroll", "args": [{"loop": "z"}], "kwargs": {}}]), "no such loop"),
]


def assert_refused(s, attempt, message):
    before, steps = str(s), len(s.trace)
    with pytest.raises(tw.ScheduleError, match=message):
        attempt()
    assert (str(s), len(s.trace)) == (before, steps)


@pytest.mark.parametrize(("prepare", "attempt", "message"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_refusal(prepare, attempt, message):
    s, at = fresh()
    prepare(s, at)
    assert_refused(s, lambda: attempt(s, at), message)


def diamond():
    x = tw.placeholder((4,))
    t = tw.compute((4,), lambda i: x[i] + 1, name="t")
    u = tw.compute((4,), lambda j: t[j] * 2, name="u")
    return tw.Schedule(tw.compute((4,), lambda k: t[k] + u[k], name="v"))


def test_reverse_inline_needs_the_only_consumer():
    s = diamond()
    assert_refused(s, lambda: s.reverse_compute_inline("u"), "not the only consumer")


def test_reverse_compute_at_follows_one_producer():
    s = diamond()
    (loop,) = s.loops("t")
    s.reverse_compute_at("u", loop)
    assert_refused(s, lambda: s.reverse_compute_at("v", loop), "more than one producer")


def test_inlining_may_not_lose_a_range_check():
    ids, ones = tw.placeholder((4,), "int64"), tw.compute((3,), lambda i: 1.0, name="ones")
    s = tw.Schedule(tw.compute((4,), lambda j: ones[ids[j]]))
    assert_refused(s, lambda: s.compute_inline("ones"), "range check")


def test_only_computes_are_scheduled_and_only_primitives_replayed():
    with pytest.raises(tw.Error, match="only the result of a compute"):
        tw.Schedule(tw.placeholder((3,)))
    for step in ({"primitive": "__init__", "args": [], "kwargs": {}}, {"primitive": "fuse"}, {"primitive": []}, "fuse"):
        with pytest.raises(tw.Error, match="not a step of a schedule's trace"):
            diamond().replay([step])
