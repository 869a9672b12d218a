"""A kernel library on this machine: its values, its C interface and its files."""

import json
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import tilewright as tw
from c_programs import check
from kernel_programs import OPS, SHAPES, Library, Machine, Request, Suite, oracle, random_variant
from support import CPU_TARGETS, assert_close, onnx_model, random_array, run_onnxruntime
from tilewright.dispatch import plugins

SMALL = {"variant": [{"op": "depthwise_conv2d", "window": 1}]}


class TestNative(Suite):
    machine = Machine("cpu")

    def test_cxx_reads_the_header(self, library):
        check(["c++", "-fsyntax-only", "-Wall", "-Werror", "-x", "c++", library.folder / "lib.h"])

    def test_it_needs_only_libc_and_links_into_a_shared_library(self, library, tmp_path):
        whole = ["-Wl,--whole-archive", library.folder / "liblib.a", "-Wl,--no-whole-archive"]
        check(["cc", "-shared", "-nodefaultlibs", "-Wl,-z,defs", *whole, "-lc", "-lpthread", "-o", tmp_path / "k.so"])


@pytest.mark.seeds(2, 12)
def test_older_processors(tmp_path, seed):
    rng, target = np.random.default_rng(100 + seed), CPU_TARGETS[-1 - seed % len(CPU_TARGETS)]
    Library({"variant": [random_variant(rng, op) for op in OPS]}, tmp_path, Machine(target)).assert_right(rng, SHAPES)


@pytest.mark.seeds(1, 4)
def test_the_largest_values_that_a_spec_allows(tmp_path, rng, seed):
    extremes = [{"window": 64, "pads": 32}, {"strides": 64}, {"dilations": 64, "pads": 64}, {"pads": (4096, 0, 0, 0)}]
    spec = {"variant": [{"op": OPS, "window": 3} | extremes[seed], {"op": OPS[1::2], "window": 2, "multiplier": 1024}]}
    Library(spec, tmp_path, Machine("cpu")).assert_right(rng, [(1, 1, 1, 1, 1), (2, 3, 5, 7, 2)])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the features are x86's")
def test_a_processor_that_lacks_features_is_refused_by_name(tmp_path):
    library = Library(SMALL, tmp_path, Machine("cpu:x86-64-v4"))
    request = Request(*library.kernels, (1, 1, 1, 1, 1), [np.ones(1, "f")] * 2, 4)
    ((message, shape, _),) = library.ask([request], ["qemu-x86_64", "-cpu", "Nehalem"])
    assert shape == (1, 1, 1, 1)
    assert all(word in message for word in ("this processor lacks", " avx2", " avx512f"))
    assert "sse4" not in message


@pytest.mark.parametrize("op", OPS)
def test_the_oracle_agrees_with_onnx_runtime(rng, op):
    attributes = {"strides": [2, 3], "dilations": [3, 2], "pads": [0, 2, 3, 1]}
    k = {"op": op, "window": [3, 2], "activation": "none", "dtype": "float32", "compute_dtype": "float32", **attributes}
    x, w = random_array(rng, (2, 3, 9, 8)), random_array(rng, (3, 3, 3, 2))
    groups = 3 if "depthwise" in op else 1
    node = helper.make_node("ConvTranspose" if "deconv" in op else "Conv", "xw", "y", group=groups, **attributes)
    model = onnx_model([node], {"x": x}, weights={"w": w.reshape(9, 1, 3, 2) if op == "depthwise_conv2d" else w})
    assert_close(oracle(k, x, w), run_onnxruntime(model, {"x": x})[0])


@pytest.mark.parametrize("op", OPS[2:])
def test_a_deconvolution_is_cropped_by_each_pad_and_spread_by_its_dilation(tmp_path, op):
    variant = {"op": op, "window": 2, "strides": 3, "dilations": (1, 2), "pads": (1, 0, 0, 2)}
    library = Library({"variant": variant}, tmp_path, Machine("cpu"))
    x, w = np.float32([[1, 10], [100, 1000]]), np.float32([[1, 2], [3, 4]])
    ((_, shape, data),) = library.ask([Request(*library.kernels, (1, 1, 2, 2, 1), (x, w), 64)])
    assert shape == (1, 1, (2 - 1) * 3 + 2 - 1, (2 - 1) * 3 + 3 - 2)
    want = [[3, 0, 4, 30], [0, 0, 0, 0], [100, 0, 200, 1000], [300, 0, 400, 3000]]
    assert np.frombuffer(data, "f").reshape(4, 4).tolist() == want


@pytest.mark.parametrize("op", OPS[2:])
def test_2x2_at_stride_2_takes_one_tap_for_each_output(tmp_path, op):
    """Any other product would bring an infinite weight or input into a finite output."""
    library = Library({"variant": {"op": op, "window": 2, "strides": 2}}, tmp_path, Machine("cpu"))
    x, w = np.float32([[1, 2, 3], [4, np.inf, 6]]), np.float32([[np.inf, 1], [2, 3]])
    ((_, _, data),) = library.ask([Request(*library.kernels, (1, 1, 2, 3, 1), (x, w), 96)])
    assert np.frombuffer(data, "f").reshape(4, 6).tolist() == np.kron(x, w).tolist()


def test_a_compute_dtype_rounds_the_operands_or_widens_the_sums(tmp_path):
    spec = {"variant": {"op": "conv2d", "window": 1, "compute_dtype": ["float16", "float32", "float64"]}}
    spec["variant"]["tiles"] = {"rows": 1, "vectors": 1}
    library = Library(spec, tmp_path, Machine("cpu"))
    x, w = np.float32([1 + 2**-12, 2**-30, -1]), np.ones(3, "f")
    answers = library.ask([Request(name, (1, 3, 1, 1, 1), (x, w), 4) for name in library.kernels])
    got = {
        k["compute_dtype"]: np.frombuffer(a[2], "f")[0] for k, a in zip(library.kernels.values(), answers, strict=True)
    }
    assert got == {"float16": 0, "float32": 2**-12, "float64": 2**-12 + 2**-30}


@pytest.mark.parametrize("op", OPS)
def test_each_tile_changes_the_code(tmp_path, op):
    def code_bytes(tiles):
        spec = {"variant": {"op": op, "window": 2, "strides": 2, "tiles": tiles}}
        archive, *_ = tw.export_kernels(spec, tmp_path / "lib")
        return int(check(["size", "-A", archive]).partition(b".text")[2].split()[0])

    if "depthwise" in op:
        assert code_bytes({"strip": 1}) < code_bytes({"strip": 4})
    else:
        least = code_bytes({"rows": 1, "vectors": 1})
        assert least < code_bytes({"rows": 3, "vectors": 1})
        assert least < code_bytes({"rows": 1, "vectors": 3})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_needs_no_tool_and_gives_the_same_bytes_again(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    paths = tw.export_kernels(SMALL, tmp_path / "lib")
    assert [path.name for path in paths] == ["libkernels.a", "kernels.h", "manifest.json"]
    first = contents(tmp_path / "lib")
    tw.export_kernels(SMALL, tmp_path / "lib")
    assert contents(tmp_path / "lib") == first
    fields = json.loads(first["manifest.json"])
    assert (fields["kind"], fields["format"]) == ("tilewright kernel library", 1)


def test_a_failed_build_leaves_the_earlier_one_whole(tmp_path):
    def interrupt(done, total, what):
        if done:
            raise KeyboardInterrupt

    tw.export_kernels(SMALL, folder := tmp_path / "lib")
    before = contents(folder)
    with pytest.raises(KeyboardInterrupt):
        tw.export_kernels({"variant": {"op": "depthwise_conv2d", "window": 2}}, folder, progress=interrupt)
    assert contents(folder) == before
    with pytest.raises(tw.Error, match=r"holds the kernel library 'kernels'.*a folder of its own"):
        tw.export_kernels(SMALL, folder, name="other", progress=interrupt)
    assert contents(folder) == before


def test_a_folder_of_another_kind_is_not_overwritten(tmp_path):
    graph = tw.Graph([x := tw.placeholder([2])], tw.ops.relu(x))
    tw.export(graph, tmp_path / "model")
    tw.export_kernels(SMALL, tmp_path / "lib")
    with pytest.raises(tw.Error, match="it is not empty"):
        tw.export_kernels(SMALL, tmp_path)
    with pytest.raises(tw.Error, match="that of a tilewright export; name a new folder"):
        tw.export_kernels(SMALL, tmp_path / "model")
    with pytest.raises(tw.Error, match="that of a tilewright kernel library; name a new folder"):
        tw.export(graph, tmp_path / "lib")
    with pytest.raises(tw.Error, match="that of a tilewright kernel library"):
        tw.load(tmp_path / "lib")


def test_only_a_cpu_has_a_kernel_library(tmp_path):
    for target in plugins.installed().backends.keys() - {"cpu", "arm_cpu"}:
        with pytest.raises(tw.Error, match=f"is for a CPU, and target '{target}'"):
            tw.export_kernels(SMALL, tmp_path / "lib", target)
    assert not (tmp_path / "lib").exists()


def test_the_command(tmp_path):
    def command(*arguments):
        line = [sys.executable, "-m", "tilewright", "kernels", "my edge-2.toml", *arguments]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)

    (spec := tmp_path / "my edge-2.toml").write_text('[[variant]]\nop = "depthwise_conv2d"\nwindow = 1\n')
    assert command("--list").stdout == "depthwise_conv2d_float32_k1x1_s1x1_d1x1_t0l0b0r0\n"
    assert "out/libmy_edge_2.a" in command("--target", "cpu", "-o", "out").stdout
    spec.write_text(spec.read_text() + "stride = 2")
    done = command("-o", "out")
    message = "error: my edge-2.toml: variant 1 (depthwise_conv2d): unknown key 'stride'; did you mean 'strides'?\n"
    assert (done.returncode, done.stderr) == (1, message)


def test_the_example_in_the_manual(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/kernel-library.md").read_text()
    for language, file in (("toml", "edge.toml"), ("c", "main.c")):
        (tmp_path / file).write_text(manual.partition(f"```{language}\n")[2].partition("```")[0])
    tw.export_kernels(tmp_path / "edge.toml", tmp_path / "edge")
    check(["cc", "main.c", "-Iedge", "-Ledge", "-ledge", "-pthread"], cwd=tmp_path)
    assert check([tmp_path / "a.out"]) == b"no error\n"
