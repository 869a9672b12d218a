"""A model's settings, in terms that do not depend on the kind of file that they came from."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.plugin.runtime import Array
from tilewright_llm.families import Family

_REQUIRED: Any = object()
_MOST_LAYERS = 1024


class Settings:
    """Reads checked values from a file's settings, and remembers which it was asked for. None counts as absent."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        self._prefix = prefix
        self._asked: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        value = self._values.get(key)
        if value is None and default is _REQUIRED:
            raise tw.Error(f"it lacks the setting '{self._prefix}{key}'")
        return default if value is None else value

    def count(self, key: str, default: Any = _REQUIRED) -> Any:
        """Return a positive whole number."""
        value = self.get(key, default)
        if value is not default and (type(value) is not int or value < 1):
            raise self.refusal(key, "it must be one positive whole number")
        return value

    def layers(self, key: str) -> int:
        """Return a number of layers. Work is done for each before any tensor shows that a damaged number is wrong."""
        if self.count(key) > _MOST_LAYERS:
            raise self.refusal(key, f"at most {_MOST_LAYERS} layers are supported")
        return int(self.count(key))

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        """Return a positive number."""
        value = self.get(key, default)
        if value is not default and (type(value) not in (int, float) or not 0 < value < math.inf):
            raise self.refusal(key, "it must be a positive number")
        return value

    def require(self, key: str, *allowed: object) -> None:
        """Refuse a setting that is there and has none of these values."""
        if self.get(key) not in (None, *allowed):
            raise self.refusal(key, f"only {' or '.join(map(repr, allowed or [None]))} is supported")

    def require_no_others(self, harmless: Collection[str] = ()) -> None:
        for key, value in self._values.items():
            if value is not None and key not in self._asked and key not in harmless:
                raise self.refusal(key, "that setting is not supported")

    def refusal(self, key: str, reason: str) -> tw.Error:
        return tw.Error(f"its setting '{self._prefix}{key}' is {self._values[key]!r:.80}, and {reason}")


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary positions: each pair of a head's first numbers is turned by the position times a frequency."""

    frequencies: Array
    magnitude: float = 1.0
    """What the sines and cosines are multiplied by."""
    long_frequencies: Array | None = None
    """Those for all positions, once a conversation is longer than `long_after`."""
    long_after: int = 0

    @staticmethod
    def plain(width: int, base: float) -> Rope:
        if width < 2 or width % 2:
            raise tw.Error(f"its rotary positions turn {width} numbers of each head, which make no whole pairs")
        return Rope(float(base) ** -(np.arange(0, width, 2) / width))

    def slowed(self, divisors: Any) -> Rope:
        """Divide the frequencies by one number, or each by its own."""
        divisors = np.asarray(divisors)
        if divisors.dtype.kind not in "iuf" or not (divisors > 0).all():
            raise tw.Error("the factors of its rotary frequencies must be positive numbers")
        if divisors.shape not in ((), self.frequencies.shape):
            raise tw.Error(f"it has {divisors.size} factors for {self.frequencies.size} rotary frequencies")
        return replace(self, frequencies=self.frequencies / divisors)

    def llama3(self, factor: float, original_length: int, low_turns: float, high_turns: float) -> Rope:
        """Slow the pairs that turned few times over the original length, and blend that into those that turned many."""
        turns = original_length * self.frequencies / (2 * math.pi)
        kept = np.clip((turns - low_turns) / max(high_turns - low_turns, 1e-9), 0, 1)
        return self.slowed(1 / (kept + (1 - kept) / factor))

    def yarn(self, base: float, factor: float, original_length: int, low_turns: float, high_turns: float) -> Rope:
        """As `llama3`, but the blend is linear in the pair's number, and the magnitude grows with the factor."""
        pairs = self.frequencies.size

        def pair_that_turns(turns: float) -> float:
            return pairs * math.log(original_length / (2 * math.pi * turns)) / math.log(base)

        first = max(math.floor(pair_that_turns(high_turns)), 0)
        last = min(math.ceil(pair_that_turns(low_turns)), 2 * pairs - 1)
        kept = 1 - np.clip((np.arange(pairs) - first) / ((last - first) or 1e-3), 0, 1)
        return replace(self.slowed(1 / (kept + (1 - kept) / factor)), magnitude=1 + 0.1 * math.log(max(factor, 1)))

    def long(self, short_divisors: Any, long_divisors: Any, original_length: int) -> Rope:
        long_frequencies = self.slowed(long_divisors).frequencies
        return replace(self.slowed(short_divisors), long_frequencies=long_frequencies, long_after=original_length)


@dataclass(frozen=True)
class Layer:
    rope: Rope
    window: int | None
    """How many positions a query sees, its own included. None is all."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: Family
    layers: tuple[Layer, ...]
    width: int
    heads: int
    kv_heads: int
    head_width: int
    epsilon: float
    attention_scale: float
    activation: str
    logit_softcap: float | None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise tw.Error(f"its {self.heads} heads cannot share {self.kv_heads} heads of keys and values evenly")
        if any(2 * layer.rope.frequencies.size > self.head_width for layer in self.layers):
            raise tw.Error(f"its rotary positions turn more numbers than the {self.head_width} that a head has")
