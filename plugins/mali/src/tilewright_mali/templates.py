"""Depthwise convolution, dense layers and plain convolution, each as a tile of sums in every thread's registers."""

import tilewright as tw
from tilewright.plugin.gpu import RegisterTiles, Stencil
from tilewright.plugin.templates import Convolution, Knobs, inline


class Depthwise(Stencil, op="depthwise_conv2d", target="mali", name="direct"):
    """A vector of channels by a patch of outputs, with the window unrolled."""

    lanes = (1, 2, 4, 8)


class Dense(RegisterTiles, op="dense", target="mali", name="direct"):
    """Rows by vectors of columns, over weights packed so that those vectors lie side by side."""


class SpatialPack(Stencil, op="conv2d", target="mali", name="spatial_pack"):
    """A patch of outputs by vectors of packed filters. The data may first be copied with its padding."""

    lanes = (2, 4, 8)

    def check(self, work: tw.Workload) -> None:
        super().check(work)
        if not work.inputs[0].dtype.is_float:
            raise tw.Decline("integers do better with a four-byte dot product")

    def knobs(self, work: tw.Workload) -> Knobs:
        c = Convolution(work.inputs, work.attrs)
        # With few channels, a tap is too little work to pay for a test of its padding.
        is_worth_it = isinstance(c.group_channels, int) and c.group_channels < 8 and any(a.before != 0 for a in c.axes)
        return {**super().knobs(work), "pack_data": tw.Choice(False, True, default=is_worth_it)}

    def schedule(self, s: tw.Schedule, work: tw.Workload, config: tw.Config) -> None:
        if not config["pack_data"]:
            inline(s, work.stages.image)
        self.sum_in_registers(s, work, config)
