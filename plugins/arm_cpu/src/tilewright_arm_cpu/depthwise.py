"""Depthwise convolution: with channels last throughout, or on data as it lies."""

import tilewright as tw
from tilewright.plugin import cpu
from tilewright.plugin.ir import ceil_div, typical, volume
from tilewright.plugin.templates import Convolution, Knobs, even_tile, inline, unroll_and_vectorize

_MOST_UNROLLED_TAPS = 7


class Direct(cpu.Depthwise, op="depthwise_conv2d", target="arm_cpu", name="direct"):
    """The core's schedule, with a strip whose sums, inputs and row of weights all fit NEON's registers."""

    def knobs(self, work: tw.Workload) -> Knobs:
        knobs = dict(super().knobs(work))
        across = Convolution(work.inputs, work.attrs).axes[-1]
        room = (work.target.vector_registers - 2 * min(typical(across.window), _MOST_UNROLLED_TAPS)) // 2
        knobs["strip"] = tw.Choice(*knobs["strip"].values, default=even_tile(across.outputs, min(max(room, 2), 8)))
        return knobs


class SpatialPack(tw.Template, op="depthwise_conv2d", target="arm_cpu", name="contrib_spatial_pack"):
    """Changes no layout: each row of tiles copies its patch of the input with a vector of channels innermost.

    Weights are packed as (C / channels, M, KH, KW, channels), so a vector holds the same filter of several channels.
    """

    reads_moved = True

    def check(self, work: tw.Workload) -> None:
        c = Convolution(work.inputs, work.attrs)
        if volume(c.shape) == 0 or work.constant[0]:
            raise tw.Decline("the data is empty or constant")
        if not isinstance(c.group_filters, int) or not all(isinstance(axis.window, int) for axis in c.axes):
            raise tw.Decline("the window and the channel multiplier must be static")

    def estimate(self, work: tw.Workload) -> float:
        """Inside a network, whose other layers have channels last anyway, the copies are a loss."""
        return 1.5

    def knobs(self, work: tw.Workload) -> Knobs:
        c = Convolution(work.inputs, work.attrs)
        rows = even_tile(c.axes[0].outputs, work.target.vector_registers // 16)
        return {
            "channels": tw.Choice(1, 2, 4, 8, default=min(work.target.lanes(c.dtype), 4)),
            "rows": tw.Choice(1, 2, 3, default=rows),
            "columns": tw.Choice(1, 2, 4, 8, default=4),
            "unroll_window": tw.Choice(False, True, default=typical(volume(axis.window for axis in c.axes)) <= 9),
        }

    def compute(self, work: tw.Workload, config: tw.Config) -> tw.Stages:
        c = Convolution(work.inputs, work.attrs)
        width = config["channels"]
        source = c.padded()
        taps = c.taps()
        each = c.group_filters
        sizes = c.source.totals(source.shape)
        channels = ceil_div(c.groups, width) * width

        def pack(block: tw.Index, m: tw.Index, i: tw.Index, j: tw.Index, lane: tw.Index) -> tw.Expr:
            channel = block * width + lane
            return tw.where(channel < c.groups, c.weight(channel * each + m, [i, j], 0), 0)

        def copy(image: tw.Index, y: tw.Index, x: tw.Index, channel: tw.Index) -> tw.Expr:
            at = c.source.split({"N": image, "C": channel, **dict(zip(c.spatial, (y, x), strict=True))})
            return tw.where(channel < c.groups, source[at].astype(c.dtype), 0)

        shape = [ceil_div(c.groups, width), each, *(axis.window for axis in c.axes), width]
        packed = tw.compute(shape, pack, name="conv.packed", in_bounds=True)
        patch = tw.compute([c.batch, *(sizes[a] for a in c.spatial), channels], copy, name="conv.patch", in_bounds=True)

        def accumulate(image: tw.Index, m: tw.Index, row: tw.Index, column: tw.Index, channel: tw.Index) -> tw.Expr:
            y, x = (axis.position(*at) for axis, *at in zip(c.axes, (row, column), taps, strict=True))
            return tw.sum(patch[image, y, x, channel] * packed[channel // width, m, *taps, channel % width], over=taps)

        shape = [c.batch, each, *(axis.outputs for axis in c.axes), channels]
        sums = tw.compute(shape, accumulate, name="conv.acc", in_bounds=True)

        def unpack(*at: tw.Index) -> tw.Expr:
            image, position, filter_ = c.roles(at)
            return sums[image, filter_ % each, *position, filter_ // each]

        result = tw.compute(c.shape, unpack, name="conv", axes=c.out_layout.lower(), in_bounds=True)
        return tw.Stages(result, image=c.padding_stage(), patch=patch, sums=sums)

    def schedule(self, s: tw.Schedule, work: tw.Workload, config: tw.Config) -> None:
        c = Convolution(work.inputs, work.attrs)
        loops = dict(zip(c.out_layout, s.loops(s.output), strict=True))
        block, channel, m = s.split(loops["C"], [None, config["channels"], typical(c.group_filters)])
        band, row = s.split(loops[c.spatial[0]], [None, config["rows"]])
        tile, column = s.split(loops[c.spatial[1]], [None, config["columns"]])
        inner = [row, column, channel] if c.out_layout[-1] == "C" else [channel, row, column]
        s.reorder(loops["N"], block, band, m, tile, *inner)
        task = s.fuse(loops["N"], block, band)
        s.parallel(task)
        unroll_and_vectorize(s, *inner)

        *_, row, column, channel, i, j = s.compute_at(work.stages.sums, tile)
        s.reorder(i, j, row, column, channel)
        unroll_and_vectorize(s, row, column, channel)
        for tap in (i, j) if config["unroll_window"] else (j,):
            if typical(tap.extent) <= _MOST_UNROLLED_TAPS:
                s.unroll(tap)
        s.vectorize(s.compute_at(work.stages.patch, task)[-1])
        inline(s, work.stages.image)
