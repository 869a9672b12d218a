"""Has a decoder's attention read its keys in tiles of positions, where a template wants that.

    span_attention(q, k, v)    ->    tiled_attention(q, in_tiles(k), v)

Keys and values that are state are read in their buffers, where the keys are in tiles already.
"""

from tilewright.dispatch.rewrites import Match, Op, rewrite
from tilewright.graph.graph import call_of, made_by
from tilewright.ir.index import ceil_div
from tilewright.ir.state_layout import CHUNK, TILE
from tilewright.ir.tensor import Tensor
from tilewright.ops.grouped_attention import tiled_attention
from tilewright.ops.state import in_tiles


@rewrite("tile_keys", Op("span_attention"))
def tile_keys(match: Match) -> Tensor | None:
    call = call_of(match.result)
    arguments = call.definition.arguments(call.inputs)
    k = _before_widening(arguments.pop("k"))
    v = _before_widening(arguments.pop("v"))
    positions = k.shape[2]
    key_tiles = _buffer_of(k, is_tiled=True) or in_tiles(k, ceil_div(positions, CHUNK) * (CHUNK // TILE))
    values = _buffer_of(v, is_tiled=False) or v
    tiled = tiled_attention(key_tiles=key_tiles, values=values, positions=positions, **arguments)
    return tiled if match.template_for(tiled) else None


def _before_widening(x: Tensor) -> Tensor:
    cast = made_by(x, "cast")
    return cast.inputs[0] if cast and cast.inputs[0].dtype.widened is x.dtype else x


def _buffer_of(x: Tensor, *, is_tiled: bool) -> Tensor | None:
    """The buffer whose first positions `x` is, if it has this layout."""
    call = made_by(x, "first_positions")
    return call.inputs[0] if call and call.attrs["axis"] == 2 and call.attrs["is_tiled"] is is_tiled else None
