"""What lowering makes of a GPU's schedule, and what it refuses. The OpenCL plugin's tests run these kernels."""

from dataclasses import replace

import pytest

import tilewright as tw
from gpu_schedules import across_threads, matmul, shared_tiles
from tilewright.backends.gpu.target import GPUTarget
from tilewright.ir import kernel as flat
from tilewright.ir.intrinsic import DOT4
from tilewright.lower import lower

GPU = GPUTarget(name="board", keys=("gpu",), subgroup_sizes=(8,))


def barriers(body):
    return sum(isinstance(statement, flat.Barrier) for statement in flat.statements(body))


@pytest.mark.parametrize(
    ("double", "each_step", "elements"), [(False, 2, 16 * 8 + 8 * 8), (True, 1, 2 * (16 * 8 + 8 * 8))]
)
def test_a_shared_tile_covers_the_block_and_no_branch_holds_a_barrier(double, each_step, elements):
    (kernel,) = lower(shared_tiles(double=double)[1].tree, GPU)
    assert (kernel.grid.threads, [count.const for count in kernel.grid.blocks]) == ((2, 4, 1), [4, 3, 1])
    statements = list(flat.statements(kernel.body))
    shared = {b for a in statements if isinstance(a, flat.Allocate) for b in a.buffers if b.scope == "shared"}
    assert sum(buffer.size.const for buffer in shared) == elements
    assert [barriers([loop]) for loop in statements if isinstance(loop, flat.For) and barriers([loop])] == [each_step]
    assert not any(barriers([branch]) for branch in statements if isinstance(branch, flat.If))


def test_lanes_reduce_with_no_barrier():
    (kernel,) = lower(across_threads(8, axes=["lane"])[1].tree, GPU)[:1]
    assert "shuffle" in str(kernel)
    assert not barriers(kernel.body)


def test_indices_have_32_bits_only_if_they_fit():
    def reach(*sizes):
        _, s = matmul(*sizes)
        return lower(s.tree, GPU)[-1].grid.reach

    assert 40_000**2 <= reach(40_000, 40_000, 2).const < 2**31
    assert reach(50_000, 50_000, 2) is None
    assert tw.dim("n").atom in reach(tw.dim("n"), 8, 8).uses


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"max_threads": 4}, r"8 threads in a block, as \[2, 4, 1\], and the 'board' device allows 4"),
        ({"max_extents": (256, 2, 2)}, r"within \[256, 2, 2\]"),
        ({"shared_bytes": 512}, r"needs 768 bytes of shared memory \('a.cache' 512, 'b.cache' 256\).* allows 512"),
        ({"local_bytes": 32}, "bytes of local memory .* allows 32"),
    ],
)
def test_a_schedule_past_a_limit_is_refused_with_the_numbers(limits, message):
    with pytest.raises(tw.LimitError, match=message):
        lower(shared_tiles()[1].tree, replace(GPU, **limits))


def reduce_outside(s, i, j, k):
    s.reorder(k, j)
    s.bind(k, "thread.x")


def share_between_blocks(s, i, j, k):
    s.cache_read("c", "a", at=i)
    s.bind(j, "block.x")


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda s, i, j, k: s.parallel(i), "is a GPU; bind it to 'block.x'"),
        (lambda s, i, j, k: s.bind(i, "warp.x"), "the axes of 'board' are block.x"),
        (lambda s, i, j, k: s.bind(j, "lane"), "subgroups of 29 lanes, and the 'board' device has only of 8"),
        (lambda s, i, j, k: s.cache_read("c", "a", "shared"), "passes from one launch to the next"),
        (lambda s, i, j, k: s.cache_read("c", "a", "arena", i), "keeps none in the arena"),
        (lambda s, i, j, k: s.cache_read("c", "a", "subgroup", i), "no loop of its nest is bound to 'lane'"),
        (lambda s, i, j, k: (s.cache_write("c", "local", i), s.bind(j, "thread.x")), "several threads fill it"),
        (lambda s, i, j, k: (s.vectorize(i), s.bind(j, "thread.x")), "inside a vector"),
        (
            lambda s, i, j, k: (s.bind(i, "block.x"), s.double_buffer(s.cache_read("c", "a", "shared", i))),
            "serial loop",
        ),
        (reduce_outside, "reduces across threads, so its other loops must be outside"),
        (share_between_blocks, "blocks cannot wait for each other"),
    ],
)
def test_what_a_gpu_cannot_do_is_refused(steps, message):
    _, s = matmul()
    steps(s, *s.loops("c"))
    with pytest.raises(tw.Error, match=message):
        lower(s.tree, GPU)


def bytes_product(depth, dtype="int8"):
    x, w = tw.placeholder((3, depth), dtype), tw.placeholder((5, depth), dtype)
    s = tw.Schedule(tw.ops.dense(x, w, out_dtype="int32"))
    return s, s.split(s.loops("dense")[-1], [None, 4])[1]


def test_an_intrinsic_replaces_its_loops_where_the_target_has_it():
    s, quad = bytes_product(8)
    s.tensorize(quad, DOT4)
    again, _ = bytes_product(8)
    again.replay(s.trace[1:])
    assert "in dot4(4)" in str(again)
    assert "+= dot4(" in str(lower(s.tree, replace(GPU, intrinsics=(DOT4,)))[0])
    assert "dot4" not in str(lower(s.tree, GPU)[0])


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda: (made := bytes_product(9))[0].tensorize(made[1], DOT4), "cannot run a tail"),
        (lambda: (made := bytes_product(8, "uint8"))[0].tensorize(made[1], DOT4), "adds products of int8 and int8"),
        (lambda: (s := bytes_product(8)[0]).tensorize(s.loops("dense")[-2], DOT4), r"in loops of \[4\]"),
        (lambda: (s := matmul()[1]).double_buffer(s.cache_read("c", "a")), 'not a tile in "shared" memory'),
        (lambda: (s := matmul()[1]).bind(s.loops("c")[2], "vthread"), "all add into one element"),
        (lambda: [s.bind(loop, "thread.x") for s in [matmul(8, 8)[1]] for loop in s.loops("c")], "only a tile that"),
        (lambda: (s := matmul(tw.dim("n"))[1]).bind(s.loops("c")[0], "thread.x"), "not a constant"),
    ],
)
def test_refusals_of_the_primitives(steps, message):
    with pytest.raises(tw.ScheduleError, match=message):
        steps()
