"""Templates that put tensors in NCHW4c, so that a texel is four channels of one pixel."""

from collections.abc import Mapping

import tilewright as tw
from tilewright.plugin import gpu
from tilewright.plugin.ir import Size, ceil_div
from tilewright.plugin.templates import Convolution

_BLOCKED = "NCHW4c"


def _in_texels(channels: Size) -> bool:
    return isinstance(channels, int) and channels > 0 and channels % 4 == 0


class Blocked(tw.Template, op="conv2d", target="adreno", name="nchw4c"):
    """Only the layout and the packed weights: the `conv2d` rule has the schedule, and the knobs."""

    def check(self, work: tw.Workload) -> None:
        c = Convolution(work.inputs, work.attrs)
        if not c.dtype.is_float or 0 in c.shape or c.spatial != "HW":
            raise tw.Decline("it takes only images of floats that are not empty")

    def layouts(self, work: tw.Workload) -> Mapping[str, str]:
        c = Convolution(work.inputs, work.attrs)
        return {
            "layout": _BLOCKED if _in_texels(c.group_channels) else c.layout,
            "out_layout": _BLOCKED if _in_texels(c.filters) else "NCHW",
        }

    def compute(self, work: tw.Workload, config: tw.Config) -> tw.Tensor:
        c = Convolution(work.inputs, work.attrs)
        chunks = ceil_div(c.filters, 4)
        taps = c.taps()
        channel = tw.reduce_axis(c.group_channels, "kc")

        def pack(chunk: tw.Index, i: tw.Index, j: tw.Index, k: tw.Index, lane: tw.Index) -> tw.Expr:
            return tw.where(chunk * 4 + lane < c.filters, c.weight(chunk * 4 + lane, [i, j], k), 0)

        def accumulate(image: tw.Index, chunk: tw.Index, row: tw.Index, column: tw.Index, lane: tw.Index) -> tw.Expr:
            data = c.data(image, [row, column], taps, channel)
            return tw.sum(data * packed[chunk, *taps, channel, lane], over=[*taps, channel])

        def unpack(*at: tw.Index) -> tw.Expr:
            image, position, filter_ = c.roles(at)
            return acc[image, filter_ // 4, *position, filter_ % 4]

        window = [axis.window for axis in c.axes]
        outputs = [axis.outputs for axis in c.axes]
        packed = tw.compute([chunks, *window, c.group_channels, 4], pack, name="conv.packed", in_bounds=True)
        acc = tw.compute([c.batch, chunks, *outputs, 4], accumulate, name="conv.acc", in_bounds=True)
        return acc if c.result.blocks else tw.compute(c.shape, unpack, name="conv", in_bounds=True)

    def schedule(self, s: tw.Schedule, work: tw.Workload, config: tw.Config) -> None:
        """All is left to the rules."""


class Depthwise(gpu.Stencil, op="depthwise_conv2d", target="adreno", name="direct"):
    """A texel of channels by a patch of outputs."""

    def check(self, work: tw.Workload) -> None:
        super().check(work)
        c = Convolution(work.inputs, work.attrs)
        if not _in_texels(c.filters) or c.spatial != "HW":
            raise tw.Decline(f"its {c.filters} filters do not fill whole texels of an image")

    def layouts(self, work: tw.Workload) -> Mapping[str, str]:
        c = Convolution(work.inputs, work.attrs)
        return {"layout": _BLOCKED if _in_texels(c.groups) else c.layout, "out_layout": _BLOCKED}


class Dense(gpu.RegisterTiles, op="dense", target="adreno", name="direct"):
    """Rows by texels of columns."""


class Pool(gpu.Pool, target="adreno", name="direct"):
    """Leaves NCHW4c as it finds it."""

    def layouts(self, work: tw.Workload) -> Mapping[str, str]:
        (x,) = work.inputs
        layout = work.attrs["layout"] or "NCHW"
        is_image = x.ndim == 4 and sorted(layout) == sorted("NCHW") and _in_texels(x.shape[layout.index("C")])
        return {"layout": _BLOCKED} if is_image else super().layouts(work)
