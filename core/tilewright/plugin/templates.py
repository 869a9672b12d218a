"""For the templates of any target."""

from tilewright.backends.nests import inline, unroll_and_vectorize
from tilewright.backends.sizes import even_tile
from tilewright.backends.winograd import WinogradTiles, require_winograd, winograd_tile_sizes
from tilewright.backends.workloads import channels_last, require_float16
from tilewright.dispatch.knobs import Knobs
from tilewright.ops.convolution import Convolution

# These are the names under which version 1 of the interface has them.
expand = unroll_and_vectorize
require_halves = require_float16

__all__ = [
    "Convolution", "Knobs", "WinogradTiles", "channels_last", "even_tile", "expand", "inline", "require_float16",
    "require_halves", "require_winograd", "unroll_and_vectorize", "winograd_tile_sizes",
]  # fmt: skip
