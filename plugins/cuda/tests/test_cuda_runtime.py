"""The emulator, arrays that stay on the device, the cache, and each way in which things can be missing."""

import ctypes
import importlib.metadata
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from gpu_schedules import shared_tiles
from support import assert_close, random_array, run_python, small_network
from tilewright import ops
from tilewright.backends.gpu import lower as gpu
from tilewright_cuda import codegen, driver, nvrtc, target
from tilewright_cuda.dialect import CUDAC


def test_the_emulator_reports_a_barrier_that_some_threads_miss(monkeypatch, rng):
    monkeypatch.setattr(CUDAC, "barrier", lambda self, is_global: "if (threadIdx.x) __syncthreads();")
    kernel = tw.build(*shared_tiles(4, 4, 9), "cuda", device="emulated")
    with pytest.raises(tw.Error, match="barrier that some threads never reach"):
        kernel(random_array(rng, (4, 9)), random_array(rng, (9, 4)))


def test_the_emulator_gets_a_wrong_result_with_no_barriers(monkeypatch, rng):
    monkeypatch.setattr(gpu, "place_barriers", lambda body, doubled: body)
    a, b = random_array(rng, (9, 9)), random_array(rng, (9, 9))
    assert not np.allclose(tw.build(*shared_tiles(9, 9, 9), "cuda", device="emulated")(a, b), a @ b, atol=1e-3)


def test_the_emulator_reports_a_misaligned_vector(monkeypatch):
    x = tw.placeholder((9,))
    y = ops.slice(x, [1], [9])
    assert_close(tw.build([x], y, "cuda", device="emulated")(np.arange(9, dtype="f")), np.arange(1, 9, dtype="f"))
    monkeypatch.setattr(CUDAC, "can_move", lambda self, buffer, width, alignment: True)
    with pytest.raises(tw.Error, match="uses a misaligned vector"):
        tw.build([x], ops.relu(y), "cuda", device="emulated")(np.ones(9, "f"))


def altered(array, **changes):
    return SimpleNamespace(__cuda_array_interface__={**array.__cuda_array_interface__, **changes}, keeps=array)


def test_inputs_and_outputs_may_stay_on_the_device(device, rng):
    x, data = tw.placeholder((tw.dim("n"), 3), name="x"), random_array(rng, (8, 3))
    kernel = tw.build([x], ops.add(ops.flip(x, 0), 1), "cuda", device=device)
    first, second, third = (kernel(data * n, out="device") for n in (1, 2, 3))
    for _ in range(3):  # A run that is recorded must not be replayed on other arrays.
        assert_close(kernel(first), data + 2)
        assert_close(kernel(second), 2 * data + 2)
        assert kernel(first, out=third) is third
    assert_close(third.numpy(), data + 2)
    assert kernel(kernel(data[:0], out="device")).shape == (0, 3)

    start = first.__cuda_array_interface__["data"][0]
    misaligned = altered(first, shape=(7, 3), data=(start + 12, False))
    assert_close(kernel(misaligned), data[:-1] + 2)
    kernel(data[:7], out=misaligned)
    assert_close(first.numpy()[1:], data[6::-1] + 1)

    for arguments, out, message in [
        ([altered(first, strides=(4, 32))], None, "input 'x' is on the GPU, so it must be C-contiguous"),
        ([altered(first, typestr="<i4")], None, "must be float32, got int32"),
        ([altered(first, shape=(4, 6))], None, "must have shape"),
        ([altered(first, data=(data.ctypes.data, False))], None, "input 'x' is not in .*memory"),
        ([altered(first, data=None)], None, "cannot be read through __cuda_array_interface__"),
        ([first], first, "overlaps an input"),
        ([first], altered(second, data=(second.__cuda_array_interface__["data"][0], True)), "must be writable"),
    ]:
        with pytest.raises(tw.Error, match=message):
            kernel(*arguments, out=out)
    with pytest.raises(tw.Error, match="cannot leave outputs on its device"):
        tw.build([x], ops.relu(x))(data, out="device")


def test_a_second_start_loads_no_compiler(tmp_path, device):
    (tmp_path / "model.onnx").write_bytes(small_network().SerializeToString())
    script = """
        import sys, numpy as np, tilewright as tw
        y = tw.compile(sys.argv[1], "cuda", device=sys.argv[2]).run({"x": np.ones((1, 8, 20, 20), "f")})["y"]
        print("cuda.bindings.nvrtc" in sys.modules, "tilewright.schedule" in sys.modules, y.sum())
    """
    first, second = (run_python(script, tmp_path / "model.onnx", device).split() for _ in range(2))
    assert (first[:2], second) == (["True", "True"], ["False", "False", first[2]])


def test_an_index_out_of_range(device):
    table, indices = tw.placeholder((4,), name="table"), tw.placeholder((2,), "int64", "i")
    kernel = tw.build([table, indices], ops.take(table, indices), "cuda", device=device)
    with pytest.raises(tw.Error, match="an index in 'i' is out of range for axis 0 of 'table'"):
        kernel(np.ones(4, "f"), np.array([0, 4]))
    assert kernel(np.arange(4, dtype="f"), np.array([-1, 2])).tolist() == [3, 2]


def test_out_of_memory(device):
    x = tw.placeholder((tw.dim("n"),))
    kernel = tw.build([x], ops.broadcast_to(x, [x.shape[0]] * 2), "cuda", device=device)
    with pytest.raises(tw.Error, match=r"out of memory: cannot allocate 3,814,697 MB .*; use smaller inputs"):
        kernel(np.ones(10**6, "f"), out="device")


def test_a_config_past_the_cards_limits(device):
    x, w = tw.placeholder((512, 512)), tw.placeholder((512, 512))
    config = {"row_threads": 16, "column_threads": 16, "rows": 8, "columns": 8, "step": 32, "double_buffer": True}
    with pytest.raises(tw.LimitError, match=r"needs 67584 bytes of shared memory .* allows 49152; use smaller tiles"):
        tw.build([x, w], ops.dense(x, w), "cuda", device=device, template="direct", config=config)
    s = tw.Schedule(ops.relu(tall := tw.placeholder((70_000,))))
    s.bind(s.loops(s.output)[0], "block.y")
    with pytest.raises(tw.LimitError, match=r"\[1, 70000, 1\] blocks, and CUDA allows .*65535"):
        tw.build([tall], s, "cuda", device=device)(np.ones(70_000, "f"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (
            "cuda:sm_61",
            r"NVRTC \d+\.\d+ does not know sm_61, only sm_75, .*; for so old a card use the target 'opencl'",
        ),
        ("cuda:sm_81", "does not know sm_81, .*; name one of those"),
        ("cuda:sm_999", "does not know sm_999, .*; pip install --upgrade"),
        ("cuda:hopper", "names no architecture; use plain 'cuda', or a name such as 'cuda:sm_90'"),
    ],
)
def test_an_architecture_that_nvrtc_does_not_know(name, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(small_network(), name, device="emulated")


def test_a_failed_build_shows_the_log(monkeypatch):
    with pytest.raises(tw.Error, match=r"(?s)NVRTC .* failed.*Its log: .*error"):
        nvrtc.compile_cubin("no such code;", 80)
    monkeypatch.setattr(codegen.emulator, "PRELUDE", "no such code;")
    with pytest.raises(tw.Error, match=r"(?s)g\+\+ failed.*Its log: .*error"):
        tw.compile(small_network(), "cuda", device="emulated")


@pytest.mark.parametrize("missing", ["driver", "pycuda", "device 'emulated'"])
def test_what_is_missing_is_an_error_with_the_way_out_and_a_line_of_the_doctors(monkeypatch, missing):
    def no_library(name):
        raise OSError(name)

    def no_package(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(driver, "_api", driver._api.__wrapped__)
    monkeypatch.setattr(driver, "library", driver.library.__wrapped__)
    monkeypatch.setattr(
        ctypes, "CDLL", no_library if missing == "driver" else lambda name: SimpleNamespace(cuDriverGetVersion=id)
    )
    monkeypatch.setattr(importlib.metadata, "version", no_package)
    monkeypatch.setenv("PATH", "")
    device, remedy = {
        "driver": (None, "install one, or use device='emulated'"),
        "pycuda": (None, "install-pycuda.sh"),
        "device 'emulated'": ("emulated", "apt-get install g++"),
    }[missing]
    with pytest.raises(tw.Error) as raised:
        tw.compile(small_network(), "cuda", device=device)
    assert remedy in str(raised.value)
    assert remedy in {finding.subject: finding.remedy for finding in target.diagnose()}[missing]
