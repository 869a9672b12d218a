"""A model's tokenizer, with all else that its files say about text."""

from __future__ import annotations

import datetime
import functools
import json
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import tilewright as tw

if TYPE_CHECKING:
    import jinja2
    import tokenizers

_ENDS_OF_TURNS = (
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>",
)  # fmt: skip
"""Many files name only one of the tokens with which their model ends a reply, so these count wherever they exist."""
_BREAK = "\ufdd0\ufdd1\ufdd0"
"""Inside a special token's name, it keeps the name from being recognised. The tokenizer deletes it only after that.

Unicode reserves these characters for a program's own use.
"""


class Tokenizer:
    def __init__(
        self,
        make: Callable[[], tokenizers.Tokenizer],
        *,
        chat_template: str | None,
        special_tokens: Mapping[str, str],
        end_tokens: Iterable[int],
        recommended_sampling: Mapping[str, Any],
    ) -> None:
        """`special_tokens` are the template's variables, such as `bos_token`."""
        try:
            self._tokenizer, added = _ready(make())
        except Exception as problem:  # Before version 1, the library's errors have no class of their own.
            raise tw.Error(f"its tokenizer cannot be read: {problem}") from None
        self.chat_template = chat_template
        """The source of a Jinja template, or None for a model that only continues text. It may be replaced."""
        self.recommended_sampling = recommended_sampling
        self._special_tokens = special_tokens
        self._special_names = [token.content for token in added if token.special]
        names = (*_ENDS_OF_TURNS, special_tokens.get("eos_token"))
        named = (self._tokenizer.token_to_id(name) for name in names if name)
        self.end_tokens = frozenset({*end_tokens, *(token for token in named if token is not None)})
        """The tokens that end a reply."""

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """With `add_special_tokens`, it begins with the token for the start of a text, if the model wants one."""
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except (TypeError, ValueError) as problem:
            raise tw.Error(f"the text cannot be tokenised: {problem}") from None

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """Encode what `render` gives. The name of a special token within a message stays text, and ends no turn."""
        text = self.render(self._as_text(messages), **variables)
        return self.encode(text, add_special_tokens=False)

    def _as_text(self, value: Any) -> Any:
        if isinstance(value, str):
            for name in self._special_names:
                if name in value:
                    value = value.replace(name, name[0] + _BREAK + name[1:])
            return value
        if isinstance(value, Mapping):
            return {key: self._as_text(item) for key, item in value.items()}
        return [self._as_text(item) for item in value] if isinstance(value, list | tuple) else value

    def decode(self, tokens: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """A model's vocabulary may be padded beyond the tokenizer's, and those tokens have no text."""
        try:
            return str(self._tokenizer.decode([operator.index(token) for token in tokens], skip_special_tokens))
        except (TypeError, OverflowError) as problem:
            raise tw.Error(f"decode takes tokens, which are whole numbers from 0: {problem}") from None

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """Write a conversation as the model expects it, up to the start of its reply."""
        require_messages(messages)
        if self.chat_template is None:
            raise tw.Error("the model has no chat template, so it only continues text; use raw=True, or chat --raw")
        defaults = {**self._special_tokens, "add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return _compiled(self.chat_template).render({**defaults, **variables, "messages": list(messages)})
        except tw.Error:
            raise
        except Exception as problem:  # A template is a program, and may fail in any way.
            raise tw.Error(f"the model's chat template failed: {type(problem).__name__}: {problem}") from None


class TextStream:
    """Decodes tokens one at a time. A token's text depends on those before it, and may end inside a character."""

    def __init__(self, tokenizer: Tokenizer, earlier: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        self._start_after(earlier)

    def step(self, token: int) -> str:
        """Return the characters that this token completes."""
        self._pending.append(token)
        text = self._decode(self._earlier + self._pending)
        whole = text.rstrip("\N{REPLACEMENT CHARACTER}")
        new = whole[self._given :]
        self._given += len(new)
        if new and whole == text:
            self._start_after(self._pending)
        return new

    def rest(self) -> str:
        """Return what is held back as the start of a character, with replacement characters for its bytes."""
        return self._decode(self._earlier + self._pending)[self._given :]

    def _start_after(self, earlier: Sequence[int]) -> None:
        self._earlier = list(earlier)
        self._pending: list[int] = []
        self._given = len(self._decode(earlier))


def _ready(tokenizer: Any) -> tuple[Any, Iterable[Any]]:
    """Return it with no padding and no truncation, and its added tokens.

    transformers holds the library below version 1, so the interfaces from before and after that are both met.
    """
    from tokenizers import normalizers

    own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *own])
    if hasattr(tokenizer, "compile"):
        tokenizer.padding = None
        tokenizer.truncation = None
        compiled = tokenizer.compile()
        return compiled, compiled.added_tokens.values()
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, tokenizer.get_added_tokens_decoder().values()


def require_messages(messages: object) -> None:
    if not isinstance(messages, list | tuple) or not messages or not all(map(_is_message, messages)):
        raise tw.Error("a prompt must be a string, or a list of dicts that each have a 'role' and a 'content'")


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and "role" in message and bool(message.keys() & {"content", "tool_calls"})


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> jinja2.Template:
    """A template comes from the model's files, so it runs in a sandbox, with what transformers gives it."""
    import jinja2.sandbox

    def refuse(message: str) -> NoReturn:
        raise tw.Error(f"the model's chat template refuses these messages: {message}")

    def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    # transformers' tag `generation` only marks a reply for training, so it becomes a block that does nothing.
    source = re.sub(r"({%-?\s*)generation(\s*-?%})", r"\1if true\2", source)
    return environment.from_string(re.sub(r"({%-?\s*)endgeneration(\s*-?%})", r"\1endif\2", source))
