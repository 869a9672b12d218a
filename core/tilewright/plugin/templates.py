"""For the templates of any target."""

from tilewright.backends.nests import expand, inline, require_halves, require_winograd, winograd_tiles
from tilewright.dispatch.knobs import Knobs
from tilewright.ops.convolution import Convolution
from tilewright.ops.winograd import transformed_data, transformed_result

__all__ = [
    "Convolution", "Knobs", "expand", "inline", "require_halves", "require_winograd", "transformed_data",
    "transformed_result", "winograd_tiles",
]  # fmt: skip
