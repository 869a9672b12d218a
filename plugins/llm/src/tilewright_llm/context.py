"""One conversation: its tokens, and the cache of keys and values that the model has computed for them."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np

import tilewright as tw
from tilewright.plugin.runtime import Array
from tilewright_llm import names
from tilewright_llm.text.reply import Options, Prompt, Reply
from tilewright_llm.text.tokenizer import Tokenizer

PIECE = 512
"""The most tokens in one run. It bounds the memory for activations, and how long Ctrl-C waits."""
_FED = (names.IDS, names.MASK, names.POSITIONS, names.IS_LONG)


class ContextFull(tw.Error):
    """The tokens do not fit in the context. It holds what it held before."""


class Decoder:
    """A compiled model, with what its contexts need to know to run it."""

    def __init__(self, compiled: tw.Model, long_after: int | None) -> None:
        self.compiled = compiled
        self._dtypes = {info.name: info.dtype.numpy for info in compiled.inputs}
        if names.IDS not in self._dtypes or not self._dtypes.keys() <= set(_FED):
            raise tw.Error(
                f"besides its cache it takes {', '.join(self._dtypes)}, but a decoder may take only "
                f"{names.IDS}, {names.MASK} and {names.POSITIONS}; export it for text-generation-with-past"
            )
        widths = [info.shape[-1] for info in compiled.outputs if info.name == names.LOGITS and info.shape]
        if not widths or not isinstance(widths[0], int):
            raise tw.Error(f"it has no output '{names.LOGITS}' with a fixed number of columns")
        self.vocabulary_size: int = widths[0]
        self.long_after = long_after if names.IS_LONG in self._dtypes else None

    def inputs(self, ids: Sequence[int], start: int, is_long: bool) -> dict[str, Array]:
        """The inputs of the run that puts some tokens at the position `start`."""
        dtypes = self._dtypes
        inputs = {names.IDS: np.array([ids], dtypes[names.IDS])}
        if names.MASK in dtypes:
            inputs[names.MASK] = np.ones((1, start + len(ids)), dtypes[names.MASK])
        if names.POSITIONS in dtypes:
            inputs[names.POSITIONS] = np.arange(start, start + len(ids), dtype=dtypes[names.POSITIONS])[None]
        if names.IS_LONG in dtypes:
            inputs[names.IS_LONG] = np.array(is_long)
        return inputs


class Context:
    """A conversation. Calls from several threads take turns, and a call that fails leaves its tokens as they were.

    The tokens are the truth, and the cache follows them. Whatever part of it is in doubt is computed again.
    """

    def __init__(self, decoder: Decoder, tokenizer: Callable[[], Tokenizer], capacity: int, grows: bool) -> None:
        self.capacity = capacity
        """The most tokens that it can hold."""
        self._decoder = decoder
        self._tokenizer = tokenizer
        self._state = decoder.compiled.state(None if grows else capacity)
        self._tokens: list[int] = []
        self._cached = 0
        """For how many of the tokens the cache is right."""
        self._state_length: int | None = 0
        """How many positions the state holds. It is None after a run that may not have finished."""
        self._is_long = False
        self._lock = threading.RLock()

    @property
    def length(self) -> int:
        return len(self._tokens)

    @property
    def tokens(self) -> list[int]:
        """A copy of the conversation's tokens."""
        return self._tokens.copy()

    def feed(self, ids: Array | Sequence[int]) -> Array:
        """Append some tokens, and return the float32 logits for the token after them."""
        new = self._checked(ids)
        with self._lock:
            return self._replace(len(self._tokens), new)

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        with self._lock:
            if isinstance(length, bool) or not hasattr(length, "__index__") or not 0 <= length <= len(self._tokens):
                raise tw.Error(f"rewind takes a length from 0 to {len(self._tokens)}, got {length!r}")
            self._cached = min(self._cached, operator.index(length))
            self._tokens = self._tokens[:length]

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        """Start a reply, which computes its text as it is iterated over.

        `prompt` is a user's message, or the whole conversation as a list of dicts with a "role" and a "content". It
        takes the place of the context's tokens, and those that it starts with are not computed again.
        """
        return Reply(self._tokenizer(), prompt, options, self._require_room, self._continue)

    def _continue(self, tokens: list[int]) -> tuple[Array, int]:
        """Make these the conversation. Return the logits after them, and how many were computed for that."""
        with self._lock:
            kept = _common_length(self._tokens, tokens[:-1])
            return self._replace(kept, self._checked(tokens[kept:])), len(tokens) - kept

    def _replace(self, kept: int, new: list[int]) -> Array:
        """Put new tokens after the first `kept`. The order of the steps lets Ctrl-C come between any two."""
        self._require_room(kept + len(new))
        tokens = self._tokens[:kept] + new
        long_after = self._decoder.long_after
        is_long = long_after is not None and len(tokens) > long_after
        self._cached = min(self._cached, kept) if is_long == self._is_long else 0
        self._is_long = is_long
        self._rewind_state()
        self._state_length = None
        for start in range(self._cached, len(tokens), PIECE):
            outputs = self._state.run(self._decoder.inputs(tokens[start : start + PIECE], start, is_long))
        logits = outputs[names.LOGITS].reshape(-1, self._decoder.vocabulary_size)[-1]
        self._tokens = tokens
        self._cached = self._state_length = len(tokens)
        return np.asarray(logits, np.float32)

    def _rewind_state(self) -> None:
        if self._state_length == self._cached:
            return
        self._state_length = None
        if self._cached <= self._state.length > 0:
            self._state.rewind(self._cached)
        else:  # An ONNX model with branches has no cache that is written in place, so that one cannot be cut.
            self._cached = 0
            self._state.reset()

    def _require_room(self, needed: int) -> None:
        if needed > self.capacity:
            raise ContextFull(
                f"the context is full: it has room for {self.capacity} tokens, and {needed} are needed; "
                "shorten the conversation, or make a larger context"
            )

    def _checked(self, ids: Any) -> list[int]:
        try:
            array = np.asarray(ids)
        except (TypeError, ValueError):
            array = np.asarray(None)
        if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
            raise tw.Error(f"feed takes a 1-D array of one integer or more, got {array.dtype}{list(array.shape)}")
        tokens: list[int] = array.tolist()
        size = self._decoder.vocabulary_size
        if min(tokens) < 0 or max(tokens) >= size:
            stray = next(token for token in tokens if not 0 <= token < size)
            raise tw.Error(f"token {stray} is out of range; the model's tokens are 0 to {size - 1}")
        return tokens


def _common_length(a: list[int], b: list[int]) -> int:
    if a == b:
        return len(a)
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
