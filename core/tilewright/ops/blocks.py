"""Numbers that are quantised in blocks, each of which has a scale and a zero point of its own."""

from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.compute import compute, require, require_equal
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import ZERO, Index, Size, ceil_div
from tilewright.ir.tensor import Check, Tensor
from tilewright.ops.definition import operator
from tilewright.ops.quantisation import centred, require_quantised, require_scale


@operator()
def unpack_bits(x: Tensor, dtype: DType, *, high_first: bool = False) -> Tensor:
    """Split each byte into values of 2 or 4 bits, along the last axis. By default its lowest bits come first."""
    if x.dtype is not DType.UINT8 or not x.ndim:
        raise Error(f"packed values must be uint8, with at least one axis, got {x}")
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
    axis: int,
    block: int,
    codebook: Sequence[float] = (),
) -> Tensor:
    """`(x - zero) * scale + minimum` in float32. Each of the three has an entry for each run of `block` along `axis`.

    The zero point has the dtype of `x`, or is a float. With a `codebook`, each value of `x` is a position in that list.
    """
    require_quantised("dequantise", x, zero if isinstance(zero, Tensor) and not zero.dtype.is_float else None)
    require_scale("dequantise", scale)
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
    places = [index // block if n == axis else index for n, index in enumerate(at)]
    return table[[ZERO if size == 1 else place for size, place in zip(table.shape, places, strict=False)]]
