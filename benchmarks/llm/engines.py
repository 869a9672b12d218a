"""The engines of the race behind one interface. Each imports its own package, and only when it is opened."""

import functools
import json
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np


class Engine(Protocol):
    """One conversation with one model."""

    def feed(self, tokens: Any) -> Any:
        """Append some tokens, and return the logits that follow the last."""

    def rewind(self, length: int) -> None:
        """Keep only so many tokens."""


def open_tilewright(path: str, threads: int, capacity: int, target: str = "cpu") -> Engine:
    import tilewright_llm

    context: Engine = tilewright_llm.load(path, target=target, threads=threads).context(capacity)
    return context


class LlamaCpp:
    """llama.cpp through its C interface, with none of the Python package's own bookkeeping."""

    def __init__(self, path: str, threads: int, capacity: int, *, flash_attention: bool) -> None:
        import llama_cpp

        self._api = api = llama_cpp
        self._discard_log = api.llama_log_callback(lambda level, text, data: None)
        api.llama_log_set(self._discard_log, None)
        api.llama_backend_init()
        features = api.llama_print_system_info().decode()
        if not any(f"{vectors} = 1" in features for vectors in ("AVX2", "NEON")):
            raise RuntimeError(f"this llama.cpp has no vector instructions, so it is no fair peer: {features}")
        model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
        if not model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = capacity
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash_attention)
        self._context = api.llama_init_from_model(model, settings)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def feed(self, tokens: Any) -> Any:
        api = self._api
        batch = api.llama_batch_get_one(np.ctypeslib.as_ctypes(tokens), len(tokens))
        if status := api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        return np.ctypeslib.as_array(api.llama_get_logits_ith(self._context, -1), [self._vocabulary]).copy()

    def rewind(self, length: int) -> None:
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._context), 0, length, -1)


class Genai:
    def __init__(self, path: str, threads: int, capacity: int) -> None:
        import onnxruntime_genai as genai

        config = genai.Config(path)
        session = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": session}, "search": {"max_length": capacity}}))
        self._model = genai.Model(config)
        self._generator = genai.Generator(self._model, genai.GeneratorParams(self._model))
        self._length = 0

    def feed(self, tokens: Any) -> Any:
        self._generator.append_tokens(tokens)
        self._length += len(tokens)
        return np.array(self._generator.get_logits()).ravel()

    def rewind(self, length: int) -> None:
        if length < self._length:
            self._generator.rewind_to(length)
            self._length = length


OPENERS: dict[str, Callable[..., Engine]] = {
    "tilewright": open_tilewright,
    "llama.cpp": functools.partial(LlamaCpp, flash_attention=True),
    "llama.cpp without flash attention": functools.partial(LlamaCpp, flash_attention=False),
    "onnxruntime-genai": Genai,
}
