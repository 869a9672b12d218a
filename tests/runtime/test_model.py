"""What a compiled model accepts, and how it behaves among threads and processes."""

import concurrent.futures
import os
import time

import numpy as np
import onnx
import pytest

import tilewright as tw
from support import assert_close, random_array, run_python, small_network
from tilewright.target import host

SHAPE = (1, 8, 20, 20)


@pytest.fixture
def model():
    return tw.compile(small_network(), threads=2)


@pytest.fixture
def path(tmp_path):
    onnx.save(small_network(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, r"input 'x' is missing; the model takes x: float32\[1, 8, 20, 20\]"),
        ({"x": np.zeros(SHAPE, "f"), "z": 1}, "no input 'z'"),
        ({"x": np.zeros((8, 20, 20), "f")}, r"input 'x' must have shape \[1, 8, 20, 20\], got \[8, 20, 20\]"),
        ({"x": np.zeros((1, 8, 20, 21), "f")}, "axis 3 should be 20"),
        ({"x": np.zeros(SHAPE)}, "input 'x' must be float32, got float64"),
        ({"x": [1.0]}, "input 'x' must be a NumPy array or support DLPack, got list"),
        (np.zeros(SHAPE, "f"), "takes a dict of inputs by name"),
    ],
)
def test_a_bad_input_is_named(target, feeds, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(small_network(), target).run(feeds)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tpu"}, "unknown target 'tpu'; the installed targets are .*cpu.*reference"),
        ({"target": "cpu:pentium9"}, "'cpu:pentium9' names no .* processor that LLVM knows"),
        ({"target": "reference:fast"}, "takes no option"),
        ({"threads": 0}, "threads must be a whole number from 1"),
        ({"device": "emulated"}, "runs on this machine's processor"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(small_network(), **options)


def test_any_layout_of_an_input_works_and_is_left_alone(model, rng):
    class Foreign:
        def __dlpack__(self, **options):
            return data.__dlpack__(**options)

    data = random_array(rng, SHAPE)
    original, want = data.copy(), model.run({"x": data})["y"]
    read_only = np.frombuffer(data.tobytes(), "f").reshape(SHAPE)
    misaligned = np.frombuffer(b"." + data.tobytes(), "f", offset=1).reshape(SHAPE)
    strided = np.repeat(data, 2, -1)[..., ::2]
    for variant in (np.asfortranarray(data), strided, read_only, misaligned, data.astype(">f4"), Foreign()):
        assert_close(model.run({"x": variant})["y"], want, 0)
    assert_close(data, original, 0)


def test_outputs_belong_to_the_caller(model, rng):
    first = model.run({"x": random_array(rng, SHAPE)})["y"]
    kept = first.copy()
    assert not np.array_equal(model.run({"x": random_array(rng, SHAPE)})["y"], kept)
    assert_close(first, kept, 0)


def test_out_is_filled_in_place_or_refused(model, rng):
    feeds, buffer = {"x": random_array(rng, SHAPE)}, np.empty((1, 10, 1, 1), "f")
    assert model.run(feeds, out={"y": buffer})["y"] is buffer
    assert_close(buffer, model.run(feeds)["y"], 0)
    for out, message in [
        ({"z": buffer}, "no output 'z'"),
        ({"y": np.empty((1, 10), "f")}, r"must be float32\[1, 10, 1, 1\]"),
        ({"y": np.empty((1, 20, 1, 1), "f")[:, ::2]}, "C-contiguous"),
        ({"y": feeds["x"].reshape(-1)[:10].reshape(buffer.shape)}, "overlaps an input"),
    ]:
        with pytest.raises(tw.Error, match=message):
            model.run(feeds, out=out)


def test_one_model_serves_many_threads(model, rng):
    inputs = [{"x": random_array(rng, SHAPE)} for _ in range(8)]
    wants = [model.run(feeds)["y"] for feeds in inputs]

    def hammer(n):
        return all(np.array_equal(model.run(inputs[n])["y"], wants[n]) for _ in range(300))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(hammer, range(8)))


def test_threads_may_compile_at_once(rng):
    feeds = {"x": random_array(rng, SHAPE)}

    def both(seed):
        return [tw.compile(small_network(("n", 8, 20, 20), seed), t).run(feeds)["y"] for t in ("cpu", "reference")]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for got, want in pool.map(both, range(4)):
            assert_close(got, want)


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_every_iteration_runs_once_whether_workers_spin_or_sleep(threads):
    x = tw.placeholder((tw.dim("n"),), "int64")
    s = tw.Schedule(tw.compute(x.shape, lambda i: x[i] + i))
    s.parallel(s.loops(s.output)[0])
    kernel = tw.build([x], s, threads=threads)
    for size in [0, 1, 2, 15, 17, 1000, 100_003] * 3:
        out = np.full(size, -1)
        assert_close(kernel(np.arange(size), out=out), 2 * np.arange(size))
        time.sleep(size % 2 / 200)


def test_a_forked_child_has_its_own_workers_and_arena(path):
    script = """
        import os, signal, sys, numpy as np, tilewright as tw
        model = tw.compile(sys.argv[1], threads=2)
        inputs = [{"x": np.full((1, 8, 20, 20), n, "f")} for n in (1, 2)]
        wants = [model.run(feeds)["y"] for feeds in inputs]
        child = os.fork()
        signal.alarm(120)
        n = int(child == 0)
        right = all(np.array_equal(model.run(inputs[n])["y"], wants[n]) for _ in range(2000))
        if child == 0:
            os._exit(0 if right and len(os.listdir("/proc/self/task")) == 2 else 1)
        print(right, os.waitpid(child, 0)[1])
    """
    assert run_python(script, path) == "True 0\n"


def test_memory_is_flat_and_idle_workers_sleep(path):
    script = """
        import glob, sys, time, numpy as np, tilewright as tw
        model, feeds = tw.compile(sys.argv[1], threads=2), {"x": np.ones((1, 8, 20, 20), "f")}
        def pages_after(runs):
            for _ in range(runs):
                model.run(feeds)
            return int(open("/proc/self/statm").read().split()[1])
        print(-pages_after(50) + pages_after(5000))
        for _ in range(600):
            running = sum(open(task).read().split()[2] == "R" for task in glob.glob("/proc/self/task/*/stat"))
            if running == 1:
                break
            time.sleep(0.05)
        print(running)
    """
    growth, running = map(int, run_python(script, path).split())
    assert growth <= 16
    assert running == 1


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 2),
    ],
)
def test_default_threads_follow_cores_affinity_and_quota(tmp_path, monkeypatch, membership, files, threads):
    files = {
        **files,
        "membership": membership,
        **{f"cpu{n}/topology/thread_siblings_list": str(n % 8) for n in range(32)},
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name, value in {"_CPUS": tmp_path, "_CGROUP": tmp_path, "_MEMBERSHIP": tmp_path / "membership"}.items():
        monkeypatch.setattr(host, name, value)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(16)))
    assert host.default_threads() == threads


def test_a_child_forked_during_a_compile_can_run_and_compile(path):
    script = """
        import gc, os, signal, sys, threading, time, numpy as np, tilewright as tw
        os.environ["TILEWRIGHT_CACHE_MB"] = "0"
        model, feeds, done = tw.compile(sys.argv[1]), {"x": np.ones((1, 8, 20, 20), "f")}, threading.Event()
        def compile_until_done():
            while not done.is_set():
                tw.compile(sys.argv[1])
        threading.Thread(target=compile_until_done).start()
        statuses = []
        for n in range(6):
            time.sleep(0.03 * n)
            if (child := os.fork()) == 0:
                signal.alarm(60)
                same = np.array_equal(model.run(feeds)["y"], tw.compile(sys.argv[1]).run(feeds)["y"])
                os._exit(0 if same and gc.isenabled() else 1)
            statuses.append(os.waitpid(child, 0)[1])
        done.set()
        print(statuses)
    """
    assert run_python(script, path) == f"{[0] * 6}\n"


def test_a_model_in_a_reference_cycle_is_freed_safely():
    script = """
        import gc, tilewright as tw
        x = tw.placeholder((3,))
        for _ in range(3):
            cycle = [tw.build([x], tw.ops.relu(x))]
            cycle.append(cycle)
            del cycle
            gc.collect()
    """
    run_python(script, env={**os.environ, "MALLOC_PERTURB_": "165"})  # So that a use of freed memory crashes.
