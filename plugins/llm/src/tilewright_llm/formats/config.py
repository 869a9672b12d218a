"""Reads a Hugging Face `config.json`, as transformers 4 or 5 writes it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tilewright as tw
from tilewright_llm import families
from tilewright_llm.architecture import Architecture, Layer, Rope, Settings
from tilewright_llm.families import Family

_LLAMA_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048}
_LOCAL = "sliding_attention"
_GLOBAL = "full_attention"


class Config:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.family: Family = families.by_model_type(values.get("model_type"))
        self._settings = Settings({**_LLAMA_DEFAULTS, **self.family.defaults, **text_settings(values)})
        if values.get("quantization_config"):
            raise tw.Error("it was quantised by another tool; use the original checkpoint with bits=, or a GGUF file")
        self.layers: int = self._settings.layers("num_hidden_layers")
        self.context_length: int = self._settings.count("max_position_embeddings")
        self.ties_embedding = bool(self._settings.get("tie_word_embeddings", values.get("tie_word_embeddings")))

    def _original_length(self) -> int:
        """The context length before the rotary positions were stretched."""
        key = "original_max_position_embeddings"
        return int(self._settings.count(key, None) or self._rope_settings(_GLOBAL).count(key, self.context_length))

    def architecture(self, activations: Mapping[str, object]) -> Architecture:
        settings = self._settings
        settings.require("attn_logit_softcapping")
        settings.require("use_bidirectional_attention", False)
        settings.require("is_causal", True)
        settings.require("rope_interleaved", False)
        activation_key = "hidden_activation" if self.family.gguf == "gemma3" else "hidden_act"
        settings.require(activation_key, *activations)
        width = settings.count("hidden_size")
        heads = settings.count("num_attention_heads")
        head_width = settings.count("head_dim", width // heads)
        kinds = self._layer_kinds()
        layers = {kind: self._layer(kind, head_width) for kind in set(kinds)}
        return Architecture(
            family=self.family,
            layers=tuple(layers[kind] for kind in kinds),
            width=width,
            heads=heads,
            kv_heads=settings.count("num_key_value_heads", heads),
            head_width=head_width,
            epsilon=settings.number("rms_norm_eps"),
            attention_scale=settings.number("query_pre_attn_scalar", head_width) ** -0.5,
            activation=settings.get(activation_key, self.family.activation),
            logit_softcap=settings.number("final_logit_softcapping", None),
        )

    def _layer_kinds(self) -> list[str]:
        settings = self._settings
        numbers = range(self.layers)
        if (kinds := settings.get("layer_types")) is not None:
            if (
                not isinstance(kinds, list)
                or len(kinds) != self.layers
                or any(x not in (_LOCAL, _GLOBAL) for x in kinds)
            ):
                raise settings.refusal("layer_types", f"it must have '{_GLOBAL}' or '{_LOCAL}' for each layer")
            return kinds
        if self.family.global_every:
            period = settings.count("sliding_window_pattern", self.family.global_every)
            return [_LOCAL if (number + 1) % period else _GLOBAL for number in numbers]
        first_local = settings.count("max_window_layers") if settings.get("max_window_layers") else 0
        return [_LOCAL if number >= first_local else _GLOBAL for number in numbers]

    def _layer(self, kind: str, head_width: int) -> Layer:
        has_window = kind == _LOCAL and self.family.has_windows and self._settings.get("use_sliding_window", True)
        window = self._settings.count("sliding_window", None) if has_window else None
        return Layer(self._rope(kind, head_width), window)

    def _rope_settings(self, kind: str) -> Settings:
        settings = self._settings
        key = "rope_parameters" if settings.get("rope_parameters") else "rope_scaling"
        values = settings.get(key, {})
        if not isinstance(values, dict):
            raise settings.refusal(key, "it must be a JSON object")
        base = settings.get("rope_theta")
        if kind == _LOCAL and self.family.global_every:
            base = settings.get("rope_local_base_freq")
            values = values.get(_LOCAL) or {}
        elif _GLOBAL in values or _LOCAL in values:
            values = values.get(kind) or {}
        return Settings({"rope_theta": base, "partial_rotary_factor": settings.get("partial_rotary_factor"), **values})

    def _rope(self, kind: str, head_width: int) -> Rope:
        settings = self._rope_settings(kind)
        base = settings.number("rope_theta")
        rope = Rope.plain(int(head_width * settings.number("partial_rotary_factor", 1.0)), base)
        scaling = settings.get("rope_type", settings.get("type", "default"))
        original_length = self._original_length()
        stretch = self.context_length / original_length
        if scaling == "linear":
            rope = rope.slowed(settings.number("factor"))
        elif scaling == "llama3":
            turns = settings.number("low_freq_factor"), settings.number("high_freq_factor")
            rope = rope.llama3(settings.number("factor"), original_length, *turns)
        elif scaling in ("longrope", "su", "yarn") and settings.get("long_factor"):  # The last two are its old names.
            magnitude = math.sqrt(1 + math.log(max(settings.number("factor", stretch), 1), original_length))
            rope = rope.long(settings.get("short_factor", []), settings.get("long_factor"), original_length)
            rope = replace(rope, magnitude=settings.number("attention_factor", magnitude))
        elif scaling == "yarn":
            settings.require("truncate", True)
            turns = settings.number("beta_slow", 1.0), settings.number("beta_fast", 32.0)
            rope = rope.yarn(base, settings.number("factor", stretch), original_length, *turns)
            rope = replace(rope, magnitude=settings.number("attention_factor", rope.magnitude))
        elif scaling != "default":
            raise tw.Error(f"its rope scaling {scaling!r} is not one of linear, llama3, yarn and longrope")
        settings.require_no_others(["original_max_position_embeddings", "finetuned"])
        return rope


def text_settings(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """A model that also takes images keeps the settings of its decoder one level down."""
    inner = values.get("text_config")
    return inner if isinstance(inner, dict) else values
