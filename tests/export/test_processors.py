"""Exports for one x86 processor, on another. qemu stands in for each, and faults on an instruction that it lacks."""

import platform
import re
import sys

import numpy as np
import pytest

import tilewright as tw
from c_programs import CProgram, check
from export_cases import exported, model
from support import assert_close, random_array, run_onnxruntime
from tilewright import ops

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="these are about x86 hosts")

WRONG_PROCESSOR = 4


def qemu(processor):
    return ["qemu-x86_64", "-cpu", processor]


@pytest.mark.parametrize(
    ("level", "processor", "named", "not_named"),
    [
        ("x86-64-v2", "core2duo", {"sse4.1", "sse4.2", "popcnt"}, {"ssse3", "avx"}),
        ("x86-64-v3", "Nehalem", {"avx", "avx2", "fma", "f16c", "bmi2"}, {"sse4.2", "avx512f"}),
        ("x86-64-v3", "SandyBridge", {"avx2", "fma"}, {"avx"}),
        ("x86-64-v3", "Haswell,-fma", {"fma"}, {"avx", "avx2"}),
        ("x86-64-v3", "Haswell,-xsave", {"avx", "avx2"}, {"bmi2"}),  # The system does not save the wide registers.
        ("x86-64-v4", "Haswell", {"avx512f", "avx512vl"}, {"avx2"}),
    ],
)
def test_an_older_processor_is_refused_with_what_it_lacks(tmp_path, level, processor, named, not_named):
    program = CProgram(exported("net", f"cpu:{level}"), tmp_path, runner=qemu(processor))
    result = program.run([np.ones((1, 8, 3, 3), "float32")])
    words = set(re.split("[ ,;]+", result.message))
    assert (result.code, named - words, not_named & words) == (WRONG_PROCESSOR, set(), set())


@pytest.mark.parametrize(
    ("level", "processor"),
    [
        ("x86-64", "qemu64,-pni"),
        ("x86-64-v2", "Nehalem"),
        ("x86-64-v3", "Haswell"),
        ("sandybridge", "SandyBridge"),
        ("znver3", "EPYC-Milan"),
    ],
)
def test_each_level_runs_on_the_oldest_processor_that_has_it(tmp_path, rng, level, processor):
    program = CProgram(exported("net", f"cpu:{level}"), tmp_path, runner=qemu(processor))
    feeds = {"x": random_array(rng, (2, 8, 7, 9))}
    assert_close(program.run(feeds).outputs[0], run_onnxruntime(model("net"), feeds)[0])


def test_load_names_what_an_older_processor_lacks(monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Nehalem")  # A choice made for the host would fault in NumPy's import.
    script = "import sys, tilewright as tw\ntry: tw.load(sys.argv[1])\nexcept tw.Error as problem: print(problem)"
    message = check([*qemu("Nehalem"), sys.executable, "-c", script, exported("net", "cpu:x86-64-v3")]).decode()
    assert re.search("this processor lacks.* avx2", message)


def test_the_plainest_processor_rounds_and_converts_with_no_libm(tmp_path):
    """The program is linked with no -lm."""
    edges = [0.0, 1e-30, 0.3, 0.49999997, 0.5, 1.5, 2.5, 2.75, 1023.5, 2**22 + 0.5, 2**23 - 0.5, 2**23 + 1, 2**31]
    edges += [2**51 + 0.5, 2**52 - 0.5, 2**52 + 1, 1e30, 65519, 65520, 6e-8, np.inf, np.nan]
    dtypes = [*map(tw.DType, ["float32", "float64", "float16", "bfloat16"])]
    functions = {tw.floor: np.floor, tw.ceil: np.ceil, tw.round: np.rint, tw.sqrt: np.sqrt}
    inputs, arrays, outputs, wants = [], [], [], []
    with np.errstate(all="ignore"):
        for dtype in dtypes:
            inputs.append(x := tw.placeholder((tw.dim("n"),), dtype))
            arrays.append(data := np.array([*edges, *np.negative(edges), 7]).astype(dtype.numpy))
            for ours, theirs in functions.items():
                outputs.append(tw.compute(x.shape, lambda i, ours=ours, x=x: ours(x[i])))
                wants.append(theirs(data.astype(float)).astype(dtype.numpy))
        for dtype in dtypes[1:]:
            outputs.append(ops.cast(inputs[0], dtype))
            wants.append(arrays[0].astype(dtype.numpy))
    tw.export(tw.Graph(inputs, {f"y{n}": y for n, y in enumerate(outputs)}), tmp_path / "out", "cpu:x86-64")
    results = CProgram(tmp_path / "out", tmp_path, runner=qemu("qemu64,-pni")).run(arrays).outputs
    for number, (got, want) in enumerate(zip(results, wants, strict=True)):
        assert_close(got, want, 0, f"output {number}")
        is_zero = want == 0
        assert (np.signbit(got[is_zero]) == np.signbit(want[is_zero])).all(), f"output {number}"
    assert not re.search(rb"hf|bf2|floor|ceil|rint|round", check(["nm", "-uj", tmp_path / "out/model.o"]))
