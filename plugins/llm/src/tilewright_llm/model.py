"""`load`, and the model that it gives."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import Unpack

import tilewright as tw
from tilewright.plugin.front_end import FileWithSettings
from tilewright_llm.context import Context
from tilewright_llm.formats import checkpoint, gguf, onnx
from tilewright_llm.formats.outline import Outline, errors_about
from tilewright_llm.runner import Runner
from tilewright_llm.sources import locate
from tilewright_llm.text.reply import Options, Prompt, Reply
from tilewright_llm.text.tokenizer import Tokenizer

_CHOICES = {"bits": (4, 8), "activations": ("int8", "float32"), "cache_dtype": ("float16", "float32")}


def load(
    source: str | os.PathLike[str],
    target: str = "cpu",
    *,
    threads: int | None = None,
    bits: int | None = None,
    activations: str | None = None,
    cache_dtype: str | None = None,
    device: str | int | None = None,
    progress: Callable[[int, int, str], None] | bool | None = None,
    preload_tokenizer: bool = False,
) -> LanguageModel:
    """Load a GGUF file, an ONNX folder, or a Hugging Face folder or name. It is compiled once, and then cached.

    `bits` quantises a Hugging Face checkpoint to 4 or 8 bits. What multiplies a quantised weight is rounded to int8,
    unless `activations` is "float32". Keys and values are kept as float16, unless `cache_dtype` is "float32". An ONNX
    file settles the first two itself. `preload_tokenizer` reads the tokenizer on another thread meanwhile, and not when
    it is first needed. The other arguments are those of `tw.compile`.
    """
    given = {"bits": bits, "activations": activations, "cache_dtype": cache_dtype}
    settings = {name: value for name, value in given.items() if value is not None}
    for name, value in settings.items():
        if value not in _CHOICES[name]:
            raise tw.Error(f"{name} must be {' or '.join(map(repr, _CHOICES[name]))}, got {value!r}")
    state_precision = str(settings.pop("cache_dtype", "float16"))
    outline = _outline(locate(source, shows_progress=progress is not False), set(settings))
    tokenizer = _in_background(outline.tokenizer) if preload_tokenizer else functools.cache(outline.tokenizer)
    model = FileWithSettings(outline.file, outline.front_end, settings)
    compiled = tw.compile(
        model,
        target,
        threads=threads,
        device=device,
        state=outline.state,
        state_precision=state_precision,
        progress=progress,
    )
    with errors_about(outline.file):
        return LanguageModel(Runner(compiled, outline), outline.context_length, tokenizer)


def _in_background(read: Callable[[], Tokenizer]) -> Callable[[], Tokenizer]:
    from concurrent.futures import ThreadPoolExecutor

    executor = ThreadPoolExecutor(1)
    future = executor.submit(read)
    executor.shutdown(wait=False)
    return future.result


def _outline(file: Path, settings: set[str]) -> Outline:
    if file.suffix == ".onnx" or file.name == onnx.GENAI_CONFIG:
        if settings:
            raise tw.Error(f"{file}: an ONNX model runs as it was exported; leave out {min(settings)}")
        return onnx.outline(file)
    if file.name == "config.json":
        return checkpoint.outline(file)
    if "bits" in settings:
        raise tw.Error(f"{file}: a GGUF file runs in the types that it has; bits is for Hugging Face checkpoints")
    return gguf.outline(file)


class LanguageModel:
    """A compiled model. It holds no conversation, so any number of contexts may share it, from any threads."""

    def __init__(self, runner: Runner, context_length: int, tokenizer: Callable[[], Tokenizer]) -> None:
        self.compiled = runner.compiled
        """The `tw.Model`, whose state is the cache of keys and values."""
        self.vocabulary_size = runner.vocabulary_size
        self.context_length = context_length
        """The most tokens that the model was trained for."""
        self._runner = runner
        self._tokenizer = tokenizer

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's own tokenizer and chat template. They are read when they are first needed."""
        return self._tokenizer()

    def context(self, capacity: int | None = None, *, system: str | None = None) -> Context:
        """Start a conversation of up to `capacity` tokens. With None, its memory grows up to `context_length`."""
        if not isinstance(system, str | None):
            raise tw.Error(f"the system message must be a string, got {type(system).__name__}")
        if capacity is None:
            return Context(self._runner, self._tokenizer, self.context_length, system, grows=True)
        if isinstance(capacity, bool) or not hasattr(capacity, "__index__") or capacity < 1:
            raise tw.Error(f"a context's capacity must be a positive whole number of tokens, got {capacity!r}")
        return Context(self._runner, self._tokenizer, operator.index(capacity), system, grows=False)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        """As `Context.generate`, in a context of its own."""
        return self.context().generate(prompt, **options)
