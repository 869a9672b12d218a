"""Schedules written by hand and at random give the right values, and Oclgrind finds nothing in them."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from gpu_schedules import across_threads, random_schedule, shared_tiles
from support import assert_gives, compiled, configs, overrunning, python_blocks, random_array, write_demo_model
from tilewright import ops, testing
from tilewright.backends.gpu import lower as gpu
from tilewright.compiler import choosing
from tilewright.dispatch import plugins
from tilewright_opencl import devices, dialect, programs


@pytest.fixture(params=["chosen", "oclgrind"])
def checked_device(request, device, capfd):
    yield device if request.param == "chosen" else "oclgrind"
    assert capfd.readouterr().err[:2000] == ""


@pytest.mark.parametrize("double", [False, True])
def test_shared_tiles_with_tails_on_every_axis(checked_device, rng, double):
    inputs, s = shared_tiles(*map(tw.dim, "mnp"), double=double)
    kernel = tw.build(inputs, s, "opencl", device=checked_device)
    for m, n, p in [(19, 9, 21), (1, 1, 1), (16, 8, 8), (3, 2, 0)]:
        a, b = random_array(rng, (m, p)), random_array(rng, (p, n))
        assert_gives(kernel, [a, b], a @ b, rounds=1)


@pytest.mark.parametrize("extents", [(1,), (3,), (8,), (9,), (70,), (5, 13)])
def test_a_reduction_across_threads(checked_device, rng, extents):
    kernel = tw.build(
        *across_threads(*extents, axes=["thread.y", "thread.x"][-len(extents) :]), "opencl", device=checked_device
    )
    for length in (1, 8, 150):
        data = random_array(rng, (5, length), "int8")
        assert_gives(kernel, [data], data.argmax(1), rounds=1)


@pytest.mark.seeds(30, 1200)
def test_random_schedules(seed, capfd):
    kernel, s, arrays, want = random_schedule(seed, "opencl", "oclgrind")
    assert_gives(kernel, arrays, want, message=str(s), rounds=1)
    assert capfd.readouterr().err[:2000] == "", str(s)


@pytest.mark.parametrize("guard", ["a * 544 - a * b * c * 2 + i < 0", "a * b - a * c * 2 + i < 3", "i < b * c"])
def test_the_guard_of_a_last_block_holds(device, guard):
    """Left to itself, Intel's CPU runtime lets the whole block past the first two."""
    source = f"""{dialect.PRELUDE}
    TW_KERNEL __attribute__((reqd_work_group_size(32, 1, 1))) void fill(__global float* y, int a, int b, int c) {{
      const int block = get_group_id(0), thread = get_local_id(0);
      if ({guard.replace("i", "block * 32 + thread")}) vstore4((float4)(1), 0, y + (block * 128 + thread * 4));
    }}"""
    cl, sizes, got = devices.api(), {"a": 1, "b": 15, "c": 46}, np.zeros((864, 4), "f")
    context = devices.context(found := devices.find(device, "opencl", ""))
    queue, buffer = cl.CommandQueue(context), cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=got)
    kernel = cl.Kernel(programs._built(cl.Program(context, source), found), "fill")
    kernel(queue, (len(got),), (32,), buffer, *map(np.int32, sizes.values()))
    cl.enqueue_copy(queue, got, buffer)
    np.testing.assert_array_equal(got[:, 0], eval(guard, sizes | {"i": np.arange(len(got))}))


def test_oclgrind_finds_a_planted_race(monkeypatch, capfd, rng):
    monkeypatch.setattr(gpu, "place_barriers", lambda body, doubled: body)
    tw.build(*shared_tiles(4, 4, 9), "opencl", device="oclgrind")(random_array(rng, (4, 9)), random_array(rng, (9, 4)))
    assert "data race" in capfd.readouterr().err


def test_the_kit_fails_on_what_oclgrind_reports(monkeypatch):
    monkeypatch.setattr(gpu, "place_barriers", lambda body, doubled: body)
    with pytest.raises(testing.Failure, match=r"the device reports: .*(data race|Uninitialized)"):
        testing.cases("opencl", device="oclgrind", only="template/gpu/dense/direct", small=True)[0].run()


@pytest.mark.parametrize("only", ["op/exp", "model/unet"])
def test_the_kit_finds_a_write_past_an_output_or_an_intermediate(monkeypatch, device, only):
    own = (backends := plugins.installed().backends)["opencl"]
    monkeypatch.setitem(backends, "opencl", replace(own, codegen=overrunning(own.codegen, -1, lambda size: size)))
    with pytest.raises(testing.Failure, match="out of bounds, up to 4 bytes past the end of a buffer"):
        testing.cases("opencl", device=device, only=only)[0].run()


def test_oclgrind_finds_a_planted_stray_read(capfd):
    x = tw.placeholder((5,))
    tw.build([x], tw.compute((5,), lambda i: x[i + 1], in_bounds=True), "opencl", device="oclgrind")(np.ones(5, "f"))
    assert "Invalid read" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("knob", "threads", "blocks"),
    [
        ("row_threads", (1, 4, 1), 3 * 12 * 20),
        ("column_threads", (4, 1, 1), 3 * 48 * 5),
        ("rows", (1, 1, 1), 3 * 12 * 20),
    ],
)
def test_each_knob_shapes_the_loop_that_it_names(device, monkeypatch, knob, threads, blocks):
    """Three groups of 48 pixels by 20 filters, under a 1x7 window."""
    x, w = tw.placeholder((1, 6, 14, 15)), tw.placeholder((1, 7, 5, 60))
    ones = dict.fromkeys(["row_threads", "column_threads", "rows", "columns", "slices"], 1)
    configure = choosing.configure
    monkeypatch.setattr(choosing, "configure", lambda owner, knobs, _: configure(owner, knobs, ones | {knob: 4}))
    ((step,),) = (
        phase.steps for phase in compiled([x, w], ops.conv(x, w, groups=3, layout="NHWC"), "opencl", device).plan.phases
    )
    assert (step.grid.threads, step.grid.blocks[0].const) == (threads, blocks)


def test_a_config_past_the_limits_is_refused_with_the_numbers(device):
    x, w = tw.placeholder((64, 64)), tw.placeholder((64, 64))
    config = {"row_threads": 32, "column_threads": 32}
    with pytest.raises(tw.LimitError, match=r"dense: the schedule has 1024 threads in a block.* allows 256"):
        tw.build([x, w], ops.dense(x, w), "opencl", device="emulated", template="direct", config=config)


def test_int8_declines_groups_that_four_does_not_divide(device, rng):
    x, w = tw.placeholder((1, 12, 5, 5), "int8"), tw.placeholder((8, 6, 3, 3), "int8")
    y = ops.group_conv2d(x, w, 2, out_dtype="int32")
    with pytest.raises(tw.Error, match="a group has 6 channels and 4 filters; 4 must divide both"):
        tw.build([x, w], y, "opencl", device=device, template="int8")
    arrays = [random_array(rng, tensor.shape, "int8") for tensor in (x, w)]
    with configs() as used:
        assert_gives(tw.build([x, w], y, "opencl", device=device), arrays, tw.build([x, w], y, "reference")(*arrays))
    assert "gpu/group_conv2d/int8" not in used


def test_packed_int8_is_one_kernel_of_dot_products(device):
    x, w = tw.placeholder((1, 8, 9, 9, 4), "int8"), tw.placeholder((8, 4, 3, 3, 4, 4), "int8")
    y = ops.group_conv2d(
        x, w, 2, layout="NCHW4c", weight_layout="OIHW4o4i", padding="SAME", dilation=2, out_dtype="int32"
    )
    artifact = compiled([x, w], y, "opencl", device)
    assert (y.shape, len(artifact.plan.phases[0].steps)) == ((1, 8, 9, 9, 4), 1)
    assert b"tw_dot4(as_char4" in artifact.code["source"]


def test_the_schedule_in_the_docs_runs():
    exec(*python_blocks("docs/gpus.md"), names := {})
    assert "double" in str(names["s"])


def test_the_export_in_the_docs_runs(tmp_path, monkeypatch):
    write_demo_model(tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(python_blocks("docs/export.md")[-1], names := {})
    assert names["model"].target == "opencl"


@pytest.mark.conformance("opencl", only=["*/conv2d/direct", "*/reduction", "*/deformable_conv2d/direct"])
def test_kernels_with_64_bit_indices(monkeypatch, case):
    monkeypatch.setattr(gpu, "index_reach", lambda body, axes: None)
    case.run()
