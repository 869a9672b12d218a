"""A throwaway plugin with templates under a general key, to show that they reach every target that builds on it."""

import sys
import types
from importlib.metadata import EntryPoint, entry_points

import tilewright as tw
from support import assert_close, configs, random_array
from tilewright.dispatch import plugins


def check_that_a_better_general_template_wins(target, key, device, monkeypatch, rng):
    """It is chosen where its estimate is the lowest, and not where it is the highest."""

    class Better(tw.Template, target=key, name="better"):
        cost = None

        def estimate(self, work):
            return self.cost

        def schedule(self, s, work, config):
            pass

    plugin = types.ModuleType("better")
    plugin.TILEWRIGHT_INTERFACE = 2
    templates = Better.for_ops("dense", "conv2d", "depthwise_conv2d")
    plugin.tilewright_register = tw.hookimpl(lambda registry: registry.add_templates(*templates))
    monkeypatch.setitem(sys.modules, "better", plugin)
    catalogue = plugins.load([*entry_points(group="tilewright"), EntryPoint("better", "better", "tilewright")])
    monkeypatch.setattr(plugins, "installed", lambda: catalogue)

    x = tw.placeholder((1, 8, 5, 7))
    y = tw.ops.conv(x, tw.constant(random_array(rng, (8, 8, 3, 3))), padding=1)
    y = tw.ops.depthwise_conv2d(y, tw.constant(random_array(rng, (8, 1, 3, 3))), padding=1)
    y = tw.ops.dense(y, tw.constant(random_array(rng, (5, 7))))
    data = random_array(rng, x.shape)
    want = tw.build([x], y, "reference")(data)
    for cost, expected in [(0.1, {"dense", "conv2d", "depthwise_conv2d"}), (5, set())]:
        Better.cost = cost
        with configs() as used:
            kernel = tw.build([x], y, target, device=device)
        assert {name.split("/")[1] for name in used if name.endswith("/better")} == expected
        assert_close(kernel(data), want)
