"""The block formats of GGUF files. Each is a few fields of data, which say where a block keeps its codes and scales.

    element = (code - zero) * scale + minimum

A format is taken apart into tensors of codes, scales and minima, from which `dequantise_blocks` makes the elements.
"""

from __future__ import annotations

import functools
import operator as python_operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.compute import compute
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, bitwise, equal, where
from tilewright.ir.index import Index, IndexLike, as_index, volume
from tilewright.ir.tensor import Tensor
from tilewright.ops.blocks import dequantise_blocks
from tilewright.ops.definition import operator
from tilewright.ops.movement import reshape


class Plane(NamedTuple):
    """Fields of `width` bits, from the byte at `offset` on.

    The first `run` fields are the lowest bits of as many bytes, the next `run` lie above them, and so on until those
    bytes are full.
    """

    offset: int
    width: int
    run: int


class _Block(NamedTuple):
    """Reads the fields of one block. They are little-endian."""

    data: Tensor
    number: Index

    def byte(self, offset: IndexLike) -> Expr:
        return self.data[self.number, offset]

    def number_at(self, offset: IndexLike, dtype: DType) -> Expr:
        word = DType(f"uint{8 * dtype.bytes}")
        parts = (bitwise("shl", self.byte(offset + n).astype(word), 8 * n) for n in range(dtype.bytes))
        return expr.make("bitcast", dtype, functools.reduce(python_operator.or_, parts))

    def half(self, offset: int) -> Expr:
        return self.number_at(offset, DType.FLOAT16)

    def field(self, position: Index, *planes: Plane) -> Expr:
        """The number whose bits are spread over these planes, from the lowest up, as a uint8."""
        parts = []
        low_bits = 0
        for offset, width, run in planes:
            per_byte = 8 // width
            byte = self.byte(offset + position // (run * per_byte) * run + position % run)
            first_bit = position // run % per_byte * width
            bits = bitwise("shr", byte, first_bit.astype(DType.UINT8)) & (1 << width) - 1
            parts.append(bitwise("shl", bits, low_bits))
            low_bits += width
        # The mask changes nothing, but it shows `graph/encoded.py` how many bits have to be stored.
        return functools.reduce(python_operator.or_, parts) & (1 << low_bits) - 1


_Entry = Callable[[_Block, Index], Expr]
"""Gives the scale or the minimum of a sub-block, by its position in the block."""


@dataclass(frozen=True)
class _Format:
    elements: int
    bytes: int
    planes: Sequence[Plane]
    """Where the codes lie."""
    scale: _Entry
    minimum: _Entry | None = None
    zero: int | None = None
    sub_block: int = 32
    """How many elements share a scale."""
    dtype: DType = DType.UINT8
    """What the bits of a code mean."""
    codebook: tuple[float, ...] = ()
    sub_scale: _Entry | None = None
    """If given, it is a byte for each sub-block, by which the scale of the whole block is multiplied."""
    sub_minimum: _Entry | None = None


def _half_at(offset: int) -> _Entry:
    return lambda block, _: block.half(offset)


def _negative_half_at(offset: int) -> _Entry:
    return lambda block, _: -block.half(offset)


def _less_32(field: Expr) -> Expr:
    return field.astype(DType.INT8) - 32


def _q2_k_scale(block: _Block, sub: Index) -> Expr:
    return block.byte(sub) & 15


def _q2_k_minimum(block: _Block, sub: Index) -> Expr:
    return block.byte(sub) >> 4


def _q3_k_scale(block: _Block, sub: Index) -> Expr:
    return _less_32(block.field(sub, Plane(96, 4, 8), Plane(104, 2, 4)))


def _six_bits(block: _Block, sub: Index, which: int) -> Expr:
    """The integer scale (`which` is 0) or minimum (1) of a sub-block of Q4_K or Q5_K.

    Those of the first four sub-blocks have a byte each. The top two bits of that byte belong to one of the last four,
    whose other bits are half of a later byte.
    """
    own = block.byte(4 + 4 * which + sub % 4)
    low = bitwise("shr", block.byte(12 + sub % 4), 4 * which) & 15
    return where(sub < 4, own & 63, low | bitwise("shl", bitwise("shr", own, 6), 4))


def _q4_k_scale(block: _Block, sub: Index) -> Expr:
    return _six_bits(block, sub, 0)


def _q4_k_minimum(block: _Block, sub: Index) -> Expr:
    return _six_bits(block, sub, 1)


def _q6_k_scale(block: _Block, sub: Index) -> Expr:
    return block.number_at(sub + 192, DType.INT8)


def _q8_k_scale(block: _Block, _: Index) -> Expr:
    return block.number_at(0, DType.FLOAT32)


def _iq4_xs_scale(block: _Block, sub: Index) -> Expr:
    return _less_32(block.field(sub, Plane(4, 4, 1), Plane(2, 2, 1)))


def _mxfp4_scale(block: _Block, _: Index) -> Expr:
    return block.number_at(0, DType.FLOAT8_E8M0FNU)


def _nvfp4_scale(block: _Block, sub: Index) -> Expr:
    """It is a float8 with no sign, in which the pattern of NaN means 0."""
    magnitude = block.byte(sub) & 0x7F
    return expr.make("bitcast", DType.FLOAT8_E4M3FN, where(equal(magnitude, 0x7F), 0, magnitude))


_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FORMATS = {
    "q4_0": _Format(32, 18, [Plane(2, 4, 16)], _half_at(0), zero=8),
    "q4_1": _Format(32, 20, [Plane(4, 4, 16)], _half_at(0), _half_at(2)),
    "q5_0": _Format(32, 22, [Plane(6, 4, 16), Plane(2, 1, 1)], _half_at(0), zero=16),
    "q5_1": _Format(32, 24, [Plane(8, 4, 16), Plane(4, 1, 1)], _half_at(0), _half_at(2)),
    "q8_0": _Format(32, 34, [Plane(2, 8, 1)], _half_at(0), dtype=DType.INT8),
    "q8_1": _Format(32, 36, [Plane(4, 8, 1)], _half_at(0), dtype=DType.INT8),
    "q2_k": _Format(
        256, 84, [Plane(16, 2, 32)], _half_at(80), _negative_half_at(82), sub_block=16,
        sub_scale=_q2_k_scale, sub_minimum=_q2_k_minimum,
    ),
    "q3_k": _Format(
        256, 110, [Plane(32, 2, 32), Plane(0, 1, 32)], _half_at(108), zero=4, sub_block=16, sub_scale=_q3_k_scale
    ),
    "q4_k": _Format(
        256, 144, [Plane(16, 4, 32)], _half_at(0), _negative_half_at(2),
        sub_scale=_q4_k_scale, sub_minimum=_q4_k_minimum,
    ),
    "q5_k": _Format(
        256, 176, [Plane(48, 4, 32), Plane(16, 1, 32)], _half_at(0), _negative_half_at(2),
        sub_scale=_q4_k_scale, sub_minimum=_q4_k_minimum,
    ),
    "q6_k": _Format(
        256, 210, [Plane(0, 4, 64), Plane(128, 2, 32)], _half_at(208), zero=32, sub_block=16, sub_scale=_q6_k_scale
    ),
    "q8_k": _Format(256, 292, [Plane(4, 8, 1)], _q8_k_scale, sub_block=256, dtype=DType.INT8),
    "iq4_nl": _Format(32, 18, [Plane(2, 4, 16)], _half_at(0), dtype=DType.UINT4, codebook=_IQ4),
    "iq4_xs": _Format(
        256, 136, [Plane(8, 4, 16)], _half_at(0), dtype=DType.UINT4, codebook=_IQ4, sub_scale=_iq4_xs_scale
    ),
    "tq2_0": _Format(256, 66, [Plane(0, 2, 32)], _half_at(64), zero=1, sub_block=256),
    "q2_0": _Format(64, 18, [Plane(2, 2, 1)], _half_at(0), zero=1, sub_block=64),
    "mxfp4": _Format(32, 17, [Plane(1, 4, 16)], _mxfp4_scale, dtype=DType.FLOAT4_E2M1FN),
    "nvfp4": _Format(64, 36, [Plane(4, 4, 8)], _nvfp4_scale, sub_block=16, dtype=DType.FLOAT4_E2M1FN),
}  # fmt: skip
FORMAT_NAMES = tuple(FORMATS)


def dequantise_gguf(data: Tensor, name: str, shape: Sequence[int]) -> Tensor:
    """Return the float32 tensor of this shape that a vector of bytes holds, in a GGUF format such as "q4_k"."""
    name = name.lower()
    if name not in FORMATS:
        raise Error(f"the GGUF format '{name}' is not supported; the supported ones are {', '.join(FORMAT_NAMES)}")
    form = FORMATS[name]
    if not shape or min(shape) < 0 or shape[-1] % form.elements:
        raise Error(f"a tensor in {name} must have rows of whole blocks of {form.elements}, not the shape {shape}")
    count = as_index(volume(shape)).const // form.elements
    size = count * form.bytes
    if data.dtype is not DType.UINT8 or data.ndim != 1 or (isinstance(data.shape[0], int) and data.shape[0] != size):
        raise Error(f"a tensor of shape {shape} in {name} is a vector of {size} uint8, not {data}")
    elements = dequantise_blocks(
        _codes(data, name, count),
        _entries(data, name, count, "scale"),
        form.zero,
        None if form.minimum is None else _entries(data, name, count, "minimum"),
        axis=1,
        block=form.sub_block,
        codebook=form.codebook,
    )
    return reshape(elements, shape)


@operator("gguf_codes")
def _codes(data: Tensor, name: str, count: int) -> Tensor:
    """The codes of `count` blocks, with a row for each."""
    form = FORMATS[name]
    blocks = reshape(data, [count, form.bytes])

    def element(number: Index, position: Index) -> Expr:
        code = _Block(blocks, number).field(position, *form.planes)
        return code if form.dtype is code.dtype else expr.make("bitcast", form.dtype, code)

    return compute([count, form.elements], element, name="codes", in_bounds=True)


def _entries(data: Tensor, name: str, count: int, role: str) -> Tensor:
    """The scales or the minima of the sub-blocks of `count` blocks, with a row for each block."""
    form = FORMATS[name]
    sub_blocks = form.elements // form.sub_block
    if form.sub_scale is None:
        return _table(data, name, role, [count, sub_blocks])
    factors = _table(data, name, f"sub_{role}", [count, sub_blocks])
    return dequantise_blocks(factors, _table(data, name, role, [count, 1]), block=sub_blocks)


@operator("gguf_table")
def _table(data: Tensor, name: str, field: str, shape: Sequence[int]) -> Tensor:
    """What one of the format's `_Entry` fields gives, with a row for each block."""
    form = FORMATS[name]
    blocks = reshape(data, [shape[0], form.bytes])
    entry: _Entry = getattr(form, field)
    return compute(shape, lambda number, sub: entry(_Block(blocks, number), sub), name="table", in_bounds=True)
