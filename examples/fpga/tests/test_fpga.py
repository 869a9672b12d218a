import re

import numpy as np
import pytest

import tilewright as tw
from tilewright import testing

TARGETS = ["sdaccel", "aocl_sw_emu"]


def conformance():
    """The targets differ only in their hints, so they take the kit's cases in turn."""
    for turn, target in enumerate(TARGETS):
        for case in testing.cases(target, device="emulated", samples=2, strict=True)[turn::2]:
            yield pytest.param(case, id=f"{target}-{case}")


@pytest.mark.parametrize("case", list(conformance()))
def test_conformance(case):
    case.run()


@pytest.mark.parametrize("target", TARGETS)
def test_flip_plus_one(target):
    x, data = tw.placeholder((3, tw.dim("n"), 5)), np.arange(105, dtype="float32").reshape(3, 7, 5)
    for axis in (0, 1, -1):
        kernel = tw.build([x], tw.ops.add(tw.ops.flip(x, axis), 1), target, device="emulated")
        np.testing.assert_array_equal(kernel(data), np.flip(data, axis) + 1)


def kernels(target, folder):
    """The source of a product, of a flip and of a running total."""
    x, w = tw.placeholder((9, 30), name="x"), tw.placeholder((7, 30), name="w")
    outputs = {"product": tw.ops.dense(x, w), "flip": tw.ops.flip(x), "total": tw.ops.cumsum(x, 1)}
    for name, y in outputs.items():
        tw.export(tw.Graph([x, w], {name: y}), folder / name, target)
        yield (folder / name / "model.source").read_text().rpartition("#endif")[2]


def hints(source):
    """For each loop in order, the hint before it."""
    before = re.findall(r"(.*)\n *for \(", source)
    return [line.strip() if re.search("pragma|xcl_", line) else None for line in before]


@pytest.mark.parametrize("target", TARGETS)
def test_each_kernel_is_one_work_item(target, tmp_path):
    for source in kernels(target, tmp_path):
        count = source.count("void kernel")
        assert source.count("reqd_work_group_size(1, 1, 1)") == count > 0
        assert source.count("max_global_work_dim(0)") == (count if target == "aocl_sw_emu" else 0)
        assert not re.search(r"get_\w+_id|barrier|__local", source)


def test_xilinx_pipelines_the_innermost_loops(tmp_path):
    product, flip, _ = map(hints, kernels("sdaccel", tmp_path))
    assert product == [None, None, "__attribute__((xcl_pipeline_loop))"]
    assert flip == [None, "__attribute__((xcl_pipeline_loop))"]


def test_intel_asks_for_an_interval_of_one_only_where_nothing_is_carried(tmp_path):
    product, flip, total = map(hints, kernels("aocl_sw_emu", tmp_path))
    assert product == ["#pragma loop_coalesce 2", None, None]
    assert flip == ["#pragma loop_coalesce 2", "#pragma ii 1"]
    assert total[-1] is None


@pytest.mark.parametrize("target", TARGETS)
def test_a_bad_index_is_an_error(target):
    ids = tw.placeholder((2,), "int64")
    kernel = tw.build([ids], tw.ops.take(tw.constant(np.arange(5)), ids), target, device="emulated")
    with pytest.raises(tw.Error, match="out of range"):
        kernel(np.array([1, 5]))
    assert kernel(np.array([4, 1])).tolist() == [4, 1]


@pytest.mark.parametrize(
    ("target", "message"), [("sdaccel", "Xilinx's driver builds no source"), ("aocl_sw_emu", "finds no Emulation FPGA")]
)
def test_the_stand_in_is_never_a_silent_fallback(target, message):
    x = tw.placeholder((3,))
    with pytest.raises(tw.Error, match=f"{message}.*'emulated'"):
        tw.build([x], tw.ops.negative(x), target)
