"""ONNX folders, from onnxruntime-genai's builder or from Optimum. The file's own graph runs, whatever its family."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import tilewright as tw
from tilewright.plugin.front_end import ModelFile, ReadOptions
from tilewright_llm import names
from tilewright_llm.architecture import Settings
from tilewright_llm.formats.config import text_settings
from tilewright_llm.formats.outline import Outline, errors_about, read_json
from tilewright_llm.text.folder_tokenizer import from_folder

GENAI_CONFIG = "genai_config.json"
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_CONTEXT_LENGTH = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
"""What the configs of various families call these."""
_PRODUCTS = ("dense", "matmul", "batch_matmul")
_AFTER_HEAD = ("add", "bias_add", "cast", "copy", "divide", "multiply", "tanh")
"""The steps that may lie between the last product and the logits. Each treats every position alike."""


def outline(path: Path) -> Outline:
    """`path` is the ONNX file, or the genai builder's config, which names it."""
    folders = [folder for folder in (path.parent, path.parent / "..") if (folder / "config.json").is_file()]
    if (path.parent / GENAI_CONFIG).is_file():
        return _genai_outline(path)
    if not folders:
        raise tw.Error(f"{path}: there is no config.json or {GENAI_CONFIG} beside it; copy the whole exported folder")
    with errors_about(folders[0] / "config.json"):
        config = read_json(folders[0] / "config.json")
        if config.get("is_encoder_decoder"):
            raise tw.Error("the model has an encoder, and only decoders are supported; run its files with tw.compile")
        settings = Settings(text_settings(config))
        return Outline(
            file=path,
            front_end="llm.onnx",
            state=names.cache_pairs(settings.layers(_first_there(settings, _LAYERS))),
            context_length=settings.count(_first_there(settings, _CONTEXT_LENGTH)),
            is_stepwise=path.name.startswith("decoder_with_past_model"),
            tokenizer=functools.partial(from_folder, folders[0]),
        )


def _first_there(settings: Settings, keys: tuple[str, ...]) -> str:
    return next((key for key in keys if settings.get(key) is not None), keys[0])


def _genai_outline(path: Path) -> Outline:
    config_file = path.with_name(GENAI_CONFIG)
    with errors_about(config_file):
        model = _section(read_json(config_file), "model")
        decoder = _section(model, "decoder")
        inputs = _section(decoder, "inputs")
        outputs = _section(decoder, "outputs")
        state = {}
        for layer in range(Settings(decoder).layers("num_hidden_layers")):
            for part in ("key", "value"):
                past, present = names.cache_pair(layer, part)
                past = str(inputs.get(f"past_{part}_names", past)).replace("%d", str(layer))
                state[past] = str(outputs.get(f"present_{part}_names", present)).replace("%d", str(layer))
        return Outline(
            file=path.with_name(str(decoder.get("filename", "model.onnx"))) if path == config_file else path,
            front_end="llm.onnx",
            state=state,
            context_length=Settings(model).count("context_length"),
            most_positions=Settings(model).count("context_length"),
            tokenizer=functools.partial(from_folder, path.parent),
        )


def _section(values: dict[str, Any], key: str) -> dict[str, Any]:
    section = values.get(key)
    if not isinstance(section, dict):
        raise tw.Error(f"it lacks the section '{key}'")
    return section


def read(file: ModelFile, options: ReadOptions) -> object:
    from tilewright.plugin.onnx import read_onnx

    if not isinstance(file.beside({GENAI_CONFIG})[GENAI_CONFIG], str):
        file = _with_genai_edits(file)
    graph = read_onnx(file, replace(options, shapes={names.IDS: (1, tw.dim("sequence_length")), **options.shapes}))
    if not isinstance(graph, tw.Graph) or names.LOGITS not in graph.outputs:
        return graph
    if not any("past" in name or "cache" in name for name in graph.inputs):
        raise tw.Error(f"{file.origin}: it takes no cache; export it with --task text-generation-with-past")
    logits = graph.outputs[names.LOGITS]
    return graph.with_results(lambda result: _at_last(result) if result is logits else result)


def _with_genai_edits(file: ModelFile) -> ModelFile:
    """The builder keeps the weights in another file, so this one can be read whole. Most models need no edit."""
    data = bytes(file.read(0, file.size))
    if b"then_branch" not in data and b"sliding_window_cache" not in data:
        return file
    from tilewright_llm.formats.genai_edits import edited  # It imports the onnx package, which is slow.

    view = memoryview(edited(data))
    return replace(file, size=len(view), read=lambda start, count: view[start : start + count])


def _at_last(x: tw.Tensor) -> tw.Tensor:
    """Cut a tensor of (batch, positions, width) to one position, before the head's product where that is possible."""
    from tilewright_llm.decoder import last_position

    if x.ndim != 3 or x.shape[1] == 1:
        return x
    call = x.call
    if call is not None and call.op in _AFTER_HEAD:
        return call.apply([_at_last(source) for source in call.inputs])
    if call is not None and call.op in _PRODUCTS and call.inputs[0].ndim == 3 and call.inputs[1].ndim == 2:
        return call.apply([last_position(call.inputs[0]), *call.inputs[1:]])
    return last_position(x)
