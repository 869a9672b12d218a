"""A third party's plugin. Its targets are `cpu` under other keys, so that each has only the dense layers named here."""

import ctypes
import os
import time
from dataclasses import replace

import tilewright as tw
from tilewright.backends.cpu.llvm import LLVMCodegen
from tilewright.backends.cpu.processors import describe


class Wasteful(tw.Template, op="dense", target="planted", name="wasteful"):
    """Its default works out each sum 40 times, so that no noise in the timing can hide the better config."""

    def estimate(self, work):
        return 0.5

    def knobs(self, work):
        return {"repeats": tw.Choice(1, 40, default=40), "tile": tw.Choice((1, 1), (2, 1), (2, 2), default=(1, 1))}

    def depth(self, work):
        return work.inputs[1].shape[1]

    def compute(self, work, config):
        (x, w), again, k = work.inputs, tw.reduce_axis(config.get("repeats", 1)), tw.reduce_axis(self.depth(work))
        total = tw.compute(
            [x.shape[0], w.shape[0]], lambda n, o: tw.sum(self.data(x, n, k) * w[o, k], over=[k, again]), name="sums"
        )
        return tw.compute(total.shape, lambda n, o: total[n, o] / config.get("repeats", 1), name="dense")

    def data(self, x, row, k):
        return x[row, k]

    def schedule(self, s, work, config):
        for loop, size in zip(s.loops(s.output), config.get("tile", (1, 1)), strict=True):
            inner = s.split(loop, [None, size])[1]
        s.compute_at("sums", inner)


class Rival(Wasteful):
    def estimate(self, work):
        return 2

    def knobs(self, work):
        return {"variant": tw.Choice(*range(50), default=0)}


class Wrong(Rival, target="faulty", name="wrong"):
    def depth(self, work):
        return 1


class WrongAtOtherSizes(Rival, target="faulty", name="drops_tails"):
    def data(self, x, row, k):
        return tw.where(row < x.shape[0] // 4 * 4, x[row, k], 0)


class WrongOnOtherData(Rival, target="faulty", name="drops_signs"):
    def data(self, x, row, k):
        return abs(x[row, k])


class Crashes(Rival, target="faulty", name="crashes"):
    def schedule(self, s, work, config):
        ctypes.string_at(0)


class Raises(Rival, target="faulty", name="raises"):
    def knobs(self, work):
        raise ZeroDivisionError("no knobs today")


class Hangs(Rival, target="faulty", name="hangs"):
    """In its generated code."""

    def compute(self, work, config):
        return super().compute(work, {"repeats": 2**36})


class Honest(Rival, target="faulty", name="honest"):
    def knobs(self, work):
        return {"repeats": tw.Choice(4, default=4)}


class Default(Wasteful, target="faulty", name="default"):
    def knobs(self, work):
        return {"repeats": tw.Choice(40, default=40)}


class Slow(Wasteful, target="slow", name="slow"):
    """Many configs, each of which takes a while to build. It notes where and when each is built."""

    def knobs(self, work):
        return {"repeats": tw.Choice(1, 40, default=40), "variant": tw.Choice(*range(200), default=0)}

    def schedule(self, s, work, config):
        start = time.time()
        time.sleep(0.1)
        super().schedule(s, work, config)
        if path := os.environ.get("PLANTED_TRACE"):
            with open(path, "a") as file:
                file.write(f"{os.getpid()} {start} {time.time()}\n")


def backend(name):
    def described(options):
        plain = describe(replace(options, target="cpu", device=None))
        return replace(plain, name=name, keys=(name,), hardware=os.environ.get("PLANTED_HARDWARE", ""))

    return tw.Backend(name=name, summary="planted", describe=described, codegen=LLVMCodegen())


TILEWRIGHT_INTERFACE = 1


@tw.hookimpl
def tilewright_register(registry):
    from tilewright.backends.cpu.templates.rules import Elementwise, Reduction

    for name in ("planted", "faulty", "slow"):
        registry.add_backend(backend(name))
        registry.add_templates(*(type("Rule", (rule,), {"target": name}) for rule in (Elementwise, Reduction)))
    registry.add_templates(Wasteful, Slow, Default, Wrong, WrongAtOtherSizes, WrongOnOtherData)
    registry.add_templates(Crashes, Raises, Hangs, Honest)
