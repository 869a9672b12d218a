"""What our GPU targets take besides the kit: real networks against ONNX Runtime, exports, and extreme values."""

import json
import re

import numpy as np
import pytest

import tilewright as tw
from better_templates import check_that_a_better_general_template_wins
from control_models import decoder
from exactness import check_products_that_cancel
from export_cases import altered, truncated
from networks import network
from support import (
    assert_close,
    assert_matches_reference,
    compiled,
    configs,
    distance,
    modules_after_a_cpu_compile,
    random_array,
    run_onnxruntime,
    run_python,
)
from tilewright import ops


class Suite:
    target = ""
    variant = ""
    """What the target's name needs after it, to say enough with no device present."""
    models = {}
    """For each network, templates that it must go through. A quick run takes only the last."""

    def pytest_generate_tests(self, metafunc):
        if "name" in metafunc.fixturenames:
            metafunc.parametrize("name", list(self.models)[0 if metafunc.config.getoption("--full") else -1 :])

    @pytest.mark.parametrize("precision", ["float32", "float16"])
    def test_network(self, name, precision, device):
        source, pairs = network(name)
        with configs() as used:
            model = tw.compile(source, self.target, device=device, precision=precision)
        assert set(self.models[name]) <= used.keys()
        for feeds, want in pairs:
            error = distance(next(iter(model.run(feeds).values())), want)
            assert 1e-5 < error < 2e-2 if precision == "float16" else error < 1e-4

    def test_a_better_gpu_template_reaches_this_target(self, device, monkeypatch, rng):
        check_that_a_better_general_template_wins(self.target, "gpu", device, monkeypatch, rng)

    def test_a_cpu_compile_loads_none_of_its_templates(self):
        loaded = modules_after_a_cpu_compile()
        assert f"tilewright_{self.target}.plugin" in loaded
        heavy = r"backends\.gpu\.(c|lower|templates)|tilewright\.tools|plugin\.gpu|\.dialect"
        assert [name for name in loaded if name.startswith("tilewright") and re.search(heavy, name)] == []

    def test_flip_plus_one_is_one_kernel(self, device, rng):
        x = tw.placeholder((tw.dim("n"), 5, 7), name="x")
        model = tw.compile(tw.Graph([x], {"y": ops.add(ops.flip(x, -2), 1)}), self.target, device=device)
        for count in (1, 30):
            data = random_array(rng, (count, 5, 7))
            assert_close(model.run({"x": data})["y"], data[:, ::-1] + 1, 0)
            (kernel,) = model.profile({"x": data})
            assert kernel.label == "flip, add"

    def test_an_export_runs_a_loop_whose_tensors_grow(self, device, tmp_path):
        tw.export(model := decoder(), tmp_path / "export", self.target, device=device)
        feeds = {"prompt": np.array([[5, 1, 4]]), "most": np.array(12)}
        outputs = tw.load(tmp_path / "export", device=device).run(feeds).values()
        for got, want in zip(outputs, run_onnxruntime(model, feeds), strict=True):
            assert_close(got, want)

    @pytest.mark.parametrize("groups", [1, 2, 8])
    def test_constant_data_under_weights_that_vary(self, device, rng, groups):
        x, w = tw.constant(random_array(rng, (1, 8, 9, 9))), tw.placeholder((8, 8 // groups, 3, 3))
        results = ops.conv(x, w, padding=1, groups=groups), ops.dense(x, ops.reshape(w, [-1, 9]))
        assert_matches_reference([w], results, [random_array(rng, w.shape)], self.target, device=device)

    @pytest.mark.parametrize(("window", "dilation"), [(3, 18), (31, 1)])
    def test_a_depthwise_window_that_spans_much(self, device, rng, window, dilation):
        x, w = tw.placeholder((1, 16, 33, 33)), tw.constant(random_array(rng, (16, 1, window, window)))
        y = ops.conv(x, w, groups=16, dilation=dilation, padding="SAME")
        assert_matches_reference([x], y, [random_array(rng, x.shape)], self.target, 5e-4, device=device)

    def test_halves_are_multiplied_in_float32(self, device):
        x, w = tw.placeholder((1, 8, 6, 6)), np.full((8, 8, 1, 1), 300, "float32")
        y = ops.conv(ops.conv(x, tw.constant(np.eye(8, dtype="float32")[..., None, None])), tw.constant(w))
        kernel = tw.build([x], y, self.target, device=device, precision="float16")
        assert_close(kernel(np.full(x.shape, 300, "float32")), np.full(y.shape, 720_000, "float32"), 0)

    @pytest.mark.parametrize("groups", [1, 16])
    def test_a_nan_stays_in_the_windows_that_hold_it(self, device, rng, groups):
        x, data = tw.placeholder((2, 16, 13, 13)), random_array(rng, (2, 16, 13, 13))
        data[1, :, 12, 0] = np.nan
        y = ops.relu(ops.conv(x, tw.constant(random_array(rng, (16, 16 // groups, 3, 3))), padding=1, groups=groups))
        spoiled = np.isnan(tw.build([x], y, self.target, device=device)(data))
        assert spoiled[1, :, 11:, :2].all()
        assert spoiled.sum() == spoiled[1, :, 11:, :2].sum()

    @pytest.mark.parametrize(
        "before",
        [lambda x: ops.multiply(x, 2), ops.negative, lambda x: ops.multiply(x, -1), lambda x: ops.subtract(-0.0, x)],
        ids=["doubled", "negated", "times minus one", "from minus zero"],
    )
    def test_each_row_keeps_its_own_statistics_past_a_barrier(self, device, rng, before):
        """Intel's CPU runtime gives all of a block the same value of a float that was negated before a barrier."""
        x = tw.placeholder((4, 32))
        shifted = ops.add(x, before(ops.max(x, 1, keepdims=True)))
        results = ops.softmax(before(x)), ops.divide(shifted, ops.sum(ops.abs(shifted), 1, keepdims=True))
        assert_matches_reference([x], results, [random_array(rng, x.shape)], self.target, device=device)

    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    def test_products_round_before_another_node_adds_them(self, device, rng, dtype):
        check_products_that_cancel(rng, dtype, self.target, device=device)

    def test_only_a_buffer_that_no_thread_writes_is_restrict(self, device):
        """With that claim on the pivot, NVRTC lets a thread keep the old one past a barrier."""
        x, steps = tw.placeholder((64,), name="x"), tw.Steps()
        row, pivot = steps.array(x), steps.filled((1,), 1.0)
        with steps.loop(3) as column:
            pivot[0] = row[column]
            with steps.loop(64) as i:
                row[i] = row[i] / pivot[0] + 1
        y = steps.result(row)
        assert_matches_reference([x], y, [np.arange(2, 66, dtype="f")], self.target, device=device)
        source = compiled([x], y, self.target, device).code["source"].decode()
        pointers = re.findall(r"(const )?float\* (\w*restrict\w* )?\w+[,)]", source)
        assert {(bool(is_const), bool(claim)) for is_const, claim in pointers} == {(True, True), (False, False)}

    @pytest.mark.parametrize(("has_device", "storage"), [(False, "float32"), (False, "float16"), (True, "float32")])
    def test_an_export_loads_with_neither_llvm_nor_onnx(self, device, rng, tmp_path, has_device, storage):
        x, ids = tw.placeholder((tw.dim("n"), 8, 9, 11), name="x"), tw.placeholder((5,), "int64", name="ids")
        y = ops.relu(ops.conv(x, tw.constant(random_array(rng, (12, 8, 3, 3)) / 8), padding=1))
        y = ops.dense(ops.batch_flatten(ops.global_avg_pool(y)), tw.constant(random_array(rng, (7, 12))))
        graph = tw.Graph([x, ids], {"y": ops.take(y, ids, 1), "places": ops.argwhere(ids)})
        folder, options = tmp_path / "export", {"device": device} if has_device else {}
        tw.export(graph, folder, self.target + self.variant * (not has_device), precision=storage, **options)
        if self.variant and not has_device:
            device = "emulated"  # The real one may be of another architecture.

        feeds = {"x": random_array(rng, (3, 8, 9, 11)), "ids": np.array([6, 0, 2, 0, -1])}
        np.savez(tmp_path / "inputs.npz", **feeds)
        script = """
            import sys, numpy as np, tilewright as tw
            model, feeds = tw.load("export", device=sys.argv[1]), dict(np.load("inputs.npz"))
            np.savez("outputs.npz", **model.run(feeds))
            print(model.run(feeds | {"x": feeds["x"][:1]})["y"].shape)
            try:
                model.run(feeds | {"ids": feeds["ids"] + 1})
            except tw.Error as problem:
                print(problem)
            assert not {"llvmlite", "onnx", "google", "tilewright.compiler"} & sys.modules.keys()
        """
        shape, message = run_python(script, device, cwd=tmp_path).splitlines()
        assert (shape, "out of range" in message) == ("(1, 5)", True)
        for name, want in tw.compile(graph, "reference").run(feeds).items():
            assert_close(np.load(tmp_path / "outputs.npz")[name], want, 1e-4 if storage == "float32" else 1e-2)

        for file in json.loads((folder / "manifest.json").read_text())["files"]:
            whole = (folder / file).read_bytes()
            for damaged in (truncated(whole), altered(whole)) if whole else ():
                (folder / file).write_bytes(damaged)
                with pytest.raises(tw.Error, match=f"{file}: it has .*; copy it again"):
                    tw.load(folder, device=device)
            (folder / file).write_bytes(whole)
