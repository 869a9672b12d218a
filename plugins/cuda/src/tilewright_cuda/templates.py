"""The core's GPU templates under the `cuda` key, where they compete with the tensor cores."""

import tilewright as tw
from tilewright.plugin import gpu
from tilewright.plugin.ir import typical, volume
from tilewright.plugin.templates import Convolution


class Direct(gpu.Tiled, target="cuda", name="direct"):
    """Tiles of both operands in shared memory, double buffered, and a tile of sums in each thread's registers."""


class Int8(gpu.Int8, target="cuda", name="int8"):
    """NCHW4c, with `dp4a`."""


class NarrowInt8(gpu.NarrowInt8, target="cuda", name="int8_narrow"):
    """`dp4a` on words straight from level 1, for groups with few filters."""


class Narrow(gpu.Narrow, op="group_conv2d", target="cuda", name="narrow"):
    """For groups with few filters, as ResNeXt's early ones: neighbouring threads take neighbouring groups."""


class Vector(gpu.Vector, target="cuda", name="vector"):
    """For a few rows: a warp reads along each row of the weights, and adds its parts by shuffles."""


class Depthwise(gpu.SharedDepthwise, target="cuda", name="direct"):
    """A block loads its patch of the input and its filters into shared memory."""


class DepthwiseInRegisters(gpu.Stencil, op="depthwise_conv2d", target="cuda", name="registers"):
    """Under a small window, a thread's own patch holds most of the reuse, and level 1 the rest."""

    def estimate(self, work: tw.Workload) -> float:
        return typical(volume(axis.window for axis in Convolution(work.inputs, work.attrs).axes)) / 16
