"""Writes a GGUF of the Qwen 2 family with random Q4_0 blocks. It is for timing, and its text means nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

_BLOCK = np.dtype([("scale", "<f2"), ("codes", "u1", 16)])
_BLOCK_LENGTH = 32
_CODE_DEVIATION = 4.2
"""The standard deviation of a code, which is spread evenly around its zero point."""


@dataclass(frozen=True)
class Shape:
    """By default that of Qwen2.5-3B, with 3.09 billion weights."""

    layers: int = 36
    width: int = 2048
    hidden: int = 11008
    heads: int = 16
    key_heads: int = 2
    vocabulary: int = 151936


def write(path: Path, shape: Shape) -> None:
    """Write one tensor at a time, so that little memory is needed."""
    writer = gguf.GGUFWriter(path, "qwen2")
    _add_settings(writer, shape)
    _add_vocabulary(writer, shape.vocabulary)
    tensors = list(_tensors(shape))
    for name, sizes in tensors:
        if len(sizes) == 1:
            writer.add_tensor_info(name, sizes, np.dtype(np.float32), 4 * sizes[0])
        else:
            stored = (sizes[0], sizes[1] // _BLOCK_LENGTH * _BLOCK.itemsize)
            writer.add_tensor_info(
                name, stored, np.dtype(np.uint8), stored[0] * stored[1], gguf.GGMLQuantizationType.Q4_0
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for name, sizes in tensors:
        writer.write_tensor_data(_vector(rng, name, *sizes) if len(sizes) == 1 else _blocks(rng, *sizes))
    writer.close()


def _add_settings(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_context_length(32768)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """The bytes, one merge, and filler. A file's vocabulary takes time to read, so it has its full length."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    symbols = [*map(chr, printable), *map(chr, range(256, 512 - len(printable)))]
    words = [*symbols, "th", *(f"word{number}" for number in range(size - len(symbols) - 2)), "<|endoftext|>"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(words)
    writer.add_token_types([gguf.TokenType.NORMAL] * (size - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["t h"])
    writer.add_bos_token_id(size - 1)
    writer.add_eos_token_id(size - 1)


def _tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield each tensor's name and shape. The output layer is tied to the embeddings."""
    width = shape.width
    key_width = width // shape.heads * shape.key_heads
    yield "token_embd.weight", (shape.vocabulary, width)
    for layer in range(shape.layers):
        yield f"blk.{layer}.attn_norm.weight", (width,)
        for part, rows in (("q", width), ("k", key_width), ("v", key_width)):
            yield f"blk.{layer}.attn_{part}.weight", (rows, width)
            yield f"blk.{layer}.attn_{part}.bias", (rows,)
        yield f"blk.{layer}.attn_output.weight", (width, width)
        yield f"blk.{layer}.ffn_norm.weight", (width,)
        yield f"blk.{layer}.ffn_gate.weight", (shape.hidden, width)
        yield f"blk.{layer}.ffn_up.weight", (shape.hidden, width)
        yield f"blk.{layer}.ffn_down.weight", (width, shape.hidden)
    yield "output_norm.weight", (width,)


def _vector(rng: np.random.Generator, name: str, length: int) -> Any:
    return rng.normal(0 if name.endswith("bias") else 1, 0.1, length).astype(np.float32)


def _blocks(rng: np.random.Generator, rows: int, depth: int) -> Any:
    """A product by these weights keeps the size of its input. Scales of both signs cancel the codes' bias."""
    blocks = np.empty((rows, depth // _BLOCK_LENGTH), _BLOCK)
    words = rng.integers(0, 1 << 64, 2 * blocks.size, np.uint64)
    blocks["codes"] = words.view(np.uint8).reshape(blocks["codes"].shape)
    blocks["scale"] = rng.standard_normal(blocks.shape, np.float32) / (_CODE_DEVIATION * depth**0.5)
    return blocks.view(np.uint8)
