"""Convolution as a matrix product whose rows are output pixels, read in place with no im2col copy."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from tilewright import ops
from tilewright.backends.cpu.templates.contractions import DrivenTemplate, Int8Template, SmallWeightsTemplate
from tilewright.backends.cpu.templates.product import SHORT_RUN
from tilewright.backends.workloads import FEW_CHANNELS, is_pointwise, require_static_groups
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Variant, Workload
from tilewright.ir.index import volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Compute, Tensor
from tilewright.ops.convolution import Convolution


class Conv(DrivenTemplate, target="cpu", name="direct"):
    """Channels last, packed weights, and register tiles of pixels by filters."""

    stage_name = "conv"

    def check(self, work: Workload) -> None:
        require_static_groups(Convolution(work.inputs, work.attrs))
        super().check(work)

    def layouts(self, work: Workload) -> Mapping[str, str]:
        c = Convolution(work.inputs, work.attrs)
        # Data with few channels is read where it lies: a change of layout would cost more than it saves.
        is_few = typical(c.group_channels * c.groups) < FEW_CHANNELS
        return dict.fromkeys(["out_layout"] if is_few else ["layout", "out_layout"], f"N{c.spatial}C")

    def stages_input(self, work: Workload) -> bool:
        """Where each pixel is read by one task alone, its elementwise producers need no pass over memory."""
        c = Convolution(work.inputs, work.attrs)
        if not is_pointwise(c) or c.groups != 1 or c.layout != c.out_layout:
            return False
        product = self.tiled(work, {})
        return product.spans_columns({name: knob.default for name, knob in product.knobs().items()})

    def stages_rows(self, work: Workload) -> bool:
        return isinstance(work.inputs[0].source, Compute) and self.stages_input(work)

    def variants(self, work: Workload, config: Config) -> list[Variant]:
        """An image of open size is seldom only a few pixels, so variants would not repay their time to compile."""
        is_static = all(isinstance(axis.outputs, int) for axis in Convolution(work.inputs, work.attrs).axes)
        return super().variants(work, config) if is_static else []

    def knobs(self, work: Workload) -> Knobs:
        c = Convolution(work.inputs, work.attrs)
        knobs = super().knobs(work)
        taps = typical(volume(axis.window for axis in c.axes))
        # With few channels, a tap is too little work to pay for a test of its padding; unless the tests are few too.
        has_few_tests = taps <= 9 and typical(c.filters) <= knobs["vectors"].default * self.tiled(work, {}).lanes
        copy_padding = typical(c.group_channels) < SHORT_RUN and not has_few_tests
        return {**knobs, "copy_padding": Choice(False, True, default=copy_padding)}


class Int8Conv(Int8Template, Conv, name="int8"):
    """Channels last, packed weights, and exact sums by the processor's best instruction for 8-bit integers."""


class SmallWeightsConv(SmallWeightsTemplate, Conv, name="int8_small"):
    """As `int8`, by a faster instruction that is exact because the weights are small."""

    def workload(self, draw: Any) -> Tensor:
        """A layer for the conformance kit, whose own weights take the whole range."""
        channels = draw.size(1, 3, 8, 37)
        x = draw.data([2, channels, 7, draw.size(5, 12)], "uint8", [0, 2, 3], partial(draw.rng.integers, 0, 256))
        shape = [draw.size(1, 16, 37), channels, draw.size(1, 3), draw.size(1, 2, 3)]
        w = draw.constant(shape, "int8", partial(draw.rng.integers, -64, 65))
        return ops.conv(x, w, stride=draw.pick(1, 2), padding=draw.pick(0, 1), out_dtype="int32")
