"""Transposed convolution, a phase at a time.

Outputs that are a whole number of strides apart have one phase. They use the same taps, on neighbouring inputs, so each
phase is a small plain convolution. No zeros are inserted, and a 2x2 window at stride 2 takes one tap for each output.
"""

from collections.abc import Mapping, Sequence

from tilewright.backends.contraction import Contraction, Side
from tilewright.backends.cpu.templates import narrow, stencil
from tilewright.backends.cpu.templates.panels import pack_panels
from tilewright.backends.cpu.templates.product import TiledProduct
from tilewright.backends.cpu.templates.tiles import lanes_for
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute
from tilewright.ir.division import ravel, unravel
from tilewright.ir.expr import Expr
from tilewright.ir.guards import less_than
from tilewright.ir.index import ZERO, Index, Size, ceil_div, volume
from tilewright.ir.rewrite import typical
from tilewright.ops.transposed import Transposition
from tilewright.schedule import Schedule


class _Phased(Transposition):
    """A transposed convolution's sizes, with its reads by phase. It declines one that is empty."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work.inputs, work.attrs)
        if volume(self.shape) == 0 or volume(self.w.shape) == 0:
            raise Decline("the result or the weights are empty")
        self.target = work.target
        self.wide = self.dtype.widened
        self.strides = [axis.stride for axis in self.axes]
        self.is_depthwise = self.groups != 1 and self.group_channels == 1
        self.pixels: list[Size] = [self.batch, *(ceil_div(axis.outputs, axis.stride) for axis in self.axes)]
        """The extents of the outputs that have one phase."""

    @property
    def product(self) -> TiledProduct:
        depth = volume([self.group_channels, *(axis.steps for axis in self.axes)])
        parts = volume([*self.strides, self.groups])
        rows = volume(self.pixels)
        batch_axes = len(self.axes) + 1
        return TiledProduct(rows, self.group_filters, depth, 1, parts, self.wide, self.target, batch_axes)

    @property
    def contraction(self) -> Contraction:
        """One product for each phase and group, of that phase's pixels by the group's filters."""
        parts = [*self.strides, self.groups]
        depth = [*(axis.steps for axis in self.axes), self.group_channels]

        def data(part: Index, pixel: Index, *at: Index) -> Expr:
            *phases, group = unravel(part, parts)
            image, *spots = unravel(pixel, self.pixels)
            return self.operand(image, spots, phases, at[:-1], group * self.group_channels + at[-1])

        def weight(part: Index, filter_: Index, *at: Index) -> Expr:
            *phases, group = unravel(part, parts)
            return self.weight(phases, at[:-1], group * self.group_channels + at[-1], filter_)

        left = Side([1], volume(self.pixels), data)
        right = Side([2], self.group_filters, weight)
        shape = [volume(parts), left.size, right.size]
        return Contraction(shape, self.wide, left, right, volume(depth), volume(parts), [0], depth_axes=depth)

    def weight(self, phases: Sequence[Index], steps: Sequence[Index], channel: Index, filter_: Index) -> Expr:
        taps, are_taps = self.taps(phases, steps)
        return expr.where(are_taps, self.w[channel, filter_, *taps], 0).astype(self.wide)

    def operand(
        self, image: Index, spots: Sequence[Index], phases: Sequence[Index], steps: Sequence[Index], channel: Index
    ) -> Expr:
        """What a step reads for the output at `spot*stride + phase`; 0 if there is nothing."""
        cells = [spot + cell for spot, cell in zip(spots, self.cells(phases, steps), strict=True)]
        is_there = self.taps(phases, steps)[1] & self.is_inside(cells)
        return expr.where(is_there, self.data(image, cells, channel), 0).astype(self.wide)

    def spots_and_phases(self, outputs: Sequence[Index]) -> tuple[list[Index], list[Index]]:
        pairs = list(zip(outputs, self.strides, strict=True))
        return [output // stride for output, stride in pairs], [output % stride for output, stride in pairs]


class PhasedProduct(Template, target="cpu", name="direct"):
    """Channels last, and for each phase a product with register tiles of pixels by filters."""

    def check(self, work: Workload) -> None:
        t = _Phased(work)
        if t.is_depthwise or (t.groups != 1 and not isinstance(t.filters, int)):
            raise Decline("each group must have several channels, and a static number of filters")

    def layouts(self, work: Workload) -> Mapping[str, str]:
        return {"layout": f"N{_Phased(work).spatial}C"}

    def knobs(self, work: Workload) -> Knobs:
        """The depth differs from phase to phase, so it is not cut into slices."""
        return {**_Phased(work).product.knobs(), "slice": Choice(default=0)}

    def compute(self, work: Workload, config: Config) -> Stages:
        t = _Phased(work)
        parts = [*t.strides, t.groups]
        sums = t.product.sums(t.contraction, config, "conv")

        def unpack(*at: Index) -> Expr:
            n, *outputs, c = at
            spots, phases = t.spots_and_phases(outputs)
            group = t.group_of(c)
            pixel = ravel([n, *spots], t.pixels)
            part = ravel([*phases, group], parts)
            return sums.result[pixel, part, c - group * t.group_filters].astype(t.dtype)

        return Stages(compute(t.shape, unpack, name="conv", axes=t.layout.lower(), in_bounds=True), sums=sums)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        t = _Phased(work)
        acc = s.block(work.stages.sums.result)
        # Some phases have fewer taps than others. Their last step would add only zeros, so it is left out.
        phases = unravel(acc.axes[1].index, [*t.strides, t.groups])
        each = zip(t.axes, phases, acc.reduce_axes, strict=False)
        acc.domain = tuple(less_than(axis.tap(phase, step.index), axis.window) for axis, phase, step in each)

        image, *outputs, channel = s.loops(s.output)
        parts = [s.split(loop, [None, stride]) for loop, stride in zip(outputs, t.strides, strict=True)]
        spots, phase_loops = zip(*parts, strict=True)
        group, channel = s.split(channel, [1, None] if t.groups == 1 else [None, typical(t.group_filters)])
        s.reorder(*phase_loops, group, image, *spots, channel)
        t.product.schedule(s, config, work.stages.sums)


class PhasedDot(narrow.Dot):
    """For few filters: vectors along the channels, a strip of outputs by all the filters, and the lanes added last."""

    def operands(self, work: Workload) -> narrow.DotOperands:
        t = _Phased(work)
        if t.groups != 1:
            raise Decline("it has groups")

        def data(image: Index, outputs: Sequence[Index], steps: Sequence[Index], channel: Index) -> Expr:
            return t.operand(image, *t.spots_and_phases(outputs), steps, channel)

        shape = [t.batch, *(axis.outputs for axis in t.axes), t.filters]
        steps = [axis.steps for axis in t.axes]
        return narrow.DotOperands(shape, t.spatial, t.group_channels, t.wide, t.strides, steps, data, t.weight)


class PhasedDepthwise(Template, target="cpu", name="depthwise"):
    """Channels last, a vector of them by a strip of outputs."""

    def check(self, work: Workload) -> None:
        if not _Phased(work).is_depthwise:
            raise Decline("it does not have a group for each channel")

    def layouts(self, work: Workload) -> Mapping[str, str]:
        return {"layout": f"N{_Phased(work).spatial}C"}

    def knobs(self, work: Workload) -> Knobs:
        """In a strip of whole strides, each output's phase is known while compiling."""
        across = _Phased(work).axes[-1]
        knobs = stencil.knobs(across.outputs)
        strip = 8 // across.stride * across.stride or 8
        return {**knobs, "strip": Choice(*knobs["strip"].values, default=strip)}

    def compute(self, work: Workload, config: Config) -> Stages:
        t = _Phased(work)
        lanes = lanes_for(t.filters, t.wide, t.target)
        steps = t.steps()

        def weight(_: Index, at: Sequence[Index], filter_: Index) -> Expr:
            group = t.group_of(filter_)
            rank = len(t.axes)
            return t.weight(at[:rank], at[rank:], group, filter_ - group * t.group_filters)

        packed = pack_panels("conv.packed", 1, [*t.strides, *(a.steps for a in t.axes)], t.filters, lanes, weight)

        def accumulate(*at: Index) -> Expr:
            n, *outputs, c = at
            spots, phases = t.spots_and_phases(outputs)
            weight = packed[ZERO, c // lanes, *phases, *steps, c % lanes]
            return reduction.sum(t.operand(n, spots, phases, steps, t.group_of(c)) * weight, over=steps)

        acc = compute(t.shape, accumulate, name="conv.acc", axes=t.layout.lower(), in_bounds=True)
        result = compute(
            t.shape, lambda *at: acc[at].astype(t.dtype), name="conv", axes=t.layout.lower(), in_bounds=True
        )
        return Stages(result, sums=acc)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        stencil.schedule(s, config, work.stages.sums, None, _Phased(work).wide, work.target)
