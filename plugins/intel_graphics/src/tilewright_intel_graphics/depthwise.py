"""Depthwise convolution, which has no sum over channels for a sub-group to share."""

from tilewright.plugin.gpu import SharedDepthwise


class Depthwise(SharedDepthwise, target="intel_graphics", name="direct"):
    """A block loads its patch of the input and its filters into shared local memory."""
