"""Choosing a processor, the emulator's own workings, and the code of the default kernels."""

import dataclasses
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import arm_loops
import tilewright as tw
from support import assert_close, random_array, run_onnxruntime, small_network
from tilewright import ops
from tilewright.compiler import pipeline
from tilewright.dispatch import plugins
from tilewright.runtime.options import Options
from tilewright_arm_cpu import target as described

AARCH64, ARMV7 = described.TRIPLES.values()


def pretend(monkeypatch, *host):
    monkeypatch.setattr(described, "host_processor", lambda: host)


@pytest.mark.parametrize("processor", described.PROCESSORS)
def test_every_processor_is_one_that_llvm_and_qemu_know(rng, capfd, processor):
    feeds = {"x": random_array(rng, (1, 8, 20, 20))}
    model = tw.compile(small_network(), f"arm_cpu:{processor}", device="emulated")
    assert_close(model.run(feeds)["y"], run_onnxruntime(small_network(), feeds)[0])
    assert (model.target, capfd.readouterr().err) == (f"arm_cpu:{processor}", "")


@pytest.mark.parametrize(
    ("host", "registers", "instructions"),
    [
        ((AARCH64, "cortex-a53", ()), 32, {"neon"}),
        ((AARCH64, "cortex-x4", ("dotprod", "i8mm")), 32, {"neon", "sdot", "smmla"}),
        ((ARMV7, "cortex-a72", ("neon", "vfp4", "hwdiv-arm")), 16, {"neon"}),
    ],
)
def test_cpu_means_arm_cpu_on_an_arm_host(monkeypatch, host, registers, instructions):
    pretend(monkeypatch, *host)
    backend, target = plugins.installed().resolve(Options("cpu", 2))
    assert (backend.name, target.keys[0], target.features) == ("arm_cpu", "arm_cpu", host[2])
    assert target.vector_registers == registers
    assert {x.name.partition(".")[0] for x in target.intrinsics} == {*instructions, "int16"}


def test_cpu_keeps_its_meaning_elsewhere(monkeypatch):
    pretend(monkeypatch, "x86_64-unknown-linux-gnu", "znver3", ("avx2",))
    assert plugins.installed().resolve(Options("cpu", 2))[0].name == "cpu"


@pytest.mark.parametrize(
    ("host", "name", "where", "message"),
    [
        ("x86_64-unknown-linux-gnu", "arm_cpu", None, "is for aarch64, .*device='emulated', or export"),
        (AARCH64, "arm_cpu:cortex-a7", None, "is for arm, "),
        (AARCH64, "arm_cpu:apple-m2", None, "needs i8mm, which this processor lacks; use 'cpu'"),
        (AARCH64, "arm_cpu:cortex-z1", "emulated", "names no processor .*cortex-a53, "),
        (AARCH64, "arm_cpu", 0, "has no device '0'"),
    ],
)
def test_what_cannot_run_is_refused(monkeypatch, host, name, where, message):
    pretend(monkeypatch, host, "cortex-a76", ("dotprod",))
    with pytest.raises(tw.Error, match=message):
        tw.compile(small_network(), name, device=where)


def test_missing_tools_are_named(monkeypatch, tmp_path):
    (tmp_path / "qemu-arm").symlink_to(shutil.which("qemu-arm"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(tw.Error, match=r"needs qemu-aarch64 and ld\.lld on the PATH; apt-get install qemu-user lld"):
        tw.compile(small_network(), "arm_cpu:aarch64", device="emulated")
    with pytest.raises(tw.Error, match=r"a linker is needed.*apt-get install lld"):
        tw.export(small_network(), tmp_path / "out", "arm_cpu:armv7")
    assert [finding.remedy for finding in described.diagnose()][-2:] == ["apt-get install qemu-user lld"] * 2


def test_a_second_start_compiles_nothing_and_runs_from_several_threads(monkeypatch, rng):
    source, feeds = small_network(("n", 8, 9, 9)), [{"x": random_array(rng, (n, 8, 9, 9))} for n in range(1, 5)]
    tw.compile(source, "arm_cpu:cortex-a55", device="emulated")
    monkeypatch.delattr(pipeline, "compile_graph")
    with ThreadPoolExecutor() as pool:
        results = pool.map(tw.compile(source, "arm_cpu:cortex-a55", device="emulated").run, feeds)
    for feed, result in zip(feeds, results, strict=True):
        assert_close(result["y"], run_onnxruntime(source, feed)[0])


@pytest.mark.parametrize("processor", ["cortex-a53", "cortex-a7"])
def test_the_emulator_catches_a_stray_read(processor):
    x = tw.placeholder((tw.dim("n"),))
    y = tw.compute(x.shape, lambda i: x[i + 1], in_bounds=True)
    with pytest.raises(tw.Error, match="stopped: Segmentation fault"):
        tw.build([x], y, f"arm_cpu:{processor}", device="emulated")(np.ones(5, "f"))


def test_the_emulator_lacks_what_its_processor_lacks(monkeypatch):
    monkeypatch.setitem(
        described.PROCESSORS, "cortex-a55", described.PROCESSORS["cortex-a55"]._replace(emulated_as="cortex-a53")
    )
    x = tw.placeholder((8, 8), "int8")
    with pytest.raises(tw.Error, match="stopped: Illegal instruction"):
        tw.build([x], ops.dense(x, x, out_dtype="int32"), "arm_cpu:cortex-a55", device="emulated")(np.ones((8, 8), "b"))


@pytest.mark.parametrize(("dtype", "instruction"), [("float32", "fmla"), ("int8", "sdot")])
@pytest.mark.parametrize("layer", arm_loops.LAYERS[2::3])
def test_default_loops_multiply_by_lane_with_no_spills(layer, dtype, instruction):
    loops = arm_loops.sum_loops(arm_loops.assembly(arm_loops.layer(*layer, dtype), "neoverse-n1"), instruction)
    loop = max(loops, key=lambda loop: arm_loops.count(loop, instruction))
    assert arm_loops.count(loop, instruction) >= 16
    assert arm_loops.spills(loop) == 0


def test_a_tile_that_is_too_large_is_seen_to_spill(monkeypatch):
    describe, backends = described.describe, plugins.installed().backends
    roomy = dataclasses.replace(
        backends["arm_cpu"], describe=lambda x: dataclasses.replace(describe(x), vector_registers=64)
    )
    monkeypatch.setitem(backends, "arm_cpu", roomy)
    text = arm_loops.assembly(arm_loops.layer(*arm_loops.LAYERS[-1], "float32"), "neoverse-n1")
    assert any(arm_loops.spills(loop) for loop in arm_loops.sum_loops(text, "fmla"))
