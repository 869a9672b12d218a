"""What must be known of a model even when it comes from the compile cache, and helpers for reading its files."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tilewright as tw
from tilewright.plugin.front_end import ModelFile, Source
from tilewright_llm.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Outline:
    file: Path
    """The file that the front end is given."""
    front_end: str
    state: Mapping[str, str]
    """The cache's inputs, and the output for each."""
    context_length: int
    most_positions: int | None = None
    """How many positions its tables have, if it cannot run beyond them."""
    is_stepwise: bool = False
    """Whether the graph was traced for one token after the cache, and so has no causal mask for more."""
    tokenizer: Callable[[], Tokenizer]


@contextlib.contextmanager
def errors_about(origin: object) -> Iterator[None]:
    """Begin the message of each error with the name of the file that it is about."""
    try:
        yield
    except OSError as problem:
        raise tw.Error(f"{problem.filename or origin}: {problem.strerror}") from None
    except tw.Error as problem:
        if str(problem).startswith(f"{Path(str(origin)).parent}/") or str(problem).startswith(f"{origin}: "):
            raise
        raise tw.Error(f"{origin}: {problem}") from None


def parse_json(data: bytes | memoryview, what: str = "it") -> dict[str, Any]:
    try:
        value = json.loads(bytes(data))
    except (ValueError, RecursionError) as problem:
        raise tw.Error(f"{what} is not valid JSON ({problem}); it may be cut short, so download it again") from None
    if not isinstance(value, dict):
        raise tw.Error(f"{what} must hold a JSON object")
    return value


def read_json(path: Path) -> dict[str, Any]:
    with errors_about(path):
        return parse_json(path.read_bytes())


def open_beside(file: ModelFile, names: set[str]) -> dict[str, Source]:
    opened = {}
    for name, found in file.beside(names).items():
        if isinstance(found, str):
            raise tw.Error(f"its file '{name}' {found}")
        opened[name] = found
    return opened
