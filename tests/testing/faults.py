"""A third party's plugin, with faults. Each target is `cpu` under another key, with one dense layer of its own."""

import ctypes
import time
from dataclasses import replace

import tilewright as tw
from support import overrunning
from tilewright.backends.cpu.llvm import LLVMCodegen
from tilewright.backends.cpu.processors import describe
from tilewright.backends.cpu.templates.rules import Elementwise, Reduction

TILEWRIGHT_INTERFACE = 1


class Sound(tw.Template, op="dense", target="sound", name="tiled"):
    """Sums K in tiles, over weights that it has packed in panels."""

    def check(self, work):
        if any(x.dtype != "float32" or x.ndim != 2 for x in work.inputs):
            raise tw.Decline("it takes matrices of float32")

    def knobs(self, work):
        return {"step": tw.Choice(2, 4, 8, default=4), "panel": tw.Choice(2, 4, 8, default=4)}

    def steps(self, depth, config):
        return (depth + config["step"] - 1) // config["step"]

    def packed_width(self, config):
        return config["panel"]

    def compute(self, work, config):
        (x, w), width, (columns, depth) = work.inputs, self.packed_width(config), work.inputs[1].shape
        shape = [columns + 1, depth, 8]
        packed = tw.compute(shape, lambda p, k, c: tw.where(p * width + c < columns, w[p * width + c, k], 0))
        step, rest = tw.reduce_axis(self.steps(depth, config)), tw.reduce_axis(config["step"])

        def element(row, column):
            k, (panel, within) = step * config["step"] + rest, (column // config["panel"], column % config["panel"])
            return tw.sum(tw.where(k < depth, x[row, k] * packed[panel, k, within], 0), over=[step, rest])

        return tw.compute([x.shape[0], columns], element)

    def schedule(self, s, work, config):
        pass


class DropsTail(Sound, target="dropped_tail"):
    def steps(self, depth, config):
        return depth // config["step"]


class SwapsKnobs(Sound, target="swapped_knob"):
    """Right for its default config."""

    def packed_width(self, config):
        return config["step"]


class AssumesSize(Sound, target="one_size"):
    """Right for static sizes, and for the open ones that the kit draws first."""

    def compute(self, work, config):
        whole, rows = super().compute(work, config), int(str(work.inputs[0].shape[0]).lstrip("n"))
        return tw.compute(whole.shape, lambda row, column: tw.where(row < rows, whole[row, column], 0))


class Crashes(Sound, target="deadly", name="crashes"):
    def schedule(self, s, work, config):
        ctypes.string_at(0)


class Hangs(Sound, target="deadly", name="hangs"):
    def schedule(self, s, work, config):
        time.sleep(1000)


class Raises(Sound, target="deadly", name="raises"):
    def knobs(self, work):
        return 1 / 0


class Declines(Sound, target="fussy", name="declines"):
    def check(self, work):
        raise tw.Decline("it takes only 4096 rows")


class NeverFits(Sound, target="fussy", name="never_fits"):
    def schedule(self, s, work, config):
        raise tw.LimitError("it needs 9 banks")


class SeldomFits(Sound, target="fussy", name="seldom_fits"):
    def schedule(self, s, work, config):
        if config["step"] != 4:
            raise tw.LimitError("it needs 9 banks")


@tw.ops.operator()
def triple(x):
    return tw.compute(x.shape, lambda i: x[i] * 3)


class Unknown(tw.Template, op="triple", target="fussy", name="unknown"):
    def schedule(self, s, work, config):
        pass


class Triple(Unknown, target="sound", name="known"):
    def workload(self, draw):
        return triple(draw.data([draw.size(5, 37)], open_axes=[0]))


class Doubles(Triple, target="new_operator"):
    def compute(self, work, config):
        return tw.compute(work.inputs[0].shape, lambda i: work.inputs[0][i] * 2)


class Flip(Unknown, op="flip", target="sound", name="plain"):
    pass


class Matrices(Elementwise, target="sound", name="matrices"):
    def check(self, s, block, target):
        if block.reducer or len(block.axes) != 2:
            raise tw.Decline("it maps only matrices")


class OnlyFloats(LLVMCodegen):
    def compile(self, kernels, count, target):
        kernels = list(kernels)
        if any(x.dtype == "bool" for kernel in kernels for x in kernel.arguments):
            raise tw.Error("it has no truth values")
        return super().compile(kernels, count, target)


def backend(name, codegen):
    def described(options):
        return replace(describe(replace(options, target="cpu")), name=name, keys=(name, "general"))

    return tw.Backend(name=name, summary="planted", describe=described, codegen=codegen)


@tw.hookimpl
def tilewright_register(registry):
    codegens = dict.fromkeys(["sound", "dropped_tail", "swapped_knob", "one_size", "deadly", "new_operator"])
    codegens["fussy"] = OnlyFloats()
    codegens["past_the_end"] = overrunning(LLVMCodegen(), -1, lambda size: size)
    codegens["before_the_start"] = overrunning(LLVMCodegen(), -1, lambda size: size * 0 - 1)
    codegens["over_an_input"] = overrunning(LLVMCodegen(), 0, lambda size: size * 0)
    for name, codegen in codegens.items():
        registry.add_backend(backend(name, codegen or LLVMCodegen()))
    registry.add_templates(*(type("Rule", (rule,), {"target": "general"}) for rule in (Elementwise, Reduction)))
    registry.add_templates(Sound, DropsTail, SwapsKnobs, AssumesSize, Crashes, Hangs, Raises)
    registry.add_templates(Declines, NeverFits, SeldomFits, Unknown, Triple, Doubles, Flip, Matrices)
