import subprocess

import pytest

import gpu_suite
import tilewright as tw
from networks import network
from subgroup_shim import subgroups_in_local_memory
from support import assert_matches_reference, configs, random_array
from tilewright import ops
from tilewright_opencl import programs

OWN = ["template/intel_graphics", "template/gpu/reduction", "template/gpu/rows"]  # The rules use shuffles here.


@pytest.mark.conformance("intel_graphics", only=OWN, samples=(4, 50))
@pytest.mark.conformance("intel_graphics", only=["op", "symbolic", "fusion", "model"], samples=(1, 50), every=19)
def test_conformance(case):
    case.run()


@pytest.mark.conformance("intel_graphics", only=OWN, samples=(2, 8), every=2, device="oclgrind", small=True)
def test_oclgrind_finds_nothing(case):
    with subgroups_in_local_memory():
        case.run()


class TestIntelGraphics(gpu_suite.Suite):
    target = "intel_graphics"
    models = {
        "resnet18": ["intel_graphics/conv2d/subgroup", "intel_graphics/dense/subgroup"],
        "mobilenetv2": ["intel_graphics/conv2d/subgroup", "intel_graphics/depthwise_conv2d/direct"],
        "minilm": ["intel_graphics/dense/subgroup"],
    }


def test_without_the_extension_the_general_templates_take_over(rng):
    x, w = tw.placeholder((9, 5)), tw.constant(random_array(rng, (6, 5)))
    with pytest.raises(tw.Error, match="declines: the device lacks the extensions cl_intel_subgroups"):
        tw.build([x], ops.dense(x, w), "intel_graphics", template="subgroup", device="oclgrind")
    with configs() as used:
        assert_matches_reference(
            [x], ops.dense(x, w), [random_array(rng, x.shape)], "intel_graphics", device="oclgrind"
        )
    assert "gpu/dense/direct" in used


def spills(source, chip, folder):
    (folder / "kernels.cl").write_text(source)
    command = ["ocloc", "compile", "-file", "kernels.cl", "-device", chip]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return [line for line in (done.stdout + done.stderr).splitlines() if "spill" in line]


class Printed(Exception):
    pass


@pytest.mark.seeds(1, 9)
def test_default_kernels_compile_for_real_gpus_with_no_spills(seed, tmp_path, monkeypatch):
    """Compiled only: nothing here runs the code."""

    def stop(source, plan, device):
        raise Printed(source)

    monkeypatch.setattr(programs, "build", stop)
    with pytest.raises(Printed) as printed:
        tw.compile(network(["minilm", "resnet18", "mobilenetv2"][seed % 3])[0], "intel_graphics", device="emulated")
    assert spills(printed.value.args[0], ["tgllp", "skl", "dg2"][seed // 3], tmp_path) == []


def test_that_check_sees_spills(tmp_path):
    source = """__kernel __attribute__((intel_reqd_sub_group_size(16))) void k(__global float* x, int n) {
        float a[160];
        _Pragma("unroll") for (int i = 0; i < 160; i++) a[i] = x[get_global_id(0) + i * n];
        for (int k = 0; k < n; k++)
            _Pragma("unroll") for (int i = 0; i < 160; i++) a[i] = a[i] * x[k] + a[(i + 1) % 160];
        _Pragma("unroll") for (int i = 0; i < 160; i++) x[get_global_id(0) + i * n] = a[i];
    }"""
    assert spills(source, "tgllp", tmp_path)
