"""Reads the tokenizer of a Hugging Face checkpoint or of an ONNX export."""

from pathlib import Path
from typing import Any

import tilewright as tw
from tilewright_llm.formats.outline import errors_about, read_json
from tilewright_llm.text.tokenizer import Tokenizer


def from_folder(folder: Path) -> Tokenizer:
    import tokenizers

    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).is_file() else {}

    file = folder / "tokenizer.json"
    settings = optional("special_tokens_map.json") | optional("tokenizer_config.json")
    generation = optional("generation_config.json")
    genai = optional("genai_config.json")
    configs = (generation, optional("config.json"), genai.get("model", {}))
    with errors_about(file):
        if not file.is_file():
            raise tw.Error("it is missing, and text needs it; a tokenizer's save_pretrained in transformers writes it")
        template = (optional("chat_template.json") or settings).get("chat_template")
        if (folder / "chat_template.jinja").is_file():
            template = (folder / "chat_template.jinja").read_text(encoding="utf-8", errors="replace")
        return Tokenizer(
            lambda: tokenizers.Tokenizer.from_file(str(file)),
            chat_template=_default_template(template),
            special_tokens=_special_tokens(settings),
            end_tokens=[token for config in configs for token in _as_list(config.get("eos_token_id"))],
            recommended_sampling=_recommended_sampling(generation or genai.get("search", {})),
        )


def _default_template(template: Any) -> str | None:
    """A config may hold a list of templates with names."""
    if isinstance(template, list):
        template = next((each.get("template") for each in template if each.get("name") == "default"), None)
    return template if isinstance(template, str) else None


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    tokens = {key: value for key, value in settings.items() if key.endswith("_token")}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in tokens.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _as_list(tokens: object) -> list[int]:
    return [token for token in (tokens if isinstance(tokens, list) else [tokens]) if isinstance(token, int)]


def _recommended_sampling(generation: dict[str, Any]) -> dict[str, Any]:
    """Its other settings mean something only if it says to sample. Those that it leaves out are transformers'."""
    if generation.get("do_sample"):
        return {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0} | generation
    return {"repetition_penalty": generation.get("repetition_penalty")}
