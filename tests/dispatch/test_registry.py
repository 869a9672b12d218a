"""Templates and plugins, through throwaway plugins that enter as a stranger's would."""

import sys
import types
from dataclasses import replace
from importlib.metadata import EntryPoint, entry_points

import pytest

import tilewright as tw
from support import assert_close, random_array
from tilewright.backends.cpu.llvm import LLVMCodegen
from tilewright.backends.cpu.processors import describe
from tilewright.dispatch import plugins

USED = []
BOARD = tw.Backend(
    name="board",
    summary="a CPU with templates of its own",
    describe=lambda options: replace(describe(options), name="board", keys=("board", "cpu")),
    codegen=LLVMCodegen(),
)


class Plain(tw.Template, op="dense", target="board", name="plain"):
    def check(self, work):
        if work.inputs[0].shape[0] > 9:
            raise tw.Decline("too many rows")

    def knobs(self, work):
        return {"lanes": tw.Choice(2, 4, default=4)}

    def schedule(self, s, work, config):
        USED.append((self.name, config["lanes"]))
        s.vectorize(s.split(s.loops(s.output)[-1], [None, config["lanes"]])[1])


class OneRow(Plain, name="one_row"):
    def estimate(self, work):
        return 0.5 if work.inputs[0].shape[0] == 1 else 2


@pytest.fixture
def install(monkeypatch):
    def install(**hooks):
        points = list(entry_points(group="tilewright"))
        for name, hook in hooks.items():
            module = types.ModuleType(f"plugin_{name}")
            if hook is not None:
                module.tilewright_register = tw.hookimpl(hook)
                module.TILEWRIGHT_INTERFACE = 1
                monkeypatch.setitem(sys.modules, module.__name__, module)
            points.append(EntryPoint(name, module.__name__, "tilewright"))
        registry = plugins.load(points)
        monkeypatch.setattr(plugins, "installed", lambda: registry)
        return registry

    USED.clear()
    return install


def board(registry):
    registry.add_backend(BOARD)
    registry.add_templates(Plain, OneRow)


def dense(rng, rows, **options):
    x, data, w = tw.placeholder((rows, 5)), random_array(rng, (rows, 5)), random_array(rng, (7, 5))
    assert_close(tw.build([x], tw.ops.dense(x, tw.constant(w)), "board", **options)(data), data @ w.T)


def test_the_cheapest_template_wins_and_a_tie_goes_to_the_most_specific_key(install, rng):
    install(board=board)
    for rows in (1, 3, 10):  # At 10 both decline, and the cpu key's takes over.
        dense(rng, rows)
    assert USED == [("one_row", 4), ("plain", 4)]


def test_a_template_and_its_knobs_can_be_forced(install, rng):
    install(board=board)
    dense(rng, 3, template="one_row", config={"lanes": 2})
    assert USED == [("one_row", 2)]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (10, {"template": "plain"}, "template 'board/dense/plain' declines: too many rows"),
        (3, {"template": "nope"}, "no template or rule named 'nope'.*one_row, pack, .*plain"),
        (3, {"template": "plain", "config": {"width": 2}}, "no knob 'width'; its knobs are lanes"),
        (3, {"template": "plain", "config": {"lanes": 3}}, r"must be one of \[2, 4\], got 3"),
        (3, {"config": {"lanes": 2}}, "name it with template="),
    ],
)
def test_a_bad_choice_is_refused(install, rng, rows, options, message):
    install(board=board)
    with pytest.raises(tw.Error, match=message):
        dense(rng, rows, **options)


def test_a_rule_takes_the_blocks_that_it_recognises(install, rng):
    class Square(tw.Rule, target="board", name="square"):
        def check(self, s, block, target):
            if len({loop.extent for loop in s.loops(block)}) != 1:
                raise tw.Decline("it is not square")

        def schedule(self, s, block, target, config):
            USED.append(block.tensors[0].shape)
            s.reorder(*s.loops(block)[::-1])

    install(board=board, square=lambda registry: registry.add_templates(Square))
    for shape in [(3, 3), (3, 4)]:
        x, data = tw.placeholder(shape), random_array(rng, shape)
        assert_close(tw.build([x], tw.ops.negative(x), "board")(data), -data)
    assert USED == [(3, 3)]


def test_a_bad_plugin_is_reported_and_left_out_whole(install, rng, caplog):
    def clash(registry):
        registry.add_backend(replace(BOARD, name="other"))
        registry.add_templates(Plain)

    registry = install(
        board=board,
        clash=clash,
        absent=None,
        misnamed=lambda registery: None,
        wrong=lambda registry: registry.add_templates(int),
    )
    assert list(registry.failures) == ["absent", "clash", "misnamed", "wrong"]
    assert "'board/dense/plain' is registered by both plugin 'board' and plugin 'clash'" in caplog.text
    dense(rng, 3)
    with pytest.raises(tw.Error, match=r"unknown target 'other'.*plugin 'clash' failed to load"):
        tw.build([], tw.compute((1,), lambda i: 1.0), "other")
