"""The driver for matrix products on a CPU: a plugin's micro-kernel, narrow operands, and variants for few rows."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from support import CPU_TARGETS, assert_gives, assert_matches_reference, configs, python_blocks, random_array
from tilewright import ops
from tilewright.compiler.pipeline import compile_with_report
from tilewright.compiler.steering import Steering
from tilewright.dispatch import plugins
from tilewright.ir.guards import less_than
from tilewright.ir.index import as_index
from tilewright.ir.kernel import For, Prefetch, statements
from tilewright.ir.rewrite import Rewriter
from tilewright.lower import lower
from tilewright.plugin.cpu import Encoding, Product, multiply_add
from tilewright.plugin.ir import DOT4
from tilewright.runtime.options import Options


@pytest.fixture
def with_pairs(install_plugin):
    """Installs the plugin that the docs show."""
    install_plugin("pairs", python_blocks("docs/micro-kernels.md")[0])


def report_on(inputs, result):
    return compile_with_report(tw.Graph(inputs, result), *plugins.installed().resolve(Options("cpu", 2)), Steering())


@pytest.mark.parametrize("dtype", ["int16", "int8"])
def test_a_plugins_micro_kernel_serves_dense_at_any_size(with_pairs, rng, dtype):
    w = rng.integers(-128, 128, (21, 37)).astype(dtype)
    x = tw.placeholder((tw.dim("rows"), 37), "int16")
    with configs() as used:
        kernel = tw.build([x], ops.dense(x, tw.constant(w), out_dtype="int32"), threads=2)
    assert used["cpu/dense/pack"]["instruction"] == "pairs"
    for rows in (1, 7, 13, 50):
        data = rng.integers(-(2**15), 2**15, (rows, 37), np.int16)
        assert_gives(kernel, [data], data.astype("int32") @ w.astype("int32").T)


@pytest.mark.seeds(2, 30)
@pytest.mark.parametrize("op", ["conv2d/direct", "batch_matmul/pack"])
def test_a_plugins_micro_kernel_serves_the_other_products(with_pairs, seed, op):
    rng = np.random.default_rng(seed)
    shapes = [(2, 9, 6, 7), (11, 9, 3, 3)] if op == "conv2d/direct" else [(3, 13, 71), (3, 19, 71)]
    arrays = [rng.integers(-999, 999, shape, np.int16) for shape in shapes]
    x, w = (tw.placeholder(shape, "int16") for shape in shapes)
    if op == "conv2d/direct":
        result = ops.conv(x, w, padding=1, out_dtype="int32")
    else:
        result = ops.batch_matmul(x, w, out_dtype="int32")
    with configs(rng if seed else None) as used:
        assert_matches_reference([x, w], result, arrays, template=op.partition("/")[2])
    assert used[f"cpu/{op}"]["instruction"] == "pairs"


class Scaled(Encoding):
    """Its two methods do not undo each other, so the result shows that each has run."""

    def encode(self, value):
        return value.astype(self.stored) * 2

    def decode(self, stored, dtype):
        return stored.astype(dtype) * 3


def test_an_encoding_may_have_arithmetic_of_its_own(monkeypatch, rng):
    scaled = {tw.DType.FLOAT32: Scaled(tw.DType.FLOAT32)}
    kernel = replace(multiply_add(tw.DType.FLOAT32), data=scaled, weights=scaled, cost=0.5)
    monkeypatch.setattr(plugins.installed(), "micro_kernels", [kernel])
    data, w = random_array(rng, (13, 9)), random_array(rng, (21, 9))
    x = tw.placeholder(data.shape)
    assert_gives(tw.build([x], ops.dense(x, tw.constant(w))), [data], 36 * data @ w.T)


def test_a_micro_kernel_that_costs_more_than_the_multiply_add_is_not_the_default(monkeypatch):
    slow = replace(multiply_add(tw.DType.FLOAT32), name="slow", cost=2)
    monkeypatch.setattr(plugins.installed(), "micro_kernels", [slow])
    x = tw.placeholder((4, 8))
    with configs() as used:
        tw.build([x], ops.dense(x, tw.constant(np.ones((8, 8), "float32"))))
    assert used["cpu/dense/pack"]["instruction"] == "fma"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": [tw.DType.INT8]}, "data must map each dtype"),
        ({"weights": {tw.DType.INT8: Encoding(tw.DType.UINT8, 128)}}, "only the encodings of the data"),
        ({"instruction": DOT4}, r"must be \(depth, columns\)"),
        ({"lane_steps": 0}, "lane_steps must be"),
    ],
)
def test_a_slip_in_a_micro_kernel_is_named(change, message):
    with pytest.raises(tw.Error, match=f"micro-kernel 'fma': .*{message}"):
        replace(multiply_add(tw.DType.INT32), **change)


@pytest.mark.parametrize(
    ("dtype", "config"),
    [
        ("float16", {"widen": "load"}),
        ("float16", {"widen": "panel", "slice": 32, "row_tiles": 2}),
        ("bfloat16", {"widen": "panel", "slice": 0, "panels": 2}),
        ("bfloat16", {"widen": "whole", "prefetch": "weights"}),
    ],
)
@pytest.mark.parametrize("processor", CPU_TARGETS)
def test_16_bit_operands_give_the_sums_of_their_values(processor, rng, dtype, config):
    data, w = (random_array(rng, shape).astype(tw.DType(dtype).numpy) for shape in [(29, 150), (133, 150)])
    x = tw.placeholder(data.shape, dtype)
    options = {"template": "pack", "config": config}
    kernel = tw.build([x], ops.dense(x, tw.constant(w), out_dtype="float32"), processor, threads=2, **options)
    assert_gives(kernel, [data], data.astype("float32") @ w.astype("float32").T)


@pytest.mark.parametrize(("rows", "widen"), [(1, "load"), (200, "panel")])
def test_weights_that_a_model_widens_are_widened_once_for_many_rows(rng, rows, widen):
    data, w = random_array(rng, (rows, 700)), random_array(rng, (515, 700), "float16")
    x = tw.placeholder(data.shape)
    with configs() as used:
        kernel = tw.build([x], ops.dense(x, ops.cast(tw.constant(w), "float32")), CPU_TARGETS[-1], threads=2)
    assert used["cpu/dense/pack"]["widen"] == widen
    assert_gives(kernel, [data], data @ w.astype("float32").T, 1e-3)


def test_float16_images_are_widened_with_their_padding(rng):
    x, w = tw.placeholder((2, 9, 6, 7), "float16"), tw.constant(random_array(rng, (11, 9, 3, 2), "float16"))
    result = ops.conv(x, w, padding=1, stride=2, out_dtype="float32")
    assert_matches_reference([x], result, [random_array(rng, x.shape, "float16")], template="direct")


def test_variants_share_the_weights_and_meet_at_their_limits(cpu, rng):
    w = random_array(rng, (150, 300))
    x = tw.placeholder((tw.dim("rows"), 300))
    result = ops.relu(ops.dense(x, tw.constant(w)))
    tree = report_on([x], result).kernels[0].source.tree
    assert len(tree.variants) == 3
    assert all(variant.inputs == tree.inputs for _, variant in tree.variants)
    kernel = tw.build([x], result, cpu, threads=2)
    for rows in (*range(19), 75):
        data = random_array(rng, (rows, 300))
        assert_gives(kernel, [data], np.maximum(data @ w.T, 0), 1e-3)


def test_the_first_variant_whose_guard_holds_is_the_one_that_runs():
    """Unlike a template's variants, these give different results."""
    size = tw.dim("size")
    x = tw.placeholder((size,))
    main, small, medium = (tw.Schedule(tw.compute(x.shape, lambda i, n=n: x[i] + n)) for n in (1, 2, 3))
    main.tree.variants += [(less_than(size, 2), small.tree), (less_than(size, 5), medium.tree)]
    kernel = tw.build([x], main)
    assert [kernel(np.zeros(n, "float32"))[0] for n in (1, 2, 4, 5)] == [2, 3, 3, 1]


def test_a_prefetch_covers_the_next_panel_however_few_row_tiles_run():
    rows = tw.dim("rows")
    x, w = tw.placeholder((rows, 1)), tw.placeholder((2, 120))
    k = tw.reduce_axis(120)
    s = tw.Schedule(tw.compute((2, rows), lambda panel, row: tw.sum(x[row, 0] * w[panel, k], over=k)))
    panel, row, _ = s.loops(s.output)
    block, tile = s.split(row, [None, 6])
    s.reorder(block, panel)
    s.prefetch(w, panel, spread=tile)
    (kernel,) = lower(s.tree, plugins.installed().resolve(Options("cpu", 1))[1])
    first = next(statement for statement in statements(kernel.body) if isinstance(statement, Prefetch))
    zeros = {loop.var: as_index(0) for loop in statements(kernel.body) if isinstance(loop, For)}
    for count, share in [(2, 60), (3, 40), (6, 20), (50, 20)]:
        second_tile = Rewriter({**zeros, tile.var: as_index(1), rows.atom: as_index(count)})
        assert second_tile.index(first.offset).const == 120 + share


def test_a_subclass_of_the_driver_may_stage_the_data_itself(monkeypatch, rng):
    class Staged(Product):
        def data(self, config, shape, element):
            doubled = tw.compute(shape, lambda *at: element(*at) * 2, name="doubled", in_bounds=True)
            return lambda *at: doubled[at]

    monkeypatch.setattr("tilewright.plugin.cpu.Dense.product", Staged)
    data, w = random_array(rng, (13, 9)), random_array(rng, (21, 9))
    x = tw.placeholder(data.shape)
    assert_gives(tw.build([x], ops.dense(x, tw.constant(w))), [data], 2 * data @ w.T)


def test_a_cached_copy_converts_only_for_a_block_that_always_does():
    x = tw.placeholder((5,), "int8", "x")
    s = tw.Schedule(tw.compute((5,), lambda i: x[i].astype("int32") * 300))
    with pytest.raises(tw.ScheduleError, match="does not convert all that it reads of 'x' to int16"):
        s.cache_read(s.output, x, dtype="int16")
    assert s.cache_read(s.output, x, dtype="int32").tensors[0].dtype == "int32"
    data = np.int8([-128, -1, 0, 1, 127])
    assert_gives(tw.build([x], s), [data], data.astype("int32") * 300)
