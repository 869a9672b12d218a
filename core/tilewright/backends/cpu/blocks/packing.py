"""Packs block-quantised weights into the panels that `panels.py` describes.

The codes are most of a language model, so they go straight from the file's bytes to their places, a slab of columns at
a time. A slab stays in the cache, and each operation on it moves four codes in one word.
"""

from __future__ import annotations

import functools

import numpy as np

from tilewright import ops
from tilewright.backends.cpu.blocks.panels import PANEL, STEP, STREAMS, WORD, WORDS_IN_STEP, Layout, Panels, planes_of
from tilewright.graph.block_weights import BlockWeights, StoredCodes
from tilewright.graph.fold import folded, value_of
from tilewright.ir.dtype import DType
from tilewright.ir.index import as_index
from tilewright.ir.tensor import Array, Constant, Tensor
from tilewright.ops.elementwise import converted
from tilewright.ops.gguf import Plane

_SLAB_WEIGHTS = 1 << 20
_EACH_BYTE = 0x01010101
"""Multiplying a byte by this repeats it throughout a word."""


def can_pack(weights: BlockWeights) -> bool:
    """Whether these are a matrix with elements, whose blocks are whole halves of steps."""
    is_matrix = weights.rows.ndim == 2 and weights.rows.shape[0] != 0
    return is_matrix and all(table.block % (STEP // 2) == 0 for table in weights.tables)


def padded_to(weights: BlockWeights, multiple: int) -> BlockWeights:
    """Add columns with a scale of zero, up to a multiple of this many."""
    missing = -as_index(weights.rows.shape[0]).const % multiple
    return weights.moved(lambda part: ops.pad(_arithmetic(part), [(0, missing), (0, 0)])) if missing else weights


def pack(weights: BlockWeights, dtype: DType) -> Panels:
    """Pack weights for an instruction that takes bytes of this type. The codes are not read yet."""
    weights = padded_to(weights, STREAMS * PANEL)
    columns = as_index(weights.rows.shape[0]).const
    bits = weights.stored.bits
    flipped = weights.stored.sign_bit
    zero = weights.zero + flipped
    codebook = weights.codebook
    if codebook and not dtype.is_signed:
        codebook = tuple(value + 128 for value in codebook)
        zero += 128
    elif bits == 8 and dtype.is_signed:
        flipped ^= 128
        zero -= 128
    blocks = tuple(tuple(table.block for table in role) for role in weights.roles)
    layout = Layout(weights.depth, columns // (STREAMS * PANEL), bits, dtype, zero, codebook, blocks)

    shape = (STREAMS, layout.panels * layout.steps * bits * PANEL * WORD)
    codes = Tensor("codes", shape, DType.UINT8, Constant(functools.partial(_packed_codes, weights, layout, flipped)))
    tables = [_packed_table(entries, layout.entries_in_row(block)) for entries, block in weights.tables]
    return Panels([codes, *tables], layout)


def _packed_codes(weights: BlockWeights, layout: Layout, flipped: int) -> Array:
    """The bits in `flipped` are inverted in each code."""
    stored = weights.stored
    sources = [value_of(source).reshape(-1, stored.row_bytes) for source in weights.sources]
    rows = value_of(weights.rows).reshape(-1, PANEL)
    packed = np.empty((len(rows), layout.steps, layout.bits, PANEL), "<u4")
    panels_in_slab = max(_SLAB_WEIGHTS // (PANEL * layout.steps * STEP), 1)
    for first in range(0, len(rows), panels_in_slab):
        slab = slice(first, first + panels_in_slab)
        blocks = _gathered(sources, rows[slab]).reshape(*rows[slab].shape, -1, stored.block_bytes)
        _pack_slab(blocks, stored, flipped, packed[slab])
    return packed.view(np.uint8).reshape(STREAMS, -1)


def _gathered(sources: list[Array], rows: Array) -> Array:
    """Pick rows that are numbered through all the sources."""
    picked = np.empty((*rows.shape, sources[0].shape[1]), np.uint8)
    for source in sources:
        is_here = (rows >= 0) & (rows < len(source))
        if is_here.all():
            return source[rows]
        picked[is_here] = source[rows[is_here]]
        rows = rows - len(source)
    return picked


def _pack_slab(blocks: Array, stored: StoredCodes, flipped: int, packed: Array) -> None:
    """Turn bytes as (panel, column, block, byte) into words as (panel, step, word, column)."""
    words = []
    for offset, width, _ in stored.planes:
        plane = blocks[..., offset : offset + stored.block_elements * width // 8].view("<u4")
        words.append(np.ascontiguousarray(plane.transpose(3, 0, 2, 1)))
    steps_in_block = stored.block_elements // STEP
    for step in range(steps_in_block):
        result = np.zeros((stored.bits, *words[0].shape[1:]), np.uint32)
        for word in range(WORDS_IN_STEP):
            codes = _four_codes(words, stored.planes, step * STEP + word * WORD)
            if flipped:
                codes = codes ^ flipped * _EACH_BYTE
            for width, low_bit in planes_of(stored.bits):
                result[low_bit + word % width] |= _shifted(_field(codes, low_bit, width), word // width * width)
        own = packed[:, step::steps_in_block]
        own[...] = result.transpose(1, 2, 0, 3)[:, : own.shape[1]]


def _four_codes(words: list[Array], planes: tuple[Plane, ...], first: int) -> Array:
    """The codes of each block from position `first` on, one to a byte. `words` has those of each plane."""
    parts = []
    low_bit = 0
    for plane, (_, width, run) in zip(words, planes, strict=True):
        if run > 1 or width == 8:
            per_byte = 8 // width
            byte = first // (run * per_byte) * run + first % run
            fields = _field(plane[byte // WORD], first // run % per_byte * width, width)
        else:
            word, first_bit = divmod(first * width, 32)
            fields = _spread(plane[word] >> first_bit & (1 << WORD * width) - 1, width)
        parts.append(_shifted(fields, low_bit))
        low_bit += width
    return functools.reduce(np.bitwise_or, parts)


def _field(words: Array, low_bit: int, width: int) -> Array:
    """Keep `width` bits of each byte, as its lowest."""
    return words if width == 8 else (words >> low_bit if low_bit else words) & ((1 << width) - 1) * _EACH_BYTE


def _shifted(words: Array, count: int) -> Array:
    return words << count if count else words


def _spread(fields: Array, width: int) -> Array:
    """Give each of four adjacent fields a byte of its own."""
    halves = (fields | fields << 16 - 2 * width) & ((1 << 2 * width) - 1) * 0x00010001
    spread: Array = (halves | halves << 8 - width) & ((1 << width) - 1) * _EACH_BYTE
    return spread


def _packed_table(entries: Tensor, width: int) -> Tensor:
    """Terms past the depth meet data that is zero, so any entries that they need are zero too."""
    entries = _narrowest(_arithmetic(entries))
    if missing := width - as_index(entries.shape[1]).const:
        entries = ops.pad(entries, [(0, 0), (0, missing)])
    by_panel = ops.transpose(ops.reshape(entries, [-1, PANEL, width]), [0, 2, 1])
    return folded(ops.reshape(by_panel, [STREAMS, -1]))


def _arithmetic(table: Tensor) -> Tensor:
    return converted(table, DType.FLOAT32) if table.dtype.is_storage_only else table


def _narrowest(entries: Tensor) -> Tensor:
    """Store float32 entries in 16 bits if that changes none, as when the model was quantised from 16-bit floats."""
    if entries.dtype is not DType.FLOAT32:
        return entries
    values = value_of(entries)
    if not (values.view(np.uint32) & 0xFFFF).any():
        return ops.cast(entries, DType.BFLOAT16)
    with np.errstate(over="ignore"):
        return ops.cast(entries, DType.FLOAT16) if (values.astype(np.float16) == values).all() else entries
