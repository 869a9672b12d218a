import numpy as np
import pytest

import tilewright as tw
from support import assert_gives, random_array
from tilewright.backends.cpu.llvm import LLVMCodegen
from tilewright.ir import kernel as flat
from tilewright.lower import lower

CPU = tw.Target(name="test", keys=("cpu",))


def tiled_product(rows):
    a, b, k = tw.placeholder((rows, 9), name="a"), tw.placeholder((9, 8), name="b"), tw.reduce_axis(9)
    s = tw.Schedule(tw.compute((rows, 8), lambda i, j: tw.sum(a[i, k] * b[k, j], over=k), name="c"))
    i, j, k = s.loops("c")
    tile, row = s.split(i, [None, 4])
    s.reorder(k, row, j)
    s.unroll(row)
    s.vectorize(j)
    s.cache_write("c", "local", at=tile)
    return s


def test_a_static_tail_is_one_test_per_tile_and_no_guarded_store():
    statements = list(flat.statements(lower(tiled_product(10).tree, CPU)[0].body))
    (test,) = [statement for statement in statements if isinstance(statement, flat.If)]
    assert [len(flat.stores(side)) for side in (test.body, test.otherwise)] == [3 * 4, 3 * 2]
    assert not any(statement.guards for statement in statements if isinstance(statement, flat.Store))


def test_a_symbolic_tail_leaves_the_full_tile_unguarded():
    statements = flat.statements(lower(tiled_product(tw.dim("n")).tree, CPU)[0].body)
    test = next(statement for statement in statements if isinstance(statement, flat.If))
    assert len(flat.stores(test.body)) == 3 * 4
    assert not any(store.guards for store in flat.stores(test.body))


def test_accumulators_live_in_registers():
    statements = flat.statements(lower(tiled_product(8).tree, CPU)[0].body)
    assert [b.scope for s in statements if isinstance(s, flat.Allocate) for b in s.buffers] == ["register"]


def test_a_sum_whose_terms_share_a_condition_tests_it_once(rng):
    a, wanted, k = tw.placeholder((7, 9), name="a"), tw.placeholder((7,), "bool", "wanted"), tw.reduce_axis(9)
    s = tw.Schedule(tw.compute((7,), lambda i: tw.sum(tw.where(wanted[i], a[i, k], 0), over=k), name="y"))
    s.split(s.loops("y")[0], [None, 4])
    stores = flat.stores(lower(s.tree, CPU)[0].body)
    assert [store.exits for store in stores if "wanted" in str(store.values)] == [True]
    x, rows = random_array(rng, a.shape), np.arange(7) % 3 == 0
    x[~rows] = np.nan
    assert_gives(tw.build([a, wanted], s), [x, rows], np.where(rows, x.sum(1), 0))


def two_stages(size):
    x = tw.placeholder((8, size), name="x")
    t = tw.compute(x.shape, lambda i, j: x[i, j] * 2, name="t")
    return x, tw.Schedule(tw.compute(x.shape, lambda i, j: t[i, size - 1 - j] + t[i, j], name="y"))


def test_a_large_tile_goes_to_the_workers_own_slice(rng):
    x, s = two_stages(50_000)
    s.compute_at("t", s.loops("y")[0])
    s.parallel(s.loops("y")[0])
    (kernel,) = lower(s.tree, CPU)
    assert (kernel.worker_bytes.const, kernel.workspace_bytes.const) == (200_000, 0)
    data = random_array(rng, x.shape)
    assert_gives(tw.build([x], s, threads=4), [data], 2 * (data + data[:, ::-1]))


@pytest.mark.parametrize(
    ("size", "steps", "message"),
    [
        (8, lambda s: s.bind(s.loops("y")[0], "block.x"), "bound to 'block.x'.*use parallel"),
        (8, lambda s: s.set_scope("t", "shared"), "scope 'shared'.*only local, arena"),
        (9999, lambda s: s.set_scope("t", "local"), "needs 319968 bytes of local memory"),
        (8, lambda s: (s.set_scope("t", "local"), s.parallel(s.loops("y")[0])), "several threads use it"),
        (9999, lambda s: [*map(s.unroll, [s.loops("y")[0], *s.split(s.loops("y")[1], [None, 99])])], "unroll fewer"),
    ],
)
def test_what_the_target_cannot_do_is_refused_at_build(size, steps, message):
    x, s = two_stages(size)
    steps(s)
    with pytest.raises(tw.Error, match=message):
        tw.build([x], s)


def test_checks_with_one_message_get_the_same_numbers_each_time():
    def lowered():
        table, ids = tw.placeholder((7,), name="table"), tw.placeholder((12,), "int64")
        s = tw.Schedule(tw.compute((), lambda: sum(table[ids[n]] for n in range(12))))
        return lower(s.tree, CPU)[0]

    kernels = [lowered() for _ in range(4)]
    assert len({LLVMCodegen().source(kernel, CPU) for kernel in kernels}) == 1


def test_kernels_compile_for_arm():
    """Compiled only: nothing here runs the code."""
    arm = tw.Target(name="arm", keys=("cpu",), triple="aarch64-unknown-linux-gnu", model="cortex-a76")
    (code,) = LLVMCodegen().compile(lower(tiled_product(tw.dim("n")).tree, arm), 1, arm)
    assert np.frombuffer(code, "<u2", 1, 18)[0] == 183  # ELF's number for AArch64.


def test_a_loop_of_at_most_one_iteration_may_have_none():
    x = tw.placeholder((tw.dim("n"), 16))
    first_row = tw.ops.slice(x, [0], [1])
    k = tw.reduce_axis(first_row.shape[0])
    kernel = tw.build([x], tw.compute([], lambda: tw.sum(tw.const(1, "int32"), over=k)))
    assert [kernel(np.ones((n, 16), "float32")) for n in (0, 1, 5)] == [0, 1, 1]
