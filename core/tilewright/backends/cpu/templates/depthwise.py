"""Depthwise convolution, with any channel multiplier."""

from collections.abc import Mapping

from tilewright.backends.cpu.templates import stencil
from tilewright.backends.cpu.templates.panels import pack_panels
from tilewright.backends.cpu.templates.tiles import lanes_for
from tilewright.dispatch.knobs import Config, Knobs
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir import reduction
from tilewright.ir.compute import compute
from tilewright.ir.expr import Expr
from tilewright.ir.index import ZERO, Index, volume
from tilewright.ops.convolution import Convolution
from tilewright.schedule import Schedule


class Depthwise(Template, target="cpu", name="direct"):
    """Channels last, a vector of them by a strip of outputs; padding is never stored."""

    def check(self, work: Workload) -> None:
        if volume(Convolution(work.inputs, work.attrs).shape) == 0:
            raise Decline("the result is empty")

    def layouts(self, work: Workload) -> Mapping[str, str]:
        return dict.fromkeys(("layout", "out_layout"), f"N{Convolution(work.inputs, work.attrs).spatial}C")

    def knobs(self, work: Workload) -> Knobs:
        return stencil.knobs(Convolution(work.inputs, work.attrs).axes[-1].outputs)

    def compute(self, work: Workload, config: Config) -> Stages:
        c = Convolution(work.inputs, work.attrs)
        lanes = lanes_for(c.filters, c.dtype, work.target)
        taps = c.taps()
        window = [axis.window for axis in c.axes]
        packed = pack_panels("conv.packed", 1, window, c.filters, lanes, lambda _, at, o: c.weight(o, at, ZERO))

        def accumulate(*at: Index) -> Expr:
            image, outputs, filter_ = c.roles(at)
            data = c.data(image, outputs, taps, c.group_of(filter_))
            return reduction.sum(data * packed[0, filter_ // lanes, *taps, filter_ % lanes], over=taps)

        sums = compute(c.shape, accumulate, name="conv.acc", axes=c.out_layout.lower(), in_bounds=True)
        return Stages(sums, image=c.padding_stage(), packed=packed, sums=sums)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        stencil.schedule(s, config, work.stages.sums, work.stages.image, work.attrs["out_dtype"], work.target)
