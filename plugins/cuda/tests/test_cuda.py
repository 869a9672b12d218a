"""The templates. Every kernel here is compiled by NVRTC, and then run on the emulator, or with --device on a GPU."""

import json
import re

import numpy as np
import pytest
from cuda.bindings import nvrtc
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

import gpu_suite
import tilewright as tw
from gpu_schedules import across_threads, random_schedule
from networks import network
from support import assert_close, assert_gives, compiled, configs, onnx_model, random_array
from tilewright import ops
from tilewright.compiler.log import DeviceKey
from tilewright.compiler.models import compile_afresh
from tilewright.dispatch import plugins
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.options import Options
from tilewright_cuda import emulator
from tilewright_cuda.prelude import ON_THE_GPU, PRELUDE

SHARED = "conv2d group_conv2d depthwise_conv2d deformable_conv2d dense batch_matmul max_pool reduction rows"
OWN = ["template/cuda", *(f"template/gpu/{name}" for name in SHARED.split())]


@pytest.mark.conformance("cuda", only=OWN, samples=(4, 50))
@pytest.mark.conformance("cuda", only=["op", "symbolic", "fusion", "model"], samples=(1, 50), every=19)
def test_conformance(case):
    case.run()


class TestCUDA(gpu_suite.Suite):
    target = "cuda"
    variant = ":sm_86"
    models = {"minilm": ["gpu/rows"], "mobilenetv2": ["gpu/depthwise_conv2d/direct", "gpu/dense/vector"]}


def source_of(inputs, y, device):
    artifact = compiled(inputs, y, "cuda", device)
    return artifact.code["source"].decode(), [step for phase in artifact.plan.phases for step in phase.steps]


@pytest.mark.parametrize("op", [ops.softmax, ops.layer_norm, lambda x: ops.sum(x, 1)])
def test_rows_reduce_by_warp_shuffles(device, op):
    x = tw.placeholder((5000, 384))
    source, steps = source_of([x], op(x), device)
    assert ("__shfl_sync" in source, "__syncthreads" in source, len(steps)) == (True, False, 1)


def ptx_of(inputs, y, device):
    """What NVRTC makes of a graph's kernels."""
    kernels = json.loads(source_of(inputs, y, device)[0]).values()
    _, program = nvrtc.nvrtcCreateProgram("\n".join([ON_THE_GPU, PRELUDE, *kernels]).encode(), b"k.cu", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, 2, [b"--gpu-architecture=compute_90", b"--no-cache"])
    text = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, text)
    return text.decode()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nvrtc_makes_a_multiply_add_only_within_one_compute(device, dtype):
    """Compiled only. The assembler may fuse any product that is not marked `.rn`."""
    x, y = (tw.placeholder((3, 37), dtype) for _ in range(2))
    two_nodes = ptx_of([x, y], ops.add(ops.multiply(x, 0.3), ops.multiply(y, -0.3)), device)
    one_compute = ptx_of([x, y], tw.compute(x.shape, lambda i, j: x[i, j] * 0.3 + y[i, j]), device)
    assert set(re.findall(r"\b((?:mul|fma)[.a-z]*)\.f\d\d", two_nodes)) == {"mul.rn"}
    assert "fma.rn" in one_compute


def test_int8_is_dp4a_on_words_from_shared_memory(device):
    x, w = tw.placeholder((8, 64, 28, 28, 4), "int8"), tw.placeholder((64, 8, 3, 3, 4, 4), "int8")
    y = ops.group_conv2d(x, w, 8, layout="NCHW4c", weight_layout="OIHW4o4i", padding=1, out_dtype="int32")
    source, steps = source_of([x, w], y, device)
    assert ("__dp4a" in source, "tw_load<unsigned>" in source, "tw_bitcast" in source, len(steps)) == (
        True,
        True,
        False,
        1,
    )


@pytest.mark.parametrize("name", ["cuda:sm_75", "cuda:sm_90"])
def test_float16_precision_takes_the_tensor_cores_unless_the_weights_overflow(rng, name):
    x, w, data = tw.placeholder((40, 64)), random_array(rng, (24, 64)), random_array(rng, (40, 64))
    for scale, template in [(1, "cuda/dense/tensor_cores"), (1e6, "gpu/dense/direct")]:
        with configs() as used:
            kernel = tw.build([x], ops.dense(x, tw.constant(w * scale)), name, device="emulated", precision="float16")
        assert template in used
        rounded = [a.astype("float16").astype("f") if scale == 1 else a for a in (data, w)]
        assert_close(kernel(data) / np.float32(scale), rounded[0] @ rounded[1].T)


@pytest.mark.parametrize(("groups", "sharing", "has_mask"), [(1, 1, False), (2, 2, True)])
def test_deformconv_agrees_with_onnx_past_all_four_edges(device, rng, groups, sharing, has_mask):
    """Each edge is passed by a quarter of a cell, by more than a cell, and by far."""
    feeds = {
        "x": random_array(rng, (2, 4, 5, 6)),
        "offset": rng.uniform(-1.9, 1.9, (2, sharing * 18, 5, 6)).astype("f"),
    }
    feeds["offset"][0, :, :, :] = np.resize([0.75, -0.75, 0.25, -0.25, 1.5, -1.5, 40.5], (sharing * 18, 5, 6))
    feeds |= {"mask": random_array(rng, (2, sharing * 9, 5, 6))} if has_mask else {}
    weights = {"w": random_array(rng, (6, 4 // groups, 3, 3)), "b": random_array(rng, [6])}
    attributes = {"pads": [1] * 4, "group": groups, "offset_group": sharing, "kernel_shape": [3, 3]}
    node = make_node("DeformConv", ["x", "w", "offset", "b", *["mask"] * has_mask], ["y"], **attributes)
    model = onnx_model([node], feeds, weights=weights, opset=19)
    with configs() as used:
        ours = tw.compile(model, "cuda", device=device)
    assert "gpu/deformable_conv2d/direct" in used
    assert len(ours.profile(feeds)) == 1
    assert_close(ours.run(feeds)["y"], ReferenceEvaluator(model).run(None, feeds)[0])


@pytest.mark.parametrize(
    ("extents", "axes"), [((32,), ["lane"]), ((3, 8), ["thread.x", "lane"]), ((9, 4), ["thread.y", "lane"])]
)
def test_a_reduction_across_lanes(device, rng, extents, axes):
    kernel = tw.build(*across_threads(*extents, axes=axes), "cuda", device=device)
    for length in (1, 8, 150):
        data = random_array(rng, (5, length), "int8")
        assert_gives(kernel, [data], data.argmax(1), rounds=1)


@pytest.mark.seeds(6, 200)
def test_random_schedules(seed, device):
    kernel, s, arrays, want = random_schedule(seed, "cuda", device, ("thread.x", "thread.y", "vthread", "lane"))
    assert_gives(kernel, arrays, want, message=str(s), rounds=1)


def spilled(log):
    sizes = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
    assert len(sizes) == log.count("Compiling entry function") > 0
    return [each for each in sizes if each != ("0", "0", "0")]


@pytest.mark.seeds(1, 18)
def test_default_kernels_compile_with_no_spills(seed, monkeypatch):
    """Compiled only: nothing here runs the code."""
    name, architecture = ["resnet50", "mobilenetv2", "minilm"][seed % 3], [75, 80, 90][(seed + seed // 3) % 3]
    monkeypatch.setattr(emulator, "build", lambda kernels: b"")
    precision = "float32" if seed < 9 else "float16"
    artifact = compile_afresh(
        network(name)[0], Options(f"cuda:sm_{architecture}", 2, "emulated", precision), None, None
    )
    assert f"for 'sm_{architecture}'" in artifact.code["log"].decode()
    assert spilled(artifact.code["log"].decode()) == []


def test_that_check_sees_spills(monkeypatch):
    x, w = tw.placeholder((256, 256), "float64"), tw.placeholder((256, 256), "float64")
    monkeypatch.setattr(emulator, "build", lambda kernels: b"")
    monkeypatch.setattr(Artifact, "open", lambda self, device: logs.append(self.code["log"].decode()))
    logs, config = (
        [],
        {"row_threads": 32, "column_threads": 32, "rows": 8, "columns": 8, "step": 4, "double_buffer": False},
    )
    tw.build([x, w], ops.dense(x, w), "cuda", device="emulated", template="direct", config=config)
    assert spilled(logs[0])


@pytest.mark.parametrize(
    ("former", "current"),
    [("cuda/dense/direct", "gpu/dense/direct"), ("cuda/depthwise_conv2d/registers", "gpu/depthwise_conv2d/direct")],
)
def test_a_log_and_a_program_may_use_a_former_name(device, rng, tmp_path, caplog, former, current):
    if "dense" in former:
        x = tw.placeholder((2, 37))
        y = ops.dense(x, tw.constant(random_array(rng, (45, 37))))
        kernel = "x0: float32[2,37]; w1: float32[45,37]; dense(x0, w1, out_dtype=float32)"
    else:
        x = tw.placeholder((1, 9, 9, 8))
        y = ops.conv(x, tw.constant(random_array(rng, (5, 5, 1, 8))), groups=8, layout="NHWC")
        kernel = (
            "x0: float32[1,9,9,8]; w1: float32[5,5,1,8]; depthwise_conv2d(x0, w1, dilation=1, groups=8, layout=NHWC, "
            "out_dtype=float32, out_layout=NHWC, padding=0, stride=1, weight_layout=HWIO)"
        )
    options = Options("cuda", 2, device)
    here = DeviceKey.of(options, plugins.installed().resolve(options)[1])._asdict()
    record = {"format": 1, "outcome": "kept", "ratio": 0.5, "template": former, "config": {"rows": 4}, "time": 1}
    (log := tmp_path / "log.jsonl").write_text(json.dumps(record | {"kernel": kernel, "shapes": [], "device": here}))
    data = random_array(rng, x.shape)
    want = tw.build([x], y, "reference")(data)
    with configs() as logged:
        model = tw.compile(tw.Graph([x], {"y": y}), "cuda", device=device, threads=2, records=log)
    with configs() as forced:
        built = tw.build([x], y, "cuda", device=device, template=former.rpartition("/")[2], config={"rows": 4})
    assert (logged[current]["rows"], forced[current]["rows"], caplog.messages) == (4, 4, [])
    assert_close(model.run({x.name: data})["y"], want)
    assert_close(built(data), want)
