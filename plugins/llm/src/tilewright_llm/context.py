"""One conversation: its tokens, and the cache of keys and values that the model has computed for them."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np

import tilewright as tw
from tilewright.plugin.runtime import Array
from tilewright_llm.runner import Runner
from tilewright_llm.text.reply import Options, Prompt, Reply
from tilewright_llm.text.tokenizer import Tokenizer, require_messages


class ContextFull(tw.Error):
    """The tokens do not fit in the context. It holds what it held before."""


class _Turn(NamedTuple):
    """It shares a reply's lists. To hold the reply itself would make a cycle, which delays freeing the cache."""

    messages: list[Mapping[str, Any]]
    """The conversation up to the reply."""
    start: int
    """How many tokens come before the reply."""
    tokens: list[int]
    pieces: list[str]


class Context:
    """A conversation. Calls from several threads take turns, and a call that fails leaves it as it was.

    The tokens are the truth, and the cache follows them. Whatever part of it is in doubt is computed again.
    """

    def __init__(
        self, runner: Runner, tokenizer: Callable[[], Tokenizer], capacity: int, system: str | None, *, grows: bool
    ) -> None:
        self.capacity = capacity
        """The most tokens that it can hold."""
        self._runner = runner
        self._tokenizer = tokenizer
        self._system = system
        self._state = runner.compiled.state(None if grows else capacity)
        self._tokens: list[int] = []
        self._turns: list[_Turn] = []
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

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the messages so far, with as much of the last reply as has been read."""
        with self._lock:
            if not self._turns:
                return [] if self._system is None else [{"role": "system", "content": self._system}]
            last = self._turns[-1]
            return [*map(dict, last.messages), {"role": "assistant", "content": "".join(last.pieces)}]

    def feed(self, ids: Array | Sequence[int]) -> Array:
        """Append some tokens, and return the float32 logits for the token after them."""
        new = self._checked(ids)
        with self._lock:
            return self._replace(len(self._tokens), new)

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens, and only the turns of `generate` that lie wholly within them."""
        with self._lock:
            if isinstance(length, bool) or not hasattr(length, "__index__") or not 0 <= length <= len(self._tokens):
                raise tw.Error(f"rewind takes a length from 0 to {len(self._tokens)}, got {length!r}")
            self._cached = min(self._cached, operator.index(length))
            self._tokens = self._tokens[:length]
            # A reply's last token has been chosen, but is not fed until something follows it.
            while self._turns and self._turns[-1].start + len(self._turns[-1].tokens) - 1 > length:
                self._turns = self._turns[:-1]

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        """Start a reply, which computes its text as it is iterated over.

        `prompt` is the user's next message, or else the whole conversation as a list of dicts with a "role" and a
        "content". With `raw`, it is the whole text. Its tokens take the place of the context's, and those that both
        start with are not computed again. If the reply fails, the context goes back to what it held before.
        """
        tokenizer = self._tokenizer()
        with self._lock:
            messages, tokens = self._encoded(tokenizer, prompt, options)
            self._require_room(len(tokens))
            earlier_tokens = self._tokens
            earlier_turns = self._turns

        def logits_after(conversation: list[int]) -> tuple[Array, int]:
            with self._lock:
                kept = _common_length(self._tokens, conversation[:-1])
                try:
                    logits = self._replace(kept, self._checked(conversation[kept:]))
                except tw.Error:
                    if len(conversation) > len(tokens):
                        self._cached = min(self._cached, _common_length(self._tokens, earlier_tokens))
                        self._tokens = earlier_tokens
                        self._turns = earlier_turns
                    raise
                self._turns = turns
                return logits, len(conversation) - kept

        reply = Reply(tokenizer, tokens, options, logits_after)
        turns = [_Turn(messages, len(tokens), reply.tokens, reply.pieces)] if messages else []
        if turns and isinstance(prompt, str):
            turns = earlier_turns + turns
        return reply

    def _encoded(
        self, tokenizer: Tokenizer, prompt: Prompt, options: Options
    ) -> tuple[list[Mapping[str, Any]], list[int]]:
        """Return the whole conversation that a prompt stands for, and its tokens."""
        variables = options.get("template_variables") or {}
        if not isinstance(variables, Mapping) or "messages" in variables:
            raise tw.Error(f"template_variables must be a dict with no 'messages', got {variables!r:.80}")
        messages: list[Mapping[str, Any]] = []
        if options.get("raw"):
            if not isinstance(prompt, str) or variables or self._system is not None:
                raise tw.Error("raw=True continues a string, so it takes no messages, system or template_variables")
            tokens = tokenizer.encode(prompt)
        else:
            whole = [*self.messages, {"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            require_messages(whole)
            messages = [dict(message) for message in whole]
            tokens = tokenizer.encode_chat(messages, **variables)
        if not tokens:
            raise tw.Error("the prompt has no tokens; give some text to continue")
        return messages, tokens

    def _replace(self, kept: int, new: list[int]) -> Array:
        """Put new tokens after the first `kept`. The order of the steps lets Ctrl-C come between any two."""
        self._require_room(kept + len(new))
        tokens = self._tokens[:kept] + new
        long_after = self._runner.long_after
        is_long = long_after is not None and len(tokens) > long_after
        self._cached = min(self._cached, kept) if is_long == self._is_long else 0
        self._is_long = is_long
        self._rewind_state()
        self._state_length = None
        logits = self._runner.run(self._state.run, tokens, self._cached, is_long=is_long)
        self._tokens = tokens
        self._cached = self._state_length = len(tokens)
        return logits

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
        most = self._runner.most_positions
        if most is not None and needed > most:
            raise ContextFull(
                f"the context is full: the model has positions for {most} tokens, and {needed} are needed; "
                "shorten the conversation"
            )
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
        size = self._runner.vocabulary_size
        if min(tokens) < 0 or max(tokens) >= size:
            stray = next(token for token in tokens if not 0 <= token < size)
            raise tw.Error(f"token {stray} is out of range; the model's tokens are 0 to {size - 1}")
        return tokens


def _common_length(a: list[int], b: list[int]) -> int:
    if a == b:
        return len(a)
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
