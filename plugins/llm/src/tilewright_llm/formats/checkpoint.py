"""Hugging Face checkpoints: a `config.json`, with weights in one safetensors file or several."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

import tilewright as tw
from tilewright.plugin.front_end import ModelFile, ReadOptions, Source
from tilewright_llm import names
from tilewright_llm.formats.config import Config
from tilewright_llm.formats.outline import Outline, errors_about, open_beside, parse_json, read_json
from tilewright_llm.text.folder_tokenizer import from_folder
from tilewright_llm.weights import FLOATS, Weight, Weights, float_bytes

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
            long_after=config.original_length(),
            tokenizer=functools.partial(from_folder, config_file.parent),
        )


def read(file: ModelFile, options: ReadOptions) -> tw.Graph:
    from tilewright_llm import decoder
    from tilewright_llm.quantising import Quantiser

    with errors_about(file.origin):
        config = Config(parse_json(file.read(0, file.size)))
        architecture = config.architecture(decoder.ACTIVATIONS)
        stored = {}
        for name, shard in _shards(file).items():
            with errors_about(Path(file.origin).with_name(Path(name).name)):
                stored.update(_tensors(shard))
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


def _shards(config_file: ModelFile) -> dict[str, Source]:
    index = config_file.beside({INDEX})[INDEX]
    if isinstance(index, str):
        return open_beside(config_file, {SINGLE})
    return open_beside(config_file, shard_names(parse_json(index.read(0, index.size), f"its file '{INDEX}'")))


def _tensors(file: Source) -> dict[str, Weight]:
    """The file is a JSON header's length, that header, and the data. The safetensors library can read only paths."""
    data_start = 8 + int.from_bytes(file.read(0, 8), "little")
    if data_start > file.size:
        raise tw.Error("it is cut short, or is not a safetensors file; download it again")
    weights = {}
    for name, entry in parse_json(file.read(8, data_start - 8), "its header").items():
        if name != "__metadata__" and not _NOT_FOR_TEXT.match(name):
            weights[_decoder_name(name)] = _tensor(file, data_start, name, entry)
    return weights


def _tensor(file: Source, data_start: int, name: str, entry: Any) -> Weight:
    damaged = tw.Error(f"it is damaged: its header's entry for '{name}' is inconsistent; download it again")
    try:
        dtype = entry["dtype"].lower()
        shape = tuple(entry["shape"])
        start, stop = entry["data_offsets"]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise damaged from None
    if dtype not in FLOATS:
        raise tw.Error(f"its tensor '{name}' has the type {dtype.upper()}, which is not one of F32, F16 and BF16")
    if not all(type(n) is int and n >= 0 for n in (*shape, start, stop)) or stop - start != float_bytes(dtype, shape):
        raise damaged
    return Weight.in_file(file, data_start + start, name, shape, dtype, stop - start)


def _decoder_name(name: str) -> str:
    """A tensor's name as it is in a model that takes only text."""
    return name.removeprefix("language_model.").replace("model.language_model.", "model.")
