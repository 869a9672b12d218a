"""A slip in a template is an error that names both the slip and the template."""

import numpy as np
import pytest

import tilewright as tw
from support import assert_close, random_array
from tilewright.dispatch import plugins
from tilewright.dispatch.registry import Catalogue
from tilewright.plugin import gpu
from tilewright.plugin.templates import inline


class Doubling(tw.Template, op="dense", target="cpu", name="mine"):
    """A sound template with a stage of its own. Each test breaks one of its methods."""

    def knobs(self, work):
        return {"lanes": tw.Choice(2, 4, default=4)}

    def compute(self, work, config):
        x, w = work.inputs
        doubled = tw.compute(x.shape, lambda i, k: x[i, k] * 2, name="mine.doubled")
        k = tw.reduce_axis(x.shape[1])
        sums = tw.compute((x.shape[0], w.shape[0]), lambda i, o: tw.sum(doubled[i, k] * w[o, k] / 2, over=k))
        return tw.Stages(sums, doubled=doubled, unused=None)

    def schedule(self, s, work, config):
        inline(s, work.stages.doubled, work.stages.unused)


@pytest.fixture
def build(monkeypatch, rng):
    def build(cls):
        catalogue = Catalogue()
        catalogue.merge(plugins.installed())
        tw.Registry(catalogue, "mine").add_templates(cls)
        monkeypatch.setattr(plugins, "installed", lambda: catalogue)
        x = tw.placeholder((3, 5))
        data = random_array(rng, (3, 5))
        w = random_array(rng, (7, 5))
        assert_close(tw.build([x], tw.ops.dense(x, tw.constant(w)), template="mine")(data), data @ w.T)

    return build


def with_members(base=Doubling, **members):
    return type("Slipped", (base,), members)


def test_a_sound_template_inlines_its_stage(build):
    def schedule(self, s, work, config):
        before = len(s.blocks)
        Doubling.schedule(self, s, work, config)
        assert len(s.blocks) == before - 1

    build(with_members(schedule=schedule))


def test_a_bare_tensor_has_its_stages_under_their_own_names(build):
    def compute(self, work, config):
        return Doubling.compute(self, work, config).result

    def schedule(self, s, work, config):
        assert s.block(work.stages.doubled) is s.block("mine.doubled")
        inline(s, "mine.doubled", "conv.pad")
        inline(s, "mine.doubled")

    build(with_members(compute=compute, schedule=schedule))


@pytest.mark.parametrize(
    ("method", "slip", "message"),
    [
        ("schedule", lambda _, s, work, c: work.stages.dubled, "no stage named 'dubled'; the stages are result, doub"),
        ("schedule", lambda _, s, work, c: inline(s, "mine.dubled"), "'mine.dubled'.*no such stage.*'mine.doubled'"),
        ("schedule", lambda _, s, work, c: s.loops("typo"), "'typo': this schedule has no such block"),
        ("schedule", lambda _, s, work, c: c["lane"], "there is no knob 'lane'; the knobs are lanes$"),
        ("schedule", lambda _, s, work, c: s.vectorise, r"AttributeError: .*'vectorise'.* \(line \d+ of test_slips.py"),
        ("check", lambda _, work: work.attrs["dtype"], "there is no attribute 'dtype'; the attributes are out_dtype"),
        ("check", lambda _, work: work.input, "AttributeError: .*'input'"),
        ("check", lambda _, work: False, "it returned False; to decline, raise tw.Decline"),
        ("estimate", lambda _, work: None, "it must return a number, got None"),
        ("estimate", lambda _, work: np.nan, "it must return a number, got nan"),
        ("layouts", lambda _, work: {"layuot": "NHWC"}, "it asks for a 'layuot', but operator 'dense' has no layouts"),
        ("knobs", lambda _, work: {"lanes": 4}, "knob 'lanes' must be a tw.Choice, got 4"),
        ("knobs", lambda _, work: work.stages, "only its schedule can use it"),
        ("knobs", lambda _: {}, "TypeError: .* takes 1 positional argument"),
        ("compute", lambda _, work, c: None, "it must return a tensor or a tw.Stages, got NoneType"),
        ("compute", lambda _, work, c: tw.Stages(work.inputs[0], pad=3), "stage 'pad' must be a tensor"),
    ],
)
def test_a_slip_in_a_method_is_named(build, method, slip, message):
    with pytest.raises(tw.Error, match=f"^template 'cpu/dense/mine', in {method}: .*{message}"):
        build(with_members(**{method: slip}))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"estimte": lambda self, work: 0.1}, "has 'estimte', which overrides nothing .* did you mean 'estimate'"),
        ({"knob": lambda self, work: {}}, "has 'knob', .* did you mean 'knobs'"),
        ({"reads_move": True}, "has 'reads_move', .* did you mean 'reads_moved'"),
        ({"compute": lambda self, work, config: tw.ops.copy(work.inputs[0])}, r"computed .*\[3, 5\]"),
    ],
)
def test_a_slip_in_a_class_is_named(build, members, message):
    with pytest.raises(tw.Error, match=f"^template 'cpu/dense/mine' {message}"):
        build(with_members(**members))


@pytest.mark.parametrize(
    ("op", "advice"),
    [
        ("conv2D", "did you mean 'conv2d'"),
        ("xyzzy", "define it with"),
        ("slips.dubled", "did you mean 'slips.doubled'"),
    ],
)
def test_an_unknown_operator_is_named(build, op, advice):
    tw.ops.operator("slips.doubled")(lambda x: tw.ops.add(x, x))
    with pytest.raises(tw.Error, match=f"'cpu/{op}/mine' is for the operator '{op}', which does not exist; {advice}"):
        build(with_members(op=op))


def test_a_template_may_be_for_an_operator_of_a_package_that_is_not_imported():
    tw.Registry(Catalogue(), "mine").add_templates(with_members(op="another.package"))


def test_a_missing_schedule_is_named(build):
    with pytest.raises(tw.Error, match="template 'cpu/dense/mine' has no method 'schedule'"):
        build(with_members(tw.Template, op="dense", target="cpu", name="mine"))


def test_a_helper_may_have_a_name_like_a_methods(build):
    build(with_members(layout=lambda self: None, check=lambda self, work: self.layout(), unrelated=3))


def test_a_slip_in_a_rule_is_named():
    class Slipped(tw.Rule, target="cpu", name="mine"):
        def schedule(self, s, block, target, config):
            s.split(s.loops(block)[0], [None, config["lanes"]])

    catalogue = Catalogue()
    tw.Registry(catalogue, "mine").add_templates(Slipped)
    s = tw.Schedule(tw.compute((3,), lambda i: 1.0))
    with pytest.raises(tw.Error, match=r"^rule 'cpu/mine', in schedule: KeyError: 'lanes' \(line"):
        catalogue.templates[None, "cpu", "mine"].schedule(s, s.output, None, {})


def test_a_plugin_of_version_1_is_refused_only_for_what_has_changed():
    class Wider(gpu.Stencil, op="conv2d", target="board", name="wider"):
        lanes = (4, 8)

    class Overriding(gpu.Tiled, op="dense", target="board", name="overriding"):
        def multiply(self, s, p, groups, row, column, config):
            pass

    class Calling(Wider, name="calling"):
        def schedule(self, s, work, config):
            self.sum_in_registers(s, None, config)

    registry = tw.Registry(Catalogue(), "old", version=1)
    registry.add_templates(Wider)
    for cls, method in [(Overriding, "multiply"), (Calling, "sum_in_registers")]:
        with pytest.raises(tw.Error, match=f"version 1 .*/{cls.name}' uses '{method}', which changed in version 2"):
            registry.add_templates(cls)
