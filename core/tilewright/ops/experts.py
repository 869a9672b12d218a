"""The products of a mixture of experts, in which each row is multiplied by the matrix of the expert chosen for it.

The rows are first sorted into tiles, each of which is for one expert. A product then reads and decodes each weight once
for all the rows of a tile.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tilewright.errors import Error
from tilewright.ir import expr, index, reduction
from tilewright.ir.compute import compute, require, require_shape
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index, ceil_div
from tilewright.ir.serial import Steps
from tilewright.ir.tensor import Check, Tensor
from tilewright.ops.definition import operator
from tilewright.ops.indexing import checked_position, split
from tilewright.ops.movement import reshape

_TILE_ROWS = 4
"""More rows would share the cost of a weight further, but a single token fills only one row of each of its tiles."""
_NO_SUCH_EXPERT = "the number of an expert is out of range"


class ExpertTiles(NamedTuple):
    """Where the rows lie once they are sorted into tiles. Each tensor is int32."""

    experts: Tensor
    """The expert of each tile."""
    rows: Tensor
    """The row in each place of each tile, as (tiles, places). A place that no row needs holds row 0."""
    places: Tensor
    """The place of each row, counted through all the tiles."""


def sort_into_tiles(chosen: Tensor, experts: Size) -> ExpertTiles:
    """Sort rows into tiles, given a vector with the expert that is chosen for each."""
    (count,) = chosen.shape
    tiles = index.minimum(count, ceil_div(count, _TILE_ROWS) + experts)
    of_tiles, rows, places = split(_tile_tables(chosen, experts, tiles), [tiles, tiles * _TILE_ROWS, count])
    return ExpertTiles(of_tiles, reshape(rows, [tiles, _TILE_ROWS]), places)


@operator("sort_into_expert_tiles")
def _tile_tables(chosen: Tensor, experts: Size, tiles: Size) -> Tensor:
    """The three tables of `ExpertTiles`, end to end. Each expert fills one tile at a time."""
    (count,) = chosen.shape
    s = Steps("expert_tiles")
    tables = s.filled([tiles * (1 + _TILE_ROWS) + count], expr.const(0, DType.INT32), "tables")
    next_places = s.filled([experts], 0, "next_places")
    opened = s.scalar(0, "opened")
    with s.loop(count, "row") as row:
        expert = checked_position(chosen[row], experts, _NO_SUCH_EXPERT)
        with s.when(expr.equal(next_places[expert] / _TILE_ROWS * _TILE_ROWS, next_places[expert])):
            tables[opened.value] = chosen[row].astype(DType.INT32)
            next_places[expert] = opened.value * _TILE_ROWS
            opened.value += 1
        tables[next_places[expert] + tiles] = row.astype(DType.INT32)
        tables[tiles * (1 + _TILE_ROWS) + row] = next_places[expert].astype(DType.INT32)
        next_places[expert] += 1
    return s.result(tables)


def _sums_of_tiles(
    shape: Sequence[Size],
    terms: Callable[[Index, Index], Iterable[Expr]],
    over: reduction.ReduceAxes,
    checks: Sequence[Check],
) -> Tensor:
    """A tensor of (tiles, rows, outputs). `terms(tile, output)` gives a term for each row of the tile."""

    def sums(tile: Index, output: Index) -> tuple[Expr, ...]:
        values = list(terms(tile, output))
        zeros = [0] * len(values)
        return reduction.reduce(values, over=over, identity=zeros, combine=lambda a, b: [*map(Expr.__add__, a, b)])

    by_row = compute([shape[0], shape[2]], sums, name="experts.sums", checks=checks, in_bounds=True)

    def element(tile: Index, row: Index, output: Index) -> Expr:
        return expr.pick(row, [each[tile, output] for each in by_row])

    return compute(shape, element, name="experts", in_bounds=True)


@operator()
def dense_by_expert(x: Tensor, w: Tensor, experts: Tensor) -> Tensor:
    """(tiles, rows, K) x (E, O, K) -> (tiles, rows, O), where `experts` holds each tile's choice among E."""
    (tiles,) = experts.shape
    count, outputs, depth = w.shape
    checks = require_shape(x.shape, [tiles, _TILE_ROWS, depth], "the input of the experts")
    k = reduction.reduce_axis(depth, "k")

    def terms(tile: Index, output: Index) -> Iterable[Expr]:
        weight = w[checked_position(experts[tile], count, _NO_SUCH_EXPERT), output, k].astype(x.dtype)
        return (x[tile, row, k] * weight for row in range(_TILE_ROWS))

    return _sums_of_tiles([tiles, _TILE_ROWS, outputs], terms, k, checks)


@operator()
def packed_dense_by_expert(
    x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None, experts: Tensor, bits: int
) -> Tensor:
    """`dense_by_expert` for weights of 2, 4 or 8 bits, which are decoded as they are read.

    `packed` is (E, O, bytes) of uint8, and the first weight of a byte is in its lowest bits. A weight is
    `(code - zero) * scale`. The scales and the zeros are (E, O, blocks), and a zero is `2 ** (bits - 1)` by default.
    """
    if bits not in (2, 4, 8) or packed.dtype is not DType.UINT8:
        raise Error(f"the experts' weights must be uint8 that hold 2, 4 or 8 bits each, not {bits} in {packed.dtype}")
    (tiles,) = experts.shape
    count, outputs, row_bytes = packed.shape
    per_byte = 8 // bits
    blocks = scales.shape[2]
    block_bytes = as_index(row_bytes) // blocks
    checks = require_shape(x.shape, [tiles, _TILE_ROWS, row_bytes * per_byte], "the input of the experts")
    checks += require_shape(scales.shape, [count, outputs, blocks], "the scales of the experts")
    checks += [] if zeros is None else require_shape(zeros.shape, scales.shape, "the zero points of the experts")
    checks.append(require(as_index(row_bytes) % blocks < 1, f"{row_bytes} bytes cannot be cut into {blocks} blocks"))

    def by_field(tile: Index, row: Index, field: Index, byte: Index) -> Expr:
        return x[tile, row, byte * per_byte + field]

    # The inputs for one field of each byte lie side by side, so that a vector of bytes meets a vector of inputs.
    shape = [tiles, _TILE_ROWS, per_byte, row_bytes]
    inputs = compute(shape, by_field, name="experts.inputs", checks=checks, in_bounds=True)
    block = reduction.reduce_axis(blocks, "block")
    within = reduction.reduce_axis(block_bytes, "byte")
    byte = block * block_bytes + within

    def terms(tile: Index, output: Index) -> Iterable[Expr]:
        expert = checked_position(experts[tile], count, _NO_SUCH_EXPERT)
        codes = packed[expert, output, byte].astype(DType.INT32)
        zero = 2 ** (bits - 1) if zeros is None else zeros[expert, output, block].astype(x.dtype)
        scale = scales[expert, output, block].astype(x.dtype)
        fields = (expr.bitwise("shr", codes, shift) & (2**bits - 1) for shift in range(0, 8, bits))
        weights = [(field.astype(x.dtype) - zero) * scale for field in fields]
        for row in range(_TILE_ROWS):
            first, *others = (inputs[tile, row, field, byte] * weight for field, weight in enumerate(weights))
            yield sum(others, first)

    return _sums_of_tiles([tiles, _TILE_ROWS, outputs], terms, [block, within], checks)
