"""Whole models under qemu: through the emulator, and as exports in C programs."""

import subprocess

import numpy as np
import pytest

import tilewright as tw
from c_programs import CProgram, check
from control_models import decoder
from networks import network
from quantised_models import Builder, residual_network
from support import assert_close, configs, distance, random_array, run_onnxruntime, small_network
from tilewright import ops

COMPILERS = {"aarch64": "aarch64-linux-gnu-gcc", "arm": "arm-linux-gnueabihf-gcc"}
FAMILIES = [("cortex-a53", "aarch64", "cortex-a53"), ("cortex-a7", "arm", "cortex-a7"), ("armv7", "arm", "cortex-a9")]


def c_program(folder, family, processor, shared=False):
    root = ["-L", f"/usr/{COMPILERS[family].removesuffix('-gcc')}"]
    runner = [f"qemu-{family}", "-cpu", processor, *root]
    return CProgram(folder, folder.parent, [COMPILERS[family]], runner, shared)


@pytest.mark.parametrize(
    ("name", "processor", "templates"),
    [
        ("mobilenetv2", "cortex-a53", ["cpu/conv2d/direct", "arm_cpu/depthwise_conv2d/direct", "cpu/dense/pack"]),
        ("mobilenetv2", "cortex-a7", ["cpu/conv2d/direct", "arm_cpu/depthwise_conv2d/direct", "cpu/dense/pack"]),
        pytest.param("minilm", "cortex-a76", ["cpu/dense/pack"], marks=pytest.mark.long),
        pytest.param("resnet18", "neoverse-n1", ["cpu/conv2d/winograd"], marks=pytest.mark.long),
    ],
)
def test_network(name, processor, templates):
    source, pairs = network(name)
    with configs() as used:
        model = tw.compile(source, f"arm_cpu:{processor}", device="emulated")
    assert set(templates) <= used.keys()
    assert all("step" in used[name] for name in templates if name.startswith("cpu/"))  # They multiply by lane.
    assert model.device.endswith(f" as {processor}")
    for feeds, want in pairs:
        assert distance(next(iter(model.run(feeds).values())), want) < 1e-4


@pytest.mark.parametrize(("processor", "instruction"), [("cortex-a53", "neon"), ("cortex-a76", "sdot")])
def test_a_quantised_model_runs_on_the_best_instruction(rng, processor, instruction):
    source, feeds = residual_network(Builder(rng), "uint8"), {"x": random_array(rng, (2, 3, 14, 13))}
    with configs() as used:
        model = tw.compile(source, f"arm_cpu:{processor}", device="emulated")
    assert used["cpu/conv2d/int8"]["instruction"] == instruction
    assert_close(*model.run(feeds).values(), *run_onnxruntime(source, feeds), 0)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("processor", "family", "emulated_as"), FAMILIES)
def test_a_c_program_runs_an_export_at_several_sizes(tmp_path, rng, processor, family, emulated_as, shared):
    source = small_network(("n", 8, "h", "w"))
    tw.export(source, tmp_path / "out", f"arm_cpu:{processor}")
    program = c_program(tmp_path / "out", family, emulated_as, shared)
    for threads, shape in [(1, (1, 8, 3, 3)), (3, (2, 8, 23, 17)), (2, (5, 8, 7, 11))]:
        feeds = {"x": random_array(rng, shape)}
        assert_close(program.run(feeds, threads).outputs[0], run_onnxruntime(source, feeds)[0])
    assert "input 'x' must have shape [n, 8, h, w]" in program.run([np.zeros((1, 7, 5, 5), "f")]).message


@pytest.mark.parametrize(("processor", "family", "emulated_as"), FAMILIES)
def test_an_export_needs_only_the_c_library(tmp_path, rng, processor, family, emulated_as):
    """These take a library call on 32-bit ARM. Some of the integers round twice on their way to a float."""
    twice = [sign * (2**60 + 2**36 + low) for sign in (1, -1) for low in (0, 1)]
    whole = np.concatenate([rng.integers(-(2**63), 2**63 - 1, 60) >> rng.integers(0, 63, 60), twice])
    x = tw.placeholder([tw.dim("n")], "int64")
    results, wants = [], []
    for dtype in ("int64", "uint64", "int32", "uint32"):
        a, b = (t.astype(dtype) for t in (whole, whole[::-1] >> 9 | 1))
        tensors = ops.cast(x, dtype), ops.cast(tw.constant(b), dtype)
        results += [tw.compute([64], lambda i, t=tensors: t[0][i] / t[1][i])]
        wants += [
            np.array([abs(p) // abs(q) * (-1 if (p < 0) != (q < 0) else 1) for p, q in np.c_[a, b].tolist()], dtype)
        ]
        for real in ("float32", "float64"):
            results += [
                floats := ops.cast(tensors[0], real),
                tw.compute([64], lambda i, t=floats, to=dtype: tw.floor(t[i] / 4).astype(to)),
            ]
            wants += [a.astype(real), np.floor(a.astype(real) / 4).astype(dtype)]
    tw.export(tw.Graph([x], results), tmp_path / "out", f"arm_cpu:{processor}")
    undefined = check([COMPILERS[family].replace("gcc", "nm"), "-u", tmp_path / "out/model.o"]).decode()
    assert "__" not in undefined
    assert "floor" not in undefined
    for got, want in zip(c_program(tmp_path / "out", family, emulated_as).run([whole]).outputs, wants, strict=True):
        assert_close(got, want, 0)


@pytest.mark.parametrize(
    ("processor", "family", "older", "missing"),
    [
        ("neoverse-v1", "aarch64", "cortex-a53", "dotprod i8mm"),
        ("neoverse-v1", "aarch64", "cortex-a76", "i8mm"),
        ("cortex-a7", "arm", "cortex-a9", "vfp4 hwdiv-arm"),
        ("armv7", "arm", "cortex-a9,neon=off", "neon"),
    ],
)
def test_an_older_processor_refuses_an_export(tmp_path, rng, processor, family, older, missing):
    x, w, data = tw.placeholder((9, 40), "int8"), random_array(rng, (7, 40), "int8"), random_array(rng, (9, 40), "int8")
    tw.export(tw.Graph([x], ops.dense(x, tw.constant(w), out_dtype="int32")), tmp_path / "out", f"arm_cpu:{processor}")
    assert f"this processor lacks {missing};" in c_program(tmp_path / "out", family, older).run([data]).message
    (got,) = c_program(tmp_path / "out", family, "max").run([data]).outputs
    assert_close(got, data.astype("int32") @ w.T)


def test_the_command_exports_for_a_board(tmp_path):
    (tmp_path / "net.onnx").write_bytes(small_network().SerializeToString())
    check(["tilewright", "export", "net.onnx", "--target", "arm_cpu:cortex-a72", "-o", "out"], cwd=tmp_path)
    check([COMPILERS["aarch64"], "-static", "example.c", "net.o", "-pthread"], cwd=tmp_path / "out")
    assert check(["qemu-aarch64", "-cpu", "cortex-a72", "a.out"], cwd=tmp_path / "out") == b"output 0: 1 10 1 1\n"
    done = subprocess.run(["tilewright", "bench", tmp_path / "out"], capture_output=True, text=True)
    assert (done.returncode, "its code is for aarch64" in done.stderr) == (1, True)


@pytest.mark.parametrize(("name", "family", "processor"), FAMILIES[:2])
def test_an_export_runs_a_loop_whose_tensors_grow(tmp_path, name, family, processor):
    tw.export(model := decoder(), folder := tmp_path / "export", f"arm_cpu:{name}")
    feeds = {"prompt": np.array([[5, 1, 4]]), "most": np.array(12)}
    outputs = c_program(folder, family, processor).run(feeds).outputs
    for got, want in zip(outputs, run_onnxruntime(model, feeds), strict=True):
        assert_close(got, want)
