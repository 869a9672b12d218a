"""Small programs with NumPy oracles, and random steps for their schedules."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tilewright as tw
from support import pick
from tilewright.ir.tree import loops_in


def matmul_bias_relu(m, n, p):
    a, b, bias, k = tw.placeholder((m, p)), tw.placeholder((p, n)), tw.placeholder((n,)), tw.reduce_axis(p)
    c = tw.compute((m, n), lambda i, j: tw.sum(a[i, k] * b[k, j], over=k), name="c")
    d = tw.compute((m, n), lambda i, j: c[i, j] + bias[j], name="d")
    return [a, b, bias], [tw.ops.relu(d)], lambda a, b, bias: [np.maximum(a @ b + bias, 0)]


def padded_strided_stencil(m, n, p):
    x, w, r, c = tw.placeholder((m, n)), tw.placeholder((3, 2)), tw.reduce_axis(3, "r"), tw.reduce_axis(2, "c")
    padded = tw.ops.pad(x, [(2, 1), (1, 1)])
    y = tw.compute((m // 2 + 1, n + 1), lambda i, j: tw.sum(padded[2 * i + r, j + c] * w[r, c], over=[r, c]), name="y")
    return [x, w], [y], lambda x, w: [(sliding_window_view(np.pad(x, [(2, 1), (1, 1)]), (3, 2))[::2] * w).sum((2, 3))]


def blur_with_halos(m, n, p):
    x = tw.placeholder((m, n))
    a = tw.compute((m, n), lambda i, j: x[i, n - 1 - j] * 2, name="a")
    b = tw.compute((m, n), lambda i, j: a[i, tw.maximum(j - 1, 0)] - a[i, tw.minimum(j + 2, n - 1)], name="b")
    c = tw.compute((m, n), lambda i, j: tw.where(i >= 1, b[i - 1, j], 0) + b[i, j] + a[i, j], name="c")

    def oracle(x):
        a, j = x[:, ::-1] * 2, np.arange(x.shape[1])
        b = a[:, np.maximum(j - 1, 0)] - a[:, np.minimum(j + 2, j[-1])]
        return [np.pad(b, [(1, 0), (0, 0)])[:-1] + b + a]

    return [x], [c], oracle


def argmax_with_ties(m, n, p):
    x = tw.placeholder((m, n, p), "int32")
    return [x], [tw.ops.argmax(x, (1, 2))], lambda x: [x.reshape(len(x), -1).argmax(1)]


def centred_with_two_outputs(m, n, p):
    x = tw.placeholder((m, n))
    top = tw.ops.max(x, 1, keepdims=True)
    shifted = tw.ops.subtract(x, top)
    outputs = [tw.ops.sum(shifted, 0), tw.ops.negative(top)]
    return [x], outputs, lambda x: [(x - x.max(1, keepdims=True)).sum(0), -x.max(1, keepdims=True)]


def reshaped(m, n, p):
    x = tw.placeholder((m, n, p))
    flat = tw.ops.reshape(tw.ops.transpose(tw.ops.abs(x), (2, 0, 1)), (p * m, n))
    y = tw.ops.transpose(tw.ops.reshape(flat, (n, p * m)))
    return [x], [y], lambda x: [np.abs(x).transpose(2, 0, 1).reshape(x.shape[1], -1).T]


def products_of_wanted_rows(m, n, p):
    """Lowering skips the sums of the other rows."""
    a, b, k = tw.placeholder((m, p)), tw.placeholder((p, n)), tw.reduce_axis(p)
    top = tw.ops.max(a, 1)
    c = tw.compute((m, n), lambda i, j: tw.sum(tw.where(top[i] > 1, a[i, k] * b[k, j], 0), over=k), name="c")
    return [a, b], [tw.ops.negative(c)], lambda a, b: [-np.where(a.max(1, keepdims=True) > 1, a @ b, 0)]


PROGRAMS = [
    matmul_bias_relu,
    padded_strided_stencil,
    blur_with_halos,
    argmax_with_ties,
    centred_with_two_outputs,
    reshaped,
    products_of_wanted_rows,
]


def random_step(rng, s):
    block = pick(rng, *s.blocks)
    everywhere = loops_in(s.tree.body)
    own = s.loops(block) or everywhere
    users = [loop for user in s.tree.consumers(block) for loop in s.loops(user)] or everywhere
    makers = [loop for maker in s.tree.producers(block) for loop in s.loops(maker)] or everywhere
    loop, first, tensor = pick(rng, *own), rng.integers(len(own)), pick(rng, *block.inputs, *block.tensors)
    factor = pick(rng, 1, 2, 3, 4, 5, 8)
    order = [int(axis) for axis in rng.permutation(len(block.axes))]
    factors = pick(rng, [None, factor], [None, factor], [factor, None], [None, 2, factor], [4, factor])
    return pick(
        rng,
        *[lambda: s.split(loop, factors)] * 4,
        *[lambda: s.reorder(*(own[n] for n in rng.permutation(len(own))[: factor + 1]))] * 3,
        *[lambda: s.compute_at(block, pick(rng, *users))] * 3,
        *[lambda: s.reverse_compute_at(block, pick(rng, *makers))] * 2,
        *[lambda: s.vectorize(pick(rng, loop, own[-1]))] * 2,
        *[lambda: s.rfactor(pick(rng, loop, own[-1]))] * 2,
        lambda: s.fuse(*own[first : first + pick(rng, 2, 3)]),
        lambda: s.fuse(*own[first : first + 2]),
        lambda: s.parallel(loop),
        lambda: s.unroll(loop) if isinstance(loop.extent, int) and loop.extent <= 5 else None,
        lambda: s.compute_inline(block),
        lambda: s.reverse_compute_inline(block),
        lambda: s.cache_read(block, tensor, at=pick(rng, None, loop, loop)),
        lambda: s.cache_write(block, at=pick(rng, None, loop, loop)),
        lambda: s.decompose_reduction(block, loop),
        lambda: s.set_scope(block, "arena"),
        lambda: s.transform_layout(block, [*order, *[(axis, factor) for axis in order[: pick(rng, 0, 1)]]]),
        lambda: s.prefetch(tensor, loop, spread=pick(rng, loop, own[-1])),
    )
