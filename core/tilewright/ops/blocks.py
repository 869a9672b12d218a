"""Numbers that are quantised in blocks, each of which has a scale and a zero point of its own."""

from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.ir import expr, index, reduction
from tilewright.ir.compute import compute, require, require_equal
from tilewright.ir.dtype import DType, DTypeLike, as_dtype
from tilewright.ir.expr import Expr
from tilewright.ir.index import ZERO, Index, Size, as_index, ceil_div
from tilewright.ir.tensor import Check, Tensor
from tilewright.ops.definition import normalise_axis, operator, require_floats
from tilewright.ops.quantisation import ROUNDER, centred, require_quantised, require_scale

ROUNDING_BLOCK = 32
"""How many neighbouring elements `round_to_int8` gives one scale."""
_LEAST_MAGNITUDE = 2.0**-100
"""A block counts as having a magnitude of at least this, so that the reciprocal of its scale is finite."""


@operator()
def round_to_int8(x: Tensor) -> Tensor:
    """Round each element to one of 255 levels that span its block, which is a run of 32 along the last axis.

    The result is float32: an integer from -127 to 127, times a 127th of the largest magnitude in the block. A block
    with a NaN or an infinity becomes NaN. `dense(round_to_int8(x), w)` is a product of integers, where `w` is
    quantised in blocks and the processor has an instruction for it.
    """
    require_floats("round_to_int8", x)
    if not x.ndim:
        raise Error("round_to_int8: the data must have at least one axis")
    depth = as_index(x.shape[-1])
    k = reduction.reduce_axis(ROUNDING_BLOCK, "k")

    def size_of_level(*at: Index) -> Expr:
        return level_size(largest_magnitude(x[*at[:-1], index.minimum(at[-1] * ROUNDING_BLOCK + k, depth - 1)], k))

    sizes = compute([*x.shape[:-1], ceil_div(depth, ROUNDING_BLOCK)], size_of_level, name="steps", in_bounds=True)

    def element(*at: Index) -> Expr:
        size = sizes[*at[:-1], at[-1] // ROUNDING_BLOCK]
        return level_of(x[at].astype(DType.FLOAT32), size).astype(DType.FLOAT32) * size

    return compute(x.shape, element, name="round_to_int8", in_bounds=True)


def largest_magnitude(value: Expr, over: Index) -> Expr:
    """The bits of the largest float32 magnitude, as an int32. Those are in the order of size, with NaN last."""
    return reduction.max(expr.make("bitcast", DType.INT32, value.astype(DType.FLOAT32)) & 0x7FFFFFFF, over=over)


def level_size(magnitude: Expr) -> Expr:
    """The scale of a rounded block, given its `largest_magnitude`. It is NaN if that is not finite."""
    largest = expr.make("bitcast", DType.FLOAT32, magnitude)
    return expr.rounded(expr.extreme("max", largest, _LEAST_MAGNITUDE) * (1 / 127)) + (largest - largest)


def level_of(value: Expr, size: Expr) -> Expr:
    """The int8 that is nearest to a float32 over its block's `level_size`, with ties to even."""
    return expr.make("bitcast", DType.INT32, expr.rounded(value * (1 / size)) + ROUNDER).astype(DType.INT8)


@operator()
def code_bits(x: Tensor, bits: int) -> Tensor:
    """So many of the lowest bits of each value of one byte, as a uint8."""
    mask = (1 << bits) - 1
    return compute(x.shape, lambda *at: expr.make("bitcast", DType.UINT8, x[at]) & mask, name="bits", in_bounds=True)


@operator()
def unpack_bits(x: Tensor, dtype: DTypeLike, *, high_first: bool = False) -> Tensor:
    """Split each byte into values of 2 or 4 bits, along the last axis. By default its lowest bits come first."""
    if x.dtype is not DType.UINT8 or not x.ndim:
        raise Error(f"packed values must be uint8, with at least one axis, got {x}")
    dtype = as_dtype(dtype)
    if dtype.bits not in (2, 4):
        raise Error(f"unpack_bits: the values must be of a type of 2 or 4 bits, such as uint4, not {dtype}")
    per_byte = 8 // dtype.bits

    def element(*at: Index) -> Expr:
        byte = x[*at[:-1], at[-1] // per_byte]
        shifted = (expr.bitwise("shr", byte, first_bit) if first_bit else byte for first_bit in range(0, 8, dtype.bits))
        fields = [expr.make("bitcast", dtype, bits & (1 << dtype.bits) - 1) for bits in shifted]
        # A choice is folded a place at a time, which is several times as fast as a shift that varies by place.
        return expr.pick(at[-1] % per_byte, fields[::-1] if high_first else fields)

    return compute([*x.shape[:-1], x.shape[-1] * per_byte], element, name="unpack_bits", in_bounds=True)


@operator()
def dequantise_blocks(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | int | None = None,
    minimum: Tensor | None = None,
    *,
    axis: int = -1,
    block: int,
    codebook: Sequence[float] = (),
    bits: int | None = None,
) -> Tensor:
    """`(x - zero) * scale + minimum` in float32. Each of the three has an entry for each run of `block` along `axis`.

    The zero point has the dtype of `x`, or is a float. With a `codebook`, each value of `x` is a position in that list.
    If `x` is uint8, `bits` says that only so many of its lowest bits count, and only those are stored.
    """
    require_quantised("dequantise", x, zero if isinstance(zero, Tensor) and not zero.dtype.is_float else None)
    require_scale("dequantise", scale)
    axis = normalise_axis("dequantise_blocks", axis, x.ndim)
    if codebook and (x.dtype not in (DType.UINT2, DType.UINT4) or len(codebook) != 1 << x.dtype.bits):
        raise Error(f"a codebook has 4 numbers for uint2 or 16 for uint4, but this has {len(codebook)} for {x.dtype}")
    if bits is not None:
        if x.dtype is not DType.UINT8 or bits not in range(1, 9):
            raise Error(f"dequantise_blocks: bits must be 1 to 8, and is for uint8 codes; got {bits} for {x.dtype}")
        x = code_bits(x, bits)
    tables = [table for table in (scale, zero, minimum) if isinstance(table, Tensor)]
    checks = [check for table in tables for check in _fits(table, x.shape, axis, block)]

    def element(*at: Index) -> Expr:
        value = expr.look_up(x[at], codebook) if codebook else x[at]
        if isinstance(zero, Tensor):
            value = centred(value, _entry(zero, at, axis, block))
        elif zero is not None:
            value = centred(value, expr.const(zero, x.dtype))
        value = value.astype(DType.FLOAT32) * _entry(scale, at, axis, block).astype(DType.FLOAT32)
        if minimum is None:
            return value
        return expr.rounded(value) + _entry(minimum, at, axis, block).astype(DType.FLOAT32)

    return compute(x.shape, element, name="dequantise", checks=checks, in_bounds=True)


@operator()
def repeat_blocks(table: Tensor, shape: Sequence[Size], *, axis: int, block: int) -> Tensor:
    """Give each element of a tensor of this shape the entry of its block, which is a run along `axis`."""
    checks = _fits(table, shape, axis, block)
    return compute(shape, lambda *at: _entry(table, at, axis, block), name="repeat", checks=checks, in_bounds=True)


def _fits(table: Tensor, shape: Sequence[Size], axis: int, block: int) -> list[Check]:
    """A table has an entry for each block. It may also be a single number, or be broadcast along the other axes."""
    misfit = f"a scale or zero point of shape {list(table.shape)} does not fit a block_size of {block} in {list(shape)}"
    checks = [require(block > 0 and table.ndim in (0, len(shape)), misfit)]
    for n, size in enumerate(table.shape):
        if n == axis:
            checks.append(require_equal(size, ceil_div(shape[n], block), misfit))
        elif size != 1:
            checks.append(require_equal(size, shape[n], misfit))
    return checks


def _entry(table: Tensor, at: Sequence[Index], axis: int, block: int) -> Expr:
    places = [place // block if n == axis else place for n, place in enumerate(at)]
    return table[[ZERO if size == 1 else place for size, place in zip(table.shape, places, strict=False)]]
