"""How GroupQueryAttention stores its keys and values: as they are, or as integers of 8 or 4 bits with scales."""

from dataclasses import dataclass

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.index import as_index
from tilewright.ir.tensor import Tensor, constant
from tilewright.onnx.microsoft.operands import widened
from tilewright.onnx.node import Node
from tilewright.ops.blocks import unpack_bits
from tilewright.ops.elementwise import converted

_NIBBLE_OFFSET = 8
"""A 4-bit value is stored with this added, so that it is not negative."""


@dataclass(frozen=True)
class CacheFormat:
    """The format of one cache, whose shape is (batch, heads, rows, head size). Floats have no scale."""

    scale: Tensor | None = None
    bits: int = 0
    """With 4 bits, each byte holds two values, and the first is in its low half."""

    def encode(self, x: Tensor) -> Tensor:
        if self.scale is None:
            return x
        limit = 2 ** (self.bits - 1)
        inverse = ops.where(ops.equal(self.scale, 0), 0, ops.divide(1, self.scale))
        steps = ops.clip(ops.round(ops.multiply(widened(x), inverse)), -limit, limit - 1)
        if self.bits == 8:
            return ops.cast(steps, DType.INT8)
        pairs = ops.reshape(ops.add(steps, _NIBBLE_OFFSET), [*x.shape[:-1], as_index(x.shape[-1]) // 2, 2])
        return ops.cast(ops.sum(ops.multiply(pairs, constant([1, 16], pairs.dtype)), -1), DType.UINT8)

    def decode(self, stored: Tensor) -> Tensor:
        if self.scale is None:
            return stored
        if self.bits == 8:
            return ops.multiply(ops.cast(stored, DType.FLOAT32), self.scale)
        steps = ops.cast(unpack_bits(stored, DType.UINT4), DType.FLOAT32)
        return ops.multiply(ops.subtract(steps, _NIBBLE_OFFSET), self.scale)


def cache_formats(node: Node, heads: int) -> list[CacheFormat]:
    """The formats of a node's keys and of its values."""
    bits = node.attribute("kv_cache_bit_width", int, 0)

    def format_of(letter: str, position: int) -> CacheFormat:
        kind = node.choice(f"{letter}_quant_type", "NONE", "PER_TENSOR", "PER_CHANNEL")
        if kind == "NONE":
            return CacheFormat()
        if bits not in (4, 8):
            raise Error(f"its kv_cache_bit_width must be 4 or 8, not {bits}")
        scale = ops.reshape(node[position], [] if kind == "PER_TENSOR" else [heads, 1, -1])
        return CacheFormat(converted(scale, DType.FLOAT32), bits)

    return [format_of("k", 12), format_of("v", 13)]
