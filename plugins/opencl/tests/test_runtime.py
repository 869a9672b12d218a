"""Choosing devices, the cache, copies and memory, and each way in which a run can fail."""

import dataclasses
import gc
import json
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest
from onnx.helper import make_node

import tilewright as tw
from control_models import BOOL, FLOAT, loop_body
from support import assert_close, onnx_model, random_array, run_onnxruntime, run_python, small_network
from tilewright import ops
from tilewright.plugin.backend import Options
from tilewright.runtime import on_device
from tilewright_opencl import backend, devices, programs
from tilewright_opencl.plugin import OPENCL
from tilewright_opencl.runtime import OpenCLDevice

OPEN = ("n", 8, 20, 20)


def spy(monkeypatch, owner, name):
    """The arguments of each call."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: (calls.append(args), function(*args, **options))[1])
    return calls


def test_a_second_start_builds_no_kernel_and_imports_no_compiler(tmp_path, device):
    (tmp_path / "model.onnx").write_bytes(small_network().SerializeToString())
    script = """
        import sys, numpy as np, pyopencl as cl, tilewright as tw
        program, from_source = cl.Program, []
        cl.Program = lambda *args: (from_source.append(len(args) == 2), program(*args))[1]
        y = tw.compile(sys.argv[1], "opencl", device=sys.argv[2]).run({"x": np.ones((1, 8, 20, 20), "f")})["y"]
        print(any(from_source), "tilewright.schedule" in sys.modules, y.sum())
    """
    first, second = (run_python(script, tmp_path / "model.onnx", device).split() for _ in range(2))
    assert (first[:2], second) == (["True", "True"], ["False", "False", first[2]])


def test_the_cache_tells_devices_drivers_and_precisions_apart(monkeypatch, rng):
    model, feeds = small_network((1, 8, 5, 5)), {"x": random_array(rng, (1, 8, 5, 5))}
    builds, (want,) = spy(monkeypatch, programs, "build"), run_onnxruntime(model, feeds)
    for count, options in [(1, {}), (1, {}), (2, {"precision": "float16"}), (3, {"device": "oclgrind"}), (3, {})]:
        assert_close(tw.compile(model, "opencl", **{"device": "emulated", **options}).run(feeds)["y"], want, 1e-2)
        assert len(builds) == count
    monkeypatch.setattr(devices, "identity", lambda device: "a newer driver")
    assert_close(tw.compile(model, "opencl", device="emulated").run(feeds)["y"], want)
    assert len(builds) == 4


def test_a_run_copies_only_inputs_and_outputs_and_memory_is_flat(monkeypatch, device, rng):
    live = weakref.WeakSet()

    class Counted(cl.Buffer):
        __hash__ = object.__hash__

        def __init__(self, *args):
            super().__init__(*args)
            live.add(self)

    monkeypatch.setattr(cl, "Buffer", Counted)
    model = tw.compile(small_network(OPEN), "opencl", device=device)
    model.run({"x": random_array(rng, (1, 8, 20, 20))})
    model.run({"x": random_array(rng, (40, 8, 20, 20))})
    held, copies = {id(buffer): buffer.size for buffer in live}, spy(monkeypatch, cl, "enqueue_copy")
    for run in range(100):
        x = random_array(rng, (run % 40 + 1, 8, 20, 20))
        y = model.run({"x": x})["y"]
        assert [array.nbytes for call in copies for array in call if isinstance(array, np.ndarray)] == [
            x.nbytes,
            y.nbytes,
        ]
        copies.clear()
    assert {id(buffer): buffer.size for buffer in live} == held
    del model
    gc.collect()
    assert not live


def test_threads_may_share_a_model(device, rng):
    proto = small_network(OPEN)
    model, feeds = (
        tw.compile(proto, "opencl", device=device),
        [{"x": random_array(rng, (n % 5, 8, 20, 20))} for n in range(24)],
    )
    with ThreadPoolExecutor(4) as pool:
        for feed, got in zip(feeds, pool.map(model.run, feeds), strict=True):
            assert_close(got["y"], tw.compile(proto).run(feed)["y"])


def test_profiling_events_time_each_kernel(device, rng):
    model = tw.compile(small_network(), "opencl", device=device)
    times = model.profile({"x": random_array(rng, (1, 8, 20, 20))})
    assert all(any(node in time.label for time in times) for node in ("first", "second"))
    assert all(0 < time.seconds < 10 for time in times)


def test_an_index_out_of_range_names_the_first_failure_and_the_next_run_works(device):
    table, first, second = tw.placeholder((4, 3), name="table"), *(tw.placeholder((2,), "int64", n) for n in ("i", "j"))
    kernel = tw.build(
        [table, first, second], [ops.take(table, first), ops.take(table, second)], "opencl", device=device
    )
    values, good = np.arange(12, dtype="f").reshape(4, 3), np.array([3, -4])
    for i, j, name in [([0, 4], [0, 9], "i"), (good, [2**40, 0], "j"), ([-5, 0], good, "i")]:
        with pytest.raises(
            tw.Error, match=f"an index in '{name}' is out of range for axis 0 of 'table', whose size is 4"
        ):
            kernel(values, np.array(i), np.array(j))
        assert_close(kernel(values, good, good)[1], values[good])


def test_names_stay_out_of_the_code(device):
    x = tw.placeholder((tw.dim('n"*/ é\n'),), name="*/ #error \n double")
    s = tw.Schedule(tw.compute(x.shape, lambda i: x[i] + 1, name="for(;;)", axes=["2 while"]))
    assert_close(tw.build([x], s, "opencl", device=device)(np.ones(3, "f")), np.full(3, 2, "f"))


def test_out_of_device_memory(monkeypatch):
    x = tw.placeholder((tw.dim("n"),))
    y = ops.max(ops.add(ops.expand_dims(x, 0), ops.expand_dims(x, 1)), 0, keepdims=True)
    kernel = tw.build([x], ops.add(ops.broadcast_to(x, [x.shape[0]] * 2), y), "opencl", device="oclgrind")
    with pytest.raises(
        tw.Error, match=r"out of memory: cannot allocate 488 MB for a run's tensors.* it has 128 MB.*use smaller inputs"
    ):
        kernel(np.ones(8000, "f"))
    assert_close(kernel(np.ones(3, "f")), np.full((3, 3), 3, "f"))

    def refuse(*args):
        raise cl.MemoryError("clEnqueueNDRangeKernel failed: MEM_OBJECT_ALLOCATION_FAILURE")

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", refuse)
    with pytest.raises(tw.Error, match=r"out of memory \(.*ALLOCATION_FAILURE\); use smaller inputs"):
        kernel(np.ones(3, "f"))


def test_sizes_past_32_bit_offsets_are_refused(monkeypatch, device):
    x = tw.placeholder((tw.dim("n"),))
    kernel = tw.build([x], ops.relu(x), "opencl", device=device)
    monkeypatch.setattr(on_device, "NARROW_LIMIT", 10_000)
    assert kernel(np.ones(5, "f")).sum() == 5
    with pytest.raises(tw.Error, match="too large for 32-bit offsets; compile for those very sizes"):
        kernel(np.ones(50_000, "f"))


def test_a_short_open_reduction_over_large_frames(device, rng):
    x, data = tw.placeholder([*map(tw.dim, "nhw")]), random_array(rng, (2, 3000, 2000))
    assert_close(tw.build([x], ops.mean(x, 0), "opencl", device=device)(data), data.mean(0))


def test_an_empty_constant_shares_no_place_with_a_weight(device, rng):
    x, w = tw.placeholder((5, 8)), random_array(rng, (8, 8))
    empty = tw.constant(np.zeros((5, 0), "f"))
    y = ops.concat([ops.dense(ops.relu(ops.concat([empty, x], 1)), tw.constant(w)), empty], 1)
    data = random_array(rng, x.shape)
    assert_close(tw.build([x], y, "opencl", device=device)(data), np.maximum(data, 0) @ w.T)


def test_a_failed_build_shows_the_log(monkeypatch, device):
    monkeypatch.setattr("tilewright_opencl.dialect.PRELUDE", "no such code;")
    with pytest.raises(tw.Error, match=r"(?s)compiler of .* failed; update its driver.*Its log: .*unknown type name"):
        tw.compile(small_network(), "opencl", device=device)


def test_defaults_shrink_when_a_built_kernel_allows_fewer_threads(monkeypatch, device, rng):
    info = cl.Kernel.get_work_group_info
    limit = cl.kernel_work_group_info.WORK_GROUP_SIZE
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda k, what, d: 16 if what == limit else info(k, what, d))
    launches, feeds = spy(monkeypatch, cl, "enqueue_nd_range_kernel"), {"x": random_array(rng, (1, 8, 20, 20))}
    assert_close(
        tw.compile(small_network(), "opencl", device=device).run(feeds)["y"], run_onnxruntime(small_network(), feeds)[0]
    )
    assert max(np.prod(call[3]) for call in launches) <= 16
    x = tw.placeholder((999,))
    with pytest.raises(tw.LimitError, match=r"64 threads in a block.* allows .*16"):
        tw.build([x], ops.relu(x), "opencl", device=device, template="elementwise", config={"threads": 64})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "oclgrind", "precision": "float16"}, r"has no fp16 \(cl_khr_fp16\); leave out precision="),
        ({"device": "emulated", "precision": "half"}, "precision must be 'float32', 'float16' or 'int8'"),
        ({"device": "emulated", "target": "opencl:fast"}, "takes no option"),
        ({"device": 1.5}, "device must be a name, an index or 'emulated'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(small_network(), **{"target": "opencl", **options})


def test_a_device_with_no_float64_refuses_it_and_still_has_every_function(monkeypatch):
    extensions = cl.Device.extensions
    monkeypatch.setattr(cl.Device, "extensions", property(lambda d: extensions.fget(d).replace("cl_khr_fp64", "")))
    x = tw.placeholder((2,))
    with pytest.raises(tw.Error, match=r"uses float64, which .* lacks; cast to float32"):
        tw.build([x], ops.cast(x, "float64"), "opencl", device="oclgrind")
    kernel = tw.build([x], ops.power(ops.power(x, 3), 1.5), "opencl", device="oclgrind")
    assert_close(kernel(np.array([1, 4], "f")), np.array([1, 512], "f"))


def with_drivers(folder, *names):
    """An environment in which the system lists just these emulators as its drivers."""
    for name in names:
        (folder / f"{name}.icd").write_text(f"{next(devices.EMULATORS[name].libraries()).resolve()}\n")
    return {**os.environ, "OCL_ICD_VENDORS": str(folder)}


TRY_DEVICES = """
    import json, sys, tilewright as tw
    x = tw.placeholder((2,))
    for device in json.loads(sys.argv[1]):
        try:
            print(tw.compile(tw.Graph([x], tw.ops.relu(x)), "opencl", device=device).device)
        except tw.Error as problem:
            print(problem)
    print(tw.compile(tw.Graph([x], tw.ops.relu(x))).target)
"""


def test_any_device_by_index_or_name(tmp_path):
    wanted = json.dumps([0, "1", "OCLGRIND sim", 2, "Radeon", ""])
    lines = run_python(TRY_DEVICES, wanted, env=with_drivers(tmp_path, "emulated", "oclgrind")).splitlines()
    assert sorted(lines[:2]) == sorted([devices.name(devices.find("emulated", "", "")), "Oclgrind Simulator"])
    assert lines[2] == "Oclgrind Simulator"
    for line, name in zip(lines[3:6], ["2", "Radeon", ""], strict=True):
        assert line.startswith(f"no device is '{name}'; set device= to one of 0 (")


def test_a_cpu_is_never_taken_for_a_gpu(tmp_path):
    assert "finds no OpenCL GPU; set device= to one of 0" in run_python(
        TRY_DEVICES, "[null]", env=with_drivers(tmp_path, "emulated")
    )


def test_no_driver_breaks_no_other_target(tmp_path):
    error, other = run_python(TRY_DEVICES, "[null]", env=with_drivers(tmp_path)).splitlines()
    assert "no OpenCL driver reports a device; install its OpenCL driver, or use device='emulated'" in error
    assert other.startswith("cpu")
    broken = "    import sys; sys.modules['pyopencl'] = None" + TRY_DEVICES
    error, other = run_python(broken, '["emulated"]').splitlines()
    assert (error.endswith("pip install pyopencl"), other[:3]) == (True, "cpu")


def test_other_targets_load_no_driver():
    assert run_python(TRY_DEVICES + "    print('pyopencl' in sys.modules)", "[]").split()[-1] == "False"


def test_a_missing_stand_in_names_the_command(monkeypatch):
    missing = devices.Emulator("The emulator", lambda: iter(()), "pip install it")
    monkeypatch.setitem(devices.EMULATORS, "absent", missing)
    with pytest.raises(tw.Error, match="The emulator is not installed; pip install it"):
        tw.compile(small_network(), "opencl", device="absent")
    assert ("device 'absent'", "The emulator is not installed", "pip install it") in backend.diagnose(OPENCL)


def test_doctor_and_the_other_commands(tmp_path):
    def command(*arguments):
        env = with_drivers(tmp_path)
        return subprocess.run([sys.executable, "-m", "tilewright", *arguments], capture_output=True, text=True, env=env)

    rows = {(row["plugin"], row["subject"]): row for row in json.loads(command("doctor", "--json").stdout)}
    assert [rows["opencl", f"device '{name}'"]["status"] for name in ("emulated", "oclgrind")] == ["ok", "ok"]
    assert "install its OpenCL driver" in rows["opencl", "default device"]["remedy"]
    assert "deformable_conv2d" in command("templates", "-t", "opencl").stdout
    (model := tmp_path / "model.onnx").write_bytes(small_network().SerializeToString())
    profile = ["--device", "emulated", "--seconds", "0", "--profile"]
    figures = json.loads(command("bench", model, "-t", "opencl", *profile, "--json").stdout)
    assert figures["stand_in"]
    assert 18 * 18 * 10 * 2 * 24 * 9 in [row["flops"] for row in figures["kernels"]]
    command("export", model, "-t", "opencl", "-o", tmp_path / "export")
    assert "times mean nothing" in command("bench", tmp_path / "export", *profile).stdout
    assert "void kernel0_0(" in command("inspect", model, "-t", "opencl", "--code").stdout
    assert (
        "Every kernel matches" in command("inspect", model, "-t", "opencl", "--device", "emulated", "--verify").stdout
    )
    failed = command("bench", model, "-t", "opencl")
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)


def test_a_forked_child_gets_an_error_and_not_a_hang(device):
    script = """
        import os, sys, numpy as np, tilewright as tw
        x = tw.placeholder((2,))
        build = lambda: tw.build([x], tw.ops.relu(x), "opencl", device=sys.argv[1])
        kernel = build()
        if not os.fork():
            for attempt in (lambda: kernel(np.ones(2, "f")), build):
                try:
                    attempt()
                except tw.Error as problem:
                    print(problem, flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(script, device).count("forked child; start processes by 'spawn'") == 2


def test_a_stand_in_keeps_to_the_lesser_limit_on_each_side_of_an_image():
    actual = devices.find("emulated", "", "")
    typical = dataclasses.replace(OPENCL, image_limit=(8, 2 * actual.image2d_max_width))
    assert backend.describe(typical, Options("opencl", 1, "emulated")).image_limit == (8, actual.image2d_max_width)


def test_a_run_allocates_once_and_a_loop_leaves_its_tensors_on_the_device(monkeypatch, device, rng):
    calls = []

    def counted(name):
        method = getattr(OpenCLDevice, name)
        monkeypatch.setattr(OpenCLDevice, name, lambda *arguments: calls.append(name) or method(*arguments))

    plain = tw.compile(small_network(), "opencl", device=device)
    body = loop_body([make_node("Neg", ["a"], ["b"])], {"a": FLOAT}, {"on": BOOL, "b": FLOAT})
    feeds = {"x": random_array(rng, (5, 3)), "count": np.array(21)}
    source = onnx_model([make_node("Loop", ["count", "", "x"], ["y"], body=body)], feeds)
    looping = tw.compile(source, "opencl", device=device)
    looping.run(feeds)
    for name in ("allocate", "upload", "download", "record"):
        counted(name)

    plain.run({"x": random_array(rng, (1, 8, 20, 20))})
    assert calls == ["allocate", "record", "upload", "download"]
    calls.clear()
    assert_close(looping.run(feeds)["y"], -feeds["x"], 0)
    assert [name for name in calls if name != "record"] == ["upload", "download"]
    assert calls.count("record") <= 4
