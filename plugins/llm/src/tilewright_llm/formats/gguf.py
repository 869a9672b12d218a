"""GGUF files, as llama.cpp's converter writes them. They hold settings and tensors, and no graph."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tilewright as tw
from tilewright.plugin.front_end import ModelFile, ReadOptions, Source
from tilewright_llm import families, names
from tilewright_llm.architecture import Architecture, Layer, Rope, Settings
from tilewright_llm.families import Family
from tilewright_llm.formats.gguf_header import Header, read_header
from tilewright_llm.formats.outline import Outline, errors_about, open_beside
from tilewright_llm.text.tokenizer import Tokenizer
from tilewright_llm.weights import Weight, Weights

_TYPES = "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS TQ2_0 MXFP4"
_IMPLIED = (
    "attention.layer_norm_epsilon", "context_length", "feed_forward_length", "rope.freq_base_swa",
    "rope.scaling.finetuned", "tensor_data_layout", "vocab_size",
)  # fmt: skip
"""Settings that change nothing, or that the tensors' shapes repeat."""
_GEMMA_27B_LAYERS = 62
"""This one Gemma 3 scales its queries by the width over the heads. No setting says so, and llama.cpp counts too."""


def split_names(name: str) -> list[str]:
    """The names of all the parts of a model, from that of any one."""
    if not (match := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", name)):
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[2]}.gguf" for part in range(1, int(match[2]) + 1)] or [name]


def outline(path: Path) -> Outline:
    path = path.with_name(split_names(path.name)[0])
    with errors_about(path), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        metadata = read_header(Source(size, lambda start, count: os.pread(file.fileno(), count, start))).metadata
        _, settings = _family_and_settings(metadata)

        def tokenizer() -> Tokenizer:
            from tilewright_llm.text.gguf_tokenizer import from_gguf

            with errors_about(path):
                return from_gguf(metadata)

        return Outline(
            file=path,
            front_end="llm.gguf",
            state=names.cache_pairs(settings.layers("block_count")),
            context_length=settings.count("context_length"),
            tokenizer=tokenizer,
        )


def read(file: ModelFile, options: ReadOptions) -> tw.Graph:
    from tilewright_llm import decoder

    with errors_about(file.origin):
        header = read_header(file)
        family, settings = _family_and_settings(header.metadata)
        stored = _tensors(file, header) | _tensors_of_other_parts(file, header)
        rope_factors = {name: stored.pop(name).values() for name in [*stored] if name.startswith("rope_")}
        architecture = _architecture(family, settings, rope_factors)
        if not family.fuses_projections:
            stored = _unfused(stored, architecture)
        weights = Weights(stored, _name_map(family, len(architecture.layers)))
        return decoder.build(architecture, weights, options, is_gguf=True)


def _family_and_settings(metadata: Mapping[str, Any]) -> tuple[Family, Settings]:
    if metadata.get("split.no"):
        raise tw.Error("it is a later part of a split model; give the first, whose name ends like -00001-of-00002.gguf")
    family = families.by_gguf_name(metadata.get("general.architecture"))
    return family, Settings(metadata, f"{family.gguf}.")


def _tensors(file: Source, header: Header) -> dict[str, Weight]:
    import gguf

    type_names = {int(kind): kind.name for kind in gguf.GGMLQuantizationType}
    weights = {}
    for name, shape, kind, offset in header.tensors:
        type_name = type_names.get(kind, f"number {kind}")
        if type_name not in _TYPES.split():
            supported = _TYPES.replace(" ", ", ")
            raise tw.Error(
                f"its tensor '{name}' has the type {type_name}, which is not one of {supported}; "
                "use another file of the model, such as its Q4_K_M"
            )
        elements, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(kind)]
        if not shape or shape[-1] % elements:
            raise tw.Error(f"its tensor '{name}' of shape {list(shape)} has no whole blocks of {type_name}")
        size = math.prod(shape) // elements * block_bytes
        weights[name] = Weight.in_file(file, header.data_start + offset, name, shape, type_name.lower(), size)
    return weights


def _tensors_of_other_parts(first: ModelFile, header: Header) -> dict[str, Weight]:
    count = header.metadata.get("split.count") or 1
    if count == 1:
        return {}
    parts = split_names(Path(first.origin).name)
    if len(parts) != count:
        raise tw.Error(f"it is the first of {count} parts, so its name must end in -00001-of-{count:05}.gguf")
    weights = {}
    for name, part in open_beside(first, set(parts[1:])).items():
        with errors_about(Path(first.origin).with_name(name)):
            weights.update(_tensors(part, read_header(part)))
    return weights


def _unfused(stored: dict[str, Weight], architecture: Architecture) -> dict[str, Weight]:
    """Take apart the queries, keys and values that the converter has joined, as it does for `--fuse-qkv`."""
    queries = architecture.heads * architecture.head_width
    keys = architecture.kv_heads * architecture.head_width
    places = {"q": (0, queries), "k": (queries, keys), "v": (queries + keys, keys)}
    weights = {}
    for name, weight in stored.items():
        if ".attn_qkv." in name and weight.shape[0] == queries + 2 * keys:
            weights.update({name.replace("qkv", part): weight.rows(*place) for part, place in places.items()})
        else:
            weights[name] = weight
    return weights


def _name_map(family: Family, layers: int) -> Callable[[str], str]:
    """Gives a tensor's name in the file, from its name in a Hugging Face checkpoint."""
    import gguf

    (kind,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == family.gguf)
    name_map = gguf.get_tensor_name_map(kind, layers)
    return lambda name: name_map.get_name(name, (".weight", ".bias")) or name


def _architecture(family: Family, settings: Settings, rope_factors: dict[str, Any]) -> Architecture:
    settings.require("expert_count", 0)
    settings.require("expert_used_count", 0)
    settings.require("attention.causal", True)
    settings.require("pooling_type", 0)
    width = settings.count("embedding_length")
    heads = settings.count("attention.head_count")
    head_width = settings.count("attention.key_length", width // heads)
    settings.require("attention.value_length", head_width)
    if family.permuted_in_gguf:
        settings.require("rope.dimension_count", head_width)
    layers = _layers(family, settings, settings.count("rope.dimension_count", head_width), rope_factors)
    is_gemma_27b = family.gguf == "gemma3" and len(layers) == _GEMMA_27B_LAYERS
    architecture = Architecture(
        family=family,
        layers=layers,
        width=width,
        heads=heads,
        kv_heads=settings.count("attention.head_count_kv", heads),
        head_width=head_width,
        epsilon=settings.number("attention.layer_norm_rms_epsilon"),
        attention_scale=(width // heads if is_gemma_27b else head_width) ** -0.5,
        activation=family.activation,
        logit_softcap=settings.get("final_logit_softcapping") and settings.number("final_logit_softcapping"),
    )
    settings.require_no_others(_IMPLIED)
    return architecture


def _layers(family: Family, settings: Settings, rope_width: int, rope_factors: dict[str, Any]) -> tuple[Layer, ...]:
    count = settings.layers("block_count")
    rope = _rope(settings, rope_width, rope_factors)
    window = settings.count("attention.sliding_window") if settings.get("attention.sliding_window") else None
    if family.global_every is None:
        return (Layer(rope, window),) * count
    local = Layer(Rope.plain(rope_width, settings.number("rope.freq_base_swa", 1e4)), window)
    are_local = settings.get("attention.sliding_window_pattern")
    if not isinstance(are_local, list) or len(are_local) != count:
        period = settings.count("attention.sliding_window_pattern", family.global_every)
        are_local = [(number + 1) % period for number in range(count)]
    return tuple(local if is_local and window else Layer(rope, None) for is_local in are_local)


def _rope(settings: Settings, width: int, factors: dict[str, Any]) -> Rope:
    base = settings.number("rope.freq_base", 1e4)
    rope = Rope.plain(width, base)
    settings.require("rope.scaling.type", "none", "linear", "yarn", "longrope")
    kind = settings.get("rope.scaling.type", "linear")
    factor = settings.get("rope.scaling.factor", settings.get("rope.scale_linear")) or 1.0
    original_length = settings.count("rope.scaling.original_context_length", settings.count("context_length"))
    if kind == "linear":
        rope = rope.slowed(factor)
    elif kind == "yarn":
        settings.require("rope.scaling.yarn_truncate", True)
        settings.require("rope.scaling.yarn_ext_factor", 1.0)
        low_turns = settings.number("rope.scaling.yarn_beta_slow", 1.0)
        rope = rope.yarn(base, factor, original_length, low_turns, settings.number("rope.scaling.yarn_beta_fast", 32.0))
        rope = replace(rope, magnitude=settings.number("rope.scaling.yarn_attn_factor", rope.magnitude))
    if "rope_freqs.weight" in factors:
        rope = rope.slowed(factors.pop("rope_freqs.weight"))
    if {"rope_factors_short.weight", "rope_factors_long.weight"} <= factors.keys():
        short = factors.pop("rope_factors_short.weight")
        rope = rope.long(short, factors.pop("rope_factors_long.weight"), original_length)
    if factors:
        raise tw.Error(f"it has the tensor '{min(factors)}', which no model of its family uses")
    return replace(rope, magnitude=rope.magnitude * settings.number("rope.scaling.attn_factor", 1.0))
