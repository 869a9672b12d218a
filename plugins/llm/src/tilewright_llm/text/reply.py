"""A reply that is being generated."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, TypedDict

import numpy as np

import tilewright as tw
from tilewright.plugin.runtime import Array
from tilewright_llm.text.sampling import Sampling, require_number
from tilewright_llm.text.tokenizer import TextStream, Tokenizer

Prompt = str | Sequence[Mapping[str, Any]]


class Options(TypedDict, total=False):
    """The options of `generate`. Those for sampling default to what the model's files recommend."""

    max_tokens: int | None
    stop: str | Sequence[str]
    seed: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    raw: bool
    """Whether to continue the text as it is, with no chat template."""
    template_variables: Mapping[str, Any]
    """Further variables for the chat template, such as `tools` or `enable_thinking`."""


class Reply(Iterator[str]):
    """Gives a reply's text in pieces of whole characters. Each step computes only the tokens that it needs."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        options: Options,
        logits_after: Callable[[list[int]], tuple[Array, int]],
    ) -> None:
        """`logits_after` takes all the tokens so far. It gives the next logits, and how many tokens it computed."""
        if unknown := options.keys() - Options.__annotations__.keys():
            raise tw.Error(f"generate has no option '{min(unknown)}'; it has {', '.join(Options.__annotations__)}")
        self.pieces: list[str] = []
        """The pieces of text that it has given so far."""
        self.tokens: list[int] = []
        """The tokens that have been chosen, with the one that ends the turn."""
        self.finish_reason: Literal["end", "stop", "length"] | None = None
        """Whether the model ended its turn, a stop string came, or `max_tokens` was reached. None until then."""
        self.prompt_tokens = 0
        """How many of the prompt's tokens were computed. The others were in the cache."""
        self.prompt_seconds = 0.0
        self.seconds = 0.0
        """The time that went into the tokens after the first."""
        self._tokenizer = tokenizer
        self._logits_after = logits_after
        self._sampling = _sampling(tokenizer, options)
        self._max_tokens = _whole_or_none("max_tokens", options.get("max_tokens"))
        self._rng = np.random.default_rng(_whole_or_none("seed", options.get("seed")))
        self._stops = _stop_strings(options.get("stop"))
        self._is_raw = bool(options.get("raw"))
        self._prompt = prompt
        self._coming = self._until_stop(self._decoded())

    @property
    def text(self) -> str:
        """All that it has given so far."""
        return "".join(self.pieces)

    @property
    def tokens_per_second(self) -> float:
        """The speed of decoding. It is NaN until there are two tokens, because the first comes from the prompt."""
        return (len(self.tokens) - 1) / self.seconds if self.seconds else math.nan

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        piece = next(self._coming)
        self.pieces.append(piece)
        return piece

    def read(self) -> str:
        """Generate the rest, and return the whole text."""
        for _ in self:
            pass
        return self.text

    def _decoded(self) -> Iterator[str]:
        stream = TextStream(self._tokenizer, self._prompt if self._is_raw else [])
        while len(self.tokens) != self._max_tokens:
            token = self._next_token()
            if token in self._tokenizer.end_tokens:
                yield stream.rest()
                self.finish_reason = "end"
                return
            yield stream.step(token)
        self.finish_reason = "length"

    def _next_token(self) -> int:
        started = time.perf_counter()
        conversation = self._prompt + self.tokens
        logits, computed = self._logits_after(conversation)
        token = self._sampling.choose(logits, conversation, self._rng)
        if self.tokens:
            self.seconds += time.perf_counter() - started
        else:
            self.prompt_tokens = computed
            self.prompt_seconds = time.perf_counter() - started
        self.tokens.append(token)
        return token

    def _until_stop(self, pieces: Iterator[str]) -> Iterator[str]:
        """Pass the text on up to the first stop string. An end that may be the start of one is held back."""
        held = ""
        for piece in pieces:
            held += piece
            if found := [held.index(stop) for stop in self._stops if stop in held]:
                self.finish_reason = "stop"
                held = held[: min(found)]
                break
            doubtful = (n for n in range(len(held)) if any(stop.startswith(held[n:]) for stop in self._stops))
            if certain := next(doubtful, len(held)):
                yield held[:certain]
                held = held[certain:]
        if held:
            yield held


def _sampling(tokenizer: Tokenizer, options: Mapping[str, Any]) -> Sampling:
    known = [field.name for field in dataclasses.fields(Sampling)]
    recommended = dict(tokenizer.recommended_sampling)
    if recommended.get("top_k") == -1:  # Files that were written for vLLM say so that there is no limit.
        recommended["top_k"] = 0
    layers = (recommended, options)
    return Sampling(**{name: layer[name] for layer in layers for name in known if layer.get(name) is not None})


def _whole_or_none(name: str, value: int | None) -> int | None:
    if value is not None:
        require_number(name, value, 0, math.inf, whole=True)
    return value


def _stop_strings(stop: object) -> list[str]:
    stops = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(each, str) and each for each in stops):
        raise tw.Error(f"stop must be a string or a list of strings, none of them empty; got {stop!r}")
    return list(stops)
