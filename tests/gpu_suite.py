"""The tests that every GPU target takes. A plugin's tests subclass a suite, and say what their own templates are."""

import numpy as np
import pytest

import tilewright as tw
from gpu_cases import GPUCase
from networks import network
from support import assert_close, assert_matches_reference, configs, distance, random_array
from tilewright import ops
from tilewright.dispatch import plugins


class Suite:
    target = ""
    templates = {}
    """A maker of workloads for each template, by its key."""
    models = {}
    """For each network, templates that it must go through."""

    def pytest_generate_tests(self, metafunc):
        if "key" in metafunc.fixturenames:
            metafunc.parametrize("key", self.templates)
        if "name" in metafunc.fixturenames:
            halves = self.models if metafunc.config.getoption("--full") else list(self.models)[-1:]
            pairs = [(name, "float32") for name in self.models] + [(name, "float16") for name in halves]
            metafunc.parametrize(("name", "precision"), pairs)

    def test_every_template_of_the_plugin_has_workloads(self):
        own = {
            "/".join(filter(None, (key, op, name)))
            for op, key, name in plugins.installed().templates
            if key == self.target
        }
        assert own <= self.templates.keys()

    @pytest.mark.seeds(5, 50)
    def test_template_matches_reference(self, key, seed, device):
        case = GPUCase([seed, *key.encode()])
        case.verify(self.templates[key](case), key, self.target, device)

    def test_network(self, name, precision, device):
        source, pairs = network(name)
        with configs() as used:
            model = tw.compile(source, self.target, device=device, precision=precision)
        assert set(self.models[name]) <= used.keys()
        for feeds, want in pairs:
            error = distance(next(iter(model.run(feeds).values())), want)
            assert 1e-5 < error < 2e-2 if precision == "float16" else error < 1e-4

    def test_flip_plus_one_is_one_kernel(self, device, rng):
        x = tw.placeholder((tw.dim("n"), 5, 7), name="x")
        model = tw.compile(tw.Graph([x], {"y": ops.add(ops.flip(x, -2), 1)}), self.target, device=device)
        for count in (1, 30):
            data = random_array(rng, (count, 5, 7))
            assert_close(model.run({"x": data})["y"], data[:, ::-1] + 1, 0)
            (kernel,) = model.profile({"x": data})
            assert kernel.label == "flip, add"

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
    def test_a_nan_stays_in_its_image_and_near_its_place(self, device, rng, groups):
        x, data = tw.placeholder((2, 16, 13, 13)), random_array(rng, (2, 16, 13, 13))
        data[1, :, 12, 0] = np.nan
        y = ops.relu(ops.conv(x, tw.constant(random_array(rng, (16, 16 // groups, 3, 3))), padding=1, groups=groups))
        spoiled = np.isnan(tw.build([x], y, self.target, device=device)(data))
        assert spoiled[1, :, 11:, :2].all()
        assert spoiled.sum() == spoiled[1, :, 8:, :4].sum()


class OpenCLSuite(Suite):
    @pytest.mark.seeds(1, 8)
    def test_template_is_clean_under_oclgrind(self, key, seed, capfd):
        """It reports races, strays and divergent barriers on standard error, and raises nothing."""
        case = GPUCase([seed, *key.encode()], small=True)
        case.verify(self.templates[key](case), key, self.target, "oclgrind")
        assert not (report := capfd.readouterr().err), report[:2000]
