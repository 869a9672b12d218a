"""Depthwise convolution under a large window. Under a small one, the `gpu` key's template is chosen."""

import tilewright as tw
from tilewright.plugin import gpu
from tilewright.plugin.ir import typical, volume
from tilewright.plugin.templates import Convolution

_BREAK_EVEN_TAPS = 16


class Depthwise(gpu.SharedDepthwise, target="cuda", name="direct"):
    """A block loads its patch of the input and its filters into shared memory."""

    def estimate(self, work: tw.Workload) -> float:
        """Under a small window, a thread's own registers hold most of the reuse, and the L1 cache holds the rest."""
        taps = typical(volume(axis.window for axis in Convolution(work.inputs, work.attrs).axes))
        return _BREAK_EVEN_TAPS / taps
