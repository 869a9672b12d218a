"""The real pycuda and our runtime on it, over a mock of NVIDIA's driver. No GPU takes part."""

import ctypes
import gc
import importlib.util
import itertools
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from control_models import decoder
from networks import network
from support import (
    assert_close,
    distance,
    python_blocks,
    random_array,
    run_onnxruntime,
    small_network,
    write_demo_model,
)
from tilewright import ops
from tilewright_cuda import driver, emulator, runtime, target

OPEN = ("n", 8, 20, 20)
_numbers = itertools.count()


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    path, source = (
        tmp_path_factory.mktemp("driver") / "libcuda.so.1",
        Path(__file__).with_name("mock_driver.cpp").read_text(),
    )
    (binding,) = Path(importlib.util.find_spec("pycuda").origin).parent.glob("_driver*.so")
    wanted = set(re.findall(r"\bcu[A-Z]\w+", subprocess.check_output(["nm", "-D", "-u", binding], text=True)))
    stubs = "".join(f'extern "C" int {name}() {{ return 801; }}\n' for name in wanted if f" {name}(" not in source)
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc++", "-", "-o", path]
    subprocess.run(command, input=source + stubs, text=True, check=True)
    return ctypes.CDLL(path)


@pytest.fixture(autouse=True)
def count(library, tmp_path, monkeypatch):
    """How often a function has been called, since this was last asked of it."""
    load, seen = runtime._PyCUDADevice.__init__, {}

    def load_on_the_mock(self, card, code):
        (path := tmp_path / f"{next(_numbers)}.so").write_bytes(emulator.build(json.loads(code["source"])))
        library.mock_use(bytes(path))
        load(self, card, code)

    def since(name):
        before, seen[name] = seen.get(name, 0), library.mock_count(name.encode())
        return seen[name] - before

    monkeypatch.setattr(runtime._PyCUDADevice, "__init__", load_on_the_mock)
    yield since
    gc.collect()
    assert [library.mock_bytes(), library.mock_depth(), since("no context"), since("faults")] == [0] * 4
    for made, freed in [
        ("cuStreamCreate", "cuStreamDestroy_v2"),
        ("cuGraphInstantiateWithFlags", "cuGraphExecDestroy"),
    ]:
        assert library.mock_count(made.encode()) == library.mock_count(freed.encode())


def test_a_network_whose_weights_are_larger_than_the_pinned_memory(count):
    source, pairs = network("minilm")
    model = tw.compile(source, "cuda")
    assert (model.target, model.device, count("cuDevicePrimaryCtxRetain")) == ("cuda:sm_90", "Mock H100", 1)
    for feeds, want in pairs:
        assert distance(model.run(feeds)["last_hidden_state"], want) < 1e-4


def test_copies_larger_than_the_pinned_memory(rng):
    x, data = tw.placeholder((5_000_001,)), random_array(rng, [5_000_001])
    assert_close(tw.build([x], ops.flip(x), "cuda")(data), data[::-1], 0)


def test_repeated_runs_are_one_graph_and_copy_only_inputs_and_outputs(count, library, rng):
    proto = small_network()
    model = tw.compile(proto, "cuda")
    for run in range(100):
        names = "cuLaunchKernel", "cuGraphLaunch", "cuMemAlloc_v2", "bytes copied"
        feeds, _ = {"x": random_array(rng, (1, 8, 20, 20))}, [*map(count, names)]
        assert_close(y := model.run(feeds)["y"], run_onnxruntime(proto, feeds)[0])
        launches, *others = map(count, names)
        assert (launches > 0, others) == (run < 2, [run > 0, run == 0, feeds["x"].nbytes + y.nbytes])


def test_a_driver_with_no_graphs_is_reported_and_still_right(monkeypatch, caplog, rng):
    monkeypatch.setenv("MOCK_NO_GRAPHS", "1")
    model, feeds = tw.compile(small_network(), "cuda"), {"x": random_array(rng, (1, 8, 20, 20))}
    for _ in range(3):
        assert_close(model.run(feeds)["y"], run_onnxruntime(small_network(), feeds)[0])
    assert caplog.text.count("no CUDA graph") == 1


def test_arrays_on_the_gpu_are_used_in_place(count, rng):
    x, data = tw.placeholder((tw.dim("n"), 3)), random_array(rng, (50, 3))
    kernel = tw.build([x], ops.add(ops.flip(x, 0), 1), "cuda")
    first, second = kernel(data, out="device"), kernel(data, out="device")
    count("bytes copied")
    assert kernel(first, out=second) is second
    assert count("bytes copied") == 0
    assert_close(second.numpy(), data + 1 + 1)

    interface = first.__cuda_array_interface__
    rest = SimpleNamespace(
        __cuda_array_interface__={**interface, "shape": (49, 3), "data": (interface["data"][0] + 12, False)}
    )
    assert_close(kernel(rest), data[:-1] + 1 + 1)
    on_the_host = SimpleNamespace(__cuda_array_interface__={**interface, "data": (data.ctypes.data, False)})
    with pytest.raises(tw.Error, match=r"not in the memory of device 0 \(Mock H100\); copy it there"):
        kernel(on_the_host)


def test_a_loop_takes_and_leaves_its_tensors_on_the_gpu():
    model, feeds = tw.compile(proto := decoder(), "cuda"), {"prompt": np.array([[5, 1, 4]]), "most": np.array(4)}
    first = model.run(feeds, out="device")
    again = model.run(feeds | {"prompt": first["tokens"]})
    wants = run_onnxruntime(proto, feeds | {"prompt": first["tokens"].numpy()})
    for got, want in zip(again.values(), wants, strict=True):
        assert_close(got, want)


def test_the_code_in_the_readme_runs(tmp_path, monkeypatch, capsys):
    write_demo_model(tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(*python_blocks("plugins/cuda/README.md"), {})
    assert capsys.readouterr().out == "(1, 1000)\n"


def test_threads_share_a_model_and_any_may_free_it(rng):
    proto = small_network(OPEN)
    models, feeds = [tw.compile(proto, "cuda")], [{"x": random_array(rng, (n % 3, 8, 20, 20))} for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for feed, got in zip(feeds, pool.map(models[0].run, feeds), strict=True):
            assert_close(got["y"], tw.compile(proto).run(feed)["y"])
        pool.submit(lambda: (models.clear(), gc.collect())).result()


def test_events_time_each_kernel(rng):
    times = tw.compile(small_network(), "cuda").profile({"x": random_array(rng, (1, 8, 20, 20))})
    assert len(times) >= 3
    assert {time.seconds for time in times} == {0.002}


def test_sizes_from_data_and_an_index_out_of_range():
    x = tw.placeholder((5,), "int64")
    kernel = tw.build([x], ops.take(x, ops.take(x, ops.argwhere(x))), "cuda")
    for _ in range(3):
        assert kernel(np.array([0, 3, 0, 1, 0])).tolist() == [[1], [3]]
        with pytest.raises(tw.Error, match="out of range"):
            kernel(np.array([0, 9, 0, 1, 0]))


def test_out_of_memory():
    x = tw.placeholder((tw.dim("n"),))
    kernel = tw.build([x], ops.broadcast_to(x, [x.shape[0]] * 2), "cuda")
    with pytest.raises(
        tw.Error, match=r"out of memory: cannot allocate 1,525 MB for a run's tensors, as 1,023 MB are free; use"
    ):
        kernel(np.ones(20_000, "f"))
    assert kernel(np.ones(2, "f")).sum() == 4


@pytest.mark.parametrize(
    ("name", "device", "message"),
    [
        ("cuda", 2, r"no CUDA device is '2'; the devices are 0 \(Mock H100\), 1 \(Mock V100\)"),
        ("cuda", "v100", "does not know sm_70, only sm_75.*; for so old a card use the target 'opencl'"),
        ("cuda:sm_80", "h100", "Mock H100 is sm_90, and cannot run 'cuda:sm_80'; use plain 'cuda'"),
    ],
)
def test_the_wrong_card(name, device, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(small_network(), name, device=device)


def test_an_export_runs_on_its_own_architecture_and_is_refused_on_another(tmp_path, rng):
    feeds = {"x": random_array(rng, (2, 8, 20, 20))}
    tw.export(small_network(OPEN), tmp_path / "export", "cuda:sm_80")
    with pytest.raises(tw.Error, match="built for cuda:sm_80, and Mock H100 is sm_90; export it again for cuda:sm_90"):
        tw.load(tmp_path / "export")
    for name in ("cuda:sm_90", "cuda"):
        tw.export(small_network(OPEN), tmp_path / "export", name)
        assert_close(tw.load(tmp_path / "export").run(feeds)["y"], run_onnxruntime(small_network(OPEN), feeds)[0])


def test_doctor_lists_the_cards_and_what_is_wrong_with_one():
    found = {finding.subject: finding for finding in target.diagnose()}
    assert (found["driver"].detail, found["device 0"].remedy) == ("for CUDA 13.0", None)
    assert "sm_70" in found["device 1"].detail
    assert "opencl" in found["device 1"].remedy
    assert len(driver.cards()) == 2
