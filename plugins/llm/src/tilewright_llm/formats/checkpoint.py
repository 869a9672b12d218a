"""Hugging Face checkpoints: a `config.json`, with weights in one safetensors file or several."""

from __future__ import annotations

import functools
import math
import re
from pathlib import Path
from typing import Any

import tilewright as tw
from tilewright.plugin.front_end import ModelFile, ReadOptions, Source
from tilewright_llm import names
from tilewright_llm.formats.config import Config
from tilewright_llm.formats.outline import Outline, errors_about, open_beside, parse_json, read_json
from tilewright_llm.text.folder_tokenizer import from_folder
from tilewright_llm.weights import FLOATS, Weight, Weights

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_NOT_FOR_TEXT = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.|.*\.rotary_emb\.inv_freq$")
"""Gemma's parts for images, and the frequencies that old checkpoints store although they follow from the config."""


def outline(config_file: Path) -> Outline:
    with errors_about(config_file):
        config = Config(read_json(config_file))
        return Outline(
            file=config_file,
            front_end="llm.checkpoint",
            state=names.cache_pairs(config.layers),
            context_length=config.context_length,
            tokenizer=functools.partial(from_folder, config_file.parent),
        )


def read(file: ModelFile, options: ReadOptions) -> tw.Graph:
    from tilewright_llm import decoder
    from tilewright_llm.quantising import Quantiser

    with errors_about(file.origin):
        config = Config(parse_json(file.read(0, file.size)))
        architecture = config.architecture(decoder.ACTIVATIONS)
        stored = _tensors(file)
        if decoder.HEAD not in stored and not config.ties_embedding:
            raise tw.Error(f"it lacks the tensor '{decoder.HEAD}', and does not tie that to the embedding")
        if bits := options.settings.get("bits"):
            quantiser = Quantiser()
            head = decoder.HEAD if decoder.HEAD in stored else decoder.EMBEDDING
            # The logits suffer most from rounding, so the head keeps 8 bits. llama.cpp gives it 6 or 8.
            stored = {name: quantiser.quantised(x, 8 if name == head else int(bits)) for name, x in stored.items()}
        return decoder.build(architecture, Weights(stored), options, is_gguf=False)


def shard_names(index: dict[str, Any]) -> set[str]:
    places = index.get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise tw.Error(f"its file '{INDEX}' has no weight_map from tensors to files")
    return set(places.values())


def _tensors(config_file: ModelFile) -> dict[str, Weight]:
    index = config_file.beside({INDEX})[INDEX]
    if isinstance(index, str):
        files = {SINGLE}
    else:
        files = shard_names(parse_json(index.read(0, index.size), f"its file '{INDEX}'"))
    weights = {}
    for name, shard in open_beside(config_file, files).items():
        path = Path(config_file.origin).parent / name
        with errors_about(path):
            weights.update(_tensors_of_shard(shard, path))
    open_beside(config_file, files)  # This fails if a path has led to another file since it was hashed.
    return weights


def _tensors_of_shard(file: Source, path: Path) -> dict[str, Weight]:
    """The library reads and checks the header. The data comes through `file`, which holds it to the cache's key."""
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as opened:
            views = {name: opened.get_slice(name) for name in opened.offset_keys()}
            entries = [(name, view.get_dtype().lower(), tuple(view.get_shape())) for name, view in views.items()]
    except safetensors.SafetensorError as problem:
        raise tw.Error(f"it is cut short, or is not a safetensors file ({problem}); download it again") from None
    weights = {}
    offset = 8 + int.from_bytes(file.read(0, 8), "little")  # The tensors follow the header, with no gaps.
    for name, dtype, shape in entries:
        is_needed = not _NOT_FOR_TEXT.match(name)
        if is_needed and dtype not in FLOATS:
            raise tw.Error(f"its tensor '{name}' has the type {dtype.upper()}, which is not one of F32, F16 and BF16")
        size = math.prod(shape) * _bits(dtype) // 8
        if is_needed:
            weights[_decoder_name(name)] = Weight.in_file(file, offset, name, shape, dtype, size)
        offset += size
    return weights


def _bits(dtype: str) -> int:
    """The first number in a type's name is its width, as in "bf16" and "f8_e4m3". Only "bool" has none."""
    width = re.search(r"\d+", dtype)
    return int(width[0]) if width else 8


def _decoder_name(name: str) -> str:
    """A tensor's name as it is in a model that takes only text."""
    return name.removeprefix("language_model.").replace("model.language_model.", "model.")
