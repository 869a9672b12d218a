import platform

import pytest

import tilewright as tw
from support import assert_close, random_array, small_network
from tilewright.backends.cpu import processors
from tilewright.backends.cpu.llvm import workers
from tilewright.runtime.jit import host_processor
from tilewright.runtime.options import Options

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 processors")


@on_x86
@pytest.mark.parametrize(
    ("model", "needs", "vector_bytes"), [("k8", "sse3", 16), ("sandybridge", "avx", 32), ("znver2", "avx2", 32)]
)
def test_any_processor_that_llvm_knows_is_right(rng, model, needs, vector_bytes):
    if needs not in host_processor()[2]:
        pytest.skip(f"this processor has no {needs}")
    assert processors.describe(Options(f"cpu:{model}", 2)).vector_bytes == vector_bytes
    feeds = {"x": random_array(rng, (1, 8, 20, 20))}
    got, want = (tw.compile(small_network(), target).run(feeds)["y"] for target in (f"cpu:{model}", "reference"))
    assert_close(got, want)


@on_x86
def test_code_that_this_processor_cannot_run_is_refused(monkeypatch):
    triple, _, features = host_processor()
    old = tuple(name for name in features if not name.startswith("avx512"))
    monkeypatch.setattr(processors, "host_processor", lambda: (triple, "haswell", old))
    for model in ("x86-64-v4", "znver4"):
        with pytest.raises(tw.Error, match=f"'cpu:{model}' needs .*avx512f"):
            processors.describe.__wrapped__(Options(f"cpu:{model}", 1))


@pytest.mark.parametrize("helper", ["works", "dies", "is missing"])
def test_compiling_survives_its_helper_process(rng, monkeypatch, tmp_path, helper):
    monkeypatch.setattr(workers.host, "default_threads", lambda: 2)
    if helper == "dies":
        monkeypatch.setattr(workers.machine, "__file__", str(tmp_path / "absent.py"))
    if helper == "is missing":
        monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    x, data = tw.placeholder((9,)), random_array(rng, 9)
    results = tw.build([x], [tw.ops.add(x, n) for n in range(60)], threads=2)(data)
    for n, result in enumerate(results):
        assert_close(result, data + n)
