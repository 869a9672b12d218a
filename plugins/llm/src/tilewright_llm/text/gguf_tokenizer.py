"""Builds a tokenizer from a GGUF file's metadata. That has the vocabulary, but only a name for how text is split."""

from __future__ import annotations

import enum
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers

import tilewright as tw
from tilewright_llm.architecture import Settings
from tilewright_llm.formats.gguf_header import Strings
from tilewright_llm.text.tokenizer import Tokenizer


class _Kind(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


class _Splitting(NamedTuple):
    """How byte-level BPE cuts a text into words."""

    patterns: tuple[str, ...] = ()
    """Each in turn cuts the pieces that the one before has left."""
    ends_as_gpt2: bool = False
    """Whether GPT-2's pattern comes after those."""
    splits_digits: bool = False
    normal_form: str | None = None
    prefers_whole_words: bool = False
    """Whether a word that is in the vocabulary is one token, even if no merges lead to it."""


_SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_letters(digits: str) -> str:
    return rf"{_SUFFIXES}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, suffix: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_LLAMA_3 = _by_letters(r"\p{N}{1,3}")
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT_2, r"\p{N}+", "[0-9][0-9][0-9]")),
        "gpt-2 phi-2 mellum": _Splitting(ends_as_gpt2=True),
        "smollm starcoder refact": _Splitting(splits_digits=True, ends_as_gpt2=True),
        "llama-bpe llama-v3 llama3 falcon3": _Splitting((_LLAMA_3,), prefers_whole_words=True),
        "dbrx smaug-bpe": _Splitting((_LLAMA_3,)),
        "qwen2 deepseek-r1-qwen": _Splitting((_by_letters(r"\p{N}"),), normal_form="NFC"),
        "gpt-4o llama4": _Splitting((_by_case(r"\p{N}{1,3}", f"{_SUFFIXES}?"),)),
        "tekken pixtral": _Splitting((_by_case(r"\p{N}", ""),), prefers_whole_words=True),
        "deepseek-coder": _Splitting(
            (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
        ),
    }.items()
    for name in names.split()
}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
"""SentencePiece writes a space so."""


def from_gguf(metadata: Mapping[str, Any]) -> Tokenizer:
    settings = Settings(metadata, "tokenizer.ggml.")
    if settings.get("model") not in ("gpt2", "llama"):
        raise tw.Error(
            f"its tokenizer is of the kind {settings.get('model')!r}, and only byte-level BPE ('gpt2') and "
            "SentencePiece ('llama') are supported; use another tokenizer, and feed its tokens"
        )
    is_sentencepiece = settings.get("model") == "llama"
    words = _strings(settings, "tokens")
    kinds = _per_token(settings, "token_type", len(words), _Kind.NORMAL)
    if is_sentencepiece:
        parts = _sentencepiece(settings, words, kinds)
        wants_bos = True
    else:
        splitting = _splitting(settings)
        parts = _byte_level(settings, words, splitting)
        wants_bos = splitting.prefers_whole_words
    strips_after = is_sentencepiece and metadata.get("general.architecture") == "phi3"
    parts["added_tokens"] = _added_tokens(words, kinds, strips_after)
    ids = {role: settings.get(f"{role}_token_id") for role in ("bos", "eos", "eot", "eom", "unknown", "padding")}
    ids = {role: token for role, token in ids.items() if isinstance(token, int) and 0 <= token < len(words)}
    if "bos" in ids and settings.get("add_bos_token", wants_bos):
        parts["post_processor"] = _beginning_with(words[ids["bos"]], ids["bos"])
    variables = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    return Tokenizer(
        lambda: tokenizers.Tokenizer.from_str(json.dumps({"version": "1.0", **parts})),
        chat_template=metadata.get("tokenizer.chat_template"),
        special_tokens={name: words[ids[role]] for role, name in variables.items() if role in ids},
        end_tokens=[ids[role] for role in ("eos", "eot", "eom") if role in ids],
        recommended_sampling={name: metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()},
    )


def _strings(settings: Settings, key: str) -> list[str]:
    strings = settings.get(key)
    if not isinstance(strings, Strings):
        raise tw.Error(f"its tokenizer has no list of {key}")
    return strings.decoded()


def _per_token(settings: Settings, key: str, count: int, default: float) -> list[Any]:
    values = settings.get(key) or [default] * count
    if not isinstance(values, list) or len(values) != count:
        raise settings.refusal(key, f"it must have an entry for each of the {count} tokens")
    return values


def _splitting(settings: Settings) -> _Splitting:
    name = settings.get("pre")
    if name is None:
        warnings.warn(
            "the GGUF file names no pre-tokenizer, so text is cut by llama.cpp's default, which may not be the "
            "model's own; convert the model again",
            stacklevel=1,
        )
        name = "default"
    if not isinstance(name, str) or name not in _SPLITTINGS:
        raise tw.Error(
            f"its pre-tokenizer {name!r} is not one of {', '.join(sorted(_SPLITTINGS))}; "
            "load its Hugging Face checkpoint instead, or feed it another tokenizer's tokens"
        )
    return _SPLITTINGS[name]


def _byte_level(settings: Settings, words: Sequence[str], splitting: _Splitting) -> dict[str, Any]:
    steps: list[dict[str, Any]] = []
    if splitting.splits_digits:
        steps.append({"type": "Digits", "individual_digits": True})
    for pattern in splitting.patterns:
        steps.append({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False})
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps.append(as_bytes | {"use_regex": splitting.ends_as_gpt2})
    return {
        "normalizer": splitting.normal_form and {"type": splitting.normal_form},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {
            "type": "BPE",
            "vocab": dict(zip(words, range(len(words)), strict=True)),
            "merges": _strings(settings, "merges"),
            "ignore_merges": splitting.prefers_whole_words,
        },
        "decoder": as_bytes | {"use_regex": False},
    }


def _sentencepiece(settings: Settings, words: Sequence[str], kinds: Sequence[int]) -> dict[str, Any]:
    """SentencePiece joins the two neighbours that make the piece of highest score, so the merges follow from those."""
    settings.require("remove_extra_whitespaces", False)
    scores = _per_token(settings, "scores", len(words), 0.0)
    vocabulary = dict(zip(words, range(len(words)), strict=True))
    pieces = sorted((n for n, kind in enumerate(kinds) if kind == _Kind.NORMAL), key=scores.__getitem__, reverse=True)
    merges = [
        (left, right)
        for word in map(words.__getitem__, pieces)
        for cut in range(1, len(word))
        if (left := word[:cut]) in vocabulary and (right := word[cut:]) in vocabulary
    ]
    normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if settings.get("add_space_prefix", True):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {
            "type": "BPE",
            "vocab": vocabulary,
            "merges": merges,
            "unk_token": next((word for word, kind in zip(words, kinds, strict=True) if kind == _Kind.UNKNOWN), None),
            "byte_fallback": True,
            "fuse_unk": True,
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _added_tokens(words: Sequence[str], kinds: Sequence[int], strips_after: bool) -> list[dict[str, Any]]:
    """The tokens that are found in a text before it is split. Most of Phi-3's also take the spaces after them."""
    added_kinds = {_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED}
    return [
        {
            "id": token,
            "content": words[token],
            "special": kind != _Kind.USER_DEFINED,
            "rstrip": strips_after and words[token] not in ("<unk>", "<s>", "<|endoftext|>"),
            "lstrip": False,
            "single_word": False,
            "normalized": False,
        }
        for token, kind in enumerate(kinds)
        if kind in added_kinds and words[token]
    ]


def _beginning_with(word: str, token: int) -> dict[str, Any]:
    first = [{"SpecialToken": {"id": word, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "type": "TemplateProcessing",
        "single": first,
        "pair": [*first, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {word: {"id": word, "ids": [token], "tokens": [word]}},
    }
