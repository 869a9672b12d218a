"""For the templates of any target."""

from tilewright.backends.nests import expand, inline
from tilewright.backends.sizes import even_tile
from tilewright.backends.winograd import WinogradTiles, require_winograd, winograd_tile_sizes
from tilewright.backends.workloads import channels_last, require_halves
from tilewright.dispatch.knobs import Knobs
from tilewright.ops.convolution import Convolution

__all__ = [
    "Convolution", "Knobs", "WinogradTiles", "channels_last", "even_tile", "expand", "inline", "require_halves",
    "require_winograd", "winograd_tile_sizes",
]  # fmt: skip
